//! Send work queue entries.

use std::ops::Range;

use zerocopy::FromBytes;
use zerocopy::big_endian::{U16, U32, U64};

use super::Cx;
use super::address::Datagram;
use super::cqe::Syndrome;
use super::keys::{Accessor, Bind, FastRegister, Right, Segment};
use super::layout::words;
use crate::Rule;
use crate::chip::Chip;
use crate::layout::layout;

/// WQE sizes count segments of this many bytes.
pub(super) const SEGMENT_BYTES: usize = 16;
/// The card fetches rings in chunks of this many bytes.
pub(super) const CHUNK_BYTES: usize = 64;
/// The first word of a chunk that is not to be trusted yet.
pub(super) const STAMP: u32 = u32::MAX;
pub(super) const ATOMIC_BYTES: u32 = 8;
const LONGEST_READ_WQE: usize = 512;
/// In a segment's first word, marks data that follows in place. As a length, it is what 0 means.
const INLINE: u32 = 1 << 31;

mod opcode {
    pub(super) const NOP: u8 = 0x00;
    pub(super) const SEND_WITH_INVALIDATE: u8 = 0x01;
    pub(super) const WRITE: u8 = 0x08;
    pub(super) const WRITE_WITH_IMMEDIATE: u8 = 0x09;
    pub(super) const SEND: u8 = 0x0a;
    pub(super) const SEND_WITH_IMMEDIATE: u8 = 0x0b;
    pub(super) const SEGMENTED: u8 = 0x0e;
    pub(super) const READ: u8 = 0x10;
    pub(super) const COMPARE_SWAP: u8 = 0x11;
    pub(super) const FETCH_ADD: u8 = 0x12;
    pub(super) const BIND: u8 = 0x18;
    pub(super) const FAST_REGISTER: u8 = 0x19;
    pub(super) const INVALIDATE: u8 = 0x1b;
}

words! {
    /// `counter` is set only for BlueFlame.
    Ownership { owner: bool = 1, __: u8 = 7, counter: u16 = 16, __: u8 = 3, opcode: u8 = 5 }

    /// `qp` is set for BlueFlame; a raw Ethernet QP reads a VLAN tag and its flags there.
    Size { qp: u32 = 24, __: u8 = 1, fence: bool = 1, segments: usize = 6 }

    Flags {
        remote_srq: u32 = 24,
        strong_order: bool = 1,
        __: u8 = 1,
        transport_checksum: bool = 1,
        ip_checksum: bool = 1,
        signal: u8 = 2,
        solicited: bool = 1,
        force_loopback: bool = 1,
    }

    /// The flags of a QP whose headers software builds.
    MlxFlags {
        __: u16 = 14,
        management_lane: bool = 1,
        keeps_source_lid: bool = 1,
        __: u8 = 4,
        service_level: u8 = 4,
        __: u8 = 3,
        keeps_icrc: bool = 1,
        __: u8 = 4,
    }
}

layout! {
    pub(in crate::engine) struct Control[16] {
        0x00 => ownership: Ownership,
        0x04 => size: Size,
        0x08 => flags: Flags,
        0x0c => immediate: U32,
    }

    pub(in crate::engine) struct MlxControl[16] {
        0x08 => flags: MlxFlags,
        0x0c => destination_lid: U16,
    }

    pub(in crate::engine) struct DataSegment[16] {
        0x00 => byte_count: U32,
        0x04 => key: U32,
        0x08 => address: U64,
    }

    pub(in crate::engine) struct Segmentation[4] {
        0x00 => payload_bytes: U16,
        0x02 => header_bytes: U16,
    }

    pub(in crate::engine) struct Remote[16] {
        0x00 => address: U64,
        0x08 => key: U32,
    }

    pub(in crate::engine) struct Operands[16] {
        0x00 => swap_or_add: U64,
        0x08 => compare: U64,
    }

    pub(in crate::engine) struct Invalidate[32] {
        0x08 => key: U32,
    }
}

