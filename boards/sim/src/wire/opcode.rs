//! BTH opcodes, and the extension headers that each implies.

/// A transport service.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Service {
    /// RC.
    #[default]
    ReliableConnection = 0x00,
    /// UC.
    UnreliableConnection = 0x20,
    /// UD.
    UnreliableDatagram = 0x60,
    /// Congestion notification, which belongs to no QP's service.
    CongestionNotification = 0x80,
    /// XRC.
    ExtendedReliable = 0xa0,
}

/// Where a packet stands in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    /// The first of several.
    First,
    /// Neither first nor last.
    Middle,
    /// The last of several.
    Last,
    /// The whole message.
    Only,
}

impl Position {
    pub(crate) fn new(starts: bool, ends: bool) -> Self {
        match (starts, ends) {
            (true, true) => Self::Only,
            (true, false) => Self::First,
            (false, true) => Self::Last,
            (false, false) => Self::Middle,
        }
    }

    /// Whether the packet starts a message.
    pub fn starts(self) -> bool {
        matches!(self, Self::First | Self::Only)
    }

    /// Whether the packet ends a message.
    pub fn ends(self) -> bool {
        matches!(self, Self::Last | Self::Only)
    }
}

/// What a packet asks for or answers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// Part of a send.
    Send(Position),
    /// The end of a send with immediate data.
    SendWithImmediate(Position),
    /// The end of a send that invalidates a key.
    SendWithInvalidate(Position),
    /// Part of an RDMA write.
    Write(Position),
    /// The end of an RDMA write with immediate data.
    WriteWithImmediate(Position),
    /// An RDMA read request.
    Read,
    /// Part of the answer to a read.
    ReadResponse(Position),
    /// An ACK or NAK.
    #[default]
    Acknowledge,
    /// The answer to an atomic request.
    AtomicAcknowledge,
    /// A compare-and-swap request.
    CompareSwap,
    /// A fetch-and-add request.
    FetchAdd,
    /// A request to send more slowly.
    CongestionNotification,
}

/// Operations in the order of the low five bits of their opcodes.
const OPERATIONS: [Option<Operation>; 24] = {
    use {Operation::*, Position::*};
    [
        Some(Send(First)),
        Some(Send(Middle)),
        Some(Send(Last)),
        Some(SendWithImmediate(Last)),
        Some(Send(Only)),
        Some(SendWithImmediate(Only)),
        Some(Write(First)),
        Some(Write(Middle)),
        Some(Write(Last)),
        Some(WriteWithImmediate(Last)),
        Some(Write(Only)),
        Some(WriteWithImmediate(Only)),
        Some(Read),
        Some(ReadResponse(First)),
        Some(ReadResponse(Middle)),
        Some(ReadResponse(Last)),
        Some(ReadResponse(Only)),
        Some(Acknowledge),
        Some(AtomicAcknowledge),
        Some(CompareSwap),
        Some(FetchAdd),
        None,
        Some(SendWithInvalidate(Last)),
        Some(SendWithInvalidate(Only)),
    ]
};
const OPERATION_BITS: u8 = 0x1f;
const CNP_BYTE: u8 = 0x81;

impl Operation {
    /// Where the packet stands in its message.
    pub fn position(self) -> Position {
        match self {
            Self::Send(position)
            | Self::SendWithImmediate(position)
            | Self::SendWithInvalidate(position)
            | Self::Write(position)
            | Self::WriteWithImmediate(position)
            | Self::ReadResponse(position) => position,
            _ => Position::Only,
        }
    }

    /// Whether a responder sends this.
    pub fn is_response(self) -> bool {
        matches!(
            self,
            Self::ReadResponse(_) | Self::Acknowledge | Self::AtomicAcknowledge
        )
    }

    /// Whether this is part of a send of any kind.
    pub fn is_send(self) -> bool {
        matches!(
            self,
            Self::Send(_) | Self::SendWithImmediate(_) | Self::SendWithInvalidate(_)
        )
    }

    /// Whether this is part of an RDMA write of any kind.
    pub fn is_write(self) -> bool {
        matches!(self, Self::Write(_) | Self::WriteWithImmediate(_))
    }

    /// Whether this is an atomic request.
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd)
    }
}

/// A BTH opcode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Opcode {
    /// The high three bits.
    pub service: Service,
    /// The low five bits.
    pub operation: Operation,
}

impl Opcode {
    /// RoCE v2's congestion notification packet (CNP).
    pub const CNP: Self = Self {
        service: Service::CongestionNotification,
        operation: Operation::CongestionNotification,
    };

    pub(super) fn from_byte(byte: u8) -> Option<Self> {
        use {Operation::*, Service::*};
        if byte == CNP_BYTE {
            return Some(Self::CNP);
        }
        let service = [
            ReliableConnection,
            UnreliableConnection,
            UnreliableDatagram,
            ExtendedReliable,
        ]
        .into_iter()
        .find(|&service| service as u8 == byte & !OPERATION_BITS)?;
        let operation = (*OPERATIONS.get(usize::from(byte & OPERATION_BITS))?)?;
        let defined = match service {
            UnreliableConnection => {
                operation.is_write() || matches!(operation, Send(_) | SendWithImmediate(_))
            }
            UnreliableDatagram => matches!(
                operation,
                Send(Position::Only) | SendWithImmediate(Position::Only)
            ),
            _ => true,
        };
        defined.then_some(Self { service, operation })
    }

    pub(super) fn to_byte(self) -> u8 {
        if self == Self::CNP {
            return CNP_BYTE;
        }
        let index = OPERATIONS
            .iter()
            .position(|&entry| entry == Some(self.operation));
        self.service as u8
            | index.expect("only a message's last packet carries an immediate or a key") as u8
    }

    pub(super) fn has_deth(self) -> bool {
        self.service == Service::UnreliableDatagram
    }

    pub(super) fn has_xrceth(self) -> bool {
        self.service == Service::ExtendedReliable && !self.operation.is_response()
    }

    pub(super) fn has_reth(self) -> bool {
        self.operation == Operation::Read
            || (self.operation.is_write() && self.operation.position().starts())
    }

    pub(crate) fn has_aeth(self) -> bool {
        self.operation.is_response() && self.operation.position() != Position::Middle
    }

    pub(super) fn has_immediate(self) -> bool {
        use Operation::*;
        matches!(
            self.operation,
            SendWithImmediate(_) | SendWithInvalidate(_) | WriteWithImmediate(_)
        )
    }
}
