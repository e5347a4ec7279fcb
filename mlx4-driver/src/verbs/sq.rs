//! The send queue, and the order in which a WQE must be written.
//!
//! The card prefetches WQEs in 64-byte chunks, and trusts a chunk as soon as its first word is not
//! [`STAMP`]. So each chunk's first word is stored after the rest, behind a barrier, and the owner
//! word last of all.
//!
//! WQEs are handed out in *runs*: consecutive ones that are free, have stamped headroom after them
//! and lie in one pass round the ring. A post inside a run has one comparison to make. A run grows
//! as requests complete; everything else is decided in [`SendQueue::start_run`].

use core::mem::{self, offset_of};

use bareverbs_hal::{Bar, Bus, Table};

use super::ring::{Entry, Shape, Wq, check_sges};
use super::sge::Sge;
use super::uar::{Uar, doorbell_qpn};
use super::wqe::{self, CHUNK, CtrlSeg, INLINE_HEADER, INLINE_SEG, STAMP, UNIT};
use crate::Qpn;
use crate::error::{PostError, Verbs};

/// The card reads this far, and one WQE more, ahead of the last one posted.
const PREFETCH: u32 = 2048;

/// `T` is what its owner keeps for each SGE.
pub(crate) struct SendQueue<T = ()> {
    pub(crate) wq: Wq<CHUNK, T>,
    /// What its queue pair can never do.
    pub(crate) unsupported: Verbs,
    /// That, and what its route rules out.
    pub(crate) forbidden: Verbs,
    /// The end of the current run.
    run_end: u32,
    /// How far the run may grow.
    run_limit: u32,
    /// The owner bit of this pass, in the card's byte order.
    owner: u32,
    /// A request is [due a signal](Self::is_due_a_signal) when these bits of its counter are clear.
    signal_mask: u32,
    /// Whether any WQE has reached past its first chunk, and so overwritten a stamp.
    needs_stamps: bool,
    pub(crate) doorbell_qpn: u32,
    /// The largest WQE to send by BlueFlame, in units.
    pub(crate) max_blue_flame: u32,
    /// How many of the oldest requests were posted before probes, and so have been counted anew.
    renumbered: u32,
    /// For each of those, the WQE index that its CQE has. Empty for a queue without probes.
    old_indices: Table<u16>,
}

impl SendQueue {
    pub(crate) const fn shape(depth: u32, stride: u32) -> Shape {
        Shape {
            entries: (depth + Self::headroom(stride)).next_power_of_two(),
            stride,
        }
    }

    /// The most WQEs that the card can hold. A full queue can look idle, and so get a probe too.
    pub(crate) fn most_wqes(depth: u32, has_probes: bool) -> u32 {
        depth + u32::from(has_probes)
    }

    /// The WQEs that must stay unposted.
    pub(crate) const fn headroom(stride: u32) -> u32 {
        PREFETCH / stride + 1
    }
}

impl<T> SendQueue<T> {
    /// A queue that takes nothing until [`start_run`](Self::start_run).
    pub(crate) fn new(wq: Wq<CHUNK, T>, qpn: Qpn, verbs: Verbs, old_indices: Table<u16>) -> Self {
        Self {
            wq,
            unsupported: verbs.others(),
            forbidden: verbs.others(),
            run_end: 0,
            run_limit: 0,
            owner: 0,
            signal_mask: 0,
            needs_stamps: false,
            doorbell_qpn: doorbell_qpn(qpn),
            max_blue_flame: 0,
            renumbered: 0,
            old_indices,
        }
    }

    /// Takes every WQE from the card, before it first sees the ring or sees it again after a reset.
    pub(crate) fn restart(&mut self, bus: &impl Bus) {
        (self.wq.head, self.wq.tail, self.needs_stamps) = (0, 0, false);
        self.end_run();
        for index in 0..self.wq.ring().entries() {
            let wqe = self.wq.ring().entry(index, bus);
            wqe.store32(offset_of!(CtrlSeg, owner_opcode), CtrlSeg::OWNER);
            wqe.stamp(wqe.len());
        }
    }

