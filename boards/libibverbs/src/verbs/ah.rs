//! Address vectors, and address handles.

use alloc::sync::Arc;
use core::ffi::c_int;
use core::net::Ipv4Addr;
use core::task::{Poll, ready};

use bareverbs::Gid;
use bareverbs::driver::queue::{Destination, GRH_LEN, Global, Path};
use bareverbs::driver::{Lid, LinkLayer, QKey, Qpn};

use super::object::{Kind, Object};
use super::{Context, Pd, gid_entries, gid_entry, port_number};
use crate::abi::*;
use crate::call;
use crate::device::{Core, Device};
use crate::error::{Error, Result, ensure};

/// The path that `attr` describes. On Ethernet that means asking for the neighbour's address.
pub(super) fn to_path(device: &Device, attr: &ibv_ah_attr) -> Result<Path> {
    let path = device.wait_until(|core| resolve(core, attr))?;
    device.host.check_path(&path).map(|()| path)
}

fn resolve(core: &mut Core, attr: &ibv_ah_attr) -> Poll<Result<Path>> {
    let (port, grh) = (port_number(attr.port_num.into())?, &attr.grh);
    let mut global = None;
    if attr.is_global != 0 {
        let source = gid_entry(core, port, grh.sgid_index.into())?;
        let source = source.ok_or(Error::new(ENODATA, "that entry of the GID table is empty"))?;
        let header = Global::new(grh.sgid_index, source.gid.into(), grh.dgid.into());
        global = Some(
            header
                .hop_limit(grh.hop_limit)
                .traffic_class(grh.traffic_class)
                .flow_label(grh.flow_label),
        );
    }
    let mut path = match core.node.port(port)?.link_layer {
        LinkLayer::InfiniBand => {
            Path::infiniband(port, Lid::new(attr.dlid)).source_bits(attr.src_path_bits)
        }
        LinkLayer::Ethernet => {
            let header = global
                .as_mut()
                .ok_or(Error::invalid("RoCE needs a global route: give a GID"))?;
            let path = ready!(
                core.node
                    .resolve_gid(port, grh.sgid_index, header.destination)
            )?;
            // As in Linux, the hop limit is that of the route to a host, whatever the program says.
            if let Some(route) = path
                .global
                .filter(|_| !header.destination.to_ip().is_multicast())
            {
                header.hop_limit = route.hop_limit;
            }
            path
        }
    };
    path.global = global;
    Poll::Ready(Ok(path.service_level(attr.sl).rate(attr.static_rate)))
}

pub(crate) fn from_path(path: &Path) -> ibv_ah_attr {
    let grh = path.global.map(|global| ibv_global_route {
        dgid: global.destination.into(),
        flow_label: global.flow_label,
        sgid_index: global.source_index,
        hop_limit: global.hop_limit,
        traffic_class: global.traffic_class,
    });
    ibv_ah_attr {
        grh: grh.unwrap_or_default(),
        dlid: path.lid.get(),
        sl: path.service_level,
        src_path_bits: path.source_bits,
        static_rate: path.rate,
        is_global: grh.is_some().into(),
        port_num: path.port.get(),
    }
}

pub(super) struct Ah {
    /// Each request gives it a queue pair and a key.
    pub(super) destination: Destination,
    _pd: Arc<Object<Pd>>,
}

