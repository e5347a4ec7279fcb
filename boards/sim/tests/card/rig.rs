//! A small driver that will do whatever a test says, right or wrong.
//!
//! Its offsets are written out from Linux's and iPXE's sources, so that it shares none with the
//! card. Dropping a rig fails the test if its card has a violation that nobody expected.

use std::cell::{RefCell, RefMut};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bareverbs_sim::{
    CableId, Card, CardType, DmaFault, Fabric, HostMemory, Model, NodeId, Opcode, Rule, Status,
};

pub(crate) const PAGE: u64 = 4096;
pub(crate) const HCR: u64 = 0x80680;
pub(crate) const OWNERSHIP: u64 = 0x8069c;
pub(crate) const RESET: u64 = 0xf0010;
pub(crate) const RESET_SEMAPHORE: u64 = 0xf03fc;
pub(crate) const GO: u32 = 1 << 23;
pub(crate) const EVENT: u32 = 1 << 22;
pub(crate) const TOGGLE: u32 = 1 << 21;

/// The ICM layout: 1024 QPs and MPTs, 256 CQs and SRQs, 64 EQs, 128 groups and 16,384 MTT entries.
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

const RAM: Range<u64> = 0x1000_0000..0x1400_0000;

struct Ram(Vec<u8>);

impl Ram {
    fn at(&mut self, address: u64, len: usize) -> Result<&mut [u8], DmaFault> {
        if !self.is_mapped(address, len as u64) {
            return Err(DmaFault { address });
        }
        Ok(&mut self.0[(address - RAM.start) as usize..][..len])
    }
}

impl HostMemory for Ram {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), DmaFault> {
        self.at(address, into.len())
            .map(|bytes| into.copy_from_slice(bytes))
    }

    fn write(&mut self, address: u64, data: &[u8]) -> Result<(), DmaFault> {
        self.at(address, data.len())
            .map(|bytes| bytes.copy_from_slice(data))
    }

    fn is_mapped(&self, address: u64, len: u64) -> bool {
        RAM.start <= address && address.saturating_add(len) <= RAM.end
    }
}

/// Big-endian fields at byte offsets.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Bytes(pub(crate) Vec<u8>);

impl Bytes {
    pub(crate) fn zeroed(len: usize) -> Self {
        Self(vec![0; len])
    }

    pub(crate) fn with(mut self, offset: usize, bytes: &[u8]) -> Self {
        self.0[offset..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    pub(crate) fn with8(self, offset: usize, value: u8) -> Self {
        self.with(offset, &[value])
    }

    pub(crate) fn with16(self, offset: usize, value: u16) -> Self {
        self.with(offset, &value.to_be_bytes())
    }

    pub(crate) fn with32(self, offset: usize, value: u32) -> Self {
        self.with(offset, &value.to_be_bytes())
    }

    pub(crate) fn with64(self, offset: usize, value: u64) -> Self {
        self.with(offset, &value.to_be_bytes())
    }

    /// The `len` bytes at `offset`, as a number.
    pub(crate) fn get(&self, offset: usize, len: usize) -> u64 {
        self.0[offset..][..len]
            .iter()
            .fold(0, |value, &byte| value << 8 | u64::from(byte))
    }
}

pub(crate) struct Rig {
    fabric: Rc<RefCell<Fabric>>,
    node: NodeId,
    next_free: u64,
    next_mtt: u64,
    toggle: u32,
    pub(crate) inbox: u64,
    pub(crate) outbox: u64,
    /// The bus address of ICM address [`TABLES`].
    pub(crate) tables: u64,
    pub(crate) eq_ring: u64,
    events_read: u32,
}

impl Rig {
    /// An enabled card with no firmware running and no cable.
    pub(crate) fn new(model: Model) -> Self {
        Self::on(Rc::new(RefCell::new(Fabric::new(0))), model)
    }

    pub(crate) fn cold() -> Self {
        Self::new(Model::new(CardType::ConnectX3, 1))
    }

    pub(crate) fn booted() -> Self {
        Self::cold().boot()
    }

    /// Two booted cards like `model`, cabled at port 1. The ports are still closed.
    pub(crate) fn pair(model: &Model) -> (Self, Self, CableId) {
        let first = Self::new(model.clone());
        let mut other = model.clone();
        other.node_guid += 16;
        let second = Self::on(Rc::clone(&first.fabric), other);
        let cable = first
            .fabric()
            .connect(first.node.port(1), second.node.port(1));
        (first.boot(), second.boot(), cable)
    }

    /// A booted card like `model` on each port of a switch. Their own ports are still closed.
    pub(crate) fn star<const CARDS: usize>(model: &Model) -> [(Self, CableId); CARDS] {
        let fabric = Rc::new(RefCell::new(Fabric::new(0)));
        let switch = fabric.borrow_mut().add_switch(model.links[0], CARDS as u8);
        std::array::from_fn(|index| {
            let mut model = model.clone();
            model.node_guid += 16 * index as u64;
            let rig = Self::on(Rc::clone(&fabric), model);
            let cable = rig
                .fabric()
                .connect(rig.node.port(1), switch.port(index as u8 + 1));
            (rig.boot(), cable)
        })
    }

    fn on(fabric: Rc<RefCell<Fabric>>, model: Model) -> Self {
        let ram = Ram(vec![0; (RAM.end - RAM.start) as usize]);
        let node = fabric.borrow_mut().add_card(Card::new(model, 0, ram));
        let (inbox, outbox, next_free) = (RAM.start, RAM.start + PAGE, RAM.start + 2 * PAGE);
        let rig = Self {
            fabric,
            node,
            next_free,
            next_mtt: 64,
            toggle: 0,
            inbox,
            outbox,
            tables: 0,
            eq_ring: 0,
            events_read: 0,
        };
        rig.enable();
        rig
    }

    pub(crate) fn fabric(&self) -> RefMut<'_, Fabric> {
        self.fabric.borrow_mut()
    }

    pub(crate) fn card(&self) -> RefMut<'_, Card> {
        RefMut::map(self.fabric(), |fabric| fabric.card_mut(self.node))
    }

