//! What real cards were seen to do between power-on and tear-down.

use std::time::Duration;

use bareverbs_sim::{CardType, Model, Opcode, Status};

use crate::rig::*;

#[test]
fn every_card_type_boots_and_gives_all_its_memory_back() {
    for card_type in CardType::PROFILES {
        let mut rig = Rig::new(Model::new(card_type, 1)).boot();
        assert!(rig.card().counters().host_bytes_mapped > 15 << 20);
        rig.order(Opcode::HW2SW_EQ, EQ).unwrap();
        rig.order(Opcode::CLOSE_HCA, 0).unwrap();
        // Both Linux and iPXE unmap more pages than they mapped.
        for start in (0..5).map(|table| table << 30) {
            rig.command(Opcode::UNMAP_ICM, 0, 512, start).unwrap();
        }
        rig.order(Opcode::UNMAP_ICM_AUX, 0).unwrap();
        assert!(rig.card().holds_host_memory());
        rig.order(Opcode::UNMAP_FA, 0).unwrap();
        assert!(!rig.card().holds_host_memory());
        rig.card().host_unmapped(0, u64::MAX);
    }
}

#[test]
fn semaphores_are_taken_by_reading_and_freed_by_writing_zero() {
    let rig = Rig::cold();
    for semaphore in [OWNERSHIP, RESET_SEMAPHORE] {
        assert_eq!([(); 3].map(|()| rig.read(semaphore)), [0, 1, 1]);
        rig.write(semaphore, 0);
        assert_eq!([(); 2].map(|()| rig.read(semaphore)), [0, 1]);
    }
}

#[test]
fn whether_reset_frees_ownership_is_the_models_choice() {
    for frees in [true, false] {
        let mut model = Model::new(CardType::ConnectX3, 1);
        model.unknowns.reset_frees_ownership = frees;
        let mut rig = Rig::new(model);
        rig.read(OWNERSHIP);
        rig.reset();
        assert_eq!(rig.card().is_owned(), !frees);
    }
}

#[test]
fn either_reset_value_silences_the_card_and_wipes_configuration_space() {
    for value in [1, 0x0100_0001] {
        let rig = Rig::booted();
        rig.write(RESET, value);
        assert_eq!(rig.config(0), u32::MAX);
        rig.wait(Duration::from_millis(1));
        assert_eq!(
            [0x00, 0x04, 0x10].map(|offset| rig.config(offset)),
            [0x1003_15b3, 0x0010_0000, 0x4]
        );
        rig.enable();
        assert_eq!(rig.read(HCR + 24), 0x2645_1463);
        assert!(!rig.card().holds_host_memory());
    }
}

#[test]
fn a_payload_size_that_is_put_back_or_kept_is_no_violation() {
    for cleared in [true, false] {
        let mut model = Model::new(CardType::ConnectX3, 1);
        model.unknowns.reset_clears_payload_size = cleared;
        let mut rig = Rig::new(model);
        rig.set_config(0x68, 0x5020);
        rig.reset();
        assert_eq!(rig.config(0x68), if cleared { 0x2000 } else { 0x2020 });
        if cleared {
            rig.set_config(0x68, 0x5020);
        }
        rig.order(Opcode::NOP, 0).unwrap();
    }
}

#[test]
fn bars_size_to_one_and_eight_mebibytes() {
    let rig = Rig::cold();
    rig.set_config(0x04, 0);
    let sized = [0x10, 0x14, 0x18].map(|bar| {
        rig.set_config(bar, u32::MAX);
        rig.config(bar)
    });
    assert_eq!(sized, [0xfff0_0004, u32::MAX, 0xff80_000c]);
}

