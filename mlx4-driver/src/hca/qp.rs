//! Making queue pairs.

use bareverbs_hal::{Platform, Shared, Table};

use super::Hca;
use crate::hw::QpState;
use crate::memory::Pd;
use crate::owned::{Number, Owned};
use crate::verbs::handle::{Handle, Place, Qp, Srq};
use crate::verbs::hardware::{Hold, WqHardware, XrcDomain};
use crate::verbs::options::{QpOptions, QpPlan, Service};
use crate::verbs::qp::QpParts;
use crate::verbs::record::{Drain, QpRecord};
use crate::verbs::ring::Wq;
use crate::verbs::rq::ReceiveQueue;
use crate::verbs::sge::Segment;
use crate::verbs::signal::QueueSignal;
use crate::verbs::sq::SendQueue;
use crate::verbs::{CompletionQueue, WITH_SRQ};
use crate::{Error, LinkLayer, PortNumber, Qpn, ResourceKind};

/// What a new queue pair is tied to.
pub(crate) struct QpLinks<'a, P: Platform> {
    pub(crate) pd: &'a Pd,
    pub(crate) send_cq: &'a CompletionQueue<P>,
    pub(crate) recv_cq: &'a CompletionQueue<P>,
    /// The hold on the SRQ that its options name.
    pub(crate) srq: Option<Owned<()>>,
    /// Its place in the set that polls its send CQ.
    pub(crate) place: Option<Place>,
    /// The last SGE of each receive: see [`rq`](crate::verbs::rq).
    pub(crate) overflow: Option<Segment>,
}

impl<P: Platform> Hca<P> {
    /// Sizes the rings of a queue pair, unless the card or its port cannot have it.
    pub(crate) fn plan_qp(&self, options: &QpOptions) -> Result<QpPlan, Error> {
        let (plan, port) = (options.plan(&self.capabilities)?, options.port);
        if !options.service.is_connected() {
            let (status, needed) = (self.port(port)?, LinkLayer::Ethernet);
            if options.service.is_raw() && status.link_layer != needed {
                return Err(Error::WrongLinkLayer { port, needed });
            }
            status.check_pkey_index(options.pkey_index)?;
        }
        Ok(plan)
    }

    pub(super) fn check_domains(&self, pd: &Pd, xrc: &Option<XrcDomain>) -> Result<(), Error> {
        pd.check_home(&self.home)?;
        match xrc {
            Some(domain) if WITH_SRQ && *domain.0.home() != self.home => Err(Error::WrongDevice),
            _ => Ok(()),
        }
    }

    /// Makes a queue pair in RESET, which takes no command.
    pub(crate) fn create_qp<T>(
        &mut self,
        options: &QpOptions,
        plan: QpPlan,
        links: QpLinks<'_, P>,
    ) -> Result<QpParts<T>, Error> {
        let (pd, send_cq, recv_cq) = (links.pd, links.send_cq, links.recv_cq);
        let (srq, place) = (links.srq, links.place);
        self.check_domains(pd, &options.domain)?;
        if srq.as_ref().is_some_and(|srq| *srq.home() != self.home) {
            return Err(Error::WrongDevice);
        }
        let number = self.allocate_qpn(options)?;
        let ring =
            self.allocate_ring_for(Number::qp(number), plan.send.bytes() + plan.receive.bytes())?;
        let [sends_to, receives_to] = [send_cq, recv_cq].map(|cq| Some(cq.hardware.clone()));
        let (xrcd, domain) = XrcDomain::hold(&options.domain);
        let hardware = self.own(WqHardware {
            number: Number::qp(number),
            ring,
            pd: pd.clone(),
            _uses: [sends_to, receives_to, srq.or(domain)],
        })?;
        let memory = &hardware.ring;
        let (send_at, receive_at) = plan.offsets();
        // SAFETY: the queue pair holds the memory.
        let (sends, receives, doorbell_record) = unsafe {
            (
                memory.ring(send_at, plan.send),
                memory.ring(receive_at, plan.receive),
                memory.record(),
            )
        };
        let tables = &mut *self.platform;
        let sends = Wq::new(tables, sends, plan.send_depth, options.max_sge())?;
        let receives = Wq::new(tables, receives, plan.receive_depth, options.max_sge())?;
        let probed = plan.send_places() * usize::from(options.has_probes());
        let old_indices = Table::from_fn(tables, probed, |_| 0)?;
        let follower = place.map(|place| (send_cq.signals.clone(), place.index));
        let signal = QueueSignal::new(tables, follower)?;

        let handle = Qp(Handle::new(place, number.get(), options.tag));
        let service = options.service;
        let record = Shared::new(&mut *self.platform, || QpRecord {
            qp: handle,
            signal: signal.clone(),
            service,
            plan,
            pd: pd.number(),
            xrcd,
            send_cq: send_cq.number,
            recv_cq: recv_cq.number,
            srq: options.shared_queue().map(Srq::number),
            uar: send_cq.signals.uar.1,
            mtt: hardware.ring.translation(),
            db_rec_addr: hardware.ring.record_address(),
            mac_index: options.mac_index,
            state: QpState::Reset,
            port: options.port,
            qkey: options.qkey,
            pkey_index: options.pkey_index,
            access: options.access,
            peer: None,
            responder_depth: 0,
            fatal_event: None,
            drain: Drain::Done,
            settles_at: 0,
            is_taken_back: false,
            destroyed: false,
            hold: options.supervised.then(|| hardware.clone()),
            idle_at: None,
            probed_at: None,
        })?;
        self.register_qp(record);
        let hardware = Some(hardware);
        let mut parts = QpParts {
            sq: SendQueue::new(
                sends,
                number,
                service.verbs(&self.capabilities),
                old_indices,
            ),
            rq: ReceiveQueue::new(receives, doorbell_record, links.overflow),
            handle,
            service,
            hold: Hold { signal, hardware },
        };
        parts.restart(&send_cq.bus);
        Ok(parts)
    }

    fn allocate_qpn(&mut self, options: &QpOptions) -> Result<Qpn, Error> {
        let (kind, service) = (ResourceKind::QueuePair, options.service);
        if !matches!(
            service,
            Service::SubnetManagement | Service::GeneralServices
        ) {
            let number = self.allocate_number(kind)?;
            let mark = Qpn::XRC_TARGET * u32::from(service.is_xrc_target());
            return Ok(Qpn::new(self.tables.numbers_mut(kind).mark(number, mark)));
        }
        // The card's own numbers: both ports' QP0, then their QP1.
        let is_qp1 = service == Service::GeneralServices;
        let index = options.port.index() + PortNumber::ALL.len() * usize::from(is_qp1);
        let number = self.tables.numbers_mut(kind).claim(index as u32);
        (number.map(Qpn::new)).ok_or(Error::Invalid("the port's management queues already exist"))
    }
}
