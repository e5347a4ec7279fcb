//! Turns what the peers have done, and the passing of time, into events.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::mem;
use core::task::Poll;
use core::time::Duration;

use bareverbs::verbs_cm::{CmId, State, Terms};
use bareverbs::{Instant, NodeState, RejectReason, Stage as Message, Transport};

use super::abi::*;
use super::{Cm, Event, Id, Stage};
use crate::abi::ETIMEDOUT;
use crate::device::Core;
use crate::verbs::ah;

const NO_LISTENER: RejectReason = RejectReason::NO_LISTENER;
/// A search has several steps, and only a poll sends the next question.
const ASK_AGAIN: Duration = Duration::from_millis(1);
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// As on most fabrics. Programs that do not expect its event have ended by then.
const TIMEWAIT: Duration = Duration::from_secs(2);

/// Follows a poll of the node, which wants the `next` by then; gives the time for both.
pub(crate) fn progress(core: &mut Core, next: Instant) -> Instant {
    Cm::of(core).map_or(next, |mut cm| next.min(cm.progress()))
}

/// Tells the peers that the process is ending.
#[cfg(target_os = "linux")]
pub(crate) fn shutdown(core: &mut Core) {
    const PARTING_PATIENCE: Duration = Duration::from_millis(200);
    let Some(mut cm) = Cm::of(core) else { return };
    // Its other threads are still running, and must hear nothing of this.
    for id in Vec::from_iter(cm.state.connections.values().copied()) {
        cm.release_connection(id);
    }
    _ = cm
        .node
        .wait_for(PARTING_PATIENCE, "the last messages", |node| {
            Ok(node.verbs_cm().is_quiet().then_some(()))
        });
}

/// What the event of a request or a reply says.
pub(super) fn parameters_of(terms: &Terms) -> rdma_conn_param {
    rdma_conn_param {
        responder_resources: terms.responder_resources,
        initiator_depth: terms.initiator_depth,
        flow_control: terms.peer_has_flow_control.into(),
        retry_count: terms.retry_count,
        rnr_retry_count: terms.rnr_retry_count,
        srq: terms.peer_has_srq.into(),
        qp_num: terms.peer_qpn.get(),
        ..rdma_conn_param::default()
    }
}

