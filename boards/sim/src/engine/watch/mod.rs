//! Looking at shared memory between the driver's individual stores.
//!
//! A card may fetch what it owns at any moment, and a weakly ordered CPU may show it the stores
//! since the last barrier in any order. Rather than wait for an unlucky fetch, each store is
//! checked against the worst one.

mod completions;
mod receive;
mod send;
mod tables;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

pub(super) use receive::Announced;
use send::PageListInUse;
use tables::Translations;

use super::Engine;
use super::mtt::Ring;
use crate::Barrier;
use crate::chip::Chip;
use crate::chip::stores::{REMEMBERED, overlap};

const WORD: usize = size_of::<u32>();

/// Something that the card owns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Watched {
    Qp(u32),
    Srq(u32),
    Cq(u32),
    Mpt(u32),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    SendRing,
    /// The entries of a receive or completion queue.
    Ring,
    /// The doorbell record that counts them.
    Record,
}

/// Bytes of one part of a queue.
#[derive(Clone)]
struct Span {
    queue: Watched,
    part: Part,
    offsets: Range<u64>,
}

impl Span {
    fn len(&self) -> u64 {
        self.offsets.end - self.offsets.start
    }
}

/// A store that is about to happen.
#[derive(Clone, Copy)]
struct Store<'a> {
    address: u64,
    data: &'a [u8],
    /// Whether the card cannot see only a part of it.
    atomic: bool,
}

impl Store<'_> {
    fn addresses(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.data.len() as u64)
    }

    /// The part of the store that lies in the `len` bytes at `start`.
    fn within(self, start: u64, len: u64) -> Option<Self> {
        let address = self.address.max(start);
        let end = self.addresses().end.min(start.saturating_add(len));
        let part = || (address - self.address) as usize..(end - self.address) as usize;
        (address < end).then(|| Self {
            address,
            data: &self.data[part()],
            ..self
        })
    }

    /// The `N` bytes at `start`, before the store and after it.
    fn effect<const N: usize>(self, chip: &mut Chip, start: u64) -> Option<([u8; N], [u8; N])> {
        let (mut before, part) = ([0; N], self.within(start, N as u64)?);
        chip.dma_peek(start, &mut before).then(|| {
            let mut after = before;
            after[(part.address - start) as usize..][..part.data.len()].copy_from_slice(part.data);
            (before, after)
        })
    }

    fn changes_memory(self, chip: &mut Chip) -> bool {
        let mut before = vec![0; self.data.len()];
        chip.dma_peek(self.address, &mut before) && before != self.data
    }

    /// Cuts a store that starts `offset` bytes into a ring at each multiple of `unit`, and gives
    /// each piece with its offset.
    fn pieces(self, offset: u64, unit: u64) -> impl Iterator<Item = (u64, Self)> {
        let end = offset + self.data.len() as u64;
        (offset / unit..end.div_ceil(unit)).filter_map(move |index| {
            let piece = offset.max(index * unit)..end.min((index + 1) * unit);
            let address = self.address + (piece.start - offset);
            Some((piece.start, self.within(address, piece.end - piece.start)?))
        })
    }
}

#[derive(Default)]
pub(super) struct Watch {
    /// Whether the host reports its stores. Its register writes then arrive at once too.
    pub(super) enabled: bool,
    by_address: BTreeMap<u64, Span>,
    addresses: BTreeMap<Watched, Vec<u64>>,
    translations: Translations,
    page_lists: VecDeque<PageListInUse>,
    /// Stores to rings that no barrier has followed.
    unordered: VecDeque<Span>,
    /// QPs with a WQE posted since the last barrier that orders doorbells.
    unannounced: VecDeque<u32>,
}

fn remember<T>(list: &mut VecDeque<T>, item: T) {
    list.truncate(REMEMBERED);
    list.push_front(item);
}

impl Watch {
    fn add(&mut self, address: u64, span: Span) {
        let known = self.addresses.entry(span.queue).or_default();
        let last = known
            .last()
            .and_then(|start| Some((start, self.by_address.get_mut(start)?)));
        if let Some((start, last)) = last
            && (last.queue, last.part, last.offsets.end)
                == (span.queue, span.part, span.offsets.start)
            && start.checked_add(last.len()) == Some(address)
        {
            last.offsets.end = span.offsets.end;
        } else {
            known.push(address);
            self.by_address.insert(address, span);
        }
    }

