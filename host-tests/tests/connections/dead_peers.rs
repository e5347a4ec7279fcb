//! A reliable connection ends soon after its peer has died, and not before.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bareverbs::driver::queue::{SetOptions, SrqOptions};
use bareverbs::{Access, Closed, Config, ConnectionState, Event, Node, Options, Request};
use bareverbs_host_tests::crowd::Crowd;
use bareverbs_sim::wire::Operation;

use crate::pair::{Connection, Pair, closed, events, filled, pattern, small};

const PROMISE: Duration = Duration::from_secs(30);
/// Between two checks.
const INTERVAL: Duration = Duration::from_secs(6);

impl Pair {
    /// Cuts the client's power, and starts it again.
    pub(crate) fn reboot_client(&mut self, config: &Config) {
        self.client_card.reboot();
        self.client = Node::start(self.client_card.platform(), config).unwrap();
    }

    /// Runs only the server, as if the client's program had stopped polling.
    fn run_server(&mut self, time: Duration) {
        let server = &mut self.server;
        _ = self.sim.run_until(time, |now| {
            while server.poll(now) <= now {}
            None::<()>
        });
    }

    /// Counts the requests to write or read, of which an idle connection has only probes.
    fn count_probes(&self) -> Arc<Mutex<usize>> {
        let count = Arc::new(Mutex::new(0));
        let seen = count.clone();
        self.cable.drop_when(move |_, frame| {
            let operation = frame
                .packet()
                .map(|packet| packet.transport.opcode.operation);
            *seen.lock().unwrap() += usize::from(matches!(
                operation,
                Ok(Operation::Write(_) | Operation::Read)
            ));
            false
        });
        count
    }

    fn server_ends_within(&mut self, limit: Duration, connection: &Connection) -> Option<Closed> {
        self.try_until(limit, |pair| closed(&pair.server, connection.id()))
    }
}

#[test]
fn a_minimal_server_that_only_receives_outlives_any_number_of_power_cuts() {
    let mut pair = Pair::active(1, Config::minimal());
    let mut clients: Vec<Connection> = Vec::new();
    for _ in 0..5 {
        let (client, mut server) = pair.open(&Options::new());
        server.receive(pair.server.buffer(64).unwrap()).unwrap();
        pair.join(&client, &server);
        clients.push(server);
        pair.reboot_client(&Config::minimal());
        let forgotten = pair.try_until(PROMISE, |pair| {
            clients.retain_mut(|client| client.check(&pair.server).is_ok());
            clients.is_empty().then_some(())
        });
        assert!(forgotten.is_some());
        pair.activate();
        pair.run_for(Duration::from_millis(10));
    }
}

#[test]
fn it_is_noticed_whatever_the_connection_has_done_although_nobody_polls_it() {
    type Past = fn(&mut Pair, &mut Connection, &mut Connection);
    let pasts: [(Past, Closed); 5] = [
        (|_, _, _| {}, Closed::PeerDead),
        (
            |pair, client, server| {
                for _ in 0..200 {
                    client.receive(pair.client.buffer(8).unwrap()).unwrap();
                    server.send(b"busy").unwrap();
                    pair.completion(server).status().unwrap();
                    pair.returned(client);
                }
            },
            Closed::PeerDead,
        ),
        (
            |pair, client, server| {
                client.receive(pair.client.buffer(8).unwrap()).unwrap();
                server.send(b"unpolled").unwrap();
                pair.returned(client);
            },
            Closed::PeerDead,
        ),
        (
            |pair, client, server| {
                client.receive(pair.client.buffer(8).unwrap()).unwrap();
                server.post(Request::send(b"silent").unsignalled()).unwrap();
                pair.returned(client);
            },
            Closed::PeerDead,
        ),
        (
            |_, _, server| server.send(b"stalled").unwrap(),
            Closed::Broken,
        ),
    ];
    for (past, reason) in pasts {
        for quiet in [0, 1, 5, 7, 20].map(Duration::from_secs) {
            let mut pair = Pair::new();
            let slow = Options::new().rnr_delay(Duration::from_millis(100));
            let (mut client, mut server) = pair.connected(&slow);
            past(&mut pair, &mut client, &mut server);
            // Long enough for the last acknowledgement.
            pair.run_for(quiet + Duration::from_millis(1));
            events(&mut pair.server);
            pair.cable.unplug();
            assert_eq!(pair.server_ends_within(PROMISE, &server), Some(reason));
            assert_eq!(
                events(&mut pair.server),
                [Event::Closed(server.id(), reason)]
            );
        }
    }
}

#[test]
fn a_set_on_another_thread_sees_only_its_receive_come_back() {
    let mut pair = Pair::new();
    let (_client, mut server) = pair.connected(&Options::new());
    server.receive(pair.server.buffer(64).unwrap()).unwrap();
    let (id, over) = (server.id(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let worker = scope.spawn(|| {
            let mut seen = Vec::new();
            while !over.load(Ordering::Acquire) {
                seen.extend(server.poll());
                std::thread::yield_now();
            }
            seen.extend(std::iter::from_fn(|| server.poll()));
            seen
        });
        pair.run_for(3 * INTERVAL);
        pair.cable.unplug();
        let reason = pair.try_until(PROMISE, |pair| closed(&pair.server, id));
        over.store(true, Ordering::Release);
        let seen = worker.join().unwrap();
        assert_eq!(reason, Some(Closed::PeerDead));
        assert!(matches!(&seen[..], [only] if only.is_receive() && only.status().is_err()));
    });
}

