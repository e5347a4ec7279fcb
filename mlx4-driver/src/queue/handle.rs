//! Names for the queues of a set.

use core::num::NonZeroU32;
use core::sync::atomic::{AtomicU32, Ordering};

use super::set::{Qps, Srqs};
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
}

pub(crate) fn next_serial() -> NonZeroU32 {
    static ISSUED: AtomicU32 = AtomicU32::new(0);
    // Odd numbers only, so that the count never wraps to zero.
    NonZeroU32::MIN | ISSUED.fetch_add(2, Ordering::Relaxed)
}

/// A queue pair in a [`QueueSet`](super::QueueSet).
///
/// Using it after the queue pair is destroyed, or with another set or card, is an error.
#[doc(alias = "ibv_qp")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Qp(pub(crate) Handle);

impl Qp {
    pub(crate) const fn place(self) -> u32 {
        Qps::place_of(self.0)
    }

    /// The number by which peers know it.
    #[doc(alias = "qp_num")]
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
#[doc(alias = "ibv_srq")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Srq(pub(crate) Handle);

impl Srq {
    pub(crate) const fn place(self) -> u32 {
        Srqs::place_of(self.0)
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
