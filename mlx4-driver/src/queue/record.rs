//! The device's half of a queue pair, and the context that each transition sends.

use core::sync::atomic::Ordering::{Acquire, Release};

use bareverbs_hal::Shared;
use zerocopy::FromZeros;

use super::context::{Numbered, Params1, PathContext, QpContext, QpFlags, Sizes};
use super::hardware::QpHardware;
use super::options::{QpPlan, Service};
use super::ring::Shape;
use super::signal::{Phase, QueueSignal, SetSignals};
use super::supervise::Position;
use super::wqe::UNIT;
use super::{Path, Qp, Route, WITH_SRQ};
use crate::hw::QpState;
use crate::owned::Owned;
use crate::{Access, CqNumber, LinkLayer, Mtu, PortNumber, Psn, QKey, QpEvent, Qpn, SrqNumber};

/// There is no alternate path to migrate to.
const MIGRATED: u8 = 3;
/// Asks for an acknowledgement every 256 packets of a long message.
const LOG_ACK_INTERVAL: u8 = 8;
/// Counts the queue pair's traffic nowhere.
const NO_COUNTER: u8 = 0xff;
const SCHEDULE_POLICY: u8 = 3;
const ALL_RIGHTS: u8 = 0b111;
#[cfg(feature = "roce")]
const ROCE_V2: u8 = 2;

/// Whether a queue pair may hold a receive of a shared queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Drain {
    Done,
    Needed,
    /// It has been told to flush, on the way to a reset.
    Flushing,
}

pub(crate) struct QpRecord {
    pub(crate) qp: Qp,
    pub(crate) signals: Shared<SetSignals>,
    pub(crate) service: Service,
    pub(crate) plan: QpPlan,
    pub(crate) pd: u32,
    pub(crate) cq: CqNumber,
    pub(crate) doorbell_page: u32,
    /// Its index among the signals, and its number.
    pub(crate) srq: Option<(u32, SrqNumber)>,
    pub(crate) port: PortNumber,
    pub(crate) qkey: QKey,
    pub(crate) pkey_index: u8,
    pub(crate) mac_index: u8,
    pub(crate) access: Access,
    /// The peer as programmed.
    pub(crate) peer: Option<(Path, Qpn)>,
    pub(crate) responder_depth: u8,
    pub(crate) fatal_event: Option<QpEvent>,
    pub(crate) drain: Drain,
    pub(crate) destroyed: bool,
    /// Keeps a supervised queue pair on the card after its set has been dropped.
    pub(crate) hold: Option<Owned<QpHardware>>,
    /// Where the send queue last seemed idle.
    pub(crate) idle_at: Option<Position>,
    /// The PSN that was next when the last probe was posted. It moves on once that is acknowledged.
    pub(crate) probed_at: Option<Psn>,
}

fn log_shape(shape: Shape) -> (u8, u8) {
    (
        shape.entries.max(1).ilog2() as u8,
        (shape.stride / UNIT as u32).ilog2() as u8,
    )
}

impl QpRecord {
    pub(crate) fn signal(&self) -> &QueueSignal {
        &self.signals.queues[self.qp.place() as usize]
    }

    /// Whether its set still has it, rather than another queue pair in its place.
    pub(crate) fn is_in_place(&self) -> bool {
        self.signals.of(self.qp.place(), self.qp.0).is_some()
    }

    /// Whether `qp` names it, and it can take commands.
    pub(crate) fn is_live(&self, qp: Qp) -> bool {
        self.qp == qp && !self.destroyed && self.is_in_place()
    }

    /// The state that it will be in once the queued commands have run.
    pub(crate) fn state(&self) -> QpState {
        let signal = self.signal();
        match signal.planned() {
            state @ (QpState::Reset | QpState::Error) => state,
            state if signal.syndrome.load(Acquire) == 0 => state,
            _ if signal.send_only.load(Acquire) => QpState::SendError,
            _ => QpState::Error,
        }
    }

    /// Follows a card that has failed it.
    pub(crate) fn close(&self) {
        if self.state() != QpState::Reset {
            self.signal().plan(QpState::Error);
            self.signals.announce(self.qp.place(), Phase::Closed);
        }
    }

    /// Notes that it is about to take messages.
    pub(crate) fn start_receiving(&mut self) {
        if self.srq.is_some() || self.service.is_xrc_target() {
            self.drain = Drain::Needed;
        }
    }

    /// Tells the set of a datagram queue pair how long its datagrams may be.
    pub(crate) fn follow_mtu(&self, mtus: [Mtu; 2]) {
        if self.service == Service::Datagram {
            let mtu = mtus[self.port.index()];
            self.signal().mtu.store(mtu.code(), Release);
            self.signals.changed.add(self.qp.place());
        }
    }

