//! PCI configuration space.

use crate::profile::Pci;
use crate::{Card, LinkLayer, Model, Opcode, PortMode, Rule};

/// PCI Express configuration space. The card has no extended capability, so the rest reads 0.
pub(crate) const CONFIG_BYTES: usize = 4096;
const IMPLEMENTED_BYTES: usize = 256;

const MELLANOX: u16 = 0x15b3;
pub(super) const MSIX_TABLE: u64 = 0x7c000;
pub(super) const MSIX_PENDING: u64 = 0x7d000;

const IDS: usize = 0x00;
const COMMAND: usize = 0x04;
const CLASS: usize = 0x08;
const CACHE_LINE: usize = 0x0c;
const BARS: [usize; 2] = [0x10, 0x18];
const SUBSYSTEM: usize = 0x2c;
const FIRST_CAPABILITY: usize = 0x34;
const INTERRUPT: usize = 0x3c;
const POWER: usize = 0x40;
/// Two words that are a window on the card's own registers.
const GATEWAY: std::ops::Range<usize> = 0x58..0x60;
const EXPRESS: usize = 0x60;
pub(crate) const DEVICE_CONTROL: usize = EXPRESS + 8;
const MSIX: usize = 0x9c;
pub(crate) const MSIX_CONTROL: u16 = MSIX as u16 + 2;
pub(crate) const MSIX_ENABLE: u16 = 1 << 15;

const MEMORY_DECODING: u32 = 1 << 1;
const BUS_MASTER: u32 = 1 << 2;
const BAR_64_BIT: u32 = 0x4;
const BAR_PREFETCHABLE: u32 = 0x8;
const BAR_FLAGS: u32 = 0xf;
const FLR_CAPABLE: u32 = 1 << 28;
const START_FLR: u32 = 1 << 15;
const PAYLOAD_SHIFT: u8 = 5;

pub(super) struct ConfigSpace {
    bytes: [u8; IMPLEMENTED_BYTES],
    writable: [u8; IMPLEMENTED_BYTES],
    /// BARs whose address a reset wiped, and that have not been given one since.
    lost_bars: [bool; 2],
    /// The payload size that a reset wiped, until it is back.
    lost_payload: Option<u16>,
}

impl ConfigSpace {
    pub(super) fn new(model: &Model) -> Self {
        const ETHERNET_CONTROLLER: u32 = 0x0200;
        let profile = model.profile();
        let pci = &profile.pci;
        let class = match (model.links[0], model.port_modes[0]) {
            (LinkLayer::Ethernet, PortMode::Fixed) => ETHERNET_CONTROLLER,
            _ => pci.class.into(),
        };
        let mut space = Self {
            bytes: [0; IMPLEMENTED_BYTES],
            writable: [0; IMPLEMENTED_BYTES],
            lost_bars: [false; 2],
            lost_payload: None,
        };
        let ids = u32::from(pci.device_id) << 16 | u32::from(MELLANOX);
        let (has_capabilities, command_bits) = (1 << 20, 0x0546);
        space.define(IDS, ids, 0);
        space.define(COMMAND, has_capabilities, command_bits);
        space.define(CLASS, class << 16 | u32::from(pci.revision), 0);
        space.define(CACHE_LINE, 0, 0xff);
        for (index, flags) in [BAR_64_BIT, BAR_64_BIT | BAR_PREFETCHABLE]
            .into_iter()
            .enumerate()
        {
            let bytes = profile.bar_bytes(2 * index as u8).unwrap_or(0);
            space.define(BARS[index], flags, (bytes as u32).wrapping_neg());
            space.define(BARS[index] + 4, 0, u32::MAX);
        }
        space.define(SUBSYSTEM, ids, 0);
        space.define(FIRST_CAPABILITY, POWER as u32, 0);
        // No interrupt pin: INTx is broken on these cards, and the simulator does not deliver it.
        space.define(INTERRUPT, 0, 0xff);
        space.define_capabilities(pci);
        space
    }

    fn define_capabilities(&mut self, pci: &Pci) {
        let header = |id: u32, next: usize, detail: u32| id | (next as u32) << 8 | detail << 16;

        let (power_id, version, no_soft_reset, power_state) = (0x01, 3, 1 << 3, 0x3);
        self.define(POWER, header(power_id, MSIX, version), 0);
        self.define(POWER + 4, no_soft_reset, power_state);

        let (msix_id, enable_and_mask) = (0x11, 0xc000_0000);
        let last_vector = u32::from(pci.msix_vectors - 1);
        self.define(MSIX, header(msix_id, EXPRESS, last_vector), enable_and_mask);
        self.define(MSIX + 4, MSIX_TABLE as u32, 0);
        self.define(MSIX + 8, MSIX_PENDING as u32, 0);

        let (express_id, endpoint_v2, read_request_512) = (0x10, 2, 0x2000);
        let flr = if pci.function_reset { FLR_CAPABLE } else { 0 };
        let eight_lanes = 8 << 4;
        let link = eight_lanes | u32::from(pci.generation);
        let link_control_bits = 0x00cb;
        self.define(EXPRESS, header(express_id, 0, endpoint_v2), 0);
        self.define(EXPRESS + 0x04, flr | u32::from(pci.log_max_payload), 0);
        self.define(DEVICE_CONTROL, read_request_512, START_FLR - 1);
        self.define(EXPRESS + 0x0c, link, 0);
        self.define(EXPRESS + 0x10, link << 16, link_control_bits);
    }

    fn define(&mut self, offset: usize, value: u32, writable: u32) {
        self.bytes[offset..offset + 4].copy_from_slice(&value.to_le_bytes());
        self.writable[offset..offset + 4].copy_from_slice(&writable.to_le_bytes());
    }

