//! The layouts of NVMe and NVMe over Fabrics, with the specifications' names.

use bareverbs::RemoteSlice;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::session::{Capsule, Tag, capsule};

pub(super) mod opcode {
    pub(crate) const FLUSH: u8 = 0x00;
    pub(crate) const WRITE: u8 = 0x01;
    pub(crate) const READ: u8 = 0x02;
    pub(crate) const GET_LOG_PAGE: u8 = 0x02;
    pub(crate) const IDENTIFY: u8 = 0x06;
    pub(crate) const SET_FEATURES: u8 = 0x09;
    pub(crate) const KEEP_ALIVE: u8 = 0x18;
    pub(crate) const FABRICS: u8 = 0x7f;
}

/// The kinds of fabrics command, which stand where others have their namespace.
pub(super) mod fctype {
    pub(crate) const PROPERTY_SET: u32 = 0;
    pub(crate) const CONNECT: u32 = 1;
    pub(crate) const PROPERTY_GET: u32 = 4;
}

/// What Identify returns.
pub(super) mod cns {
    pub(crate) const NAMESPACE: u32 = 0;
    pub(crate) const CONTROLLER: u32 = 1;
    pub(crate) const ACTIVE_NAMESPACES: u32 = 2;
    pub(crate) const NAMESPACE_DESCRIPTORS: u32 = 3;
}

/// The offsets of the controller's properties, and their bits.
pub(super) mod property {
    pub(crate) const CAP: u32 = 0x00;
    pub(crate) const CC: u32 = 0x14;
    pub(crate) const CSTS: u32 = 0x1c;

    /// Enabled, with commands of 64 bytes and completions of 16.
    pub(crate) const CC_ENABLED: u32 = 0x0046_0001;
    pub(crate) const CC_MPS_SHIFT: u32 = 7;
    pub(crate) const CC_SHUTDOWN: u32 = 1 << 14;
    pub(crate) const CSTS_READY: u64 = 1;
    pub(crate) const CSTS_FATAL: u64 = 2;
}

pub(super) const IDENTIFY_LEN: usize = 4096;
/// Fabrics know only SGLs, and targets want that said even of a command without data.
const PSDT_SGL: u8 = 0x40;
const KEYED_SGL: u8 = 0x40;
const KEYED_SGL_INVALIDATE: u8 = 0x4f;

macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident[$size:literal] { $($field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
        #[repr(C)]
        pub(super) struct $name { $(pub(super) $field: $type,)* }
        const _: () = assert!(size_of::<$name>() == $size);
    )*};
}

layouts! {
    /// The private data of a connection request.
    CmRequest[32] {
        recfmt: U16,
        qid: U16,
        hrqsize: U16,
        hsqsize: U16,
        cntlid: U16,
        _reserved: [u8; 22],
    }

    Sqe[64] {
        opcode: u8,
        flags: u8,
        cid: U16,
        nsid: U32,
        _reserved: [u8; 16],
        sgl_address: U64,
        sgl_len: [u8; 3],
        sgl_key: U32,
        sgl_type: u8,
        cdw10_to_15: [U32; 6],
    }

    Cqe[16] {
        result: U64,
        _sqhd: U16,
        _sqid: U16,
        cid: U16,
        status: U16,
    }

    ConnectData[1024] {
        hostid: [u8; 16],
        cntlid: U16,
        _reserved: [u8; 238],
        subnqn: [u8; 256],
        hostnqn: [u8; 256],
        _rest: [u8; 256],
    }

    /// The start of what Identify says of a controller.
    Controller[516] {
        _vendor: [u8; 4],
        sn: [u8; 20],
        mn: [u8; 40],
        _revision: [u8; 13],
        mdts: u8,
        _between: [u8; 436],
        maxcmd: U16,
    }

    /// The start of what Identify says of a namespace.
    Namespace[384] {
        nsze: U64,
        _usage: [u8; 18],
        flbas: u8,
        _between: [u8; 72],
        nsattr: u8,
        _sets: [u8; 4],
        nguid: [u8; 16],
        eui64: [u8; 8],
        lbaf: [LbaFormat; 64],
    }

    LbaFormat[4] {
        ms: U16,
        lbads: u8,
        _rp: u8,
    }

    DiscoveryHeader[1024] {
        genctr: U64,
        numrec: U64,
        _rest: [u8; 1008],
    }

    DiscoveryEntry[1024] {
        trtype: u8,
        _adrfam: u8,
        subtype: u8,
        _between: [u8; 29],
        trsvcid: [u8; 32],
        _reserved: [u8; 192],
        subnqn: [u8; 256],
        traddr: [u8; 256],
        _tsas: [u8; 256],
    }
}

/// A command with no data yet. `words` are its dwords from the tenth on.
pub(super) fn command<const N: usize>(tag: Tag, opcode: u8, nsid: u32, words: [u32; N]) -> Capsule {
    let mut sqe = Sqe {
        opcode,
        flags: PSDT_SGL,
        cid: tag.0.into(),
        nsid: nsid.into(),
        sgl_type: KEYED_SGL,
        ..Sqe::new_zeroed()
    };
    sqe.cdw10_to_15[..N].copy_from_slice(&words.map(U32::new));
    capsule::<64>(zerocopy::transmute!(sqe))
}

/// Gives a command its data, whose key the target is to invalidate with its answer.
pub(crate) fn attach(capsule: &mut Capsule, data: RemoteSlice) {
    if let Ok(sqe) = Sqe::mut_from_bytes(capsule) {
        let [len @ .., _] = (data.len as u32).to_le_bytes();
        (sqe.sgl_address, sqe.sgl_len) = (data.address.into(), len);
        (sqe.sgl_key, sqe.sgl_type) = (data.key.get().into(), KEYED_SGL_INVALIDATE);
    }
}
