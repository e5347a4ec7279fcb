//! Names for the queues of a set.

use core::num::NonZeroU32;
use core::sync::atomic::{AtomicU32, Ordering};

use super::set::{Pair, SharedQueue};
use super::slab::Slab;
use crate::{Qpn, SrqNumber};

/// One queue's place in its set and on its card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[repr(C)]
pub(crate) struct Handle {
    /// Where its slot is in the slab, in bytes, which saves each post a multiplication.
    pub(crate) offset: u32,
    /// Unique in the program, so a handle is also useless on another set or card.
    pub(crate) serial: NonZeroU32,
    pub(crate) number: u32,
    pub(crate) tag: u32,
}

impl Handle {
    /// That of no queue: serials are odd.
    pub(crate) const NONE: Self = Self {
        offset: 0,
        serial: NonZeroU32::new(2).unwrap(),
        number: 0,
        tag: 0,
    };

    /// Only what finding the queue takes, which is less to keep in registers.
    #[inline(always)]
    pub(super) const fn bare(self) -> Self {
        Self {
            offset: self.offset,
            serial: self.serial,
            ..Self::NONE
        }
    }
}

pub(crate) fn next_serial() -> NonZeroU32 {
    static ISSUED: AtomicU32 = AtomicU32::new(0);
    // Odd numbers only, so that the count never wraps to zero.
    NonZeroU32::MIN | ISSUED.fetch_add(2, Ordering::Relaxed)
}

/// A queue pair in a [`QueueSet`](super::QueueSet).
///
/// Using it after the queue pair is destroyed, or with another set or card, is an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Qp(pub(crate) Handle);

impl Qp {
    pub(crate) const fn place(self) -> u32 {
        Slab::<Pair>::place_of(self.0)
    }

    /// The number by which peers know it.
    #[inline]
    #[must_use]
    pub const fn number(self) -> Qpn {
        Qpn::new(self.0.number)
    }

    /// The value given to [`QpOptions::tag`](super::QpOptions::tag).
    #[inline]
    #[must_use]
    pub const fn tag(self) -> u32 {
        self.0.tag
    }
}

/// A shared receive queue in a [`QueueSet`](super::QueueSet); checked like a [`Qp`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Srq(pub(crate) Handle);

impl Srq {
    pub(crate) const fn place(self) -> u32 {
        Slab::<SharedQueue>::place_of(self.0)
    }

    /// The number that an XRC peer sends to.
    #[inline]
    #[must_use]
    pub const fn number(self) -> SrqNumber {
        SrqNumber::new(self.0.number)
    }

    /// The value given to `SrqOptions::tag`.
    #[inline]
    #[must_use]
    pub const fn tag(self) -> u32 {
        self.0.tag
    }
}
