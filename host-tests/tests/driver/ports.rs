//! Ports and their events.

use std::time::Duration;

use bareverbs_mlx4::{
    Device, Error, Event, Lid, LinkLayer, MadOrigin, Mtu, Opcode, PKey, PortCapabilities,
    PortEvent, PortNumber, PortState, Profile, Status,
};
use bareverbs_sim::{self as sim, CardType, SimPlatform, Simulation};

use crate::fixture::*;

fn port_events(device: &mut Device<SimPlatform>) -> Vec<PortEvent> {
    let of_port = |event| match event {
        Event::Port { port: PORT, event } => event,
        other => panic!("unexpected {other:?}"),
    };
    events(device).into_iter().map(of_port).collect()
}

#[test]
fn no_link_no_manager_and_active_are_distinct_even_if_the_card_raises_no_event() {
    for card_type in CardType::ALL {
        for event_on_port_init in [false, true] {
            let sim = Simulation::new(1);
            let card = card_with(&sim, card_type, |model| {
                model.unknowns.event_on_port_init = event_on_port_init;
            });
            let Running { card, mut device } = Running::new(card, &Profile::minimal());
            assert_eq!(device.port(PORT).unwrap().state, PortState::Closed);
            open(&mut device, PORT);
            poll_for(&sim, &mut device, Duration::from_secs(5));
            assert_eq!(
                port_events(&mut device),
                [PortEvent::State(PortState::NoLink)]
            );

            sim.connect(&card, sim.add_tap(sim::LinkLayer::InfiniBand));
            poll_for(&sim, &mut device, Duration::from_secs(60));
            assert_eq!(
                port_events(&mut device),
                [PortEvent::State(PortState::NoManager)]
            );

            activate(&sim, &mut device, PORT, Lid::new(7));
            let seen = port_events(&mut device);
            assert!(seen.contains(&PortEvent::Lid) && seen.contains(&PortEvent::SubnetManager));
            assert_eq!(seen.last(), Some(&PortEvent::State(PortState::Active)));
            let port = device.port(PORT).unwrap();
            assert_eq!((port.lid, port.sm_lid), (Lid::new(7), LIDS[0]));
            assert!(port.rate_mbps >= 40_000, "{port:?}");
        }
    }
}

#[test]
fn an_unplugged_port_is_queried_twice_a_second_however_often_the_device_is_polled() {
    let sim = Simulation::new(2);
    let Running { card, mut device } = running(&sim);
    open(&mut device, PORT);
    let commands = commands_during(&card, || {
        let _ = sim.run_until(Duration::from_secs(5), |now| {
            device.poll(now);
            None::<()>
        });
    });
    assert!((9..=11).contains(&commands.len()), "{}", commands.len());
}

#[test]
fn an_active_port_costs_no_commands_and_follows_its_cable() {
    let sim = Simulation::new(3);
    let ([mut a, _b], cable) = linked_pair(&sim, CardType::ConnectX3, &Profile::minimal());
    settle(&sim, &mut a.device);
    let idle = || poll_for(&sim, &mut a.device, Duration::from_secs(10));
    assert_eq!(commands_during(&a.card, idle).len(), 0);
    cable.unplug();
    await_state(&sim, &mut a.device, PORT, PortState::NoLink);
    assert_eq!(a.device.port(PORT).unwrap().rate_mbps, 0);
    cable.plug_in();
    activate(&sim, &mut a.device, PORT, LIDS[0]);
}

#[test]
fn every_card_reports_each_change_that_a_subnet_manager_makes_exactly_once() {
    for card_type in CardType::ALL {
        let sim = Simulation::new(4);
        let ([Running { mut device, .. }, _b], _) =
            linked_pair(&sim, card_type, &Profile::minimal());
        let mut after = |change: &dyn Fn(&mut Device<SimPlatform>)| {
            settle(&sim, &mut device);
            events(&mut device);
            change(&mut device);
            settle(&sim, &mut device);
            port_events(&mut device)
        };
        for (offset, bits, expected) in [
            (17, 0x40, PortEvent::Lid),
            (19, 0x40, PortEvent::SubnetManager),
            (15, 0x01, PortEvent::Gid),
            (51, 0x80, PortEvent::Reregister),
        ] {
            let seen = after(&|device| set_port_info(device, PORT, |info| info[offset] |= bits));
            assert_eq!(seen, [expected], "{card_type:?}");
        }
        let mut set_pkeys = subnet_request(2, 0x16, 0);
        set_pkeys[64..68].copy_from_slice(&[0xff, 0xff, 0x80, 0x05]);
        let seen = after(&|device| _ = ask_agent(device, PORT, &set_pkeys));
        assert_eq!(seen, [PortEvent::Partitions], "{card_type:?}");
        let pending = device.query_pkeys(PORT, 0).unwrap();
        assert_eq!(device.wait(pending).unwrap()[1], PKey::new(0x8005));
    }
}

