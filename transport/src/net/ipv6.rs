//! Neighbour discovery (RFC 4861), and answers to ping over IPv6.

use core::net::Ipv6Addr;

use bareverbs_hal::Instant;
use smoltcp::wire::{
    EthernetProtocol, IPV6_HEADER_LEN, IPV6_LINK_LOCAL_ALL_NODES, Icmpv6Message, Icmpv6Packet,
    IpProtocol, Ipv6Packet, Ipv6Repr, NdiscNeighborFlags, NdiscOption, NdiscOptionType,
};

use super::link::LinkHeader;
use super::{Frame, HOP_LIMIT, Interface, LinkAddress, Outgoing, dropped, ethernet_group, ignored};

/// Only a packet that no router has touched has this hop limit.
const FROM_THIS_LINK: u8 = 255;
/// A solicitation or advertisement, up to its options.
const DISCOVERY_BYTES: usize = 24;
const OPTION_HEADER_BYTES: usize = 2;
/// Options are measured in these.
const OPTION_UNIT: usize = 8;

/// The group in which `address` is asked for.
pub(crate) fn solicited_node(address: Ipv6Addr) -> Ipv6Addr {
    const PREFIX: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
    Ipv6Addr::from_bits(PREFIX.to_bits() | (address.to_bits() % (1 << 24)))
}

impl Interface {
    pub(super) fn on_ipv6(
        &mut self,
        now: Instant,
        own: LinkAddress,
        frame: &Frame<'_>,
        out: &mut [u8],
    ) -> Option<Outgoing> {
        let Ok(packet) = Ipv6Packet::new_checked(frame.payload) else {
            return dropped("truncated IPv6");
        };
        let (source, destination, message) =
            (packet.src_addr(), packet.dst_addr(), packet.payload());
        if packet.version() != 6
            || packet.next_header() != IpProtocol::Icmpv6
            || source.is_multicast()
        {
            return ignored("IPv6 that is not ICMPv6 from one host");
        }
        let icmp = Icmpv6Packet::new_checked(message)
            .ok()
            .filter(|icmp| icmp.verify_checksum(&source, &destination))
            .or_else(|| dropped("ICMPv6 that is truncated or has a bad checksum"))?;
        let is_discovery = packet.hop_limit() == FROM_THIS_LINK && icmp.msg_code() == 0;
        let heard = own.segment(frame.vlan);
        match icmp.msg_type() {
            Icmpv6Message::EchoRequest if self.has(heard, destination.into()) => {
                let headers = Headers {
                    link_header: frame.back(),
                    source: destination,
                    destination: source,
                };
                headers.write(own, HOP_LIMIT, message.len(), out, |reply| {
                    reply.copy_from_slice(message);
                    Icmpv6Packet::new_unchecked(reply).set_msg_type(Icmpv6Message::EchoReply);
                })
            }
            Icmpv6Message::NeighborAdvert if is_discovery => {
                let target = icmp.target_addr().into();
                self.on_conflict(now, heard, target, false);
                let hardware =
                    find_option(own, icmp.payload(), NdiscOptionType::TargetLinkLayerAddr)?;
                self.learn(now, heard, target, hardware);
                None
            }
            Icmpv6Message::NeighborSolicit if is_discovery && source.is_unspecified() => {
                // Another port wants this address, and has none to be answered at.
                let target = icmp.target_addr();
                self.on_conflict(now, heard, target.into(), true);
                let is_ours = self.has(heard, target.into());
                is_ours.then(|| announce(own, frame.vlan, target, out))?
            }
            Icmpv6Message::NeighborSolicit
                if is_discovery && self.has(heard, icmp.target_addr().into()) =>
            {
                let target = icmp.target_addr();
                let asker = find_option(own, icmp.payload(), NdiscOptionType::SourceLinkLayerAddr);
                if let Some(hardware) = asker {
                    self.learn(now, heard, source.into(), hardware);
                }
                let headers = Headers {
                    link_header: frame.back(),
                    source: target,
                    destination: source,
                };
                headers
                    .write_discovery(
                        own,
                        target,
                        Some(NdiscNeighborFlags::SOLICITED | NdiscNeighborFlags::OVERRIDE),
                        out,
                    )
                    .map(|advertisement| advertisement.to(asker))
            }
            _ => ignored("ICMPv6 that asks nothing of this port"),
        }
    }
}

