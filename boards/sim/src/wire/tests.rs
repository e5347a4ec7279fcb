use std::net::Ipv4Addr;

use super::*;

fn routes() -> [Route; 5] {
    let local = LocalRoute {
        lane: 1,
        service_level: 2,
        destination: 3,
        source: 4,
    };
    let mac = MacRoute {
        destination: [2; 6],
        source: [4; 6],
        vlan_tag: None,
    };
    let global = GlobalRoute {
        traffic_class: 5,
        flow_label: 6,
        hop_limit: 7,
        source: [8; 16],
        destination: [9; 16],
    };
    let gid = |host| Ipv4Addr::new(192, 0, 2, host).to_ipv6_mapped().octets();
    let ipv4 = GlobalRoute {
        flow_label: 0,
        source: gid(1),
        destination: gid(2),
        ..global
    };
    let udp = UdpRoute {
        source_port: 0xc001,
        destination_port: ROCE_V2_PORT,
    };
    [
        Route::InfiniBand(local, None),
        Route::InfiniBand(local, Some(global)),
        Route::RoceV1(mac, global),
        Route::RoceV2(
            MacRoute {
                vlan_tag: Some(0x2005),
                ..mac
            },
            ipv4,
            udp,
        ),
        Route::RoceV2(mac, global, udp),
    ]
}

#[test]
fn every_opcode_survives_every_route() {
    let opcodes: Vec<_> = (0..=u8::MAX).filter_map(Opcode::from_byte).collect();
    assert_eq!(opcodes.len(), 23 + 12 + 2 + 1 + 23);
    for route in routes() {
        for (length, &opcode) in opcodes.iter().enumerate() {
            let transport = Transport {
                opcode,
                destination_qp: 0x12_3456,
                psn: 0xff_fffe,
                ..Transport::default()
            };
            let payload = vec![0xa5; length];
            let frame = Frame::build(&route, &transport, &payload);
            let packet = frame.packet().unwrap();
            assert_eq!(
                (packet.route, packet.transport, packet.payload),
                (route, transport, &payload[..])
            );
        }
    }
}

#[test]
fn a_flipped_bit_never_changes_the_transport_unnoticed() {
    let opcode = Opcode {
        service: Service::ReliableConnection,
        operation: Operation::Write(Position::Only),
    };
    let transport = Transport {
        opcode,
        address: 0x1000,
        remote_key: 7,
        length: 5,
        ..Transport::default()
    };
    for route in routes() {
        let frame = Frame::build(&route, &transport, b"hello");
        for bit in 0..frame.bytes.len() * 8 {
            let mut damaged = frame.clone();
            damaged.bytes[bit / 8] ^= 1 << (bit % 8);
            if let Ok(packet) = damaged.packet() {
                assert_eq!(
                    (packet.transport, packet.payload),
                    (transport, &b"hello"[..])
                );
            }
        }
    }
}

#[test]
fn a_truncated_packet_is_refused() {
    for route in routes() {
        let frame = Frame::build(&route, &Transport::default(), &[]);
        for length in 0..frame.bytes.len() {
            assert!(Packet::parse(frame.layer, &frame.bytes[..length]).is_err());
        }
    }
}

#[test]
fn a_congestion_notification_has_the_form_of_annex_17() {
    const BTH_AT: usize = 14 + 4 + 20 + 8;
    let transport = Transport {
        partition_key: 0xffff,
        destination_qp: 0x12_3456,
        psn: 77,
        ..Transport::default()
    };
    let frame = Frame::build(&routes()[3], &transport, &[]);
    let notification = frame.packet().unwrap().congestion_notification();
    let (bth, rest) = notification.bytes[BTH_AT..].split_at(12);
    assert_eq!(
        bth,
        [0x81, 0, 0xff, 0xff, 0x40, 0x12, 0x34, 0x56, 0, 0, 0, 0]
    );
    assert_eq!(rest[..rest.len() - ICRC_BYTES], [0; 16]);
}
