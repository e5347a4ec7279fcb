//! What goes wrong, and how it is put right.

use std::time::Duration;

use bareverbs::{Instant, Platform};
use bareverbs_sim::{Cable, Card, Direction, Fault, Faults, SimCard, Status};

use super::ledger::Manner;
use super::program::endpoint::{self, STRANGER};
use super::program::{Goods, Hoard};
use super::tally::Journal;
use super::world::World;
use super::{Bite, frames};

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
    Overrun,
    Crash,
    Vanishing,
    BusReset,
    SelfReset,
    FullTable,
    FullMemory,
    FailedAllocation,
    DroppedConnection,
    DroppedPool,
    ReleaseInMidMessage,
    Stranger,
    Repair,
}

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
    (Blow::Overrun, 3),
    (Blow::Crash, 2),
    (Blow::Vanishing, 2),
    (Blow::BusReset, 1),
    (Blow::SelfReset, 1),
    (Blow::FullTable, 3),
    (Blow::FullMemory, 1),
    (Blow::FailedAllocation, 3),
    (Blow::DroppedConnection, 2),
    (Blow::DroppedPool, 1),
    (Blow::ReleaseInMidMessage, 2),
    (Blow::Stranger, 2),
    (Blow::Repair, 5),
];

/// A station's card and cable, and the harm that is being done to them.
pub(super) struct Hardware {
    card: SimCard,
    pub(super) cable: Cable,
    /// While the cable is out, how many frames it had lost before.
    lost_before_pull: Option<u64>,
    lost_to_pulls: u64,
    /// A fault that waits for a command or a completion.
    armed: Option<Fault>,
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
            armed: None,
            returns: Instant::NEVER,
        }
    }

    fn inject(&self, fault: Fault) {
        self.card.inject(fault);
    }

    /// Replaces the fault that has not struck yet, if there is one.
    fn arm(&mut self, fault: Fault) {
        if self.returns == Instant::NEVER {
            self.clear_card_faults();
            self.armed = Some(fault);
            self.inject(fault);
        }
    }

    /// The armed fault, if it has struck since the last call.
    pub(super) fn take_struck(&mut self) -> Option<Fault> {
        self.armed.take_if(|_| !self.card.has_pending_fault())
    }

    pub(super) fn clear_card_faults(&mut self) {
        (self.armed, self.returns) = (None, Instant::NEVER);
        self.card.with(Card::clear_faults);
    }

    fn lost(&self) -> u64 {
        let lanes = Direction::BOTH.map(|direction| self.cable.traffic(direction));
        lanes[0].lost + lanes[1].lost
    }

    pub(super) fn unplug(&mut self) {
        self.lost_before_pull = self.lost_before_pull.or(Some(self.lost()));
        self.cable.unplug();
    }

    fn repair(&mut self) {
        self.cable.set_faults(Faults::none());
        if let Some(before) = self.lost_before_pull.take() {
            self.lost_to_pulls += self.lost() - before;
            self.cable.plug_in();
        }
        self.clear_card_faults();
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

impl<P: Platform + 'static> World<P> {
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
        (0..steps).for_each(|_| self.step(self.scene.sim.now() + Duration::from_micros(20)));
        let journal = &mut self.scene.journal;
        journal.tell(format_args!("** {blow:?} strikes node {victim}"));
        self.deal(blow, victim);
        // A fault that waits for an operation needs one.
        self.stir(victim);
    }

    /// Has every station move now, and perhaps `victim` replace a connection.
    fn stir(&mut self, victim: usize) {
        let (station, dice) = (&mut self.stations[victim], &mut self.scene.dice);
        let count = station.program.ends.len();
        if count > 0 && dice.one_in(3) {
            station.close(
                dice.below(count),
                dice.pick(&Manner::OF_ONE),
                &mut self.scene,
            );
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
                station.close_all(Manner::Shutdown, scene);
            }
            Blow::Exit if station.node.is_none() => {}
            Blow::Exit => {
                journal.bite_if(is_connected, Bite::Shutdown);
                // A card that is not there cannot be stopped, and so keeps its memory.
                hardware.clear_card_faults();
                scene.sim.run_for(RESET_TIME);
                station.exit(scene);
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
                hardware.arm(fault);
            }
            Blow::HungCommand => hardware.arm(Fault::CommandHangs { opcode, after }),
            Blow::Overrun => {
                // With none named, it may be a queue of the node's own.
                let ids = station.program.connections().into_iter();
                let qps = ids.map(|(_, id)| Some(id.qp().number().get()));
                let qp = dice.pick(&qps.chain([None]).collect::<Vec<_>>());
                let after = after / 8;
                station.may_overrun = true;
                hardware.arm(Fault::CqOverrun { qp, after });
            }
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
            Blow::DroppedConnection if station.program.ends.is_empty() => {}
            Blow::DroppedConnection => {
                station.close(dice.below(station.program.ends.len()), Manner::Drop, scene);
            }
            Blow::DroppedPool => station.program.drop_pool(scene),
            Blow::ReleaseInMidMessage => {
                if let Some(number) = self.cut_message(victim)
                    && let Some((_, index)) = self.find(number)
                {
                    self.stations[victim].close(index, Manner::Drop, &mut self.scene);
                }
            }
            Blow::Stranger => {
                // More than the endpoint has receives.
                for call in [(); 6].map(|()| endpoint::call(STRANGER, dice)) {
                    self.send_from_nowhere(victim, &call);
                }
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
                let frame = frames::set_lid(port.sm_lid.get(), port.lid.get(), lid);
                hardware.cable.inject(Direction::Backward, frame);
            }
        }
    }

    pub(super) fn repair(&mut self) {
        for (station, hardware) in self.stations.iter_mut().zip(&mut self.hardware) {
            hardware.repair();
            station.program.hoard = Hoard::default();
        }
    }
}
