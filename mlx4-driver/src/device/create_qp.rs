//! Making queue pairs.

use core::sync::atomic::Ordering::Acquire;

use bareverbs_hal::{Bus, Platform, Shared, Table};

use crate::hw::{Opcode, QpState};
use crate::memory::Pd;
use crate::owned::Owned;
use crate::queue::handle::{Handle, next_serial};
use crate::queue::hardware::{QpHardware, SrqHardware, WorkQueue};
use crate::queue::options::Service;
use crate::queue::record::{Drain, QpRecord};
use crate::queue::ring::Wq;
use crate::queue::rq::{OVERFLOW_BYTES, ReceiveQueue};
use crate::queue::set::{Qps, QueuePair, Queues, SharedQueue};
use crate::queue::signal::Phase;
use crate::queue::sq::SendQueue;
use crate::queue::{Qp, QpOptions, QueueSet, Segment, WITH_SRQ, XrcDomain};
use crate::{Device, Error, Feature, LinkLayer, Pending, PortNumber, Qpn, ResourceKind};

impl SharedQueue {
    /// Its hold on the card, for a queue pair that is to take receives from it.
    fn share(
        &mut self,
        overflow: Option<Segment>,
        bus: &impl Bus,
    ) -> Result<Owned<SrqHardware>, Error> {
        let hardware = self.hardware.as_ref();
        let hardware = hardware.filter(|_| self.phase == Phase::Receiving);
        let hardware = hardware.ok_or(Error::Stale)?;
        if hardware.work_queue.domain.is_some() {
            return Err(Error::Invalid(
                "an XRC queue serves only the targets of its domain",
            ));
        }
        if overflow.is_some() && !self.rq.can_take_datagrams(bus) {
            return Err(Error::Invalid(
                "the shared queue has given connections receives that a datagram could overflow: \
                 create its datagram queue pairs first",
            ));
        }
        self.rq.serve(overflow, bus);
        Ok(hardware.clone())
    }
}

impl<P: Platform> Device<P> {
    /// The segment that ends each receive of a datagram. All queues share it, and nothing reads it.
    fn overflow(&self) -> Result<Segment, Error> {
        let (address, key) = (self.hca.overflow_address.0, self.reserved_local_key()?);
        Ok(Segment::new(address, OVERFLOW_BYTES as u32, key))
    }

    /// Checks that a queue of `requests` may join `set`, and gives it a ring of `bytes`.
    pub(super) fn allocate_work_queue(
        &mut self,
        set: &QueueSet<P>,
        (pd, domain): (&Pd, &Option<XrcDomain>),
        requests: u32,
        bytes: usize,
    ) -> Result<WorkQueue, Error> {
        let is_foreign = |domain: &XrcDomain| domain.0.home() != &self.hca.home;
        pd.check_home(&self.hca.home)?;
        let domain = domain.as_ref().filter(|_| WITH_SRQ);
        if domain.is_some_and(is_foreign) {
            return Err(Error::WrongDevice);
        }
        Error::check_room(
            "requests",
            set.reserved + requests,
            set.signals.room.load(Acquire),
        )?;
        let ring = self.allocate_ring(bytes)?;
        Ok(WorkQueue {
            ring,
            pd: pd.clone(),
            _cq: set.hardware.clone(),
            domain: domain.cloned(),
        })
    }

    /// Creates a queue pair in `set`. It takes receives at once. One that has a peer then needs
    /// [`connect_qp`](Self::connect_qp); any other can send when this operation has ended.
    ///
    /// It lives until [`destroy_qp`](Self::destroy_qp), or until the set is dropped.
    #[doc(alias = "ibv_create_qp")]
    pub fn create_qp(
        &mut self,
        set: &mut QueueSet<P>,
        pd: &Pd,
        options: &QpOptions,
    ) -> Result<Pending<Qp>, Error> {
        let service = options.service;
        self.check_working_set(set)?;
        self.reserve_commands(commands_to_start(service))?;
        let plan = options.plan(self.capabilities())?;
        if !service.is_connected() {
            let port = self.port(options.port)?;
            if service.is_raw() && port.link_layer != LinkLayer::Ethernet {
                return Err(Error::WrongLinkLayer {
                    port: options.port,
                    needed: LinkLayer::Ethernet,
                });
            }
            port.check_pkey_index(options.pkey_index)?;
        }
        set.tidy();
        let place = set.queues.qps.vacancy("queue pairs")?;
        let overflow = match service.is_connected() {
            true => None,
            false => Some(self.overflow()?),
        };
        let srq = options.shared_queue().map(|srq| {
            let queue = set.queues.srqs.get_mut(srq.0).ok_or(Error::Stale)?;
            queue.share(overflow, &set.bus)
        });
        let srq = srq.transpose()?;

        let work_queue = self.allocate_work_queue(
            set,
            (pd, &options.domain),
            options.requests(),
            plan.send.bytes() + plan.receive.bytes(),
        )?;
        let (memory, offsets) = (&work_queue.ring, plan.offsets());
        // SAFETY: the queue pair holds the memory.
        let (sends, receives, doorbell_record) = unsafe {
            (
                memory.ring(offsets.0, plan.send),
                memory.ring(offsets.1, plan.receive),
                memory.record(),
            )
        };
        let sends = Wq::new(self.table_memory(), sends, plan.send_depth, plan.segments)?;
        let probed = if options.has_probes() {
            plan.send.entries
        } else {
            0
        };
        let old_indices = Table::from_fn(self.table_memory(), probed as usize, |_| 0)?;
        let receives = Wq::new(
            self.table_memory(),
            receives,
            plan.receive_depth,
            plan.segments,
        )?;
        let number = self.number_for(options)?;
        let hardware = self.hca.own(QpHardware {
            number,
            work_queue,
            _srq: srq,
        })?;
        let handle = Handle {
            offset: Qps::offset_of(place),
            serial: next_serial(),
            number: number.get(),
            tag: options.tag,
        };
        let record = Shared::new(self.table_memory(), || QpRecord {
            qp: Qp(handle),
            signals: set.signals.clone(),
            service,
            plan,
            pd: pd.number(),
            cq: set.number,
            doorbell_page: set.signals.doorbell_page.1,
            srq: options
                .shared_queue()
                .map(|srq| (set.index_of(srq), srq.number())),
            port: options.port,
            qkey: options.qkey,
            pkey_index: options.pkey_index,
            mac_index: options.mac_index,
            access: options.access,
            peer: None,
            responder_depth: 0,
            fatal_event: None,
            drain: Drain::Done,
            destroyed: false,
            hold: options.supervised.then(|| hardware.clone()),
            idle_at: None,
            probed_at: None,
        })?;
        let position = self.hca.register_qp(record);

        let mut sq = SendQueue::new(sends, number, old_indices);
        // Raw frames and software headers have other uses for the word that BlueFlame fills in.
        if !service.is_raw() && !service.is_management() {
            sq.max_blue_flame = set.uar.max_blue_flame();
        }
        let unsupported = service.verbs(self.capabilities()).others();
        let pair = QueuePair {
            sq,
            rq: ReceiveQueue::new(receives, doorbell_record, overflow),
            handle,
            forbidden: unsupported,
            unsupported,
            longest_message: service.longest_message(self.capabilities()),
            srq: options.shared_queue().map(|srq| srq.0),
            service,
            port_and_domain: (options.port.get(), pd.number()),
            too_long: 0,
            phase: Phase::Reset,
            failure: None,
            stopped: false,
            drained: true,
            supervised: options.supervised,
            watch: None,
            position,
            hardware: Some(hardware),
        };
        set.signals.queues[place as usize].renew(handle);
        set.adopt(pair);
        Ok(self
            .start_qp(set, Qp(handle), service, true)?
            .with(Qp(handle)))
    }

