//! The send queue.
//!
//! Entries are handed out in *runs*: consecutive entries that are known to be free, to have
//! stamped headroom after them, and to lie in one pass round the ring. A post inside a run has one
//! comparison to make. A run grows as requests complete; everything else is decided in
//! [`SendRing::extend`].

use core::hint::cold_path;
use core::mem::offset_of;
use core::sync::atomic::{Ordering::SeqCst, compiler_fence};

use bareverbs_hal::{Bus, Table};

use super::ledger::Line;
use super::wqe::{self, CHUNK, Control, Entry, Flags, OwnerWord, SizeWord, UNIT};
use super::{Ledger, Pocket, Shape, Spot};
use crate::queue::Request;
use crate::queue::hint::usually;
use crate::queue::operation::Operation;
use crate::queue::payload::Data;
use crate::queue::request::Header;

/// The card reads this far, and one entry more, ahead of the last one posted.
const PREFETCH: u32 = 2048;

pub(crate) struct SendRing {
    ring: Spot,
    stride: usize,
    /// Requests posted, counting on past the end of the ring.
    pub(crate) head: u32,
    /// Requests completed.
    pub(crate) tail: u32,
    /// The end of the current run.
    stop: u32,
    /// How far the run may grow.
    limit: u32,
    pub(crate) mask: u32,
    /// The owner word of this pass without an opcode, in the card's byte order.
    owner: u32,
    /// A request is always signalled when these bits of its count are clear. That happens at least
    /// twice in every `depth` requests, so a full queue has a completion on its way.
    signal_mask: u32,
    pub(crate) depth: u32,
    /// Whether any entry has reached past its first chunk, and so overwritten a stamp.
    unstamped: bool,
    pub(crate) ledger: Ledger,
    /// How many of the oldest requests were posted before probes, and so have been counted anew.
    renumbered: u32,
    /// For each of those, the WQE counter that its CQE has. Empty for a ring without probes.
    old_counters: Table<u16>,
}

impl SendRing {
    pub(crate) const fn shape(depth: u32, stride: u32) -> Shape {
        Shape {
            entries: (depth + Self::headroom(stride)).next_power_of_two(),
            stride,
        }
    }

    /// The entries that must stay unposted.
    pub(crate) const fn headroom(stride: u32) -> u32 {
        PREFETCH / stride + 1
    }

    /// A ring that is closed until [`extend`](Self::extend).
    ///
    /// # Safety
    ///
    /// `ring` has `shape`, which came from [`shape`](Self::shape), and `ledger` as many entries.
    pub(crate) unsafe fn new(
        ring: Spot,
        shape: Shape,
        depth: u32,
        ledger: Ledger,
        old_counters: Table<u16>,
    ) -> Self {
        Self {
            ring,
            stride: shape.stride as usize,
            head: 0,
            tail: 0,
            stop: 0,
            limit: 0,
            mask: shape.entries - 1,
            owner: 0,
            signal_mask: (1 << (depth / 2).max(1).ilog2()) - 1,
            depth,
            unstamped: false,
            ledger,
            renumbered: 0,
            old_counters,
        }
    }

    /// Takes every entry from the card, before it first sees the ring or sees it again after a reset.
    pub(crate) fn restart(&mut self, bus: &impl Bus) {
        (self.head, self.tail, self.unstamped) = (0, 0, false);
        self.end_run();
        for index in 0..=self.mask {
            let entry = Entry::new(self.spot(index), bus);
            // SAFETY: every entry has a control segment.
            unsafe {
                entry.word(
                    offset_of!(Control, owner),
                    OwnerWord::new().with_odd_pass(true).into(),
                )
            };
            self.stamp(index, self.stride, bus);
        }
    }

    #[inline(always)]
    fn spot(&self, count: u32) -> Spot {
        // SAFETY: the mask keeps it inside the ring.
        unsafe { self.ring.entry(count & self.mask, self.stride) }
    }

    fn stamp(&self, count: u32, bytes: usize, bus: &impl Bus) {
        // SAFETY: no further than the stride.
        unsafe { Entry::new(self.spot(count), bus).stamp(bytes.min(self.stride)) }
    }

    #[inline(always)]
    pub(crate) fn stride(&self) -> usize {
        self.stride
    }

    #[inline(always)]
    pub(crate) fn outstanding(&self) -> u32 {
        self.head.wrapping_sub(self.tail)
    }

    pub(crate) fn has_probes(&self) -> bool {
        !self.old_counters.is_empty()
    }

    /// Whether some request needs [`behind`](Self::behind) or [`Ledger::take_next`].
    #[inline(always)]
    pub(crate) fn needs_care(&self) -> bool {
        self.renumbered != 0 || self.ledger.needs_care()
    }

