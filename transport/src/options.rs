//! The kind, size and timeouts of one connection.

use core::time::Duration;

use bareverbs_mlx4::queue::{self, QpOptions};
#[cfg(feature = "srq")]
use bareverbs_mlx4::queue::{Srq, XrcDomain};
use bareverbs_mlx4::{Access, Mtu, PKey, Pd, PortNumber, QKey};

use crate::Transport;
use crate::cm::Offer;

/// The key of Linux's UDP port space.
pub(crate) const DATAGRAM_KEY: QKey = QKey::new(0x0123_4567);

/// Any shorter, and a busy fabric would pass for a dead peer.
const SHORTEST_KEEP_ALIVE: Duration = Duration::from_millis(100);

/// InfiniBand gives times as this unit, doubled some number of times.
const TIME_UNIT_NANOS: u64 = 4096;
const MAX_DOUBLINGS: u8 = 31;

/// The fewest doublings that last `time`. Never zero, which can mean "for ever".
pub(crate) fn doublings(time: Duration) -> u8 {
    let nanos = time.min(doubled(MAX_DOUBLINGS)).as_nanos() as u64;
    let units = nanos.div_ceil(TIME_UNIT_NANOS).max(2);
    units.next_power_of_two().ilog2() as u8
}

pub(crate) fn doubled(count: u8) -> Duration {
    Duration::from_nanos(TIME_UNIT_NANOS << count)
}

/// What a node remembers of the options.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    pub(crate) offer: Offer,
    pub(crate) port: PortNumber,
    pub(crate) rnr_code: Option<u8>,
    pub(crate) manual_replies: bool,
    pub(crate) is_xrc_target: bool,
    keep_alive: Option<Duration>,
    pub(crate) linger: Duration,
    pub(crate) policy: Policy,
}

impl Terms {
    fn watched_time(&self) -> Option<Duration> {
        let is_reliable = matches!(self.offer.transport, Transport::Rc | Transport::Xrc);
        let time = self.keep_alive.filter(|_| is_reliable)?;
        Some(time.max(SHORTEST_KEEP_ALIVE))
    }

    /// A fifth of the keep-alive time passes until the probe, and a fifth until the check that finds it failed.
    pub(crate) fn keep_alive_interval(&self) -> Option<Duration> {
        Some(self.watched_time()? / 5)
    }

    /// The ACK timeout to use on a path that calls for `exponent`. Eight tries, each of which may take
    /// four timeouts, must fit the rest of the keep-alive time.
    pub(crate) fn ack_timeout(&self, exponent: u8) -> u8 {
        let Some(time) = self
            .watched_time()
            .filter(|_| self.offer.ack_timeout.is_none())
        else {
            return exponent;
        };
        let longest = doublings(time / 5 * 3 / 32) - 1;
        // Zero is for ever.
        if exponent == 0 {
            longest
        } else {
            exponent.min(longest)
        }
    }
}

/// The partition and the class of service that a connection asks for.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Policy {
    pub(crate) partition: Option<PKey>,
    pub(crate) dscp: Option<u8>,
    pub(crate) priority: Option<u8>,
    /// The entry of the P_Key table that a datagram endpoint uses, and the key that it held.
    pub(crate) entry: (u8, PKey),
}

impl Policy {
    /// Without the ECN bits: these cards do not slow down for congestion notifications.
    pub(crate) fn type_of_service(&self) -> u8 {
        self.dscp.unwrap_or(0) << 2
    }

    /// Marks the packets of an Ethernet address vector. On InfiniBand the subnet manager has done that.
    pub(crate) fn mark(&self, av: &mut crate::path::AddressVector) {
        if av.ethernet.is_none() {
            return;
        }
        let dscp = self.dscp.unwrap_or(av.traffic_class >> 2);
        av.traffic_class = dscp << 2;
        // Switches map a DSCP to the priority of its top three bits, unless told otherwise.
        let priority = self.priority.or(self.dscp.map(|dscp| dscp >> 3));
        av.service_level = priority.unwrap_or(av.service_level);
    }
}

/// How [`Node::open`](crate::Node::open) makes a connection.
///
/// A peer reaches only memory that is exposed in the connection's protection domain, and unless
/// told otherwise each connection has a new, empty one.
#[derive(Clone, Debug)]
#[must_use]
#[doc(alias("rdma_conn_param", "ibv_qp_init_attr", "rdma_set_option"))]
pub struct Options {
    pub(crate) terms: Terms,
    pub(crate) pd: Option<Pd>,
    #[cfg(feature = "srq")]
    domain: Option<XrcDomain>,
    #[cfg(feature = "srq")]
    srq: Option<Srq>,
    pub(crate) access: Access,
    pub(crate) send_depth: u32,
    pub(crate) receive_depth: u32,
    inline: u32,
    segments: u32,
    pub(crate) own_interrupt: bool,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident($value:ident: $type:ty) => $($field:ident).+ = $new:expr;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $value: $type) -> Self {
            self.$($field).+ = $new;
            self
        }
    )*};
}

