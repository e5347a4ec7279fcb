//! The program's own value behind adopted memory: a static, a `Box`, a mapping.

use core::any::TypeId;
use core::ptr::NonNull;

use bareverbs_hal::{Shared, TableMemory};

use super::Refused;
use super::error::refuse;

/// A value of any type, at rest in table memory while its bytes are lent out.
///
/// Nothing touches the value meanwhile, so the borrow that produced the bytes simply goes on.
/// Dropping this leaks the value, since the bytes may still be pinned.
pub(super) struct Owner {
    value: NonNull<()>,
    type_id: TypeId,
    destroy: unsafe fn(NonNull<()>),
}

// SAFETY: the value is `Send`.
unsafe impl Send for Owner {}
// SAFETY: a shared owner offers no way to its value.
unsafe impl Sync for Owner {}

impl Owner {
    /// Puts `value` to rest, and has `borrow` find its bytes there.
    pub(super) fn new<M: Send + 'static>(
        memory: &mut dyn TableMemory,
        value: M,
        borrow: fn(&mut M) -> NonNull<[u8]>,
    ) -> Result<(Self, NonNull<[u8]>), Refused<M>> {
        /// # Safety
        ///
        /// `value` is a `Shared<Option<M>>` that nothing else turns back.
        unsafe fn destroy<M>(value: NonNull<()>) {
            // SAFETY: the caller's promise.
            drop(unsafe { Shared::<Option<M>>::from_raw(value.cast()) });
        }
        let mut place = match Shared::new(memory, || None::<M>) {
            Ok(place) => Shared::into_raw(place),
            Err(error) => return refuse(error, value),
        };
        // SAFETY: the allocation is new, and no clone of it exists.
        let bytes = borrow(unsafe { place.as_mut() }.insert(value));
        Ok((
            Self {
                value: place.cast(),
                type_id: TypeId::of::<M>(),
                destroy: destroy::<M>,
            },
            bytes,
        ))
    }

    pub(super) fn holds<M: 'static>(&self) -> bool {
        self.type_id == TypeId::of::<M>()
    }

    /// # Safety
    ///
    /// The bytes are used no more.
    pub(super) unsafe fn destroy(self) {
        // SAFETY: `new` paired the pointer with this function, and `self` is consumed.
        unsafe { (self.destroy)(self.value) }
    }

    /// # Safety
    ///
    /// This [holds](Self::holds) an `M`, whose bytes are used no more.
    pub(super) unsafe fn into_inner<M>(self) -> M {
        // SAFETY: the caller's promise; `new` filled the place, and only this empties it.
        unsafe {
            let value = self
                .value
                .cast::<Option<M>>()
                .as_mut()
                .take()
                .unwrap_unchecked();
            self.destroy();
            value
        }
    }
}