    fn number_for(&mut self, options: &QpOptions) -> Result<Qpn, Error> {
        let kind = ResourceKind::QueuePair;
        if !matches!(
            options.service,
            Service::SubnetManagement | Service::GeneralServices
        ) {
            let number = self.hca.allocate_number(kind)?;
            let mark = Qpn::XRC_TARGET * u32::from(options.service.is_xrc_target());
            return Ok(Qpn::new(
                self.hca.tables.numbers_mut(kind).mark(number, mark),
            ));
        }
        // The card's own numbers: both ports' QP0, then their QP1.
        let is_qp1 = options.service == Service::GeneralServices;
        let index = options.port.index() + PortNumber::ALL.len() * usize::from(is_qp1);
        let number = self
            .hca
            .tables
            .numbers_mut(kind)
            .claim(index as u32)
            .map(Qpn::new);
        number.ok_or(Error::Invalid("the port's management queues already exist"))
    }

    /// Makes a [reset](Self::reset_qp) queue pair as good as new, with the same number. The set
    /// must have been polled empty since the reset ended.
    pub fn restart_qp(&mut self, set: &mut QueueSet<P>, qp: Qp) -> Result<Pending<()>, Error> {
        self.check_working_set(set)?;
        let (state, service) = self
            .hca
            .record(qp)
            .map(|record| (record.state(), record.service))?;
        if state != QpState::Reset {
            return Err(Error::QpState(state));
        }
        set.tidy();
        let Queues { qps, srqs, .. } = &set.queues;
        let srq = qps.get(qp.0).and_then(|pair| srqs.get(pair.srq?));
        if srq.is_some_and(|srq| srq.phase != Phase::Receiving) {
            return Err(Error::Invalid("its shared receive queue has failed"));
        }
        self.start_qp(set, qp, service, false)
    }

    fn start_qp(
        &mut self,
        set: &mut QueueSet<P>,
        qp: Qp,
        service: Service,
        is_new: bool,
    ) -> Result<Pending<()>, Error> {
        let pair = set.queues.qps.get_mut(qp.0).ok_or(Error::Stale)?;
        if !pair.drained {
            return Err(Error::Invalid(
                "the set has not been polled since the queue pair was reset",
            ));
        }
        let roce_v2 = self.capabilities().has(Feature::RoceV2);
        let link_layers = self.hca.ports.each_ref().map(|port| port.status.link_layer);
        let mtus = self.hca.tables.queues.mtus;
        let (record, batch) = self.hca.batch_for(qp, commands_to_start(service))?;
        pair.restart(&set.bus);
        (record.peer, record.responder_depth, record.fatal_event) = (None, 0, None);
        record.drain = Drain::Done;
        record.signal().renew(qp.0);
        record.follow_mtu(mtus);

        let hardware = pair.hardware.as_deref().ok_or(Error::Stale)?;
        record.enter(batch, Opcode::Rst2InitQp, &record.to_init(hardware), is_new);
        if !service.is_connected() {
            record.start_receiving();
            let listening = record.to_listening(link_layers[record.port.index()]);
            record.enter(batch, Opcode::Init2RtrQp, &listening, is_new);
            record.enter(
                batch,
                Opcode::Rtr2RtsQp,
                &record.to_sending(None, roce_v2),
                is_new,
            );
        }
        Ok(batch.end_batch())
    }
}

pub(super) fn commands_to_start(service: Service) -> usize {
    if service.is_connected() { 1 } else { 3 }
}
