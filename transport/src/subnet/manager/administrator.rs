//! The manager's answers to path and multicast queries.
//!
//! All groups share one LID that reaches every port, whose card drops what it has not attached to.
//! So there are no members to remember, nothing to run out of, and nothing to lose in a restart.

use bareverbs_mlx4::{Gid, Mtu, PKey};

use super::fabric::{Fabric, Station};
use crate::path::AddressVector;
use crate::subnet::decline;
use crate::wire::sa::{
    ClassPortInfo, ClassTiming, GroupRouting, MemberRecord, Message, PathQuality, PathRecord,
    PathRouting, PathSelection, Selected, TransferControl, attribute, member_component,
    path_component, status,
};
use crate::wire::smp::FIRST_MULTICAST_LID;
use crate::wire::{self, Mad, class, method, view_mut};

/// 67 ms, which makes a lost packet cost a quarter of a second.
pub(super) const PACKET_LIFETIME: u8 = 14;
/// About a second.
const RESPONSE_TIME: u8 = 18;
/// The Q_Key of IPoIB's broadcast group, by convention.
const BROADCAST_QKEY: u32 = 0x0b1b;
/// Halves of a Gb/s, and InfiniBand's code for that rate.
const RATES: [(u16, u8); 11] = [
    (5, 2),
    (10, 5),
    (20, 3),
    (28, 11),
    (40, 6),
    (60, 4),
    (80, 7),
    (112, 12),
    (120, 8),
    (160, 9),
    (240, 10),
];

fn rate(speed: u16) -> Selected {
    Selected::exactly(
        RATES
            .iter()
            .rfind(|rate| rate.0 <= speed)
            .unwrap_or(&RATES[0])
            .1,
    )
}

/// Turns the query in `mad` into its answer; false if none is due.
pub(super) fn serve(fabric: &Fabric, from: &AddressVector, mad: &mut Mad) -> bool {
    let (method, attribute) = (mad.header.method, mad.header.attribute.get());
    let (known_version, summary) = (mad.has_known_version(), mad.summary());
    let message = mad.body_mut::<Message>();
    if message.transfer.active() {
        // Only acknowledgements of a table come this way, and a table is one packet.
        return false;
    }
    let components = message.components.get();
    let outcome = match (method, attribute) {
        (method::SEND | method::TRAP | method::TRAP_REPRESS, _) => return false,
        _ if !known_version => Err(wire::status::BAD_VERSION),
        (method::GET, attribute::CLASS_PORT_INFO) => {
            Ok(describe_class(view_mut(&mut message.record)))
        }
        (method::GET | method::GET_TABLE, attribute::PATH_RECORD) => {
            find_path(fabric, from, components, view_mut(&mut message.record))
        }
        (method::SET | method::DELETE, attribute::MEMBER_RECORD) => {
            describe_group(fabric, components, view_mut(&mut message.record))
        }
        (method::GET_TABLE, _) => Err(wire::status::UNSUPPORTED),
        _ => return decline(mad),
    };
    log!(
        debug,
        "serving {} from {}: status {:#06x}",
        summary,
        from.peer(),
        outcome.err().unwrap_or(0)
    );
    let record_bytes = outcome.unwrap_or(0).next_multiple_of(size_of::<u64>());
    message.manager_key.set(0);
    message
        .record_words
        .set((record_bytes / size_of::<u64>()) as u16);
    if method == method::GET_TABLE {
        message.transfer = TransferControl::ONLY_SEGMENT;
        message.segment.set(1);
        message
            .payload_length
            .set((Message::COUNTED_HEADER_BYTES + record_bytes) as u32);
    }
    let empty_table = method == method::GET_TABLE && outcome == Err(status::NO_RECORDS);
    mad.respond(
        outcome
            .err()
            .filter(|_| !empty_table)
            .unwrap_or(wire::status::OK),
    );
    true
}

// Each of these fills in a record and returns its size.

