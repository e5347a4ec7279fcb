//! A send queue's ring: ownership, headroom and fetching.

use zerocopy::big_endian::U32;

use super::mtt::{Ring, Unreachable};
use super::wqe::{CHUNK_BYTES, Control, Ownership, SEGMENT_BYTES, STAMP, Wqe};
use crate::Rule;
use crate::chip::Chip;

/// How far past a WQE the card may read.
const PREFETCH_BYTES: u32 = 2048;
/// rdma-core and Linux stamp by a size field that cannot express this stride, so they do not stamp.
const UNSTAMPED_STRIDE: u32 = 1024;

/// How the ring's entries are to be read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    Plain,
    /// Each begins with an address.
    Datagram,
    /// Linux's Ethernet driver hands over a zeroed ring, so a first word of zero is not a request.
    Ethernet,
}

pub(super) struct SendQueue {
    pub(super) ring: Ring,
    pub(super) format: Format,
    pub(super) prefetches: bool,
    qp: u32,
    /// The counter of the next WQE to fetch.
    pub(super) fetched: u32,
    /// The counter after the last WQE that the card is done with.
    pub(super) retired: u32,
    /// The counter after the last WQE that the driver has been told the card is done with.
    reported: u32,
    /// Whether a doorbell has rung since the card last found the ring empty.
    pub(super) rung: bool,
    /// Whether a doorbell has ever rung.
    pub(super) used: bool,
    /// Stopped for good at a WQE that makes no sense.
    hung: bool,
}

impl SendQueue {
    pub(super) fn new(qp: u32, ring: Ring, format: Format, prefetches: bool) -> Self {
        Self {
            ring,
            format,
            prefetches,
            qp,
            fetched: 0,
            retired: 0,
            reported: 0,
            rung: false,
            used: false,
            hung: false,
        }
    }

    /// The slots that must stay unposted.
    fn headroom(&self) -> u32 {
        if self.prefetches {
            PREFETCH_BYTES / self.ring.stride + 1
        } else {
            0
        }
    }

    /// Checks a ring that is being handed over.
    pub(super) fn check_prepared(&self, chip: &mut Chip) -> Result<(), Unreachable> {
        let (qp, ring) = (self.qp, &self.ring);
        let stamped = self.prefetches && ring.stride < UNSTAMPED_STRIDE;
        for offset in (0..ring.bytes()).step_by(if stamped {
            CHUNK_BYTES
        } else {
            ring.stride as usize
        }) {
            let (slot, within) = (
                offset / u64::from(ring.stride),
                offset % u64::from(ring.stride),
            );
            let fault = match within {
                0 => {
                    (!ring.get::<Ownership>(chip, offset)?.owner()).then_some("its owner bit clear")
                }
                _ => (ring.get::<U32>(chip, offset)? != STAMP)
                    .then_some("a chunk that is not stamped"),
            };
            if let Some(fault) = fault {
                chip.violate(
                    Rule::SendRingUnprepared,
                    format_args!("at RST2INIT, send WQE {slot} of QP {qp:#x} has {fault}"),
                );
                break;
            }
        }
        Ok(())
    }

    /// Whether `word` is the first of a WQE that has been posted as number `counter`.
    pub(super) fn is_posted(&self, counter: u32, word: Ownership) -> bool {
        word.owner() == self.ring.parity(counter)
            && !(self.format == Format::Ethernet && word == Ownership::new())
    }

    /// Whether the ring holds WQE `counter`, posted. One that cannot be read fails when fetched.
    pub(super) fn holds(&self, chip: &mut Chip, counter: u32) -> bool {
        let word = self.ring.get(chip, self.ring.offset(counter)).ok();
        word.is_none_or(|word| self.is_posted(counter, word))
    }

    /// Whether slot `counter`, which is not posted, lies within reach of one that has been.
    pub(super) fn may_have_prefetched(&self, chip: &mut Chip, counter: u32) -> bool {
        let reach = PREFETCH_BYTES / self.ring.stride;
        if counter.wrapping_sub(self.retired) < reach {
            self.used
        } else {
            self.holds(chip, counter.wrapping_sub(reach))
        }
    }

    fn slots(&self, control: &Control) -> u32 {
        ((control.size.segments() * SEGMENT_BYTES) as u32).div_ceil(self.ring.stride)
    }

    /// Fetches the next WQE, if it has been posted. One doorbell serves for all that follow on.
    pub(super) fn fetch(&mut self, chip: &mut Chip) -> Result<Option<Wqe>, Unreachable> {
        let (qp, counter, offset) = (self.qp, self.fetched, self.ring.offset(self.fetched));
        self.rung =
            self.rung && !self.hung && self.is_posted(counter, self.ring.get(chip, offset)?);
        if !self.rung {
            return Ok(None);
        }
        if (self.ring.stride as usize) < CHUNK_BYTES {
            self.hang(
                chip,
                counter,
                "a queue that sends needs a stride of 64 bytes",
            );
            return Ok(None);
        }
        let control: Control = self.ring.get(chip, offset)?;
        let mut bytes =
            vec![0; (control.size.segments() * SEGMENT_BYTES).min(self.ring.bytes() as usize)];
        self.ring.read(chip, offset, &mut bytes)?;
        let wqe = match Wqe::parse(chip, qp, counter, self.format == Format::Datagram, &bytes) {
            Ok(wqe) => wqe,
            Err(why) => {
                self.hang(chip, counter, why);
                return Ok(None);
            }
        };
        self.fetched = counter.wrapping_add(self.slots(&wqe.control));
        self.check_headroom(chip, self.fetched);
        Ok(Some(wqe))
    }

    /// Checks that the slots up to counter `end` can be posted.
    pub(super) fn check_headroom(&self, chip: &mut Chip, end: u32) {
        let (posted, entries, headroom) = (
            end.wrapping_sub(self.reported),
            self.ring.entries,
            self.headroom(),
        );
        if posted.saturating_add(headroom) > entries {
            let message = format_args!(
                "QP {:#x} has {posted} of its {entries} send slots in use; {headroom} must stay free",
                self.qp
            );
            chip.violate(Rule::SendHeadroom, message);
        }
    }

    /// Stops at a WQE as silicon does: with no packet, no completion and no error.
    pub(super) fn hang(&mut self, chip: &mut Chip, counter: u32, why: &str) {
        chip.violate(
            Rule::MalformedWqe,
            format_args!("QP {:#x} hangs at send WQE {counter}: {why}", self.qp),
        );
        self.hung = true;
    }

    /// `QUERY_QP` has shown the counters. Those of an idle queue say as much as a CQE: the card
    /// keeps no count of what the driver knows, which Linux holds only in software.
    pub(super) fn counters_shown(&mut self) {
        if self.fetched == self.retired {
            self.reported = self.retired;
        }
    }

    pub(super) fn retire(&mut self, wqe: &Wqe, reported: bool) {
        self.retired = wqe.counter.wrapping_add(self.slots(&wqe.control));
        if reported {
            self.reported = self.retired;
        }
    }
}
