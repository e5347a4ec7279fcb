//! Where each table lies in the card's context address space, and in host memory.
//!
//! The space starts with four sparse cMPT tables 1 GiB apart. The other tables follow, largest
//! first, so that each is aligned to its size with no gaps. All of it is mapped once, at start.

use crate::hw::{Opcode, PAGE};
use crate::{Error, Profile, mcg};

/// The stretches of context addresses that have memory: the packed tables, then each cMPT.
pub(crate) const REGIONS: usize = 5;
/// QP0 and QP1 of two ports, in a block of eight.
pub(crate) const SPECIAL_QPS: u32 = 8;
const LOG_CMPT_ENTRIES: u32 = 24;
/// Above any layout that a valid profile gives on a real card, and within a 32-bit host.
const MAX_HOST_BYTES: u64 = 1 << 31;

/// The packed tables.
#[derive(Clone, Copy)]
pub(crate) enum TableId {
    Qp,
    ReadResponses,
    AlternatePath,
    Auxiliary,
    Srq,
    Cq,
    Eq,
    Mpt,
    Mtt,
    Multicast,
}
const TABLES: usize = TableId::Multicast as usize + 1;

/// What the firmware says about its tables.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CardTables {
    pub(crate) entry_bytes: [u16; TABLES],
    pub(crate) cmpt_entry_bytes: u16,
    pub(crate) reserved_qps: u32,
    pub(crate) reserved_srqs: u32,
    pub(crate) reserved_cqs: u32,
    pub(crate) reserved_mpts: u32,
    pub(crate) reserved_mtts: u32,
    /// Event queues that need a context.
    pub(crate) event_queues: u32,
}

impl CardTables {
    /// The largest of each value in the logs of real cards.
    pub(crate) const LARGEST_KNOWN: Self = Self {
        entry_bytes: [256, 32, 64, 1, 128, 128, 128, 64, 8, mcg::ENTRY_BYTES],
        cmpt_entry_bytes: 64,
        reserved_qps: 64,
        reserved_srqs: 64,
        reserved_cqs: 128,
        reserved_mpts: 256,
        reserved_mtts: crate::profile::MOST_RESERVED_MTTS,
        event_queues: 1024,
    };

    /// The first number of the special block, which must be aligned to its size.
    pub(crate) const fn special_qp_base(&self) -> u32 {
        self.reserved_qps.next_multiple_of(SPECIAL_QPS)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct IcmLayout {
    /// From the start of the packed tables, in context addresses and in host memory alike.
    offsets: [u32; TABLES],
    log_entries: [u8; TABLES],
    region_bytes: [u32; REGIONS],
    cmpt_stride: u64,
}

impl IcmLayout {
    pub(crate) fn new(profile: &Profile, card: &CardTables) -> Result<Self, Error> {
        let qps = card.special_qp_base() + SPECIAL_QPS + profile.queue_pairs;
        let qps = qps.next_power_of_two();
        let entries = [
            qps,
            qps * profile.responder_depth.next_power_of_two(),
            qps,
            qps,
            card.reserved_srqs + profile.shared_receive_queues,
            card.reserved_cqs + profile.completion_queues,
            card.event_queues + profile.interrupt_vectors,
            card.reserved_mpts + profile.memory_keys,
            profile.translation_table_len(),
            mcg::TABLE_ENTRIES.into(),
        ];
        let mut log_entries = [0; TABLES];
        for (log, count) in log_entries.iter_mut().zip(&entries) {
            *log = count.next_power_of_two().ilog2() as u8;
        }
        let bytes = |table: usize, entry: u16| {
            (u64::from(entry).next_power_of_two() << log_entries[table]).max(PAGE as u64)
        };
        let sizes: [u64; TABLES] =
            core::array::from_fn(|table| bytes(table, card.entry_bytes[table]));
        let cmpt = |table: TableId| bytes(table as usize, card.cmpt_entry_bytes);
        let region_bytes = [
            sizes.iter().sum(),
            cmpt(TableId::Qp),
            cmpt(TableId::Srq),
            cmpt(TableId::Cq),
            cmpt(TableId::Eq),
        ];
        if region_bytes.iter().sum::<u64>() >= MAX_HOST_BYTES {
            return Err(Error::BadReply {
                command: Opcode::QueryDevCap,
                field: "context size for this profile",
            });
        }
        let offsets = core::array::from_fn(|table| {
            let goes_first = |&other: &usize| (sizes[other], table) > (sizes[table], other);
            let before = (0..TABLES).filter(goes_first).map(|other| sizes[other]);
            before.sum::<u64>() as u32
        });
        Ok(Self {
            offsets,
            log_entries,
            region_bytes: region_bytes.map(|bytes| bytes as u32),
            cmpt_stride: u64::from(card.cmpt_entry_bytes) << LOG_CMPT_ENTRIES,
        })
    }

    fn packed_base(&self) -> u64 {
        (REGIONS as u64 - 1) * self.cmpt_stride
    }

    /// The size of the context address space.
    pub(crate) fn span(&self) -> u64 {
        self.packed_base() + u64::from(self.region_bytes[0])
    }

    /// The memory behind it.
    pub(crate) fn host_bytes(&self) -> usize {
        self.host_offset(REGIONS)
    }

    /// Where `region` starts in that memory.
    pub(crate) fn host_offset(&self, region: usize) -> usize {
        self.region_bytes.iter().take(region).sum::<u32>() as usize
    }

    /// The context address and size of `region`.
    pub(crate) fn region(&self, region: usize) -> (u64, usize) {
        let address = match region {
            0 => self.packed_base(),
            _ => (region as u64 - 1) * self.cmpt_stride,
        };
        (address, self.region_bytes[region] as usize)
    }

    /// Where `table` starts in host memory.
    pub(crate) fn offset(&self, table: TableId) -> usize {
        self.offsets[table as usize] as usize
    }

    /// The context address of `table`.
    pub(crate) fn address(&self, table: TableId) -> u64 {
        self.packed_base() + self.offset(table) as u64
    }

    pub(crate) fn log_entries(&self, table: TableId) -> u8 {
        self.log_entries[table as usize]
    }
}
