//! The PortInfo attribute, through which a subnet manager addresses a port and brings it up.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromZeros, transmute};

use super::subnet::Request;
use super::{Data, Refusal};
use crate::chip::Chip;
use crate::chip::event::Event;
use crate::chip::event::{InfoChanges, PortChange};
use crate::chip::port::{Port, TABLE_ENTRIES};
use crate::layout::{Nibbles, layout};
use crate::wire::MULTICAST_LIDS;
use crate::{Model, PortState};

pub(crate) const MTU_4096: u8 = 5;
pub(crate) const FOUR_LANES: u8 = 2;
pub(in crate::chip) const SDR: u8 = 1;
pub(crate) const UP_TO_QDR: u8 = 7;
const FDR: u8 = 1;
const LINK_LOCAL_PREFIX: u64 = 0xfe80 << 48;

/// Traps, path migration, SL mapping, a system GUID, notices of this mask and re-registration.
const FIXED_CAPABILITIES: u32 = 0x0240_0868;
const EXTENDED_SPEEDS: u32 = 1 << 14;
const VENDOR_CLASS: u32 = 1 << 20;
/// Those that say what runs on the host: an SM or none, the CM, SNMP, device and vendor classes.
const HOST_CAPABILITIES: u32 = 1 << 1 | 1 << 10 | 1 << 16 | 1 << 17 | 1 << 19 | VENDOR_CLASS;

const SLEEP: u8 = 1;
pub(crate) const POLLING: u8 = 2;
const DISABLED: u8 = 3;
pub(crate) const LINK_UP: u8 = 5;

const LMC_MASK: u8 = 0x07;
const PROTECTION_SHIFT: u8 = 6;
const REREGISTER: u8 = 0x80;

layout! {
    pub(crate) struct PortInfo[64] {
        0 => key: U64,
        8 => prefix: U64,
        16 => lid: U16,
        18 => manager_lid: U16,
        20 => capabilities: U32,
        26 => key_lease: U16,
        28 => local_port: u8,
        29 => widths_enabled: u8,
        30 => widths_supported: u8,
        31 => width: u8,
        32 => speeds_and_state: Nibbles,
        33 => physical_and_default_state: Nibbles,
        34 => protection_and_lmc: u8,
        35 => speed_and_enabled: Nibbles,
        36 => mtu_and_manager_sl: Nibbles,
        37 => vl_cap: Nibbles,
        38 => vl_high_limit: u8,
        39 => arbitration_entries: [u8; 2],
        41 => mtu_cap: u8,
        42 => lifetimes: u8,
        43 => operational_vls: Nibbles,
        44 => key_violations: U16,
        46 => pkey_violations: U16,
        48 => qkey_violations: U16,
        50 => guid_cap: u8,
        51 => reregister_and_timeout: u8,
        52 => response_time: u8,
        53 => error_thresholds: u8,
        62 => extended_speed_and_supported: Nibbles,
        63 => extended_speeds_enabled: u8,
    }
}

/// What the subnet agent keeps for a port.
#[derive(Clone, Debug)]
pub(in crate::chip) struct Management {
    /// The fields that a manager sets and the card only keeps.
    pub(super) kept: PortInfo,
    pub(in crate::chip) guids: Vec<u64>,
    pub(in crate::chip) vls: u8,
    pub(in crate::chip) mtu_cap: u8,
    pub(in crate::chip) speeds: u8,
    pub(in crate::chip) disabled: bool,
    /// The low- and high-priority tables.
    pub(super) arbitration: [Data; 2],
    host_capabilities: u32,
    fdr: bool,
}

impl Management {
    pub(in crate::chip) fn new(model: &Model, port: u8) -> Self {
        let mut guids = vec![0; TABLE_ENTRIES];
        guids[0] = model.node_guid.wrapping_add(port.into());
        let vls = model.profile().vls_at_largest_mtu;
        let kept = PortInfo {
            prefix: LINK_LOCAL_PREFIX.into(),
            widths_enabled: FOUR_LANES | 1,
            speed_and_enabled: Nibbles::new(0, UP_TO_QDR),
            mtu_and_manager_sl: Nibbles::new(MTU_4096, 0),
            operational_vls: Nibbles::new(vl_code(vls), 0),
            ..FromZeros::new_zeroed()
        };
        Self {
            kept,
            guids,
            vls,
            mtu_cap: MTU_4096,
            speeds: UP_TO_QDR,
            disabled: false,
            arbitration: [[0; 64]; 2],
            host_capabilities: VENDOR_CLASS,
            fdr: model.profile().fdr,
        }
    }

