//! The card's record of a region or window: one entry of the memory protection table.

use bitfield_struct::bitfield;
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::paging::{MIN_PAGE_SHIFT, Paging};
use crate::Access;

/// Valid once the firmware has taken the entry.
const STATUS_SOFTWARE: u8 = 0xf;
/// Waits for a fast registration or a bind.
const STATUS_FREE: u8 = 0x3;

#[bitfield(u32, repr = U32, from = U32::new, into = U32::get)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Flags {
    __: u8,
    region: bool,
    physical: bool,
    local_read: bool,
    local_write: bool,
    remote_read: bool,
    remote_write: bool,
    remote_atomic: bool,
    bind: bool,
    __: bool,
    /// Linux sets this on every region, and says no more about it than its name.
    memory_io: bool,
    #[bits(10)]
    __: u16,
    #[bits(4)]
    status: u8,
}

#[bitfield(u32, repr = U32, from = U32::new, into = U32::get)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct QpBinding {
    #[bits(7)]
    __: u8,
    bound_to_qp: bool,
    #[bits(24)]
    __: u32,
}

#[bitfield(u32, repr = U32, from = U32::new, into = U32::get)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Domain {
    #[bits(24)]
    pd: u32,
    remote_invalidate: bool,
    invalidate: bool,
    __: bool,
    fast_register: bool,
    may_grant_remote: bool,
    #[bits(3)]
    __: u8,
}

/// What an entry describes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Shape {
    /// A range that is valid at once.
    Region(Paging, Access),
    /// Filled in by work requests, with up to this many translation entries.
    Fast { entries: u32 },
    /// A window; one of type 2 belongs to the queue pair that binds it.
    Window { type_2: bool },
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct MptEntry {
    flags: Flags,
    qpn: QpBinding,
    key: U32,
    pd_flags: Domain,
    start: U64,
    length: U64,
    reserved: [U32; 3],
    mtt_addr: U64,
    mtt_sz: U32,
    entity_size: U32,
    first_byte_offset: U32,
}

impl MptEntry {
    /// `mtt_addr` counts bytes into the translation table, for the shapes that use it.
    pub(crate) fn new(key: u32, pd: u32, shape: Shape, mtt_addr: u64) -> Self {
        let mut entry = Self::new_zeroed();
        entry.key.set(key);
        entry.mtt_addr.set(mtt_addr);
        let invalidatable = !matches!(shape, Shape::Window { type_2: false });
        entry.pd_flags = Domain::new()
            .with_pd(pd)
            .with_invalidate(invalidatable)
            .with_remote_invalidate(invalidatable);
        let region = Flags::new().with_region(true).with_memory_io(true);
        match shape {
            Shape::Region(extent, access) => {
                entry.flags = region
                    .with_status(STATUS_SOFTWARE)
                    .with_physical(extent.shift == 0)
                    .with_local_read(true)
                    .with_local_write(access.writes())
                    .with_remote_read(access.contains(Access::REMOTE_READ))
                    .with_remote_write(access.contains(Access::REMOTE_WRITE))
                    .with_remote_atomic(access.contains(Access::REMOTE_ATOMIC))
                    .with_bind(access.contains(Access::BIND));
                entry.start.set(extent.io_address);
                entry.length.set(extent.len);
                entry
                    .entity_size
                    .set(extent.shift.max(MIN_PAGE_SHIFT).into());
            }
            Shape::Fast { entries } => {
                entry.flags = region.with_status(STATUS_FREE);
                entry.pd_flags = entry
                    .pd_flags
                    .with_fast_register(true)
                    .with_may_grant_remote(true);
                entry.mtt_sz.set(entries);
            }
            Shape::Window { type_2: true } => {
                entry.flags.set_status(STATUS_FREE);
                entry.qpn.set_bound_to_qp(true);
            }
            Shape::Window { type_2: false } => {}
        }
        entry
    }
}

/// The key that requests carry for the entry with this tagged index.
pub(crate) const fn key_of(number: u32) -> u32 {
    number.rotate_left(8)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(shape: Shape, mtt_addr: u64) -> [u32; 16] {
        let entry = MptEntry::new(0x0a00_0100, 7, shape, mtt_addr);
        let words: [U32; 16] = zerocopy::transmute!(entry);
        words.map(U32::get)
    }

    fn region(io_address: u64, len: u64, shift: u8, access: Access) -> Shape {
        Shape::Region(
            Paging {
                io_address,
                len,
                shift,
            },
            access,
        )
    }

    #[test]
    fn the_key_is_the_index_rotated_by_a_byte() {
        assert_eq!(key_of(0x100), 0x1_0000);
        assert_eq!(key_of(0xab00_0100), 0x1_00ab);
    }

    #[test]
    fn a_paged_region_has_every_field_in_place() {
        let (start, access) = (0x1_0000_0123, Access::REMOTE_WRITE | Access::BIND);
        let entry = words(region(start, 10_000, 13, access), 0x208);
        let head = [
            0xf002_ad00,
            0,
            0x0a00_0100,
            0x0300_0007,
            1,
            0x123,
            0,
            10_000,
        ];
        assert_eq!(entry[..8], head);
        assert_eq!(entry[8..], [0, 0, 0, 0, 0x208, 0, 13, 0]);
    }

    #[test]
    fn each_right_has_its_own_bit() {
        for (access, flags) in [
            (Access::empty(), 0xf002_0700),
            (Access::LOCAL_WRITE, 0xf002_0f00),
            (Access::REMOTE_READ, 0xf002_1700),
            (Access::REMOTE_ATOMIC, 0xf002_4f00),
        ] {
            assert_eq!(words(region(0, 1, 0, access), 0)[0], flags);
        }
    }

    #[test]
    fn fast_regions_and_type_2_windows_start_free() {
        let fast = words(Shape::Fast { entries: 4 }, 0x208);
        assert_eq!((fast[0], fast[3], fast[13]), (0x3002_0100, 0x1b00_0007, 4));
        let type_2 = words(Shape::Window { type_2: true }, 0);
        assert_eq!(
            (type_2[0], type_2[1], type_2[3]),
            (0x3000_0000, 0x80, 0x0300_0007)
        );
        let type_1 = words(Shape::Window { type_2: false }, 0);
        assert_eq!((type_1[0], type_1[1], type_1[3]), (0, 0, 7));
    }
}
