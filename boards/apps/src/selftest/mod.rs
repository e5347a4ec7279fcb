//! Starts a card, moves and checks data in loopback with each verb, and shuts the card down.
//!
//! It needs no peer and no subnet manager, and sends nothing meant for the cable.

mod keys;
mod link;
mod platform;
mod queues;
mod report;
mod rig;
#[cfg(feature = "srq")]
mod shared;
mod transfers;

use bareverbs::hal::Platform;
use bareverbs::{Config, Node, PortNumber};

pub use self::report::{Fault, Line, Outcome, Step, Summary};
use self::rig::{Driver, Rig};

/// Runs every step on `port`, and gives each line of the report to `print` as it comes.
///
/// The future never blocks for longer than the platform's pause, and any executor can poll it.
/// Dropping it shuts the card down. The platform comes back unless the node refused it outright.
pub async fn run<P: Platform>(
    mut platform: P,
    config: &Config,
    port: PortNumber,
    print: &mut dyn FnMut(&Line<'_>),
) -> (Summary, Option<P>) {
    let mut report = report::Report::new(print);
    let checked = platform::check(&mut platform);
    report.is_high = checked.is_ok_and(|address| address.0 > u32::MAX.into());
    if !report.record(Step::Platform, checked.map(drop)) {
        return (report.finish("the platform is unfit"), Some(platform));
    }
    let mut driver = match Node::start(platform, config) {
        Ok(node) => Driver(node),
        Err(error) => {
            report.record(Step::BringUp, Err(error.into()));
            return (report.finish("the card did not start"), None);
        }
    };
    if report.record(Step::BringUp, driver.start().await) {
        report.print(&Line::Card(driver.0.device().capabilities()));
        verbs(&mut driver, port, &mut report).await;
        // If the card refuses, the shutdown closes the port a moment later.
        let _ = link::release(&mut driver, port).await;
        report.record(Step::TearDown, driver.stop().await);
    }
    (
        report.finish("the card did not start"),
        Some(driver.0.into_platform()),
    )
}

/// Runs a step, and runs it again if it failed because a late subnet manager renumbered the port.
macro_rules! attempt {
    ($step:path, $rig:ident) => {{
        $rig.follow_manager();
        let mut may_repeat = true;
        loop {
            let outcome = $step(&mut $rig).await;
            if outcome.is_ok() || !core::mem::take(&mut may_repeat) || !$rig.follow_manager() {
                break outcome;
            }
        }
    }};
}

async fn verbs<P: Platform>(
    driver: &mut Driver<P>,
    port: PortNumber,
    report: &mut report::Report<'_>,
) {
    let rig = link::prepare(driver, port).await;
    let linked = rig.as_ref().is_ok_and(Rig::has_link);
    if let Ok(rig) = &rig {
        report.print(&Line::Port(port, &rig.status));
    }
    report.record(Step::Port, rig.as_ref().map(drop).map_err(|&fault| fault));
    let Ok(mut rig) = rig else {
        return report.skip_to(Step::TearDown, "the port cannot be used");
    };
    match attempt!(transfers::send, rig) {
        // Whether a card loops packets back with no link is the card's own business.
        Err(fault) if !linked && fault.is_silence() => {
            return report.skip_to(
                Step::TearDown,
                "the port has no link, and loops nothing back without one",
            );
        }
        sent if !report.record(Step::Send, sent) => {
            return report.skip_to(Step::TearDown, "a plain send failed");
        }
        _ => {}
    }
    report.record(Step::Inline, attempt!(transfers::inline, rig));
    report.record(Step::Lists, attempt!(transfers::lists, rig));
    report.record(Step::Write, attempt!(transfers::write, rig));
    report.record(Step::Read, attempt!(transfers::read, rig));
    report.record(Step::Atomics, attempt!(transfers::atomics, rig));
    report.record(Step::Batch, attempt!(transfers::batch, rig));
    report.record(Step::Unreliable, attempt!(queues::unreliable, rig));
    report.record(Step::Datagram, attempt!(queues::datagram, rig));
    report.record(Step::Multicast, attempt!(queues::multicast, rig));
    #[cfg(feature = "srq")]
    {
        report.record(Step::SharedQueue, attempt!(shared::queue, rig));
        report.record(Step::Xrc, attempt!(shared::xrc, rig));
    }
    #[cfg(not(feature = "srq"))]
    report.skip_to(Step::Events, "this build lacks the feature `srq`");
    report.record(Step::Events, attempt!(queues::events, rig));
    report.record(Step::Resize, attempt!(queues::resize, rig));
    report.record(Step::Flush, attempt!(queues::drain_and_flush, rig));
    report.record(Step::Queries, attempt!(queues::queries, rig));
    report.record(Step::Reregistration, attempt!(keys::reregistration, rig));
    report.record(Step::WindowType1, attempt!(keys::window_type_1, rig));
    report.record(Step::WindowType2, attempt!(keys::window_type_2, rig));
    report.record(
        Step::FastRegistration,
        attempt!(keys::fast_registration, rig),
    );
}
