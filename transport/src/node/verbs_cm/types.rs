//! What goes into a [`VerbsCm`](super::VerbsCm), and what comes out.

use core::net::{IpAddr, SocketAddr};

use bareverbs_mlx4::{Gid, Lid, Mtu, PKey, Psn, QKey, Qpn, queue};
use zerocopy::{transmute, transmute_ref};

use crate::{RejectReason, ServiceId, Transport, cm, wire};

/// Names a connection or a look-up until it is [released](super::VerbsCm::release).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ib_cm_id")]
pub struct CmId(pub(super) cm::ConnectionId);

impl CmId {
    /// A number below the node's count of connections, which no other ID has.
    #[must_use]
    pub fn index(self) -> usize {
        self.0.index()
    }
}

/// The port to find a path to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// The port with this GID.
    Gid(Gid),
    /// The port with this address.
    Ip(IpAddr),
}

/// What a path is for. A subnet manager's policy may give each service and class another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Purpose {
    /// The service that is to be reached.
    pub service: ServiceId,
    /// The IP type of service.
    pub type_of_service: u8,
    /// Without one, a partition that the peer shares is found.
    pub partition: Option<PKey>,
}

/// The way to a port or a group.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "ibv_sa_path_rec")]
pub struct PathRecord {
    /// The path as a queue pair or a destination takes it.
    pub path: queue::Path,
    /// Our GID.
    pub source: Gid,
    /// The peer's GID, or the group's.
    pub destination: Gid,
    /// Our LID; unassigned on Ethernet.
    pub source_lid: Lid,
    /// The partition.
    pub pkey: PKey,
    /// The largest payload of a packet.
    pub mtu: Mtu,
    /// A packet lives at most 4.096 µs × 2 to this power.
    pub packet_lifetime: u8,
    pub(super) found: crate::path::Path,
}

/// This side's queue pair and limits, for a request or a reply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[doc(alias = "rdma_conn_param")]
pub struct Offer {
    /// The kind of queue pair.
    pub transport: Transport,
    /// Its number.
    pub qpn: Qpn,
    /// The key of a datagram queue pair.
    pub qkey: QKey,
    /// Whether it draws on a shared receive queue.
    pub shared_receive_queue: bool,
    /// Reads and atomics of the peer's that may be outstanding here.
    pub responder_resources: u8,
    /// Reads and atomics of ours that may be outstanding.
    pub initiator_depth: u8,
    /// For both queue pairs; the connecting side decides.
    pub retry_count: u8,
    /// For the peer's queue pair, when this side has no receive posted.
    pub rnr_retry_count: u8,
    /// The exponent of the ACK timeout, instead of the one that follows from the path.
    pub ack_timeout: Option<u8>,
}

impl From<&Offer> for cm::Offer {
    fn from(offer: &Offer) -> Self {
        Self {
            transport: offer.transport,
            qpn: offer.qpn,
            qkey: offer.qkey,
            shared_receive_queue: offer.shared_receive_queue,
            responder_resources: offer.responder_resources,
            initiator_depth: offer.initiator_depth,
            retry_count: offer.retry_count,
            rnr_retry_count: offer.rnr_retry_count,
            ack_timeout: offer.ack_timeout,
            ..Self::default()
        }
    }
}

/// What the peer's request or reply asks this side's queue pair to be set to.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Terms {
    /// The way to the peer.
    pub path: PathRecord,
    /// The peer's queue pair.
    pub peer_qpn: Qpn,
    /// Its key, if it takes datagrams.
    pub peer_qkey: QKey,
    /// Whether it draws on a shared receive queue.
    pub peer_has_srq: bool,
    /// Whether it sends end-to-end credits.
    pub peer_has_flow_control: bool,
    /// The first sequence number to send.
    pub send_psn: Psn,
    /// The first to expect.
    pub receive_psn: Psn,
    /// The reads and atomics that the peer wants to have outstanding here.
    pub responder_resources: u8,
    /// Those of ours that it serves at once.
    pub initiator_depth: u8,
    /// The exponent of the ACK timeout.
    pub ack_timeout: u8,
    /// How often a packet is sent again.
    pub retry_count: u8,
    /// How often a message is, while the peer has no receive for it.
    pub rnr_retry_count: u8,
}

/// Where a [`CmId`] stands. It may have passed other states since it was last looked at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The program's last message awaits its answer.
    Waiting,
    /// The peer asks: bring the queue pair up and [`accept`](super::VerbsCm::accept), or reject.
    Requested,
    /// The peer has accepted: bring the queue pair up and [`confirm`](super::VerbsCm::confirm), or reject.
    Replied,
    /// The connection is up, or the look-up has its answer.
    Established,
    /// The peer is leaving: stop the queue pair and [`disconnect`](super::VerbsCm::disconnect).
    DisconnectRequested,
    /// One side has disconnected, or this one has rejected or answered a look-up.
    Closed,
    /// The peer has refused.
    Rejected(RejectReason),
    /// A message went unanswered, by the peer or by the program.
    TimedOut,
    /// The peer has restarted, and uses its queue pair number for another connection.
    Stale,
}

impl From<cm::State> for State {
    fn from(state: cm::State) -> Self {
        use cm::{Ending, State::*};
        match state {
            Prepared | RequestSent | Waiting | Accepted | ReplySent | DisconnectSent => {
                Self::Waiting
            }
            Requested => Self::Requested,
            Replied => Self::Replied,
            Established => Self::Established,
            DisconnectRequested => Self::DisconnectRequested,
            Vacant | Closed(Ending::Local | Ending::Peer) => Self::Closed,
            Closed(Ending::Rejected(reason)) => Self::Rejected(reason),
            Closed(Ending::TimedOut) => Self::TimedOut,
            Closed(Ending::Stale) => Self::Stale,
        }
    }
}

/// What starts the private data of a request that is addressed by IP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpHeader {
    /// The sender's address and port.
    pub source: SocketAddr,
    /// The address that it has asked for.
    pub destination: IpAddr,
}

impl IpHeader {
    /// Its length on the wire.
    pub const LEN: usize = size_of::<wire::cm::IpHeader>();

    /// The header at the start of `private_data`, if that is one.
    #[must_use]
    pub fn parse(private_data: &[u8]) -> Option<Self> {
        let header: &wire::cm::IpHeader =
            transmute_ref!(private_data.first_chunk::<{ Self::LEN }>()?);
        Some(Self {
            source: cm::source_of(header)?,
            destination: cm::read_address(header, &header.destination)?.to_ip(),
        })
    }

    /// None if the addresses are of different versions.
    #[must_use]
    pub fn to_bytes(&self) -> Option<[u8; Self::LEN]> {
        cm::make_header(self.source, self.destination).map(|header| transmute!(header))
    }
}
