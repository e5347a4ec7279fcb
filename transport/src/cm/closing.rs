//! Rejecting, disconnecting and timewait.

use bareverbs_hal::{Instant, OutOfTableMemory, TableMemory};
use bareverbs_mlx4::Guid;
use zerocopy::big_endian::U64;

use super::lists::{Lane, List};
use super::private_data::PrivateData;
use super::slot::{explain, fill};
use super::{Cm, CmMessage, ConnectionId, Ending, Error, RejectReason, State};
use crate::path::AddressVector;
use crate::wire::cm::{
    ALTERNATE_PATH_UNSUPPORTED, Apr, Drep, Dreq, Lap, Number, Rej, attribute, subject,
};
use crate::wire::{Mad, view};

/// A peer that has died keeps this side waiting for so many repeats of the DREQ at most.
const DISCONNECT_RETRIES: u8 = 4;
/// The exponent of the longest wait between them: 1.07 s.
pub(super) const DISCONNECT_WAIT: u8 = 18;
/// The same for a node that is shutting down, which gives up after 2.1 s.
const SHUTDOWN_RETRIES: u8 = 7;
pub(super) const SHUTDOWN_WAIT: u8 = 16;

/// Timewait lasts 2 to this power times the wait between repeats, so that it sees the peer's.
const TIMEWAIT_DOUBLINGS: u8 = 3;

impl Cm {
    /// Refuses the peer's request or reply.
    pub(crate) fn reject(
        &mut self,
        now: Instant,
        id: ConnectionId,
        reason: RejectReason,
        private_data: &[u8],
    ) -> Result<(), Error> {
        let index = self.index(id)?;
        let slot = &self.slots[index];
        if !matches!(
            slot.state,
            State::Requested | State::Accepted | State::Replied
        ) {
            return Err(Error::WrongState);
        }
        if slot.is_lookup() {
            CmMessage::LookupReply
        } else {
            CmMessage::Reject
        }
        .check(private_data)?;
        self.refuse(index, reason, private_data);
        self.close(now, index, Ending::Local);
        Ok(())
    }

    /// Keeps private data for the DREQ, which is to follow the connection's last sends.
    pub(crate) fn prepare_disconnect(
        &mut self,
        memory: &mut dyn TableMemory,
        id: ConnectionId,
        private_data: &[u8],
    ) -> Result<Result<(), OutOfTableMemory>, Error> {
        CmMessage::DisconnectRequest.check(private_data)?;
        let index = self.index(id)?;
        let slot = &mut self.slots[index];
        let data = PrivateData::new(memory, private_data);
        Ok(data.map(|data| (slot.closing, slot.holds_own_closing) = (data, true)))
    }

    /// Has DREQs repeated more often and sooner, until the next [`Cm::set_card`].
    pub(crate) fn begin_shutdown(&mut self) {
        self.is_shutting_down = true;
    }

    /// Whether a DREQ still waits for its answer.
    pub(crate) fn is_disconnecting(&self) -> bool {
        (self.slots.iter()).any(|slot| slot.state == State::DisconnectSent)
    }

    /// Sends a DREQ, or the DREP that the peer waits for. Does nothing if that has been done.
    pub(crate) fn disconnect(
        &mut self,
        now: Instant,
        id: ConnectionId,
        private_data: &[u8],
    ) -> Result<(), Error> {
        let index = self.index(id)?;
        let slot = &self.slots[index];
        match slot.state {
            State::Established if slot.is_lookup() => self.close(now, index, Ending::Local),
            State::Established | State::ReplySent => {
                CmMessage::DisconnectRequest.check(private_data)?;
                let retries = match self.is_shutting_down {
                    true => SHUTDOWN_RETRIES,
                    false => DISCONNECT_RETRIES,
                };
                self.compose_dreq(index, private_data);
                self.enter(index, State::DisconnectSent);
                self.send_reliably(now, index, retries);
            }
            State::DisconnectRequested => {
                CmMessage::DisconnectReply.check(private_data)?;
                self.send_drep(now, index, private_data, Ending::Peer);
            }
            State::DisconnectSent | State::Closed(_) => {}
            _ => return Err(Error::WrongState),
        }
        Ok(())
    }

