//! One queue of an NVMe controller, which is ready as soon as it is connected.

use bareverbs::RemoteSlice;
use bareverbs::driver::RemoteKey;

use crate::{ADDRESS, Fault, Io, Reply, Storage, Transfer, little_endian, put};

const DISCOVERY: &[u8] = b"nqn.2014-08.org.nvmexpress.discovery";
const DNR: u16 = 0x4000;
const CNTLID: u64 = 7;

#[derive(Default)]
pub struct Queue {
    is_io: bool,
    target: usize,
}

pub(crate) fn transfer(sqe: &[u8]) -> Option<Transfer> {
    assert!(sqe.len() == 64 && sqe[1] == 0x40 && matches!(sqe[39], 0x40 | 0x4f));
    let remote = RemoteSlice {
        address: little_endian(&sqe[24..32]),
        len: little_endian(&sqe[32..35]),
        key: RemoteKey::new(little_endian(&sqe[35..39]) as u32),
    };
    let is_input = sqe[0] & 1 != 0;
    (remote.len != 0).then_some(Transfer { remote, is_input })
}

fn name(field: &[u8]) -> &[u8] {
    field.split(|&byte| byte == 0).next().unwrap_or_default()
}

impl Queue {
    pub(crate) fn execute(
        &mut self,
        storage: &mut Storage,
        sqe: &[u8],
        input: &[u8],
        room: usize,
    ) -> Reply {
        let word = |number: usize| little_endian(&sqe[4 * number..][..4]);
        let (mut data, mut result, mut status) = (Vec::new(), 0, 0);
        match (sqe[0], self.is_io) {
            (0x7f, _) if sqe[4] == 1 => (result, status) = self.connect(storage, word(10), input),
            (0x7f, false) => match (sqe[4], word(11)) {
                (4, 0x00) => result = u64::from(storage.window),
                (4, 0x1c) => result = 1,
                (0, 0x14) if word(12) == 0x0046_0001 => {}
                (0, 0x14) if word(12) == 0x0046_4001 => storage.farewells += 1,
                other => panic!("the property command {other:x?}"),
            },
            (0x02, false) => {
                assert_eq!(word(10), 0x70 | (room as u64 / 4 - 1) << 16);
                data = discovery_log(storage)[word(12) as usize..][..room].to_vec();
            }
            (0x06, false) => data = self.identify(storage, word(10), word(1) as u32),
            (0x09, false) => assert_eq!((word(10), word(11)), (7, 0)),
            (0x18, false) => storage.keep_alives += 1,
            (opcode @ 0..=2, true) => {
                let (block, blocks) = (word(10) | word(11) << 32, (word(12) & 0xffff) + 1);
                let fua = word(12) >> 30 & 1 != 0;
                let io = [
                    Io::Flush,
                    Io::Write { block, blocks, fua },
                    Io::Read { block, blocks },
                ];
                let unit = (self.target, word(1) as u32);
                match storage.execute(unit, io[usize::from(opcode)], input, room) {
                    Ok(read) => data = read,
                    Err(Fault::Silence | Fault::Stall) => return Reply::default(),
                    Err(Fault::Busy) => status = 0x021,
                    Err(Fault::Attention) => status = 0x300,
                    Err(Fault::Medium) => status = 0x281,
                    Err(Fault::Short) => status = 0x004 | DNR,
                    Err(Fault::OutOfRange) => status = 0x080 | DNR,
                }
            }
            other => panic!("the command {other:x?}"),
        }
        let tail = [sqe[2], sqe[3], (status << 1) as u8, (status >> 7) as u8];
        let message = [&result.to_le_bytes()[..], &[0; 4], &tail].concat();
        Reply { data, message }
    }

    fn connect(&mut self, storage: &mut Storage, cdw10: u64, data: &[u8]) -> (u64, u16) {
        self.is_io = cdw10 >> 16 != 0;
        let cntlid = if self.is_io { CNTLID } else { 0xffff };
        assert_eq!((data.len(), little_endian(&data[16..18])), (1024, cntlid));
        match (name(&data[256..512]), storage.find(name(&data[256..512]))) {
            (DISCOVERY, _) => {}
            (_, Some(target)) => self.target = target,
            (_, None) => return (1 << 16 | 256, 0x182 | DNR),
        }
        if !self.is_io {
            (storage.hosts).push(String::from_utf8_lossy(name(&data[512..768])).into());
            // A new controller knows nothing of the last one's writes.
            (storage.has_controller, storage.is_controller_busy) = (true, false);
        }
        match (storage.has_controller, storage.is_controller_busy) {
            (false, _) => (1 << 16 | 16, 0x182 | DNR),
            (true, true) => (0, 0x00c | DNR),
            (true, false) => (CNTLID, 0),
        }
    }

    fn identify(&self, storage: &Storage, cns: u64, nsid: u32) -> Vec<u8> {
        let (mut data, units) = (vec![0; 4096], &storage.targets[self.target].units);
        match (cns, units.get(&nsid)) {
            (0, Some(unit)) => {
                put(&mut data, 0, unit.blocks.to_le_bytes());
                (data[26], data[99]) = (1, unit.read_only.into());
                data[128 + 4 + 2] = unit.block_size.ilog2() as u8;
            }
            (1, _) => {
                data[4..64].fill(b' ');
                put(&mut data, 4, "S1");
                put(&mut data, 24, &storage.model);
                data[77] = (storage.max_transfer / 4096).ilog2() as u8;
            }
            (2, _) => {
                for (index, (nsid, _)) in units.range(nsid + 1..).take(1024).enumerate() {
                    put(&mut data, 4 * index, nsid.to_le_bytes());
                }
            }
            (3, Some(unit)) => put(
                &mut data,
                0,
                [&[4, 1, 0, 0, 0, 3, 16, 0, 0], &unit.id[..]].concat(),
            ),
            _ => {}
        }
        data
    }
}

/// As Linux's, it starts with the discovery subsystem itself.
fn discovery_log(storage: &Storage) -> Vec<u8> {
    let names = storage.targets.iter().map(|it| (2, &it.name[..]));
    let mut log = vec![0; 1024];
    put(
        &mut log,
        8,
        (storage.targets.len() as u64 + 1).to_le_bytes(),
    );
    for (subtype, name) in [(3, DISCOVERY)].into_iter().chain(names) {
        let mut entry = [0; 1024];
        put(&mut entry, 0, [1, 1, subtype]);
        put(&mut entry, 32, "4420");
        put(&mut entry, 256, name);
        put(&mut entry, 512, ADDRESS);
        log.extend(entry);
    }
    log
}