    fn word(&self, offset: usize) -> u32 {
        u32::from_le_bytes(std::array::from_fn(|byte| self.bytes[offset + byte]))
    }

    fn bar_is_assigned(&self, index: usize) -> bool {
        self.word(BARS[index]) & !BAR_FLAGS != 0 || self.word(BARS[index] + 4) != 0
    }

    /// Forgets everything that was written, as a reset from inside the card does.
    pub(super) fn wipe(&mut self, model: &Model) {
        let lost_bars = [0, 1].map(|index| self.lost_bars[index] || self.bar_is_assigned(index));
        let (payload, control) = (self.payload_bytes(), self.bytes[DEVICE_CONTROL]);
        *self = Self {
            lost_bars,
            lost_payload: self.lost_payload.or(Some(payload)),
            ..Self::new(model)
        };
        if !model.unknowns.reset_clears_payload_size {
            self.bytes[DEVICE_CONTROL] = control >> PAYLOAD_SHIFT << PAYLOAD_SHIFT;
        }
        self.note_restored();
    }

    /// Like [`Self::wipe`], behind a hypervisor that emulates the BARs and so puts them back.
    pub(super) fn wipe_all_but_bars(&mut self, model: &Model) {
        let (bars, before, lost_bars) = (BARS[0]..BARS[1] + 8, self.bytes, self.lost_bars);
        self.wipe(model);
        self.bytes[bars.clone()].copy_from_slice(&before[bars]);
        self.lost_bars = lost_bars;
    }

    /// Power has gone, and with it any debt to the last reset.
    pub(super) fn forget_payload(&mut self) {
        self.lost_payload = None;
    }

    fn payload_bytes(&self) -> u16 {
        128 << (self.bytes[DEVICE_CONTROL] >> PAYLOAD_SHIFT)
    }

    fn note_restored(&mut self) {
        self.lost_bars = [0, 1].map(|index| self.lost_bars[index] && !self.bar_is_assigned(index));
        self.lost_payload = self
            .lost_payload
            .filter(|&lost| lost != self.payload_bytes());
    }

    /// Why accesses to the first or second BAR do not reach the card, if they do not.
    pub(super) fn why_not_decoded(&self, index: usize) -> Option<&'static str> {
        if self.word(COMMAND) & MEMORY_DECODING == 0 {
            Some("memory decoding is off in the PCI command register")
        } else if self.lost_bars[index] {
            Some("the BAR's address was lost in a reset and has not been written back")
        } else {
            None
        }
    }
}

impl Card {
    pub(crate) fn has_msix_on(&self) -> bool {
        (self.config.word(MSIX) >> u16::BITS) as u16 & MSIX_ENABLE != 0
    }

    /// Reads configuration space.
    pub fn config_read(&mut self, offset: u16, into: &mut [u8]) {
        if self.is_silent() {
            return into.fill(0xff);
        }
        for (at, byte) in (usize::from(offset)..).zip(into) {
            *byte = self.config.bytes.get(at).copied().unwrap_or(0);
        }
    }

    /// Writes 1, 2 or 4 bytes of configuration space.
    pub fn config_write(&mut self, offset: u16, data: &[u8]) {
        if self.refuses_access(format_args!("a write to configuration offset {offset:#x}")) {
            return;
        }
        let range = usize::from(offset)..usize::from(offset) + data.len();
        if range.clone().any(|at| GATEWAY.contains(&at)) {
            let message = format_args!(
                "configuration offset {offset:#x} was written; leave 0x58 and 0x5c out of save and restore"
            );
            return self.chip.violate(Rule::ConfigGateway, message);
        }
        let sizes_bar = BARS.contains(&range.start) && data.get(1..) == Some(&[0xff; 3]);
        if sizes_bar && self.config.word(COMMAND) & MEMORY_DECODING != 0 {
            let message = format_args!(
                "the BAR at {offset:#x} was sized with memory decoding on, which upsets a hypervisor"
            );
            self.chip.violate(Rule::BarSizedLive, message);
        }
        self.reset.unnoticed &= !range.contains(&COMMAND);
        let config = &mut self.config;
        for (at, &byte) in range.zip(data).filter(|(at, _)| *at < IMPLEMENTED_BYTES) {
            config.bytes[at] = config.bytes[at] & !config.writable[at] | byte & config.writable[at];
        }
        config.note_restored();
        self.chip.bus_master = config.word(COMMAND) & BUS_MASTER != 0;
        if self.starts_function_reset(offset, data) {
            self.function_reset(ConfigSpace::wipe);
        }
    }

    /// The host goes on sending packets of the size that it agreed on, which a card with a smaller
    /// one takes as malformed.
    pub(super) fn check_payload_size(&mut self, opcode: Opcode) {
        if let Some(lost) = self.config.lost_payload.take() {
            let now = self.config.payload_bytes();
            let message = format_args!(
                "{opcode} runs with a PCIe payload size of {now} bytes, but the card had {lost} before its reset; vfio-pci does not pass a write of that field on"
            );
            self.chip.violate(Rule::PayloadSize, message);
        }
    }

    /// Whether this configuration write asks for a function-level reset that the card has.
    pub(crate) fn starts_function_reset(&self, offset: u16, data: &[u8]) -> bool {
        let byte = (DEVICE_CONTROL + 1)
            .checked_sub(offset.into())
            .and_then(|index| data.get(index));
        self.chip.profile.pci.function_reset
            && byte.is_some_and(|&byte| u32::from(byte) << 8 & START_FLR != 0)
    }
}
