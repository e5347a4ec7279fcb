//! What goes into the connection manager, and what comes out.

use core::fmt;

use bareverbs_mlx4::queue::Probe;
use bareverbs_mlx4::{Access, Mtu, Psn, QKey, Qpn};

use super::RejectReason;
use crate::path::Path;
use crate::wire::cm::IpHeader;

const PROBE_BY_READ: QKey = QKey::new(u32::from_be_bytes(*b"bvRd"));
const NO_PROBE: QKey = QKey::new(u32::from_be_bytes(*b"bvNo"));

/// Names a connection until it is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ConnectionId {
    pub(super) index: u32,
    pub(super) generation: u32,
}

impl ConnectionId {
    /// Below the capacity, and unique among connections that have not been released.
    pub(crate) fn index(self) -> usize {
        self.index as usize
    }
}

/// Names a listener until it is stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ListenerId {
    pub(super) index: u32,
    pub(super) generation: u32,
}

impl ListenerId {
    /// Below the capacity, and unique among listeners.
    pub(crate) fn index(self) -> usize {
        self.index as usize
    }
}

/// The kind of queue pair on both sides.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_qp_type")]
pub enum Transport {
    /// Reliable connection.
    #[default]
    #[doc(alias = "IBV_QPT_RC")]
    Rc,
    /// Unreliable connection.
    #[doc(alias = "IBV_QPT_UC")]
    Uc,
    /// Extended reliable connection: the side that connects sends, the side that listens receives.
    #[doc(alias("IBV_QPT_XRC_SEND", "IBV_QPT_XRC_RECV"))]
    Xrc,
    /// Datagrams: there is no connection, only a look-up of the service's queue pair.
    #[doc(alias = "IBV_QPT_UD")]
    Ud,
}

/// One side's queue pair and limits. Times are exponents: 4.096 µs × 2^n.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Offer {
    pub(crate) transport: Transport,
    pub(crate) qpn: Qpn,
    /// A datagram endpoint's key; for a connection, its [`probe_hint`](Self::probe_hint).
    pub(crate) qkey: QKey,
    pub(crate) shared_receive_queue: bool,
    /// How many reads and atomics of the peer's may be outstanding here.
    pub(crate) responder_resources: u8,
    /// How many of its own this side would like to have outstanding.
    pub(crate) initiator_depth: u8,
    /// For both queue pairs; the connecting side decides.
    pub(crate) retry_count: u8,
    /// For the *peer's* queue pair, when this side has no receive posted. Seven is for ever.
    pub(crate) rnr_retry_count: u8,
    /// The largest that the connecting side proposes.
    pub(crate) mtu: Mtu,
    /// Instead of the one that follows from the path.
    pub(crate) ack_timeout: Option<u8>,
    /// How long a management message waits for its answer; the connecting side decides.
    pub(crate) response_timeout: u8,
    /// How often a management message is repeated; the connecting side decides.
    pub(crate) retries: u8,
}

impl Default for Offer {
    fn default() -> Self {
        Self {
            transport: Transport::Rc,
            qpn: Qpn::default(),
            qkey: QKey::default(),
            shared_receive_queue: false,
            responder_resources: 0,
            initiator_depth: 0,
            retry_count: Self::MAX_RETRY_COUNT,
            rnr_retry_count: Self::MAX_RETRY_COUNT,
            mtu: Mtu::Bytes4096,
            ack_timeout: None,
            response_timeout: Self::ABOUT_A_SECOND,
            retries: Self::MAX_RETRIES,
        }
    }
}

impl Offer {
    const MAX_RETRY_COUNT: u8 = 7;
    const MAX_RETRIES: u8 = 15;
    const ABOUT_A_SECOND: u8 = 18;

    /// A keep-alive write would end a connection that allows no writes, so such a one says what it
    /// takes instead. It does so in the Q_Key of its REQ or REP, which RC has no use for.
    pub(crate) fn probe_hint(access: Access) -> QKey {
        match access {
            _ if access.contains(Access::REMOTE_WRITE) => QKey::new(0),
            _ if access.contains(Access::REMOTE_READ) => PROBE_BY_READ,
            _ => NO_PROBE,
        }
    }

    /// With every number within its field on the wire.
    pub(super) fn clamped(&self) -> Self {
        use super::timers::MAX_EXPONENT;
        Self {
            retry_count: self.retry_count.min(Self::MAX_RETRY_COUNT),
            rnr_retry_count: self.rnr_retry_count.min(Self::MAX_RETRY_COUNT),
            ack_timeout: self.ack_timeout.map(|exponent| exponent.min(MAX_EXPONENT)),
            response_timeout: self.response_timeout.min(MAX_EXPONENT),
            retries: self.retries.min(Self::MAX_RETRIES),
            ..*self
        }
    }
}

/// What this side's queue pair is to be set to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Agreement {
    pub(crate) path: Path,
    pub(crate) remote_qpn: Qpn,
    pub(crate) remote_qkey: QKey,
    pub(crate) send_psn: Psn,
    pub(crate) receive_psn: Psn,
    pub(crate) responder_resources: u8,
    pub(crate) initiator_depth: u8,
    pub(crate) ack_timeout: u8,
    pub(crate) retry_count: u8,
    pub(crate) rnr_retry_count: u8,
}

impl Agreement {
    /// The keep-alive probe that the peer's queue pair takes.
    pub(crate) fn probe(&self) -> Option<Probe> {
        match self.remote_qkey {
            PROBE_BY_READ => (self.initiator_depth > 0).then_some(Probe::Read),
            NO_PROBE => None,
            _ => Some(Probe::Write),
        }
    }
}

