//! The fields of firmware mailboxes, named and placed as in Linux's `fw.c`, `mlx4.h` and `qp.h`.
//! Nothing here comes from the driver or the simulator.

/// Some bits of a mailbox.
pub(super) struct Field {
    pub(super) name: &'static str,
    /// Counted from the top bit of byte 0.
    pub(super) first_bit: usize,
    pub(super) bits: usize,
    /// It holds an address, a table slot or the like, which each driver chooses for itself.
    pub(super) chosen: bool,
}

/// Bits `high` to `low` of the big-endian word at byte `word`.
const fn bits(name: &'static str, word: usize, high: usize, low: usize) -> Field {
    Field {
        name,
        first_bit: word * 8 + 31 - high,
        bits: high - low + 1,
        chosen: false,
    }
}

const fn bytes(name: &'static str, first: usize, count: usize) -> Field {
    Field {
        name,
        first_bit: first * 8,
        bits: count * 8,
        chosen: false,
    }
}

const fn chosen(field: Field) -> Field {
    Field {
        chosen: true,
        ..field
    }
}

/// The base of an ICM table, whose low bits share a byte with the table's size.
const fn table(name: &'static str, first: usize) -> Field {
    chosen(bytes(name, first, 7))
}

#[rustfmt::skip]
pub(super) const INIT_HCA: &[Field] = &[
    bytes("version", 0x00, 1), bytes("cacheline_sz", 0x0e, 1),
    bits("rss_ip_frag", 0x14, 13, 13), bits("flow_steering", 0x14, 6, 6), bits("counters", 0x14, 4, 4),
    bits("ipoib_csum", 0x14, 3, 3), bits("qos", 0x14, 2, 2), bits("big_endian", 0x14, 1, 1),
    bits("check_av_port", 0x14, 0, 0), bits("recoverable_error_event", 0x18, 31, 31),
    table("qpc_base", 0x30), chosen(bits("log_num_qps", 0x34, 4, 0)),
    table("srqc_base", 0x48), chosen(bits("log_num_srqs", 0x4c, 4, 0)),
    table("cqc_base", 0x50), chosen(bits("log_num_cqs", 0x54, 4, 0)),
    bits("64b_cqe", 0x58, 30, 30), bits("64b_eqe", 0x58, 29, 29), bytes("eqe_cqe_stride", 0x5b, 1),
    table("altc_base", 0x60), table("auxc_base", 0x70),
    table("eqc_base", 0x80), chosen(bits("log_num_eqs", 0x84, 4, 0)), bytes("num_sys_eqs", 0x8a, 2),
    table("rdmarc_base", 0x90), bits("log_rd_per_qp", 0x94, 2, 0),
    table("mc_base", 0xc0), bytes("log_mc_entry_sz", 0xd3, 1), chosen(bytes("log_mc_hash_sz", 0xd7, 1)),
    bytes("uc_steering", 0xd8, 1), chosen(bytes("log_mc_table_sz", 0xdb, 1)),
    table("dmpt_base", 0xf0), bytes("mw_enabled", 0xf8, 1), chosen(bytes("log_mpt_sz", 0xfb, 1)),
    table("mtt_base", 0x100), bytes("cmpt_base", 0x108, 8),
    bytes("log_uar_sz", 0x12a, 1), bytes("uar_page_sz", 0x12b, 1), chosen(bytes("driver_version", 0x140, 64)),
];

#[rustfmt::skip]
pub(super) const SET_PORT: &[Field] = &[
    bits("change_mtu_cap", 0, 22, 22), bits("change_vl_cap", 0, 21, 21), bits("mtu_cap", 0, 15, 12),
    bits("vl_cap", 0, 7, 4), bits("reset_qkey_violations", 0, 0, 0), bytes("cap_mask", 4, 4),
];

