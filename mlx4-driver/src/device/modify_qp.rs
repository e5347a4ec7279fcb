//! Moving a queue pair from state to state, and asking about it. None of it needs the queue pair's
//! owner, which may be on another core.

use core::ops::RangeInclusive;

use bareverbs_hal::Platform;

use crate::cmd::{Reply, parse};
use crate::hca::{Operation, Then};
use crate::hw::QpMask;
use crate::hw::QpState::{self, Init, Paused, ReadyToReceive, ReadyToSend, Reset, SendError};
use crate::queue::{Qp, QpStatus, Route};
use crate::verbs::context::QpContext;
use crate::verbs::modify::{Modify, QpAttributes, TO_RTR, TO_RTS};
use crate::verbs::options::Service;
use crate::verbs::status::decode;
use crate::{Access, Device, Error, Pending, Psn, QKey};

const ANY: &[QpState] = QpState::ALL;
const NOTHING: QpMask = QpMask::empty();
const PAUSE: Modify = Modify::new(&[ReadyToSend], Paused, NOTHING);
const RESUME: Modify = Modify::new(&[Paused, SendError], ReadyToSend, NOTHING);

/// Sets `mask`, which lacks `STATE`, so that the state given here does not count.
fn amendment(mask: QpMask) -> Modify {
    Modify {
        mask,
        ..Modify::new(ANY, Reset, mask)
    }
}

impl<P: Platform> Device<P> {
    /// Sets the `attributes` that `mask` names, as the InfiniBand specification allows them for the
    /// queue pair's kind and transition. The calls below are short for the usual ones.
    ///
    /// A transition that cannot be made is refused at once, unless earlier ones are still queued:
    /// then it fails when its turn comes. So it is with those calls too.
    #[doc(alias = "ibv_modify_qp")]
    pub fn modify_qp(
        &mut self,
        qp: Qp,
        attributes: &QpAttributes,
        mask: QpMask,
    ) -> Result<Pending<()>, Error> {
        let record = self.hca.record(qp)?;
        let is_reset = record.state == Reset && self.hca.is_settled(record);
        let (attributes, from) = (*attributes, ANY);
        match (mask == QpMask::STATE).then_some(attributes.state) {
            Some(Reset) => self.reset_qp(qp),
            Some(QpState::Error) if is_reset => Err(Error::QpState(Reset)),
            Some(QpState::Error) => self.flush_qp(qp),
            _ => self.hca.modify_qp(
                qp,
                &[Modify {
                    attributes,
                    mask,
                    from,
                }],
            ),
        }
    }

    /// Gives a queue pair its `route`, by the transitions that lead to one of `states`.
    fn follow_route(
        &mut self,
        qp: Qp,
        route: &Route,
        states: RangeInclusive<QpState>,
    ) -> Result<Pending<()>, Error> {
        let its = self.connected(qp)?.attributes();
        let mut steps = [
            Modify::new(&[Init], ReadyToReceive, TO_RTR & its | QpMask::PKEY_INDEX),
            Modify::new(&[ReadyToReceive], ReadyToSend, TO_RTS & its),
        ];
        for step in &mut steps {
            (step.attributes.route, step.attributes.pkey_index) = (*route, route.path.pkey_index);
        }
        let index = |state: &QpState| usize::from(*state == ReadyToSend);
        self.hca
            .modify_qp(qp, &steps[index(states.start())..=index(states.end())])
    }

    fn connected(&self, qp: Qp) -> Result<Service, Error> {
        let service = Some(self.hca.record(qp)?.service).filter(|service| service.is_connected());
        service.ok_or(Error::Invalid("this kind of queue pair has no peer"))
    }

    /// Gives a new queue pair its peer: [`ready_to_receive`](Self::ready_to_receive), then
    /// [`ready_to_send`](Self::ready_to_send).
    pub fn connect_qp(&mut self, qp: Qp, route: &Route) -> Result<Pending<()>, Error> {
        self.follow_route(qp, route, ReadyToReceive..=ReadyToSend)
    }

    /// Has a new queue pair take its peer's messages. The first of them raises
    /// [`QpEvent::CommunicationEstablished`](crate::QpEvent::CommunicationEstablished).
    pub fn ready_to_receive(&mut self, qp: Qp, route: &Route) -> Result<Pending<()>, Error> {
        self.follow_route(qp, route, ReadyToReceive..=ReadyToReceive)
    }

    /// Lets a queue pair that is ready to receive send too, from when this operation has ended.
    pub fn ready_to_send(&mut self, qp: Qp, route: &Route) -> Result<Pending<()>, Error> {
        self.follow_route(qp, route, ReadyToSend..=ReadyToSend)
    }

