//! The subnet manager and administrator, as one member's port sees them.
//!
//! Every answer follows from the question, so each member has its own and none depends on another.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, IntoBytes, transmute};

use super::address::{MANAGER_LID, Peer, SUBNET_PREFIX};
use crate::chip::agent::attribute::PORT_INFO;
use crate::chip::agent::port_info::{MTU_4096, PortInfo};
use crate::chip::agent::{GET, GET_RESPONSE, Refusal, SET};
use crate::layout::{Nibbles, layout};
use crate::wire::{Frame, LocalRoute, MULTICAST_LIDS, Route, Transport};
use crate::{Card, PortState};

const SUBNET_ADMINISTRATION: u8 = 0x03;
const DELETE: u8 = 0x15;
const RESPONSE: u8 = 0x80;
const PATH_RECORD: u16 = 0x35;
const MEMBER_RECORD: u16 = 0x38;

const INVALID_REQUEST: u16 = 0x0200;
const NO_RECORDS: u16 = 0x0300;
const INSUFFICIENT_COMPONENTS: u16 = 0x0600;

const DEFAULT_PKEY: u16 = 0xffff;
const FULL_MEMBER: u16 = 1 << 15;
const EXACTLY: u8 = 2 << 6;
const RATE_40_GBPS: u8 = 7;
/// 4.096 µs times two to this power, which is opensm's default.
const PACKET_LIFETIME: u8 = 18;

layout! {
    struct Message[256] {
        1 => class: u8,
        3 => method: u8,
        4 => status: U16,
        16 => attribute: U16,
        48 => components: U64,
        56 => record: [u8; 64],
    }

    struct PathRecord[64] {
        8 => destination_gid: [u8; 16],
        24 => source_gid: [u8; 16],
        40 => destination_lid: U16,
        42 => source_lid: U16,
        49 => reversible_and_count: u8,
        50 => pkey: U16,
        54 => mtu: u8,
        55 => rate: u8,
        56 => lifetime: u8,
    }

    struct MemberRecord[64] {
        0 => group: [u8; 16],
        16 => port_gid: [u8; 16],
        32 => qkey: U32,
        36 => lid: U16,
        38 => mtu: u8,
        40 => pkey: U16,
        42 => rate: u8,
        43 => lifetime: u8,
        48 => scope_and_state: Nibbles,
    }
}

/// Gives a port whose link has trained its LID, and makes it active.
pub(super) fn activate(card: &mut Card, own: Peer) -> Result<(), Refusal> {
    for state in [PortState::Armed, PortState::Active] {
        let info = PortInfo {
            prefix: SUBNET_PREFIX.into(),
            lid: own.lid().into(),
            manager_lid: MANAGER_LID.into(),
            speeds_and_state: Nibbles::new(0, state as u8),
            reregister_and_timeout: PACKET_LIFETIME,
            ..FromZeros::new_zeroed()
        };
        card.chip
            .attribute(1, PORT_INFO, 0, Some(transmute!(info)))?;
    }
    Ok(())
}

/// The administrator's answer to a frame that `own` sent it.
pub(super) fn answer(frame: &Frame, own: Peer) -> Option<Frame> {
    let packet = frame.packet().ok()?;
    let Route::InfiniBand(local, _) = packet.route else {
        return None;
    };
    let (asked, mut message) = (
        packet.transport,
        Message::read_from_bytes(packet.payload).ok()?,
    );
    if asked.destination_qp != 1
        || message.class != SUBNET_ADMINISTRATION
        || message.method & RESPONSE != 0
    {
        return None;
    }
    let (query, components) = (message.record, message.components.get());
    let record = match (message.attribute.get(), message.method) {
        (PATH_RECORD, GET) => path(transmute!(query), components, own).map(|it| transmute!(it)),
        (MEMBER_RECORD, GET | SET | DELETE) => {
            membership(transmute!(query), components).map(|it| transmute!(it))
        }
        _ => Err(Refusal::Attribute as u16),
    };
    message.method = match message.method {
        SET => GET_RESPONSE,
        method => method | RESPONSE,
    };
    message.status = record.err().unwrap_or(0).into();
    message.record = record.unwrap_or(query);
    let back = LocalRoute {
        destination: local.source,
        source: local.destination,
        ..local
    };
    let header = Transport {
        destination_qp: asked.source_qp,
        source_qp: asked.destination_qp,
        partition_key: DEFAULT_PKEY,
        ..asked
    };
    let route = Route::InfiniBand(back, None);
    Some(Frame::build(&route, &header, message.as_bytes()))
}

fn path(query: PathRecord, components: u64, own: Peer) -> Result<PathRecord, u16> {
    const DESTINATION_GID: u64 = 1 << 2;
    const DESTINATION_LID: u64 = 1 << 4;
    const PKEY: u64 = 1 << 13;
    const REVERSIBLE: u8 = 1 << 7;
    let peer = if components & DESTINATION_GID != 0 {
        Peer::from_gid(query.destination_gid)
    } else if components & DESTINATION_LID != 0 {
        Peer::from_lid(query.destination_lid.get())
    } else {
        return Err(INSUFFICIENT_COMPONENTS);
    };
    let in_partition = components & PKEY == 0 || query.pkey.get() | FULL_MEMBER == DEFAULT_PKEY;
    let peer = peer.filter(|_| in_partition).ok_or(NO_RECORDS)?;
    Ok(PathRecord {
        destination_gid: peer.gid().octets(),
        source_gid: own.gid().octets(),
        destination_lid: peer.lid().into(),
        source_lid: own.lid().into(),
        reversible_and_count: REVERSIBLE,
        pkey: DEFAULT_PKEY.into(),
        mtu: EXACTLY | MTU_4096,
        rate: EXACTLY | RATE_40_GBPS,
        lifetime: EXACTLY | PACKET_LIFETIME,
        ..query
    })
}

/// Every group exists, and its packets reach every port, whose card picks out those it wants.
fn membership(query: MemberRecord, components: u64) -> Result<MemberRecord, u16> {
    const QKEY: u64 = 1 << 2;
    const PKEY: u64 = 1 << 7;
    /// The byte that tells rdma_cm's groups from IPoIB's, and the Q_Key of each.
    const SIGNATURE: usize = 3;
    const RDMA_CM: (u8, u32) = (0x01, 0x0123_4567);
    const IPOIB_QKEY: u32 = 0x0b1b;
    let in_partition = components & PKEY == 0 || query.pkey.get() | FULL_MEMBER == DEFAULT_PKEY;
    if query.group[0] != 0xff || !in_partition {
        return Err(INVALID_REQUEST);
    }
    let qkey = match query.group[SIGNATURE] {
        _ if components & QKEY != 0 => query.qkey.get(),
        signature if signature == RDMA_CM.0 => RDMA_CM.1,
        _ => IPOIB_QKEY,
    };
    let lid =
        MULTICAST_LIDS.start + (crc32fast::hash(&query.group) % MULTICAST_LIDS.len() as u32) as u16;
    Ok(MemberRecord {
        qkey: qkey.into(),
        lid: lid.into(),
        mtu: EXACTLY | MTU_4096,
        pkey: DEFAULT_PKEY.into(),
        rate: EXACTLY | RATE_40_GBPS,
        lifetime: EXACTLY | PACKET_LIFETIME,
        scope_and_state: Nibbles::new(query.group[1], query.scope_and_state.low()),
        ..query
    })
}
