//! What the card does to IP packets: checksums and segmentation on the way out, and the RSS hash on the way in.

use std::mem::offset_of;
use std::ops::Range;

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, IntoBytes};

use super::layout::{Number, words};
use super::wqe::Flags;
use crate::layout::layout;
use crate::wire::ethernet::{
    Ipv4, Ipv6, PROTOCOL_TCP, PROTOCOL_UDP, TYPE_IPV4, TYPE_IPV6, Udp, internet_sum,
};

const TCP_CHECKSUM_OFFSET: usize = 16;
/// Both TCP and UDP begin with the two ports.
const PORT_BYTES: usize = 4;
const HASH_TOEPLITZ: u8 = 1;

/// Where the parts of an IP packet lie.
struct Parts {
    /// The source address, then the destination.
    addresses: Range<usize>,
    /// None for a fragment.
    protocol: Option<u8>,
    transport: Range<usize>,
}

impl Parts {
    fn find(ether_type: u16, packet: &[u8]) -> Option<Self> {
        let parts = match ether_type {
            TYPE_IPV4 => {
                let (ip, _) = Ipv4::read_from_prefix(packet).ok()?;
                Self {
                    addresses: offset_of!(Ipv4, source)..size_of::<Ipv4>(),
                    protocol: (!ip.is_fragment()).then_some(ip.protocol),
                    transport: ip.header_length()..ip.total_length.into(),
                }
            }
            TYPE_IPV6 => {
                let (ip, _) = Ipv6::read_from_prefix(packet).ok()?;
                Self {
                    addresses: offset_of!(Ipv6, source)..size_of::<Ipv6>(),
                    protocol: Some(ip.next_header),
                    transport: size_of::<Ipv6>()
                        ..size_of::<Ipv6>() + usize::from(ip.payload_length),
                }
            }
            _ => return None,
        };
        packet.get(parts.transport.clone()).map(|_| parts)
    }
}

/// Sets the checksum at `field` in `covered`, which `pseudo_header` precedes in the sum.
fn set_checksum(covered: &mut [u8], field: usize, pseudo_header: &[u8]) {
    let field = field..field + size_of::<u16>();
    if field.end <= covered.len() {
        covered[field.clone()].fill(0);
        // Zero would mean "no checksum" to UDP; all ones is the same sum.
        let checksum = Some(!internet_sum(&[pseudo_header, covered]))
            .filter(|&sum| sum != 0)
            .unwrap_or(u16::MAX);
        covered[field].copy_from_slice(&checksum.to_be_bytes());
    }
}

/// Computes the checksums that a control segment asks for.
pub(super) fn fill_checksums(ether_type: u16, packet: &mut [u8], flags: Flags) {
    let Some(parts) = Parts::find(ether_type, packet) else {
        return;
    };
    if flags.ip_checksum() && ether_type == TYPE_IPV4 {
        set_checksum(
            &mut packet[..parts.transport.start],
            offset_of!(Ipv4, checksum),
            &[],
        );
    }
    let (protocol, field) = match parts.protocol.filter(|_| flags.transport_checksum()) {
        Some(PROTOCOL_TCP) => (PROTOCOL_TCP, TCP_CHECKSUM_OFFSET),
        Some(PROTOCOL_UDP) => (PROTOCOL_UDP, offset_of!(Udp, checksum)),
        _ => return,
    };
    let length = (parts.transport.len() as u16).to_be_bytes();
    let pseudo_header = [&packet[parts.addresses], &[0, protocol], &length].concat();
    set_checksum(&mut packet[parts.transport], field, &pseudo_header);
}

layout! {
    pub(in crate::engine) struct TcpStart[14] {
        0x00 => ports: U32,
        0x04 => sequence: U32,
        0x08 => acknowledgement: U32,
        0x0c => header_length: u8,
        0x0d => flags: u8,
    }
}

/// Changes the header at the start of `bytes`, if there is room for one.
fn edit<T: FromBytes + IntoBytes + zerocopy::Immutable>(
    bytes: &mut [u8],
    change: impl FnOnce(&mut T),
) -> Option<()> {
    let (mut header, _) = T::read_from_prefix(bytes).ok()?;
    change(&mut header);
    header.write_to_prefix(bytes).ok()
}