    /// Whether a probe that the device is still writing leaves room for a request. The device
    /// stamps an entry at least the headroom further on.
    pub(crate) fn has_room_beside_probe(&self) -> bool {
        self.outstanding() + 1 < Self::headroom(self.stride as u32)
    }

    /// Passes over the WQEs of `probes`. Outstanding requests move along with the head, so that
    /// they stay next to it in the ledger.
    pub(crate) fn skip(&mut self, probes: u32) {
        let outstanding = self.outstanding();
        for count in (self.renumbered..outstanding).map(|ahead| self.tail.wrapping_add(ahead)) {
            self.old_counters[(count & self.mask) as usize] = count as u16;
        }
        if outstanding != 0 {
            let steps = (probes & self.mask) as usize;
            self.old_counters.rotate_right(steps);
            self.ledger.rotate(steps);
        }
        self.renumbered = outstanding;
        (self.head, self.tail) = (
            self.head.wrapping_add(probes),
            self.tail.wrapping_add(probes),
        );
        self.end_run();
    }

    /// How many requests are older than the one whose WQE counter is `counter`, if that is outstanding.
    pub(crate) fn behind(&self, counter: u16) -> Option<u32> {
        let had_it = |ahead: &u32| {
            self.old_counters[(self.tail.wrapping_add(*ahead) & self.mask) as usize] == counter
        };
        let ahead = u32::from(counter.wrapping_sub(self.tail as u16));
        let has_it = (self.renumbered..self.outstanding()).contains(&ahead);
        (0..self.renumbered)
            .find(had_it)
            .or(has_it.then_some(ahead))
    }

    /// Counts the oldest request as complete.
    pub(crate) fn pass(&mut self) {
        self.tail = self.tail.wrapping_add(1);
        self.renumbered = self.renumbered.saturating_sub(1);
    }

    /// Where the next request goes.
    #[inline(always)]
    pub(crate) fn next_place(&mut self) -> Place {
        self.place(self.head)
    }

    #[inline(always)]
    fn place(&mut self, count: u32) -> Place {
        Place {
            count,
            // SAFETY: the mask bounds the index.
            line: unsafe { self.ledger.line(count & self.mask) }.in_one_register(),
            spot: self.spot(count),
        }
    }

    /// Counts the request at the [next place](Self::next_place).
    #[inline(always)]
    pub(crate) fn claim(&mut self, place: Place) {
        self.head = place.count.wrapping_add(1);
    }

    /// Counts the request at `place`, for a caller who keeps the [next place](Self::next_place)
    /// and so [claims](Self::claim) none.
    ///
    /// # Safety
    ///
    /// `place` lies in a run, so it moves no further than the end of the ring.
    #[inline(always)]
    pub(crate) unsafe fn advance(&mut self, place: &mut Place) {
        place.count = place.count.wrapping_add(1);
        self.head = place.count;
        // SAFETY: the caller's promise.
        unsafe { (place.spot, place.line) = (place.spot.add(self.stride), place.line.next()) };
    }

    /// Whether the run has room at `head`, which is a copy of that field.
    #[inline(always)]
    pub(crate) fn has_run(&mut self, head: u32) -> bool {
        head != self.stop || {
            cold_path();
            self.grow_run();
            // Reading the field again frees the copy's register meanwhile.
            compiler_fence(SeqCst);
            usually(self.head != self.stop)
        }
    }

    #[inline(always)]
    fn grow_run(&mut self) {
        let full = self.tail.wrapping_add(self.depth);
        let fills_first = (full.wrapping_sub(self.limit) as i32) < 0;
        self.stop = if fills_first { full } else { self.limit };
    }

    /// Makes the next post call [`extend`](Self::extend).
    pub(crate) fn end_run(&mut self) {
        (self.stop, self.limit) = (self.head, self.head);
    }

    /// Starts a run, unless the queue is full.
    pub(crate) fn extend(&mut self, bus: &impl Bus) -> bool {
        let entries = self.mask + 1;
        self.limit = (self.head | self.mask).wrapping_add(1);
        self.grow_run();
        let run = self.stop.wrapping_sub(self.head);
        self.owner = OwnerWord::new()
            .with_odd_pass(self.head & entries != 0)
            .into_bits()
            .to_be();
        if self.unstamped {
            self.limit = self.stop;
            // The headroom moves on by one completed entry for each entry of the run.
            let headroom = self.head.wrapping_add(entries - self.depth);
            for count in (0..run).map(|ahead| headroom.wrapping_add(ahead)) {
                self.stamp(
                    count,
                    self.size_word(count, bus).units() as usize * UNIT,
                    bus,
                );
            }
        }
        run != 0
    }

    fn size_word(&self, count: u32, bus: &impl Bus) -> SizeWord {
        self.load(count, offset_of!(Control, size), bus).into()
    }

    fn load(&self, count: u32, offset: usize, bus: &impl Bus) -> u32 {
        // SAFETY: callers name a word of the control segment.
        u32::from_be(unsafe { bus.load32(self.spot(count).add(offset).0.cast()) })
    }

