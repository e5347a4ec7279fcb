use bareverbs::{Closed, ConnectionId, Error, GRH_LEN, PostError, Request, Transport};
use futures_util::future::join_all;

use super::*;
use crate::pair::pattern;

#[test]
fn reads_sends_and_receives_are_in_flight_together() {
    for host in [Host::default, || Host::default().without_interrupts()] {
        let sim = Simulation::new(1);
        let mut rig = Rig::with(&sim, small(), host);
        let (near, far) = rig.connected(&Options::new());
        let memory = rig.expose(&far, &pattern(6000));
        let halves = [0, 3000].map(|start| memory.remote().slice(start, 3000).unwrap());
        offer_receives(&near, 1);
        offer_receives(&far, 1);
        let started = sim.now();
        let _echo = rig.tasks.spawn(async move {
            let message = far.receive().await.unwrap().into_buffer().unwrap();
            far.send(message).await.unwrap();
            far
        });
        rig.tasks.block_on(async move {
            let reads = halves.map(|half| near.read(near.node().buffer(3000).unwrap(), half));
            let (reads, (echo, sent)) =
                join(join_all(reads), join(near.receive(), near.send(b"hi"))).await;
            let read = reads.into_iter().flat_map(|read| bytes(read.unwrap()));
            assert!(read.eq(pattern(6000)));
            assert_eq!(
                (echo.map(bytes), sent.map(drop)),
                (Ok(b"hi".to_vec()), Ok(()))
            );
        });
        assert!(sim.now().since(started) < MOMENT);
    }
}

#[test]
fn far_more_requests_than_the_queue_holds_keep_their_order() {
    let sim = Simulation::new(1);
    let mut rig = Rig::new(&sim);
    let (near, far) = rig.connected(&Options::new().send_depth(4));
    let counter = rig.expose(&far, &[0; 8]);
    let remote = counter.remote();
    let tasks = Vec::from_iter((0..500).map(|_| {
        let (near, old) = (near.clone(), rig.client.buffer(8).unwrap());
        let add = Request::fetch_add(old, remote, 1).unsignalled();
        rig.tasks.spawn(async move { near.execute(add).await })
    }));
    for (expected, task) in (0u64..).zip(&tasks) {
        let old = bytes(rig.tasks.finish(task).unwrap());
        assert_eq!(old, expected.to_ne_bytes());
        // To queue, to find the queue full, to post and to end.
        assert!(rig.tasks.polls(task) <= 4);
    }
}

#[test]
fn each_task_is_woken_by_its_own_message_and_none_by_idling() {
    let sim = Simulation::new(1);
    let mut rig = Rig::new(&sim);
    let pairs = [(); 4].map(|()| rig.connected(&Options::new()));
    let waiting = pairs.each_ref().map(|(_, far)| {
        offer_receives(far, 2);
        Vec::from_iter((0..100).map(|_| {
            let far = far.clone();
            rig.tasks.spawn(async move { far.receive().await })
        }))
    });
    rig.tasks.run_for(Duration::from_secs(20));

    let near = pairs[2].0.clone();
    rig.tasks
        .block_on(async move { near.send(b"you").await })
        .unwrap();
    rig.tasks.run_for(MOMENT);
    let polls = waiting.iter().flatten().map(|task| rig.tasks.polls(task));
    let woken = Vec::from_iter(polls.enumerate().filter(|&(_, polls)| polls != 1));
    assert_eq!(woken, [(200, 2)]);
    assert_eq!(rig.tasks.finish(&waiting[2][0]).map(bytes).unwrap(), b"you");
}

#[test]
fn a_receiver_that_is_cancelled_once_woken_passes_its_message_on() {
    let sim = Simulation::new(1);
    let mut rig = Rig::new(&sim);
    let (near, far) = rig.connected(&Options::new());
    offer_receives(&far, 1);
    let mut first = Box::pin(far.receive());
    assert!(
        first
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
            .is_pending()
    );
    let receiver = far.clone();
    let second = rig.tasks.spawn(async move { receiver.receive().await });
    let sender = near.clone();
    rig.tasks
        .block_on(async move { sender.send(b"kept").await })
        .unwrap();
    rig.tasks.run_for(MOMENT);
    assert!(!second.has_ended());
    drop(first);
    assert_eq!(rig.tasks.finish(&second).map(bytes).unwrap(), b"kept");
}

#[test]
fn cancelled_requests_run_and_make_room_and_cancelled_set_up_goes_on() {
    let sim = Simulation::new(1);
    let mut rig = Rig::new(&sim);
    let options = Options::new().send_depth(8);
    let [near, far] =
        [rig.client.clone(), rig.server.clone()].map(|node| rig.open(&node, &options));
    let memory = rig.expose(&far, &[0; 9]);
    let (remote, listener) = (memory.remote(), rig.listener.clone());
    cancel(listener.request());
    cancel(near.connect(rig.address, b"hello"));
    let accepting = far.clone();
    rig.tasks.block_on(async move {
        let request = listener.request().await.unwrap();
        assert!(request.private_data().starts_with(b"hello"));
        cancel(accepting.accept(&request, b""));
        near.connected().await.unwrap();
        for place in 0..8 {
            cancel(near.write(filled(near.node(), b"-"), remote.slice(place, 1).unwrap()));
        }
        near.write(b"!", remote.slice(8, 1).unwrap()).await.unwrap();
    });
    let mut written = [0; 9];
    memory.read(0, &mut written).unwrap();
    assert_eq!(&written, b"--------!");
    assert_eq!(far.peer_gid(), Some(rig.cards[0].gid(1).into()));
}

