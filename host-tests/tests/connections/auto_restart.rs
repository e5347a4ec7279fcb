//! A node that restarts its card by itself.

use std::net::IpAddr;
use std::time::Duration;

use bareverbs::driver::ResourceKind;
use bareverbs::{
    Channel, ChannelOptions, Closed, Config, DeviceError, Error, Event, NodeState, Options,
    PortNumber,
};
use bareverbs_sim::Fault;

use crate::pair::*;

fn recovering_pair() -> Pair {
    Pair::active(1, Config::minimal().auto_restart(true))
}

fn cause(pair: &mut Pair) -> DeviceError {
    pair.until(|pair| match pair.server.state() {
        NodeState::Recovering(cause) => Some(cause),
        _ => None,
    })
}

#[test]
fn the_program_only_has_to_connect_again_and_nothing_is_left_of_the_old_connection() {
    let mut pair = recovering_pair();
    let domains = |pair: &Pair| pair.server.device().usage(ResourceKind::ProtectionDomain);
    let before = domains(&pair);
    for fault in [Fault::FatalError, Fault::Reset] {
        let (client, mut server) = pair.connected(&Options::new());
        server.receive(pair.server.buffer(100).unwrap()).unwrap();
        events(&mut pair.server);
        pair.server_card.inject(fault);
        let cause = cause(&mut pair);
        assert!(pair.completion(&mut server).into_buffer().is_some());
        pair.activate();
        assert_eq!(
            events(&mut pair.server),
            [Event::Closed(server.id(), Closed::Device(cause))]
        );
        drop((client, server));
        pair.run_for(Duration::from_millis(10));
        assert_eq!(domains(&pair), before);
    }
    let (mut client, mut server) = pair.connected(&Options::new());
    pair.transfer(&mut client, &mut server, 100);
    drop((client, server));
    pair.finish();
}

#[test]
fn the_groups_of_endpoints_that_went_with_the_card_are_left() {
    let mut pair = recovering_pair();
    // A port has room for twelve.
    for groups in [1..9u8, 9..17] {
        let endpoint = pair.server.open(&Options::datagram()).unwrap();
        for group in groups.map(|last| IpAddr::from([239, 0, 0, last])) {
            let joining = pair.until(|pair| {
                Some(pair.server.join_multicast(&endpoint, group))
                    .filter(|joined| !joined.as_ref().is_err_and(Error::is_busy))
            });
            pair.server.wait(joining.unwrap()).unwrap();
        }
        pair.server_card.inject(Fault::FatalError);
        cause(&mut pair);
        pair.activate();
    }
}

#[test]
fn a_card_that_stays_away_is_named_and_waited_for() {
    let mut pair = recovering_pair();
    pair.server_card.inject(Fault::Vanish);
    assert_eq!(cause(&mut pair), DeviceError::Vanished);
    let (start, limit) = (pair.sim.now(), Duration::from_secs(5));
    let waited = pair.server.wait_active(limit);
    assert_eq!(waited, Err(Error::Device(DeviceError::Vanished)));
    assert!(pair.sim.now().since(start) >= limit);
    pair.server_card.clear_faults();
    pair.activate();
    pair.finish();
}

#[test]
fn a_shutdown_ends_the_recovery_and_a_restart_resumes_it() {
    let mut pair = recovering_pair();
    pair.server_card.inject(Fault::FatalError);
    let first = cause(&mut pair);
    assert_eq!(pair.server.shutdown(), Err(first.into()));
    pair.run_for(Duration::from_secs(5));
    assert_eq!(pair.server.state(), NodeState::Failed(first));

    pair.server_card.inject(Fault::Vanish);
    pair.server.restart().unwrap();
    assert_eq!(cause(&mut pair), DeviceError::Vanished);
    pair.server_card.clear_faults();
    pair.activate();
}

#[test]
fn results_that_nobody_collects_do_not_hold_a_restart_up() {
    let config = Config::minimal().auto_restart(true);
    let configs = [config, config.subnet_manager(true)];
    let mut pair = Pair::starting(1, configs, |model| model.with_two_ports());
    pair.activate();
    let device = pair.server.device_mut();
    let results: Vec<_> =
        std::iter::from_fn(|| device.port_traffic(PortNumber::One).ok()).collect();
    assert!(results.len() > 10);
    pair.server_card.inject(Fault::FatalError);
    cause(&mut pair);
    pair.activate();
    for result in results {
        assert_eq!(
            pair.server.device_mut().wait(result).err(),
            Some(DeviceError::Stale)
        );
    }
}

#[test]
fn a_channel_that_went_with_the_card_names_the_card() {
    let mut pair = recovering_pair();
    let (options, address) = (ChannelOptions::new(), pair.address());
    let client = Channel::open(&mut pair.client, &options).unwrap();
    let mut server = Channel::open(&mut pair.server, &options).unwrap();
    client.connect(&mut pair.client, address).unwrap();
    let request = pair.until(|pair| pair.server.next_request(pair.listener).unwrap());
    server.accept(&mut pair.server, &request).unwrap();
    pair.establish(&client, &server);
    pair.server_card.inject(Fault::FatalError);
    let cause = cause(&mut pair);
    pair.activate();
    assert_eq!(
        server.is_ready(&pair.server),
        Err(Closed::Device(cause).into())
    );
}
