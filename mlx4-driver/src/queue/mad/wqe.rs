//! The send entry of a management datagram: inline headers, the datagram, and room for the ICRC.

use bareverbs_hal::Bus;
use bitfield_struct::bitfield;

use super::MadQp;
use super::header::{self, Headers, ICRC_LEN};
use crate::Lid;
use crate::memory::Buffer;
use crate::queue::operation::Kind;
use crate::queue::payload::{Bounds, Data, Sealed};
use crate::queue::ring::Pocket;
use crate::queue::ring::wqe::{self, Control, Entry, Flags, Opcode, UNIT};
use crate::queue::{Path, PostError, Request, Verb};

const CONTROL: usize = size_of::<Control>();

/// What an entry needs besides its control segment and one data segment.
pub(in crate::queue) const OVERHEAD: usize =
    wqe::inline_end(CONTROL, header::LONGEST) - CONTROL + UNIT;

/// The upper three bytes of the control segment's flags, on InfiniBand.
#[bitfield(u32, order = Msb)]
struct Link {
    #[bits(22)]
    __: u32,
    management_lane: bool,
    /// Leave the source LID as software wrote it.
    own_source: bool,
    #[bits(4)]
    __: u8,
    #[bits(4)]
    level: u8,
}

impl Sealed for Headers {}

impl Kind for Headers {
    const SPANS_CHUNKS: bool = true;

    fn end(&self) -> usize {
        wqe::inline_end(CONTROL, self.0.len())
    }

    unsafe fn write<B: Bus>(&self, entry: Entry<'_, B>) {
        // SAFETY: the caller's promise.
        unsafe { entry.inline(CONTROL, &self.0) };
    }
}

pub(super) struct WithIcrc(pub(super) Buffer);

impl Sealed for WithIcrc {}

impl Data for WithIcrc {
    fn total(&self) -> u64 {
        self.0.total()
    }

    fn check(&self, bounds: &Bounds<'_>) -> Result<(), PostError> {
        self.0.check(bounds)
    }

    unsafe fn gather<B: Bus>(&self, entry: Entry<'_, B>, offset: usize, bus: &B) -> usize {
        // SAFETY: only management queue pairs take this, and their entries have the `OVERHEAD`.
        unsafe {
            let end = entry.inline(offset + UNIT, &[0; ICRC_LEN]);
            self.0.gather(entry, offset, bus);
            end
        }
    }

    fn keep(self, pocket: Pocket<'_>) {
        self.0.keep(pocket);
    }
}

/// `datagram` is not empty.
pub(super) fn request(
    from: MadQp,
    path: &Path,
    headers: Headers,
    datagram: Buffer,
) -> Request<Headers, WithIcrc> {
    let mut request = Request::new(Opcode::Send, Verb::Management, headers, WithIcrc(datagram));
    let control = &mut request.header;
    #[cfg(feature = "roce")]
    if let Some(ethernet) = &path.ethernet {
        control.address_frame(ethernet.destination);
        control.flags = Flags::from_bits(control.flags)
            .with_loop_back(ethernet.destination == ethernet.source)
            .into();
        // The priority leads the word, as it leads a service level.
        control.size = wqe::SizeWord::new()
            .with_route(u32::from(path.level()) << 20)
            .into();
        return request;
    }
    let link = Link::new()
        .with_management_lane(from == MadQp::Subnet)
        .with_own_source(path.lid == Lid::PERMISSIVE);
    control.flags = Flags::aimed(control.flags, link.with_level(path.level()).into());
    control.immediate = u32::from(path.lid.get()) << u16::BITS;
    request
}
