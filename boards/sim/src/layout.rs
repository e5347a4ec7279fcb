//! Sparse hardware layouts, declared by offset.

/// Declares a zerocopy struct of `[size]` bytes from `offset => field: type` lines, and fills the
/// gaps with reserved bytes. Fields that overlap or are out of order do not compile.
macro_rules! layout {
    ($($(#[$meta:meta])* $vis:vis struct $name:ident[$size:expr] { $($fields:tt)* })*) => {$(
        layout!(@place [$(#[$meta])* $vis struct $name] $size, [] 0, [
            _0 _1 _2 _3 _4 _5 _6 _7 _8 _9 _10 _11 _12 _13 _14 _15 _16 _17 _18 _19 _20 _21 _22 _23
            _24 _25 _26 _27 _28 _29 _30 _31 _32 _33 _34 _35 _36 _37 _38 _39 _40 _41 _42 _43 _44
            _45 _46 _47 _48 _49 _50 _51 _52 _53 _54 _55 _56 _57 _58 _59 _60 _61 _62 _63
        ] $($fields)*);
    )*};
    (@place $head:tt $size:expr, [$($placed:tt)*] $end:expr, [$gap:ident $($gaps:ident)*]
        $(#[$meta:meta])* $offset:literal => $field:ident: $type:ty, $($rest:tt)*) => {
        layout!(@place $head $size,
            [$($placed)* pub(crate) $gap: [u8; $offset - ($end)], $(#[$meta])* pub(crate) $field: $type,]
            $offset + size_of::<$type>(), [$($gaps)*] $($rest)*);
    };
    (@place [$($head:tt)*] $size:expr, [$($placed:tt)*] $end:expr, [$gap:ident $($gaps:ident)*]) => {
        #[derive(Clone, Copy, Debug)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable, zerocopy::Unaligned)]
        #[repr(C)]
        $($head)* { $($placed)* pub(crate) $gap: [u8; $size - ($end)] }
    };
}

pub(crate) use layout;

/// A byte that holds two 4-bit fields.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    zerocopy::FromBytes,
    zerocopy::IntoBytes,
    zerocopy::Immutable,
    zerocopy::Unaligned,
)]
#[repr(transparent)]
pub(crate) struct Nibbles(u8);

impl Nibbles {
    pub(crate) fn new(high: u8, low: u8) -> Self {
        Self(high << 4 | low & 0xf)
    }

    pub(crate) fn high(self) -> u8 {
        self.0 >> 4
    }

    pub(crate) fn low(self) -> u8 {
        self.0 & 0xf
    }
}
