//! The kind of machine a simulated card sits in.

use std::ops::Range;

/// A way of breaking the platform contract, for testing diagnostics.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Breach {
    /// Payload is cached out of the card's sight, but the platform claims to be coherent.
    UnsyncedCaches,
    /// So is the memory that must be coherent: rings, mailboxes and contexts.
    CachedRings,
    /// The bus addresses reported for payload are not the ones that reach it.
    WrongPayloadAddresses,
    /// A bridge drops the high 32 bits of every DMA address.
    TruncatedAddresses,
    /// Register writes reach the card a byte at a time.
    ByteWrites,
    /// The second half of each 64-bit register write is lost.
    BrokenWideWrites,
    /// DMA memory is not zeroed.
    DirtyMemory,
}

/// The machine around a card. The default is a 64-bit host with 4 KiB pages, an IOMMU, no limit
/// on memory and bus addresses above 4 GiB.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    pub(super) bus_addresses: Range<u64>,
    pub(super) page_bytes: usize,
    pub(super) scatters_pages: bool,
    pub(super) narrow_cpu: bool,
    pub(super) combines_writes: bool,
    pub(super) interrupts: bool,
    pub(super) dma_budget: usize,
    pub(super) watches_stores: bool,
    /// Whether pinned memory may be gone by the time that the card reaches for it.
    pub(super) doubts_pins: bool,
    pub(super) breach: Option<Breach>,
}

impl Default for Host {
    fn default() -> Self {
        Self {
            bus_addresses: 0x12_0000_0000..1 << 48,
            page_bytes: 4096,
            scatters_pages: false,
            narrow_cpu: false,
            combines_writes: true,
            interrupts: true,
            dma_budget: usize::MAX,
            watches_stores: true,
            doubts_pins: false,
            breach: None,
        }
    }
}

impl Host {
    /// Keeps every bus address inside `window`, as a bridge with an offset or a limit does.
    ///
    /// # Panics
    /// If `window` is empty.
    #[must_use]
    pub fn with_bus_addresses(self, window: Range<u64>) -> Self {
        assert!(!window.is_empty(), "{window:#x?} holds no bus address");
        Self {
            bus_addresses: window,
            ..self
        }
    }

    /// Keeps every bus address below 4 GiB.
    #[must_use]
    pub fn with_32_bit_dma(self) -> Self {
        self.with_bus_addresses(1 << 28..1 << 32)
    }

    /// Splits every 64-bit register write, burst and store into 32-bit ones.
    #[must_use]
    pub fn with_32_bit_cpu(self) -> Self {
        Self {
            narrow_cpu: true,
            combines_writes: false,
            ..self
        }
    }

    /// Sets the page size, in which pinned memory is mapped and scattered.
    ///
    /// # Panics
    /// Unless `bytes` is a power of two of at least 4 KiB.
    #[must_use]
    pub fn with_page_size(self, bytes: usize) -> Self {
        assert!(
            bytes.is_power_of_two() && bytes >= 4096,
            "{bytes} is not a page size"
        );
        Self {
            page_bytes: bytes,
            ..self
        }
    }

    /// Gives the pages of pinned memory unrelated bus addresses, as paging with no IOMMU does.
    #[must_use]
    pub fn with_scattered_pages(self) -> Self {
        Self {
            scatters_pages: true,
            ..self
        }
    }

    /// Maps BlueFlame pages uncached, as VFIO usually does.
    #[must_use]
    pub fn without_write_combining(self) -> Self {
        Self {
            combines_writes: false,
            ..self
        }
    }

    /// Offers no MSI-X.
    #[must_use]
    pub fn without_interrupts(self) -> Self {
        Self {
            interrupts: false,
            ..self
        }
    }

    /// Refuses allocations that would take the DMA memory in use beyond `bytes`.
    #[must_use]
    pub fn with_dma_budget(self, bytes: usize) -> Self {
        Self {
            dma_budget: bytes,
            ..self
        }
    }

    /// Stops checking the order of the driver's stores and barriers, which makes them cheaper.
    #[must_use]
    pub fn without_store_checks(self) -> Self {
        Self {
            watches_stores: false,
            ..self
        }
    }

    /// Breaks the platform contract.
    #[must_use]
    pub fn with_breach(self, breach: Breach) -> Self {
        Self {
            breach: Some(breach),
            ..self
        }
    }

    pub(super) fn has(&self, breach: Breach) -> bool {
        self.breach == Some(breach)
    }
}
