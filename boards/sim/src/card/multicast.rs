//! The multicast table, and the steering of Ethernet frames to QPs.

use super::Chip;
use super::port::{Gid, Mac};

/// A QP that a packet is to be copied to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Member {
    pub(crate) qp: u32,
    /// The QP does not want what it sent itself.
    pub(crate) block_loopback: bool,
}

impl Chip {
    /// The QPs attached to `mgid`, for a UD packet that arrived on `port`.
    pub(crate) fn multicast_members(&mut self, port: u8, mgid: &Gid) -> Vec<Member> {
        let _ = (port, mgid);
        Vec::new()
    }

    /// The QPs that receive a frame that is not RoCE, after the port's filters.
    pub(crate) fn steer_frame(
        &mut self,
        port: u8,
        destination: &Mac,
        vlan: Option<u16>,
    ) -> Vec<Member> {
        let _ = (port, destination, vlan);
        Vec::new()
    }
}
