//! A ring of CQEs, and their layout with the names of Linux's `mlx4_cqe`.

use core::mem::offset_of;
use core::ops::Range;

use bareverbs_hal::Bus;
use bitfield_struct::bitfield;
use zerocopy::FromBytes;
use zerocopy::big_endian::{U16, U32};

use super::arming::Purpose;
use super::ring::{DoorbellRecord, Entry, Ring, Shape};
use crate::CqNumber;
use crate::RemoteKey;

/// The card hears of our progress once in this many CQEs, which keeps a shared cache line quiet.
const REPORT_EVERY: u32 = 64;
/// Beyond the requests: CQEs read but not reported, a resize marker, and one the card keeps free.
const SLACK: u32 = REPORT_EVERY + 2;
/// What firmware itself fills a new ring with; it has the owner bit set.
const UNUSED: u32 = 0xcccc_cccc;
/// Queue numbers and the consumer index have 24 bits.
const NUMBER_MASK: u32 = (1 << 24) - 1;
/// The words of the doorbell record.
const SET_CI: usize = 0;
const ARM: usize = 1;

#[repr(C)]
struct Layout {
    vlan_my_qpn: U32,
    message: MessageFields,
    byte_cnt: U32,
    wqe_index: U16,
    /// These two are a checksum, unless the request failed.
    vendor_err_syndrome: u8,
    syndrome: u8,
    /// In the last byte.
    owner_sr_opcode: U32,
}

const CQE: usize = size_of::<Layout>();

/// What a receive's CQE says about the message. None of it is needed to keep the rings sound.
#[derive(Clone, Copy, Debug, Default, FromBytes)]
#[repr(C, align(4))]
pub(crate) struct MessageFields {
    /// Immediate data, the invalidated rkey, or a management datagram's P_Key index.
    pub(crate) immed_rss_invalid: U32,
    pub(crate) g_mlpath_rqpn: U32,
    pub(crate) sl_vid: U16,
    /// On InfiniBand the first two bytes are the sender's LID.
    pub(crate) smac: [u8; 6],
}

impl MessageFields {
    #[inline]
    pub(crate) fn source(&self) -> GMlpathRqpn {
        GMlpathRqpn(self.g_mlpath_rqpn.get())
    }

    #[inline]
    pub(crate) fn immediate(&self, sr_opcode: u8) -> Option<u32> {
        matches!(
            sr_opcode,
            opcode::RECV_RDMA_WRITE_IMM | opcode::RECV_SEND_IMM
        )
        .then(|| self.immed_rss_invalid.get())
    }

    #[inline]
    pub(crate) fn invalidated(&self, sr_opcode: u8) -> Option<RemoteKey> {
        (sr_opcode == opcode::RECV_SEND_INVAL).then(|| RemoteKey::new(self.immed_rss_invalid.get()))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct GMlpathRqpn(u32);

impl GMlpathRqpn {
    #[inline]
    pub(crate) fn has_grh(self) -> bool {
        self.0 >> 31 != 0
    }

    #[inline]
    pub(crate) fn path_bits(self) -> u8 {
        (self.0 >> 24) as u8 % 128
    }

    /// The sender's queue pair, or with XRC our shared receive queue.
    #[inline]
    pub(crate) fn rqpn(self) -> u32 {
        self.0 & NUMBER_MASK
    }
}

/// The first word of a CQE, left in the card's byte order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes)]
pub(crate) struct VlanMyQpn(u32);

impl VlanMyQpn {
    #[inline]
    pub(crate) fn qpn(self) -> u32 {
        u32::from_be(self.0) & NUMBER_MASK
    }

    #[inline]
    pub(crate) fn has_vlan(self) -> bool {
        const CVLAN_PRESENT: u32 = 1 << 29;
        u32::from_be(self.0) & CVLAN_PRESENT != 0
    }
}

/// The values of `owner_sr_opcode`. That of a send is `IS_SEND` with its WQE's opcode.
pub(crate) mod opcode {
    use core::ops::Range;

    pub(crate) const OWNER: u8 = 0x80;
    pub(crate) const IS_SEND: u8 = 0x40;
    pub(crate) const MASK: u8 = 0x1f;

    pub(crate) const RECV_RDMA_WRITE_IMM: u8 = 0x00;
    pub(crate) const RECV_SEND: u8 = 0x01;
    pub(crate) const RECV_SEND_IMM: u8 = 0x02;
    pub(crate) const RECV_SEND_INVAL: u8 = 0x03;
    pub(crate) const RESIZE: u8 = 0x16;
    pub(crate) const ERROR: u8 = 0x1e;

    /// A send, write, read or atomic that succeeded.
    pub(crate) const SENT: Range<u8> = IS_SEND..IS_SEND + RESIZE;
    /// A receive that succeeded.
    pub(crate) const RECEIVED: Range<u8> = RECV_RDMA_WRITE_IMM..RECV_SEND_INVAL + 1;
}

/// A CQE that the card has written. Each field may hold anything.
pub(crate) struct Cqe<'a, B> {
    entry: Entry<'a, B, CQE>,
    /// Its `owner_sr_opcode` without the owner bit.
    pub(crate) sr_opcode: u8,
}

impl<'a, B: Bus> Cqe<'a, B> {
    /// The CQE in `entry`, if it has the `owner` bit and one of `opcodes`.
    #[inline]
    fn new(entry: Entry<'a, B, CQE>, owner: u32, opcodes: Range<u8>) -> Option<Self> {
        const SHIFT: u32 = u32::BITS - u8::BITS;
        // With the last byte on top, one comparison tests both.
        let word = entry
            .load32(offset_of!(Layout, owner_sr_opcode))
            .swap_bytes();
        let above = word.wrapping_sub(owner | u32::from(opcodes.start) << SHIFT);
        if above >= u32::from(opcodes.end - opcodes.start) << SHIFT {
            return None;
        }
        entry.bus.order_loads();
        let sr_opcode = (above >> SHIFT) as u8 + opcodes.start;
        Some(Self { entry, sr_opcode })
    }

