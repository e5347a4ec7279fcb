//! The kind, sizes and settings of a new queue pair.

use super::WITH_SRQ;
use super::handle::Srq;
use super::hardware::XrcDomain;
use super::ring::Shape;
use super::rq::ReceiveQueue;
use super::sq::SendQueue;
use super::wqe::{self, AFTER_CTRL, AFTER_RADDR, CHUNK, DatagramSeg, LONGEST_HEADERS, UNIT};
use crate::error::{Verb, Verbs};
use crate::{Access, Capabilities, Error, Feature, Mtu, PortNumber, QKey};

/// No ring can be deeper, whatever a card claims: completions count entries in 16 bits.
pub(crate) const DEEPEST: u32 = 1 << 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Service {
    Reliable,
    Unreliable,
    Datagram,
    XrcInitiator,
    XrcTarget,
    SubnetManagement,
    GeneralServices,
    /// Sends the general services' RoCE v2 datagrams.
    #[cfg(feature = "roce")]
    GeneralServicesV2,
    Ethernet,
}

impl Service {
    pub(crate) fn is_connected(self) -> bool {
        self.is_reliable() || self == Self::Unreliable
    }

    pub(crate) fn is_reliable(self) -> bool {
        self == Self::Reliable || self.is_xrc()
    }

    /// An XRC target cannot send, and an initiator's probe would have to name one of its peer's queues.
    pub(crate) fn can_probe(self) -> bool {
        self == Self::Reliable
    }

    pub(crate) fn is_xrc(self) -> bool {
        self.is_xrc_initiator() || self.is_xrc_target()
    }

    pub(crate) fn is_xrc_initiator(self) -> bool {
        WITH_SRQ && self == Self::XrcInitiator
    }

    pub(crate) fn is_xrc_target(self) -> bool {
        WITH_SRQ && self == Self::XrcTarget
    }

    pub(crate) fn is_raw(self) -> bool {
        cfg!(feature = "roce") && self == Self::Ethernet
    }

    pub(crate) fn is_management(self) -> bool {
        !self.is_connected() && self != Self::Datagram && !self.is_raw()
    }

    fn feature(self) -> Option<Feature> {
        match self {
            Self::Reliable => Some(Feature::ReliableConnection),
            Self::Unreliable => Some(Feature::UnreliableConnection),
            Self::Datagram => Some(Feature::Datagram),
            _ if self.is_xrc() => Some(Feature::Xrc),
            _ => None,
        }
    }

    /// The most that comes before the payload in a send entry that may have a list or inline data.
    pub(super) fn header(self) -> usize {
        match self {
            _ if self.is_connected() => AFTER_RADDR,
            // The ICRC takes a unit after the payload.
            _ if self.is_management() => wqe::inline_end(AFTER_CTRL, LONGEST_HEADERS) + UNIT,
            Self::Datagram => AFTER_CTRL + size_of::<DatagramSeg>(),
            _ => AFTER_CTRL,
        }
    }

    pub(crate) fn verbs(self, card: &Capabilities) -> Verbs {
        let target = if self.is_xrc_initiator() {
            Verb::Targeted
        } else {
            Verb::Untargeted
        };
        let verbs = Verbs::NONE.with(target);
        let reliable = self.is_reliable();
        match self {
            _ if self.is_xrc_target() => Verbs::NONE,
            Self::Datagram => verbs.with(Verb::Datagram),
            _ if self.is_raw() => verbs.with(Verb::Frame),
            _ if self.is_management() => verbs.with(Verb::Management),
            _ => verbs
                .with(Verb::Send)
                .with(Verb::Write)
                .with_if(Verb::Read, reliable)
                .with_if(Verb::Atomic, reliable && card.has(Feature::Atomics))
                .with_if(
                    Verb::RemoteInvalidate,
                    reliable && card.has(Feature::RemoteInvalidate),
                )
                .with_if(Verb::Invalidate, card.has(Feature::LocalInvalidate))
                .with_if(
                    Verb::Bind,
                    card.has(Feature::MemoryWindow) || card.has(Feature::MemoryWindowType2),
                )
                .with_if(Verb::FastRegister, card.has(Feature::FastRegistration)),
        }
    }

    pub(crate) fn longest_message(self, card: &Capabilities) -> u32 {
        match self {
            Self::Datagram => Mtu::Bytes4096.bytes() as u32,
            _ => card.max_message_bytes.min(wqe::LONGEST_SEGMENT as u32),
        }
    }
}

/// The kind and sizes of a queue pair.
#[doc(alias = "ibv_qp_init_attr")]
#[derive(Clone, Debug)]
#[must_use]
pub struct QpOptions {
    pub(crate) service: Service,
    pub(crate) port: PortNumber,
    pub(crate) qkey: QKey,
    pub(crate) pkey_index: u8,
    pub(crate) mac_index: u8,
    pub(crate) access: Access,
    pub(crate) tag: u32,
    pub(crate) srq: Option<Srq>,
    pub(crate) domain: Option<XrcDomain>,
    send_depth: u32,
    receive_depth: u32,
    pub(crate) segments: u32,
    pub(crate) inline: u32,
    pub(crate) supervised: bool,
}

