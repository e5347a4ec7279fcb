//! The kinds of [`Request`](super::Request). They appear only in its type.

use bareverbs_hal::Bus;

use super::hint::usually;
use super::payload::{Data, Sealed};
use super::ring::wqe::{
    self, AtomicSegment, BindSegment, Control, DatagramSegment, Entry, FastSegment,
    InvalidateSegment, RemoteSegment,
};
use super::{Destination, PostError};
use crate::memory::RemoteSlice;

const CONTROL: usize = size_of::<Control>();
const AFTER_REMOTE: usize = CONTROL + size_of::<RemoteSegment>();
const ATOMIC_BYTES: u32 = 8;

pub(crate) use private::Kind;

mod private {
    use super::*;

    pub trait Kind {
        /// Whether BlueFlame is worth it even without inline data.
        const READS: bool = false;
        const LONGEST: usize = wqe::LONGEST;
        /// Whether its own segments reach past the first chunk.
        const SPANS_CHUNKS: bool = false;

        /// Where the payload starts. The queue pairs that allow the operation have room for it and
        /// for one segment.
        fn end(&self) -> usize;

        /// Checks lengths against `longest`, the queue pair's largest message.
        #[inline(always)]
        fn check(&self, data: &impl Data, longest: u32) -> Result<(), PostError> {
            fits(data.total(), longest)
        }

        /// For a datagram, where its destination says that it starts from.
        #[inline(always)]
        fn port_and_domain(&self) -> Option<(u8, u32)> {
            None
        }

        /// Sets the length of what the card is to fill.
        #[inline(always)]
        fn size(&self, _data: &mut impl Data) {}

        /// # Safety
        ///
        /// The entry reaches to [`end`](Self::end).
        #[inline(always)]
        unsafe fn write<B: Bus>(&self, _entry: Entry<'_, B>) {}
    }
}

/// A [`RemoteSlice`] taken apart, which the compiler then keeps in registers, or not at all.
#[derive(Debug)]
pub(super) struct Remote {
    address: u64,
    len: u64,
    key: u32,
}

impl Remote {
    /// Raw segments are not checked against the length, so it is not carried along for them.
    #[inline(always)]
    pub(super) fn for_payload<D: Data>(remote: RemoteSlice) -> Self {
        Self {
            address: remote.address,
            len: if D::CHECKED { remote.len } else { 0 },
            key: remote.key.get(),
        }
    }
}

/// Any of the types in this module.
pub trait Operation: Kind {}

impl<T: Kind> Operation for T {}

#[inline(always)]
fn fits(len: u64, limit: u32) -> Result<(), PostError> {
    if usually(len <= limit.into()) {
        Ok(())
    } else {
        Err(PostError::MessageTooLong { limit })
    }
}

#[inline(always)]
fn holds(data: &impl Data, needed: u32) -> Result<(), PostError> {
    if data.room() >= needed.into() {
        Ok(())
    } else {
        Err(PostError::BufferTooShort { needed })
    }
}

#[inline(always)]
fn covers(remote: &Remote, needed: u32) -> Result<(), PostError> {
    if remote.len >= needed.into() {
        Ok(())
    } else {
        Err(PostError::RemoteTooShort { needed })
    }
}

/// # Safety
///
/// The entry has room for the segment.
#[inline(always)]
unsafe fn write_remote<B: Bus>(entry: Entry<'_, B>, remote: &Remote) {
    let segment = RemoteSegment {
        address: remote.address.into(),
        key: remote.key.into(),
        reserved: 0.into(),
    };
    // SAFETY: the caller's promise.
    unsafe { entry.put(CONTROL, &segment) }
}

/// A send on a connection.
#[derive(Debug)]
pub struct Message(pub(super) ());

impl Sealed for Message {}

impl Kind for Message {
    #[inline(always)]
    fn end(&self) -> usize {
        CONTROL
    }
}

/// A send to a [`Destination`].
#[derive(Debug)]
pub struct Datagram(pub(super) Destination);

impl Sealed for Datagram {}

impl Kind for Datagram {
    #[inline(always)]
    fn end(&self) -> usize {
        CONTROL + size_of::<DatagramSegment>()
    }

    #[inline(always)]
    fn check(&self, data: &impl Data, longest: u32) -> Result<(), PostError> {
        fits(data.total(), longest.min(self.0.longest))
    }

    #[inline(always)]
    fn port_and_domain(&self) -> Option<(u8, u32)> {
        Some(self.0.port_and_domain)
    }

