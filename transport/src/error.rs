//! Why a call failed, and why a connection ended.

use core::fmt;
use core::net::IpAddr;

use bareverbs_mlx4::queue::{Failure, PostError};
use bareverbs_mlx4::{Gid, MemoryError, PKey, PortNumber, PortState, QpEvent, Refused};

use crate::{CmError, DeviceError, ParseAddressError, RejectReason, RoceVersion, SaError};

/// Why a call failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
// So that it is copied in whole words.
#[repr(usize)]
pub enum Error {
    /// The card, its driver or the platform refused.
    #[error(transparent)]
    Device(#[from] DeviceError),
    /// The connection manager refused; nothing was sent.
    #[error(transparent)]
    Cm(#[from] CmError),
    /// A request was not posted.
    #[error(transparent)]
    Post(#[from] PostError),
    /// A posted request failed.
    #[error(transparent)]
    Request(#[from] Failure),
    /// The connection has ended, or was never made.
    #[error(transparent)]
    Closed(#[from] Closed),
    /// A channel or its peer broke the protocol.
    #[error(transparent)]
    Channel(#[from] ChannelError),
    /// The text is no address.
    #[error(transparent)]
    Address(#[from] ParseAddressError),
    /// An IP address or group cannot be used.
    #[cfg(feature = "ip")]
    #[error(transparent)]
    Ip(#[from] crate::IpError),
    /// The address to connect to is a listener's, a group's, or no other host's.
    #[error("the address names no single host to connect to")]
    NoHost,
    /// The handle's connection or listener is gone, or the handle belongs to another node.
    #[error("the handle names no connection or listener of this node")]
    StaleHandle,
    /// The request has been rejected, or the peer has given up on it.
    #[error("the connection request is no longer open")]
    RequestGone,
    /// A datagram endpoint cannot serve a look-up that came in on its node's other port.
    #[error("the look-up came in on port {0}, and the endpoint is on the other")]
    WrongPort(PortNumber),
    /// The request came in this partition, and the connection is tied to another.
    #[error("the request came in partition {0}, and the connection is in another")]
    WrongPartition(PKey),
    /// The call is for an endpoint made with [`Options::datagram`](crate::Options::datagram).
    #[error("the connection is not a datagram endpoint")]
    NotDatagram,
    /// The port cannot carry traffic yet.
    #[error("port {port} is not active: {state}")]
    PortNotActive {
        /// Which port.
        port: PortNumber,
        /// How far it has come.
        state: PortState,
    },
    /// A blocking call reached its deadline. What it waited for goes on.
    #[error("timed out waiting for {0}")]
    TimedOut(&'static str),
}

impl Error {
    /// Whether the same call may succeed after more polling.
    pub fn is_busy(&self) -> bool {
        matches!(
            self,
            Self::Device(DeviceError::Busy) | Self::Post(PostError::Full)
        )
    }

    /// Whether it only follows from the end of a connection, whose cause the node has or will have.
    pub(crate) fn is_aftermath(&self) -> bool {
        matches!(
            self,
            Self::Request(Failure::Flushed | Failure::CardStopped)
                | Self::Post(PostError::Closed | PostError::CardStopped)
        )
    }
}

impl From<bareverbs_hal::Error> for Error {
    fn from(error: bareverbs_hal::Error) -> Self {
        Self::Device(error.into())
    }
}

impl From<bareverbs_hal::OutOfTableMemory> for Error {
    fn from(error: bareverbs_hal::OutOfTableMemory) -> Self {
        Self::Device(error.into())
    }
}

impl From<MemoryError> for Error {
    fn from(error: MemoryError) -> Self {
        Self::Device(error.into())
    }
}

/// Keeps the reason, and drops what was refused.
impl<T, E: Into<Error>> From<Refused<T, E>> for Error {
    fn from(refused: Refused<T, E>) -> Self {
        refused.error.into()
    }
}

/// Why a connection is over. The first cause is the one that is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Closed {
    /// This side disconnected or shut down, with every request delivered, or aborted.
    #[error("the connection was closed here")]
    Here,
    /// This side disconnected, and some requests failed or had not arrived in its
    /// [`linger`](crate::Options::linger) time.
    #[error("the connection was closed here, and its last requests were not delivered")]
    Undelivered,
    /// The peer's card has stopped answering: see [`keep_alive`](crate::Options::keep_alive).
    #[error("the peer has stopped answering")]
    PeerDead,
    /// The peer disconnected.
    #[error("the peer disconnected")]
    ByPeer,
    /// The peer refused. [`Stage::Closing`](crate::Stage::Closing) has its private data.
    #[error("the peer rejected the connection: {0}")]
    #[doc(alias = "RDMA_CM_EVENT_REJECTED")]
    Rejected(RejectReason),
    /// A set-up message was never answered.
    #[error(transparent)]
    #[doc(alias = "RDMA_CM_EVENT_UNREACHABLE")]
    NoAnswer(Silence),
    /// The peer has restarted and forgotten the connection.
    #[error("the peer has restarted")]
    PeerRestarted,
    /// The subnet manager gave no path to the peer.
    #[error("no path to the peer: {0}")]
    #[doc(alias = "RDMA_CM_EVENT_ROUTE_ERROR")]
    NoPath(SaError),
    /// The subnet manager did not let the port join a multicast group.
    #[cfg(feature = "ipoib")]
    #[error("cannot join the multicast group: {0}")]
    NoGroup(SaError),
    /// Nobody answers for the IP address, or the port cannot use its own.
    #[cfg(feature = "ip")]
    #[error(transparent)]
    Ip(crate::IpError),
    /// The port has no IP address in the destination's subnet, and no gateway.
    #[error("no route to {0}: the port has no IP address in its subnet, and no gateway")]
    #[doc(alias = "RDMA_CM_EVENT_ADDR_ERROR")]
    NoRoute(IpAddr),
    /// The port stopped being active, or left the partition, during set-up.
    #[error("port {0} went down or left the partition")]
    PortLost(PortNumber),
    /// The port's P_Key table has no entry for the partition.
    #[error("port {port} is not in partition {partition}")]
    NotInPartition {
        /// Which port.
        port: PortNumber,
        /// The partition that was asked for.
        partition: PKey,
    },
    /// A request failed, which ends a connection.
    #[error("a request failed: {0}")]
    Failed(Failure),
    /// A request failed while nobody polled the connection. Its completion has the cause.
    #[error("a request failed; polling the connection gives the cause")]
    Broken,
    /// The peer asked for memory that it has no right to.
    #[error("the peer asked for memory that it has no right to")]
    AccessViolation,
    /// The peer sent a request that this side cannot serve.
    #[error("the peer sent an invalid request")]
    InvalidRequest,
    /// The card gave up on the queue pair.
    #[error("the card reported a fatal error on the queue pair")]
    QueueFault,
    /// The card refused a command, or has failed.
    #[error(transparent)]
    Device(DeviceError),
}

impl Closed {
    /// As the error of a call, so that a busy card shows as [busy](Error::is_busy).
    pub(crate) fn into_error(self) -> Error {
        match self {
            Self::Device(error) => error.into(),
            reason => reason.into(),
        }
    }

    pub(crate) fn from_event(event: QpEvent) -> Option<Self> {
        match event {
            QpEvent::AccessViolation => Some(Self::AccessViolation),
            QpEvent::InvalidRequest => Some(Self::InvalidRequest),
            QpEvent::PeerDead => Some(Self::PeerDead),
            QpEvent::Fatal => Some(Self::QueueFault),
            QpEvent::Failed(failure) => Some(Self::Failed(failure)),
            _ => None,
        }
    }
}

/// How the peer broke the channel's protocol, or how this side was about to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum ChannelError {
    /// The private data is no greeting.
    #[error("the peer does not speak the channel protocol")]
    NotAChannel,
    /// The greeting is of another version.
    #[error("the peer speaks version {0} of the channel protocol, not 1")]
    Version(u8),
    /// The greeting offers no credit, or messages too small for an offer.
    #[error("the peer has no room for messages")]
    NoRoom,
    /// A frame has no header, an unknown kind or the wrong size.
    #[error("the peer sent a malformed frame")]
    BadFrame,
    /// More credits came back than were spent.
    #[error("the peer returned credits that were never spent")]
    UnearnedCredit,
    /// A message came without a credit, or after the end.
    #[error("the peer sent a message that it had no credit for")]
    Overrun,
    /// This side has already sent the end.
    #[error("this side has finished sending")]
    Finished,
    /// The peer could not fetch an offer.
    #[error(
        "the peer cannot read large messages: this side's access or an end's read depth forbids it"
    )]
    NoReads,
    /// The next thing to read is not an offer.
    #[error("no large message is waiting")]
    NoOffer,
    /// The next thing to read is a large message, which a byte stream does not carry.
    #[error("the peer offered a large message in a byte stream")]
    OfferInStream,
}

/// Who did not answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Silence {
    /// The address that was used.
    pub gid: Gid,
    /// On Ethernet, the version that was used, which the peer may not speak.
    pub roce: Option<RoceVersion>,
}

impl fmt::Display for Silence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "no answer from {}", self.gid)?;
        f.write_str(match self.roce {
            None => "",
            Some(RoceVersion::V1) => " over RoCE v1",
            Some(RoceVersion::V2) => " over RoCE v2",
        })
    }
}

impl core::error::Error for Silence {}
