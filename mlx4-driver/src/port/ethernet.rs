//! The MTU of an Ethernet port.

use super::PortStatus;
use crate::{Error, Mtu, Profile};

/// The Ethernet header, two VLAN tags and the checksum, which count towards the port's MTU.
pub(crate) const FRAME_OVERHEAD: u16 = 14 + 2 * 4 + 4;
/// GRH, UDP, BTH, XRC and atomic headers and the ICRC, which Linux takes off a frame's payload.
const ROCE_OVERHEAD: usize = 40 + 8 + 12 + 4 + 28 + 4;

pub(super) fn choose_mtu(
    status: &mut PortStatus,
    profile: &Profile,
    most: u16,
) -> Result<(), Error> {
    let frame = u32::from(profile.ethernet_mtu);
    let limit = most.saturating_sub(FRAME_OVERHEAD);
    Error::check_limit("bytes in an Ethernet frame", frame, limit.into())?;
    status.ethernet_mtu = profile.ethernet_mtu;
    status.max_mtu = Mtu::Bytes4096;
    status.mtu = Mtu::largest_within((frame as usize).saturating_sub(ROCE_OVERHEAD))
        .ok_or(Error::Invalid("the Ethernet MTU is too small for RoCE"))?;
    Ok(())
}
