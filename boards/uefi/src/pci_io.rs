//! The firmware's PCI I/O protocol, for one function.

use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ptr::{self, NonNull};

use bareverbs_hal::{Bar, BarIndex, BusAddress, PciAddress};
use r_efi::protocols::pci_io as raw;
use r_efi::system::{ALLOCATE_ANY_PAGES, BOOT_SERVICES_DATA};
use uefi::boot::{self, PAGE_SIZE};
use uefi::proto::unsafe_protocol;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Unaligned};

const COMMAND: u16 = 0x04;
const COMMAND_BITS: u32 = 0xffff;
const BUS_MASTER: u32 = 1 << 2;
const FIRST_BAR: u16 = 0x10;
const BARS: u8 = 6;
const BAR_64_BIT: u32 = 1 << 2;
const BAR_FLAGS: u64 = 0xf;
const ADDRESS_SPACE_TAG: u8 = 0x8a;

#[repr(transparent)]
#[unsafe_protocol("4cf5b200-68b8-4ca5-9eec-b23e3f50029a")]
pub(crate) struct PciIoProtocol(raw::Protocol);

/// ACPI's description of a range of addresses.
#[derive(FromBytes, Unaligned)]
#[repr(C)]
struct AddressSpace {
    _tag: u8,
    _length_type_and_flags: [u8; 5],
    _granularity: U64,
    first: U64,
    _last: U64,
    translation: U64,
    len: U64,
}

/// Memory that the firmware has set up for both the CPU and the card.
pub(crate) struct CommonBuffer {
    pub(crate) memory: NonNull<[MaybeUninit<u8>]>,
    pub(crate) bus: BusAddress,
    mapping: *mut c_void,
}

/// The protocol of a function. The bus driver keeps it installed until boot services end.
#[derive(Clone, Copy)]
pub(crate) struct PciIo(pub(crate) *mut raw::Protocol);

fn succeeded(status: r_efi::base::Status) -> Option<()> {
    (!status.is_error()).then_some(())
}

impl PciIo {
    pub(crate) fn new(protocol: &mut PciIoProtocol) -> Self {
        Self(&raw mut protocol.0)
    }

    pub(crate) fn address(self) -> Option<PciAddress> {
        let [mut segment, mut bus, mut device, mut function] = [0; 4];
        // SAFETY: the firmware writes four numbers.
        succeeded(unsafe {
            ((*self.0).get_location)(self.0, &mut segment, &mut bus, &mut device, &mut function)
        })?;
        PciAddress::new(segment as u32, bus as u8, device as u8, function as u8)
    }

    pub(crate) fn read_config(self, offset: u16) -> Option<u32> {
        let mut word = 0u32;
        // SAFETY: the firmware writes one word.
        succeeded(unsafe {
            ((*self.0).pci.read)(
                self.0,
                raw::WIDTH_UINT32,
                offset.into(),
                1,
                (&raw mut word).cast(),
            )
        })?;
        Some(word)
    }

    /// # Safety
    ///
    /// As `Platform::write_config`.
    pub(crate) unsafe fn write_config(self, offset: u16, mut word: u32) -> Option<()> {
        // SAFETY: the firmware reads one word; the rest is the caller's promise.
        succeeded(unsafe {
            ((*self.0).pci.write)(
                self.0,
                raw::WIDTH_UINT32,
                offset.into(),
                1,
                (&raw mut word).cast(),
            )
        })
    }

    /// Takes the bus from the function alone, and leaves the bridges as they are.
    pub(crate) fn stop_dma(self) -> Option<()> {
        let command = self.read_config(COMMAND)? & COMMAND_BITS & !BUS_MASTER;
        // SAFETY: this starts no DMA.
        unsafe { self.write_config(COMMAND, command) }
    }

    /// Reads or changes what the function and the bridges above it decode.
    ///
    /// # Safety
    ///
    /// Nothing else uses the function.
    pub(crate) unsafe fn attributes(
        self,
        operation: raw::AttributeOperation,
        attributes: u64,
    ) -> Option<u64> {
        let mut result = 0;
        // SAFETY: the firmware writes at most one number.
        succeeded(unsafe { ((*self.0).attributes)(self.0, operation, attributes, &mut result) })?;
        Some(result)
    }

