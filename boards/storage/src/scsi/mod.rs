//! The SCSI commands of a disk: those that move its blocks, and those that find and identify it.

mod probe;
mod status;

pub(crate) use self::probe::Probe;
pub use self::status::{ScsiStatus, Sense};
use crate::session::{Command, Operation};

/// A command descriptor block, padded with zeros.
pub(crate) type Cdb = [u8; 16];

/// A logical unit, as commands address it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Lun(pub(crate) [u8; 8]);

impl Lun {
    /// The number in its URL: the first level, without the flag of flat addressing, and above
    /// that the second. Deeper levels have none.
    fn number(self) -> Option<u32> {
        let [high, low, second_high, second_low, 0, 0, 0, 0] = self.0 else {
            return None;
        };
        let high = if high >> 6 == 1 { high & 0x3f } else { high };
        Some(u32::from_be_bytes([second_high, second_low, high, low]))
    }
}

fn cdb<const N: usize>(start: [u8; N]) -> Cdb {
    let mut cdb = Cdb::default();
    cdb[..N].copy_from_slice(&start);
    cdb
}

pub(crate) fn encode(io: Command, forces_unit_access: bool) -> Cdb {
    const READ_16: u8 = 0x88;
    const WRITE_16: u8 = 0x8a;
    const SYNCHRONIZE_CACHE_10: u8 = 0x35;
    const FUA: u8 = 0x08;
    let mut cdb = match io.operation {
        Operation::Read => cdb([READ_16]),
        Operation::Write => cdb([WRITE_16, FUA * u8::from(forces_unit_access)]),
        Operation::Flush => return cdb([SYNCHRONIZE_CACHE_10]),
    };
    cdb[2..10].copy_from_slice(&io.block.to_be_bytes());
    cdb[10..14].copy_from_slice(&io.blocks.to_be_bytes());
    cdb
}