    pub(in crate::chip) fn prefix(&self) -> u64 {
        self.kept.prefix.get()
    }

    pub(super) fn manager_lid(&self) -> u16 {
        self.kept.manager_lid.get()
    }

    pub(in crate::chip) fn mtu_bytes(&self) -> u32 {
        128 << self.kept.mtu_and_manager_sl.high()
    }

    pub(in crate::chip) fn is_sdr_only(&self) -> bool {
        self.speeds == SDR
    }

    pub(in crate::chip) fn set_limits(&mut self, vls: u8, mtu: u8) {
        let old = self.kept.mtu_and_manager_sl;
        if vls != self.vls {
            self.kept.operational_vls = Nibbles::new(vl_code(vls), 0);
        }
        (self.vls, self.mtu_cap) = (vls, mtu);
        self.kept.mtu_and_manager_sl = Nibbles::new(old.high().min(mtu), old.low());
    }

    pub(in crate::chip) fn capabilities(&self) -> u32 {
        FIXED_CAPABILITIES | self.host_capabilities | if self.fdr { EXTENDED_SPEEDS } else { 0 }
    }

    /// Takes the bits of `mask` that are the host's to set. Returns whether any changed.
    pub(in crate::chip) fn set_capabilities(&mut self, mask: u32) -> bool {
        std::mem::replace(&mut self.host_capabilities, mask & HOST_CAPABILITIES)
            != mask & HOST_CAPABILITIES
    }
}

/// M_Key protection, which is the same for a card's port and a switch's port 0.
impl PortInfo {
    pub(crate) fn key_matches(&self, key: u64) -> bool {
        self.key == 0 || self.key == key
    }

    fn protection(&self) -> u8 {
        self.protection_and_lmc >> PROTECTION_SHIFT
    }

    /// Whether a request without the M_Key is dropped, in which case it is counted.
    pub(crate) fn refuses_stranger(&mut self, set: bool) -> bool {
        let refused = set || self.protection() >= 2;
        self.key_violations = self
            .key_violations
            .get()
            .saturating_add(refused.into())
            .into();
        refused
    }

    /// The M_Key as a request reads it, which is `trusted` if it came with the key.
    pub(crate) fn visible_key(&self, trusted: bool) -> U64 {
        if trusted || self.protection() == 0 {
            self.key
        } else {
            U64::ZERO
        }
    }
}

/// A count of VLs as PortInfo codes it.
pub(crate) fn vl_code(vls: u8) -> u8 {
    vls.ilog2() as u8 + 1
}

pub(super) fn saturated(count: u64) -> U16 {
    u16::try_from(count).unwrap_or(u16::MAX).into()
}

/// In several fields a manager sends 0 to leave the value alone.
pub(crate) fn unless_zero(new: u8, old: u8) -> u8 {
    if new == 0 { old } else { new }
}

impl Port {
    fn info(&self, request: Request) -> PortInfo {
        let management = &self.management;
        let kept = management.kept;
        let physical = match self.state {
            _ if management.disabled || !self.open => DISABLED,
            PortState::Down => POLLING,
            _ => LINK_UP,
        };
        let enabled = (kept.speed_and_enabled.low() & management.speeds).max(SDR);
        let fdr = if management.fdr && management.speeds == UP_TO_QDR {
            FDR
        } else {
            0
        };
        PortInfo {
            key: kept.visible_key(request.trusted),
            lid: self.lid.into(),
            capabilities: management.capabilities().into(),
            local_port: request.port,
            widths_supported: FOUR_LANES | 1,
            width: FOUR_LANES,
            speeds_and_state: Nibbles::new(management.speeds, self.state as u8),
            physical_and_default_state: Nibbles::new(physical, POLLING),
            speed_and_enabled: Nibbles::new(1 << enabled.ilog2(), enabled),
            vl_cap: Nibbles::new(vl_code(management.vls), 0),
            arbitration_entries: [8, 8],
            mtu_cap: management.mtu_cap,
            pkey_violations: saturated(self.counters.pkey_violations),
            qkey_violations: saturated(self.counters.qkey_violations),
            guid_cap: TABLE_ENTRIES as u8,
            response_time: 16,
            extended_speed_and_supported: Nibbles::new(fdr, fdr),
            extended_speeds_enabled: fdr,
            ..kept
        }
    }

