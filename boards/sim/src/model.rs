//! What kind of card is simulated: its type, its ports, and guesses where no source speaks.

use std::time::Duration;

use crate::profile::{CardType, Profile};
use crate::{LinkLayer, Opcode, Status};

/// How a port comes by its link layer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PortMode {
    /// It speaks only what [`Model::links`] says.
    #[default]
    Fixed,
    /// It can be opened as either, and firmware suggests what [`Model::links`] says.
    Either,
    /// The same, but firmware asks the driver to sense what the cable carries.
    AutoSensing,
    /// It has no link layer, and cannot be opened.
    Absent,
}

/// Behaviour that no source settles. A driver that depends on one should be tested both ways.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Unknowns {
    /// Whether a reset frees the ownership word.
    pub reset_frees_ownership: bool,
    /// Whether a reset puts the PCIe payload size back to 128 bytes.
    pub reset_clears_payload_size: bool,
    /// How long the reset write takes to arrive; config reads overtake it meanwhile.
    pub reset_write_delay: Duration,
    /// How long the card answers all ones after a reset. Up to 1 s is allowed for.
    pub reset_time: Duration,
    /// The longest an ordinary firmware command takes; each takes a seeded share of it.
    pub command_time: Duration,
    /// How long `RUN_FW` and `INIT_HCA` take. More than 2 s has been seen.
    pub boot_time: Duration,
    /// How long an InfiniBand link trains once both ends are open. SDR takes a quarter of it.
    pub link_training_time: Duration,
    /// How long an Ethernet link takes to come up.
    pub ethernet_link_time: Duration,
    /// How long after `RUN_FW` `SENSE_PORT` still finds nothing.
    pub sensing_time: Duration,
    /// Whether an InfiniBand port raises an event on reaching INIT.
    pub event_on_port_init: bool,
    /// The alignment that mailboxes need, in bytes.
    pub mailbox_alignment: u64,
    /// Whether EQs 8 to 27 work on a ConnectX-3 whose `INIT_HCA` sizes the EQ table. `QUERY_FUNC`
    /// calls them reserved and `QUERY_DEV_CAP`'s log count does not; its plain count follows this.
    pub low_eqs_usable: bool,
    /// How many `QUERY_DEV_CAP`s report no ICM at all, if `MOD_STAT_CFG` was skipped.
    pub empty_capability_queries: u32,
    /// Whether every multicast group hashes to the same entry.
    pub groups_collide: bool,
    /// Whether the subnet agent refuses to set a port to the state that it is in.
    pub repeated_port_state_fails: bool,
    /// Whether a port loops packets back to itself only while it is active, rather than whenever
    /// the driver has opened it.
    pub loopback_needs_link: bool,
    /// Whether a port that no driver has opened still lets the far end of its cable train.
    pub idle_port_signals: bool,
    /// The longest an idle card takes to act on a doorbell; each takes a seeded share of it.
    pub doorbell_delay: Duration,
    /// Whether arming a CQ works with the sequence number of an event that has already fired.
    pub stale_arming_takes_effect: bool,
    /// Whether a receive segment of 0 bytes means 2 GiB, as a send segment does, or is skipped.
    pub empty_receive_segment_is_2_gib: bool,
    /// Whether a datagram too long for its receive puts the QP in the error state.
    pub long_datagram_fails_qp: bool,
    /// Whether a connected QP drops packets whose source LID or GID is not its peer's.
    pub checks_packet_source: bool,
    /// Whether `QUERY_QP`'s next send PSN moves back while a QP waits to resend.
    pub retry_rewinds_psn: bool,
    /// Whether `QUERY_QP`'s send WQE counter moves back while a QP waits to resend.
    pub retry_rewinds_wqe_counter: bool,
}