    /// Takes the card's violations, which must be of `rule` and no other.
    #[track_caller]
    pub(crate) fn expect(&self, rule: Rule) {
        let seen = self.card().take_violations();
        assert!(
            !seen.is_empty() && seen.iter().all(|it| it.rule == rule),
            "expected {rule:?}, saw {seen:#?}"
        );
    }

    /// Lets `time` pass for every card on the fabric.
    pub(crate) fn wait(&self, time: Duration) {
        let mut fabric = self.fabric();
        let end = fabric.now() + time;
        while let Some(due) = fabric.next_deadline().filter(|&due| due <= end) {
            fabric.advance(due);
        }
        fabric.advance(end);
    }

    /// Zeroed memory, aligned to its size rounded up to a power of two and to a page.
    pub(crate) fn allocate(&mut self, len: u64) -> u64 {
        let address = self
            .next_free
            .next_multiple_of(len.next_power_of_two().max(PAGE));
        self.next_free = address + len;
        address
    }

    pub(crate) fn poke(&self, address: u64, data: &[u8]) {
        self.card()
            .host_mut::<Ram>()
            .unwrap()
            .write(address, data)
            .unwrap();
    }

    pub(crate) fn peek(&self, address: u64, len: usize) -> Bytes {
        Bytes(
            self.card()
                .host_mut::<Ram>()
                .unwrap()
                .at(address, len)
                .unwrap()
                .to_vec(),
        )
    }

    pub(crate) fn config(&self, offset: u16) -> u32 {
        let mut word = [0; 4];
        self.card().config_read(offset, &mut word);
        u32::from_le_bytes(word)
    }

    pub(crate) fn set_config(&self, offset: u16, value: u32) {
        self.card().config_write(offset, &value.to_le_bytes());
    }

    /// Assigns the BARs, and turns on memory decoding and bus mastering.
    pub(crate) fn enable(&self) {
        self.set_config(0x10, 0xe000_0000);
        self.set_config(0x18, 0xe080_0000);
        self.set_config(0x04, 0x6);
    }

    pub(crate) fn read(&self, offset: u64) -> u32 {
        let mut word = [0; 4];
        self.card().bar_read(0, offset, &mut word);
        u32::from_be_bytes(word)
    }

    pub(crate) fn write(&self, offset: u64, value: u32) {
        self.card().bar_write(0, offset, &value.to_be_bytes());
    }

    pub(crate) fn write_uar(&self, offset: u64, data: &[u8]) {
        self.card().bar_write(2, offset, data);
    }

    pub(crate) fn reset(&mut self) {
        self.write(RESET, 1);
        self.wait(Duration::from_secs(1));
        self.enable();
        self.toggle = 0;
    }

