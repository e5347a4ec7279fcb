//! The commands of a SCSI disk.

use crate::{Fault, Io, Storage, big_endian, put};

pub(crate) enum Outcome {
    Good(Vec<u8>),
    Sense(u8, u8, u8),
    Fault(Fault),
}

/// As tgt does, with flat addressing above 255.
fn lun_address(lun: u32) -> [u8; 8] {
    let flat = if lun > 255 { 0x40 } else { 0 };
    [flat | (lun >> 8) as u8, lun as u8, 0, 0, 0, 0, 0, 0]
}

/// `lun` is the address in the command. A new session has an `attention` pending.
pub(crate) fn execute(
    storage: &mut Storage,
    (target, lun): (usize, &[u8]),
    attention: &mut bool,
    cdb: &[u8],
    (input, room): (&[u8], usize),
) -> Outcome {
    let units = &storage.targets[target].units;
    let unit = units
        .iter()
        .find(|(number, _)| lun_address(**number) == lun);
    let page = |body: &[u8]| [&[0, cdb[2], 0, body.len() as u8], body].concat();
    let (number, io) = match (cdb[0], unit) {
        (0xa0, _) => {
            let luns = [0]
                .iter()
                .chain(units.keys())
                .flat_map(|&it| lun_address(it));
            let len = (8 * (units.len() as u64 + 1)) << 32;
            return Outcome::Good(len.to_be_bytes().into_iter().chain(luns).collect());
        }
        (0x12, None) => return Outcome::Good(vec![if lun == [0; 8] { 0x0c } else { 0x7f }]),
        (_, None) => return Outcome::Sense(5, 0x25, 0),
        (0x12, Some((_, unit))) => {
            return Outcome::Good(match (cdb[1], cdb[2]) {
                (0, 0) => {
                    let mut data = [vec![0; 8], vec![b' '; 28]].concat();
                    put(&mut data, 16, &storage.model);
                    data
                }
                (1, 0x80) => page(b"      S1"),
                // The port's designator comes first, and differs from login to login.
                (1, 0x83) => {
                    let port = [0x6f, storage.hosts.len() as u8].repeat(8);
                    page(&[&[1, 0x13, 0, 16], &port[..], &[1, 3, 0, 16], &unit.id].concat())
                }
                // tgt states no limit.
                (1, 0xb0) if storage.max_transfer == 512 << 10 => page(&[0; 60]),
                (1, 0xb0) => {
                    let blocks = storage.max_transfer as u64 / u64::from(unit.block_size);
                    page(&blocks.to_be_bytes())
                }
                _ => return Outcome::Sense(5, 0x24, 0),
            });
        }
        _ if std::mem::take(attention) => return Outcome::Sense(6, 0x29, 0),
        (0x00, _) => return Outcome::Good(Vec::new()),
        (0x1a, Some((_, unit))) => {
            return Outcome::Good(vec![3, 0, 0x10 | u8::from(unit.read_only) << 7, 0]);
        }
        (0x9e, Some((_, unit))) if cdb[1] == 0x10 => {
            let last = (unit.blocks - 1).to_be_bytes();
            return Outcome::Good([&last[..], &unit.block_size.to_be_bytes()].concat());
        }
        (opcode, Some((&number, _))) => {
            let (block, blocks) = (big_endian(&cdb[2..10]), big_endian(&cdb[10..14]));
            let fua = cdb[1] & 8 != 0;
            match opcode {
                0x35 => (number, Io::Flush),
                0x88 => (number, Io::Read { block, blocks }),
                0x8a => (number, Io::Write { block, blocks, fua }),
                _ => panic!("the command {cdb:x?}"),
            }
        }
    };
    match storage.execute((target, number), io, input, room) {
        Ok(data) => Outcome::Good(data),
        Err(Fault::Attention) => Outcome::Sense(6, 0x3f, 0x0e),
        Err(Fault::Medium) => Outcome::Sense(3, 0x11, 0),
        Err(Fault::OutOfRange) => Outcome::Sense(5, 0x21, 0),
        Err(fault) => Outcome::Fault(fault),
    }
}
