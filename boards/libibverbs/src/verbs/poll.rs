//! Polling: from the card's entries to C's completions.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::sync::Arc;
use core::ffi::c_int;
use core::ptr::NonNull;

use bareverbs::Failure;
use bareverbs::driver::queue::CompletionOpcode;
use bareverbs::driver::verbs::{CompletionQueue, Wc};

use super::object::Object;
use super::{Cq, Queues, SharedQueue};
use crate::abi::*;
use crate::card::Card;
use crate::{call, sys};

const RECENT: usize = 128;

/// A CQ, and the queues that complete on it.
pub(super) struct Poller {
    pub(super) ring: CompletionQueue<Card>,
    /// What was taken from the ring before the program asked for it.
    backlog: VecDeque<ibv_wc>,
    /// How many of those have had their event.
    reported: usize,
    qps: BTreeMap<u32, Arc<Queues>>,
    /// Entries of `qps` that have been looked up, by the low bits of their numbers.
    recent: [Option<NonNull<Queues>>; RECENT],
    pub(super) xrc_srqs: BTreeMap<u32, Arc<SharedQueue>>,
}

impl Poller {
    pub(super) fn new(ring: CompletionQueue<Card>) -> Self {
        Self {
            ring,
            backlog: VecDeque::new(),
            reported: 0,
            qps: BTreeMap::new(),
            recent: [None; _],
            xrc_srqs: BTreeMap::new(),
        }
    }

    pub(super) fn add(&mut self, qpn: u32, queues: &Arc<Queues>) {
        self.qps.insert(qpn, queues.clone());
    }

    pub(super) fn remove(&mut self, qpn: u32) {
        self.recent[qpn as usize % RECENT] = None;
        self.qps.remove(&qpn);
    }

    fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Moves an entry to the backlog, if the ring has one.
    fn set_aside(&mut self) -> bool {
        let mut wc = ibv_wc::default();
        // SAFETY: there is room for one.
        let is_there = unsafe { self.take(&mut wc, 1) } == 1;
        self.backlog.extend(is_there.then_some(wc));
        is_there
    }

    /// Moves every entry to the backlog, and says how long that is.
    pub(super) fn empty_ring(&mut self) -> usize {
        while self.set_aside() {}
        self.backlog.len()
    }

    /// Whether a completion that the card no longer knows of is owed an event.
    pub(super) fn has_unreported(&self) -> bool {
        self.backlog.len() > self.reported
    }

    /// Counts one completion as having had its event. Programs arm before they poll, and the card
    /// might raise another for an entry that is still in the ring.
    pub(super) fn report_one(&mut self) {
        self.reported += usize::from(self.has_unreported() || self.set_aside());
    }

    /// Drops the completions of a queue that the card has let go of. Their places are freed.
    pub(super) fn purge(&mut self, is_its: impl Fn(&ibv_wc) -> bool) {
        self.empty_ring();
        self.reported -= self
            .backlog
            .iter()
            .take(self.reported)
            .filter(|wc| is_its(wc))
            .count();
        self.backlog.retain(|wc| !is_its(wc));
    }

    /// Takes up to `room` completions from the ring, and says how many.
    ///
    /// # Safety
    ///
    /// `list` is writable for so many.
    unsafe fn take(&mut self, list: *mut ibv_wc, room: usize) -> usize {
        let mut count = 0;
        while count < room {
            // SAFETY: the caller's promise.
            match unsafe { self.take_plain(list.add(count)) } {
                None => break,
                Some(true) => count += 1,
                // SAFETY: likewise.
                Some(false) => count += usize::from(unsafe { self.take_any(list.add(count)) }),
            }
        }
        count
    }

