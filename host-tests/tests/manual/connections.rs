use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use bareverbs::{
    Completion, Config, ConnectionId, Error, GRH_LEN, Listener, Node, Options, Request, SetOptions,
    SrqOptions, Transport,
};
use bareverbs_manual::block;
use bareverbs_sim::Simulation;

use crate::rig::*;

/// Runs the page's loop until `is_done` says so. It is asked about each client at each turn.
fn server_loop(
    node: &mut SimNode,
    listener: Listener,
    mut is_done: impl FnMut(Option<Completion>) -> bool,
) -> Result<(), Error> {
    struct Done;
    let mut clients: Vec<Connection> = Vec::new();
    // As printed, the loop ends only with an error, so the way out is to unwind.
    let mut serve = |_: &mut Connection, done| {
        if is_done(done) {
            resume_unwind(Box::new(Done));
        }
    };
    let ended = catch_unwind(AssertUnwindSafe(|| -> Result<(), Error> {
        let node = &mut *node;
        block!("docs/connections.md", "clients.retain_mut");
    }));
    match ended {
        Err(cause) if cause.is::<Done>() => Ok(()),
        ended => ended.unwrap_or_else(|cause| resume_unwind(cause)),
    }
}

#[test]
fn the_server_loop_serves_several_clients() -> Outcome {
    const MESSAGES: [&[u8]; 3] = [b"one", b"two", b"three"];
    let sim = Simulation::new(1);
    let [near, far] = cabled(&sim);
    let mut served = Vec::new();
    let send = || -> Outcome<_> {
        let mut node = client(near.platform(), &Config::new())?;
        let mut connections = Vec::new();
        for message in MESSAGES {
            let mut connection = connect(&mut node, service(far.gid(1)))?;
            connection.send(filled(&mut node, message)?)?;
            connection.wait(&mut node, TIMEOUT)?;
            connections.push(connection);
        }
        Ok((connections, node))
    };
    let serve = || -> Outcome<_> {
        let (mut node, listener) = server(far.platform())?;
        server_loop(&mut node, listener, |done| {
            served.extend(done.map(|done| done.buffer().unwrap().to_vec()));
            served.len() == MESSAGES.len()
        })?;
        Ok(node)
    };
    let (sent, server) = sim.run_both(send, serve);
    sent.and(server)?;
    assert_eq!(served, MESSAGES);
    Ok(())
}

#[test]
fn the_server_loop_serves_a_thousand_that_connect_at_once() -> Outcome {
    const COUNT: u32 = 1000;
    let (sim, config) = (Simulation::new(1), Config::for_connections(COUNT));
    let [near, far] = cabled(&sim);
    let mut served = BTreeSet::new();
    let send = || -> Outcome<_> {
        let mut node = client(near.platform(), &config)?;
        let options = Options::new().send_depth(2).receive_depth(2);
        let set = SetOptions::for_qps(COUNT, &options.queue_pair());
        let pending = node.device_mut().create_queue_set(&set)?;
        let mut queues = node.wait(pending)?;
        let ids = (0..COUNT).map(|_| node.open_on(&mut queues, &options));
        let ids = ids.collect::<Result<Vec<_>, _>>()?;
        for &id in &ids {
            node.connect(id, service(far.gid(1)), b"")?;
        }
        for (number, id) in (0..COUNT).zip(ids) {
            node.wait_connected(id, TIMEOUT)?;
            queues
                .post(id.qp(), Request::send(&number.to_be_bytes()))
                .unwrap();
        }
        Ok((queues, node))
    };
    let serve = || -> Outcome<_> {
        let mut node = Node::start(far.platform(), &config.subnet_manager(true))?;
        let listener = node.listen("service:7471".parse()?)?;
        server_loop(&mut node, listener, |done| {
            served.extend(done.map(|done| done.buffer().unwrap().to_vec()));
            served.len() == COUNT as usize
        })?;
        Ok(node)
    };
    let (sent, server) = sim.run_both(send, serve);
    sent.and(server).map(drop)
}

#[test]
fn a_connection_is_opened_on_a_set_for_thousands() -> Outcome {
    let sim = Simulation::new(1);
    let [near, far] = cabled(&sim);
    let address = service(far.gid(1));
    let receive = || -> Outcome<_> {
        let mut node = client(near.platform(), &Config::for_connections(10_000))?;
        block!("docs/connections.md", "10_000");
        let done = node.wait_for(TIMEOUT, "a message", |_| Ok(queues.poll()))?;
        assert_eq!(done.buffer().unwrap()[..], *b"welcome");
        Ok(node)
    };
    let send = || -> Outcome<_> {
        let (mut node, mut connection) = accept(far.platform())?;
        connection.send(b"welcome")?;
        connection.wait(&mut node, TIMEOUT)?;
        Ok(node)
    };
    let (received, sent) = sim.run_both(receive, send);
    received.and(sent).map(drop)
}

#[test]
fn a_shared_queue_takes_a_client_s_message() -> Outcome {
    let sim = Simulation::new(1);
    let [near, far] = cabled(&sim);
    let send = || -> Outcome<_> {
        let mut node = client(near.platform(), &Config::new())?;
        let mut connection = connect(&mut node, service(far.gid(1)))?;
        connection.send(b"shared")?;
        connection.wait(&mut node, TIMEOUT)?;
        Ok(node)
    };
    let serve = || -> Outcome<_> {
        let (mut node, listener) = server(far.platform())?;
        let request = node.wait_request(listener, TIMEOUT)?;
        block!("docs/connections.md", "receive_shared");
        node.accept(&request, client, b"")?;
        let done = node.wait_for(TIMEOUT, "a message", |_| Ok(queues.poll()))?;
        assert_eq!(ConnectionId::of(&done), Some(client));
        assert_eq!(done.buffer().unwrap()[..], *b"shared");
        Ok(node)
    };
    let (sent, served) = sim.run_both(send, serve);
    sent.and(served).map(drop)
}

#[test]
fn a_datagram_goes_to_a_service_whose_look_up_is_an_event() -> Outcome {
    let sim = Simulation::new(1);
    let [near, far] = cabled(&sim);
    let (address, timeout) = (service(far.gid(1)), TIMEOUT);
    let send = || -> Outcome<_> {
        let mut node = client(near.platform(), &Config::new())?;
        block!("docs/connections.md", "Options::datagram()");
        endpoint.wait(&mut node, timeout)?;
        Ok(node)
    };
    let serve = || -> Outcome<_> {
        let mut node = client(far.platform(), &Config::new().subnet_manager(true))?;
        let listener = node.listen_for(address, Transport::Ud, 1)?;
        let mut endpoint = node.open(&Options::datagram())?;
        endpoint.receive(node.buffer(4096)?)?;
        let event = bareverbs::Event::Request(listener);
        let is_told =
            |node: &mut SimNode| std::iter::from_fn(|| node.next_event()).any(|it| it == event);
        node.wait_for(timeout, "the event", |node| Ok(is_told(node).then_some(())))?;
        assert!(!is_told(&mut node));
        let request = node.next_request(listener)?.unwrap();
        node.accept(&request, &endpoint, b"")?;
        assert_eq!(&received(&mut node, &mut endpoint)?[GRH_LEN..], b"ping");
        Ok(node)
    };
    let (sent, served) = sim.run_both(send, serve);
    sent.and(served).map(drop)
}
