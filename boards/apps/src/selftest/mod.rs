//! Starts a card, moves and checks data in loopback with each verb, and shuts the card down.
//!
//! It needs no peer and no subnet manager, and sends nothing meant for the cable.

mod guesses;
mod keys;
mod link;
mod platform;
mod queues;
mod recorder;
mod rig;
#[cfg(feature = "srq")]
mod shared;
mod steps;
mod transfers;

use core::cell::RefCell;

use bareverbs::hal::Platform;
use bareverbs::{Config, Node, PortNumber, Report};

use self::recorder::{RECORDS, Recorder, Recording};
use self::rig::{Driver, Rig};
use self::steps::Steps;
pub use self::steps::{Fault, Line, Outcome, Step, Summary};

/// Runs every step on `port`, and gives each line of the result to `print` as it comes.
///
/// The future never blocks for longer than the platform's pause, and any executor can poll it.
/// Dropping it shuts the card down. The platform comes back unless the node refused it outright.
pub async fn run<P: Platform>(
    platform: P,
    config: &Config,
    port: PortNumber,
    print: &mut dyn FnMut(&Line<'_>),
) -> (Summary, Option<P>) {
    test(platform, config, port, Steps::new(print), None).await
}

/// Like [`run`], and adds to `report` those lines, the summary, and all that passes between the
/// driver and the card. That takes table memory for 512 [`Record`](bareverbs::Record)s more.
pub async fn record<P: Platform>(
    platform: P,
    config: &Config,
    port: PortNumber,
    print: &mut dyn FnMut(&Line<'_>),
    report: &mut Report<'_>,
) -> (Summary, Option<P>) {
    report.port(port);
    let recording = RefCell::new(Recording::new(report, port));
    let mut first_failure = None;
    let mut print = |line: &Line<'_>| {
        if let Line::Step(step, outcome @ Outcome::Failed { .. }) = *line {
            first_failure.get_or_insert(Line::Step(step, outcome));
        }
        recording.comment(line);
        print(line);
    };
    let steps = Steps::new(&mut print);
    let (summary, platform) = test(platform, config, port, steps, Some(&recording)).await;
    recording.into_inner().finish();
    if let Some(line) = first_failure {
        report.comment(format_args!("first: {line}"));
    }
    report.comment(summary);
    (summary, platform)
}

async fn test<P: Platform>(
    mut platform: P,
    config: &Config,
    port: PortNumber,
    mut steps: Steps<'_>,
    recorder: Option<&dyn Recorder>,
) -> (Summary, Option<P>) {
    let checked = platform::check(&mut platform);
    steps.is_high = checked.is_ok_and(|address| address.0 > u32::MAX.into());
    if let Some((recorder, address)) = recorder.zip(checked.ok()) {
        recorder.comment(&format_args!(
            "the platform has DMA memory at bus address {address}"
        ));
    }
    if !steps.record(Step::Platform, checked.map(drop)) {
        return (steps.finish("the platform is unfit"), Some(platform));
    }
    let mut node = match Node::start(platform, config) {
        Ok(node) => node,
        Err(error) => {
            steps.record(Step::BringUp, Err(error.into()));
            return (steps.finish("the card did not start"), None);
        }
    };
    let recording = recorder.map_or(Ok(()), |_| node.start_recorder(RECORDS));
    let mut driver = Driver {
        node: &mut node,
        recorder,
    };
    let started = match recording {
        Ok(()) => driver.start().await,
        Err(error) => Err(error.into()),
    };
    let device = driver.node.device();
    steps.card = Some((device.capabilities().model, device.capabilities().firmware));
    match device.tolerated().filter(|_| started.is_ok()) {
        Some(refusal) => steps.end(Step::BringUp, Outcome::Tolerated(refusal)),
        None => _ = steps.record(Step::BringUp, started),
    }
    if started.is_ok() {
        steps.print(&Line::Card(device.capabilities()));
        verbs(&mut driver, port, &mut steps).await;
        // If the card refuses, the shutdown closes the port a moment later.
        let _ = link::release(&mut driver, port).await;
        steps.record(Step::TearDown, driver.stop().await);
    }
    (
        steps.finish("the card did not start"),
        Some(node.into_platform()),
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

async fn verbs<P: Platform>(driver: &mut Driver<'_, P>, port: PortNumber, steps: &mut Steps<'_>) {
    let recorder = driver.recorder;
    let rig = link::prepare(driver, port).await;
    let linked = rig.as_ref().is_ok_and(Rig::has_link);
    if let Ok(rig) = &rig {
        steps.print(&Line::Port(port, &rig.status));
    }
    steps.record(Step::Port, rig.as_ref().map(drop).map_err(|&fault| fault));
    let Ok(mut rig) = rig else {
        return steps.skip_to(Step::TearDown, "the port cannot be used");
    };
    let sent = attempt!(transfers::send, rig);
    // Whether a card loops packets back with no link is the card's own business.
    let needs_link = !linked && sent.is_err_and(Fault::is_silence);
    if let Some(recorder) = recorder.filter(|_| needs_link || (!linked && sent.is_ok())) {
        recorder.guess("loopback_needs_link", needs_link);
    }
    if needs_link {
        let reason = "the port has no link, and loops nothing back without one";
        return steps.skip_to(Step::TearDown, reason);
    }
    if !steps.record(Step::Send, sent) {
        return steps.skip_to(Step::TearDown, "a plain send failed");
    }
    macro_rules! step {
        ($step:ident, $run:path) => {
            if rig.driver.node.device().fault().is_some() {
                return steps.skip_to(Step::TearDown, "the card has failed");
            }
            steps.record(Step::$step, attempt!($run, rig));
        };
    }
    step!(Inline, transfers::inline);
    step!(Lists, transfers::lists);
    step!(Write, transfers::write);
    step!(Read, transfers::read);
    step!(Atomics, transfers::atomics);
    step!(Batch, transfers::batch);
    step!(Unreliable, queues::unreliable);
    step!(Datagram, queues::datagram);
    step!(Multicast, queues::multicast);
    #[cfg(feature = "srq")]
    {
        step!(SharedQueue, shared::queue);
        step!(Xrc, shared::xrc);
    }
    #[cfg(not(feature = "srq"))]
    steps.skip_to(Step::Events, "this build lacks the feature `srq`");
    step!(Events, queues::events);
    step!(Resize, queues::resize);
    step!(Flush, queues::drain_and_flush);
    step!(Queries, queues::queries);
    step!(Reregistration, keys::reregistration);
    step!(WindowType1, keys::window_type_1);
    step!(WindowType2, keys::window_type_2);
    step!(FastRegistration, keys::fast_registration);
    if let Some(recorder) = recorder.filter(|_| !steps.has_failed()) {
        guesses::ask(&mut rig, recorder).await;
    }
}