impl Cm<'_> {
    fn progress(&mut self) -> Instant {
        let now = self.node.now();
        while let Some(connection) = self.node.verbs_cm().next_change() {
            if let Some(&id) = self.state.connections.get(&connection.index()) {
                self.follow(id, connection);
            }
        }
        self.take_requests();
        for id in mem::take(&mut self.state.asking) {
            if self.advance(id).is_pending() {
                self.state.asking.insert(id);
            }
        }
        while let Some((_, id)) = self.state.timewait.pop_front_if(|(end, _)| *end <= now) {
            self.post(Event::new(id, RDMA_CM_EVENT_TIMEWAIT_EXIT, 0));
        }
        if self.state.next_check.take_if(|due| *due <= now).is_some() {
            self.check_peers();
            self.check_groups();
        }
        if matches!(self.node.state(), NodeState::Failed(_)) && !self.state.has_failed {
            self.state.has_failed = true;
            let on_card = self.state.ids.iter().filter(|(_, id)| id.port.is_some());
            for id in Vec::from_iter(on_card.map(|(&id, _)| id)) {
                self.post(Event::new(id, RDMA_CM_EVENT_DEVICE_REMOVAL, 0));
            }
        }
        let times = [
            (!self.state.asking.is_empty()).then(|| now + ASK_AGAIN),
            self.state.timewait.front().map(|&(end, _)| end),
            self.state.next_check,
        ];
        times
            .into_iter()
            .flatten()
            .fold(Instant::NEVER, Instant::min)
    }

    fn advance(&mut self, id: Id) -> Poll<()> {
        let joined = self.advance_joins(id);
        let found = match self.state.record(id).stage {
            Stage::FindingAddress | Stage::FindingRoute => self.advance_search(id),
            Stage::Dialling => self.dial(id).map(|sent| {
                if sent.is_err() {
                    self.state.record(id).stage = Stage::Over;
                    self.post(Event::of_outcome(id, RDMA_CM_EVENT_UNREACHABLE, sent));
                }
            }),
            _ => Poll::Ready(()),
        };
        if joined.is_pending() { joined } else { found }
    }

    /// Reports each step from where the program thinks that `id` stands to where it does.
    fn follow(&mut self, id: Id, connection: CmId) {
        use Stage::*;
        let state = self.node.verbs_cm().state(connection);
        let has_found_nobody =
            self.state.record(id).stage == Connecting && state == State::Rejected(NO_LISTENER);
        if has_found_nobody && self.redial(id) {
            return;
        }
        let (record, cm) = (self.state.record(id), self.node.verbs_cm());
        let is_lookup = record.transport == Transport::Ud;
        let event = |kind, status| Some(Event::new(id, kind, status));
        let with = |kind, status, message| {
            Some(Event::new(id, kind, status).with_data(cm.private_data(connection, message)))
        };
        let (stage, event) = match (record.stage, state) {
            // A request that is withdrawn shows only in that it cannot be accepted.
            (Over | Requested, _) | (_, State::Waiting) => return,
            (Connecting, State::Established | State::Replied | State::DisconnectRequested) => {
                let Ok(terms) = cm.terms(connection) else {
                    return self.lose_peer(id);
                };
                let mut event = Event::new(id, RDMA_CM_EVENT_CONNECT_RESPONSE, 0);
                event.public.param.conn = parameters_of(&terms);
                if is_lookup {
                    event.public.event = RDMA_CM_EVENT_ESTABLISHED;
                    event.public.param.ud = rdma_ud_param {
                        ah_attr: ah::from_path(&terms.path.path),
                        qp_num: terms.peer_qpn.get(),
                        qkey: terms.peer_qkey.get(),
                        ..rdma_ud_param::default()
                    };
                }
                let event = event.with_data(cm.private_data(connection, Message::Opening));
                (if is_lookup { Over } else { Replied }, Some(event))
            }
            (Accepted, State::Established | State::DisconnectRequested) => {
                (Connected, event(RDMA_CM_EVENT_ESTABLISHED, 0))
            }
            (Replied | Connected, State::DisconnectRequested) => {
                (PeerLeft, event(RDMA_CM_EVENT_DISCONNECTED, 0))
            }
            (PeerLeft, State::Closed | State::Stale) => (Over, None),
            (Connected | Disconnecting, State::Closed | State::Stale) => {
                let is_answered = !cm.private_data(connection, Message::Closing).is_empty();
                let status = if is_answered || state == State::Stale {
                    0
                } else {
                    -ETIMEDOUT
                };
                (Over, event(RDMA_CM_EVENT_DISCONNECTED, status))
            }
            (_, State::Rejected(reason)) if is_lookup => {
                let status = reason.to_sidr_status().into();
                (
                    Over,
                    with(RDMA_CM_EVENT_UNREACHABLE, status, Message::Closing),
                )
            }
            (_, State::Rejected(reason)) => {
                log::info!("the connection is rejected: {reason}");
                let status = reason.code().into();
                (Over, with(RDMA_CM_EVENT_REJECTED, status, Message::Closing))
            }
            (_, State::TimedOut | State::Stale) => {
                log::info!(
                    "the peer does not answer; on Ethernet it may lack this version of RoCE"
                );
                (Over, event(RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT))
            }
            _ => return,
        };
        if stage == Over && matches!(record.stage, Connected | Disconnecting | PeerLeft) {
            self.begin_timewait(id);
        }
        self.state.record(id).stage = stage;
        event.into_iter().for_each(|event| self.post(event));
        self.follow(id, connection);
    }

    fn begin_timewait(&mut self, id: Id) {
        let end = self.node.now() + TIMEWAIT;
        self.state.timewait.push_back((end, id));
    }

    pub(super) fn check_soon(&mut self) {
        let due = self.node.now() + CHECK_INTERVAL;
        self.state.next_check.get_or_insert(due);
    }

    /// On a simulated fabric no kernel ends the connections of a process that is killed.
    fn check_peers(&mut self) {
        let mut alive = BTreeMap::new();
        for id in Vec::from_iter(self.state.connections.values().copied()) {
            if matches!(self.state.record(id).stage, Stage::Over | Stage::PeerLeft) {
                continue;
            }
            let gid = id.peer_gid();
            let look = || self.host.is_alive(gid);
            match *alive.entry(gid.octets()).or_insert_with(look) {
                // Not at the first look, when its last messages may still be on their way.
                Some(false) if mem::replace(&mut self.state.record(id).peer_is_gone, true) => {
                    self.lose_peer(id);
                }
                Some(_) => self.check_soon(),
                None => {}
            }
        }
    }

    /// Gives the event that the peer's kernel would have caused.
    fn lose_peer(&mut self, id: Id) {
        let is_redialling = self.state.record(id).is_redialling();
        if is_redialling && self.redial(id) {
            return;
        }
        let (reason, look_up_status) = match is_redialling {
            true => (NO_LISTENER, NO_LISTENER.to_sidr_status().into()),
            false => (RejectReason::APPLICATION, -ETIMEDOUT),
        };
        let record = self.state.record(id);
        match record.stage {
            Stage::Requested => {}
            Stage::Connected | Stage::Disconnecting => {
                self.post(Event::new(id, RDMA_CM_EVENT_DISCONNECTED, 0));
                self.begin_timewait(id);
            }
            _ if record.transport == Transport::Ud => {
                self.post(Event::new(id, RDMA_CM_EVENT_UNREACHABLE, look_up_status));
            }
            _ => self.post(Event::new(id, RDMA_CM_EVENT_REJECTED, reason.code().into())),
        }
        self.release_connection(id);
    }
}
