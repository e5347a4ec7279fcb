//! Addresses of ports.

use core::{
    fmt,
    net::{IpAddr, Ipv6Addr},
    str::FromStr,
};

use super::{ParseIdError, parse_digits, strip_hex_prefix};

/// Exactly `groups` groups of up to `digits` hexadecimal digits, between colons or dashes.
fn parse_groups(text: &str, groups: usize, digits: usize) -> Option<u64> {
    let mut parts = text.split([':', '-']);
    let value = (0..groups).try_fold(0, |value, _| {
        let part = parts.next().filter(|part| part.len() <= digits)?;
        Some(value << (4 * digits) | parse_digits(part, 16)?)
    });
    value.filter(|_| parts.next().is_none())
}

macro_rules! debug_as_display {
    ($($name:ident),*) => {$(
        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, concat!(stringify!($name), "({})"), self)
            }
        }
    )*};
}
debug_as_display!(Guid, Gid, MacAddress);

/// The worldwide unique name of a card or a port.
///
/// It is shown as `ibstat` shows it (`0x0002c903001b9f10`) and also parsed as `ibv_devinfo`
/// shows it (`0002:c903:001b:9f10`).
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Guid(u64);

impl Guid {
    /// The GUID with this value.
    #[must_use]
    pub const fn new(value: u64) -> Self {
        Self(value)
    }

    /// The plain number.
    #[must_use]
    pub const fn get(self) -> u64 {
        self.0
    }
}

impl fmt::Display for Guid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#018x}", self.0)
    }
}

impl FromStr for Guid {
    type Err = ParseIdError;

    fn from_str(text: &str) -> Result<Self, ParseIdError> {
        let expected = "a GUID, such as 0x0002c903001b9f10 or 0002:c903:001b:9f10";
        match strip_hex_prefix(text) {
            Some(digits) => parse_digits(digits, 16),
            None if text.len() == 16 && !text.contains(':') => parse_digits(text, 16),
            None => parse_groups(text, 4, 4).or_else(|| parse_groups(text, 8, 2)),
        }
        .map(Self)
        .ok_or(ParseIdError { expected })
    }
}

/// A global identifier: the 128-bit address of a port or a multicast group.
///
/// It is written like an IPv6 address. On RoCE it is one, with IPv4 in its mapped form.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gid {
    prefix: u64,
    guid: Guid,
}

#[cfg(feature = "defmt")]
impl defmt::Format for Gid {
    fn format(&self, f: defmt::Formatter<'_>) {
        defmt::write!(f, "{=u64:016x}:{=u64:016x}", self.prefix, self.guid.0);
    }
}

impl Gid {
    /// All zeros: no address.
    pub const UNSPECIFIED: Self = Self::from_parts(0, Guid(0));
    /// The subnet prefix that a port has unless a subnet manager sets another.
    pub const DEFAULT_PREFIX: u64 = 0xfe80 << 48;

    /// The GID with these bytes, in wire order.
    #[must_use]
    pub const fn new(octets: [u8; 16]) -> Self {
        let bits = u128::from_be_bytes(octets);
        Self::from_parts((bits >> u64::BITS) as u64, Guid(bits as u64))
    }

    /// [`new`](Self::new) for a field of a packet. Unaligned, that is long on some CPUs, so there
    /// is one copy of it.
    #[inline(never)]
    pub const fn read(field: &[u8; 16]) -> Self {
        // Or the optimiser moves the loads back out into each caller.
        Self::new(*core::hint::black_box(field))
    }

    /// The GID of the port `guid` in the subnet `prefix`.
    #[must_use]
    pub const fn from_parts(prefix: u64, guid: Guid) -> Self {
        Self { prefix, guid }
    }

    /// The bytes, in wire order.
    #[must_use]
    pub const fn octets(self) -> [u8; 16] {
        ((self.prefix as u128) << u64::BITS | self.guid.0 as u128).to_be_bytes()
    }

    /// The reverse of [`read`](Self::read).
    #[inline(never)]
    pub fn write(self, field: &mut [u8; 16]) {
        *field = self.octets();
    }

    /// The upper half: the subnet prefix.
    #[must_use]
    pub const fn prefix(self) -> u64 {
        self.prefix
    }

    /// The lower half: the port's GUID.
    #[must_use]
    pub const fn guid(self) -> Guid {
        self.guid
    }

    /// Whether this names a multicast group.
    #[must_use]
    pub const fn is_multicast(self) -> bool {
        self.prefix.to_be_bytes()[0] == 0xff
    }

    /// The IP address that this GID stands for on RoCE.
    #[must_use]
    pub fn to_ip(self) -> IpAddr {
        Ipv6Addr::from(self).to_canonical()
    }
}

impl From<Ipv6Addr> for Gid {
    fn from(address: Ipv6Addr) -> Self {
        Self::new(address.octets())
    }
}

impl From<IpAddr> for Gid {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => {
                Self::from_parts(0, Guid(0xffff << u32::BITS | u64::from(address.to_bits())))
            }
            IpAddr::V6(address) => address.into(),
        }
    }
}

impl From<Gid> for Ipv6Addr {
    fn from(gid: Gid) -> Self {
        gid.octets().into()
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(*self).fmt(f)
    }
}

impl FromStr for Gid {
    type Err = ParseIdError;

    fn from_str(text: &str) -> Result<Self, ParseIdError> {
        let expected = "a GID, such as fe80::2:c903:1b:9f11";
        match strip_hex_prefix(text) {
            // opensm and saquery also print the 32 digits in one run.
            Some(digits) if digits.len() == 32 => digits.split_at_checked(16).and_then(|halves| {
                let guid = Guid(parse_digits(halves.1, 16)?);
                Some(Self::from_parts(parse_digits(halves.0, 16)?, guid))
            }),
            _ => text.parse::<Ipv6Addr>().ok().map(Self::from),
        }
        .ok_or(ParseIdError { expected })
    }
}

/// An Ethernet address.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct MacAddress([u8; 6]);

impl MacAddress {
    /// The address of every station on the link.
    pub const BROADCAST: Self = Self([0xff; 6]);

    /// The address with these bytes, in wire order.
    #[must_use]
    pub const fn new(octets: [u8; 6]) -> Self {
        Self(octets)
    }

    /// The bytes, in wire order.
    #[must_use]
    pub const fn octets(self) -> [u8; 6] {
        self.0
    }

    /// Whether this names a group, as the broadcast address does too.
    #[must_use]
    pub const fn is_multicast(self) -> bool {
        self.0[0] & 1 != 0
    }

    /// The modified EUI-64 that is the GUID of a RoCE port with this address.
    #[must_use]
    pub const fn to_guid(self) -> Guid {
        const UNIVERSAL: u8 = 2;
        let [a, b, c, d, e, f] = self.0;
        let eui64 = [a ^ UNIVERSAL, b, c, 0xff, 0xfe, d, e, f];
        Guid(u64::from_be_bytes(eui64))
    }
}

impl fmt::Display for MacAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [first, rest @ ..] = self.0;
        write!(f, "{first:02x}")?;
        rest.iter().try_for_each(|byte| write!(f, ":{byte:02x}"))
    }
}

impl FromStr for MacAddress {
    type Err = ParseIdError;

    fn from_str(text: &str) -> Result<Self, ParseIdError> {
        let expected = "a MAC address, such as 00:02:c9:1b:9f:11";
        let value = parse_groups(text, 6, 2).ok_or(ParseIdError { expected })?;
        let [_, _, octets @ ..] = value.to_be_bytes();
        Ok(Self(octets))
    }
}
