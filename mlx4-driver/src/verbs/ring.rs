//! Rings of WQEs and CQEs, and the wr_id and whatever else is kept beside each WQE.
//!
//! All access to a ring goes through an [`Entry`], which knows its bounds. A ring is indexed by a
//! counter that runs on past its end, so no index is out of range.

use core::ptr::NonNull;

use bareverbs_hal::{Bus, OutOfTableMemory, Table, TableMemory};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::wqe::CHUNK;
use crate::error::PostError;

/// The shape of a ring. Both figures are powers of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    /// Zero for a ring that the queue does not have.
    pub(crate) entries: u32,
    pub(crate) stride: u32,
}

impl Shape {
    pub(crate) const fn bytes(self) -> usize {
        self.entries as usize * self.stride as usize
    }
}

/// Entries of at least `MIN` bytes each, in coherent memory.
pub(crate) struct Ring<const MIN: usize> {
    start: NonNull<u8>,
    mask: u32,
    stride: u32,
}

/// The two words from which the card learns a queue's counters.
pub(crate) type DoorbellRecord = Ring<8>;

// SAFETY: coherent memory belongs to no thread.
unsafe impl<const MIN: usize> Send for Ring<MIN> {}

impl<const MIN: usize> Ring<MIN> {
    /// The ring at `offset` in `memory`. One of no entries gets one, which is never used.
    ///
    /// # Safety
    ///
    /// `memory` stays mapped for as long as the ring is used, and no reference points into it.
    pub(crate) unsafe fn new(memory: NonNull<[u8]>, offset: usize, shape: Shape) -> Self {
        let (entries, stride) = (shape.entries.max(1), shape.stride);
        let bytes = entries.saturating_mul(stride) as usize;
        let start = memory.cast::<u8>();
        assert!(
            stride as usize >= MIN
                && bytes < u32::MAX as usize
                && offset.saturating_add(bytes) <= memory.len()
                && (start.addr().get() | offset | stride as usize).is_multiple_of(size_of::<u64>())
        );
        Self {
            // SAFETY: just checked to lie in `memory`.
            start: unsafe { start.add(offset) },
            mask: entries - 1,
            stride,
        }
    }

    #[inline]
    pub(crate) fn entries(&self) -> u32 {
        self.mask + 1
    }

    #[inline]
    pub(crate) fn stride(&self) -> usize {
        self.stride as usize
    }

    #[inline]
    pub(crate) fn index(&self, counter: u32) -> u32 {
        counter & self.mask
    }

    /// The owner bit of the pass round the ring that `counter` is in.
    #[inline]
    pub(crate) fn is_odd_pass(&self, counter: u32) -> bool {
        counter & self.entries() != 0
    }

    #[inline]
    pub(crate) fn entry<'a, B>(&self, counter: u32, bus: &'a B) -> Entry<'a, B, MIN> {
        // SAFETY: the mask keeps it within the bytes that `new` checked.
        let start = unsafe { self.start.add((self.index(counter) * self.stride) as usize) };
        Entry {
            start,
            len: self.stride(),
            bus,
        }
    }

    /// The entries from `counter` to the end of a ring whose stride is `MIN`.
    #[inline]
    pub(crate) fn rest_of_pass<'a, B>(
        &self,
        counter: u32,
        bus: &'a B,
    ) -> impl Iterator<Item = Entry<'a, B, MIN>> + use<'a, B, MIN> {
        debug_assert_eq!(self.stride(), MIN);
        let first = self.entry(counter, bus).start;
        (0..self.index(!counter) as usize + 1).map(move |ahead| Entry {
            // SAFETY: so many entries follow the first, and each has at least `MIN` bytes.
            start: unsafe { first.add(ahead * MIN) },
            len: MIN,
            bus,
        })
    }
}

impl DoorbellRecord {
    pub(crate) const SHAPE: Shape = Shape {
        entries: 1,
        stride: 8,
    };

    /// Stores the first word or the second.
    #[inline]
    pub(crate) fn set(&self, word: usize, value: u32, bus: &impl Bus) {
        let record = Entry::<_, 8> {
            start: self.start,
            len: self.stride(),
            bus,
        };
        record.store32(word * size_of::<u32>(), value);
    }
}

/// One entry of a ring, whose words are big-endian.
///
/// An access outside it panics. That costs nothing for a constant offset within the first `MIN` bytes.
pub struct Entry<'a, B, const MIN: usize> {
    start: NonNull<u8>,
    len: usize,
    pub(crate) bus: &'a B,
}