impl Options {
    /// A reliable connection.
    pub fn new() -> Self {
        Self::of(Transport::Rc)
    }

    /// An unreliable connection: sends and writes, which may be lost.
    pub fn unreliable() -> Self {
        Self::of(Transport::Uc)
    }

    /// The side of an XRC connection that connects, and sends.
    #[cfg(feature = "srq")]
    pub fn xrc_initiator() -> Self {
        Self::of(Transport::Xrc)
    }

    /// The side of an XRC connection that accepts, and delivers to the shared queues of `domain`.
    #[cfg(feature = "srq")]
    pub fn xrc_target(domain: &XrcDomain) -> Self {
        Self {
            domain: Some(domain.clone()),
            ..Self::of(Transport::Xrc)
        }
    }

    /// A datagram endpoint. It can send and receive at once; connecting it looks a service up, and
    /// accepting with it answers a look-up. Both can be done any number of times.
    ///
    /// A datagram that is longer than its receive is dropped. Receives of the port's MTU plus 40
    /// bytes take any.
    pub fn datagram() -> Self {
        Self::of(Transport::Ud)
    }

    fn of(transport: Transport) -> Self {
        let offer = Offer {
            transport,
            qkey: DATAGRAM_KEY,
            ..Offer::default()
        };
        let options = Self {
            terms: Terms {
                offer,
                port: PortNumber::One,
                rnr_code: None,
                manual_replies: false,
                is_xrc_target: false,
                keep_alive: Some(Duration::from_secs(30)),
                linger: Duration::from_secs(10),
                policy: Policy::default(),
            },
            pd: None,
            #[cfg(feature = "srq")]
            domain: None,
            #[cfg(feature = "srq")]
            srq: None,
            access: Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC,
            send_depth: 64,
            receive_depth: 64,
            inline: 0,
            segments: 1,
            own_interrupt: false,
        };
        options.initiator_depth(16).responder_depth(16)
    }