impl DataSegment {
    pub(super) fn decode(&self, chip: &mut Chip, qp: u32) -> Segment {
        let mut length = self.byte_count.get();
        if length == 0 {
            chip.violate(
                Rule::EmptySegment,
                format_args!("QP {qp:#x} has a data segment of 0 bytes, which means 2 GiB"),
            );
            length = INLINE;
        }
        Segment {
            key: self.key.get(),
            address: self.address.get(),
            length,
        }
    }
}

/// What rides on the last packet of a message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Extra {
    None,
    Immediate,
    Invalidate,
}

/// A request that sends nothing.
#[derive(Clone, Copy)]
pub(super) enum Local {
    Nop,
    Bind(Bind),
    FastRegister(FastRegister),
    Invalidate(u32),
}

#[derive(Clone, Copy)]
pub(super) enum Work {
    Send(Extra),
    Datagram(Datagram, Extra),
    /// A TCP frame, or an IPoIB datagram, that the card cuts up. The first piece is its headers.
    Segmented(Segmentation, Option<Datagram>),
    Write(Remote, Extra),
    Read(Remote),
    CompareSwap(Remote, Operands),
    FetchAdd(Remote, Operands),
    Local(Local),
    /// An opcode that the card does not have.
    Unknown,
}

impl Work {
    /// Whether the answer carries data, which goes where the segments say.
    pub(super) fn fetches(&self) -> bool {
        matches!(
            self,
            Self::Read(_) | Self::CompareSwap(..) | Self::FetchAdd(..)
        )
    }
}

pub(super) enum Piece {
    Inline(Vec<u8>),
    Memory(Segment),
}

impl Piece {
    fn length(&self) -> u32 {
        match self {
            Self::Inline(bytes) => bytes.len() as u32,
            Self::Memory(segment) => segment.length,
        }
    }
}

pub(super) struct Wqe {
    /// The send queue's counter at its first slot.
    pub(super) counter: u32,
    pub(super) control: Control,
    pub(super) work: Work,
    pub(super) pieces: Vec<Piece>,
    pub(super) length: u64,
}

fn take<T: FromBytes>(rest: &mut &[u8]) -> Result<T, &'static str> {
    let (value, after) = T::read_from_prefix(rest)
        .map_err(|_| "its size leaves out segments that its opcode needs")?;
    *rest = after;
    Ok(value)
}

/// The bus addresses of the page list, if `wqe` is a fast registration.
pub(super) fn page_list_of(mut wqe: &[u8]) -> Option<Range<u64>> {
    take::<Control>(&mut wqe)
        .ok()
        .filter(|control| control.ownership.opcode() == opcode::FAST_REGISTER)?;
    let request: FastRegister = take(&mut wqe).ok()?;
    let (start, bytes) = (
        request.list.get(),
        request.pages()? * size_of::<U64>() as u64,
    );
    Some(start..start.checked_add(bytes)?)
}

