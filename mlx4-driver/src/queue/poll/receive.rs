//! Completing receives, of a queue pair's own queue or of a shared one.

use bareverbs_hal::Bus;

use crate::memory::Buffer;
use crate::queue::{Completion, GRH_LEN};
use crate::verbs::WITH_SRQ;
use crate::verbs::ring::Wq;
use crate::verbs::rq::ReceiveQueue;
use crate::verbs::srq::SharedRing;
use crate::verbs::wqe::UNIT;

const IPV4_HEADER_LEN: usize = 20;

/// An outstanding receive.
pub(super) enum Receive<'a> {
    Oldest(&'a mut ReceiveQueue<Buffer>),
    Shared(&'a mut SharedRing<Buffer>, u16),
}

impl<'a> Receive<'a> {
    pub(super) fn oldest(queue: &'a mut ReceiveQueue<Buffer>) -> Option<Self> {
        (queue.wq.outstanding() != 0).then_some(Self::Oldest(queue))
    }

    pub(super) fn shared(queue: &'a mut SharedRing<Buffer>, wqe_index: u16) -> Option<Self> {
        queue
            .is_posted(wqe_index)
            .then_some(Self::Shared(queue, wqe_index))
    }

    fn request(&mut self) -> (u32, &mut Wq<UNIT, Buffer>) {
        match self {
            Self::Oldest(queue) => (queue.wq.tail, &mut queue.wq),
            Self::Shared(queue, wqe_index) => ((*wqe_index).into(), &mut queue.wq),
        }
    }

    /// Whether a message of `len` bytes has run past its buffers.
    pub(super) fn has_overflowed(&mut self, len: u32, bus: &impl Bus) -> bool {
        let (index, wq) = self.request();
        let fits =
            (wq.request(index).first.as_ref()).is_some_and(|it| it.capacity() >= len as usize);
        match self {
            _ if fits => false,
            Self::Oldest(queue) => queue.has_overflowed(len, bus),
            Self::Shared(queue, wqe_index) => queue.has_overflowed(*wqe_index, len, bus),
        }
    }

    /// Puts it at the back of its queue, with no completion.
    pub(super) fn repost(self, bus: &impl Bus) {
        match self {
            Self::Oldest(queue) => queue.repost(bus),
            Self::Shared(queue, wqe_index) => queue.repost(wqe_index, bus),
        }
    }

    /// Gives `done` its next buffer; together they hold `filled` bytes. For a datagram, `has_grh`
    /// says whether the card wrote a header.
    pub(super) fn finish(
        mut self,
        filled: u32,
        has_grh: Option<bool>,
        done: &mut Completion,
        bus: &impl Bus,
    ) {
        let (index, wq) = self.request();
        let has_grh = has_grh.filter(|_| wq.is_whole(index));
        let is_last = done.take_next(wq, index, Some(filled), bus);
        if let Some(has_grh) = has_grh {
            let stale = match has_grh {
                true => stale_before_header(done.buffer.iter_mut().chain(wq.extras(index))),
                false => GRH_LEN,
            };
            let buffers = done.buffer.iter_mut().chain(wq.extras(index));
            leading(buffers, stale).for_each(|bytes| bytes.fill(0));
        }
        match self {
            Self::Oldest(queue) => queue.complete(is_last.into()),
            Self::Shared(queue, wqe_index) if WITH_SRQ && is_last => queue.free(wqe_index, bus),
            Self::Shared(..) => {}
        }
    }
}

/// The first `len` bytes of `buffers`.
fn leading<'b>(
    buffers: impl Iterator<Item = &'b mut Buffer>,
    mut len: usize,
) -> impl Iterator<Item = &'b mut [u8]> {
    buffers.map(move |buffer| {
        let share = len.min(buffer.len());
        len -= share;
        &mut buffer[..share]
    })
}

/// The bytes that the card leaves as they were in front of a datagram's header, if that is IPv4.
/// The CQE does not say so; the checksum does, as for Linux.
fn stale_before_header<'b>(buffers: impl Iterator<Item = &'b mut Buffer>) -> usize {
    const VERSION_AND_LEN: u8 = 0x45;
    const BEFORE: usize = GRH_LEN - IPV4_HEADER_LEN;
    let (mut header, mut len) = ([0; GRH_LEN], 0);
    for bytes in leading(buffers, GRH_LEN) {
        header[len..][..bytes.len()].copy_from_slice(bytes);
        len += bytes.len();
    }
    let words = header[BEFORE..].as_chunks().0.iter();
    let sum = words.map(|&word| u32::from(u16::from_be_bytes(word)));
    let is_ipv4 = cfg!(feature = "roce")
        && header[BEFORE] == VERSION_AND_LEN
        && sum.sum::<u32>().is_multiple_of(u16::MAX.into());
    if is_ipv4 { BEFORE } else { 0 }
}
