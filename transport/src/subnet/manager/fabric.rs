//! What the manager knows of the fabric: a tree of stations with its own port at the root.
//!
//! Routes follow the tree. They cannot deadlock, and links that would close a loop stay unused.

use bareverbs_hal::{OutOfTableMemory, Table, TableMemory};
use bareverbs_mlx4::{Gid, Guid, Lid, Mtu};

use crate::wire::smp::{LinearForwarding, ROUTE_ENTRIES};

/// The manager's own port.
pub(super) const ROOT: usize = 0;

/// The fewest stations that make a subnet.
pub(super) const ENDS_OF_A_CABLE: usize = 2;

/// A LID that a port already has is kept if it is no higher, which bounds the switches' tables.
const HIGHEST_KEPT_LID: u16 = 0x3ff;

/// Leaving a station by one of its ports.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Hop {
    pub(super) station: usize,
    pub(super) port: u8,
}

/// A switch, or one port of another node.
#[derive(Clone, Copy, Default)]
pub(super) struct Station {
    pub(super) guid: Guid,
    /// Outlasts the station's absence, so that a port gets its LID back after a restart.
    pub(super) lid: Lid,
    /// Whether the last finished discovery found it.
    pub(super) present: bool,
    /// Whether the running discovery has.
    pub(super) seen: bool,
    /// Whether it counts as seen though it did not answer.
    pub(super) silent: bool,
    /// Whether its uplink is active, and so has not dropped since it was configured.
    pub(super) uplink_is_active: bool,
    /// Whether its ports are still to be looked behind.
    pub(super) unexplored: bool,
    /// None for the root.
    pub(super) uplink: Option<Hop>,
    /// Its own end of the uplink.
    pub(super) entry_port: u8,
    /// None unless it is a switch.
    pub(super) switch_ports: Option<u8>,
    /// Its link's rate, in halves of a Gb/s.
    pub(super) speed: u16,
}

pub(super) struct Fabric {
    pub(super) stations: Table<Station>,
    /// The largest that every link in use carries.
    pub(super) mtu: Mtu,
    /// The same, among the links that the running discovery has seen.
    pub(super) mtu_so_far: Mtu,
    /// Whether something has been found that needs setting up.
    pub(super) changed: bool,
    /// Whether the running discovery has found a station that there is no room for.
    pub(super) overflowed: bool,
}

impl Fabric {
    pub(super) const fn table_bytes(stations: usize) -> usize {
        Table::<Station>::bytes_for(stations)
    }

    pub(super) fn new(
        memory: &mut dyn TableMemory,
        stations: usize,
    ) -> Result<Self, OutOfTableMemory> {
        let stations = Table::from_fn(memory, stations, |_| Station::default())?;
        Ok(Self {
            stations,
            mtu: Mtu::Bytes256,
            mtu_so_far: Mtu::Bytes4096,
            changed: true,
            overflowed: false,
        })
    }

    pub(super) fn begin_discovery(&mut self) {
        (self.mtu_so_far, self.overflowed) = (Mtu::Bytes4096, false);
        for station in self.stations.iter_mut() {
            (station.seen, station.silent, station.unexplored) = (false, false, false);
        }
    }

    /// Keeps only their LIDs, since the cable may now lead elsewhere.
    pub(super) fn forget_stations(&mut self) {
        for station in self.stations.iter_mut() {
            station.present = false;
        }
    }

    /// Frees the places of the stations that have gone, when a discovery cannot be committed.
    pub(super) fn forget_unseen(&mut self) {
        for station in self.stations.iter_mut() {
            self.changed |= station.present && !station.seen;
            station.present &= station.seen;
        }
    }

    pub(super) fn own_guid(&self) -> Guid {
        self.stations[ROOT].guid
    }

    pub(super) fn gid(station: &Station) -> Gid {
        Gid::from_parts(Gid::DEFAULT_PREFIX, station.guid)
    }

    pub(super) fn present(&self) -> impl Iterator<Item = &Station> {
        self.stations.iter().filter(|station| station.present)
    }

    /// Where to record `guid`: where it was, else an unused place, else that of an absent station.
    pub(super) fn place_for(&mut self, guid: Guid) -> Option<usize> {
        let position = |wanted: &dyn Fn(&Station) -> bool| self.stations.iter().position(wanted);
        if let Some(known) = position(&|station| station.guid == guid) {
            return Some(known);
        }
        let index = position(&|station| station.guid == Guid::default())
            .or_else(|| position(&|station| !station.present && !station.seen))?;
        self.stations[index] = Station {
            guid,
            ..Station::default()
        };
        Some(index)
    }

    /// Lets the station keep the LID that it `has` if no other has it; else it keeps the one on record.
    pub(super) fn adopt_lid(&mut self, index: usize, has: Lid) {
        let in_use = |other: &Station| other.lid == has && (other.seen || other.present);
        if (1..=HIGHEST_KEPT_LID).contains(&has.get()) && !self.stations.iter().any(in_use) {
            for absent in self.stations.iter_mut().filter(|other| other.lid == has) {
                absent.lid = Lid::UNASSIGNED;
            }
            self.stations[index].lid = has;
            self.changed = true;
        }
        self.changed |= self.stations[index].lid != has || !has.is_unicast();
    }

    /// Makes the running discovery the known fabric, and gives new stations the lowest free LIDs.
    pub(super) fn commit(&mut self) {
        self.mtu = self.mtu_so_far;
        let mut next = 1;
        for index in 0..self.stations.len() {
            let station = &mut self.stations[index];
            self.changed |= station.present != station.seen;
            station.present = station.seen;
            if station.present && station.lid == Lid::UNASSIGNED {
                while self.stations.iter().any(|other| other.lid.get() == next) {
                    next += 1;
                }
                self.stations[index].lid = Lid::new(next);
            }
        }
    }

    /// The hops from the far end of `last` back to the root; no more than a directed route holds.
    fn hops_back(&self, last: Option<Hop>) -> impl Iterator<Item = Hop> {
        core::iter::successors(last, |hop| self.stations[hop.station].uplink)
            .take(ROUTE_ENTRIES - 1)
    }

    /// Lists the ports that lead to the far end of `last`, and returns how many they are.
    pub(super) fn write_route(&self, last: Option<Hop>, route: &mut [u8; ROUTE_ENTRIES]) -> u8 {
        let count = self.hops_back(last).count();
        for (entry, hop) in route[..=count].iter_mut().rev().zip(self.hops_back(last)) {
            *entry = hop.port;
        }
        count as u8
    }

    pub(super) fn highest_lid(&self) -> u16 {
        self.present()
            .map(|station| station.lid.get())
            .max()
            .unwrap_or(0)
    }

    /// The port by which `switch` forwards to `lid`.
    pub(super) fn exit_port(&self, switch: usize, lid: u16) -> u8 {
        let here = &self.stations[switch];
        match self.present().find(|station| station.lid.get() == lid) {
            None => LinearForwarding::NO_PORT,
            Some(station) if station.guid == here.guid => 0,
            Some(station) => self
                .hops_back(station.uplink)
                .find(|hop| hop.station == switch)
                .map_or(here.entry_port, |hop| hop.port),
        }
    }

    /// The ports of `switch` that are part of the tree.
    pub(super) fn tree_ports(&self, switch: usize) -> impl Iterator<Item = u8> {
        let down = self
            .present()
            .filter_map(move |station| station.uplink.filter(|hop| hop.station == switch));
        down.map(|hop| hop.port)
            .chain([self.stations[switch].entry_port])
    }
}
