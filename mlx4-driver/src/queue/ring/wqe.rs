//! The layout of work queue entries, and the order in which they must be written.
//!
//! The card prefetches entries in 64-byte chunks, and trusts a chunk as soon as its first word is
//! not [`STAMP`]. So an entry is written back to front, each chunk's first word behind a barrier,
//! and the owner word last of all.

use core::mem::offset_of;

use bareverbs_hal::Bus;
use bitfield_struct::bitfield;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromZeros, Immutable, IntoBytes};

use super::Spot;
use crate::queue::Segment;
use crate::queue::hint::QUICK_PATHS;
use crate::{LocalKey, Qpn};

/// Sizes are counted in these.
pub(crate) const UNIT: usize = 16;
pub(crate) const CHUNK: usize = 64;
pub(crate) const STAMP: u32 = u32::MAX;
/// The size field has six bits.
pub(crate) const LONGEST: usize = 63 * UNIT;
/// A read request may be no longer than this.
pub(crate) const LONGEST_READ: usize = 512;
/// A byte count with this bit heads inline data instead of an address.
const INLINE: u32 = 1 << 31;
const INLINE_HEADER: usize = size_of::<u32>();
/// The most that one segment can hold without turning into an inline header.
pub(crate) const LONGEST_SEGMENT: usize = INLINE as usize - 1;
/// The key that ends a receive list.
const END_OF_LIST: u32 = 0x100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Opcode {
    SendInvalidate = 0x01,
    Write = 0x08,
    WriteImmediate = 0x09,
    Send = 0x0a,
    SendImmediate = 0x0b,
    Read = 0x10,
    CompareSwap = 0x11,
    FetchAdd = 0x12,
    Bind = 0x18,
    FastRegister = 0x19,
    Invalidate = 0x1b,
}

/// The first segment of every send entry.
#[repr(C)]
pub(crate) struct Control {
    pub(crate) owner: OwnerWord,
    pub(crate) size: SizeWord,
    pub(crate) flags: Flags,
    pub(crate) immediate: u32,
}

#[bitfield(u32, order = Msb)]
pub(crate) struct OwnerWord {
    /// The entry is the card's when this equals the parity of its pass round the ring.
    pub(crate) odd_pass: bool,
    #[bits(7)]
    __: u8,
    /// BlueFlame only.
    pub(crate) counter: u16,
    pub(crate) opcode: u8,
}

#[bitfield(u32, order = Msb)]
pub(crate) struct SizeWord {
    /// With BlueFlame the queue pair's number; on a special queue pair the Ethernet priority.
    #[bits(24)]
    pub(crate) route: u32,
    __: bool,
    pub(crate) fence: bool,
    #[bits(6)]
    pub(crate) units: u8,
}

#[bitfield(u32, order = Msb)]
pub(crate) struct Flags {
    /// The XRC queue at the peer, or the link details of a packet whose headers software built.
    #[bits(24)]
    pub(crate) target: u32,
    pub(crate) strong_order: bool,
    #[bits(3)]
    __: u8,
    #[bits(2)]
    signal: u8,
    /// On a raw Ethernet queue pair: append no ICRC.
    pub(crate) solicited: bool,
    pub(crate) loop_back: bool,
}

// The methods of a bitfield are not inlined into other crates, so the data path builds its words
// from constants.

impl OwnerWord {
    #[inline(always)]
    pub(crate) const fn of(opcode: Opcode, counter: u16) -> u32 {
        (counter as u32) << Self::COUNTER_OFFSET | (opcode as u32) << Self::OPCODE_OFFSET
    }
}

impl SizeWord {
    pub(crate) const FENCE: u32 = Self::new().with_fence(true).0;

    /// A queue pair's send doorbell, in the card's byte order.
    pub(crate) const fn doorbell(number: Qpn) -> u32 {
        Self::new().with_route(number.get()).0.to_be()
    }
}

impl Flags {
    pub(crate) const SIGNALLED: u32 = Self::new().with_signal(3).0;
    pub(crate) const SOLICITED: u32 = Self::new().with_solicited(true).0;
    pub(crate) const STRONG_ORDER: u32 = Self::new().with_strong_order(true).0;

    /// Replaces the target in `flags` with the low 24 bits of `target`.
    #[inline(always)]
    pub(crate) const fn aimed(flags: u32, target: u32) -> u32 {
        (flags % (1 << Self::TARGET_OFFSET)) | (target << Self::TARGET_OFFSET)
    }
}

#[repr(C)]
struct DataSegment {
    len: U32,
    key: U32,
    address: U64,
}

#[derive(Clone, Copy, Debug, FromZeros, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct RemoteSegment {
    pub(crate) address: U64,
    pub(crate) key: U32,
    pub(crate) reserved: U32,
}

