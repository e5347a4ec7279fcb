//! Connections on threads that have no node.

use std::time::Duration;

use bareverbs::driver::ResourceKind;
use bareverbs::{Channel, ChannelOptions, Closed, Config, Error, Options, Profile, Received};

use super::{PROMPT, beside_node, connected, delay, send_the_time};
use crate::pair::{LIMIT, Pair};

fn with_vectors(count: u32) -> Pair {
    Pair::active(
        1,
        Config::minimal().profile(Profile::minimal().interrupt_vectors(count)),
    )
}

#[test]
fn a_set_with_its_own_interrupt_is_woken_while_its_node_is_not_polled() {
    // More events than its EQ has entries.
    const MESSAGES: usize = 300;
    let mut pair = with_vectors(2);
    let own = Options::new().own_interrupt(true);
    let (_, mut bystander) = connected(&mut pair, &own, 0);
    let (mut client, mut server) = connected(&mut pair, &own, 1);
    let node = pair.server.notifier().unwrap();
    node.clear();
    assert!(bystander.arm_notifier().unwrap());
    for _ in 0..MESSAGES {
        send_the_time(&pair.sim, &mut client);
        server.sleep(LIMIT).unwrap();
        let message = server.poll().unwrap();
        assert!(delay(&pair.sim, &message) < PROMPT);
        server.receive(message.into_buffer().unwrap()).unwrap();
    }
    assert!(!node.clear() && !bystander.notifier().unwrap().clear());
}

#[test]
fn vectors_run_out_with_a_clear_error_and_come_back() {
    let own = Options::new().own_interrupt(true);
    let refusal = with_vectors(0).server.open(&own).unwrap_err();
    assert!(refusal.to_string().contains("`Profile::interrupt_vectors`"));

    let mut pair = with_vectors(1);
    for _ in 0..2 {
        let (mut client, mut server) = connected(&mut pair, &own, 1);
        let refusal = pair.server.open(&own).unwrap_err();
        assert!(refusal.to_string().contains("out of interrupt vectors"));
        send_the_time(&pair.sim, &mut client);
        server.sleep(LIMIT).unwrap();
        assert!(delay(&pair.sim, &server.poll().unwrap()) < PROMPT);
        drop((client, server));
        pair.until_true(|pair| {
            pair.server
                .device()
                .usage(ResourceKind::InterruptVector)
                .used
                == 0
        });
    }
    // A shutdown takes the EQ of a set that outlives it.
    let mut outliving = pair.server.open(&own).unwrap();
    pair.run_for(20 * PROMPT);
    pair.server.shutdown().unwrap();
    outliving.sleep(PROMPT).unwrap();
}

#[test]
fn one_notifier_serves_several_connections() {
    let mut pair = Pair::new();
    let (mut clients, mut servers): (Vec<_>, Vec<_>) = (0..3)
        .map(|_| connected(&mut pair, &Options::new(), 1))
        .unzip();
    let notifier = pair.server.notifier().unwrap().another().unwrap();
    for server in &mut servers {
        server.queues().set_notifier(notifier.clone()).unwrap();
        server.queues().set_notifier(notifier.clone()).unwrap_err();
    }
    let sim = &pair.sim;
    let send = || {
        for client in &mut clients {
            sim.run_for(2 * PROMPT);
            send_the_time(sim, client);
        }
    };
    let receive = || {
        let mut left = servers.len();
        while left > 0 {
            if servers
                .iter_mut()
                .all(|server| server.arm_notifier().unwrap())
            {
                notifier.wait(notifier.now() + LIMIT);
            }
            for message in servers.iter_mut().filter_map(|server| server.poll()) {
                assert!(delay(sim, &message) < PROMPT);
                left -= 1;
            }
        }
    };
    beside_node(sim, &mut pair.server, send, receive);
}

#[test]
fn a_worker_that_spins_does_not_keep_the_node_awake() {
    const MESSAGES: u32 = 300;
    let mut pair = Pair::new();
    let (mut client, mut server) = connected(&mut pair, &Options::new(), 4);
    let sim = &pair.sim;
    let send = || {
        for _ in 0..MESSAGES {
            sim.run_for(Duration::from_micros(20));
            send_the_time(sim, &mut client);
        }
    };
    let spin = || {
        for _ in 0..MESSAGES {
            let message = sim.run_until(LIMIT, |_| server.poll()).unwrap();
            server.receive(message.into_buffer().unwrap()).unwrap();
        }
    };
    let polls = beside_node(sim, &mut pair.server, send, spin);
    assert!(polls < MESSAGES / 5, "{polls}");
}

#[test]
fn a_channel_sleeps_on_a_worker_from_before_it_is_up_until_its_end() {
    const MESSAGES: u8 = 20;
    let mut pair = Pair::new();
    let open = |node| Channel::open(node, &ChannelOptions::new().window(1)).unwrap();
    let (mut client, mut server) = (open(&mut pair.client), open(&mut pair.server));
    let address = pair.address();
    client.connect(&mut pair.client, address).unwrap();
    let request = pair.until(|pair| pair.server.next_request(pair.listener).unwrap());
    server.accept(&mut pair.server, &request).unwrap();
    let (sim, peer) = (&pair.sim, &mut pair.client);
    let began = sim.now();
    let receive = || {
        for number in 0..MESSAGES {
            let received = client.wait_receive(peer, LIMIT).unwrap();
            assert!(matches!(received, Received::Message(&[seen]) if seen == number));
        }
        peer.disconnect(&client, b"").unwrap();
        peer.wait_closed(&client, LIMIT).unwrap();
    };
    let send = || {
        for number in 0..MESSAGES {
            while server.send(&[number]).is_err() {
                server.sleep(LIMIT).unwrap();
            }
        }
        while server.poll().is_ok() {
            server.sleep(LIMIT).unwrap();
        }
        assert_eq!(server.poll(), Err(Error::Closed(Closed::ByPeer)));
        assert!(sim.now().since(began) < 40 * PROMPT);
    };
    beside_node(sim, &mut pair.server, receive, send);
}