#[test]
fn two_ports_are_independent() {
    let sim = Simulation::new(5);
    let card = card_with(&sim, CardType::ConnectX3, |model| model.dual_port = true);
    let Running { card, mut device } = Running::new(card, &Profile::minimal());
    sim.connect(card.port(2), sim.add_tap(sim::LinkLayer::InfiniBand));
    PortNumber::ALL
        .into_iter()
        .for_each(|port| open(&mut device, port));
    activate(&sim, &mut device, PortNumber::Two, Lid::new(9));
    let first = device.port(PORT).unwrap();
    assert_eq!(
        (first.state, first.lid),
        (PortState::NoLink, Lid::UNASSIGNED)
    );
    let pending = device.close_port(PortNumber::Two).unwrap();
    device.wait(pending).unwrap();
    assert_eq!(card.port_state(2), Some(sim::PortState::Down));
    assert_eq!(
        device.port(PortNumber::Two).unwrap().state,
        PortState::Closed
    );
}

#[test]
fn a_missing_port_and_a_wrong_link_layer_are_named() {
    let sim = Simulation::new(6);
    let Running { card, mut device } = running(&sim);
    let (port, needed) = (PortNumber::Two, LinkLayer::Ethernet);
    assert_eq!(device.open_port(port).err(), Some(Error::NoSuchPort(port)));
    let wrong = Error::WrongLinkLayer { port: PORT, needed };
    assert_eq!(device.set_gids(PORT, &[]).err(), Some(wrong));
    drop(device);
    let profile = Profile::minimal().link_layer(PORT, needed);
    assert_eq!(Device::open(card.platform(), &profile).err(), Some(wrong));
}

#[test]
fn capability_bits_are_added_to_the_firmwares_own_and_taken_away_again() {
    let sim = Simulation::new(7);
    let Running { mut device, .. } = running(&sim);
    open(&mut device, PORT);
    let own = device.port(PORT).unwrap().capabilities;
    assert!(!own.is_empty());
    let (sm, cm) = (
        PortCapabilities::SUBNET_MANAGER,
        PortCapabilities::CONNECTION_MANAGER,
    );
    for (bits, offered) in [(sm, true), (cm, true), (sm, false)] {
        drop(device.set_port_capabilities(PORT, bits, offered).unwrap());
    }
    settle(&sim, &mut device);
    assert_eq!(device.port(PORT).unwrap().capabilities, own | cm);
}

#[test]
fn the_profile_limits_the_mtu_that_a_port_offers() {
    let sim = Simulation::new(8);
    let profile = Profile::minimal().max_mtu(Mtu::Bytes2048);
    let Running { mut device, .. } = Running::new(sim.add_card(CardType::ConnectX3), &profile);
    let port_info = ask_agent(&mut device, PORT, &subnet_request(1, 0x15, 1));
    assert_eq!(
        Mtu::from_code(port_info[64 + 41] & 0xf),
        Some(Mtu::Bytes2048)
    );
    assert_eq!(device.port(PORT).unwrap().max_mtu, Mtu::Bytes2048);
}

#[test]
fn the_error_counters_show_a_pulled_cable() {
    let sim = Simulation::new(9);
    let ([mut a, _b], cable) = linked_pair(&sim, CardType::ConnectX3, &Profile::minimal());
    cable.unplug();
    await_state(&sim, &mut a.device, PORT, PortState::NoLink);
    let pending = a.device.port_errors(PORT).unwrap();
    assert_eq!(a.device.wait(pending).unwrap().link_downs, 1);
}

#[test]
fn a_device_that_only_polls_is_interrupted_once() {
    let sim = Simulation::new(10);
    let ([mut a, _b], cable) = linked_pair(&sim, CardType::ConnectX3, &Profile::minimal());
    for _ in 0..3 {
        cable.unplug();
        settle(&sim, &mut a.device);
        cable.plug_in();
        activate(&sim, &mut a.device, PORT, LIDS[0]);
    }
    // Its EQ starts armed, as Linux's does.
    assert_eq!(a.card.counters().interrupts, 1);
}

