//! Operations that the firmware requires. The card records a violation for a false or late answer.

use bareverbs_mlx4::{Profile, ResourceKind};
use bareverbs_sim::{CardType, Fault, LinkLayer, Simulation};

use crate::fixture::*;

fn steering(last_byte: u8, attach: bool) -> Fault {
    Fault::SteeringRequired {
        port: 1,
        group: [0x01, 0x00, 0x5e, 0, 0, last_byte],
        attach,
    }
}

/// How many requests have been served and declined, once `faults` have all been raised at once.
fn answers(sim: &Simulation, running: &mut Running, faults: &[Fault]) -> (u64, u64) {
    faults.iter().for_each(|&fault| running.card.inject(fault));
    settle(sim, &mut running.device);
    let counters = running.card.counters();
    (counters.operations_served, counters.operations_declined)
}

fn on_ethernet(sim: &Simulation, card_type: CardType, profile: &Profile) -> Running {
    let card = card_with(sim, card_type, |model| {
        model.links = [LinkLayer::Ethernet; 2]
    });
    Running::new(card, profile)
}

#[test]
fn every_firmware_has_its_own_queue_pair_attached_and_detached() {
    for card_type in CardType::PROFILES {
        let sim = Simulation::new(1);
        let mut running = on_ethernet(&sim, card_type, &Profile::minimal());
        let requests = [steering(1, true), steering(2, true), steering(1, false)];
        assert_eq!(answers(&sim, &mut running, &requests), (3, 0));
        assert_eq!(events(&mut running.device), []);
        running.finish();
    }
}

#[test]
fn what_is_unknown_or_does_not_fit_is_declined() {
    let sim = Simulation::new(2);
    let profile = Profile::minimal().multicast_attachments(1);
    let mut running = on_ethernet(&sim, CardType::ConnectX3, &profile);
    let unknown = Fault::UnknownOperationRequired;
    let requests = [unknown, steering(1, true), steering(2, true)];
    assert_eq!(answers(&sim, &mut running, &requests), (1, 2));
    let usage = running.device.usage(ResourceKind::MulticastAttachment);
    assert_eq!(usage.used, 1);
    running.finish();
}
