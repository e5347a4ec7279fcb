//! Ethernet ports: the address tables that RoCE paths index, and steering of plain frames.
//!
//! The card takes each table whole, so each call here replaces one.

use bareverbs_hal::Platform;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromZeros, Immutable, IntoBytes};

use crate::cmd::{Command, INPUT_BYTES};
use crate::hca::{Operation, Then};
use crate::hw::Opcode;
use crate::mcg::Membership;
use crate::port::ethernet::FRAME_OVERHEAD;
use crate::{
    Device, Error, Feature, Gid, LinkLayer, MacAddress, Pending, PortNumber, Qpn, RoceVersion,
};

/// The most entries that [`Device::set_gids`] takes.
pub const MAX_GIDS: usize = INPUT_BYTES / size_of::<GidEntry>();
/// The index of the first VLAN given to [`Device::set_vlans`]; lower ones mean "none" and "unknown".
pub const FIRST_VLAN_INDEX: u8 = 2;
const MAX_VLANS: usize = 32;
const MAX_MACS: usize = 16;

const ROCE_V2_UDP_PORT: u16 = 4791;

/// SET_PORT's opcode modifier, and the tables that its input modifier selects.
const ETHERNET: u8 = 1;
const TABLE_SHIFT: u32 = 8;
const GENERAL: u32 = 0x0;
const RECEIVE_QP: u32 = 0x1;
const MAC_TABLE: u32 = 0x2;
const VLAN_TABLE: u32 = 0x3;
const GID_TABLE: u32 = 0x5;
const VERSIONED_GID_TABLE: u32 = 0xd;

const MAC_VALID: u64 = 1 << 63;
const VLAN_VALID: u32 = 1 << 31;
const VLAN_IDS: usize = 4096;
/// SET_MCAST_FLTR's modifier that lets every group through to the steering table.
const NO_MULTICAST_FILTER: u8 = 1;

#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
struct General {
    _reserved0: [u8; 3],
    changes: u8,
    roce_mode: u8,
    _reserved1: u8,
    mtu: U16,
    send_pause: u8,
    send_pfc: u8,
    _reserved2: [u8; 2],
    receive_pause: u8,
    receive_pfc: u8,
    _reserved3: [u8; 2],
}

impl General {
    const MTU_AND_PAUSE: u8 = 0b111;
    const ROCE_MODE: u8 = 1 << 4;
    const BOTH_VERSIONS: u8 = 2 << 4;
    const PAUSE: u8 = 1 << 7;
}

#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
struct ConfigDev {
    changes: U32,
    _reserved: [u8; 18],
    roce_v2_udp_port: U16,
}

impl ConfigDev {
    const UDP_PORT: u32 = 1 << 3;
}

#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable)]
#[repr(C)]
struct GidEntry {
    gid: [u8; 16],
    _reserved0: [u8; 10],
    is_ipv6: u8,
    /// Zero for v1.
    version: u8,
    _reserved1: [u8; 4],
}

/// Where frames go on a card that cannot steer by address.
#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
struct ReceiveQp {
    base_qpn: U32,
    _index_bits: [u8; 11],
    unknown_vlan_index: u8,
    _reserved: [u8; 4],
    promiscuous_qpn: U32,
    multicast_qpn: U32,
}

impl ReceiveQp {
    const ALL_MULTICAST: u32 = 2 << 30;
}

fn set_table<T>(port: PortNumber, table: u32, input: &T) -> Command<'_>
where
    T: IntoBytes + Immutable,
{
    let in_modifier = table << TABLE_SHIFT | u32::from(port.get());
    Command::new(Opcode::SetPort, in_modifier)
        .op_modifier(ETHERNET)
        .inbox(input)
}

fn mac_entry(mac: MacAddress) -> U64 {
    let bits = mac
        .octets()
        .into_iter()
        .fold(0, |bits, byte| bits << 8 | u64::from(byte));
    (MAC_VALID | bits).into()
}

