//! Making and tuning the queues of the [`verbs`](crate::verbs) layer.

use core::time::Duration;

use bareverbs_hal::Platform;

use crate::hca::QpLinks;
use crate::queue::QpOptions;
use crate::verbs::{CompletionQueue, QueuePair, SharedReceiveQueue};
use crate::{Device, Error, Pd, Pending};

impl<P: Platform> CompletionQueue<P> {
    /// Creates a CQ with room for at least `entries`.
    #[doc(alias = "ibv_create_cq")]
    pub fn create(device: &mut Device<P>, entries: u32) -> Result<Pending<Self>, Error> {
        device.reserve_commands(1)?;
        let (pending, (cq, _)) =
            device
                .hca
                .create_cq::<()>(device.hca.cq_entries(entries)?, 0, None)?;
        Ok(pending.with(cq))
    }

    /// Gives it room for at least `entries`. It must have been polled empty since the last resize.
    #[doc(alias = "ibv_resize_cq")]
    pub fn resize(&mut self, device: &mut Device<P>, entries: u32) -> Result<Pending<()>, Error> {
        let waiting = self.ring.waiting(&self.bus);
        device.hca.resize_cq(self, entries, waiting)
    }

    /// As [`Device::moderate_queue_set`].
    #[doc(alias = "ibv_modify_cq")]
    pub fn moderate(
        &self,
        device: &mut Device<P>,
        count: u16,
        delay: Duration,
    ) -> Result<Pending<()>, Error> {
        device.hca.moderate_cq(self, count, delay)
    }
}

impl<P: Platform> QueuePair<P> {
    /// Creates a QP in RESET. Of `options` only the kind, the sizes, the tag and a datagram's port
    /// and MAC index count; [`Device::modify_qp`] sets the rest.
    #[doc(alias = "ibv_create_qp")]
    pub fn create(
        device: &mut Device<P>,
        pd: &Pd,
        options: &QpOptions,
        send_cq: &CompletionQueue<P>,
        recv_cq: &CompletionQueue<P>,
        srq: Option<&SharedReceiveQueue<P>>,
    ) -> Result<Self, Error> {
        device.hca.check_working_cq(send_cq)?;
        device.hca.check_working_cq(recv_cq)?;
        if options.service.is_raw() {
            return Err(Error::Invalid("only a queue set can send raw frames"));
        }
        let mut options = options.clone().supervised(false);
        options.srq = srq.map(SharedReceiveQueue::handle);
        let links = QpLinks {
            pd,
            send_cq,
            recv_cq,
            srq: srq.map(|queue| queue.srq.share()).transpose()?,
            place: None,
            overflow: None,
        };
        let mut qp = (device.hca).create_qp(&options, device.hca.plan_qp(&options)?, links)?;
        qp.sq.max_blue_flame = send_cq.uar.max_blue_flame();
        Ok(Self {
            qp,
            srq: options.srq,
            uar: send_cq.uar.clone(),
            owes_doorbell: false,
            send_cq: send_cq.signals.clone(),
            bus: send_cq.bus.clone(),
        })
    }
}

#[cfg(feature = "srq")]
impl<P: Platform> SharedReceiveQueue<P> {
    /// Creates an SRQ. Only one in an XRC domain needs a `cq`.
    #[doc(alias = "ibv_create_srq")]
    pub fn create(
        device: &mut Device<P>,
        pd: &Pd,
        options: &crate::queue::SrqOptions,
        cq: Option<&CompletionQueue<P>>,
    ) -> Result<Pending<Self>, Error> {
        let cq = cq.filter(|_| options.domain.is_some());
        let (pending, mut srq) = device.hca.create_srq(pd, options, cq, None)?;
        let bus = device.platform().bus();
        srq.rq.serve(None, &bus);
        Ok(pending.with(Self { srq, bus }))
    }

    /// Destroys it, unless a queue pair still draws on it. Its receives are the card's until that has ended.
    #[doc(alias = "ibv_destroy_srq")]
    #[expect(clippy::result_large_err, reason = "a refusal hands the queue back")]
    pub fn destroy(mut self, device: &mut Device<P>) -> Result<Pending<()>, crate::Refused<Self>> {
        let hardware = self
            .srq
            .hold
            .hardware
            .take()
            .expect("only a set lets go early");
        device.hca.destroy(hardware).or_else(|(error, hardware)| {
            self.srq.hold.hardware = Some(hardware);
            crate::error::refuse(error, self)
        })
    }

    /// As [`Device::arm_srq`].
    #[doc(alias = "ibv_modify_srq")]
    pub fn arm(&self, device: &mut Device<P>, limit: u32) -> Result<Pending<()>, Error> {
        device.hca.arm_srq(&self.srq, limit)
    }

    /// As [`Device::query_srq_limit`].
    #[doc(alias = "ibv_query_srq")]
    pub fn query_limit(&self, device: &mut Device<P>) -> Result<Pending<u32>, Error> {
        device.hca.query_srq_limit(&self.srq)
    }
}
