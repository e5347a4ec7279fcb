//! A port's GIDs and P_Keys.

use core::ffi::{c_int, c_uint};

use bareverbs::driver::LinkLayer;
use bareverbs::{Gid, PKey, PortNumber, RoceVersion};

use super::{Context, output_sized, pkey_count, port_number};
use crate::abi::*;
use crate::call;
use crate::device::Core;
use crate::error::{Error, Result, ensure};

const PKEYS_IN_A_BLOCK: u16 = 32;

impl From<Gid> for ibv_gid {
    fn from(gid: Gid) -> Self {
        Self { raw: gid.octets() }
    }
}

impl From<ibv_gid> for Gid {
    fn from(gid: ibv_gid) -> Self {
        Self::new(gid.raw)
    }
}

/// An entry of the table, unless it is empty.
pub(super) fn gid_entry(
    core: &Core,
    port: PortNumber,
    index: u32,
) -> Result<Option<ibv_gid_entry>> {
    let status = core.node.port(port)?;
    ensure(
        index < status.gid_table_len.into(),
        EINVAL,
        "the GID table is not so long",
    )?;
    let entry = u8::try_from(index)
        .ok()
        .and_then(|index| core.node.gid(port, index));
    Ok(entry.map(|(gid, version)| ibv_gid_entry {
        gid: gid.into(),
        gid_index: index,
        port_num: port.get().into(),
        gid_type: match (status.link_layer, version) {
            (LinkLayer::InfiniBand, _) => IBV_GID_TYPE_IB,
            (_, RoceVersion::V2) => IBV_GID_TYPE_ROCE_V2,
            _ => IBV_GID_TYPE_ROCE_V1,
        },
        ndev_ifindex: 0,
    }))
}

pub(super) fn gid_entries(core: &Core, port: PortNumber) -> impl Iterator<Item = ibv_gid_entry> {
    (0..)
        .map_while(move |index| gid_entry(core, port, index).ok())
        .flatten()
}

/// # Safety
///
/// As for [`Context::get`].
unsafe fn look_up(
    context: *mut ibv_context,
    port: u32,
    index: u32,
) -> Result<Option<ibv_gid_entry>> {
    // SAFETY: the caller's promise.
    let core = unsafe { Context::get(context) }?.device.lock()?;
    gid_entry(&core, port_number(port)?, index)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_gid(
    context: *mut ibv_context,
    port: u8,
    index: c_int,
    gid: *mut ibv_gid,
) -> c_int {
    // SAFETY: the program's promise.
    call::minus_one("ibv_query_gid", || unsafe {
        let entry = look_up(context, port.into(), index.cast_unsigned())?;
        call::output(gid, entry.unwrap_or_default().gid)
    })
}

/// A private symbol, which `ibv_devinfo` and pyverbs use: 1 for RoCE v2, otherwise 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_gid_type(
    context: *mut ibv_context,
    port: u8,
    index: c_uint,
    kind: *mut u32,
) -> c_int {
    // SAFETY: the program's promise.
    call::minus_one("ibv_query_gid_type", || unsafe {
        let entry = look_up(context, port.into(), index)?.unwrap_or_default();
        call::output(kind, (entry.gid_type == IBV_GID_TYPE_ROCE_V2).into())
    })
}

fn check_form(flags: u32, len: usize) -> Result<()> {
    let is_known = flags == 0 && len >= size_of::<ibv_gid_entry>();
    ensure(
        is_known,
        EINVAL,
        "the flags or the size of an entry are unknown",
    )
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn _ibv_query_gid_ex(
    context: *mut ibv_context,
    port: u32,
    index: u32,
    entry: *mut ibv_gid_entry,
    flags: u32,
    len: usize,
) -> c_int {
    // SAFETY: the program's promise.
    call::errno("ibv_query_gid_ex", || unsafe {
        check_form(flags, len)?;
        let found = look_up(context, port, index)?;
        output_sized(
            entry,
            len,
            found.ok_or(Error::new(ENODATA, "that entry is empty"))?,
        )
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn _ibv_query_gid_table(
    context: *mut ibv_context,
    entries: *mut ibv_gid_entry,
    room: usize,
    flags: u32,
    len: usize,
) -> isize {
    // SAFETY: the program's promise.
    let filled = call::guarded(|| unsafe {
        check_form(flags, len)?;
        let core = Context::get(context)?.device.lock()?;
        let ports = core.node.device().capabilities().ports();
        ports
            .flat_map(|port| gid_entries(&core, port))
            .try_fold(0, |count, entry| {
                ensure(
                    count < room,
                    EINVAL,
                    "the tables have more entries than there is room for",
                )?;
                output_sized(entries.byte_add(count * len), len, entry).map(|()| count + 1)
            })
    });
    filled.map_or_else(
        |error| -call::fail("ibv_query_gid_table", error) as isize,
        usize::cast_signed,
    )
}

/// The first of the entries from `start` on that is `wanted`.
fn find_pkey(
    core: &mut Core,
    port: u8,
    start: u16,
    wanted: impl Fn(PKey) -> bool,
) -> Result<(u16, PKey)> {
    let port = port_number(port.into())?;
    let status = core.node.port(port)?;
    let (count, link_layer) = (pkey_count(status), status.link_layer);
    let mut block = [PKey::DEFAULT; PKEYS_IN_A_BLOCK as usize];
    for index in start..count {
        if link_layer == LinkLayer::InfiniBand && (index == start || index % PKEYS_IN_A_BLOCK == 0)
        {
            block = core.run(|device| device.query_pkeys(port, index / PKEYS_IN_A_BLOCK))?;
        }
        let pkey = block[usize::from(index % PKEYS_IN_A_BLOCK)];
        if wanted(pkey) {
            return Ok((index, pkey));
        }
    }
    Err(Error::new(ENOENT, "the P_Key table has no such entry"))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_pkey(
    context: *mut ibv_context,
    port: u8,
    index: c_int,
    pkey: *mut u16,
) -> c_int {
    // SAFETY: the program's promise.
    call::minus_one("ibv_query_pkey", || unsafe {
        let core = &mut *Context::get(context)?.device.lock()?;
        let (_, found) = find_pkey(core, port, index.try_into().unwrap_or(u16::MAX), |_| true)?;
        call::output(pkey, found.get().to_be())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_pkey_index(
    context: *mut ibv_context,
    port: u8,
    pkey: u16,
) -> c_int {
    call::or(-1, "ibv_get_pkey_index", || {
        // SAFETY: the program's promise.
        let core = &mut *unsafe { Context::get(context) }?.device.lock()?;
        Ok(find_pkey(core, port, 0, |own| own.get().to_be() == pkey)?
            .0
            .into())
    })
}
