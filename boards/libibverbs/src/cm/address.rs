//! Socket addresses of the three families that rdma_cm takes.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use bareverbs::{Gid, PKey, ServiceId};

use super::abi::*;
use crate::abi::ibv_gid;
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Address {
    Ip(SocketAddr),
    /// The port is the low 16 bits of the service ID.
    Ib {
        gid: Gid,
        pkey: PKey,
        service: u64,
    },
}

/// None unless `address` is of `AF_INET` or `AF_INET6`.
///
/// # Safety
///
/// As for [`Address::read`].
#[cfg(target_os = "linux")]
pub(crate) unsafe fn socket_address(address: *const sockaddr) -> Option<SocketAddr> {
    // SAFETY: the caller's promise.
    match unsafe { Address::read(address) } {
        Ok(Address::Ip(address)) => Some(address),
        _ => None,
    }
}

impl Address {
    /// # Safety
    ///
    /// `address` is null, or as long as its family says.
    pub(super) unsafe fn read(address: *const sockaddr) -> Result<Self> {
        let unknown = Error::invalid("an address is not of AF_INET, AF_INET6 or AF_IB");
        if address.is_null() {
            return Err(unknown);
        }
        // SAFETY: the caller's promise.
        unsafe {
            match address.cast::<u16>().read_unaligned() {
                AF_INET => {
                    let v4 = address.cast::<sockaddr_in>().read_unaligned();
                    let ip = v4.sin_addr.to_ne_bytes();
                    Ok(Self::Ip((ip, u16::from_be(v4.sin_port)).into()))
                }
                AF_INET6 => {
                    let v6 = address.cast::<sockaddr_in6>().read_unaligned();
                    let (ip, port) = (v6.sin6_addr.into(), u16::from_be(v6.sin6_port));
                    Ok(Self::Ip(
                        SocketAddrV6::new(ip, port, 0, v6.sin6_scope_id).into(),
                    ))
                }
                AF_IB => {
                    let ib = address.cast::<sockaddr_ib>().read_unaligned();
                    Ok(Self::Ib {
                        gid: Gid::new(ib.sib_addr.raw),
                        pkey: PKey::new(u16::from_be(ib.sib_pkey)),
                        service: u64::from_be(ib.sib_sid),
                    })
                }
                _ => Err(unknown),
            }
        }
    }

    /// The address as C has it, and its length.
    pub(super) fn stored(self) -> (sockaddr_storage, u32) {
        fn store<T>(address: T) -> (sockaddr_storage, u32) {
            let mut storage = sockaddr_storage::default();
            // SAFETY: the storage is made to hold any address.
            unsafe { (&raw mut storage).cast::<T>().write_unaligned(address) };
            (storage, size_of::<T>() as u32)
        }
        match self {
            Self::Ip(SocketAddr::V4(v4)) => store(sockaddr_in {
                sin_family: AF_INET,
                sin_port: v4.port().to_be(),
                sin_addr: u32::from_ne_bytes(v4.ip().octets()),
                sin_zero: [0; _],
            }),
            Self::Ip(SocketAddr::V6(v6)) => store(sockaddr_in6 {
                sin6_family: AF_INET6,
                sin6_port: v6.port().to_be(),
                sin6_flowinfo: 0,
                sin6_addr: v6.ip().octets(),
                sin6_scope_id: v6.scope_id(),
            }),
            Self::Ib { gid, pkey, service } => store(sockaddr_ib {
                sib_family: AF_IB,
                sib_pkey: pkey.get().to_be(),
                sib_addr: ibv_gid { raw: gid.octets() },
                sib_sid: service.to_be(),
                sib_sid_mask: u64::MAX,
                ..sockaddr_ib::default()
            }),
        }
    }

    pub(super) fn family(self) -> u16 {
        match self {
            Self::Ip(SocketAddr::V4(_)) => AF_INET,
            Self::Ip(SocketAddr::V6(_)) => AF_INET6,
            Self::Ib { .. } => AF_IB,
        }
    }

    /// The host, a GID as if it were an IPv6 address.
    pub(super) fn host(self) -> IpAddr {
        match self {
            Self::Ip(address) => address.ip().to_canonical(),
            Self::Ib { gid, .. } => Ipv6Addr::from(gid).into(),
        }
    }

    pub(super) fn with_host(self, host: IpAddr) -> Self {
        match (self, host) {
            (Self::Ip(SocketAddr::V6(old)), IpAddr::V4(v4)) => {
                Self::Ip((v4.to_ipv6_mapped(), old.port()).into())
            }
            (Self::Ip(mut address), _) => {
                address.set_ip(host);
                Self::Ip(address)
            }
            (Self::Ib { pkey, service, .. }, _) => {
                let gid = host.into();
                Self::Ib { gid, pkey, service }
            }
        }
    }

    pub(super) fn port(self) -> u16 {
        match self {
            Self::Ip(address) => address.port(),
            Self::Ib { service, .. } => service as u16,
        }
    }

    pub(super) fn with_port(mut self, port: u16) -> Self {
        match &mut self {
            Self::Ip(address) => address.set_port(port),
            Self::Ib { service, .. } => *service = *service & !0xffff | u64::from(port),
        }
        self
    }

    /// Any host and any port, in the same family.
    pub(super) fn wildcard(self) -> Self {
        let any = match self.family() {
            AF_INET => Ipv4Addr::UNSPECIFIED.into(),
            _ => Ipv6Addr::UNSPECIFIED.into(),
        };
        self.with_host(any).with_port(0)
    }

    /// The loopback address, if this is a wildcard: that is what connecting to one means.
    pub(super) fn or_loopback(self) -> Self {
        match self.host() {
            host if !host.is_unspecified() => self,
            IpAddr::V4(_) => self.with_host(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(_) => self.with_host(Ipv6Addr::LOCALHOST.into()),
        }
    }

    /// Its service ID, in the port `space` unless it names one.
    pub(super) fn service(self, space: u32) -> ServiceId {
        ServiceId::new(match self {
            Self::Ib { service, .. } if service > 0xffff => service,
            _ => u64::from(space) << u16::BITS | u64::from(self.port()),
        })
    }
}
