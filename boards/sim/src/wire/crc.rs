//! The two checksums of an InfiniBand packet.

use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, IntoBytes};

use super::ethernet::{Ipv4, Udp};
use super::layout::{Bth, Grh, Lrh};

/// The headers before the BTH that the ICRC covers.
#[derive(Clone, Copy)]
pub(super) enum Covered {
    /// With no router on the way, only the lane of the LRH may change.
    Local(Lrh),
    Global(Grh),
    UdpOverIpv4(Ipv4, Udp),
    UdpOverIpv6(Grh, Udp),
}

/// The invariant CRC of a packet: CRC-32 with every field that may change on the way set to ones.
/// `transport` runs from the BTH to the end of the padding.
pub(super) fn icrc(covered: Covered, transport: &[u8]) -> Option<u32> {
    let (mut bth, rest) = Bth::read_from_prefix(transport).ok()?;
    bth.destination_qp.set_high(u8::MAX);

    let mut crc = crc32fast::Hasher::new();
    match covered {
        Covered::Local(lrh) => crc.update(lrh.with_lane(0xf).as_bytes()),
        _ => crc.update(&[u8::MAX; size_of::<Lrh>()]),
    }
    if let Covered::Global(mut grh) | Covered::UdpOverIpv6(mut grh, _) = covered {
        grh.flow = grh.flow.with_traffic_class(u8::MAX).with_label(0xf_ffff);
        grh.hop_limit = u8::MAX;
        crc.update(grh.as_bytes());
    }
    if let Covered::UdpOverIpv4(mut ip, _) = covered {
        (ip.type_of_service, ip.time_to_live, ip.checksum) = (u8::MAX, u8::MAX, U16::MAX_VALUE);
        crc.update(ip.as_bytes());
    }
    if let Covered::UdpOverIpv4(_, udp) | Covered::UdpOverIpv6(_, udp) = covered {
        crc.update(
            Udp {
                checksum: U16::MAX_VALUE,
                ..udp
            }
            .as_bytes(),
        );
    }
    crc.update(bth.as_bytes());
    crc.update(rest);
    Some(crc.finalize())
}

/// x^16 + x^12 + x^3 + x + 1, lowest power in the highest bit.
const VCRC_POLYNOMIAL: u16 = 0x100b_u16.reverse_bits();

const VCRC_TABLE: [u16; 256] = {
    let mut table = [0; 256];
    let mut byte = 0;
    while byte < table.len() {
        let (mut crc, mut bit) = (byte as u16, 0);
        while bit < u8::BITS {
            crc = (crc >> 1) ^ if crc & 1 == 0 { 0 } else { VCRC_POLYNOMIAL };
            bit += 1;
        }
        table[byte] = crc;
        byte += 1;
    }
    table
};

/// The two bytes that follow an InfiniBand packet (LRH to ICRC) on the link.
pub fn vcrc(packet: &[u8]) -> [u8; 2] {
    let step = |crc: u16, &byte: &u8| (crc >> 8) ^ VCRC_TABLE[usize::from(crc as u8 ^ byte)];
    (!packet.iter().fold(u16::MAX, step)).to_le_bytes()
}
