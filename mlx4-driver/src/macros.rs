//! Macros that every layer uses.

/// Logs to `defmt`, to `log`, to both or to nothing, as the calling crate's features say:
/// `log!(debug, "port {} is {}", port, state)`. The format must suit both.
#[doc(hidden)]
#[macro_export]
macro_rules! log {
    ($level:ident, $format:literal $(, $argument:expr)* $(,)?) => {{
        #[cfg(feature = "defmt")]
        ::defmt::$level!($format $(, $argument)*);
        #[cfg(feature = "log")]
        ::log::$level!($format $(, $argument)*);
        if false {
            $(let _ = &$argument;)*
        }
    }};
}

/// Defines a fieldless public enum whose `Display` is the text given with each variant.
macro_rules! described {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[cfg_attr(feature = "defmt", derive(defmt::Format))]
        #[non_exhaustive]
        pub enum $name {
            $(#[doc = concat!("Shown as \"", $text, "\".")] $variant,)*
        }

        impl $name {
            /// Every value.
            pub const ALL: &[Self] = &[$(Self::$variant),*];
        }

        impl core::fmt::Display for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.write_str(match self {
                    $(Self::$variant => $text,)*
                })
            }
        }
    };
}

/// Declares big-endian words whose fields are listed from the most significant bit down.
#[doc(hidden)]
#[macro_export]
macro_rules! words {
    ($($(#[$meta:meta])* $vis:vis $name:ident: $int:tt { $($fields:tt)* })*) => {
        $($crate::words! { @$int $(#[$meta])* $vis struct $name { $($fields)* } })*
    };
    (@u8 $($item:tt)*) => { $crate::words! { @(u8, order = Msb) $($item)* } };
    (@u32 $($item:tt)*) => {
        $crate::words! { @(u32, order = Msb, repr = U32, from = U32::new, into = U32::get) $($item)* }
    };
    (@($($options:tt)*) $($item:tt)*) => {
        #[bitfield_struct::bitfield($($options)*)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[derive(zerocopy::KnownLayout, zerocopy::Unaligned)]
        $($item)*
    };
}

/// Declares byte-aligned structures and checks their sizes against the specification's.
#[doc(hidden)]
#[macro_export]
macro_rules! layouts {
    ($($(#[$meta:meta])* $name:ident[$size:expr] { $($fields:tt)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[derive(zerocopy::KnownLayout, zerocopy::Unaligned)]
        #[repr(C)]
        pub struct $name { $($fields)* }
        const _: () = assert!(size_of::<$name>() == $size);
    )*};
}