    fn accepts(&self, new: &PortInfo, repeats_fail: bool) -> bool {
        let state = new.speeds_and_state.low();
        let state_is_reachable = match self.state {
            _ if state <= PortState::Down as u8 => true,
            PortState::Init => state == PortState::Armed as u8,
            PortState::Armed if state == PortState::Active as u8 => true,
            PortState::Armed | PortState::Active => state == self.state as u8 && !repeats_fail,
            PortState::Down => false,
        };
        state_is_reachable
            && new.physical_and_default_state.high() <= DISABLED
            && new.lid.get() < MULTICAST_LIDS.start
            && new.manager_lid.get() < MULTICAST_LIDS.start
            && new.mtu_and_manager_sl.high() <= self.management.mtu_cap
            && new.operational_vls.high() <= vl_code(self.management.vls)
    }

    /// Takes what a manager may set, the state apart.
    fn adopt(&mut self, new: &PortInfo) -> InfoChanges {
        let old = self.management.kept;
        let lmc = new.protection_and_lmc & LMC_MASK;
        let changes = InfoChanges::new()
            .with_lid((self.lid, self.lmc) != (new.lid.get(), lmc))
            .with_manager_lid(old.manager_lid != new.manager_lid)
            .with_manager_sl(old.mtu_and_manager_sl.low() != new.mtu_and_manager_sl.low())
            .with_prefix(old.prefix != new.prefix)
            .with_reregister(new.reregister_and_timeout & REREGISTER != 0);
        let mtu = unless_zero(new.mtu_and_manager_sl.high(), old.mtu_and_manager_sl.high());
        self.management.kept = PortInfo {
            widths_enabled: unless_zero(new.widths_enabled & (FOUR_LANES | 1), old.widths_enabled),
            speed_and_enabled: Nibbles::new(
                0,
                unless_zero(new.speed_and_enabled.low(), old.speed_and_enabled.low()),
            ),
            mtu_and_manager_sl: Nibbles::new(mtu, new.mtu_and_manager_sl.low()),
            operational_vls: Nibbles::new(
                unless_zero(new.operational_vls.high(), old.operational_vls.high()),
                0,
            ),
            reregister_and_timeout: new.reregister_and_timeout & !REREGISTER,
            ..*new
        };
        (self.lid, self.lmc, self.mtu_bytes) = (new.lid.get(), lmc, self.management.mtu_bytes());
        self.counters.pkey_violations = new.pkey_violations.get().into();
        self.counters.qkey_violations = new.qkey_violations.get().into();
        changes
    }
}

impl Chip {
    pub(super) fn port_info(&mut self, request: Request, data: &mut Data) -> Result<(), Refusal> {
        // The modifier's top bit says that the manager knows of extended speeds.
        let number = unless_zero(request.modifier as u8, request.port);
        let outcome = if request.set {
            self.set_port_info(number, &transmute!(*data))
        } else {
            Ok(())
        };
        *data = transmute!(self.port(number).ok_or(Refusal::Value)?.info(request));
        outcome
    }

    fn set_port_info(&mut self, number: u8, new: &PortInfo) -> Result<(), Refusal> {
        let repeats_fail = self.model.unknowns.repeated_port_state_fails;
        let port = self
            .port_mut(number)
            .filter(|port| port.accepts(new, repeats_fail))
            .ok_or(Refusal::Value)?;
        let changed = port.adopt(new);
        let (state, physical) = (
            new.speeds_and_state.low(),
            new.physical_and_default_state.high(),
        );
        let was_active = port.state == PortState::Active;
        if physical != 0 {
            port.management.disabled = physical == DISABLED;
        }
        let goes_down = state == PortState::Down as u8;
        port.restarted |= goes_down;
        if let Some(next) = [PortState::Armed, PortState::Active]
            .into_iter()
            .find(|&next| next as u8 == state)
        {
            port.state = next;
        }
        let became_active = !was_active && port.state == PortState::Active;

        if changed != InfoChanges::new() {
            let (lid, manager_lid, prefix) =
                (new.lid.get(), new.manager_lid.get(), new.prefix.get());
            self.announce(
                number,
                PortChange::Info {
                    changed,
                    lid,
                    manager_lid,
                    manager_sl: new.mtu_and_manager_sl.low(),
                    prefix,
                },
            );
        }
        if became_active {
            self.raise(Event::Link {
                port: number,
                up: true,
            });
        }
        if matches!(physical, SLEEP | POLLING) {
            self.bounce_link(number);
        } else if goes_down {
            self.restart_link(number);
        }
        self.advance_links();
        Ok(())
    }
}
