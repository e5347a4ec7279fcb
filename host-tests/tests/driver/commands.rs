//! The queue of firmware commands, as operations see it.

use std::task::Poll;

use bareverbs_mlx4::{Error, Opcode, PKey, Profile, Stage};
use bareverbs_sim::{CardType, Fault, Simulation, Status};

use crate::fixture::*;

#[test]
fn an_operation_ends_only_through_poll_and_gives_its_result_once() {
    let sim = Simulation::new(1);
    let Running { mut device, .. } = running(&sim);
    let mut pending = device.query_pkeys(PORT, 0).unwrap();
    assert_eq!(device.check(&mut pending), Poll::Pending);
    settle(&sim, &mut device);
    let first = |keys: Result<[PKey; 32], Error>| keys.map(|keys| keys[0]);
    assert_eq!(
        device.check(&mut pending).map(first),
        Poll::Ready(Ok(PKey::DEFAULT))
    );
    assert_eq!(
        device.check(&mut pending).map(first),
        Poll::Ready(Err(Error::AlreadyTaken))
    );
}

#[test]
fn a_full_queue_asks_for_a_retry_and_dropped_results_free_their_places() {
    let sim = Simulation::new(2);
    let profile = Profile::minimal().command_slots(20);
    let Running { mut device, .. } = Running::new(sim.add_card(CardType::ConnectX3), &profile);
    for _ in 0..3 {
        let held: Vec<_> = (0..20).map(|_| device.port_errors(PORT).unwrap()).collect();
        settle(&sim, &mut device);
        assert_eq!(device.port_errors(PORT).err(), Some(Error::Busy));
        drop(held);
    }
}

#[test]
fn a_failure_waits_to_be_collected_however_many_operations_follow() {
    let sim = Simulation::new(3);
    let Running { card, mut device } = running(&sim);
    card.with(|card| {
        card.inject(Fault::CommandFails {
            opcode: Some(opcode(Opcode::InitPort)),
            after: 0,
            status: Status::BAD_PARAMETER,
        })
    });
    let failed = device.open_port(PORT).unwrap();
    let mut succeeded = Vec::new();
    for _ in 0..100 {
        succeeded.push(device.close_port(PORT).unwrap());
        settle(&sim, &mut device);
    }
    assert!(
        succeeded
            .into_iter()
            .all(|pending| device.wait(pending).is_ok())
    );
    assert!(matches!(
        device.wait(failed),
        Err(Error::Command {
            command: Opcode::InitPort,
            stage: Stage::Running,
            ..
        })
    ));
}

#[test]
fn commands_of_a_dropped_operation_still_run_even_at_shutdown() {
    let sim = Simulation::new(4);
    let Running { card, mut device } = running(&sim);
    drop(device.open_port(PORT).unwrap());
    let commands = commands_during(&card, || device.shutdown().unwrap());
    assert_eq!(commands[0].opcode, opcode(Opcode::InitPort));
    assert!(
        commands
            .iter()
            .any(|command| command.opcode == opcode(Opcode::ClosePort))
    );
}

#[test]
fn results_that_nobody_collected_make_way_for_a_restart_and_are_then_stale() {
    let sim = Simulation::new(6);
    let Running { mut device, .. } = running(&sim);
    let held: Vec<_> = std::iter::from_fn(|| device.port_errors(PORT).ok()).collect();
    device.shutdown().unwrap();
    device.restart().unwrap();
    device.wait_until_running().unwrap();
    assert_eq!(device.reserve_commands(held.len()), Ok(()));
    for pending in held {
        assert_eq!(device.wait(pending).err(), Some(Error::Stale));
    }
}

#[test]
fn a_hung_command_of_a_running_card_is_given_up_after_ten_seconds() {
    let sim = Simulation::new(7);
    let Running { card, mut device } = running(&sim);
    let (opcode, after) = (None, 0);
    card.inject(Fault::CommandHangs { opcode, after });
    let (start, pending) = (sim.now(), device.open_port(PORT).unwrap());
    let outcome = device.wait(pending);
    assert!(matches!(outcome, Err(Error::CommandTimeout { .. })));
    assert_eq!(sim.now().since(start).as_secs(), 10);
}

#[test]
fn a_stopped_card_is_not_waited_for_and_gives_its_regions_up_at_once() {
    let sim = Simulation::new(8);
    let Running { mut device, .. } = running(&sim);
    let (pd, bytes) = (
        device.create_pd().unwrap(),
        device.allocate(64).unwrap().freeze(),
    );
    let region = device.publish(&pd, &bytes).unwrap();
    let region = device.wait(region).unwrap();
    device.shutdown().unwrap();
    events(&mut device);
    let event = device.wait_for_event(std::time::Duration::MAX);
    assert_eq!(event, Err(Error::NotRunning));
    let mut gone = device.deregister(region).unwrap();
    assert_eq!(device.check(&mut gone), Poll::Ready(Ok(())));
}

#[test]
fn an_operation_of_one_card_is_refused_by_another() {
    let sim = Simulation::new(5);
    let (mut first, mut second) = (running(&sim), running(&sim));
    let mut pending = first.device.open_port(PORT).unwrap();
    assert_eq!(
        second.device.check(&mut pending),
        Poll::Ready(Err(Error::WrongDevice))
    );
    assert_eq!(first.device.wait(pending), Ok(()));
}
