//! The first half of a sweep, which only reads: who is there, and is another manager among them?

use bareverbs_hal::Instant;
use bareverbs_mlx4::{Gid, Guid, Lid, Mtu};

use super::fabric::{Hop, ROOT};
use super::{Manager, Role};
use crate::wire::smp::{ManagerInfo, NodeInfo, PortInfo, attribute, manager_state, port_state};
use crate::wire::{method, view};

#[derive(Clone, Copy)]
pub(super) enum Step {
    /// Is there a link on this port of a switch?
    Probe(Hop),
    /// Who is at the far end? `near` is what the switch on this side said of the link.
    Identify {
        by: Option<Hop>,
        near: Option<LinkEnd>,
    },
    /// The addresses and state of a station that is new to this sweep.
    ReadPort(usize),
    /// Does a manager run there? Only a real one is `announced` in the port's capabilities.
    AskManager { station: usize, announced: bool },
}

/// What matters about one end of a link.
#[derive(Clone, Copy)]
pub(super) struct LinkEnd {
    active: bool,
    mtu: Option<Mtu>,
}

impl LinkEnd {
    fn new(info: &PortInfo) -> Self {
        let state = info.states.logical();
        // Once a link is set up, its MTU stays.
        let mtu = if state > port_state::INIT {
            info.lanes.neighbor_mtu()
        } else {
            info.limits.mtu_supported()
        };
        Self {
            active: state == port_state::ACTIVE,
            mtu: Mtu::from_code(mtu),
        }
    }
}

/// The link's rate in halves of a Gb/s.
fn speed(info: &PortInfo) -> u16 {
    const LANES_BY_BIT: [u16; 5] = [1, 4, 8, 12, 2];
    const SDR: u16 = 5;
    const FDR: u16 = 28;
    let lanes = LANES_BY_BIT
        .get(info.width_active.trailing_zeros() as usize)
        .unwrap_or(&1);
    let extended = info.capabilities.get() & PortInfo::EXTENDED_SPEEDS != 0
        && info.extended_speeds.active() != 0;
    // The bits for SDR, DDR and QDR are also their multiples of SDR.
    lanes
        * if extended {
            FDR
        } else {
            SDR * u16::from(info.states.speed_active())
        }
}

impl Manager {
    pub(super) fn begin_sweep(&mut self) {
        self.unfinished = false;
        self.fabric.mtu_so_far = Mtu::Bytes4096;
        for station in self.fabric.stations.iter_mut() {
            (station.seen, station.unexplored) = (false, false);
        }
        self.read(Step::Identify {
            by: None,
            near: None,
        });
    }

    fn read(&mut self, step: Step) {
        let stations = &self.fabric.stations;
        let (attribute, modifier, to) = match step {
            Step::Probe(hop) => (attribute::PORT_INFO, hop.port, stations[hop.station].uplink),
            Step::Identify { by, .. } => (attribute::NODE_INFO, 0, by),
            Step::ReadPort(station) => (
                attribute::PORT_INFO,
                self.own_port_of(station),
                stations[station].uplink,
            ),
            Step::AskManager { station, .. } => {
                (attribute::MANAGER_INFO, 0, stations[station].uplink)
            }
        };
        self.ask(
            super::Step::Discover(step),
            method::GET,
            attribute,
            modifier.into(),
            to,
        );
    }

    /// The port that has the station's LID.
    pub(super) fn own_port_of(&self, station: usize) -> u8 {
        let station = &self.fabric.stations[station];
        if station.switch_ports.is_some() {
            0
        } else {
            station.entry_port
        }
    }

    pub(super) fn discovered(&mut self, now: Instant, step: Step, data: Option<&[u8; 64]>) {
        let came_by = match step {
            Step::Probe(hop) => Some(hop),
            Step::Identify { by, .. } => by,
            Step::ReadPort(station) | Step::AskManager { station, .. } => {
                self.fabric.stations[station].uplink
            }
        };
        let next = match (step, data) {
            (Step::Probe(hop), Some(data)) => self.probed(hop, view(data)),
            (Step::Identify { by, near }, Some(data)) => self.identified(by, near, view(data)),
            (Step::ReadPort(station), Some(data)) => self.port_read(station, view(data)),
            (Step::AskManager { announced, .. }, Some(data))
                if self.is_outranked_by(view(data), announced) =>
            {
                return self.stand_down(now);
            }
            // A real manager may just be busy, and taking its subnet would do harm.
            (
                Step::AskManager {
                    announced: true, ..
                },
                None,
            ) => return self.stand_down(now),
            (Step::AskManager { .. }, _) => None,
            (Step::ReadPort(station), None) => {
                let station = &mut self.fabric.stations[station];
                (station.seen, station.unexplored, self.unfinished) = (false, false, true);
                None
            }
            (_, None) => {
                self.unfinished = true;
                None
            }
        };
        match next.or_else(|| self.next_port(came_by)) {
            Some(next) => self.read(next),
            None => self.end_discovery(now),
        }
    }

