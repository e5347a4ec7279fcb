//! The commands that identify one logical unit, or list those that are disks.

use core::time::Duration;

use bareverbs::Instant;

use super::status::ILLEGAL_REQUEST;
use super::{Cdb, Lun, cdb};
use crate::error::Remedy;
use crate::info::IdKind;
use crate::session::{Context, Goal, SCRATCH_LEN};
use crate::{Error, Info, Text};

const TEST_UNIT_READY: u8 = 0x00;
const INQUIRY: u8 = 0x12;
const MODE_SENSE_6: u8 = 0x1a;
const READ_CAPACITY_16: [u8; 2] = [0x9e, 0x10];
const REPORT_LUNS: u8 = 0xa0;

const SERIAL_PAGE: u8 = 0x80;
const IDENTIFICATION_PAGE: u8 = 0x83;
const LIMITS_PAGE: u8 = 0xb0;
const LUN_NOT_SUPPORTED: u8 = 0x25;

/// What tgt takes, which states no limit.
const UNSTATED_LIMIT: u64 = 512 << 10;
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// The list of LUNs stays in the second half of the scratch memory while each is asked.
const LIST_LEN: usize = SCRATCH_LEN / 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    ReportLuns,
    /// Asks entry `index` of a list of `count` what it is.
    Survey {
        index: usize,
        count: usize,
    },

    Inquiry,
    TestUnitReady,
    Capacity,
    Page(u8),
    ModeSense,
    Done,
}

pub(crate) struct Probe {
    goal: Goal,
    stage: Stage,
    pub(crate) lun: Lun,
    pub(crate) info: Info,
    pub(crate) has_fua: bool,
    /// Why the last command must be repeated, and when.
    pub(crate) setback: Option<(Error, Instant)>,
}

impl Probe {
    pub(crate) fn new(goal: Goal, depth: u32) -> Self {
        // Targets differ in how they address a LUN above 255, so that is looked up.
        let (stage, lun) = match goal {
            Goal::Disk(lun @ ..=255) => (Stage::Inquiry, lun as u8),
            _ => (Stage::ReportLuns, 0),
        };
        Self {
            goal,
            stage,
            lun: Lun([0, lun, 0, 0, 0, 0, 0, 0]),
            info: Info {
                depth,
                ..Info::default()
            },
            has_fua: false,
            setback: None,
        }
    }

    /// The next command for [`lun`](Self::lun), and the bytes that it reads.
    pub(crate) fn next(&self) -> Option<(Cdb, usize)> {
        let with_len = |mut cdb: Cdb, end: usize, len: usize| {
            cdb[end - 2..end].copy_from_slice(&(len as u16).to_be_bytes());
            (cdb, len)
        };
        Some(match self.stage {
            Stage::ReportLuns => with_len(cdb([REPORT_LUNS]), 10, LIST_LEN),
            Stage::Survey { .. } | Stage::Inquiry => with_len(cdb([INQUIRY]), 5, 36),
            Stage::TestUnitReady => (cdb([TEST_UNIT_READY]), 0),
            Stage::Capacity => with_len(cdb(READ_CAPACITY_16), 14, 32),
            Stage::Page(page) => with_len(cdb([INQUIRY, 1, page]), 5, 1024),
            // Of every page, with no block descriptors. Only the header matters.
            Stage::ModeSense => with_len(cdb([MODE_SENSE_6, 0x08, 0x3f]), 5, 192),
            Stage::Done => return None,
        })
    }

    pub(crate) fn conclude(
        &mut self,
        cx: &mut Context<'_>,
        outcome: Result<(), Error>,
    ) -> Result<(), Error> {
        let transient = outcome.err().filter(|it| it.remedy() != Remedy::None);
        self.setback = transient.map(|error| (error, cx.now + RETRY_INTERVAL));
        if let Some(error) = transient {
            log!(debug, "{}: asking again, since {error}", cx.nexus.url);
            return Ok(());
        }
        if let Err(error) = outcome {
            let Error::Scsi(status) = error else {
                return Err(error);
            };
            let refusal = status.sense.filter(|sense| sense.key == ILLEGAL_REQUEST);
            match (self.stage, refusal.map(|sense| sense.asc)) {
                (Stage::Survey { .. }, Some(_)) => cx.scratch[0] = 0x7f,
                (_, Some(LUN_NOT_SUPPORTED)) => return Err(Error::NoSuchDisk),
                // These are optional, and read as empty.
                (Stage::Page(_) | Stage::ModeSense, Some(_)) => cx.scratch[..4].fill(0),
                _ => return Err(error),
            }
        }
        self.stage = self.advance(cx)?;
        Ok(())
    }