#[test]
fn a_sleeping_device_is_woken_by_each_event_through_msi_x() {
    let sim = Simulation::new(10);
    let profile = Profile::minimal().interrupts(true);
    let ([mut a, _b], cable) = linked_pair(&sim, CardType::ConnectX3, &profile);
    for _ in 0..3 {
        settle(&sim, &mut a.device);
        events(&mut a.device);
        let nap = Duration::from_millis(300);
        let sleep = |device: &mut Device<SimPlatform>| {
            let began = sim.now();
            device.sleep(began + nap).unwrap();
            sim.now().since(began)
        };
        // The first calls take the work and the interrupt that came while the device was being polled.
        sleep(&mut a.device);
        sleep(&mut a.device);
        assert_eq!(sleep(&mut a.device), nap);
        cable.unplug();
        assert!(sleep(&mut a.device) < nap);
        let event = PortEvent::State(PortState::NoLink);
        assert_eq!(
            a.device.wait_for_event(nap),
            Ok(Some(Event::Port { port: PORT, event }))
        );
        cable.plug_in();
        activate(&sim, &mut a.device, PORT, LIDS[0]);
    }
}

#[test]
fn events_keep_coming_after_many_passes_over_the_ring_and_uncollected_ones_are_counted() {
    let sim = Simulation::new(11);
    let ([mut a, _b], _) = linked_pair(&sim, CardType::ConnectX3, &Profile::minimal());
    settle(&sim, &mut a.device);
    events(&mut a.device);
    const CHANGES: usize = 1000;
    let commands = commands_during(&a.card, || {
        for _ in 0..CHANGES {
            set_port_info(&mut a.device, PORT, |info| info[51] |= 0x80);
        }
        settle(&sim, &mut a.device);
    });
    assert!(
        commands
            .iter()
            .all(|command| command.opcode == opcode(Opcode::MadIfc))
    );
    let seen = events(&mut a.device);
    let Event::Lost(lost) = seen[0] else {
        panic!("{:?}", seen[0]);
    };
    assert_eq!(lost as usize + seen.len() - 1, CHANGES);
}

#[test]
fn a_management_key_keeps_strangers_out_but_not_the_host_itself() {
    let sim = Simulation::new(12);
    let ([mut a, _b], _) = linked_pair(&sim, CardType::ConnectX3, &Profile::minimal());
    set_port_info(&mut a.device, PORT, |info| {
        info[7] = 0x55;
        // The protection level at which a Get needs the key too.
        info[34] |= 2 << 6;
    });
    let mut origin = MadOrigin::default();
    origin.lid = LIDS[1];
    let mut get = subnet_request(1, 0x15, 1);
    let mut ask = |mad: &[u8; 256], origin| {
        let pending = a.device.process_mad(PORT, mad, origin).unwrap();
        a.device.wait(pending).map(drop)
    };
    assert!(matches!(
        ask(&get, Some(&origin)),
        Err(Error::Command {
            status: Status::BAD_PACKET,
            ..
        })
    ));
    assert_eq!(ask(&get, None), Ok(()));
    get[31] = 0x55;
    assert_eq!(ask(&get, Some(&origin)), Ok(()));
}

#[test]
fn the_table_of_virtual_lanes_is_read_at_first_and_follows_the_subnet_manager() {
    const SL_TO_VL: u16 = 0x17;
    for card_type in [CardType::ConnectX2, CardType::ConnectX3] {
        let sim = Simulation::new(1);
        let ([Running { mut device, .. }, _peer], _) =
            linked_pair(&sim, card_type, &Profile::minimal());
        let first = ask_agent(&mut device, PORT, &subnet_request(1, SL_TO_VL, 0));
        let first: Vec<_> = first[64..72]
            .iter()
            .flat_map(|pair| [pair >> 4, pair & 0xf])
            .collect();
        assert_eq!(device.port(PORT).unwrap().virtual_lanes, *first);

        let mut set = subnet_request(2, SL_TO_VL, 0);
        set[64..72].copy_from_slice(&[0x03, 0x21, 0, 0, 0, 0, 0, 0x1f]);
        ask_agent(&mut device, PORT, &set);
        settle(&sim, &mut device);
        let lanes = [0, 3, 2, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 15];
        assert_eq!(device.port(PORT).unwrap().virtual_lanes, lanes);
        let (port, event) = (PORT, PortEvent::ServiceLevels);
        assert!(events(&mut device).contains(&Event::Port { port, event }));
    }
}

#[test]
fn a_port_that_is_activated_without_a_lid_is_not_active_until_it_has_one() {
    let sim = Simulation::new(1);
    let ([mut end, _other], _) = linked_pair(&sim, CardType::ConnectX3, &Profile::minimal());
    for (lid, state) in [(0u16, PortState::Armed), (9, PortState::Active)] {
        set_port_info(&mut end.device, PORT, |info| {
            info[16..18].copy_from_slice(&lid.to_be_bytes());
        });
        settle(&sim, &mut end.device);
        let port = end.device.port(PORT).unwrap();
        assert_eq!((port.lid, port.state), (Lid::new(lid), state));
    }
}