/// Makes a frame of each `most` bytes of `payload`, unless `headers` are not those of TCP over IP.
/// `network` is the end of `headers`, from the IP header on.
pub(super) fn cut_into_segments(
    headers: &[u8],
    (ether_type, network): (u16, &[u8]),
    payload: &[u8],
    most: usize,
) -> Option<Vec<Vec<u8>>> {
    const FINISH_AND_PUSH: u8 = 0x09;
    const WINDOW_REDUCED: u8 = 0x80;
    let ip_start = headers.len() - network.len();
    let segment = |(index, chunk): (usize, &[u8])| {
        let mut frame = [headers, chunk].concat();
        let packet = &mut frame[ip_start..];
        let len = u16::try_from(packet.len()).ok()?;
        match ether_type {
            TYPE_IPV4 => edit(packet, |ip: &mut Ipv4| {
                ip.total_length.set(len);
                ip.identification
                    .set(ip.identification.get().wrapping_add(index as u16));
            }),
            _ => edit(packet, |ip: &mut Ipv6| {
                ip.payload_length = U16::new(len - size_of::<Ipv6>() as u16)
            }),
        }?;
        let parts =
            Parts::find(ether_type, packet).filter(|parts| parts.protocol == Some(PROTOCOL_TCP))?;
        edit(&mut packet[parts.transport], |tcp: &mut TcpStart| {
            let before = index * most;
            tcp.sequence
                .set(tcp.sequence.get().wrapping_add(before as u32));
            if before > 0 {
                tcp.flags &= !WINDOW_REDUCED;
            }
            if before + chunk.len() < payload.len() {
                tcp.flags &= !FINISH_AND_PUSH;
            }
        })?;
        Some(frame)
    };
    (most > 0)
        .then(|| payload.chunks(most))?
        .enumerate()
        .map(segment)
        .collect()
}

words! {
    Spread { __: u8 = 4, log_qps: u8 = 4, first_qp: u32 = 24 }

    Hashing {
        __: u16 = 16,
        function: u8 = 8,
        __: u8 = 2,
        ipv4: bool = 1,
        tcp_ipv4: bool = 1,
        ipv6: bool = 1,
        tcp_ipv6: bool = 1,
        udp_ipv4: bool = 1,
        udp_ipv6: bool = 1,
    }
}

layout! {
    pub(in crate::engine) struct Rss[52] {
        0x00 => spread: Spread,
        0x04 => default_qp: Number,
        0x08 => hashing: Hashing,
        0x0c => key: [u8; 40],
    }
}

impl Rss {
    /// The QP that receives a packet, and its hash.
    pub(super) fn choose(&self, ether_type: u16, packet: &[u8]) -> (u32, u32) {
        let hashing = self.hashing;
        let (by_address, by_tcp, by_udp) = match ether_type {
            TYPE_IPV4 => (hashing.ipv4(), hashing.tcp_ipv4(), hashing.udp_ipv4()),
            _ => (hashing.ipv6(), hashing.tcp_ipv6(), hashing.udp_ipv6()),
        };
        let Some(parts) = Parts::find(ether_type, packet).filter(|_| by_address) else {
            return (self.default_qp.value(), 0);
        };
        let by_port = (by_tcp && parts.protocol == Some(PROTOCOL_TCP))
            || (by_udp && parts.protocol == Some(PROTOCOL_UDP));
        let ports = packet[parts.transport]
            .get(..PORT_BYTES)
            .filter(|_| by_port)
            .unwrap_or_default();
        let input = [&packet[parts.addresses], ports].concat();
        let hash = if hashing.function() == HASH_TOEPLITZ {
            toeplitz(&self.key, &input)
        } else {
            input
                .as_chunks()
                .0
                .iter()
                .fold(0, |hash, &word| hash ^ u32::from_be_bytes(word))
        };
        (
            self.spread.first_qp() + hash % (1 << self.spread.log_qps()),
            hash,
        )
    }
}

fn toeplitz(key: &[u8], input: &[u8]) -> u32 {
    let mut hash = 0;
    for (byte, window) in input.iter().zip(key.windows(size_of::<u32>() + 1)) {
        let window = window
            .iter()
            .fold(0, |bits, &next| bits << u8::BITS | u64::from(next));
        for bit in (0..u8::BITS).filter(|bit| byte >> bit & 1 != 0) {
            hash ^= (window >> (bit + 1)) as u32;
        }
    }
    hash
}
