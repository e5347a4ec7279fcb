//! Which kind of manager configured a port, told from its `PortInfo` alone.
//!
//! That manager may be away, and this one may have started after it left, so nothing else can tell.

use bareverbs_mlx4::{Gid, Lid};

use super::administrator::PACKET_LIFETIME;
use crate::wire::smp::PortInfo;

/// The most link errors that a port can be told to tolerate. opensm sets 8 of each kind.
const HIGHEST_THRESHOLDS: u8 = 0xff;

/// Gives a port the settings by which bareverbs managers know each other's work.
pub(super) fn mark(info: &mut PortInfo) {
    info.gid_prefix.set(Gid::DEFAULT_PREFIX);
    info.states.set_lid_mask_count(0);
    info.lanes.set_manager_service_level(0);
    info.timing.set_subnet_timeout(PACKET_LIFETIME);
    info.error_thresholds = HIGHEST_THRESHOLDS;
}

/// Whether the port has those settings. Version 0.1 leaves the thresholds unset, as does a
/// switch's port 0.
pub(super) fn is_marked(info: &PortInfo) -> bool {
    info.gid_prefix == Gid::DEFAULT_PREFIX
        && info.states.lid_mask_count() == 0
        && info.lanes.manager_service_level() == 0
        && info.timing.subnet_timeout() == PACKET_LIFETIME
        && matches!(info.error_thresholds, 0 | HIGHEST_THRESHOLDS)
}

/// The LID of the manager that the port names, if that is of another kind.
pub(super) fn foreign_manager(info: &PortInfo) -> Option<Lid> {
    let manager = Lid::new(info.manager_lid.get());
    (manager.is_unicast() && (!is_marked(info) || is_protected(info))).then_some(manager)
}

/// From protection level 1 on, the key reads as zero.
pub(super) fn is_protected(info: &PortInfo) -> bool {
    info.management_key != 0 || info.states.key_protection() != 0
}