impl Wqe {
    /// Decodes all the bytes that a WQE's size covers, or says why the card would hang on them.
    pub(super) fn parse(
        chip: &mut Chip,
        qp: u32,
        counter: u32,
        is_datagram: bool,
        bytes: &[u8],
    ) -> Result<Self, &'static str> {
        let rest = &mut &*bytes;
        let control: Control = take(rest)?;
        let mut pieces = Vec::new();
        let work = match control.ownership.opcode() {
            opcode::NOP => Work::Local(Local::Nop),
            opcode::SEND if is_datagram => Work::Datagram(take(rest)?, Extra::None),
            opcode::SEND_WITH_IMMEDIATE if is_datagram => {
                Work::Datagram(take(rest)?, Extra::Immediate)
            }
            opcode::SEGMENTED => {
                let address = is_datagram.then(|| take(rest)).transpose()?;
                let sizes: Segmentation = take(rest)?;
                let len = usize::from(sizes.header_bytes.get());
                let padded = (size_of_val(&sizes) + len).next_multiple_of(SEGMENT_BYTES);
                let headers = rest.split_off(..padded - size_of_val(&sizes));
                let headers = headers.ok_or("the headers to repeat run past its size")?;
                pieces.push(Piece::Inline(headers[..len].to_vec()));
                Work::Segmented(sizes, address)
            }
            _ if is_datagram => Work::Unknown,
            opcode::SEND => Work::Send(Extra::None),
            opcode::SEND_WITH_IMMEDIATE => Work::Send(Extra::Immediate),
            opcode::SEND_WITH_INVALIDATE => Work::Send(Extra::Invalidate),
            opcode::WRITE => Work::Write(take(rest)?, Extra::None),
            opcode::WRITE_WITH_IMMEDIATE => Work::Write(take(rest)?, Extra::Immediate),
            opcode::READ if bytes.len() > LONGEST_READ_WQE => {
                return Err("an RDMA read may take at most 512 bytes");
            }
            opcode::READ => Work::Read(take(rest)?),
            opcode::COMPARE_SWAP => Work::CompareSwap(take(rest)?, take(rest)?),
            opcode::FETCH_ADD => Work::FetchAdd(take(rest)?, take(rest)?),
            opcode::BIND => Work::Local(Local::Bind(take(rest)?)),
            opcode::FAST_REGISTER => Work::Local(Local::FastRegister(take(rest)?)),
            opcode::INVALIDATE => {
                Work::Local(Local::Invalidate(take::<Invalidate>(rest)?.key.get()))
            }
            _ => Work::Unknown,
        };
        while !rest.is_empty() && !matches!(work, Work::Local(_) | Work::Unknown) {
            let (offset, mut after_header) = (bytes.len() - rest.len(), *rest);
            let header = take::<U32>(&mut after_header)?.get();
            if header & INLINE == 0 {
                pieces.push(Piece::Memory(take::<DataSegment>(rest)?.decode(chip, qp)));
                continue;
            }
            let data = after_header.get(..(header & !INLINE) as usize);
            let data = data.ok_or(if header == STAMP {
                "its size covers a chunk that is still stamped"
            } else {
                "an inline segment runs past its size"
            })?;
            let taken = size_of::<U32>() + data.len();
            if offset % CHUNK_BYTES + taken > CHUNK_BYTES {
                let message = format_args!(
                    "WQE {counter} of QP {qp:#x} has {} inline bytes at offset {offset}",
                    data.len()
                );
                chip.violate(Rule::InlineCrossesChunk, message);
            }
            pieces.extend((!data.is_empty()).then(|| Piece::Inline(data.to_vec())));
            *rest = &rest[taken.next_multiple_of(SEGMENT_BYTES)..];
        }
        let length = pieces.iter().map(|piece| u64::from(piece.length())).sum();
        Ok(Self {
            counter,
            control,
            work,
            pieces,
            length,
        })
    }

    /// The pieces that point at memory.
    pub(super) fn segments(&self) -> impl Iterator<Item = Segment> {
        self.pieces.iter().filter_map(|piece| match piece {
            Piece::Memory(segment) => Some(*segment),
            Piece::Inline(_) => None,
        })
    }

    /// Fills `into` with the message's bytes from `offset` on.
    pub(super) fn gather(
        &self,
        cx: &mut Cx,
        who: Accessor,
        mut offset: u32,
        mut into: &mut [u8],
    ) -> Result<(), Syndrome> {
        for piece in &self.pieces {
            let skipped = offset.min(piece.length());
            let (now, later) =
                into.split_at_mut(into.len().min((piece.length() - skipped) as usize));
            match piece {
                Piece::Inline(bytes) => {
                    now.copy_from_slice(&bytes[skipped as usize..][..now.len()])
                }
                Piece::Memory(segment) => cx.keys.read(
                    cx.chip,
                    who,
                    segment.part(skipped, now.len() as u32),
                    Right::LocalRead,
                    now,
                )?,
            }
            (offset, into) = (offset - skipped, later);
        }
        Ok(())
    }

    pub(super) fn gather_all(&self, cx: &mut Cx, who: Accessor) -> Result<Vec<u8>, Syndrome> {
        let mut bytes = vec![0; self.length as usize];
        self.gather(cx, who, 0, &mut bytes)?;
        Ok(bytes)
    }
}
