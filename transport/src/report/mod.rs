//! The flight recorder, and what it holds as text for a bug report. `docs/report.md` has the format.

mod comment;
mod explain;
mod record;
#[cfg(test)]
mod tests;

use core::fmt::{self, Display, Write};

use bareverbs_hal::Instant;

use self::explain::ConfigSpace;
pub use self::record::Record;
pub(crate) use self::record::Ring;
use crate::DeviceError;

/// Past this size a report takes no more records, and counts them as lost.
const MOST_BYTES: usize = 1 << 20;
/// Room beyond that for faults, which come last and matter most.
const FAULT_BYTES: usize = 4 << 10;

/// What the rows that come next belong to.
#[derive(Clone, Copy, PartialEq)]
enum Area {
    Config,
    Input,
    Output,
    Eqe,
    Cqe,
    ErrorBuffer,
}

/// Writes a report, line by line as it is given records.
pub struct Report<'a> {
    out: &'a mut dyn Write,
    outcome: fmt::Result,
    /// Those that are no comments.
    lines: u32,
    bytes: usize,
    /// Lines that are missing, and have not been declared so yet.
    lost: u32,
    /// None if the line that they would follow is missing.
    area: Option<Area>,
    /// Whether the last `cmd` is in the report, and has no `done` yet.
    awaits_done: bool,
    config: ConfigSpace,
}

impl<'a> Report<'a> {
    /// Writes the first line.
    pub fn new(out: &'a mut dyn Write) -> Self {
        let mut report = Self {
            out,
            outcome: Ok(()),
            lines: 0,
            bytes: 0,
            lost: 0,
            area: None,
            awaits_done: false,
            config: ConfigSpace::default(),
        };
        report.line(format_args!("bareverbs report 1"));
        report
    }

    /// Adds text for people, wrapped, and with `?` for what is not printable ASCII.
    pub fn comment(&mut self, text: impl Display) {
        self.end_dump();
        comment::wrap(&text, &mut |line| self.write(format_args!("# {line}")));
    }

    /// Adds what [`Node::next_record`](crate::Node::next_record) gave.
    pub fn record(&mut self, record: &Record) {
        if let Record::Row { offset, words } = *record {
            return self.row(offset, words);
        }
        self.end_dump();
        let room = match record {
            Record::Fault { .. } => MOST_BYTES + FAULT_BYTES,
            _ => MOST_BYTES,
        };
        match *record {
            Record::Lost(count) => self.lose(count),
            _ if self.bytes >= room => self.lose(1),
            Record::Config { time, is_restored } => {
                let when = if is_restored { "after" } else { "before" };
                self.line(format_args!("config {} {when}", Time(time)));
                (self.area, self.config) = (Some(Area::Config), ConfigSpace::default());
            }
            Record::Reset { time, by_register } => {
                let how = if by_register { "register" } else { "function" };
                self.line(format_args!("reset {} {how}", Time(time)));
            }
            Record::OwnershipFreed(freed) => self.guess("reset_frees_ownership", freed),
            Record::Command {
                time,
                opcode,
                op_modifier,
                in_modifier,
                in_param,
            } => {
                let (time, code) = (Time(time), opcode.code());
                let param = Field("param", Some(in_param).filter(|&param| param != 0));
                self.line(format_args!(
                    "cmd {time} {opcode} op={code:03x} mod={op_modifier:x} in={in_modifier:x}{param}"
                ));
                (self.area, self.awaits_done) = (Some(Area::Input), true);
            }
            Record::Done {
                time,
                status,
                out_param,
            } if self.awaits_done => {
                let (time, code, result) = (Time(time), status.code(), Field("result", out_param));
                self.line(format_args!("done {time} status={code:02x}{result}"));
                if code != 0 {
                    self.comment(format_args!("refused: {status}"));
                }
                (self.area, self.awaits_done) = (Some(Area::Output), false);
            }
            Record::Event {
                time,
                kind,
                subtype,
            } => {
                self.comment(explain::event(kind));
                let time = Time(time);
                self.line(format_args!(
                    "event {time} type={kind:02x} subtype={subtype:02x}"
                ));
                self.area = Some(Area::Eqe);
            }
            Record::Fault { time, error } => {
                self.comment(error);
                self.line(format_args!("fault {} {}", Time(time), fault_kind(error)));
                self.area = Some(Area::ErrorBuffer);
            }
            _ => self.lose(1),
        }
    }