    /// Refuses a request for `verbs` that has `inline` bytes or `sges` at `offset`, in a WQE of at
    /// most `longest` bytes.
    #[inline]
    pub(crate) fn check(
        &self,
        verbs: Verbs,
        (offset, longest): (usize, usize),
        (inline, sges): (usize, usize),
    ) -> Result<(), PostError> {
        if self.forbidden.meets(verbs) {
            return Err(match self.unsupported.meets(verbs) {
                true => PostError::Unsupported(self.unsupported.first_shared(verbs)),
                false => PostError::NoReadDepth,
            });
        }
        // Every WQE has the whole of the chunk in which its payload starts.
        if inline > wqe::chunk_room(offset) {
            let limit = wqe::inline_room(offset, self.wq.ring().stride());
            if inline > limit {
                let (len, limit) = (inline.try_into().unwrap_or(u32::MAX), limit as u32);
                return Err(PostError::InlineTooLong { len, limit });
            }
        }
        check_sges(sges, self.wq.max_sge().min((longest - offset) / UNIT))
    }

    /// Whether the next request must be signalled, for a full queue to have a CQE on its way.
    #[inline]
    pub(crate) fn is_due_a_signal(&self) -> bool {
        self.wq.head & self.signal_mask == 0
    }

    /// Takes the next WQE of a run that [has room](Self::has_room), and gives it with its counter.
    /// The caller stores the segments that follow `ctrl`, and [submits](Self::submit) it.
    #[inline]
    pub(crate) fn begin<'a, B: Bus>(
        &mut self,
        ctrl: &CtrlSeg,
        bus: &'a B,
    ) -> (SendWqe<'a, B>, u32) {
        let counter = self.wq.head;
        debug_assert!(counter != self.run_end);
        self.wq.head = counter.wrapping_add(1);
        let wqe = self.wq.ring().entry(counter, bus);
        wqe.set_flags(ctrl);
        (wqe, counter)
    }

    /// Gives the card a WQE of `size` units. With a `uar` it then tells the card, by BlueFlame if the
    /// WQE is small and `is_whole`, with no payload for the card to fetch; without, a batch will.
    #[inline]
    pub(crate) fn submit<B: Bus>(
        &mut self,
        (wqe, counter): (SendWqe<'_, B>, u32),
        mut ctrl: CtrlSeg,
        size: usize,
        uar: Option<&mut Uar<impl Bar>>,
        is_whole: bool,
    ) {
        // Its later chunks must be stamped again before the card prefetches them, which takes a new run.
        if size > CHUNK / UNIT {
            (self.needs_stamps, self.run_limit) = (true, self.run_end);
        }

        ctrl.owner_opcode = merge(ctrl.owner_opcode, self.owner);
        ctrl.qpn_vlan |= size as u32;
        let Some(uar) = uar else {
            return wqe.publish(&ctrl);
        };
        let is_small = size > size_of::<CtrlSeg>() / UNIT && size <= self.max_blue_flame as usize;
        if is_whole && is_small {
            // A copy has to say which queue it is for, and where in that queue.
            ctrl.owner_opcode |= u32::from(counter as u16) << CtrlSeg::NUMBER_SHIFT;
            ctrl.qpn_vlan = merge(ctrl.qpn_vlan, self.doorbell_qpn);
            wqe.publish(&ctrl);
            // SAFETY: the queue holds what its WQEs name, or a raw post's caller does; the size fits.
            unsafe { uar.blue_flame(wqe, size) }
        } else {
            wqe.publish(&ctrl);
            // SAFETY: the queue holds what its WQEs name, or a raw post's caller does.
            unsafe { uar.ring_send(self.doorbell_qpn, wqe.bus) }
        }
    }

    /// Whether the run has a WQE left. A change of state ends the run, so this covers the state too.
    #[inline]
    pub(crate) fn has_room(&mut self) -> bool {
        self.wq.head != self.run_end || self.grow_run()
    }

    #[inline]
    fn grow_run(&mut self) -> bool {
        let full = self.wq.tail.wrapping_add(self.wq.depth);
        let fills_first = (full.wrapping_sub(self.run_limit) as i32) < 0;
        self.run_end = if fills_first { full } else { self.run_limit };
        self.wq.head != self.run_end
    }

    /// Makes the next post call [`start_run`](Self::start_run).
    pub(crate) fn end_run(&mut self) {
        (self.run_end, self.run_limit) = (self.wq.head, self.wq.head);
    }

    /// Starts a run, unless the queue is full. It has just one WQE if that comes `after_probes`.
    pub(crate) fn start_run(&mut self, after_probes: bool, bus: &impl Bus) -> bool {
        let (head, depth, ring) = (self.wq.head, self.wq.depth, self.wq.ring());
        let lag = SendQueue::most_wqes(depth, self.has_probes());
        let left_in_pass = ring.entries() - ring.index(head);
        self.run_limit = head.wrapping_add(if after_probes { 1 } else { left_in_pass });
        self.owner = (CtrlSeg::OWNER * u32::from(ring.is_odd_pass(head))).to_be();
        // At least two in every `depth` requests are signalled, so a full queue has a CQE on its
        // way. The probes may have taken those turns.
        self.signal_mask = match after_probes && self.wq.outstanding() != 0 {
            true => 0,
            false => (1 << (depth / 2).max(1).ilog2()) - 1,
        };
        let has_room = self.grow_run();
        if self.needs_stamps {
            self.run_limit = self.run_end;
            // The headroom moves on by one completed WQE for each WQE of the run.
            for ahead in 0..self.run_end.wrapping_sub(head) {
                let completed = head.wrapping_add(ahead).wrapping_sub(lag);
                let wqe = self.wq.ring().entry(completed, bus);
                let size = wqe.load32(offset_of!(CtrlSeg, qpn_vlan)) & CtrlSeg::SIZE;
                wqe.stamp(wqe.len().min(size as usize * UNIT));
            }
        }
        has_room
    }

    pub(crate) fn has_probes(&self) -> bool {
        !self.old_indices.is_empty()
    }

    /// Whether a probe that the device is still writing leaves room for a request. The device
    /// stamps a WQE at least the headroom further on.
    pub(crate) fn has_room_beside_probe(&self) -> bool {
        self.wq.outstanding() + 1 < SendQueue::headroom(self.wq.ring().stride() as u32)
    }

    /// Passes over the WQEs of `probes`. Outstanding requests move along with the head, so that
    /// they stay next to it.
    pub(crate) fn skip(&mut self, probes: u32) {
        let (wq, outstanding) = (&self.wq, self.wq.outstanding());
        for counter in (self.renumbered..outstanding).map(|ahead| wq.tail.wrapping_add(ahead)) {
            self.old_indices[wq.place(counter)] = counter as u16;
        }
        // Newest first, and never so far at once that one would land on another.
        let (mut tail, mut left) = (wq.tail, wq.place(probes) as u32);
        while left != 0 {
            let step = left.min(self.old_indices.len() as u32 - outstanding);
            for from in (0..outstanding).rev().map(|ahead| tail.wrapping_add(ahead)) {
                let to = from.wrapping_add(step);
                self.wq.relocate(from, to);
                self.old_indices[self.wq.place(to)] = self.old_indices[self.wq.place(from)];
            }
            (tail, left) = (tail.wrapping_add(step), left - step);
        }
        self.wq.irregular += outstanding - mem::replace(&mut self.renumbered, outstanding);
        self.wq.head = self.wq.head.wrapping_add(probes);
        self.wq.tail = self.wq.tail.wrapping_add(probes);
        self.end_run();
    }

    /// How many requests are older than the one whose CQE has `wqe_index`, if that is outstanding.
    pub(crate) fn older_than(&self, wqe_index: u16) -> Option<u32> {
        let tail = self.wq.tail;
        let had_it =
            |ahead: &u32| self.old_indices[self.wq.place(tail.wrapping_add(*ahead))] == wqe_index;
        let ahead = u32::from(wqe_index.wrapping_sub(tail as u16));
        let has_it = (self.renumbered..self.wq.outstanding()).contains(&ahead);
        let renumbered = (0..self.renumbered).find(had_it);
        renumbered.or(has_it.then_some(ahead))
    }

    /// Counts the oldest request as complete.
    pub(crate) fn complete_oldest(&mut self) {
        self.wq.tail = self.wq.tail.wrapping_add(1);
        if self.renumbered != 0 {
            (self.renumbered, self.wq.irregular) = (self.renumbered - 1, self.wq.irregular - 1);
        }
    }

    /// How many of the latest requests are unsignalled, and so wait for a later one to complete.
    pub(crate) fn unsignalled(&self, bus: &impl Bus) -> u32 {
        let is_silent = |back: &u32| {
            let wqe = self.wq.ring().entry(self.wq.head.wrapping_sub(*back), bus);
            wqe.load32(offset_of!(CtrlSeg, srcrb_flags)) & CtrlSeg::CQ_UPDATE == 0
        };
        (1..=self.wq.outstanding()).take_while(is_silent).count() as u32
    }
}

