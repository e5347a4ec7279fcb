//! What a profile costs, and which profiles a card can have.

use super::sleep::Watchlist;
use super::tables::Tables;
use crate::hw::{EQE_BYTES, MAILBOX_BYTES, PAGE};
use crate::icm::{CardTables, IcmLayout};
use crate::owned::Home;
use crate::verbs::rq::OVERFLOW_BYTES;
use crate::{Error, Profile};

/// The firmware area of every card on record.
const FIRMWARE_PAGES: usize = 1542;
/// Cards on record want a 512th of the context address space, and up to 136 KiB more.
const AUXILIARY_RATIO: u64 = 512;
const AUXILIARY_EXTRA: u64 = 192 << 10;
/// No count may exceed this, which keeps every size within a 32-bit address space.
const MAX_OBJECTS: u32 = 1 << 18;
const MAX_TRANSLATION_ENTRIES: u32 = 1 << 24;
const MAX_COMMAND_QUEUE: u32 = 1 << 12;
const MAX_READ_DEPTH: u32 = 128;
/// With the device's own, half of the 128 that a ConnectX-3 has.
const MAX_VECTORS: u32 = 63;

impl Profile {
    /// The most DMA memory that starting the card takes, going by the largest demands on record.
    ///
    /// About 14.2 MiB of it is the firmware's own. Rings and buffers come on top. A profile
    /// that no card can have gives `usize::MAX`, and starting with it names the count at fault.
    #[must_use]
    pub fn dma_bytes(&self) -> usize {
        if self.validate().is_err() {
            return usize::MAX;
        }
        let Ok(layout) = IcmLayout::new(self, &CardTables::LARGEST_KNOWN) else {
            return usize::MAX;
        };
        let auxiliary = (layout.span() / AUXILIARY_RATIO + AUXILIARY_EXTRA) as usize;
        FIRMWARE_PAGES * PAGE
            + auxiliary.next_multiple_of(PAGE)
            + layout.host_bytes()
            + self.control_block_bytes()
    }

    pub(crate) fn hca_table_bytes(&self) -> usize {
        Home::table_bytes(self)
            + Tables::table_bytes(self)
            + Watchlist::table_bytes(self)
            + super::PlatformRoom::<()>::BYTES
    }

    /// Refuses sizes that no card can have, before anything is computed from them.
    pub(crate) fn validate(&self) -> Result<(), Error> {
        let entries = self.translation_entries;
        let attachments = self.multicast_attachments;
        [
            ("queue pairs", self.queue_pairs, MAX_OBJECTS),
            ("completion queues", self.completion_queues, MAX_OBJECTS),
            ("SRQs", self.shared_receive_queues, MAX_OBJECTS),
            ("memory keys", self.memory_keys, 4 * MAX_OBJECTS),
            ("protection domains", self.protection_domains, MAX_OBJECTS),
            ("XRC domains", self.xrc_domains, MAX_OBJECTS),
            ("translation entries", entries, MAX_TRANSLATION_ENTRIES),
            ("multicast attachments", attachments, MAX_COMMAND_QUEUE),
            ("reads at once", self.responder_depth, MAX_READ_DEPTH),
            ("interrupt vectors", self.interrupt_vectors, MAX_VECTORS),
            ("queued commands", self.command_slots, MAX_COMMAND_QUEUE),
        ]
        .iter()
        .try_for_each(|&(what, requested, limit)| Error::check_limit(what, requested, limit))?;
        match IcmLayout::new(self, &CardTables::LARGEST_KNOWN) {
            Ok(_) => Ok(()),
            Err(_) => Err(Error::Invalid(
                "the profile needs over 2 GiB of context memory: lower `queue_pairs` or `responder_depth`",
            )),
        }
    }

    /// The two mailboxes, the EQ, and where the card puts the rest of a long datagram.
    pub(super) fn control_block_bytes(&self) -> usize {
        2 * MAILBOX_BYTES + self.event_entries() * EQE_BYTES + OVERFLOW_BYTES
    }
}
