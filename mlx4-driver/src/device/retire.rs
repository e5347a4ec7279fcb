//! Resources that may be dropped on any core, and are destroyed by the device's next poll.
//!
//! One that outlives its device is destroyed as it is dropped, through the platform that the
//! device left with its [`Home`].

use core::cell::UnsafeCell;
use core::mem::ManuallyDrop;
use core::ops::Deref;
use core::ptr::{self, NonNull};
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use bareverbs_hal::{OutOfTableMemory, Platform, Shared};

use super::Home;
use crate::command::{Command, Opcode, Purpose};
use crate::{Device, Error, Event, Pending};

/// A count this high can only come from leaked clones, so the resource leaks too.
const LEAKED: usize = usize::MAX / 2;

/// Something that holds numbers or DMA memory of a device.
///
/// Its plain `Drop` must leak them.
///
/// It is destroyed once every command queued before it was dropped has ended, and so has its
/// closing command, with success; or else once the card has stopped.
pub(crate) trait Resource<P: Platform>: Send + Sized {
    /// The command, and its subject, that takes the object away from the card. It is skipped if
    /// the card does not hold the object: if its creation failed, say, or the card was reset.
    fn closing(&self) -> Option<(Opcode, u32)> {
        None
    }

    /// Gives its memory back to the platform. This is called once, as its destruction begins.
    fn free_memory(&mut self, platform: &mut P) -> Result<(), Error> {
        let _ = platform;
        Ok(())
    }

    /// Frees its places in the device's tables, unless the device is gone.
    fn release(self, device: &mut Device<P>);
}

/// Where a destroyed resource's memory and numbers go.
#[derive(Clone, Copy)]
pub(super) enum Heir {
    Device(NonNull<()>),
    Platform(NonNull<()>),
    /// The program has taken the platform.
    Nobody,
}

type Destroy = unsafe fn(NonNull<Header>, Heir) -> Result<(), Error>;

pub(super) struct Header {
    handles: AtomicUsize,
    home: Home,
    /// Touched only by whoever holds the resource after its last handle is gone.
    next: UnsafeCell<Option<NonNull<Header>>>,
    closing: unsafe fn(NonNull<Header>) -> Option<(Opcode, u32)>,
    destroy: Destroy,
}

impl Header {
    #[inline(never)]
    fn retain(&self) {
        if self.handles.fetch_add(1, Relaxed) >= LEAKED {
            self.handles.store(LEAKED + LEAKED / 2, Relaxed);
        }
    }
}

#[repr(C)]
struct Node<T> {
    header: Header,
    value: ManuallyDrop<T>,
}

/// A counted handle on a [`Resource`]. Dropping the last one retires it.
pub(crate) struct Owned<T>(NonNull<Node<T>>);

// SAFETY: as for `Arc`: any handle can read the value, and any core may be the one to drop it.
unsafe impl<T: Send + Sync> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// The table memory that one resource takes.
    pub(crate) const BYTES: usize = Shared::<Node<T>>::BYTES;

    #[inline(always)]
    fn node(&self) -> &Node<T> {
        // SAFETY: the node lives until the last handle is dropped.
        unsafe { self.0.as_ref() }
    }

    /// The device that the resource belongs to.
    #[inline(always)]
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
}

impl<T> Deref for Owned<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.node().value
    }
}

impl<T> Clone for Owned<T> {
    #[inline]
    fn clone(&self) -> Self {
        self.node().header.retain();
        Self(self.0)
    }
}

impl<T> Drop for Owned<T> {
    #[inline]
    fn drop(&mut self) {
        if self.node().header.handles.fetch_sub(1, AcqRel) == 1 {
            Retiree(self.0.cast()).send_home();
        }
    }
}

/// A resource whose last handle is gone. Dropping this leaks it.
pub(crate) struct Retiree(NonNull<Header>);

// SAFETY: it is the only way to a `Resource`, which is `Send`.
unsafe impl Send for Retiree {}

impl Retiree {
    fn header(&self) -> &Header {
        // SAFETY: the node lives until `destroy` is called, which consumes the retiree.
        unsafe { self.0.as_ref() }
    }

    /// Puts it before `next`, and gives the head of the list that results.
    pub(super) fn link(&self, next: Option<NonNull<Header>>) -> NonNull<Header> {
        // SAFETY: nobody else can reach the node.
        unsafe { self.header().next.get().write(next) };
        self.0
    }

    #[cold]
    fn send_home(self) {
        // Once it is on the list the node, and its hold on the home, can go at any moment.
        self.header().home.clone().receive(self);
    }

    pub(super) fn closing(&self) -> Option<(Opcode, u32)> {
        // SAFETY: `own` paired the node with this function.
        unsafe { (self.header().closing)(self.0) }
    }

    /// # Safety
    ///
    /// `heir` is of this resource's own device, and exclusive.
    pub(super) unsafe fn destroy(self, heir: Heir) -> Result<(), Error> {
        // SAFETY: `own` paired the node with this function, and `self` is consumed.
        unsafe { (self.header().destroy)(self.0, heir) }
    }

    /// Destroys it. An error is of memory that stays pinned, and is also an event.
    pub(super) fn release<P: Platform>(self, device: &mut Device<P>) -> Result<(), Error> {
        // A retiree of another device, which no caller has, would be for another `P`.
        if self.header().home != device.home {
            return Err(Error::WrongDevice);
        }
        device.resources -= 1;
        // SAFETY: this is the device whose `own` made the node.
        unsafe { self.destroy(Heir::Device(NonNull::from(device).cast())) }
    }
}

