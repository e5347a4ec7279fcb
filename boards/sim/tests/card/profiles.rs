//! Where one firmware differs from another.

use std::time::Duration;

use bareverbs_sim::{CardType, LinkLayer, Model, Opcode, Status};

use crate::rig::*;
use crate::verbs::{CQ, End, QP, UD};

fn card(card_type: CardType) -> Rig {
    Rig::new(Model::new(card_type, 1))
}

#[test]
fn every_profile_is_found_by_its_name() {
    for card_type in CardType::PROFILES {
        assert_eq!(card_type.name().parse(), Ok(card_type));
    }
}

#[test]
fn auxiliary_memory_is_what_each_log_gives_for_its_span() {
    for (card_type, span_kib, auxiliary_kib) in [
        (CardType::ConnectX2Firmware2_6, 4_530_440, 8888),
        (CardType::ConnectX2Firmware2_8, 4_530_440, 8936),
        (CardType::ConnectX2, 4_596_096, 9068),
        (CardType::ConnectX3Firmware2_11, 4_596_096, 9068),
    ] {
        let mut rig = card(card_type).run_firmware();
        let pages = rig.command(Opcode::SET_ICM_SIZE, 0, 0, span_kib << 10);
        assert_eq!(pages, Ok(auxiliary_kib / 4), "{card_type:?}");
    }
}

#[test]
fn the_older_the_firmware_the_less_it_offers() {
    let offers = CardType::PROFILES.map(|card_type| {
        let mut rig = card(card_type).boot();
        let windows = rig.query(Opcode::QUERY_DEV_CAP, 0).unwrap().get(0x40, 8) >> 16 & 1 != 0;
        let function_reset = rig.config(0x64) >> 28 & 1 != 0;
        let [sensing, counters, demux] = [
            (Opcode::SENSE_PORT, 0),
            (Opcode::QUERY_IF_STAT, 0),
            (Opcode::MAD_DEMUX, 2),
        ]
        .map(|(opcode, modifier)| rig.command(opcode, modifier, 1, 0) != Err(Status::BAD_OPCODE));
        [sensing, counters, function_reset, windows, demux].map(u8::from)
    });
    assert_eq!(
        offers,
        [
            [0, 0, 0, 0, 0],
            [1, 1, 0, 0, 0],
            [1, 1, 1, 0, 0],
            [1, 1, 1, 0, 0],
            [1, 1, 1, 1, 0],
            [1, 1, 1, 1, 1],
        ]
    );
}

#[test]
fn a_function_level_reset_wipes_only_a_card_that_has_one() {
    for card_type in CardType::PROFILES {
        let rig = card(card_type);
        let capable = rig.config(0x64) >> 28 & 1 != 0;
        rig.set_config(0x68, 1 << 15);
        rig.wait(Duration::from_millis(100));
        assert_eq!(rig.config(0x10) == 0x4, capable);
    }
}

#[test]
fn a_pro_takes_checksums_counters_and_recoverable_error_events() {
    let parameters = Rig::hca_parameters().with32(0x14, 0x19).with8(0x18, 0x80);
    let mut rig = card(CardType::ConnectX3Pro).open(&parameters);
    let taken = rig.query(Opcode::QUERY_HCA, 0).unwrap();
    assert_eq!(taken.get(0x14, 8), 0x19_8000_0000);
}

#[test]
fn a_pro_leaves_a_cq_alone_that_software_has_initialised() {
    let mut end = End::new(card(CardType::ConnectX3Pro).boot(), 1);
    let context = end.cq_context();
    end.poke(end.cq_ring, &[0xdd; 2 * PAGE as usize]);
    end.give(Opcode::SW2HW_CQ, 1, CQ + 1, &context).unwrap();
    assert_eq!(end.peek(end.cq_ring, 32).0, [0xdd; 32]);
    end.poke(end.cq_ring + 63, &[0]);
    let refused = end.give(Opcode::SW2HW_CQ, 1, CQ + 2, &context);
    assert_eq!(refused, Err(Status::BAD_PARAMETER));
    end.expect(bareverbs_sim::Rule::ContextField);
}

#[test]
fn a_pro_counts_cycles_and_tells_its_speed_and_updates_a_qp() {
    let model = Model::new(CardType::ConnectX3Pro, 1).with_link(LinkLayer::Ethernet);
    let (mut end, _peer, _) = End::pair_of(&model);
    let before = end.read(0x78f54);
    end.wait(Duration::from_secs(1));
    assert_eq!(end.read(0x78f54).wrapping_sub(before), 427_000_000);

    let speeds = Bytes::zeroed(0x54).with16(4, 0x5004).with8(6, 1);
    end.give(Opcode::ACCESS_REG, 0, 0, &speeds.with8(0x15, 1))
        .unwrap();
    assert_eq!(end.peek(end.outbox, 0x54).get(0x38, 4), 1 << 6);

    let context = end.qp_context(UD, 0).with8(0x28, 1);
    end.start(&context).unwrap();
    let update = Bytes::zeroed(0x118).with64(8, 1 << 34).with8(0x3d, 5);
    end.modify(Opcode::UPDATE_QP, &update).unwrap();
    assert_eq!(end.query(Opcode::QUERY_QP, QP).unwrap().0[0x25], 5);
}
