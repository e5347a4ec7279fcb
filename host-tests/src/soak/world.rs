//! The course of one run.

use std::time::Duration;

use bareverbs::{Instant, Platform, RoceVersion};
use bareverbs_sim::{Fault, SimCard, Simulation};

use super::faults::Hardware;
use super::ledger::{Ledger, Manner};
use super::program::Mode;
use super::rack::{self, Fabric, Mix};
use super::station::{Holdings, Station};
use super::tally::Journal;
use super::{Bite, Dice, Scene};

const FAULTS: usize = 12;
const LONGEST_LULL: Duration = Duration::from_secs(6);
/// A fault that has struck unnoticed shows within this time.
const HEALTH_CHECK: Duration = Duration::from_millis(1100);
/// What takes longer hangs. A command of a bring-up has a minute, and so has a peer that has
/// promised an answer.
const PATIENCE: Duration = Duration::from_secs(150);

pub(super) struct World<P: Platform> {
    pub(super) stations: Vec<Station<P>>,
    pub(super) hardware: Vec<Hardware>,
    /// What each station holds before its first connection.
    pub(super) at_rest: Vec<Holdings>,
    pub(super) scene: Scene,
}

impl<P: Platform + 'static> World<P> {
    pub(super) fn new(seed: u64, platform: fn(&SimCard) -> P) -> Self {
        let mut dice = Dice::new(!seed);
        let fabric = match dice.below(8) {
            0 => Fabric::Roce(RoceVersion::V1),
            1 => Fabric::Roce(RoceVersion::V2),
            2 | 3 => Fabric::IpOverInfiniBand,
            _ => Fabric::InfiniBand,
        };
        let mix = Mix::from_fn(|| dice.one_in(2));
        Self::on(seed, (fabric, dice.pick(&[2, 3, 3, 4]), mix), platform)
    }

    pub(super) fn on(seed: u64, rack: (Fabric, u8, Mix), platform: fn(&SimCard) -> P) -> Self {
        let mut scene = Scene {
            dice: Dice::new(seed),
            ledger: Ledger::default(),
            journal: Journal::new(),
            sim: Simulation::new(seed),
        };
        let (fabric, count, mix) = rack;
        (scene.journal).tell(format_args!("{count} nodes on {fabric:?}, {mix:?}"));
        let rack = rack::build(&scene.sim, rack, &mut scene.dice).into_iter();
        let (hardware, stations) = rack
            .map(|(setup, plan, cable)| {
                let hardware = Hardware::new(setup.card.clone(), cable);
                (hardware, Station::new(setup, plan, platform))
            })
            .unzip();
        Self {
            stations,
            hardware,
            at_rest: Vec::new(),
            scene,
        }
    }

    /// Starts every station, and has them talk.
    pub(super) fn warm_up(&mut self) {
        self.expect("the start", |station| station.holdings_at_rest().is_some());
        let holdings = self.stations.iter().flat_map(Station::holdings_at_rest);
        self.at_rest = holdings.collect();
        self.expect_traffic("the first messages");
    }

    pub(super) fn suffer(&mut self) {
        self.scene.ledger.disturb();
        for _ in 0..FAULTS {
            self.strike();
            let lull = self.scene.dice.time(LONGEST_LULL);
            self.run(lull, |_| false);
        }
        self.scene.journal.tell("** the faults stop");
        self.repair();
    }

    /// Checks that the stations find each other again with no help, and have lost nothing.
    pub(super) fn recover(&mut self) {
        let repaired = self.scene.sim.now();
        self.run(HEALTH_CHECK, |_| false);
        self.expect_traffic("messages after the faults");
        self.scene.journal.tally.slowest_recovery = self.scene.sim.now().since(repaired);
        self.expect_rest();
        self.expect_new_connections();
    }

    /// Shuts one station down under traffic and then the rest, and closes the books.
    pub(super) fn finish(&mut self) {
        for station in &mut self.stations {
            station.program.mode = Mode::Retiring;
        }
        let first = self.scene.dice.below(self.stations.len());
        self.stations[first].close_all(Manner::Shutdown, &mut self.scene);
        self.expect("the first shutdown", |station| {
            station.index() != first || station.has_stopped()
        });
        for station in &mut self.stations {
            station.close_all(Manner::Shutdown, &mut self.scene);
        }
        self.expect("the shutdown", Station::has_stopped);
        for (station, hardware) in self.stations.iter_mut().zip(&self.hardware) {
            station.exit(&mut self.scene);
            hardware.count_damage(&mut self.scene.journal);
        }
        self.scene.ledger.settle();
        (self.scene.ledger).count_endings(&mut self.scene.journal.tally);
        let violations = self.violations();
        assert!(
            violations.is_empty(),
            "a card's rules were broken:{violations}"
        );
    }

    pub(super) fn violations(&self) -> String {
        let all = self.scene.sim.take_violations();
        all.iter().map(|one| format!("\n  {one}")).collect()
    }

    pub(super) fn expect_traffic(&mut self, what: &str) {
        for station in &mut self.stations {
            station.program.resume();
            station.stir(self.scene.journal.now);
        }
        self.expect(what, |station| station.program.has_resumed());
    }

    /// Ends every connection, and checks that each station holds what it held before the first.
    pub(super) fn expect_rest(&mut self) {
        for station in &mut self.stations {
            station.program.mode = Mode::Resting;
            station.close_all(Manner::Disconnect, &mut self.scene);
        }
        self.expect("every buffer to come back", |station| {
            station.holdings_at_rest().is_some()
        });
        let before = self.at_rest.clone();
        let is_as_before = |station: &Station<P>| {
            station.holdings_at_rest().as_ref() == Some(&before[station.index()])
        };
        if !self.run(PATIENCE, is_as_before) {
            let after: Vec<_> = self
                .stations
                .iter()
                .map(Station::holdings_at_rest)
                .collect();
            let mut both = before.into_iter().map(Some).zip(after);
            let difference = both.find(|(before, after)| before != after);
            panic!("something has leaked; before and after: {difference:?}");
        }
    }

    pub(super) fn expect_new_connections(&mut self) {
        for (index, station) in self.stations.iter_mut().enumerate() {
            station.may_overrun = false;
            if let Err(error) = station.check_capacity() {
                panic!("node {index} has lost room for connections: {error}");
            }
        }
        self.scene.ledger.calm_down();
        self.expect_traffic("messages on new connections");
    }

    pub(super) fn expect(&mut self, what: &str, done: impl Fn(&Station<P>) -> bool) {
        self.scene
            .journal
            .tell(format_args!("** waiting for {what}"));
        if !self.run(PATIENCE, done) {
            let stations = self.stations.iter();
            let states: String = stations.map(|one| one.describe(&self.scene)).collect();
            panic!("waited in vain for {what}:{states}");
        }
    }

    /// Says whether `done` came true of every station in time.
    pub(super) fn run(&mut self, limit: Duration, done: impl Fn(&Station<P>) -> bool) -> bool {
        let deadline = self.scene.sim.now() + limit;
        while !self.stations.iter().all(&done) {
            if self.scene.journal.now >= deadline {
                return false;
            }
            self.step(deadline);
        }
        true
    }

    /// Polls every station, and moves the clock to whatever comes next.
    pub(super) fn step(&mut self, mut until: Instant) {
        for (station, hardware) in self.stations.iter_mut().zip(&mut self.hardware) {
            if hardware.returns <= self.scene.journal.now {
                hardware.clear_card_faults();
            }
            until = until
                .min(station.poll(&mut self.scene))
                .min(hardware.returns);
        }
        self.scene.sim.step(until);
        self.scene.now();
        for (station, hardware) in self.stations.iter().zip(&mut self.hardware) {
            match hardware.take_struck() {
                Some(Fault::CommandFails { .. }) => {
                    self.scene.journal.tally.count(Bite::FailedCommand, 1)
                }
                Some(Fault::CqOverrun { .. }) => station.note_overrun(&mut self.scene),
                _ => {}
            }
        }
    }
}