impl Kind for Ah {
    type C = ibv_ah;
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_ah(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> *mut ibv_ah {
    call::pointer("ibv_create_ah", || {
        // SAFETY: the program's promise.
        let (domain, attr) = unsafe { (Object::enter(pd)?, call::input(attr)?) };
        let context = domain.context.clone();
        let path = to_path(context.device, attr)?;
        let ah = Ah {
            destination: Destination::new(&domain.0, &path, Qpn::new(0), QKey::new(0)),
            _pd: domain,
        };
        let c = |handle| ibv_ah {
            context: context.handle(),
            pd,
            handle,
        };
        Ok(Object::create(&mut *context.device.lock()?, &context, ah, c).handle())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_ah(ah: *mut ibv_ah) -> c_int {
    // SAFETY: the program's promise.
    call::errno("ibv_destroy_ah", || unsafe { Object::<Ah>::destroy(ah) })
}

/// The route back to the sender of a `header`; and the GID that it went to, with that entry's types.
fn way_back(header: &[u8; GRH_LEN]) -> Result<(ibv_global_route, Gid, &'static [u32])> {
    const UDP: u8 = 17;
    let word =
        |bytes: &[u8], at: usize| u32::from_be_bytes([0, 1, 2, 3].map(|byte| bytes[at + byte]));
    let gid = |at: usize| Gid::new(core::array::from_fn(|byte| header[at + byte]));
    let mut route = ibv_global_route::default();
    // In front of an IPv4 header lies whatever the buffer held before, so its checksum decides.
    let v4 = &header[GRH_LEN / 2..];
    let sum: u32 = v4
        .chunks(2)
        .map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1]))
        .sum();
    if v4[0] == 0x45 && sum.is_multiple_of(0xffff) {
        let mapped = |at| Gid::from(Ipv4Addr::from(word(v4, at)).to_ipv6_mapped());
        (route.dgid, route.traffic_class, route.hop_limit) = (mapped(12).into(), v4[1], v4[8]);
        return Ok((route, mapped(16), &[IBV_GID_TYPE_ROCE_V2]));
    }
    let first = word(header, 0);
    ensure(
        first >> 28 == 6,
        EINVAL,
        "the header is of no known version",
    )?;
    (route.dgid, route.hop_limit) = (gid(8).into(), header[7]);
    (route.traffic_class, route.flow_label) = ((first >> 20) as u8, first % (1 << 20));
    Ok(match header[6] {
        UDP => (route, gid(24), &[IBV_GID_TYPE_ROCE_V2]),
        _ => (route, gid(24), &[IBV_GID_TYPE_IB, IBV_GID_TYPE_ROCE_V1]),
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_init_ah_from_wc(
    context: *mut ibv_context,
    port_num: u8,
    wc: *mut ibv_wc,
    grh: *mut ibv_grh,
    attr: *mut ibv_ah_attr,
) -> c_int {
    // SAFETY: the program's promise.
    call::minus_one("ibv_init_ah_from_wc", || unsafe {
        let wc = call::input(wc)?;
        let mut back = ibv_ah_attr {
            dlid: wc.slid,
            sl: wc.sl,
            src_path_bits: wc.dlid_path_bits,
            port_num,
            ..Default::default()
        };
        if wc.wc_flags & IBV_WC_GRH != 0 {
            let (route, own, types) = way_back(call::input(grh.cast())?)?;
            let core = Context::get(context)?.device.lock()?;
            let entry = gid_entries(&core, port_number(port_num.into())?)
                .find(|entry| entry.gid == own.into() && types.contains(&entry.gid_type))
                .ok_or(Error::new(
                    ENOENT,
                    "the datagram went to no GID of the port",
                ))?;
            (back.grh, back.is_global) = (route, 1);
            back.grh.sgid_index = entry.gid_index as u8;
        }
        call::output(attr, back)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_ah_from_wc(
    pd: *mut ibv_pd,
    wc: *mut ibv_wc,
    grh: *mut ibv_grh,
    port: u8,
) -> *mut ibv_ah {
    let mut attr = ibv_ah_attr::default();
    // SAFETY: the program's promise.
    unsafe {
        match ibv_init_ah_from_wc((*pd).context, port, wc, grh, &mut attr) {
            0 => ibv_create_ah(pd, &mut attr),
            _ => core::ptr::null_mut(),
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_resolve_eth_l2_from_gid(
    context: *mut ibv_context,
    attr: *mut ibv_ah_attr,
    mac: *mut [u8; 6],
    vlan: *mut u16,
) -> c_int {
    const UNTAGGED: u16 = 0xffff;
    // SAFETY: the program's promise.
    call::minus_one("ibv_resolve_eth_l2_from_gid", || unsafe {
        let path = to_path(Context::get(context)?.device, call::input(attr)?)?;
        let link = path
            .ethernet
            .ok_or(Error::invalid("the port is not Ethernet"))?;
        _ = call::output(vlan, link.vlan.map_or(UNTAGGED, |(_, id)| id));
        call::output(mac, link.destination.octets())
    })
}
