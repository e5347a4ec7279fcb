//! Building packets.

use std::convert::Infallible;

use zerocopy::IntoBytes;
use zerocopy::big_endian::U16;

use super::crc::{Covered, icrc};
use super::ethernet::{self, Ipv4, PROTOCOL_UDP, TYPE_IPV4, TYPE_IPV6, TYPE_ROCE, Udp};
use super::layout::*;
use super::parse::Envelope;
use super::{
    Frame, LocalRoute, MANAGEMENT_LANE, Opcode, Operation, Packet, ParseError, Position, Route,
    Service, Transport,
};

/// Room for the longest run of headers, the padding and the ICRC.
const MOST_OVERHEAD: usize = 128;

impl Frame {
    /// Builds a packet with its ICRC.
    ///
    /// # Panics
    /// If a field does not fit its place on the wire, or the opcode does not exist.
    pub fn build(route: &Route, transport: &Transport, payload: &[u8]) -> Self {
        let Ok(frame) = Self::build_with(route, transport, payload.len(), |room| {
            room.copy_from_slice(payload);
            Ok::<_, Infallible>(())
        });
        frame
    }

    /// Builds a packet from QP0 to QP0, between two LIDs.
    pub fn subnet_management(source: u16, destination: u16, mad: &[u8]) -> Self {
        let route = Route::InfiniBand(
            LocalRoute {
                lane: MANAGEMENT_LANE,
                service_level: 0,
                destination,
                source,
            },
            None,
        );
        let opcode = Opcode {
            service: Service::UnreliableDatagram,
            operation: Operation::Send(Position::Only),
        };
        Self::build(
            &route,
            &Transport {
                opcode,
                partition_key: u16::MAX,
                ..Transport::default()
            },
            mad,
        )
    }

    /// Builds a packet whose payload `fill` writes in place.
    pub(crate) fn build_with<E>(
        route: &Route,
        transport: &Transport,
        length: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<Self, E> {
        let padded = length.next_multiple_of(WORD);
        let mut header_length = 0;
        transport_headers(transport, 0, |header| header_length += header.len());

        let mut bytes = Vec::with_capacity(MOST_OVERHEAD + length);
        let covered = emit_route(route, header_length + padded + ICRC_BYTES, &mut bytes);
        let bth_at = bytes.len();
        transport_headers(transport, padded - length, |header| {
            bytes.extend_from_slice(header)
        });
        let payload_at = bytes.len();
        bytes.resize(payload_at + padded, 0);
        fill(&mut bytes[payload_at..][..length])?;
        let icrc = icrc(covered, &bytes[bth_at..]).expect("a BTH was just written");
        bytes.extend(icrc.to_le_bytes());
        Ok(Self {
            layer: route.layer(),
            bytes,
        })
    }
}

impl Packet<'_> {
    /// A congestion notification that takes this packet's route to the same QP, as its sender's
    /// card would make on finding that QP's packets marked by a switch.
    pub fn congestion_notification(&self) -> Frame {
        const RESERVED: [u8; 16] = [0; 16];
        let transport = Transport {
            opcode: Opcode::CNP,
            partition_key: self.transport.partition_key,
            destination_qp: self.transport.destination_qp,
            ..Transport::default()
        };
        Frame::build(&self.route, &transport, &RESERVED)
    }
}

/// Writes the ICRC of a packet that software built, where its length fields put it, and returns how
/// many bytes of the frame lie beyond.
pub(crate) fn seal(frame: &mut Frame) -> Result<usize, ParseError> {
    let envelope = Envelope::open(frame.layer, &frame.bytes)?;
    let (icrc, trailing) = (envelope.icrc()?, envelope.trailing);
    let end = frame.bytes.len() - trailing;
    frame.bytes[end - ICRC_BYTES..end].copy_from_slice(&icrc.to_le_bytes());
    Ok(trailing)
}

