//! ARP, and answers to ping over IPv4.

use core::net::Ipv4Addr;

use bareverbs_hal::Instant;
use bareverbs_mlx4::MacAddress;
use smoltcp::wire::{
    ArpOperation, ArpPacket, EthernetProtocol, IPV4_HEADER_LEN, Icmpv4Message, Icmpv4Packet,
    IpProtocol, Ipv4Packet,
};

use super::link::LinkHeader;
use super::{Frame, HOP_LIMIT, Interface, LinkAddress, Outgoing, dropped, ignored};

const ARP_HEADER_BYTES: usize = 8;
const ADDRESS_BYTES: usize = size_of::<Ipv4Addr>();

impl Interface {
    pub(super) fn on_arp(
        &mut self,
        now: Instant,
        own: LinkAddress,
        frame: &Frame<'_>,
        out: &mut [u8],
    ) -> Option<Outgoing> {
        let Ok(arp) = ArpPacket::new_checked(frame.payload) else {
            return dropped("truncated ARP");
        };
        if arp.protocol_type() != EthernetProtocol::Ipv4
            || usize::from(arp.hardware_len()) != own.length()
            || usize::from(arp.protocol_len()) != ADDRESS_BYTES
        {
            return dropped("ARP for another kind of address");
        }
        let address = |bytes| {
            <[u8; ADDRESS_BYTES]>::try_from(bytes)
                .ok()
                .map(Ipv4Addr::from)
        };
        let (sender, target) = (
            address(arp.source_protocol_addr())?,
            address(arp.target_protocol_addr())?,
        );
        let Some(hardware) = own.read_neighbour(arp.source_hardware_addr()) else {
            return ignored("ARP from this port, or from a group");
        };
        let heard = own.segment(frame.vlan);
        let is_probe = sender.is_unspecified();
        let claimed = if is_probe { target } else { sender };
        self.on_conflict(now, heard, claimed.into(), is_probe);
        self.learn(now, heard, sender.into(), hardware);
        // An announcement is no question, even if its address is ours.
        let is_question = arp.operation() == ArpOperation::Request && sender != target;
        if !is_question || !self.has(heard, target.into()) {
            return ignored("ARP that asks for none of the port's addresses");
        }
        write_arp(
            own,
            &frame.back(),
            target,
            sender,
            Some(arp.source_hardware_addr()),
            out,
        )
        .map(|reply| reply.to(Some(hardware)))
    }

    pub(super) fn on_ipv4(
        &self,
        own: LinkAddress,
        frame: &Frame<'_>,
        out: &mut [u8],
    ) -> Option<Outgoing> {
        let Ok(packet) = Ipv4Packet::new_checked(frame.payload) else {
            return dropped("truncated IPv4");
        };
        let (source, destination) = (packet.src_addr(), packet.dst_addr());
        let is_whole = packet.version() == 4 && !packet.more_frags() && packet.frag_offset() == 0;
        let is_for_us = packet.next_header() == IpProtocol::Icmp
            && self.has(own.segment(frame.vlan), destination.into());
        if !is_for_us {
            return ignored("IPv4 that is not ICMP for this port");
        }
        if !is_whole || source.is_multicast() || source.is_broadcast() || !packet.verify_checksum()
        {
            return dropped("IPv4 that is a fragment, from a group, or has a bad checksum");
        }
        let request = packet.payload();
        match Icmpv4Packet::new_checked(request) {
            Ok(icmp) if icmp.msg_type() != Icmpv4Message::EchoRequest => {
                return ignored("ICMP that is no echo request");
            }
            Ok(icmp) if icmp.verify_checksum() => {}
            _ => return dropped("ICMP that is truncated or has a bad checksum"),
        }

        let length = IPV4_HEADER_LEN + request.len();
        let (outgoing, bytes) = own.begin_frame(&frame.back(), length, out)?;
        let (header, message) = bytes.split_first_chunk_mut::<IPV4_HEADER_LEN>()?;
        write_header(
            header,
            length,
            HOP_LIMIT,
            IpProtocol::Icmp,
            destination,
            source,
        );
        message.copy_from_slice(request);
        let mut reply = Icmpv4Packet::new_unchecked(message);
        reply.set_msg_type(Icmpv4Message::EchoReply);
        reply.fill_checksum();
        Some(outgoing)
    }
}

/// Fills in `header`, whose options are in place, for a packet of `length` bytes.
pub(super) fn write_header(
    header: &mut [u8],
    length: usize,
    hop_limit: u8,
    protocol: IpProtocol,
    source: Ipv4Addr,
    destination: Ipv4Addr,
) {
    let header_bytes = header.len() as u8;
    let mut header = Ipv4Packet::new_unchecked(header);
    header.set_version(4);
    header.set_header_len(header_bytes);
    header.set_total_len(length as u16);
    header.set_dont_frag(true);
    header.set_hop_limit(hop_limit);
    header.set_next_header(protocol);
    header.set_src_addr(source);
    header.set_dst_addr(destination);
    header.fill_checksum();
}

/// Asking for the source itself announces it, and asking from no address is a probe.
pub(super) fn ask(
    own: LinkAddress,
    vlan: Option<u16>,
    source: Ipv4Addr,
    target: Ipv4Addr,
    out: &mut [u8],
) -> Option<Outgoing> {
    let link_header = LinkHeader {
        destination: MacAddress::BROADCAST,
        vlan,
        protocol: EthernetProtocol::Arp,
    };
    write_arp(own, &link_header, source, target, None, out)
}

/// A reply to `asker`, or without one a request.
fn write_arp(
    own: LinkAddress,
    link_header: &LinkHeader,
    source: Ipv4Addr,
    target: Ipv4Addr,
    asker: Option<&[u8]>,
    out: &mut [u8],
) -> Option<Outgoing> {
    let (outgoing, bytes) = own.begin_frame(
        link_header,
        ARP_HEADER_BYTES + 2 * (own.length() + ADDRESS_BYTES),
        out,
    )?;
    let mut arp = ArpPacket::new_unchecked(bytes);
    arp.set_hardware_type(own.arp_type());
    arp.set_protocol_type(EthernetProtocol::Ipv4);
    arp.set_hardware_len(own.length() as u8);
    arp.set_protocol_len(ADDRESS_BYTES as u8);
    arp.set_operation(asker.map_or(ArpOperation::Request, |_| ArpOperation::Reply));
    arp.set_source_hardware_addr(&own.bytes());
    arp.set_source_protocol_addr(&source.octets());
    asker
        .into_iter()
        .for_each(|asker| arp.set_target_hardware_addr(asker));
    arp.set_target_protocol_addr(&target.octets());
    Some(outgoing)
}
