//! What kind of card is simulated: its published figures, and the guesses where there are none.

use std::time::Duration;

use crate::LinkLayer;

/// A member of the mlx4 family.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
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
    /// Every type, oldest first.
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
    /// How long a link trains once both ends are open.
    pub link_training_time: Duration,
    /// Whether an InfiniBand port raises an event on reaching INIT.
    pub event_on_port_init: bool,
    /// The alignment that mailboxes need, in bytes.
    pub mailbox_alignment: u64,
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
    reserved_mpts: 256,
    reserved_mtts: 64,
    reserved_lkey: 0x8000,
    log_max_pds: 17,
    large_entries: true,
    type_2_windows: true,
    ..CONNECTX_2
};

const CONNECTX_3_PRO: Limits = Limits {
    roce_v2: true,
    ..CONNECTX_3
};
