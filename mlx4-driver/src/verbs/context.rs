//! The mailboxes that describe a queue to the card, with the names of Linux's `mlx4_*_context`.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

words! {
    /// Where a ring's pages are listed: the first of two words.
    pub(crate) MttHigh: u32 {
        /// The page size, as a power of two above 4 KiB.
        pub(super) log_page_size: u8,
        __: u16,
        pub(super) mtt_base_addr_h: u8,
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct MttBase {
    pub(crate) high: MttHigh,
    pub(super) mtt_base_addr_l: U32,
}

words! {
    /// A byte, then a 24-bit number.
    pub(crate) Numbered: u32 {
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
    pub(crate) logsize_usrpage: Numbered,
    pub(crate) cq_period: U16,
    pub(crate) cq_max_count: U16,
    pub(crate) comp_eqn: U32,
    pub(crate) mtt: MttBase,
    _indices: [u8; 24],
    pub(crate) db_rec_addr: U64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
#[cfg_attr(not(feature = "srq"), allow(dead_code))]
pub(crate) struct SrqContext {
    /// The log of the entries, then the queue's number.
    pub(crate) logsize_srqn: Numbered,
    pub(crate) logstride: u8,
    _reserved1: u8,
    pub(crate) xrcd: U16,
    pub(crate) cqn: U32,
    _reserved2: U32,
    pub(crate) mtt: MttBase,
    pub(crate) pd: U32,
    pub(crate) limit_watermark: U16,
    _counters: [u8; 10],
    pub(crate) db_rec_addr: U64,
}

words! {
    /// The fields that a transition changes although it need not.
    pub(crate) OptPar: u32 {
        #[bits(15)]
        __: u16,
        pub(super) sched_queue: bool,
        __: bool,
        pub(super) ack_timeout: bool,
        pub(super) rnr_retry: bool,
        pub(super) retry_count: bool,
        #[bits(2)]
        __: u8,
        pub(crate) rra_max: bool,
        pub(crate) sra_max: bool,
        pub(crate) primary_addr_path: bool,
        pub(super) rnr_timeout: bool,
        pub(crate) qkey: bool,
        pub(crate) pkey_index: bool,
        #[bits(3)]
        pub(crate) rre_rae_rwe: u8,
        __: bool,
    }

    pub(crate) QpFlags: u32 {
        #[bits(4)]
        pub(crate) state: u8,
        #[bits(4)]
        __: u8,
        pub(crate) st: u8,
        #[bits(3)]
        __: u8,
        #[bits(2)]
        pub(super) pm_state: u8,
        #[bits(11)]
        __: u16,
    }

    pub(crate) Sizes: u32 {
        #[bits(3)]
        pub(crate) mtu: u8,
        #[bits(5)]
        pub(super) log_msg_max: u8,
        __: bool,
        #[bits(4)]
        pub(super) log_rq_size: u8,
        /// Strides count from 16 bytes.
        #[bits(3)]
        pub(super) log_rq_stride: u8,
        __: bool,
        #[bits(4)]
        pub(super) log_sq_size: u8,
        #[bits(3)]
        pub(super) log_sq_stride: u8,
        #[bits(2)]
        pub(crate) roce_mode: u8,
        __: bool,
        pub(super) rlkey: bool,
        #[bits(4)]
        __: u8,
    }

    pub(crate) Params1: u32 {
        #[bits(4)]
        pub(super) log_ack_req_freq: u8,
        #[bits(4)]
        __: u8,
        #[bits(3)]
        pub(super) log_sra_max: u8,
        #[bits(2)]
        __: u8,
        #[bits(3)]
        pub(super) retry_count: u8,
        #[bits(3)]
        pub(super) rnr_retry: u8,
        __: bool,
        pub(super) fre: bool,
        #[bits(11)]
        __: u16,
    }

    pub(crate) Params2: u32 {
        __: u8,
        #[bits(3)]
        pub(super) log_rra_max: u8,
        #[bits(5)]
        __: u8,
        pub(crate) rre: bool,
        pub(crate) rwe: bool,
        pub(crate) rae: bool,
        __: u8,
        /// Advertise no credits, as a queue pair on a shared receive queue must.
        pub(super) ric: bool,
        #[bits(4)]
        __: u8,
    }

    pub(crate) PathFlags: u32 {
        __: bool,
        pub(super) tagged: bool,
        #[bits(22)]
        __: u32,
        pub(crate) pkey_index: u8,
    }

    pub(crate) PathLink: u32 {
        #[bits(5)]
        pub(super) ack_timeout: u8,
        #[bits(2)]
        __: u8,
        pub(crate) ethernet: bool,
        pub(super) mgid_index: u8,
        pub(super) static_rate: u8,
        pub(super) hop_limit: u8,
    }

    pub(crate) Schedule: u32 {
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

    pub(crate) Param3: u32 {
        __: bool,
        pub(super) keep_vlan_tag: bool,
        #[bits(30)]
        __: u32,
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct PathContext {
    pub(crate) fl_pkey_index: PathFlags,
    pub(super) counter_index: u8,
    pub(crate) grh_mylmc: u8,
    pub(super) rlid: U16,
    pub(super) link: PathLink,
    pub(super) tclass_flowlabel: U32,
    pub(crate) rgid: [u8; 16],
    pub(super) sched: Schedule,
    _reserved: [u8; 2],
    pub(crate) dmac: [u8; 6],
}

/// The input of a transition, and the output of a query.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, align(8))]
pub(crate) struct QpContext {
    pub(crate) optpar: OptPar,
    _reserved0: U32,
    pub(crate) flags: QpFlags,
    pub(crate) pd: U32,
    pub(crate) sizes: Sizes,
    pub(crate) usr_page: U32,
    pub(crate) local_qpn: U32,
    pub(crate) remote_qpn: U32,
    pub(crate) pri_path: PathContext,
    _alt_path: PathContext,
    pub(super) params1: Params1,
    _reserved1: U32,
    pub(super) next_send_psn: U32,
    pub(super) cqn_send: U32,
    pub(super) roce_entropy: U16,
    _reserved2: [u8; 6],
    pub(super) last_acked_psn: U32,
    _ssn: U32,
    pub(super) params2: Params2,
    /// The RNR delay's code, then the next sequence number expected.
    pub(crate) rnr_nextrecvpsn: Numbered,
    pub(crate) xrcd: U32,
    pub(super) cqn_recv: U32,
    pub(crate) db_rec_addr: U64,
    pub(crate) qkey: U32,
    /// 1 if there is a shared receive queue, then its number.
    pub(crate) srqn: Numbered,
    _rmsn_and_rq_wqe_counter: [u8; 6],
    pub(super) sq_wqe_counter: U16,
    _reserved3: [u8; 8],
    pub(super) param3: Param3,
    _nummmcpeers_basemkey: U32,
    pub(crate) mtt: MttBase,
}

#[cfg(test)]
mod tests {
    use core::mem::offset_of;

    use super::*;

    /// The figures are the byte offsets in Linux's `mlx4_*_context`, after 8 bytes for a queue pair.
    #[test]
    fn fields_lie_where_linux_puts_them() {
        let qp = [
            offset_of!(QpContext, pri_path),
            offset_of!(QpContext, params1),
            offset_of!(QpContext, last_acked_psn),
            offset_of!(QpContext, params2),
            offset_of!(QpContext, db_rec_addr),
            offset_of!(QpContext, sq_wqe_counter),
            offset_of!(QpContext, param3),
            offset_of!(QpContext, mtt),
        ];
        assert_eq!(
            qp.map(|offset| offset - 8),
            [0x18, 0x70, 0x88, 0x90, 0xa0, 0xb6, 0xc0, 0xc8]
        );
        assert_eq!(
            [
                offset_of!(CqContext, mtt),
                offset_of!(CqContext, db_rec_addr)
            ],
            [0x18, 0x38]
        );
        assert_eq!(
            [
                offset_of!(SrqContext, limit_watermark),
                offset_of!(SrqContext, db_rec_addr)
            ],
            [0x1c, 0x28]
        );
    }
}
