//! Resources that are dropped: anywhere, in any order, before or after their device.

use std::collections::HashSet;

use bareverbs_mlx4::queue::{Qp, QpOptions, QueueSet, SetOptions};
use bareverbs_mlx4::{Access, Device, Error, Exposed, Opcode, Profile, QKey, ResourceKind, State};
use bareverbs_sim::{Fault, SimPlatform, Simulation, Status};

use crate::fixture::*;

/// One of everything that the card can hold, with a receive posted.
struct Resources {
    set: QueueSet<SimPlatform>,
    qp: Qp,
    exposed: Exposed<SimPlatform>,
}

fn create(device: &mut Device<SimPlatform>) -> Result<Resources, Error> {
    let options = QpOptions::datagram(PORT, QKey::new(1));
    let pd = device.create_pd()?;
    let pending = device.create_queue_set(&SetOptions::for_qps(1, &options))?;
    let mut set = device.wait(pending)?;
    let pending = device.create_qp(&mut set, &pd, &options)?;
    let qp = device.wait(pending)?;
    set.receive(qp, 0, device.allocate(64)?).unwrap();
    let mut buffer = device.allocate(64)?;
    buffer.fill(7);
    let pending = device
        .expose(&pd, buffer, Access::REMOTE_WRITE)
        .map_err(|refused| refused.error)?;
    let exposed = device.wait(pending)?;
    Ok(Resources { set, qp, exposed })
}

fn usage(device: &Device<SimPlatform>) -> Vec<u32> {
    ResourceKind::ALL
        .iter()
        .map(|&kind| device.usage(kind).used)
        .collect()
}

#[test]
fn resources_dropped_on_other_threads_are_destroyed_by_the_next_polls() {
    let sim = Simulation::new(1);
    let mut running = running(&sim);
    let before = (usage(&running.device), running.card.memory_in_use());
    let all: Vec<_> = (0..8)
        .map(|_| create(&mut running.device).unwrap())
        .collect();
    let held = running.card.memory_in_use().dma_bytes;
    std::thread::scope(|scope| {
        all.into_iter()
            .for_each(|each| drop(scope.spawn(|| drop(each))))
    });
    assert_eq!(running.card.memory_in_use().dma_bytes, held);
    settle(&sim, &mut running.device);
    events(&mut running.device);
    assert_eq!(
        (usage(&running.device), running.card.memory_in_use()),
        before
    );
    running.finish();
}

#[test]
fn destroying_more_than_the_command_queue_holds_leaves_room_for_a_query() {
    let sim = Simulation::new(1);
    let mut running = running(&sim);
    let all: Vec<_> = (0..8)
        .map(|_| create(&mut running.device).unwrap())
        .collect();
    drop(all);
    running.device.poll(sim.now());
    let query = running.device.port_errors(PORT).unwrap();
    assert_eq!(running.device.port_errors(PORT).err(), Some(Error::Busy));
    running.device.wait(query).unwrap();
    running.finish();
}

#[test]
fn numbers_and_keys_are_not_repeated_when_their_places_are_reused() {
    let sim = Simulation::new(2);
    let mut running = running(&sim);
    let (mut qpns, mut keys) = (HashSet::new(), HashSet::new());
    for _ in 0..100 {
        let resources = create(&mut running.device).unwrap();
        assert!(qpns.insert(resources.qp.number()) && resources.qp.number().get() < 1 << 22);
        assert!(keys.insert(resources.exposed.remote().key));
        drop(resources);
        settle(&sim, &mut running.device);
        events(&mut running.device);
    }
}

#[test]
fn a_full_table_is_named_with_its_size() {
    let sim = Simulation::new(3);
    let profile = Profile::minimal().protection_domains(3);
    let mut running = Running::new(sim.add_card(Default::default()), &profile);
    let _held: Vec<_> = (0..3)
        .map(|_| running.device.create_pd().unwrap())
        .collect();
    let error = running.device.create_pd().unwrap_err();
    assert_eq!(
        error.to_string(),
        "out of protection domains: 1 needed, 0 of 3 free"
    );
}

#[test]
fn shutdown_takes_live_objects_from_the_card_and_leaves_their_memory_valid() {
    let sim = Simulation::new(4);
    let Running { card, mut device } = running(&sim);
    let mut resources = create(&mut device).unwrap();
    let resets = card.counters().resets;
    assert_eq!(device.shutdown(), Ok(()));
    assert!(card.counters().resets == resets && !card.with(|card| card.holds_host_memory()));
    assert!(resources.set.poll().unwrap().into_buffer().is_some());
    drop(resources);
    Running { card, device }.finish();
}

