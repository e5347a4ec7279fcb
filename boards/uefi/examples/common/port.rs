//! The options that say how the card's port joins its network.

use core::net::IpAddr;

use bareverbs::driver::LinkLayer;
use bareverbs::{Config, IpAddress, ManagerScope, PKey, PortNumber, Profile, RoceVersion};

use super::words::{Fault, Settings, Words, value, value_by};

#[derive(Debug)]
pub(crate) struct PortOptions {
    pub(crate) port: PortNumber,
    pub(crate) pkey: Option<PKey>,
    address: Option<IpAddress>,
    gateway: Option<IpAddr>,
    vlan: Option<u16>,
    mtu: Option<u16>,
    link: Option<(LinkLayer, Option<RoceVersion>)>,
    scope: ManagerScope,
}

impl PortOptions {
    pub(crate) fn new() -> Self {
        Self {
            port: PortNumber::One,
            pkey: None,
            address: None,
            gateway: None,
            vlan: None,
            mtu: None,
            link: None,
            scope: ManagerScope::Cable,
        }
    }

    pub(crate) fn address(&self, default: Option<IpAddress>) -> Result<IpAddress, Fault> {
        let missing = || Fault::new("give this machine's address, such as 10.0.0.2/24");
        let address = self
            .address
            .or(default)
            .ok_or_else(missing)?
            .port(self.port);
        let address = self.pkey.map_or(address, |it| address.partition(it));
        let address = self.vlan.map_or(address, |it| address.vlan(it));
        Ok(self.gateway.map_or(address, |it| address.gateway(it)))
    }

    pub(crate) fn config(&self) -> Config {
        let profile = Profile::minimal();
        let profile = self.mtu.map_or(profile, |it| profile.ethernet_mtu(it));
        let Some((layer, roce)) = self.link else {
            return Config::minimal().profile(profile);
        };
        let config = Config::minimal().profile(profile.link_layer(self.port, layer));
        roce.map_or(config, |version| config.roce(version))
    }

    /// `config` with the subnet manager that was asked for.
    pub(crate) fn managing(&self, config: Config) -> Config {
        config.subnet_manager_on(self.port, self.scope)
    }
}

impl Settings for PortOptions {
    fn take<'a>(&mut self, word: &'a str, rest: Words<'a, '_>) -> Result<bool, Fault> {
        match word {
            "--subnet-manager" => self.scope = ManagerScope::Fabric,
            "--no-subnet-manager" => self.scope = ManagerScope::Off,
            "--card-port" => self.port = value(word, rest, "1 or 2")?,
            "--link" => self.link = Some(value_by(word, rest, "ib, roce1 or roce2", link)?),
            "--ip" => self.address = Some(value(word, rest, "an address such as 10.0.0.2/24")?),
            "--gateway" => self.gateway = Some(value(word, rest, "an IP address")?),
            "--vlan" => self.vlan = Some(value(word, rest, "a number from 1 to 4094")?),
            "--mtu" => self.mtu = Some(value(word, rest, "a number of bytes, such as 9000")?),
            "--pkey" => self.pkey = Some(value_by(word, rest, "a P_Key such as 0x8001", pkey)?),
            _ if is_address(word) => {
                let refuse = |why| Fault::new(format_args!("{word}: {why}"));
                self.address = Some(word.parse().map_err(refuse)?);
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}

/// Also true of a mistyped one, so that it is not passed over as the image's name.
fn is_address(word: &str) -> bool {
    let host = word.split('/').next().unwrap_or(word);
    let is_numeric = host.chars().all(|it| it.is_ascii_digit() || it == '.');
    host.parse::<IpAddr>().is_ok() || is_numeric && host.matches('.').count() >= 2
}

fn link(word: &str) -> Option<(LinkLayer, Option<RoceVersion>)> {
    match word {
        "ib" => Some((LinkLayer::InfiniBand, None)),
        "roce1" => Some((LinkLayer::Ethernet, Some(RoceVersion::V1))),
        "roce2" => Some((LinkLayer::Ethernet, Some(RoceVersion::V2))),
        _ => None,
    }
}

fn pkey(word: &str) -> Option<PKey> {
    let digits = word.strip_prefix("0x").or(word.strip_prefix("0X"));
    let key = PKey::new(u16::from_str_radix(digits.unwrap_or(word), 16).ok()?);
    (key.partition() != 0).then_some(key)
}
