//! Where a disk is, and how people write that.

use core::fmt::{self, Write};
use core::net::{IpAddr, SocketAddr};
use core::str::FromStr;

/// How a target is spoken to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// NVMe over RDMA: `nvme+rdma://`, on port 4420.
    Nvme,
    /// iSCSI over RDMA: `iser://`, on port 3260.
    Iser,
}

impl Protocol {
    const ALL: [Self; 2] = [Self::Nvme, Self::Iser];

    /// What its URLs start with, before the `://`.
    pub const fn scheme(self) -> &'static str {
        match self {
            Self::Nvme => "nvme+rdma",
            Self::Iser => "iser",
        }
    }

    /// Reads an IP address, with the protocol's own port unless it has one.
    pub(crate) fn address(self, text: &str) -> Option<SocketAddr> {
        let port = match self {
            Self::Nvme => 4420,
            Self::Iser => 3260,
        };
        let bracketed = text.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
        let ip = match bracketed {
            Some(ip) => ip.parse().map(IpAddr::V6),
            None => text.parse().map(IpAddr::V4),
        };
        let address = ip.map_or_else(|_| text.parse(), |ip| Ok(SocketAddr::new(ip, port)));
        address.ok().filter(|address| address.port() != 0)
    }
}

/// The name of a target or of this host: an NQN or an iSCSI name.
///
/// It is shown as in a URL, so whatever a target calls itself stays one printable word.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Name(heapless::Vec<u8, { Self::MAX_LEN }>);

impl Name {
    /// The most bytes that either protocol allows.
    pub const MAX_LEN: usize = 223;

    pub(crate) fn new(bytes: &[u8]) -> Result<Self, ParseUrlError> {
        let name = heapless::Vec::from_slice(bytes).ok();
        let name = name.filter(|name| !name.is_empty() && !name.contains(&0));
        name.map(Self).ok_or(ParseUrlError::Name)
    }

    /// `text` is short, and has no zero.
    pub(crate) fn formatted(text: fmt::Arguments<'_>) -> Self {
        let mut name = heapless::Vec::new();
        _ = name.write_fmt(text);
        Self(name)
    }

    /// As it is on the wire.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

pub(crate) fn hex_byte(high: u8, low: u8) -> Option<u8> {
    let digit = |digit| char::from(digit).to_digit(16);
    Some((digit(high)? << 4 | digit(low)?) as u8)
}

impl FromStr for Name {
    type Err = ParseUrlError;

    fn from_str(text: &str) -> Result<Self, ParseUrlError> {
        let mut name = heapless::Vec::<u8, { Self::MAX_LEN }>::new();
        let mut rest = text.as_bytes();
        while let Some((&first, tail)) = rest.split_first() {
            let byte;
            (byte, rest) = match (first, tail) {
                (b'%', [high, low, tail @ ..]) => (hex_byte(*high, *low), tail),
                (b'%' | ..=b' ', _) => (None, tail),
                _ => (Some(first), tail),
            };
            let byte = byte.ok_or(ParseUrlError::Escape)?;
            name.push(byte).map_err(|_| ParseUrlError::Name)?;
        }
        Self::new(&name)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|&byte| {
            match byte.is_ascii_alphanumeric() || b"-._:+=@,".contains(&byte) {
                true => f.write_char(byte.into()),
                false => write!(f, "%{byte:02X}"),
            }
        })
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }
}

/// An address, a target there, or one of that target's disks.
///
/// | Names | NVMe | iSER |
/// |---|---|---|
/// | An address | `nvme+rdma://10.0.0.1` | `iser://[fd00::1]:3260` |
/// | A target | `nvme+rdma://10.0.0.1/NQN` | `iser://10.0.0.1/IQN` |
/// | A disk | `nvme+rdma://10.0.0.1/NQN/NSID` | `iser://10.0.0.1/IQN/LUN` |
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Url {
    pub(crate) protocol: Protocol,
    pub(crate) address: SocketAddr,
    pub(crate) name: Option<Name>,
    pub(crate) unit: Option<u32>,
}

impl Url {
    /// The protocol.
    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    /// The target's IP address and port.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The subsystem's NQN, or the iSCSI target's name.
    pub fn name(&self) -> Option<&[u8]> {
        self.name.as_ref().map(Name::as_bytes)
    }

    /// The namespace ID, or the LUN.
    pub fn unit(&self) -> Option<u32> {
        self.unit
    }

    /// A target that was discovered here. One that listens on every address is at this one.
    pub(crate) fn with_target(&self, name: Name, mut address: SocketAddr) -> Self {
        if address.ip().is_unspecified() {
            address.set_ip(self.address.ip());
        }
        Self {
            protocol: self.protocol,
            address,
            name: Some(name),
            unit: None,
        }
    }

