//! Each check of the soak fails when its promise is broken.

mod endings;
mod ledger;
mod traffic;

use std::mem::forget;
use std::time::Duration;

use bareverbs::hal::BusAddress;
use bareverbs::{Access, Connection, Instant, Node, Request};
use bareverbs_sim::{SimCard, SimPlatform};

use super::ledger::Manner;
use super::program::{Traffic, Verbs};
use super::rack::{Fabric, Mix};
use super::station::Station;
use super::{Bite, Failure, Tally, play};

type World = super::World<SimPlatform>;

const SEED: u64 = 1;

/// Two stations.
fn world(mix: Mix) -> World {
    World::on(SEED, (Fabric::InfiniBand, 2, mix), SimCard::platform)
}

/// A run with no faults, but with `harm` done behind the stations' backs.
fn sabotaged(mix: Mix, harm: impl FnOnce(&mut World)) -> Result<Tally, Failure> {
    play(world(mix), |world| {
        world.warm_up();
        harm(world);
        world.recover();
        world.finish();
    })
}

#[track_caller]
fn assert_failed(reason: &str, outcome: Result<Tally, Failure>) {
    let found = outcome.expect_err(reason).reason;
    assert!(found.contains(reason), "{found}");
}

/// Even a fault does not excuse `harm`.
#[track_caller]
fn assert_caught(reason: &str, harm: impl FnOnce(&mut World)) {
    let outcome = sabotaged(Mix::default(), |world| {
        world.scene.ledger.disturb();
        harm(world);
    });
    assert_failed(reason, outcome);
}

fn node(world: &mut World) -> &mut Node<SimPlatform> {
    world.stations[0].node.as_mut().unwrap()
}

/// A station's end of the connection that station 0 has made to station 1.
fn end(stations: &mut [Station<SimPlatform>], station: usize) -> &mut Verbs<SimPlatform> {
    let mut ends = stations[station].program.ends.iter_mut();
    let end = ends.find(|end| end.server == [Some(1), None][station]);
    match &mut end.unwrap().traffic {
        Traffic::Verbs(verbs) => verbs,
        Traffic::Channel(_) => panic!("the mix has no channels"),
    }
}

fn connection(world: &mut World, station: usize) -> &mut Connection<SimPlatform> {
    let end = end(&mut world.stations, station);
    end.connection.as_mut().unwrap()
}

/// Loses the completion of the next request.
fn steal_a_completion(world: &mut World) {
    world.run(Duration::from_millis(200), |_| false);
    let (end, scene) = (end(&mut world.stations, 0), &mut world.scene);
    end.post((1, None), None, scene);
    loop {
        scene.sim.step(Instant::NEVER);
        match end.connection.as_mut().unwrap().poll() {
            Some(completion) if completion.is_receive() => end.complete(completion, scene),
            Some(_) => break,
            None => assert!(scene.sim.now() < scene.journal.now + Duration::from_secs(1)),
        }
    }
    scene.journal.now = scene.sim.now();
}

#[test]
fn a_run_that_nobody_harms_passes_and_no_fault_bites() {
    let mut tally = sabotaged(Mix::from_fn(|| true), World::undergo_closings).unwrap();
    // The work alone can lead to these.
    tally.bites.remove(&Bite::FullConnectionTable);
    tally.bites.remove(&Bite::LongDatagram);
    assert_eq!(tally.bites, [].into());
    let missing = tally.missing();
    assert!(missing.contains(&"fatal firmware errors") && !missing.contains(&"datagrams echoed"));
}

#[test]
fn a_lost_completion_is_caught_and_the_failure_replays_exactly() {
    let [first, second] =
        [(); 2].map(|()| sabotaged(Mix::default(), steal_a_completion).unwrap_err());
    assert!(first.reason.contains("out of turn"), "{}", first.reason);
    assert_eq!(first, second);
}

#[test]
fn a_buffer_that_never_comes_back_is_caught() {
    let outcome = play(world(Mix::default()), |world| {
        world.warm_up();
        let end = end(&mut world.stations, 0).number;
        world.scene.ledger.posted_receive(end, 0);
        world.expect_rest();
    });
    assert_failed("in vain for every buffer", outcome);
}

#[test]
fn a_message_that_nobody_sent_is_caught() {
    assert_caught("damaged, twice or out of turn", |world| {
        let request = Request::send(b"stray").unsignalled();
        connection(world, 0).post(request).unwrap();
    });
}

#[test]
fn a_write_to_a_buffer_that_was_given_back_is_caught() {
    assert_caught("written after it had been given back", |world| {
        end(&mut world.stations, 0).spare[0].0[8000] ^= 1;
    });
}

#[test]
fn connections_that_do_not_come_back_are_caught() {
    assert_caught("in vain for messages after the faults", |world| {
        world.hardware[0].cable.unplug();
    });
}

#[test]
fn a_node_that_always_asks_to_be_polled_at_once_is_caught() {
    assert_caught("never rests", |world| {
        for _ in 0..100_000 {
            world.stations[0].note_deadline(Instant::ZERO, Instant::ZERO);
        }
    });
}

#[test]
fn leaks_are_caught_while_the_node_runs_and_after_it() {
    assert_caught("has leaked", |world| forget(node(world).buffer(1)));
    assert_caught("has leaked", |world| {
        forget(node(world).device_mut().create_pd());
    });
    let late = play(world(Mix::default()), |world| {
        world.warm_up();
        forget(node(world).buffer(1));
        world.finish();
    });
    assert_failed("left memory behind", late);
}

#[test]
fn a_broken_rule_of_the_card_is_caught() {
    assert_caught("UnknownRegister", |world| {
        let card = &world.stations[0].setup.card;
        card.with(|card| card.bar_write(0, 0x100, &[0; 4]));
    });
}

#[test]
fn dma_into_freed_memory_is_caught() {
    assert_caught("DmaUnmapped", |world| {
        let pd = connection(world, 1).pd().clone();
        let node = world.stations[1].node.as_mut().unwrap();
        let address = BusAddress(node.buffer(64).unwrap().address());
        // SAFETY: the buffer is gone, and the simulator lets no access to its address through.
        let region = unsafe {
            let device = node.device_mut();
            device.register_physical(&pd, address, 64, Access::REMOTE_WRITE)
        };
        let region = region.unwrap().into_parts().unwrap().1;
        world.run(Duration::from_millis(1), |_| false);
        let request = Request::write(b"late", region.remote()).unsignalled();
        connection(world, 0).post(request).unwrap();
        world.run(Duration::from_millis(1), |_| false);
    });
}

#[test]
fn a_panic_is_caught() {
    assert_caught("out of bounds", |world| {
        world.stations[0].close(99, Manner::Drop, &mut world.scene)
    });
}
