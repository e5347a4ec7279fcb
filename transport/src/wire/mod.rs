//! Layouts of management datagrams, after volume 1 of the InfiniBand specification.
//!
//! Every bit pattern is a valid value of every layout, so reading one cannot fail; the state
//! machines judge what the fields say.

#![forbid(unsafe_code)]

pub mod cm;
mod grh;
mod mad;
pub mod sa;
pub mod smp;

pub use grh::Grh;
pub use mad::{BODY_BYTES, Body, Header, Mad, class, class_version, method, status};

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
