//! The mailboxes that describe a queue to the card.

use bitfield_struct::bitfield;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A bitfield that is a big-endian word of a layout.
macro_rules! word {
    ($(#[$doc:meta])* $name:ident { $($fields:tt)* }) => {
        $(#[$doc])*
        #[bitfield(u32, order = Msb, repr = U32, from = U32::new, into = U32::get)]
        #[derive(FromBytes, IntoBytes, Immutable)]
        pub(crate) struct $name { $($fields)* }
    };
}

word! {
    /// Where a ring's pages are listed: the first of two words.
    Pages {
        /// The page size, as a power of two above 4 KiB.
        pub(super) log_size: u8,
        __: u16,
        pub(super) table_high: u8,
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Translation {
    pub(crate) pages: Pages,
    pub(super) table_low: U32,
}

word! {
    /// A byte, then a 24-bit number.
    Numbered {
        pub(crate) lead: u8,
        #[bits(24)]
        pub(crate) number: u32,
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, align(8))]
pub(crate) struct CqContext {
    _flags_and_offset: [u8; 12],
    /// The log of the entries, then the doorbell page.
    pub(crate) size_and_page: Numbered,
    pub(crate) period: U16,
    pub(crate) count: U16,
    pub(crate) event_queue: U32,
    pub(crate) translation: Translation,
    _indices: [u8; 24],
    pub(crate) record: U64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
#[cfg_attr(not(feature = "srq"), allow(dead_code))]
pub(crate) struct SrqContext {
    /// The log of the entries, then the queue's number.
    pub(crate) size_and_number: Numbered,
    pub(crate) log_stride: u8,
    _reserved: u8,
    pub(crate) xrc_domain: U16,
    pub(crate) cq: U32,
    _reserved_too: U32,
    pub(crate) translation: Translation,
    pub(crate) pd: U32,
    pub(crate) limit: U16,
    _counters: [u8; 10],
    pub(crate) record: U64,
}

word! {
    /// The fields that a transition changes although it need not.
    Optional {
        #[bits(15)]
        __: u16,
        pub(super) schedule: bool,
        __: bool,
        pub(super) ack_timeout: bool,
        pub(super) rnr_retries: bool,
        pub(super) retries: bool,
        #[bits(2)]
        __: u8,
        pub(crate) responder_depth: bool,
        pub(crate) initiator_depth: bool,
        pub(crate) path: bool,
        pub(super) rnr_delay: bool,
        pub(crate) qkey: bool,
        pub(crate) pkey_index: bool,
        #[bits(3)]
        pub(crate) rights: u8,
        __: bool,
    }
}

word! {
    Identity {
        #[bits(4)]
        pub(crate) state: u8,
        #[bits(4)]
        __: u8,
        pub(crate) service: u8,
        #[bits(3)]
        __: u8,
        #[bits(2)]
        pub(super) migration: u8,
        #[bits(11)]
        __: u16,
    }
}

word! {
    Sizes {
        #[bits(3)]
        pub(crate) mtu: u8,
        #[bits(5)]
        pub(super) log_message: u8,
        __: bool,
        #[bits(4)]
        pub(super) log_receives: u8,
        /// Strides count from 16 bytes.
        #[bits(3)]
        pub(super) log_receive_stride: u8,
        __: bool,
        #[bits(4)]
        pub(super) log_sends: u8,
        #[bits(3)]
        pub(super) log_send_stride: u8,
        #[bits(2)]
        pub(crate) roce_mode: u8,
        __: bool,
        pub(super) reserved_key: bool,
        #[bits(4)]
        __: u8,
    }
}

word! {
    Requester {
        #[bits(4)]
        pub(super) log_ack_interval: u8,
        #[bits(4)]
        __: u8,
        #[bits(3)]
        pub(super) log_depth: u8,
        #[bits(2)]
        __: u8,
        #[bits(3)]
        pub(super) retries: u8,
        #[bits(3)]
        pub(super) rnr_retries: u8,
        __: bool,
        pub(super) fast_registration: bool,
        #[bits(11)]
        __: u16,
    }
}

word! {
    Responder {
        __: u8,
        #[bits(3)]
        pub(super) log_depth: u8,
        #[bits(5)]
        __: u8,
        pub(crate) read: bool,
        pub(crate) write: bool,
        pub(crate) atomic: bool,
        __: u8,
        /// Advertise no credits, as a queue pair on a shared receive queue must.
        pub(super) no_credits: bool,
        #[bits(4)]
        __: u8,
    }
}

word! {
    PathFlags {
        __: bool,
        pub(super) tagged: bool,
        #[bits(22)]
        __: u32,
        pub(crate) pkey_index: u8,
    }
}

word! {
    PathTimers {
        #[bits(5)]
        pub(super) ack_timeout: u8,
        #[bits(2)]
        __: u8,
        pub(crate) ethernet: bool,
        pub(super) gid_index: u8,
        pub(super) rate: u8,
        pub(super) hop_limit: u8,
    }
}

word! {
    Schedule {
        /// Clear only for QP0, which has a queue of its own.
        pub(super) ordinary: bool,
        pub(super) second_port: bool,
        #[bits(4)]
        pub(super) level: u8,
        #[bits(2)]
        pub(super) policy: u8,
        pub(super) vlan_index: u8,
        /// Leave the source MAC address as software wrote it.
        pub(super) own_source: bool,
        pub(super) force_priority: bool,
        #[bits(2)]
        __: u8,
        pub(super) force_vlan: bool,
        #[bits(11)]
        __: u16,
    }
}

word! {
    Offloads {
        __: bool,
        pub(super) keep_vlan_tag: bool,
        #[bits(30)]
        __: u32,
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct PathContext {
    pub(crate) flags: PathFlags,
    pub(super) counter: u8,
    pub(crate) source: u8,
    pub(super) lid: U16,
    pub(super) timers: PathTimers,
    pub(super) class_and_flow: U32,
    pub(crate) gid: [u8; 16],
    pub(super) schedule: Schedule,
    _reserved: [u8; 2],
    pub(crate) mac: [u8; 6],
}

/// The input of a transition, and the output of a query.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, align(8))]
pub(crate) struct QpContext {
    pub(crate) optional: Optional,
    _reserved: U32,
    pub(crate) identity: Identity,
    pub(crate) pd: U32,
    pub(crate) sizes: Sizes,
    pub(crate) doorbell_page: U32,
    pub(crate) number: U32,
    pub(crate) peer: U32,
    pub(crate) path: PathContext,
    _alternate_path: PathContext,
    pub(super) requester: Requester,
    _reserved_too: U32,
    pub(super) send_psn: U32,
    pub(super) send_cq: U32,
    pub(super) udp_source_port: U16,
    _reserved_more: [u8; 6],
    pub(super) last_acked_psn: U32,
    _ssn: U32,
    pub(super) responder: Responder,
    /// The RNR delay's code, then the next sequence number expected.
    pub(crate) receiving: Numbered,
    pub(crate) xrc_domain: U32,
    pub(super) receive_cq: U32,
    pub(crate) record: U64,
    pub(crate) qkey: U32,
    /// 1 if there is a shared receive queue, then its number.
    pub(crate) srq: Numbered,
    _rmsn_and_rq_wqe_counter: [u8; 6],
    pub(super) sq_wqe_counter: U16,
    _reserved_again: [u8; 8],
    pub(super) offloads: Offloads,
    _reserved_as_well: U32,
    pub(crate) translation: Translation,
}

#[cfg(test)]
mod tests {
    use core::mem::offset_of;

    use super::*;

    /// The figures are the byte offsets in Linux's `mlx4_*_context`, after 8 bytes for a queue pair.
    #[test]
    fn fields_lie_where_linux_puts_them() {
        let qp = [
            offset_of!(QpContext, path),
            offset_of!(QpContext, requester),
            offset_of!(QpContext, last_acked_psn),
            offset_of!(QpContext, responder),
            offset_of!(QpContext, record),
            offset_of!(QpContext, sq_wqe_counter),
            offset_of!(QpContext, offloads),
            offset_of!(QpContext, translation),
        ];
        assert_eq!(
            qp.map(|offset| offset - 8),
            [0x18, 0x70, 0x88, 0x90, 0xa0, 0xb6, 0xc0, 0xc8]
        );
        assert_eq!(
            [
                offset_of!(CqContext, translation),
                offset_of!(CqContext, record)
            ],
            [0x18, 0x38]
        );
        assert_eq!(
            [
                offset_of!(SrqContext, limit),
                offset_of!(SrqContext, record)
            ],
            [0x1c, 0x28]
        );
    }
}
