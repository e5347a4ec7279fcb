//! Reading what a controller says of itself, its namespaces and its subsystems.

use core::net::{IpAddr, SocketAddr};

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, KnownLayout};

use super::wire::{Controller, DiscoveryEntry, IDENTIFY_LEN, Namespace};
use crate::info::{IdKind, unpadded};
use crate::session::Context;
use crate::{Error, Info, Name, Text};

const TRTYPE_RDMA: u8 = 1;
const SUBTYPE_NVM: u8 = 2;
const NSATTR_WRITE_PROTECTED: u8 = 1;

pub(super) fn view<T: FromBytes + KnownLayout + Immutable>(data: &[u8]) -> Result<&T, Error> {
    let viewed = T::ref_from_prefix(data).map(|(value, _)| value);
    viewed.map_err(|_| Error::Protocol("too little data"))
}

/// Returns the most bytes of a command, in which `page` is the unit of the controller's limit.
pub(super) fn controller(data: &[u8], page: u64, info: &mut Info) -> Result<u64, Error> {
    let controller: &Controller = view(data)?;
    (info.model, info.serial) = (Text::new(&[&controller.mn]), Text::new(&[&controller.sn]));
    info.id.offer(IdKind::Serial, &controller.sn);
    if let most @ 1.. = controller.maxcmd.get() {
        info.depth = info.depth.min(most.into());
    }
    Ok(match controller.mdts {
        0 => u64::MAX,
        doublings => page << doublings.min(32),
    })
}

pub(super) fn namespace(data: &[u8], info: &mut Info) -> Result<(), Error> {
    let namespace: &Namespace = view(data)?;
    // One that is not attached reads as zeros.
    if namespace.nsze == 0 {
        return Err(Error::NoSuchDisk);
    }
    let index = namespace.flbas & 0x0f | (namespace.flbas & 0x60) >> 1;
    let format = &namespace.lbaf[usize::from(index)];
    if format.ms != 0 {
        return Err(Error::Unsupported("a namespace formatted with metadata"));
    }
    let block_size = 1u32.unbounded_shl(format.lbads.into());
    info.read_only = namespace.nsattr & NSATTR_WRITE_PROTECTED != 0;
    info.id.offer(IdKind::Eui, &namespace.eui64);
    info.id.offer(IdKind::Eui, &namespace.nguid);
    info.set_size(namespace.nsze.get(), block_size)
}

pub(super) fn descriptors(data: &[u8], info: &mut Info) {
    let mut rest = &data[..IDENTIFY_LEN];
    while let [kind @ 1..=u8::MAX, len, _, _, tail @ ..] = rest
        && let Some((id, tail)) = tail.split_at_checked((*len).into())
    {
        match (kind, len) {
            (1, 8) | (2, 16) => info.id.offer(IdKind::Eui, id),
            (3, 16) => info.id.offer(IdKind::Uuid, id),
            _ => {}
        }
        rest = tail;
    }
}

/// Reports a page of the namespaces above `after`. Returns the last, if more may follow.
pub(super) fn namespaces(cx: &mut Context<'_>, mut after: u32) -> Result<Option<u32>, Error> {
    for nsid in view::<[U32; IDENTIFY_LEN / 4]>(cx.scratch)? {
        after = match nsid.get() {
            0 => return Ok(None),
            nsid if nsid > after && nsid != u32::MAX => nsid,
            _ => return Err(Error::Protocol("a list of namespaces that is out of order")),
        };
        (cx.found)(cx.nexus.url.with_unit(after));
    }
    Ok(Some(after))
}

/// Reports those of `count` discovery log entries that are subsystems with disks, reached by RDMA.
pub(super) fn subsystems(cx: &mut Context<'_>, count: usize) -> Result<(), Error> {
    let entries = cx.scratch.chunks(size_of::<DiscoveryEntry>());
    for entry in entries.take(count) {
        let entry: &DiscoveryEntry = view(entry)?;
        if (entry.trtype, entry.subtype) != (TRTYPE_RDMA, SUBTYPE_NVM) {
            continue;
        }
        let text = |field| str::from_utf8(unpadded(field)).unwrap_or_default();
        let ip = text(&entry.traddr).parse::<IpAddr>();
        let port = text(&entry.trsvcid).parse();
        let url = &cx.nexus.url;
        match (Name::new(unpadded(&entry.subnqn)), ip, port) {
            (Ok(name), Ok(ip), Ok(port @ 1..)) => {
                (cx.found)(url.with_target(name, SocketAddr::new(ip, port)));
            }
            // An InfiniBand or a scoped address, which no URL can name.
            (Ok(name), ..) => log!(warn, "{url} lists {name} without a plain IP address"),
            _ => {
                return Err(Error::Protocol(
                    "a discovery log entry with a malformed NQN",
                ));
            }
        }
    }
    Ok(())
}