    fn probed(&mut self, hop: Hop, info: &PortInfo) -> Option<Step> {
        let near = LinkEnd::new(info);
        if hop.port == self.fabric.stations[hop.station].entry_port {
            self.note(near);
            return None;
        }
        (info.states.logical() > port_state::DOWN).then_some(Step::Identify {
            by: Some(hop),
            near: Some(near),
        })
    }

    fn identified(
        &mut self,
        by: Option<Hop>,
        near: Option<LinkEnd>,
        info: &NodeInfo,
    ) -> Option<Step> {
        let guid = Guid::new(info.port_guid.get());
        let index = if by.is_some() {
            self.fabric.place_for(guid)?
        } else {
            ROOT
        };
        let station = &mut self.fabric.stations[index];
        if station.seen {
            return None;
        }
        self.fabric.changed |= station.uplink != by;
        (station.guid, station.seen, station.uplink) = (guid, true, by);
        station.entry_port = if by.is_some() {
            info.local_port
        } else {
            self.port.get()
        };
        station.switch_ports =
            (info.kind == NodeInfo::SWITCH && by.is_some()).then_some(info.port_count);
        station.unexplored = station.switch_ports.is_some();
        near.into_iter().for_each(|near| self.note(near));
        Some(Step::ReadPort(index))
    }

    fn port_read(&mut self, index: usize, info: &PortInfo) -> Option<Step> {
        self.fabric.adopt_lid(index, Lid::new(info.lid.get()));
        self.fabric.changed |= info.manager_lid != self.fabric.stations[ROOT].lid.get()
            || info.gid_prefix != Gid::DEFAULT_PREFIX;
        let station = &mut self.fabric.stations[index];
        station.speed = speed(info);
        let is_switch = station.switch_ports.is_some();
        if !is_switch {
            self.note(LinkEnd::new(info));
        }
        if index == ROOT {
            let by = Some(Hop {
                station: ROOT,
                port: self.port.get(),
            });
            return (info.states.logical() > port_state::DOWN)
                .then_some(Step::Identify { by, near: None });
        }
        let announced = info.capabilities.get() & PortInfo::IS_MANAGER != 0;
        (announced || !is_switch).then_some(Step::AskManager {
            station: index,
            announced,
        })
    }

    fn note(&mut self, end: LinkEnd) {
        self.fabric.changed |= !end.active;
        self.fabric.mtu_so_far = self.fabric.mtu_so_far.min(end.mtu.unwrap_or(Mtu::Bytes256));
    }

    fn is_outranked_by(&self, other: &ManagerInfo, announced: bool) -> bool {
        // One that has not yet read its own GUID gives zero, wins, and then meets this one as a standby.
        let lower_guid = other.guid.get() < self.fabric.own_guid().get();
        match other.standing.state() {
            manager_state::NOT_ACTIVE => false,
            _ if announced => true,
            manager_state::MASTER => lower_guid || self.role != Role::Master,
            manager_state::DISCOVERING => lower_guid && self.role != Role::Master,
            _ => false,
        }
    }

    /// The port to look behind once all is known about `finished`.
    fn next_port(&mut self, finished: Option<Hop>) -> Option<Step> {
        let stations = &mut self.fabric.stations;
        if let Some(Hop { station, port }) =
            finished.filter(|hop| stations[hop.station].switch_ports > Some(hop.port))
        {
            return Some(Step::Probe(Hop {
                station,
                port: port + 1,
            }));
        }
        let station = stations.iter().position(|station| station.unexplored)?;
        stations[station].unexplored = false;
        Some(Step::Probe(Hop { station, port: 1 }))
    }

    fn end_discovery(&mut self, now: Instant) {
        if self
            .fabric
            .stations
            .iter()
            .filter(|station| station.seen)
            .count()
            < 2
        {
            return self.end_sweep(now);
        }
        if self.role == Role::Standby {
            // Other standbys may have missed the master too. Sweep again where they can see it.
            return self.rest(Role::Discovering, now);
        }
        self.fabric.changed |= self.role != Role::Master;
        self.role = Role::Master;
        self.fabric.commit();
        if core::mem::take(&mut self.fabric.changed) {
            self.begin_configuring(now);
        } else {
            self.end_sweep(now);
        }
    }
}
