//! What goes wrong, and how it is put right.

use std::time::Duration;

use bareverbs::{Gid, Instant};
use bareverbs_sim::wire::{
    Frame, LocalRoute, Opcode, Operation, Position, Route, Service, Transport,
};
use bareverbs_sim::{Cable, Card, Direction, Fault, Faults, SimCard, Status};

use super::Bite;
use super::hoard::{Goods, Hoard};
use super::ledger::Exit;
use super::tally::Journal;
use super::world::World;

const LONGEST_ABSENCE: Duration = Duration::from_secs(6);
/// Enough for a card to answer again after a reset.
const RESET_TIME: Duration = Duration::from_millis(2);
/// Commands of a bring-up, and allocations of two connections, are fewer.
const LATEST_STEP: usize = 80;

#[derive(Clone, Copy, Debug)]
enum Blow {
    BadCable,
    CablePull,
    Renumbering,
    PowerCut,
    ManagerRestart,
    Shutdown,
    Exit,
    Stall,
    FailedCommand,
    HungCommand,
    Crash,
    Vanishing,
    BusReset,
    SelfReset,
    FullTable,
    FullMemory,
    FailedAllocation,
    DroppedConnection,
    Repair,
}

/// A hung command is rare because the run then lasts a minute longer.
const BLOWS: &[(Blow, usize)] = &[
    (Blow::BadCable, 6),
    (Blow::CablePull, 2),
    (Blow::Renumbering, 2),
    (Blow::PowerCut, 2),
    (Blow::ManagerRestart, 1),
    (Blow::Shutdown, 2),
    (Blow::Exit, 1),
    (Blow::Stall, 1),
    (Blow::FailedCommand, 5),
    (Blow::HungCommand, 1),
    (Blow::Crash, 2),
    (Blow::Vanishing, 2),
    (Blow::BusReset, 1),
    (Blow::SelfReset, 1),
    (Blow::FullTable, 3),
    (Blow::FullMemory, 1),
    (Blow::FailedAllocation, 3),
    (Blow::DroppedConnection, 2),
    (Blow::Repair, 4),
];

/// A station's card and cable, and the harm that is being done to them.
pub(super) struct Hardware {
    card: SimCard,
    pub(super) cable: Cable,
    /// While the cable is out, how many frames it had lost before.
    lost_before_pull: Option<u64>,
    lost_to_pulls: u64,
    /// A command is to fail, rather than to hang.
    awaits_failure: bool,
    /// When a card that is off the bus will be back.
    pub(super) returns: Instant,
}

impl Hardware {
    pub(super) fn new(card: SimCard, cable: Cable) -> Self {
        Self {
            card,
            cable,
            lost_before_pull: None,
            lost_to_pulls: 0,
            awaits_failure: false,
            returns: Instant::NEVER,
        }
    }

    fn inject(&self, fault: Fault) {
        self.card.inject(fault);
    }

    /// Replaces the command fault that has not struck yet, if there is one.
    fn arm(&mut self, fault: Fault, journal: &mut Journal) {
        if self.returns == Instant::NEVER {
            self.clear_card_faults(journal);
            self.awaits_failure = matches!(fault, Fault::CommandFails { .. });
            self.inject(fault);
        }
    }

    pub(super) fn clear_card_faults(&mut self, journal: &mut Journal) {
        let has_struck = !self.card.has_pending_fault();
        journal.bite_if(self.awaits_failure && has_struck, Bite::FailedCommand);
        (self.awaits_failure, self.returns) = (false, Instant::NEVER);
        self.card.with(Card::clear_faults);
    }

    fn lost(&self) -> u64 {
        let lanes = Direction::BOTH.map(|direction| self.cable.traffic(direction));
        lanes[0].lost + lanes[1].lost
    }

    fn unplug(&mut self) {
        self.lost_before_pull = self.lost_before_pull.or(Some(self.lost()));
        self.cable.unplug();
    }

