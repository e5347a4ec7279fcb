//! Copying between a file and any range of a disk's bytes. A few buffers go round between the disk
//! and the file's thread.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bareverbs::Buffer;
use bareverbs_apps::copy::{Source, Summary};
use bareverbs_hal::Platform;
use bareverbs_storage::{Completion, Error, Request};
use crc32fast::Hasher;

use super::remote::{Remote, ready};
use crate::files::{self, Destination, Input};
use crate::session::Pace;
use crate::worker::Worker;

const CHUNK: u64 = 1 << 20;
const BUFFERS: u64 = 6;

pub(super) struct Copied {
    pub(super) is_write: bool,
    pub(super) file: PathBuf,
    pub(super) offset: u64,
    pub(super) summary: Summary,
    pub(super) time: Duration,
    pub(super) reconnections: u32,
}

/// The whole blocks around a range of bytes, cut into chunks.
#[derive(Clone)]
struct Extent {
    bytes: Range<u64>,
    blocks: Range<u64>,
    block_size: u64,
}

impl Extent {
    fn new<P: Platform>(remote: &Remote<'_, P>, offset: u64, len: u64) -> Result<Self> {
        let disk_bytes = remote.info.bytes();
        ensure!(
            offset <= disk_bytes,
            "byte {offset} is past the end of the disk, which has {disk_bytes} bytes"
        );
        ensure!(
            remote.info.check_range(offset, len).is_ok(),
            "{len} bytes from byte {offset} would pass the end of the disk, which has {disk_bytes} bytes"
        );
        let (bytes, block_size) = (offset..offset + len, u64::from(remote.info.block_size));
        let blocks = match len {
            0 => bytes.clone(),
            _ => offset - offset % block_size..bytes.end.next_multiple_of(block_size),
        };
        Ok(Self {
            bytes,
            blocks,
            block_size,
        })
    }

    fn len(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }

    fn chunks(&self) -> u64 {
        (self.blocks.end - self.blocks.start).div_ceil(CHUNK)
    }

    fn chunk(&self, index: u64) -> Range<u64> {
        let start = self.blocks.start + index * CHUNK;
        start..start + CHUNK.min(self.blocks.end - start)
    }

    /// Where in a chunk the range's own bytes are.
    fn part(&self, index: u64) -> Range<usize> {
        let chunk = self.chunk(index);
        let within = |at: u64| (at.clamp(chunk.start, chunk.end) - chunk.start) as usize;
        within(self.bytes.start)..within(self.bytes.end)
    }

    fn buffers<P: Platform>(&self, remote: &mut Remote<'_, P>) -> Result<Vec<Buffer>> {
        let len = CHUNK.min(self.blocks.end - self.blocks.start) as usize;
        (0..BUFFERS.min(self.chunks()))
            .map(|_| remote.buffer(len))
            .collect()
    }

    /// Gives `buffer` the length of a chunk, and says at which block that starts.
    fn fit(&self, index: u64, buffer: &mut Buffer) -> Result<u64> {
        let chunk = self.chunk(index);
        buffer.set_len((chunk.end - chunk.start) as usize)?;
        Ok(chunk.start / self.block_size)
    }

    fn is_busy(&self, pace: &mut Pace, chunks_done: u64) -> bool {
        pace.follow(self.len().min(chunks_done * CHUNK), Some(self.len()))
    }
}

fn take_buffer(done: Completion) -> Result<Buffer> {
    done.result?;
    done.buffer.context("the request has no buffer")
}

pub(super) fn read<P: Platform>(
    mut remote: Remote<'_, P>,
    out: Destination,
    offset: u64,
    length: Option<u64>,
) -> Result<Copied> {
    let to_the_end = remote.info.bytes().saturating_sub(offset);
    let extent = Extent::new(&remote, offset, length.unwrap_or(to_the_end))?;
    let (start, file) = (Instant::now(), out.path_of(OsStr::new("")));
    let mut worker = Worker::start(move || out.open(OsStr::new(""), None))?;
    let (mut free, mut arrived) = (extent.buffers(&mut remote)?, BTreeMap::new());
    let (mut asked, mut passed_on, mut stored) = (0, 0, 0);
    let (mut crc, mut pace) = (Hasher::new(), Pace::default());
    while stored < extent.chunks() {
        while asked < extent.chunks()
            && let Some(mut buffer) = free.pop()
        {
            remote.submit(Request::read(extent.fit(asked, &mut buffer)?, buffer).id(asked))?;
            asked += 1;
        }
        remote.turn(extent.is_busy(&mut pace, stored))?;
        while let Some(done) = remote.disk.next_completion() {
            arrived.insert(done.id, take_buffer(done)?);
        }
        while let Some(buffer) = arrived.remove(&passed_on) {
            let part = extent.part(passed_on);
            crc.update(&buffer[part.clone()]);
            worker.submit(move |staged| staged.write(&buffer[part]).map(|()| Some(buffer)));
            passed_on += 1;
        }
        while let Some(buffer) = ready(worker.next())? {
            free.extend(buffer);
            stored += 1;
        }
    }
    remote.wait(|_| Ok(ready(worker.run(|staged| staged.flush().map(|()| None)))?))?;
    remote.wait(|_| Ok(ready(worker.run(|staged| staged.commit().map(|()| None)))?))?;
    finish(remote, (false, file), &extent, crc, start)
}

