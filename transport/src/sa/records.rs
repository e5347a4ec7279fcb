//! Writing queries, and reading the records that answer them.

use bareverbs_mlx4::{Gid, Lid, Mtu, PKey, QKey};

use super::{Entry, Group, Join, Question};
use crate::route::{LocalPort, Path, Route};
use crate::wire::sa::{
    FULL_MEMBER, GroupRouting, MemberRecord, Membership, Message, PathRecord, PathSelection,
    Selected, attribute, member_component, path_component,
};
use crate::wire::{Mad, class, method, view, view_mut};

pub(super) fn write_query(
    port: &LocalPort,
    entry: &Entry,
    broadcast: Option<Group>,
    mad: &mut Mad,
) {
    let (method, attribute) = match entry.question {
        Question::Path => (method::GET, attribute::PATH_RECORD),
        Question::Join(_) => (method::SET, attribute::MEMBER_RECORD),
        Question::Leave => (method::DELETE, attribute::MEMBER_RECORD),
    };
    mad.begin(
        class::SUBNET_ADMINISTRATION,
        method,
        attribute,
        entry.transaction,
    );
    let Message {
        components, record, ..
    } = mad.body_mut();
    components.set(match entry.question {
        Question::Path => select_path(port, entry.gid, view_mut(record)),
        Question::Join(Join::Creating(qkey)) => {
            let model = broadcast.map(|group| Group {
                qkey: qkey.unwrap_or(group.qkey),
                ..group
            });
            let components = select_group(port, entry.gid, model.as_ref(), view_mut(record));
            // rdma_cm leaves these to the manager, so a group that Linux made may have any.
            const OPEN: u64 =
                member_component::MTU | member_component::RATE | member_component::HOP_LIMIT;
            qkey.map_or(components, |_| components & !OPEN)
        }
        Question::Join(Join::Broadcast) | Question::Leave => {
            select_group(port, entry.gid, None, view_mut(record))
        }
    });
}

/// Returns the component mask.
fn select_path(port: &LocalPort, destination: Gid, record: &mut PathRecord) -> u64 {
    use path_component::{DESTINATION_GID, PATH_COUNT, PKEY, REVERSIBLE, SOURCE_GID};
    record.destination_gid = destination.octets();
    record.source_gid = port.gid.octets();
    record.selection = PathSelection::new()
        .with_reversible(true)
        .with_path_count(1)
        .with_pkey(port.pkey.get());
    DESTINATION_GID | SOURCE_GID | REVERSIBLE | PATH_COUNT | PKEY
}

/// Returns the component mask.
fn select_group(
    port: &LocalPort,
    group: Gid,
    model: Option<&Group>,
    record: &mut MemberRecord,
) -> u64 {
    use member_component::{
        FLOW_LABEL, GROUP, HOP_LIMIT, JOIN_STATE, MTU, PKEY, PORT_GID, QKEY, RATE, SERVICE_LEVEL,
        TRAFFIC_CLASS,
    };
    const MEMBER: u64 = GROUP | PORT_GID | PKEY | JOIN_STATE;
    record.group = group.octets();
    record.port_gid = port.gid.octets();
    record.pkey.set(port.pkey.get());
    record.membership = Membership::new().with_join_state(FULL_MEMBER);
    let Some(Group { path, qkey }) = model else {
        return MEMBER;
    };
    record.qkey.set(qkey.get());
    record.mtu = Selected::exactly(path.mtu.code());
    record.rate = Selected::exactly(path.rate);
    record.traffic_class = path.route.traffic_class;
    // A model is a group that was read from such a record, so its values fit.
    record.routing = GroupRouting::new()
        .with_service_level(path.route.service_level)
        .with_flow_label(path.route.flow_label)
        .with_hop_limit(path.route.hop_limit);
    MEMBER | QKEY | MTU | RATE | TRAFFIC_CLASS | SERVICE_LEVEL | FLOW_LABEL | HOP_LIMIT
}

pub(super) fn read_path(port: &LocalPort, destination: Gid, mad: &Mad) -> Option<Group> {
    let record: &PathRecord = view(&mad.body::<Message>().record);
    let route = Route {
        port: port.number,
        remote_lid: Some(Lid::new(record.destination_lid.get())).filter(|lid| lid.is_unicast())?,
        service_level: record.quality.service_level(),
        pkey: PKey::new(record.selection.pkey()),
        local_gid: port.gid,
        remote_gid: destination,
        global: record.routing.hop_limit() > 1,
        traffic_class: record.selection.traffic_class(),
        flow_label: record.routing.flow_label(),
        hop_limit: record.routing.hop_limit(),
        ethernet: None,
    };
    let path = path(
        port,
        route,
        [
            record.quality.mtu(),
            record.quality.rate(),
            record.packet_lifetime,
        ],
    )?;
    Some(Group {
        path,
        qkey: QKey::default(),
    })
}

pub(super) fn read_group(port: &LocalPort, group: Gid, mad: &Mad) -> Option<Group> {
    let record: &MemberRecord = view(&mad.body::<Message>().record);
    let route = Route {
        port: port.number,
        remote_lid: Some(Lid::new(record.lid.get())).filter(|lid| lid.is_multicast())?,
        service_level: record.routing.service_level(),
        pkey: PKey::new(record.pkey.get()),
        local_gid: port.gid,
        remote_gid: group,
        global: true,
        traffic_class: record.traffic_class,
        flow_label: record.routing.flow_label(),
        hop_limit: record.routing.hop_limit(),
        ethernet: None,
    };
    let path = path(
        port,
        route,
        [record.mtu, record.rate, record.packet_lifetime],
    )?;
    Some(Group {
        path,
        qkey: QKey::new(record.qkey.get()),
    })
}

fn path(port: &LocalPort, route: Route, [mtu, rate, lifetime]: [Selected; 3]) -> Option<Path> {
    Some(Path {
        route,
        local_lid: port.lid,
        mtu: Mtu::from_code(mtu.value())?.min(port.mtu),
        rate: rate.value(),
        packet_lifetime: lifetime.value(),
    })
}
