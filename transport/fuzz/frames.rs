//! Ethernet and IPoIB frames: ARP, neighbour discovery and ping.
//!
//! A frame is a byte of flags, a byte of length and its bytes. The first frame's flags pick the link.

extern crate std;

use core::net::IpAddr;
use core::task::Poll;
use std::format;
use std::vec::Vec;

use bareverbs_hal::Instant;
use bareverbs_mlx4::{Gid, Guid, MacAddress, PKey, Qpn};
use smoltcp::wire::{
    EthernetProtocol, Icmpv4Packet, Icmpv6Packet, IpProtocol, IpRepr, Ipv4Packet, Ipv6Packet,
};

use crate::IpAddress;
use crate::net::{Frame, Interface, LinkAddress, VLAN_TAG_BYTES, Verdict, insert_tag, remove_tag};

const INFINIBAND: u8 = 1;
const IN_VLAN: u8 = 2;
const TAG_STRIPPED: u8 = 4;
const KEEP_CHECKSUMS: u8 = 8;
const LITTLE_ROOM: u8 = 16;

const VLAN: u16 = 7;
/// Long after the link has come up.
const NOW: Instant = Instant::from_nanos(60_000_000_000);
/// No answer is longer than its question or than this, so nobody can be flooded through them.
const LONGEST_DISCOVERY: usize = 92;

fn link_address(flags: u8, host: u8) -> LinkAddress {
    match flags & INFINIBAND {
        0 => LinkAddress::Ethernet(MacAddress::new([2, 0, 0, 0, 0, host])),
        _ => LinkAddress::InfiniBand {
            qpn: Qpn::new(0x48),
            gid: Gid::from_parts(Gid::DEFAULT_PREFIX, Guid::new(host.into())),
            partition: PKey::DEFAULT,
        },
    }
}

fn addresses(flags: u8, host: u8) -> [IpAddress; 2] {
    [format!("10.0.0.{host}/24"), format!("fd00::{host}/64")].map(|text| {
        let address: IpAddress = text.parse().unwrap();
        match flags & (IN_VLAN | INFINIBAND) {
            IN_VLAN => address.vlan(VLAN),
            _ => address,
        }
    })
}

/// Host 1 or 2, which asks for the other.
struct Host {
    interface: Interface,
    flags: u8,
    /// Its probes, announcements and reports.
    opening: Vec<Vec<u8>>,
    /// Its own addresses, each with the other's.
    pairs: [(IpAddress, IpAddr); 2],
}

impl Host {
    fn new(flags: u8, number: u8) -> Self {
        let (own, other) = (addresses(flags, number), addresses(flags, 3 - number));
        let mut host = Self {
            interface: Interface::for_tests(),
            flags,
            opening: Vec::new(),
            pairs: [0, 1].map(|version| (own[version], other[version].ip())),
        };
        host.interface
            .set_link_address(Instant::ZERO, 0, Some(link_address(flags, number)));
        own.into_iter()
            .for_each(|address| host.interface.add(address).unwrap());
        while host.interface.deadline() < NOW {
            let frames = host.interface.due_frames(host.interface.deadline());
            host.opening.extend(frames.map(|frame| frame.to_vec()));
        }
        host.neighbours();
        host
    }

    fn neighbours(&mut self) -> Vec<LinkAddress> {
        let known = |(own, other): (IpAddress, _)| match self.interface.resolve(
            NOW,
            &own,
            own.segment(),
            other,
        ) {
            Poll::Ready(found) => Some(found.unwrap()),
            Poll::Pending => None,
        };
        self.pairs.into_iter().filter_map(known).collect()
    }