    setters! {
        /// The port to connect from; the first unless set. A connection that accepts uses the port
        /// that the request came in on.
        port(port: PortNumber) => terms.port = port;
        /// Gives its queue set [an interrupt of its own](crate::SetOptions::own_interrupt), for a
        /// worker thread that [sleeps](crate::Connection::sleep) on it.
        own_interrupt(own: bool) => own_interrupt = own;
        /// The InfiniBand partition to connect and accept in; the membership bit is ignored.
        /// Unless set, one that the peer shares is found, and a datagram endpoint stays in that
        /// of its first look-up or group.
        partition(pkey: PKey) => terms.policy.partition = Some(crate::path::full_member(pkey));
        /// The DSCP of this side's packets, 0 to 63; unless set 0, or when accepting the peer's.
        /// On InfiniBand it is only a hint to the subnet manager's QoS policy.
        #[doc(alias = "RDMA_OPTION_ID_TOS")]
        dscp(dscp: u8) => terms.policy.dscp = Some(dscp);
        /// The Ethernet priority of this side's packets, 0 to 7; unless set an eighth of the
        /// [`dscp`](Self::dscp), or without that 0 or the peer's. Only a VLAN tag carries it.
        priority(priority: u8) => terms.policy.priority = Some(priority);
        /// Shares a protection domain, so that the peer can use the keys of all memory in it.
        pd(pd: &Pd) => pd = Some(pd.clone());
        /// Takes receives from a shared queue, which must be in the set given to
        /// [`Node::open_on`](crate::Node::open_on).
        #[cfg(feature = "srq")]
        srq(srq: Srq) => srq = Some(srq);
        /// The operations that the peer may do on exposed memory; all that the memory allows
        /// unless set. A peer that may neither write nor read cannot check that this side lives.
        #[doc(alias = "qp_access_flags")]
        access(access: Access) => access = access;
        /// Requests that can be outstanding; 64 unless set.
        #[doc(alias = "max_send_wr")]
        send_depth(depth: u32) => send_depth = depth;
        /// Receives that can be posted; 64 unless set.
        #[doc(alias = "max_recv_wr")]
        receive_depth(depth: u32) => receive_depth = depth;
        /// Bytes that can be sent without a buffer; unless set, 44 in a send and 28 in a write.
        #[doc(alias = "max_inline_data")]
        inline(bytes: u32) => inline = bytes;
        /// Buffers that one request can list; one unless set.
        #[doc(alias("max_send_sge", "max_recv_sge"))]
        segments(count: u32) => segments = count;
        /// Reads and atomics that may be outstanding, if the peer agrees; 16 unless set.
        #[doc(alias = "max_rd_atomic")]
        initiator_depth(depth: u8) => terms.offer.initiator_depth = depth;
        /// Reads and atomics of the peer's that are served at once; 16 unless set.
        #[doc(alias("responder_resources", "max_dest_rd_atomic"))]
        responder_depth(depth: u8) => terms.offer.responder_resources = depth;
        /// The largest MTU to propose when connecting.
        #[doc(alias = "path_mtu")]
        max_mtu(mtu: Mtu) => terms.offer.mtu = mtu;
        /// How soon a reliable connection ends after its peer has died: 30 s unless set, and at
        /// least 100 ms. With `None` an idle connection sends nothing, and never notices.
        keep_alive(time: Option<Duration>) => terms.keep_alive = time;
        /// How long closing waits for outstanding sends to arrive; 10 s unless set.
        linger(time: Duration) => terms.linger = time;
        /// How long a packet waits for its acknowledgement. Unless set it is what the path calls
        /// for, or as much of that as [`keep_alive`](Self::keep_alive) allows.
        #[doc(alias = "RDMA_OPTION_ID_ACK_TIMEOUT")]
        ack_timeout(time: Duration) => terms.offer.ack_timeout = Some(doublings(time));
        /// How often a packet is sent again: 7 at most and unless set. The connecting side decides.
        #[doc(alias("retry_count", "retry_cnt"))]
        retries(count: u8) => terms.offer.retry_count = count;
        /// How long the peer waits when its message finds no receive here; 0.64 ms unless set.
        #[doc(alias = "min_rnr_timer")]
        rnr_delay(delay: Duration) => terms.rnr_code = Some(queue::Route::code_for_rnr_delay(delay));
        /// How often the peer then tries again. The default, 7, means for ever.
        #[doc(alias("rnr_retry_count", "rnr_retry"))]
        rnr_retries(count: u8) => terms.offer.rnr_retry_count = count;
        /// How long a set-up message waits for its answer; about a second unless set.
        setup_timeout(time: Duration) => terms.offer.response_timeout = doublings(time);
        /// How often a set-up message is sent again: 15 at most and unless set.
        setup_retries(count: u8) => terms.offer.retries = count;
        /// The key that datagrams must carry; unless set, that of Linux's UDP port space.
        qkey(qkey: QKey) => terms.offer.qkey = qkey;
        /// Leaves two answers to the program, so that they can carry private data. The peer's
        /// acceptance waits in [`ConnectionState::Replied`](crate::ConnectionState::Replied) for
        /// [`confirm`](crate::Node::confirm), and its disconnection is answered by
        /// [`disconnect`](crate::Node::disconnect).
        manual_replies(manual: bool) => terms.manual_replies = manual;
    }

    pub(crate) fn terms(&self) -> Terms {
        // So that the peer refuses at once what this side would never serve.
        let serves = self.access.contains(Access::REMOTE_READ)
            || self.access.contains(Access::REMOTE_ATOMIC);
        Terms {
            offer: Offer {
                responder_resources: self.terms.offer.responder_resources * u8::from(serves),
                #[cfg(feature = "srq")]
                shared_receive_queue: self.srq.is_some(),
                qkey: match self.terms.offer.transport {
                    Transport::Ud => self.terms.offer.qkey,
                    Transport::Rc => Offer::probe_hint(self.access),
                    _ => QKey::new(0),
                },
                ..self.terms.offer
            },
            #[cfg(feature = "srq")]
            is_xrc_target: self.domain.is_some(),
            ..self.terms
        }
    }

    /// The queue pair that a connection gets, for sizing a shared set.
    pub fn queue_pair(&self) -> QpOptions {
        let Terms { offer, port, .. } = self.terms;
        let kind = match offer.transport {
            Transport::Uc => QpOptions::unreliable(),
            Transport::Ud => QpOptions::datagram(port, offer.qkey),
            #[cfg(feature = "srq")]
            Transport::Xrc => {
                (self.domain.as_ref()).map_or_else(QpOptions::xrc_initiator, QpOptions::xrc_target)
            }
            _ => QpOptions::reliable(),
        };
        let options = kind
            .send_depth(self.send_depth)
            .receive_depth(self.receive_depth)
            .inline(self.inline)
            .segments(self.segments)
            .access(self.access)
            .supervised(true);
        #[cfg(feature = "srq")]
        if let Some(srq) = self.srq {
            return options.srq(srq);
        }
        options
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_round_up_and_never_become_for_ever() {
        let times = [0, 67_108, 67_109, u64::MAX].map(Duration::from_micros);
        assert_eq!(times.map(doublings), [1, 14, 15, 31]);
    }
}
