//! What a card is and what it can do.

use core::fmt;

use crate::{Error, Feature, Guid, PortNumber};

described! {
    /// A generation of card.
    Model {
        ConnectX2 = "ConnectX-2",
        ConnectX3 = "ConnectX-3",
        ConnectX3Pro = "ConnectX-3 Pro",
    }
}

impl Model {
    /// Mellanox's PCI vendor ID.
    pub(crate) const VENDOR_ID: u16 = 0x15b3;

    /// The card with these PCI IDs, if this driver can drive it. Virtual functions are not among
    /// them. The original ConnectX shares its IDs with the ConnectX-2.
    #[must_use]
    pub const fn from_pci_id(vendor: u16, device: u16) -> Option<Self> {
        if vendor != Self::VENDOR_ID {
            return None;
        }
        match device {
            0x1003 => Some(Self::ConnectX3),
            0x1007 => Some(Self::ConnectX3Pro),
            0x6340 | 0x634a | 0x6354 | 0x6368 | 0x6372 | 0x6732 | 0x673c | 0x6746 | 0x6750
            | 0x675a | 0x6764 | 0x676e | 0x6778 => Some(Self::ConnectX2),
            _ => None,
        }
    }
}

/// A firmware version, shown as `ibstat` shows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct FirmwareVersion {
    /// The first number.
    pub major: u16,
    /// The second number.
    pub minor: u16,
    /// The third number.
    pub patch: u16,
}

impl fmt::Display for FirmwareVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{:03}", self.major, self.minor, self.patch)
    }
}

/// The card's identity and limits. Only the model is known before the card is running.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Capabilities {
    /// The generation.
    pub model: Model,
    /// The PCI device ID.
    pub device_id: u16,
    /// The version of the firmware in the card's flash.
    pub firmware: FirmwareVersion,
    /// The card's own name on a fabric.
    pub node_guid: Guid,
    /// The name of the system that the card is part of.
    pub system_image_guid: Guid,
    /// How many ports it has: 1 or 2.
    pub port_count: u8,
    /// The longest message, in bytes.
    pub max_message_bytes: u32,
    /// Entries in a send or receive ring, headroom included.
    pub max_queue_entries: u32,
    /// Entries in a shared receive ring, the spare one included.
    pub max_srq_entries: u32,
    /// Entries in a completion ring, the spare one included.
    pub max_cq_entries: u32,
    /// Bytes in one entry of a send ring.
    pub max_send_entry_bytes: u16,
    /// Bytes in one entry of a receive ring.
    pub max_receive_entry_bytes: u16,
    /// Segments in one send request.
    pub max_send_segments: u8,
    /// Segments in one receive request.
    pub max_receive_segments: u8,
    /// RDMA reads and atomics that a queue pair can have outstanding.
    pub max_initiator_depth: u8,
    /// RDMA reads and atomics that a queue pair can serve at once, given the profile.
    pub max_responder_depth: u8,
    /// The card acknowledges a packet within 4.096 µs times two to this power.
    pub ack_delay: u8,
    /// The smallest page that a region can be made of, in bytes.
    pub min_page_bytes: u32,
    /// The size of a BlueFlame register in bytes, half of which one request can use; 0 if none.
    pub blue_flame_bytes: u32,
    pub(crate) usable_ports: &'static [PortNumber],
    pub(crate) reserved_local_key: u32,
    /// The part of BAR2 that holds doorbell pages; BlueFlame pages follow it.
    pub(crate) doorbell_area_bytes: u32,
    /// One bit for each [`Feature`].
    pub(crate) features: u32,
    pub(crate) board_id: [u8; 16],
}

impl Capabilities {
    pub(crate) fn unknown(model: Model, device_id: u16) -> Self {
        Self {
            model,
            device_id,
            firmware: FirmwareVersion::default(),
            node_guid: Guid::default(),
            system_image_guid: Guid::default(),
            port_count: 0,
            max_message_bytes: 0,
            max_queue_entries: 0,
            max_srq_entries: 0,
            max_cq_entries: 0,
            max_send_entry_bytes: 0,
            max_receive_entry_bytes: 0,
            max_send_segments: 0,
            max_receive_segments: 0,
            max_initiator_depth: 0,
            max_responder_depth: 0,
            ack_delay: 0,
            min_page_bytes: 0,
            blue_flame_bytes: 0,
            usable_ports: &[],
            reserved_local_key: 0,
            doorbell_area_bytes: 0,
            features: 0,
            board_id: [0; 16],
        }
    }

    /// Whether the card has `feature`.
    #[must_use]
    pub const fn has(&self, feature: Feature) -> bool {
        self.features & 1 << feature as u32 != 0
    }

    /// [`Error::Unsupported`] unless the card has `feature`.
    pub const fn require(&self, feature: Feature) -> Result<(), Error> {
        match self.has(feature) {
            true => Ok(()),
            false => Err(Error::Unsupported(feature)),
        }
    }

    /// The card's ports, but for one that has [no link layer](Error::NoLinkLayer).
    pub fn ports(&self) -> impl Iterator<Item = PortNumber> + use<> {
        self.usable_ports.iter().copied()
    }

    /// The board ID (PSID), such as `MT_1100120019`, up to its first unprintable byte.
    #[must_use]
    pub fn board_id(&self) -> &str {
        let printable = self.board_id.split(|byte| !byte.is_ascii_graphic()).next();
        printable
            .and_then(|text| str::from_utf8(text).ok())
            .unwrap_or_default()
    }
}
