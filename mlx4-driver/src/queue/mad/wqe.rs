//! The WQE of a management datagram: inline headers, the datagram, and room for the ICRC.

use bareverbs_hal::Bus;
use bitfield_struct::bitfield;

use super::MadQp;
use super::header::{Headers, ICRC_LEN};
use crate::Lid;
use crate::memory::Buffer;
use crate::queue::operation::Kind;
use crate::queue::payload::Data;
use crate::queue::{Path, Request, Verb};
use crate::verbs::sq::SendWqe;
use crate::verbs::wqe::{self, AFTER_CTRL, Opcode, UNIT};

/// The upper three bytes of `srcrb_flags` on InfiniBand, as in `mlx4_wqe_mlx_seg`.
#[bitfield(u32, order = Msb)]
struct MlxFlags {
    #[bits(22)]
    __: u32,
    vl15: bool,
    /// Leave the source LID as software wrote it.
    slr: bool,
    #[bits(4)]
    __: u8,
    #[bits(4)]
    sl: u8,
}

impl Kind for Headers {
    fn payload_offset(&self) -> usize {
        wqe::inline_end(AFTER_CTRL, self.0.len())
    }

    // Back to front, since the headers reach into the chunk that the rest is in.
    fn write(&self, wqe: SendWqe<'_, impl Bus>, _: &mut impl Data) {
        wqe.set_inline(self.payload_offset() + UNIT, &[0; ICRC_LEN]);
    }

    fn finish(&self, wqe: SendWqe<'_, impl Bus>, size: usize) -> usize {
        wqe.set_inline(AFTER_CTRL, &self.0);
        size + 1
    }
}

/// `datagram` is not empty.
pub(super) fn request(
    from: MadQp,
    path: &Path,
    headers: Headers,
    datagram: Buffer,
) -> Request<Headers, Buffer> {
    let mut request = Request::new(Opcode::Send, Verb::Management, headers, datagram);
    let ctrl = &mut request.ctrl;
    #[cfg(feature = "roce")]
    if let Some(ethernet) = &path.ethernet {
        ctrl.set_dmac(ethernet.destination);
        if ethernet.destination == ethernet.source {
            ctrl.srcrb_flags |= wqe::CtrlSeg::FORCE_LOOPBACK;
        }
        // The priority leads the word, as it leads a service level.
        ctrl.qpn_vlan = u32::from(path.level()) << 28;
        return request;
    }
    let link = MlxFlags::new()
        .with_vl15(from == MadQp::Subnet)
        .with_slr(path.lid == Lid::PERMISSIVE);
    ctrl.set_srcrb(link.with_sl(path.level()).into());
    ctrl.imm = u32::from(path.lid.get()) << u16::BITS;
    request
}
