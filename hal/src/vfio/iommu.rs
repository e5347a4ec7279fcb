//! Mappings in the IOMMU, at addresses that the kernel offers.

use std::io;
use std::ops::RangeInclusive;
use std::ptr::NonNull;
use std::sync::Arc;
use std::vec;
use std::vec::Vec;

use vfio_bindings::bindings::vfio::{
    VFIO_BASE, VFIO_DMA_MAP_FLAG_READ, VFIO_DMA_MAP_FLAG_WRITE,
    VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE, VFIO_TYPE, vfio_iommu_type1_dma_map,
};
use vfio_ioctls::VfioContainer;
use vmm_sys_util::ioctl::{ioctl_with_mut_ptr, ioctl_with_ref};
use vmm_sys_util::ioctl_io_nr;
use zerocopy::{FromBytes, IntoBytes};

use super::host::Host;
use super::iova::IovaSpace;
use super::mapping::page_size;
use super::refusal;
use crate::{BusAddress, DmaAccess, Error};

// vfio-ioctls can neither list the valid addresses nor map read-only.
ioctl_io_nr!(get_iommu_info, VFIO_TYPE.into(), VFIO_BASE + 12);
ioctl_io_nr!(map_dma, VFIO_TYPE.into(), VFIO_BASE + 13);

/// The largest page of any IOMMU.
const LARGEST_PAGE: usize = 1 << 30;
/// Room for the kernel's answer with some four thousand ranges.
const INFO_BYTES: usize = 1 << 16;

#[derive(FromBytes)]
#[repr(C)]
struct IommuInfo {
    _size_and_flags: [u32; 2],
    _page_sizes: [u32; 2],
    first_capability: u32,
}

#[derive(FromBytes)]
#[repr(C)]
struct Capability {
    id: u16,
    _version: u16,
    next: u32,
    /// The rest is the list of ranges' own.
    ranges: u32,
    _reserved: u32,
}

/// The valid ranges in the kernel's answer; kernels before 5.4 give none.
fn valid_ranges(info: &[u8]) -> Option<Vec<RangeInclusive<u64>>> {
    let mut offset = IommuInfo::read_from_prefix(info).ok()?.0.first_capability;
    while offset != 0 {
        let (capability, rest) = Capability::read_from_prefix(info.get(offset as usize..)?).ok()?;
        if u32::from(capability.id) == VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE {
            let ranges = rest
                .chunks(size_of::<[u64; 2]>())
                .take(capability.ranges as usize);
            return ranges
                .map(|bytes| {
                    <[u64; 2]>::read_from_bytes(bytes)
                        .ok()
                        .map(|[first, last]| first..=last)
                })
                .collect();
        }
        offset = capability.next;
    }
    None
}

/// The first address and the length of the host pages that cover `memory`.
fn covering_pages(memory: NonNull<[u8]>) -> Option<(usize, usize)> {
    let (address, page) = (memory.addr().get(), page_size());
    let end = address
        .checked_add(memory.len())?
        .checked_next_multiple_of(page)?;
    Some((address - address % page, end - (address - address % page)))
}

/// The kernel's side of the mappings.
pub(super) trait Container {
    /// Fails with the kernel's error number.
    ///
    /// # Safety
    ///
    /// The card may access the pages until they are unmapped.
    unsafe fn map(&self, request: &vfio_iommu_type1_dma_map) -> Result<(), i32>;

    /// Whether all `len` bytes were unmapped.
    fn unmap(&self, iova: u64, len: usize) -> bool;
}

impl Container for VfioContainer {
    unsafe fn map(&self, request: &vfio_iommu_type1_dma_map) -> Result<(), i32> {
        // SAFETY: the kernel reads one request, and the caller allows the DMA.
        match unsafe { ioctl_with_ref(self, map_dma(), request) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()
                .raw_os_error()
                .unwrap_or_default()),
        }
    }

    fn unmap(&self, iova: u64, len: usize) -> bool {
        // The library counts a short unmap as a failure.
        self.vfio_dma_unmap(iova, len).is_ok()
    }
}

