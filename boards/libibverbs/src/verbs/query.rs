//! What a device and its ports say of themselves.

use alloc::string::ToString;
use core::ffi::c_int;
use core::mem::offset_of;

use bareverbs::driver::queue::{QpOptions, SrqOptions};
use bareverbs::driver::verbs::CompletionQueue;
use bareverbs::driver::{Capabilities, Feature, LinkLayer, MAD_BYTES, QKey, ResourceKind};
use bareverbs::{PortNumber, PortState, PortStatus};

use super::{Context, text};
use crate::abi::*;
use crate::call;
use crate::card::Card;
use crate::device::Core;
use crate::error::{Error, Result, ensure};

const MELLANOX_OUI: u32 = 0x02c9;
/// What fits the 512 bytes that a read request may have.
const READ_SEGMENTS: c_int = 30;

pub(super) fn port_number(number: u32) -> Result<PortNumber> {
    let port = u8::try_from(number).ok().and_then(PortNumber::new);
    port.ok_or(Error::invalid("there is no such port"))
}

/// The depth and the length of lists that every kind of queue pair can have.
pub(super) fn qp_limits(card: &Capabilities) -> (u32, u32) {
    let datagram = QpOptions::datagram(PortNumber::One, QKey::new(0));
    let [one, other] = [QpOptions::reliable(), datagram].map(|kind| kind.limits(card));
    (
        one.send_depth.min(other.send_depth),
        one.segments.min(other.segments),
    )
}

fn capability_flags(card: &Capabilities) -> u32 {
    let is_2b = card.has(Feature::MemoryWindowType2B);
    let extensions = [
        Feature::LocalInvalidate,
        Feature::RemoteInvalidate,
        Feature::FastRegistration,
    ];
    let always = IBV_DEVICE_CHANGE_PHY_PORT
        | IBV_DEVICE_PORT_ACTIVE_EVENT
        | IBV_DEVICE_SYS_IMAGE_GUID
        | IBV_DEVICE_RC_RNR_NAK_GEN;
    [
        (IBV_DEVICE_XRC, card.has(Feature::Xrc)),
        (IBV_DEVICE_MEM_WINDOW, card.has(Feature::MemoryWindow)),
        (
            IBV_DEVICE_MEM_WINDOW_TYPE_2A,
            card.has(Feature::MemoryWindowType2) && !is_2b,
        ),
        (
            IBV_DEVICE_MEM_WINDOW_TYPE_2B,
            card.has(Feature::MemoryWindowType2) && is_2b,
        ),
        (
            IBV_DEVICE_MEM_MGT_EXTENSIONS,
            extensions.iter().all(|&it| card.has(it)),
        ),
    ]
    .iter()
    .fold(always, |flags, &(flag, has)| {
        flags | (flag * u32::from(has))
    })
}