    #[inline]
    pub(crate) fn is_send(&self) -> bool {
        self.sr_opcode & opcode::IS_SEND != 0
    }

    #[inline]
    pub(crate) fn opcode(&self) -> u8 {
        self.sr_opcode & opcode::MASK
    }

    #[inline]
    pub(crate) fn vlan_my_qpn(&self) -> VlanMyQpn {
        self.entry.read(offset_of!(Layout, vlan_my_qpn))
    }

    #[inline]
    pub(crate) fn message(&self) -> MessageFields {
        self.entry.read(offset_of!(Layout, message))
    }

    #[inline]
    pub(crate) fn byte_cnt(&self) -> u32 {
        self.entry.load32(offset_of!(Layout, byte_cnt))
    }

    /// The low bits of a send's counter, or the WQE of a shared receive queue.
    #[inline]
    pub(crate) fn wqe_index(&self) -> u16 {
        let [high, low, ..] = self
            .entry
            .load32(offset_of!(Layout, wqe_index))
            .to_be_bytes();
        u16::from_be_bytes([high, low])
    }

    pub(crate) fn bytes(&self) -> [u8; CQE] {
        self.entry.read(0)
    }

    /// Why a request failed: the syndrome, and the vendor's own.
    pub(crate) fn syndromes(&self) -> (u8, u8) {
        let word = self.entry.load32(offset_of!(Layout, wqe_index));
        let [.., vendor_err_syndrome, syndrome] = word.to_be_bytes();
        (syndrome, vendor_err_syndrome)
    }
}

/// The second word of the doorbell record, and the first of the doorbell.
#[bitfield(u32, order = Msb)]
struct Arm {
    #[bits(2)]
    __: u8,
    #[bits(2)]
    sequence: u8,
    #[bits(2)]
    __: u8,
    any: bool,
    solicited: bool,
    /// In the record the consumer index, and in the doorbell the CQN.
    #[bits(24)]
    number: u32,
}

pub(crate) struct CqRing {
    ring: Ring<CQE>,
    /// CQEs consumed, counting on past the end of the ring.
    cons_index: u32,
    /// The owner bit of the pass that `cons_index` is in, as bit 31.
    owner: u32,
    record: DoorbellRecord,
    /// The ring that takes over at a resize marker.
    pub(crate) resized: Option<Ring<CQE>>,
}

impl CqRing {
    /// The card counts CQEs in 24 bits, and must tell one pass from the next.
    pub(crate) const MOST_ENTRIES: u32 = 1 << 22;

    /// The entries of a ring that `requests` outstanding requests cannot overflow.
    pub(crate) const fn entries_for(requests: u32) -> u32 {
        (requests + SLACK).next_power_of_two()
    }

    pub(crate) const fn requests_for(entries: u32) -> u32 {
        entries.saturating_sub(SLACK)
    }

    pub(crate) const fn shape(entries: u32) -> Shape {
        let stride = CQE as u32;
        Shape { entries, stride }
    }

    pub(crate) fn new(ring: Ring<CQE>, record: DoorbellRecord, bus: &impl Bus) -> Self {
        for index in 0..ring.entries() {
            for offset in (0..CQE).step_by(size_of::<u32>()) {
                ring.entry(index, bus).store32(offset, UNUSED);
            }
        }
        Self {
            ring,
            cons_index: 0,
            owner: 0,
            record,
            resized: None,
        }
    }

    pub(crate) fn entries(&self) -> u32 {
        self.ring.entries()
    }