#[test]
fn a_pro_reports_the_figures_read_from_a_real_one() {
    let mut rig = Rig::new(Model::new(CardType::ConnectX3Pro, 1)).run_firmware();
    let firmware = rig.query(Opcode::QUERY_FW, 0).unwrap();
    assert_eq!(
        [0, 2, 6, 4].map(|offset| firmware.get(offset, 2)),
        [1542, 2, 42, 5000]
    );
    let capabilities = rig.query(Opcode::QUERY_DEV_CAP, 0).unwrap();
    let entry_bytes: Vec<_> = (0x80..0x94)
        .step_by(2)
        .map(|offset| capabilities.get(offset, 2))
        .collect();
    assert_eq!(entry_bytes, [32, 256, 1, 64, 128, 128, 128, 64, 8, 64]);
    assert_eq!(capabilities.0[0x4c..0x50], [0x80, 0x09, 0x03, 0x0a]);
    assert_eq!(1 << capabilities.0[0x1e], 8);
    assert_eq!(capabilities.get(0x40, 8), 0xeeff_1f9d_f677_fbef);
    assert_eq!(
        [0x70, 0x94, 0x9c, 0xb0].map(|offset| capabilities.get(offset, 4)),
        [0xb5fd_0000, 0x3d5b_8ec2, 0x5e5f_fff7, 1]
    );
    let function = rig.query(Opcode::QUERY_FUNC, 0).unwrap();
    assert_eq!([function.get(4, 2), function.get(6, 2)], [28, 156]);
    assert_eq!(
        rig.command(Opcode::SET_ICM_SIZE, 0, 0, (4 << 30) + (1456 << 10)),
        Ok(2082)
    );
    assert_eq!(
        &rig.query(Opcode::QUERY_ADAPTER, 0).unwrap().0[0xf0..0xf4],
        b"1_TM"
    );
}

#[test]
fn firmware_writes_to_its_area_and_to_its_own_mtt_entries() {
    let mut rig = Rig::cold();
    let area = rig.map(Opcode::MAP_FA, 0, 1542).unwrap();
    rig.order(Opcode::RUN_FW, 0).unwrap();
    assert_ne!(rig.peek(area + 890_000, 4).get(0, 4), 0);

    let mut rig = Rig::cold().map_icm();
    let last_reserved = rig.tables + (MTTS - TABLES) + 63 * 8;
    rig.poke(last_reserved, &[0xff; 16]);
    rig.give(Opcode::INIT_HCA, 0, 0, &Rig::hca_parameters())
        .unwrap();
    assert_eq!(
        rig.peek(last_reserved, 16),
        Bytes::zeroed(16).with64(8, u64::MAX)
    );
}

#[test]
fn capabilities_can_come_back_empty_unless_mod_stat_cfg_ran() {
    let mut model = Model::new(CardType::ConnectX3, 1);
    model.unknowns.empty_capability_queries = 1;
    let max_icm = |rig: &mut Rig| rig.query(Opcode::QUERY_DEV_CAP, 0).unwrap().get(0xa0, 8);
    let mut hasty = Rig::new(model.clone()).run_firmware();
    assert_eq!([max_icm(&mut hasty), max_icm(&mut hasty)], [0, 1 << 52]);
    let mut careful = Rig::new(model).run_firmware();
    careful
        .give(Opcode::MOD_STAT_CFG, 0, 0, &Bytes::zeroed(4))
        .unwrap();
    assert_eq!(max_icm(&mut careful), 1 << 52);
}

#[test]
fn unmapping_icm_from_before_a_reset_is_an_internal_error() {
    let mut rig = Rig::booted();
    rig.reset();
    assert_eq!(
        rig.command(Opcode::UNMAP_ICM, 0, 1, QPS),
        Err(Status::INTERNAL_ERROR)
    );
}

#[test]
fn ipxes_layout_with_no_read_table_is_accepted() {
    let parameters = Rig::hca_parameters()
        .with64(0x90, 0)
        .with8(0xd7, 7)
        .with8(0x12a, 8);
    let mut rig = Rig::cold().open(&parameters);
    assert_eq!(rig.query(Opcode::QUERY_HCA, 0).unwrap().0[0x12a], 8);
}

#[test]
fn a_mailbox_is_read_when_the_command_runs_and_is_traced() {
    let mut rig = Rig::booted();
    rig.card().trace_commands();
    rig.post(Opcode::MGID_HASH.0.into(), rig.inbox, 0);
    rig.poke(rig.inbox, &[7; 16]);
    rig.wait(Duration::from_millis(1));
    let trace = rig.card().take_trace();
    assert_eq!(trace.len(), 1);
    assert_eq!(
        (trace[0].opcode, &trace[0].input[..]),
        (Opcode::MGID_HASH, &[7; 16][..])
    );
    assert_eq!(
        rig.card().counters().commands_by_opcode[&Opcode::MGID_HASH],
        1
    );
}
