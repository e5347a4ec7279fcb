//! A copy of a port's P_Key table.

use core::task::Poll;

use bareverbs_hal::Platform;
use bareverbs_mlx4::{Device, PKey, Pending, PortNumber};

use crate::DeviceError;
use crate::path::full_member;

const BLOCK: usize = 32;
/// A queue pair's context has seven bits for the entry.
const BLOCKS: usize = 128 / BLOCK;

pub(super) struct PKeyTable {
    blocks: [[PKey; BLOCK]; BLOCKS],
    /// No later entry is in use.
    len: usize,
    /// How many blocks have been asked for since the table last changed; None once all are read.
    asked: Option<usize>,
    query: Option<(usize, Pending<[PKey; BLOCK]>)>,
    /// Some endpoint may be at the wrong entry.
    pub(super) has_stale_indices: bool,
}

impl PKeyTable {
    pub(super) fn new() -> Self {
        let mut blocks = [[PKey::new(0); BLOCK]; BLOCKS];
        blocks[0][0] = PKey::DEFAULT;
        Self {
            blocks,
            len: 1,
            asked: None,
            query: None,
            has_stale_indices: false,
        }
    }

    pub(super) fn invalidate(&mut self) {
        self.asked = Some(0);
    }

    /// Takes the reading of a table that has changed a step further, and says whether it could.
    pub(super) fn read<P: Platform>(&mut self, device: &mut Device<P>, port: PortNumber) -> bool {
        if let Some((block, query)) = &mut self.query {
            let Poll::Ready(outcome) = device.check(query) else {
                return false;
            };
            // If it cannot be read, the last that is known is the best guess.
            self.blocks[*block] = outcome.unwrap_or(self.blocks[*block]);
            self.query = None;
            let mut keys = self.blocks.as_flattened().iter();
            self.len = keys
                .rposition(|key| key.partition() != 0)
                .map_or(0, |last| last + 1);
        }
        let length = device.port(port).map_or(0, |port| port.pkey_table_len);
        let blocks = usize::from(length).div_ceil(BLOCK).min(BLOCKS);
        let next = self.asked.filter(|&block| block < blocks);
        match next.map(|block| (block, device.query_pkeys(port, block as u16))) {
            Some((_, Err(DeviceError::Busy))) => return false,
            Some((block, Ok(query))) => {
                (self.asked, self.query) = (Some(block + 1), Some((block, query)))
            }
            _ => {
                log!(debug, "port {} has {} P_Keys", port, self.entries().count());
                (self.asked, self.has_stale_indices) = (None, true);
            }
        }
        true
    }

    pub(super) fn is_current(&self) -> bool {
        self.asked.is_none()
    }

    /// Whether every endpoint is at its entry, or on the way there.
    #[cfg(feature = "ipoib")]
    pub(super) fn is_settled(&self) -> bool {
        self.is_current() && !self.has_stale_indices
    }

    pub(super) fn key(&self, index: u8) -> Option<PKey> {
        self.blocks.as_flattened().get(usize::from(index)).copied()
    }

    /// The entries in use: first those of full memberships, which reach every other member.
    fn entries(&self) -> impl Iterator<Item = (u8, PKey)> {
        let keys = &self.blocks.as_flattened()[..self.len];
        [true, false].into_iter().flat_map(move |full| {
            let entries = (0..).zip(keys.iter().copied());
            entries.filter(move |(_, key)| key.partition() != 0 && key.is_full_member() == full)
        })
    }

    /// The port's partitions, in the order in which to try them.
    pub(super) fn iter(&self) -> impl Iterator<Item = PKey> {
        self.entries().map(|(_, key)| full_member(key))
    }

    pub(super) fn preferred(&self) -> PKey {
        self.iter().next().unwrap_or(PKey::DEFAULT)
    }

    /// The entry for `pkey`'s partition, as a full member if the port is one.
    pub(super) fn index_of(&self, pkey: PKey) -> Option<u8> {
        self.entries()
            .find(|(_, key)| key.partition() == pkey.partition())
            .map(|(index, _)| index)
    }
}
