//! Handing out numbers and resources, and freeing them once the card has let go.

use bareverbs_hal::{OutOfTableMemory, Platform};
use zerocopy::IntoBytes;

use super::{Hca, Operation, OperationQueue, Pending, Then};
use crate::icm::MttRange;
use crate::owned::{DmaMemory, Dropped, FreeMemory, Holdings, Number, Owned, Resource};
use crate::{CqNumber, Error, Event, Qpn, ResourceKind, SrqNumber};

/// With the bit between these and the XRC one clear, no number is the multicast one.
const QPN_TAG_BITS: u32 = (1 << 22) - 1;
const FREES_AT_ONCE: usize = 4;

impl<P: Platform> Hca<P> {
    /// Takes a number of a kind from [`ResourceKind::QueuePair`] to
    /// [`ResourceKind::InterruptVector`], whose context memory is mapped.
    ///
    /// A queue pair's number has random upper bits, so that a peer does not take it for one from
    /// before a restart. A memory key's has too: it is the MPT's key field, and the key on the wire
    /// is that rotated left by 8.
    pub(crate) fn allocate_number(&mut self, kind: ResourceKind) -> Result<u32, Error> {
        self.ensure_running()?;
        let mut random = [0u32; 2];
        if matches!(kind, ResourceKind::QueuePair | ResourceKind::MemoryKey) {
            self.platform.fill_entropy(random.as_mut_bytes())?;
        }
        let numbers = self.tables.numbers_mut(kind);
        match kind {
            ResourceKind::QueuePair => numbers.allocate(QPN_TAG_BITS, random[0]),
            ResourceKind::MemoryKey => numbers.allocate_key(random),
            _ => numbers.allocate(0, 0),
        }
    }

    pub(crate) fn own_number(&mut self, kind: ResourceKind) -> Result<Owned<Number>, Error> {
        let number = self.allocate_number(kind)?;
        Ok(self.own(Number(kind, number))?)
    }

    pub(crate) fn allocate_mtt(&mut self, entries: u32) -> Result<MttRange, Error> {
        self.ensure_running()?;
        self.tables.mtt.allocate(entries)
    }

    /// Puts `resource` behind a handle. The card must not know of it yet, because it is freed at
    /// once if there is no table memory.
    pub(crate) fn own<T: Resource>(&mut self, resource: T) -> Result<Owned<T>, OutOfTableMemory> {
        let mut resource = Some(resource);
        let take = || resource.take().expect("it is taken once");
        let owned = Owned::new(&mut *self.platform, &self.home, take);
        match resource {
            Some(resource) => _ = self.free(Holdings::of(resource)),
            None => self.resources += 1,
        }
        owned
    }

    /// Frees what the card does not hold. An error is of memory that stays pinned, and is also an event.
    pub(crate) fn free(&mut self, holdings: Holdings) -> Result<(), Error> {
        let freed = self.platform.free_memory(holdings.memory);
        if let Some(range) = holdings.mtt {
            self.tables.mtt.free(range);
        }
        if let Some(Number(kind, number)) = holdings.number {
            match kind {
                ResourceKind::QueuePair => self.forget_qp(Qpn::new(number)),
                ResourceKind::CompletionQueue => {
                    self.cq_entry(CqNumber::new(number)).map(Option::take);
                }
                ResourceKind::SharedReceiveQueue => {
                    self.srq_entry(SrqNumber::new(number)).map(Option::take);
                }
                _ => {}
            }
            self.tables.numbers_mut(kind).free(number);
        }
        Ok(freed.inspect_err(|_| self.tables.report(Event::StillPinned))?)
    }

    pub(super) fn free_dropped(&mut self, dropped: Dropped) -> Result<(), Error> {
        self.resources -= 1;
        self.free(dropped.into_holdings())
    }

    /// Destroys a resource now rather than at a later poll, and tells when it has been freed.
    /// `handle` is its only one.
    pub(crate) fn destroy<T>(
        &mut self,
        handle: Owned<T>,
    ) -> Result<Pending<()>, (Error, Owned<T>)> {
        if *handle.home() != self.home {
            return Err((Error::WrongDevice, handle));
        }
        let in_use = |handle| (Error::Invalid("the object is still in use"), handle);
        if self.card_is_live
            && let Err(error) = self.batch(1)
        {
            return Err((error, handle));
        }
        let dropped = handle.into_dropped().map_err(in_use)?;
        Ok(match self.card_is_live {
            true => self.queue_destruction(dropped).end_batch(),
            false => Pending::ended(self.free_dropped(dropped)),
        })
    }

