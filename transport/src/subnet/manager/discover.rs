//! The first half of a sweep, which only reads: who is there, and whose fabric is it?

use bareverbs_hal::Instant;
use bareverbs_mlx4::PortCapabilities;
use bareverbs_mlx4::{Gid, Guid, Lid, Mtu};

use super::fabric::{ENDS_OF_A_CABLE, Hop, ROOT};
use super::{Failure, Manager, Obstacle, Reply, Role, ownership};
use crate::wire::smp::{ManagerInfo, NodeInfo, PortInfo, attribute, manager_state, port_state};
use crate::wire::{method, view};

#[derive(Clone, Copy)]
pub(super) enum Step {
    /// Is there a link on this port of a switch?
    Probe(Hop),
    /// Who is at the far end? `near` is what the station on this side said of the link.
    Identify {
        by: Option<Hop>,
        near: Option<LinkEnd>,
    },
    /// The addresses and state of a station that is new to this sweep.
    ReadPort(usize),
    /// Does a manager run there? Only a real one is `announced` in the port's capabilities.
    AskManager { station: usize, announced: bool },
}

/// Why a sweep ends early.
pub(super) enum Stop {
    /// Another bareverbs manager outranks this one.
    Outranked,
    Aside(Obstacle),
    /// The obstacle cannot go away while the link is up.
    Resign(Obstacle),
}