#[test]
fn a_live_peer_that_has_stopped_polling_is_checked_and_sees_nothing() {
    let mut pair = Pair::new();
    let (mut client, mut server) = pair.connected(&Options::new());
    client.receive(pair.client.buffer(8).unwrap()).unwrap();
    let probes = pair.count_probes();
    pair.run_server(10 * INTERVAL + Duration::from_secs(1));
    assert_eq!(*probes.lock().unwrap(), 10);
    assert!(client.poll().is_none() && server.poll().is_none());
    assert_eq!(
        pair.server.connection_state(&server),
        Ok(ConnectionState::Connected)
    );
    server.send(b"still up").unwrap();
    assert_eq!(&*pair.returned(&mut client), b"still up");
}

#[test]
fn requests_complete_in_order_across_any_number_of_probes() {
    let mut pair = Pair::new();
    let quick = Some(Duration::from_millis(100));
    // Long entries, so that the probes must keep the ring stamped.
    let options = Options::new()
        .keep_alive(quick)
        .inline(200)
        .send_depth(16)
        .segments(2);
    let (mut client, mut server) = pair.connected(&options);
    let mut ids = 0..;
    for probes in [1, 1, 2, 0, 31, 32, 33, 70] {
        let burst: Vec<u64> = ids.by_ref().take(4).collect();
        // None is polled until the end, and probes come between them all.
        for &id in &burst {
            server.receive(pair.server.buffer(200).unwrap()).unwrap();
            match id % 4 {
                0 => client
                    .post(Request::send(&pattern(200)[..]).id(id).unsignalled())
                    .unwrap(),
                1 => {
                    let parts = [&pattern(200)[..50], &pattern(200)[50..]];
                    let parts = parts.map(|part| filled(&mut pair.client, part));
                    client.post(Request::send(parts).id(id)).unwrap();
                }
                _ => client
                    .post(Request::send(&pattern(200)[..]).id(id))
                    .unwrap(),
            }
            assert!(*pair.returned(&mut server) == pattern(200));
            pair.run_for(probes * Duration::from_millis(20));
        }
        pair.run_for(Duration::from_millis(1));
        let done = std::iter::from_fn(|| client.poll());
        let done: Vec<_> = done
            .map(|done| (done.id(), done.status(), done.buffer().map(|b| b.len())))
            .collect();
        let [a, b, c, d] = burst[..] else {
            unreachable!()
        };
        let expected = [
            (a, None),
            (b, Some(50)),
            (b, Some(150)),
            (c, None),
            (d, None),
        ];
        assert_eq!(done, expected.map(|(id, len)| (id, Ok(()), len)));
    }
    drop((client, server));
    pair.finish();
}

#[test]
fn a_send_that_waits_for_a_receive_outlives_the_checks_whatever_the_card_reports() {
    for (psn, counter) in [(false, false), (true, false), (false, true), (true, true)] {
        let mut pair = Pair::starting(1, [small(), small().subnet_manager(true)], |mut model| {
            model.unknowns.retry_rewinds_psn = psn;
            model.unknowns.retry_rewinds_wqe_counter = counter;
            model
        });
        pair.activate();
        let options = Options::new().keep_alive(Some(Duration::from_millis(100)));
        let (mut client, mut server) =
            pair.connected(&options.rnr_delay(Duration::from_millis(20)));
        client.send(filled(&mut pair.client, b"patient")).unwrap();
        pair.run_for(Duration::from_secs(4));
        pair.client.disconnect(&client, b"").unwrap();
        pair.run_for(Duration::from_secs(1));
        assert!(client.poll().is_none());
        server.receive(pair.server.buffer(7).unwrap()).unwrap();
        assert_eq!(pair.client_closed(&client), Closed::Here);
        assert_eq!(&*pair.returned(&mut server), b"patient");
        assert_eq!(&*pair.returned(&mut client), b"patient");
    }
}

#[test]
fn a_check_leaves_a_full_queue_of_long_sends_whole_although_it_looks_idle() {
    const DEPTH: u8 = 4;
    let mut pair = Pair::starting(1, [small(), small().subnet_manager(true)], |mut model| {
        model.unknowns.retry_rewinds_psn = true;
        model
    });
    pair.activate();
    let options = Options::new().keep_alive(Some(Duration::from_millis(100)));
    let options = options.send_depth(DEPTH.into()).inline(100);
    let (mut client, mut server) = pair.connected(&options.rnr_delay(Duration::from_millis(20)));
    // The second round reuses the WQEs that follow the probes.
    for round in [0, DEPTH] {
        for byte in round..round + DEPTH {
            client.send(&[byte; 100]).unwrap();
        }
        pair.run_for(Duration::from_secs(4));
        for byte in round..round + DEPTH {
            server.receive(pair.server.buffer(100).unwrap()).unwrap();
            assert_eq!(*pair.returned(&mut server), [byte; 100]);
        }
        pair.run_for(Duration::from_secs(1));
        let sent: Vec<_> = std::iter::from_fn(|| Some(client.poll()?.status())).collect();
        assert_eq!(sent, [Ok(()); DEPTH as usize]);
    }
}