impl<B: Bus, const MIN: usize> Entry<'_, B, MIN> {
    /// Where `len` bytes at `offset` are.
    #[inline]
    pub(crate) fn span(&self, offset: usize, len: usize) -> NonNull<u8> {
        let end = offset.saturating_add(len);
        assert!(end <= MIN || end <= self.len);
        // SAFETY: just checked against the stride, which is at least `MIN`.
        unsafe { self.start.add(offset) }
    }

    #[inline]
    fn field<T>(&self, offset: usize) -> NonNull<T> {
        const { assert!(align_of::<T>() <= size_of::<u64>()) };
        assert!(offset.is_multiple_of(align_of::<T>()));
        self.span(offset, size_of::<T>()).cast()
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn load32(&self, offset: usize) -> u32 {
        // SAFETY: a field is aligned, and within the ring.
        u32::from_be(unsafe { self.bus.load32(self.field(offset)) })
    }

    /// Reads from an entry that the card has finished with. What is not used is not loaded.
    #[inline]
    pub(crate) fn read<T: FromBytes>(&self, offset: usize) -> T {
        // SAFETY: a field is aligned and within the ring, and any bytes are a `T`.
        unsafe { self.field(offset).read() }
    }

    #[inline]
    pub(crate) fn store32(&self, offset: usize, value: u32) {
        // SAFETY: a field is aligned, and within the ring.
        unsafe { self.bus.store32(self.field(offset), value.to_be()) }
    }

    #[inline]
    pub(crate) fn store64(&self, offset: usize, value: u64) {
        // SAFETY: a field is aligned, and within the ring.
        unsafe { self.bus.store64(self.field(offset), value.to_be()) }
    }

    #[inline]
    pub(crate) fn store_bytes(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: a span is within the ring, which no reference such as `bytes` points into.
        unsafe { self.bus.store_bytes(self.span(offset, bytes.len()), bytes) }
    }

    /// Stores a WQE segment, in no particular order.
    #[inline]
    pub(crate) fn store_segment<T: IntoBytes + Immutable>(&self, offset: usize, segment: &T) {
        let (double_words, _) = segment.as_bytes().as_chunks::<8>();
        for (index, bytes) in double_words.iter().enumerate() {
            self.store64(offset + index * bytes.len(), u64::from_be_bytes(*bytes));
        }
    }
}

impl<B, const MIN: usize> Clone for Entry<'_, B, MIN> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B, const MIN: usize> Copy for Entry<'_, B, MIN> {}

/// An outstanding work request, kept where the card cannot reach it.
pub(crate) struct WorkRequest<T> {
    pub(crate) wr_id: u64,
    /// What the queue's owner keeps for the first SGE.
    pub(crate) first: Option<T>,
}

/// What send, receive and shared receive queues have alike: a ring, and a request for each WQE.
pub struct Wq<const MIN: usize, T> {
    ring: Ring<MIN>,
    /// One for each of its [places](Self::places), and that number less one.
    requests: Table<WorkRequest<T>>,
    mask: u32,
    /// What is kept for the second and later SGEs: `max_sge - 1` places for each request.
    extras: Table<Option<T>>,
    max_sge: u32,
    /// How many things need more than the shortest way of completing: further buffers of a list,
    /// requests whose CQE has another counter, and the overflow SGE of datagrams.
    pub(crate) irregular: u32,
    /// Requests posted, counting on past the end of the ring.
    pub(crate) head: u32,
    /// Requests completed.
    pub(crate) tail: u32,
    /// The most that may be outstanding.
    pub(crate) depth: u32,
}

impl<const MIN: usize, T> Wq<MIN, T> {
    /// Only a send queue has WQEs of whole chunks, and headroom that no request ever takes.
    const HAS_HEADROOM: bool = MIN == CHUNK;

    /// How many requests it keeps room for: a power of two. A send queue has one to spare, by
    /// which its requests are [moved](Self::relocate).
    pub(crate) fn places(entries: u32, depth: u32) -> usize {
        match Self::HAS_HEADROOM {
            true => (depth + 1).next_power_of_two() as usize,
            false => entries.max(1) as usize,
        }
    }

    pub(crate) fn table_bytes(shape: Shape, depth: u32, max_sge: u32) -> usize {
        let entries = Self::places(shape.entries, depth);
        Table::<WorkRequest<T>>::bytes_for(entries)
            + Table::<Option<T>>::bytes_for(entries * (max_sge as usize - 1))
    }

