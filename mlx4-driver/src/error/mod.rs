//! What can go wrong, each with its cause.

mod memory;
mod queue;
mod refused;

pub use self::memory::MemoryError;
pub(crate) use self::queue::Verbs;
pub use self::queue::{Failure, PostError, Verb};
pub use self::refused::Refused;
pub(crate) use self::refused::refuse;
use crate::hw::{Opcode, QpMask, QpState, Status};
use crate::{Feature, LinkLayer, PortNumber, Qpn};

/// Why the driver refused a request, or why the card stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Error {
    /// The platform refused.
    #[error(transparent)]
    Platform(#[from] bareverbs_hal::Error),
    /// A range of memory, or its description, is unusable.
    #[error(transparent)]
    Memory(#[from] MemoryError),
    /// A request that binds, registers or invalidates a key was not posted.
    #[error(transparent)]
    Post(#[from] PostError),
    /// The PCI function is not one that this driver knows.
    #[error("PCI device {vendor:04x}:{device:04x} is not a ConnectX-2 or -3 physical function")]
    UnknownDevice {
        /// The PCI vendor ID.
        vendor: u16,
        /// The PCI device ID.
        device: u16,
    },
    /// Another driver holds the card's ownership word, or held it and died.
    #[error("another driver owns the card, or died owning it: if none is running, take it over")]
    Owned,
    /// A firmware update holds the flash semaphore, so a reset could damage the card.
    #[error("the card's flash semaphore is held: is a firmware update running?")]
    FlashBusy,
    /// The card answers every read with all ones.
    #[error(
        "the card has vanished: it reads as all ones, so it has left the bus or a reset has wiped its BARs"
    )]
    Vanished,
    /// The card has been reset, and not by this driver.
    #[error("the card has reset itself, or the host has reset it")]
    UnexpectedReset,
    /// A panic has unwound through a poll, so the driver no longer knows where the card stands.
    #[error("a poll of the card has panicked")]
    Panicked,
    /// The card did not come back from a reset.
    #[error("the card did not come back from its reset")]
    ResetFailed,
    /// The firmware refused a command.
    #[error("{command} failed while {stage}: {status}")]
    Command {
        /// Which command.
        command: Opcode,
        /// What the driver was doing.
        stage: Stage,
        /// The firmware's reason.
        status: Status,
    },
    /// The firmware never finished a command.
    #[error("{command} timed out while {stage}")]
    CommandTimeout {
        /// Which command.
        command: Opcode,
        /// What the driver was doing.
        stage: Stage,
    },
    /// The firmware answered with a value that the driver cannot work with.
    #[error("{command} reported an unusable {field}")]
    BadReply {
        /// Which command.
        command: Opcode,
        /// The value's name.
        field: &'static str,
    },
    /// The card runs commands, but what it writes does not arrive in memory.
    #[error(
        "the card's first reply never reached memory: check the platform's bus addresses, its IOMMU and that coherent memory is not cached"
    )]
    NoDma,
    /// The firmware reported a fatal error of its own.
    #[error("the firmware crashed: its error buffer starts with {code:#010x}")]
    FirmwareCrashed {
        /// The first word of the catastrophic-error buffer.
        code: u32,
    },
    /// The queue of firmware commands is full. Poll the device and try again. A reply or a failure
    /// keeps its place there until its [`Pending`](crate::Pending) is checked or dropped.
    #[error(
        "the queue of firmware commands is full: poll the device, check or drop `Pending` results, and try again"
    )]
    Busy,
    /// The card is still starting, or has been shut down.
    #[error("the card is not running: it is still starting, or has been shut down")]
    NotRunning,
    /// One of the tables that the [`Profile`](crate::Profile) sizes is full.
    #[error("out of {resource}: {needed} needed, {free} of {capacity} free")]
    Exhausted {
        /// Which table.
        resource: ResourceKind,
        /// How many entries the request needs, in one run.
        needed: u32,
        /// How many are free, perhaps in pieces.
        free: u32,
        /// How many there are.
        capacity: u32,
    },
    /// A request is larger than the card or the driver allows.
    #[error("too many {what}: {requested} asked for, the limit is {limit}")]
    Limit {
        /// What was counted.
        what: &'static str,
        /// The amount asked for.
        requested: u32,
        /// The most that is possible.
        limit: u32,
    },
    /// The card lacks a capability.
    #[error("this card does not support {0}")]
    Unsupported(Feature),
    /// The card has only one port.
    #[error("this card has no port {0}")]
    NoSuchPort(PortNumber),
    /// The firmware offers nothing on the port that this build speaks.
    #[error("port {0} has no link layer, or only Ethernet in a build without `roce`")]
    NoLinkLayer(PortNumber),
    /// The request needs a port of the other kind.
    #[error("port {port} cannot be used as an {needed} port")]
    WrongLinkLayer {
        /// Which port.
        port: PortNumber,
        /// What the request needs.
        needed: LinkLayer,
    },
    /// The handle belongs to another card.
    #[error("the handle belongs to another card")]
    WrongDevice,
    /// The handle's object is gone, or dates from before the card was last reset.
    #[error("the handle is stale: its object was destroyed, or the card has been reset since")]
    Stale,
    /// The result of a [`Pending`](crate::Pending) was asked for a second time.
    #[error("the operation's result has already been taken")]
    AlreadyTaken,
    /// An argument makes no sense.
    #[error("invalid request: {0}")]
    Invalid(&'static str),
    /// The queue pair is not a member of the group it was to leave.
    #[error("queue pair {0} is not attached to that address")]
    NotAttached(Qpn),
    /// A queue set was made for fewer queues or requests. A destroyed queue keeps its share until
    /// the set has been polled empty.
    #[error("the queue set has room for {room} {what}, and {needed} are needed")]
    SetFull {
        /// What was counted.
        what: &'static str,
        /// How many there would be.
        needed: u32,
        /// How many there can be.
        room: u32,
    },
    /// The queue pair cannot make that change from this state.
    #[error("a queue pair in state {0} cannot do that")]
    QpState(QpState),
    /// The mask lacks attributes that the transition needs.
    #[error("this transition of the queue pair needs {0:?}")]
    MissingAttributes(QpMask),
    /// The mask has attributes that the transition, or this kind of queue pair, does not take.
    #[error("this transition of the queue pair cannot set {0:?}")]
    UnexpectedAttributes(QpMask),
    /// The port's own management agent refused a query.
    #[error("the port refused a query of attribute {attribute:#06x} with status {status:#06x}")]
    Management {
        /// The attribute's ID.
        attribute: u16,
        /// The status field of the reply.
        status: u16,
    },
}

