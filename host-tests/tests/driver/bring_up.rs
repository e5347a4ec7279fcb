//! Starting and stopping a healthy card.

use std::time::Duration;

use bareverbs_hal::{Bar, BarIndex, BarUse, Platform};
use bareverbs_mlx4::{
    Device, Error, Feature, Guid, Model, Opcode, PortNumber, Profile, ResourceKind, State,
};
use bareverbs_sim::{CardType, Host, Simulation, Unknowns};

use crate::fixture::*;

#[test]
fn each_card_type_starts_describes_itself_and_leaves_nothing_behind() {
    let models = [Model::ConnectX2, Model::ConnectX3, Model::ConnectX3Pro];
    for (card_type, model) in CardType::ALL.into_iter().zip(models) {
        for ports in [1, 2] {
            let sim = Simulation::new(1);
            let card = card_with(&sim, card_type, |model| model.dual_port = ports == 2);
            let running = Running::new(card, &Profile::new());
            let card = running.device.capabilities();
            let guid = running.card.model().node_guid;
            assert_eq!((card.model, card.port_count), (model, ports));
            assert_eq!(card.node_guid, Guid::new(guid));
            assert_eq!(card.firmware.major, 2);
            assert!(card.board_id().starts_with("MT_"), "{}", card.board_id());
            assert_eq!(card.max_message_bytes, 1 << 30);
            assert_eq!(
                (card.max_initiator_depth, card.max_responder_depth),
                (128, 16)
            );
            assert_eq!(
                (card.max_send_entry_bytes, card.blue_flame_bytes),
                (1008, 512)
            );
            assert!(card.has(Feature::Xrc) && card.has(Feature::ReservedLocalKey));
            assert_eq!(card.has(Feature::RoceV2), model == Model::ConnectX3Pro);
            for port in card.ports() {
                let gid = running.device.port(port).unwrap().gid;
                assert_eq!(gid.guid(), Guid::new(guid + u64::from(port.get())));
            }
            let second = running.device.port(PortNumber::Two).map(drop);
            assert_eq!(second.is_ok(), ports == 2);
            running.finish();
        }
    }
}

#[test]
fn starting_touches_no_register_until_the_first_poll() {
    let sim = Simulation::new(2);
    let card = sim.add_card(CardType::ConnectX3);
    let mut device = Device::start(card.platform(), &Profile::minimal()).unwrap();
    assert_eq!(device.state(), State::Starting);
    assert_eq!(device.open_port(PORT).err(), Some(Error::NotRunning));
    let accesses = || card.counters().register_reads + card.counters().register_writes;
    assert_eq!(accesses(), 0);
    device.poll(sim.now());
    assert!(accesses() > 0);
}

#[test]
fn a_profile_states_its_memory_before_the_card_is_touched() {
    for profile in [
        Profile::minimal(),
        Profile::new(),
        Profile::for_connections(10_000),
    ] {
        for card_type in CardType::ALL {
            let sim = Simulation::new(3);
            let running = Running::new(sim.add_card(card_type), &profile);
            let (used, stated) = (running.card.peak_dma_bytes(), profile.dma_bytes());
            assert!(
                used <= stated && stated - used < 1 << 20,
                "{card_type:?}: {:?} of {stated}",
                running.device.card_memory()
            );
            assert_eq!(
                running.card.memory_in_use().table_bytes,
                profile.table_bytes()
            );
        }
    }
}

#[test]
fn the_smallest_profile_adds_well_under_a_mebibyte_to_what_the_card_demands() {
    for card_type in CardType::ALL {
        let sim = Simulation::new(4);
        let running = Running::new(sim.add_card(card_type), &Profile::minimal());
        let memory = running.device.card_memory();
        let ours = running.card.peak_dma_bytes() - memory.firmware - memory.auxiliary;
        assert_eq!(ours, memory.contexts + memory.control);
        assert!(ours < 512 << 10, "{ours}");
    }
}

#[test]
fn the_tables_hold_what_the_profile_asks_for() {
    let sim = Simulation::new(5);
    let profile = Profile::for_connections(10_000);
    let running = Running::new(sim.add_card(CardType::ConnectX3Pro), &profile);
    for kind in [
        ResourceKind::QueuePair,
        ResourceKind::CompletionQueue,
        ResourceKind::ProtectionDomain,
        ResourceKind::MemoryKey,
    ] {
        let usage = running.device.usage(kind);
        assert!(
            usage.used == 0 && usage.capacity > 10_000,
            "{kind}: {usage:?}"
        );
    }
    running.finish();
}

#[test]
fn an_impossible_profile_is_refused_with_the_platform_handed_back() {
    let sim = Simulation::new(6);
    let card = sim.add_card(CardType::ConnectX3);
    let profile = Profile::for_connections(u32::MAX);
    assert_eq!(profile.dma_bytes(), usize::MAX);
    let refusal = Device::start(card.platform(), &profile).unwrap_err();
    assert_eq!(
        refusal.to_string(),
        "too many queue pairs: 4294967295 asked for, the limit is 262144"
    );
    Device::open(refusal.value, &Profile::minimal()).unwrap();
}