impl QpOptions {
    pub(crate) const DEPTH: u32 = 64;

    pub(crate) const fn new(service: Service, port: PortNumber, qkey: QKey) -> Self {
        Self {
            service,
            port,
            qkey,
            pkey_index: 0,
            mac_index: 0,
            access: Access::empty(),
            tag: 0,
            srq: None,
            domain: None,
            send_depth: Self::DEPTH,
            receive_depth: Self::DEPTH,
            segments: 1,
            inline: 0,
            supervised: false,
        }
    }

    const fn connected(service: Service) -> Self {
        Self::new(service, PortNumber::One, QKey::new(0))
    }

    /// A reliable connection (RC). Its [`Route`](crate::queue::Route) will choose the port.
    pub const fn reliable() -> Self {
        Self::connected(Service::Reliable)
    }

    /// An unreliable connection (UC): sends and writes, with no acknowledgements.
    pub const fn unreliable() -> Self {
        Self::connected(Service::Unreliable)
    }

    /// Unreliable datagrams (UD) on `port`, from senders that know `qkey`. It is ready at once.
    pub const fn datagram(port: PortNumber, qkey: QKey) -> Self {
        Self::new(Service::Datagram, port, qkey)
    }

    /// The sending end of an XRC connection, which reaches any shared receive queue in the domain
    /// of its target.
    #[cfg(feature = "srq")]
    pub const fn xrc_initiator() -> Self {
        Self::connected(Service::XrcInitiator)
    }

    /// The receiving end of an XRC connection. Its messages complete in the sets of the domain's
    /// shared receive queues.
    #[cfg(feature = "srq")]
    pub fn xrc_target(domain: &XrcDomain) -> Self {
        Self {
            domain: Some(domain.clone()),
            ..Self::connected(Service::XrcTarget)
        }
    }

    /// Raw Ethernet frames on `port`. It is ready at once, and receives for the addresses that it
    /// is attached to.
    #[cfg(feature = "roce")]
    pub const fn ethernet(port: PortNumber) -> Self {
        Self::new(Service::Ethernet, port, QKey::new(0))
    }

    /// Sets how many sends can be outstanding: at least 1, and 64 unless set.
    #[doc(alias = "max_send_wr")]
    pub const fn send_depth(mut self, depth: u32) -> Self {
        self.send_depth = depth;
        self
    }

    /// Sets how many receives can be outstanding: at least 1, and 64 unless set.
    #[doc(alias = "max_recv_wr")]
    pub const fn receive_depth(mut self, depth: u32) -> Self {
        self.receive_depth = depth;
        self
    }

    /// Sets the longest scatter list, in either direction: at least 1.
    #[doc(alias("max_send_sge", "max_recv_sge"))]
    pub const fn segments(mut self, segments: u32) -> Self {
        self.segments = segments;
        self
    }

    /// Makes room for at least this many bytes of inline data. Unless set there is room for 44 in a
    /// send on a connection, 28 in a write and 60 in a datagram.
    #[doc(alias = "max_inline_data")]
    pub const fn inline(mut self, bytes: u32) -> Self {
        self.inline = bytes;
        self
    }

    /// Lets the peer read, write or do atomics where a key allows it too. Unless set it cannot.
    pub const fn access(mut self, access: Access) -> Self {
        self.access = access;
        self
    }

    /// Lets the device [watch its sends](crate::Device::query_sends) and probe its peer. If its set
    /// is dropped with sends outstanding, it then stays until it is destroyed.
    pub const fn supervised(mut self, supervised: bool) -> Self {
        self.supervised = supervised;
        self
    }

    /// Whether it needs room for a probe, in its ring and in its set.
    pub(crate) fn has_probes(&self) -> bool {
        self.supervised && self.service.can_probe()
    }

    /// Sets a number of the program's own, which the handle, completions and events carry.
    pub const fn tag(mut self, tag: u32) -> Self {
        self.tag = tag;
        self
    }

    /// Takes receives from `srq`, in the same set, instead of from a queue of its own.
    #[cfg(feature = "srq")]
    pub const fn srq(mut self, srq: Srq) -> Self {
        self.srq = Some(srq);
        self
    }

    /// Sets the entry of the port's P_Key table that datagrams use; 0 unless set.
    pub const fn pkey_index(mut self, index: u8) -> Self {
        self.pkey_index = index;
        self
    }

    /// Sets the entry of the port's MAC table that RoCE datagrams come from; 0 unless set.
    #[cfg(feature = "roce")]
    pub const fn mac_index(mut self, index: u8) -> Self {
        self.mac_index = index;
        self
    }