    fn repair(&mut self, journal: &mut Journal) {
        self.cable.set_faults(Faults::none());
        if let Some(before) = self.lost_before_pull.take() {
            self.lost_to_pulls += self.lost() - before;
            self.cable.plug_in();
        }
        self.clear_card_faults(journal);
        self.card.clear_faults();
    }

    /// Counts what the cable has done in the whole run.
    pub(super) fn count_damage(&self, Journal { tally, .. }: &mut Journal) {
        tally.count(Bite::Loss, self.lost() - self.lost_to_pulls);
        for lane in Direction::BOTH.map(|direction| self.cable.traffic(direction)) {
            tally.count(Bite::Duplication, lane.duplicated);
            tally.count(Bite::Reordering, lane.reordered);
            tally.count(Bite::Corruption, lane.corrupted);
        }
    }
}

impl World {
    /// Does one random thing to one station, often in the middle of a handshake or a transfer.
    pub(super) fn strike(&mut self) {
        let dice = &mut self.scene.dice;
        let weighted = BLOWS.iter().flat_map(|&(blow, weight)| vec![blow; weight]);
        let blow = dice.pick(&weighted.collect::<Vec<_>>());
        let mut victim = dice.below(self.stations.len());
        if let (Blow::ManagerRestart, Some(master)) = (blow, self.master()) {
            victim = master;
        }
        self.stir(victim);
        let steps = self.scene.dice.below(200) >> self.scene.dice.below(5);
        (0..steps).for_each(|_| self.step(self.sim.now() + Duration::from_micros(20)));
        let journal = &mut self.scene.journal;
        journal.tell(format_args!("** {blow:?} strikes node {victim}"));
        self.deal(blow, victim);
        // A fault that waits for an operation needs one.
        self.stir(victim);
    }

    /// Has every station move now, and perhaps `victim` replace a connection.
    fn stir(&mut self, victim: usize) {
        let (station, dice) = (&mut self.stations[victim], &mut self.scene.dice);
        if !station.ends.is_empty() && dice.one_in(3) {
            station.hang_up(dice.below(station.ends.len()));
            self.run(Duration::from_micros(300), |_| false);
        }
        for station in &mut self.stations {
            station.stir(self.scene.journal.now);
        }
    }

    fn master(&self) -> Option<usize> {
        self.stations.iter().position(|station| {
            let port = station.active_port();
            port.is_some_and(|port| port.lid.is_unicast() && port.lid == port.sm_lid)
        })
    }

