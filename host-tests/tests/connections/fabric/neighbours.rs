//! Finding a host among many that are silent, behind a switch that blocks, or after it has moved.

use std::time::Duration;

use bareverbs::{Address, Closed, Config, Gid, IpError, Options, PortNumber};

use super::site::Site;
use crate::ip::{
    INFINIBAND, ROCE_V2, addresses, at, ip, starting, starting_with, talk_with, wait_for_ip,
    with_addresses,
};
use crate::pair::{Pair, SERVICE};
use crate::wiretap::{FROM_SERVER, announcement};

const PLAIN: fn() -> [Options; 2] = || [Options::new(), Options::new()];

fn give_addresses(pair: &mut Pair) {
    pair.client.add_address(addresses(1)[0]).unwrap();
    pair.server.add_address(addresses(2)[0]).unwrap();
    pair.listener = pair.server.listen(at("::")).unwrap();
    wait_for_ip(pair);
}

#[test]
fn a_neighbour_is_asked_for_until_a_spanning_tree_port_forwards() {
    let mut pair = starting(ROCE_V2);
    pair.cable.drop_when(|_, _| true);
    give_addresses(&mut pair);
    let client = pair.client.open(&Options::new()).unwrap();
    pair.client.connect(&client, at("10.0.0.2"), b"").unwrap();
    pair.run_for(Duration::from_secs(30));
    pair.cable.drop_when(|_, _| false);
    let request = pair.try_until(Duration::from_secs(1), |pair| {
        pair.server.next_request(pair.listener).unwrap()
    });
    assert!(
        request.is_some(),
        "{:?}",
        pair.client.connection_state(&client)
    );
}

#[test]
fn a_silent_host_is_given_up_after_ten_seconds_or_on_a_silent_link_35() {
    for (is_blocked, seconds) in [(false, 10), (true, 35)] {
        let mut pair = starting(ROCE_V2);
        pair.cable.drop_when(move |_, _| is_blocked);
        give_addresses(&mut pair);
        let (client, start) = (pair.client.open(&Options::new()).unwrap(), pair.sim.now());
        pair.client.connect(&client, at("10.0.0.9"), b"").unwrap();
        assert_eq!(
            pair.client_closed(&client),
            Closed::Ip(IpError::NoNeighbour(ip("10.0.0.9")))
        );
        assert_eq!(
            pair.sim.now().since(start).as_secs_f32().round(),
            seconds as f32
        );
    }
}

#[test]
fn a_hundred_silent_hosts_do_not_hold_up_a_live_one() {
    for link in [INFINIBAND, ROCE_V2] {
        let mut pair = starting_with(link, 104);
        give_addresses(&mut pair);
        let silent = (100..200).map(|host| {
            let attempt = pair.until(|pair| pair.client.open(&Options::new()).ok());
            pair.client
                .connect(&attempt, at(&format!("10.0.0.{host}")), b"")
                .unwrap();
            attempt
        });
        let (silent, start) = (Vec::from_iter(silent), pair.sim.now());
        talk_with(&mut pair, "10.0.0.2", &PLAIN());
        assert!(pair.sim.now().since(start) < Duration::from_millis(50));
        // None has crowded another out, which would start its time anew.
        pair.run_for(Duration::from_secs(11));
        assert!(
            silent
                .iter()
                .all(|it| crate::pair::closed(&pair.client, it.id()).is_some())
        );
    }
}

#[test]
fn path_queries_that_get_no_answer_do_not_hold_up_another() {
    let mut site = Site::with(Config::for_connections(128), [&[0xffff]; 2], 0);
    site.is_silent = true;
    let unanswered = (1..120).map(|host| {
        let attempt = site.until(|pair| pair.client.open(&Options::new()).ok());
        let gid: Gid = format!("fe80::{host}").parse().unwrap();
        site.pair
            .client
            .connect(&attempt, Address::service(gid, SERVICE), b"")
            .unwrap();
        attempt
    });
    let _unanswered = Vec::from_iter(unanswered);
    // They now wait for seconds between their tries.
    site.run_for(Duration::from_secs(4));
    let start = site.pair.sim.now();
    site.is_silent = false;
    site.talk_by_gid(&Options::new()).unwrap();
    assert!(site.pair.sim.now().since(start) < Duration::from_millis(50));
}

#[test]
fn a_neighbour_that_led_nowhere_is_asked_for_again() {
    let mut pair = with_addresses(ROCE_V2, |address| address);
    talk_with(&mut pair, "10.0.0.2", &PLAIN());
    pair.run_for(Duration::from_secs(1));
    // The client takes the address for that of a card which is gone.
    pair.cable.inject(
        FROM_SERVER,
        announcement([2, 0, 0, 0, 0, 9], [10, 0, 0, 2].into()),
    );
    pair.run_for(Duration::from_millis(1));
    let attempt = pair.client.open(&Options::new().setup_retries(1)).unwrap();
    pair.client.connect(&attempt, at("10.0.0.2"), b"").unwrap();
    assert!(matches!(pair.client_closed(&attempt), Closed::NoAnswer(_)));
    talk_with(&mut pair, "10.0.0.2", &PLAIN());
    assert_eq!(pair.client.ip_ready(PortNumber::One), Ok(true));
}
