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
