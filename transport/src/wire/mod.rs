//! Layouts of management datagrams, after volume 1 of the InfiniBand specification.
//!
//! Every bit pattern is a valid value of every layout, so reading one cannot fail; the state
//! machines judge what the fields say.

#![forbid(unsafe_code)]

/// Declares a big-endian word whose fields are listed from the most significant bit down.
macro_rules! word {
    ($(#[$meta:meta])* $name:ident: u8 { $($fields:tt)* }) => {
        $(#[$meta])*
        #[bitfield_struct::bitfield(u8, order = Msb)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[derive(zerocopy::KnownLayout, zerocopy::Unaligned)]
        pub struct $name { $($fields)* }
    };
    ($(#[$meta:meta])* $name:ident: u32 { $($fields:tt)* }) => {
        $(#[$meta])*
        #[bitfield_struct::bitfield(u32, order = Msb, repr = U32, from = U32::new, into = U32::get)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[derive(zerocopy::KnownLayout, zerocopy::Unaligned)]
        pub struct $name { $($fields)* }
    };
}

/// Declares byte-aligned structures and checks their sizes against the specification's.
macro_rules! layouts {
    ($($(#[$meta:meta])* $name:ident[$size:expr] { $($fields:tt)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[derive(zerocopy::KnownLayout, zerocopy::Unaligned)]
        #[repr(C)]
        pub struct $name { $($fields)* }
        const _: () = assert!(size_of::<$name>() == $size);
    )*};
}

pub mod cm;
mod grh;
mod mad;
pub mod sa;
pub mod smp;

pub use grh::Grh;
pub use mad::{BODY_BYTES, Body, Header, Mad, class, method, status};

/// A layout that any bytes of the right length can be read as.
pub trait Layout:
    zerocopy::FromBytes
    + zerocopy::IntoBytes
    + zerocopy::Immutable
    + zerocopy::KnownLayout
    + zerocopy::Unaligned
{
}

impl<T> Layout for T where
    T: zerocopy::FromBytes
        + zerocopy::IntoBytes
        + zerocopy::Immutable
        + zerocopy::KnownLayout
        + zerocopy::Unaligned
{
}

/// Reads the start of `bytes` as a `T`. A `T` that does not fit is a compile-time error.
pub fn view<T: Layout, const N: usize>(bytes: &[u8; N]) -> &T {
    const { assert!(size_of::<T>() <= N) };
    match T::ref_from_prefix(bytes) {
        Ok((layout, _)) => layout,
        Err(_) => unreachable!(),
    }
}

/// Like [`view`], for writing.
pub fn view_mut<T: Layout, const N: usize>(bytes: &mut [u8; N]) -> &mut T {
    const { assert!(size_of::<T>() <= N) };
    match T::mut_from_prefix(bytes) {
        Ok((layout, _)) => layout,
        Err(_) => unreachable!(),
    }
}