/// `length` counts from the BTH to the end of the ICRC.
fn emit_route(route: &Route, length: usize, bytes: &mut Vec<u8>) -> Covered {
    let emit_grh = |global, bytes: &mut Vec<u8>| {
        let grh = Grh::new(global, GRH_NEXT_IS_BTH, length);
        bytes.extend_from_slice(grh.as_bytes());
        Covered::Global(grh)
    };
    match route {
        Route::InfiniBand(local, global) => {
            let (next, between) = if global.is_some() {
                (NEXT_IS_GRH, GRH_BYTES)
            } else {
                (NEXT_IS_BTH, 0)
            };
            let lrh = Lrh::new()
                .with_lane(local.lane)
                .with_service_level(local.service_level)
                .with_next_header(next)
                .with_destination(local.destination)
                .with_words((size_of::<Lrh>() + between + length) / WORD)
                .with_source(local.source);
            bytes.extend_from_slice(lrh.as_bytes());
            global
                .as_ref()
                .map_or(Covered::Local(lrh), |global| emit_grh(global, bytes))
        }
        Route::RoceV1(mac, global) => {
            ethernet::emit(mac, TYPE_ROCE, bytes);
            emit_grh(global, bytes)
        }
        Route::RoceV2(mac, global, ports) => {
            let length = size_of::<Udp>() + length;
            let udp = Udp {
                source_port: ports.source_port.into(),
                destination_port: ports.destination_port.into(),
                length: U16::new(length as u16),
                checksum: U16::ZERO,
            };
            let covered = if let Some(ip) = Ipv4::for_udp(global, length) {
                ethernet::emit(mac, TYPE_IPV4, bytes);
                bytes.extend_from_slice(ip.as_bytes());
                Covered::UdpOverIpv4(ip, udp)
            } else {
                let ip = Grh::new(global, PROTOCOL_UDP, length);
                ethernet::emit(mac, TYPE_IPV6, bytes);
                bytes.extend_from_slice(ip.as_bytes());
                Covered::UdpOverIpv6(ip, udp)
            };
            bytes.extend_from_slice(udp.as_bytes());
            covered
        }
    }
}

/// Hands `put` the BTH and each extension header in wire order.
fn transport_headers(transport: &Transport, padding: usize, mut put: impl FnMut(&[u8])) {
    let numbered = |high, number| Numbered::new().with_high(high).with_number(number);
    let opcode = transport.opcode;
    let notifies = opcode == Opcode::CNP;
    let bth = Bth {
        opcode: opcode.to_byte(),
        flags: BthFlags::new()
            .with_solicited(transport.solicited)
            .with_migrated(!notifies)
            .with_padding(padding),
        partition_key: transport.partition_key.into(),
        destination_qp: numbered(if notifies { BECN } else { 0 }, transport.destination_qp),
        psn: numbered(
            if transport.ack_request {
                ACK_REQUEST
            } else {
                0
            },
            transport.psn,
        ),
    };
    put(bth.as_bytes());
    let (address, remote_key) = (transport.address.into(), transport.remote_key.into());
    if opcode.has_deth() {
        put(Deth {
            queue_key: transport.queue_key.into(),
            source_qp: numbered(0, transport.source_qp),
        }
        .as_bytes());
    }
    if opcode.has_xrceth() {
        put(numbered(0, transport.srq).as_bytes());
    }
    if opcode.has_reth() {
        put(Reth {
            address,
            remote_key,
            length: transport.length.into(),
        }
        .as_bytes());
    }
    if opcode.operation.is_atomic() {
        let (swap_or_add, compare) = (transport.swap_or_add.into(), transport.compare.into());
        put(AtomicEth {
            address,
            remote_key,
            swap_or_add,
            compare,
        }
        .as_bytes());
    }
    if opcode.has_aeth() {
        put(numbered(transport.syndrome, transport.msn).as_bytes());
    }
    if opcode.operation == Operation::AtomicAcknowledge {
        put(&transport.original.to_be_bytes());
    }
    if opcode.has_immediate() {
        put(&transport.immediate.to_be_bytes());
    }
}
