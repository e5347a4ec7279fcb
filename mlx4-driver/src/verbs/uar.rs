//! A user access region: a page of doorbells, and a BlueFlame register.

use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::{Acquire, Release};

use bareverbs_hal::{Bar, Bus};

use super::sq::SendWqe;
use super::wqe::{CHUNK, CtrlSeg, UNIT};
use crate::Qpn;
use crate::hw::PAGE;

const SEND_DOORBELL: usize = 0x14;
const CQ_DOORBELL: usize = 0x20;

/// A queue pair's send doorbell, in the card's byte order.
pub(crate) const fn doorbell_qpn(qpn: Qpn) -> u32 {
    (qpn.get() << CtrlSeg::NUMBER_SHIFT).to_be()
}

/// Lets the [`QueuePair`](super::QueuePair)s of a CQ, on any cores, take turns at its BlueFlame register.
#[derive(Default)]
pub(crate) struct BlueFlameTurn(AtomicU8);

impl BlueFlameTurn {
    const TAKEN: u8 = 2;
    const SECOND_HALF: u8 = 1;
}

#[derive(Clone)]
pub(crate) struct Uar<B> {
    page: B,
    /// Without BlueFlame, the doorbell page again; nothing is then short enough to be copied.
    blue_flame: B,
    /// Copies go to the register's two halves in turn.
    half: usize,
    half_size: usize,
}

impl<B: Bar> Uar<B> {
    /// # Safety
    ///
    /// Each window is a [`PAGE`]. A register of `usize` bytes, a power of two, starts the second,
    /// and only clones use it, [in turn](Self::in_turn). Only one core arms through the first, unless that is one store.
    pub(crate) unsafe fn new(page: B, blue_flame: Option<(B, usize)>) -> Self {
        let (blue_flame, size) = blue_flame.unwrap_or_else(|| (page.clone(), 0));
        Self {
            page,
            blue_flame,
            half: 0,
            half_size: size.min(PAGE) / 2,
        }
    }

    /// Lends a clone to `post`, unless another core has the register: a doorbell does as well.
    pub(crate) fn in_turn(&mut self, turn: &BlueFlameTurn, post: impl FnOnce(Option<&mut Self>)) {
        let before = turn.0.fetch_or(BlueFlameTurn::TAKEN, Acquire);
        if before & BlueFlameTurn::TAKEN != 0 {
            return post(None);
        }
        self.half = self.half_size * usize::from(before == BlueFlameTurn::SECOND_HALF);
        post(Some(self));
        turn.0.store(u8::from(self.half != 0), Release);
    }

    /// The largest WQE worth copying to the card, in units. Through an uncached window each word
    /// is a bus transaction of its own, so beyond one chunk the card is quicker fetching the WQE.
    pub(crate) fn max_blue_flame(&self) -> u32 {
        let limit = if self.blue_flame.combines_writes() {
            self.half_size
        } else {
            self.half_size.min(CHUNK)
        };
        ((limit - limit % CHUNK) / UNIT) as u32
    }

    /// # Safety
    ///
    /// The card may run every WQE that the queue pair has published.
    #[inline]
    pub(crate) unsafe fn ring_send(&self, doorbell_qpn: u32, bus: &impl Bus) {
        bus.before_doorbell();
        // SAFETY: the register is in the page, and it starts only those WQEs.
        unsafe { self.page.write(SEND_DOORBELL, doorbell_qpn.to_ne_bytes()) }
    }

    /// Copies the WQE that was published last to the card, in place of a doorbell.
    ///
    /// # Safety
    ///
    /// As for [`ring_send`](Self::ring_send), and `size` is within [the limit](Self::max_blue_flame).
    #[inline]
    pub(crate) unsafe fn blue_flame(&mut self, wqe: SendWqe<'_, impl Bus>, size: usize) {
        wqe.bus.before_doorbell();
        let half = self.half;
        self.half ^= self.half_size;
        let bytes = match size * UNIT {
            ..=CHUNK => CHUNK,
            bytes => bytes.next_multiple_of(CHUNK),
        };
        // SAFETY: the limit is whole chunks, and fits half a register.
        unsafe { (self.blue_flame).write_burst(half, wqe.span(0, bytes).as_ptr(), bytes) }
    }

    pub(crate) fn arm_cq(&mut self, doorbell: [u8; 8], bus: &impl Bus) {
        bus.before_doorbell();
        // SAFETY: the register is in the page, and it only asks for an event.
        unsafe { self.page.write_wide(CQ_DOORBELL, doorbell) }
    }
}
