use super::*;
use crate::wire::cm::Req;

const BY_GID: Service = Service::Gid {
    space: PortSpace::Ib,
    port: 7174,
};

fn by_ip(address: &str) -> Service {
    Service::Ip {
        space: PortSpace::Tcp,
        address: address.parse().unwrap(),
    }
}

/// The peer's address and the data that a listener on `listen` gets from a request to `connect`.
fn arrival(
    listen: &Service,
    connect: &Service,
    private_data: &[u8],
) -> Result<(Option<core::net::SocketAddr>, Vec<u8>), RejectReason> {
    let mut pair = Pair::listening(listen, Transport::Rc, 1, 1);
    pair.start(connect, &offer(1), private_data);
    pair.client_sends(&[REQ]);
    match pair.server.take_request(pair.listener) {
        Some(id) => Ok((
            pair.server
                .request(id)
                .unwrap()
                .ip_header
                .and_then(source_of),
            pair.server.private_data(id, Stage::Opening).to_vec(),
        )),
        None => Err(rejection(&pair.server_loses(&[REJ]))),
    }
}

#[test]
fn the_ip_header_is_added_and_stripped() {
    for (address, source) in [("10.0.0.2:7174", "10.0.0.1"), ("[fd00::2]:7174", "fd00::1")] {
        let (given, data) = arrival(&by_ip("[::]:7174"), &by_ip(address), &pattern(56)).unwrap();
        assert_eq!(data, pattern(56));
        assert_eq!(given.map(|given| given.ip()), source.parse().ok());
    }
    let (message, length, limit) = (CmMessage::IpRequest, 57, 56);
    assert_eq!(
        by_ip("10.0.0.2:1").check(Transport::Rc, &[0; 57]),
        Err(Error::PrivateDataTooLong {
            message,
            length,
            limit
        })
    );
    assert_eq!(
        [180, 181].map(|length| by_ip("10.0.0.2:1")
            .check(Transport::Ud, &pattern(length))
            .is_ok()),
        [true, false]
    );
}

#[test]
fn a_request_by_ip_is_laid_out_as_linux_reads_it() {
    let mut pair = Pair::new();
    pair.start(&by_ip("10.0.0.2:7174"), &offer(1), b"hi");
    let req = *pair.client_loses(&[REQ])[0].body::<Req>();
    assert_eq!(req.service_id, 0x0106_1c06);
    let mut expected = [0; 92];
    expected[1] = 0x40;
    expected[2..4].copy_from_slice(&req.private_data[2..4]);
    expected[16..20].copy_from_slice(&[10, 0, 0, 1]);
    expected[32..38].copy_from_slice(&[10, 0, 0, 2, b'h', b'i']);
    assert_eq!(req.private_data, expected);
}

#[test]
fn a_request_by_ip_needs_a_source_of_the_same_version() {
    let mut cm = boot(CLIENT_LID, 1, 1);
    let id = cm.open(&by_ip("10.0.0.2:1"), &offer(1), &[]).unwrap();
    for source in [None, "fd00::1".parse().ok()] {
        assert_eq!(
            cm.start(Instant::ZERO, id, &path(), source),
            Err(Error::NoSourceAddress)
        );
    }
}

#[test]
fn by_gid_only_what_linux_leaves_alone_is_sent() {
    for (first, second) in
        (0..=u8::MAX).flat_map(|first| (0..=u8::MAX).map(move |second| (first, second)))
    {
        let linux_keeps_it = first == 0 && second >> 4 != 4 && second >> 4 != 6;
        assert_eq!(
            BY_GID.check(Transport::Rc, &[first, second]).is_ok(),
            linux_keeps_it
        );
    }
    assert_eq!(
        BY_GID.check(Transport::Rc, b"WHAZ UP SERVER?"),
        Err(Error::LooksLikeIpHeader)
    );
    assert_eq!(
        BY_GID.check(Transport::Ud, &[1]),
        Err(Error::FirstByteNotZero)
    );
    let data = [&[0], &pattern(91)[..]].concat();
    assert_eq!(arrival(&BY_GID, &BY_GID, &data).unwrap().1, data);
}

