//! Gives the port an address to loop back to, whether or not anyone is on the cable.

use core::time::Duration;

use bareverbs::driver::LinkLayer;
use bareverbs::driver::queue::Path;
use bareverbs::hal::Platform;
use bareverbs::loopback::{self, PortInfo};
use bareverbs::{Error, PortNumber, PortState, PortStatus};

use super::Fault;
use super::rig::{Driver, Rig};

/// Long enough for a link to train, and for a manager that is there to notice it.
const LINK_WAIT: Duration = Duration::from_secs(10);
const MANAGER_WAIT: Duration = Duration::from_secs(10);
const STATUS_WAIT: Duration = Duration::from_secs(10);
/// For a manager that has given the port a LID to route the rest of a large fabric.
const ACTIVATION_WAIT: Duration = Duration::from_secs(120);

pub(super) async fn prepare<'a, P: Platform>(
    driver: &'a mut Driver<'_, P>,
    port: PortNumber,
) -> Result<Rig<'a, P>, Fault> {
    let mut status = watch(driver, port, LINK_WAIT, |status| has_link(status.state)).await?;
    if let Some(recorder) = driver.recorder.filter(|_| has_link(status.state)) {
        recorder.link_is_up(status.link_layer, driver.node.now());
    }
    if status.link_layer == LinkLayer::InfiniBand {
        if has_link(status.state) {
            status = watch(driver, port, MANAGER_WAIT, is_active).await?;
        }
        if status.state != PortState::Active {
            status = address_it(driver, port, status.state).await?;
        }
    }
    let pd = driver.node.device_mut().create_pd()?;
    Ok(Rig {
        path: path_to_self(port, &status),
        driver: driver.reborrow(),
        status,
        pd,
        qps: [None; 2],
    })
}

impl<P: Platform> Rig<'_, P> {
    /// Takes up the LID that a subnet manager has given the port meanwhile, and says if one has.
    pub(super) fn follow_manager(&mut self) -> bool {
        let Ok(&status) = self.driver.node.port(self.path.port) else {
            return false;
        };
        let moved = status.lid.is_unicast() && status.lid != self.status.lid;
        if moved {
            self.status = status;
            self.path.lid = status.lid;
        }
        moved
    }
}

pub(super) fn has_link(state: PortState) -> bool {
    !matches!(state, PortState::Closed | PortState::NoLink)
}

fn is_active(status: &PortStatus) -> bool {
    status.state == PortState::Active
}

/// The port's status once it is `settled`, or else after `wait`.
async fn watch<P: Platform>(
    driver: &mut Driver<'_, P>,
    port: PortNumber,
    wait: Duration,
    settled: impl Fn(&PortStatus) -> bool,
) -> Result<PortStatus, Fault> {
    match driver
        .until(wait, "the port", |node| {
            Ok(settled(node.port(port)?).then_some(()))
        })
        .await
    {
        Ok(()) | Err(Fault::Stack(Error::TimedOut(_))) => Ok(*driver.node.port(port)?),
        Err(fault) => Err(fault),
    }
}

/// Does for this one port what a subnet manager would, unless one has begun to.
async fn address_it<P: Platform>(
    driver: &mut Driver<'_, P>,
    port: PortNumber,
    state: PortState,
) -> Result<PortStatus, Fault> {
    let states: &[PortState] = match state {
        PortState::NoManager => &[PortState::Armed, PortState::Active],
        PortState::Armed => &[PortState::Active],
        _ => &[PortState::NoLink],
    };
    let mut info = PortInfo::parse(driver.ask(|device| PortInfo::get(device, port)).await?)?;
    if info.is_managed() {
        return watch(driver, port, ACTIVATION_WAIT, is_active).await;
    }
    for &next in states {
        info = PortInfo::parse(
            driver
                .ask(|device| info.set_lid(device, port, next))
                .await?,
        )?;
    }
    let wanted = if has_link(state) {
        PortState::Active
    } else {
        state
    };
    let mut status = watch(driver, port, STATUS_WAIT, |status| {
        status.lid.is_unicast() && status.state == wanted
    })
    .await?;
    // A port with no link may announce nothing, which leaves the driver's copy as it was.
    if !status.lid.is_unicast() {
        status.lid = loopback::LID;
    }
    Ok(status)
}

/// Takes back the port's own LID.
pub(super) async fn release<P: Platform>(
    driver: &mut Driver<'_, P>,
    port: PortNumber,
) -> Result<(), Fault> {
    if driver.node.port(port)?.link_layer != LinkLayer::InfiniBand {
        return Ok(());
    }
    let info = PortInfo::parse(driver.ask(|device| PortInfo::get(device, port)).await?)?;
    if info.has_lid() {
        PortInfo::parse(driver.ask(|device| info.clear_lid(device, port)).await?)?;
    }
    Ok(())
}

fn path_to_self(port: PortNumber, status: &PortStatus) -> Path {
    #[cfg(feature = "roce")]
    if status.link_layer == LinkLayer::Ethernet {
        use bareverbs::driver::queue::{Ethernet, Global};
        let frame = Ethernet::new(
            0,
            status.mac,
            status.mac,
            bareverbs::driver::RoceVersion::V1,
        );
        return Path::ethernet(port, Global::new(0, status.gid, status.gid), frame);
    }
    Path::infiniband(port, status.lid)
}
