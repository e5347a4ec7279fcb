//! Looking at the rings between the driver's individual stores.
//!
//! A card may fetch any chunk of a send ring at any moment, and a weakly ordered CPU may show it
//! the stores since the last barrier in any order. Rather than wait for an unlucky fetch, each
//! store is checked against the worst one.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use zerocopy::FromBytes;

use super::Engine;
use super::mtt::{Ring, Unreachable};
use super::receive_queue::ReceiveRing;
use super::send_queue::SendQueue;
use super::wqe::{CHUNK_BYTES, Control, SEGMENT_BYTES, STAMP};
use crate::card::Chip;
use crate::{Card, Rule};

const WORD: usize = size_of::<u32>();
/// BlueFlame adds a counter and a QP number to these bytes of a WQE that is already posted.
const BLUEFLAME_BYTES: [usize; 5] = [1, 2, 4, 5, 6];
/// How many stores since the last barrier are remembered.
const REMEMBERED: usize = 256;

/// A memory barrier of the host's CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Barrier {
    /// Orders stores to memory.
    Stores,
    /// Also orders them before register writes.
    Doorbell,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Watched {
    Qp(u32),
    Srq(u32),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    SendRing,
    ReceiveRing,
    ReceiveRecord,
}

/// Bytes of one part of a queue.
#[derive(Clone)]
struct Span {
    queue: Watched,
    part: Part,
    offsets: Range<u64>,
}

#[derive(Default)]
pub(super) struct Watch {
    /// Whether the host reports its stores. Its register writes then arrive at once too.
    pub(super) enabled: bool,
    by_address: BTreeMap<u64, Span>,
    addresses: BTreeMap<Watched, Vec<u64>>,
    /// Stores that no barrier has followed.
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
            && last.part == span.part
            && start + (last.offsets.end - last.offsets.start) == address
        {
            last.offsets.end = span.offsets.end;
        } else {
            known.push(address);
            self.by_address.insert(address, span);
        }
    }

    fn add_ring(&mut self, chip: &mut Chip, queue: Watched, part: Part, ring: &Ring) {
        // A page that is missing has been recorded as a violation, and needs no watching.
        let _ = ring.pages.walk(
            chip,
            ring.start,
            ring.bytes() as usize,
            |_, address, bytes| {
                self.add(
                    address,
                    Span {
                        queue,
                        part,
                        offsets: bytes.start as u64..bytes.end as u64,
                    },
                );
                Ok(())
            },
        );
    }

    pub(super) fn add_send_ring(&mut self, chip: &mut Chip, qp: u32, ring: &Ring) {
        if self.enabled && ring.stride as usize >= CHUNK_BYTES {
            self.add_ring(chip, Watched::Qp(qp), Part::SendRing, ring);
        }
    }

    pub(super) fn add_receive_ring(&mut self, chip: &mut Chip, queue: Watched, ring: &ReceiveRing) {
        if self.enabled {
            self.add_ring(chip, queue, Part::ReceiveRing, &ring.ring);
            self.add(
                ring.record,
                Span {
                    queue,
                    part: Part::ReceiveRecord,
                    offsets: 0..WORD as u64,
                },
            );
        }
    }

    pub(super) fn remove(&mut self, queue: Watched) {
        for address in self.addresses.remove(&queue).unwrap_or_default() {
            self.by_address.remove(&address);
        }
        self.unordered.retain(|span| span.queue != queue);
    }

    pub(super) fn check_doorbell(&self, chip: &mut Chip, qp: u32) {
        if self.unannounced.contains(&qp) {
            chip.violate(
                Rule::MissingBarrier,
                format_args!("the doorbell of QP {qp:#x} may overtake its WQE's owner bit"),
            );
        }
    }

    /// Whether a store to these bytes may still be invisible to the card.
    fn is_unordered(&self, queue: Watched, part: Part, offsets: Range<u64>) -> bool {
        let overlaps =
            |span: &Span| span.offsets.start < offsets.end && offsets.start < span.offsets.end;
        self.unordered
            .iter()
            .any(|span| span.queue == queue && span.part == part && overlaps(span))
    }

    /// Checks a store of `data`, all within one chunk, at `offset` in a send ring.
    fn check_send_store(
        &mut self,
        chip: &mut Chip,
        qp: u32,
        queue: &SendQueue,
        offset: u64,
        data: &[u8],
        atomic: bool,
    ) -> Result<(), Unreachable> {
        let (ring, stride) = (&queue.ring, u64::from(queue.ring.stride));
        let (wqe_start, chunk_start) = (
            offset - offset % stride,
            offset - offset % CHUNK_BYTES as u64,
        );
        let counter = queue
            .retired
            .wrapping_add(((offset / stride) as u32).wrapping_sub(queue.retired) % ring.entries);
        let control: Control = ring.get(chip, wqe_start)?;
        let before: [u8; CHUNK_BYTES] = ring.get(chip, chunk_start)?;
        let (mut after, within) = (before, (offset - chunk_start) as usize);
        after[within..][..data.len()].copy_from_slice(data);
        let is_first_chunk = chunk_start == wqe_start;
        let changed = || (0..CHUNK_BYTES).filter(|&byte| before[byte] != after[byte]);
        let mut report = |rule, what| {
            chip.violate(
                rule,
                format_args!(
                    "byte {} of send WQE {counter} of QP {qp:#x} {what}",
                    offset - wqe_start
                ),
            )
        };

        if queue.is_posted(counter, control.ownership) {
            let size = (control.size.segments() * SEGMENT_BYTES) as u64;
            let matters = |byte: usize| {
                chunk_start - wqe_start + (byte as u64) < size.max(SEGMENT_BYTES as u64)
                    && !(is_first_chunk && BLUEFLAME_BYTES.contains(&byte))
            };
            if changed().any(matters) {
                report(Rule::PostedWqeChanged, "changed while the card owns it");
            }
            return Ok(());
        }
        let is_stamped = |chunk: &[u8; CHUNK_BYTES]| chunk.starts_with(&STAMP.to_be_bytes());
        let (opens, guarded) = if is_first_chunk {
            let posts = Control::read_from_prefix(&after)
                .is_ok_and(|(control, _)| queue.is_posted(counter, control.ownership));
            if posts {
                remember(&mut self.unannounced, qp);
            }
            (posts, wqe_start..wqe_start + stride)
        } else {
            if queue.prefetches
                && !is_stamped(&before)
                && !is_stamped(&after)
                && changed().next().is_some()
            {
                report(
                    Rule::StoreOrder,
                    "changed while its chunk is not stamped, so a prefetch may hold the old bytes",
                );
            }
            (
                queue.prefetches && is_stamped(&before) && !is_stamped(&after),
                chunk_start..chunk_start + CHUNK_BYTES as u64,
            )
        };
        // The rest of the store that opens a chunk has to be visible no later than its first word.
        let torn = !atomic && changed().any(|byte| byte >= WORD);
        if opens && (torn || self.is_unordered(Watched::Qp(qp), Part::SendRing, guarded)) {
            report(
                Rule::MissingBarrier,
                "makes it valid with no barrier after the stores that it guards",
            );
        }
        // Stamping a chunk hides it, so nothing has to be ordered after that.
        if is_first_chunk || within != 0 || !is_stamped(&after) {
            remember(
                &mut self.unordered,
                Span {
                    queue: Watched::Qp(qp),
                    part: Part::SendRing,
                    offsets: offset..offset + data.len() as u64,
                },
            );
        }
        Ok(())
    }
}

