//! Reads a management message field by field, compares each with tshark's reading, and writes the
//! fields into a blank message, which must come out as the same bytes.
//!
//! tshark does not look inside MRA, SIDR, LAP and APR or at the newest fields, and it misplaces a
//! REQ's flow label and rate; for those only the bytes are compared.

use anyhow::{Result, bail};
use bareverbs::internals::wire::{Layout, Mad, class, cm, sa, smp, view, view_mut};
use zerocopy::IntoBytes;

use crate::tshark::Fields;

/// Defines functions that copy the listed fields. `word[get set]` is a bit field, and a string
/// after a field is tshark's name for it.
macro_rules! copiers {
    ($($function:ident($layout:ty) { $($($field:ident).+ $([$get:ident $set:ident])? $($name:literal)?,)* })*) => {$(
        fn $function(from: &$layout, to: &mut $layout, _theirs: &mut Fields) {$(
            let value = from$(.$field)+$(.$get())?;
            $(_theirs.check($name, value);)?
            copiers!(@store to$(.$field)+, value $(, $set)?);
        )*}
    )*};
    (@store $place:expr, $value:ident) => { $place = $value };
    (@store $place:expr, $value:ident, $set:ident) => { $place.$set($value) };
}

copiers! {
    header(Mad) {
        header.base_version "mad.baseversion",
        header.class "mad.mgmtclass",
        header.class_version "mad.classversion",
        header.method "mad.method",
        header.status,
        header.hop_pointer,
        header.hop_count,
        header.transaction "mad.transactionid",
        header.attribute "mad.attributeid",
        header.modifier "mad.attributemodifier",
    }
    req(cm::Req) {
        local_id "cm.req",
        vendor_id,
        service_id "cm.req.serviceid",
        ca_guid "cm.req.localcaguid",
        qkey "cm.req.localqkey",
        qpn[number set_number] "cm.req.localqpn",
        qpn[extra set_extra] "cm.req.responderres",
        eecn[number set_number] "cm.req.localeecn",
        eecn[extra set_extra] "cm.req.initdepth",
        service[remote_eecn set_remote_eecn] "cm.req.remoteeecn",
        service[remote_response_timeout set_remote_response_timeout] "cm.req.remoteresptout",
        service[transport set_transport] "cm.req.transpsvctype",
        service[flow_control set_flow_control] "cm.req.e2eflowctrl",
        start[psn set_psn] "cm.req.startpsn",
        start[local_response_timeout set_local_response_timeout] "cm.req.localresptout",
        start[retry_count set_retry_count] "cm.req.retrcount",
        limits[pkey set_pkey] "cm.req.pkey",
        limits[mtu set_mtu] "cm.req.pppmtu",
        limits[rdc_exists set_rdc_exists] "cm.req.rdcexist",
        limits[rnr_retry_count set_rnr_retry_count] "cm.req.rnrretrcount",
        limits[max_retries set_max_retries] "cm.req.maxcmretr",
        limits[srq set_srq] "cm.req.srq",
        limits[extended_transport set_extended_transport] "cm.req.ext_transport",
        primary.local_lid "cm.req.prim_locallid",
        primary.remote_lid "cm.req.prim_remotelid",
        primary.local_gid,
        primary.remote_gid,
        primary.flow[flow_label set_flow_label],
        primary.flow[rate set_rate],
        primary.class[traffic_class set_traffic_class] "cm.req.prim_tfcclass",
        primary.class[hop_limit set_hop_limit] "cm.req.prim_hoplim",
        primary.class[service_level set_service_level] "cm.req.prim_sl",
        primary.class[subnet_local set_subnet_local] "cm.req.prim_subnetlocal",
        primary.class[ack_timeout set_ack_timeout] "cm.req.prim_localacktout",
        alternate,
        private_data,
    }
    mra(cm::Mra) {
        ids,
        subject[message set_message],
        service_timeout[exponent set_exponent],
        private_data,
    }
    rej(cm::Rej) {
        ids.local "cm.rej.localcommid",
        ids.remote "cm.rej.remotecommid",
        cause[subject set_subject] "cm.rej.msgrej",
        cause[information_length set_information_length] "cm.rej.rejinfolen",
        cause[reason set_reason] "cm.rej.reason",
        information "cm.rej.ari",
        private_data "cm.rej.private",
    }
    rep(cm::Rep) {
        ids.local "cm.rep",
        ids.remote "cm.rep.remotecommid",
        qkey "cm.rep.localqkey",
        qpn[number set_number] "cm.rep.localqpn",
        qpn[extra set_extra],
        eecn[number set_number] "cm.rep.localeecn",
        eecn[extra set_extra],
        psn[number set_number] "cm.rep.startpsn",
        psn[extra set_extra],
        terms[responder_resources set_responder_resources] "cm.rep.respres",
        terms[initiator_depth set_initiator_depth] "cm.rep.initdepth",
        terms[ack_delay set_ack_delay] "cm.rep.tgtackdelay",
        terms[failover set_failover] "cm.rep.failoveracc",
        terms[flow_control set_flow_control] "cm.rep.e2eflowctrl",
        terms[rnr_retry_count set_rnr_retry_count] "cm.rep.rnrretrcount",
        terms[srq set_srq] "cm.rep.srq",
        ca_guid "cm.rep.localcaguid",
        private_data "cm.rep.private",
    }
    rtu(cm::Rtu) {
        ids.local "cm.rtu.localcommid",
        ids.remote "cm.rtu.remotecommid",
        private_data "cm.rtu.private",
    }
    dreq(cm::Dreq) {
        ids.local "cm.dreq.localcommid",
        ids.remote "cm.dreq.remotecommid",
        remote_qpn[number set_number] "cm.req.remoteqpneecn",
        private_data "cm.dreq.private",
    }
    drep(cm::Drep) {
        ids.local "cm.drsp.localcommid",
        ids.remote "cm.drsp.remotecommid",
        private_data "cm.drsp.private",
    }
    sidr_req(cm::SidrReq) {
        request_id,
        pkey,
        service_id,
        private_data,
    }
    sidr_rep(cm::SidrRep) {
        request_id,
        status,
        information_length,
        vendor_id,
        qpn[number set_number],
        qpn[extra set_extra],
        service_id,
        qkey,
        information,
        private_data,
    }
    lap(cm::Lap) {
        ids,
        remote_qpn[number set_number],
        remote_qpn[extra set_extra],
        path,
        private_data,
    }
    apr(cm::Apr) {
        ids,
        information_length,
        status,
        information,
        private_data,
    }
    administration(sa::Message) {
        transfer[version set_version] "rmpp.rmppversion",
        transfer[kind set_kind] "rmpp.rmpptype",
        transfer[response_time set_response_time],
        transfer[last set_last],
        transfer[first set_first],
        transfer[active set_active],
        transfer[status set_status] "rmpp.rmppstatus",
        segment,
        payload_length,
        manager_key "sa.smkey",
        record_words "sa.attributeoffset",
        components "sa.componentmask",
        record,
    }
    path_record(sa::PathRecord) {
        service_id,
        destination_gid "pathrecord.dgid",
        source_gid "pathrecord.sgid",
        destination_lid "pathrecord.dlid",
        source_lid "pathrecord.slid",
        routing[raw_traffic set_raw_traffic] "pathrecord.rawtraffic",
        routing[flow_label set_flow_label] "pathrecord.flowlabel",
        routing[hop_limit set_hop_limit] "pathrecord.hoplimit",
        selection[traffic_class set_traffic_class] "pathrecord.tclass",
        selection[reversible set_reversible] "pathrecord.reversible",
        selection[path_count set_path_count] "pathrecord.numbpath",
        selection[pkey set_pkey] "pathrecord.p_key",
        quality[qos_class set_qos_class],
        quality[service_level set_service_level] "pathrecord.sl",
        quality[mtu set_mtu],
        quality[rate set_rate],
        packet_lifetime[selector set_selector] "pathrecord.packetlifetimeselector",
        packet_lifetime[value set_value] "pathrecord.packetlifetime",
        preference "pathrecord.preference",
    }
    member_record(sa::MemberRecord) {
        group "mcmemberrecord.mgid",
        port_gid "mcmemberrecord.portgid",
        qkey "mcmemberrecord.q_key",
        lid "mcmemberrecord.mlid",
        mtu[selector set_selector] "mcmemberrecord.mtuselector",
        mtu[value set_value] "mcmemberrecord.mtu",
        traffic_class "mcmemberrecord.tclass",
        pkey "mcmemberrecord.p_key",
        rate[selector set_selector] "mcmemberrecord.rateselector",
        rate[value set_value] "mcmemberrecord.rate",
        packet_lifetime[selector set_selector] "mcmemberrecord.packetlifetimeselector",
        packet_lifetime[value set_value] "mcmemberrecord.packetlifetime",
        routing[service_level set_service_level] "mcmemberrecord.sl",
        routing[flow_label set_flow_label] "mcmemberrecord.flowlabel",
        routing[hop_limit set_hop_limit] "mcmemberrecord.hoplimit",
        membership[scope set_scope] "mcmemberrecord.scope",
        membership[join_state set_join_state] "mcmemberrecord.joinstate",
        membership[proxy set_proxy] "mcmemberrecord.proxyjoin",
    }
    class_port_info(sa::ClassPortInfo) {
        base_version,
        class_version,
        capabilities,
        timing[capabilities set_capabilities],
        timing[response_time set_response_time],
        redirection,
        trap_destination,
    }
    lid_routed(smp::Smp) {
        management_key "smplid.mkey",
        data,
    }
    directed(smp::Smp) {
        management_key "smplid.mkey",
        directed_source_lid "smpdirected.drslid",
        directed_destination_lid "smpdirected.drdlid",
        data,
        initial_path "smpdirected.initialpath",
        return_path "smpdirected.returnpath",
    }
    node_info(smp::NodeInfo) {
        base_version "nodeinfo.baseversion",
        class_version "nodeinfo.classversion",
        kind "nodeinfo.nodetype",
        port_count "nodeinfo.numports",
        system_guid "nodeinfo.systemimageguid",
        node_guid "nodeinfo.nodeguid",
        port_guid "nodeinfo.portguid",
        partition_capacity "nodeinfo.partitioncap",
        device_id "nodeinfo.deviceid",
        revision "nodeinfo.revision",
        local_port "nodeinfo.localportnum",
        vendor_id,
    }
    port_info(smp::PortInfo) {
        management_key "portinfo.m_key",
        gid_prefix "portinfo.guid",
        lid "portinfo.lid",
        manager_lid "portinfo.mastersmlid",
        capabilities "portinfo.capabilitymask",
        diagnostic_code "portinfo.diagcode",
        key_lease "portinfo.m_keyleaseperiod",
        local_port "portinfo.localportnum",
        widths_enabled "portinfo.linkwidthenabled",
        widths_supported "portinfo.linkwidthsupported",
        width_active "portinfo.linkwidthactive",
        states[speeds_supported set_speeds_supported] "portinfo.linkspeedsupported",
        states[logical set_logical] "portinfo.portstate",
        states[physical set_physical] "portinfo.portphysicalstate",
        states[link_down_default set_link_down_default] "portinfo.linkdowndefaultstate",
        states[key_protection set_key_protection] "portinfo.m_keyprotectbits",
        states[lid_mask_count set_lid_mask_count] "portinfo.lmc",
        states[speed_active set_speed_active] "portinfo.linkspeedactive",
        states[speeds_enabled set_speeds_enabled] "portinfo.linkspeedenabled",
        lanes[neighbor_mtu set_neighbor_mtu] "portinfo.neighbormtu",
        lanes[manager_service_level set_manager_service_level] "portinfo.mastersmsl",
        lanes[lanes_supported set_lanes_supported] "portinfo.vlcap",
        lanes[init_type set_init_type] "portinfo.inittype",
        lanes[high_limit set_high_limit] "portinfo.vlhighlimit",
        lanes[arbitration_high set_arbitration_high] "portinfo.vlarbitrationhighcap",
        limits[arbitration_low set_arbitration_low] "portinfo.vlarbitrationlowcap",
        limits[init_type_reply set_init_type_reply] "portinfo.inittypereply",
        limits[mtu_supported set_mtu_supported] "portinfo.mtucap",
        limits[stall_count set_stall_count] "portinfo.vlstallcount",
        limits[head_of_queue_life set_head_of_queue_life] "portinfo.hoqlife",
        limits[operational_lanes set_operational_lanes] "portinfo.operationalvls",
        limits[enforcement set_enforcement],
        violations,
        guid_capacity "portinfo.guidcap",
        timing[reregister set_reregister] "portinfo.clientreregister",
        timing[trap_suppression set_trap_suppression],
        timing[subnet_timeout set_subnet_timeout] "portinfo.subnettimeout",
        response_time,
        error_thresholds,
        credit_hint "portinfo.maxcredithint",
        round_trip_latency,
        extended_speeds[capabilities set_capabilities],
        extended_speeds[active set_active],
        extended_speeds[supported set_supported],
        extended_speeds[enabled set_enabled],
    }
    manager_info(smp::ManagerInfo) {
        guid "sminfo.guid",
        key "sminfo.sm_key",
        activity "sminfo.actcount",
        priority_state[priority set_priority] "sminfo.priority",
        priority_state[state set_state] "sminfo.smstate",
    }
    switch_info(smp::SwitchInfo) {
        linear_capacity "switchinfo.linearfdbcap",
        random_capacity "switchinfo.randomfdbcap",
        multicast_capacity "switchinfo.multicastfdbcap",
        linear_top "switchinfo.linearfdbtop",
        default_ports,
        life[lifetime set_lifetime] "switchinfo.lifetimevalue",
        life[port_changed set_port_changed] "switchinfo.portstatechange",
        life[lane_programming set_lane_programming],
        lids_per_port "switchinfo.lidsperport",
        partition_capacity "switchinfo.partitionenforcementcap",
        capabilities,
        multicast_top,
    }
}

