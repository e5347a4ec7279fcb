//! Shared receive queues.

use std::task::Poll;

use bareverbs::asynch::AsyncSrq;
use bareverbs::{Closed, ConnectionId, Error, Failure, SrqOptions};
use bareverbs_sim::Fault;

use super::*;

/// With room for as many connections as the node has.
fn srq(rig: &mut Rig<'_>, receives: u32) -> AsyncSrq<SimPlatform> {
    let server = rig.server.clone();
    rig.tasks.block_on(async move {
        let (size, options) = (SrqOptions::new(receives), Options::new());
        let srq = server.create_srq(&size, 8, &options).await.unwrap();
        (0..receives).for_each(|_| srq.post_receive(server.buffer(16).unwrap()).unwrap());
        srq
    })
}

fn connected(rig: &mut Rig<'_>, srq: &AsyncSrq<SimPlatform>) -> (Connection, Connection) {
    let srq = srq.clone();
    let far = rig.tasks.block_on(async move { srq.open().await.unwrap() });
    (rig.connect(&far, &Options::new()), far)
}

#[test]
fn many_times_more_clients_than_places_come_and_go() {
    let sim = Simulation::new(1);
    let mut rig = Rig::new(&sim);
    let srq = srq(&mut rig, 2);
    for round in 0..5 {
        let clients = [(); 8].map(|()| connected(&mut rig, &srq));
        let srq = srq.clone();
        rig.tasks.block_on(async move {
            for (near, far) in &clients {
                offer_receives(near, 1);
                near.send(&[round]).await.unwrap();
                let message = srq.receive().await.unwrap();
                assert_eq!(ConnectionId::of(&message), Some(far.id()));
                let echoed = far.send(message.into_buffer().unwrap()).await.unwrap();
                srq.post_receive(echoed.into_buffer().unwrap()).unwrap();
                assert_eq!(near.receive().await.map(bytes).unwrap(), [round]);
            }
        });
        rig.tasks.run_for(MOMENT * 4);
    }
}

#[test]
fn requests_that_outlive_their_place_end_and_leave_its_next_connection_alone() {
    let sim = Simulation::new(1);
    let mut rig = Rig::new(&sim);
    let srq = srq(&mut rig, 1);
    let (_deaf, old) = connected(&mut rig, &srq);
    let context = &mut Context::from_waker(Waker::noop());
    let [mut awaited, mut dropped] = [(); 2].map(|()| Box::pin(old.send(b"unheard")));
    assert!(awaited.as_mut().poll(context).is_pending());
    assert!(dropped.as_mut().poll(context).is_pending());
    rig.server.with(|node| node.abort(old.id())).unwrap();
    rig.server.with(|node| node.release(old.id())).unwrap();
    rig.tasks.run_for(MOMENT * 4);

    let (near, far) = std::iter::repeat_with(|| connected(&mut rig, &srq))
        .find(|(_, far)| far.id().index() == old.id().index())
        .unwrap();
    let outcome = awaited.as_mut().poll(context).map(|sent| sent.map(drop));
    assert_eq!(outcome, Poll::Ready(Err(Closed::Here.into())));
    drop((awaited, dropped));
    rig.tasks.block_on(async move {
        for round in 0..3 {
            offer_receives(&near, 1);
            far.send(&[round]).await.unwrap();
            assert_eq!(near.receive().await.map(bytes).unwrap(), [round]);
        }
    });
}

#[test]
fn a_client_that_sends_too_much_costs_the_others_no_receive() {
    let sim = Simulation::new(1);
    let mut rig = Rig::new(&sim);
    let srq = srq(&mut rig, 1);
    let [(rude, cut_off), (polite, far)] = [(); 2].map(|()| connected(&mut rig, &srq));
    rig.tasks.block_on(async move {
        let refusal = rude.send(&[0; 17]).await.unwrap_err();
        assert_eq!(refusal, Failure::RemoteInvalidRequest.into());
        cut_off.closed().await.unwrap();
        polite.send(b"mine").await.unwrap();
        assert_eq!(srq.receive().await.map(bytes).unwrap(), b"mine");
        assert!(
            far.receive()
                .await
                .unwrap_err()
                .to_string()
                .contains("shared receive queue")
        );
    });
}

#[test]
fn its_receivers_hear_of_a_card_that_restarts() {
    let sim = Simulation::new(1);
    let mut rig = Rig::with(&sim, small().auto_restart(true), Host::default);
    let srq = srq(&mut rig, 1);
    let receivers = [(); 3].map(|()| {
        let srq = srq.clone();
        rig.tasks.spawn(async move { srq.receive().await })
    });
    rig.cards[1].inject(Fault::FatalError);
    for task in &receivers {
        assert!(matches!(rig.tasks.finish(task), Err(Error::Device(_))));
    }
}
