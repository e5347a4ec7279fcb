use bareverbs::PortNumber;
use bareverbs_manual::block;
use bareverbs_sim::{CardType, Host, LinkLayer, Simulation};

use crate::rig::{Outcome, TIMEOUT, client};

block!("docs/fabrics.md", "fn in_tenant");

#[test]
fn an_address_and_a_connection_are_tied_to_a_partition() -> Outcome {
    let sim = Simulation::new(1);
    let card = sim.add_card(CardType::ConnectX3);
    sim.connect(&card, sim.add_end_port());
    let config = bareverbs::Config::new().subnet_manager(true);
    let mut node = client(card.platform(), &config)?;
    node.wait_for(TIMEOUT, "the table", |node| {
        Ok(node.is_in_partition(PortNumber::One, PKey::DEFAULT))
    })?;
    // The built-in manager has only the default partition.
    let refused = in_tenant(&mut node, "10.0.0.1/24".parse()?)
        .and_then(|connection| node.connect(&connection, "10.0.0.2:1".parse()?, b""));
    assert!(
        matches!(
            refused,
            Err(Error::Closed(bareverbs::Closed::NotInPartition { .. }))
        ),
        "{refused:?}"
    );
    Ok(())
}

#[test]
fn a_lossless_class_has_jumbo_frames() -> Outcome {
    block!("docs/fabrics.md", "pfc(1 << 3)");
    let sim = Simulation::new(1);
    let model = sim.next_model(CardType::ConnectX3Pro);
    let card = sim.add_card_with(model.with_link(LinkLayer::Ethernet), Host::default());
    sim.connect(&card, sim.add_switch(LinkLayer::Ethernet, 2).port(1));
    let mut node = client(card.platform(), &config)?;
    assert_eq!(node.port(PortNumber::One)?.mtu.bytes(), 4096);
    node.open(&options)?;
    Ok(())
}