#[test]
fn the_listener_and_not_the_payload_decides_how_a_request_is_read() {
    let whole = arrival(&BY_GID, &Service::Id(BY_GID.id()), b"WHAZ UP SERVER?")
        .unwrap()
        .1;
    assert_eq!(whole, [&b"WHAZ UP SERVER?"[..], &[0; 77]].concat());

    let ip = by_ip("10.0.0.2:7174");
    let (given, data) = arrival(&Service::Id(ip.id()), &ip, b"x").unwrap();
    assert_eq!(
        (given, data.len(), data[1], data[36]),
        (None, 92, 0x40, b'x')
    );
    assert_eq!(
        arrival(&ip, &Service::Id(ip.id()), b"no header"),
        Err(RejectReason::NO_LISTENER)
    );
}

#[test]
fn a_listener_takes_only_its_own_address_port_space_and_transport() {
    let other_space = Service::Ip {
        space: PortSpace::Ib,
        address: "10.0.0.2:1".parse().unwrap(),
    };
    for stranger in [by_ip("10.0.0.3:1"), by_ip("10.0.0.2:2"), other_space] {
        assert_eq!(
            arrival(&by_ip("10.0.0.2:1"), &stranger, &[]),
            Err(RejectReason::NO_LISTENER)
        );
    }
    assert_eq!(
        arrival(&by_ip("0.0.0.0:1"), &by_ip("[fd00::2]:1"), &[]),
        Err(RejectReason::NO_LISTENER)
    );

    let mut pair = Pair::new();
    pair.start(
        &SERVICE,
        &Offer {
            transport: Transport::Uc,
            ..offer(1)
        },
        &[],
    );
    pair.client_sends(&[REQ]);
    assert_eq!(
        rejection(&pair.server_loses(&[REJ])),
        RejectReason::INVALID_TRANSPORT
    );
}

#[test]
fn listeners_share_a_port_only_at_different_addresses() {
    let mut pair = Pair::listening(&by_ip("10.0.0.2:1"), Transport::Rc, 1, 2);
    for clash in [
        by_ip("10.0.0.2:1"),
        by_ip("0.0.0.0:1"),
        by_ip("[::]:1"),
        Service::Id(by_ip("10.0.0.9:1").id()),
    ] {
        assert_eq!(
            pair.server.listen(&clash, Transport::Rc, 1),
            Err(Error::AddressInUse)
        );
    }
    let second = pair
        .server
        .listen(&by_ip("10.0.0.3:1"), Transport::Rc, 1)
        .unwrap();
    pair.start(&by_ip("10.0.0.3:1"), &offer(1), &[]);
    pair.client_sends(&[REQ]);
    assert_eq!(
        [pair.listener, second].map(|id| pair.server.waiting_transport(id).is_some()),
        [false, true]
    );

    pair.server.stop_listening(pair.now, second);
    assert_eq!(
        rejection(&pair.server_loses(&[REJ])),
        RejectReason::NO_LISTENER
    );
    assert!(
        pair.server
            .listen(&by_ip("10.0.0.3:1"), Transport::Rc, 1)
            .is_ok()
    );
}

#[test]
fn a_full_backlog_is_silent_and_the_rest_are_served_in_order() {
    let mut pair = Pair::listening(&SERVICE, Transport::Rc, 2, 8);
    for qpn in 1..=3 {
        pair.start(&SERVICE, &offer(qpn), &[]);
    }
    pair.client_sends(&[REQ; 3]);
    pair.server_sends(&[]);
    for qpn in 1..=2 {
        let id = pair.server.take_request(pair.listener).unwrap();
        assert_eq!(pair.server.request(id).unwrap().terms.remote_qpn.get(), qpn);
    }
    assert!(pair.server.waiting_transport(pair.listener).is_none());
}
