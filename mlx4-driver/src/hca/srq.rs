//! Making, arming and destroying shared receive queues.

use bareverbs_hal::{Platform, Table};
use zerocopy::FromZeros;

use super::registry::SrqRecord;
use super::{Hca, Operation, Pending, Then};
use crate::cmd::{Command, parse};
use crate::hw::Opcode;
use crate::memory::Pd;
use crate::owned::Number;
use crate::verbs::CompletionQueue;
use crate::verbs::context::{Numbered, SrqContext};
use crate::verbs::handle::{Handle, Place, Srq};
use crate::verbs::hardware::{Hold, WqHardware, XrcDomain};
use crate::verbs::ring::Wq;
use crate::verbs::signal::{Phase, QueueSignal};
use crate::verbs::srq::{SharedRing, SrqParts};
use crate::verbs::srq_options::SrqOptions;
use crate::verbs::wqe::UNIT;
use crate::{Error, ResourceKind, SrqNumber};

impl<P: Platform> Hca<P> {
    /// Queues SW2HW_SRQ. An XRC queue completes on `cq`, and any other only fails with it. If the
    /// queue has a `place` in a set, that polls `cq`.
    pub(crate) fn create_srq<T>(
        &mut self,
        pd: &Pd,
        options: &SrqOptions,
        cq: Option<&CompletionQueue<P>>,
        place: Option<Place>,
    ) -> Result<(Pending<()>, SrqParts<T>), Error> {
        self.batch(1)?;
        cq.map_or(Ok(()), |cq| self.check_working_cq(cq))?;
        self.check_domains(pd, &options.domain)?;
        if options.domain.is_some() && cq.is_none() {
            return Err(Error::Invalid("an XRC queue needs a completion queue"));
        }
        let shape = options.plan(&self.capabilities)?;
        let number = SrqNumber::new(self.allocate_number(ResourceKind::SharedReceiveQueue)?);
        let ring = self.allocate_ring_for(Number::srq(number), shape.bytes())?;
        let (xrcd, domain) = XrcDomain::hold(&options.domain);
        let hardware = self.own(WqHardware {
            number: Number::srq(number),
            ring,
            pd: pd.clone(),
            _uses: [cq.map(|cq| cq.hardware.clone()), None, domain],
        })?;
        let memory = &hardware.ring;
        // SAFETY: the queue holds the memory.
        let (ring, record) = unsafe { (memory.ring(0, shape), memory.record()) };
        let tables = &mut *self.platform;
        let wq = Wq::new(tables, ring, options.depth, options.segments)?;
        let links = Table::from_fn(tables, shape.entries as usize, |_| None)?;
        let follower = cq
            .zip(place)
            .map(|(cq, place)| (cq.signals.clone(), place.index));
        let signal = QueueSignal::new(tables, follower)?;

        let (bus, cq) = (self.platform.bus(), cq.map(CompletionQueue::number));
        let mut rq = SharedRing::new(wq, record, links, &bus);
        let mut context = SrqContext::new_zeroed();
        context.logsize_srqn = Numbered::new()
            .with_lead(shape.entries.ilog2() as u8)
            .with_number(number.get());
        context.logstride = (shape.stride / UNIT as u32).ilog2() as u8;
        context.mtt = hardware.ring.translation();
        context.pd = pd.number().into();
        context.db_rec_addr = hardware.ring.record_address();
        if let Some(cq) = cq.filter(|_| options.domain.is_some()) {
            (context.xrcd, context.cqn) = (xrcd.into(), cq.get().into());
            rq.serve(None, &bus);
        }
        let command = Command::new(Opcode::Sw2HwSrq, number.get()).inbox(&context);
        let then = Then::OrAnnounce(signal.clone(), Phase::Gone);
        let pending = self.submit_for(cq.map(Number::cq), &command, then)?;

        let handle = Srq(Handle::new(place, number.get(), options.tag));
        if let Some(entry) = self.srq_entry(number) {
            *entry = Some(SrqRecord {
                srq: handle,
                signal: signal.clone(),
                cq,
                is_taken_back: false,
            });
        }
        let hardware = Some(hardware);
        let hold = Hold { signal, hardware };
        Ok((
            pending,
            SrqParts {
                rq,
                handle,
                hold,
                is_xrc: options.domain.is_some(),
            },
        ))
    }

    fn srq_record(&mut self, srq: Srq) -> Result<&mut Option<SrqRecord>, Error> {
        self.ensure_running()?;
        let entry = self.srq_entry(srq.number());
        let is_its =
            |entry: &&mut Option<SrqRecord>| entry.as_ref().is_some_and(|record| record.srq == srq);
        entry.filter(is_its).ok_or(Error::Stale)
    }

    fn submit_for_srq<T>(
        &mut self,
        queue: &SrqParts<T>,
        command: Command<'_>,
    ) -> Result<Pending<()>, Error> {
        self.srq_record(queue.handle)?;
        if queue.hold.signal.phase() != Phase::Receiving {
            return Err(Error::Stale);
        }
        self.submit_for(
            Some(Number::srq(queue.handle.number())),
            &command,
            Then::Nothing,
        )
    }

    pub(crate) fn arm_srq<T>(
        &mut self,
        queue: &SrqParts<T>,
        limit: u32,
    ) -> Result<Pending<()>, Error> {
        Error::check_limit("receives as a limit", limit, queue.rq.wq.depth)?;
        let command = Command::new(Opcode::ArmSrq, queue.handle.number().get());
        self.submit_for_srq(queue, command.in_param(limit.into()))
    }

    pub(crate) fn query_srq_limit<T>(
        &mut self,
        queue: &SrqParts<T>,
    ) -> Result<Pending<u32>, Error> {
        let command = Command::new(Opcode::QuerySrq, queue.handle.number().get());
        let pending = self.submit_for_srq(queue, command.with_outbox())?;
        Ok(pending.decode(|reply| Ok(parse::<SrqContext>(reply).limit_watermark.get().into())))
    }

    /// Queues HW2SW_SRQ for a queue that no queue pair draws on.
    pub(crate) fn destroy_srq(&mut self, srq: Srq) -> Result<Pending<()>, Error> {
        self.batch(1)?;
        let signal = self.srq_record(srq)?.take().ok_or(Error::Stale)?.signal;
        signal.announce(Phase::Closed);
        let take_back = Operation::TakeBack(Number::srq(srq.number()));
        self.queue(take_back, Then::Announce(signal, Phase::Gone))
    }
}