pub(crate) fn check(mad: &Mad, theirs: &mut Fields) -> Result<()> {
    let mut copy = Mad::default();
    header(mad, &mut copy, theirs);
    match mad.header.class {
        class::CONNECTION => connection(mad, &mut copy, theirs),
        class::SUBNET_ADMINISTRATION => records(mad, &mut copy, theirs),
        _ => subnet(mad, &mut copy, theirs),
    }
    match mad
        .as_bytes()
        .iter()
        .zip(copy.as_bytes())
        .position(|(one, other)| one != other)
    {
        Some(offset) => bail!("written back, byte {offset} of {:x?} differs", mad.header),
        None => Ok(()),
    }
}

/// Rebuilds the start of `to` with `copier`, from nothing.
fn rebuild<T: Layout, const N: usize>(
    copier: fn(&T, &mut T, &mut Fields),
    from: &[u8; N],
    to: &mut [u8; N],
    theirs: &mut Fields,
) {
    let to: &mut T = view_mut(to);
    to.zero();
    copier(view(from), to, theirs);
}

fn connection(mad: &Mad, copy: &mut Mad, theirs: &mut Fields) {
    use cm::attribute;
    let (from, to) = (&mad.body, &mut copy.body);
    match mad.header.attribute.get() {
        attribute::REQ => {
            rebuild(req, from, to, theirs);
            request_addresses(mad.body(), theirs);
        }
        attribute::MRA => rebuild(mra, from, to, theirs),
        attribute::REJ => rebuild(rej, from, to, theirs),
        attribute::REP => rebuild(rep, from, to, theirs),
        attribute::RTU => rebuild(rtu, from, to, theirs),
        attribute::DREQ => rebuild(dreq, from, to, theirs),
        attribute::DREP => rebuild(drep, from, to, theirs),
        attribute::SIDR_REQ => rebuild(sidr_req, from, to, theirs),
        attribute::SIDR_REP => rebuild(sidr_rep, from, to, theirs),
        attribute::LAP => rebuild(lap, from, to, theirs),
        attribute::APR => rebuild(apr, from, to, theirs),
        _ => *to = *from,
    }
}

