//! Each rule of the bus, the registers and firmware, broken.

use std::time::Duration;

use bareverbs_sim::{CardType, Fault, Model, Opcode, Status};

use crate::rig::*;

const NOP: u32 = Opcode::NOP.0 as u32;
const SECOND: Duration = Duration::from_secs(1);

/// Runs `step` on `rig`, and checks the status that it fails with.
#[track_caller]
fn refused<T>(
    mut rig: Rig,
    status: Status,
    step: impl FnOnce(&mut Rig) -> Result<T, Status>,
) -> Rig {
    assert_eq!(step(&mut rig).err(), Some(status));
    rig
}

fn init_hca(edit: impl FnOnce(Bytes) -> Bytes) -> Rig {
    let parameters = edit(Rig::hca_parameters());
    refused(Rig::cold().map_icm(), Status::BAD_PARAMETER, |rig| {
        rig.give(Opcode::INIT_HCA, 0, 0, &parameters)
    })
}

fn not_offered(card_type: CardType, offset: usize, byte: u8) -> Rig {
    let parameters = Rig::hca_parameters().with8(0xf8, 0).with8(offset, byte);
    let rig = Rig::new(Model::new(card_type, 1)).map_icm();
    refused(rig, Status::BAD_PARAMETER, |rig| {
        rig.give(Opcode::INIT_HCA, 0, 0, &parameters)
    })
}

fn create_eq(number: u32, status: Status, edit: impl FnOnce(Bytes) -> Bytes) -> Rig {
    refused(Rig::booted(), status, |rig| {
        let context = edit(rig.eq_context());
        rig.give(Opcode::SW2HW_EQ, 0, number, &context)
    })
}

fn after(mut rig: Rig, step: impl FnOnce(&mut Rig)) -> Rig {
    step(&mut rig);
    rig
}

fn map_block(rig: &mut Rig, block: u64) -> Result<u64, Status> {
    rig.give(Opcode::MAP_FA, 0, 1, &Bytes::zeroed(16).with64(8, block))
}