    /// The firmware's own number for a BAR, and its size. Some firmware counts a 64-bit BAR once
    /// and some twice, so it is found by its address.
    pub(crate) fn find_bar(self, bar: BarIndex) -> Option<(u8, u64)> {
        let offset = FIRST_BAR + 4 * u16::from(bar.0);
        let low = self.read_config(offset)?;
        let high = if low & BAR_64_BIT != 0 {
            self.read_config(offset + 4)?
        } else {
            0
        };
        let wanted = (u64::from(high) << 32 | u64::from(low)) & !BAR_FLAGS;
        (0..BARS).find_map(|number| {
            let mut list = ptr::null_mut();
            // SAFETY: the firmware returns a pool allocation for us to free, which holds a whole
            // descriptor if it starts with that tag.
            let space = unsafe {
                succeeded(((*self.0).get_bar_attributes)(
                    self.0,
                    number,
                    ptr::null_mut(),
                    &mut list,
                ))?;
                let list = NonNull::new(list)?.cast::<u8>();
                let space =
                    (list.read() == ADDRESS_SPACE_TAG).then(|| list.cast::<AddressSpace>().read());
                boot::free_pool(list).ok()?;
                space?
            };
            (space.first.get().wrapping_add(space.translation.get()) == wanted)
                .then_some((number, space.len.get()))
        })
    }

    /// Allocates `len` bytes, a whole number of pages, and maps them through any IOMMU.
    pub(crate) fn common_buffer(self, len: usize) -> Option<CommonBuffer> {
        let (mut start, mut mapped, mut bus, mut mapping) =
            (ptr::null_mut(), len, 0, ptr::null_mut());
        let operation = raw::OPERATION_BUS_MASTER_COMMON_BUFFER;
        // SAFETY: the firmware writes only its results, and the memory is ours to map or free.
        unsafe {
            succeeded(((*self.0).allocate_buffer)(
                self.0,
                ALLOCATE_ANY_PAGES,
                BOOT_SERVICES_DATA,
                len / PAGE_SIZE,
                &mut start,
                0,
            ))?;
            let status = ((*self.0).map)(
                self.0,
                operation,
                start,
                &mut mapped,
                &mut bus,
                &mut mapping,
            );
            let memory = NonNull::slice_from_raw_parts(NonNull::new(start)?.cast(), len);
            let buffer = CommonBuffer {
                memory,
                bus: BusAddress(bus),
                mapping,
            };
            if status.is_error() || mapped < len {
                self.free(&buffer);
                return None;
            }
            Some(buffer)
        }
    }

    /// # Safety
    ///
    /// Nothing uses the buffer again.
    pub(crate) unsafe fn free(self, buffer: &CommonBuffer) {
        // SAFETY: the caller's promise.
        unsafe {
            if !buffer.mapping.is_null() {
                ((*self.0).unmap)(self.0, buffer.mapping);
            }
            ((*self.0).free_buffer)(
                self.0,
                buffer.memory.len() / PAGE_SIZE,
                buffer.memory.as_ptr().cast(),
            );
        }
    }
}

/// Part of a BAR, reached through the firmware, which need not have mapped it for us.
#[derive(Clone)]
pub struct Registers {
    pub(crate) io: PciIo,
    pub(crate) number: u8,
    pub(crate) start: u64,
}

// SAFETY: boot services run on one core.
unsafe impl Send for Registers {}

impl Registers {
    /// Moves `len` bytes as 32-bit words in ascending order, which every root bridge can do.
    ///
    /// # Safety
    ///
    /// The range is inside the window, and `words` is aligned and that long.
    unsafe fn transfer(
        &self,
        function: raw::ProtocolIoMem,
        offset: usize,
        words: *mut u32,
        len: usize,
    ) {
        // SAFETY: the caller's promise. A failure shows as a read of all ones, or a lost write.
        unsafe {
            function(
                self.io.0,
                raw::WIDTH_UINT32,
                self.number,
                self.start + offset as u64,
                len / size_of::<u32>(),
                words.cast(),
            )
        };
    }
}

impl Bar for Registers {
    unsafe fn read(&self, offset: usize) -> [u8; 4] {
        let mut word = u32::MAX;
        // SAFETY: the caller's promise.
        unsafe {
            self.transfer(
                (*self.io.0).mem.read,
                offset,
                &raw mut word,
                size_of::<u32>(),
            )
        };
        word.to_ne_bytes()
    }

    unsafe fn write(&self, offset: usize, value: [u8; 4]) {
        let mut word = u32::from_ne_bytes(value);
        // SAFETY: the caller's promise.
        unsafe { self.transfer((*self.io.0).mem.write, offset, &raw mut word, value.len()) }
    }

    unsafe fn write_wide(&self, offset: usize, value: [u8; 8]) {
        let mut words = u64::from_ne_bytes(value);
        // SAFETY: the caller's promise.
        unsafe {
            self.transfer(
                (*self.io.0).mem.write,
                offset,
                (&raw mut words).cast(),
                value.len(),
            )
        }
    }

    unsafe fn write_burst(&self, offset: usize, source: *const u8, len: usize) {
        // SAFETY: the caller's promise; a write only reads `source`.
        unsafe {
            self.transfer(
                (*self.io.0).mem.write,
                offset,
                source.cast_mut().cast(),
                len,
            )
        }
    }

    fn combines_writes(&self) -> bool {
        false
    }
}