/// For a host that can report its CPU's accesses to coherent memory, as a
/// [`Simulation`](crate::Simulation)'s hosts do.
impl Card {
    /// Checks the order of stores to the rings of queues made from now on. The host must then
    /// report every store and barrier, and deliver each register write before it runs on.
    pub fn watch_stores(&mut self) {
        self.engine.watch.enabled = true;
    }

    /// The CPU is about to store `data` at bus address `address`. It is `atomic` if the card cannot
    /// see only a part of it.
    pub fn before_store(&mut self, address: u64, data: &[u8], atomic: bool) {
        self.engine
            .check_store(&mut self.chip, address, data, atomic);
    }

    /// The CPU has passed a barrier.
    pub fn after_barrier(&mut self, barrier: Barrier) {
        self.engine.watch.unordered.clear();
        if barrier == Barrier::Doorbell {
            self.engine.watch.unannounced.clear();
        }
    }
}

impl Engine {
    fn check_store(&mut self, chip: &mut Chip, address: u64, data: &[u8], atomic: bool) {
        let Some((start, span)) = self.watch.by_address.range(..=address).next_back() else {
            return;
        };
        let (queue, part, mut offset) = (
            span.queue,
            span.part,
            span.offsets.start + (address - start),
        );
        let Some(room) = span
            .offsets
            .end
            .checked_sub(offset)
            .filter(|&room| room > 0)
        else {
            return;
        };
        chip.counters.ring_stores_checked += 1;
        let mut data = &data[..data.len().min(room as usize)];
        match (part, queue) {
            (Part::ReceiveRing, _) => remember(
                &mut self.watch.unordered,
                Span {
                    queue,
                    part,
                    offsets: offset..offset + data.len() as u64,
                },
            ),
            (Part::ReceiveRecord, _) => {
                if self
                    .watch
                    .is_unordered(queue, Part::ReceiveRing, 0..u64::MAX)
                {
                    chip.violate(
                        Rule::MissingBarrier,
                        format_args!(
                            "the doorbell record of {queue:x?} may overtake its receive WQEs"
                        ),
                    );
                }
                if matches!(queue, Watched::Qp(qp) if self.agenda.failed.contains(&qp)) {
                    self.agenda.hasten_sweeps();
                }
            }
            (Part::SendRing, Watched::Qp(number)) => {
                while let Some(qp) = self
                    .qps
                    .get(chip, number)
                    .filter(|_| !data.is_empty() && chip.dma_peek(address, &mut [0]))
                {
                    let (chunk, rest) =
                        data.split_at(data.len().min(CHUNK_BYTES - offset as usize % CHUNK_BYTES));
                    let _ = self.watch.check_send_store(
                        chip,
                        number,
                        &qp.send_queue,
                        offset,
                        chunk,
                        atomic,
                    );
                    (offset, data) = (offset + chunk.len() as u64, rest);
                }
            }
            (Part::SendRing, Watched::Srq(_)) => {}
        }
    }
}
