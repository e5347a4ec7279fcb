//! Where a service is, and how people write that.

use core::fmt;
use core::net::{IpAddr, Ipv6Addr, SocketAddr};
use core::str::FromStr;

use bareverbs_mlx4::Gid;

use crate::cm::Service;
use crate::{PortSpace, ServiceId, Transport};

/// What to listen on or connect to.
///
/// The form decides what becomes of a request's private data:
///
/// | Form | Written | Private data |
/// |---|---|---|
/// | [service ID](Self::service) | `service:0x1234@fe80::2:c903:0:1` | 92 bytes, unchanged |
/// | [IP and port](Self::ip) | `10.0.0.2:7471`, `[fd00::2]:7471` | 56 bytes, unchanged |
/// | [GID and port](Self::gid) | `[fe80::2:c903:0:1]:7471` | 92 bytes that Linux would not alter or refuse |
///
/// A bracketed address in `fe80::/64` is taken for a GID, any other for IPv6; `gid:` or `ip:` in
/// front says otherwise. A listener needs no host: `service:0x1234`, `gid:7471`, `ip:7471`. A
/// suffix such as `/ib` names the [port space](Self::port_space).
///
/// ```
/// use bareverbs::{Address, Gid};
///
/// let gid: Gid = "fe80::2:c903:0:1".parse()?;
/// assert_eq!("[fe80::2:c903:0:1]:7471".parse(), Ok(Address::gid(gid, 7471)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias("rdma_addrinfo", "sockaddr_ib"))]
pub struct Address {
    form: Form,
    space: Option<PortSpace>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Form {
    Service(Gid, ServiceId),
    Ip(IpAddr, u16),
    Gid(Gid, u16),
}

/// The part of an address that says which port to reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Host {
    Gid(Gid),
    Ip(IpAddr),
}

impl Host {
    pub(crate) fn is_one_port(self) -> bool {
        match self {
            Self::Gid(gid) => gid != Gid::UNSPECIFIED && !gid.is_multicast(),
            Self::Ip(IpAddr::V4(ip)) if ip.is_broadcast() => false,
            Self::Ip(ip) => !ip.is_unspecified() && !ip.is_multicast() && !ip.is_loopback(),
        }
    }

    /// Refuses an address that no request could come to.
    pub(crate) fn check_listener(self) -> Result<(), crate::DeviceError> {
        Err(crate::DeviceError::Invalid(match self {
            Self::Ip(_) if !cfg!(feature = "ip") => {
                "listening by IP needs the feature `ipoib` or `roce`"
            }
            Self::Ip(ip) if !ip.is_unspecified() && !self.is_one_port() => {
                "no port can have a loopback, broadcast or multicast address to listen on"
            }
            _ => return Ok(()),
        }))
    }
}

const SPACES: [(&str, PortSpace); 4] = [
    ("tcp", PortSpace::Tcp),
    ("udp", PortSpace::Udp),
    ("ib", PortSpace::Ib),
    ("ipoib", PortSpace::Ipoib),
];

impl Address {
    const fn new(form: Form) -> Self {
        Self { form, space: None }
    }

    /// A plain service ID on the port `gid`. A listener ignores the GID.
    pub const fn service(gid: Gid, id: ServiceId) -> Self {
        Self::new(Form::Service(gid, id))
    }

    /// An IP address and port. A listener on `0.0.0.0` takes any IPv4 address, on `::` any at all.
    pub const fn ip(address: SocketAddr) -> Self {
        Self::new(Form::Ip(address.ip().to_canonical(), address.port()))
    }

    /// A GID and port, as Linux's `AF_IB`. A listener ignores the GID.
    pub const fn gid(gid: Gid, port: u16) -> Self {
        Self::new(Form::Gid(gid, port))
    }

    /// Puts the port in `space`; a service ID has none.
    ///
    /// Unless set, an IP port is in `Tcp` for reliable connections and `Udp` for datagrams, and
    /// everything else is in `Ib`.
    #[must_use]
    pub const fn port_space(mut self, space: PortSpace) -> Self {
        if !matches!(self.form, Form::Service(..)) {
            self.space = Some(space);
        }
        self
    }