impl Default for Unknowns {
    fn default() -> Self {
        Self {
            reset_frees_ownership: true,
            reset_clears_payload_size: true,
            reset_write_delay: Duration::ZERO,
            reset_time: Duration::from_millis(1),
            command_time: Duration::from_micros(20),
            boot_time: Duration::from_millis(5),
            link_training_time: Duration::from_millis(2),
            sensing_time: Duration::ZERO,
            event_on_port_init: false,
            mailbox_alignment: 4096,
            ethernet_link_time: Duration::from_millis(1900),
            low_eqs_usable: true,
            empty_capability_queries: 0,
            groups_collide: false,
            repeated_port_state_fails: false,
            loopback_needs_link: false,
            idle_port_signals: false,
            doorbell_delay: Duration::from_micros(1),
            stale_arming_takes_effect: false,
            empty_receive_segment_is_2_gib: true,
            long_datagram_fails_qp: false,
            checks_packet_source: true,
            retry_rewinds_psn: false,
            retry_rewinds_wqe_counter: false,
        }
    }
}

/// A command that did not end well on a reported card.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Mishap {
    pub(crate) opcode: Opcode,
    pub(crate) op_modifier: u8,
    /// Which command of this opcode it was, from 1. `None` stands for each.
    pub(crate) nth: Option<u64>,
    /// `None` if it never ended.
    pub(crate) status: Option<Status>,
    /// What became of the card, before its next command.
    pub(crate) collapse: Option<Collapse>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Collapse {
    Crash,
    Vanish,
    Reset,
}

/// The description of one card.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Model {
    /// The generation and its firmware.
    pub card_type: CardType,
    /// The node GUID. Port GUIDs and MAC addresses follow from it, so keep cards 16 apart.
    pub node_guid: u64,
    /// Whether the card has a second port.
    pub dual_port: bool,
    /// The link layer of ports 1 and 2.
    pub links: [LinkLayer; 2],
    /// Whether ports 1 and 2 can speak anything else.
    pub port_modes: [PortMode; 2],
    /// The guesses.
    pub unknowns: Unknowns,
    /// What a report gives in place of the card type's profile.
    pub(crate) reported: Option<Box<Profile>>,
    pub(crate) mishaps: Vec<Mishap>,
    pub(crate) starts_owned: bool,
    pub(crate) starts_with_flash_busy: bool,
}

impl Model {
    /// A card with one InfiniBand port. `serial` tells it from others on the same fabric.
    pub fn new(card_type: CardType, serial: u16) -> Self {
        const FIRST_GUID: u64 = 0x0002_c903_00b0_0000;
        Self {
            card_type,
            node_guid: FIRST_GUID + (u64::from(serial) << 4),
            dual_port: false,
            links: [LinkLayer::InfiniBand; 2],
            port_modes: [PortMode::Fixed; 2],
            unknowns: Unknowns::default(),
            reported: None,
            mishaps: Vec::new(),
            starts_owned: false,
            starts_with_flash_busy: false,
        }
    }

    /// Gives the card a second port.
    #[must_use]
    pub fn with_two_ports(mut self) -> Self {
        self.dual_port = true;
        self
    }

    /// Sets the link layer of every port.
    #[must_use]
    pub fn with_link(mut self, link: LinkLayer) -> Self {
        self.links = [link; 2];
        self
    }

    /// Lets every port be opened as either link layer, and asks the driver to sense which.
    #[must_use]
    pub fn with_auto_sensing(mut self) -> Self {
        self.port_modes = [PortMode::AutoSensing; 2];
        self
    }

    pub(crate) fn port_count(&self) -> u8 {
        1 + u8::from(self.dual_port)
    }

    pub(crate) fn profile(&self) -> Profile {
        let reported = self.reported.as_deref().copied();
        reported.unwrap_or_else(|| self.card_type.profile())
    }

    /// What befalls the `nth` command of this opcode.
    pub(crate) fn mishap(&self, opcode: Opcode, op_modifier: u8, nth: u64) -> Option<Mishap> {
        let alike =
            (self.mishaps.iter()).filter(|it| (it.opcode, it.op_modifier) == (opcode, op_modifier));
        let exact = alike.clone().find(|it| it.nth == Some(nth));
        exact
            .or_else(|| alike.clone().find(|it| it.nth.is_none()))
            .copied()
    }
}