    /// The next CQE, if the card has written it.
    #[inline]
    pub(crate) fn peek<'a, B: Bus>(&self, bus: &'a B) -> Option<Cqe<'a, B>> {
        Cqe::new(
            self.ring.entry(self.cons_index, bus),
            self.owner,
            0..opcode::OWNER,
        )
    }

    /// Each CQE from the next to the end of the ring, if the card has written it with one of `opcodes`.
    #[inline]
    pub(crate) fn peek_ahead<'a, B: Bus>(
        &self,
        opcodes: Range<u8>,
        bus: &'a B,
    ) -> impl Iterator<Item = Option<Cqe<'a, B>>> + use<'a, B> {
        let (entries, owner) = (self.ring.rest_of_pass(self.cons_index, bus), self.owner);
        entries.map(move |entry| Cqe::new(entry, owner, opcodes.clone()))
    }

    /// Passes `count` CQEs. Nothing has been posted since the first of them was read, so the card
    /// cannot yet need their room.
    #[inline]
    pub(crate) fn consume(&mut self, count: u32, bus: &impl Bus) {
        self.cons_index = self.cons_index.wrapping_add(count);
        if self.cons_index % REPORT_EVERY < count {
            self.set_ci(bus);
        }
    }

    /// Tells the card that it may reuse every CQE consumed. Each pass starts with this.
    #[inline]
    fn set_ci(&mut self, bus: &impl Bus) {
        self.owner = u32::from(self.ring.is_odd_pass(self.cons_index)) << (u32::BITS - 1);
        bus.order_loads();
        self.record.set(SET_CI, self.cons_index & NUMBER_MASK, bus);
    }

    /// How many CQEs the card has written that have not been consumed.
    pub(crate) fn waiting(&self, bus: &impl Bus) -> u32 {
        let is_written = |ahead: &u32| {
            let index = self.cons_index.wrapping_add(*ahead);
            let word = (self.ring.entry(index, bus)).load32(offset_of!(Layout, owner_sr_opcode));
            (word as u8 & opcode::OWNER != 0) == self.ring.is_odd_pass(index)
        };
        (0..self.entries()).take_while(is_written).count() as u32
    }

    /// Passes a resize marker: the card has gone on in the new ring.
    pub(crate) fn switch_rings(&mut self, bus: &impl Bus) {
        if let Some(ring) = self.resized.take() {
            self.ring = ring;
        }
        self.cons_index = self.cons_index.wrapping_add(1);
        self.set_ci(bus);
    }

    /// CQEs consumed, counting on past the end of the ring.
    #[inline]
    pub(crate) fn cons_index(&self) -> u32 {
        self.cons_index
    }

    /// Notes a request for an event in the record, and returns the doorbell that must follow.
    pub(crate) fn arm(
        &mut self,
        cqn: CqNumber,
        events: u8,
        purpose: Purpose,
        bus: &impl Bus,
    ) -> [u8; 8] {
        self.set_ci(bus);
        arm_doorbell(&self.record, cqn, self.cons_index, events, purpose, bus)
    }
}

/// As [`CqRing::arm`], for whoever has only the record, and a consumer index that is not ahead.
pub(crate) fn arm_doorbell(
    record: &DoorbellRecord,
    cqn: CqNumber,
    cons_index: u32,
    events: u8,
    purpose: Purpose,
    bus: &impl Bus,
) -> [u8; 8] {
    let (cons_index, solicited) = (cons_index & NUMBER_MASK, purpose == Purpose::SolicitedEvent);
    let arm = Arm::new()
        .with_sequence(events.wrapping_add(1) % 4)
        .with_any(!solicited)
        .with_solicited(solicited);
    record.set(ARM, arm.with_number(cons_index).0, bus);
    (u64::from(arm.with_number(cqn.get()).0) << u32::BITS | u64::from(cons_index)).to_be_bytes()
}

#[cfg(test)]
mod tests {
    use core::ptr::NonNull;

    use bareverbs_hal::CoherentBus;
    use zerocopy::IntoBytes;

    use super::*;

    const SHAPE: Shape = CqRing::shape(CqRing::entries_for(1));

    fn with_cq(test: impl FnOnce(CqRing)) {
        let mut memory = [0u64; SHAPE.bytes() / 8 + 1];
        let memory = NonNull::from(memory.as_mut_bytes());
        // SAFETY: the memory outlives both rings, and is not used otherwise.
        let (ring, record) = unsafe {
            let record = Ring::new(memory, SHAPE.bytes(), DoorbellRecord::SHAPE);
            (Ring::new(memory, 0, SHAPE), record)
        };
        test(CqRing::new(ring, record, &CoherentBus));
    }

    #[test]
    fn a_pass_ends_where_the_ring_does() {
        with_cq(|mut cq| {
            for consumed in 0..3 * SHAPE.entries {
                let left = cq.peek_ahead(opcode::SENT, &CoherentBus).count() as u32;
                assert_eq!(left, SHAPE.entries - consumed % SHAPE.entries);
                cq.consume(1, &CoherentBus);
            }
        });
    }

    #[test]
    fn a_failure_has_both_syndromes() {
        with_cq(|cq| {
            let entry = cq.ring.entry(0, &CoherentBus);
            entry.store_bytes(0x18, &[0x12, 0x34, 0x88, 0x13, 0, 0, 0, 0x5e]);
            let cqe = cq.peek(&CoherentBus).unwrap();
            assert_eq!((cqe.is_send(), cqe.opcode()), (true, opcode::ERROR));
            assert_eq!((cqe.wqe_index(), cqe.syndromes()), (0x1234, (0x13, 0x88)));
        });
    }
}
