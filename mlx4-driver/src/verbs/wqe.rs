//! The layout of work queue entries, with the names of Linux's `mlx4_wqe_*_seg`.

use bitfield_struct::bitfield;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromZeros, Immutable, IntoBytes};

/// A WQE's size is counted in these, and an SGE takes one.
pub(crate) const UNIT: usize = 16;
/// The card prefetches a send queue in these.
pub(crate) const CHUNK: usize = 64;
/// The first word of a chunk that the card must not use yet.
pub(crate) const STAMP: u32 = u32::MAX;
/// The size field has six bits.
pub(crate) const LONGEST: usize = 63 * UNIT;
/// A read request may be no longer than this.
pub(crate) const LONGEST_READ: usize = 512;
/// A byte count with this bit heads inline data instead of an SGE.
pub(crate) const INLINE_SEG: u32 = 1 << 31;
pub(crate) const INLINE_HEADER: usize = size_of::<u32>();
/// The most that one SGE can hold without turning into an inline header.
pub(crate) const LONGEST_SEGMENT: usize = INLINE_SEG as usize - 1;
/// The lkey that ends a receive's list.
pub(crate) const INVALID_LKEY: u32 = 0x100;
pub(crate) const AFTER_CTRL: usize = size_of::<CtrlSeg>();
pub(crate) const AFTER_RADDR: usize = AFTER_CTRL + size_of::<RaddrSeg>();
/// The headers of a management datagram: Ethernet with a VLAN tag, IPv6, UDP, BTH and DETH.
pub(crate) const LONGEST_HEADERS: usize = 18 + 40 + 8 + 12 + 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Opcode {
    SendInval = 0x01,
    RdmaWrite = 0x08,
    RdmaWriteImm = 0x09,
    Send = 0x0a,
    SendImm = 0x0b,
    RdmaRead = 0x10,
    AtomicCs = 0x11,
    AtomicFa = 0x12,
    BindMw = 0x18,
    Fmr = 0x19,
    LocalInval = 0x1b,
}

/// The first segment of every send WQE, in the CPU's byte order.
///
/// Its words are built from constants, since a bitfield's methods are not inlined into other crates.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct CtrlSeg {
    /// The owner bit, with BlueFlame the WQE counter in bits 8 to 23, and the opcode.
    pub(crate) owner_opcode: u32,
    /// With BlueFlame the QPN in the upper three bytes, which on a special queue pair hold the
    /// Ethernet priority. Then the fence bit, and the size in [`UNIT`]s.
    pub(crate) qpn_vlan: u32,
    /// In the upper three bytes the peer's XRC SRQ, or the link details of a packet whose headers
    /// software built. Then the flags.
    pub(crate) srcrb_flags: u32,
    pub(crate) imm: u32,
}

impl CtrlSeg {
    /// The WQE is the card's when this bit is the parity of its pass round the ring.
    pub(crate) const OWNER: u32 = 1 << 31;
    /// Where the counter, the QPN and the SRQ number start in their words.
    pub(crate) const NUMBER_SHIFT: u32 = 8;

    pub(crate) const FENCE: u32 = 1 << 6;
    pub(crate) const SIZE: u32 = Self::FENCE - 1;

    pub(crate) const STRONG_ORDER: u32 = 1 << 7;
    /// The request is signalled.
    pub(crate) const CQ_UPDATE: u32 = 3 << 2;
    /// On a raw Ethernet queue pair: append no ICRC.
    pub(crate) const SOLICITED: u32 = 1 << 1;
    #[cfg(feature = "roce")]
    pub(crate) const FORCE_LOOPBACK: u32 = 1;

    /// That of an unsignalled request.
    #[inline]
    pub(crate) const fn new(opcode: Opcode) -> Self {
        Self {
            owner_opcode: opcode as u32,
            qpn_vlan: 0,
            srcrb_flags: 0,
            imm: 0,
        }
    }

    /// Sets the upper three bytes of `srcrb_flags`.
    #[inline]
    pub(crate) const fn set_srcrb(&mut self, srcrb: u32) {
        self.srcrb_flags = self.srcrb_flags as u8 as u32 | srcrb << Self::NUMBER_SHIFT;
    }

    /// Repeats a frame's destination, by which the card decides whether to loop it back.
    #[cfg(feature = "roce")]
    pub(crate) fn set_dmac(&mut self, destination: crate::MacAddress) {
        let [a, b, low @ ..] = destination.octets();
        self.set_srcrb(u32::from_be_bytes([0, a, b, 0]));
        self.imm = u32::from_be_bytes(low);
    }
}

