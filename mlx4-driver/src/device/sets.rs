//! Making and tuning queue sets.

use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use bareverbs_hal::Platform;

use crate::queue::set::Queues;
use crate::queue::slab::Slab;
use crate::queue::{QueueSet, SetOptions};
use crate::verbs::WITH_SRQ;
use crate::verbs::worklist::Worklist;
use crate::{Device, Error, Pending, Provisional};

impl<P: Platform> Provisional for QueueSet<P> {}

impl<P: Platform> Device<P> {
    /// Creates an empty queue set.
    #[doc(alias = "ibv_create_cq")]
    pub fn create_queue_set(
        &mut self,
        options: &SetOptions,
    ) -> Result<Pending<QueueSet<P>>, Error> {
        self.reserve_commands(1 + usize::from(options.own_interrupt))?;
        let hca = &mut self.hca;
        let entries = hca.cq_entries(options.requests)?;
        let (qps, srqs) = (options.qps, if WITH_SRQ { options.srqs } else { 0 });
        Error::check_limit(
            "queue pairs in a set",
            qps,
            hca.tables.queues.qps.len() as u32,
        )?;
        let most_srqs = hca.profile.shared_receive_queues;
        Error::check_limit("shared receive queues in a set", srqs, most_srqs)?;

        let (memory, places) = (&mut *hca.platform, (qps + srqs) as usize);
        let queues = Queues {
            qps: Slab::new(memory, qps as usize)?,
            srqs: Slab::new(memory, srqs as usize)?,
        };
        let abandoned = Worklist::new(memory, places)?;
        let (eq, own_eq, notifier) = match options.own_interrupt {
            true if !P::INTERRUPTS => return Err(bareverbs_hal::Error::NoInterrupts.into()),
            true => hca
                .prepare_eq()
                .map(|(eq, reader, notifier)| (Some(eq), Some(reader), Some(notifier)))?,
            false => (None, None, None),
        };
        let (pending, (cq, hardware)) = hca.create_cq(entries, places, eq)?;
        cq.signals.wakes_device.store(own_eq.is_none(), Relaxed);
        if let Some(notifier) = notifier {
            // SAFETY: nothing else can give a new CQ a notifier.
            unsafe { cq.signals.set_notifier(notifier) };
        }
        Ok(pending.with(QueueSet {
            queues,
            draining: None,
            strays: 0,
            failed_cqe: None,
            stopped: false,
            cq,
            home: hca.home.clone(),
            abandoned,
            reserved: 0,
            news: hca.tables.queues.news.clone(),
            own_eq,
            hardware,
        }))
    }

    /// Gives a set room for `requests`, more or fewer than before, while its queues go on working.
    ///
    /// The set must have been polled empty since the last resize.
    #[doc(alias = "ibv_resize_cq")]
    pub fn resize_queue_set(
        &mut self,
        set: &mut QueueSet<P>,
        requests: u32,
    ) -> Result<Pending<()>, Error> {
        set.tidy();
        self.hca.resize_cq(&mut set.cq, requests, set.reserved)
    }

    /// Holds back an [armed](QueueSet::arm) set's event until there are `count` entries, or `delay`
    /// has passed since the first. The delay counts in microseconds, up to 65,535.
    #[doc(alias = "ibv_modify_cq")]
    pub fn moderate_queue_set(
        &mut self,
        set: &QueueSet<P>,
        count: u16,
        delay: Duration,
    ) -> Result<Pending<()>, Error> {
        self.hca.moderate_cq(&set.cq, count, delay)
    }
}