    /// Its share of a set's [`requests`](crate::queue::SetOptions::requests).
    #[must_use]
    pub fn requests(&self) -> u32 {
        let (send, receive) = self.depths();
        (send.saturating_add(receive)).saturating_add(self.has_probes().into())
    }

    pub(crate) fn shared_queue(&self) -> Option<Srq> {
        self.srq.filter(|_| WITH_SRQ)
    }

    pub(crate) fn max_sge(&self) -> u32 {
        self.segments.max(1)
    }

    fn depths(&self) -> (u32, u32) {
        let has_own_receives = self.shared_queue().is_none() && !self.service.is_xrc();
        let sends = self.send_depth * u32::from(!self.service.is_xrc_target());
        (
            sends.max(1),
            self.receive_depth.max(1) * u32::from(has_own_receives),
        )
    }

    /// Sizes the rings, unless the card cannot have them.
    pub(crate) fn plan(&self, card: &Capabilities) -> Result<QpPlan, Error> {
        let service = self.service;
        service
            .feature()
            .map_or(Ok(()), |feature| card.require(feature))?;
        let can_share = matches!(
            service,
            Service::Reliable | Service::Unreliable | Service::Datagram
        );
        if self.shared_queue().is_some() && !can_share {
            return Err(Error::Invalid(
                "only RC, UC and UD queue pairs can use a shared receive queue",
            ));
        }
        let ((send_depth, receive_depth), segments) = (self.depths(), self.max_sge());
        let most = self.limits(card);
        Error::check_limit("segments in a list", segments, most.segments)?;
        Error::check_limit("inline bytes", self.inline, most.inline)?;
        Error::check_limit("sends in a queue", send_depth, most.send_depth)?;
        Error::check_limit("receives in a queue", receive_depth, most.receive_depth)?;
        Ok(self.layout())
    }

    /// The most that `card` allows a queue pair of this kind.
    #[must_use]
    pub fn limits(&self, card: &Capabilities) -> QpSizes {
        let header = self.service.header();
        let longest = usize::from(card.max_send_entry_bytes).clamp(header + UNIT, wqe::LONGEST);
        let receive_segments = (card.max_receive_segments).saturating_sub(self.overflow_segments());
        let segments = card.max_send_segments.min(receive_segments);
        let entries = card.max_queue_entries.min(DEEPEST);
        let spare = SendQueue::headroom(self.send_stride()) + u32::from(self.has_probes());
        QpSizes {
            send_depth: entries.saturating_sub(spare),
            receive_depth: entries,
            segments: segments.min(((longest - header) / UNIT) as u8).into(),
            inline: wqe::inline_room(header, longest) as u32,
        }
    }

    /// The segments that the driver adds to each receive.
    fn overflow_segments(&self) -> u8 {
        (!self.service.is_connected()).into()
    }

    fn send_stride(&self) -> u32 {
        let header = self.service.header();
        let mut stride = (header + usize::from(self.max_sge() as u8) * UNIT)
            .next_power_of_two()
            .max(CHUNK);
        while stride < wqe::LONGEST && wqe::inline_room(header, stride) < self.inline as usize {
            stride *= 2;
        }
        stride as u32
    }

    /// The rings for sizes that have been checked.
    pub(crate) fn layout(&self) -> QpPlan {
        let (send_depth, receive_depth) = self.depths();
        QpPlan {
            send: SendQueue::shape(
                SendQueue::most_wqes(send_depth, self.has_probes()),
                self.send_stride(),
            ),
            receive: ReceiveQueue::shape(
                receive_depth,
                self.max_sge() + u32::from(self.overflow_segments()),
            ),
            send_depth,
            receive_depth,
        }
    }
}

/// What a queue pair has room for.
#[doc(alias = "ibv_qp_cap")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpSizes {
    /// Outstanding sends.
    pub send_depth: u32,
    /// Outstanding receives of its own.
    pub receive_depth: u32,
    /// Segments in a list.
    pub segments: u32,
    /// Inline bytes in any request.
    pub inline: u32,
}

/// The rings of a queue pair. They share one block, the one with the longer entries first.
#[derive(Clone, Copy)]
pub(crate) struct QpPlan {
    pub(crate) send: Shape,
    pub(crate) receive: Shape,
    pub(crate) send_depth: u32,
    pub(crate) receive_depth: u32,
}

impl QpPlan {
    /// How many requests its send queue keeps room for.
    pub(crate) fn send_places(&self) -> usize {
        super::ring::Wq::<CHUNK, ()>::places(self.send.entries, self.send_depth)
    }

    /// Where the send ring and the receive ring start.
    pub(crate) fn offsets(&self) -> (usize, usize) {
        if self.receive.stride > self.send.stride {
            (self.receive.bytes(), 0)
        } else {
            (0, self.send.bytes())
        }
    }
}
