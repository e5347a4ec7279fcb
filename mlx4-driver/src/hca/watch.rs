//! What is looked after while the card runs, whatever command it is busy with.

use core::time::Duration;

use bareverbs_hal::Platform;

use super::{Activity, Hca, Moment, Phase};
use crate::event::Report;
use crate::hw::ALL_ONES;
use crate::{Error, Event, PortNumber};

/// A crashed firmware keeps its link up and says nothing, so its error buffer is polled. So is
/// the command register, since a reset leaves that buffer empty.
const HEALTH_INTERVAL: Duration = Duration::from_secs(1);
/// Within the EQ's slack for entries that are read but not acknowledged.
const EVENTS_AT_ONCE: usize = 64;

impl<P: Platform> Hca<P> {
    /// Takes in events, checks the card's health, and queues what has become due. Says whether the
    /// EQ may hold more.
    pub(crate) fn watch(&mut self) -> Result<bool, Error> {
        if self.collect_events() == EVENTS_AT_ONCE {
            return Ok(true);
        }
        if self.now >= self.next_health_check {
            self.next_health_check = self.now + HEALTH_INTERVAL;
            self.check_health()?;
        }
        self.queue_dropped();
        self.follow_queues();
        Ok(false)
    }

    fn collect_events(&mut self) -> usize {
        let mut count = 0;
        while count < EVENTS_AT_ONCE
            && let Some(report) = self.eq.next()
        {
            count += 1;
            self.note(Moment::Of(&Activity::Event));
            match report {
                Report::Event(Event::Completion(number)) => self.note_completion(number),
                Report::Event(event) => {
                    self.note_queue_event(event);
                    self.tables.backlog.push(event);
                }
                Report::Qp(number, event) => self.note_qp_event(number, event),
                Report::Port(port, event) => self.ports[port.index()].suspect_change(event),
                Report::OperationRequired => self.eq.required = self.eq.required.saturating_add(1),
            }
        }
        if count > 0 {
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
            self.tables.backlog.push(Event::Fatal);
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