/// A stack of retirees.
#[derive(Default)]
pub(super) struct RetireList(pub(super) Option<NonNull<Header>>);

// SAFETY: as for `Retiree`.
unsafe impl Send for RetireList {}

impl RetireList {
    pub(super) fn push(&mut self, retiree: Retiree) {
        self.0 = Some(retiree.link(self.0));
    }

    pub(super) fn pop(&mut self) -> Option<Retiree> {
        let retiree = Retiree(self.0?);
        // SAFETY: nobody else can reach the node.
        self.0 = unsafe { retiree.header().next.get().read() };
        Some(retiree)
    }
}

/// # Safety
///
/// `header` starts a live `Node<T>`.
unsafe fn closing<P: Platform, T: Resource<P>>(header: NonNull<Header>) -> Option<(Opcode, u32)> {
    // SAFETY: the caller's promise.
    unsafe { header.cast::<Node<T>>().as_ref() }.value.closing()
}

/// # Safety
///
/// `header` starts a `Node<T>` from `own` that nothing else refers to, and `heir` is an exclusive
/// `Device<P>` or `P`.
unsafe fn destroy<P: Platform, T: Resource<P>>(
    header: NonNull<Header>,
    heir: Heir,
) -> Result<(), Error> {
    // SAFETY: the caller's promise. The node never drops its value, which is read out once.
    unsafe {
        let mut value = ptr::read::<T>(&*Shared::<Node<T>>::from_raw(header.cast()).value);
        match heir {
            Heir::Device(device) => device.cast::<Device<P>>().as_mut().destroy(value),
            Heir::Platform(platform) => value.free_memory(platform.cast().as_mut()),
            Heir::Nobody => Ok(()),
        }
    }
}

impl<P: Platform> Device<P> {
    /// Frees all of a resource that the card does not hold.
    pub(crate) fn destroy<T: Resource<P>>(&mut self, mut resource: T) -> Result<(), Error> {
        let freed = resource.free_memory(&mut self.platform);
        resource.release(self);
        freed.inspect_err(|_| self.tables.backlog.push(Event::StillPinned))
    }

    /// Puts `resource` behind a handle. The card must not know of it yet, because it is released
    /// at once if there is no table memory.
    pub(crate) fn own<T: Resource<P>>(
        &mut self,
        resource: T,
    ) -> Result<Owned<T>, OutOfTableMemory> {
        self.try_own(resource).map_err(|(error, resource)| {
            let _ = self.destroy(resource);
            error
        })
    }

    /// Destroys a resource now rather than at a later poll, and tells when it has been released.
    /// `handle` is its only one.
    pub(crate) fn retire<T>(&mut self, handle: Owned<T>) -> Result<Pending<()>, (Error, Owned<T>)> {
        let ready = match handle.is_unique() {
            _ if *handle.home() != self.home => Err(Error::WrongDevice),
            true if self.card_holds_nothing() => Ok(()),
            true => self.reserve_commands(1),
            false => Err(Error::Invalid("the object is still in use")),
        };
        if let Err(error) = ready {
            return Err((error, handle));
        }
        let retiree = Retiree(ManuallyDrop::new(handle).0.cast());
        Ok(match self.card_holds_nothing() {
            true => Pending::ended(retiree.release(self)),
            false => self.queue_retiree(retiree),
        })
    }

    /// A resource whose last handle is gone, and whose destruction has not begun.
    pub(super) fn next_dropped(&mut self) -> Option<Retiree> {
        if self.retiring.0.is_none() {
            self.retiring = self.home.take_dropped();
        }
        self.retiring.pop()
    }

    /// Queues the closing command of `retiree`, for which there is room.
    pub(super) fn queue_retiree(&mut self, retiree: Retiree) -> Pending<()> {
        // With no closing command, the slot only marks a place in the queue.
        let (opcode, subject) = retiree.closing().unwrap_or((Opcode::QueryFw, 0));
        if opcode == Opcode::Hw2SwMpt {
            self.withdraw_key(subject);
        }
        let commands = &mut self.tables.commands;
        commands.append(
            &Command::take_back(opcode, subject),
            Purpose::Retire(retiree),
        );
        commands.end_batch()
    }

    /// As [`own`](Self::own), but hands the resource back on failure.
    pub(crate) fn try_own<T: Resource<P>>(
        &mut self,
        resource: T,
    ) -> Result<Owned<T>, (OutOfTableMemory, T)> {
        let resource = ManuallyDrop::new(resource);
        let node = Shared::new(&mut *self.platform, || Node {
            header: Header {
                handles: AtomicUsize::new(1),
                home: self.home.clone(),
                next: UnsafeCell::new(None),
                closing: closing::<P, T>,
                destroy: destroy::<P, T>,
            },
            // SAFETY: this runs only on success, after which `resource` is not touched.
            value: unsafe { ptr::read(&resource) },
        });
        match node {
            Ok(node) => {
                self.resources += 1;
                Ok(Owned(Shared::into_raw(node)))
            }
            Err(error) => Err((error, ManuallyDrop::into_inner(resource))),
        }
    }
}