    fn parse<'b>(&self, bytes: &'b [u8], stripped_tag: Option<u16>) -> Option<Frame<'b>> {
        match self.flags & INFINIBAND {
            0 => Frame::ethernet(bytes, stripped_tag),
            _ => Frame::ipoib(bytes),
        }
    }

    fn hear(&mut self, flags: u8, bytes: &[u8]) -> Option<Vec<u8>> {
        let frame = self.parse(bytes, (flags & TAG_STRIPPED != 0).then_some(VLAN))?;
        let mut out = std::vec![0xaa; if flags & LITTLE_ROOM == 0 { 300 } else { 64 }];
        let Verdict::Answered(answer) = self.interface.receive(NOW, 0, &frame, &mut out) else {
            return None;
        };
        assert!(answer.length <= LONGEST_DISCOVERY.max(bytes.len() + VLAN_TAG_BYTES));
        out.truncate(answer.length);
        let answer = self.parse(&out, None).expect("a frame");
        assert_eq!((answer.protocol, answer.vlan), (frame.protocol, frame.vlan));
        assert_eq!(self.with_checksums(&out), out);
        Some(out)
    }

    /// The frame with its checksums mended, so that damage gets past them.
    fn with_checksums(&self, frame: &[u8]) -> Vec<u8> {
        let mut mended = frame.to_vec();
        let Some(parsed) = self.parse(frame, None) else {
            return mended;
        };
        let payload = &mut mended[frame.len() - parsed.payload.len()..];
        if parsed.protocol == EthernetProtocol::Ipv4
            && let Ok(mut packet) = Ipv4Packet::new_checked(&mut *payload)
        {
            packet.fill_checksum();
            if let Ok(mut icmp) = Icmpv4Packet::new_checked(packet.payload_mut()) {
                icmp.fill_checksum();
            }
        } else if parsed.protocol == EthernetProtocol::Ipv6
            && let Ok(mut packet) = Ipv6Packet::new_checked(payload)
            && packet.payload_len() >= 4
        {
            let (source, destination) = (packet.src_addr(), packet.dst_addr());
            Icmpv6Packet::new_unchecked(packet.payload_mut()).fill_checksum(&source, &destination);
        }
        mended
    }

    /// At first, its two questions.
    fn due_frames(&mut self) -> Vec<Vec<u8>> {
        self.interface
            .due_frames(NOW)
            .map(|frame| frame.to_vec())
            .collect()
    }
}

fn check_tags(frame: &[u8]) {
    remove_tag(&mut frame.to_vec());
    if frame.len() >= smoltcp::wire::ETHERNET_HEADER_LEN {
        let mut tagged = [&[0; VLAN_TAG_BYTES], frame].concat();
        insert_tag(&mut tagged, VLAN);
        assert_eq!(remove_tag(&mut tagged), frame);
    }
}

pub(super) fn run(mut input: &[u8]) -> usize {
    let link = input.first().copied().unwrap_or(0);
    let (mut host, mut other, mut answers) = (Host::new(link, 2), Host::new(link, 1), 0);
    while let [flags, length, rest @ ..] = input {
        let bytes;
        (bytes, input) = rest.split_at(rest.len().min((*length).into()));
        check_tags(bytes);
        let answer = match flags & KEEP_CHECKSUMS {
            0 => host.hear(*flags, &host.with_checksums(bytes)),
            _ => host.hear(*flags, bytes),
        };
        if let Some(answer) = answer {
            assert_eq!(other.hear(0, &answer), None, "two hosts would never stop");
            answers += 1;
        }
    }
    let neighbours = host.neighbours();
    for &neighbour in &neighbours {
        assert_ne!(neighbour, link_address(link, 2));
        assert!(!match neighbour {
            LinkAddress::Ethernet(mac) => mac.is_multicast(),
            LinkAddress::InfiniBand { gid, .. } => gid.is_multicast(),
        });
    }
    // Two questions, two defences and a report.
    assert!(host.due_frames().len() <= 5);
    answers + neighbours.len()
}

/// An echo request behind the link header of `model`, a frame that `host` has sent.
fn ping(host: &Host, model: &[u8], (own, other): (IpAddress, IpAddr)) -> Vec<u8> {
    let mut frame =
        model[..model.len() - host.parse(model, None).unwrap().payload.len() - 2].to_vec();
    let (protocol, icmp, echo) = match other {
        IpAddr::V4(_) => (EthernetProtocol::Ipv4, IpProtocol::Icmp, 8),
        IpAddr::V6(_) => (EthernetProtocol::Ipv6, IpProtocol::Icmpv6, 128),
    };
    match host.flags & INFINIBAND {
        0 => frame.extend(u16::from(protocol).to_be_bytes()),
        _ => frame = (u32::from(u16::from(protocol)) << 16).to_be_bytes().into(),
    }
    let header = IpRepr::new(own.ip().into(), other.into(), icmp, 16, 64);
    let mut packet = std::vec![0; header.buffer_len()];
    header.emit(&mut packet[..], &Default::default());
    packet[header.header_len()] = echo;
    [frame, packet].concat()
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for flags in [0, IN_VLAN, INFINIBAND] {
        let mut host = Host::new(flags, 1);
        let mut frames = host.due_frames();
        frames.extend(host.pairs.map(|pair| ping(&host, &frames[0], pair)));
        let questions = Host::new(flags, 2).due_frames();
        frames.extend(questions.iter().filter_map(|frame| host.hear(0, frame)));
        let framed = |frame: &Vec<u8>| [&[flags, frame.len() as u8], &frame[..]].concat();
        seeds.extend(frames.iter().map(framed));
        // Probes and reports get no answer, so a question follows each.
        let with_question = |frame| [framed(frame), framed(&frames[0])].concat();
        seeds.extend(host.opening.iter().map(with_question));
    }
    seeds
}
