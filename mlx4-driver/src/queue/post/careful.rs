//! The post that handles anything. There is one copy of it for all types of request.

use core::mem::ManuallyDrop;

use bareverbs_hal::{Bus, Platform};

use super::{Posted, Telling, refuse};
use crate::error::Verbs;
use crate::queue::handle::Handle;
use crate::queue::operation::Operation;
use crate::queue::payload::Data;
use crate::queue::request::Header;
use crate::queue::ring::wqe::{Entry, Flags};
use crate::queue::ring::{Pocket, fill};
use crate::queue::set::{Pair, Recent};
use crate::queue::{PostError, Qp, QueueSet, Request};

/// The parts of a post that are alike for every type of request.
struct Envelope {
    handle: Handle,
    id: u64,
    header: Header,
    verbs: Verbs,
    telling: Telling,
}

/// The rest.
trait Body<B> {
    fn check(&self, pair: &Pair, recent: &mut Recent) -> Result<(), PostError>;

    /// Gives up the payload, and returns the length of the entry.
    ///
    /// # Safety
    ///
    /// It passed `check` for the entry's queue pair, and its payload is not used again.
    unsafe fn fill(&mut self, entry: Entry<'_, B>, pocket: Pocket<'_>, bus: &B) -> usize;
}

impl<B: Bus, O: Operation, D: Data> Body<B> for (O, ManuallyDrop<D>) {
    fn check(&self, pair: &Pair, recent: &mut Recent) -> Result<(), PostError> {
        pair.check(&self.0, &*self.1, recent)
    }

    unsafe fn fill(&mut self, entry: Entry<'_, B>, pocket: Pocket<'_>, bus: &B) -> usize {
        // SAFETY: the caller's promise.
        unsafe {
            let bytes = fill(&self.0, &mut *self.1, entry, bus);
            ManuallyDrop::take(&mut self.1).keep(pocket);
            bytes
        }
    }
}

impl<P: Platform> QueueSet<P> {
    /// Every unusual case ends up in this one call, so that the usual one saves few registers. It
    /// works on a copy, which keeps the caller's request out of memory.
    ///
    /// # Safety
    ///
    /// As for [`post_raw`](Self::post_raw).
    #[inline(always)]
    pub(super) unsafe fn post_carefully<O: Operation, D: Data>(
        &mut self,
        handle: Handle,
        request: Request<O, D>,
        telling: Telling,
    ) -> Posted<D> {
        let envelope = Envelope {
            handle,
            id: request.id,
            header: request.header,
            verbs: request.verbs,
            telling,
        };
        let mut body = (request.operation, ManuallyDrop::new(request.data));
        // SAFETY: the caller's promise.
        match unsafe { self.post_marked(&envelope, &mut body) } {
            Ok(()) => Ok(()),
            Err(error) => refuse(error, ManuallyDrop::into_inner(body.1)),
        }
    }

    /// # Safety
    ///
    /// As for [`post_any`](Self::post_any).
    #[cold]
    #[inline(never)]
    unsafe fn post_marked(
        &mut self,
        envelope: &Envelope,
        body: &mut dyn Body<P::Bus>,
    ) -> Result<(), PostError> {
        self.signals.posting.begin_in(envelope.handle);
        // SAFETY: the caller's promise.
        let posted = unsafe { self.post_any(envelope, body) };
        if envelope.telling != Telling::Later {
            self.signals.posting.end();
        }
        posted
    }

    /// Faults of the request come before a full queue, so that only `Full` invites a retry.
    ///
    /// # Safety
    ///
    /// The payload's memory is the card's to use. After a success `body` has no payload.
    unsafe fn post_any(
        &mut self,
        envelope: &Envelope,
        body: &mut dyn Body<P::Bus>,
    ) -> Result<(), PostError> {
        self.listen();
        let (pair, bus) = (self.queues.pairs.get_mut(envelope.handle), &self.bus);
        let pair = pair.ok_or(PostError::StaleHandle)?;
        if pair.unsupported.meets(envelope.verbs) {
            let verb = pair.unsupported.first_shared(envelope.verbs);
            return Err(PostError::Unsupported(verb));
        }
        if pair.forbidden.meets(envelope.verbs) {
            return Err(PostError::NoReadDepth);
        }
        body.check(pair, &mut self.recent)?;
        let (mut header, mut is_alone) = (envelope.header, false);
        if !pair.send.has_run(pair.send.head) {
            pair.refusal(self.stopped).map_or(Ok(()), Err)?;
            let signal = &self.signals.queues[Qp(pair.handle).place() as usize];
            let returned = signal.loan.take_back();
            if returned.probes != 0 {
                pair.send.skip(returned.probes);
                self.recent = Recent::NONE;
                // The probes may have taken the turns at which a request is signalled anyway.
                if pair.send.outstanding() != 0 {
                    header.flags |= Flags::SIGNALLED;
                }
            }
            is_alone = returned.is_writing;
            if is_alone && !pair.send.has_room_beside_probe() || !pair.send.extend(bus) {
                return Err(PostError::Full);
            }
        }
        let (place, header) = (pair.send.next_place(), &header);
        pair.send.claim(place);
        if is_alone {
            pair.send.end_run();
        }
        // SAFETY: just checked, and the caller's promise.
        unsafe {
            let (entry, pocket) = pair.send.begin(place, envelope.id, header, bus);
            let written = place.written(header, body.fill(entry, pocket, bus));
            pair.announce(&written, envelope.telling, &mut self.doorbells, bus);
        }
        Ok(())
    }
}
