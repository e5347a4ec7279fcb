//! The transitions of a queue pair, and the attributes that each needs and allows.

use core::sync::atomic::Ordering::Release;

use super::options::Service;
use super::path::Path;
use super::record::{Drain, QpRecord};
use super::route::Route;
use super::signal::Phase;
use crate::hw::QpState::{self, Init, Paused, ReadyToReceive, ReadyToSend, Reset, SendError};
use crate::hw::{Opcode, QpMask};
use crate::{Access, Error, Lid, Mtu, PortNumber, QKey, Qpn};

/// The values for a [`modify_qp`](crate::Device::modify_qp), whose [`QpMask`] says which count.
#[doc(alias = "ibv_qp_attr")]
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct QpAttributes {
    /// The state to enter.
    pub state: QpState,
    /// The port.
    pub port: PortNumber,
    /// The entry of the port's P_Key table.
    pub pkey_index: u8,
    /// The key that a datagram queue pair's senders must know.
    pub qkey: QKey,
    /// What the peer may do.
    pub access: Access,
    /// All that concerns the peer.
    pub route: Route,
}

impl QpAttributes {
    /// For `state`, on port 1 and P_Key index 0, with no rights, Q_Key 0 and a route to nowhere.
    #[must_use]
    pub const fn new(state: QpState) -> Self {
        let nowhere = Path::infiniband(PortNumber::One, Lid::UNASSIGNED);
        Self {
            state,
            port: PortNumber::One,
            pkey_index: 0,
            qkey: QKey::new(0),
            access: Access::empty(),
            route: Route::new(nowhere, Qpn::new(0), Mtu::Bytes256),
        }
    }
}

macro_rules! mask {
    ($($name:ident)|*) => { QpMask::empty()$(.union(QpMask::$name))* };
}

/// What a queue pair needs to enter INIT, RTR and RTS, as far as its service has them.
pub(crate) const TO_INIT: QpMask = mask!(PKEY_INDEX | QKEY | ACCESS_FLAGS);
pub(crate) const TO_RTR: QpMask = mask!(AV | PATH_MTU | DEST_QPN | RQ_PSN).union(RESPONDER);
pub(crate) const TO_RTS: QpMask = mask!(SQ_PSN | TIMEOUT).union(REQUESTER);
const RESPONDER: QpMask = mask!(MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER);
const REQUESTER: QpMask = mask!(RETRY_CNT | RNR_RETRY | MAX_QP_RD_ATOMIC);
const LIVE: QpMask = mask!(QKEY | ACCESS_FLAGS | MIN_RNR_TIMER);

/// The command of a transition, the attributes that it needs, and those that it allows besides.
fn rule(from: QpState, to: QpState) -> Option<(Opcode, QpMask, QpMask)> {
    const DRAINED: QpMask = mask!(PORT | AV | TIMEOUT)
        .union(TO_INIT)
        .union(RESPONDER)
        .union(REQUESTER);
    Some(match (from, to) {
        (Reset, Init) => (Opcode::Rst2InitQp, TO_INIT, mask!(PORT)),
        (Init, Init) => (Opcode::Init2InitQp, mask!(), TO_INIT | mask!(PORT)),
        (Init, ReadyToReceive) => (Opcode::Init2RtrQp, TO_RTR, TO_INIT),
        (ReadyToReceive, ReadyToSend) => (Opcode::Rtr2RtsQp, TO_RTS, LIVE),
        (ReadyToSend, ReadyToSend) => (Opcode::Rts2RtsQp, mask!(), LIVE),
        (ReadyToSend, Paused) => (Opcode::Rts2SqdQp, mask!(), mask!()),
        (Paused, Paused) => (Opcode::Sqd2SqdQp, mask!(), DRAINED),
        (Paused, ReadyToSend) => (Opcode::Sqd2RtsQp, mask!(), LIVE),
        (SendError, ReadyToSend) => (Opcode::SqErr2RtsQp, mask!(), LIVE),
        (_, QpState::Error) => (Opcode::ToErrQp, mask!(), mask!()),
        _ => return None,
    })
}

