//! The send queue.
//!
//! Entries are handed out in *runs*: consecutive entries that are known to be free, to have
//! stamped headroom after them, and to lie in one pass round the ring. A post inside a run has one
//! comparison to make; everything else is decided once per run, in [`SendRing::extend`].

use core::mem::offset_of;

use bareverbs_hal::Bus;

use super::wqe::{self, CHUNK, Control, Entry, Flags, OwnerWord, STAMP, SizeWord, UNIT};
use super::{Ledger, Shape, Spot};
use crate::queue::Request;
use crate::queue::operation::Operation;
use crate::queue::payload::Data;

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
    pub(crate) unsafe fn new(ring: Spot, shape: Shape, depth: u32, ledger: Ledger) -> Self {
        Self {
            ring,
            stride: shape.stride as usize,
            head: 0,
            tail: 0,
            stop: 0,
            mask: shape.entries - 1,
            owner: 0,
            signal_mask: (1 << (depth / 2).max(1).ilog2()) - 1,
            depth,
            unstamped: false,
            ledger,
        }
    }

    /// Takes every entry from the card, before it first sees the ring or sees it again after a reset.
    pub(crate) fn restart(&mut self, bus: &impl Bus) {
        (self.head, self.tail, self.stop, self.unstamped) = (0, 0, 0, false);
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
        unsafe { self.ring.add((count & self.mask) as usize * self.stride) }
    }

    fn stamp(&self, count: u32, bytes: usize, bus: &impl Bus) {
        let entry = Entry::new(self.spot(count), bus);
        for offset in (CHUNK..bytes.min(self.stride)).step_by(CHUNK) {
            // SAFETY: the offset is below the stride.
            unsafe { entry.word(offset, STAMP) }
        }
    }

    #[inline(always)]
    pub(crate) fn stride(&self) -> usize {
        self.stride
    }

    #[inline(always)]
    pub(crate) fn outstanding(&self) -> u32 {
        self.head.wrapping_sub(self.tail)
    }

    #[inline(always)]
    pub(crate) fn has_run(&self) -> bool {
        self.head != self.stop
    }

    /// Makes the next post call [`extend`](Self::extend).
    pub(crate) fn end_run(&mut self) {
        self.stop = self.head;
    }

    /// Starts a run, unless the queue is full.
    pub(crate) fn extend(&mut self, bus: &impl Bus) -> bool {
        let entries = self.mask + 1;
        let run = (self.depth - self.outstanding()).min(entries - (self.head & self.mask));
        self.stop = self.head.wrapping_add(run);
        self.owner = OwnerWord::new()
            .with_odd_pass(self.head & entries != 0)
            .into_bits()
            .to_be();
        if self.unstamped {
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
    /// The ring [has a run](Self::has_run) and the request fits an entry. The caller
    /// [publishes](Self::publish) the result next.
    #[inline(always)]
    pub(crate) unsafe fn write<O: Operation, D: Data>(
        &mut self,
        request: Request<O, D>,
        bus: &impl Bus,
    ) -> Written {
        let Request {
            operation,
            mut data,
            id,
            header,
            ..
        } = request;
        let (count, spot) = (self.head, self.spot(self.head));
        let entry = Entry::new(spot, bus);
        let mut flags = header.flags;
        if flags & Flags::SIGNALLED == 0 && count & self.signal_mask == 0 {
            flags |= Flags::SIGNALLED;
        }
        operation.size(&mut data);
        // SAFETY: the caller has checked the fit, and the mask bounds the index.
        let bytes = unsafe {
            let pocket = self.ledger.open(count & self.mask, id);
            // The first chunk can be written in any order, and doing it first frees registers.
            if !O::SPANS_CHUNKS {
                operation.write(entry);
            }
            let flags_and_immediate = u64::from(flags) << u32::BITS | u64::from(header.immediate);
            entry.double_word(offset_of!(Control, flags), flags_and_immediate);
            let end = data.gather(entry, operation.end(), bus);
            if O::SPANS_CHUNKS {
                operation.write(entry);
            }
            data.keep(pocket);
            end
        };
        if bytes > CHUNK {
            self.unstamped = true;
        }
        Written {
            count,
            spot,
            bytes,
            size: header.size | (bytes / UNIT) as u32,
            opcode: header.opcode,
        }
    }

    /// Gives the entry to the card, which may start on it before any doorbell.
    ///
    /// A BlueFlame copy names its queue pair, by its doorbell word `burst_route`, and its place in the queue.
    #[inline(always)]
    pub(crate) fn publish(&mut self, written: &Written, burst_route: Option<u32>, bus: &impl Bus) {
        let entry = Entry::new(written.spot, bus);
        let counter = burst_route.map_or(0, |_| written.count as u16);
        // Merged in the card's byte order, in which the parts that vary already are.
        let owner = u32::from_be(OwnerWord::of(written.opcode, counter).to_be() | self.owner);
        let size = u32::from_be(written.size.to_be() | burst_route.unwrap_or(0));
        self.head = written.count.wrapping_add(1);
        // SAFETY: every entry has a control segment.
        unsafe {
            entry.word(offset_of!(Control, size), size);
            bus.order_stores();
            entry.word(offset_of!(Control, owner), owner);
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