#[test]
fn bring_up_takes_few_commands() {
    let sim = Simulation::new(7);
    let card = card_with(&sim, CardType::ConnectX3Pro, |model| model.dual_port = true);
    let mut device = Device::start(card.platform(), &Profile::new()).unwrap();
    let commands = commands_during(&card, || device.wait_until_running().unwrap());
    assert!(commands.len() <= 30, "{}", commands.len());
}

#[test]
fn the_smp_firewall_is_set_up_where_it_is_offered_and_its_refusal_tolerated() {
    let demux = opcode(Opcode::MadDemux);
    let start = |card_type, is_refused: bool| {
        let sim = Simulation::new(7);
        let card = sim.add_card(card_type);
        if is_refused {
            card.inject(bareverbs_sim::Fault::CommandFails {
                opcode: Some(demux),
                after: 0,
                status: bareverbs_sim::Status(2),
            });
        }
        let mut device = Device::start(card.platform(), &Profile::minimal()).unwrap();
        let mut commands = commands_during(&card, || device.wait_until_running().unwrap());
        commands.retain(|command| command.opcode == demux);
        let modifiers = Vec::from_iter(commands.iter().map(|command| command.op_modifier));
        (modifiers, device.tolerated().is_some())
    };
    assert_eq!(start(CardType::ConnectX3Pro, false), (vec![2, 0], false));
    assert_eq!(start(CardType::ConnectX3Pro, true), (vec![2], true));
    assert_eq!(start(CardType::ConnectX2, false), (vec![], false));
}

#[test]
fn bring_up_does_not_depend_on_what_no_source_settles() {
    let both_ways: [fn(&mut Unknowns, bool); 8] = [
        |unknowns, on| unknowns.reset_frees_ownership = on,
        |unknowns, on| unknowns.reset_write_delay = Duration::from_millis(if on { 50 } else { 0 }),
        |unknowns, on| unknowns.reset_time = Duration::from_millis(if on { 1000 } else { 1 }),
        |unknowns, on| unknowns.command_time = Duration::from_millis(if on { 200 } else { 0 }),
        |unknowns, on| unknowns.boot_time = Duration::from_secs(if on { 15 } else { 0 }),
        |unknowns, on| unknowns.mailbox_alignment = if on { 4096 } else { 16 },
        |unknowns, on| unknowns.low_eqs_usable = on,
        |unknowns, on| unknowns.empty_capability_queries = if on { 2 } else { 0 },
    ];
    for card_type in CardType::ALL {
        for (guess, on) in both_ways
            .iter()
            .flat_map(|guess| [(guess, false), (guess, true)])
        {
            let sim = Simulation::new(8);
            let card = card_with(&sim, card_type, |model| guess(&mut model.unknowns, on));
            Running::new(card, &Profile::minimal()).finish();
        }
    }
}

#[test]
fn a_late_reset_write_and_a_second_of_silence_are_waited_out() {
    let sim = Simulation::new(9);
    let card = card_with(&sim, CardType::ConnectX2, |model| {
        model.unknowns.reset_write_delay = Duration::from_millis(100);
        model.unknowns.reset_time = Duration::from_secs(1);
    });
    Running::new(card, &Profile::minimal()).finish();
}

#[test]
fn the_card_starts_on_awkward_platforms() {
    let host = Host::default;
    for host in [
        host().with_32_bit_dma(),
        host().with_32_bit_cpu(),
        host().with_bus_addresses(0x8_0000_1000..0x8_0200_0000),
        host().with_page_size(64 << 10),
        host().without_interrupts(),
        host().with_dma_budget(Profile::minimal().dma_bytes()),
    ] {
        let sim = Simulation::new(10);
        let card = sim.add_card_with(sim.next_model(CardType::ConnectX3), host);
        let mut device = Device::open(card.non_coherent_platform(), &Profile::minimal()).unwrap();
        assert_eq!(device.shutdown(), Ok(()));
        drop(device);
        assert_left_clean(&card);
    }
}

#[test]
fn asking_for_interrupts_where_there_are_none_is_a_named_error() {
    let sim = Simulation::new(11);
    let host = Host::default().without_interrupts();
    let card = sim.add_card_with(sim.next_model(CardType::ConnectX3), host);
    let refused = Device::open(card.platform(), &Profile::minimal().interrupts(true));
    assert_eq!(
        refused.err(),
        Some(bareverbs_hal::Error::NoInterrupts.into())
    );
    assert_left_clean(&card);
}

#[test]
fn a_card_that_another_driver_owns_is_left_running() {
    let sim = Simulation::new(12);
    let mut first = running(&sim);
    let mut platform = first.card.platform();
    // Reset may have freed the word, in which case the first read takes it.
    let page = platform
        .map_bar(BarIndex(0), 0x8_0000, 4096, BarUse::Registers)
        .unwrap();
    // SAFETY: the ownership word lies in that page.
    unsafe { page.read(0x69c) };
    assert_eq!(
        Device::open(platform, &Profile::minimal()).err(),
        Some(Error::Owned)
    );
    assert!(first.card.with(|card| card.is_owned()));
    open(&mut first.device, PORT);
}