fn device_attributes(core: &Core) -> ibv_device_attr {
    use ResourceKind::*;
    let (device, card) = (core.node.device(), core.node.device().capabilities());
    let most = |kind| device.usage(kind).capacity as c_int;
    let ((depth, segments), (srq_depth, srq_segments)) =
        (qp_limits(card), SrqOptions::limits(card));
    let pkeys = card
        .ports()
        .filter_map(|port| Some(pkey_count(device.port(port).ok()?)));
    ibv_device_attr {
        fw_ver: text(&card.firmware.to_string()),
        node_guid: card.node_guid.get().to_be(),
        sys_image_guid: card.system_image_guid.get().to_be(),
        max_mr_size: u64::MAX,
        page_size_cap: (!(card.min_page_bytes.max(1) - 1)).into(),
        vendor_id: MELLANOX_OUI,
        vendor_part_id: card.device_id.into(),
        max_qp: most(QueuePair),
        max_qp_wr: depth as c_int,
        device_cap_flags: capability_flags(card),
        max_sge: segments as c_int,
        max_sge_rd: READ_SEGMENTS.min(segments as c_int),
        max_cq: most(CompletionQueue),
        max_cqe: self::CompletionQueue::<Card>::limit(card) as c_int,
        max_mr: most(MemoryKey),
        max_pd: most(ProtectionDomain),
        max_qp_rd_atom: card.max_responder_depth.into(),
        max_res_rd_atom: c_int::from(card.max_responder_depth) * most(QueuePair),
        max_qp_init_rd_atom: card.max_initiator_depth.into(),
        atomic_cap: if card.has(Feature::Atomics) {
            IBV_ATOMIC_HCA
        } else {
            IBV_ATOMIC_NONE
        },
        max_mw: most(MemoryKey) * c_int::from(card.has(Feature::MemoryWindow)),
        max_mcast_grp: most(MulticastAttachment),
        max_mcast_qp_attach: bareverbs::driver::Device::<Card>::GROUP_MEMBERS as c_int,
        max_total_mcast_qp_attach: most(MulticastAttachment),
        max_ah: c_int::MAX,
        max_srq: most(SharedReceiveQueue),
        max_srq_wr: srq_depth as c_int,
        max_srq_sge: srq_segments as c_int,
        max_pkeys: pkeys.max().unwrap_or(0),
        local_ca_ack_delay: card.ack_delay,
        phys_port_cnt: card.port_count,
        ..Default::default()
    }
}

pub(super) fn pkey_count(port: &PortStatus) -> u16 {
    match port.link_layer {
        LinkLayer::InfiniBand => port.pkey_table_len,
        LinkLayer::Ethernet => 1,
    }
}

