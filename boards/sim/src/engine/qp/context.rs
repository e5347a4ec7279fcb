//! The QP context, as the transition commands carry it.

use zerocopy::big_endian::{U16, U32, U64};

use crate::engine::address::Path;
use crate::engine::layout::{Number, Pages, structures, words};

pub(super) const MIGRATED: u8 = 3;
pub(super) const ROCE_MODE_V2: u8 = 2;
/// The MTU code of a raw Ethernet QP.
pub(super) const MTU_ETHERNET: u8 = 7;
/// The codes for 256 to 4096 bytes.
pub(super) const MTU_CODES: std::ops::RangeInclusive<u8> = 1..=5;

words! {
    Flags {
        state: u8 = 4,
        __: u8 = 8,
        service: u8 = 4,
        __: u8 = 2,
        rss: bool = 1,
        migration: u8 = 2,
        __: u16 = 11,
    }

    Shape {
        mtu: u8 = 3,
        log_max_message: u8 = 5,
        __: u8 = 1,
        log_rq_size: u8 = 4,
        log_rq_segments: u8 = 3,
        no_prefetch: bool = 1,
        log_sq_size: u8 = 4,
        log_sq_segments: u8 = 3,
        roce_mode: u8 = 2,
        __: u8 = 1,
        reserved_key: bool = 1,
        __: u8 = 4,
    }

    RequesterLimits {
        log_ack_interval: u8 = 4,
        __: u8 = 4,
        log_reads: u8 = 3,
        __: u8 = 2,
        retries: u8 = 3,
        rnr_retries: u8 = 3,
        __: u8 = 1,
        fast_registration: bool = 1,
        __: u16 = 11,
    }

    ResponderLimits {
        __: u8 = 8,
        log_reads: u8 = 3,
        __: u8 = 5,
        reads: bool = 1,
        writes: bool = 1,
        atomics: bool = 1,
        __: u8 = 1,
        page_offset_chunks: u8 = 6,
        __: u8 = 1,
        invalid_credits: bool = 1,
        __: u8 = 4,
    }

    Expectation { __: u8 = 3, rnr_timer: u8 = 5, psn: u32 = 24 }

    SharedQueue { __: u8 = 7, attached: bool = 1, srq: u32 = 24 }

    EthernetFlags { __: u8 = 1, keeps_vlan: bool = 1, keeps_fcs: bool = 1, __: u32 = 29 }

    /// The optional fields that a transition changes.
    Optional {
        __: u16 = 15,
        schedule: bool = 1,
        __: u8 = 1,
        ack_timeout: bool = 1,
        rnr_retries: bool = 1,
        retries: bool = 1,
        __: u8 = 1,
        migration: bool = 1,
        responder_reads: bool = 1,
        requester_reads: bool = 1,
        path: bool = 1,
        rnr_timer: bool = 1,
        queue_key: bool = 1,
        partition_index: bool = 1,
        writes: bool = 1,
        atomics: bool = 1,
        reads: bool = 1,
        alternate: bool = 1,
    }
}

structures! {
    Context {
        flags: Flags,
        pd: Number,
        shape: Shape,
        uar: Number,
        local_qp: Number,
        remote_qp: Number,
        path: Path,
        alternate: Path,
        requester: RequesterLimits,
        reserved_1: U32,
        send_psn: Number,
        send_cq: Number,
        udp_source_port: U16,
        reserved_2: [U16; 3],
        last_acked_psn: Number,
        ssn: Number,
        responder: ResponderLimits,
        expectation: Expectation,
        reserved_3: U16,
        xrc_domain: U16,
        receive_cq: Number,
        record: U64,
        queue_key: U32,
        shared: SharedQueue,
        msn: Number,
        rq_counter: U16,
        sq_counter: U16,
        reserved_4: [U32; 2],
        ethernet: EthernetFlags,
        reserved_5: U32,
        pages: Pages,
        reserved_6: [U32; 10],
    }

    Mailbox { optional: Optional, reserved: U32, context: Context }
}

const _: () = assert!(size_of::<Mailbox>() == 256);

impl Context {
    /// The path MTU in bytes.
    pub(super) fn mtu(&self) -> u32 {
        128 << self.shape.mtu()
    }

    /// Takes the fields of `new` that `optional` names.
    pub(super) fn update(&mut self, new: &Self, optional: Optional) {
        macro_rules! take {
            ($($flag:ident: $($word:ident).+ => $set:ident($get:ident);)*) => {
                $(if optional.$flag() { self.$($word).+.$set(new.$($word).+.$get()); })*
            };
        }
        if optional.path() {
            let (flags, hops) = (self.path.flags, self.path.hops);
            self.path = new.path;
            self.path.flags.set_partition_index(flags.partition_index());
            self.path.hops.set_log_ack_timeout(hops.log_ack_timeout());
        }
        if optional.alternate() {
            self.alternate = new.alternate;
        }
        take! {
            reads: responder => set_reads(reads);
            writes: responder => set_writes(writes);
            atomics: responder => set_atomics(atomics);
            responder_reads: responder => set_log_reads(log_reads);
            requester_reads: requester => set_log_reads(log_reads);
            retries: requester => set_retries(retries);
            rnr_retries: requester => set_rnr_retries(rnr_retries);
            rnr_timer: expectation => set_rnr_timer(rnr_timer);
            queue_key: queue_key => set(get);
            partition_index: path.flags => set_partition_index(partition_index);
            ack_timeout: path.hops => set_log_ack_timeout(log_ack_timeout);
            schedule: path.schedule => set_second_port(second_port);
            migration: flags => set_migration(migration);
        }
    }
}