pub(super) struct Iommu<C = VfioContainer> {
    container: Arc<C>,
    space: IovaSpace,
    mappings: usize,
}

impl Iommu {
    /// The container must already have a device: only then does it have an IOMMU.
    pub(super) fn new(container: Arc<VfioContainer>) -> io::Result<Self> {
        let mut info = vec![0u32; INFO_BYTES / size_of::<u32>()];
        info[0] = INFO_BYTES as u32;
        // SAFETY: the first word tells the kernel how much it may write.
        if unsafe { ioctl_with_mut_ptr(&*container, get_iommu_info(), info.as_mut_ptr()) } != 0 {
            return Err(io::Error::last_os_error());
        }
        let valid = valid_ranges(info.as_bytes())
            .ok_or_else(|| io::Error::other("the kernel lists none; Linux 5.4 or later does"))?;
        Ok(Self {
            container,
            space: IovaSpace::new(valid),
            mappings: 0,
        })
    }
}

impl<C: Container> Iommu<C> {
    /// Pins the pages that cover `memory` as one mapping with addresses of its own, so ranges may
    /// overlap. Returns the bus address of the first byte.
    ///
    /// # Safety
    ///
    /// The card may access those pages until they are unmapped.
    pub(super) unsafe fn map(
        &mut self,
        memory: NonNull<[u8]>,
        access: DmaAccess,
    ) -> Result<BusAddress, Error> {
        let address = memory.addr().get();
        let (start, len) = covering_pages(memory).ok_or(Error::NotMapped { address })?;
        // Aligned like the CPU's address, so that the IOMMU and the card can both use large pages.
        let align = (1 << len.max(1).ilog2()).min(LARGEST_PAGE);
        let flags = match access {
            DmaAccess::Read => VFIO_DMA_MAP_FLAG_READ,
            DmaAccess::ReadWrite => VFIO_DMA_MAP_FLAG_READ | VFIO_DMA_MAP_FLAG_WRITE,
        };
        let (vaddr, size) = (start as u64, len as u64);
        let mut span = size;
        loop {
            let iova = [align, page_size()]
                .into_iter()
                .find_map(|align| self.space.take(span, align as u64, vaddr))
                .ok_or(Error::OutOfBusAddresses { needed: len })?;
            let request = vfio_iommu_type1_dma_map {
                argsz: size_of::<vfio_iommu_type1_dma_map>() as u32,
                flags,
                vaddr,
                iova,
                size,
            };
            // SAFETY: the caller's promise.
            match unsafe { self.container.map(&request) } {
                Ok(()) => {
                    if span > size {
                        self.space.give_back(iova + size, span - size);
                    }
                    self.mappings += 1;
                    return Ok(BusAddress(iova).offset(address - start));
                }
                // Something else is mapped there, so these addresses stay taken. Doubling the
                // span gets past a mapping of any size in a few tries.
                Err(libc::EEXIST) => span = span.saturating_mul(2),
                Err(errno) => {
                    self.space.give_back(iova, span);
                    let attempt = refusal::Attempt {
                        range: address..start + len,
                        locked: len,
                        access,
                        mappings: self.mappings,
                    };
                    return Err(refusal::explain(&Host::default(), &attempt, errno));
                }
            }
        }
    }

