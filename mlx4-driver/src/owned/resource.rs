//! What a resource holds of its device and its platform.

use core::any::{Any, TypeId};
use core::mem::ManuallyDrop;
use core::ptr::NonNull;

use bareverbs_hal::{DmaBlock, Pinned, Platform, TableMemory};

use super::TableBox;
use crate::error::refuse;
use crate::icm::MttRange;
use crate::{CqNumber, Qpn, Refused, ResourceKind, SrqNumber};

/// Something that holds numbers or DMA memory of a device. Its plain `Drop` leaks them.
///
/// They are freed once every command queued before it was dropped has ended and the card has given
/// up its object, or else once the card has stopped.
pub(crate) trait Resource: Send + Sized + 'static {
    /// The number of its object.
    fn number(&self) -> Option<Number> {
        None
    }

    /// Its MTT entries and its memory.
    fn into_memory(self) -> (Option<MttRange>, DmaMemory) {
        (None, DmaMemory::None)
    }
}

/// A place in one of the card's tables. By itself it is a resource that has no context: a PD, an
/// XRC domain or a UAR.
#[derive(Clone, Copy)]
pub(crate) struct Number(pub(crate) ResourceKind, pub(crate) u32);

impl Number {
    pub(crate) fn qp(number: Qpn) -> Self {
        Self(ResourceKind::QueuePair, number.get())
    }

    pub(crate) fn cq(number: CqNumber) -> Self {
        Self(ResourceKind::CompletionQueue, number.get())
    }

    pub(crate) fn srq(number: SrqNumber) -> Self {
        Self(ResourceKind::SharedReceiveQueue, number.get())
    }
}

impl Resource for Number {
    fn number(&self) -> Option<Number> {
        Some(*self)
    }
}

/// All that is left of a resource.
pub(crate) struct Holdings {
    pub(crate) number: Option<Number>,
    pub(crate) mtt: Option<MttRange>,
    pub(crate) memory: DmaMemory,
}

impl Holdings {
    pub(crate) fn of(resource: impl Resource) -> Self {
        let number = resource.number();
        let (mtt, memory) = resource.into_memory();
        Self {
            number,
            mtt,
            memory,
        }
    }
}

/// Memory that no handle and no object of the card refers to any more.
pub(crate) enum DmaMemory {
    None,
    Allocated(DmaBlock),
    Pinned(Pinned, Option<Owner>),
}

/// The part of a platform that outlives its device.
pub(crate) trait FreeMemory: Send {
    /// Fails if the memory stays pinned, and then leaks its owner.
    fn free_memory(&mut self, memory: DmaMemory) -> Result<(), bareverbs_hal::Error>;
}

impl<P: Platform> FreeMemory for P {
    fn free_memory(&mut self, memory: DmaMemory) -> Result<(), bareverbs_hal::Error> {
        match memory {
            DmaMemory::None => {}
            // SAFETY: the card and the program have let go of it, and it is from this platform.
            DmaMemory::Allocated(block) => unsafe { self.free(block) },
            DmaMemory::Pinned(pinned, owner) => {
                // SAFETY: likewise.
                unsafe { self.unpin(&pinned) }?;
                drop(owner.map(|owner| ManuallyDrop::into_inner(owner.0)));
            }
        }
        Ok(())
    }
}

/// The program's own value behind adopted memory: a static, a `Box`, a mapping.
///
/// It rests in table memory while its bytes are lent out, so the borrow that produced them simply
/// goes on. Dropping this leaks the value, since the bytes may still be pinned.
pub(crate) struct Owner(ManuallyDrop<TableBox<dyn Any + Send>>, TypeId);

// SAFETY: a shared owner offers no way to its value.
unsafe impl Sync for Owner {}

impl Owner {
    /// Puts `value` to rest, and has `borrow` find its bytes there.
    pub(crate) fn new<M: Send + 'static>(
        memory: &mut dyn TableMemory,
        value: M,
        borrow: fn(&mut M) -> NonNull<[u8]>,
    ) -> Result<(Self, NonNull<[u8]>), Refused<M>> {
        let mut owner = match TableBox::new(memory, || None::<M>) {
            Ok(place) => Self(
                ManuallyDrop::new(place.map(|place| place as _)),
                TypeId::of::<M>(),
            ),
            Err(error) => return refuse(error, value),
        };
        let place = owner.place().expect("it was made for an `M`");
        let bytes = borrow(place.insert(value));
        Ok((owner, bytes))
    }

    fn place<M: 'static>(&mut self) -> Option<&mut Option<M>> {
        self.0.downcast_mut()
    }

    /// It does not ask the value, since any borrow of that would end the one of its bytes.
    pub(crate) fn holds<M: 'static>(&self) -> bool {
        self.1 == TypeId::of::<M>()
    }

    /// The value, which must be an `M`, once its bytes are used no more.
    pub(crate) fn into_inner<M: 'static>(mut self) -> M {
        let value = self.place().and_then(Option::take);
        drop(ManuallyDrop::into_inner(self.0));
        value.expect("it holds an `M`")
    }
}
