//! Stores to a receive queue or an SRQ, and to its doorbell record.

use std::collections::BTreeSet;

use super::{Part, Store, Watched};
use crate::Rule;
use crate::chip::Chip;
use crate::engine::Engine;
use crate::engine::qp::Qps;
use crate::engine::receive_queue::ReceiveRing;
use crate::engine::srq::{Link, Srqs};

/// The entries that the driver's stores to a doorbell record have handed over.
#[derive(Default)]
pub(in crate::engine) struct Announced {
    count: u16,
    /// The entry that the next count stands for.
    next: u16,
    /// The ring offsets of those that the card has not taken.
    pub(in crate::engine) waiting: BTreeSet<u64>,
}

fn ring_of<'a>(
    qps: &'a mut Qps,
    srqs: &'a mut Srqs,
    chip: &Chip,
    queue: Watched,
) -> Option<&'a mut ReceiveRing> {
    match queue {
        Watched::Qp(qp) => qps.get(chip, qp)?.receive_ring(),
        Watched::Srq(srq) => Some(&mut srqs.get(srq)?.queue),
        Watched::Cq(_) | Watched::Mpt(_) => None,
    }
}

impl Engine {
    pub(super) fn check_receive_store(
        &mut self,
        chip: &mut Chip,
        queue: Watched,
        offset: u64,
        store: Store,
    ) -> Option<()> {
        self.watch.note_store(queue, Part::Ring, offset, store);
        let ReceiveRing {
            ring, announced, ..
        } = ring_of(&mut self.qps, &mut self.srqs, chip, queue)?;
        let stride = u64::from(ring.stride);
        for (offset, store) in store.pieces(offset, stride) {
            if announced.waiting.contains(&(offset - offset % stride)) && store.changes_memory(chip)
            {
                let entry = offset / stride;
                let message = format_args!(
                    "receive WQE {entry} of {queue:x?} changed after the doorbell record handed it over"
                );
                chip.violate(Rule::PostedWqeChanged, message);
            }
        }
        Some(())
    }

    pub(super) fn check_receive_record_store(
        &mut self,
        chip: &mut Chip,
        queue: Watched,
        offset: u64,
        store: Store,
    ) -> Option<()> {
        if self.watch.is_unordered(queue, Part::Ring, 0..u64::MAX) {
            let message =
                format_args!("the doorbell record of {queue:x?} may overtake its receive WQEs");
            chip.violate(Rule::MissingBarrier, message);
        }
        if matches!(queue, Watched::Qp(qp) if self.agenda.failed.contains(&qp)) {
            self.agenda.hasten_sweeps();
        }
        let ReceiveRing {
            ring,
            announced,
            taken,
            ..
        } = ring_of(&mut self.qps, &mut self.srqs, chip, queue)?;
        let (_, [_, _, high, low]) = store.effect(chip, store.address - offset)?;
        let added = u16::from_be_bytes([high, low]).wrapping_sub(announced.count);
        // A count that the queue cannot have reached is reported when the card reads it.
        for _ in (0..added).take_while(|_| u32::from(added) <= ring.entries) {
            let entry = ring.offset(announced.next.into());
            if u32::from(announced.count.wrapping_sub(*taken)) < ring.entries {
                announced.waiting.insert(entry);
            }
            announced.count = announced.count.wrapping_add(1);
            announced.next = match queue {
                Watched::Srq(_) => ring.get::<Link>(chip, entry).ok()?.next.get(),
                _ => announced.count,
            };
        }
        Some(())
    }
}
