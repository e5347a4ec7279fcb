//! An InfiniBand port's counters, from the firmware's performance agent.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes, Unaligned};

use super::agent::{Query, attribute};
use crate::cmd::Reply;
use crate::mad::class::PERFORMANCE;
use crate::{Error, PortNumber};

const PORT_COUNTERS: u16 = 0x12;
const PORT_COUNTERS_EXTENDED: u16 = 0x1d;
/// Data is counted in words.
const BYTES_PER_COUNT: u64 = 4;

/// What has crossed a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct PortTraffic {
    /// Bytes sent, headers included.
    pub sent_bytes: u64,
    /// Bytes received, headers included.
    pub received_bytes: u64,
    /// Packets sent.
    pub sent_packets: u64,
    /// Packets received.
    pub received_packets: u64,
}

/// What has gone wrong on a port. Each count stops at its largest value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct PortErrors {
    /// Minor errors on the physical lanes.
    pub symbol_errors: u16,
    /// Times that the link recovered from an error.
    pub link_recoveries: u8,
    /// Times that it did not, and went down.
    pub link_downs: u8,
    /// Packets that arrived damaged or malformed.
    pub receive_errors: u16,
    /// Packets that arrived marked as damaged further back.
    pub remote_errors: u16,
    /// Packets not sent because the port was down or congested.
    pub send_discards: u16,
    /// Packets not sent because of their partition.
    pub send_constraint_errors: u8,
    /// Packets dropped because of their partition.
    pub receive_constraint_errors: u8,
    /// Subnet management packets dropped for want of a buffer.
    pub management_drops: u16,
}

#[derive(FromBytes, IntoBytes, Unaligned)]
#[repr(C)]
struct Counters {
    _selection: [u8; 4],
    symbol_errors: U16,
    link_recoveries: u8,
    link_downs: u8,
    receive_errors: U16,
    remote_errors: U16,
    _relay_errors: U16,
    send_discards: U16,
    send_constraint_errors: u8,
    receive_constraint_errors: u8,
    _reserved: U32,
    management_drops: U16,
}

#[derive(FromBytes, IntoBytes, Unaligned)]
#[repr(C)]
struct ExtendedCounters {
    _selection: [u8; 8],
    sent_data: U64,
    received_data: U64,
    sent_packets: U64,
    received_packets: U64,
}

pub(crate) fn read_errors(reply: &Reply) -> Result<PortErrors, Error> {
    let raw: Counters = attribute(reply)?;
    Ok(PortErrors {
        symbol_errors: raw.symbol_errors.get(),
        link_recoveries: raw.link_recoveries,
        link_downs: raw.link_downs,
        receive_errors: raw.receive_errors.get(),
        remote_errors: raw.remote_errors.get(),
        send_discards: raw.send_discards.get(),
        send_constraint_errors: raw.send_constraint_errors,
        receive_constraint_errors: raw.receive_constraint_errors,
        management_drops: raw.management_drops.get(),
    })
}

pub(crate) fn read_traffic(reply: &Reply) -> Result<PortTraffic, Error> {
    let raw: ExtendedCounters = attribute(reply)?;
    Ok(PortTraffic {
        sent_bytes: raw.sent_data.get().saturating_mul(BYTES_PER_COUNT),
        received_bytes: raw.received_data.get().saturating_mul(BYTES_PER_COUNT),
        sent_packets: raw.sent_packets.get(),
        received_packets: raw.received_packets.get(),
    })
}

impl Query {
    pub(crate) fn errors(port: PortNumber) -> Self {
        Self::new(PERFORMANCE, PORT_COUNTERS, 0, [0, port.get(), 0, 0])
    }

    pub(crate) fn traffic(port: PortNumber) -> Self {
        Self::new(
            PERFORMANCE,
            PORT_COUNTERS_EXTENDED,
            0,
            [0, port.get(), 0, 0],
        )
    }
}
