//! Random reads and writes on a remote disk, each checked against a copy in memory.
//!
//! The lab follows the log. It makes the cable lossy and then restarts the target, which ends the
//! run, and compares the CRCs of the copy before and after with those of the target's own file.

#![no_std]

use core::fmt::Arguments;
use core::ops::Range;
use core::time::Duration;

use bareverbs::hal::Platform;
use bareverbs::{Buffer, Node};
use bareverbs_storage::{Chap, Completion, Disk, Options, Protocol, Request, State, Url};
use fastrand::Rng;

/// The size of the disks.
pub const DISK_BYTES: usize = 4 << 20;
/// The size of each buffer that [`Workload::new`] takes. No target moves as much in one command.
pub const BUFFER_BYTES: usize = DISK_BYTES / 2;
/// Each has a part of the disk to itself, and always one request outstanding.
const LANES: usize = 32;
const LANE_BYTES: usize = DISK_BYTES / LANES;
const REQUESTS_PER_LINE: u32 = 100;
const REQUESTS_AFTER_RESTART: u32 = 200;
/// An emulated target on a busy host is slow to answer, and slower to restart.
const PATIENCE: Duration = Duration::from_secs(240);

/// Why a run failed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Failure {
    #[error(transparent)]
    Disk(#[from] bareverbs_storage::Error),
    #[error(transparent)]
    Node(#[from] bareverbs::Error),
    #[error("byte {0} was read back wrong")]
    Mismatch(usize),
    #[error("{0}")]
    Other(&'static str),
}

const NO_BUFFER: Failure = Failure::Other("a buffer did not come back");

/// The options for one of the lab's targets. Of those for iSER, only LIO asks for the secret.
pub fn options(url: &Url) -> Result<Options, Failure> {
    let options = Options::new().timeout(PATIENCE).reconnect_time(PATIENCE);
    Ok(match url.protocol() {
        Protocol::Iser => options.chap(Chap::new("lab", b"open-sesame-1234")?),
        _ => options,
    })
}

/// The memory that all runs share.
pub struct Workload<'a> {
    copy: &'a mut [u8],
    large: Option<Buffer>,
    lanes: [Lane; LANES],
    random: Rng,
}

#[derive(Default)]
struct Lane {
    /// Unless a request has it.
    buffer: Option<Buffer>,
    /// Those of its latest request.
    bytes: Range<usize>,
    wrote: bool,
}

impl<'a> Workload<'a> {
    /// `copy` has [`DISK_BYTES`].
    pub fn new(copy: &'a mut [u8], [large, small]: [Buffer; 2]) -> Result<Self, Failure> {
        let chunks = small.into_chunks(BUFFER_BYTES / LANES);
        let mut chunks = chunks.map_err(|_| Failure::Other("the buffer cannot be split"))?;
        Ok(Self {
            copy,
            large: Some(large),
            lanes: core::array::from_fn(|_| Lane {
                buffer: chunks.next(),
                ..Lane::default()
            }),
            random: Rng::with_seed(1),
        })
    }

    /// Works on one disk until its target has restarted.
    pub fn run<P: Platform>(
        &mut self,
        node: &mut Node<P>,
        url: &Url,
        log: &dyn Fn(Arguments<'_>),
    ) -> Result<(), Failure> {
        let mut disk = Disk::open(node, url, &options(url)?)?;
        let info = disk.wait_ready(node)?;
        let size = info.block_size as usize;
        if info.bytes() != DISK_BYTES as u64 || (info.depth as usize) < LANES {
            return Err(Failure::Other("the disk has the wrong size or depth"));
        }
        let mut large = self.large.take().ok_or(NO_BUFFER)?;
        for (index, half) in self.copy.chunks_mut(BUFFER_BYTES).enumerate() {
            let read = Request::read((index * BUFFER_BYTES / size) as u64, large);
            large = disk.execute(node, read)?.ok_or(NO_BUFFER)?;
            half.copy_from_slice(&large);
        }
        let crc = crc32fast::hash(self.copy);
        log(format_args!("{url} opened: block={size} crc={crc}"));

        self.random.fill(&mut large);
        self.copy[size..][..BUFFER_BYTES].copy_from_slice(&large);
        self.large = disk.execute(node, Request::write(1, large))?;
        let cut_off = self.churn(node, &mut disk, size, &|count| {
            log(format_args!("{url} busy: requests={count}"));
        })?;
        disk.flush(node)?;
        let (crc, reconnections) = (crc32fast::hash(self.copy), disk.reconnections());
        disk.close(node)?;
        log(format_args!(
            "{url} closed: crc={crc} reconnections={reconnections} writes_cut_off={cut_off}"
        ));
        Ok(())
    }

    /// Returns how many writes were outstanding when the connection broke.
    fn churn<P: Platform>(
        &mut self,
        node: &mut Node<P>,
        disk: &mut Disk<P>,
        size: usize,
        progress: &dyn Fn(u32),
    ) -> Result<usize, Failure> {
        let (mut count, mut since_restart, mut cut_off) = (0, 0, None);
        loop {
            if since_restart < REQUESTS_AFTER_RESTART {
                (0..LANES).try_for_each(|lane| self.submit(disk, lane, size))?;
            }
            let busy = || self.lanes.iter().filter(|it| it.buffer.is_none());
            if busy().count() == 0 {
                return Ok(cut_off.unwrap_or(0));
            }
            let first = node.wait_for(3 * PATIENCE, "a request", |node| {
                disk.poll(node);
                let completion = disk.next_completion();
                if completion.is_none() && matches!(disk.state(), State::Reconnecting(_)) {
                    cut_off.get_or_insert_with(|| busy().filter(|it| it.wrote).count());
                }
                Ok(completion)
            })?;
            let others = core::iter::from_fn(|| disk.next_completion());
            for completion in [first].into_iter().chain(others) {
                self.check(completion)?;
                count += 1;
                since_restart += u32::from(cut_off.is_some());
                if count % REQUESTS_PER_LINE == 0 {
                    progress(count);
                }
            }
        }
    }

    /// Each write is read back, before another can hide its loss.
    fn submit<P: Platform>(
        &mut self,
        disk: &mut Disk<P>,
        index: usize,
        size: usize,
    ) -> Result<(), Failure> {
        let (lane, random) = (&mut self.lanes[index], &mut self.random);
        let Some(mut buffer) = lane.buffer.take() else {
            return Ok(());
        };
        let reads_back = core::mem::take(&mut lane.wrote);
        if !reads_back {
            let most = (buffer.capacity() >> random.u32(..5)) / size;
            let blocks = random.usize(1..=most);
            let start = index * LANE_BYTES + random.usize(..=LANE_BYTES / size - blocks) * size;
            (lane.bytes, lane.wrote) = (start..start + blocks * size, random.bool());
        }
        let fitted = buffer.set_len(lane.bytes.len());
        fitted.map_err(|_| Failure::Other("the buffer is too small"))?;
        // Also before a read, which must not pass for having moved nothing.
        random.fill(&mut buffer);
        let block = (lane.bytes.start / size) as u64;
        let request = if lane.wrote {
            self.copy[lane.bytes.clone()].copy_from_slice(&buffer);
            Request::write(block, buffer)
        } else {
            Request::read(block, buffer)
        };
        let submitted = disk.submit(request.id(index as u64));
        Ok(submitted.map_err(|refused| refused.error)?)
    }

    fn check(&mut self, completion: Completion) -> Result<(), Failure> {
        completion.result?;
        let lane = &mut self.lanes[completion.id as usize];
        let buffer = lane.buffer.insert(completion.buffer.ok_or(NO_BUFFER)?);
        let expected = &self.copy[lane.bytes.clone()];
        if **buffer == *expected {
            return Ok(());
        }
        let same = buffer.iter().zip(expected).take_while(|(a, b)| a == b);
        Err(Failure::Mismatch(lane.bytes.start + same.count()))
    }
}