impl Service {
    /// The attributes that a queue pair of this service has.
    pub(crate) fn attributes(self) -> QpMask {
        let absent = match self {
            Self::Reliable => mask!(QKEY),
            Self::Unreliable => mask!(QKEY | TIMEOUT) | RESPONDER | REQUESTER,
            _ if self.is_xrc_initiator() => mask!(QKEY) | RESPONDER,
            _ if self.is_xrc_target() => mask!(QKEY) | REQUESTER,
            _ if self.is_raw() => !mask!(STATE),
            _ => !mask!(STATE | PORT | PKEY_INDEX | QKEY | SQ_PSN),
        };
        !absent
    }
}

/// The command of a transition, and the state that it leads to.
pub(crate) type Transition = (Opcode, QpState);

/// A transition that waits its turn.
#[derive(Clone, Copy)]
pub(crate) struct Modify {
    pub(crate) attributes: QpAttributes,
    pub(crate) mask: QpMask,
    /// The states that it is meant for.
    pub(crate) from: &'static [QpState],
}

impl Modify {
    /// One that goes `from` a state `to` another, and sets `mask`.
    pub(crate) const fn new(from: &'static [QpState], to: QpState, mask: QpMask) -> Self {
        Self {
            attributes: QpAttributes::new(to),
            mask: mask.union(QpMask::STATE),
            from,
        }
    }
}

impl QpRecord {
    /// What `modify` comes to from the present state.
    pub(crate) fn transition(&self, modify: &Modify) -> Result<Transition, Error> {
        let (from, mask) = (self.state(), modify.mask);
        let to = if mask.contains(QpMask::STATE) {
            modify.attributes.state
        } else {
            from
        };
        let rule = rule(from, to).filter(|_| modify.from.contains(&from));
        let (opcode, needed, optional) = rule.ok_or(Error::QpState(from))?;
        let attributes = self.service.attributes();
        let missing = (needed & attributes) - mask;
        let unexpected = mask - ((needed | optional | QpMask::STATE) & attributes);
        if !unexpected.is_empty() {
            Err(Error::UnexpectedAttributes(unexpected))
        } else if !missing.is_empty() {
            Err(Error::MissingAttributes(missing))
        } else if opcode == Opcode::Rst2InitQp && self.signal.phase() >= Phase::Reset {
            // The card would find the WQEs of its last life.
            Err(Error::Invalid(
                "the queue pair has not been restarted since its reset",
            ))
        } else {
            Ok((opcode, to))
        }
    }

    /// Takes in a transition that the card has made.
    pub(crate) fn enter(&mut self, (opcode, to): Transition, modify: &Modify) {
        let (new, route, mask) = (&modify.attributes, &modify.attributes.route, modify.mask);
        if mask.contains(QpMask::PORT) {
            self.port = new.port;
        }
        if mask.contains(QpMask::AV) {
            let peer = self.peer.map_or(route.peer, |(_, peer)| peer);
            (self.port, self.peer) = (route.path.port, Some((route.path, peer)));
        }
        if mask.contains(QpMask::PKEY_INDEX) {
            self.pkey_index = new.pkey_index;
        }
        if mask.contains(QpMask::QKEY) {
            self.qkey = new.qkey;
        }
        if mask.contains(QpMask::ACCESS_FLAGS) {
            self.access = new.access;
        }
        if mask.contains(QpMask::MAX_DEST_RD_ATOMIC) {
            self.responder_depth = route.responder_depth;
        }
        if mask.contains(QpMask::MAX_QP_RD_ATOMIC) {
            (self.signal.lacks_read_depth).store(route.initiator_depth == 0, Release);
        }
        match opcode {
            // The card has failed it meanwhile.
            _ if self.state == QpState::Error => return,
            Opcode::Init2RtrQp if self.srq.is_some() || self.service.is_xrc_target() => {
                self.drain = Drain::Needed;
            }
            Opcode::SqErr2RtsQp => self.signal.syndrome.store(0, Release),
            _ => {}
        }
        self.state = to;
        if to == ReadyToSend {
            self.signal.announce(Phase::Sending);
        }
    }
}
