//! The context that a transition sends to the card.

use zerocopy::FromZeros;

use super::WITH_SRQ;
use super::context::{Numbered, Params1, PathContext, QpContext, QpFlags, Sizes};
use super::modify::Modify;
use super::options::Service;
use super::path::{Path, Source};
use super::record::QpRecord;
use super::ring::Shape;
use super::wqe::UNIT;
use crate::hw::{QpMask, QpState};
use crate::{Access, Capabilities, Feature, LinkLayer, Mtu, PortNumber, Qpn};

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

fn log_shape(shape: Shape) -> (u8, u8) {
    (
        shape.entries.max(1).ilog2() as u8,
        (shape.stride / UNIT as u32).ilog2() as u8,
    )
}

impl QpRecord {
    /// What every transition says.
    pub(crate) fn bare_context(&self, state: QpState) -> QpContext {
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
        context.usr_page = self.uar.into();
        context.local_qpn = self.qp.number().get().into();
        context.params1 = Params1::new()
            .with_log_ack_req_freq(LOG_ACK_INTERVAL)
            .with_fre(true);
        context.cqn_send = self.send_cq.get().into();
        context.cqn_recv = self.recv_cq.get().into();
        context.pri_path.link.set_ethernet(self.service.is_raw());
        if WITH_SRQ && let Some(srq) = self.srq {
            context.params2.set_ric(true);
            context.srqn = Numbered::new().with_lead(1).with_number(srq.get());
        }
        context
    }

    /// The context that takes it to `state` with the attributes of `modify`. `rates` are the
    /// card's static rates, and `link_layer` is its port's.
    pub(crate) fn context(
        &self,
        state: QpState,
        modify: &Modify,
        (card, rates): (&Capabilities, u16),
        link_layer: LinkLayer,
    ) -> QpContext {
        let mut context = self.bare_context(state);
        match (self.state, state) {
            (QpState::Reset, _) => {
                context.mtt = self.mtt;
                if self.plan.receive.entries != 0 {
                    context.db_rec_addr = self.db_rec_addr;
                }
                context.xrcd = u32::from(self.xrcd).into();
                context.sizes.set_rlkey(true);
                context.param3.set_keep_vlan_tag(self.service.is_raw());
            }
            (QpState::Init, QpState::ReadyToReceive) if !self.service.is_connected() => {
                self.set_port(&mut context, link_layer);
            }
            (QpState::Paused, QpState::Paused) if modify.mask.contains(QpMask::PORT) => {
                let level = self.peer.map_or(0, |(path, _)| path.level());
                schedule(&mut context.pri_path, modify.attributes.port, level);
                context.optpar.set_sched_queue(true);
            }
            (QpState::ReadyToReceive, QpState::ReadyToSend)
                if cfg!(feature = "roce") && card.has(Feature::RoceV2) =>
            {
                let peer = self.peer.map_or(Qpn::new(0), |(_, peer)| peer);
                context.roce_entropy = udp_source_port(self.qp.number(), peer).into();
            }
            _ => {}
        }
        if modify.mask.contains(QpMask::AV) {
            describe(&mut context, &modify.attributes.route.path, rates);
        }
        self.set_attributes(&mut context, modify, card);
        context
    }

    /// Where a queue pair that has no peer sends and receives.
    fn set_port(&self, context: &mut QpContext, link_layer: LinkLayer) {
        const QP0_LEVEL: u8 = 15;
        let (path, is_qp0) = (
            &mut context.pri_path,
            self.service == Service::SubnetManagement,
        );
        schedule(path, self.port, if is_qp0 { QP0_LEVEL } else { 0 });
        path.sched.set_ordinary(!is_qp0);
        if cfg!(feature = "roce") && link_layer == LinkLayer::Ethernet {
            path.sched.set_own_source(self.service.is_management());
            if self.service == Service::Datagram {
                path.grh_mylmc = mac_source(self.mac_index);
                path.link.set_ethernet(true);
                context.optpar.set_primary_addr_path(true);
            }
        }
        #[cfg(feature = "roce")]
        if self.service == Service::GeneralServicesV2 {
            context.sizes.set_roce_mode(ROCE_V2);
        }
    }

