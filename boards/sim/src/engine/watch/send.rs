//! Stores to a send ring, and to the page lists that its requests name.

use std::ops::Range;

use zerocopy::{FromBytes, transmute};

use super::{Part, Store, WORD, Watch, Watched, remember};
use crate::Rule;
use crate::chip::Chip;
use crate::engine::Engine;
use crate::engine::mtt::Ring;
use crate::engine::send_queue::SendQueue;
use crate::engine::wqe::{CHUNK_BYTES, Control, SEGMENT_BYTES, STAMP, page_list_of};

/// BlueFlame adds a counter and a QP number to these bytes of a WQE that is already posted.
const BLUEFLAME_BYTES: [usize; 5] = [1, 2, 4, 5, 6];

/// The page list of a fast registration that has been posted.
pub(super) struct PageListInUse {
    pub(super) qp: u32,
    counter: u32,
    addresses: Range<u64>,
}

/// What a store does to one chunk of a WQE.
struct Change {
    qp: u32,
    counter: u32,
    /// Where the chunk starts in its WQE.
    chunk: u64,
    before: [u8; CHUNK_BYTES],
    after: [u8; CHUNK_BYTES],
    atomic: bool,
}

impl Change {
    fn bytes(&self) -> impl Iterator<Item = usize> {
        (0..CHUNK_BYTES).filter(|&byte| self.before[byte] != self.after[byte])
    }

    /// Whether the card may see the first word of the store before the rest.
    fn is_torn(&self) -> bool {
        !self.atomic && self.bytes().any(|byte| byte >= WORD)
    }

    fn report(&self, chip: &mut Chip, rule: Rule, what: &str) {
        let Self { qp, counter, .. } = self;
        let byte = self.chunk + self.bytes().next().unwrap_or(0) as u64;
        chip.violate(
            rule,
            format_args!("byte {byte} of send WQE {counter} of QP {qp:#x} {what}"),
        );
    }
}

fn is_stamped(chunk: &[u8; CHUNK_BYTES]) -> bool {
    chunk.starts_with(&STAMP.to_be_bytes())
}

impl Watch {
    pub(in crate::engine) fn add_send_ring(&mut self, chip: &mut Chip, qp: u32, ring: &Ring) {
        if self.enabled && ring.stride as usize >= CHUNK_BYTES {
            self.add_ring(chip, Watched::Qp(qp), Part::SendRing, ring);
        }
    }

    pub(in crate::engine) fn check_doorbell(&self, chip: &mut Chip, qp: u32) {
        if self.unannounced.contains(&qp) {
            let message =
                format_args!("the doorbell of QP {qp:#x} may overtake its WQE's control segment");
            chip.violate(Rule::MissingBarrier, message);
        }
    }

    fn check_posted(&mut self, chip: &mut Chip, control: &Control, change: &Change) {
        let size = (control.size.segments().max(1) * SEGMENT_BYTES) as u64;
        for byte in change
            .bytes()
            .filter(|&byte| change.chunk + (byte as u64) < size)
        {
            if change.chunk != 0 || !BLUEFLAME_BYTES.contains(&byte) {
                return change.report(
                    chip,
                    Rule::PostedWqeChanged,
                    "changed while the card owns it",
                );
            }
            remember(&mut self.unannounced, change.qp);
        }
    }

    /// Checks the store that makes the first `len` bytes from the changed chunk on valid.
    fn check_opening(&self, chip: &mut Chip, queue: &SendQueue, change: &Change, len: u64) {
        let start = queue.ring.offset(change.counter) + change.chunk;
        if change.is_torn()
            || self.is_unordered(Watched::Qp(change.qp), Part::SendRing, start..start + len)
        {
            let what = "makes it valid with no barrier after the stores that it guards";
            change.report(chip, Rule::MissingBarrier, what);
        }
    }

