//! The states of a queue pair.

described! {
    /// Where a queue pair stands, in the order of the card's own codes.
    QpState {
        Reset = "RESET",
        Init = "INIT",
        ReadyToReceive = "RTR",
        ReadyToSend = "RTS",
        SendError = "SQE",
        Paused = "SQD",
        Error = "ERR",
        Pausing = "SQD, draining",
    }
}

impl QpState {
    /// The state with the low three bits of `code`.
    pub(crate) fn from_code(code: u8) -> Self {
        Self::ALL[usize::from(code) % Self::ALL.len()]
    }
}
