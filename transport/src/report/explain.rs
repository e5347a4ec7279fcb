//! What the numbers in a report mean.

use core::fmt;

pub(super) fn event(kind: u8) -> &'static str {
    match kind {
        0x01 => "a path has migrated",
        0x02 => "communication is established",
        0x03 => "a send queue has drained",
        0x04 => "a CQ has failed: it overran if its EQE's fourth word ends in 01",
        0x05 => "a QP has had a catastrophic error",
        0x07 => "a path has failed to migrate",
        0x09 => "a port has changed state: subtype 01 is down, 04 active",
        0x0e => "the card has found an error in its own memory",
        0x0f => "the EQ has overflowed",
        0x10 => "a QP has had an invalid request",
        0x11 => "a QP has had a request that breaks its access rights",
        0x12 => "an SRQ has had a catastrophic error",
        0x13 => "a QP has taken its last WQE from an SRQ",
        0x14 => "an SRQ has reached its limit",
        0x1a => "the firmware requires an operation of the driver",
        0x1b => "the card warns of a fatal condition: subtype 00 is heat",
        0x1d => "a port's management attributes have changed",
        0x3e => "a cable is faulty or unsupported",
        _ => "an event that the driver does not know",
    }
}

/// The first 256 bytes of configuration space. It displays as the identity and the PCIe state.
#[derive(Clone, Copy)]
pub(super) struct ConfigSpace([u32; 64]);

impl Default for ConfigSpace {
    fn default() -> Self {
        Self([0; _])
    }
}

impl ConfigSpace {
    pub(super) fn take_in(&mut self, offset: u16, words: [Option<u32>; 4]) {
        let places = self.0.iter_mut().skip(usize::from(offset) / 4);
        for (place, word) in places.zip(words) {
            *place = word.unwrap_or(0);
        }
    }

    fn bits(&self, offset: u32, shift: u32, width: u32) -> u32 {
        let word = self.0.get(offset as usize / 4).copied().unwrap_or(0);
        word >> shift & ((1 << width) - 1)
    }

    fn express(&self) -> Option<u32> {
        let read = |offset| self.0.get(usize::from(offset) / 4).copied().ok_or(());
        bareverbs_hal::find_express(read).ok()?.map(u32::from)
    }
}

impl fmt::Display for ConfigSpace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const ERRORS: [&str; 4] = ["correctable", "non-fatal", "fatal", "unsupported-request"];
        // VFIO answers for the IDs, but not for the class.
        if self.0[2] == u32::MAX {
            return f.write_str("the card does not answer in configuration space");
        }
        let (vendor, device) = (self.bits(0, 0, 16), self.bits(0, 16, 16));
        let state = |bit| ["off", "on"][self.bits(4, bit, 1) as usize];
        let (decoding, master) = (state(1), state(2));
        write!(
            f,
            "{vendor:04x}:{device:04x}, memory decoding {decoding}, bus mastering {master}"
        )?;
        if self.bits(4, 1, 1) == 0 {
            f.write_str("\nthat is how a reset leaves it: its registers read as all ones until it is restored")?;
        }
        let Some(express) = self.express() else {
            return Ok(());
        };
        let field = |offset, shift, width| self.bits(express + offset, shift, width);
        let link = |offset, shift| (field(offset, shift, 4), field(offset, shift + 4, 6));
        let ((generation, lanes), (best, widest)) = (link(0x10, 16), link(0x0c, 0));
        let (payload, read) = (128 << field(8, 5, 3), 128 << field(8, 12, 3));
        write!(
            f,
            "\nPCIe gen {generation} x{lanes} (can do gen {best} x{widest}), payload {payload}, read request {read}"
        )?;
        let mut seen = (16..).zip(ERRORS).filter(|&(bit, _)| field(8, bit, 1) != 0);
        seen.try_for_each(|(_, kind)| write!(f, "\nit has seen a PCIe error: {kind}"))
    }
}
