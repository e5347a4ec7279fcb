//! The commands that query, set up, open and close a port.

use bitfield_struct::bitfield;
use zerocopy::big_endian::U32;

use super::agent::{MTU_4096, SDR};
use super::port::Port;
use super::{Chip, Command, Outcome};
use crate::layout::{Nibbles, layout};
use crate::profile::{Feature, Link, PortCapabilities};
use crate::{LinkLayer, PortMode, PortState, Rule, Status};

const MAX_VLS: u8 = 8;

layout! {
    struct InfiniBandSettings[0x100] {
        0x00 => changes: U32,
        0x04 => capability_mask: U32,
        0x73 => speeds_and_widths: Nibbles,
    }
}

#[bitfield(u32)]
pub(crate) struct Changes {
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

impl Changes {
    /// The VL count that this sets together with the largest MTU, if it does.
    pub(crate) fn vls_at_largest_mtu(self) -> Option<u8> {
        let sets_both = self.change_vls() && self.change_mtu() && self.mtu() == MTU_4096;
        Some(self.vls()).filter(|vls| sets_both && vls.is_power_of_two())
    }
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
        let port = self.commanded_port(command, command.in_modifier)?;
        let actual = match port.mode {
            // Linux sets such a port up as InfiniBand, and then leaves it closed.
            PortMode::Absent => LinkLayer::InfiniBand,
            _ => port.link_layer,
        };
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
        const NO_SPEED: u8 = 0x0f;
        const FORTY_GIGABIT: u8 = 0x40;
        let index = usize::from(self.commanded_port(command, command.in_modifier)?.number - 1);
        let (port, ethernet) = (
            &self.ports[index],
            self.model.links[index] == LinkLayer::Ethernet,
        );
        let (either, fixed) = (port.can_be_either(), port.mode == PortMode::Fixed);
        let link = Link::new()
            .with_infiniband(either || fixed && !ethernet)
            .with_ethernet(either || fixed && ethernet)
            // Real ports that are Ethernet only suggest InfiniBand.
            .with_suggests_ethernet(either && ethernet)
            .with_senses(port.mode == PortMode::AutoSensing)
            .with_up(port.state != PortState::Down);
        let capabilities = PortCapabilities {
            link: link.into_bits(),
            ethernet_speed: match (link.up(), self.profile.fdr) {
                (false, _) => NO_SPEED,
                (true, false) => TEN_GIGABIT,
                (true, true) => FORTY_GIGABIT,
            },
            mac: port.permanent_mac(),
            ..self.profile.ports[index]
        };
        self.output(command, &capabilities)
    }

    /// What the far end speaks, whatever the port itself can: an InfiniBand-only port has been
    /// seen to sense Ethernet.
    pub(super) fn sense_port(&mut self, command: &Command) -> Outcome {
        self.offers(Feature::PortsMayDiffer)?;
        let has_listened = self.now - self.firmware.started >= self.model.unknowns.sensing_time;
        let port = self.commanded_port(command, command.in_modifier)?;
        Ok(match port.far_end.filter(|_| has_listened) {
            None => 0,
            Some(LinkLayer::InfiniBand) => 1,
            Some(LinkLayer::Ethernet) => 2,
        })
    }

    pub(super) fn set_port_open(&mut self, command: &Command, open: bool) -> Outcome {
        let port = self.commanded_port(command, command.in_modifier)?;
        if open && port.mode == PortMode::Absent {
            return Err(self.bad_port_setting(command, "QUERY_PORT gives it no link layer"));
        }
        port.open = open;
        self.advance_links();
        Ok(0)
    }

    pub(super) fn set_port(&mut self, command: &Command) -> Outcome {
        let kind = match command.op_modifier {
            0 => LinkLayer::InfiniBand,
            1 => LinkLayer::Ethernet,
            _ => return Err(Status::BAD_OPCODE),
        };
        self.commanded_port(command, command.in_modifier)?
            .set_up_as(kind);
        match kind {
            LinkLayer::InfiniBand => self.set_infiniband_port(command),
            LinkLayer::Ethernet => self.set_ethernet_port(command),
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
        if mtu == MTU_4096 && vls > self.profile.vls_at_largest_mtu {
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