    /// How many of the latest requests are unsignalled, and so wait for a later one to complete.
    pub(crate) fn unsignalled(&self, bus: &impl Bus) -> u32 {
        let silent = |back: &u32| {
            let flags = self.load(
                self.head.wrapping_sub(*back),
                offset_of!(Control, flags),
                bus,
            );
            flags & Flags::SIGNALLED == 0
        };
        (1..=self.outstanding()).take_while(silent).count() as u32
    }

    /// Writes all of the next entry but its size and owner words, and keeps the request's buffers.
    ///
    /// # Safety
    ///
    /// `place` is the request's own, in a [run](Self::has_run), and the request fits
    /// an entry. The caller [publishes](Self::publish) the result next.
    #[inline(always)]
    pub(crate) unsafe fn write<O: Operation, D: Data>(
        &mut self,
        place: Place,
        request: Request<O, D>,
        bus: &impl Bus,
    ) -> Written {
        let (mut data, header) = (request.data, &request.header);
        // SAFETY: the caller's promises.
        let bytes = unsafe {
            let (entry, pocket) = self.begin(place, request.id, header, bus);
            let bytes = fill(&request.operation, &mut data, entry, bus);
            data.keep(pocket);
            bytes
        };
        place.written(header, bytes)
    }

    /// The part of [`write`](Self::write) that is alike for every type of request.
    ///
    /// # Safety
    ///
    /// As for `write`.
    #[inline(always)]
    pub(in crate::queue) unsafe fn begin<'a, B: Bus>(
        &'a mut self,
        place: Place,
        id: u64,
        header: &Header,
        bus: &'a B,
    ) -> (Entry<'a, B>, Pocket<'a>) {
        let (entry, mut flags) = (Entry::new(place.spot, bus), header.flags);
        if flags & Flags::SIGNALLED == 0 && place.count & self.signal_mask == 0 {
            flags |= Flags::SIGNALLED;
        }
        let both = u64::from(flags) << u32::BITS | u64::from(header.immediate);
        // SAFETY: the place is of this ring, and every entry has a control segment.
        unsafe {
            let pocket = self.ledger.open(place.line, id);
            entry.double_word(offset_of!(Control, flags), both);
            (entry, pocket)
        }
    }

    /// Gives the entry to the card, which may start on it before any doorbell.
    ///
    /// A BlueFlame copy names its queue pair, by its doorbell word `burst_route`, and its place in the queue.
    #[cfg_attr(not(optimize_for_size), inline(always))]
    pub(crate) fn publish(&mut self, written: &Written, burst_route: Option<u32>, bus: &impl Bus) {
        if written.bytes > CHUNK {
            (self.unstamped, self.limit) = (true, self.stop);
        }
        let entry = Entry::new(written.spot, bus);
        let counter = burst_route.map_or(0, |_| written.count as u16);
        // Merged in the card's byte order, in which the parts that vary already are.
        let owner = u32::from_be(OwnerWord::of(written.opcode, counter).to_be() | self.owner);
        let size = written.size | (written.bytes / UNIT) as u32;
        let size = u32::from_be(size.to_be() | burst_route.unwrap_or(0));
        // SAFETY: every entry has a control segment.
        unsafe {
            entry.word(offset_of!(Control, size), size);
            bus.order_stores();
            entry.word(offset_of!(Control, owner), owner);
        }
    }
}

/// Writes the segments after the control segment, and returns the length of the entry.
///
/// # Safety
///
/// They fit the entry.
#[inline(always)]
pub(crate) unsafe fn fill<O: Operation, B: Bus>(
    operation: &O,
    data: &mut impl Data,
    entry: Entry<'_, B>,
    bus: &B,
) -> usize {
    operation.size(data);
    // SAFETY: the caller's promise.
    unsafe {
        // The first chunk can be written in any order, and doing it first frees registers.
        if !O::SPANS_CHUNKS {
            operation.write(entry);
        }
        let end = data.gather(entry, operation.end(), bus);
        if O::SPANS_CHUNKS {
            operation.write(entry);
        }
        end
    }
}

/// An entry of the ring, with its record.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) count: u32,
    spot: Spot,
    line: Line,
}

impl Place {
    #[inline(always)]
    pub(in crate::queue) fn address(self) -> usize {
        self.spot.0.addr().get()
    }

    #[inline(always)]
    pub(in crate::queue) fn written(self, header: &Header, bytes: usize) -> Written {
        Written {
            count: self.count,
            spot: self.spot,
            bytes,
            size: header.size,
            opcode: header.opcode,
        }
    }
}

/// An entry that lacks only its size and owner words.
pub(crate) struct Written {
    pub(crate) spot: Spot,
    pub(crate) bytes: usize,
    count: u32,
    size: u32,
    opcode: wqe::Opcode,
}
