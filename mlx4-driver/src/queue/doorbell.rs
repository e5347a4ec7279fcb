//! A set's page of doorbells, and its BlueFlame register.

use bareverbs_hal::Bar;

use super::hint::QUICK_PATHS;
use super::ring::Spot;
use super::ring::wqe::CHUNK;

pub(crate) const PAGE: usize = 4096;
const SEND: usize = 0x14;
const ARM: usize = 0x20;

pub(crate) struct Doorbells<B> {
    page: B,
    /// Without BlueFlame, the doorbell page again; nothing is then short enough to be copied.
    register: B,
    /// Copies go to the register's two halves in turn.
    half: usize,
    half_size: usize,
}

impl<B: Bar> Doorbells<B> {
    /// # Safety
    ///
    /// Each window is a [`PAGE`]. A register of `usize` bytes, a power of two, starts the second,
    /// and nothing else uses it. Only one core arms through the first, unless that is one store.
    pub(crate) unsafe fn new(page: B, blue_flame: Option<(B, usize)>) -> Self {
        let (register, size) = blue_flame.unwrap_or_else(|| (page.clone(), 0));
        Self {
            page,
            register,
            half: 0,
            half_size: size.min(PAGE) / 2,
        }
    }

    /// The longest entry worth copying to the card. Through an uncached window each word is a bus
    /// transaction of its own, so beyond one chunk the card is quicker fetching the entry itself.
    pub(crate) fn burst_limit(&self) -> u32 {
        let limit = if self.register.combines_writes() {
            self.half_size
        } else {
            self.half_size.min(CHUNK)
        };
        (limit - limit % CHUNK) as u32
    }

    /// # Safety
    ///
    /// The queue pair's published entries are sound, and ordered before this.
    #[inline(always)]
    pub(crate) unsafe fn send(&self, doorbell: u32) {
        // SAFETY: inside the page; the caller vouches for the DMA.
        unsafe { self.page.write(SEND, doorbell.to_ne_bytes()) }
    }

    /// # Safety
    ///
    /// As [`send`](Self::send), and `entry` has `bytes` up to the [limit](Self::burst_limit).
    #[inline(always)]
    pub(super) unsafe fn burst(&mut self, entry: Spot, bytes: usize) {
        let half = self.half;
        self.half ^= self.half_size;
        // SAFETY: entries and the limit are whole chunks, and the limit fits half a register.
        unsafe {
            if QUICK_PATHS && bytes <= CHUNK {
                self.register.write_burst(half, entry.0.as_ptr(), CHUNK);
            } else {
                self.register
                    .write_burst(half, entry.0.as_ptr(), bytes.next_multiple_of(CHUNK));
            }
        }
    }

    pub(crate) fn arm(&mut self, doorbell: [u8; 8]) {
        // SAFETY: inside the page, as `new` was promised; it only asks for an event.
        unsafe { self.page.write_wide(ARM, doorbell) }
    }
}