    /// What every transition says.
    pub(crate) fn context(&self, state: QpState) -> QpContext {
        const MANAGEMENT: (u8, u8) = (Mtu::Bytes4096.code(), 11);
        const DATAGRAM: (u8, u8) = (Mtu::Bytes4096.code(), 13);
        const UNLIMITED: (u8, u8) = (7, 31);
        let (service, (mtu, log_message)) = match self.service {
            Service::Reliable => (0, (0, 0)),
            Service::Unreliable => (1, (0, 0)),
            Service::Datagram => (3, DATAGRAM),
            service if service.is_xrc() => (6, (0, 0)),
            // Software writes every header of the rest.
            service => (
                7,
                if service.is_raw() {
                    UNLIMITED
                } else {
                    MANAGEMENT
                },
            ),
        };
        let (log_sends, log_send_stride) = log_shape(self.plan.send);
        let (log_receives, log_receive_stride) = log_shape(self.plan.receive);
        let mut context = QpContext::new_zeroed();
        context.flags = QpFlags::new()
            .with_state(state as u8)
            .with_st(service)
            .with_pm_state(MIGRATED);
        context.sizes = Sizes::new()
            .with_mtu(mtu)
            .with_log_msg_max(log_message)
            .with_log_sq_size(log_sends)
            .with_log_sq_stride(log_send_stride)
            .with_log_rq_size(log_receives)
            .with_log_rq_stride(log_receive_stride);
        context.pd = self.pd.into();
        context.usr_page = self.doorbell_page.into();
        context.local_qpn = self.qp.number().get().into();
        context.params1 = Params1::new()
            .with_log_ack_req_freq(LOG_ACK_INTERVAL)
            .with_fre(true);
        context.cqn_send = self.cq.get().into();
        context.cqn_recv = self.cq.get().into();
        context.pri_path.link.set_ethernet(self.service.is_raw());
        if WITH_SRQ && let Some((_, srq)) = self.srq {
            context.params2.set_ric(true);
            context.srqn = Numbered::new().with_lead(1).with_number(srq.get());
        }
        context
    }

    /// Reads and atomics need room to be served in.
    pub(crate) fn grant(&self, context: &mut QpContext) {
        let serves = |right| self.access.contains(right) && self.responder_depth != 0;
        context.params2.set_rre(serves(Access::REMOTE_READ));
        context.params2.set_rae(serves(Access::REMOTE_ATOMIC));
        context
            .params2
            .set_rwe(self.access.contains(Access::REMOTE_WRITE));
        context.optpar.set_rre_rae_rwe(ALL_RIGHTS);
    }

    pub(crate) fn set_qkey(&self, context: &mut QpContext) {
        context.qkey = self.qkey.get().into();
        context.optpar.set_qkey(true);
    }

    pub(crate) fn to_init(&self, hardware: &QpHardware) -> QpContext {
        let mut context = self.context(QpState::Init);
        let ring = &hardware.work_queue.ring;
        context.mtt = ring.translation();
        if self.plan.receive.entries != 0 {
            context.db_rec_addr = ring.record_address();
        }
        context.xrcd = hardware.work_queue.domain_number().into();
        context.sizes.set_rlkey(true);
        context.param3.set_keep_vlan_tag(self.service.is_raw());
        if self.service.is_raw() {
            return context;
        }
        context
            .pri_path
            .fl_pkey_index
            .set_pkey_index(self.pkey_index);
        context.optpar.set_pkey_index(true);
        if self.service.is_connected() {
            self.grant(&mut context)
        } else {
            self.set_qkey(&mut context)
        }
        context
    }

    /// For a queue pair that has no peer.
    pub(crate) fn to_listening(&self, link_layer: LinkLayer) -> QpContext {
        const QP0_LEVEL: u8 = 15;
        let mut context = self.context(QpState::ReadyToReceive);
        let is_qp0 = self.service == Service::SubnetManagement;
        schedule(
            &mut context.pri_path,
            self.port,
            if is_qp0 { QP0_LEVEL } else { 0 },
        );
        context.pri_path.sched.set_ordinary(!is_qp0);
        if cfg!(feature = "roce") && link_layer == LinkLayer::Ethernet {
            context
                .pri_path
                .sched
                .set_own_source(self.service.is_management());
            if self.service == Service::Datagram {
                context.pri_path.grh_mylmc = mac_source(self.mac_index);
                context.pri_path.link.set_ethernet(true);
                context.optpar.set_primary_addr_path(true);
            }
        }
        #[cfg(feature = "roce")]
        if self.service == Service::GeneralServicesV2 {
            context.sizes.set_roce_mode(ROCE_V2);
        }
        context
    }