    /// Takes an entry, and says whether it was a completion. One that fits no request is passed
    /// over, as the driver's own polls do.
    ///
    /// # Safety
    ///
    /// `place` is writable.
    unsafe fn take_any(&mut self, place: *mut ibv_wc) -> bool {
        let found = self
            .ring
            .poll()
            .and_then(|wc| Some((self.complete(&wc)?, wc)));
        // SAFETY: the caller's promise.
        found
            .map(|((id, is_ethernet), wc)| unsafe { describe(place, id, &wc, is_ethernet) })
            .is_some()
    }

    /// Frees the place of the request that `wc` ends, and gives its id and its kind of link.
    fn complete(&mut self, wc: &Wc) -> Option<(u64, bool)> {
        if let Some(number) = wc.xrc_srq {
            return Some((
                self.xrc_srqs
                    .get(&number.get())?
                    .lock()
                    .as_mut()?
                    .complete(wc, None)?,
                false,
            ));
        }
        let queues = self.qps.get(&wc.qpn.get())?;
        self.recent[wc.qpn.get() as usize % RECENT] = Some(NonNull::from(&**queues));
        let mut work = queues.work.lock();
        let id = match &work.srq {
            Some(srq) if wc.is_receive => srq.lock().as_mut()?.complete(wc, Some(&work.qp)),
            _ => work.qp.complete(wc),
        };
        Some((id?, work.is_ethernet))
    }

    /// Takes the usual completion, of a recent queue pair whose lock is free, without a call. Gives
    /// `None` if there is no entry, and false if it has left one.
    ///
    /// # Safety
    ///
    /// `place` is writable.
    #[inline(always)]
    unsafe fn take_plain(&mut self, place: *mut ibv_wc) -> Option<bool> {
        let recent = &self.recent;
        self.ring.poll_plain(
            #[inline(always)]
            |wc| {
                // SAFETY: `qps` holds it. If it is another queue pair, it completes nothing.
                let queues =
                    recent[wc.qpn.get() as usize % RECENT].map(|it| unsafe { it.as_ref() });
                let Some(mut work) = queues.and_then(|queues| queues.work.try_lock()) else {
                    return false;
                };
                // Nor does one that draws on an SRQ have a receive to complete.
                let Some(id) = work.qp.complete(wc) else {
                    return false;
                };
                // SAFETY: the caller's promise.
                unsafe { describe(place, id, wc, work.is_ethernet) };
                true
            },
        )
    }

    /// # Safety
    ///
    /// As for [`take`](Self::take).
    #[cold]
    unsafe fn take_backlog(&mut self, list: *mut ibv_wc, room: usize) -> usize {
        let count = room.min(self.backlog.len());
        self.reported = self.reported.saturating_sub(count);
        for (index, wc) in self.backlog.drain(..count).enumerate() {
            // SAFETY: the caller's promise.
            unsafe { list.add(index).write(wc) };
        }
        // SAFETY: likewise.
        count + unsafe { self.take(list.add(count), room - count) }
    }
}

/// # Safety
///
/// `place` is writable.
#[inline(always)]
unsafe fn describe(place: *mut ibv_wc, wr_id: u64, wc: &Wc, is_ethernet: bool) {
    let mut out = ibv_wc {
        wr_id,
        qp_num: wc.qpn.get(),
        byte_len: wc.len,
        ..Default::default()
    };
    match wc.opcode {
        Some(opcode) => out.opcode = opcode_code(opcode),
        None => (out.status, out.vendor_err) = (status_code(wc.status), wc.vendor_syndrome.into()),
    }
    if wc.is_receive {
        let sender = &wc.sender;
        (out.wc_flags, out.imm_data) = match (wc.immediate, wc.invalidated) {
            (Some(data), _) => (IBV_WC_WITH_IMM, data.to_be()),
            (_, Some(key)) => (IBV_WC_WITH_INV, key.get()),
            _ => (0, 0),
        };
        out.wc_flags |= IBV_WC_GRH * u32::from(sender.is_global());
        (out.src_qp, out.dlid_path_bits) = (sender.qpn().get(), sender.path_bits());
        match is_ethernet {
            true => out.sl = sender.priority(),
            false => (out.slid, out.sl) = (sender.lid().get(), sender.service_level()),
        }
    }
    // SAFETY: the caller's promise.
    unsafe { place.write(out) };
}

