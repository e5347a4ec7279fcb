//! Options that turn the keep-alive and the linger off, or make them longer, break their promises.

use std::time::Duration;

use bareverbs::Options;

use super::{World, assert_failed, world};
use crate::soak::ledger::Manner;
use crate::soak::rack::Mix;
use crate::soak::trials::Silence;
use crate::soak::{Failure, Feature, Tally, play};

fn with_options(options: Options, trial: impl FnOnce(&mut World)) -> Result<Tally, Failure> {
    play(world(Mix::default()), |world| {
        for station in &mut world.stations {
            station.program.plan.options = options.clone();
        }
        world.warm_up();
        trial(world);
        world.finish();
    })
}

#[track_caller]
fn assert_counted(feature: Feature, trial: impl FnOnce(&mut World)) {
    let outcome = with_options(Options::new(), trial);
    let tally = outcome.unwrap_or_else(|failure| panic!("{}", failure.reason));
    assert!(tally.features.contains_key(&feature), "{tally}");
}

#[test]
fn a_connection_that_outlives_its_peer_is_caught() {
    for silence in [Silence::PowerCut, Silence::CablePull] {
        let trial = |world: &mut World| world.fall_silent(silence);
        assert_counted(Feature::DeadPeer, trial);
        let outcome = with_options(Options::new().keep_alive(None), trial);
        assert_failed("has outlived its peer", outcome);
    }
}

#[test]
fn a_peer_that_is_taken_for_dead_with_no_fault_is_caught() {
    let trial = |world: &mut World| world.fall_silent(Silence::Stall);
    assert_counted(Feature::SilentPeer, trial);
    let outcome = with_options(Options::new(), |world| {
        world.hardware[0].cable.unplug();
        world.run(Duration::from_secs(31), |_| false);
    });
    assert_failed("with no fault", outcome);
}

#[test]
fn a_closing_that_does_not_deliver_is_caught() {
    let trials = [
        (Manner::Disconnect, Feature::Disconnect),
        (Manner::Drop, Feature::Drop),
    ];
    for (manner, feature) in trials {
        let trial = |world: &mut World| world.close_under_load(manner, false);
        assert_counted(feature, trial);
        let outcome = with_options(Options::new().linger(Duration::ZERO), trial);
        assert_failed("with no fault", outcome);
    }
}

#[test]
fn a_closing_that_waits_too_long_is_caught() {
    let trial = |world: &mut World| world.close_under_load(Manner::Disconnect, true);
    assert_counted(Feature::LingerExpired, trial);
    let outcome = with_options(Options::new().linger(Duration::from_secs(20)), trial);
    assert_failed("after its Disconnect", outcome);
}

#[test]
fn an_abort_that_waits_is_caught() {
    assert_counted(Feature::Abort, |world| {
        world.close_under_load(Manner::Abort, true);
    });
    let outcome = with_options(Options::new(), |world| {
        // The ledger takes every disconnection for an abort.
        for station in &world.stations {
            for (end, _) in station.program.connections() {
                (world.scene.ledger).closing(end, Manner::Abort, world.scene.journal.now);
            }
        }
        world.hardware[0].cable.unplug();
        super::end(&mut world.stations, 0).post((1, Some(1)), None, &mut world.scene);
        world.expect_rest();
    });
    assert_failed("after its Abort", outcome);
}
