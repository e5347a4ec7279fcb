//! What a platform can refuse.

use crate::BarIndex;

/// A platform's reason for refusing a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
// So that it is copied in whole words.
#[repr(usize)]
pub enum Error {
    /// Configuration space could not be accessed.
    #[error("cannot access PCI configuration space at offset {offset:#x}")]
    ConfigSpace {
        /// The dword's offset.
        offset: u16,
    },
    /// The BAR is missing, too small or cannot be mapped.
    #[error("cannot map {0} of the card")]
    Bar(BarIndex),
    /// The BAR has no address that the CPU can reach.
    #[error("{0} of the card has no address inside the host bridge's windows")]
    BarOutsideWindows(BarIndex),
    /// There is not enough DMA memory.
    #[error("out of DMA memory: {needed} more bytes are needed, {available} are free")]
    OutOfDmaMemory {
        /// The size of the refused request.
        needed: usize,
        /// What is left, perhaps in pieces.
        available: usize,
    },
    /// There is not enough memory for a [`Table`](crate::Table) or [`Shared`](crate::Shared).
    #[error("out of table memory: {needed} more bytes are needed")]
    OutOfTableMemory {
        /// The size of the refused request.
        needed: usize,
    },
    /// Part of a range to pin is not mapped.
    #[error("the memory at {address:#x} is not mapped")]
    NotMapped {
        /// The first such CPU address.
        address: usize,
    },
    /// Part of a range to pin for writing is read-only.
    #[error("the memory at {address:#x} is read-only: register it without write rights")]
    ReadOnly {
        /// The first such CPU address.
        address: usize,
    },
    /// Part of a range to pin has no bus address that the card can use.
    #[error("the memory at {address:#x} is out of the card's reach")]
    OutOfReach {
        /// The first such CPU address.
        address: usize,
    },
    /// A range could not be unpinned, so it must not be put to another use.
    #[error("the memory at {address:#x} could not be unpinned: the card can still reach it")]
    StillPinned {
        /// The start of the range.
        address: usize,
    },
    /// Part of a range to pin is RAM that a kernel driver mapped by page frame number.
    #[cfg(feature = "vfio")]
    #[error(
        "the memory at {address:#x} is a kernel driver's RAM, which cannot be pinned: have the \
         driver map it with vm_insert_page, or allocate it in the program and hand it to the driver"
    )]
    DriverMemory {
        /// The first such CPU address.
        address: usize,
    },
    /// Part of a range to pin is a file that the kernel must stay free to write back.
    #[cfg(feature = "vfio")]
    #[error(
        "the file mapped at {address:#x} is on disk or ends too soon, so it cannot be pinned: \
         use a memfd, tmpfs or hugetlbfs file of the full length"
    )]
    FileMemory {
        /// The first such CPU address.
        address: usize,
    },
    /// The kernel would not pin a range, for none of the other reasons.
    #[cfg(feature = "vfio")]
    #[error("the memory at {address:#x} cannot be pinned: {}", std::io::Error::from_raw_os_error(*.errno))]
    Unpinnable {
        /// The start of the range.
        address: usize,
        /// The kernel's error number.
        errno: i32,
    },
    /// The process may not lock that much memory.
    #[cfg(feature = "vfio")]
    #[error(
        "{needed} bytes must be locked in memory, the card's own tables included, and the memlock \
         limit is {limit}: raise it with `sudo prlimit --memlock={needed} --pid $$`"
    )]
    Memlock {
        /// Bytes that must be locked in all.
        needed: u64,
        /// The limit, in bytes.
        limit: u64,
    },
    /// The kernel allows no further IOMMU mapping.
    #[cfg(feature = "vfio")]
    #[error(
        "all {mappings} IOMMU mappings are in use: register fewer, larger ranges, or raise \
         vfio_iommu_type1.dma_entry_limit"
    )]
    OutOfMappings {
        /// How many exist.
        mappings: usize,
    },
    /// The IOMMU's address space has no gap that large.
    #[cfg(feature = "vfio")]
    #[error("the IOMMU has no free range of {needed} bus addresses")]
    OutOfBusAddresses {
        /// The size of the refused request.
        needed: usize,
    },
    /// The kernel cannot reset the card, and only the kernel can set its payload size again.
    #[cfg(feature = "vfio")]
    #[error(
        "the kernel cannot reset the card ({}), and the card's own reset would lose its PCIe \
         payload size of {bytes} bytes: boot with pci=pcie_bus_peer2peer",
        std::io::Error::from_raw_os_error(*.errno)
    )]
    NoKernelReset {
        /// The size that the host has chosen.
        bytes: u16,
        /// The kernel's error number.
        errno: i32,
    },
    /// The card has reset itself, and the kernel sets its payload size again only when it is closed.
    #[cfg(feature = "vfio")]
    #[error(
        "the card has reset itself and lost its PCIe payload size of {bytes} bytes: close it and \
         open it again"
    )]
    PayloadSizeLost {
        /// The size that the host has chosen.
        bytes: u16,
    },
    /// The source of entropy is missing or failed.
    #[error("the platform has no source of entropy")]
    NoEntropy,
    /// MSI-X is not available.
    #[error("the platform offers no MSI-X interrupts: poll instead")]
    NoInterrupts,
    /// The platform cannot make a notifier.
    #[error("the platform makes no notifiers: poll, or supply one")]
    NoNotifier,
    /// The kernel would not make a notifier's descriptor.
    #[error("no file descriptor for a notifier (errno {errno}): see `ulimit -n`")]
    NoDescriptor {
        /// The kernel's reason.
        errno: i32,
    },
}

impl Error {
    /// Whether memory that could not be pinned for writing may still be pinned for reading.
    #[doc(hidden)]
    pub fn forbids_writing(self) -> bool {
        #[cfg(feature = "vfio")]
        if matches!(self, Self::FileMemory { .. }) {
            return true;
        }
        matches!(self, Self::ReadOnly { .. })
    }
}