breaches! {
    DmaUnmapped: fn a_mailbox_outside_memory() {
        refused(Rig::cold(), Status::INTERNAL_ERROR, |rig| rig.command(Opcode::MAP_FA, 0, 1, 0x5000))
    }
    DmaUnmapped: fn lending_memory_that_does_not_exist() {
        refused(Rig::cold(), Status::INTERNAL_ERROR, |rig| map_block(rig, 0x5000))
    }
    BusMasterOff: fn a_query_without_bus_mastering() {
        let rig = after(Rig::cold(), |rig| rig.set_config(0x04, 0x2));
        refused(rig, Status::INTERNAL_ERROR, |rig| rig.query(Opcode::QUERY_FW, 0))
    }
    FreedInUse: fn freeing_icm_under_firmware() {
        after(Rig::booted(), |rig| rig.card().host_unmapped(rig.tables + PAGE, PAGE))
    }
    FreedInUse: fn freeing_the_ring_of_a_live_eq() {
        after(Rig::booted(), |rig| rig.card().host_unmapped(rig.eq_ring, PAGE))
    }
    DecodingOff: fn a_read_with_decoding_off_is_all_ones() {
        after(Rig::cold(), |rig| {
            rig.set_config(0x04, 0);
            assert_eq!(rig.read(OWNERSHIP), u32::MAX);
        })
    }
    DecodingOff: fn a_bar_that_was_not_restored_after_reset() {
        after(Rig::cold(), |rig| {
            rig.write(RESET, 1);
            rig.wait(SECOND);
            rig.set_config(0x04, 0x6);
            assert_eq!(rig.read(HCR), u32::MAX);
        })
    }
    BarSizedLive: fn sizing_a_bar_with_decoding_on() {
        after(Rig::cold(), |rig| rig.set_config(0x18, u32::MAX))
    }
    DmaUnmapped: fn an_eq_on_a_page_at_the_top_of_the_bus() {
        refused(Rig::booted(), Status::INTERNAL_ERROR, |rig| {
            let mtts = rig.write_mtts([u64::MAX]);
            let context = rig.eq_context().with8(0x0c, 8).with64(0x18, 1 << 56 | mtts);
            rig.give(Opcode::SW2HW_EQ, 0, EQ + 1, &context)
        })
    }
    ConfigGateway: fn restoring_the_gateway_words() {
        after(Rig::cold(), |rig| rig.set_config(0x5c, 0))
    }
    RegisterWidth: fn a_byte_written_to_the_command_register() {
        after(Rig::cold(), |rig| {
            rig.card().bar_write(0, HCR, &[0xff]);
            assert_eq!(rig.read(HCR), 0);
        })
    }
    UnknownRegister: fn dumping_registers() {
        after(Rig::cold(), |rig| _ = rig.read(0x100))
    }
    ResetValue: fn a_little_endian_reset_does_nothing() {
        after(Rig::cold(), |rig| {
            rig.write(RESET, 1u32.swap_bytes());
            assert_eq!(rig.card().counters().resets, 0);
        })
    }
    AccessDuringReset: fn trusting_a_vendor_id_that_overtook_the_reset_write() {
        let mut model = Model::new(CardType::ConnectX2, 1);
        model.unknowns.reset_write_delay = Duration::from_micros(50);
        after(Rig::new(model), |rig| {
            rig.write(RESET, 1);
            assert_eq!(rig.config(0), 0x673c_15b3);
            rig.enable();
            assert_eq!(rig.read(HCR + 24), u32::MAX);
        })
    }
    PayloadSize: fn a_payload_size_that_two_resets_did_not_bring_back() {
        after(Rig::cold(), |rig| {
            rig.set_config(0x68, 0x2020);
            (0..2).for_each(|_| rig.reset());
            rig.order(Opcode::NOP, 0).unwrap();
        })
    }
    ResetSemaphoreHeld: fn reading_the_reset_semaphore_hangs_run_fw_until_a_reset() {
        let rig = after(Rig::cold(), |rig| {
            rig.reset();
            rig.read(RESET_SEMAPHORE);
            rig.map(Opcode::MAP_FA, 0, 1542).unwrap();
            rig.post(Opcode::RUN_FW.0.into(), 0, 0);
            rig.wait(60 * SECOND);
            assert!(rig.is_busy());
            assert_eq!(rig.read(0x1f020), 0, "the error buffer stays empty");
            rig.reset();
        });
        rig.boot()
    }
    CommandRegisterBusy: fn posting_over_a_running_command() {
        after(Rig::cold(), |rig| (0..2).for_each(|_| rig.post(NOP, 0, 0)))
    }
    CommandToggle: fn a_first_command_with_toggle_zero() {
        after(Rig::cold(), |rig| rig.write(HCR + 24, GO | NOP))
    }
    CommandOrder: fn booting_a_warm_card_without_a_reset() {
        refused(Rig::booted(), Status::BAD_SYSTEM_STATE, |rig| rig.map(Opcode::MAP_FA, 0, 1542))
    }
    CommandOrder: fn opening_a_port_before_the_hca() {
        refused(Rig::cold().map_icm(), Status::BAD_SYSTEM_STATE, |rig| rig.order(Opcode::INIT_PORT, 1))
    }
    CommandOrder: fn taking_auxiliary_pages_from_under_icm() {
        refused(Rig::cold().map_icm(), Status::BAD_SYSTEM_STATE, |rig| rig.order(Opcode::UNMAP_ICM_AUX, 0))
    }
    CommandEventUnmapped: fn an_event_mode_command_with_no_eq() {
        after(Rig::cold(), |rig| {
            rig.post(NOP | EVENT, 0, 0);
            rig.wait(SECOND);
        })
    }
    MailboxAlignment: fn a_mailbox_in_the_middle_of_a_page() {
        let rig = after(Rig::cold(), |rig| rig.outbox += 256);
        refused(rig, Status::BAD_PARAMETER, |rig| rig.query(Opcode::QUERY_FW, 0))
    }
    MapEntry: fn a_block_that_is_not_aligned_to_its_size() {
        refused(Rig::cold(), Status::BAD_PARAMETER, |rig| map_block(rig, rig.outbox | 1))
    }
    MapEntry: fn more_blocks_than_a_mailbox_holds() {
        refused(Rig::cold(), Status::BAD_PARAMETER, |rig| rig.command(Opcode::MAP_FA, 0, 257, rig.inbox))
    }
    MapEntry: fn icm_far_past_its_size() {
        refused(Rig::booted(), Status::BAD_PARAMETER, |rig| rig.map(Opcode::MAP_ICM, 2 * TABLES, 1))
    }
    MappedTwice: fn one_host_page_lent_twice() {
        refused(Rig::cold(), Status::BAD_PARAMETER, |rig| {
            let first = rig.map(Opcode::MAP_FA, 0, 4)?;
            map_block(rig, first + PAGE)
        })
    }
    MappedTwice: fn one_icm_address_mapped_twice() {
        refused(Rig::booted(), Status::BAD_PARAMETER, |rig| rig.map(Opcode::MAP_ICM, QPS, 1))
    }
    AreaTooSmall: fn a_firmware_area_one_page_short() {
        refused(Rig::cold(), Status::BAD_SYSTEM_STATE, |rig| {
            rig.map(Opcode::MAP_FA, 0, 1541).unwrap();
            rig.order(Opcode::RUN_FW, 0)
        })
    }
    HcaOptions: fn a_missing_version() {
        init_hca(|parameters| parameters.with8(0, 0))
    }
    HcaOptions: fn no_uar_beyond_the_eq_doorbells() {
        init_hca(|parameters| parameters.with8(0x12a, 7))
    }
    HcaOptions: fn large_cqes_on_a_card_without_them() {
        not_offered(CardType::ConnectX2, 0x58, 0x40)
    }
    HcaOptions: fn windows_on_old_firmware() {
        not_offered(CardType::ConnectX3Firmware2_11, 0xf8, 0x80)
    }
    HcaOptions: fn counters_on_the_oldest_firmware() {
        not_offered(CardType::ConnectX2Firmware2_6, 0x17, 0x10)
    }
    HcaOptions: fn recoverable_error_events_on_a_card_without_them() {
        not_offered(CardType::ConnectX3, 0x18, 0x80)
    }
    HcaOptions: fn more_eqs_than_sr_iov_leaves() {
        not_offered(CardType::ConnectX2, 0x87, 6)
    }
    IcmLayout: fn a_table_that_is_not_aligned_to_its_size() {
        init_hca(|parameters| parameters.with64(0x90, (READS + PAGE) | 3))
    }
    IcmLayout: fn tables_that_overlap() {
        init_hca(|parameters| parameters.with64(0xf0, QPS))
    }
    IcmLayout: fn a_table_too_small_for_firmwares_own_entries() {
        init_hca(|parameters| parameters.with64(0x50, CQS | 6))
    }
    IcmUnmapped: fn opening_the_hca_without_firmwares_own_contexts() {
        refused(Rig::cold().map_icm(), Status::ICM_ERROR, |rig| {
            rig.command(Opcode::UNMAP_ICM, 0, 1, 2 << 30).unwrap();
            rig.give(Opcode::INIT_HCA, 0, 0, &Rig::hca_parameters())
        })
    }
    IcmInUse: fn unmapping_firmwares_own_qps() {
        after(Rig::booted(), |rig| _ = rig.command(Opcode::UNMAP_ICM, 0, 1, QPS))
    }
    ReservedNumber: fn an_eq_that_is_firmwares() {
        create_eq(7, Status::BAD_RESOURCE, |context| context)
    }
    ReservedNumber: fn eq_27_once_system_eqs_are_chosen() {
        let parameters = Rig::hca_parameters().with8(0x87, 0x1f).with16(0x8a, 1024);
        refused(Rig::cold().open(&parameters), Status::BAD_RESOURCE, |rig| {
            let context = rig.eq_context();
            rig.give(Opcode::SW2HW_EQ, 0, 27, &context)
        })
    }
    ReservedNumber: fn an_eq_whose_doorbell_is_on_a_reserved_uar() {
        refused(Rig::new(Model::new(CardType::ConnectX2, 1)).boot(), Status::BAD_RESOURCE, |rig| {
            let context = rig.eq_context();
            rig.give(Opcode::SW2HW_EQ, 0, 27, &context)
        })
    }
    NumberOutOfRange: fn an_eq_past_its_table() {
        create_eq(64, Status::BAD_INDEX, |context| context)
    }
    EqContext: fn an_eq_made_twice() {
        create_eq(EQ, Status::BAD_PARAMETER, |context| context)
    }
    EqContext: fn an_eq_whose_mtt_entries_were_not_written() {
        create_eq(EQ + 1, Status::BAD_PARAMETER, |context| context.with64(0x18, 0x8000))
    }
    EqDoorbell: fn a_send_doorbell_on_an_eq_page() {
        after(Rig::booted(), |rig| rig.write_uar(2 * PAGE + 0x14, &[0, 0, 0x40, 0]))
    }
    EqDoorbell: fn consuming_an_event_that_never_came() {
        after(Rig::booted(), |rig| rig.ring_eq(1, true))
    }
    EqOverrun: fn never_updating_the_consumer_index() {
        after(Rig::booted(), |rig| {
            for _ in 0..=EQ_ENTRIES {
                assert_eq!(rig.card().violations(), []);
                rig.post(NOP | EVENT, 0, 0);
                rig.wait(SECOND);
            }
        })
    }
    PortBeforeEq: fn an_eq_made_after_init_port_never_interrupts() {
        after(Rig::cold().open(&Rig::hca_parameters()), |rig| {
            rig.order(Opcode::INIT_PORT, 1).unwrap();
            let context = rig.eq_context();
            rig.give(Opcode::SW2HW_EQ, 0, EQ, &context).unwrap();
            rig.command(Opcode::MAP_EQ, 0, EQ, u64::MAX).unwrap();
            rig.ring_eq(0, true);
            rig.post(NOP | EVENT, 0, 0);
            rig.wait(SECOND);
            assert_eq!(rig.events().len(), 1);
            assert_eq!(rig.card().take_interrupt(), None);
        })
    }
    PortCommand: fn a_port_that_the_card_lacks() {
        refused(Rig::booted(), Status::BAD_PARAMETER, |rig| rig.order(Opcode::INIT_PORT, 2))
    }
    PortCommand: fn a_vl_count_given_as_a_code() {
        let settings = Bytes::zeroed(4).with32(0, 1 << 21 | 3 << 4);
        refused(Rig::booted(), Status::BAD_PARAMETER, |rig| rig.give(Opcode::SET_PORT, 0, 1, &settings))
    }
    PortCommand: fn a_mac_table_for_an_infiniband_port() {
        refused(Rig::booted(), Status::BAD_PARAMETER, |rig| rig.give(Opcode::SET_PORT, 1, 0x201, &Bytes::zeroed(8)))
    }
    SmInfoToFirmware: fn relaying_sm_info() {
        after(Rig::booted(), |rig| assert_eq!(rig.ask(&Rig::smp(0x20, 0, None)), Err(0x0c)))
    }
    OperationRequired: fn a_request_of_firmwares_that_is_never_fetched() {
        after(Rig::booted(), |rig| {
            rig.card().inject(Fault::UnknownOperationRequired);
            rig.wait(10 * SECOND);
        })
    }
    OperationRequired: fn an_attachment_that_is_reported_but_not_made() {
        after(crate::events::asked_to_attach().0, |rig| _ = rig.command(Opcode::GET_OP_REQ, 1, 0, 0))
    }
    OperationRequired: fn fetching_a_request_that_was_not_made() {
        refused(Rig::booted(), Status::BAD_SYSTEM_STATE, |rig| rig.query(Opcode::GET_OP_REQ, 0))
    }
    MulticastEntry: fn a_group_past_the_table() {
        refused(Rig::booted(), Status::BAD_INDEX, |rig| rig.query(Opcode::READ_MCG, 128))
    }
    MulticastEntry: fn more_members_than_an_entry_holds() {
        let entry = Bytes::zeroed(64).with32(4, 9);
        refused(Rig::booted(), Status::BAD_PARAMETER, |rig| rig.give(Opcode::WRITE_MCG, 0, 0, &entry))
    }
}
