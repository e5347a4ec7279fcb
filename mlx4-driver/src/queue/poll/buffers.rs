//! Taking the buffers of a finished request back out of its queue.

use bareverbs_hal::Bus;

use crate::memory::Buffer;
use crate::verbs::ring::{WorkRequest, Wq};

impl WorkRequest<Buffer> {
    /// The wr_id of a finished request of a [plain](Wq::is_plain) queue and, if `OWNED`, its buffer,
    /// which then holds `filled` bytes if that is given.
    #[inline]
    pub(super) fn finish<const OWNED: bool>(
        &mut self,
        filled: Option<u32>,
        bus: &impl Bus,
    ) -> (u64, Option<Buffer>) {
        let mut buffer = if OWNED { self.first.take() } else { None };
        if let Some(buffer) = &mut buffer {
            buffer.reclaim(filled, bus);
        }
        (self.wr_id, buffer)
    }
}

impl<const MIN: usize> Wq<MIN, Buffer> {
    /// Whether a request has a buffer, and has given none back.
    pub(super) fn is_whole(&mut self, counter: u32) -> bool {
        self.request(counter).first.is_some()
    }

    /// The buffers that a request holds after its first.
    pub(super) fn extras(&mut self, counter: u32) -> impl Iterator<Item = &mut Buffer> {
        self.extras_mut(counter).iter_mut().flatten()
    }

    /// Takes the next buffer of any finished request, and says whether more remain. Together they
    /// hold `filled` bytes, if that is given.
    pub(super) fn take_next(
        &mut self,
        counter: u32,
        mut filled: Option<u32>,
        bus: &impl Bus,
    ) -> (Option<Buffer>, bool) {
        let mut next = self.request(counter).first.take();
        let is_irregular = if let Some(first) = &mut next {
            // The whole list is reclaimed with its first buffer.
            let is_keep_alive = first.is_keep_alive();
            for buffer in [first].into_iter().chain(self.extras(counter)) {
                buffer.reclaim(filled, bus);
                filled = filled.map(|len| len - buffer.len() as u32);
            }
            is_keep_alive
        } else {
            next = self.extras_mut(counter).iter_mut().find_map(Option::take);
            next.is_some()
        };
        self.irregular -= u32::from(is_irregular);
        let has_more = self.extras(counter).next().is_some();
        (next.filter(|buffer| !buffer.is_keep_alive()), has_more)
    }
}
