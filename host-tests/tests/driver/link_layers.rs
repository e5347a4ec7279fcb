//! Ports that can be either kind, or neither.

use std::time::Duration;

use bareverbs_mlx4::{Device, Error, LinkLayer, Opcode, PortNumber, PortState, Profile, Status};
use bareverbs_sim::{self as sim, CardType, Fault, PortMode, SimCard, Simulation};

use crate::fixture::*;

/// A card that suggests InfiniBand, with `cable` on its port.
fn card_on(
    sim: &Simulation,
    mode: PortMode,
    cable: Option<sim::LinkLayer>,
    sensing_time: Duration,
) -> SimCard {
    let card = card_with(sim, CardType::ConnectX3, |model| {
        (model.port_modes, model.unknowns.sensing_time) = ([mode; 2], sensing_time);
    });
    if let Some(layer) = cable {
        sim.connect(&card, sim.add_tap(layer));
    }
    card
}

/// The port's link layer, and how often it was sensed.
fn start(card: &SimCard, profile: &Profile) -> (Running, LinkLayer, usize) {
    let mut running = None;
    let commands = commands_during(card, || running = Some(Running::new(card.clone(), profile)));
    let running = running.unwrap();
    let layer = running.device.port(PORT).unwrap().link_layer;
    let sensed = (commands.iter()).filter(|it| it.opcode == opcode(Opcode::SensePort));
    (running, layer, sensed.count())
}

const ETHERNET: Option<sim::LinkLayer> = Some(sim::LinkLayer::Ethernet);

#[test]
fn a_port_that_senses_gets_a_link_on_an_ethernet_switch_even_if_that_takes_a_while() {
    for time in [Duration::ZERO, Duration::from_millis(2500)] {
        let sim = Simulation::new(1);
        let card = card_on(&sim, PortMode::AutoSensing, ETHERNET, time);
        let (mut running, layer, _) = start(&card, &Profile::minimal());
        assert_eq!(layer, LinkLayer::Ethernet);
        open(&mut running.device, PORT);
        await_state(&sim, &mut running.device, PORT, PortState::Active);
        running.finish();
    }
}

#[test]
fn a_port_that_senses_nothing_takes_the_suggestion_after_three_seconds() {
    let sim = Simulation::new(2);
    let card = card_on(&sim, PortMode::AutoSensing, None, Duration::ZERO);
    let (running, layer, sensed) = start(&card, &Profile::minimal());
    assert_eq!((layer, sensed), (LinkLayer::InfiniBand, 61));
    assert_eq!(running.device.tolerated(), None);
}

#[test]
fn a_port_is_not_sensed_unless_its_firmware_asks_and_the_profile_leaves_it_open() {
    let chosen = Profile::minimal().link_layer(PORT, LinkLayer::InfiniBand);
    for (mode, profile) in [
        (PortMode::AutoSensing, chosen),
        (PortMode::Either, Profile::minimal()),
    ] {
        let sim = Simulation::new(3);
        let (_, layer, sensed) = start(&card_on(&sim, mode, ETHERNET, Duration::ZERO), &profile);
        assert_eq!((layer, sensed), (LinkLayer::InfiniBand, 0));
    }
}

#[test]
fn a_refusal_to_sense_is_tolerated_and_told() {
    let sim = Simulation::new(4);
    let card = card_on(&sim, PortMode::AutoSensing, ETHERNET, Duration::ZERO);
    card.inject(Fault::CommandFails {
        opcode: Some(opcode(Opcode::SensePort)),
        after: 0,
        status: sim::Status(Status::EXCEEDS_LIMIT.code()),
    });
    let (running, layer, _) = start(&card, &Profile::minimal());
    assert_eq!(layer, LinkLayer::InfiniBand);
    let refusal = running.device.tolerated().unwrap().to_string();
    assert!(refusal.starts_with("SENSE_PORT failed"), "{refusal}");
}

#[test]
fn a_port_with_no_link_layer_leaves_the_other_usable() {
    for [absent, other] in [PortNumber::ALL, [PortNumber::Two, PortNumber::One]] {
        let sim = Simulation::new(5);
        let card = card_with(&sim, CardType::ConnectX3, |model| {
            model.dual_port = true;
            model.port_modes[usize::from(absent.get()) - 1] = PortMode::Absent;
        });
        sim.connect(
            card.port(other.get()),
            sim.add_tap(sim::LinkLayer::InfiniBand),
        );
        let mut running = Running::new(card, &Profile::minimal());
        let device = &mut running.device;
        assert!(device.capabilities().ports().eq([other]));
        let refusal = device.open_port(absent).err();
        assert_eq!(refusal, Some(Error::NoLinkLayer(absent)));
        open(device, other);
        activate(&sim, device, other, LIDS[0]);
        running.finish();
    }
}

#[test]
fn a_card_with_no_usable_port_says_so() {
    let sim = Simulation::new(6);
    let card = card_on(&sim, PortMode::Absent, None, Duration::ZERO);
    let refusal = Device::open(card.platform(), &Profile::minimal()).err();
    assert_eq!(refusal, Some(Error::NoLinkLayer(PORT)));
    assert_left_clean(&card);
}