    fn check_first_chunk(&mut self, chip: &mut Chip, queue: &SendQueue, change: &Change) {
        let Change { qp, counter, .. } = *change;
        let [control, ..]: [Control; CHUNK_BYTES / SEGMENT_BYTES] = transmute!(change.after);
        if !queue.is_posted(counter, control.ownership) {
            return;
        }
        remember(&mut self.unannounced, qp);
        self.check_opening(chip, queue, change, queue.ring.stride.into());
        queue.check_headroom(chip, counter.wrapping_add(1));
        if let Some(addresses) = page_list_of(&change.after) {
            if chip.stores.is_unordered(&addresses) {
                change.report(chip, Rule::MissingBarrier, "may overtake its page list");
            }
            remember(
                &mut self.page_lists,
                PageListInUse {
                    qp,
                    counter,
                    addresses,
                },
            );
        }
    }

    fn check_later_chunk(&self, chip: &mut Chip, queue: &SendQueue, change: &Change) {
        match (is_stamped(&change.before), is_stamped(&change.after)) {
            (true, false) => self.check_opening(chip, queue, change, CHUNK_BYTES as u64),
            (false, false) if change.before != change.after => {
                let what =
                    "changed while its chunk is not stamped, so a prefetch may hold the old bytes";
                change.report(chip, Rule::StoreOrder, what);
            }
            (false, true) if queue.may_have_prefetched(chip, change.counter) => {
                let what = "is stamped too late: a prefetch may already hold the old bytes";
                change.report(chip, Rule::StoreOrder, what);
            }
            _ => {}
        }
    }
}

impl Engine {
    pub(super) fn check_send_store(
        &mut self,
        chip: &mut Chip,
        qp: u32,
        offset: u64,
        store: Store,
    ) -> Option<()> {
        let queue = &self.qps.get(chip, qp)?.send_queue;
        let (ring, stride) = (&queue.ring, u64::from(queue.ring.stride));
        for (offset, store) in store.pieces(offset, CHUNK_BYTES as u64) {
            let within = offset % CHUNK_BYTES as u64;
            let (before, after) = store.effect(chip, store.address - within)?;
            let ahead = ((offset / stride) as u32).wrapping_sub(queue.retired) % ring.entries;
            let counter = queue.retired.wrapping_add(ahead);
            let (chunk, atomic) = (offset % stride - within, store.atomic);
            let change = Change {
                qp,
                counter,
                chunk,
                before,
                after,
                atomic,
            };
            let control = match chunk {
                0 => Control::read_from_prefix(&before).ok()?.0,
                _ => ring.get(chip, ring.offset(counter)).ok()?,
            };
            if queue.is_posted(counter, control.ownership) {
                self.watch.check_posted(chip, &control, &change);
                continue;
            }
            if chunk == 0 {
                self.watch.check_first_chunk(chip, queue, &change);
            } else if queue.prefetches {
                self.watch.check_later_chunk(chip, queue, &change);
            }
            // Stamping a chunk hides it, so nothing has to be ordered after that.
            if chunk == 0 || within != 0 || store.data.len() > WORD || !is_stamped(&after) {
                self.watch
                    .note_store(Watched::Qp(qp), Part::SendRing, offset, store);
            }
        }
        Some(())
    }

    pub(super) fn check_page_list_store(&mut self, chip: &mut Chip, store: Store) {
        self.watch.page_lists.retain(|list| {
            let (qp, counter, Range { start, end }) = (list.qp, list.counter, &list.addresses);
            let queue = self.qps.get(chip, qp).map(|qp| &qp.send_queue);
            let waits = queue.is_some_and(|queue| counter.wrapping_sub(queue.retired) < queue.ring.entries);
            if waits && store.within(*start, end - start).is_some_and(|part| part.changes_memory(chip)) {
                let message = format_args!("the page list of send WQE {counter} of QP {qp:#x} changed while the card owns it");
                chip.violate(Rule::PostedWqeChanged, message);
            }
            waits
        });
    }
}