    /// Adds what [`QueueSet::take_failed_cqe`](crate::QueueSet::take_failed_cqe) gave.
    pub fn failed_cqe(&mut self, time: Instant, cqe: [u8; 32]) {
        self.end_dump();
        if self.bytes >= MOST_BYTES {
            return self.lose(1);
        }
        self.line(format_args!("completion {}", Time(time)));
        self.area = Some(Area::Cqe);
        let rows: [[[u8; 4]; 4]; 2] = zerocopy::transmute!(cqe);
        let mut rows = rows.map(|row| row.map(|word| Some(u32::from_be_bytes(word))));
        // What an earlier message left there is immediate data, or a key.
        rows[0][1].take_if(|word| *word != 0);
        for (offset, words) in [0, 0x10].into_iter().zip(rows) {
            if words != [Some(0); 4] {
                self.row(offset, words);
            }
        }
    }

    /// Adds which port a self-test is about to test.
    pub fn port(&mut self, port: bareverbs_mlx4::PortNumber) {
        self.line(format_args!("port {port}"));
    }

    /// Adds what the card does where the simulator has the guess `name`.
    pub fn guess(&mut self, name: &'static str, value: impl Display) {
        self.end_dump();
        self.line(format_args!("guess {name} {value}"));
    }

    /// Writes the last line. The error is the first that writing met.
    pub fn finish(mut self) -> fmt::Result {
        self.end_dump();
        self.declare_lost();
        let lines = self.lines;
        self.write(format_args!("end {lines}"));
        self.outcome
    }

    fn row(&mut self, offset: u16, words: [Option<u32>; 4]) {
        let name = match self.area {
            None => return self.lose(1),
            Some(Area::Config) => {
                self.config.take_in(offset, words);
                "pci"
            }
            Some(Area::Input) => "in",
            Some(Area::Output) => "out",
            Some(Area::Eqe) => "eqe",
            Some(Area::Cqe) => "cqe",
            Some(Area::ErrorBuffer) => "err",
        };
        let [a, b, c, d] = words.map(Word);
        self.line(format_args!("{name} {offset:03x} {a} {b} {c} {d}"));
    }

    fn end_dump(&mut self) {
        if self.area.take() == Some(Area::Config) {
            let config = self.config;
            self.comment(config);
        }
    }

    fn lose(&mut self, lines: u32) {
        (self.lost, self.awaits_done) = (self.lost.saturating_add(lines), false);
    }

    fn declare_lost(&mut self) {
        if let lost @ 1.. = core::mem::take(&mut self.lost) {
            self.line(format_args!("lost {lost}"));
        }
    }

    fn line(&mut self, text: fmt::Arguments<'_>) {
        self.declare_lost();
        self.lines += 1;
        self.write(text);
    }

    fn write(&mut self, text: fmt::Arguments<'_>) {
        let mut line = heapless::String::<128>::new();
        let written = self.outcome.and_then(|()| writeln!(line, "{text}"));
        self.outcome = written.and_then(|()| self.out.write_str(&line));
        self.bytes += line.len();
    }
}

impl fmt::Debug for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Report")
            .field("lines", &self.lines)
            .finish_non_exhaustive()
    }
}

fn fault_kind(error: DeviceError) -> &'static str {
    match error {
        DeviceError::CommandTimeout { .. } => "timeout",
        DeviceError::FirmwareCrashed { .. } => "crashed",
        DeviceError::Vanished => "vanished",
        DeviceError::UnexpectedReset => "unexpected-reset",
        DeviceError::ResetFailed => "reset-failed",
        DeviceError::Owned => "owned",
        DeviceError::FlashBusy => "flash-busy",
        DeviceError::NoDma => "no-dma",
        DeviceError::Command { .. } => "refused",
        DeviceError::BadReply { .. } => "bad-reply",
        _ => "other",
    }
}

struct Time(Instant);

impl Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = self.0.since(Instant::ZERO);
        write!(f, "{}.{:06}", time.as_secs(), time.subsec_micros())
    }
}

/// A `name=value` that may be left out.
struct Field(&'static str, Option<u64>);

impl Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.1).map_or(Ok(()), |value| write!(f, " {}={value:x}", self.0))
    }
}

/// A word that may be withheld.
struct Word(Option<u32>);

impl Display for Word {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(word) => write!(f, "{word:08x}"),
            None => f.write_str("xxxxxxxx"),
        }
    }
}