    #[inline(always)]
    unsafe fn write<B: Bus>(&self, entry: Entry<'_, B>) {
        // SAFETY: the caller's promise.
        unsafe { entry.put(CONTROL, &self.0.segment) }
    }
}

/// A raw Ethernet frame.
#[cfg(feature = "roce")]
#[derive(Debug)]
pub struct Frame(pub(super) ());

#[cfg(feature = "roce")]
impl Sealed for Frame {}

#[cfg(feature = "roce")]
impl Kind for Frame {
    #[inline(always)]
    fn end(&self) -> usize {
        CONTROL
    }

    #[inline(always)]
    fn check(&self, data: &impl Data, longest: u32) -> Result<(), PostError> {
        /// The card takes no shorter frame.
        const SHORTEST: u32 = 17;
        if data.total() < SHORTEST.into() {
            return Err(PostError::BufferTooShort { needed: SHORTEST });
        }
        fits(data.total(), longest)
    }
}

/// An RDMA write.
#[derive(Debug)]
pub struct Write(pub(super) Remote);

impl Sealed for Write {}

impl Kind for Write {
    #[inline(always)]
    fn end(&self) -> usize {
        AFTER_REMOTE
    }

    #[inline(always)]
    fn check(&self, data: &impl Data, longest: u32) -> Result<(), PostError> {
        fits(data.total(), longest)?;
        covers(&self.0, data.total() as u32)
    }

    #[inline(always)]
    unsafe fn write<B: Bus>(&self, entry: Entry<'_, B>) {
        // SAFETY: the caller's promise.
        unsafe { write_remote(entry, &self.0) }
    }
}

/// An RDMA read.
#[derive(Debug)]
pub struct Read(pub(super) Remote);

impl Sealed for Read {}

impl Kind for Read {
    const READS: bool = true;
    const LONGEST: usize = wqe::LONGEST_READ;

    #[inline(always)]
    fn end(&self) -> usize {
        AFTER_REMOTE
    }

    #[inline(always)]
    fn check(&self, data: &impl Data, longest: u32) -> Result<(), PostError> {
        fits(self.0.len, longest)?;
        holds(data, self.0.len as u32)
    }

    #[inline(always)]
    fn size(&self, data: &mut impl Data) {
        data.expect(self.0.len as usize);
    }

    #[inline(always)]
    unsafe fn write<B: Bus>(&self, entry: Entry<'_, B>) {
        // SAFETY: the caller's promise.
        unsafe { write_remote(entry, &self.0) }
    }
}

/// A compare-and-swap or a fetch-and-add.
#[derive(Debug)]
pub struct Atomic(pub(super) Remote, pub(super) AtomicSegment);

impl Sealed for Atomic {}

impl Kind for Atomic {
    #[inline(always)]
    fn end(&self) -> usize {
        AFTER_REMOTE + size_of::<AtomicSegment>()
    }

    #[inline(always)]
    fn check(&self, data: &impl Data, _: u32) -> Result<(), PostError> {
        if !self.0.address.is_multiple_of(ATOMIC_BYTES.into()) {
            return Err(PostError::Misaligned);
        }
        covers(&self.0, ATOMIC_BYTES)?;
        holds(data, ATOMIC_BYTES)
    }

    #[inline(always)]
    fn size(&self, data: &mut impl Data) {
        data.expect(ATOMIC_BYTES as usize);
    }

    #[inline(always)]
    unsafe fn write<B: Bus>(&self, entry: Entry<'_, B>) {
        // SAFETY: the caller's promise.
        unsafe {
            write_remote(entry, &self.0);
            entry.put(AFTER_REMOTE, &self.1);
        }
    }
}

/// Defines operations that are one ready-made segment after the control segment.
macro_rules! one_segment {
    ($($(#[$doc:meta])* $name:ident($segment:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name(pub(super) $segment);

        impl Kind for $name {
            #[inline(always)]
            fn end(&self) -> usize {
                CONTROL + size_of::<$segment>()
            }

            #[inline(always)]
            unsafe fn write<B: Bus>(&self, entry: Entry<'_, B>) {
                // SAFETY: the caller's promise.
                unsafe { entry.put(CONTROL, &self.0) }
            }
        }
    )*};
}

one_segment! {
    /// Binding a memory window.
    Bind(BindSegment);
    /// A fast registration.
    FastRegister(FastSegment);
    /// Invalidating a key of this card.
    Invalidate(InvalidateSegment);
}