    /// Ends the connection in any state, and tells the peer.
    pub(crate) fn end(&mut self, now: Instant, id: ConnectionId) {
        if let Ok(index) = self.index(id)
            && self.disconnect(now, id, &[]).is_err()
        {
            let reason = match self.slots[index].state {
                State::RequestSent => RejectReason::TIMEOUT,
                _ => RejectReason::APPLICATION,
            };
            self.abandon(now, index, reason, Ending::Local);
        }
    }

    /// Ends the connection and gives it up. The slot is freed in time.
    pub(crate) fn release(&mut self, now: Instant, id: ConnectionId) {
        let Ok(index) = self.index(id) else {
            return;
        };
        self.end(now, id);
        self.slots[index].held = false;
        self.lists.unlink(Lane::Changed, index);
        match self.slots[index].state {
            State::Closed(_) if !self.lists.is_linked(Lane::Timer, index) => self.vacate(index),
            // Repeating a DREQ to a dead peer must not keep a new connection out either.
            _ => self.lists.push(List::Reclaimable, index),
        }
    }

    /// Ends a connection that is not yet established, with a word to the peer if it knows of it.
    pub(super) fn abandon(
        &mut self,
        now: Instant,
        index: usize,
        reason: RejectReason,
        ending: Ending,
    ) {
        self.leave_backlog(index);
        let slot = &self.slots[index];
        if slot.state == State::Prepared || slot.is_lookup() && !slot.passive {
            self.lists.unlink(Lane::Transmit, index);
        } else {
            self.refuse(index, reason, &[]);
        }
        self.close(now, index, ending);
    }

    fn refuse(&mut self, index: usize, reason: RejectReason, private_data: &[u8]) {
        let slot = &mut self.slots[index];
        log!(debug, "ID {:#010x} rejects: {}", slot.local_id, reason);
        let subject = match slot.state {
            State::Requested | State::Accepted => subject::REQ,
            State::Replied => subject::REP,
            _ => subject::OTHER,
        };
        fill(slot.compose_refusal(subject, reason), private_data);
        if reason == RejectReason::TIMEOUT && !slot.is_lookup() {
            // The peer's ID may be unknown here; it finds the connection by this side's GUID and ID.
            explain(slot.outgoing.body_mut(), &self.ca_guid.get().to_be_bytes());
        }
        self.send(index);
    }

    /// Ends a connection that the peer has forgotten. One DREQ is enough: it only tidies up.
    pub(super) fn end_stale(&mut self, now: Instant, index: usize) {
        self.leave_backlog(index);
        match self.slots[index].state {
            State::Requested | State::Accepted | State::Replied => {
                self.refuse(index, RejectReason::STALE_CONNECTION, &[])
            }
            _ => {
                self.compose_dreq(index, &[]);
                self.send(index);
            }
        }
        self.close(now, index, Ending::Stale);
    }

    fn compose_dreq(&mut self, index: usize, private_data: &[u8]) {
        let slot = &mut self.slots[index];
        slot.begin_transaction(attribute::DREQ);
        let remote_qpn = Number::new().with_number(slot.agreement.remote_qpn.get());
        slot.compose::<Dreq>(attribute::DREQ);
        let dreq = slot.outgoing.body_mut::<Dreq>();
        dreq.remote_qpn = remote_qpn;
        if slot.holds_own_closing {
            fill(&mut dreq.private_data, slot.closing.unless_zero());
        }
        fill(&mut dreq.private_data, private_data);
    }

    fn send_drep(&mut self, now: Instant, index: usize, private_data: &[u8], ending: Ending) {
        fill(
            &mut self.slots[index]
                .compose::<Drep>(attribute::DREP)
                .private_data,
            private_data,
        );
        self.send(index);
        self.close(now, index, ending);
    }

    /// Enters timewait, in which late copies of the peer's messages are still recognised.
    pub(super) fn close(&mut self, now: Instant, index: usize, ending: Ending) {
        self.leave_backlog(index);
        self.lists.unlink(Lane::RemoteQpn, index);
        self.enter(index, State::Closed(ending));
        self.arm(now, index, self.response_wait(index) + TIMEWAIT_DOUBLINGS);
        if !self.slots[index].held {
            self.lists.unlink(Lane::Queue, index);
            self.lists.push(List::Reclaimable, index);
        }
    }