    pub(crate) fn new(
        memory: &mut dyn TableMemory,
        ring: Ring<MIN>,
        depth: u32,
        max_sge: u32,
    ) -> Result<Self, OutOfTableMemory> {
        let entries = Self::places(ring.entries(), depth);
        Ok(Self {
            ring,
            mask: entries as u32 - 1,
            requests: Table::from_fn(memory, entries, |_| WorkRequest {
                wr_id: 0,
                first: None,
            })?,
            extras: Table::from_fn(memory, entries * (max_sge as usize - 1), |_| None)?,
            max_sge,
            irregular: 0,
            head: 0,
            tail: 0,
            depth,
        })
    }

    #[inline]
    pub(crate) fn ring(&self) -> &Ring<MIN> {
        &self.ring
    }

    #[inline]
    pub(crate) fn outstanding(&self) -> u32 {
        self.head.wrapping_sub(self.tail)
    }

    /// The longest list that a request may carry.
    #[inline]
    pub(crate) fn max_sge(&self) -> usize {
        self.max_sge as usize
    }

    /// Whether nothing is irregular.
    #[inline]
    pub(crate) fn is_plain(&self) -> bool {
        self.irregular == 0
    }

    /// Where the request of the WQE `counter` is kept.
    #[inline]
    pub(crate) fn place(&self, counter: u32) -> usize {
        match Self::HAS_HEADROOM {
            true => (counter & self.mask) as usize,
            false => self.ring.index(counter) as usize,
        }
    }

    #[inline]
    pub(crate) fn request(&mut self, counter: u32) -> &mut WorkRequest<T> {
        let index = self.place(counter);
        // SAFETY: `new` made a request for each place, and neither they nor the ring are replaced.
        unsafe { self.requests.get_unchecked_mut(index) }
    }

    /// Up to `limit` of the oldest outstanding requests, as far as the last place.
    #[inline]
    pub(crate) fn oldest(&mut self, limit: usize) -> &mut [WorkRequest<T>] {
        let (first, count) = (
            self.place(self.tail),
            limit.min(self.outstanding() as usize),
        );
        let end = self.requests.len().min(first + count);
        self.requests.get_mut(first..end).unwrap_or_default()
    }

    /// The places for the SGEs after a request's first.
    pub(crate) fn extras_mut(&mut self, counter: u32) -> &mut [Option<T>] {
        let (place, each) = (self.place(counter), self.max_sge() - 1);
        &mut self.extras[place * each..][..each]
    }

    /// Moves a request to the WQE `to`, which is the same or has none.
    pub(crate) fn relocate(&mut self, from: u32, to: u32) {
        let (wr_id, first) = (self.request(from).wr_id, self.request(from).first.take());
        *self.request(to) = WorkRequest { wr_id, first };
        for extra in 0..self.max_sge() - 1 {
            self.extras_mut(to)[extra] = self.extras_mut(from)[extra].take();
        }
    }
}

/// Refuses a list of more than `max_sge`, which is at least 1.
#[inline]
pub(crate) fn check_sges(given: usize, max_sge: usize) -> Result<(), PostError> {
    match given > max_sge.max(1) {
        true => Err(PostError::TooManySegments {
            given: given.try_into().unwrap_or(u32::MAX),
            limit: max_sge as u32,
        }),
        false => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use bareverbs_hal::CoherentBus;

    use super::*;

    fn ring(memory: &mut [u64; 16], offset: usize) -> Ring<16> {
        let (entries, stride) = (4, 32);
        let memory = NonNull::from(memory.as_mut_bytes());
        // SAFETY: each test is done with the ring before it looks at the memory again.
        unsafe { Ring::new(memory, offset, Shape { entries, stride }) }
    }

    #[test]
    fn a_counter_wraps_round_the_ring() {
        let mut memory = [0; 16];
        let entry = ring(&mut memory, 0).entry(u32::MAX, &CoherentBus);
        entry.store32(28, 0x0102_0304);
        assert_eq!(memory.as_bytes()[124..], [1, 2, 3, 4]);
    }

    #[test]
    #[should_panic = "end <= self.len"]
    fn a_store_cannot_reach_the_next_entry() {
        let mut memory = [0; 16];
        let entry = ring(&mut memory, 0).entry(0, &CoherentBus);
        entry.store_bytes(30, &[0; 3]);
    }

    #[test]
    #[should_panic = "memory.len()"]
    fn a_ring_must_fit_its_memory() {
        ring(&mut [0; 16], 8);
    }
}