pub(super) fn write<P: Platform>(
    mut remote: Remote<'_, P>,
    input: Input,
    file: PathBuf,
    offset: u64,
) -> Result<Copied> {
    ensure!(!remote.info.read_only, Error::ReadOnly);
    let room = Extent::new(&remote, offset, 0).map(|_| remote.info.bytes() - offset)?;
    let (label, path) = (input.label.clone(), file.clone());
    let Some((supply, len)) = remote.meanwhile(move || Supply::measure(input, &path, room))? else {
        bail!("{label} has more than the {room} bytes from byte {offset} to the end of the disk");
    };
    let (start, extent) = (Instant::now(), Extent::new(&remote, offset, len)?);
    // The rest of the first and of the last block is written back as it was.
    let head = read_within_block(&mut remote, extent.blocks.start..extent.bytes.start)?;
    let tail = read_within_block(&mut remote, extent.bytes.end..extent.blocks.end)?;
    let padded = Cursor::new(head)
        .chain(supply.take(len))
        .chain(Cursor::new(tail));
    let crc = send(&mut remote, padded, &extent).context("the disk may hold part of the file")?;
    finish(remote, (true, file), &extent, crc, start)
}

type Padded = io::Chain<io::Chain<Cursor<Vec<u8>>, io::Take<Supply>>, Cursor<Vec<u8>>>;

fn send<P: Platform>(
    remote: &mut Remote<'_, P>,
    padded: Padded,
    extent: &Extent,
) -> Result<Hasher> {
    let (mut worker, mut free) = (Worker::start(|| Ok(padded))?, extent.buffers(remote)?);
    let (mut asked, mut written) = (0, 0);
    let (mut crc, mut pace) = (Hasher::new(), Pace::default());
    while written < extent.chunks() {
        while asked < extent.chunks()
            && let Some(mut buffer) = free.pop()
        {
            let (block, part) = (extent.fit(asked, &mut buffer)?, extent.part(asked));
            worker.submit(move |padded: &mut Padded| {
                padded
                    .read_exact(&mut buffer)
                    .map(|()| Some((block, part, buffer)))
            });
            asked += 1;
        }
        while let Some((block, part, buffer)) = ready(worker.next())?.flatten() {
            crc.update(&buffer[part]);
            remote.submit(Request::write(block, buffer))?;
        }
        remote.turn(extent.is_busy(&mut pace, written))?;
        while let Some(done) = remote.disk.next_completion() {
            free.push(take_buffer(done)?);
            written += 1;
        }
    }
    let (bytes, crc32) = (extent.len(), crc.clone().finalize());
    let confirm = move |padded: &mut Padded| {
        let supply = padded.get_mut().0.get_mut().1.get_mut();
        supply.confirm(Summary { bytes, crc32 }).map(|()| None)
    };
    remote.wait(|_| Ok(ready(worker.run(confirm))?))?;
    remote.execute(Request::flush())?;
    Ok(crc)
}

fn read_within_block<P: Platform>(
    remote: &mut Remote<'_, P>,
    bytes: Range<u64>,
) -> Result<Vec<u8>> {
    if bytes.is_empty() {
        return Ok(Vec::new());
    }
    let extent = Extent::new(remote, bytes.start, bytes.end - bytes.start)?;
    let mut buffer = remote.buffer(extent.block_size as usize)?;
    let read = remote.execute(Request::read(extent.fit(0, &mut buffer)?, buffer))?;
    Ok(read.context("the request has no buffer")?[extent.part(0)].to_vec())
}

fn finish<P: Platform>(
    remote: Remote<'_, P>,
    (is_write, file): (bool, PathBuf),
    extent: &Extent,
    crc: Hasher,
    start: Instant,
) -> Result<Copied> {
    let (time, reconnections) = (start.elapsed(), remote.disk.reconnections());
    remote.close()?;
    Ok(Copied {
        is_write,
        file,
        offset: extent.bytes.start,
        summary: Summary {
            bytes: extent.len(),
            crc32: crc.finalize(),
        },
        time,
        reconnections,
    })
}

/// The bytes to write, of which the number is known.
enum Supply {
    Direct(Box<Input>),
    Spooled(File),
}

impl Supply {
    /// `None` if a stream has more than `room` bytes.
    fn measure(input: Input, path: &Path, room: u64) -> io::Result<Option<(Self, u64)>> {
        let is_block_device = |it: std::fs::Metadata| it.file_type().is_block_device();
        let size = match !files::is_dash(path) && path.metadata().is_ok_and(is_block_device) {
            true => Some(File::open(path)?.seek(SeekFrom::End(0))?),
            false => input.offer.size,
        };
        let (label, mut direct) = (input.label.clone(), Self::Direct(Box::new(input)));
        if let Some(size) = size {
            return Ok(Some((direct, size)));
        }
        let spool = tempfile::tempfile().and_then(|mut spool| {
            let len = io::copy(&mut direct.by_ref().take(room + 1), &mut spool)?;
            spool.rewind()?;
            Ok((len <= room).then_some((Self::Spooled(spool), len)))
        });
        spool.map_err(|error| io::Error::other(format!("cannot copy {label} to $TMPDIR: {error}")))
    }

    /// Fails if the file has changed since it was `read`.
    fn confirm(&mut self, read: Summary) -> io::Result<()> {
        match self {
            Self::Direct(input) => ready(input.confirm(read)).map(drop),
            Self::Spooled(_) => Ok(()),
        }
    }
}

impl Read for Supply {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        match self {
            // An input blocks, so it is always ready.
            Self::Direct(input) => ready(input.read(into)).map(Option::unwrap_or_default),
            Self::Spooled(file) => file.read(into),
        }
    }
}