/// An SGE.
#[repr(C)]
pub(crate) struct DataSeg {
    /// In a send, zero means 2 GiB.
    pub(crate) byte_count: U32,
    pub(crate) lkey: U32,
    pub(crate) addr: U64,
}

#[derive(Clone, Copy, Debug, FromZeros, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct RaddrSeg {
    pub(crate) raddr: U64,
    pub(crate) rkey: U32,
    reserved: U32,
}

impl RaddrSeg {
    #[inline]
    pub(crate) fn new(raddr: u64, rkey: u32) -> Self {
        Self {
            raddr: raddr.into(),
            rkey: rkey.into(),
            reserved: 0.into(),
        }
    }
}

#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct AtomicSeg {
    pub(crate) swap_add: U64,
    pub(crate) compare: U64,
}

/// The first word of a bind or a fast registration.
#[bitfield(u32, order = Msb, repr = U32, from = U32::new, into = U32::get)]
#[derive(IntoBytes, Immutable)]
pub(crate) struct Permissions {
    pub(crate) atomic: bool,
    pub(crate) remote_write: bool,
    pub(crate) remote_read: bool,
    pub(crate) local_write: bool,
    pub(crate) local_read: bool,
    #[bits(27)]
    __: u32,
}

#[bitfield(u32, order = Msb, repr = U32, from = U32::new, into = U32::get)]
#[derive(IntoBytes, Immutable)]
pub(crate) struct BindFlags2 {
    pub(crate) type_2: bool,
    pub(crate) zero_based: bool,
    #[bits(30)]
    __: u32,
}

#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct BindSeg {
    pub(crate) flags1: Permissions,
    pub(crate) flags2: BindFlags2,
    pub(crate) new_rkey: U32,
    pub(crate) lkey: U32,
    pub(crate) addr: U64,
    pub(crate) length: U64,
}

#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct FmrSeg {
    pub(crate) flags: Permissions,
    pub(crate) mem_key: U32,
    pub(crate) buf_list: U64,
    pub(crate) start_addr: U64,
    pub(crate) reg_len: U64,
    pub(crate) offset: U32,
    /// Its logarithm.
    pub(crate) page_size: U32,
    pub(crate) reserved: U64,
}

#[derive(Clone, Copy, Debug, Default, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct LocalInvalSeg {
    pub(crate) reserved1: U64,
    pub(crate) mem_key: U32,
    pub(crate) reserved2: [U32; 5],
}

#[bitfield(u32, order = Msb, repr = U32, from = U32::new, into = U32::get)]
#[derive(IntoBytes, Immutable)]
pub(crate) struct PortPd {
    #[bits(2)]
    __: u8,
    pub(crate) vlan_present: bool,
    #[bits(5)]
    pub(crate) port: u8,
    #[bits(24)]
    pub(crate) pd: u32,
}

/// Where a datagram goes. Up to `dgid` it is an address vector, `mlx4_av`.
#[derive(Clone, Copy, Debug, Default, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct DatagramSeg {
    pub(crate) port_pd: PortPd,
    pub(crate) reserved1: u8,
    pub(crate) g_slid: u8,
    pub(crate) dlid: U16,
    pub(crate) reserved2: u8,
    pub(crate) gid_index: u8,
    pub(crate) stat_rate: u8,
    pub(crate) hop_limit: u8,
    pub(crate) sl_tclass_flowlabel: U32,
    pub(crate) dgid: [u8; 16],
    pub(crate) dqpn: U32,
    pub(crate) qkey: U32,
    pub(crate) vlan: U16,
    pub(crate) mac: [u8; 6],
}

/// How many bytes fit inline between `offset` and the end of a WQE of `stride` bytes.
pub(crate) const fn inline_room(offset: usize, stride: usize) -> usize {
    let end = if stride < LONGEST { stride } else { LONGEST };
    let chunks = end.div_ceil(CHUNK) - offset / CHUNK;
    (end - offset).saturating_sub(chunks * INLINE_HEADER)
}

/// Where `len` bytes of inline data end if they start at `offset`.
pub(crate) const fn inline_end(mut offset: usize, mut len: usize) -> usize {
    while len > chunk_room(offset) {
        len -= chunk_room(offset);
        offset = (offset + 1).next_multiple_of(CHUNK);
    }
    (offset + INLINE_HEADER + len).next_multiple_of(UNIT)
}

/// How many bytes fit inline between `offset` and the end of its chunk.
#[inline]
pub(crate) const fn chunk_room(offset: usize) -> usize {
    CHUNK - offset % CHUNK - INLINE_HEADER
}
