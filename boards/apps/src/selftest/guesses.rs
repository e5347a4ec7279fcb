//! Asks the card what the simulator has to guess, where that can do no harm. No answer is wrong.

use core::time::Duration;

use bareverbs::driver::queue::QpOptions;
use bareverbs::driver::{Feature, Lid, LinkLayer};
use bareverbs::hal::Platform;
use bareverbs::loopback::PortInfo;
use bareverbs::{Error, PortState, Request};

use super::Fault;
use super::recorder::Recorder;
use super::rig::{Rig, sized};

/// Far longer than a packet takes to loop back.
const SETTLING: Duration = Duration::from_millis(20);
/// Far longer again, so that the question comes while the sender waits.
const RNR_DELAY: Duration = Duration::from_millis(300);

pub(super) async fn ask<P: Platform>(rig: &mut Rig<'_, P>, recorder: &dyn Recorder) {
    recorder.comment(&"what follows, up to tear-down, only asks about the simulator's guesses");
    let asked = async {
        retry_rewinds(rig, recorder).await?;
        if rig.status.link_layer == LinkLayer::InfiniBand {
            repeated_port_state(rig, recorder).await?;
            packet_source(rig, recorder).await?;
        }
        Ok::<_, Fault>(())
    };
    if let Err(fault) = asked.await {
        recorder.comment(&format_args!("the other guesses stay open: {fault}"));
    }
}

/// Sends to a queue pair that has no receive, and looks at the sender while it waits to try again.
async fn retry_rewinds<P: Platform>(
    rig: &mut Rig<'_, P>,
    recorder: &dyn Recorder,
) -> Result<(), Fault> {
    let (set, options) = (rig.set().await?, sized(QpOptions::reliable()));
    let mut pair = rig
        .join_by(set, [&options; 2], [rig.path; 2], |route| {
            route.rnr_delay(RNR_DELAY)
        })
        .await?;
    let before = rig.driver.ask(|device| device.query_qp(pair.near)).await?;
    pair.set.post(pair.near, Request::send(()))?;
    settle(rig).await?;
    let waiting = rig.driver.ask(|device| device.query_qp(pair.near)).await?;
    pair.set.receive(pair.far, 0, ())?;
    rig.delivery(&mut pair.set).await?;
    recorder.guess("retry_rewinds_psn", waiting.send_psn == before.send_psn);
    let is_rewound = waiting.send_wqe_counter == before.send_wqe_counter;
    recorder.guess("retry_rewinds_wqe_counter", is_rewound);
    Ok(())
}

/// Only on a port that the self-test has made active itself, and no subnet manager has since.
async fn repeated_port_state<P: Platform>(
    rig: &mut Rig<'_, P>,
    recorder: &dyn Recorder,
) -> Result<(), Fault> {
    let (port, active) = (rig.path.port, PortState::Active);
    let info = PortInfo::parse(rig.driver.ask(|device| PortInfo::get(device, port)).await?)?;
    if info.has_lid() && rig.driver.node.port(port)?.state == active {
        let answer = (rig.driver)
            .ask(|device| info.set_lid(device, port, active))
            .await?;
        let is_refused = PortInfo::parse(answer).is_err();
        recorder.guess("repeated_port_state_fails", is_refused);
    }
    Ok(())
}

/// The receiver is told of a peer at another LID. It is unreliable, so it sends nothing there.
async fn packet_source<P: Platform>(
    rig: &mut Rig<'_, P>,
    recorder: &dyn Recorder,
) -> Result<(), Fault> {
    rig.require(Feature::UnreliableConnection)?;
    let (set, options) = (rig.set().await?, sized(QpOptions::unreliable()));
    // Beyond the LIDs that any LMC gives the port.
    let stranger = Lid::new((rig.path.lid.get() ^ 0x100) | 1);
    let mut misled = rig.path;
    misled.lid = stranger;
    let paths = [rig.path, misled];
    let mut pair = (rig.join_by(set, [&options; 2], paths, |route| route)).await?;
    pair.set.receive(pair.far, 0, ())?;
    pair.set.post(pair.near, Request::send(()))?;
    settle(rig).await?;
    let has_arrived = core::iter::from_fn(|| pair.set.poll())
        .any(|completion| completion.is_receive() && completion.status().is_ok());
    recorder.guess("checks_packet_source", !has_arrived);
    Ok(())
}

async fn settle<P: Platform>(rig: &mut Rig<'_, P>) -> Result<(), Fault> {
    match rig.driver.until(SETTLING, "", |_| Ok(None)).await {
        Err(Fault::Stack(Error::TimedOut(_))) => Ok(()),
        outcome => outcome,
    }
}
