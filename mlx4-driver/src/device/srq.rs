//! The shared receive queues of a set.

use bareverbs_hal::Platform;

use crate::queue::set::{SetSrq, Srqs};
use crate::queue::{QueueSet, Srq, SrqOptions, XrcDomain};
use crate::verbs::handle::Place;
use crate::verbs::signal::Phase;
use crate::{Device, Error, Feature, Pd, Pending, ResourceKind};

impl<P: Platform> Device<P> {
    /// Creates an XRC domain. Domains are local to a card: a peer needs only the numbers of the
    /// shared receive queues in it.
    #[doc(alias = "ibv_open_xrcd")]
    pub fn create_xrc_domain(&mut self) -> Result<XrcDomain, Error> {
        self.ensure_running()?;
        self.capabilities().require(Feature::Xrc)?;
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
        self.hca.check_working_cq(&set.cq)?;
        options.plan(self.capabilities())?;
        set.tidy();
        let vacancy = set.queues.srqs.vacancy("shared receive queues")?;
        set.check_room(options.depth)?;
        let place = Place {
            index: set.queues.qps.places() + vacancy,
            offset: Srqs::offset_of(vacancy),
        };
        let (pending, srq) = (self.hca).create_srq(pd, options, Some(&set.cq), Some(place))?;
        let (handle, phase, users) = (srq.handle, Phase::Receiving, 0);
        set.queues
            .srqs
            .insert(handle.0, SetSrq { srq, phase, users });
        set.reserved += options.depth;
        Ok(pending.with(handle))
    }

    fn srq_of<'a>(&self, set: &'a QueueSet<P>, srq: Srq) -> Result<&'a SetSrq, Error> {
        self.hca.check_cq(&set.cq)?;
        set.queues.srqs.get(srq.0).ok_or(Error::Stale)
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
        self.hca.arm_srq(&self.srq_of(set, srq)?.srq, limit)
    }

    /// Asks the card for the limit that the queue is armed with, which is 0 once it has been met.
    #[doc(alias = "ibv_query_srq")]
    pub fn query_srq_limit(&mut self, set: &QueueSet<P>, srq: Srq) -> Result<Pending<u32>, Error> {
        self.hca.query_srq_limit(&self.srq_of(set, srq)?.srq)
    }

    /// Destroys a shared receive queue whose queue pairs have been destroyed and polled out. Once
    /// this operation has ended, polling the set flushes the receives that are left.
    #[doc(alias = "ibv_destroy_srq")]
    pub fn destroy_srq(&mut self, set: &mut QueueSet<P>, srq: Srq) -> Result<Pending<()>, Error> {
        set.tidy();
        match self.srq_of(set, srq)?.users {
            0 => self.hca.destroy_srq(srq),
            _ => Err(Error::Invalid(
                "queue pairs still use the shared receive queue",
            )),
        }
    }
}
