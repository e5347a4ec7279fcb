//! Every form of address and every option, on every link and in every state of the port: each
//! works, or is refused at once with its cause.

use std::time::Duration;

use bareverbs::{
    Address, Closed, ConnectionState, DeviceError, Error, Gid, Options, PKey, POLL_INTERVAL,
    PortNumber, PortState, Transport,
};

use crate::ip::{INFINIBAND, ROCE_V1, ROCE_V2, at, starting, with_addresses};
use crate::pair::{Pair, SERVICE, port_state, small};

/// A failure that takes a question to the subnet manager is still prompt.
const AT_ONCE: Duration = Duration::from_millis(50);

fn transports() -> [(Transport, Options); 3] {
    [
        (Transport::Rc, Options::new()),
        (Transport::Uc, Options::unreliable()),
        (Transport::Ud, Options::datagram()),
    ]
}

/// Connects to `to`, where the server or the client itself listens and accepts.
#[track_caller]
fn attempt(
    pair: &mut Pair,
    transport: Transport,
    options: &Options,
    to: Address,
) -> Result<(), Error> {
    let client = pair.client.open(options)?;
    pair.client.connect(&client, to, b"")?;
    let plain = transports()
        .into_iter()
        .find(|known| known.0 == transport)
        .unwrap()
        .1;
    let ends = [&mut pair.client, &mut pair.server].map(|node| {
        (
            node.listen_for(to, transport, 1).unwrap(),
            node.open(&plain).unwrap(),
        )
    });
    let outcome = pair.try_until(AT_ONCE, |pair| {
        for (node, (listener, end)) in [&mut pair.client, &mut pair.server].into_iter().zip(&ends) {
            if let Some(request) = node.next_request(*listener).unwrap() {
                node.accept(&request, end, b"").unwrap();
            }
        }
        match pair.client.connection_state(&client).unwrap() {
            ConnectionState::Connected => Some(Ok(())),
            ConnectionState::Closed(why) | ConnectionState::LookupFailed(why) => {
                Some(Err(why.into()))
            }
            _ => None,
        }
    });
    pair.client.stop_listening(ends[0].0).unwrap();
    pair.server.stop_listening(ends[1].0).unwrap();
    drop((client, ends));
    pair.run_for(AT_ONCE);
    outcome.unwrap_or_else(|| panic!("{to} by {transport:?} neither works nor fails"))
}

#[test]
fn every_form_of_address_works_or_is_refused_at_once() {
    for link in [INFINIBAND, ROCE_V1, ROCE_V2] {
        let mut pair = with_addresses(link, |address| address);
        pair.server.stop_listening(pair.listener).unwrap();
        let (own, other) = (
            pair.client.port(PortNumber::One).unwrap().gid,
            pair.server_gid(),
        );
        let gid = |text: &str| Address::gid(text.parse().unwrap(), 1);
        let id = bareverbs::ServiceId::new(SERVICE.get() + 1);
        for (transport, options) in transports() {
            let mut attempt = |to| attempt(&mut pair, transport, &options, to);
            for to in [
                "10.0.0.2",
                "fd00::2",
                "::ffff:10.0.0.2",
                "10.0.0.1",
                "fd00::1",
            ]
            .map(at)
            {
                assert_eq!(attempt(to), Ok(()), "{link:?} {transport:?} {to}");
            }
            for to in [
                Address::gid(other, 1),
                Address::service(other, id),
                Address::gid(own, 1),
            ] {
                assert_eq!(attempt(to), Ok(()), "{link:?} {transport:?} {to}");
            }
            let no_hosts = [
                "0.0.0.0",
                "::",
                "127.0.0.1",
                "::1",
                "224.0.0.1",
                "ff02::1",
                "255.255.255.255",
                "10.0.0.255",
            ];
            for to in no_hosts
                .map(at)
                .into_iter()
                .chain([gid("ff12::1"), Address::service(Gid::UNSPECIFIED, id)])
            {
                assert_eq!(
                    attempt(to),
                    Err(Error::NoHost),
                    "{link:?} {transport:?} {to}"
                );
            }
            for to in [at("192.0.2.1"), at("2001:db8::1"), gid("fec0::1")] {
                let refused = attempt(to);
                assert!(
                    matches!(
                        refused,
                        Err(Error::Closed(Closed::NoRoute(_) | Closed::NoPath(_)))
                    ),
                    "{to}: {refused:?}"
                );
            }
        }
    }
}

