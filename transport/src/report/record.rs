//! The flight recorder: a ring of what the driver has shown it, less the keys.

use bareverbs_hal::{Backlog, Instant, OutOfTableMemory, TableMemory};
use bareverbs_mlx4::{Activity, Observer, Opcode, Status};

use crate::DeviceError;
use crate::wire::smp::attribute;

const WORD: usize = size_of::<u32>();
/// The driver does not read this part of configuration space.
const GATEWAY: core::ops::Range<usize> = 0x58..0x60;

/// One entry of the [flight recorder](crate::Node::start_recorder). Times are the platform's.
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
    Fault { time: Instant, error: DeviceError },
    /// Part of what follows one of the others, unless it is all zeros. Keys are withheld.
    Row {
        offset: u16,
        words: [Option<u32>; 4],
    },
    /// This many older records were overwritten.
    Lost(u32),
}

pub(crate) struct Ring {
    records: Backlog<Record>,
    /// That of the last command.
    opcode: Option<Opcode>,
}

impl Ring {
    pub(crate) fn new(
        memory: &mut dyn TableMemory,
        records: usize,
    ) -> Result<Self, OutOfTableMemory> {
        Ok(Self {
            records: Backlog::new(memory, records.max(1))?,
            opcode: None,
        })
    }

    pub(crate) fn pop(&mut self) -> Option<Record> {
        Some(self.records.pop()?.unwrap_or_else(Record::Lost))
    }

    /// Adds `head`, and then the rows of those `words` that are not withheld.
    fn dump(&mut self, head: Record, words: impl Iterator<Item = Option<u32>>) {
        self.records.push(head);
        let mut words = words.peekable();
        let mut offset = 0;
        while words.peek().is_some() {
            let words = [(); 4].map(|()| words.next().unwrap_or(Some(0)));
            if words != [Some(0); 4] {
                self.records.push(Record::Row { offset, words });
            }
            offset += 4 * WORD as u16;
        }
    }
}

impl Observer for Ring {
    fn observe(&mut self, time: Instant, activity: Activity, words: &mut dyn Iterator<Item = u32>) {
        match activity {
            Activity::Config { is_restored } => {
                let read = |(offset, word)| (!GATEWAY.contains(&offset)).then_some(word);
                let words = (0..).step_by(WORD).zip(words).map(read);
                self.dump(Record::Config { time, is_restored }, words);
            }
            Activity::Reset { by_register } => {
                self.records.push(Record::Reset { time, by_register })
            }
            Activity::OwnershipFreed(freed) => self.records.push(Record::OwnershipFreed(freed)),
            Activity::Command {
                opcode,
                op_modifier,
                in_modifier,
                in_param,
            } => {
                self.opcode = Some(opcode);
                let head = Record::Command {
                    time,
                    opcode,
                    op_modifier,
                    in_modifier,
                    in_param,
                };
                self.dump(head, without_keys(opcode, words));
            }
            Activity::Done { status, out_param } => {
                use Opcode::{MgidHash, SensePort, SetIcmSize};
                // The recorder may have been started while it ran.
                let Some(opcode) = self.opcode else { return };
                let has_param = matches!(opcode, SetIcmSize | MgidHash | SensePort);
                let head = Record::Done {
                    time,
                    status,
                    out_param: (has_param && status.code() == 0).then_some(out_param),
                };
                self.dump(head, without_keys(opcode, words));
            }
            Activity::Event => {
                let first = words.next().unwrap_or(0);
                // Completion events are the data path's, and would soon crowd out all else.
                if let [_, kind @ 1..=u8::MAX, _, subtype] = first.to_be_bytes() {
                    let head = Record::Event {
                        time,
                        kind,
                        subtype,
                    };
                    self.dump(head, core::iter::once(first).chain(words).map(Some));
                }
            }
            Activity::Fault(error) => self.dump(Record::Fault { time, error }, words.map(Some)),
            _ => {}
        }
    }
}

/// The words of either mailbox of a command, with none where one holds a key.
fn without_keys(
    opcode: Opcode,
    words: impl Iterator<Item = u32>,
) -> impl Iterator<Item = Option<u32>> {
    let mut mad_attribute = 0;
    (0..).step_by(WORD).zip(words).map(move |(offset, word)| {
        if offset == 0x10 {
            mad_attribute = (word >> 16) as u16;
        }
        let is_key = match (opcode, mad_attribute) {
            (Opcode::Sw2HwMpt, _) => matches!(offset, 0x08 | 0x20),
            // The M_Key, and the P_Key that the MAD came with.
            (Opcode::MadIfc, _) if matches!(offset, 0x18..0x20 | 0x110) => true,
            (Opcode::MadIfc, attribute::PORT_INFO) => matches!(offset, 0x40..0x48),
            (Opcode::MadIfc, attribute::PKEY_TABLE | attribute::MANAGER_INFO) => offset >= 0x40,
            // The Q_Key, in whatever carries a QP context.
            _ => offset == 0xb0 && matches!(opcode.code(), 0x19..=0x22 | 0x2d | 0x38),
        };
        (word == 0 || !is_key).then_some(word)
    })
}
