//! Counted handles on what a device has handed out. The last may be dropped on any core.
//!
//! That lists the resource with its device's [`Home`], and the next poll destroys it. One that
//! outlives its device is destroyed as it is dropped.

mod boxed;
mod home;
mod keys;
mod list;
mod resource;
mod sleeper;

use core::mem::ManuallyDrop;
use core::ops::Deref;
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use core::sync::atomic::{self, AtomicPtr, AtomicUsize};

use bareverbs_hal::{OutOfTableMemory, Shared, TableMemory};

pub(crate) use self::boxed::{Room, TableBox};
pub(crate) use self::home::Home;
pub(crate) use self::list::DroppedList;
pub(crate) use self::resource::{DmaMemory, FreeMemory, Holdings, Number, Owner, Resource};

/// A count this high can only come from leaked clones, so the resource leaks too.
const LEAKED: usize = usize::MAX / 2;

struct Header {
    handles: AtomicUsize,
    home: Home,
    /// The next of a [`DroppedList`].
    next: AtomicPtr<Header>,
    kind: &'static Kind,
}

/// What depends on the resource's type.
struct Kind {
    number: fn(&Dropped) -> Option<Number>,
    take: fn(Dropped) -> Holdings,
}

#[repr(C)]
struct Node<T> {
    header: Header,
    value: ManuallyDrop<T>,
}

/// A counted handle on a [`Resource`].
pub(crate) struct Owned<T>(NonNull<Node<T>>);

// SAFETY: as for `Arc`: any handle can read the value, and any core may be the one to drop it.
unsafe impl<T: Send + Sync> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for Owned<T> {}

impl<T: Resource> Owned<T> {
    const KIND: Kind = Kind {
        number: |dropped| {
            // SAFETY: the header starts this `Node<T>`, which lives until it is taken.
            let node = unsafe { dropped.0.cast::<Node<T>>().as_ref() };
            node.value.number()
        },
        take: |dropped| {
            // SAFETY: likewise, and `dropped` was the only way to it. The node never drops
            // its value, so that is read out once.
            Holdings::of(unsafe {
                ptr::read::<T>(&*Shared::<Node<T>>::from_raw(dropped.0.cast()).value)
            })
        },
    };

    /// Allocates room, and only then takes the resource.
    pub(crate) fn new(
        memory: &mut dyn TableMemory,
        home: &Home,
        resource: impl FnOnce() -> T,
    ) -> Result<Self, OutOfTableMemory> {
        let node = Shared::new(memory, || Node {
            header: Header {
                handles: AtomicUsize::new(1),
                home: home.clone(),
                next: AtomicPtr::default(),
                kind: &Self::KIND,
            },
            value: ManuallyDrop::new(resource()),
        })?;
        Ok(Self(Shared::into_raw(node)))
    }

    /// Another handle, which only keeps the resource alive.
    pub(crate) fn keep_alive(&self) -> Owned<()> {
        Owned(ManuallyDrop::new(self.clone()).0.cast())
    }
}

impl<T> Owned<T> {
    /// The table memory that one resource takes.
    pub(crate) const BYTES: usize = Shared::<Node<T>>::BYTES;

    fn node(&self) -> &Node<T> {
        // SAFETY: the node lives until the last handle is dropped.
        unsafe { self.0.as_ref() }
    }

    /// The device that the resource belongs to.
    pub(crate) fn home(&self) -> &Home {
        &self.node().header.home
    }

    /// Whether this is the only handle. If so, all that the others did is visible.
    pub(crate) fn is_unique(&self) -> bool {
        self.node().header.handles.load(Acquire) == 1
    }

    /// The resource, if this is the only handle.
    pub(crate) fn get_mut(&mut self) -> Option<&mut T> {
        // SAFETY: the only handle is borrowed exclusively.
        self.is_unique()
            .then(|| unsafe { &mut *(*self.0.as_ptr()).value })
    }

    /// Drops the only handle without listing the resource.
    pub(crate) fn into_dropped(self) -> Result<Dropped, Self> {
        match self.is_unique() {
            true => Ok(Dropped(ManuallyDrop::new(self).0.cast())),
            false => Err(self),
        }
    }
}

impl<T> Deref for Owned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.node().value
    }
}

impl<T> Clone for Owned<T> {
    fn clone(&self) -> Self {
        let handles = &self.node().header.handles;
        if handles.fetch_add(1, Relaxed) >= LEAKED {
            handles.store(LEAKED + LEAKED / 2, Relaxed);
        }
        Self(self.0)
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.node().header.handles.fetch_sub(1, AcqRel) == 1 {
            Dropped(self.0.cast()).send_home();
        }
    }
}

/// A resource whose last handle is gone. Dropping this leaks it.
pub(crate) struct Dropped(NonNull<Header>);

// SAFETY: it is the only way to a `Resource`, which is `Send`.
unsafe impl Send for Dropped {}

impl Dropped {
    fn header(&self) -> &Header {
        // SAFETY: the node lives until `into_holdings` consumes this.
        unsafe { self.0.as_ref() }
    }

    #[cold]
    fn send_home(self) {
        // Once it is on the list the node, and its hold on the home, can go at any moment.
        self.header().home.clone().receive(self);
    }

    pub(crate) fn number(&self) -> Option<Number> {
        (self.header().kind.number)(self)
    }

    /// The card must have given up its object, since the handles that it holds are dropped.
    pub(crate) fn into_holdings(self) -> Holdings {
        (self.header().kind.take)(self)
    }
}