    /// A resource whose last handle is gone, and whose destruction has not begun.
    fn next_dropped(&mut self) -> Option<Dropped> {
        self.dropped.pop().or_else(|| {
            self.dropped = self.home.take_dropped();
            self.dropped.pop()
        })
    }

    /// Queues the destruction of dropped resources, behind every operation that may use them. Says
    /// whether it has done its share, and may have more to do.
    ///
    /// It leaves a slot free, so that a subnet manager is answered while thousands are destroyed.
    #[inline(never)] // As for `collect_events`.
    pub(super) fn queue_dropped(&mut self) -> bool {
        let mut freed = 0;
        while freed < FREES_AT_ONCE
            && let spare = usize::from(!self.tables.operations.is_empty())
            && self.tables.operations.reserve(1 + spare).is_ok()
            && let Some(dropped) = self.next_dropped()
        {
            // Nobody waits for the outcome.
            if dropped
                .number()
                .is_some_and(|number| self.is_finished_with(number))
            {
                (_, freed) = (self.free_dropped(dropped), freed + 1);
            } else {
                self.queue_destruction(dropped).end_unclaimed_batch();
            }
        }
        freed == FREES_AT_ONCE
    }

    /// Whether neither the card nor a queued operation can have a use for a dropped object.
    fn is_finished_with(&mut self, object @ Number(kind, number): Number) -> bool {
        match kind {
            // It has no context, and whatever an operation is for holds its domain.
            ResourceKind::ProtectionDomain => true,
            ResourceKind::QueuePair => {
                let record = self.record_at(Qpn::new(number));
                record.is_some_and(|record| record.destroyed && self.is_settled(record))
                    && !self.tables.is_on_card(object)
            }
            _ => false,
        }
    }

    /// The queue has room.
    fn queue_destruction(&mut self, dropped: Dropped) -> &mut OperationQueue {
        let number = dropped.number();
        if let Some(Number(ResourceKind::MemoryKey, key)) = number {
            self.withdraw_key(key);
        }
        let operations = &mut self.tables.operations;
        let operation = number.map_or(Operation::Nothing, Operation::TakeBack);
        operations.push(operation, Then::Free(dropped));
        operations
    }

    /// Ends the operation whose turn it is, if it is to free what the card does not hold.
    pub(crate) fn free_unheld(&mut self) -> bool {
        let operation = self
            .tables
            .operations
            .head()
            .filter(|slot| matches!(slot.then, Then::Free(_)));
        let is_unheld = match operation.map(|slot| &slot.operation) {
            Some(&Operation::TakeBack(number)) => {
                !self.tables.is_on_card(number) && self.child_on_card(number).is_none()
            }
            other => other.is_some(),
        };
        if is_unheld {
            self.end_operation(Ok(()));
        }
        is_unheld
    }

    /// Frees one dropped resource if the card holds nothing, and says whether there was one.
    pub(crate) fn free_one_dropped(&mut self) -> bool {
        if self.card_is_live {
            return false;
        }
        let dropped = self.stuck.pop().or_else(|| self.next_dropped());
        dropped.map(|dropped| self.free_dropped(dropped)).is_some()
    }

    /// Frees what the card held, now that it has been shut down or reset. Memory that it has been
    /// told of is freed only here, or after it has given the object up.
    pub(crate) fn card_has_stopped(&mut self) {
        self.card_is_live = false;
        self.tables.clear_card();
        self.home.keys().withdraw_all();
        self.tables.queues.card_stopped();
        self.close_ports();
        let icm = &mut self.icm;
        for block in [
            &mut icm.contexts,
            &mut icm.auxiliary,
            &mut icm.firmware_area,
        ] {
            _ = (self.platform)
                .free_memory(block.take().map_or(DmaMemory::None, DmaMemory::Allocated));
        }
        while self.free_one_dropped() {}
    }
}
