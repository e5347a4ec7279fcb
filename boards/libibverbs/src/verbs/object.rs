//! What every object has: C's structure first, then our own part.
//!
//! The device's table holds one reference for the program, and each object that depends on it
//! another. So it is busy exactly while it has more than one.

use alloc::sync::{Arc, Weak};
use core::cell::UnsafeCell;
use core::ops::Deref;
use core::sync::atomic::AtomicI32;
use core::sync::atomic::Ordering::{AcqRel, Acquire};
use core::time::Duration;

use super::Context;
use crate::abi::EBUSY;
use crate::device::{Core, Locked};
use crate::error::{Result, ensure};
use crate::{call, sys};

pub(crate) trait Kind: Sized + 'static {
    /// What C sees of it.
    type C;

    /// Takes it from the card. A failure leaves it to the program.
    fn release(_object: &Object<Self>, _core: &mut Core) -> Result<()> {
        Ok(())
    }

    /// Undoes what would make [`release`](Self::release) refuse, as its context is closing.
    fn abandon(&self) {}
}

#[repr(C)]
pub(crate) struct Object<T: Kind> {
    c: UnsafeCell<T::C>,
    own: T,
    pub(super) context: Arc<Context>,
    serial: u64,
    /// Its events that are queued, or that the program has not acknowledged.
    owed: AtomicI32,
}

// SAFETY: C's part is shared as the original's is, and what changes of ours is behind locks.
unsafe impl<T: Kind> Send for Object<T> {}
// SAFETY: as above.
unsafe impl<T: Kind> Sync for Object<T> {}

/// The serial of an object that went with its context. Programs destroy such objects afterwards, and
/// get away with it, so the memory stays until then.
const ORPHAN: u64 = 0;

impl<T: Kind> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: it is writable. Being dropped, it would not otherwise count as read again.
        unsafe { (&raw mut self.serial).write_volatile(ORPHAN) };
    }
}

impl<T: Kind> Deref for Object<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.own
    }
}

impl<T: Kind> Object<T> {
    /// Gives the program an object. `c` is told its handle.
    pub(super) fn create(
        core: &mut Core,
        context: &Arc<Context>,
        own: T,
        c: impl FnOnce(u32) -> T::C,
    ) -> Arc<Self> {
        core.verbs.made += 1;
        let serial = core.verbs.made;
        let object = Arc::new(Self {
            c: UnsafeCell::new(c(serial as u32)),
            own,
            context: context.clone(),
            serial,
            owed: AtomicI32::new(0),
        });
        core.verbs.objects.insert(serial, object.clone());
        object
    }

    pub(super) fn c(&self) -> *mut T::C {
        self.c.get()
    }

    /// The pointer by which the program knows it.
    pub(super) fn handle(self: &Arc<Self>) -> *mut T::C {
        Arc::as_ptr(self).cast_mut().cast()
    }

    /// # Safety
    ///
    /// `handle` is that of an object which outlives the result.
    #[inline]
    pub(super) unsafe fn at<'a>(handle: *mut T::C) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*handle.cast() }
    }

    /// # Safety
    ///
    /// As for [`at`](Self::at), but `handle` may be null.
    #[inline]
    pub(super) unsafe fn get<'a>(handle: *mut T::C) -> Result<&'a Self> {
        // SAFETY: the caller's promise.
        unsafe { call::input(handle.cast()) }
    }

    /// Keeps it busy for a new object of `context`.
    ///
    /// # Safety
    ///
    /// As for [`get`](Self::get).
    pub(super) unsafe fn share(handle: *mut T::C, context: &Context) -> Result<Arc<Self>> {
        // SAFETY: the caller's promise; each handle is an `Arc`'s.
        unsafe {
            context.ensure_is(&Self::get(handle)?.context)?;
            Arc::increment_strong_count(handle.cast::<Self>());
            Ok(Arc::from_raw(handle.cast()))
        }
    }

    /// As [`share`](Self::share), for one that need not be given.
    pub(super) unsafe fn share_any(
        handle: *mut T::C,
        context: &Context,
    ) -> Result<Option<Arc<Self>>> {
        // SAFETY: the caller's promise.
        (!handle.is_null())
            .then(|| unsafe { Self::share(handle, context) })
            .transpose()
    }

    pub(super) fn lock_device(&self) -> Result<Locked<'static>> {
        self.context.device.lock()
    }

    /// Counts events that are queued for the program, or with a minus ones that it is done with.
    pub(super) fn owe(&self, events: i32) {
        self.owed.fetch_add(events, AcqRel);
    }

    /// Destroys it, once the program has acknowledged each event that it has taken.
    ///
    /// # Safety
    ///
    /// As for [`get`](Self::get).
    pub(super) unsafe fn destroy(handle: *mut T::C) -> Result<()> {
        // SAFETY: the caller's promise. What is left of an orphan is held by one weak reference.
        let object = unsafe {
            let own = handle.cast::<Self>();
            if !own.is_null() && (&raw const (*own).serial).read() == ORPHAN {
                drop(Weak::from_raw(own));
                return Ok(());
            }
            Self::get(handle)?
        };
        let Ok(mut core) = object.lock_device() else {
            // A child's copy stands for nothing.
            return Ok(());
        };
        let entry = core.verbs.objects.get(&object.serial);
        let is_free = entry.is_some_and(|entry| Arc::strong_count(entry) == 1);
        ensure(is_free, EBUSY, "other objects still use it")?;
        T::release(object, &mut core)?;
        let last = core.verbs.objects.remove(&object.serial);
        let queued = (object.context.events).withdraw(|event| event.element == handle.cast());
        object.owe(-(queued.len() as i32));
        drop(core);
        while object.owed.load(Acquire) > 0 {
            sys::pause(Duration::from_millis(1));
        }
        // What it held is let go under the lock, so that counts of references are steady there.
        let _core = object.lock_device();
        drop(last);
        Ok(())
    }
}

/// An object of any kind.
pub(super) trait Live: core::any::Any + Send + Sync {
    fn is_of(&self, context: &Context) -> bool;
    fn abandon(&self, core: &mut Core) -> Result<()>;
}

impl<T: Kind> Live for Object<T> {
    fn is_of(&self, context: &Context) -> bool {
        context.ensure_is(&self.context).is_ok()
    }

    fn abandon(&self, core: &mut Core) -> Result<()> {
        self.own.abandon();
        T::release(self, core)
    }
}
