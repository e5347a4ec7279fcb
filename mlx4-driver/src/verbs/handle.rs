//! The names by which a device and its events know a queue.

use core::num::NonZeroU32;
use core::sync::atomic::{AtomicU32, Ordering};

use crate::{Qpn, SrqNumber};

/// Where a set keeps a queue.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    /// Among the queues that it follows.
    pub(crate) index: u32,
    pub(crate) offset: u32,
}

/// One queue's place in its set and on its card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[repr(C)]
pub(crate) struct Handle {
    /// Where its slot is in a set's slab, in bytes, which saves each post a multiplication.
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

    pub(crate) fn new(place: Option<Place>, number: u32, tag: u32) -> Self {
        static ISSUED: AtomicU32 = AtomicU32::new(0);
        Self {
            offset: place.map_or(0, |place| place.offset),
            // Odd numbers only, so that the count never wraps to zero.
            serial: NonZeroU32::MIN | ISSUED.fetch_add(2, Ordering::Relaxed),
            number,
            tag,
        }
    }
}

/// A queue pair in a [`QueueSet`](crate::queue::QueueSet), or a [`QueuePair`](super::QueuePair).
///
/// Using it after the queue pair is destroyed, or with another set or card, is an error.
#[doc(alias = "ibv_qp")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Qp(pub(crate) Handle);

impl Qp {
    /// The number by which peers know it.
    #[doc(alias = "qp_num")]
    #[inline]
    #[must_use]
    pub const fn number(self) -> Qpn {
        Qpn::new(self.0.number)
    }

    /// The value given to [`QpOptions::tag`](crate::queue::QpOptions::tag).
    #[inline]
    #[must_use]
    pub const fn tag(self) -> u32 {
        self.0.tag
    }
}

/// A shared receive queue of either kind; checked like a [`Qp`].
#[doc(alias = "ibv_srq")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Srq(pub(crate) Handle);

impl Srq {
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
