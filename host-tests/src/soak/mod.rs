//! Two to four nodes on a switch, under random work and random faults. The same seed gives the
//! same run.
//!
//! A run fails unless all of this holds:
//!
//! - each message arrives once, in order and intact, and so does all that was reported delivered
//! - each request completes exactly once and gives its own buffer back, which the card then leaves
//!   alone
//! - each connection reports its start and its end at most once
//! - a connection ends within 30 s of its peer's death, and never without a fault or a call
//! - closing delivers what was accepted, in a bounded time, and the peer hears of it
//! - traffic resumes when the faults stop, and new connections come up
//! - nothing panics, hangs or leaks, and no card sees its rules broken

mod dice;
mod faults;
mod frames;
mod in_turn;
mod ledger;
mod program;
mod rack;
mod station;
mod tally;
#[cfg(test)]
mod tests;
mod trials;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};

use bareverbs::{Instant, Platform};
use bareverbs_sim::{SimCard, Simulation};

use dice::Dice;
pub use in_turn::{Link, Mishap, fail_in_turn};
use ledger::Ledger;
use tally::Journal;
pub use tally::{Bite, Feature, Tally};
use world::World;

/// One seed in so many has hosts with non-coherent caches, which are slow to simulate.
const NON_COHERENT_EVERY: u64 = 7;

/// What the stations of a run share.
struct Scene {
    dice: Dice,
    ledger: Ledger,
    journal: Journal,
    sim: Simulation,
}

impl Scene {
    /// Reads the clock, which also moves while a node waits for its firmware.
    fn now(&mut self) -> Instant {
        self.journal.now = self.sim.now();
        self.journal.now
    }
}

/// Why a run failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The promise that was broken.
    pub reason: String,
    /// Each fault and each event before that, with its virtual time.
    pub story: Vec<String>,
    /// The run so far.
    pub tally: Box<Tally>,
}

/// One run.
pub fn run(seed: u64) -> Result<Tally, Failure> {
    if seed % NON_COHERENT_EVERY != 1 {
        return play(World::new(seed, SimCard::platform), course);
    }
    let mut world = World::new(seed, SimCard::non_coherent_platform);
    world.scene.journal.tally.note(Feature::NonCoherentHosts);
    play(world, course)
}

fn course<P: Platform + 'static>(world: &mut World<P>) {
    world.warm_up();
    world.suffer();
    world.recover();
    world.undergo_closings();
    world.undergo_silence();
    world.finish();
}

fn play<P: Platform + 'static>(
    mut world: World<P>,
    script: impl FnOnce(&mut World<P>),
) -> Result<Tally, Failure> {
    let outcome = catch_unwind(AssertUnwindSafe(|| script(&mut world)));
    let journal = std::mem::replace(&mut world.scene.journal, Journal::new());
    let Err(panic) = outcome else {
        return Ok(journal.tally);
    };
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied());
    let reason = text.unwrap_or("a panic").to_owned() + &world.violations();
    // Whatever else goes wrong in a broken world follows from the first failure.
    let _ = catch_unwind(AssertUnwindSafe(|| drop(world)));
    Err(Failure {
        reason,
        story: journal.story,
        tally: Box::new(journal.tally),
    })
}