    /// Undoes [`map`](Self::map). If the kernel leaves any of it, the addresses stay taken.
    pub(super) fn unmap(&mut self, memory: NonNull<[u8]>, bus: BusAddress) -> Result<(), Error> {
        let address = memory.addr().get();
        let (start, len) = covering_pages(memory).ok_or(Error::NotMapped { address })?;
        let iova = bus.0 - (address - start) as u64;
        if !self.container.unmap(iova, len) {
            return Err(Error::StillPinned { address });
        }
        self.space.give_back(iova, len as u64);
        self.mappings -= 1;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;
    use std::sync::Mutex;

    use super::*;

    const FIRST: u64 = 1 << 30;

    /// A kernel that has `foreign` mapped already, and notes where it was asked to map.
    #[derive(Default)]
    struct Kernel {
        foreign: Range<u64>,
        unmaps_short: bool,
        offered: Mutex<Vec<u64>>,
    }

    impl Container for Kernel {
        unsafe fn map(&self, request: &vfio_iommu_type1_dma_map) -> Result<(), i32> {
            self.offered.lock().unwrap().push(request.iova);
            match self.foreign.contains(&request.iova) {
                true => Err(libc::EEXIST),
                false => Ok(()),
            }
        }

        fn unmap(&self, _: u64, _: usize) -> bool {
            !self.unmaps_short
        }
    }

    fn iommu(kernel: Kernel) -> Iommu<Kernel> {
        Iommu {
            container: Arc::new(kernel),
            space: IovaSpace::new([FIRST..=(1 << 39) - 1]),
            mappings: 0,
        }
    }

    fn byte() -> NonNull<[u8]> {
        static BYTE: [u8; 1] = [0];
        BYTE.as_slice().into()
    }

    fn map(iommu: &mut Iommu<Kernel>) -> Result<BusAddress, Error> {
        // SAFETY: this kernel maps nothing.
        unsafe { iommu.map(byte(), DmaAccess::Read) }
    }

    #[test]
    fn addresses_that_turn_out_to_be_mapped_are_stepped_over_and_never_offered_again() {
        let mut iommu = iommu(Kernel {
            foreign: FIRST..2 * FIRST,
            ..Kernel::default()
        });
        let first = map(&mut iommu).unwrap();
        let tries = iommu.container.offered.lock().unwrap().len();
        assert!(first.0 >= 2 * FIRST && tries <= 20, "{first} {tries}");
        assert_eq!(map(&mut iommu), Ok(first.offset(page_size())));
        assert_eq!(iommu.container.offered.lock().unwrap().len(), tries + 1);
    }

    #[test]
    fn an_address_space_that_is_all_mapped_is_an_error() {
        let mut iommu = iommu(Kernel {
            foreign: 0..u64::MAX,
            ..Kernel::default()
        });
        let needed = page_size();
        assert_eq!(map(&mut iommu), Err(Error::OutOfBusAddresses { needed }));
    }

    #[test]
    fn a_short_unmap_is_an_error_and_its_addresses_stay_taken() {
        for unmaps_short in [false, true] {
            let mut iommu = iommu(Kernel {
                unmaps_short,
                ..Kernel::default()
            });
            let (bus, address) = (map(&mut iommu).unwrap(), byte().addr().get());
            let expected = unmaps_short.then_some(Error::StillPinned { address });
            assert_eq!(iommu.unmap(byte(), bus).err(), expected);
            assert_eq!(map(&mut iommu).unwrap() != bus, unmaps_short);
        }
    }

    #[test]
    fn the_ranges_are_found_behind_other_capabilities_at_any_alignment() {
        let mut info = vec![96, 3, 0, 0, 24, 0];
        info.extend(
            [3u16, 1]
                .as_bytes()
                .chunks(4)
                .map(|word| u32::read_from_bytes(word).unwrap()),
        );
        info.extend([36u32, 65535]);
        let mut info = info.as_bytes().to_vec();
        info.extend(
            [
                [1u16, 1].as_bytes(),
                [0u32, 2, 0].as_bytes(),
                [0u64, 99, 200, 299].as_bytes(),
            ]
            .concat(),
        );
        assert_eq!(valid_ranges(&info), Some(vec![0..=99, 200..=299]));
        assert_eq!(valid_ranges(&[0; 24]), None);
    }
}
