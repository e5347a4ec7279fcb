//! The queue pairs of a set.

use bareverbs_hal::{Bus, Platform};

use crate::hca::{QpLinks, commands_to_start};
use crate::hw::QpState;
use crate::owned::{Number, Owned};
use crate::queue::set::{Qps, Queues, SetQp, SetSrq};
use crate::queue::{Qp, QpOptions, QueueSet, Segment};
use crate::verbs::handle::Place;
use crate::verbs::rq::OVERFLOW_BYTES;
use crate::verbs::signal::Phase;
use crate::{Device, Error, Pd, Pending};

impl SetSrq {
    /// Readies it for a queue pair whose receives need `overflow`, and keeps it alive for that.
    fn share(&mut self, overflow: Option<Segment>, bus: &impl Bus) -> Result<Owned<()>, Error> {
        let hold = self.srq.share()?;
        if overflow.is_some() && !self.srq.rq.can_take_datagrams(bus) {
            return Err(Error::Invalid(
                "the shared queue has given connections receives that a datagram could overflow: \
                 create its datagram queue pairs first",
            ));
        }
        self.srq.rq.serve(overflow, bus);
        Ok(hold)
    }
}

impl<P: Platform> Device<P> {
    /// The segment that ends each receive of a datagram. All queues share it, and nothing reads it.
    fn overflow(&self) -> Result<Segment, Error> {
        let (address, key) = (self.hca.overflow_address.0, self.reserved_local_key()?);
        Ok(Segment::new(address, OVERFLOW_BYTES as u32, key))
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
        self.hca.check_working_cq(&set.cq)?;
        self.reserve_commands(commands_to_start(service))?;
        let plan = self.hca.plan_qp(options)?;
        set.tidy();
        let index = set.queues.qps.vacancy("queue pairs")?;
        set.check_room(options.requests())?;
        let overflow = (!service.is_connected())
            .then(|| self.overflow())
            .transpose()?;
        let srq = options.shared_queue().map(|srq| {
            let queue = set.queues.srqs.get_mut(srq.0).ok_or(Error::Stale)?;
            queue.share(overflow, &set.cq.bus)
        });
        let links = QpLinks {
            pd,
            send_cq: &set.cq,
            recv_cq: &set.cq,
            srq: srq.transpose()?,
            place: Some(Place {
                index,
                offset: Qps::offset_of(index),
            }),
            overflow,
        };
        let mut qp = self.hca.create_qp(options, plan, links)?;
        // Raw frames and software headers have other uses for the word that BlueFlame fills in.
        if !service.is_raw() && !service.is_management() {
            qp.sq.max_blue_flame = set.cq.uar.max_blue_flame();
        }
        let handle = qp.handle;
        set.adopt(SetQp {
            qp,
            longest_message: service.longest_message(self.capabilities()),
            srq: options.shared_queue().map(|srq| srq.0),
            port_and_domain: (options.port.get(), pd.number()),
            too_long: 0,
            phase: Phase::Receiving,
            failure: None,
            stopped: false,
            drained: false,
            supervised: options.supervised,
            watch: None,
            position: self.hca.position(Number::qp(handle.number())) as u32,
        });
        Ok(self.hca.start_qp(handle, true)?.with(handle))
    }

    /// Makes a [reset](Self::reset_qp) queue pair as good as new, with the same number. The set
    /// must have been polled empty since the reset ended.
    pub fn restart_qp(&mut self, set: &mut QueueSet<P>, qp: Qp) -> Result<Pending<()>, Error> {
        self.hca.check_working_cq(&set.cq)?;
        let record = self.hca.record(qp)?;
        match record.state() {
            _ if !self.hca.is_settled(record) => {
                return Err(Error::Invalid(
                    "the queue pair's last transition has not ended",
                ));
            }
            QpState::Reset => self.reserve_commands(commands_to_start(record.service))?,
            state => return Err(Error::QpState(state)),
        }
        set.tidy();
        let Queues { qps, srqs } = &mut set.queues;
        let pair = qps.get_mut(qp.0).ok_or(Error::Stale)?;
        let srq = pair.srq.and_then(|srq| srqs.get(srq));
        if srq.is_some_and(|srq| srq.phase != Phase::Receiving) {
            return Err(Error::Invalid("its shared receive queue has failed"));
        } else if !pair.drained {
            return Err(Error::Invalid(
                "the set has not been polled since the queue pair was reset",
            ));
        }
        pair.restart(&set.cq.bus);
        self.hca.start_qp(qp, false)
    }
}
