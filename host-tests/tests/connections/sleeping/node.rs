//! A loop of `poll` and `sleep` on the node's own thread.

use std::thread;
use std::time::Duration;

use bareverbs::driver::queue::Wake;
use bareverbs::{Channel, ChannelOptions, Config, Event, Instant, Node, Options, Profile, Request};
use bareverbs_sim::{CardType, Host, Simulation};

use super::{MESSAGE, PROMPT, connected, fail_card, send_the_time};
use crate::pair::{Connection, LIMIT, Pair, SimNode};

const SECOND: Duration = Duration::from_secs(1);

/// Runs the manual's loop, with `turn` for its work, until that says to stop. Counts the polls.
fn run_loop(node: &mut SimNode, mut turn: impl FnMut(&mut SimNode) -> bool) -> u32 {
    (1..)
        .find(|_| {
            let next = node.poll(node.now());
            !turn(node) || node.sleep(next).is_err()
        })
        .unwrap()
}

fn polls_in_a_second(node: &mut SimNode) -> u32 {
    let end = node.now() + SECOND;
    run_loop(node, |node| node.now() < end)
}

/// The time of 50 round trips, and the server's arming doorbells meanwhile.
fn echo(interrupts: bool, idle: usize) -> (Duration, u64) {
    const TRIPS: usize = 50;
    let profile = Profile::for_connections(32).interrupts(interrupts);
    let mut pair = Pair::active(1, Config::for_connections(32).profile(profile));
    let ends = (0..=idle).map(|_| connected(&mut pair, &Options::new(), 0));
    let (mut clients, mut servers): (Vec<_>, Vec<_>) = ends.unzip();
    for _ in 0..TRIPS {
        clients[0]
            .receive(pair.client.buffer(MESSAGE).unwrap())
            .unwrap();
        servers[0]
            .receive(pair.server.buffer(MESSAGE).unwrap())
            .unwrap();
    }
    let end = pair.sim.now() + PROMPT;
    pair.sim.run_both(
        || run_loop(&mut pair.client, |node| node.now() < end),
        || run_loop(&mut pair.server, |node| node.now() < end),
    );
    let (sim, mut served) = (&pair.sim, 0);
    let (began, before) = (sim.now(), pair.server_card.counters().cq_doorbells);
    let ask = || {
        for _ in 0..TRIPS {
            send_the_time(sim, &mut clients[0]);
            while !clients[0]
                .wait(&mut pair.client, LIMIT)
                .unwrap()
                .is_receive()
            {}
        }
        sim.now().since(began)
    };
    let answer = |node: &mut SimNode| {
        for server in &mut servers {
            if server
                .check(node)
                .unwrap()
                .is_some_and(|done| done.is_receive())
            {
                server.send(b"echo").unwrap();
                served += 1;
            }
        }
        served < TRIPS
    };
    let (took, _) = sim.run_both(ask, || run_loop(&mut pair.server, answer));
    (took, pair.server_card.counters().cq_doorbells - before)
}

#[test]
fn the_server_loop_is_as_quick_with_interrupts_and_arms_no_idle_connection_again() {
    let [(polled, none), (alone, few), (among_idle, as_few)] =
        [echo(false, 0), echo(true, 0), echo(true, 20)];
    assert!(
        alone.max(among_idle) < polled * 5 / 4,
        "{alone:?}, {polled:?}"
    );
    assert!(none <= 1 && few > 1 && as_few <= few + 2, "{few}, {as_few}");
}

#[test]
fn an_idle_node_polls_at_most_20_times_a_second_even_with_completions_that_nobody_takes() {
    let mut pair = Pair::new();
    let (mut client, mut server) = connected(&mut pair, &Options::new(), 10);
    // The subnet manager is not polled, so no sweep comes. Keep-alive checks go on.
    let expect_quiet = |node: &mut SimNode| {
        let end = node.now() + 12 * SECOND;
        let polls = run_loop(node, |node| node.now() < end);
        assert!(polls <= 12 * 20, "{polls}");
    };
    expect_quiet(&mut pair.client);
    for _ in 0..10 {
        client.send(b"ignored").unwrap();
    }
    expect_quiet(&mut pair.client);
    assert!(time_to_take(&mut pair.client, &mut client, 10) < PROMPT);
    assert_eq!(std::iter::from_fn(|| server.poll()).count(), 10);
}

#[test]
fn a_blocking_wait_polls_at_most_20_times_a_second() {
    let (mut pair, mut polls) = (Pair::new(), 0);
    pair.run_for(SECOND);
    let count = |_: &mut SimNode| {
        polls += 1;
        Ok(None::<()>)
    };
    pair.client
        .wait_for(2 * SECOND, "nothing", count)
        .unwrap_err();
    assert!(polls <= 40, "{polls}");
}

/// How long a loop that takes one completion at each turn needs for `count`.
fn time_to_take(node: &mut SimNode, connection: &mut Connection, mut count: usize) -> Duration {
    let began = node.now();
    run_loop(node, |node| {
        count -= connection.poll().into_iter().count();
        count > 0 && node.now() < began + LIMIT
    });
    node.now().since(began)
}

