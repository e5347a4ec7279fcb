//! Cutting memory into the pieces that MAP_FA, MAP_ICM_AUX and MAP_ICM take.

use zerocopy::big_endian::U64;
use zerocopy::{Immutable, IntoBytes};

use crate::hw::{MAILBOX_BYTES, PAGE};

pub(crate) const PIECES_PER_COMMAND: usize = MAILBOX_BYTES / size_of::<Piece>();

/// A power-of-two run of pages, aligned to its size.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Piece {
    context_address: U64,
    /// The low bits hold the log of the size in pages.
    bus_address: U64,
}

/// Whole pages that are still to be mapped; an iterator over the largest pieces that cover them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Mapping {
    /// None for the firmware's own areas, which have no context address.
    pub(crate) context_address: Option<u64>,
    pub(crate) bus_address: u64,
    pub(crate) len: usize,
}

impl Iterator for Mapping {
    type Item = Piece;

    fn next(&mut self) -> Option<Piece> {
        let context_address = self.context_address.unwrap_or(0);
        let alignment = (context_address | self.bus_address).trailing_zeros();
        let log_size = self.len.checked_ilog2()?.min(alignment);
        let piece = Piece {
            context_address: context_address.into(),
            bus_address: (self.bus_address | u64::from(log_size - PAGE.ilog2())).into(),
        };
        let size = 1u64 << log_size;
        self.context_address = self.context_address.map(|address| address + size);
        self.bus_address += size;
        self.len -= size as usize;
        Some(piece)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn pieces_cover_the_range_exactly_and_are_aligned_to_their_size(
            context_page in prop::option::of(0..1u64 << 21),
            bus_page in 0..1u64 << 40,
            pages in 1..3000usize,
        ) {
            let (start, len) = (bus_page << 12, pages * PAGE);
            let context_address = context_page.map(|page| page << 12);
            let mut done = 0;
            for piece in (Mapping { context_address, bus_address: start, len }) {
                let size = 4096 << (piece.bus_address.get() & 0xfff);
                let context = context_address.map_or(0, |address| address + done);
                prop_assert_eq!(piece.bus_address.get() & !0xfff, start + done);
                prop_assert_eq!(piece.context_address.get(), context);
                prop_assert_eq!(((start + done) % size, context % size), (0, 0));
                done += size;
            }
            prop_assert_eq!(done, len as u64);
        }
    }
}
