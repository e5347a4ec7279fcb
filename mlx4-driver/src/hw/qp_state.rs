//! The states of a queue pair, and the attributes that a transition sets.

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

/// Which attributes a [`modify_qp`](crate::Device::modify_qp) sets, joined with `|`.
#[doc(alias = "ibv_qp_attr_mask")]
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct QpMask(u16);

bitflags::bitflags! {
    impl QpMask: u16 {
        /// The state to enter. Without it the queue pair stays in the one that it has.
        const STATE = 1 << 0;
        /// The port.
        const PORT = 1 << 1;
        /// The entry of the port's P_Key table.
        const PKEY_INDEX = 1 << 2;
        /// The Q_Key of a datagram queue pair.
        const QKEY = 1 << 3;
        /// What the peer may do.
        const ACCESS_FLAGS = 1 << 4;
        /// The route's path, with its port but not its P_Key index.
        const AV = 1 << 5;
        /// The route's MTU.
        const PATH_MTU = 1 << 6;
        /// The route's peer.
        const DEST_QPN = 1 << 7;
        /// The first PSN that the route expects.
        const RQ_PSN = 1 << 8;
        /// The route's responder depth.
        const MAX_DEST_RD_ATOMIC = 1 << 9;
        /// The route's RNR delay.
        const MIN_RNR_TIMER = 1 << 10;
        /// The first PSN that the route sends.
        const SQ_PSN = 1 << 11;
        /// The route's ACK timeout.
        const TIMEOUT = 1 << 12;
        /// The route's retries.
        const RETRY_CNT = 1 << 13;
        /// The route's RNR retries.
        const RNR_RETRY = 1 << 14;
        /// The route's initiator depth.
        const MAX_QP_RD_ATOMIC = 1 << 15;
    }
}

impl core::fmt::Debug for QpMask {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        bitflags::parser::to_writer(self, f)
    }
}
