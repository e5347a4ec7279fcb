//! Firmware's management agents.

use super::Chip;

pub(crate) type Mad = [u8; 256];

impl Chip {
    /// Firmware's answer to a MAD that came for QP0 or QP1 while the driver has not taken them.
    /// It goes back to `source_lid`, ready to send.
    pub(crate) fn answer_mad(&mut self, port: u8, source_lid: u16, request: &Mad) -> Option<Mad> {
        let _ = (port, source_lid, request);
        None
    }
}