#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct AtomicSegment {
    pub(crate) swap_or_add: U64,
    pub(crate) compare: U64,
}

#[bitfield(u32, order = Msb, repr = U32, from = U32::new, into = U32::get)]
#[derive(IntoBytes, Immutable)]
pub(crate) struct Rights {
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
pub(crate) struct BindMode {
    pub(crate) type_2: bool,
    pub(crate) zero_based: bool,
    #[bits(30)]
    __: u32,
}

#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct BindSegment {
    pub(crate) rights: Rights,
    pub(crate) mode: BindMode,
    pub(crate) new_key: U32,
    pub(crate) region_key: U32,
    pub(crate) address: U64,
    pub(crate) len: U64,
}

#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct FastSegment {
    pub(crate) rights: Rights,
    pub(crate) key: U32,
    pub(crate) page_list: U64,
    pub(crate) address: U64,
    pub(crate) len: U64,
    pub(crate) offset: U32,
    pub(crate) log_page_size: U32,
    pub(crate) reserved: U64,
}

#[derive(Clone, Copy, Debug, Default, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct InvalidateSegment {
    pub(crate) reserved: U64,
    pub(crate) key: U32,
    pub(crate) padding: [U32; 5],
}

#[bitfield(u32, order = Msb, repr = U32, from = U32::new, into = U32::get)]
#[derive(IntoBytes, Immutable)]
pub(crate) struct PortAndDomain {
    #[bits(2)]
    __: u8,
    pub(crate) tagged: bool,
    #[bits(5)]
    pub(crate) port: u8,
    #[bits(24)]
    pub(crate) pd: u32,
}

/// Where a datagram goes.
#[derive(Clone, Copy, Debug, Default, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct DatagramSegment {
    pub(crate) port_and_domain: PortAndDomain,
    pub(crate) reserved: u8,
    pub(crate) source: u8,
    pub(crate) lid: U16,
    pub(crate) reserved_too: u8,
    pub(crate) gid_index: u8,
    pub(crate) rate: u8,
    pub(crate) hop_limit: u8,
    pub(crate) level_class_flow: U32,
    pub(crate) gid: [u8; 16],
    pub(crate) qpn: U32,
    pub(crate) qkey: U32,
    pub(crate) vlan: U16,
    pub(crate) mac: [u8; 6],
}

/// How many bytes fit inline between `offset` and the end of an entry of `stride` bytes.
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
#[inline(always)]
pub(crate) const fn chunk_room(offset: usize) -> usize {
    CHUNK - offset % CHUNK - INLINE_HEADER
}

/// An entry that software owns.
///
/// Every method is `unsafe` for one reason: the bytes it stores must lie inside the entry.
pub struct Entry<'a, B> {
    start: Spot,
    bus: &'a B,
}

impl<'a, B: Bus> Entry<'a, B> {
    #[inline(always)]
    pub(in crate::queue) fn new(start: Spot, bus: &'a B) -> Self {
        Self { start, bus }
    }

    #[inline(always)]
    pub(crate) unsafe fn word(&self, offset: usize, value: u32) {
        // SAFETY: the caller's bounds; entries and their fields are aligned.
        unsafe {
            self.bus
                .store32(self.start.add(offset).0.cast(), value.to_be())
        }
    }

    #[inline(always)]
    pub(crate) unsafe fn double_word(&self, offset: usize, value: u64) {
        // SAFETY: as for `word`.
        unsafe {
            self.bus
                .store64(self.start.add(offset).0.cast(), value.to_be())
        }
    }

    /// Hides the chunks after the first, up to `bytes`, from the card's prefetching.
    pub(crate) unsafe fn stamp(&self, bytes: usize) {
        for offset in (CHUNK..bytes).step_by(CHUNK) {
            // SAFETY: the caller's bounds.
            unsafe { self.word(offset, STAMP) }
        }
    }

    /// Stores a segment that holds no chunk's first word.
    #[inline(always)]
    pub(crate) unsafe fn put<T: IntoBytes + Immutable>(&self, offset: usize, segment: &T) {
        let (double_words, _) = segment.as_bytes().as_chunks::<8>();
        for (index, bytes) in double_words.iter().enumerate() {
            // SAFETY: the caller's bounds.
            unsafe { self.double_word(offset + index * bytes.len(), u64::from_be_bytes(*bytes)) }
        }
    }

    /// Stores the first word of a segment whose other bytes are in place.
    #[inline(always)]
    unsafe fn seal(&self, offset: usize, value: u32) {
        if offset.is_multiple_of(CHUNK) {
            self.bus.order_stores();
        }
        // SAFETY: the caller's bounds.
        unsafe { self.word(offset, value) }
    }