    pub(crate) fn to_receiving(
        &self,
        route: &Route,
        longest_message: u32,
        rates: u16,
    ) -> QpContext {
        let mut context = self.context(QpState::ReadyToReceive);
        context.sizes.set_mtu(route.mtu.code());
        context
            .sizes
            .set_log_msg_max(longest_message.max(1).ilog2() as u8);
        context.remote_qpn = route.peer.get().into();
        context.rnr_nextrecvpsn.set_number(route.receive_psn.get());
        context.optpar = context
            .optpar
            .with_primary_addr_path(true)
            .with_sched_queue(true)
            .with_pkey_index(true);
        describe(&mut context, &route.path, rates);
        if !self.service.is_xrc_initiator() {
            self.grant(&mut context);
        }
        if self.service == Service::Reliable || self.service.is_xrc_target() {
            context
                .params2
                .set_log_rra_max(u32::from(route.responder_depth).next_power_of_two().ilog2() as u8);
            context.rnr_nextrecvpsn.set_lead(route.rnr_code);
            context.optpar = context.optpar.with_rra_max(true).with_rnr_timeout(true);
        }
        context
    }

    /// `route` is that of a connected queue pair; `roce_v2` says whether the card has it.
    pub(crate) fn to_sending(&self, route: Option<&Route>, roce_v2: bool) -> QpContext {
        let mut context = self.context(QpState::ReadyToSend);
        if cfg!(feature = "roce") && roce_v2 {
            let peer = route.map_or(Qpn::new(0), |route| route.peer);
            context.roce_entropy = udp_source_port(self.qp.number(), peer).into();
        }
        let Some(route) = route else { return context };
        context.next_send_psn = route.send_psn.get().into();
        if self.service.is_reliable() {
            context.pri_path.link.set_ack_timeout(route.ack_timeout);
            context.optpar.set_ack_timeout(true);
        }
        if self.service == Service::Reliable || self.service.is_xrc_initiator() {
            // Rounding up, as Linux does, could send more reads than the peer has agreed to serve.
            let log_depth = route.initiator_depth.max(1).ilog2() as u8;
            context.params1 = context
                .params1
                .with_log_sra_max(log_depth)
                .with_retry_count(route.retries)
                .with_rnr_retry(route.rnr_retries);
            context.optpar = context
                .optpar
                .with_sra_max(true)
                .with_retry_count(true)
                .with_rnr_retry(true);
        }
        context
    }
}

fn schedule(context: &mut PathContext, port: PortNumber, level: u8) {
    let second_port = port == PortNumber::Two;
    context.sched = context
        .sched
        .with_ordinary(true)
        .with_second_port(second_port)
        .with_level(level)
        .with_policy(SCHEDULE_POLICY);
    context.counter_index = NO_COUNTER;
}

fn mac_source(index: u8) -> u8 {
    crate::queue::path::Source::new()
        .with_global(true)
        .with_bits(index % 128)
        .into()
}

fn describe(context: &mut QpContext, path: &Path, rates: u16) {
    let out = &mut context.pri_path;
    schedule(out, path.port, path.level());
    out.fl_pkey_index.set_pkey_index(path.pkey_index);
    out.grh_mylmc = path.source().into();
    out.rlid = path.lid.get().into();
    out.link.set_static_rate(path.rate_code(rates));
    if let Some(global) = &path.global {
        out.link = out
            .link
            .with_mgid_index(global.source_index)
            .with_hop_limit(global.hop_limit);
        out.tclass_flowlabel = global.class_and_flow().into_bits().into();
        out.rgid = global.destination.octets();
    }
    #[cfg(feature = "roce")]
    if let Some(ethernet) = &path.ethernet {
        out.grh_mylmc = mac_source(ethernet.source_index);
        out.dmac = ethernet.destination.octets();
        out.link.set_ethernet(true);
        out.sched.set_force_priority(true);
        if let Some((index, _)) = ethernet.vlan {
            out.fl_pkey_index.set_tagged(true);
            out.sched = out.sched.with_vlan_index(index).with_force_vlan(true);
        }
        if ethernet.version == crate::RoceVersion::V2 {
            context.sizes.set_roce_mode(ROCE_V2);
        }
    }
}

/// A dynamic port that both ends derive alike, so that switches keep a connection on one route.
fn udp_source_port(ours: Qpn, theirs: Qpn) -> u16 {
    const DYNAMIC: u16 = 0xc000;
    let fold = |qpn: Qpn| qpn.get() as u16 ^ (qpn.get() >> u16::BITS) as u16;
    DYNAMIC | fold(ours) ^ if ours == theirs { 0 } else { fold(theirs) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_fold_their_numbers_into_the_same_dynamic_port() {
        let (one, two) = (Qpn::new(0x12_3456), Qpn::new(0x80_0101));
        assert_eq!(udp_source_port(one, two), 0xf5c5);
        assert_eq!(udp_source_port(two, one), 0xf5c5);
        assert_eq!(udp_source_port(one, one), 0xf444);
    }
}
