//! Reading packets.

use zerocopy::FromBytes;
use zerocopy::big_endian::{U32, U64};

use super::crc::{Covered, icrc};
use super::ethernet::{self, Ipv4, PROTOCOL_UDP, TYPE_IPV4, TYPE_IPV6, TYPE_ROCE, Udp};
use super::layout::*;
use super::{
    LinkLayer, LocalRoute, Opcode, Operation, Packet, ParseError, ROCE_V2_PORT, Route, Transport,
    UdpRoute,
};

/// A packet taken apart as far as its BTH.
pub(super) struct Envelope<'a> {
    route: Route,
    network_header: &'a [u8],
    covered: Covered,
    /// From the BTH to the end of the padding.
    transport: &'a [u8],
    carried_icrc: u32,
    /// How many bytes of the frame follow the ICRC.
    pub(super) trailing: usize,
}

fn take<T: FromBytes>(bytes: &mut &[u8]) -> Result<T, ParseError> {
    let (value, rest) = T::read_from_prefix(bytes).map_err(|_| ParseError::Truncated)?;
    *bytes = rest;
    Ok(value)
}

impl<'a> Envelope<'a> {
    pub(super) fn open(layer: LinkLayer, frame: &'a [u8]) -> Result<Self, ParseError> {
        match layer {
            LinkLayer::InfiniBand => Self::open_infiniband(frame),
            LinkLayer::Ethernet => Self::open_ethernet(frame),
        }
    }

    /// `length` counts from the start of `rest`, the BTH, to the end of the ICRC.
    fn new(
        route: Route,
        network_header: &'a [u8],
        covered: Covered,
        rest: &'a [u8],
        length: usize,
    ) -> Result<Self, ParseError> {
        let (transport, &icrc) = rest
            .get(..length)
            .and_then(<[u8]>::split_last_chunk)
            .ok_or(ParseError::Truncated)?;
        let (carried_icrc, trailing) = (u32::from_le_bytes(icrc), rest.len() - length);
        Ok(Self {
            route,
            network_header,
            covered,
            transport,
            carried_icrc,
            trailing,
        })
    }

    fn open_infiniband(mut rest: &'a [u8]) -> Result<Self, ParseError> {
        let lrh: Lrh = take(&mut rest)?;
        let local = LocalRoute {
            lane: lrh.lane(),
            service_level: lrh.service_level(),
            destination: lrh.destination(),
            source: lrh.source(),
        };
        let length = (lrh.words() * WORD).saturating_sub(size_of::<Lrh>());
        match lrh.next_header() {
            NEXT_IS_BTH => Self::new(
                Route::InfiniBand(local, None),
                &[],
                Covered::Local(lrh),
                rest,
                length,
            ),
            NEXT_IS_GRH => {
                let network = rest;
                let grh: Grh = take(&mut rest)?;
                let route = Route::InfiniBand(local, Some(grh.route()));
                Self::new(
                    route,
                    &network[..GRH_BYTES],
                    Covered::Global(grh),
                    rest,
                    length.saturating_sub(GRH_BYTES),
                )
            }
            _ => Err(ParseError::NotRdma),
        }
    }

