//! What kind of card is simulated: its published figures, and the guesses where there are none.

use std::time::Duration;

use crate::LinkLayer;

/// A member of the mlx4 family.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CardType {
    /// ConnectX-2 (PCI device 0x673c).
    ConnectX2,
    /// ConnectX-3 (PCI device 0x1003).
    #[default]
    ConnectX3,
    /// ConnectX-3 Pro (PCI device 0x1007).
    ConnectX3Pro,
}

impl CardType {
    /// ConnectX-2, -3 and -3 Pro, to run a test on each.
    pub const ALL: [CardType; 3] = [Self::ConnectX2, Self::ConnectX3, Self::ConnectX3Pro];

    /// The short name that [`str::parse`] takes: `cx2`, `cx3` or `cx3pro`.
    pub fn name(self) -> &'static str {
        match self {
            Self::ConnectX2 => "cx2",
            Self::ConnectX3 => "cx3",
            Self::ConnectX3Pro => "cx3pro",
        }
    }
}

impl std::str::FromStr for CardType {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|card| card.name() == name);
        found.ok_or_else(|| format!("{name:?} is not a card type; choose cx2, cx3 or cx3pro"))
    }
}

/// Behaviour that no source settles. A driver that depends on one should be tested both ways.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Unknowns {
    /// Whether a reset frees the ownership word.
    pub reset_frees_ownership: bool,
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
            reset_write_delay: Duration::ZERO,
            reset_time: Duration::from_millis(1),
            command_time: Duration::from_micros(20),
            boot_time: Duration::from_millis(5),
            link_training_time: Duration::from_millis(2),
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

/// The description of one card.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Model {
    /// The generation.
    pub card_type: CardType,
    /// The node GUID. Port GUIDs and MAC addresses follow from it, so keep cards 16 apart.
    pub node_guid: u64,
    /// Whether the card has a second port.
    pub dual_port: bool,
    /// The link layer of ports 1 and 2.
    pub links: [LinkLayer; 2],
    /// The guesses.
    pub unknowns: Unknowns,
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
            unknowns: Unknowns::default(),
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

    pub(crate) fn port_count(&self) -> u8 {
        1 + u8::from(self.dual_port)
    }

    pub(crate) fn limits(&self) -> &'static Limits {
        match self.card_type {
            CardType::ConnectX2 => &CONNECTX_2,
            CardType::ConnectX3 => &CONNECTX_3,
            CardType::ConnectX3Pro => &CONNECTX_3_PRO,
        }
    }
}

/// The figures that a generation reports, taken from logs of real cards.
#[derive(Debug)]
pub(crate) struct Limits {
    pub(crate) device_id: u16,
    pub(crate) revision: u8,
    pub(crate) firmware_version: [u16; 3],
    pub(crate) board_id: &'static str,
    pub(crate) pcie_generation: u8,
    pub(crate) function_reset: bool,
    pub(crate) msix_vectors: u16,
    pub(crate) system_eqs: u16,
    /// Auxiliary pages beyond those that grow with the ICM span.
    pub(crate) fixed_auxiliary_pages: u64,
    pub(crate) vls_at_largest_mtu: u8,
    pub(crate) fdr: bool,
    /// Whether the multicast table can also steer Ethernet frames.
    pub(crate) group_steering: bool,
    pub(crate) port_management_events: bool,
    pub(crate) reserved_qps: u32,
    pub(crate) reserved_cqs: u32,
    pub(crate) reserved_srqs: u32,
    pub(crate) reserved_mpts: u32,
    pub(crate) reserved_mtts: u32,
    pub(crate) reserved_pds: u32,
    pub(crate) reserved_xrcds: u32,
    pub(crate) reserved_lkey: u32,
    pub(crate) log_max_pds: u8,
    pub(crate) log_max_wqes: u8,
    pub(crate) log_max_cqes: u8,
    pub(crate) log_max_message: u8,
    pub(crate) log_max_responder_reads: u8,
    pub(crate) log_max_initiator_reads: u8,
    pub(crate) max_send_wqe_bytes: u16,
    pub(crate) max_receive_wqe_bytes: u16,
    /// Whether 64-byte CQEs and EQEs are offered.
    pub(crate) large_entries: bool,
    pub(crate) type_2_windows: bool,
    pub(crate) roce_v2: bool,
}

const CONNECTX_2: Limits = Limits {
    device_id: 0x673c,
    revision: 0xb0,
    firmware_version: [2, 9, 1200],
    board_id: "MT_0D20110009",
    pcie_generation: 2,
    function_reset: false,
    msix_vectors: 256,
    system_eqs: 0,
    fixed_auxiliary_pages: 22,
    vls_at_largest_mtu: 4,
    fdr: false,
    group_steering: false,
    port_management_events: false,
    reserved_qps: 64,
    reserved_cqs: 128,
    reserved_srqs: 64,
    reserved_mpts: 16,
    reserved_mtts: 16,
    reserved_pds: 4,
    reserved_xrcds: 4,
    reserved_lkey: 0x500,
    log_max_pds: 23,
    log_max_wqes: 14,
    log_max_cqes: 22,
    log_max_message: 30,
    log_max_responder_reads: 4,
    log_max_initiator_reads: 7,
    max_send_wqe_bytes: 1008,
    max_receive_wqe_bytes: 512,
    large_entries: false,
    type_2_windows: false,
    roce_v2: false,
};

const CONNECTX_3: Limits = Limits {
    device_id: 0x1003,
    revision: 1,
    firmware_version: [2, 42, 5000],
    board_id: "MT_1100120019",
    pcie_generation: 3,
    msix_vectors: 128,
    system_eqs: 1024,
    fixed_auxiliary_pages: 23,
    vls_at_largest_mtu: 8,
    fdr: true,
    group_steering: true,
    port_management_events: true,
    reserved_mpts: 256,
    reserved_mtts: 64,
    reserved_lkey: 0x8000,
    log_max_pds: 17,
    large_entries: true,
    type_2_windows: true,
    ..CONNECTX_2
};

const CONNECTX_3_PRO: Limits = Limits {
    device_id: 0x1007,
    revision: 0,
    board_id: "MT_1100111019",
    function_reset: true,
    fixed_auxiliary_pages: 33,
    roce_v2: true,
    ..CONNECTX_3
};
