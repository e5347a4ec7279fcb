//! The disks, how their targets behave, and what has been asked of them.

use std::collections::{BTreeMap, VecDeque};

const SECTOR: usize = 512;

/// A namespace, or a LUN. What has not been written reads as zeros.
#[derive(Clone, Debug)]
pub struct Unit {
    /// The number of blocks.
    pub blocks: u64,
    /// The bytes in a block.
    pub block_size: u32,
    /// Its UUID, or its NAA identifier.
    pub id: [u8; 16],
    /// Whether it is write-protected.
    pub read_only: bool,
    sectors: BTreeMap<u64, [u8; SECTOR]>,
}

impl Unit {
    /// An empty one.
    pub fn new(blocks: u64, block_size: u32) -> Self {
        Self {
            blocks,
            block_size,
            id: std::array::from_fn(|index| 0x60 + index as u8),
            read_only: false,
            sectors: BTreeMap::new(),
        }
    }

    /// Any range of its bytes.
    pub fn read(&self, offset: u64, len: usize) -> Vec<u8> {
        let (first, skipped) = (offset / SECTOR as u64, offset as usize % SECTOR);
        let mut bytes = Vec::with_capacity(skipped + len + SECTOR);
        for sector in (first..).take((skipped + len).div_ceil(SECTOR)) {
            bytes.extend_from_slice(self.sectors.get(&sector).unwrap_or(&[0; SECTOR]));
        }
        bytes[skipped..][..len].to_vec()
    }

    /// Whole sectors of 512 bytes.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) {
        let (sectors, rest) = bytes.as_chunks();
        assert!(rest.is_empty() && offset.is_multiple_of(SECTOR as u64));
        (self.sectors).extend((offset / SECTOR as u64..).zip(sectors.iter().copied()));
    }
}

/// An NVMe subsystem, and an iSCSI target of the same name.
#[derive(Clone, Debug)]
pub struct Target {
    /// Its NQN and its iSCSI name.
    pub name: Vec<u8>,
    /// By namespace ID, or LUN. As in tgt, LUN 0 is a controller.
    pub units: BTreeMap<u32, Unit>,
}

/// An I/O command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs)]
pub enum Io {
    Read { block: u64, blocks: u64 },
    Write { block: u64, blocks: u64, fua: bool },
    Flush,
}

/// How an I/O command ends, instead of being carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The target is busy for the moment.
    Busy,
    /// A unit attention, or a path error.
    Attention,
    /// An unrecovered read error.
    Medium,
    /// It is never answered.
    Silence,
    /// It is never answered, and a write lands only at [`Storage::finish_stalled`].
    Stall,
    /// A SCSI success with a residual count; for NVMe, a data transfer error.
    Short,
    /// The blocks are not on the disk.
    OutOfRange,
}

/// All that the targets of one server have, and how they behave.
#[derive(Debug)]
pub struct Storage {
    /// At first one, called [`NAME`](Self::NAME), whose unit 1 has 64 MiB in blocks of 512 bytes.
    pub targets: Vec<Target>,
    /// The model of every disk.
    pub model: Vec<u8>,
    /// The most bytes of a command: a power of two.
    pub max_transfer: usize,
    /// The most commands that a host may have in flight.
    pub window: u32,
    /// Whether answers invalidate keys, as those of tgt do not.
    pub invalidates: bool,
    /// The user and the secret that an iSCSI login needs.
    pub chap: Option<(String, Vec<u8>)>,
    /// The most text in one iSCSI response.
    pub text_limit: usize,
    /// What becomes of the next I/O commands.
    pub faults: VecDeque<Option<Fault>>,
    /// The I/O commands that were carried out.
    pub log: Vec<Io>,
    /// The name of each host that has connected or logged in.
    pub hosts: Vec<String>,
    /// NVMe keep-alives, and answers to iSCSI pings.
    pub keep_alives: u32,
    /// Shutdowns and logouts.
    pub farewells: u32,
    /// The first block and the data of each write to unit 1 that has [stalled](Fault::Stall).
    pub stalled: Vec<(u64, Vec<u8>)>,
    /// Whether the NVMe controller exists. An admin queue makes it.
    pub has_controller: bool,
    /// Whether its I/O queue has a write that has stalled.
    pub is_controller_busy: bool,
}

impl Default for Storage {
    fn default() -> Self {
        let target = Target {
            name: Self::NAME.into(),
            units: [(1, Unit::new(1 << 17, 512))].into(),
        };
        Self {
            targets: vec![target],
            model: b"Mock".into(),
            max_transfer: 1 << 20,
            window: 128,
            invalidates: true,
            chap: None,
            text_limit: 8192,
            faults: VecDeque::new(),
            log: Vec::new(),
            hosts: Vec::new(),
            keep_alives: 0,
            farewells: 0,
            stalled: Vec::new(),
            has_controller: false,
            is_controller_busy: false,
        }
    }
}

impl Storage {
    /// The name of the first target.
    pub const NAME: &str = "nqn.2024-01.org.example:disks";

    /// Unit 1 of the first target.
    pub fn unit(&mut self) -> &mut Unit {
        self.targets[0].units.get_mut(&1).expect("it has a unit 1")
    }

    /// Has the writes that have [stalled](Fault::Stall) land.
    pub fn finish_stalled(&mut self) {
        self.is_controller_busy = false;
        for (block, bytes) in std::mem::take(&mut self.stalled) {
            let unit = self.unit();
            unit.write(block * u64::from(unit.block_size), &bytes);
        }
    }

    pub(crate) fn find(&self, name: &[u8]) -> Option<usize> {
        self.targets.iter().position(|target| target.name == name)
    }

    /// Carries out a command whose memory has `room` bytes, and gives what it read.
    pub(crate) fn execute(
        &mut self,
        (target, unit): (usize, u32),
        io: Io,
        input: &[u8],
        room: usize,
    ) -> Result<Vec<u8>, Fault> {
        let fault = self.faults.pop_front().flatten();
        if let (Some(Fault::Stall), Io::Write { block, .. }) = (fault, io) {
            self.stalled.push((block, input.into()));
            self.is_controller_busy = true;
        }
        fault.map_or(Ok(()), Err)?;
        let unit = self.targets[target].units.get_mut(&unit);
        let unit = unit.ok_or(Fault::Attention)?;
        let mut output = Vec::new();
        if let Io::Read { block, blocks } | Io::Write { block, blocks, .. } = io {
            let size = u64::from(unit.block_size);
            assert!(blocks * size == room as u64 && room <= self.max_transfer);
            if block + blocks > unit.blocks {
                return Err(Fault::OutOfRange);
            }
            match io {
                Io::Read { .. } => output = unit.read(block * size, room),
                _ => unit.write(block * size, input),
            }
        }
        self.log.push(io);
        Ok(output)
    }
}
