use std::time::Duration;

use bareverbs::{Config, Node};
use bareverbs_manual::block;
use bareverbs_sim::{CardType, Fault, Simulation};

use crate::rig::*;

#[test]
fn a_node_that_hangs_says_what_it_last_did() -> Outcome {
    let sim = Simulation::new(1);
    let machine = sim.add_card(CardType::ConnectX3);
    machine.inject(Fault::Wedge);
    let (card, mut text) = (machine.platform(), String::new());
    block!("docs/report.md", "start_recorder");
    let unanswered = text.lines().rev().nth(1).unwrap();
    assert!(unanswered.contains("QUERY_FW"), "{text}");
    Ok(())
}
