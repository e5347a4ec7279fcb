//! Receive queues, and the scatter lists taken from them.

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, IntoBytes};

use super::Cx;
use super::cqe::Syndrome;
use super::keys::{Accessor, Right, Segment};
use super::mtt::{Ring, Unreachable};
use super::watch::Announced;
use super::wqe::{DataSegment, SEGMENT_BYTES};
use crate::Rule;
use crate::chip::Chip;

/// The key that ends a scatter list early.
const END_OF_LIST: u32 = 0x100;
pub(super) const RECORD_ALIGNMENT: u64 = 4;

/// A ring whose producer is announced in a doorbell record.
pub(super) struct ReceiveRing {
    pub(super) ring: Ring,
    pub(super) record: u64,
    pub(super) taken: u16,
    posted: u16,
    pub(super) announced: Announced,
}

impl ReceiveRing {
    pub(super) fn new(ring: Ring, record: u64) -> Self {
        Self {
            ring,
            record,
            taken: 0,
            posted: 0,
            announced: Announced::default(),
        }
    }

    /// How many requests are waiting, by the record as it is now.
    pub(super) fn waiting(&mut self, chip: &mut Chip) -> Result<u16, Unreachable> {
        let mut record = [U16::ZERO; size_of::<U32>() / size_of::<U16>()];
        chip.dma_read(
            self.record,
            record.as_mut_bytes(),
            format_args!("the doorbell record of {}", self.ring.name),
        )?;
        let [_, posted] = record.map(U16::get);
        let waiting = posted.wrapping_sub(self.taken);
        if u32::from(waiting) > self.ring.entries || waiting < self.posted.wrapping_sub(self.taken)
        {
            let (name, entries) = (self.ring.name, self.ring.entries);
            let message = format_args!(
                "the record of {name} of {entries} entries went from {} to {posted}, with {} consumed",
                self.posted, self.taken
            );
            chip.violate(Rule::DoorbellRecord, message);
            return Err(Unreachable);
        }
        self.posted = posted;
        Ok(waiting)
    }

    /// Consumes the next request, if there is one, and returns its entry, which is number `index`.
    pub(super) fn take(
        &mut self,
        chip: &mut Chip,
        index: u16,
    ) -> Result<Option<Vec<u8>>, Unreachable> {
        if self.waiting(chip)? == 0 {
            return Ok(None);
        }
        let mut entry = vec![0; self.ring.stride as usize];
        let offset = self.ring.offset(index.into());
        self.ring.read(chip, offset, &mut entry)?;
        self.announced.waiting.remove(&offset);
        self.taken = self.taken.wrapping_add(1);
        Ok(Some(entry))
    }
}

/// A receive request that the card has taken.
pub(super) struct Receive {
    /// The WQE counter, or the index in an SRQ.
    pub(super) counter: u16,
    pub(super) cq: u32,
    /// The SRQ of an XRC message.
    pub(super) xrc_srq: Option<u32>,
    pub(super) list: ScatterList,
}

/// Where incoming bytes go.
pub(super) struct ScatterList {
    pub(super) who: Accessor,
    pub(super) segments: Vec<Segment>,
}

impl ScatterList {
    pub(super) fn parse(chip: &mut Chip, who: Accessor, entry: &[u8]) -> Self {
        let mut segments = Vec::new();
        let listed = entry
            .chunks(SEGMENT_BYTES)
            .filter_map(|bytes| DataSegment::read_from_bytes(bytes).ok());
        for segment in listed.take_while(|segment| segment.key != END_OF_LIST) {
            if segment.byte_count != 0 || chip.model.unknowns.empty_receive_segment_is_2_gib {
                segments.push(segment.decode(chip, who.qp));
            }
        }
        Self { who, segments }
    }

    /// Writes `data` at `offset` in the list.
    pub(super) fn scatter(&self, cx: &mut Cx, offset: u32, data: &[u8]) -> Result<(), Syndrome> {
        let capacity: u64 = self
            .segments
            .iter()
            .map(|segment| u64::from(segment.length))
            .sum();
        if u64::from(offset) + data.len() as u64 > capacity {
            return Err(Syndrome::LocalLength);
        }
        scatter(cx, self.who, self.segments.iter().copied(), offset, data)
    }
}

/// Writes `data` at `offset` in `segments`, which are long enough.
pub(super) fn scatter(
    cx: &mut Cx,
    who: Accessor,
    segments: impl Iterator<Item = Segment>,
    mut offset: u32,
    mut data: &[u8],
) -> Result<(), Syndrome> {
    for segment in segments {
        let skipped = offset.min(segment.length);
        let (now, later) = data.split_at(data.len().min((segment.length - skipped) as usize));
        cx.keys.write(
            cx.chip,
            who,
            segment.part(skipped, now.len() as u32),
            Right::LocalWrite,
            now,
        )?;
        (offset, data) = (offset - skipped, later);
    }
    Ok(())
}