#[test]
fn open_kill_open_works_a_hundred_times_running() {
    for reset_frees_ownership in [false, true] {
        let sim = Simulation::new(13);
        let card = card_with(&sim, CardType::ConnectX3, |model| {
            model.unknowns.reset_frees_ownership = reset_frees_ownership;
        });
        let profile = Profile::minimal().take_over(true);
        for _ in 0..50 {
            std::mem::forget(Device::open(card.platform(), &profile).unwrap());
        }
        assert_eq!(
            Device::open(card.platform(), &profile).unwrap().shutdown(),
            Ok(())
        );
        assert!(!card.with(|card| card.is_owned()));
    }
}

#[test]
fn a_flash_update_is_never_interrupted_unless_the_card_is_taken_over() {
    let sim = Simulation::new(14);
    let card = sim.add_card(CardType::ConnectX3);
    let page = card
        .platform()
        .map_bar(BarIndex(0), 0xf_0000, 4096, BarUse::Registers)
        .unwrap();
    // SAFETY: the flash semaphore lies in that page.
    unsafe { page.read(0x3fc) };
    drop(page);
    let profile = Profile::minimal();
    assert_eq!(
        Device::open(card.platform(), &profile).err(),
        Some(Error::FlashBusy)
    );
    assert_left_clean(&card);
    Running::new(card, &profile.take_over(true)).finish();
}

#[test]
fn shutdown_unmaps_everything_in_order_and_needs_no_reset() {
    let sim = Simulation::new(15);
    let mut running = running(&sim);
    open(&mut running.device, PORT);
    let began = sim.now();
    let commands = commands_during(&running.card, || running.device.shutdown().unwrap());
    let mut opcodes: Vec<_> = commands.iter().map(|command| command.opcode).collect();
    opcodes.retain(|&sent| sent != opcode(Opcode::MadIfc));
    opcodes.dedup();
    let expected = [
        Opcode::ClosePort,
        Opcode::ConfSpecialQp,
        Opcode::MapEq,
        Opcode::Hw2SwEq,
        Opcode::CloseHca,
        Opcode::UnmapIcm,
        Opcode::UnmapIcmAux,
        Opcode::UnmapFa,
    ];
    assert_eq!(opcodes, expected.map(opcode));
    assert!(sim.now().since(began) < Duration::from_secs(1));
    assert_eq!(running.device.state(), State::Stopped);
    running.finish();
}

#[test]
fn a_device_dropped_at_any_moment_of_bring_up_leaves_nothing_behind() {
    for polls in (0..).step_by(3) {
        let sim = Simulation::new(16);
        let card = sim.add_card(CardType::ConnectX3);
        let mut device = Device::start(card.platform(), &Profile::minimal()).unwrap();
        for _ in 0..polls {
            sim.step(device.poll(sim.now()));
        }
        assert_eq!(device.fault(), None);
        let was_running = device.state() == State::Running;
        drop(device);
        assert_left_clean(&card);
        if was_running {
            break;
        }
    }
}

#[test]
fn a_stopped_card_starts_again_in_place_or_from_its_platform() {
    let sim = Simulation::new(17);
    let Running { card, mut device } = running(&sim);
    assert!(matches!(device.restart(), Err(Error::Invalid(_))));
    let usage = device.usage(ResourceKind::TranslationEntry);
    device.shutdown().unwrap();
    device.restart().unwrap();
    device.wait_until_running().unwrap();
    assert_eq!(device.usage(ResourceKind::TranslationEntry), usage);
    let device = Device::open(device.into_platform(), &Profile::new()).unwrap();
    Running { card, device }.finish();
}

#[test]
fn a_profile_whose_contexts_cannot_fit_is_refused_before_the_card_is_touched() {
    let sim = Simulation::new(1);
    let card = sim.add_card(CardType::ConnectX3);
    let profile = Profile::minimal().queue_pairs(1 << 18).responder_depth(128);
    let refusal = Device::start(card.platform(), &profile).unwrap_err();
    assert!(refusal.to_string().contains("responder_depth"), "{refusal}");
}

#[test]
fn a_poll_frees_only_its_share_of_what_has_been_dropped() {
    const DOMAINS: u32 = 1000;
    let sim = Simulation::new(1);
    let profile = Profile::minimal().protection_domains(DOMAINS);
    let mut running = Running::new(sim.add_card(CardType::ConnectX3), &profile);
    let device = &mut running.device;
    let used = |device: &Device<_>| device.usage(ResourceKind::ProtectionDomain).used;
    drop(Vec::from_iter(
        (0..DOMAINS).map(|_| device.create_pd().unwrap()),
    ));
    while let before @ 1.. = used(device) {
        let now = device.now();
        let next = device.poll(now);
        assert!((1..=150).contains(&(before - used(device))));
        assert!(next <= now || used(device) == 0);
    }
    running.finish();
}