    pub(crate) fn with_unit(&self, unit: u32) -> Self {
        Self {
            unit: Some(unit),
            ..self.clone()
        }
    }
}

impl FromStr for Url {
    type Err = ParseUrlError;

    fn from_str(text: &str) -> Result<Self, ParseUrlError> {
        let (scheme, rest) = text.trim().split_once("://").ok_or(ParseUrlError::Scheme)?;
        let is_named = |protocol: &Protocol| scheme.eq_ignore_ascii_case(protocol.scheme());
        let protocol = Protocol::ALL.into_iter().find(is_named);
        let protocol = protocol.ok_or(ParseUrlError::Scheme)?;
        let mut parts = rest.strip_suffix('/').unwrap_or(rest).splitn(3, '/');
        let host = parts.next().unwrap_or_default();
        if host.contains('@') {
            return Err(ParseUrlError::Credentials);
        }
        let address = protocol.address(host).ok_or(ParseUrlError::Address)?;
        let name = parts.next().map(str::parse).transpose()?;
        let unit = parts.next().map(|unit| match (protocol, unit.parse()) {
            (Protocol::Nvme, Ok(0 | u32::MAX) | Err(_)) => Err(ParseUrlError::Namespace),
            (_, unit) => unit.map_err(|_| ParseUrlError::Lun),
        });
        Ok(Self {
            protocol,
            address,
            name,
            unit: unit.transpose()?,
        })
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.protocol.scheme(), self.address)?;
        self.name.iter().try_for_each(|name| write!(f, "/{name}"))?;
        self.unit.iter().try_for_each(|unit| write!(f, "/{unit}"))
    }
}

impl fmt::Debug for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }
}

/// Why a text is no [`Url`] or [`Name`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ParseUrlError {
    /// It does not start with a known scheme.
    #[error("a disk's URL starts with nvme+rdma:// or iser://")]
    Scheme,
    /// The host is no IP address, or its port is none.
    #[error("the host must be an IP address, such as 10.0.0.1, 10.0.0.1:4420 or [fd00::1]")]
    Address,
    /// It has a user or a password.
    #[error("a URL holds no user or secret: give them as CHAP options")]
    Credentials,
    /// The name is empty, too long or has a zero byte.
    #[error("a name has 1 to 223 bytes, none of them zero")]
    Name,
    /// The name has a space, a control character, or a `%` without two hexadecimal digits.
    #[error("in a name, write a space as %20 and a percent sign as %25")]
    Escape,
    /// What follows an NQN is no namespace ID.
    #[error("the NQN must be followed by a namespace ID, from 1 to 4294967294")]
    Namespace,
    /// What follows an iSCSI name is no number.
    #[error("the target's name must be followed by a LUN, which is a decimal number")]
    Lun,
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::string::ToString;

    use super::*;

    #[test]
    fn what_is_left_out_is_filled_in_and_the_result_reads_back() {
        for (typed, shown) in [
            ("nvme+rdma://10.0.0.1", "nvme+rdma://10.0.0.1:4420"),
            (" ISER://10.0.0.1/\r\n", "iser://10.0.0.1:3260"),
            (
                "iser://[fd00::1]/iqn.a:b/0",
                "iser://[fd00::1]:3260/iqn.a:b/0",
            ),
            (
                "nvme+rdma://[::2]:1/a%2fé/7/",
                "nvme+rdma://[::2]:1/a%2F%C3%A9/7",
            ),
        ] {
            let url: Url = typed.parse().unwrap();
            assert_eq!((&*url.to_string(), shown.parse()), (shown, Ok(url)));
        }
    }

    #[test]
    fn each_mistake_has_its_own_error() {
        use ParseUrlError::*;
        let long = std::format!("iser://10.0.0.1/{}", "a".repeat(224));
        for (typed, error) in [
            ("10.0.0.1", Scheme),
            ("iscsi://10.0.0.1", Scheme),
            ("iser://", Address),
            ("iser://storage.example", Address),
            ("iser://fd00::1", Address),
            ("iser://10.0.0.1:0", Address),
            ("iser://me:secret@10.0.0.1/a/1", Credentials),
            ("iser://10.0.0.1//1", Name),
            ("iser://10.0.0.1/a%00", Name),
            (&long, Name),
            ("iser://10.0.0.1/a b", Escape),
            ("iser://10.0.0.1/a%2", Escape),
            ("iser://10.0.0.1/a/1/2", Lun),
            ("nvme+rdma://10.0.0.1/a/0", Namespace),
            ("nvme+rdma://10.0.0.1/a/4294967295", Namespace),
        ] {
            assert_eq!(typed.parse::<Url>(), Err(error), "{typed}");
        }
    }
}
