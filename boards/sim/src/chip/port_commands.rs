//! The commands that query, set up, open and close a port.

use bitfield_struct::bitfield;
use zerocopy::FromZeros;
use zerocopy::big_endian::{U16, U32};

use super::agent::{FOUR_LANES, MTU_4096, SDR};
use super::port::{Mac, Port, TABLE_ENTRIES};
use super::{Chip, Command, Outcome};
use crate::layout::{Nibbles, layout};
use crate::{LinkLayer, PortState, Rule, Status};

pub(super) const MAX_ETHERNET_MTU: u16 = 9600;
const MAX_VLS: u8 = 8;

layout! {
    struct PortCapabilities[0x100] {
        0x00 => link: u8,
        0x01 => infiniband_mtu: u8,
        0x02 => max_ethernet_mtu: U16,
        0x05 => ethernet_speed: u8,
        0x06 => width: u8,
        0x07 => log_gids_and_pkeys: Nibbles,
        0x0a => log_vlans_and_macs: Nibbles,
        0x0b => traffic_classes_and_vls: Nibbles,
        0x12 => mac: Mac,
    }

    struct InfiniBandSettings[0x100] {
        0x00 => changes: U32,
        0x04 => capability_mask: U32,
        0x73 => speeds_and_widths: Nibbles,
    }
}

#[bitfield(u8)]
struct Link {
    infiniband: bool,
    ethernet: bool,
    /// Includes the suggested type, left at InfiniBand as it is on real Ethernet-only ports.
    #[bits(5)]
    __: u8,
    up: bool,
}

impl Link {
    fn of(port: &Port) -> Self {
        let ethernet = port.link_layer == LinkLayer::Ethernet;
        Self::new()
            .with_infiniband(!ethernet)
            .with_ethernet(ethernet)
    }
}

#[bitfield(u32)]
struct Changes {
    reset_qkey_violations: bool,
    #[bits(3)]
    __: u8,
    #[bits(4)]
    vls: u8,
    #[bits(4)]
    __: u8,
    #[bits(4)]
    mtu: u8,
    #[bits(5)]
    __: u8,
    change_vls: bool,
    change_mtu: bool,
    #[bits(5)]
    __: u8,
    change_speeds: bool,
    #[bits(3)]
    __: u8,
}

impl Chip {
    /// The port whose number is the low byte of `selector`.
    pub(super) fn commanded_port(
        &mut self,
        command: &Command,
        selector: u32,
    ) -> Result<&mut Port, Status> {
        let (number, count) = (selector as u8, self.ports.len());
        if self.port(number).is_none() {
            let message = format_args!(
                "{} names port {number}; the card's ports are numbered 1 to {count}",
                command.opcode
            );
            self.violate(Rule::PortCommand, message);
        }
        self.port_mut(number).ok_or(Status::BAD_PARAMETER)
    }

    /// The port in the input modifier, which must have the link layer that the command is for.
    pub(super) fn port_of_kind(
        &mut self,
        command: &Command,
        kind: LinkLayer,
    ) -> Result<&mut Port, Status> {
        let actual = self
            .commanded_port(command, command.in_modifier)?
            .link_layer;
        if actual != kind {
            return Err(self.bad_port_setting(
                command,
                format_args!("this form is for {kind:?}, and the port is {actual:?}"),
            ));
        }
        self.commanded_port(command, command.in_modifier)
    }

    pub(super) fn bad_port_setting(
        &mut self,
        command: &Command,
        why: impl std::fmt::Display,
    ) -> Status {
        let message = format_args!(
            "{} of port {}: {why}",
            command.opcode, command.in_modifier as u8
        );
        self.refuse(Status::BAD_PARAMETER, Rule::PortCommand, message)
    }

    pub(super) fn query_port(&mut self, command: &Command) -> Outcome {
        const TEN_GIGABIT: u8 = 0x01;
        const FORTY_GIGABIT: u8 = 0x40;
        let fast = self.limits.fdr;
        let port = self.commanded_port(command, command.in_modifier)?;
        let link = Link::of(port).with_up(port.state != PortState::Down);
        let log_entries = TABLE_ENTRIES.ilog2() as u8;
        let capabilities = PortCapabilities {
            link: link.into_bits(),
            infiniband_mtu: MTU_4096,
            max_ethernet_mtu: MAX_ETHERNET_MTU.into(),
            ethernet_speed: if fast { FORTY_GIGABIT } else { TEN_GIGABIT },
            width: FOUR_LANES | 1,
            log_gids_and_pkeys: Nibbles::new(log_entries, log_entries),
            log_vlans_and_macs: Nibbles::new(log_entries, log_entries),
            traffic_classes_and_vls: Nibbles::new(0, MAX_VLS),
            mac: port.permanent_mac(),
            ..FromZeros::new_zeroed()
        };
        self.output(command, &capabilities)
    }

    pub(super) fn sense_port(&mut self, command: &Command) -> Outcome {
        let port = self.commanded_port(command, command.in_modifier)?;
        Ok(Link::of(port).into_bits().into())
    }

    pub(super) fn set_port_open(&mut self, command: &Command, open: bool) -> Outcome {
        self.commanded_port(command, command.in_modifier)?.open = open;
        self.advance_links();
        Ok(0)
    }

    pub(super) fn set_port(&mut self, command: &Command) -> Outcome {
        match command.op_modifier {
            0 => self.set_infiniband_port(command),
            1 => self.set_ethernet_port(command),
            _ => Err(Status::BAD_OPCODE),
        }
    }

    fn set_infiniband_port(&mut self, command: &Command) -> Outcome {
        let settings: InfiniBandSettings = self.input(command)?;
        let changes = Changes::from_bits(settings.changes.get());
        let current = &self
            .port_of_kind(command, LinkLayer::InfiniBand)?
            .management;
        let vls = if changes.change_vls() {
            changes.vls()
        } else {
            current.vls
        };
        let mtu = if changes.change_mtu() {
            changes.mtu()
        } else {
            current.mtu_cap
        };
        if !vls.is_power_of_two() || vls > MAX_VLS {
            return Err(self.bad_port_setting(
                command,
                format_args!("the VL count is {vls}; give a plain 1, 2, 4 or 8"),
            ));
        }
        if !(1..=MTU_4096).contains(&mtu) {
            return Err(self.bad_port_setting(
                command,
                format_args!("the MTU code is {mtu}; give 1 (256 bytes) to 5 (4096)"),
            ));
        }
        if mtu == MTU_4096 && vls > self.limits.vls_at_largest_mtu {
            // The status that Linux expects here, and retries without complaint.
            return Err(Status::BAD_SIZE);
        }
        let port = self.commanded_port(command, command.in_modifier)?;
        port.management.set_limits(vls, mtu);
        port.mtu_bytes = port.management.mtu_bytes();
        if changes.change_speeds() {
            port.management.speeds = settings.speeds_and_widths.high() | SDR;
        }
        if changes.reset_qkey_violations() {
            port.counters.qkey_violations = 0;
        }
        let number = port.number;
        if port
            .management
            .set_capabilities(settings.capability_mask.get())
        {
            self.report_local_change(number);
        }
        Ok(0)
    }
}
