//! UC, UD and the special QPs.

use bareverbs_sim::{Faults, Opcode};

use crate::rig::*;
use crate::verbs::*;

const VL15: u32 = 1 << 17;

#[test]
fn uc_loses_whole_messages_and_never_splices_two() {
    let (mut a, mut b, cable) = End::connected(UC);
    a.set_faults(cable, Faults::none().loss(0.2));
    let mut delivered = 0;
    b.receive_at(0, 3000);
    for round in 1..=100 {
        a.poke(a.memory, &[round; 3000]);
        assert_eq!(a.run(SEND, &[a.local(0, 3000)]), Ok(()));
        if let Some(cqe) = b.poll() {
            assert_eq!(
                (cqe.unwrap().get(20, 4), b.contents(0, 3000)),
                (3000, vec![round; 3000])
            );
            b.receive_at(0, 3000);
            delivered += 1;
        }
    }
    assert!((25..75).contains(&delivered), "{delivered}");
}

#[test]
fn a_datagram_lands_after_the_grh_slot_and_names_its_sender() {
    let (mut a, mut b, _) = End::connected(UD);
    b.receive_at(0, 100);
    assert_eq!(
        a.run(SEND, &[datagram(2, QP, QUEUE_KEY).0, inline(b"hello")]),
        Ok(())
    );
    let cqe = b.only().unwrap();
    assert_eq!(
        (cqe.get(8, 4), cqe.get(14, 2), cqe.get(20, 4)),
        (QP.into(), 1, 45)
    );
    assert_eq!(b.contents(40, 5), b"hello");
}

#[test]
fn a_datagram_needs_the_right_queue_key_or_the_senders_own() {
    let (mut a, mut b, _) = End::connected(UD);
    b.receive_at(0, 100);
    for (key, arrivals) in [(QUEUE_KEY + 1, 0), (1 << 31, 1)] {
        assert_eq!(a.run(SEND, &[datagram(2, QP, key).0]), Ok(()));
        assert_eq!(b.completions().len(), arrivals);
    }
}

#[test]
fn a_failed_datagram_stops_only_the_send_queue() {
    let (mut a, mut b, _) = End::connected(UD);
    assert_eq!(
        a.run(SEND, &[datagram(2, QP, QUEUE_KEY).0, a.local(0, 1025)]),
        Err(0x01)
    );
    a.receive_at(0, 100);
    assert_eq!(b.run(SEND, &[datagram(1, QP, QUEUE_KEY).0]), Ok(()));
    assert_eq!((a.outcomes(), a.state()), (vec![Ok(())], 4));
    a.modify(Opcode::SQERR2RTS_QP, &Bytes::zeroed(256)).unwrap();
    assert_eq!(a.run(SEND, &[datagram(2, QP, QUEUE_KEY).0]), Ok(()));
}

#[test]
fn multicast_reaches_members_at_both_ends() {
    let group = Bytes::zeroed(16).with16(0, 0xff12).with8(15, 1);
    let (mut a, mut b, _) = End::connected(UD);
    for end in [&mut a, &mut b] {
        let index = end.give(Opcode::MGID_HASH, 0, 0, &group).unwrap() as u32;
        let entry = Bytes::zeroed(64)
            .with32(4, 1)
            .with(16, &group.0)
            .with32(32, QP);
        end.give(Opcode::WRITE_MCG, 0, index, &entry).unwrap();
        end.receive_at(0, 100);
    }
    let address = datagram(0xc001, 0xff_ffff, QUEUE_KEY)
        .with8(5, 0x80)
        .with(16, &group.0);
    a.request(SEND, &[address.0, inline(b"all")]);
    assert_eq!((a.outcomes().len(), b.only().unwrap().get(8, 1)), (2, 0x80));
    for end in [&a, &b] {
        assert_eq!(end.contents(24, 19), [&group.0[..], b"all"].concat());
    }
}

#[test]
fn special_qps_exchange_packets_that_software_built() {
    for (qp, flags) in [(0, VL15), (1, 0)] {
        let (mut a, mut b, _) = End::pair();
        a.start_special(qp);
        b.start_special(qp);
        a.poke(a.memory, &pattern(256));
        b.receive_at(0, 296);
        a.send_mad(flags, 2, &management_headers(2, qp));
        assert_eq!(a.outcomes(), [Ok(())]);
        let cqe = b.only().unwrap();
        assert_eq!(
            (cqe.get(0, 4), cqe.get(8, 4), cqe.get(14, 2)),
            (b.qp.into(), qp.into(), 1)
        );
        assert_eq!(b.contents(40, 256), pattern(256));
    }
}

#[test]
fn firmware_answers_the_subnet_manager_until_the_driver_takes_qp0() {
    const NODE_INFO: u16 = 0x11;
    let (mut a, b, _) = End::pair();
    a.start_special(0);
    a.poke(a.memory, &Rig::smp(NODE_INFO, 0, None).0);
    a.receive_at(0x1000, 296);
    a.send_mad(VL15, 2, &management_headers(2, 0));
    assert_eq!(a.outcomes(), [Ok(()); 2]);
    let guid = b.card().model().node_guid;
    assert_eq!(a.contents(0x1000 + 40 + 64 + 12, 8), guid.to_be_bytes());
}

#[test]
fn a_connected_receive_names_its_senders_lid_and_service_level() {
    let (mut a, mut b, _) = End::connected_with(UC, |context| context.with8(0x40, 0x83 | 5 << 2));
    b.receive_at(0, 100);
    assert_eq!(a.run(SEND, &[inline(b"hello")]), Ok(()));
    assert_eq!(b.only().unwrap().get(12, 4), 5 << 28 | 1);
}

#[test]
fn a_long_ipoib_packet_leaves_as_datagrams_with_their_own_headers() {
    const SEGMENTED: u8 = 0x0e;
    let (mut a, mut b, _) = End::connected(UD);
    for slot in 0..2 {
        b.receive_at(slot * PAGE, 2000);
    }
    // An EtherType, two spare bytes, IPv4 and TCP.
    let headers = Bytes::zeroed(48)
        .with16(0, 900)
        .with16(2, 44)
        .with16(4, 0x0800);
    let headers = headers.with8(8, 0x45).with8(17, 6).with8(40, 0x50);
    a.poke(a.memory, &pattern(1000));
    let address = datagram(2, QP, QUEUE_KEY).0;
    assert_eq!(
        a.run(SEGMENTED, &[address, headers.0, a.local(0, 1000)]),
        Ok(())
    );
    assert_eq!(b.outcomes(), [Ok(()); 2]);
    let packets = [0, 1].map(|slot| b.peek(b.memory + slot * PAGE + 44, 940));
    let length_and_sequence = |packet: &Bytes| [packet.get(2, 2), packet.get(24, 4)];
    assert_eq!(
        packets.each_ref().map(length_and_sequence),
        [[940, 0], [140, 900]]
    );
    assert_eq!(packets[1].0[40..140], pattern(1000)[900..]);
}

#[test]
fn a_datagram_may_name_a_rate_that_the_card_lacks_as_rdma_cores_do() {
    let (mut a, mut b, _) = End::connected(UD);
    b.receive_at(0, 100);
    let address = datagram(2, QP, QUEUE_KEY).with8(10, 17);
    assert_eq!(a.run(SEND, &[address.0, inline(b"x")]), Ok(()));
    assert_eq!(b.outcomes(), [Ok(())]);
}