fn describe_class(info: &mut ClassPortInfo) -> usize {
    *info = ClassPortInfo {
        base_version: 1,
        class_version: wire::class_version(class::SUBNET_ADMINISTRATION),
        capabilities: ClassPortInfo::MULTICAST.into(),
        timing: ClassTiming::new().with_response_time(RESPONSE_TIME),
        redirection: [0; _],
        trap_destination: [0; _],
    };
    size_of_val(info)
}

fn find_path(
    fabric: &Fabric,
    from: &AddressVector,
    components: u64,
    record: &mut PathRecord,
) -> Result<usize, u16> {
    use path_component::{DESTINATION_GID, DESTINATION_LID, PKEY, SOURCE_GID, SOURCE_LID};
    let given = |component| components & component != 0;
    let find = |gid: Option<[u8; 16]>, lid: u16| {
        let wanted = |station: &&Station| {
            gid.map_or(station.lid.get() == lid, |gid| {
                Fabric::gid(station).octets() == gid
            })
        };
        fabric.present().find(wanted).ok_or(status::NO_RECORDS)
    };
    if !given(DESTINATION_GID | DESTINATION_LID) {
        return Err(status::INSUFFICIENT_COMPONENTS);
    }
    if given(PKEY) && !PKey::DEFAULT.matches(PKey::new(record.selection.pkey())) {
        return Err(status::NO_RECORDS);
    }
    let source_lid = if given(SOURCE_LID) {
        record.source_lid.get()
    } else {
        from.remote_lid.get()
    };
    let source = find(given(SOURCE_GID).then_some(record.source_gid), source_lid)?;
    let destination = find(
        given(DESTINATION_GID).then_some(record.destination_gid),
        record.destination_lid.get(),
    )?;

    record.source_gid = Fabric::gid(source).octets();
    record.source_lid.set(source.lid.get());
    record.destination_gid = Fabric::gid(destination).octets();
    record.destination_lid.set(destination.lid.get());
    record.routing = PathRouting::new();
    record.selection = PathSelection::new()
        .with_reversible(true)
        .with_pkey(PKey::DEFAULT.get());
    record.quality = PathQuality::new()
        .with_mtu(Selected::exactly(fabric.mtu.code()))
        .with_rate(rate(source.speed.min(destination.speed)));
    record.packet_lifetime = Selected::exactly(PACKET_LIFETIME);
    record.preference = 0;
    Ok(size_of_val(record))
}

fn describe_group(
    fabric: &Fabric,
    components: u64,
    record: &mut MemberRecord,
) -> Result<usize, u16> {
    use member_component::{GROUP, JOIN_STATE, PKEY, PORT_GID, QKEY};
    const REQUIRED: u64 = GROUP | PORT_GID | JOIN_STATE;
    const SCOPE: u8 = 0x0f;
    if components & REQUIRED != REQUIRED {
        return Err(status::INSUFFICIENT_COMPONENTS);
    }
    let other_partition =
        components & PKEY != 0 && !PKey::DEFAULT.matches(PKey::new(record.pkey.get()));
    if !Gid::new(record.group).is_multicast() || other_partition {
        return Err(status::INVALID_REQUEST);
    }
    if components & QKEY == 0 {
        record.qkey.set(BROADCAST_QKEY);
    }
    let end_ports = fabric
        .present()
        .filter(|station| station.switch_ports.is_none());
    record.rate = rate(end_ports.map(|station| station.speed).min().unwrap_or(0));
    record.lid.set(FIRST_MULTICAST_LID);
    // IPoIB's customary size, which a port that joins later is sure to manage.
    record.mtu = Selected::exactly(fabric.mtu.min(Mtu::Bytes2048).code());
    record.traffic_class = 0;
    record.pkey.set(PKey::DEFAULT.get());
    record.packet_lifetime = Selected::exactly(PACKET_LIFETIME);
    record.routing = GroupRouting::new();
    record.membership.set_scope(record.group[1] & SCOPE);
    Ok(size_of_val(record))
}