pub(super) fn ask(
    own: LinkAddress,
    vlan: Option<u16>,
    source: Ipv6Addr,
    target: Ipv6Addr,
    out: &mut [u8],
) -> Option<Outgoing> {
    Headers::to_group(vlan, source, solicited_node(target)).write_discovery(own, target, None, out)
}

pub(super) fn announce(
    own: LinkAddress,
    vlan: Option<u16>,
    address: Ipv6Addr,
    out: &mut [u8],
) -> Option<Outgoing> {
    Headers::to_group(vlan, address, IPV6_LINK_LOCAL_ALL_NODES).write_discovery(
        own,
        address,
        Some(NdiscNeighborFlags::OVERRIDE),
        out,
    )
}

/// An IPoIB address is padded in front, so on both links the address ends with its option.
fn option_bytes(own: LinkAddress) -> usize {
    (OPTION_HEADER_BYTES + own.length()).next_multiple_of(OPTION_UNIT)
}

fn find_option(
    own: LinkAddress,
    mut options: &[u8],
    wanted: NdiscOptionType,
) -> Option<LinkAddress> {
    loop {
        let header = NdiscOption::new_unchecked(options.get(..OPTION_HEADER_BYTES)?);
        let length =
            Some(usize::from(header.data_len()) * OPTION_UNIT).filter(|&length| length > 0)?;
        let (option, rest) = options.split_at_checked(length)?;
        if header.option_type() == wanted && length == option_bytes(own) {
            return own.read_neighbour(option);
        }
        options = rest;
    }
}

struct Headers {
    link_header: LinkHeader,
    source: Ipv6Addr,
    destination: Ipv6Addr,
}

impl Headers {
    fn to_group(vlan: Option<u16>, source: Ipv6Addr, group: Ipv6Addr) -> Self {
        let link_header = LinkHeader {
            destination: ethernet_group(group.into()),
            vlan,
            protocol: EthernetProtocol::Ipv6,
        };
        Self {
            link_header,
            source,
            destination: group,
        }
    }

    /// An advertisement with these flags, or without them a solicitation.
    fn write_discovery(
        &self,
        own: LinkAddress,
        target: Ipv6Addr,
        flags: Option<NdiscNeighborFlags>,
        out: &mut [u8],
    ) -> Option<Outgoing> {
        let (kind, option_type) = match flags {
            Some(_) => (
                Icmpv6Message::NeighborAdvert,
                NdiscOptionType::TargetLinkLayerAddr,
            ),
            None => (
                Icmpv6Message::NeighborSolicit,
                NdiscOptionType::SourceLinkLayerAddr,
            ),
        };
        // A probe must not give a hardware address.
        let is_probe = self.source.is_unspecified();
        self.write(
            own,
            FROM_THIS_LINK,
            DISCOVERY_BYTES + if is_probe { 0 } else { option_bytes(own) },
            out,
            |message| {
                let (message, option) = message.split_at_mut(DISCOVERY_BYTES);
                let mut icmp = Icmpv6Packet::new_unchecked(message);
                icmp.set_msg_type(kind);
                icmp.set_neighbor_flags(flags.unwrap_or(NdiscNeighborFlags::empty()));
                icmp.set_target_addr(target);
                if is_probe {
                    return;
                }
                option[option_bytes(own) - own.length()..].copy_from_slice(&own.bytes());
                let mut option = NdiscOption::new_unchecked(option);
                option.set_option_type(option_type);
                option.set_data_len((option_bytes(own) / OPTION_UNIT) as u8);
            },
        )
    }

    /// Writes a frame around the ICMP message of `length` bytes that `fill` writes.
    fn write(
        &self,
        own: LinkAddress,
        hop_limit: u8,
        length: usize,
        out: &mut [u8],
        fill: impl FnOnce(&mut [u8]),
    ) -> Option<Outgoing> {
        let (outgoing, bytes) =
            own.begin_frame(&self.link_header, IPV6_HEADER_LEN + length, out)?;
        let (header, message) = bytes.split_at_mut(IPV6_HEADER_LEN);
        Ipv6Repr {
            src_addr: self.source,
            dst_addr: self.destination,
            next_header: IpProtocol::Icmpv6,
            payload_len: length,
            hop_limit,
        }
        .emit(&mut Ipv6Packet::new_unchecked(header));
        fill(message);
        Icmpv6Packet::new_unchecked(message).fill_checksum(&self.source, &self.destination);
        Some(outgoing)
    }
}
