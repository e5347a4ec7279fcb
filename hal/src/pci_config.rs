//! The standard header of a PCI function, over any way to reach configuration space.

use crate::PciAddress;

pub(crate) const ID: u16 = 0x00;
pub(crate) const COMMAND: u16 = 0x04;
pub(crate) const HEADER_TYPE: u16 = 0x0c;
pub(crate) const FIRST_BAR: u16 = 0x10;
pub(crate) const BRIDGE_BUSES: u16 = 0x18;
pub(crate) const BRIDGE_MEMORY: u16 = 0x20;
pub(crate) const BRIDGE_PREFETCH: u16 = 0x24;
pub(crate) const BRIDGE_PREFETCH_BASE_HIGH: u16 = 0x28;
pub(crate) const BRIDGE_PREFETCH_LIMIT_HIGH: u16 = 0x2c;

pub(crate) const DECODE_MEMORY: u32 = 1 << 1;
pub(crate) const BUS_MASTER: u32 = 1 << 2;
/// The rest of the word is status bits, which a write of 1 would clear.
pub(crate) const COMMAND_BITS: u32 = 0xffff;

/// A bridge has only the first two.
pub(crate) const BARS: usize = 6;

const ABSENT: u16 = 0xffff;
const MULTI_FUNCTION: u8 = 0x80;
const TYPE_BRIDGE: u8 = 1;

pub(crate) const BAR_IO: u32 = 1 << 0;
pub(crate) const BAR_64_BIT: u32 = 1 << 2;
pub(crate) const BAR_PREFETCHABLE: u32 = 1 << 3;
const BAR_FLAGS: u64 = 0xf;

/// Where a function's PCI Express capability is, given a way to `read` its configuration dwords.
pub fn find_express<E>(read: impl FnMut(u16) -> Result<u32, E>) -> Result<Option<u16>, E> {
    const EXPRESS: u8 = 0x10;
    find_capability(EXPRESS, read)
}

pub(crate) fn find_capability<E>(
    id: u8,
    mut read: impl FnMut(u16) -> Result<u32, E>,
) -> Result<Option<u16>, E> {
    const FIRST_CAPABILITY: u16 = 0x34;
    /// As many as fit after the header, in case the list is a loop.
    const MAX_CAPABILITIES: usize = 48;
    let mut pointer = read(FIRST_CAPABILITY)?;
    for _ in 0..MAX_CAPABILITIES {
        let offset @ 0x40.. = (pointer & 0xfc) as u16 else {
            break;
        };
        let capability = read(offset)?;
        if capability as u8 == id {
            return Ok(Some(offset));
        }
        pointer = capability >> 8;
    }
    Ok(None)
}

/// Word access to the configuration space of every function under one host bridge.
///
/// An `offset` is a multiple of 4, and the driver needs only the first 256 bytes.
pub trait ConfigAccess {
    /// Reads a word. A function that does not answer reads as all ones.
    fn read(&self, address: PciAddress, offset: u16) -> u32;

    /// Writes a word, and returns once the function has it.
    ///
    /// # Safety
    ///
    /// The write must not move a BAR over other memory or start DMA that nobody expects.
    unsafe fn write(&self, address: PciAddress, offset: u16, value: u32);
}

/// A memory BAR as it is programmed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MemoryBar {
    pub(crate) index: u8,
    pub(crate) base: u64,
    pub(crate) size: u64,
    pub(crate) wide: bool,
    pub(crate) prefetchable: bool,
}

/// One function's header.
pub(crate) struct Header<'a, C> {
    pub(crate) access: &'a C,
    pub(crate) address: PciAddress,
}

/// The functions that answer on `bus`.
pub(crate) fn functions<C: ConfigAccess>(
    access: &C,
    bus: u8,
) -> impl Iterator<Item = Header<'_, C>> {
    let (mut device, mut function) = (0, 0);
    core::iter::from_fn(move || {
        loop {
            let address = PciAddress::new(0, bus, device, function)?;
            let header = Header { access, address };
            let is_present = header.ids().0 != ABSENT;
            // A single-function device may answer for all eight functions.
            let has_more = function > 0 || is_present && header.type_byte() & MULTI_FUNCTION != 0;
            function += 1;
            if !has_more || function == PciAddress::FUNCTIONS_PER_DEVICE {
                (device, function) = (device + 1, 0);
            }
            if is_present {
                return Some(header);
            }
        }
    })
}

impl<C: ConfigAccess> Header<'_, C> {
    pub(crate) fn read(&self, offset: u16) -> u32 {
        self.access.read(self.address, offset)
    }

    pub(crate) fn write(&self, offset: u16, value: u32) {
        // SAFETY: only `unsafe` entry points lead here.
        unsafe { self.access.write(self.address, offset, value) };
    }

    /// The vendor and device IDs.
    pub(crate) fn ids(&self) -> (u16, u16) {
        let word = self.read(ID);
        (word as u16, (word >> 16) as u16)
    }

    fn type_byte(&self) -> u8 {
        (self.read(HEADER_TYPE) >> 16) as u8
    }

    pub(crate) fn is_bridge(&self) -> bool {
        self.type_byte() & !MULTI_FUNCTION == TYPE_BRIDGE
    }

    pub(crate) fn command(&self) -> u32 {
        self.read(COMMAND) & COMMAND_BITS
    }

    /// Sizes each memory BAR and restores it. Memory decoding must be off meanwhile.
    pub(crate) fn memory_bars(&self) -> impl Iterator<Item = MemoryBar> {
        let count = if self.is_bridge() { 2 } else { BARS as u8 };
        let mut next = 0;
        core::iter::from_fn(move || {
            while next < count {
                let index = next;
                let flags = self.read(bar_offset(index));
                let wide = flags & (BAR_IO | BAR_64_BIT) == BAR_64_BIT && index + 1 < count;
                next += 1 + u8::from(wide);
                if flags & BAR_IO != 0 {
                    continue;
                }
                let (low, low_mask) = self.probe(index);
                let (high, high_mask) = if wide { self.probe(index + 1) } else { (0, 0) };
                let mask = (high_mask << 32 | low_mask) & !BAR_FLAGS;
                if mask != 0 {
                    return Some(MemoryBar {
                        index,
                        base: (high << 32 | low) & !BAR_FLAGS,
                        size: 1 << mask.trailing_zeros(),
                        wide,
                        prefetchable: flags & BAR_PREFETCHABLE != 0,
                    });
                }
            }
            None
        })
    }

    /// A BAR word's value, and the bits of it that can be set.
    fn probe(&self, index: u8) -> (u64, u64) {
        let offset = bar_offset(index);
        let value = self.read(offset);
        self.write(offset, u32::MAX);
        let mask = self.read(offset);
        self.write(offset, value);
        (value.into(), mask.into())
    }

    pub(crate) fn set_base(&self, bar: &MemoryBar, base: u64) {
        self.write(bar_offset(bar.index), base as u32);
        if bar.wide {
            self.write(bar_offset(bar.index + 1), (base >> 32) as u32);
        }
    }
}

fn bar_offset(index: u8) -> u16 {
    FIRST_BAR + 4 * u16::from(index)
}
