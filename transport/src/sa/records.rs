//! Writing queries, and reading the records that answer them.

use bareverbs_mlx4::{Gid, Lid, Mtu, PKey, QKey};

use super::{Entry, Group, Join, Kind};
use crate::path::{AddressVector, LocalPort, Path};
use crate::wire::sa::{
    FULL_MEMBER, GroupRouting, MemberRecord, Membership, Message, PathRecord, PathSelection,
    Selected, attribute, member_component, path_component,
};
use crate::wire::{Mad, class, method, view, view_mut};

/// What a path's or a group's record adds to the GIDs at its ends.
#[derive(Clone, Copy)]
pub(super) struct Record {
    lid: Lid,
    /// A group has none.
    source_lid: Lid,
    pkey: PKey,
    /// A path has none.
    qkey: QKey,
    flow_label: u32,
    service_level: u8,
    traffic_class: u8,
    hop_limit: u8,
    mtu: Mtu,
    rate: u8,
    packet_lifetime: u8,
}

impl Record {
    pub(super) fn to_group(self, port: &LocalPort, gid: Gid) -> Group {
        const MOST_LIDS: u16 = 1 << 7;
        let path_bits = (self.source_lid.get().checked_sub(port.lid.get()))
            .filter(|&bits| bits < MOST_LIDS)
            .unwrap_or(0);
        let av = AddressVector {
            port: port.number,
            remote_lid: self.lid,
            path_bits: path_bits as u8,
            service_level: self.service_level,
            pkey: self.pkey,
            local_gid: port.gid,
            remote_gid: gid,
            global: self.lid.is_multicast() || self.hop_limit > 0,
            traffic_class: self.traffic_class,
            flow_label: self.flow_label,
            hop_limit: self.hop_limit,
            ethernet: None,
        };
        let path = Path {
            av,
            local_lid: Lid::new(port.lid.get() + path_bits),
            mtu: self.mtu.min(port.mtu),
            rate: self.rate,
            packet_lifetime: self.packet_lifetime,
        };
        Group {
            path,
            qkey: self.qkey,
        }
    }
}

/// One kind of query. As data rather than a `match`, it is linked only into images that ask it.
pub(super) struct Form {
    method: u8,
    attribute: u16,
    /// Fills the record in, given the broadcast group's, and returns the component mask.
    select: fn(&LocalPort, &Entry, Option<&Record>, &mut Message) -> u64,
    read: fn(&Message) -> Option<Record>,
}

pub(super) const PATH: Form = Form {
    method: method::GET,
    attribute: attribute::PATH_RECORD,
    select: select_path,
    read: read_path,
};
pub(super) const JOIN: Form = Form {
    method: method::SET,
    attribute: attribute::MEMBER_RECORD,
    select: select_member,
    read: read_group,
};
pub(super) const CREATE: Form = Form {
    select: select_like_model,
    ..JOIN
};
pub(super) const LEAVE: Form = Form {
    method: method::DELETE,
    ..JOIN
};

impl Form {
    pub(super) fn write(
        &self,
        port: &LocalPort,
        entry: &Entry,
        model: Option<&Record>,
        mad: &mut Mad,
    ) {
        mad.begin(
            class::SUBNET_ADMINISTRATION,
            self.method,
            self.attribute,
            entry.transaction,
        );
        let message: &mut Message = mad.body_mut();
        message.components = (self.select)(port, entry, model, message).into();
    }

    pub(super) fn read(&self, mad: &Mad) -> Option<Record> {
        (self.read)(mad.body())
    }
}

