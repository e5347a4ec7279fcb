use bareverbs_sim::{CardType, LinkLayer, Simulation};

bareverbs_manual::block!("docs/subnet-manager.md", "fn join");

#[test]
fn a_cable_comes_up_and_a_switch_is_left_alone() {
    let sim = Simulation::new(1);
    let cards = [(); 2].map(|()| sim.add_card(CardType::ConnectX3));
    sim.connect(&cards[0], sim.add_end_port());
    sim.connect(&cards[1], sim.add_switch(LinkLayer::InfiniBand, 2).port(1));
    assert!(join(cards[0].platform()).is_ok());
    let refused = join(cards[1].platform());
    assert!(matches!(refused, Err(Error::PortNotActive { .. })));
}
