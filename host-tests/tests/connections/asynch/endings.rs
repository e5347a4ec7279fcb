//! However a connection or a node ends, every task hears of it.

use bareverbs::{Closed, ConnectionState, Error, Event, Failure, NodeState};
use bareverbs_host_tests::executor::Task;
use bareverbs_sim::Fault;

use super::*;

/// Tasks that wait for a message, for the end, for their sends and for room to send.
fn waiters(rig: &mut Rig<'_>, end: &Connection) -> Vec<Task<Error>> {
    Vec::from_iter((0..12).map(|kind| {
        let end = end.clone();
        rig.tasks.spawn(async move {
            match kind % 3 {
                0 => end.receive().await.unwrap_err(),
                1 => end.closed().await.map_or_else(|error| error, Error::from),
                _ => end.send(b"nobody takes this").await.unwrap_err(),
            }
        })
    }))
}

#[test]
fn messages_come_before_the_end_and_the_end_reaches_every_task() {
    let sim = Simulation::new(1);
    let mut rig = Rig::new(&sim);
    let (near, far) = rig.connected(&Options::new().send_depth(2));
    offer_receives(&near, 1);
    let sender = far.clone();
    rig.tasks
        .block_on(async move { sender.send(b"last").await })
        .unwrap();
    let receiver = near.clone();
    let first = rig.tasks.spawn(async move { receiver.receive().await });
    let waiters = waiters(&mut rig, &near);
    rig.tasks.run_for(MOMENT);
    drop(far);
    assert_eq!(rig.tasks.finish(&first).map(bytes).unwrap(), b"last");
    for task in &waiters {
        assert_eq!(rig.tasks.finish(task), Closed::ByPeer.into());
    }
}

#[test]
fn a_request_that_fails_says_why_and_so_do_those_behind_it() {
    let sim = Simulation::new(1);
    let mut rig = Rig::new(&sim);
    let (near, far) = rig.connected(&Options::new());
    let mut forged = rig.expose(&far, &[0; 8]).remote();
    forged.address += 1 << 20;
    let (first, second) = rig
        .tasks
        .block_on(async move { join(near.write(b"x", forged), near.send(b"y")).await });
    assert_eq!(first.unwrap_err(), Failure::RemoteAccess.into());
    assert_eq!(
        second.unwrap_err(),
        Closed::Failed(Failure::RemoteAccess).into()
    );
}

#[test]
fn a_card_that_fails_ends_every_wait() {
    for auto_restart in [false, true] {
        let sim = Simulation::new(1);
        let mut rig = Rig::with(&sim, small().auto_restart(auto_restart), Host::default);
        let (_near, far) = rig.connected(&Options::new().send_depth(2));
        let waiters = waiters(&mut rig, &far);
        let accepting = [(); 3].map(|()| {
            let listener = rig.listener.clone();
            rig.tasks
                .spawn(async move { listener.request().await.map(drop) })
        });
        rig.tasks.run_for(MOMENT);
        rig.cards[1].inject(Fault::FatalError);
        for task in &waiters {
            let error = rig.tasks.finish(task);
            assert!(
                matches!(error, Error::Closed(Closed::Device(_)) | Error::Device(_)),
                "{error}"
            );
        }
        if auto_restart {
            // Opening waits for the card, and the old handle harms no new one.
            let fresh = rig.open(&rig.server.clone(), &Options::new());
            drop(far);
            rig.tasks.run_for(MOMENT);
            let state = rig.server.with(|node| node.connection_state(&fresh));
            assert_eq!(state, Ok(ConnectionState::Idle));
            assert!(!accepting.iter().any(Task::has_ended));
        } else {
            assert!(accepting.iter().all(|task| rig.tasks.finish(task).is_err()));
        }
    }
}

#[test]
fn a_dropped_connection_delivers_and_one_that_cannot_is_reported() {
    let sim = Simulation::new(1);
    let mut rig = Rig::new(&sim);
    let [(heard, listening), (unheard, _deaf)] = [(); 2].map(|()| rig.connected(&Options::new()));
    let lost = unheard.id();
    offer_receives(&listening, 1);
    for near in [heard, unheard] {
        cancel(near.send(b"goodbye"));
    }
    let message = rig.tasks.block_on(async move { listening.receive().await });
    assert_eq!(message.map(bytes).unwrap(), b"goodbye");
    let client = rig.client.clone();
    rig.tasks.block_on(async move {
        while client.next_event().await != Ok(Event::Closed(lost, Closed::Undelivered)) {}
        assert_eq!(client.shutdown().await, Err(Closed::Undelivered.into()));
        assert_eq!(client.with(|node| node.state()), NodeState::Stopped);
    });
}

#[test]
fn a_quiet_client_and_an_idle_listener_wait_for_as_long_as_it_takes() {
    let sim = Simulation::new(1);
    let mut rig = Rig::new(&sim);
    let (_near, far) = rig.connected(&Options::new());
    let listener = rig.listener.clone();
    let request = rig
        .tasks
        .spawn(async move { listener.request().await.map(drop) });
    let message = rig
        .tasks
        .spawn(async move { far.receive().await.map(drop) });
    let before = rig.server.polls();
    rig.tasks.run_for(Duration::from_secs(200));
    // With the connection's keep-alive, and the sweeps of the node's subnet manager.
    assert!(rig.server.polls() - before <= 200 * 20);
    assert_eq!(
        [&request, &message].map(|task| rig.tasks.polls(task)),
        [1, 1]
    );
}
