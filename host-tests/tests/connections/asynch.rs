//! The `async` forms, on an executor that polls a task only when it has been woken.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use bareverbs::asynch::AsyncNode;
use bareverbs::{
    Access, ChannelOptions, Closed, Error, Instant, Options, RemoteSlice, Request, Stage,
};
use bareverbs_sim::{SimPlatform, Simulation};
use embedded_io_async::{Read, Write};

use crate::channel::channels;
use crate::pair::*;

type Shared = AsyncNode<SimPlatform>;

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

async fn yield_now(_until: Instant) {
    let mut yielded = false;
    poll_fn(|context| {
        context.waker().wake_by_ref();
        if std::mem::replace(&mut yielded, true) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    })
    .await;
}

/// Runs both nodes until both programs have ended.
fn execute(
    sim: &Simulation,
    nodes: [&Shared; 2],
    client: impl Future<Output = ()>,
    server: impl Future<Output = ()>,
) {
    let [first, second] = nodes.map(|node| async { node.run(yield_now).await.unwrap() });
    let tasks: [Pin<&mut dyn Future<Output = ()>>; 4] =
        [pin!(client), pin!(server), pin!(first), pin!(second)];
    let mut tasks = tasks.map(|task| Some((task, Arc::new(Woken(AtomicBool::new(true))))));
    let ended = sim.run_until(LIMIT * 2, |_| {
        for entry in &mut tasks {
            entry.take_if(|(task, woken)| {
                let waker = Waker::from(woken.clone());
                woken.0.swap(false, Ordering::Relaxed)
                    && task
                        .as_mut()
                        .poll(&mut Context::from_waker(&waker))
                        .is_ready()
            });
        }
        tasks[..2].iter().all(Option::is_none).then_some(())
    });
    assert!(ended.is_some());
}

/// Polls `future` once, and drops it.
fn cancel(future: impl Future) {
    assert!(
        pin!(future)
            .poll(&mut Context::from_waker(Waker::noop()))
            .is_pending()
    );
}

#[test]
fn every_step_can_be_awaited_and_cancelled() {
    let pair = Pair::new();
    let (address, listener) = (pair.address(), pair.listener);
    let [client, server] = [pair.client, pair.server].map(|node| AsyncNode::new(node, LIMIT));
    let buffer = |node: &Shared, bytes: &[u8]| node.with(|node| filled(node, bytes));
    let connecting = async {
        client.active().await.unwrap();
        let mut connection = client.open(&Options::new()).await.unwrap();
        connection.post_receive(buffer(&client, &[0; 64])).unwrap();
        cancel(client.connect(&connection, address, b"hello"));
        client.connected(&connection).await.unwrap();
        let remote = client
            .with(|node| RemoteSlice::from_bytes(node.private_data(&connection, Stage::Opening)))
            .unwrap();

        cancel(connection.write(&client, buffer(&client, &pattern(5000)), remote));
        let read = connection
            .read(&client, buffer(&client, &[0; 5000]), remote)
            .await
            .unwrap();
        assert!(**read.buffer().unwrap() == pattern(5000));
        connection.send(&client, b"done").await.unwrap();
        assert_eq!(
            &**connection.receive(&client).await.unwrap().buffer().unwrap(),
            b"welcome"
        );
        assert_eq!(client.disconnect(&connection, b"").await, Ok(Closed::Here));
    };
    let accepting = async {
        cancel(server.request(listener));
        let request = server.request(listener).await.unwrap();
        assert!(request.private_data().starts_with(b"hello"));
        let mut connection = server.open(&Options::new()).await.unwrap();
        connection.post_receive(buffer(&server, &[0; 64])).unwrap();
        let (memory, access) = (
            buffer(&server, &[0; 5000]),
            Access::REMOTE_READ | Access::REMOTE_WRITE,
        );
        let exposing = server
            .with(|node| node.device_mut().expose(connection.pd(), memory, access))
            .unwrap();
        let memory = server.wait(exposing).await.unwrap();
        cancel(connection.receive(&server));
        server
            .accept(&request, &connection, &memory.remote().to_bytes())
            .await
            .unwrap();
        connection.send(&server, b"welcome").await.unwrap();
        assert_eq!(
            &**connection.receive(&server).await.unwrap().buffer().unwrap(),
            b"done"
        );
        assert_eq!(
            connection.receive(&server).await.unwrap_err(),
            Closed::ByPeer.into()
        );
    };
    execute(&pair.sim, [&client, &server], connecting, accepting);
}

