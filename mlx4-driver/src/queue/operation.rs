//! The kinds of [`Request`](super::Request). They appear only in its type.

use bareverbs_hal::Bus;

pub(crate) use self::sealed::Kind;
use crate::memory::RemoteSlice;
use crate::queue::payload::{Data, set_total_len, total_capacity, total_len};
use crate::queue::{Destination, PostError, Safe};
use crate::verbs::WrOpcode;
use crate::verbs::sge::Sge;
use crate::verbs::sq::SendWqe;
use crate::verbs::wqe::{self, AFTER_CTRL, AFTER_RADDR, DatagramSeg, RaddrSeg};

const ATOMIC_BYTES: u32 = 8;

/// Any of the types in this module.
pub trait Operation: Kind {}

impl<T: Kind> Operation for T {}

mod sealed {
    use super::*;

    pub trait Kind {
        /// Whether BlueFlame is worth it even without inline data.
        const READS: bool = false;
        const LONGEST: usize = wqe::LONGEST;

        /// The queue pairs that allow the operation have room for one SGE here.
        #[inline]
        fn payload_offset(&self) -> usize {
            AFTER_CTRL
        }

        /// Checks lengths against `longest`, the queue pair's largest message.
        #[inline]
        fn check(&self, data: &impl Data, longest: u32) -> Result<(), PostError> {
            fits(total_len(data), longest)
        }

        /// For a datagram, where its destination says that it starts from.
        #[inline]
        fn port_and_domain(&self) -> Option<(u8, u32)> {
            None
        }

        /// Stores the segments between the control segment and the payload, and gives `data`
        /// the length that the card is to fill.
        #[inline]
        fn write(&self, _wqe: SendWqe<'_, impl Bus>, _data: &mut impl Data) {}

        /// Stores what has to come after the payload, and returns the WQE's `size` with that.
        #[inline]
        fn finish(&self, _wqe: SendWqe<'_, impl Bus>, size: usize) -> usize {
            size
        }
    }
}

#[inline]
fn require(condition: bool, otherwise: PostError) -> Result<(), PostError> {
    condition.then_some(()).ok_or(otherwise)
}

#[inline]
fn fits(len: u64, limit: u32) -> Result<(), PostError> {
    require(len <= limit.into(), PostError::MessageTooLong { limit })
}

#[inline]
fn holds(len: u64, needed: u32) -> Result<(), PostError> {
    require(len >= needed.into(), PostError::BufferTooShort { needed })
}

#[inline]
fn covers(len: u64, needed: u32) -> Result<(), PostError> {
    require(len >= needed.into(), PostError::RemoteTooShort { needed })
}

/// A [`RemoteSlice`] taken apart, which the compiler then keeps in registers, or not at all.
#[derive(Clone, Copy, Debug)]
pub(super) struct Remote {
    raddr: u64,
    len: u64,
    rkey: u32,
}

impl Remote {
    /// Raw segments are not checked against the length, so it is not carried along for them.
    #[inline]
    pub(super) fn for_payload<D: Data>(remote: RemoteSlice) -> Self {
        let is_raw = D::Element::RAW;
        Self {
            raddr: remote.address,
            len: if is_raw { 0 } else { remote.len },
            rkey: remote.key.get(),
        }
    }

    #[inline]
    fn write(&self, wqe: SendWqe<'_, impl Bus>) {
        wqe.store_segment(AFTER_CTRL, &RaddrSeg::new(self.raddr, self.rkey));
    }
}

/// A send on a connection.
#[derive(Clone, Copy, Debug)]
pub struct Message(pub(super) ());

impl Safe for Message {}

impl Kind for Message {}

/// A send to a [`Destination`].
#[derive(Clone, Copy, Debug)]
pub struct Datagram(pub(super) Destination);

impl Safe for Datagram {}

impl Kind for Datagram {
    #[inline]
    fn payload_offset(&self) -> usize {
        AFTER_CTRL + size_of::<DatagramSeg>()
    }

