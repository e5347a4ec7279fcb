//! The performance management agent.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromZeros, transmute};

use super::port_info::saturated;
use super::{Data, Refusal};
use crate::chip::Chip;
use crate::chip::port::PortCounters;
use crate::layout::layout;

const CLASS_PORT_INFO: u16 = 0x0001;
const PORT_COUNTERS: u16 = 0x0012;
const EXTENDED_COUNTERS: u16 = 0x001d;
/// There are 64-bit counters, but none that tell unicast from multicast.
const EXTENDED_WIDTH_ONLY: u16 = 1 << 10;
/// Data is counted in 32-bit words.
const WORD_BYTES: u64 = 4;

layout! {
    struct ClassInfo[64] {
        0 => base_version: u8,
        1 => class_version: u8,
        2 => capabilities: U16,
        7 => response_time: u8,
    }

    struct Narrow[64] {
        1 => port: u8,
        2 => select: U16,
        7 => link_downs: u8,
        8 => receive_errors: U16,
        14 => send_discards: U16,
        22 => vl15_dropped: U16,
        24 => traffic: [U32; 4],
    }

    struct Extended[64] {
        1 => port: u8,
        2 => select: U16,
        8 => traffic: [U64; 4],
    }
}

impl PortCounters {
    fn traffic(&self) -> [u64; 4] {
        [
            self.sent_bytes / WORD_BYTES,
            self.received_bytes / WORD_BYTES,
            self.sent_packets,
            self.received_packets,
        ]
    }

    /// Clears the traffic counters whose bits, in the order above, are the lowest of `select`.
    fn clear_traffic(&mut self, select: u16) {
        clear(
            select,
            [
                (0, &mut self.sent_bytes),
                (1, &mut self.received_bytes),
                (2, &mut self.sent_packets),
                (3, &mut self.received_packets),
            ],
        );
    }

    fn clear_narrow(&mut self, select: u16) {
        clear(
            select,
            [
                (2, &mut self.link_downs),
                (3, &mut self.receive_errors),
                (6, &mut self.send_discards),
                (11, &mut self.vl15_dropped),
            ],
        );
        self.clear_traffic(select >> 12);
    }

    /// These counters stick at their largest value.
    fn narrow(&self, request: Narrow) -> Narrow {
        Narrow {
            port: request.port,
            select: request.select,
            link_downs: self.link_downs.try_into().unwrap_or(u8::MAX),
            receive_errors: saturated(self.receive_errors),
            send_discards: saturated(self.send_discards),
            vl15_dropped: saturated(self.vl15_dropped),
            traffic: self
                .traffic()
                .map(|count| U32::new(count.try_into().unwrap_or(u32::MAX))),
            ..FromZeros::new_zeroed()
        }
    }
}

fn clear(select: u16, counters: [(u8, &mut u64); 4]) {
    for (_, counter) in counters
        .into_iter()
        .filter(|(bit, _)| select >> bit & 1 != 0)
    {
        *counter = 0;
    }
}

impl Chip {
    pub(super) fn performance_attribute(
        &mut self,
        attribute: u16,
        set: bool,
        data: &mut Data,
    ) -> Result<(), Refusal> {
        let request: Narrow = transmute!(*data);
        let to_clear = if set { request.select.get() } else { 0 };
        let counters = self
            .port_mut(request.port)
            .map(|port| &mut port.counters)
            .ok_or(Refusal::Value);
        *data = match attribute {
            CLASS_PORT_INFO => transmute!(ClassInfo {
                base_version: 1,
                class_version: 1,
                capabilities: EXTENDED_WIDTH_ONLY.into(),
                response_time: 16,
                ..FromZeros::new_zeroed()
            }),
            PORT_COUNTERS => {
                let counters = counters?;
                counters.clear_narrow(to_clear);
                transmute!(counters.narrow(request))
            }
            EXTENDED_COUNTERS => {
                let counters = counters?;
                counters.clear_traffic(to_clear);
                let traffic = counters.traffic().map(U64::new);
                transmute!(Extended {
                    port: request.port,
                    select: request.select,
                    traffic,
                    ..FromZeros::new_zeroed()
                })
            }
            _ => return Err(Refusal::Attribute),
        };
        Ok(())
    }
}