#[test]
fn a_stream_is_awaited_and_a_wait_has_a_deadline() {
    let mut pair = Pair::new();
    let [mut writer, mut reader] = channels(&mut pair, [&ChannelOptions::new().window(2); 2]);
    let [client, server] = [pair.client, pair.server].map(|node| AsyncNode::new(node, LIMIT / 100));
    let writing = async {
        let mut stream = client.stream(&mut writer);
        stream.write_all(&pattern(50_000)).await.unwrap();
        stream.flush().await.unwrap();
    };
    let reading = async {
        let (mut stream, mut bytes) = (server.stream(&mut reader), vec![0; 50_000]);
        cancel(stream.read(&mut bytes));
        stream.read_exact(&mut bytes).await.unwrap();
        assert!(bytes == pattern(50_000));
        assert_eq!(
            stream.read(&mut bytes).await,
            Err(Error::TimedOut("the channel"))
        );
    };
    execute(&pair.sim, [&client, &server], writing, reading);
}

#[test]
fn opening_waits_for_a_card_that_is_recovering() {
    let config = bareverbs::Config::minimal().auto_restart(true);
    let mut pair = Pair::active(1, config);
    pair.server_card.inject(bareverbs_sim::Fault::FatalError);
    pair.until_true(|pair| port_state(&pair.server).is_none());
    let [client, server] = [pair.client, pair.server].map(|node| AsyncNode::new(node, LIMIT));
    let opening = async {
        let connection = server.open(&Options::new()).await.unwrap();
        let state = server.with(|node| node.connection_state(&connection));
        assert_eq!(state, Ok(bareverbs::ConnectionState::Idle));
    };
    execute(&pair.sim, [&client, &server], async {}, opening);
}

#[test]
fn a_request_is_awaited_though_it_is_unsignalled_or_cancelled_ones_fill_the_queue() {
    let mut pair = Pair::new();
    let accepting = pair.server.open(&Options::new()).unwrap();
    let memory = pair.expose(accepting.pd(), &[0; 8], Access::REMOTE_WRITE);
    let (address, listener) = (pair.address(), pair.listener);
    let [client, server] = [pair.client, pair.server].map(|node| AsyncNode::new(node, LIMIT));
    let writing = async {
        let mut connection = client.open(&Options::new().send_depth(8)).await.unwrap();
        client.connect(&connection, address, b"").await.unwrap();
        let write = |byte| Request::write(byte, memory.remote()).unsignalled();
        (0..8).for_each(|_| cancel(connection.execute(&client, write(b"-"))));
        for byte in [b"a", b"b", b"c"] {
            connection.execute(&client, write(byte)).await.unwrap();
            assert_eq!(memory.read_u64(0).unwrap().to_ne_bytes()[0], byte[0]);
        }
    };
    let serving = async {
        let request = server.request(listener).await.unwrap();
        server.accept(&request, &accepting, b"").await.unwrap();
    };
    execute(&pair.sim, [&client, &server], writing, serving);
}

#[test]
fn a_task_for_each_connection_sleeps_until_the_node_has_been_polled() {
    const TASKS: usize = 100;
    let pair = Pair::active(1, bareverbs::Config::for_connections(TASKS as u32));
    let (node, listener) = (AsyncNode::new(pair.server, LIMIT), pair.listener);
    let mut tasks = [(); TASKS].map(|()| {
        let woken = Arc::new(Woken(AtomicBool::new(false)));
        (Box::pin(node.request(listener)), woken)
    });
    // A task that is polled for no reason takes no second place.
    for _ in 0..3 {
        for (task, woken) in &mut tasks {
            let waker = Waker::from(woken.clone());
            assert!(
                task.as_mut()
                    .poll(&mut Context::from_waker(&waker))
                    .is_pending()
            );
        }
    }
    let awake = || {
        tasks
            .iter()
            .filter(|(_, woken)| woken.0.load(Ordering::Relaxed))
            .count()
    };
    assert_eq!(awake(), 0);
    cancel(node.run(yield_now));
    assert_eq!(awake(), TASKS);
}
