//! A small driver that will do whatever a test says, right or wrong.
//!
//! Its offsets are written out from Linux's and iPXE's sources, so that it shares none with the
//! card. Dropping a rig fails the test if its card has a violation that nobody expected.

mod bytes;
mod firmware;
mod ram;
mod subnet;

use std::cell::{RefCell, RefMut};
use std::rc::Rc;
use std::time::Duration;

use bareverbs_sim::{
    CableId, Card, CardType, Fabric, HostMemory, Model, NodeId, Opcode, Rule, Status,
};
pub(crate) use bytes::Bytes;
pub(crate) use firmware::*;
use ram::{RAM, Ram};

pub(crate) const PAGE: u64 = 4096;
pub(crate) const HCR: u64 = 0x80680;
pub(crate) const OWNERSHIP: u64 = 0x8069c;
pub(crate) const RESET: u64 = 0xf0010;
pub(crate) const RESET_SEMAPHORE: u64 = 0xf03fc;
pub(crate) const GO: u32 = 1 << 23;
pub(crate) const EVENT: u32 = 1 << 22;
pub(crate) const TOGGLE: u32 = 1 << 21;

pub(crate) struct Rig {
    fabric: Rc<RefCell<Fabric>>,
    pub(crate) node: NodeId,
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
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.card().violations(), []);
        }
    }
}