/// tshark names these fields after what they hold.
fn request_addresses(req: &cm::Req, theirs: &mut Fields) {
    let either = |theirs: &mut Fields, [one, other]: [&str; 2], bytes: &[u8]| {
        let [one, other] = [one, other].map(|name| format!("cm.req.{name}"));
        theirs.check(if theirs.has(&one) { &one } else { &other }, bytes);
    };
    either(
        theirs,
        ["prim_localgid", "prim_localgid_ipv4"],
        &req.primary.local_gid,
    );
    either(
        theirs,
        ["prim_remotegid", "prim_remotegid_ipv4"],
        &req.primary.remote_gid,
    );
    either(theirs, ["private", "ip_cm"], &req.private_data);
    let header: &cm::IpHeader = view(&req.private_data);
    if theirs.has("cm.req.ip_cm") {
        theirs.check("cm.req.ip_cm.ipv", header.ip.version());
        theirs.check("cm.req.ip_cm.sport", header.source_port);
        either(theirs, ["ip_cm.sip4", "ip_cm.sip6"], &header.source);
        either(theirs, ["ip_cm.dip4", "ip_cm.dip6"], &header.destination);
    }
}

fn records(mad: &Mad, copy: &mut Mad, theirs: &mut Fields) {
    use sa::attribute;
    rebuild(administration, &mad.body, &mut copy.body, theirs);
    let (from, to) = (
        &mad.body::<sa::Message>().record,
        &mut copy.body_mut::<sa::Message>().record,
    );
    match mad.header.attribute.get() {
        attribute::PATH_RECORD => {
            rebuild(path_record, from, to, theirs);
            let quality = view::<sa::PathRecord, _>(from).quality;
            theirs.check("pathrecord.mtu", quality.mtu().value());
            theirs.check("pathrecord.rate", quality.rate().value());
        }
        attribute::MEMBER_RECORD => rebuild(member_record, from, to, theirs),
        attribute::CLASS_PORT_INFO => rebuild(class_port_info, from, to, theirs),
        _ => {}
    }
}

fn subnet(mad: &Mad, copy: &mut Mad, theirs: &mut Fields) {
    use smp::attribute;
    if mad.is_directed() {
        theirs.check("smpdirected.hoppointer", mad.header.hop_pointer);
        theirs.check("smpdirected.hopcount", mad.header.hop_count);
    }
    rebuild(
        if mad.is_directed() {
            directed
        } else {
            lid_routed
        },
        &mad.body,
        &mut copy.body,
        theirs,
    );
    let (from, to) = (
        &mad.body::<smp::Smp>().data,
        &mut copy.body_mut::<smp::Smp>().data,
    );
    match mad.header.attribute.get() {
        attribute::NODE_INFO => rebuild(node_info, from, to, theirs),
        attribute::PORT_INFO => rebuild(port_info, from, to, theirs),
        attribute::MANAGER_INFO => rebuild(manager_info, from, to, theirs),
        attribute::SWITCH_INFO => rebuild(switch_info, from, to, theirs),
        _ => {}
    }
}
