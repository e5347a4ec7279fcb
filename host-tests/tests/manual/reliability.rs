use bareverbs::NodeState;
use bareverbs_sim::{CardType, Fault, Simulation};

use crate::rig::{Outcome, TIMEOUT};

bareverbs_manual::block!("docs/reliability.md", "auto_restart(true)");

#[test]
fn the_node_restarts_its_failed_card() -> Outcome {
    let sim = Simulation::new(1);
    let card = sim.add_card(CardType::ConnectX3);
    let mut node = start(card.platform())?;
    let mut until = |wanted: fn(NodeState) -> bool| {
        let reached = sim.run_until(TIMEOUT, |now| {
            node.poll(now);
            wanted(node.state()).then_some(())
        });
        assert!(reached.is_some(), "{:?}", node.state());
    };
    until(|state| state == NodeState::Running);
    card.inject(Fault::FatalError);
    until(|state| matches!(state, NodeState::Recovering(_)));
    until(|state| state == NodeState::Running);
    Ok(())
}
