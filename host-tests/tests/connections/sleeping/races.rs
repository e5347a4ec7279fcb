//! Completions that come at seeded moments around the arming for them.

use std::os::fd::AsRawFd;
use std::time::Duration;

use bareverbs::{Config, Failure, Instant, Notifier, Options, Profile};
use bareverbs_sim::Simulation;
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::{PROMPT, beside_node, connected, delay, fail_card, send_the_time};
use crate::pair::{Connection, LIMIT, Pair, SimNode};

const SEEDS: u64 = 3;
const MESSAGES: usize = 40;

fn dice(seed: u64) -> TestRng {
    TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4))
}

/// Lets up to a few trips over the cable pass.
fn dawdle(sim: &Simulation, dice: &mut TestRng) {
    sim.run_for(Duration::from_nanos(dice.next_u64() % 8_000));
}

/// Messages in bursts, with pauses after which only a wake-up brings the last one out.
fn send(sim: &Simulation, seed: u64, client: &mut Connection) {
    let dice = &mut dice(!seed);
    for _ in 0..MESSAGES {
        dawdle(sim, dice);
        send_the_time(sim, client);
        if dice.next_u32().is_multiple_of(3) {
            sim.run_for(2 * PROMPT);
        }
    }
}

/// As `epoll_wait` would, but virtual time passes only in the simulation's own calls.
fn await_descriptor(sim: &Simulation, notifier: &Notifier, until: Instant) {
    let mut watched = libc::pollfd {
        fd: notifier.fd().unwrap().as_raw_fd(),
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: one descriptor, which outlives the call.
    while sim.now() < until && unsafe { libc::poll(&mut watched, 1, 0) } == 0 {
        sim.step(until);
    }
}

fn race_on_the_node_s_thread(sleep: fn(&Simulation, &mut SimNode, Instant)) {
    for seed in 0..SEEDS {
        let mut pair = Pair::active(seed, Config::minimal());
        let (mut client, mut server) = connected(&mut pair, &Options::new(), MESSAGES);
        let (sim, node, dice) = (&pair.sim, &mut pair.server, &mut dice(seed));
        let receive = || {
            let mut left = MESSAGES;
            while left > 0 {
                let next = node.poll(node.now());
                dawdle(sim, dice);
                if let Some(message) = server.poll() {
                    assert!(delay(sim, &message) < PROMPT, "seed {seed}");
                    left -= 1;
                }
                dawdle(sim, dice);
                sleep(sim, node, next);
            }
        };
        sim.run_both(|| send(sim, seed, &mut client), receive);
    }
}

#[test]
fn a_node_s_sleep_loses_no_wake_up() {
    race_on_the_node_s_thread(|_, node, next| node.sleep(next).unwrap());
}

#[test]
fn a_node_s_descriptor_loses_no_wake_up() {
    race_on_the_node_s_thread(|sim, node, next| {
        let until = node.arm(next);
        await_descriptor(sim, node.notifier().unwrap(), until);
    });
}

fn race_on_a_worker(sleep: fn(&Simulation, &mut Connection)) {
    let config = Config::minimal().profile(Profile::minimal().interrupt_vectors(1));
    for (seed, own) in (0..SEEDS).flat_map(|seed| [(seed, false), (seed, true)]) {
        let mut pair = Pair::active(seed, config);
        let options = Options::new().own_interrupt(own);
        let (mut client, mut server) = connected(&mut pair, &options, MESSAGES + 1);
        let (sim, dice) = (&pair.sim, &mut dice(seed));
        let receive = || {
            for _ in 0..MESSAGES {
                let message = loop {
                    let Some(message) = server.poll() else {
                        dawdle(sim, dice);
                        sleep(sim, &mut server);
                        continue;
                    };
                    break message;
                };
                assert!(delay(sim, &message) < PROMPT, "seed {seed}");
            }
        };
        beside_node(
            sim,
            &mut pair.server,
            || send(sim, seed, &mut client),
            receive,
        );

        // No entry tells of a card that has stopped: only the device does, and only once.
        let (node, mut stopped) = (&mut pair.server, Instant::NEVER);
        let stop = || {
            fail_card(&pair.server_card, node);
            stopped = sim.now();
        };
        let (is_late, began) = (seed % 2 == 0, sim.now());
        let await_flush = || loop {
            if let Some(flushed) = server.poll() {
                assert_eq!(flushed.status(), Err(Failure::CardStopped));
                return sim.now();
            }
            assert!(
                sim.now() < began + LIMIT,
                "seed {seed}: the flush never came"
            );
            if is_late {
                sim.run_for(LIMIT / 4);
            }
            sleep(sim, &mut server);
        };
        let ((), woken) = sim.run_both(stop, await_flush);
        let due = if is_late { began + LIMIT / 4 } else { stopped };
        assert!(woken.since(due) < PROMPT, "seed {seed}");
    }
}

#[test]
fn a_worker_s_sleep_loses_no_wake_up() {
    race_on_a_worker(|_, connection| connection.sleep(LIMIT).unwrap());
}

#[test]
fn a_worker_s_descriptor_loses_no_wake_up() {
    race_on_a_worker(|sim, connection| {
        if connection.arm_notifier().unwrap() {
            await_descriptor(sim, connection.notifier().unwrap(), sim.now() + LIMIT);
        }
    });
}

#[test]
fn a_connection_that_is_dropped_around_the_node_s_arming_is_closed_at_once() {
    for seed in 0..2 * SEEDS {
        let mut pair = Pair::active(seed, Config::minimal());
        let (client, server) = connected(&mut pair, &Options::new(), 0);
        let id = client.id();
        let (sim, node, peer) = (&pair.sim, &mut pair.server, &mut pair.client);
        let (done, began) = (super::Done::default(), sim.now());
        let programs: [Box<dyn FnOnce() + Send>; 3] = [
            Box::new(|| {
                while !done.get() {
                    let next = node.poll(node.now());
                    sim.run_for(Duration::from_micros(4));
                    node.sleep(next).unwrap();
                }
            }),
            Box::new(|| {
                sim.run_for(Duration::from_micros(1 + 4 * seed));
                drop(server);
            }),
            Box::new(|| {
                peer.wait_closed(id, LIMIT).unwrap();
                assert!(sim.now().since(began) < 20 * PROMPT, "seed {seed}");
                done.0.store(true, std::sync::atomic::Ordering::Relaxed);
            }),
        ];
        sim.run_all(programs);
    }
}