impl<P: Platform> Device<P> {
    /// Gives the port its own MAC address as entry 0, turns flow control on, and then does `open`.
    pub(super) fn open_ethernet(
        &mut self,
        port: PortNumber,
        open: Command<'_>,
    ) -> Result<Pending<()>, Error> {
        let has_v2 = self.capabilities().has(Feature::RoceV2);
        let pfc = self.hca.profile.pfc;
        let pause = if pfc == 0 { General::PAUSE } else { 0 };
        let mut general = General {
            changes: General::MTU_AND_PAUSE,
            mtu: (self.hca.profile.ethernet_mtu + FRAME_OVERHEAD).into(),
            send_pause: pause,
            send_pfc: pfc,
            receive_pause: pause,
            receive_pfc: pfc,
            ..General::new_zeroed()
        };
        if has_v2 {
            general.changes |= General::ROCE_MODE;
            general.roce_mode = General::BOTH_VERSIONS;
        }
        let udp_port = ConfigDev {
            changes: ConfigDev::UDP_PORT.into(),
            roce_v2_udp_port: ROCE_V2_UDP_PORT.into(),
            ..ConfigDev::new_zeroed()
        };
        let mac = mac_entry(self.port(port)?.mac);
        let commands = [
            Command::new(Opcode::ConfigDev, 0).inbox(&udp_port),
            set_table(port, MAC_TABLE, &mac),
            set_table(port, GENERAL, &general),
            open,
            Command::new(Opcode::SetMulticastFilter, port.get().into())
                .op_modifier(NO_MULTICAST_FILTER),
        ];
        let commands = &commands[usize::from(!has_v2)..];
        let batch = self.hca.batch(commands.len())?;
        for command in commands {
            let then = match command.request.opcode {
                Opcode::InitPort => Then::PortIs(port, true),
                _ => Then::Nothing,
            };
            batch.append(command, then);
        }
        Ok(batch.end_batch())
    }

    /// Replaces the table of an open Ethernet port's own MAC addresses, at most 16. A path's source
    /// MAC index is a position in `macs`. [`open_port`](Self::open_port) sets it to
    /// [`PortStatus::mac`](crate::PortStatus::mac) alone.
    pub fn set_macs(
        &mut self,
        port: PortNumber,
        macs: &[MacAddress],
    ) -> Result<Pending<()>, Error> {
        self.check_table(port, "MAC addresses", macs.len(), MAX_MACS)?;
        let mut table = [U64::ZERO; MAX_MACS];
        table
            .iter_mut()
            .zip(macs)
            .for_each(|(entry, &mac)| *entry = mac_entry(mac));
        self.hca
            .submit(&set_table(port, MAC_TABLE, &table), Then::Nothing)
    }

    /// Replaces the VLANs that an Ethernet port is on, at most 32. A path's VLAN index is
    /// [`FIRST_VLAN_INDEX`] plus a position in `vlans`; 0 leaves one empty.
    pub fn set_vlans(&mut self, port: PortNumber, vlans: &[u16]) -> Result<Pending<()>, Error> {
        const FIRST: usize = FIRST_VLAN_INDEX as usize;
        self.check_table(port, "VLANs", vlans.len(), MAX_VLANS)?;
        let mut table = [U32::ZERO; FIRST + MAX_VLANS];
        // One big-endian number, with a bit for each ID.
        let mut filter = [0u8; VLAN_IDS / 8];
        for (entry, &vlan) in table[FIRST..]
            .iter_mut()
            .zip(vlans)
            .filter(|(_, id)| **id != 0)
        {
            let byte = filter.iter_mut().nth_back(usize::from(vlan) / 8);
            *byte.ok_or(Error::Invalid("a VLAN ID has 12 bits"))? |= 1 << (vlan % 8);
            *entry = (VLAN_VALID | u32::from(vlan)).into();
        }
        let filter = Command::new(Opcode::SetVlanFilter, port.get().into()).inbox(&filter);
        let batch = self.hca.batch(2)?;
        batch.append(&set_table(port, VLAN_TABLE, &table), Then::Nothing);
        batch.append(&filter, Then::Nothing);
        Ok(batch.end_batch())
    }