    pub(super) fn end_timewait(&mut self, index: usize) {
        if self.slots[index].held {
            self.lists.unlink(Lane::RemoteId, index);
        } else {
            self.vacate(index);
        }
    }

    pub(super) fn on_rej(
        &mut self,
        now: Instant,
        from: &AddressVector,
        rej: &Rej,
        memory: &mut dyn TableMemory,
    ) {
        let reason = RejectReason::new(rej.cause.reason());
        let gave_up_early = || {
            let guid = Guid::new(view::<U64, _>(&rej.information).get());
            let id = rej.ids.local.get();
            self.by_remote_id(self.id_bucket(from, id), from, guid, id)
                .filter(|_| reason == RejectReason::TIMEOUT)
        };
        let Some(index) = self.by_known_ids(from, &rej.ids).or_else(gave_up_early) else {
            return log!(debug, "dropped it: its sender has no such connection");
        };
        let state = self.slots[index].state;
        match state {
            State::Closed(_) | State::DisconnectRequested => {
                log!(debug, "dropped it: the connection is {:?}", state)
            }
            _ if !self.slots[index].keep_closing(memory, &rej.private_data) => {}
            _ => {
                let ending = match state {
                    State::DisconnectSent => Ending::Local,
                    _ => Ending::Rejected(reason),
                };
                self.lists.unlink(Lane::Transmit, index);
                self.close(now, index, ending);
            }
        }
    }

    pub(super) fn on_dreq(
        &mut self,
        now: Instant,
        from: &AddressVector,
        mad: &Mad,
        memory: &mut dyn TableMemory,
    ) {
        let dreq = mad.body::<Dreq>();
        let Some(index) = self.by_ids(from, &dreq.ids) else {
            // Probably from before a restart. The peer cannot forget it until it is answered.
            self.answer_to(from, mad, attribute::DREP);
            return;
        };
        let slot = &mut self.slots[index];
        match slot.state {
            _ if dreq.remote_qpn.number() != slot.offer.qpn.get() => {
                log!(debug, "dropped it: it names another QP")
            }
            State::Closed(_) if slot.last_sent() == attribute::DREP => self.send(index),
            State::Closed(_) => _ = self.answer_to(from, mad, attribute::DREP),
            State::Replied | State::ReplySent | State::Established | State::DisconnectSent => {
                if !slot.keep_closing(memory, &dreq.private_data) {
                    return;
                }
                if slot.state == State::DisconnectSent {
                    // The two requests crossed. This side's must still go out if it has not yet.
                    self.answer_to(from, mad, attribute::DREP);
                    return self.close(now, index, Ending::Local);
                }
                slot.transaction = mad.header.transaction.get();
                self.lists.unlink(Lane::Timer, index);
                self.enter(index, State::DisconnectRequested);
            }
            state => log!(debug, "dropped it: the connection is {:?}", state),
        }
    }

    pub(super) fn on_drep(
        &mut self,
        now: Instant,
        from: &AddressVector,
        drep: &Drep,
        memory: &mut dyn TableMemory,
    ) {
        let awaited = |&index: &usize| self.slots[index].state == State::DisconnectSent;
        if let Some(index) = self.by_ids(from, &drep.ids).filter(awaited) {
            if self.slots[index].keep_closing(memory, &drep.private_data) {
                self.close(now, index, Ending::Local);
            }
        } else {
            log!(debug, "dropped it: no such DREQ is waiting");
        }
    }

    pub(super) fn on_lap(&mut self, from: &AddressVector, mad: &Mad) {
        if self.by_ids(from, &mad.body::<Lap>().ids).is_some() {
            self.answer_to(from, mad, attribute::APR)
                .body_mut::<Apr>()
                .status = ALTERNATE_PATH_UNSUPPORTED;
        } else {
            log!(debug, "dropped it: its sender has no such connection");
        }
    }
}
