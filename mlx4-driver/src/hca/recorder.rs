//! The flight recorder: the last commands and events, with what they carried.
//!
//! The rest of the driver only says when. What is noted is reached through a pointer, so that a
//! program that never starts the recorder does not link it.

use bareverbs_hal::{Instant, OutOfTableMemory, Platform};

use super::Hca;
use super::pci::GATEWAY;
use crate::event::{Backlog, Lossy};
use crate::hw::{Opcode, Status};
use crate::{Error, cmd};

const WORD: usize = size_of::<u32>();
/// As far as the error-reporting capability of every card on record.
const CONFIG_BYTES: usize = 0x200;

/// One entry of the [flight recorder](crate::Device::start_recorder). Times are the platform's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Record {
    /// Configuration space, before a reset or once it is restored.
    Config { time: Instant, is_restored: bool },
    /// The reset register was written, or else the platform reset the function.
    Reset { time: Instant, by_register: bool },
    /// Whether the reset had freed the ownership word.
    OwnershipFreed(bool),
    /// A command was started. Its input mailbox follows.
    Command {
        time: Instant,
        opcode: Opcode,
        op_modifier: u8,
        in_modifier: u32,
        in_param: u64,
    },
    /// It ended, perhaps with an output parameter. Its output mailbox follows.
    Done {
        time: Instant,
        status: Status,
        out_param: Option<u64>,
    },
    /// An event other than a completion's. Its EQE follows.
    Event {
        time: Instant,
        kind: u8,
        subtype: u8,
    },
    /// The driver gave the card up. The error buffer follows, if it could be read.
    Fault { time: Instant, error: Error },
    /// Part of what follows one of the others, unless it is all zeros. Keys are withheld.
    Row {
        offset: u16,
        words: [Option<u32>; 4],
    },
    /// This many older records were overwritten.
    Lost(u32),
}

impl Lossy for Record {
    const LOST: fn(u32) -> Self = Self::Lost;
}

/// When there is something to record.
pub(crate) enum Moment<'a> {
    BeforeReset,
    Reset { by_register: bool },
    AfterReset,
    Started,
    Ended(&'a Result<(), Error>),
    Event,
    Fault(&'a Error),
}

pub(crate) struct Recorder<P: Platform> {
    pub(crate) ring: Backlog<Record>,
    note: fn(&mut Hca<P>, Moment<'_>),
}

impl<P: Platform> Hca<P> {
    pub(crate) fn start_recorder(&mut self, records: usize) -> Result<(), OutOfTableMemory> {
        let ring = Backlog::new(&mut *self.platform, records)?;
        self.recorder = Some(Recorder { ring, note });
        Ok(())
    }

    pub(crate) fn note(&mut self, moment: Moment<'_>) {
        if let Some(Recorder { note, .. }) = self.recorder {
            note(self, moment);
        }
    }
}

fn note<P: Platform>(hca: &mut Hca<P>, moment: Moment<'_>) {
    let Some(Recorder { ring, .. }) = &mut hca.recorder else {
        return;
    };
    let (time, hcr, request) = (hca.platform.now(), &hca.hcr, hca.hcr.request);
    let mailbox = |ring: &mut Backlog<Record>, mailbox: bareverbs_hal::Coherent<P::Bus>| {
        dump(ring, mailbox.len(), |offset| {
            let is_key = cmd::holds_key(request.opcode, &mailbox, offset);
            Some(mailbox.load32(offset)).filter(|&word| word == 0 || !is_key)
        });
    };
    match moment {
        Moment::BeforeReset | Moment::AfterReset => {
            let (is_restored, platform) = (matches!(moment, Moment::AfterReset), &mut hca.platform);
            ring.keep(Record::Config { time, is_restored });
            // What the platform cannot reach is left out.
            dump(ring, CONFIG_BYTES, |offset| {
                let offset = Some(offset as u16).filter(|offset| !GATEWAY.contains(offset))?;
                Some(platform.read_config(offset).unwrap_or(0))
            });
            if is_restored {
                ring.keep(Record::OwnershipFreed(hcr.take_ownership() == 0));
            }
        }
        Moment::Reset { by_register } => ring.keep(Record::Reset { time, by_register }),
        Moment::Started => {
            ring.keep(Record::Command {
                time,
                opcode: request.opcode,
                op_modifier: request.op_modifier,
                in_modifier: request.in_modifier,
                in_param: request.in_param,
            });
            mailbox(ring, hcr.input());
        }
        Moment::Ended(verdict) => {
            use Opcode::{MgidHash, SensePort, SetIcmSize};
            let has_param = matches!(request.opcode, SetIcmSize | MgidHash | SensePort);
            ring.keep(Record::Done {
                time,
                status: match *verdict {
                    Err(Error::Command { status, .. }) => status,
                    _ => Status(0),
                },
                out_param: (verdict.is_ok() && has_param).then(|| hcr.out_param()),
            });
            if verdict.is_ok() && request.has_outbox {
                mailbox(ring, hcr.output());
            }
        }
        Moment::Event => {
            let entry = hca.eq.last();
            // Completion events are the data path's, and would soon crowd out all else.
            if let [_, kind @ 1..=u8::MAX, _, subtype] = entry.load32(0).to_be_bytes() {
                ring.keep(Record::Event {
                    time,
                    kind,
                    subtype,
                });
                dump(ring, entry.len(), |offset| Some(entry.load32(offset)));
            }
        }
        Moment::Fault(&error) => {
            use Error::{BadReply, Command, CommandTimeout, FirmwareCrashed};
            ring.keep(Record::Fault { time, error });
            // After any other fault the card may be in no state to be read.
            if let Command { .. } | CommandTimeout { .. } | BadReply { .. } | FirmwareCrashed { .. } =
                error
                && let Some((page, buffer)) = &hca.error_buffer
            {
                dump(ring, buffer.len(), |offset| {
                    Some(page.read(buffer.start + offset))
                });
            }
        }
    }
}

fn dump(ring: &mut Backlog<Record>, len: usize, mut read: impl FnMut(usize) -> Option<u32>) {
    for row in (0..len).step_by(4 * WORD) {
        let offsets = [0, 1, 2, 3].map(|word| row + word * WORD);
        let words = offsets.map(|offset| {
            if offset + WORD <= len {
                read(offset)
            } else {
                Some(0)
            }
        });
        if words != [Some(0); 4] {
            let offset = row as u16;
            ring.keep(Record::Row { offset, words });
        }
    }
}
