//! The cards whose figures have been published. A figure that a log does not give is that of the
//! profile which it is built on.

use zerocopy::FromZeros;
use zerocopy::big_endian::U16;

use super::{
    AdapterInfo, Capabilities, ERROR_WORDS, FirmwareInfo, FunctionInfo, Pci, PortCapabilities,
    Profile,
};
use crate::layout::Nibbles;

/// A member of the mlx4 family, with a version of its firmware.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CardType {
    /// ConnectX-2 (PCI device 0x673c) with firmware 2.9.1200, and SR-IOV on.
    ConnectX2,
    /// ConnectX-3 (PCI device 0x1003) with firmware 2.42.5000.
    #[default]
    ConnectX3,
    /// ConnectX-3 Pro (PCI device 0x1007) with firmware 2.42.5000.
    ConnectX3Pro,
    /// PCI device 0x673c with firmware 2.6.900.
    ConnectX2Firmware2_6,
    /// ConnectX-2 (PCI device 0x6746) with firmware 2.8.000.
    ConnectX2Firmware2_8,
    /// ConnectX-3 with firmware 2.11.500, and SR-IOV on.
    ConnectX3Firmware2_11,
}

impl CardType {
    /// ConnectX-2, -3 and -3 Pro, to run a test on each generation.
    pub const ALL: [CardType; 3] = [Self::ConnectX2, Self::ConnectX3, Self::ConnectX3Pro];

    /// Every firmware, oldest first.
    pub const PROFILES: [CardType; 6] = [
        Self::ConnectX2Firmware2_6,
        Self::ConnectX2Firmware2_8,
        Self::ConnectX2,
        Self::ConnectX3Firmware2_11,
        Self::ConnectX3,
        Self::ConnectX3Pro,
    ];

    /// The short name that [`str::parse`] takes, such as `cx3` or `cx3-2.11`.
    pub fn name(self) -> &'static str {
        self.row().0
    }

    pub(crate) fn profile(self) -> Profile {
        self.row().1()
    }

    fn row(self) -> (&'static str, fn() -> Profile) {
        match self {
            Self::ConnectX2Firmware2_6 => ("cx2-2.6", firmware_2_6),
            Self::ConnectX2Firmware2_8 => ("cx2-2.8", firmware_2_8),
            Self::ConnectX2 => ("cx2", firmware_2_9),
            Self::ConnectX3Firmware2_11 => ("cx3-2.11", firmware_2_11),
            Self::ConnectX3 => ("cx3", firmware_2_42),
            Self::ConnectX3Pro => ("cx3pro", pro_firmware_2_42),
        }
    }
}

impl std::str::FromStr for CardType {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::PROFILES.into_iter().find(|card| card.name() == name);
        found.ok_or_else(|| {
            format!(
                "{name:?} is not a card type; choose cx2, cx3 or cx3pro, \
                 or the older firmware of cx2-2.6, cx2-2.8 or cx3-2.11"
            )
        })
    }
}

fn bits(numbers: &[u8]) -> u64 {
    numbers.iter().map(|number| 1 << number).sum()
}

impl Profile {
    fn set_version(&mut self, version: [u16; 3]) {
        let firmware = &mut self.firmware;
        [firmware.major, firmware.minor, firmware.subminor] = version.map(U16::new);
    }

    fn set_board(&mut self, id: &str) {
        for (word, text) in self
            .adapter
            .board_id
            .iter_mut()
            .zip(id.as_bytes().chunks(4))
        {
            *word = [0; 4];
            word[..text.len()].copy_from_slice(text);
            word.reverse();
        }
    }

    /// By their numbers in Linux's `device.h`.
    fn add_flags(&mut self, numbers: &[u8]) {
        self.capabilities.flags |= bits(numbers);
    }
}

