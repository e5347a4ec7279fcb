//! The QP context, as the transition commands carry it.

use zerocopy::big_endian::{U16, U32, U64};

use crate::engine::address::Path;
use crate::engine::layout::{Number, Pages, words};
use crate::layout::layout;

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

layout! {
    pub(in crate::engine) struct Context[248] {
        0x00 => flags: Flags,
        0x04 => pd: Number,
        0x08 => shape: Shape,
        0x0c => uar: Number,
        0x10 => local_qp: Number,
        0x14 => remote_qp: Number,
        0x18 => path: Path,
        0x44 => alternate: Path,
        0x70 => requester: RequesterLimits,
        0x78 => send_psn: Number,
        0x7c => send_cq: Number,
        0x80 => udp_source_port: U16,
        0x88 => last_acked_psn: Number,
        0x8c => ssn: Number,
        0x90 => responder: ResponderLimits,
        0x94 => expectation: Expectation,
        0x9a => xrc_domain: U16,
        0x9c => receive_cq: Number,
        0xa0 => record: U64,
        0xa8 => queue_key: U32,
        0xac => shared: SharedQueue,
        0xb0 => msn: Number,
        0xb4 => rq_counter: U16,
        0xb6 => sq_counter: U16,
        0xc0 => ethernet: EthernetFlags,
        0xc8 => pages: Pages,
    }

    pub(in crate::engine) struct Mailbox[256] {
        0x00 => optional: Optional,
        0x08 => context: Context,
    }

    pub(in crate::engine) struct Update[0x118] {
        0x08 => path_changes: U64,
        0x20 => context: Context,
    }
}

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