#[test]
fn resources_that_outlive_their_device_stay_readable_and_are_freed_as_they_are_dropped() {
    let sim = Simulation::new(5);
    let Running { card, mut device } = running(&sim);
    let resources = create(&mut device).unwrap();
    // A drop has no way to report a failure, so it must need no memory.
    card.fail_allocation(1);
    drop(device);
    assert!(!card.with(|card| card.holds_host_memory() || card.is_owned()));
    let mut bytes = [0; 64];
    resources.exposed.read(0, &mut bytes).unwrap();
    assert_eq!(bytes, [7; 64]);
    drop(resources);
    assert_left_clean(&card);
}

#[test]
fn resources_that_outlive_their_device_may_be_dropped_on_many_threads_at_once() {
    let sim = Simulation::new(5);
    let Running { card, mut device } = running(&sim);
    let mut make = |_| {
        (
            create(&mut device).unwrap(),
            device.adopt(vec![0; 64]).unwrap(),
        )
    };
    let all: Vec<_> = (0..8).map(&mut make).collect();
    drop(device);
    let together = std::sync::Barrier::new(all.len());
    std::thread::scope(|scope| {
        for each in all {
            scope.spawn(|| {
                together.wait();
                drop(each);
            });
        }
    });
    assert_left_clean(&card);
}

#[test]
fn a_closing_command_that_fails_or_hangs_resets_the_card_before_anything_is_freed() {
    for command in [Opcode::ToRstQp, Opcode::Hw2SwCq, Opcode::Hw2SwMpt] {
        let (opcode, after, status) = (Some(opcode(command)), 0, Status::INTERNAL_ERROR);
        for fault in [
            Fault::CommandFails {
                opcode,
                after,
                status,
            },
            Fault::CommandHangs { opcode, after },
        ] {
            let sim = Simulation::new(6);
            let Running { card, mut device } = running(&sim);
            drop(create(&mut device).unwrap());
            card.with(|card| card.inject(fault));
            let limit = std::time::Duration::from_secs(70);
            assert!(poll_until(&sim, &mut device, limit, |device| device
                .fault()
                .is_some()));
            let held = card.memory_in_use().dma_bytes;
            settle(&sim, &mut device);
            assert_eq!(
                (device.state(), card.memory_in_use().dma_bytes),
                (State::Stopping, held)
            );
            drop(device);
            assert_left_clean(&card);
        }
    }
}

#[test]
fn each_command_and_allocation_of_creating_resources_can_fail_and_is_unwound() {
    for commands in [false, true] {
        for nth in 0.. {
            let sim = Simulation::new(7);
            let mut running = running(&sim);
            let before = (usage(&running.device), running.card.memory_in_use());
            let status = Status::BAD_PARAMETER;
            match commands {
                true => running.card.with(|card| {
                    card.inject(Fault::CommandFails {
                        opcode: None,
                        after: nth,
                        status,
                    })
                }),
                false => running.card.fail_allocation(nth + 1),
            }
            if create(&mut running.device).is_ok() {
                assert!(nth >= 5);
                running.card.with(|card| card.clear_faults());
                break;
            }
            settle(&sim, &mut running.device);
            events(&mut running.device);
            assert_eq!(
                (usage(&running.device), running.card.memory_in_use()),
                before,
                "{commands} {nth}"
            );
            running.finish();
        }
    }
}

#[test]
fn objects_from_before_a_restart_are_stale_and_are_dropped_without_a_command() {
    let sim = Simulation::new(8);
    let mut running = running(&sim);
    let before = usage(&running.device);
    let old = create(&mut running.device).unwrap();
    running.card.with(|card| card.inject(Fault::FatalError));
    poll_for(&sim, &mut running.device, std::time::Duration::from_secs(4));
    running.device.restart().unwrap();
    running.device.wait_until_running().unwrap();
    assert_eq!(running.device.query_qp(old.qp).err(), Some(Error::Stale));
    drop(old);
    let commands = commands_during(&running.card, || settle(&sim, &mut running.device));
    events(&mut running.device);
    assert_eq!((commands.len(), usage(&running.device)), (0, before));
    drop(create(&mut running.device).unwrap());
    running.finish();
}

#[test]
fn a_panic_in_a_poll_still_lets_the_card_stop() {
    struct Touchy(Vec<u8>);
    impl AsMut<[u8]> for Touchy {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0
        }
    }
    impl Drop for Touchy {
        fn drop(&mut self) {
            std::panic::resume_unwind(Box::new(()));
        }
    }
    let sim = Simulation::new(5);
    let Running { card, mut device } = running(&sim);
    drop(device.adopt(Touchy(vec![0; 64])).unwrap());
    let poll = std::panic::AssertUnwindSafe(|| device.poll(sim.now()));
    assert!(std::panic::catch_unwind(poll).is_err());
    assert_eq!(device.shutdown(), Err(Error::Panicked));
    assert!(!card.with(|card| card.holds_host_memory() || card.is_owned()));
    drop(device);
    assert_eq!(card.memory_in_use().dma_blocks, 0);
}