/// V. Tolstov's log on linux-rdma, 2014-02-03. Figures that no log prints are the Pro's.
fn firmware_2_6() -> Profile {
    const TOEPLITZ_AND_XOR: u8 = 0x3;
    let capabilities = Capabilities {
        log_max_srq_wqes: 14,
        log_max_wqes: 14,
        log_reserved_qps: 6,
        log_max_qps: 24,
        log_reserved_srqs: Nibbles::new(6, 0),
        log_max_srqs: 24,
        log_max_cqes: 22,
        log_reserved_cqs: 7,
        log_max_cqs: 24,
        log_max_eq_entries: 22,
        log_max_mpts: 24,
        log_reserved_eqs: 2,
        log_max_eqs: 9,
        log_reserved_mtts: Nibbles::new(4, 0),
        log_max_region_bytes: 64,
        log_reserved_mpts: 4,
        log_max_mtts: 35,
        log_max_initiator_reads: 7,
        log_max_responder_reads: 7,
        log_max_segmented_bytes: 17,
        rss: Nibbles::new(TOEPLITZ_AND_XOR, 8),
        log_max_reads: 31,
        ack_delay: 15,
        ports: Nibbles::new(0, 1),
        log_max_message: 30,
        // A guess, with some rates and not others. The one reading, the Pro's, has none.
        static_rates: 0x03ff.into(),
        flags: bits(&[0, 1, 2, 3, 4, 6, 7, 8, 9, 15, 17, 18, 20, 21, 25, 30]).into(),
        reserved_uars: Nibbles::new(1, 0),
        log_uar_area_mib: 2,
        log_min_page: 9,
        blueflame: [0x80, 9, 3, 10],
        max_send_segments: 62,
        max_send_wqe_bytes: 1008.into(),
        max_receive_segments: 32,
        max_receive_wqe_bytes: 512.into(),
        log_max_group_members: 9,
        log_max_groups: 23,
        reserved_pds: Nibbles::new(4, 0),
        log_max_pds: 23,
        reserved_xrcds: Nibbles::new(4, 0),
        log_max_xrcds: 16,
        entry_bytes: [32, 256, 1, 64, 128, 128, 128, 64, 8, 64].map(U16::new),
        memory_flags: 0xcc0.into(),
        reserved_lkey: 0x500.into(),
        max_icm_bytes: (1 << 52).into(),
        ..FromZeros::new_zeroed()
    };
    let port = PortCapabilities {
        infiniband_mtu: 5,
        max_ethernet_mtu: 9600.into(),
        width: 3,
        log_gids_and_pkeys: Nibbles::new(7, 7),
        log_vlans_and_macs: Nibbles::new(7, 7),
        traffic_classes_and_vls: Nibbles::new(0, 8),
        ..FromZeros::new_zeroed()
    };
    let mut last_words = [0; ERROR_WORDS];
    last_words[0] = 0x0017_f5a0;
    let mut profile = Profile {
        pci: Pci {
            device_id: 0x673c,
            revision: 0xb0,
            class: 0x0c06,
            generation: 2,
            log_max_payload: 1,
            function_reset: false,
            msix_vectors: 256,
        },
        firmware: FirmwareInfo {
            area_pages: 1542.into(),
            interface_revision: 3.into(),
            log_max_commands: 4,
            clear_interrupt_offset: 0xf0058.into(),
            error_buffer_offset: 0x1f020.into(),
            error_buffer_words: (ERROR_WORDS as u32).into(),
            ..FromZeros::new_zeroed()
        },
        capabilities,
        adapter: AdapterInfo {
            interrupt_pin: 63,
            ..FromZeros::new_zeroed()
        },
        function: FunctionInfo {
            reserved_eqs: 28.into(),
            max_eqs: 156.into(),
            reserved_uars: 7,
            ..FromZeros::new_zeroed()
        },
        ports: [port; 2],
        last_words,
        fixed_auxiliary_pages: 9,
        // iPXE had to raise its multicast table to 128 entries for ConnectX-2.
        log_least_groups: 7,
        vls_at_largest_mtu: 4,
        fdr: false,
    };
    profile.set_version([2, 6, 900]);
    profile.set_board("MT_0D20110009");
    profile
}

const BAR_2: u8 = 1 << 6;

/// What 2.8 added and every later firmware kept: DPDP, unicast loopback, UDP RSS, steering by
/// group, counters and the channel to virtual functions.
fn since_2_8() -> Profile {
    let mut profile = firmware_2_6();
    profile.add_flags(&[12, 32, 40, 41, 42, 48]);
    profile.capabilities.counters = 256.into();
    profile.capabilities.log_reserved_eqs = 3;
    profile.capabilities.reserved_uars = Nibbles::new(2, 0);
    profile.firmware.channel_offset = 0x800.into();
    profile.firmware.channel_bar = BAR_2;
    profile
}