#[test]
fn every_option_of_the_fabric_works_or_is_refused_at_once() {
    type Change = fn(Options) -> Options;
    // With what the error says on InfiniBand and on Ethernet, if there is one.
    let cases: [(Change, [Option<&str>; 2]); 9] = [
        (|options| options.partition(PKey::new(0x7fff)), [None; 2]),
        (
            |options| options.partition(PKey::new(1)),
            [Some("not in partition 0x8001"), Some("has VLANs")],
        ),
        (
            |options| options.partition(PKey::new(0x8000)),
            [Some("a partition is 1 to"); 2],
        ),
        (|options| options.dscp(63), [None; 2]),
        (|options| options.dscp(64), [Some("a DSCP is 0 to 63"); 2]),
        (
            |options| options.priority(7),
            [Some("a priority is for Ethernet"), None],
        ),
        (
            |options| options.priority(8),
            [Some("a priority is 0 to 7"); 2],
        ),
        (|options| options.port(PortNumber::Two), [Some("port 2"); 2]),
        (
            |options| options.max_mtu(bareverbs::Mtu::Bytes256),
            [None; 2],
        ),
    ];
    for (layer, link) in [INFINIBAND, ROCE_V2].into_iter().enumerate() {
        let mut pair = with_addresses(link, |address| address);
        pair.server.stop_listening(pair.listener).unwrap();
        for (transport, options) in transports() {
            for (change, causes) in cases {
                for to in [at("10.0.0.2"), Address::gid(pair.server_gid(), 1)] {
                    let outcome = attempt(&mut pair, transport, &change(options.clone()), to);
                    let error = outcome.err().map(|error| error.to_string());
                    let is_right = match (&error, causes[layer]) {
                        (Some(text), Some(cause)) => text.contains(cause),
                        (error, cause) => error.is_none() && cause.is_none(),
                    };
                    assert!(
                        is_right,
                        "{link:?} {transport:?} {to}: {error:?}, not {:?}",
                        causes[layer]
                    );
                }
            }
        }
    }
}

#[test]
fn a_port_that_is_not_active_refuses_every_address_with_its_state() {
    let unmanaged = Pair::starting(1, [small(); 2], |model| model);
    let unplugged = [INFINIBAND, ROCE_V2].map(starting).map(|pair| {
        pair.cable.unplug();
        (pair, PortState::NoLink)
    });
    for (mut pair, state) in unplugged
        .into_iter()
        .chain([(unmanaged, PortState::NoManager)])
    {
        let early = pair.client.open(&Options::new()).err();
        assert_eq!(early, Some(DeviceError::NotRunning.into()));
        pair.until_true(|pair| port_state(&pair.client) == Some(state));
        let gid = pair.server_card.gid(1).into();
        for (transport, options) in transports() {
            for to in [
                at("10.0.0.2"),
                Address::gid(gid, 1),
                Address::service(gid, SERVICE),
            ] {
                let port = PortNumber::One;
                assert_eq!(
                    attempt(&mut pair, transport, &options, to),
                    Err(Error::PortNotActive { port, state })
                );
                pair.run_for(AT_ONCE);
            }
        }
    }
}

#[test]
fn listening_on_an_address_that_no_port_can_have_is_refused() {
    let mut pair = starting(INFINIBAND);
    for host in ["127.0.0.1", "::1", "224.0.0.1", "255.255.255.255"] {
        let refused = pair.server.listen(at(host)).unwrap_err();
        assert!(
            refused.to_string().contains("no port can have"),
            "{refused}"
        );
    }
}

#[test]
fn an_idle_node_asks_to_be_polled_in_time_for_its_subnet_manager() {
    let mut pair = Pair::new();
    pair.run_for(Duration::from_secs(1));
    for _ in 0..20 {
        let now = pair.sim.now();
        assert!(pair.client.poll(now) <= now + POLL_INTERVAL);
        pair.run_for(Duration::from_millis(70));
    }
}