impl From<bareverbs_hal::OutOfTableMemory> for Error {
    fn from(error: bareverbs_hal::OutOfTableMemory) -> Self {
        Self::Platform(error.into())
    }
}

impl Error {
    /// Refuses `needed` if a queue set has less `room`.
    pub(crate) fn check_room(what: &'static str, needed: u32, room: u32) -> Result<(), Self> {
        if needed <= room {
            return Ok(());
        }
        Err(Self::SetFull { what, needed, room })
    }

    /// Refuses `requested` if it is over `limit`.
    pub(crate) fn check_limit(what: &'static str, requested: u32, limit: u32) -> Result<(), Self> {
        if requested <= limit {
            return Ok(());
        }
        Err(Self::Limit {
            what,
            requested,
            limit,
        })
    }
}

described! {
    /// What the driver was doing when a command failed.
    Stage {
        Firmware = "starting the firmware",
        Capabilities = "reading the card's capabilities",
        ContextMemory = "mapping context memory",
        Initialisation = "initialising the card",
        Ports = "setting up the ports",
        Running = "running",
        Shutdown = "shutting down",
    }
}

described! {
    /// A table whose size is fixed when the card starts.
    ResourceKind {
        QueuePair = "queue pairs",
        CompletionQueue = "completion queues",
        SharedReceiveQueue = "shared receive queues",
        MemoryKey = "memory keys",
        ProtectionDomain = "protection domains",
        XrcDomain = "XRC domains",
        DoorbellPage = "doorbell pages",
        InterruptVector = "interrupt vectors",
        TranslationEntry = "address translation entries",
        MulticastAttachment = "multicast attachments",
    }
}