#[test]
fn completions_that_have_no_entry_of_their_own_keep_the_loop_awake() {
    let mut pair = Pair::new();
    let (mut client, mut server) = connected(&mut pair, &Options::new(), 40);
    for _ in 0..19 {
        client.post(Request::send(b"quiet").unsignalled()).unwrap();
    }
    client.send(b"last").unwrap();
    assert!(time_to_take(&mut pair.client, &mut client, 20) < PROMPT);
    assert!(time_to_take(&mut pair.server, &mut server, 20) < PROMPT);

    fail_card(&pair.server_card, &mut pair.server);
    assert!(time_to_take(&mut pair.server, &mut server, 20) < PROMPT);
}

#[test]
fn messages_that_wait_in_a_channel_keep_the_loop_awake() {
    let mut pair = Pair::new();
    let open = |node| Channel::open(node, &ChannelOptions::new()).unwrap();
    let (mut client, mut server) = (open(&mut pair.client), open(&mut pair.server));
    let address = pair.address();
    client.connect(&mut pair.client, address).unwrap();
    let request = pair.until(|pair| pair.server.next_request(pair.listener).unwrap());
    server.accept(&mut pair.server, &request).unwrap();
    pair.establish(&client, &server);
    (0..10).for_each(|_| client.send(b"one of ten").unwrap());
    pair.run_for(PROMPT);
    server.poll().unwrap();
    polls_in_a_second(&mut pair.server);

    let (began, mut left) = (pair.sim.now(), 10);
    run_loop(&mut pair.server, |_| {
        left -= server.receive().unwrap().into_iter().count();
        left > 0
    });
    assert!(pair.sim.now().since(began) < PROMPT);
}

#[test]
fn a_call_between_the_poll_and_the_sleep_is_not_slept_on() {
    let mut pair = Pair::new();
    let ends = pair.open(&Options::new());
    let (client, server) = (ends.0.id(), ends.1.id());
    let (address, listener) = (pair.address(), pair.listener);
    pair.run_for(SECOND);
    let (sim, mut has_asked) = (&pair.sim, false);
    let began = sim.now();
    let is_up = |node: &SimNode, end| {
        node.connection_state(end) == Ok(bareverbs::ConnectionState::Connected)
    };
    let ask = |node: &mut SimNode| {
        if !std::mem::replace(&mut has_asked, true) {
            node.connect(client, address, b"").unwrap();
        }
        !is_up(node, client) || sim.now() < began + 20 * PROMPT
    };
    let mut took = LIMIT;
    let accept = |node: &mut SimNode| {
        if let Some(request) = node.next_request(listener).unwrap() {
            node.accept(&request, server, b"").unwrap();
        }
        took = sim.now().since(began);
        !is_up(node, server)
    };
    sim.run_both(
        || run_loop(&mut pair.client, ask),
        || run_loop(&mut pair.server, accept),
    );
    assert!(took < 20 * PROMPT, "{took:?}");
}

#[test]
fn only_the_program_s_own_arming_gives_an_event_and_solicited_stays_solicited() {
    let mut pair = Pair::new();
    let (mut client, mut server) = connected(&mut pair, &Options::new(), 3);
    let expected = Event::Device(bareverbs::driver::Event::Completion(
        server.queues().number(),
    ));
    let mut events_after = |server: &mut Connection, solicited: bool| {
        polls_in_a_second(&mut pair.server);
        server.queues().arm(Wake::Solicited);
        let message = Request::send(b"hello");
        client
            .post(if solicited {
                message.solicited()
            } else {
                message
            })
            .unwrap();
        polls_in_a_second(&mut pair.server);
        server.poll().unwrap();
        std::iter::from_fn(|| pair.server.next_event())
            .filter(|event| *event == expected)
            .count()
    };
    let counts = [true, false, true].map(|solicited| events_after(&mut server, solicited));
    assert_eq!(counts, [1, 0, 1]);
}

#[test]
fn another_thread_ends_a_sleep_with_the_notifier() {
    let sim = Simulation::real_time(1);
    let card = sim.add_card(CardType::ConnectX3);
    let mut node = Node::start(card.platform(), &Config::minimal()).unwrap();
    let is_running =
        |node: &mut SimNode| Ok((node.state() == bareverbs::NodeState::Running).then_some(()));
    node.wait_for(LIMIT, "the card", is_running).unwrap();
    let (notifier, late) = (node.notifier().unwrap().clone(), node.now() + LIMIT);
    while node.arm(late) < late {
        node.poll(node.now());
    }
    let waker = thread::spawn(move || notifier.notify());
    node.sleep(late).unwrap();
    assert!(node.now() < late);
    waker.join().unwrap();
}

#[test]
fn without_interrupts_an_event_loop_is_told_to_come_back_within_a_millisecond() {
    let sim = Simulation::new(1);
    let host = Host::default().without_interrupts();
    let card = sim.add_card_with(sim.next_model(CardType::ConnectX3), host);
    let mut node = Node::start(card.platform(), &Config::minimal()).unwrap();
    node.wait_active(5 * SECOND).unwrap_err();
    assert_eq!(node.state(), bareverbs::NodeState::Running);
    assert!(node.arm(Instant::NEVER) <= sim.now() + Duration::from_millis(1));
}
