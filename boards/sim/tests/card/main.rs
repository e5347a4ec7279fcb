//! The simulated card, driven register by register.

#[macro_use]
mod breaches;

mod agents;
mod bring_up;
mod completions;
mod control_order;
mod ethernet;
mod events;
mod faults;
mod firmware_rules;
mod junk;
mod keys;
mod platform;
mod profiles;
mod queue_rules;
mod reliable;
mod report;
mod rig;
mod roce;
mod sensing;
#[cfg(target_os = "linux")]
mod server;
mod store_order;
mod switches;
mod unreliable;
mod verbs;

use bareverbs_sim::Rule;

#[test]
fn every_rule_has_a_test_that_breaks_it() {
    let broken = [
        firmware_rules::BROKEN,
        queue_rules::BROKEN,
        store_order::BROKEN,
        control_order::BROKEN,
        platform::BROKEN,
    ]
    .concat();
    let untested: Vec<_> = Rule::ALL
        .iter()
        .filter(|rule| !broken.contains(rule))
        .collect();
    assert!(untested.is_empty(), "no test breaks {untested:?}");
}