fn select_path(port: &LocalPort, entry: &Entry, _: Option<&Record>, message: &mut Message) -> u64 {
    use path_component::*;
    let record: &mut PathRecord = view_mut(&mut message.record);
    entry.gid.write(&mut record.destination_gid);
    port.gid.write(&mut record.source_gid);
    record.selection = PathSelection::new()
        .with_reversible(true)
        .with_path_count(1)
        .with_pkey(entry.pkey.unwrap_or_default().get());
    let mut components = DESTINATION_GID | SOURCE_GID | REVERSIBLE | PATH_COUNT | SERVICE_ID;
    if let Kind::Path(query) = entry.kind {
        record.service_id.set(query.service.get());
        if query.is_ipv4 {
            record.quality.set_qos_class(query.type_of_service.into());
            components |= QOS_CLASS;
        } else {
            record.selection.set_traffic_class(query.type_of_service);
            components |= TRAFFIC_CLASS;
        }
    }
    components | entry.pkey.map_or(0, |_| PKEY)
}

fn select_member(
    port: &LocalPort,
    entry: &Entry,
    _: Option<&Record>,
    message: &mut Message,
) -> u64 {
    use member_component::{GROUP, JOIN_STATE, PKEY, PORT_GID};
    let record: &mut MemberRecord = view_mut(&mut message.record);
    entry.gid.write(&mut record.group);
    port.gid.write(&mut record.port_gid);
    record.pkey.set(entry.pkey.unwrap_or_default().get());
    record.membership = Membership::new().with_join_state(FULL_MEMBER);
    GROUP | PORT_GID | PKEY | JOIN_STATE
}

fn select_like_model(
    port: &LocalPort,
    entry: &Entry,
    model: Option<&Record>,
    message: &mut Message,
) -> u64 {
    use member_component::{FLOW_LABEL, HOP_LIMIT, MTU, QKEY, RATE, SERVICE_LEVEL, TRAFFIC_CLASS};
    let member = select_member(port, entry, None, message);
    let (Some(model), Kind::Join(Join::Creating(_, qkey))) = (model, entry.kind) else {
        return member;
    };
    let record: &mut MemberRecord = view_mut(&mut message.record);
    record.qkey.set(qkey.unwrap_or(model.qkey).get());
    record.mtu = Selected::exactly(model.mtu.min(port.mtu).code());
    record.rate = Selected::exactly(model.rate);
    record.traffic_class = model.traffic_class;
    // A model was read from such a record, so its values fit.
    record.routing = GroupRouting::new()
        .with_service_level(model.service_level)
        .with_flow_label(model.flow_label)
        .with_hop_limit(model.hop_limit);
    // rdma_cm leaves these to the manager, so a group that Linux made may have any.
    let unless_a_programs = qkey.map_or(MTU | RATE | HOP_LIMIT, |_| 0);
    member | QKEY | TRAFFIC_CLASS | SERVICE_LEVEL | FLOW_LABEL | unless_a_programs
}

fn read_path(message: &Message) -> Option<Record> {
    let record: &PathRecord = view(&message.record);
    Some(Record {
        lid: Some(Lid::new(record.destination_lid.get())).filter(|lid| lid.is_unicast())?,
        source_lid: Lid::new(record.source_lid.get()),
        pkey: PKey::new(record.selection.pkey()),
        qkey: QKey::default(),
        flow_label: record.routing.flow_label(),
        service_level: record.quality.service_level(),
        traffic_class: record.selection.traffic_class(),
        hop_limit: record.routing.hop_limit(),
        mtu: Mtu::from_code(record.quality.mtu().value())?,
        rate: record.quality.rate().value(),
        packet_lifetime: record.packet_lifetime.value(),
    })
}

fn read_group(message: &Message) -> Option<Record> {
    let record: &MemberRecord = view(&message.record);
    Some(Record {
        lid: Some(Lid::new(record.lid.get())).filter(|lid| lid.is_multicast())?,
        source_lid: Lid::UNASSIGNED,
        pkey: PKey::new(record.pkey.get()),
        qkey: QKey::new(record.qkey.get()),
        flow_label: record.routing.flow_label(),
        service_level: record.routing.service_level(),
        traffic_class: record.traffic_class,
        hop_limit: record.routing.hop_limit(),
        mtu: Mtu::from_code(record.mtu.value())?,
        rate: record.rate.value(),
        packet_lifetime: record.packet_lifetime.value(),
    })
}
