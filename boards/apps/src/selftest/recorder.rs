//! Takes the card's records into the report, and measures the card by them.

use core::cell::RefCell;
use core::fmt::{self, Display};
use core::time::Duration;

use bareverbs::driver::{LinkLayer, Opcode};
use bareverbs::{Instant, PortNumber, Record, Report};

/// Room for what one poll can record, a reset's two dumps of configuration space included.
pub(super) const RECORDS: usize = 512;
const PORT_STATE_EVENT: u8 = 0x09;

/// Where a recorded self-test writes. Through this trait, one that is not links no formatting.
pub(super) trait Recorder {
    fn record(&self, record: &Record);
    fn failed_cqe(&self, time: Instant, cqe: [u8; 32]);
    fn comment(&self, text: &dyn Display);
    fn guess(&self, name: &'static str, value: bool);
    /// The port under test has just been seen to have a link.
    fn link_is_up(&self, layer: LinkLayer, now: Instant);
}

pub(super) struct Recording<'a, 'w> {
    report: &'a mut Report<'w>,
    port: PortNumber,
    /// The last command, its input modifier, and when it was started.
    command: Option<(Opcode, u32, Instant)>,
    /// The longest of the ordinary commands, and of the two that boot the firmware.
    longest: [Option<Duration>; 2],
    booted: Option<Instant>,
    /// Whether SENSE_PORT has found nothing on the port.
    has_sensed_nothing: bool,
    opened: Option<Instant>,
    /// Whether the next row is that of a port's change of state.
    is_port_event: bool,
    has_port_event: bool,
}

impl<'a, 'w> Recording<'a, 'w> {
    pub(super) fn new(report: &'a mut Report<'w>, port: PortNumber) -> Self {
        Self {
            report,
            port,
            command: None,
            longest: [None; 2],
            booted: None,
            has_sensed_nothing: false,
            opened: None,
            is_port_event: false,
            has_port_event: false,
        }
    }

    pub(super) fn finish(self) {
        for (name, time) in ["command_time", "boot_time"].into_iter().zip(self.longest) {
            if let Some(time) = time {
                self.report.guess(name, Micros(time));
            }
        }
    }

    fn measure(&mut self, record: &Record) {
        let port = u32::from(self.port.get());
        let is_port_event = core::mem::take(&mut self.is_port_event);
        match (*record, self.command) {
            (
                Record::Command {
                    time,
                    opcode,
                    in_modifier,
                    ..
                },
                _,
            ) => self.command = Some((opcode, in_modifier, time)),
            (
                Record::Done {
                    time, out_param, ..
                },
                Some((opcode, in_modifier, start)),
            ) => {
                let boots = matches!(opcode, Opcode::RunFw | Opcode::InitHca);
                let longest = &mut self.longest[usize::from(boots)];
                *longest = Some(time.since(start)).max(*longest);
                match (opcode, out_param, self.booted) {
                    (Opcode::RunFw, ..) => self.booted = Some(time),
                    _ if in_modifier != port => {}
                    (Opcode::InitPort, ..) => self.opened = Some(start),
                    (Opcode::SensePort, Some(0), _) => self.has_sensed_nothing = true,
                    (Opcode::SensePort, Some(_), Some(booted)) if self.has_sensed_nothing => {
                        self.report
                            .guess("sensing_time", Micros(time.since(booted)));
                    }
                    _ => {}
                }
            }
            (Record::Event { kind, .. }, _) => self.is_port_event = kind == PORT_STATE_EVENT,
            (Record::Row { words, .. }, _) if is_port_event => {
                self.has_port_event |= words[3].is_some_and(|word| word >> 28 == port);
            }
            _ => {}
        }
    }
}

impl Recorder for RefCell<Recording<'_, '_>> {
    fn record(&self, record: &Record) {
        let mut recording = self.borrow_mut();
        recording.report.record(record);
        recording.measure(record);
    }

    fn failed_cqe(&self, time: Instant, cqe: [u8; 32]) {
        self.borrow_mut().report.failed_cqe(time, cqe);
    }

    fn comment(&self, text: &dyn Display) {
        self.borrow_mut().report.comment(text);
    }

    fn guess(&self, name: &'static str, value: bool) {
        self.borrow_mut().report.guess(name, value);
    }

    fn link_is_up(&self, layer: LinkLayer, now: Instant) {
        let recording = &mut *self.borrow_mut();
        let (report, Some(opened)) = (&mut *recording.report, recording.opened) else {
            return;
        };
        let time = Micros(now.since(opened));
        match layer {
            LinkLayer::Ethernet => report.guess("ethernet_link_time", time),
            LinkLayer::InfiniBand => {
                report.guess("link_training_time", time);
                report.guess("event_on_port_init", recording.has_port_event);
            }
        }
    }
}

struct Micros(Duration);

impl Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}us", self.0.as_micros())
    }
}