/// The next step about the same station, if there is one.
type Next = Result<Option<Step>, Stop>;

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
    let extended =
        info.offers(PortCapabilities::EXTENDED_SPEEDS) && info.extended_speeds.active() != 0;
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
        log!(trace, "port {} sweeps", self.port);
        self.unfinished = false;
        self.fabric.begin_discovery();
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

    pub(super) fn discovered(&mut self, now: Instant, step: Step, reply: Reply<'_>) {
        let came_by = match step {
            Step::Probe(hop) => Some(hop),
            Step::Identify { by, .. } => by,
            Step::ReadPort(station) | Step::AskManager { station, .. } => {
                self.fabric.stations[station].uplink
            }
        };
        let next = match (step, reply) {
            (Step::Probe(hop), Ok(data)) => Ok(self.probed(hop, view(data))),
            (Step::Identify { by, near }, Ok(data)) => self.identified(by, near, view(data)),
            (Step::ReadPort(station), Ok(data)) => self.port_read(station, view(data)),
            (Step::AskManager { station, announced }, _) => {
                self.manager_asked(station, announced, reply)
            }
            (Step::Probe(Hop { station, .. }) | Step::ReadPort(station), Err(_)) => {
                self.excuse(station)
            }
            (Step::Identify { by, near }, Err(_)) => self.unidentified(by, near),
        };
        match next.map(|next| next.or_else(|| self.next_port(came_by))) {
            Ok(Some(next)) => self.read(next),
            Ok(None) => self.end_discovery(now),
            Err(stop) => self.stop(now, stop),
        }
    }

    pub(super) fn stop(&mut self, now: Instant, stop: Stop) {
        match stop {
            Stop::Outranked => self.stand_by(now),
            Stop::Aside(obstacle) => self.stand_aside(now, obstacle),
            Stop::Resign(obstacle) => self.resign(obstacle),
        }
    }

    /// Nothing came back from the far end of a hop, or from the own port.
    pub(super) fn no_answer(&self, by: Option<Hop>) -> Stop {
        let (station, port) = by.map_or((ROOT, self.port.get()), |hop| (hop.station, hop.port));
        let behind = self.fabric.stations[station].guid;
        Stop::Aside(Obstacle::NoAnswer { behind, port })
    }

    /// An end port that this master activated, and whose link has stayed up, is only busy: it keeps
    /// its route, and holds up nobody else. Any other silence may hide another manager.
    fn excuse(&mut self, index: usize) -> Next {
        let master = self.is_master();
        let station = &mut self.fabric.stations[index];
        if master && station.present && station.uplink_is_active && station.switch_ports.is_none() {
            log!(debug, "{} is silent, and keeps its LID", station.guid);
            (station.seen, station.silent) = (true, true);
            return Ok(None);
        }
        let uplink = station.uplink;
        Err(self.no_answer(uplink))
    }

    fn unidentified(&mut self, by: Option<Hop>, near: Option<LinkEnd>) -> Next {
        let mut stations = self.fabric.stations.iter();
        let known = stations.position(|station| station.present && station.uplink == by);
        let (Some(index), Some(near)) = (known, near) else {
            return Err(self.no_answer(by));
        };
        self.note(near);
        self.fabric.stations[index].uplink_is_active = near.active;
        self.excuse(index)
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

    fn identified(&mut self, by: Option<Hop>, near: Option<LinkEnd>, info: &NodeInfo) -> Next {
        let cable_only = self.fabric.stations.len() == ENDS_OF_A_CABLE;
        if cable_only && by.is_some() && info.kind != NodeInfo::CHANNEL_ADAPTER {
            return Err(Stop::Resign(Obstacle::Switch));
        }
        let guid = Guid::new(info.port_guid.get());
        let place = match by {
            Some(_) => self.fabric.place_for(guid),
            None => Some(ROOT),
        };
        let Some(index) = place else {
            self.fabric.overflowed = true;
            return Ok(None);
        };
        let station = &mut self.fabric.stations[index];
        if station.seen {
            return Ok(None);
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
        station.uplink_is_active = near.is_some_and(|near| near.active);
        near.into_iter().for_each(|near| self.note(near));
        Ok(Some(Step::ReadPort(index)))
    }

    /// Fails if `info`, of the port that has the station's LID, shows that it is another manager's.
    pub(super) fn check_owner(&self, index: usize, info: &PortInfo) -> Result<(), Stop> {
        let station = &self.fabric.stations[index];
        // An end port's settings outlast its link, but mean nothing until it is armed again. A
        // switch keeps forwarding by its tables whatever its links do.
        let in_force = station.switch_ports.is_some() || info.states.logical() > port_state::INIT;
        // This master knows its own work, even if the port's agent does not keep every mark.
        let own_work = self.is_master()
            && station.present
            && info.lid == station.lid.get()
            && info.manager_lid == self.fabric.stations[ROOT].lid.get();
        match ownership::foreign_manager(info).filter(|_| in_force && !own_work) {
            Some(manager) if index == ROOT => Err(Stop::Resign(Obstacle::Configured { manager })),
            Some(manager) => Err(Stop::Aside(Obstacle::Configured { manager })),
            None if ownership::is_protected(info) => {
                Err(Stop::Aside(Obstacle::Protected { port: station.guid }))
            }
            None => Ok(()),
        }
    }

    fn port_read(&mut self, index: usize, info: &PortInfo) -> Next {
        self.check_owner(index, info)?;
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
            let near = Some(LinkEnd::new(info));
            let has_link = info.states.logical() > port_state::DOWN;
            return Ok(has_link.then_some(Step::Identify { by, near }));
        }
        let announced = info.offers(PortCapabilities::SUBNET_MANAGER);
        Ok((announced || !is_switch).then_some(Step::AskManager {
            station: index,
            announced,
        }))
    }

    fn manager_asked(&mut self, index: usize, announced: bool, reply: Reply<'_>) -> Next {
        match reply.map(view::<ManagerInfo, _>) {
            Ok(other) if other.priority_state.state() == manager_state::NOT_ACTIVE => Ok(None),
            // Even if it does not answer: it may just be busy.
            _ if announced => Err(Stop::Aside(Obstacle::OtherManager {
                port: self.fabric.stations[index].guid,
            })),
            Ok(other) if self.is_outranked_by(other) => {
                log!(
                    debug,
                    "port {} is outranked by {}",
                    self.port,
                    self.fabric.stations[index].guid
                );
                Err(Stop::Outranked)
            }
            Ok(_) | Err(Failure::Refused) => Ok(None),
            Err(Failure::Unanswered) => self.excuse(index),
        }
    }

    fn note(&mut self, end: LinkEnd) {
        self.fabric.changed |= !end.active;
        self.fabric.mtu_so_far = self.fabric.mtu_so_far.min(end.mtu.unwrap_or(Mtu::Bytes256));
    }

    fn is_outranked_by(&self, other: &ManagerInfo) -> bool {
        // One that has not yet read its own GUID gives zero, wins, and then meets this one as a standby.
        let lower_guid = other.guid.get() < self.fabric.own_guid().get();
        match other.priority_state.state() {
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
        if self.fabric.overflowed {
            self.fabric.forget_unseen();
            return self.stand_aside(now, Obstacle::TooLarge);
        }
        self.obstacle = None;
        let seen = self.fabric.stations.iter().filter(|station| station.seen);
        if seen.count() < ENDS_OF_A_CABLE {
            return self.end_sweep(now);
        }
        if self.role == Role::Standby {
            // Other standbys may have missed the master too. Sweep again where they can see it.
            return self.rest(Role::Discovering, now);
        }
        self.fabric.changed |= self.role != Role::Master;
        self.set_role(Role::Master);
        self.fabric.commit();
        if core::mem::take(&mut self.fabric.changed) {
            log!(
                debug,
                "port {} configures {} ports and switches",
                self.port,
                self.fabric.present().count()
            );
            self.begin_configuring(now);
        } else {
            self.end_sweep(now);
        }
    }
}