/// The form of `SET_PORT` that an Ethernet port takes for `table`.
#[rustfmt::skip]
pub(super) const fn ethernet_port(table: u8) -> &'static [Field] {
    match table {
        0 => const { &[
            bytes("flags2", 2, 1), bytes("flags", 3, 1), bytes("mtu", 6, 2), bytes("pptx", 8, 1),
            bytes("pfctx", 9, 1), bytes("pprx", 12, 1), bytes("pfcrx", 13, 1),
        ] },
        1 => const { &[
            chosen(bytes("base_qpn", 0, 4)), bytes("n_mac", 5, 1), bytes("n_vlan", 6, 1), bytes("n_prio", 7, 1),
            bytes("mac_miss", 11, 1), bytes("intra_no_vlan", 12, 1), bytes("no_vlan", 13, 1),
            bytes("intra_vlan_miss", 14, 1), bytes("vlan_miss", 15, 1), bytes("no_vlan_prio", 19, 1),
            bytes("promisc", 20, 1), chosen(bytes("promisc_qpn", 21, 3)),
            bytes("mcast", 24, 1), chosen(bytes("mcast_qpn", 25, 3)),
        ] },
        // The first address is the link-local one. Each driver orders the others in its own way.
        0x5 => const { &[bytes("gid", 0, 16), chosen(bytes("later_gids", 16, 127 * 16))] },
        0xd => const { &[chosen(bytes("later_gids", 4 * 32, 124 * 32))] },
        _ => &[],
    }
}

#[rustfmt::skip]
pub(super) const MPT: &[Field] = &[
    bits("status", 0, 31, 28), bits("mio", 0, 17, 17), bits("bind", 0, 15, 15), bits("atomic", 0, 14, 14),
    bits("remote_write", 0, 13, 13), bits("remote_read", 0, 12, 12), bits("local_write", 0, 11, 11),
    bits("local_read", 0, 10, 10), bits("physical", 0, 9, 9), bits("region", 0, 8, 8),
    bits("bound_qp", 4, 7, 7), chosen(bytes("key", 8, 4)),
    bits("rae", 12, 28, 28), bits("fast_reg", 12, 27, 27), bits("en_inv", 12, 25, 24), chosen(bits("pd", 12, 23, 0)),
    chosen(bytes("start", 16, 8)), bytes("length", 24, 8), bytes("lkey", 32, 4), bytes("win_cnt", 36, 4),
    chosen(bytes("mtt_addr", 44, 8)), chosen(bytes("mtt_sz", 52, 4)), chosen(bytes("entity_size", 56, 4)),
    bytes("first_byte_offset", 60, 4),
];

#[rustfmt::skip]
pub(super) const EQ: &[Field] = &[
    bytes("flags", 0, 4), bytes("page_offset", 10, 2), chosen(bytes("log_eq_size", 12, 1)),
    bytes("eq_period", 16, 2), bytes("eq_max_count", 18, 2), bytes("intr", 23, 1),
    bytes("log_page_size", 24, 1), chosen(bytes("mtt_base_addr", 27, 5)),
];

#[rustfmt::skip]
pub(super) const CQ: &[Field] = &[
    bytes("flags", 0, 4), bytes("page_offset", 10, 2), chosen(bytes("log_size", 12, 1)),
    chosen(bytes("usr_page", 13, 3)), bytes("cq_period", 16, 2), bytes("cq_max_count", 18, 2),
    chosen(bytes("comp_eqn", 23, 1)), bytes("log_page_size", 24, 1), chosen(bytes("mtt_base_addr", 27, 5)),
    chosen(bytes("db_rec_addr", 56, 8)),
];

#[rustfmt::skip]
pub(super) const SRQ: &[Field] = &[
    bits("state", 0, 31, 28), bits("log_size", 0, 27, 24), chosen(bits("srqn", 0, 23, 0)),
    bytes("logstride", 4, 1), chosen(bytes("xrcd", 6, 2)), bytes("pg_offset", 8, 1), chosen(bytes("cqn", 9, 3)),
    bytes("log_page_size", 16, 1), chosen(bytes("mtt_base_addr", 19, 5)), chosen(bytes("pd", 24, 4)),
    bytes("limit_watermark", 28, 2), chosen(bytes("db_rec_addr", 40, 8)),
];

