//! Shorthand for the card's big-endian layouts, and the pieces that several contexts share.

use zerocopy::big_endian::U32;

/// Declares a module's 32-bit words of bit fields, highest first, as `name: type = width`.
macro_rules! words {
    ($($(#[$meta:meta])* $name:ident { $($field:ident: $type:ident = $bits:tt),* $(,)? })*) => {
        #[allow(dead_code, reason = "every field gets every kind of accessor")]
        mod bit_fields {
            use zerocopy::big_endian::U32;
            $(
                $(#[$meta])*
                #[bitfield_struct::bitfield(u32, order = Msb, repr = U32, from = U32::new, into = U32::get)]
                #[derive(PartialEq, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
                pub(in crate::engine) struct $name {
                    $(#[bits($bits)] pub(in crate::engine) $field: $type,)*
                }
            )*
        }
        pub(in crate::engine) use bit_fields::{$($name),*};
    };
}

/// Declares structures with no padding, which any bytes can fill.
macro_rules! structures {
    ($($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(C)]
        pub(in crate::engine) struct $name {
            $($(#[$doc])* pub(in crate::engine) $field: $type,)*
        }
    )*};
}

pub(super) use {structures, words};

words! {
    /// A 24-bit number, such as that of a queue.
    Number { __: u8 = 8, value: u32 = 24 }

    PagesHigh { __: u8 = 2, log_4k_pages: u8 = 6, __: u16 = 16, mtt_offset: u8 = 8 }
}

structures! {
    /// Where a queue's page list is.
    Pages { high: PagesHigh, mtt_offset_low: U32 }
}

/// The low 24 bits, in which queue numbers, counters and PSNs live.
pub(super) const LOW_24: u32 = 0xff_ffff;

impl Number {
    pub(super) fn of(value: u32) -> Self {
        Self::new().with_value(value & LOW_24)
    }
}