    pub(crate) fn host(&self) -> Host {
        match self.form {
            Form::Service(gid, _) | Form::Gid(gid, _) => Host::Gid(gid),
            Form::Ip(ip, _) => Host::Ip(ip),
        }
    }

    pub(crate) fn to_service(self, transport: Transport) -> Service {
        let space = self.space.unwrap_or(match (self.form, transport) {
            (Form::Ip(..), Transport::Rc) => PortSpace::Tcp,
            (Form::Ip(..), Transport::Ud) => PortSpace::Udp,
            _ => PortSpace::Ib,
        });
        match self.form {
            Form::Service(_, id) => Service::Id(id),
            Form::Ip(ip, port) => Service::Ip {
                space,
                address: (ip, port).into(),
            },
            Form::Gid(_, port) => Service::Gid { space, port },
        }
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self::ip(address)
    }
}

/// Text that is no [`Address`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[error("{0}: write 10.0.0.2:7471, [fe80::2:c903:0:1]:7471 or service:0x1234@fe80::2:c903:0:1")]
pub struct ParseAddressError(&'static str);

fn parse_number(text: &str) -> Option<u64> {
    let (digits, radix) = text.strip_prefix("0x").map_or((text, 10), |hex| (hex, 16));
    let unsigned = !digits.starts_with('+');
    u64::from_str_radix(digits, radix).ok().filter(|_| unsigned)
}

fn parse_gid(text: &str) -> Result<Gid, ParseAddressError> {
    text.parse().map_err(|_| ParseAddressError("not a GID"))
}

fn parse_service(text: &str) -> Result<Form, ParseAddressError> {
    let (id, gid) = text.split_once('@').unwrap_or((text, "::"));
    let id = parse_number(id).ok_or(ParseAddressError("not a 64-bit service ID"))?;
    Ok(Form::Service(parse_gid(gid)?, ServiceId::new(id)))
}

/// Splits off the port. With `host_optional`, a lone port has the host `::`.
fn split_port(text: &str, host_optional: bool) -> Result<(&str, u16), ParseAddressError> {
    const FULL_FORM_COLONS: usize = 7;
    let missing = ParseAddressError("the host or the port is missing");
    let (host, port) = match text.rsplit_once(':') {
        None if host_optional => ("[::]", text),
        split => split.ok_or(missing)?,
    };
    let host = match host.strip_prefix('[') {
        Some(rest) => rest.strip_suffix(']').ok_or(missing)?,
        // Without brackets, only the full form shows that the last group is the port.
        None if host.contains("::") => return Err(missing),
        None if matches!(host.matches(':').count(), 0 | FULL_FORM_COLONS) => host,
        None => return Err(missing),
    };
    let port = parse_number(port).and_then(|port| port.try_into().ok());
    Ok((host, port.ok_or(ParseAddressError("not a 16-bit port"))?))
}

fn looks_like_gid(gid: Gid) -> bool {
    gid.prefix() == Gid::DEFAULT_PREFIX
}

fn parse_host_and_port(text: &str) -> Result<Form, ParseAddressError> {
    if let Some(rest) = text.strip_prefix("gid:") {
        let (host, port) = split_port(rest, true)?;
        return Ok(Form::Gid(parse_gid(host)?, port));
    }
    let forced = text.strip_prefix("ip:");
    let (host, port) = split_port(forced.unwrap_or(text), forced.is_some())?;
    match (host.parse(), host.parse()) {
        (Ok(gid), _) if forced.is_none() && looks_like_gid(gid) => Ok(Form::Gid(gid, port)),
        (_, Ok(ip)) => Ok(Form::Ip(IpAddr::to_canonical(&ip), port)),
        _ => Err(ParseAddressError("not an IP address or a GID")),
    }
}

impl FromStr for Address {
    type Err = ParseAddressError;

    fn from_str(text: &str) -> Result<Self, ParseAddressError> {
        if let Some(rest) = text.strip_prefix("service:") {
            return parse_service(rest).map(Self::new);
        }
        let Some((text, name)) = text.split_once('/') else {
            return parse_host_and_port(text).map(Self::new);
        };
        let space = SPACES.iter().find(|space| space.0 == name);
        let space = space.ok_or(ParseAddressError(
            "the port space is not tcp, udp, ib or ipoib",
        ))?;
        Ok(Self::new(parse_host_and_port(text)?).port_space(space.1))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.form {
            Form::Service(Gid::UNSPECIFIED, id) => write!(f, "service:{:#x}", id.get()),
            Form::Service(gid, id) => write!(f, "service:{:#x}@{gid}", id.get()),
            Form::Gid(Gid::UNSPECIFIED, port) => write!(f, "gid:{port}"),
            Form::Gid(gid, port) if looks_like_gid(gid) => write!(f, "[{gid}]:{port}"),
            Form::Gid(gid, port) => write!(f, "gid:[{}]:{port}", Ipv6Addr::from(gid)),
            Form::Ip(ip, port) if looks_like_gid(ip.into()) => write!(f, "ip:[{ip}]:{port}"),
            Form::Ip(ip, port) => SocketAddr::new(ip, port).fmt(f),
        }?;
        let space = SPACES.iter().find(|space| Some(space.1) == self.space);
        space.map_or(Ok(()), |(name, _)| write!(f, "/{name}"))
    }
}

#[cfg(test)]
mod tests {
    extern crate std;
    use std::string::ToString;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn addresses_are_read_as_people_write_them_and_shown_so_that_they_read_back() {
        let gid = |text: &str| text.parse::<Gid>().unwrap();
        let ip = |text: &str| Address::ip(text.parse().unwrap());
        let port = gid("fe80::2:c903:1b:9f11");
        let id = ServiceId::new(0x1234);
        for (text, address) in [
            ("10.0.0.2:7471", ip("10.0.0.2:7471")),
            ("[fd00::2]:7471", ip("[fd00::2]:7471")),
            ("ip:[fe80::1]:7471", ip("[fe80::1]:7471")),
            ("ip:7471", ip("[::]:7471")),
            ("10.0.0.2:1/ib", ip("10.0.0.2:1").port_space(PortSpace::Ib)),
            ("[fe80::2:c903:1b:9f11]:7", Address::gid(port, 7)),
            (
                "fe80:0000:0000:0000:0002:c903:001b:9f11:7",
                Address::gid(port, 7),
            ),
            (
                "0xfe800000000000000002c903001b9f11:7",
                Address::gid(port, 7),
            ),
            ("gid:[fec0::1]:7", Address::gid(gid("fec0::1"), 7)),
            ("gid:7", Address::gid(Gid::UNSPECIFIED, 7)),
            (
                "service:0x1234@fe80::2:c903:1b:9f11",
                Address::service(port, id),
            ),
            ("service:4660", Address::service(Gid::UNSPECIFIED, id)),
        ] {
            assert_eq!(text.parse(), Ok(address), "{text}");
            assert_eq!(address.to_string().parse(), Ok(address), "{text}");
        }
    }

    #[test]
    fn a_bad_address_is_refused_with_its_fault() {
        for (text, fault) in [
            ("", "missing"),
            ("10.0.0.2", "missing"),
            ("fe80::2:c903:1b:7471", "missing"),
            ("fe80:0:0:0:2:c903:1b:7471", "missing"),
            ("10.0.0.2:65536", "16-bit port"),
            ("10.0.0.2:+1", "16-bit port"),
            ("host:1", "not an IP address"),
            ("10.0.0.2:1/sctp", "port space"),
            ("service:ten", "service ID"),
            ("service:1@10.0.0.2", "not a GID"),
        ] {
            let error = text.parse::<Address>().unwrap_err().to_string();
            assert!(error.contains(fault), "{text}: {error}");
        }
    }

    proptest! {
        #[test]
        fn whatever_parses_reads_back(text in "(gid:|ip:|service:)?\\[?[0-9ef8:.xé]{0,12}\\]?[:@][0-9:]{0,4}(/ib)?") {
            if let Ok(address) = text.parse::<Address>() {
                prop_assert_eq!(address.to_string().parse(), Ok(address));
            }
        }
    }
}
