//! Why a disk, or one of its requests, failed.

use bareverbs::{Closed, DeviceError, PostError, Refused};

use crate::{LoginStatus, NvmeStatus, ScsiStatus};

/// Why a disk, or one of its requests, failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The node refused, or a connection failed.
    #[error(transparent)]
    Node(bareverbs::Error),
    /// An NVMe command failed.
    #[error("the target answered: {0}")]
    Nvme(NvmeStatus),
    /// A SCSI command failed.
    #[error("the target answered: {0}")]
    Scsi(ScsiStatus),
    /// An iSCSI login failed.
    #[error("the target refused the login: {0}")]
    Login(LoginStatus),
    /// The target turned a queue or a message down, for this reason.
    #[error("the target refused: {0}")]
    Refused(&'static str),
    /// The target asked to end the session, is not done with the last one, or changed its list
    /// while that was read.
    #[error("the target {0}")]
    Interrupted(&'static str),
    /// The target broke the protocol, by sending this.
    #[error("the target broke the protocol: it sent {0}")]
    Protocol(&'static str),
    /// The target or the disk needs this, which is not offered.
    #[error("not supported: {0}")]
    Unsupported(&'static str),
    /// Nothing at the address has the URL's name. tgt also says so to a host that it does not admit.
    #[error("the address has no target of that name, or none that admits this host's name")]
    NoSuchTarget,
    /// The target has no such namespace or LUN.
    #[error("the target has no such namespace or LUN")]
    NoSuchDisk,
    /// The LUN is a SCSI device of this other type, such as the controller that is tgt's LUN 0.
    #[error("the LUN is not a disk, but a SCSI device of type {0:#04x}")]
    NotADisk(u8),
    /// After a reconnection the URL led to a disk that differs in this.
    #[error("the target now has another disk at this URL: its {0} differs")]
    DiskChanged(&'static str),
    /// The target did not answer this within the [timeout](crate::Options::timeout).
    #[error("timed out waiting for {0}")]
    TimedOut(&'static str),
    /// The request passes the end of the disk.
    #[error("the request passes the end of the disk, which has {disk_bytes} bytes")]
    PastEnd {
        /// The disk's size.
        disk_bytes: u64,
    },
    /// The length of a request's buffer is no multiple of the block size.
    #[error("the buffer does not hold a whole number of blocks of {block_size} bytes")]
    PartialBlock {
        /// The disk's block size.
        block_size: u32,
    },
    /// The disk is write-protected.
    #[error("the disk is write-protected")]
    ReadOnly,
    /// As many requests as the [depth](crate::Options::depth) have not been collected.
    #[error("the disk's queue is full")]
    Busy,
    /// The disk has been closed.
    #[error("the disk has been closed")]
    Closed,
    /// An argument makes no sense, for this reason.
    #[error("{0}")]
    Invalid(&'static str),
}

/// What may still make a failed command succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Remedy {
    None,
    Retry,
    /// Something has changed at the target, so the disk must be identified again.
    Reconnect,
}

impl Error {
    /// Whether the same call may succeed once a completion has been collected.
    pub fn is_busy(&self) -> bool {
        *self == Self::Busy
    }

    pub(crate) fn remedy(&self) -> Remedy {
        match self {
            Self::Nvme(status) => status.remedy(),
            Self::Scsi(status) => status.remedy(),
            _ => Remedy::None,
        }
    }
}

macro_rules! from_node {
    ($($source:ty),*) => {$(
        impl From<$source> for Error {
            fn from(error: $source) -> Self {
                Self::Node(error.into())
            }
        }
    )*};
}

from_node!(
    bareverbs::Error,
    bareverbs::Failure,
    bareverbs::MemoryError,
    bareverbs::hal::OutOfTableMemory,
    Closed,
    DeviceError,
    PostError
);

/// Keeps the reason, and drops what was refused.
impl<T, E: Into<Error>> From<Refused<T, E>> for Error {
    fn from(refused: Refused<T, E>) -> Self {
        refused.error.into()
    }
}