/// Adds bits that are in the card's byte order already, so that constants need no swapping.
#[inline]
fn merge(word: u32, big_endian: u32) -> u32 {
    u32::from_be(word.to_be() | big_endian)
}

/// A WQE of a send queue that software owns. Methods that add segments return its size in units.
pub(crate) type SendWqe<'a, B> = Entry<'a, B, CHUNK>;

impl<B: Bus> SendWqe<'_, B> {
    /// Hides the chunks after the first, up to `bytes`, from the card's prefetching.
    pub(crate) fn stamp(self, bytes: usize) {
        for offset in (CHUNK..bytes).step_by(CHUNK) {
            self.store32(offset, STAMP);
        }
    }

    /// Stores the second half of the control segment.
    #[inline]
    pub(crate) fn set_flags(self, ctrl: &CtrlSeg) {
        let both = u64::from(ctrl.srcrb_flags) << u32::BITS | u64::from(ctrl.imm);
        self.store64(offset_of!(CtrlSeg, srcrb_flags), both);
    }

    /// Stores the first half, and so gives the WQE to the card, which may start before any doorbell.
    #[inline]
    pub(crate) fn publish(self, ctrl: &CtrlSeg) {
        self.store32(offset_of!(CtrlSeg, qpn_vlan), ctrl.qpn_vlan);
        self.bus.order_stores();
        self.store32(offset_of!(CtrlSeg, owner_opcode), ctrl.owner_opcode);
    }

    /// Stores `inline` bytes or a `list` from `offset`. Empty SGEs are left out.
    #[inline]
    pub(crate) fn set_payload(self, offset: usize, inline: &[u8], list: &[impl Sge]) -> usize {
        match (inline, list) {
            ([], []) => offset / UNIT,
            (bytes, []) if bytes.len() <= wqe::chunk_room(offset) => {
                self.set_inline_seg(offset, bytes)
            }
            (bytes, []) => self.set_inline(offset, bytes),
            (_, [element]) if element.len() == 0 => offset / UNIT,
            (_, [element]) => {
                self.set_data_seg(offset, element);
                offset / UNIT + 1
            }
            (_, list) => {
                let filled = || list.iter().filter(|element| element.len() != 0);
                let size = offset / UNIT + filled().count();
                for (back, element) in (1..).zip(filled().rev()) {
                    self.set_data_seg((size - back) * UNIT, element);
                }
                size
            }
        }
    }

    #[inline]
    pub(crate) fn set_data_seg<E: Sge>(self, offset: usize, element: &E) {
        let sge = element.to_send(self.bus);
        if E::RAW && !offset.is_multiple_of(CHUNK) {
            sge.store_packed(self, offset);
        } else {
            sge.store(self, offset);
        }
    }

    /// Stores inline data of any length, with a header in each chunk.
    pub(crate) fn set_inline(self, offset: usize, mut bytes: &[u8]) -> usize {
        let mut size = offset / UNIT;
        while !bytes.is_empty() {
            let part;
            (part, bytes) = bytes.split_at(bytes.len().min(wqe::chunk_room(size * UNIT)));
            size = self.set_inline_seg(size * UNIT, part);
        }
        size
    }

    /// Stores inline data that fits its chunk, in two overlapping moves where `memcpy` would be a call.
    #[inline(always)] // For "post one inline send", in a program that has a node too.
    fn set_inline_seg(self, offset: usize, bytes: &[u8]) -> usize {
        let start = offset + INLINE_HEADER;
        match bytes.len() {
            16..=32 => self.copy_ends(16, start, bytes),
            33.. => self.copy_ends(32, start, bytes),
            8.. => self.copy_ends(8, start, bytes),
            4.. => self.copy_ends(4, start, bytes),
            2.. => self.copy_ends(2, start, bytes),
            _ => self.copy_ends(1, start, bytes),
        }
        if offset.is_multiple_of(CHUNK) {
            self.bus.order_stores();
        }
        self.store32(offset, INLINE_SEG | bytes.len() as u32);
        (start + bytes.len() - 1) / UNIT + 1
    }

    /// Copies the first and the last `len` of at least that many bytes.
    #[inline]
    fn copy_ends(self, len: usize, offset: usize, bytes: &[u8]) {
        if let Some(last) = bytes.len().checked_sub(len) {
            self.store_bytes(offset, &bytes[..len]);
            self.store_bytes(offset + last, &bytes[last..][..len]);
        }
    }
}
