//! The three ways to address a service, and what each does with a request's private data.

use core::fmt;
use core::net::{IpAddr, SocketAddr};

use bareverbs_mlx4::{Gid, Guid};

use super::{CmMessage, Error, Transport};
use crate::wire::cm::{IpHeader, IpVersion};

/// The 64-bit number that a request is addressed to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ServiceId(u64);

impl ServiceId {
    /// The service ID with this value.
    pub const fn new(value: u64) -> Self {
        Self(value)
    }

    /// The service ID of a port, as Linux's rdma_cm forms it.
    pub const fn for_port(space: PortSpace, port: u16) -> Self {
        Self((space as u64) << u16::BITS | port as u64)
    }

    /// The plain number.
    pub const fn get(self) -> u64 {
        self.0
    }
}

impl fmt::Display for ServiceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#018x}", self.0)
    }
}

/// A range of 65,536 service IDs. Both sides must use the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "rdma_port_space")]
pub enum PortSpace {
    /// `RDMA_PS_TCP`: reliable connections, and most programs' choice.
    Tcp = 0x0106,
    /// `RDMA_PS_UDP`: datagrams.
    Udp = 0x0111,
    /// `RDMA_PS_IB`: any transport. The only one in which librdmacm allows XRC.
    Ib = 0x013f,
    /// `RDMA_PS_IPOIB`: datagrams that share multicast groups with IPoIB.
    Ipoib = 0x0002,
}

/// What is listened on, or connected to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Service {
    /// All of the private data is the program's.
    Id(ServiceId),
    /// The private data starts with an IP header. A listener on `0.0.0.0` takes any IPv4 address,
    /// and one on `::` any address at all.
    Ip {
        space: PortSpace,
        address: SocketAddr,
    },
    /// Linux's AF_IB: no header, but Linux looks for one in the first two bytes.
    Gid { space: PortSpace, port: u16 },
}

impl Default for Service {
    fn default() -> Self {
        Self::Id(ServiceId::default())
    }
}

const IPV4: u8 = 4;
const IPV6: u8 = 6;

impl Service {
    pub(crate) fn id(&self) -> ServiceId {
        match *self {
            Self::Id(id) => id,
            Self::Ip { space, address } => ServiceId::for_port(space, address.port()),
            Self::Gid { space, port } => ServiceId::for_port(space, port),
        }
    }

    /// Refuses private data that would not reach the program on the other side unchanged.
    pub(crate) fn check(&self, transport: Transport, data: &[u8]) -> Result<(), Error> {
        let message = match (self, transport) {
            (Self::Ip { .. }, Transport::Ud) => CmMessage::IpLookup,
            (Self::Ip { .. }, _) => CmMessage::IpRequest,
            (_, Transport::Ud) => CmMessage::Lookup,
            _ => CmMessage::Request,
        };
        message.check(data)?;
        let reads_as_ip = |byte| matches!(IpVersion::from_bits(byte).version(), IPV4 | IPV6);
        match (self, data) {
            (Self::Gid { .. }, [_, second, ..]) if reads_as_ip(*second) => {
                Err(Error::LooksLikeIpHeader)
            }
            (Self::Gid { .. }, [1..=u8::MAX, ..]) => Err(Error::FirstByteNotZero),
            _ => Ok(()),
        }
    }

    /// Where the program's bytes start in a request's private data.
    pub(super) fn header_bytes(&self) -> usize {
        match self {
            Self::Ip { .. } => size_of::<IpHeader>(),
            _ => 0,
        }
    }

    /// The address of a service by IP, in its mapped form.
    fn host(&self) -> Option<Gid> {
        match self {
            Self::Ip { address, .. } => Some(address.ip().into()),
            _ => None,
        }
    }

    /// Whether some request could be meant for either.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.id() == other.id()
            && match (self.host(), other.host()) {
                (Some(one), Some(two)) => covers(one, two) || covers(two, one),
                _ => true,
            }
    }

    /// Whether a listener on this takes the request.
    ///
    /// Only a listener by IP looks at `header`, the start of the private data, and asks whether
    /// the address in it `is_local`.
    pub(super) fn admits(
        &self,
        id: ServiceId,
        header: &IpHeader,
        is_local: &dyn Fn(IpAddr) -> bool,
    ) -> bool {
        let is_addressed = |bound| {
            read_address(header, &header.destination)
                .is_some_and(|to| covers(bound, to) && is_local(to.to_ip()))
        };
        id == self.id() && self.host().is_none_or(is_addressed)
    }
}

/// The lower half of `0.0.0.0` in its mapped form.
const MAPPED: u64 = 0xffff << u32::BITS;

fn mapped(low_bits: Gid) -> Gid {
    Gid::from_parts(
        0,
        Guid::new(MAPPED | u64::from(low_bits.guid().get() as u32)),
    )
}

fn covers(bound: Gid, address: Gid) -> bool {
    let is_any_ipv4 = bound == mapped(Gid::UNSPECIFIED) && address == mapped(address);
    bound == address || bound == Gid::UNSPECIFIED || is_any_ipv4
}

/// One of the header's two addresses, in its mapped form.
pub(crate) fn read_address(header: &IpHeader, bytes: &[u8; 16]) -> Option<Gid> {
    match (header.version, header.ip.version()) {
        (0, IPV4) => Some(mapped(Gid::read(bytes))),
        (0, IPV6) => Some(Gid::read(bytes)),
        _ => None,
    }
}

/// The address that the sender of `header` gives as its own.
pub(crate) fn source_of(header: &IpHeader) -> Option<SocketAddr> {
    let source = read_address(header, &header.source)?;
    Some((source.to_ip(), header.source_port.get()).into())
}

/// None if the addresses are of different versions.
pub(crate) fn make_header(source: SocketAddr, destination: IpAddr) -> Option<IpHeader> {
    let bytes = |address| match address {
        IpAddr::V4(address) => address.to_ipv6_compatible().octets(),
        IpAddr::V6(address) => address.octets(),
    };
    (source.is_ipv4() == destination.is_ipv4()).then(|| IpHeader {
        version: 0,
        ip: IpVersion::new().with_version(if source.is_ipv4() { IPV4 } else { IPV6 }),
        source_port: source.port().into(),
        source: bytes(source.ip()),
        destination: bytes(destination),
    })
}