/// Stores as much of `value` as C's structure of `len` bytes has, and clears what that has beyond.
///
/// # Safety
///
/// `place` is null, or writable for `len` bytes.
pub(super) unsafe fn output_sized<T>(place: *mut T, len: usize, value: T) -> Result<()> {
    ensure(!place.is_null(), EINVAL, "an argument is null")?;
    // SAFETY: the caller's promise.
    unsafe {
        place.cast::<u8>().write_bytes(0, len);
        (place.cast::<u8>()).copy_from((&raw const value).cast(), len.min(size_of::<T>()));
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_device(
    context: *mut ibv_context,
    attr: *mut ibv_device_attr,
) -> c_int {
    // SAFETY: the program's promise.
    call::errno("ibv_query_device", || unsafe {
        call::output(
            attr,
            device_attributes(&*Context::get(context)?.device.lock()?),
        )
    })
}

pub unsafe extern "C" fn query_device_ex(
    context: *mut ibv_context,
    comp_mask: *const u32,
    attr: *mut ibv_device_attr_ex,
    len: usize,
) -> c_int {
    // SAFETY: the program's promise.
    call::errno("ibv_query_device_ex", || unsafe {
        ensure(
            comp_mask.as_ref().is_none_or(|&mask| mask == 0),
            EINVAL,
            "comp_mask is not 0",
        )?;
        let orig_attr = device_attributes(&*Context::get(context)?.device.lock()?);
        let all = ibv_device_attr_ex {
            orig_attr,
            device_cap_flags_ex: orig_attr.device_cap_flags.into(),
            cq_mod_caps: ibv_cq_moderation_caps {
                max_cq_count: u16::MAX,
                max_cq_period: u16::MAX,
            },
            phys_port_cnt_ex: orig_attr.phys_port_cnt.into(),
            ..Default::default()
        };
        output_sized(attr, len, all)
    })
}

fn port_attributes(core: &mut Core, port: PortNumber) -> Result<ibv_port_attr> {
    let status = core.node.port(port)?;
    let mut attr = ibv_port_attr {
        state: match status.state {
            PortState::NoManager => IBV_PORT_INIT,
            PortState::Armed => IBV_PORT_ARMED,
            PortState::Active => IBV_PORT_ACTIVE,
            _ => IBV_PORT_DOWN,
        },
        max_mtu: status.max_mtu.code().into(),
        active_mtu: status.mtu.code().into(),
        gid_tbl_len: status.gid_table_len.into(),
        port_cap_flags: status.capabilities.bits(),
        max_msg_sz: core.node.device().capabilities().max_message_bytes,
        pkey_tbl_len: pkey_count(status),
        lid: status.lid.get(),
        sm_lid: status.sm_lid.get(),
        lmc: status.lmc,
        sm_sl: status.sm_service_level,
        subnet_timeout: status.subnet_timeout,
        ..Default::default()
    };
    match status.link_layer {
        LinkLayer::Ethernet => describe_ethernet(&mut attr, status),
        LinkLayer::InfiniBand => describe_infiniband(&mut attr, core, port)?,
    }
    Ok(attr)
}

/// In InfiniBand's terms, as Linux gives them.
fn describe_ethernet(attr: &mut ibv_port_attr, status: &PortStatus) {
    const LINK_UP: u8 = 5;
    const DISABLED: u8 = 3;
    const TWO_LANES: u8 = 2;
    let ([x1, x4], [sdr, qdr, fdr]) = ([1, 2], [1, 4, 16]);
    (attr.active_width, attr.active_speed) = match status.rate_mbps {
        56_000.. => (x4, fdr),
        40_000.. => (x4, qdr),
        1..10_000 => (x1, sdr),
        _ => (x1, qdr),
    };
    attr.phys_state = if attr.state == IBV_PORT_ACTIVE {
        LINK_UP
    } else {
        DISABLED
    };
    attr.port_cap_flags = IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS;
    (attr.link_layer, attr.flags) = (IBV_LINK_LAYER_ETHERNET, IBV_QPF_GRH_REQUIRED);
    attr.max_vl_num = TWO_LANES;
}

/// Adds what the driver has no use for, from the firmware's PortInfo.
fn describe_infiniband(attr: &mut ibv_port_attr, core: &mut Core, port: PortNumber) -> Result<()> {
    /// Version 1 of a LID-routed SubnGet.
    const GET: [u8; 4] = [1, 1, 1, 1];
    const PORT_INFO: u8 = 0x15;
    const EXTENDED_SPEEDS: u32 = 1 << 14;
    let mut request = [0; MAD_BYTES];
    request[..GET.len()].copy_from_slice(&GET);
    (request[17], request[23]) = (PORT_INFO, port.get());
    let reply = core.run(|device| device.process_mad(port, &request, None))?;
    let info = &reply[64..];
    let high = |offset: usize| info[offset] >> 4;
    let count = |offset: usize| u16::from_be_bytes([info[offset], info[offset + 1]]).into();
    attr.link_layer = IBV_LINK_LAYER_INFINIBAND;
    (attr.active_width, attr.phys_state) = (info[31] & 0xf, high(33));
    attr.active_speed = match high(62) {
        extended @ 1.. if attr.port_cap_flags & EXTENDED_SPEEDS != 0 => extended << 4,
        _ => high(35),
    };
    (attr.max_vl_num, attr.init_type_reply) = (high(37), high(41));
    (attr.bad_pkey_cntr, attr.qkey_viol_cntr) = (count(46), count(48));
    Ok(())
}

pub unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    port: u8,
    attr: *mut ibv_port_attr,
    len: usize,
) -> c_int {
    // SAFETY: the program's promise.
    call::errno("ibv_query_port", || unsafe {
        let core = &mut *Context::get(context)?.device.lock()?;
        output_sized(attr, len, port_attributes(core, port_number(port.into())?)?)
    })
}

/// The symbol, for programs whose structure is the first and shortest.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_port(
    context: *mut ibv_context,
    port: u8,
    attr: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: the program's promise.
    unsafe {
        query_port(
            context,
            port,
            attr,
            offset_of!(ibv_port_attr, port_cap_flags2),
        )
    }
}
