//! Cutting memory into the pieces that MAP_FA, MAP_ICM_AUX and MAP_ICM take.

use zerocopy::big_endian::U64;
use zerocopy::{Immutable, IntoBytes};

use super::PAGE;
use crate::command::MAILBOX_BYTES;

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