    /// Replaces an Ethernet port's GIDs, at most [`MAX_GIDS`]. A path's GID index is a position in
    /// `gids`; [`Gid::UNSPECIFIED`] leaves one empty.
    pub fn set_gids(
        &mut self,
        port: PortNumber,
        gids: &[(Gid, RoceVersion)],
    ) -> Result<Pending<()>, Error> {
        self.check_table(port, "GIDs", gids.len(), MAX_GIDS)?;
        self.capabilities().require(Feature::RoceV1)?;
        let mut table = [GidEntry::new_zeroed(); MAX_GIDS];
        for (entry, &(gid, version)) in table.iter_mut().zip(gids) {
            entry.gid = gid.octets();
            if version == RoceVersion::V2 {
                self.capabilities().require(Feature::RoceV2)?;
                entry.version = 2;
                entry.is_ipv6 = gid.to_ip().is_ipv6().into();
            }
        }
        if self.capabilities().has(Feature::RoceV2) {
            return self
                .hca
                .submit(&set_table(port, VERSIONED_GID_TABLE, &table), Then::Nothing);
        }
        self.hca.submit(
            &set_table(port, GID_TABLE, &table.map(|entry| entry.gid)),
            Then::Nothing,
        )
    }

    /// Has the raw Ethernet queue pair `qpn` receive the frames for `mac`, bar RoCE's. That may be
    /// one of the port's own addresses, a group or the broadcast address.
    ///
    /// A card without [`Feature::AddressSteering`] sends all of a port's frames to the queue pair
    /// that was attached last.
    pub fn attach_mac(
        &mut self,
        port: PortNumber,
        qpn: Qpn,
        mac: MacAddress,
    ) -> Result<Pending<()>, Error> {
        if let Some(membership) = self.mac_membership(port, qpn, mac)? {
            return self.join(membership);
        }
        self.ensure_qpn_in_use(qpn)?;
        let input = ReceiveQp {
            base_qpn: qpn.get().into(),
            unknown_vlan_index: FIRST_VLAN_INDEX - 1,
            promiscuous_qpn: qpn.get().into(),
            multicast_qpn: (ReceiveQp::ALL_MULTICAST | qpn.get()).into(),
            ..ReceiveQp::new_zeroed()
        };
        self.hca
            .submit(&set_table(port, RECEIVE_QP, &input), Then::Nothing)
    }

    /// Undoes [`attach_mac`](Self::attach_mac), where the card steers by address.
    pub fn detach_mac(
        &mut self,
        port: PortNumber,
        qpn: Qpn,
        mac: MacAddress,
    ) -> Result<Pending<()>, Error> {
        match self.mac_membership(port, qpn, mac)? {
            Some(membership) => self.hca.queue(Operation::Detach(membership), Then::Nothing),
            None => Ok(Pending::ready(())),
        }
    }

    fn mac_membership(
        &self,
        port: PortNumber,
        qpn: Qpn,
        mac: MacAddress,
    ) -> Result<Option<Membership>, Error> {
        const UNICAST: u8 = 1 << 1;
        self.require_link_layer(port, LinkLayer::Ethernet)?;
        let kind = if mac.is_multicast() { 0 } else { UNICAST };
        let [a, b, c, d, e, f] = mac.octets();
        let membership = Membership {
            address: Gid::new([0, 0, 0, 0, 0, port.get(), 0, kind, 0, 0, a, b, c, d, e, f]),
            ethernet: true,
            blocks_loopback: false,
            qpn,
        };
        Ok(self
            .capabilities()
            .has(Feature::AddressSteering)
            .then_some(membership))
    }

    fn check_table(
        &self,
        port: PortNumber,
        what: &'static str,
        len: usize,
        limit: usize,
    ) -> Result<(), Error> {
        self.require_link_layer(port, LinkLayer::Ethernet)?;
        Error::check_limit(what, len.try_into().unwrap_or(u32::MAX), limit as u32)
    }
}
