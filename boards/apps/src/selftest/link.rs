//! Gives the port an address to loop back to, whether or not anyone is on the cable.

use core::time::Duration;

use bareverbs::driver::queue::Path;
use bareverbs::driver::{Lid, LinkLayer};
use bareverbs::hal::Platform;
use bareverbs::internals::wire::smp::{LOOPBACK_LID, PortInfo, Smp, attribute, port_state};
use bareverbs::internals::wire::{Mad, view_mut};
use bareverbs::internals::wire::{class, method, status};
use bareverbs::{DeviceError, Error, PortNumber, PortState, PortStatus};
use zerocopy::transmute;

use super::Fault;
use super::rig::{Driver, Rig};

/// Long enough for a link to train, and for a manager that is there to notice it.
const LINK_WAIT: Duration = Duration::from_secs(10);
const MANAGER_WAIT: Duration = Duration::from_secs(10);
const STATUS_WAIT: Duration = Duration::from_secs(10);
/// For a manager that has given the port a LID to route the rest of a large fabric.
const ACTIVATION_WAIT: Duration = Duration::from_secs(120);

pub(super) async fn prepare<P: Platform>(
    driver: &mut Driver<P>,
    port: PortNumber,
) -> Result<Rig<'_, P>, Fault> {
    let mut status = watch(driver, port, LINK_WAIT, |status| has_link(status.state)).await?;
    if status.link_layer == LinkLayer::InfiniBand {
        if has_link(status.state) {
            status = watch(driver, port, MANAGER_WAIT, is_active).await?;
        }
        if status.state != PortState::Active {
            status = address_it(driver, port, status.state).await?;
        }
    }
    let pd = driver.0.device_mut().create_pd()?;
    Ok(Rig {
        path: path_to_self(port, &status),
        driver,
        status,
        pd,
    })
}

impl<P: Platform> Rig<'_, P> {
    /// Takes up the LID that a subnet manager has given the port meanwhile, and says if one has.
    pub(super) fn follow_manager(&mut self) -> bool {
        let Ok(&status) = self.driver.0.port(self.path.port) else {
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
    driver: &mut Driver<P>,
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
        Ok(()) | Err(Fault::Stack(Error::TimedOut(_))) => Ok(*driver.0.port(port)?),
        Err(fault) => Err(fault),
    }
}

/// Does for this one port what a subnet manager would, unless one has begun to.
async fn address_it<P: Platform>(
    driver: &mut Driver<P>,
    port: PortNumber,
    state: PortState,
) -> Result<PortStatus, Fault> {
    let states: &[u8] = match state {
        PortState::NoManager => &[port_state::ARMED, port_state::ACTIVE],
        PortState::Armed => &[port_state::ACTIVE],
        _ => &[port_state::UNCHANGED],
    };
    let mut mad = read_port(driver, port).await?;
    let info = port_info(&mut mad);
    if Lid::new(info.manager_lid.get()).is_unicast() || info.management_key != 0 {
        // A manager has begun, and the port is its to finish.
        return watch(driver, port, ACTIVATION_WAIT, is_active).await;
    }
    for &next in states {
        mad.header.method = method::SET;
        let info = port_info(&mut mad);
        info.lid.set(LOOPBACK_LID);
        info.manager_lid.set(LOOPBACK_LID);
        info.states = info
            .states
            .with_logical(next)
            .with_physical(port_state::UNCHANGED);
        exchange(driver, port, &mut mad).await?;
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
        status.lid = Lid::new(LOOPBACK_LID);
    }
    Ok(status)
}

/// Takes back the port's own LID. While the card shuts down, its firmware would show it to a manager.
pub(super) async fn release<P: Platform>(
    driver: &mut Driver<P>,
    port: PortNumber,
) -> Result<(), Fault> {
    if driver.0.port(port)?.link_layer != LinkLayer::InfiniBand {
        return Ok(());
    }
    let mut mad = read_port(driver, port).await?;
    let info = port_info(&mut mad);
    if !info.clear_loopback_lid() {
        return Ok(());
    }
    info.states.set_logical(port_state::UNCHANGED);
    info.states.set_physical(port_state::UNCHANGED);
    mad.header.method = method::SET;
    exchange(driver, port, &mut mad).await
}

fn port_info(mad: &mut Mad) -> &mut PortInfo {
    view_mut(&mut mad.body_mut::<Smp>().data)
}

async fn read_port<P: Platform>(driver: &mut Driver<P>, port: PortNumber) -> Result<Mad, Fault> {
    let mut mad = Mad::default();
    mad.begin(
        class::SUBNET_LID_ROUTED,
        method::GET,
        attribute::PORT_INFO,
        0,
    );
    mad.header.modifier.set(port.get().into());
    exchange(driver, port, &mut mad).await?;
    Ok(mad)
}

async fn exchange<P: Platform>(
    driver: &mut Driver<P>,
    port: PortNumber,
    mad: &mut Mad,
) -> Result<(), Fault> {
    *mad = transmute!(
        driver
            .ask(|device| device.process_mad(port, zerocopy::transmute_ref!(&*mad), None))
            .await?
    );
    match mad.status() {
        status::OK => Ok(()),
        status => Err(DeviceError::Management {
            attribute: attribute::PORT_INFO,
            status,
        }
        .into()),
    }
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