/// M. Leitner's log on netdev, 2012-10-17.
fn firmware_2_8() -> Profile {
    const WAKE_ON_LAN: u8 = 38;
    let mut profile = since_2_8();
    profile.set_version([2, 8, 0]);
    profile.add_flags(&[WAKE_ON_LAN]);
    (profile.pci.device_id, profile.pci.class) = (0x6746, 0x0280);
    profile.firmware.clear_interrupt_offset = 0x1000.into();
    profile.firmware.clear_interrupt_bar = BAR_2;
    profile.fixed_auxiliary_pages = 21;
    profile
}

/// A log on linux-rdma, 2013-01-29. SR-IOV leaves the physical function four EQs.
fn firmware_2_9() -> Profile {
    let mut profile = since_2_8();
    profile.set_version([2, 9, 1200]);
    profile.capabilities.log_max_eqs = 5;
    profile.capabilities.reserved_uars = Nibbles::new(7, 0);
    profile.capabilities.log_max_pds = 17;
    profile.pci.function_reset = true;
    profile.fixed_auxiliary_pages = 22;
    profile
}

/// The second card of that log. Its kernel had no name for the sensing flag, which is assumed.
fn firmware_2_11() -> Profile {
    let mut profile = firmware_2_9();
    profile.set_version([2, 11, 500]);
    profile.set_board("MT_1100120019");
    profile.pci = Pci {
        device_id: 0x1003,
        revision: 1,
        class: 0x0280,
        generation: 3,
        msix_vectors: 128,
        ..profile.pci
    };
    // FCS control, sensing, port management events, and 64-byte EQEs and CQEs.
    profile.add_flags(&[34, 55, 59, 61, 62]);
    profile.capabilities = Capabilities {
        log_reserved_mtts: Nibbles::new(5, 0),
        log_reserved_mpts: 8,
        flow_steering: 0x80,
        memory_flags: 0x0010_4cc0.into(),
        reserved_lkey: 0x8000.into(),
        ..profile.capabilities
    };
    for port in &mut profile.ports {
        port.width = 2;
    }
    Profile {
        log_least_groups: 0,
        vls_at_largest_mtu: 8,
        fdr: true,
        ..profile
    }
}

/// No log of this card has been found. It is 2.11 with the windows, system EQs and reserved counts
/// that a virtual function shows in S. Ott's log on netdev, 2015-06-30.
fn firmware_2_42() -> Profile {
    const MEMORY_WINDOWS: u8 = 16;
    let mut profile = firmware_2_11();
    profile.set_version([2, 42, 5000]);
    profile.add_flags(&[MEMORY_WINDOWS]);
    profile.capabilities = Capabilities {
        reserved_eqs: 8,
        log_max_eqs: 9,
        system_eqs: 1024.into(),
        reserved_uars: Nibbles::new(2, 0),
        log_reserved_mtts: Nibbles::new(6, 0),
        memory_flags: 0x3110_4ec2.into(),
        ..profile.capabilities
    };
    profile
}

/// The mailboxes and configuration space that github.com/Hi-Jiajun/ConnectX3-macOS decodes.
fn pro_firmware_2_42() -> Profile {
    let mut profile = firmware_2_42();
    profile.set_board("MT_1100111019");
    profile.pci = Pci {
        device_id: 0x1007,
        revision: 0,
        log_max_payload: 2,
        ..profile.pci
    };
    profile.firmware.clock_offset = 0x78f50.into();
    profile.capabilities = Capabilities {
        static_rates: 0.into(),
        time_stamps: 0x80,
        flags: 0xeeff_1f9d_f677_fbef.into(),
        flags_70: 0xb5fd_0000.into(),
        flags_7a: 0xff,
        memory_flags: 0x3d5b_8ec2.into(),
        flags_9c: 0x5e5f_fff7.into(),
        mad_demux: 1.into(),
        rate_limits: 1024.into(),
        fastest_rate_limit: 0xc028.into(),
        slowest_rate_limit: 0x4200.into(),
        ..profile.capabilities
    };
    for port in &mut profile.ports {
        (port.width, port.max_ethernet_mtu) = (3, 9900.into());
    }
    profile.fixed_auxiliary_pages = 33;
    profile
}
