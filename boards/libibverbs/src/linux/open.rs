//! Starts the card that the environment names, as `bareverbs run` sets it.

use alloc::boxed::Box;
use alloc::format;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt::Display;
use core::net::IpAddr;
use core::str::FromStr;

use bareverbs::driver::LinkLayer;
use bareverbs::{Config, IpAddress, ManagerScope, PortNumber, RoceVersion};
use bareverbs_hal::PciAddress;
use bareverbs_hal::vfio::Vfio;
use bareverbs_sim::{Member, MemberOptions};

use crate::card::Card;
use crate::device::{Core, Device, PROFILE};

type Result<T> = core::result::Result<T, Box<dyn core::error::Error>>;

const CONNECTIONS: u32 = 1024;
const LISTENERS: u16 = 256;
/// For rings. More is mapped when it is needed.
const RING_BYTES: usize = 8 << 20;

/// The value of `BAREVERBS_<name>`, unless that is unset or empty.
fn setting<T, E: Display>(
    name: &str,
    parse: impl Fn(&str) -> core::result::Result<T, E>,
) -> Result<Option<T>> {
    let text = std::env::var_os(format!("BAREVERBS_{name}")).unwrap_or_default();
    let text = text.to_string_lossy();
    let value = (!text.trim().is_empty())
        .then(|| parse(text.trim()))
        .transpose();
    Ok(value.map_err(|mistake| format!("BAREVERBS_{name}={text:?}: {mistake}"))?)
}

fn switch(name: &str) -> Result<bool> {
    let value = setting(name, |text| match text {
        "0" | "1" => Ok(text == "1"),
        _ => Err("expected 0 or 1"),
    })?;
    Ok(value == Some(true))
}

fn config(port: PortNumber) -> Result<Config> {
    let config = Config::for_connections(CONNECTIONS).listeners(LISTENERS);
    let link = setting("LINK", |text| match text {
        "ib" => Ok(None),
        "roce1" => Ok(Some(RoceVersion::V1)),
        "roce2" => Ok(Some(RoceVersion::V2)),
        _ => Err("expected ib, roce1 or roce2"),
    })?;
    let speaking = |layer| config.profile(PROFILE.link_layer(port, layer));
    Ok(match link {
        None => config.profile(PROFILE),
        Some(None) => speaking(LinkLayer::InfiniBand),
        Some(Some(version)) => speaking(LinkLayer::Ethernet).roce(version),
    })
}

pub(super) fn from_environment() -> Result<(Core, Option<Arc<Member>>)> {
    let device = setting("DEVICE", |text| {
        (text != "sim").then(|| text.parse()).transpose()
    })?;
    match device.flatten() {
        Some(address) => Ok((real(address)?, None)),
        None => simulated().map(|(core, member)| (core, Some(member))),
    }
}

fn simulated() -> Result<(Core, Arc<Member>)> {
    let mut options = MemberOptions::from_env()?;
    options.has_host_addresses = true;
    let member = Member::join(&options)?;
    let addresses = [
        IpAddress::new(member.ipv4().into(), Member::IPV4_PREFIX).unique(),
        IpAddress::new(member.ipv6().into(), Member::IPV6_PREFIX).unique(),
    ];
    // SAFETY: a member's card reads the process's memory as it is.
    let card = unsafe { Card::new(member.platform()) };
    let core = start(card, &config(PortNumber::One)?, PortNumber::One, &addresses)?;
    Ok((core, Arc::new(member)))
}

fn real(address: PciAddress) -> Result<Core> {
    let port = setting("CARD_PORT", PortNumber::from_str)?.unwrap_or(PortNumber::One);
    let scope = match switch("SUBNET_MANAGER")? {
        true => ManagerScope::Fabric,
        false => ManagerScope::Cable,
    };
    let config = config(port)?
        .take_over(switch("TAKE_OVER")?)
        .subnet_manager_on(port, scope);
    let gateway = setting("GATEWAY", IpAddr::from_str)?;
    let addresses = setting("IP", |text| -> core::result::Result<Vec<_>, _> {
        text.split(',')
            .map(|each| IpAddress::from_str(each.trim()))
            .collect()
    })?;
    let place = |own: IpAddress| match gateway {
        Some(gateway) if gateway.is_ipv4() == own.ip().is_ipv4() => own.port(port).gateway(gateway),
        _ => own.port(port),
    };
    let addresses: Vec<_> = addresses.into_iter().flatten().map(place).collect();
    let vfio = Vfio::open(address, config.dma_bytes() + RING_BYTES);
    let vfio = vfio.map_err(|error| format!("cannot open {address}: {error}"))?;
    // SAFETY: that is VFIO's own bus.
    start(unsafe { Card::new(vfio) }, &config, port, &addresses)
}

fn start(card: Card, config: &Config, port: PortNumber, addresses: &[IpAddress]) -> Result<Core> {
    let started = Device::start(card, config, port, addresses);
    Ok(started.map_err(|error| format!("cannot start the card: {error}"))?)
}
