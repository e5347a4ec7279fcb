//! What is looked after while the card runs, whatever command it is busy with.

use core::time::Duration;

use bareverbs_hal::{Instant, Platform};

use super::{Activity, Hca, Moment, Phase};
use crate::event::Report;
use crate::hw::ALL_ONES;
use crate::{Error, Event, PortNumber};

/// A crashed firmware keeps its link up and says nothing, so its error buffer is polled. So is
/// the command register, since a reset leaves that buffer empty.
const HEALTH_INTERVAL: Duration = Duration::from_secs(1);
/// Twice this is within the EQ's slack for entries that are read but not acknowledged.
const EVENTS_AT_ONCE: usize = 64;

impl<P: Platform> Hca<P> {
    /// Whether the program or the card has left a running device something new to do.
    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        self.tables.operations.has_grown || self.eq.has_entry() || self.home.has_dropped()
    }

    /// Keeps [watch](Self::watch), and says when to come back if the control task would only find
    /// that it must go on waiting.
    #[inline]
    pub(crate) fn keeps_waiting(&mut self, now: Instant) -> Option<Instant> {
        if self.phase != Phase::Running || now >= self.next_health_check {
            return None;
        }
        self.now = now;
        if self.has_work() && (self.watch().ok()? || self.tables.operations.has_grown) {
            return None;
        }
        if now < self.idle_until {
            return Some(self.idle_until);
        } else if now >= self.next_look {
            // A register read stalls the core, so polls before then leave it out.
            self.next_look = self.hcr.poll(now).ok()??;
        }
        Some(self.next_look)
    }

    /// Lets polls return at once until the next deadline, which it gives.
    pub(crate) fn rest(&mut self) -> Instant {
        let queries = self.ports.iter().map(|port| port.next_query);
        let deadline = queries.fold(self.next_health_check, Instant::min);
        // These wait for room that the program holds.
        if self.dropped.is_empty() && self.tables.queues.unchecked.is_none() {
            self.idle_until = deadline;
        }
        deadline
    }

    /// Takes in events, checks the card's health, and queues what has become due. Says whether there
    /// may be more of that.
    #[inline]
    pub(crate) fn watch(&mut self) -> Result<bool, Error> {
        if self.eq.has_entry() && self.collect_events() == EVENTS_AT_ONCE {
            return Ok(true);
        }
        if self.now >= self.next_health_check {
            self.next_health_check = self.now + HEALTH_INTERVAL;
            self.check_health()?;
        }
        if (!self.dropped.is_empty() || self.home.has_dropped()) && self.queue_dropped() {
            return Ok(true);
        }
        if self.tables.queues.unchecked.is_some() {
            self.take_back_broken();
        }
        Ok(false)
    }

    #[inline(never)] // So that a watch that finds nothing saves no registers.
    fn collect_events(&mut self) -> usize {
        let mut count = 0;
        while count < EVENTS_AT_ONCE
            && let Some(report) = self.eq.next()
        {
            count += 1;
            self.note(Moment::Of(&Activity::Event));
            // Any other may give the control task work.
            self.tables.operations.has_grown |=
                !matches!(report, Report::Event(Event::Completion(_)));
            match report {
                Report::Event(Event::Completion(number)) => self.note_completion(number),
                Report::Event(event) => {
                    self.note_queue_event(event);
                    self.tables.report(event);
                }
                Report::Qp(number, event) => self.note_qp_event(number, event),
                Report::Port(port, event) => self.ports[port.index()].suspect_change(event),
                Report::OperationRequired => self.eq.required = self.eq.required.saturating_add(1),
            }
        }
        // Arming acknowledges too, so a device that sleeps rings once for each interrupt.
        if self.eq.consumed() as usize % EVENTS_AT_ONCE < count {
            self.eq.acknowledge();
        }
        count
    }

    fn check_health(&self) -> Result<(), Error> {
        let buffer = self.error_buffer.as_ref();
        match buffer.map_or(0, |(page, buffer)| page.read(buffer.start)) {
            0 => self.hcr.check(),
            ALL_ONES => Err(Error::Vanished),
            code => Err(Error::FirmwareCrashed { code }),
        }
    }

    /// Fails everything that is under way, before the card is reset.
    pub(crate) fn fail(&mut self, error: Error) {
        log!(warn, "card: {}", error);
        self.note(Moment::Of(&Activity::Fault(error)));
        let fault = *self.fault.get_or_insert(error);
        if matches!(self.phase, Phase::Running | Phase::Draining) {
            self.tables.report(Event::Fatal);
        }
        self.enter(Phase::Aborting);
        while self.tables.operations.head().is_some() {
            self.end_operation(Err(fault));
        }
        self.tables.queues.close_all();
        self.close_ports();
    }

    pub(super) fn close_ports(&mut self) {
        for port in PortNumber::ALL {
            self.set_port_open(port, false);
        }
    }
}