    fn set_attributes(&self, context: &mut QpContext, modify: &Modify, card: &Capabilities) {
        let (new, route) = (&modify.attributes, &modify.attributes.route);
        let has = |attributes| modify.mask.intersects(attributes);
        if has(QpMask::PKEY_INDEX) {
            (context.pri_path.fl_pkey_index).set_pkey_index(new.pkey_index);
        }
        if has(QpMask::QKEY) {
            context.qkey = new.qkey.get().into();
        }
        if has(QpMask::PATH_MTU) {
            context.sizes.set_mtu(route.mtu.code());
            (context.sizes).set_log_msg_max(card.max_message_bytes.max(1).ilog2() as u8);
        }
        if has(QpMask::DEST_QPN) {
            context.remote_qpn = route.peer.get().into();
        }
        if has(QpMask::RQ_PSN) {
            context.rnr_nextrecvpsn.set_number(route.receive_psn.get());
        }
        if has(QpMask::MIN_RNR_TIMER) {
            context.rnr_nextrecvpsn.set_lead(route.rnr_code);
        }
        let mut responder_depth = self.responder_depth;
        if has(QpMask::MAX_DEST_RD_ATOMIC) {
            responder_depth = route.responder_depth;
            let log_depth = u32::from(responder_depth).next_power_of_two().ilog2();
            context.params2.set_log_rra_max(log_depth as u8);
        }
        if has(QpMask::ACCESS_FLAGS | QpMask::MAX_DEST_RD_ATOMIC) {
            let access = if has(QpMask::ACCESS_FLAGS) {
                new.access
            } else {
                self.access
            };
            // Reads and atomics need room to be served in.
            let serves = |right| access.contains(right) && responder_depth != 0;
            context.params2.set_rre(serves(Access::REMOTE_READ));
            context.params2.set_rae(serves(Access::REMOTE_ATOMIC));
            (context.params2).set_rwe(access.contains(Access::REMOTE_WRITE));
            context.optpar.set_rre_rae_rwe(ALL_RIGHTS);
        }
        if has(QpMask::SQ_PSN) {
            context.next_send_psn = route.send_psn.get().into();
        }
        if has(QpMask::TIMEOUT) {
            context.pri_path.link.set_ack_timeout(route.ack_timeout);
        }
        if has(QpMask::RETRY_CNT) {
            context.params1.set_retry_count(route.retries);
        }
        if has(QpMask::RNR_RETRY) {
            context.params1.set_rnr_retry(route.rnr_retries);
        }
        if has(QpMask::MAX_QP_RD_ATOMIC) {
            // Rounding up, as Linux does, could send more reads than the peer has agreed to serve.
            (context.params1).set_log_sra_max(route.initiator_depth.max(1).ilog2() as u8);
        }
        context.optpar = (context.optpar)
            .with_primary_addr_path(has(QpMask::AV) || context.optpar.primary_addr_path())
            .with_sched_queue(has(QpMask::AV) || context.optpar.sched_queue())
            .with_pkey_index(has(QpMask::PKEY_INDEX))
            .with_qkey(has(QpMask::QKEY))
            .with_rnr_timeout(has(QpMask::MIN_RNR_TIMER))
            .with_rra_max(has(QpMask::MAX_DEST_RD_ATOMIC))
            .with_ack_timeout(has(QpMask::TIMEOUT))
            .with_retry_count(has(QpMask::RETRY_CNT))
            .with_rnr_retry(has(QpMask::RNR_RETRY))
            .with_sra_max(has(QpMask::MAX_QP_RD_ATOMIC));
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
    Source::new()
        .with_global(true)
        .with_bits(index % 128)
        .into()
}

fn describe(context: &mut QpContext, path: &Path, rates: u16) {
    let out = &mut context.pri_path;
    schedule(out, path.port, path.level());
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
