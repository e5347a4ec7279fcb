//! The frames that an interface sends unasked.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::{LinkAddress, Outgoing, Segment, ipv4, ipv6};

#[derive(Clone, Copy, Debug)]
pub(super) enum Message {
    /// Does any other host have this address?
    Probe(IpAddr),
    Announce(IpAddr),
    Ask {
        source: IpAddr,
        target: IpAddr,
    },
    #[cfg(feature = "roce")]
    Report {
        source: IpAddr,
        group: IpAddr,
        is_member: bool,
    },
}

/// A message for each link of a segment. Each link's copy has that link's hardware address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Unsolicited {
    segment: Segment,
    message: Message,
}

impl Unsolicited {
    pub(super) fn new(segment: Segment, message: Message) -> Self {
        Self { segment, message }
    }

    /// Writes the frame for the link of `own`; None if it is not for that link, or does not fit.
    pub(crate) fn write(&self, own: LinkAddress, out: &mut [u8]) -> Option<Outgoing> {
        use IpAddr::{V4, V6};
        let vlan = self.segment.vlan;
        match self.message {
            _ if !self.segment.is_in(own.partition()) => None,
            Message::Probe(V4(target)) => ipv4::ask(own, vlan, Ipv4Addr::UNSPECIFIED, target, out),
            Message::Announce(V4(address)) => ipv4::ask(own, vlan, address, address, out),
            Message::Ask {
                source: V4(source),
                target: V4(target),
            } => ipv4::ask(own, vlan, source, target, out),
            _ if !cfg!(feature = "ipv6") => None,
            Message::Probe(V6(target)) => ipv6::ask(own, vlan, Ipv6Addr::UNSPECIFIED, target, out),
            Message::Announce(V6(address)) => ipv6::announce(own, vlan, address, out),
            Message::Ask {
                source: V6(source),
                target: V6(target),
            } => ipv6::ask(own, vlan, source, target, out),
            #[cfg(feature = "roce")]
            Message::Report {
                source,
                group,
                is_member,
            } => match (source, group) {
                (V4(source), V4(group)) => {
                    super::igmp::write_igmp(own, vlan, source, group, is_member, out)
                }
                (V6(source), V6(group)) => {
                    super::igmp::write_mld(own, vlan, source, group, is_member, out)
                }
                _ => None,
            },
            Message::Ask { .. } => None,
        }
    }
}