    /// Changes what the peer of a new, connected or paused queue pair may do.
    pub fn set_qp_access(&mut self, qp: Qp, access: Access) -> Result<Pending<()>, Error> {
        self.connected(qp)?;
        let mut step = amendment(QpMask::ACCESS_FLAGS);
        step.attributes.access = access;
        self.hca.modify_qp(qp, &[step])
    }

    /// Changes the key that a datagram queue pair's senders must know.
    pub fn set_qp_qkey(&mut self, qp: Qp, qkey: QKey) -> Result<Pending<()>, Error> {
        if self.hca.record(qp)?.service != Service::Datagram {
            return Err(Error::Invalid("only a datagram queue pair has a Q_Key"));
        }
        let mut step = amendment(QpMask::QKEY);
        step.attributes.qkey = qkey;
        self.hca.modify_qp(qp, &[step])
    }

    /// Moves a datagram queue pair to another entry of its port's P_Key table. It keeps its
    /// receives, and is paused meanwhile, since only then may the entry change.
    pub fn set_qp_pkey_index(&mut self, qp: Qp, index: u8) -> Result<Pending<()>, Error> {
        if self.hca.record(qp)?.service != Service::Datagram {
            return Err(Error::Invalid(
                "a connected queue pair takes its P_Key from its route",
            ));
        }
        let mut steps = [PAUSE, amendment(QpMask::PKEY_INDEX), RESUME];
        steps[1].attributes.pkey_index = index;
        self.hca.modify_qp(qp, &steps)
    }

    /// Has the card start no more sends, and raise
    /// [`QpEvent::SendQueueDrained`](crate::QpEvent::SendQueueDrained) when those under way are
    /// done. Requests can still be posted, and wait for [`resume_qp`](Self::resume_qp).
    pub fn pause_qp(&mut self, qp: Qp) -> Result<Pending<()>, Error> {
        self.hca.modify_qp(qp, &[PAUSE])
    }

    /// Lets a queue pair send again: one that was paused and has drained, or an unreliable one
    /// after a send has failed.
    pub fn resume_qp(&mut self, qp: Qp) -> Result<Pending<()>, Error> {
        self.hca.modify_qp(qp, &[RESUME])
    }

    /// Fails a queue pair on purpose: a set refuses posts, and the card completes what is
    /// outstanding as [flushed](crate::queue::Failure::Flushed).
    pub fn flush_qp(&mut self, qp: Qp) -> Result<Pending<()>, Error> {
        let record = self.hca.record(qp)?;
        match record.is_broken() || (record.state == Reset && self.hca.is_settled(record)) {
            true => self.reset_qp(qp),
            false => self
                .hca
                .modify_qp(qp, &[Modify::new(ANY, QpState::Error, NOTHING)]),
        }
    }

    /// Takes a queue pair from the card, and has its set flush what is outstanding. It keeps its
    /// number and rings for [`restart_qp`](Self::restart_qp).
    pub fn reset_qp(&mut self, qp: Qp) -> Result<Pending<()>, Error> {
        self.hca.take_back_qp(qp, false)
    }

    /// Destroys a queue pair. Once this operation has ended, polling its set flushes what was
    /// outstanding, with a shared receive that a message was half-way into, and then frees the rest.
    #[doc(alias = "ibv_destroy_qp")]
    pub fn destroy_qp(&mut self, qp: Qp) -> Result<Pending<()>, Error> {
        self.hca.take_back_qp(qp, true)
    }

    /// Asks the card about a queue pair.
    #[doc(alias = "ibv_query_qp")]
    pub fn query_qp(&mut self, qp: Qp) -> Result<Pending<QpStatus>, Error> {
        self.query(qp, decode)
    }

    /// As much of [`query_qp`](Self::query_qp) as a node needs.
    pub fn query_receive_psn(&mut self, qp: Qp) -> Result<Pending<Psn>, Error> {
        self.query(qp, |reply| {
            Ok(Psn::new(parse::<QpContext>(reply).rnr_nextrecvpsn.number()))
        })
    }

    pub(super) fn query<T>(
        &mut self,
        qp: Qp,
        decode: fn(&Reply) -> Result<T, Error>,
    ) -> Result<Pending<T>, Error> {
        self.hca.record(qp)?;
        let pending = self
            .hca
            .queue(Operation::QueryQp(qp.number()), Then::Nothing)?;
        Ok(pending.decode(decode))
    }
}
