//! Making, arming and destroying shared receive queues.

use bareverbs_hal::{Platform, Table};
use zerocopy::FromZeros;

use crate::cmd::{Command, parse};
use crate::hca::{Notice, Operation, SrqRecord, Step, Then};
use crate::hw::{Opcode, QpState};
use crate::memory::Pd;
use crate::owned::Number;
use crate::queue::context::{Numbered, SrqContext};
use crate::queue::handle::{Handle, next_serial};
use crate::queue::hardware::SrqHardware;
use crate::queue::ring::Wq;
use crate::queue::set::{SharedQueue, Srqs};
use crate::queue::signal::Phase;
use crate::queue::srq::SharedReceiveQueue;
use crate::queue::wqe::UNIT;
use crate::queue::{QueueSet, Srq, SrqOptions, XrcDomain};
use crate::{Device, Error, Pending, ResourceKind, SrqNumber};

fn using<P: Platform>(set: &QueueSet<P>, srq: Srq) -> Then {
    Notice::new(&set.signals, Step::Use)
        .needing(set.index_of(srq), None)
        .into()
}

impl<P: Platform> Device<P> {
    /// Creates an XRC domain. Domains are local to a card: a peer needs only the numbers of the
    /// shared receive queues in it.
    #[doc(alias = "ibv_open_xrcd")]
    pub fn create_xrc_domain(&mut self) -> Result<XrcDomain, Error> {
        self.ensure_running()?;
        self.capabilities().require(crate::Feature::Xrc)?;
        self.hca.own_number(ResourceKind::XrcDomain).map(XrcDomain)
    }

    /// Creates a shared receive queue in `set`. It takes receives at once, and lives until
    /// [`destroy_srq`](Self::destroy_srq) or until the set is dropped.
    #[doc(alias = "ibv_create_srq")]
    pub fn create_srq(
        &mut self,
        set: &mut QueueSet<P>,
        pd: &Pd,
        options: &SrqOptions,
    ) -> Result<Pending<Srq>, Error> {
        self.check_working_set(set)?;
        self.reserve_commands(1)?;
        let shape = options.plan(self.capabilities())?;
        set.tidy();
        let place = set.queues.srqs.vacancy("shared receive queues")?;
        let work_queue =
            self.allocate_work_queue(set, (pd, &options.domain), options.depth, shape.bytes())?;
        // SAFETY: the queue holds the memory.
        let (ring, record) = unsafe { (work_queue.ring.ring(0, shape), work_queue.ring.record()) };
        let wq = Wq::new(self.table_memory(), ring, options.depth, options.segments)?;
        let links = Table::from_fn(self.table_memory(), shape.entries as usize, |_| None)?;
        let number = SrqNumber::new(self.hca.allocate_number(ResourceKind::SharedReceiveQueue)?);
        let hardware = self.hca.own(SrqHardware { number, work_queue })?;

        let memory = &hardware.work_queue.ring;
        let mut rq = SharedReceiveQueue::new(wq, record, links, &set.bus);
        let mut context = SrqContext::new_zeroed();
        context.logsize_srqn = Numbered::new()
            .with_lead(shape.entries.ilog2() as u8)
            .with_number(number.get());
        context.logstride = (shape.stride / UNIT as u32).ilog2() as u8;
        context.mtt = memory.translation();
        context.pd = pd.number().into();
        context.db_rec_addr = memory.record_address();
        if options.domain.is_some() {
            context.xrcd = (hardware.work_queue.domain_number() as u16).into();
            context.cqn = set.number.get().into();
            rq.serve(None, &set.bus);
        }

        let handle = Handle {
            offset: Srqs::offset_of(place),
            serial: next_serial(),
            number: number.get(),
            tag: options.tag,
        };
        let queue = SharedQueue {
            rq,
            handle,
            phase: Phase::Receiving,
            users: 0,
            destroyed: false,
            hardware: Some(hardware),
        };
        set.queues.srqs.insert(handle, queue);
        set.reserved += options.depth;
        let index = set.index_of(Srq(handle));
        set.signals.queues[index as usize].renew(handle);
        if let Some(entry) = self.hca.srq_entry(number) {
            *entry = Some(SrqRecord {
                srq: Srq(handle),
                signals: set.signals.clone(),
                index,
                is_taken_back: false,
            });
        }
        let notice = Notice::enter(&set.signals, index, QpState::Init, true);
        let pending = self.hca.submit(
            &Command::new(Opcode::Sw2HwSrq, number.get()).inbox(&context),
            notice.into(),
        )?;
        Ok(pending.with(Srq(handle)))
    }

    fn live_srq<'a>(&self, set: &'a QueueSet<P>, srq: Srq) -> Result<&'a SharedQueue, Error> {
        self.check_set(set)?;
        set.queues
            .srqs
            .get(srq.0)
            .filter(|queue| queue.phase == Phase::Receiving)
            .ok_or(Error::Stale)
    }

    /// Asks for one [`Event::SrqLimit`](crate::Event::SrqLimit) when fewer than `limit` receives
    /// are left in the queue.
    #[doc(alias = "ibv_modify_srq")]
    pub fn arm_srq(
        &mut self,
        set: &QueueSet<P>,
        srq: Srq,
        limit: u32,
    ) -> Result<Pending<()>, Error> {
        Error::check_limit(
            "receives as a limit",
            limit,
            self.live_srq(set, srq)?.rq.wq.depth,
        )?;
        self.hca.submit(
            &Command::new(Opcode::ArmSrq, srq.number().get()).in_param(limit.into()),
            using(set, srq),
        )
    }

    /// Asks the card for the limit that the queue is armed with, which is 0 once it has been met.
    #[doc(alias = "ibv_query_srq")]
    pub fn query_srq_limit(&mut self, set: &QueueSet<P>, srq: Srq) -> Result<Pending<u32>, Error> {
        self.live_srq(set, srq)?;
        let pending = self.hca.submit(
            &Command::new(Opcode::QuerySrq, srq.number().get()).with_outbox(),
            using(set, srq),
        )?;
        Ok(pending.decode(|reply| Ok(parse::<SrqContext>(reply).limit_watermark.get().into())))
    }

    /// Destroys a shared receive queue whose queue pairs have been destroyed and polled out. Once
    /// this operation has ended, polling the set flushes the receives that are left.
    #[doc(alias = "ibv_destroy_srq")]
    pub fn destroy_srq(&mut self, set: &mut QueueSet<P>, srq: Srq) -> Result<Pending<()>, Error> {
        self.check_set(set)?;
        set.tidy();
        let queue = set.queues.srqs.get_mut(srq.0);
        let queue = queue.filter(|queue| !queue.destroyed).ok_or(Error::Stale)?;
        if queue.users != 0 {
            return Err(Error::Invalid(
                "queue pairs still use the shared receive queue",
            ));
        }
        self.reserve_commands(1)?;
        queue.destroyed = true;
        self.hca.srq_entry(srq.number()).map(Option::take);
        let index = set.index_of(srq);
        set.signals.announce(index, Phase::Closed);
        set.listen();
        let notice = Notice::enter(&set.signals, index, QpState::Reset, true);
        let number = Number(ResourceKind::SharedReceiveQueue, srq.number().get());
        self.hca.queue(Operation::TakeBack(number), notice.into())
    }
}