#[test]
fn a_request_whose_future_is_not_polled_keeps_only_its_own_place() {
    let sim = Simulation::new(1);
    let mut rig = Rig::new(&sim);
    let (near, far) = rig.connected(&Options::new().send_depth(2));
    offer_receives(&far, 9);
    let context = &mut Context::from_waker(Waker::noop());
    let mut parked = Box::pin(near.send(filled(&rig.client, b"parked")));
    assert!(parked.as_mut().poll(context).is_pending());
    let sender = near.clone();
    rig.tasks.block_on(async move {
        for _ in 0..8 {
            assert_eq!(sender.send(b"past").await.map(drop), Ok(()));
        }
    });
    let done = parked.as_mut().poll(context).map_ok(bytes);
    assert_eq!(done, std::task::Poll::Ready(Ok(b"parked".to_vec())));
}

#[test]
fn spinning_spares_the_interrupts() {
    let polls = [0, 1000].map(|turns| {
        let sim = Simulation::new(1);
        let mut rig = Rig::new(&sim);
        let (near, far) = rig.connected(&Options::new());
        let memory = rig.expose(&far, &[0; 8]);
        rig.tasks.run_for(MOMENT);
        near.spin(turns);
        let (remote, before, writer) = (memory.remote(), rig.client.polls(), near.clone());
        rig.tasks.block_on(async move {
            for _ in 0..50 {
                writer.write(b"x", remote).await.unwrap();
            }
        });
        rig.client.polls() - before
    });
    assert!(polls[0] >= 50 && polls[1] <= 2, "{polls:?}");
}

#[test]
fn datagrams_are_looked_up_sent_and_answered() {
    let sim = Simulation::new(1);
    let mut rig = Rig::new(&sim);
    let [near, far] =
        [rig.client.clone(), rig.server.clone()].map(|node| rig.open(&node, &Options::datagram()));
    offer_receives(&near, 1);
    offer_receives(&far, 1);
    let (listener, address) = (
        rig.server
            .listen_for(rig.address, Transport::Ud, 4)
            .unwrap(),
        rig.address,
    );
    let _server = rig.tasks.spawn(async move {
        far.accept(&listener.request().await.unwrap(), b"")
            .await
            .unwrap();
        let question = far.receive().await.unwrap();
        assert_eq!(ConnectionId::of(&question), Some(far.id()));
        far.send_to(b"pong", &far.sender(&question).unwrap())
            .await
            .unwrap();
        far
    });
    let answer = rig.tasks.block_on(async move {
        near.connect(address, b"").await?;
        near.send_to(b"ping", &near.destination()?).await?;
        near.receive().await
    });
    assert_eq!(&bytes(answer.unwrap())[GRH_LEN..], b"pong");
}

#[test]
fn what_cannot_be_done_is_refused_at_once() {
    let sim = Simulation::new(1);
    let mut rig = Rig::new(&sim);
    let near = rig.open(&rig.client.clone(), &Options::new().receive_depth(1));
    offer_receives(&near, 1);
    let extra = near
        .post_receive(rig.client.buffer(8).unwrap())
        .unwrap_err();
    assert_eq!((extra.error, extra.value.len()), (PostError::Full, 8));
    let (listener, server, address) = (rig.listener.clone(), rig.server.clone(), rig.address);
    rig.tasks
        .spawn(async move { server.reject(&listener.request().await?, b"") });
    rig.tasks.block_on(async move {
        assert_eq!(
            near.send(b"early").await.unwrap_err(),
            PostError::NotReady.into()
        );
        let refusal = near.connect(address, b"").await.unwrap_err();
        assert!(matches!(refusal, Error::Closed(Closed::Rejected(_))));
        assert_eq!(near.send(b"late").await.unwrap_err(), refusal);
    });
}

#[test]
fn the_stated_table_memory_is_what_is_taken() {
    let sim = Simulation::new(1);
    let card = sim.add_card(CardType::ConnectX3);
    let used = || card.memory_in_use().table_bytes;
    let node = Node::start(card.platform(), &small()).unwrap();
    let (mut tasks, before) = (Executor::new(&sim), used());
    let node = tasks.share(node);
    assert_eq!(used() - before, Shared::table_bytes(&small()));

    tasks.run_for(Duration::from_secs(5));
    let (options, before) = (Options::new(), used());
    let _plain = node.with(|node| node.open(&options)).unwrap();
    let (plain, before) = (used() - before, used());
    let _awaited = tasks.block_on(async move { node.open(&Options::new()).await.unwrap() });
    assert_eq!(used() - before - plain, Connection::table_bytes(&options));
}