    fn add_ring(&mut self, chip: &mut Chip, queue: Watched, part: Part, ring: &Ring) {
        let entries = ring.pages.entries(ring.start..ring.start + ring.bytes());
        self.translations.add(queue, entries);
        // A page that is missing has been recorded as a violation, and needs no watching.
        let _ = ring.pages.walk(
            chip,
            ring.start,
            ring.bytes() as usize,
            |_, address, bytes| {
                let offsets = bytes.start as u64..bytes.end as u64;
                self.add(
                    address,
                    Span {
                        queue,
                        part,
                        offsets,
                    },
                );
                Ok(())
            },
        );
    }

    /// Watches a receive or completion queue, whose count is in the word at `record`.
    pub(super) fn add_counted_ring(
        &mut self,
        chip: &mut Chip,
        queue: Watched,
        ring: &Ring,
        record: u64,
    ) {
        if self.enabled {
            self.add_ring(chip, queue, Part::Ring, ring);
            let (part, offsets) = (Part::Record, 0..WORD as u64);
            self.add(
                record,
                Span {
                    queue,
                    part,
                    offsets,
                },
            );
        }
    }

    pub(super) fn remove(&mut self, owner: Watched) {
        for address in self.addresses.remove(&owner).unwrap_or_default() {
            if self
                .by_address
                .get(&address)
                .is_some_and(|span| span.queue == owner)
            {
                self.by_address.remove(&address);
            }
        }
        self.translations.remove(owner);
        self.page_lists.retain(|list| Watched::Qp(list.qp) != owner);
        self.unordered.retain(|span| span.queue != owner);
    }

    fn has_queue_in(&self, addresses: &Range<u64>) -> bool {
        let last = self.by_address.range(..addresses.end).next_back();
        last.is_some_and(|(start, span)| start.saturating_add(span.len()) > addresses.start)
    }

    fn note_store(&mut self, queue: Watched, part: Part, offset: u64, store: Store) {
        let offsets = offset..offset + store.data.len() as u64;
        remember(
            &mut self.unordered,
            Span {
                queue,
                part,
                offsets,
            },
        );
    }

    /// Whether a store to these bytes may still be invisible to the card.
    fn is_unordered(&self, queue: Watched, part: Part, offsets: Range<u64>) -> bool {
        self.unordered.iter().any(|span| {
            span.queue == queue && span.part == part && overlap(&span.offsets, &offsets)
        })
    }
}

impl Engine {
    pub(crate) fn watch_stores(&mut self) {
        self.watch.enabled = true;
    }

    pub(crate) fn after_barrier(&mut self, chip: &mut Chip, barrier: Barrier) {
        chip.stores.pass(barrier);
        self.watch.unordered.clear();
        if barrier == Barrier::Doorbell {
            self.watch.unannounced.clear();
        }
    }

    pub(crate) fn before_store(
        &mut self,
        chip: &mut Chip,
        address: u64,
        data: &[u8],
        atomic: bool,
    ) {
        let store = Store {
            address,
            data,
            atomic,
        };
        let (addresses, plain) = (store.addresses(), &chip.stores.plain_page);
        if plain.start <= addresses.start
            && addresses.end <= plain.end
            && self.watch.page_lists.is_empty()
        {
            return chip.stores.record(addresses);
        }
        let (mut below, mut in_queues) = (addresses.end, 0);
        while below > store.address
            && let Some((&start, span)) = self.watch.by_address.range(..below).next_back()
        {
            below = start;
            if let Some(piece) = store.within(start, span.len()) {
                let (queue, part) = (span.queue, span.part);
                let offset = span.offsets.start + (piece.address - start);
                in_queues += piece.data.len();
                self.check_queue_store(chip, queue, part, offset, piece);
            }
        }
        if in_queues < store.data.len() {
            self.check_page_list_store(chip, store);
            self.check_table_store(chip, store);
            chip.stores.record(addresses);
            let page = chip.page_outside_icm(store.address);
            chip.stores.plain_page = page
                .filter(|page| !self.watch.has_queue_in(page))
                .unwrap_or_default();
        }
    }

    /// Gives nothing if the card could not look, having lost the queue or its memory.
    fn check_queue_store(
        &mut self,
        chip: &mut Chip,
        queue: Watched,
        part: Part,
        offset: u64,
        store: Store,
    ) -> Option<()> {
        chip.dma_peek(store.address, &mut [0]).then_some(())?;
        chip.counters.ring_stores_checked += 1;
        match (queue, part) {
            (Watched::Qp(qp), Part::SendRing) => self.check_send_store(chip, qp, offset, store),
            (Watched::Cq(cq), Part::Record) => self.check_consumer_store(chip, cq, offset, store),
            (Watched::Cq(cq), _) => self.check_cqe_store(chip, cq, offset, store),
            (_, Part::Record) => self.check_receive_record_store(chip, queue, offset, store),
            _ => self.check_receive_store(chip, queue, offset, store),
        }
    }
}
