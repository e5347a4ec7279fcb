//! A card and its firmware, as they describe themselves. The card behaves as these figures say.

mod mailboxes;
mod published;

use std::ops::Range;

pub(crate) use mailboxes::{
    AdapterInfo, Capabilities, Feature, FirmwareInfo, FunctionInfo, Link, PortCapabilities,
};
pub use published::CardType;

pub(crate) const EQS_PER_UAR: u32 = 4;
pub(crate) const ERROR_WORDS: usize = 16;

/// A report may hold any bytes, so each figure is read through a mask or a limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Profile {
    pub(crate) pci: Pci,
    pub(crate) firmware: FirmwareInfo,
    pub(crate) capabilities: Capabilities,
    pub(crate) adapter: AdapterInfo,
    pub(crate) function: FunctionInfo,
    /// But for the link, which the port supplies.
    pub(crate) ports: [PortCapabilities; 2],
    /// What firmware leaves in the error buffer when it dies.
    pub(crate) last_words: [u32; ERROR_WORDS],
    /// Auxiliary pages beyond those that grow with the ICM span.
    pub(crate) fixed_auxiliary_pages: i64,
    pub(crate) log_least_groups: u8,
    pub(crate) vls_at_largest_mtu: u8,
    /// FDR and 40 GbE, rather than QDR and 10 GbE.
    pub(crate) fdr: bool,
}

/// What configuration space shows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Pci {
    pub(crate) device_id: u16,
    pub(crate) revision: u8,
    /// The class, unless port 1 is Ethernet only.
    pub(crate) class: u16,
    pub(crate) generation: u8,
    /// The log of the largest payload, in units of 128 bytes.
    pub(crate) log_max_payload: u8,
    pub(crate) function_reset: bool,
    pub(crate) msix_vectors: u16,
}

/// Firmware keeps 8 bytes for each 4 KiB page of ICM, mapped or not.
pub(crate) fn auxiliary_pages_for_span(bytes: u64) -> u64 {
    (bytes.div_ceil(4096) * 8).div_ceil(4096)
}

fn span(start: u64, bytes: u64) -> Range<u64> {
    start..start.saturating_add(bytes)
}

impl Profile {
    pub(crate) fn has(&self, feature: Feature) -> bool {
        self.capabilities.has(feature)
    }

    /// Whether the multicast table can also steer Ethernet frames.
    pub(crate) fn steers_by_group(&self) -> bool {
        self.has(Feature::UnicastSteering) && self.has(Feature::MulticastSteering)
    }

    pub(crate) fn has_system_eqs(&self) -> bool {
        self.capabilities.system_eqs.get() & 0xfff != 0
    }

    /// Whether a path may carry this static rate. Linux falls back on 2.5 Gb/s, offered or not.
    pub(crate) fn takes_static_rate(&self, code: u8) -> bool {
        const UNLIMITED: u8 = 0;
        const SLOWEST: u8 = 7;
        let offered = self.capabilities.static_rates.get();
        matches!(code, UNLIMITED | SLOWEST)
            || offered.checked_shr(code.into()).unwrap_or(0) & 1 != 0
    }

    /// In BAR 0.
    pub(crate) fn error_buffer(&self) -> Range<u64> {
        let words = u64::from(self.firmware.error_buffer_words.get());
        span(self.firmware.error_buffer_offset.get(), 4 * words)
    }

    /// Whether this is the register that clears INTx.
    pub(crate) fn clears_interrupt(&self, bar: u8, offset: u64) -> bool {
        bar == (self.firmware.clear_interrupt_bar >> 6) * 2
            && span(self.firmware.clear_interrupt_offset.get(), 8).contains(&offset)
    }

    /// The cycle counter in BAR 0, if there is one.
    pub(crate) fn clock(&self) -> Range<u64> {
        let offset = self.firmware.clock_offset.get();
        span(offset, if offset == 0 { 0 } else { 8 })
    }

    pub(crate) fn max_commands(&self) -> usize {
        1 << (self.firmware.log_max_commands & 0xf)
    }

    /// The first half of BAR 2 holds doorbell pages, and the second their BlueFlame pages.
    pub(crate) fn uar_area_bytes(&self) -> u64 {
        (1 << 20) << self.capabilities.log_uar_area_mib.min(10)
    }

    /// The size of BAR 0 or 2.
    pub(crate) fn bar_bytes(&self, bar: u8) -> Option<u64> {
        match bar {
            0 => Some(1 << 20),
            2 => Some(2 * self.uar_area_bytes()),
            _ => None,
        }
    }

    pub(crate) fn reserved_qps(&self) -> u32 {
        1 << (self.capabilities.log_reserved_qps & 0xf)
    }

    pub(crate) fn reserved_cqs(&self) -> u32 {
        1 << (self.capabilities.log_reserved_cqs & 0xf)
    }

    pub(crate) fn reserved_srqs(&self) -> u32 {
        1 << self.capabilities.log_reserved_srqs.high()
    }

    pub(crate) fn reserved_mpts(&self) -> u32 {
        1 << (self.capabilities.log_reserved_mpts & 0xf)
    }

    pub(crate) fn reserved_mtts(&self) -> u32 {
        1 << self.capabilities.log_reserved_mtts.high()
    }

    /// Those of either count, and those whose doorbells lie on a reserved UAR page.
    pub(crate) fn reserved_eqs(&self) -> u32 {
        let capabilities = &self.capabilities;
        (u32::from(capabilities.reserved_uars.high()) * EQS_PER_UAR)
            .max(1 << (capabilities.log_reserved_eqs & 0xf))
            .max(capabilities.reserved_eqs.into())
    }

    pub(crate) fn usable_pds(&self) -> Range<u32> {
        self.capabilities.reserved_pds.high().into()..1 << self.capabilities.log_max_pds.min(24)
    }

    pub(crate) fn log_max_wqes(&self) -> u8 {
        self.capabilities.log_max_wqes.min(15)
    }

    pub(crate) fn log_max_cqes(&self) -> u8 {
        self.capabilities.log_max_cqes.min(23)
    }

    pub(crate) fn log_max_message(&self) -> u8 {
        self.capabilities.log_max_message & 0x1f
    }

    pub(crate) fn max_receive_wqe_bytes(&self) -> usize {
        self.capabilities.max_receive_wqe_bytes.get().into()
    }
}