    /// Writes a command, with token 0x1234, and does not wait for it.
    pub(crate) fn post(&mut self, control: u32, in_param: u64, in_modifier: u32) {
        self.toggle ^= TOGGLE;
        let words = [
            (in_param >> 32) as u32,
            in_param as u32,
            in_modifier,
            0,
            self.outbox as u32,
            0x1234 << 16,
            GO | self.toggle | control,
        ];
        for (offset, word) in (HCR..).step_by(4).zip(words) {
            self.write(offset, word);
        }
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.read(HCR + 24) & (GO | TOGGLE) != self.toggle
    }

    /// Runs a command by polling, and gives its immediate result.
    pub(crate) fn command(
        &mut self,
        opcode: Opcode,
        op_modifier: u8,
        in_modifier: u32,
        in_param: u64,
    ) -> Result<u64, Status> {
        self.post(
            u32::from(op_modifier) << 12 | u32::from(opcode.0),
            in_param,
            in_modifier,
        );
        let mut pause = Duration::from_micros(20);
        while self.is_busy() {
            assert!(pause < Duration::from_secs(60), "{opcode} hangs");
            self.wait(pause);
            pause *= 2;
        }
        match Status((self.read(HCR + 24) >> 24) as u8) {
            Status::OK => Ok(u64::from(self.read(HCR + 12)) << 32 | u64::from(self.read(HCR + 16))),
            status => Err(status),
        }
    }

    /// Runs a command that takes only an input modifier.
    pub(crate) fn order(&mut self, opcode: Opcode, in_modifier: u32) -> Result<u64, Status> {
        self.command(opcode, 0, in_modifier, 0)
    }

    /// Runs a command with an input mailbox.
    pub(crate) fn give(
        &mut self,
        opcode: Opcode,
        op_modifier: u8,
        in_modifier: u32,
        input: &Bytes,
    ) -> Result<u64, Status> {
        self.poke(
            self.inbox,
            &Bytes::zeroed(PAGE as usize).with(0, &input.0).0,
        );
        self.command(opcode, op_modifier, in_modifier, self.inbox)
    }

    /// Runs a command, and gives its output mailbox.
    pub(crate) fn query(&mut self, opcode: Opcode, in_modifier: u32) -> Result<Bytes, Status> {
        self.order(opcode, in_modifier)
            .map(|_| self.peek(self.outbox, PAGE as usize))
    }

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
            .with64(0x80, EQS | 6)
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

    /// Opens the HCA and makes [`EQ`].
    pub(crate) fn boot(self) -> Self {
        let mut rig = self.open(&Self::hca_parameters());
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

    /// A LID-routed Get, or a Set if there is data.
    pub(crate) fn smp(attribute: u16, modifier: u32, data: Option<&Bytes>) -> Bytes {
        let header = [1, 1, 1, if data.is_some() { 2 } else { 1 }];
        let mad = Bytes::zeroed(256)
            .with(0, &header)
            .with16(16, attribute)
            .with32(20, modifier);
        mad.with(64, data.map_or(&[], |data| &data.0))
    }

    /// Hands `mad` to port 1's agents. Gives the attribute, or the status in the reply.
    pub(crate) fn ask(&mut self, mad: &Bytes) -> Result<Bytes, u16> {
        self.give(Opcode::MAD_IFC, 3, 1, mad).unwrap();
        match self.peek(self.outbox, 256).get(4, 2) {
            0 => Ok(self.peek(self.outbox + 64, 64)),
            status => Err(status as u16),
        }
    }

    /// Sets port 1's PortInfo to what `edit` makes of it, with no change of state unless it asks.
    pub(crate) fn edit_port(&mut self, edit: impl FnOnce(Bytes) -> Bytes) -> Result<Bytes, u16> {
        let info = self.ask(&Self::smp(0x15, 1, None))?.with16(32, 0);
        self.ask(&Self::smp(0x15, 1, Some(&edit(info))))
    }

    /// Opens both ends of a cable and waits for the link.
    pub(crate) fn train(&mut self, other: &mut Self) {
        self.order(Opcode::INIT_PORT, 1).unwrap();
        other.order(Opcode::INIT_PORT, 1).unwrap();
        self.wait(Duration::from_secs(3));
    }

    /// Does a subnet manager's work on a trained InfiniBand port.
    pub(crate) fn activate(&mut self, lid: u16) {
        self.edit_port(|info| info.with16(16, lid).with16(18, 1).with8(32, 3))
            .unwrap();
        self.edit_port(|info| info.with8(32, 4)).unwrap();
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.card().violations(), []);
        }
    }
}