#[rustfmt::skip]
pub(super) const MULTICAST: &[Field] = &[
    bytes("next_gid_index", 0, 4), bytes("members_count", 4, 4), bytes("gid", 16, 16),
    bytes("qp_flags", 32, 1), chosen(bytes("qp", 33, 3)),
];

/// Where the context starts in a transition's mailbox, after the mask of optional fields.
const QPC: usize = 8;
const PATH: usize = QPC + 24;

#[rustfmt::skip]
pub(super) const QP: &[Field] = &[
    bits("optpar_counter_index", 0, 20, 20), bytes("optpar", 0, 4),
    bits("state", QPC, 31, 28), bits("st", QPC, 23, 16), bits("pm_state", QPC, 12, 11),
    chosen(bytes("pd", QPC + 4, 4)), bits("mtu", QPC + 8, 31, 29), bits("msgmax", QPC + 8, 28, 24),
    chosen(bits("log_rq_size", QPC + 8, 22, 19)), bits("log_rq_stride", QPC + 8, 18, 16),
    bits("sq_no_prefetch", QPC + 8, 15, 15), chosen(bits("log_sq_size", QPC + 8, 14, 11)),
    bits("log_sq_stride", QPC + 8, 10, 8), bits("roce_mode", QPC + 8, 7, 6), bits("rlkey", QPC + 8, 4, 4),
    chosen(bytes("usr_page", QPC + 12, 4)), bits("xrc_qpn_bit", QPC + 16, 23, 23),
    chosen(bits("local_qpn", QPC + 16, 22, 0)), bytes("remote_qpn", QPC + 20, 4),
    bytes("fl", PATH, 1), bytes("vlan_control", PATH + 1, 1), bytes("disable_pkey_check", PATH + 2, 1),
    bytes("pkey_index", PATH + 3, 1), bytes("counter_index", PATH + 4, 1), bytes("grh_mylmc", PATH + 5, 1),
    bytes("rlid", PATH + 6, 2), bytes("ackto", PATH + 8, 1), chosen(bytes("mgid_index", PATH + 9, 1)),
    bytes("static_rate", PATH + 10, 1), bytes("hop_limit", PATH + 11, 1), bytes("tclass_flowlabel", PATH + 12, 4),
    bytes("rgid", PATH + 16, 16), bytes("sched_queue", PATH + 32, 1), bytes("vlan_index", PATH + 33, 1),
    bytes("feup", PATH + 34, 1), bytes("dmac", PATH + 38, 6),
    bits("ack_req_freq", QPC + 112, 31, 28), bits("sra_max", QPC + 112, 23, 21),
    bits("retry_count", QPC + 112, 18, 16), bits("rnr_retry", QPC + 112, 15, 13), bits("fast_reg", QPC + 112, 11, 11),
    bytes("next_send_psn", QPC + 120, 4), chosen(bytes("cqn_send", QPC + 124, 4)),
    chosen(bytes("roce_entropy", QPC + 128, 2)),
    bits("rra_max", QPC + 144, 23, 21), bits("rre", QPC + 144, 15, 15), bits("rwe", QPC + 144, 14, 14),
    bits("rae", QPC + 144, 13, 13), bits("ric", QPC + 144, 4, 4), bits("fpp", QPC + 144, 3, 3),
    bytes("min_rnr_timer", QPC + 148, 1), bytes("next_recv_psn", QPC + 149, 3),
    chosen(bytes("xrcd", QPC + 152, 4)), chosen(bytes("cqn_recv", QPC + 156, 4)),
    chosen(bytes("db_rec_addr", QPC + 160, 8)), bytes("qkey", QPC + 168, 4),
    bytes("srq_enable", QPC + 172, 1), chosen(bytes("srqn", QPC + 173, 3)), bytes("param3", QPC + 192, 4),
    bytes("log_page_size", QPC + 200, 1), chosen(bytes("mtt_base_addr", QPC + 203, 5)),
];
