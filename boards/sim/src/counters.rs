//! What has crossed a card's bus.

use std::collections::BTreeMap;

use crate::Opcode;

macro_rules! counters {
    ($(#[doc = $summary:literal] $name:ident,)*) => {
        /// Totals since a card was made. Resets do not clear them.
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Counters {
            $(#[doc = $summary] pub $name: u64,)*
            /// Firmware commands posted, by opcode.
            pub commands_by_opcode: BTreeMap<Opcode, u64>,
        }

        impl Counters {
            /// Each plain counter, with its field's name.
            pub fn named(&self) -> impl Iterator<Item = (&'static str, u64)> {
                [$((stringify!($name), self.$name)),*].into_iter()
            }
        }
    };
}

counters! {
    /// Reads of either BAR.
    register_reads,
    /// Writes to either BAR, doorbells and BlueFlame included.
    register_writes,
    /// Reads and writes of host memory, whether or not they were allowed.
    dma_accesses,
    /// Send doorbells.
    doorbells,
    /// CQ arming doorbells.
    cq_doorbells,
    /// EQ doorbells.
    eq_doorbells,
    /// Whole work requests written to a BlueFlame register.
    blueflame_bursts,
    /// Firmware commands posted.
    commands,
    /// Bytes of host memory that firmware holds now: its own area, auxiliary pages and ICM.
    host_bytes_mapped,
    /// The most that `host_bytes_mapped` has been.
    host_bytes_mapped_peak,
    /// Fast-registration work requests carried out.
    fast_registrations,
    /// Keys invalidated by a local work request.
    local_invalidations,
    /// Keys invalidated by a peer's send.
    remote_invalidations,
    /// Frames put on a cable.
    packets_sent,
    /// Their payload, leaving out management datagrams.
    payload_bytes_sent,
    /// TCP packets that the card cut into segments.
    segmented_sends,
    /// RNR NAKs sent, for want of a posted receive.
    rnr_naks_sent,
    /// Times that a reliable QP went back to resend, after a timeout or a gap.
    retransmissions,
    /// Stores to queues and their doorbell records whose order was checked.
    ring_stores_checked,
    /// Operations that firmware asked for and the driver carried out.
    operations_served,
    /// Those that it answered with a failure.
    operations_declined,
    /// Interrupts raised.
    interrupts,
    /// Resets of any kind.
    resets,
}