    fn deal(&mut self, blow: Blow, victim: usize) {
        let is_master = self.master() == Some(victim);
        let (station, hardware) = (&mut self.stations[victim], &mut self.hardware[victim]);
        let scene = &mut self.scene;
        let (dice, journal) = (&mut scene.dice, &mut scene.journal);
        let [is_client, is_server] = [true, false].map(|role| station.is_connected(role));
        let (now, is_connected) = (journal.now, is_client || is_server);
        let (opcode, after) = (None, (dice.below(LATEST_STEP) >> dice.below(4)) as u64);
        match blow {
            Blow::BadCable => {
                let mut chance = || dice.below(25) as f64 / 100.0;
                let faults = Faults::none().loss(chance()).duplication(chance());
                let faults = faults.reordering(chance()).corruption(chance() / 4.0);
                hardware.cable.set_faults(faults);
                for other in self.hardware.iter().filter(|_| dice.one_in(2)) {
                    other.cable.set_faults(faults);
                }
            }
            Blow::CablePull => {
                let is_live =
                    station.active_port().is_some() && hardware.lost_before_pull.is_none();
                journal.bite_if(is_live, Bite::CablePull);
                hardware.unplug();
            }
            Blow::Renumbering => self.renumber(),
            Blow::PowerCut | Blow::ManagerRestart => {
                journal.bite_if(is_client, Bite::ClientReboot);
                journal.bite_if(is_server, Bite::ServerReboot);
                journal.bite_if(is_master, Bite::ManagerRestart);
                station.lose_power(scene);
            }
            Blow::Shutdown => {
                journal.bite_if(is_connected, Bite::Shutdown);
                station.shut_down();
            }
            Blow::Exit if station.node.is_none() => {}
            Blow::Exit => {
                journal.bite_if(is_connected, Bite::Shutdown);
                // A card that is not there cannot be stopped, and so keeps its memory.
                hardware.clear_card_faults(journal);
                self.sim.run_for(RESET_TIME);
                station.exit(scene);
                scene.journal.now = self.sim.now();
                station.wakes = self.sim.now() + RESET_TIME;
            }
            Blow::Stall => {
                journal.bite_if(is_connected, Bite::Stall);
                station.wakes = station.wakes.max(now + dice.time(LONGEST_ABSENCE));
            }
            Blow::FailedCommand => {
                let status = dice.pick(&[Status::INTERNAL_ERROR, Status::BAD_PARAMETER]);
                let fault = Fault::CommandFails {
                    opcode,
                    after,
                    status,
                };
                hardware.arm(fault, journal);
            }
            Blow::HungCommand => hardware.arm(Fault::CommandHangs { opcode, after }, journal),
            Blow::Crash => hardware.inject(Fault::FatalError),
            Blow::Vanishing => {
                hardware.inject(Fault::Vanish);
                hardware.returns = now + dice.time(LONGEST_ABSENCE);
            }
            Blow::BusReset => station.setup.card.with(Card::bus_reset),
            Blow::SelfReset => hardware.inject(Fault::Reset),
            Blow::FullTable => station.grab(dice.pick(&Goods::TABLES)),
            Blow::FullMemory => station.grab(Goods::DmaMemory),
            Blow::FailedAllocation => station.setup.card.fail_allocation(after + 1),
            Blow::DroppedConnection if station.ends.is_empty() => {}
            Blow::DroppedConnection => {
                station.leave(dice.below(station.ends.len()), Exit::Dropped, scene);
            }
            Blow::Repair => self.repair(),
        }
    }

    /// Another bareverbs manager gives each port a LID that may have been another's.
    fn renumber(&mut self) {
        let mut lids: Vec<u16> = (0..8).collect();
        for (station, hardware) in self.stations.iter().zip(&self.hardware) {
            if let Some(port) = station.active_port().filter(|port| port.lid.is_unicast()) {
                let lid = lids.swap_remove(self.scene.dice.below(lids.len()));
                let frame = set_lid(port.sm_lid.get(), port.lid.get(), lid);
                hardware.cable.inject(Direction::Backward, frame);
            }
        }
    }

    pub(super) fn repair(&mut self) {
        for (station, hardware) in self.stations.iter_mut().zip(&mut self.hardware) {
            hardware.repair(&mut self.scene.journal);
            station.hoard = Hoard::default();
        }
    }
}

/// A subnet manager's Set of PortInfo that changes the LID and leaves the state alone.
fn set_lid(manager: u16, old: u16, new: u16) -> Frame {
    const SET_BY_LID: [u8; 4] = [1, 1, 1, 2];
    const PORT_INFO: u16 = 0x15;
    const MANAGEMENT_LANE: u8 = 15;
    /// By this, bareverbs managers know their own kind, and go on managing afterwards.
    const SUBNET_TIMEOUT: u8 = 14;
    let mut mad = [0; 256];
    mad[..4].copy_from_slice(&SET_BY_LID);
    mad[16..18].copy_from_slice(&PORT_INFO.to_be_bytes());
    let info = &mut mad[64..128];
    info[8..16].copy_from_slice(&Gid::DEFAULT_PREFIX.to_be_bytes());
    info[16..18].copy_from_slice(&new.to_be_bytes());
    info[18..20].copy_from_slice(&manager.to_be_bytes());
    info[51] = SUBNET_TIMEOUT;
    let route = LocalRoute {
        lane: MANAGEMENT_LANE,
        service_level: 0,
        destination: old,
        source: manager,
    };
    let mut transport = Transport::default();
    transport.partition_key = u16::MAX;
    transport.opcode = Opcode {
        service: Service::UnreliableDatagram,
        operation: Operation::Send(Position::Only),
    };
    Frame::build(&Route::InfiniBand(route, None), &transport, &mad)
}
