//! How much of the host and of the card is in use.

use bareverbs_hal::{DmaBlock, Platform};

use crate::{Device, Profile, ResourceKind, control};

/// The DMA memory that a running card holds for itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct CardMemory {
    /// Bytes that the firmware asked for to run in.
    pub firmware: usize,
    /// Bytes that the firmware asked for to keep track of its tables.
    pub auxiliary: usize,
    /// Bytes of those tables, as the profile sizes them.
    pub contexts: usize,
    /// Bytes of the mailboxes and the event ring.
    pub control: usize,
}

/// How full one of the card's tables is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Usage {
    /// Entries in use, those of dropped objects that are not yet destroyed included.
    pub used: u32,
    /// Entries in all.
    pub capacity: u32,
}

impl Profile {
    /// The table memory that starting the card takes. Queues and regions come on top, and so does
    /// what the platform's own size is beyond 256 bytes.
    #[must_use]
    pub fn table_bytes(&self) -> usize {
        match self.validate() {
            Ok(()) => self.hca_table_bytes() + control::TASK_BYTES,
            Err(_) => usize::MAX,
        }
    }
}

impl<P: Platform> Device<P> {
    /// The DMA memory that the card holds at present, apart from queues and regions.
    pub fn card_memory(&self) -> CardMemory {
        let len = |block: &Option<DmaBlock>| block.as_ref().map_or(0, DmaBlock::len);
        CardMemory {
            firmware: len(&self.hca.icm.firmware_area),
            auxiliary: len(&self.hca.icm.auxiliary),
            contexts: len(&self.hca.icm.contexts),
            control: len(&self.hca.control_block),
        }
    }

    /// How full a table is. Capacities are known once the card has been running.
    pub fn usage(&self, kind: ResourceKind) -> Usage {
        let (used, capacity) = match kind {
            ResourceKind::TranslationEntry => self.hca.tables.mtt.usage(),
            ResourceKind::MulticastAttachment => self.hca.tables.groups.usage(),
            _ => self.hca.tables.numbers(kind).usage(),
        };
        Usage { used, capacity }
    }
}
