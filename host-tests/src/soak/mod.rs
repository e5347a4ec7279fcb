//! Three nodes on a switch, under random work and random faults. The same seed gives the same run.
//!
//! [`run`] panics unless all of this holds:
//!
//! - each message arrives once, in order and intact, and so does each that was reported delivered
//! - each request completes exactly once and gives its buffer back
//! - each connection reports its end at most once, and new ones come up when the faults stop
//! - no memory is left, and no card has seen its rules broken

mod dice;
mod end;
mod station;

use std::collections::BTreeMap;
use std::time::Duration;

use bareverbs::{Gid, Instant};
use bareverbs_sim::{Cable, CardType, Fault, Faults, LinkLayer, Simulation, Status};

use dice::Dice;
use end::Ledger;
use station::Station;

const STATIONS: usize = 3;
const FAULTS: usize = 8;
const LONGEST_LULL_MS: u64 = 800;
/// A fault that has struck unnoticed shows within this time.
const HEALTH_CHECK: Duration = Duration::from_millis(1100);
/// A firmware command has a minute, and a peer that has promised an answer as long again.
const RECOVERY: Duration = Duration::from_secs(300);

/// What a run went through.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Connections that came up.
    pub connections: u64,
    /// Requests that completed.
    pub completions: u64,
    /// Those of them that failed or were flushed.
    pub failures: u64,
    /// How often each kind of fault struck.
    pub faults: BTreeMap<&'static str, u64>,
}

struct World {
    stations: Vec<Station>,
    cables: Vec<Cable>,
    ledger: Ledger,
    dice: Dice,
    sim: Simulation,
}

impl World {
    fn new(seed: u64) -> Self {
        let (sim, mut dice) = (Simulation::new(seed), Dice::new(seed));
        let switch = sim.add_switch(LinkLayer::InfiniBand, STATIONS as u8);
        let types = [
            CardType::ConnectX2,
            CardType::ConnectX3,
            CardType::ConnectX3Pro,
        ];
        let cards = [(); STATIONS].map(|()| sim.add_card(types[dice.below(types.len())]));
        let cables = (1..)
            .zip(&cards)
            .map(|(port, card)| sim.connect(card, switch.port(port)));
        let station = |index: usize| {
            let peer = Gid::from(cards[(index + 1) % STATIONS].gid(1));
            Station::new(cards[index].clone(), peer, index == 0)
        };
        Self {
            cables: cables.collect(),
            stations: (0..STATIONS).map(station).collect(),
            ledger: Ledger::default(),
            dice,
            sim,
        }
    }

    /// Says whether `done` came true in time.
    fn run(&mut self, limit: Duration, done: impl Fn(&Station) -> bool) -> bool {
        let deadline = self.sim.now() + limit;
        while !self.stations.iter().all(&done) {
            let now = self.sim.now();
            if now >= deadline {
                return false;
            }
            let polls = self
                .stations
                .iter_mut()
                .map(|station| station.poll(now, &mut self.dice, &mut self.ledger));
            self.sim.step(polls.fold(deadline, Instant::min));
        }
        true
    }

    fn expect_traffic(&mut self, when: &str) {
        self.stations
            .iter_mut()
            .for_each(|station| station.heard = false);
        let flows = self.run(RECOVERY, |station| station.heard);
        assert!(flows, "no traffic {when}: {:#?}", self.stations);
    }

    fn strike(&mut self) -> &'static str {
        let (dice, ledger) = (&mut self.dice, &mut self.ledger);
        let victim = dice.below(STATIONS);
        let (station, cable) = (&mut self.stations[victim], &self.cables[victim]);
        let after = dice.below(12) as u64;
        let inject = |fault| station.card.with(|card| card.inject(fault));
        match dice.below(14) {
            0 | 1 => {
                let mut chance = || dice.below(20) as f64 / 100.0;
                cable.set_faults(
                    Faults::none()
                        .loss(chance())
                        .duplication(chance())
                        .reordering(chance())
                        .corruption(chance() / 4.0),
                );
                "bad cable"
            }
            2 => (cable.unplug(), "cable pull").1,
            3 => (self.heal(), "repair").1,
            4 => (inject(Fault::FatalError), "firmware crash").1,
            5 => {
                inject(Fault::Vanish);
                // It comes back reset, which the driver can tell only if it has seen it gone.
                self.run(HEALTH_CHECK, |_| false);
                "vanished card"
            }
            6 | 7 => {
                inject(Fault::CommandFails {
                    opcode: None,
                    after,
                    status: Status::INTERNAL_ERROR,
                });
                station.hang_up(dice);
                "failed command"
            }
            8 => {
                (
                    inject(Fault::CommandHangs {
                        opcode: None,
                        after,
                    }),
                    "hung command",
                )
                    .1
            }
            9 => {
                station.card.fail_allocation(2 * after + 1);
                station.hang_up(dice);
                "failed allocation"
            }
            10 => (station.reboot(ledger), "power cut").1,
            11 => (station.shut_down(), "shutdown").1,
            12 => {
                // The new one numbers the ports from where it stands.
                for (index, station) in self.stations.iter_mut().enumerate() {
                    if std::mem::replace(&mut station.manages, index == victim) || index == victim {
                        station.reboot(ledger);
                    }
                }
                "new subnet manager"
            }
            _ => (station.hang_up(dice), "disconnection").1,
        }
    }

    fn heal(&mut self) {
        for (station, cable) in self.stations.iter().zip(&self.cables) {
            cable.set_faults(Faults::none());
            cable.plug_in();
            station.card.with(|card| card.clear_faults());
            station.card.fail_allocation(u32::MAX.into());
        }
    }
}

/// One run.
pub fn run(seed: u64) -> Tally {
    let mut world = World::new(seed);
    world.expect_traffic("at the start");
    for _ in 0..FAULTS {
        let fault = world.strike();
        *world.ledger.tally.faults.entry(fault).or_default() += 1;
        // From within a handshake to beyond a reset.
        let micros = world.dice.below(LONGEST_LULL_MS as usize * 1000) >> world.dice.below(12);
        world.run(Duration::from_micros(micros as u64), |_| false);
    }
    world.heal();
    world.run(HEALTH_CHECK, |_| false);
    world.expect_traffic("after the faults");

    world.stations.iter_mut().for_each(Station::retire);
    assert!(
        world.run(RECOVERY, Station::is_retired),
        "a shutdown hangs: {:#?}",
        world.stations
    );
    for station in world.stations.drain(..) {
        station.finish();
    }
    world.ledger.settle()
}
