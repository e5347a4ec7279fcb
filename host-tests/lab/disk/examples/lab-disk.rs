//! `lab-disk exercise|traffic|instructions CARD URL...`, in a guest on a card bound to vfio-pci.

use std::error::Error;
use std::time::Duration;
use std::{env, fs, thread};

use bareverbs::{Buffer, Config};
use bareverbs_hal::vfio::Vfio;
use bareverbs_lab_disk::{BUFFER_BYTES, DISK_BYTES, Workload, options};
use bareverbs_storage::{Completion, Request, Url};

type Node = bareverbs::Node<Vfio>;
type Disk = bareverbs_storage::Disk<Vfio>;
type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The lab's `storage-bench` has the same.
const SIZES: [usize; 2] = [4 << 10, 1 << 20];
const READS: usize = 16;
/// Long enough for the card to finish whatever it has been given, nearly always.
const REST: Duration = Duration::from_millis(40);

fn main() -> std::result::Result<(), String> {
    run().map_err(|error| error.to_string())
}

fn run() -> Result<()> {
    let arguments: Vec<_> = env::args().collect();
    let [_, job, card, urls @ ..] = &arguments[..] else {
        return Err("give a job, a card and URLs".into());
    };
    let config = Config::minimal();
    let card = Vfio::open(card.parse()?, config.dma_bytes() + 4 * BUFFER_BYTES)?;
    let node = &mut Node::start(card, &config)?;
    node.add_address("10.0.0.2/24".parse()?)?;
    node.wait_active(Duration::from_secs(240))?;
    let mut copy = vec![0; DISK_BYTES];
    let buffers = [node.buffer(BUFFER_BYTES)?, node.buffer(BUFFER_BYTES)?];
    let mut workload = Workload::new(&mut copy, buffers)?;
    for url in urls {
        let url = url.parse()?;
        match job.as_str() {
            "exercise" => workload.run(node, &url, &|line| println!("{line}"))?,
            "traffic" => read_each_size(node, &url, read_as_usual)?,
            "instructions" => read_each_size(node, &url, read_sparingly)?,
            _ => return Err(format!("there is no job {job}").into()),
        }
    }
    Ok(node.shutdown()?)
}

fn read_each_size(
    node: &mut Node,
    url: &Url,
    read: fn(&mut Node, &mut Disk, Buffer) -> Result<Buffer>,
) -> Result<()> {
    let disk = &mut Disk::open(node, url, &options(url)?)?;
    disk.wait_ready(node)?;
    let mut buffer = node.buffer(SIZES[1])?;
    end_step(node, disk, "opening")?;
    for size in SIZES {
        buffer.set_len(size)?;
        let before = memory()?;
        for _ in 0..READS {
            buffer = read(node, disk, buffer)?;
        }
        println!("growth={}", memory()?.saturating_sub(before));
        end_step(node, disk, &format!("{size} bytes"))?;
    }
    Ok(disk.close(node)?)
}

/// The bytes of the heap, which holds the tables, and of memory that is locked for the card.
fn memory() -> Result<usize> {
    let status = fs::read_to_string("/proc/self/status")?;
    let locked = status.lines().find_map(|it| it.strip_prefix("VmLck:"));
    let kib: usize = locked
        .ok_or("no VmLck")?
        .trim_matches([' ', '\t', 'k', 'B'])
        .parse()?;
    drop(status);
    // SAFETY: it only reads the allocator's totals.
    let heap = unsafe { libc::mallinfo2() };
    Ok(heap.uordblks + heap.hblkhd + (kib << 10))
}

/// Ends a step of the lab's `Job::each_step`.
#[inline(never)]
fn end_step(node: &mut Node, disk: &mut Disk, name: &str) -> Result<()> {
    println!("done: {name}");
    Ok(node.wait_for(Duration::MAX, "the lab", |node| {
        disk.poll(node);
        Ok(fs::remove_file("go").ok())
    })?)
}

fn read_as_usual(node: &mut Node, disk: &mut Disk, buffer: Buffer) -> Result<Buffer> {
    let buffer = disk.execute(node, Request::read(0, buffer))?;
    Ok(buffer.ok_or("the buffer is lost")?)
}

/// Polls seldom, so that the count is of the work and not of how long the target takes.
fn read_sparingly(node: &mut Node, disk: &mut Disk, buffer: Buffer) -> Result<Buffer> {
    let mut rest = REST * (1 + (buffer.len() >> 17) as u32);
    measured_submit(node, disk, buffer)?;
    loop {
        thread::sleep(rest);
        node.poll(node.now());
        if let Some(completion) = measured_poll(node, disk) {
            completion.result?;
            return Ok(completion.buffer.ok_or("the buffer is lost")?);
        }
        rest = (2 * rest).min(5 * REST);
    }
}

#[inline(never)]
fn measured_submit(node: &mut Node, disk: &mut Disk, buffer: Buffer) -> Result<()> {
    disk.submit(Request::read(0, buffer))
        .map_err(|it| it.error)?;
    disk.poll(node);
    Ok(())
}

#[inline(never)]
fn measured_poll(node: &mut Node, disk: &mut Disk) -> Option<Completion> {
    disk.poll(node);
    disk.next_completion()
}