    #[inline]
    fn check(&self, data: &impl Data, longest: u32) -> Result<(), PostError> {
        fits(total_len(data), longest.min(self.0.longest))
    }

    #[inline]
    fn port_and_domain(&self) -> Option<(u8, u32)> {
        Some(self.0.port_and_domain)
    }

    #[inline]
    fn write(&self, wqe: SendWqe<'_, impl Bus>, _: &mut impl Data) {
        wqe.store_segment(AFTER_CTRL, &self.0.segment);
    }
}

/// A raw Ethernet frame.
#[cfg(feature = "roce")]
#[derive(Clone, Copy, Debug)]
pub struct Frame(pub(super) ());

#[cfg(feature = "roce")]
impl Safe for Frame {}

#[cfg(feature = "roce")]
impl Kind for Frame {
    #[inline]
    fn check(&self, data: &impl Data, longest: u32) -> Result<(), PostError> {
        /// The card takes no shorter frame.
        const SHORTEST: u32 = 17;
        holds(total_len(data), SHORTEST)?;
        fits(total_len(data), longest)
    }
}

/// An RDMA write.
#[derive(Clone, Copy, Debug)]
pub struct Write(pub(super) Remote);

impl Safe for Write {}

impl Kind for Write {
    #[inline]
    fn payload_offset(&self) -> usize {
        AFTER_RADDR
    }

    #[inline]
    fn check(&self, data: &impl Data, longest: u32) -> Result<(), PostError> {
        fits(total_len(data), longest)?;
        covers(self.0.len, total_len(data) as u32)
    }

    #[inline]
    fn write(&self, wqe: SendWqe<'_, impl Bus>, _: &mut impl Data) {
        self.0.write(wqe);
    }
}

/// An RDMA read.
#[derive(Clone, Copy, Debug)]
pub struct Read(pub(super) Remote);

impl Safe for Read {}

impl Kind for Read {
    const READS: bool = true;
    const LONGEST: usize = wqe::LONGEST_READ;

    #[inline]
    fn payload_offset(&self) -> usize {
        AFTER_RADDR
    }

    #[inline]
    fn check(&self, data: &impl Data, longest: u32) -> Result<(), PostError> {
        fits(self.0.len, longest)?;
        holds(total_capacity(data), self.0.len as u32)
    }

    #[inline]
    fn write(&self, wqe: SendWqe<'_, impl Bus>, data: &mut impl Data) {
        set_total_len(data, self.0.len as usize);
        self.0.write(wqe);
    }
}

/// A compare-and-swap or a fetch-and-add.
#[derive(Clone, Copy, Debug)]
pub struct Atomic(pub(super) WrOpcode, pub(super) RemoteSlice);

impl Safe for Atomic {}

impl Kind for Atomic {
    #[inline]
    fn payload_offset(&self) -> usize {
        self.0.span().0
    }

    #[inline]
    fn check(&self, data: &impl Data, _: u32) -> Result<(), PostError> {
        if !self.1.address.is_multiple_of(ATOMIC_BYTES.into()) {
            return Err(PostError::Misaligned);
        }
        covers(self.1.len, ATOMIC_BYTES)?;
        holds(total_capacity(data), ATOMIC_BYTES)
    }

    #[inline]
    fn write(&self, wqe: SendWqe<'_, impl Bus>, data: &mut impl Data) {
        set_total_len(data, ATOMIC_BYTES as usize);
        self.0.write(wqe);
    }
}

/// Binding a window, a fast registration, or invalidating a key of this card.
pub(crate) struct KeyChange(pub(super) WrOpcode);

impl Kind for KeyChange {
    fn payload_offset(&self) -> usize {
        self.0.span().0
    }

    fn write(&self, wqe: SendWqe<'_, impl Bus>, _: &mut impl Data) {
        self.0.write(wqe);
    }
}
