//! What a peer must know to reach memory.

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use crate::{MemoryError, RemoteKey};

/// Memory as a peer names it: what to send to that peer, and what a write or read is aimed at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct RemoteSlice {
    /// The I/O address of the first byte.
    pub address: u64,
    /// The size in bytes.
    pub len: u64,
    /// The key that opens it.
    pub key: RemoteKey,
}

impl RemoteSlice {
    /// The size of [`to_bytes`](Self::to_bytes).
    pub const WIRE_LEN: usize = size_of::<WireSlice>();

    /// `len` bytes from `offset`, if they lie inside this slice.
    #[inline]
    pub fn slice(self, offset: u64, len: u64) -> Option<Self> {
        let address = self.address.checked_add(offset)?;
        (offset.checked_add(len)? <= self.len).then_some(Self {
            address,
            len,
            key: self.key,
        })
    }

    pub(crate) fn part(self, offset: usize, len: usize) -> Result<Self, MemoryError> {
        let capacity = usize::try_from(self.len).unwrap_or(usize::MAX);
        let outside = MemoryError::OutOfBounds {
            offset,
            len,
            capacity,
        };
        self.slice(offset as u64, len as u64).ok_or(outside)
    }

    /// The address, size and key, each big-endian: a form for private data or a message.
    pub fn to_bytes(self) -> [u8; Self::WIRE_LEN] {
        zerocopy::transmute!(WireSlice {
            address: self.address.into(),
            len: self.len.into(),
            key: self.key.get().into(),
        })
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote from the start of `bytes`, if they suffice.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (wire, _) = WireSlice::read_from_prefix(bytes).ok()?;
        let key = RemoteKey::new(wire.key.get());
        Some(Self {
            address: wire.address.get(),
            len: wire.len.get(),
            key,
        })
    }
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct WireSlice {
    address: U64,
    len: U64,
    key: U32,
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLICE: RemoteSlice = RemoteSlice {
        address: 0x1000,
        len: 16,
        key: RemoteKey::new(0xa1b2),
    };

    #[test]
    fn a_part_never_leaves_the_whole() {
        let at = |address, len| RemoteSlice {
            address,
            len,
            ..SLICE
        };
        assert_eq!(SLICE.slice(6, 10), Some(at(0x1006, 10)));
        assert_eq!(SLICE.slice(6, 11), None);
        assert_eq!(SLICE.slice(1, u64::MAX), None);
        assert_eq!(at(u64::MAX, 16).slice(1, 1), None);
    }

    #[test]
    fn the_wire_form_is_address_size_key() {
        let bytes = [
            0, 0, 0, 0, 0, 0, 0x10, 0, 0, 0, 0, 0, 0, 0, 0, 16, 0, 0, 0xa1, 0xb2,
        ];
        assert_eq!(SLICE.to_bytes(), bytes);
        assert_eq!(RemoteSlice::from_bytes(&bytes), Some(SLICE));
        assert_eq!(RemoteSlice::from_bytes(&bytes[1..]), None);
    }
}