    fn advance(&mut self, cx: &mut Context<'_>) -> Result<Stage, Error> {
        let (data, info) = (&*cx.scratch, &mut self.info);
        Ok(match self.stage {
            Stage::ReportLuns => self.take_list(cx.scratch)?,
            Stage::Survey { index, count } => {
                if let (Ok(()), Some(number)) = (check_is_disk(data[0]), self.lun.number()) {
                    (cx.found)(cx.nexus.url.with_unit(number));
                }
                self.survey(cx.scratch, index + 1, count)
            }
            Stage::Inquiry => {
                check_is_disk(data[0])?;
                info.model = Text::new(&[&data[8..16], &data[16..32]]);
                Stage::TestUnitReady
            }
            Stage::TestUnitReady => Stage::Capacity,
            Stage::Capacity => {
                let last = u64::from_be_bytes(field(data, 0));
                info.set_size(last.saturating_add(1), u32::from_be_bytes(field(data, 8)))?;
                Stage::Page(SERIAL_PAGE)
            }
            Stage::Page(SERIAL_PAGE) => {
                let serial = page(data, SERIAL_PAGE);
                info.serial = Text::new(&[serial]);
                info.id.offer(IdKind::Serial, serial);
                Stage::Page(IDENTIFICATION_PAGE)
            }
            Stage::Page(IDENTIFICATION_PAGE) => {
                read_designators(page(data, IDENTIFICATION_PAGE), info);
                Stage::Page(LIMITS_PAGE)
            }
            Stage::Page(_) => {
                let limit = match u32::from_be_bytes(field(page(data, LIMITS_PAGE), 4)) {
                    0 => UNSTATED_LIMIT,
                    blocks => u64::from(blocks) * u64::from(info.block_size),
                };
                info.set_transfer_limit(limit)?;
                Stage::ModeSense
            }
            Stage::ModeSense | Stage::Done => {
                const WP: u8 = 0x80;
                const DPOFUA: u8 = 0x10;
                (info.read_only, self.has_fua) = (data[2] & WP != 0, data[2] & DPOFUA != 0);
                Stage::Done
            }
        })
    }

    fn take_list(&mut self, scratch: &mut [u8]) -> Result<Stage, Error> {
        let count = u32::from_be_bytes(field(scratch, 0)) as usize / size_of::<Lun>();
        let (entries, _) = scratch[8..LIST_LEN].as_chunks();
        let is_whole = count <= entries.len();
        let mut luns = entries.iter().take(count).copied().map(Lun);
        if let Goal::Disk(number) = self.goal
            && let Some(lun) = luns.find(|lun| lun.number() == Some(number))
        {
            self.lun = lun;
            return Ok(Stage::Inquiry);
        }
        match (is_whole, self.goal) {
            (false, _) => Err(Error::Unsupported("a list of more than 1,023 LUNs")),
            (true, Goal::Disk(_)) => Err(Error::NoSuchDisk),
            (true, _) => {
                scratch.copy_within(8..LIST_LEN, LIST_LEN);
                Ok(self.survey(scratch, 0, count))
            }
        }
    }

    fn survey(&mut self, scratch: &[u8], index: usize, count: usize) -> Stage {
        self.lun = Lun(field(scratch, LIST_LEN + index * size_of::<Lun>()));
        match index < count {
            true => Stage::Survey { index, count },
            false => Stage::Done,
        }
    }
}

/// The bytes at `offset`, or zeros if `data` ends before they do.
fn field<const N: usize>(data: &[u8], offset: usize) -> [u8; N] {
    let bytes = data.get(offset..).and_then(<[u8]>::first_chunk);
    bytes.copied().unwrap_or([0; N])
}

/// `peripheral` is the first byte of inquiry data: a qualifier, and a device type.
fn check_is_disk(peripheral: u8) -> Result<(), Error> {
    match peripheral {
        0 => Ok(()),
        1..0x1f => Err(Error::NotADisk(peripheral)),
        _ => Err(Error::NoSuchDisk),
    }
}

/// What follows the header of a page of vital product data, if it is page `code`.
fn page(data: &[u8], code: u8) -> &[u8] {
    let len = usize::from(u16::from_be_bytes(field(data, 2)));
    &data[4..4 + len.min(1020) * usize::from(data[1] == code)]
}

fn read_designators(mut rest: &[u8], info: &mut Info) {
    while let [_, kind, _, len, tail @ ..] = rest
        && let Some((id, tail)) = tail.split_at_checked((*len).into())
    {
        // With the association, which is 0 for the logical unit and not its port or its target.
        match (kind & 0x3f, id) {
            (0x1, _) => info.id.offer(IdKind::T10, id),
            (0x2, _) => info.id.offer(IdKind::Eui, id),
            (0x3, _) => info.id.offer(IdKind::Naa, id),
            (0x8, _) => info.id.offer(IdKind::ScsiName, id),
            (0xa, [_, _, uuid @ ..]) => info.id.offer(IdKind::Uuid, uuid),
            _ => {}
        }
        rest = tail;
    }
}
