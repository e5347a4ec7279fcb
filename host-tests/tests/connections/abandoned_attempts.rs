//! Attempts that the program gives up must not hold up later ones.

use std::time::Duration;

use bareverbs::{Config, Options, PortNumber};

use crate::ip::{addresses, at};
use crate::pair::{Pair, small};

/// More than the table of neighbours holds.
const SILENT_HOSTS: usize = 12;

#[test]
fn a_live_peer_is_reached_after_many_attempts_at_silent_ones_were_dropped() {
    reach_after_silent_hosts(small(), Duration::from_secs(60));
}

#[test]
fn a_node_for_one_connection_does_not_wait_out_the_attempt_that_it_dropped() {
    reach_after_silent_hosts(Config::for_connections(1), Duration::from_secs(2));
}

fn reach_after_silent_hosts(config: Config, patience: Duration) {
    let mut pair = Pair::active(1, config);
    pair.client.add_address(addresses(1)[0]).unwrap();
    pair.server.add_address(addresses(2)[0]).unwrap();
    let listener = pair.server.listen(at("::")).unwrap();
    pair.until_true(|pair| {
        [&pair.client, &pair.server].map(|node| node.ip_ready(PortNumber::One)) == [Ok(true); 2]
    });
    for host in 100..100 + SILENT_HOSTS {
        let attempt = pair.client.open(&Options::new()).unwrap();
        let to = at(&format!("10.0.0.{host}"));
        pair.client.connect(&attempt, to, b"").unwrap();
        pair.run_for(Duration::from_millis(50));
        drop(attempt);
        pair.run_for(Duration::from_millis(10));
    }

    let client = pair.client.open(&Options::new()).unwrap();
    pair.client.connect(&client, at("10.0.0.2"), b"").unwrap();
    let request = pair.try_until(patience, |pair| pair.server.next_request(listener).unwrap());
    assert!(
        request.is_some(),
        "{:?}",
        pair.client.connection_state(&client)
    );
}