#[test]
fn an_option_changes_the_time_or_turns_the_checks_off() {
    let mut pair = Pair::new();
    let time = Duration::from_secs(2);
    let (_a, quick) = pair.connected(&Options::new().keep_alive(Some(time)));
    let (_b, usual) = pair.connected(&Options::new());
    let (_c, never) = pair.connected(&Options::new().keep_alive(None));
    pair.run_for(Duration::from_secs(1));
    pair.cable.unplug();
    assert_eq!(
        pair.server_ends_within(time, &quick),
        Some(Closed::PeerDead)
    );
    assert_eq!(closed(&pair.server, usual.id()), None);
    assert_eq!(
        pair.server_ends_within(PROMISE - time, &usual),
        Some(Closed::PeerDead)
    );
    assert_eq!(pair.server_ends_within(4 * PROMISE, &never), None);
}

#[test]
fn a_peer_that_allows_no_writes_is_not_written_to() {
    for (access, probes) in [(Access::REMOTE_READ, 6), (Access::empty(), 0)] {
        let mut pair = Pair::new();
        let (mut client, mut server) = pair.connected(&Options::new().access(access));
        let seen = pair.count_probes();
        pair.run_for(3 * INTERVAL + Duration::from_secs(1));
        assert_eq!(*seen.lock().unwrap(), probes);
        pair.transfer(&mut client, &mut server, 100);
    }
}

#[test]
fn clients_cut_off_in_mid_message_give_the_shared_receives_back() {
    const LEN: usize = 256 << 10;
    let config = Config::for_connections(24);
    let mut pair = Pair::active(1, config);
    let set = SetOptions::new().qps(24).srqs(1).requests(2048);
    let pending = pair.server.device_mut().create_queue_set(&set).unwrap();
    let mut set = pair.server.wait(pending).unwrap();
    let pd = pair.server.device_mut().create_pd().unwrap();
    let pending = pair
        .server
        .device_mut()
        .create_srq(&mut set, &pd, &SrqOptions::new(16));
    let srq = pair.server.wait(pending.unwrap()).unwrap();
    for _ in 0..16 {
        set.receive_shared(srq, 0, pair.server.buffer(LEN).unwrap())
            .unwrap();
    }
    let mut clients = Vec::new();
    for _ in 0..20 {
        let client = pair.client.open(&Options::new()).unwrap();
        let id = pair
            .server
            .open_on(&mut set, &Options::new().srq(srq))
            .unwrap();
        pair.join(&client, id);
        clients.push(client);
    }
    for client in &mut clients {
        client.send(pair.client.buffer(LEN).unwrap()).unwrap();
    }
    pair.run_for(Duration::from_micros(300));
    pair.cable.unplug();
    assert!(set.poll().is_none());
    let mut back = Vec::new();
    pair.try_until(PROMISE, |_| {
        back.extend(set.poll().and_then(|done| done.into_buffer()));
        None::<()>
    });
    assert_eq!(back.len(), 16);
}

#[test]
fn idle_connections_are_checked_one_by_one() {
    const COUNT: usize = 600;
    let mut crowd = Crowd::new(COUNT);
    crowd.connect();
    let (card, slice) = (crowd.cards[0].clone(), INTERVAL / 60);
    let counts = (0..120).map(|_| {
        let before = card.counters().commands;
        crowd.rest(slice);
        card.counters().commands - before
    });
    let counts: Vec<_> = counts.collect();
    // Ten connections a slice, or eleven as slices run over. Each takes one command, or two at its
    // first turn, and every twentieth slice has two for the subnet manager's sweep.
    assert!(
        counts.iter().all(|count| (9..=24).contains(count)),
        "{counts:?}"
    );
}

#[test]
fn a_short_keep_alive_time_stops_waking_the_node_once_its_connection_has_ended() {
    let mut pair = Pair::new();
    let _lasting = pair.connected(&Options::new());
    let brief = pair.connected(&Options::new().keep_alive(Some(Duration::from_millis(100))));
    pair.run_for(Duration::from_secs(1));
    drop(brief);
    pair.run_for(Duration::from_secs(1));
    let now = pair.sim.now();
    assert_eq!(pair.client.poll(now), now + bareverbs::POLL_INTERVAL);
}

#[test]
fn checks_that_a_gap_in_polling_has_missed_are_not_all_made_up_for() {
    let mut pair = Pair::new();
    let _ends = pair.connected(&Options::new());
    pair.run_for(INTERVAL);
    pair.sim.run_for(50 * INTERVAL);
    let probes = pair.count_probes();
    pair.run_for(INTERVAL / 2);
    let probes = *probes.lock().unwrap();
    assert!((2..=4).contains(&probes), "{probes}");
}
