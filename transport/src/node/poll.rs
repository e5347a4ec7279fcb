//! One poll: the device, then the protocols if they can have anything to do.
//!
//! They can once a deadline of theirs has come, an operation has ended, an event has been raised for
//! the node, or a call has marked it. Datagrams and frames raise events, because their queues are
//! armed whenever the device rests or the node sleeps. No deadline is further off than
//! [`POLL_INTERVAL`], so a missing mark could delay the protocols but never stop them, and debug
//! builds look for one in every poll that skips them.

use bareverbs_hal::{Instant, Platform};
use bareverbs_mlx4::{Event as DeviceEvent, PortEvent, PortNumber, QpEvent};

use super::lifecycle::Phase;
use super::slots::Slot;
use super::{Node, POLL_INTERVAL};
use crate::{Closed, ConnectionId};

/// More than the card adds in one poll, so that the device never has to drop any.
const EVENT_BUDGET: usize = 1024;

impl<P: Platform> Node<P> {
    /// Does a bounded amount of work, and returns the latest time at which to call again.
    ///
    /// Call sooner after any other call on the node, and as often as packets should be noticed.
    /// An idle poll costs the same however many connections there are.
    #[inline]
    pub fn poll(&mut self, now: Instant) -> Instant {
        (self.now, self.owes_turn) = (now, false);
        match self.device.idle_until(now) {
            Some(next) if !self.is_due() => next.min(self.rest()),
            _ => self.work(),
        }
    }

    #[inline]
    pub(super) fn is_marked(&self) -> bool {
        self.poll_again || self.has_connection_work
    }

    #[inline]
    fn is_due(&self) -> bool {
        self.is_marked() || self.due <= self.now
    }

    fn work(&mut self) -> Instant {
        let device = &mut *self.device;
        let (next, had_commands) = (device.poll(self.now), device.has_commands());
        if device.take_progress() {
            (self.has_connection_work, self.owes_turn) = (true, true);
        } else if device.has_events() {
            self.take_device_events();
        }
        if self.mads.has_entry() || self.is_due() && self.mads.stirred().is_some() {
            self.receive_mads();
            self.has_connection_work |= self.mads.is_held_up();
        }
        let next = next.min(match self.is_due() {
            true => self.advance(),
            false => self.rest(),
        });
        // While commands run, polls soon come here anyway. They give the program its turn, and
        // find datagrams without the cost of an event.
        let has_commands = self.device.has_commands();
        if !has_commands {
            self.mads.arm();
        }
        // A first command starts with the next poll.
        match self.is_marked() || has_commands != had_commands || self.owes_turn && !has_commands {
            true => self.now,
            false => next,
        }
    }

    /// After a datagram or an event has been acted on. Many leave the protocols nothing to do.
    pub(super) fn note_news(&mut self) {
        (self.may_have_events, self.owes_turn) = (true, true);
        self.has_connection_work = self.has_connection_work
            || self.slots.due.len() != 0
            || self.cm.has_changes()
            || self.mads.has_unsent()
            || self.next_mad() < self.due;
    }

    /// Skips the protocols, and returns when they are due.
    #[inline]
    fn rest(&mut self) -> Instant {
        debug_assert!(self.are_at_rest(), "a call has not set `poll_again`");
        self.deadline.min(self.now + POLL_INTERVAL)
    }

    /// Whether the protocols really have nothing to do until they are due.
    fn are_at_rest(&mut self) -> bool {
        let next = self.watch.deadline().min(self.resolver.deadline());
        let next = next.min(self.mads.held_until.unwrap_or(self.next_mad()));
        #[cfg(feature = "ip")]
        let next = next.min(self.advance_network());
        let has_steps = self.slots.due.len() != 0 && !self.device.has_commands();
        next >= self.due && !has_steps && !self.cm.has_changes() && !self.is_marked()
    }

    /// Takes in all that has happened, acts on it, and returns when to come back.
    #[inline(never)] // So that a poll that skips it saves no registers.
    fn advance(&mut self) -> Instant {
        let _includes_ip = core::mem::take(&mut self.poll_again);
        let next = self.follow_device();
        if self.device.has_events() {
            self.take_device_events();
        }
        #[cfg(feature = "ip")]
        self.network.wake_if(_includes_ip);
        self.has_connection_work = false;
        self.may_have_events = true;
        self.follow_ports();
        self.mads.recover(&mut self.device, self.now);
        let next = next.min(self.advance_connections());
        #[cfg(feature = "ip")]
        let next = next.min(self.poll_network());
        self.deadline = next.min(self.transmit_mads());
        let next = self.deadline.min(self.now + POLL_INTERVAL);
        self.has_connection_work |= next <= self.now || self.cm.has_changes();
        // Nothing tells when the program gives up results that fill the command queue, and
        // starting and stopping wait for more than the above. So then every poll looks.
        let may_rest = matches!(self.phase, Phase::Running)
            && !self.commands.are_crowded_out(&mut self.device);
        self.due = if may_rest { next } else { Instant::ZERO };
        next
    }

    fn take_device_events(&mut self) {
        for _ in 0..EVENT_BUDGET {
            let Some(event) = self.device.next_event() else {
                return;
            };
            if self.take_event(event) {
                continue;
            }
            if self.device_events.is_full() {
                log!(
                    debug,
                    "dropped a device event: the program does not collect them"
                );
            }
            self.device_events.push(event);
            self.may_have_events = true;
        }
    }

    /// Acts on `event`, and says whether it is nothing to the program.
    fn take_event(&mut self, event: DeviceEvent) -> bool {
        match event {
            DeviceEvent::Qp { qp, event } if self.slots.get(ConnectionId(qp)).is_ok() => {
                self.on_qp_event(ConnectionId(qp), event);
                self.note_news();
            }
            DeviceEvent::Completion(_) if self.mads.claims(&event) => {}
            #[cfg(feature = "ip")]
            _ if self.network.claims(&event) => self.poll_again = true,
            DeviceEvent::Completion(_) => return false,
            _ => {
                self.owes_turn = true;
                match event {
                    DeviceEvent::Port { port, event } => self.on_port_event(port, event),
                    DeviceEvent::Lost(_) => PortNumber::ALL
                        .into_iter()
                        .for_each(|port| self.on_port_event(port, PortEvent::Partitions)),
                    _ => self.poll_again = true,
                }
                return false;
            }
        }
        true
    }

    fn on_qp_event(&mut self, id: ConnectionId, event: QpEvent) {
        let index = id.index();
        match (event, Closed::from_event(event)) {
            (QpEvent::Destroyed, _) => self.forget(index),
            (QpEvent::SetDropped { lingers }, _) => {
                self.slots.at(index).map(Slot::note_drop);
                if lingers {
                    _ = self.release(id);
                }
            }
            (_, Some(reason)) => self.slots.fail(index, reason),
            (_, None) => {}
        }
    }
}