/// Who asks for a connection, and for what.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request<'c> {
    pub(crate) transport: Transport,
    /// If the service is addressed by IP.
    pub(crate) ip_header: Option<&'c IpHeader>,
    /// The most that the peer's terms allow.
    pub(crate) terms: &'c Agreement,
}

/// Where a connection stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub(crate) enum State {
    /// No such connection.
    #[default]
    Vacant,
    /// Needs a path, and `start`.
    Prepared,
    RequestSent,
    /// The peer has accepted: bring the queue pair up, then `confirm`.
    Replied,
    /// In a listener's backlog.
    Waiting,
    /// Needs `accept` or `reject`.
    Requested,
    /// Bring the queue pair up, then `reply`.
    Accepted,
    ReplySent,
    Established,
    DisconnectSent,
    /// The peer is leaving: stop the queue pair, then `disconnect`.
    DisconnectRequested,
    Closed(Ending),
}

/// Why a connection is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub(crate) enum Ending {
    /// This side disconnected, rejected, or answered a datagram look-up.
    Local,
    /// The peer disconnected.
    Peer,
    /// The peer rejected the request or the reply.
    Rejected(RejectReason),
    /// A message went unanswered, by the peer or by this side's program.
    TimedOut,
    /// The peer has restarted, and uses this connection's queue pair for another.
    Stale,
}

/// Which of the peer's messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// REQ, REP, SIDR_REQ or SIDR_REP, without an IP header.
    Opening,
    /// The later of MRA and RTU.
    Progress,
    /// REJ, DREQ, DREP, or a SIDR_REP that refuses.
    Closing,
}

/// A message that carries private data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum CmMessage {
    /// REQ, addressed by service ID or GID.
    Request,
    /// REQ, addressed by IP.
    IpRequest,
    /// MRA.
    Acknowledgement,
    /// REJ.
    Reject,
    /// REP.
    Reply,
    /// RTU.
    ReadyToUse,
    /// DREQ.
    DisconnectRequest,
    /// DREP.
    DisconnectReply,
    /// SIDR_REQ, addressed by service ID or GID.
    Lookup,
    /// SIDR_REQ, addressed by IP.
    IpLookup,
    /// SIDR_REP.
    LookupReply,
}

impl CmMessage {
    /// How many bytes of private data it carries.
    pub const fn capacity(self) -> usize {
        match self {
            Self::Request => 92,
            Self::IpRequest => Self::Request.capacity() - size_of::<IpHeader>(),
            Self::Acknowledgement => 222,
            Self::Reject => 148,
            Self::Reply => 196,
            Self::ReadyToUse | Self::DisconnectReply => 224,
            Self::DisconnectRequest => 220,
            Self::Lookup => 216,
            Self::IpLookup => Self::Lookup.capacity() - size_of::<IpHeader>(),
            Self::LookupReply => 136,
        }
    }

    /// Refuses data that does not fit.
    pub(crate) fn check(self, data: &[u8]) -> Result<(), Error> {
        let (length, limit) = (data.len(), self.capacity());
        if length > limit {
            return Err(Error::PrivateDataTooLong {
                message: self,
                length,
                limit,
            });
        }
        Ok(())
    }
}

impl fmt::Display for CmMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Request => "REQ",
            Self::IpRequest => "REQ addressed by IP",
            Self::Acknowledgement => "MRA",
            Self::Reject => "REJ",
            Self::Reply => "REP",
            Self::ReadyToUse => "RTU",
            Self::DisconnectRequest => "DREQ",
            Self::DisconnectReply => "DREP",
            Self::Lookup => "SIDR_REQ",
            Self::IpLookup => "SIDR_REQ addressed by IP",
            Self::LookupReply => "SIDR_REP",
        })
    }
}

/// Why the connection manager refused a call. Nothing was sent or changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[repr(u32)]
pub enum Error {
    /// The private data does not fit the message.
    #[error("{length} bytes of private data do not fit: a {message} carries at most {limit}")]
    PrivateDataTooLong {
        /// The message that was to carry it.
        message: CmMessage,
        /// How much was given.
        length: usize,
        /// How much fits.
        limit: usize,
    },
    /// Addressed by GID and port, the private data does not start with a zero.
    #[error(
        "by GID and port, Linux zeroes byte 0 of the private data when sending and refuses any \
         other value when receiving: start with two zero bytes, or connect by IP or service ID"
    )]
    FirstByteNotZero,
    /// Addressed by GID and port, the private data looks like an IP header.
    #[error(
        "by GID and port, Linux reads private data whose byte 1 is 0x4? or 0x6? as an IP header: \
         start with two zero bytes, or connect by IP or service ID"
    )]
    LooksLikeIpHeader,
    /// The port has no address of the destination's IP version.
    #[error("the port has no address of the destination's IP version")]
    NoSourceAddress,
    /// The table of connections is full.
    #[error("all {0} connections are in use")]
    TooManyConnections(usize),
    /// The table of listeners is full.
    #[error("all {0} listeners are in use")]
    TooManyListeners(usize),
    /// Another listener takes the same requests.
    #[error("another listener has this address")]
    AddressInUse,
    /// The queue pair is of another kind than the peer asked for.
    #[error("the peer asked for another transport")]
    WrongTransport,
    /// The connection has moved on, or is gone.
    #[error("the connection is not in a state that allows this")]
    WrongState,
}
