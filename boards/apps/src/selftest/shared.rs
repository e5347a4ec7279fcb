//! Shared receive queues, and XRC.

use bareverbs::Request;
use bareverbs::driver::queue::{QpOptions, SrqOptions};
use bareverbs::driver::{Event, Feature};
use bareverbs::hal::Platform;

use super::Fault;
use super::rig::{DEPTH, LONG, Rig, SHORT, expect, received, sized, verify};

pub(super) async fn queue<P: Platform>(rig: &mut Rig<'_, P>) -> Result<(), Fault> {
    const RECEIVES: u8 = 4;
    rig.require(Feature::SharedReceiveQueue)?;
    let mut set = rig.set().await?;
    let srq = rig
        .driver
        .ask(|device| device.create_srq(&mut set, &rig.pd, &SrqOptions::new(DEPTH)))
        .await?;
    let options = sized(QpOptions::reliable()).srq(srq);
    let mut pair = rig.join(set, &options, &options).await?;
    for _ in 0..RECEIVES {
        pair.set.receive_shared(srq, 0, rig.blank(SHORT)?)?;
    }
    rig.driver
        .ask(|device| device.arm_srq(&pair.set, srq, 2))
        .await?;
    for (seed, sender) in (0..RECEIVES).zip([pair.near, pair.far].into_iter().cycle()) {
        pair.set
            .post(sender, Request::send(rig.patterned(seed, SHORT)?))?;
        verify(received(&rig.delivery(&mut pair.set).await?), seed, SHORT)?;
    }
    rig.event("the limit event", |event| {
        event == Event::SrqLimit(srq.number())
    })
    .await
}

pub(super) async fn xrc<P: Platform>(rig: &mut Rig<'_, P>) -> Result<(), Fault> {
    rig.require(Feature::Xrc)?;
    let (mut set, domain) = (
        rig.set().await?,
        rig.driver.node.device_mut().create_xrc_domain()?,
    );
    let options = SrqOptions::new(DEPTH).xrc(&domain);
    let first = rig
        .driver
        .ask(|device| device.create_srq(&mut set, &rig.pd, &options))
        .await?;
    let second = rig
        .driver
        .ask(|device| device.create_srq(&mut set, &rig.pd, &options))
        .await?;
    let mut pair = rig
        .join(
            set,
            &sized(QpOptions::xrc_initiator()),
            &QpOptions::xrc_target(&domain),
        )
        .await?;
    for srq in [first, second] {
        pair.set.receive_shared(srq, 0, rig.blank(LONG)?)?;
    }
    for (seed, srq) in [(23, second), (24, first)] {
        pair.set.post(
            pair.near,
            Request::send(rig.patterned(seed, LONG)?).srq(srq.number()),
        )?;
        let message = rig.delivery(&mut pair.set).await?;
        expect(message.srq() == Some(srq), "shared receive queue")?;
        verify(received(&message), seed, LONG)?;
    }
    Ok(())
}
