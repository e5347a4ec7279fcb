//! The other kinds of queue, their events and their states.

use core::time::Duration;

use bareverbs::driver::queue::{Destination, GRH_LEN, Global, Path, QpOptions, QpState, Wake};
use bareverbs::driver::{Event, Feature, Lid, LinkLayer, QKey, QpEvent, Qpn};
use bareverbs::hal::Platform;
use bareverbs::{Access, Failure, Gid, Request};

use super::Fault;
use super::rig::{
    DEPTH, LONG, Rig, SHORT, expect, has_event, pattern, received, sized, verify, verify_exposed,
};

const QKEY: QKey = QKey::new(0x5e1f_7e57);
/// A transient, link-local group that nobody has joined, so that no switch forwards it.
const GROUP: Gid = Gid::new(*b"\xff\x12bareverbs test");
const GROUP_LID: Lid = Lid::new(0xfffe);
const MODERATION: Duration = Duration::from_micros(100);

pub(super) async fn unreliable<P: Platform>(rig: &mut Rig<'_, P>) -> Result<(), Fault> {
    rig.require(Feature::UnreliableConnection)?;
    let (set, options) = (
        rig.set().await?,
        sized(QpOptions::unreliable()).access(Access::REMOTE_WRITE),
    );
    let mut pair = rig.join(set, &options, &options).await?;
    let blank = rig.blank(LONG)?;
    let target = rig.expose(blank, Access::REMOTE_WRITE).await?;
    pair.set.post(
        pair.near,
        Request::write(rig.patterned(20, LONG)?, target.remote()),
    )?;
    rig.success(&mut pair.set).await?;
    // Nothing acknowledges the write, but it lands before the message that follows it.
    rig.exchange(&mut pair, 21, LONG).await?;
    verify_exposed(&target, pattern(20))
}

pub(super) async fn datagram<P: Platform>(rig: &mut Rig<'_, P>) -> Result<(), Fault> {
    send_datagram(rig, rig.path, None).await
}

pub(super) async fn multicast<P: Platform>(rig: &mut Rig<'_, P>) -> Result<(), Fault> {
    rig.require(Feature::Multicast)?;
    let mut path = rig.path.global(Global::new(0, rig.status.gid, GROUP));
    path.lid = GROUP_LID;
    #[cfg(feature = "roce")]
    if let Some(frame) = &mut path.ethernet {
        let [.., a, b, c, d] = GROUP.octets();
        frame.destination = bareverbs::driver::MacAddress::new([0x33, 0x33, a, b, c, d]);
    }
    send_datagram(rig, path, Some(GROUP)).await
}

async fn send_datagram<P: Platform>(
    rig: &mut Rig<'_, P>,
    path: Path,
    group: Option<Gid>,
) -> Result<(), Fault> {
    let (mut set, options) = (
        rig.set().await?,
        sized(QpOptions::datagram(path.port, QKEY)),
    );
    let (near, far) = (
        rig.qp(&mut set, &options).await?,
        rig.qp(&mut set, &options).await?,
    );
    if let Some(group) = group {
        rig.driver
            .ask(|device| device.attach_multicast(far.number(), group))
            .await?;
    }
    let destination = Destination::new(
        &rig.pd,
        &path,
        group.map_or(far.number(), |_| Qpn::MULTICAST),
        QKEY,
    );
    set.receive(far, 0, rig.blank(GRH_LEN + SHORT)?)?;
    set.post(
        near,
        Request::send(rig.patterned(22, SHORT)?).to(&destination),
    )?;
    let message = rig.delivery(&mut set).await?;
    expect(message.sender().qpn() == near.number(), "sender")?;
    verify(
        received(&message).get(GRH_LEN..).unwrap_or_default(),
        22,
        SHORT,
    )?;
    if let Some(group) = group {
        rig.driver
            .ask(|device| device.detach_multicast(far.number(), group))
            .await?;
    }
    Ok(())
}

pub(super) async fn events<P: Platform>(rig: &mut Rig<'_, P>) -> Result<(), Fault> {
    let mut pair = rig.reliable().await?;
    let woken = Event::Completion(pair.set.number());
    pair.set.arm(Wake::Solicited);
    rig.exchange(&mut pair, 25, SHORT).await?;
    rig.driver.ask(|device| device.query_qp(pair.far)).await?;
    expect(
        !has_event(rig.driver.node, |event| event == woken),
        "event for a message that was not solicited",
    )?;

    pair.set.receive(pair.far, 0, ())?;
    pair.set.post(pair.near, Request::send(()).solicited())?;
    rig.event("the event of a solicited message", |event| event == woken)
        .await?;
    rig.delivery(&mut pair.set).await?;

    // Fewer entries come than the count, so only the delay can raise this event.
    rig.driver
        .ask(|device| device.moderate_queue_set(&pair.set, DEPTH as u16, MODERATION))
        .await?;
    pair.set.arm(Wake::Any);
    rig.exchange(&mut pair, 26, SHORT).await?;
    rig.event("a moderated event", |event| event == woken).await
}

pub(super) async fn resize<P: Platform>(rig: &mut Rig<'_, P>) -> Result<(), Fault> {
    let mut pair = rig.reliable().await?;
    pair.set.receive(pair.far, 0, rig.blank(SHORT)?)?;
    pair.set
        .post(pair.near, Request::send(rig.patterned(27, SHORT)?))?;
    rig.driver
        .ask(|device| device.resize_queue_set(&mut pair.set, 32 * DEPTH))
        .await?;
    verify(received(&rig.delivery(&mut pair.set).await?), 27, SHORT)?;
    rig.exchange(&mut pair, 28, SHORT).await
}

pub(super) async fn drain_and_flush<P: Platform>(rig: &mut Rig<'_, P>) -> Result<(), Fault> {
    let mut pair = rig.reliable().await?;
    rig.driver.ask(|device| device.pause_qp(pair.near)).await?;
    rig.event("the send queue to drain", |event| {
        matches!(
            event,
            Event::Qp {
                event: QpEvent::SendQueueDrained,
                ..
            }
        )
    })
    .await?;
    rig.driver.ask(|device| device.resume_qp(pair.near)).await?;
    rig.exchange(&mut pair, 29, SHORT).await?;

    pair.set.receive(pair.far, 0, rig.blank(SHORT)?)?;
    rig.driver.ask(|device| device.flush_qp(pair.far)).await?;
    let flushed = rig.completion(&mut pair.set).await?;
    expect(
        flushed.status() == Err(Failure::Flushed) && flushed.buffer().is_some(),
        "completion of a flushed receive",
    )
}

pub(super) async fn queries<P: Platform>(rig: &mut Rig<'_, P>) -> Result<(), Fault> {
    let mut pair = rig.reliable().await?;
    rig.exchange(&mut pair, 30, SHORT).await?;
    let far = rig.driver.ask(|device| device.query_qp(pair.far)).await?;
    expect(
        far.state == QpState::ReadyToSend && far.peer == pair.near.number(),
        "state or peer of a queue pair",
    )?;
    if rig.status.link_layer == LinkLayer::InfiniBand {
        // Loopback may or may not be counted, so it is enough that the counters can be read.
        rig.driver
            .ask(|device| device.port_errors(rig.path.port))
            .await?;
        rig.driver
            .ask(|device| device.port_traffic(rig.path.port))
            .await?;
    }
    Ok(())
}