#[inline(always)]
fn opcode_code(opcode: CompletionOpcode) -> u32 {
    use CompletionOpcode::*;
    match opcode {
        Receive => IBV_WC_RECV,
        ReceiveWrite => IBV_WC_RECV_RDMA_WITH_IMM,
        Write => IBV_WC_RDMA_WRITE,
        Read => IBV_WC_RDMA_READ,
        CompareSwap => IBV_WC_COMP_SWAP,
        FetchAdd => IBV_WC_FETCH_ADD,
        Bind => IBV_WC_BIND_MW,
        Invalidate => IBV_WC_LOCAL_INV,
        _ => IBV_WC_SEND,
    }
}

#[cold]
fn status_code(status: Result<(), Failure>) -> u32 {
    use Failure::*;
    match status {
        Ok(()) => IBV_WC_SUCCESS,
        Err(LocalLength) => IBV_WC_LOC_LEN_ERR,
        Err(LocalOperation) => IBV_WC_LOC_QP_OP_ERR,
        Err(LocalProtection) => IBV_WC_LOC_PROT_ERR,
        Err(Flushed) => IBV_WC_WR_FLUSH_ERR,
        Err(Bind) => IBV_WC_MW_BIND_ERR,
        Err(BadResponse) => IBV_WC_BAD_RESP_ERR,
        Err(LocalAccess) => IBV_WC_LOC_ACCESS_ERR,
        Err(RemoteInvalidRequest) => IBV_WC_REM_INV_REQ_ERR,
        Err(RemoteAccess) => IBV_WC_REM_ACCESS_ERR,
        Err(RemoteOperation) => IBV_WC_REM_OP_ERR,
        Err(RetriesExceeded) => IBV_WC_RETRY_EXC_ERR,
        Err(ReceiverNotReady) => IBV_WC_RNR_RETRY_EXC_ERR,
        Err(RemoteAborted) => IBV_WC_REM_ABORT_ERR,
        Err(_) => IBV_WC_GENERAL_ERR,
    }
}

pub unsafe extern "C" fn ibv_poll_cq(cq: *mut ibv_cq, room: c_int, list: *mut ibv_wc) -> c_int {
    // SAFETY: the program's promise. Only the last call can panic.
    unsafe {
        let first = match Object::<Cq>::at(cq.cast()).poller.try_lock() {
            Some(mut poller) if room > 0 && !poller.has_backlog() => poller.take_plain(list),
            _ => Some(false),
        };
        match first {
            Some(true) if room == 1 => 1,
            Some(is_taken) => poll_any(cq, room, list, is_taken.into()),
            // A stale "empty" would let the program see a disconnection before earlier completions.
            None if sys::idle() => poll_any(cq, room, list, 0),
            None => 0,
        }
    }
}

/// Goes on with a poll that has found `count` completions.
///
/// # Safety
///
/// The arguments are those of `ibv_poll_cq`.
#[inline(never)]
unsafe extern "C" fn poll_any(
    cq: *mut ibv_cq,
    room: c_int,
    list: *mut ibv_wc,
    count: c_int,
) -> c_int {
    // SAFETY: the caller's promise.
    let polled = sys::contain(|| unsafe {
        let mut poller = Object::<Cq>::at(cq.cast()).poller.lock();
        let (rest, room) = (list.add(count as usize), (room - count).max(0) as usize);
        Ok(match poller.has_backlog() {
            true => poller.take_backlog(rest, room),
            false => poller.take(rest, room),
        })
    });
    polled.map_or_else(
        |error| -call::fail("ibv_poll_cq", error),
        |more| count + more as c_int,
    )
}