    fn open_ethernet(frame: &'a [u8]) -> Result<Self, ParseError> {
        let (mac, ether_type, network) = ethernet::split(frame).ok_or(ParseError::NotRdma)?;
        let mut rest = network;
        let take_udp = |rest: &mut &[u8], is_udp: bool| match take::<Udp>(rest) {
            Ok(udp) if is_udp && udp.destination_port == ROCE_V2_PORT => Ok(udp),
            _ => Err(ParseError::NotRdma),
        };
        let (global, header_length, covered, udp) = match ether_type {
            TYPE_ROCE => {
                let grh: Grh = take(&mut rest)?;
                let (route, length) = (Route::RoceV1(mac, grh.route()), grh.payload_length.into());
                return Self::new(
                    route,
                    &network[..GRH_BYTES],
                    Covered::Global(grh),
                    rest,
                    length,
                );
            }
            TYPE_IPV4 => {
                let ip: Ipv4 = take(&mut rest).map_err(|_| ParseError::NotRdma)?;
                let plain = ip.header_length() == size_of::<Ipv4>() && !ip.is_fragment();
                let udp = take_udp(&mut rest, plain && ip.protocol == PROTOCOL_UDP)?;
                (
                    ip.route(),
                    size_of::<Ipv4>(),
                    Covered::UdpOverIpv4(ip, udp),
                    udp,
                )
            }
            TYPE_IPV6 => {
                let ip: Grh = take(&mut rest).map_err(|_| ParseError::NotRdma)?;
                let udp = take_udp(&mut rest, ip.next_header == PROTOCOL_UDP)?;
                (ip.route(), GRH_BYTES, Covered::UdpOverIpv6(ip, udp), udp)
            }
            _ => return Err(ParseError::NotRdma),
        };
        let ports = UdpRoute {
            source_port: udp.source_port.get(),
            destination_port: udp.destination_port.get(),
        };
        let length = usize::from(udp.length).saturating_sub(size_of::<Udp>());
        Self::new(
            Route::RoceV2(mac, global, ports),
            &network[..header_length],
            covered,
            rest,
            length,
        )
    }

    pub(super) fn icrc(&self) -> Result<u32, ParseError> {
        icrc(self.covered, self.transport).ok_or(ParseError::Truncated)
    }
}

impl<'a> Packet<'a> {
    /// Reads the RDMA packet at the start of `frame`, computes its ICRC and compares it with the
    /// one carried. Bytes after the ICRC (a VCRC, padding or an FCS) are ignored.
    pub fn parse(layer: LinkLayer, frame: &'a [u8]) -> Result<Self, ParseError> {
        let envelope = Envelope::open(layer, frame)?;
        let icrc = envelope.icrc()?;
        if icrc != envelope.carried_icrc {
            return Err(ParseError::BadIcrc {
                carried: envelope.carried_icrc,
                computed: icrc,
            });
        }
        let (transport, payload) = parse_transport(envelope.transport)?;
        Ok(Self {
            route: envelope.route,
            transport,
            payload,
            icrc,
            network_header: envelope.network_header,
        })
    }
}

fn parse_transport(mut rest: &[u8]) -> Result<(Transport, &[u8]), ParseError> {
    let bth: Bth = take(&mut rest)?;
    let opcode = Opcode::from_byte(bth.opcode).ok_or(ParseError::UnknownOpcode(bth.opcode))?;
    let mut transport = Transport {
        opcode,
        solicited: bth.flags.solicited(),
        ack_request: bth.psn.high() & ACK_REQUEST != 0,
        partition_key: bth.partition_key.get(),
        destination_qp: bth.destination_qp.number(),
        psn: bth.psn.number(),
        ..Transport::default()
    };
    if opcode.has_deth() {
        let deth: Deth = take(&mut rest)?;
        (transport.queue_key, transport.source_qp) =
            (deth.queue_key.get(), deth.source_qp.number());
    }
    if opcode.has_xrceth() {
        transport.srq = take::<Numbered>(&mut rest)?.number();
    }
    if opcode.has_reth() {
        let reth: Reth = take(&mut rest)?;
        (transport.address, transport.remote_key) = (reth.address.get(), reth.remote_key.get());
        transport.length = reth.length.get();
    }
    if opcode.operation.is_atomic() {
        let atomic: AtomicEth = take(&mut rest)?;
        (transport.address, transport.remote_key) = (atomic.address.get(), atomic.remote_key.get());
        (transport.swap_or_add, transport.compare) =
            (atomic.swap_or_add.get(), atomic.compare.get());
    }
    if opcode.has_aeth() {
        let aeth: Numbered = take(&mut rest)?;
        (transport.syndrome, transport.msn) = (aeth.high(), aeth.number());
    }
    if opcode.operation == Operation::AtomicAcknowledge {
        transport.original = take::<U64>(&mut rest)?.get();
    }
    if opcode.has_immediate() {
        transport.immediate = take::<U32>(&mut rest)?.get();
    }
    let length = rest
        .len()
        .checked_sub(bth.flags.padding())
        .ok_or(ParseError::Truncated)?;
    Ok((transport, &rest[..length]))
}
