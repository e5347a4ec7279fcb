//! What a program can do to a node through its device.

use bareverbs::{Closed, DeviceError, NodeState, Options};

use crate::pair::*;

#[test]
fn a_card_restarted_behind_the_node_s_back_fails_the_node_until_it_is_restarted() {
    let mut pair = Pair::new();
    let (client, _server) = pair.connected(&Options::new());
    let device = pair.client.device_mut();
    device.shutdown().unwrap();
    device.restart().unwrap();
    device.wait_until_running().unwrap();

    let stale = DeviceError::Stale;
    pair.until_true(|pair| pair.client.state() == NodeState::Failed(stale));
    assert_eq!(pair.client_closed(&client), Closed::Device(stale));
    drop(client);
    pair.client.restart().unwrap();
    pair.until_true(|pair| pair.client.active_port().is_some());
}