    #[inline(always)]
    unsafe fn locate(&self, offset: usize, segment: Segment) {
        // SAFETY: the caller's bounds.
        unsafe {
            self.word(offset + offset_of!(DataSegment, key), segment.key());
            self.double_word(offset + offset_of!(DataSegment, address), segment.address);
        }
    }

    /// Stores a segment of a send entry. The card would read a length of zero as 2 GiB.
    #[inline(always)]
    pub(crate) unsafe fn gather(&self, offset: usize, segment: Segment) {
        debug_assert!(segment.len() != 0);
        // SAFETY: the caller's bounds.
        unsafe {
            self.locate(offset, segment);
            self.seal(offset, segment.len());
        }
    }

    /// Stores a segment of a receive entry, which the card reads only once it is counted.
    #[inline(always)]
    pub(crate) unsafe fn scatter(&self, offset: usize, segment: Segment) {
        // SAFETY: the caller's bounds.
        unsafe {
            self.word(offset + offset_of!(DataSegment, len), segment.len());
            self.locate(offset, segment);
        }
    }

    /// Stores a segment in two moves, where it holds no stamp's place.
    #[inline(always)]
    pub(crate) unsafe fn copy(&self, offset: usize, segment: Segment) {
        // SAFETY: the caller's bounds.
        unsafe {
            self.double_word(offset, segment.key_and_len().rotate_left(u32::BITS));
            self.double_word(offset + offset_of!(DataSegment, address), segment.address);
        }
    }

    #[inline(always)]
    pub(crate) unsafe fn end_list(&self, offset: usize) {
        // SAFETY: the caller's bounds.
        unsafe {
            self.double_word(offset, END_OF_LIST.into());
            self.double_word(offset + offset_of!(DataSegment, address), 0);
        }
    }

    /// Loads a segment of a receive entry, unless the list ends there.
    pub(crate) unsafe fn segment(&self, offset: usize) -> Option<Segment> {
        let [len, key, high, low] = core::array::from_fn(|word| {
            // SAFETY: the caller's bounds.
            u32::from_be(unsafe {
                let spot = self.start.add(offset + word * size_of::<u32>());
                self.bus.load32(spot.0.cast())
            })
        });
        let address = u64::from(high) << u32::BITS | u64::from(low);
        (key != END_OF_LIST).then(|| Segment::new(address, len, LocalKey::new(key)))
    }

    /// Stores inline data that fits its chunk, and returns the offset after it.
    #[inline(always)]
    pub(crate) unsafe fn inline_short(&self, offset: usize, bytes: &[u8]) -> usize {
        if bytes.is_empty() {
            return offset;
        }
        // SAFETY: the caller's bounds.
        unsafe {
            self.copy_short(offset + INLINE_HEADER, bytes);
            self.seal(offset, INLINE | bytes.len() as u32);
        }
        let end = (offset + INLINE_HEADER + bytes.len() + UNIT - 1) & !(UNIT - 1);
        // SAFETY: the data fits its chunk. Knowing it, callers need not ask how many chunks there are.
        unsafe { core::hint::assert_unchecked(end <= offset - offset % CHUNK + CHUNK) };
        end
    }

    /// Stores inline data with a header in each chunk, and returns the offset after it.
    #[inline(never)]
    pub(crate) unsafe fn inline(self, mut offset: usize, mut bytes: &[u8]) -> usize {
        while !bytes.is_empty() {
            let piece;
            (piece, bytes) = bytes.split_at(bytes.len().min(chunk_room(offset)));
            // SAFETY: the caller's bounds.
            offset = unsafe { self.inline_short(offset, piece) };
        }
        offset
    }

    /// Copies up to a chunk with a few overlapping moves, where `memcpy` would be a call.
    #[inline(always)]
    unsafe fn copy_short(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the caller's bounds, and each arm has as many bytes as it moves at a time.
        unsafe {
            match bytes.len() {
                _ if !QUICK_PATHS => self.bus.store_bytes(self.start.add(offset).0, bytes),
                16..=32 => self.copy_ends::<16>(offset, bytes),
                33.. => self.copy_ends::<32>(offset, bytes),
                8.. => self.copy_ends::<8>(offset, bytes),
                4.. => self.copy_ends::<4>(offset, bytes),
                2.. => self.copy_ends::<2>(offset, bytes),
                _ => self.copy_ends::<1>(offset, bytes),
            }
        }
    }

    /// Copies the first and the last `N` of at least that many bytes.
    #[inline(always)]
    unsafe fn copy_ends<const N: usize>(&self, offset: usize, bytes: &[u8]) {
        for from in [0, bytes.len() - N] {
            // SAFETY: the caller's bounds.
            unsafe {
                let piece = bytes.get_unchecked(from..from + N);
                self.bus.store_bytes(self.start.add(offset + from).0, piece);
            }
        }
    }
}

impl<B> Clone for Entry<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B> Copy for Entry<'_, B> {}
