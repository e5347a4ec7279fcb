//! Ending connections: first their sends, then their queue pairs, then the word to the peer.

use bareverbs_hal::Platform;

use super::Node;
use super::slots::QpPhase;
use crate::{Closed, CmError, CmMessage, ConnectionId, ConnectionState, Error, RejectReason, cm};

impl<P: Platform> Node<P> {
    /// Ends a connection in any state, once the requests that it has accepted are delivered.
    ///
    /// Further sends are refused at once. It ends in [`Closed::Here`] if all arrived, and in
    /// [`Closed::Undelivered`] if some had not within its [`linger`](crate::Options::linger) time.
    /// Whatever did not make it is flushed.
    ///
    /// Private data needs a peer that can still hear it: one that is connected, or with
    /// [`manual_replies`](crate::Options::manual_replies) one that waits for an answer.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(
        &mut self,
        connection: impl Into<ConnectionId>,
        private_data: &[u8],
    ) -> Result<(), Error> {
        let (id, now) = (connection.into(), self.now());
        let slot = self.slots.get(id)?;
        let cm_id = slot.cm_id.filter(|_| !slot.is_datagram());
        match cm_id.map(|cm_id| (cm_id, self.cm.state(cm_id))) {
            Some((cm_id, cm::State::Replied)) => {
                self.cm
                    .reject(now, cm_id, RejectReason::APPLICATION, private_data)?;
            }
            Some((cm_id, cm::State::DisconnectRequested)) => {
                self.cm.disconnect(now, cm_id, private_data)?;
                self.slots.fail(id.index(), Closed::ByPeer);
            }
            _ if private_data.is_empty() => {}
            Some((cm_id, cm::State::Established | cm::State::ReplySent)) => {
                (self.cm).prepare_disconnect(self.device.table_memory(), cm_id, private_data)??;
            }
            _ => {
                CmMessage::DisconnectRequest.check(private_data)?;
                return Err(CmError::WrongState.into());
            }
        }
        self.close(id.index());
        Ok(())
    }

    /// Ends a connection in any state, at once. Requests that have not completed are flushed.
    pub fn abort(&mut self, connection: impl Into<ConnectionId>) -> Result<(), Error> {
        let id = connection.into();
        self.slots.get_mut(id)?.terms.manual_replies = false;
        self.slots.fail(id.index(), Closed::Here);
        self.slots.due.add(id.index());
        self.has_connection_work = true;
        Ok(())
    }

    /// [Disconnects](Self::disconnect) a connection made by [`open_on`](Self::open_on), and then
    /// destroys it. Its set gives back its buffers, and its [index](ConnectionId::index) is free
    /// once it has.
    ///
    /// A [`Connection`](crate::Connection) needs only to be dropped. Releasing it does the same to
    /// its queue pair, and leaves the handle stale.
    #[doc(alias("rdma_destroy_qp", "rdma_destroy_id"))]
    pub fn release(&mut self, id: ConnectionId) -> Result<(), Error> {
        self.slots.get_mut(id)?.is_released = true;
        self.close(id.index());
        Ok(())
    }

    /// Whether the connection's place has yet to become free.
    pub(crate) fn holds_place(&self, id: ConnectionId) -> bool {
        self.slots.get(id).is_ok_and(|slot| slot.pd().is_ok())
    }

    /// What a shutdown would report now, which it then no longer does.
    pub(crate) fn take_loss(&mut self) -> Option<Closed> {
        self.slots.take_loss()
    }

    /// Ends a connection when its sends are done.
    pub(super) fn close(&mut self, index: usize) {
        let now = self.now();
        let Some(slot) = self.slots.at(index) else {
            return;
        };
        // The program has had its say.
        slot.terms.manual_replies = false;
        self.has_connection_work = true;
        if slot.ending.is_none() && !slot.lingers() {
            if matches!(self.device.close_sends(slot.id.qp()), Ok(false)) {
                slot.has_lingered = true;
                slot.set_state(ConnectionState::Closing);
                slot.linger_until = now + slot.terms.linger;
                return self.watch.linger(index);
            }
            self.slots.fail(index, Closed::Here);
        }
        self.slots.due.add(index);
    }

    /// Stops the queue pair, then tells the peer, then the program.
    pub(super) fn tear_down(&mut self, index: usize, reason: Closed) {
        let Some(slot) = self.slots.at(index) else {
            return;
        };
        let (qp, cm_id) = (slot.id.qp(), slot.cm_id);
        let answers_itself = slot.terms.manual_replies && matches!(reason, Closed::ByPeer);
        let is_first_step = matches!(slot.qp_phase, QpPhase::Created | QpPhase::Ready);
        let stopping;
        (slot.qp_phase, stopping) = match slot.qp_phase {
            QpPhase::Destroyed => (QpPhase::Destroyed, None),
            // A card that refuses this, or the reset below, is reset itself.
            _ if slot.is_released => (QpPhase::Destroyed, self.device.destroy_qp(qp).ok()),
            QpPhase::Created | QpPhase::Ready => (QpPhase::Flushing, self.device.flush_qp(qp).ok()),
            QpPhase::Unflushed => (QpPhase::Stopped, self.device.reset_qp(qp).ok()),
            // The card flushes no unsignalled send that it has carried out. The set does, after a reset.
            QpPhase::Flushing if matches!(self.device.close_sends(qp), Ok(false)) => {
                (QpPhase::Stopped, self.device.reset_qp(qp).ok())
            }
            QpPhase::Flushing | QpPhase::Stopped => (QpPhase::Stopped, None),
        };
        // A peer that leaves has turned the rest down, such as a channel's last credits.
        let has_left = cm_id.is_some_and(|id| self.cm.state(id) == cm::State::DisconnectRequested);
        let is_loss =
            slot.has_lost_sends() && !has_left && !matches!(slot.state, ConnectionState::Closed(_));
        // A program that keeps the connection, and goes on polling, reads that from its state.
        if is_loss && (slot.is_released || self.is_shutting_down()) {
            self.slots.note_loss(index, reason);
        }
        if let Some(cm_id) = cm_id.filter(|_| is_first_step) {
            self.invalidate_path(cm_id, reason);
        }
        // None is refused here unless the queue pair or the card is gone, which flushes it too.
        if let Some(stopping) = stopping {
            return self.await_command(index, stopping);
        }
        let slot = self.slots.at(index);
        if let Some(cm_id) = slot.and_then(|slot| slot.cm_id.take_if(|_| slot.is_released)) {
            self.cm.release(self.now, cm_id);
        } else if let Some(cm_id) = cm_id.filter(|_| !answers_itself) {
            self.cm.end(self.now, cm_id);
            if matches!(reason, Closed::Here)
                && self.cm.state(cm_id) == cm::State::DisconnectSent
                && self.device.ensure_running().is_ok()
            {
                return;
            }
        }
        self.slots.announce(index, ConnectionState::Closed(reason));
    }
}
