//! Starting firmware: ICM, the tables and the first EQ.

use bareverbs_sim::{Opcode, Status};

use super::{Bytes, PAGE, Rig};

/// The ICM layout: 1024 QPs and MPTs, 256 CQs and SRQs, 32 EQs, 128 groups and 16,384 MTT entries.
pub(crate) const TABLES: u64 = 4 << 30;
pub(crate) const READS: u64 = TABLES;
pub(crate) const QPS: u64 = TABLES + 0x8_0000;
pub(crate) const MTTS: u64 = TABLES + 0xc_0000;
pub(crate) const MPTS: u64 = TABLES + 0xe_0000;
const ALTERNATE_PATHS: u64 = TABLES + 0xf_0000;
pub(crate) const CQS: u64 = TABLES + 0x10_0000;
const SRQS: u64 = TABLES + 0x10_8000;
const EQS: u64 = TABLES + 0x11_0000;
const GROUPS: u64 = TABLES + 0x11_2000;
const AUXILIARY: u64 = TABLES + 0x11_4000;
pub(crate) const ICM_BYTES: u64 = TABLES + 0x11_5000;

/// The EQ that [`Rig::boot`] makes, which takes every event.
pub(crate) const EQ: u32 = 28;
pub(crate) const EQ_ENTRIES: u32 = 128;
pub(crate) const VECTOR: u16 = 3;

impl Rig {
    /// Maps `pages` of new memory, from `icm_address` on if it is ICM. Returns the bus address.
    pub(crate) fn map(
        &mut self,
        opcode: Opcode,
        icm_address: u64,
        pages: u64,
    ) -> Result<u64, Status> {
        let address = self.allocate(pages * PAGE);
        let (mut mailbox, mut offset) = (Vec::new(), 0);
        for log_pages in (0..u64::from(u64::BITS))
            .rev()
            .filter(|bit| pages >> bit & 1 != 0)
        {
            mailbox.extend(
                Bytes::zeroed(16)
                    .with64(0, icm_address + offset)
                    .with64(8, (address + offset) | log_pages)
                    .0,
            );
            offset += PAGE << log_pages;
        }
        self.give(opcode, 0, pages.count_ones(), &Bytes(mailbox))
            .map(|_| address)
    }

    pub(crate) fn run_firmware(mut self) -> Self {
        let pages = self.query(Opcode::QUERY_FW, 0).unwrap().get(0, 2);
        self.map(Opcode::MAP_FA, 0, pages).unwrap();
        self.order(Opcode::RUN_FW, 0).unwrap();
        self
    }

    /// Starts firmware and maps all of ICM.
    pub(crate) fn map_icm(self) -> Self {
        let mut rig = self.run_firmware();
        let pages = rig.command(Opcode::SET_ICM_SIZE, 0, 0, ICM_BYTES).unwrap();
        rig.map(Opcode::MAP_ICM_AUX, 0, pages).unwrap();
        for control_table in 0..4 {
            rig.map(Opcode::MAP_ICM, control_table << 30, 16).unwrap();
        }
        rig.tables = rig
            .map(Opcode::MAP_ICM, TABLES, (ICM_BYTES - TABLES) / PAGE)
            .unwrap();
        rig
    }

    /// `INIT_HCA`'s mailbox: 16 reads a QP, 32-byte entries, windows on, UD ports checked.
    pub(crate) fn hca_parameters() -> Bytes {
        Bytes::zeroed(0x200)
            .with8(0x00, 2)
            .with32(0x14, 1)
            .with64(0x30, QPS | 10)
            .with64(0x48, SRQS | 8)
            .with64(0x50, CQS | 8)
            .with64(0x60, ALTERNATE_PATHS)
            .with64(0x70, AUXILIARY)
            .with64(0x80, EQS | 5)
            .with64(0x90, READS | 4)
            .with64(0xc0, GROUPS)
            .with8(0xd3, 6)
            .with8(0xd7, 6)
            .with8(0xdb, 7)
            .with64(0xf0, MPTS)
            .with8(0xf8, 0x80)
            .with8(0xfb, 10)
            .with64(0x100, MTTS)
            .with8(0x12a, 10)
    }

    pub(crate) fn open(self, parameters: &Bytes) -> Self {
        let mut rig = self.map_icm();
        rig.give(Opcode::INIT_HCA, 0, 0, parameters).unwrap();
        rig
    }

    /// Opens the HCA, with windows if the card has them, and makes [`EQ`].
    pub(crate) fn boot(self) -> Self {
        let mut rig = self.map_icm();
        let windows = rig.query(Opcode::QUERY_DEV_CAP, 0).unwrap().0[0x45] & 1;
        let parameters = Self::hca_parameters().with8(0xf8, windows << 7);
        rig.give(Opcode::INIT_HCA, 0, 0, &parameters).unwrap();
        let context = rig.eq_context();
        rig.give(Opcode::SW2HW_EQ, 0, EQ, &context).unwrap();
        rig.command(Opcode::MAP_EQ, 0, EQ, u64::MAX).unwrap();
        rig
    }

    /// Writes MTT entries for `pages` straight into ICM. Returns their byte offset in the table.
    pub(crate) fn write_mtts(&mut self, pages: impl IntoIterator<Item = u64>) -> u64 {
        let first = self.next_mtt;
        for page in pages {
            self.poke(
                self.tables + (MTTS - TABLES) + self.next_mtt * 8,
                &(page | 1).to_be_bytes(),
            );
            self.next_mtt += 1;
        }
        first * 8
    }

    /// The context of an armed EQ on a new ring, which becomes `eq_ring`.
    pub(crate) fn eq_context(&mut self) -> Bytes {
        (self.eq_ring, self.events_read) = (self.allocate(2 * PAGE), 0);
        let mtts = self.write_mtts([self.eq_ring, self.eq_ring + PAGE]);
        Bytes::zeroed(64)
            .with32(0, 9 << 8)
            .with8(0x0c, EQ_ENTRIES.ilog2() as u8)
            .with16(0x16, VECTOR)
            .with64(0x18, mtts)
    }

    pub(crate) fn ring_eq(&self, consumer: u32, arm: bool) {
        let offset = u64::from(EQ / 4) * PAGE + 0x800 + 8 * u64::from(EQ % 4);
        self.write_uar(offset, &(consumer | u32::from(arm) << 31).to_be_bytes());
    }

    /// Takes the entries that have reached [`EQ`]. Byte 1 of each is its type.
    pub(crate) fn events(&mut self) -> Vec<Bytes> {
        let mut events = Vec::new();
        loop {
            let entry = self.peek(
                self.eq_ring + u64::from(self.events_read % EQ_ENTRIES) * 32,
                32,
            );
            if (entry.0[31] & 0x80 != 0) != (self.events_read & EQ_ENTRIES != 0) {
                self.ring_eq(self.events_read, false);
                return events;
            }
            events.push(entry);
            self.events_read += 1;
        }
    }
}
