//! Whether two threads with a queue set each share a cache line that either of them writes. A lock
//! would be such a line.
//!
//! `cargo bench -p bareverbs-host-tests --bench threads` runs itself under valgrind's lackey, which
//! lists every load and store. The driver keeps nothing per thread, so one thread plays both in turn,
//! and its stack is left out.

#[path = "instructions/host.rs"]
mod host;

use std::collections::BTreeSet;
use std::env;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};
use bareverbs_hal::barrier;
use bareverbs_host_tests::bench::Rig;
use bareverbs_mlx4::queue::{Completion, Qp, QueueSet, Request};
use bareverbs_mlx4::{Access, Buffer, RemoteSlice};

use crate::host::Host;

const LINE: usize = 64;
const STACK_BYTES: usize = 1 << 20;
/// Enough for every ring to wrap.
const ROUNDS: usize = 40;
const DEPTH: u32 = 8;
/// Each round: a receive, a write and a batch of two, which have buffers, and an inline send.
const BUFFERS: usize = 4;
const REQUESTS: usize = BUFFERS + 1;
/// Turns 0 and 2 are the first thread's, 1 and 3 the second's.
const TURNS: usize = 4;

/// A store to one of these starts that turn in the trace; to the last, it ends a turn.
static MARKS: [AtomicU8; TURNS + 1] = [const { AtomicU8::new(0) }; TURNS + 1];

/// The worst that a program can do: its sets side by side, meeting in the middle of a line.
#[repr(C, align(64))]
struct Sets {
    _before: [u8; (LINE / 2 + LINE - size_of::<QueueSet<Host>>() % LINE) % LINE],
    sets: [QueueSet<Host>; 2],
}

/// What a thread has besides its set.
#[repr(align(64))]
struct Thread {
    qp: Qp,
    remote: RemoteSlice,
    /// By the id of their requests.
    buffers: [Option<Buffer>; REQUESTS],
}

impl Thread {
    fn post(&mut self, set: &mut QueueSet<Host>) {
        let (qp, remote) = (self.qp, self.remote);
        let mut buffer = |id: u64| self.buffers[id as usize].take().unwrap();
        set.receive(qp, 0, buffer(0)).unwrap();
        set.post(qp, Request::write(buffer(1), remote).id(1))
            .unwrap();
        let mut batch = set.batch(qp).unwrap();
        for id in [2, 3] {
            batch
                .post(Request::write(buffer(id), remote).id(id))
                .unwrap();
        }
    }

    fn send(&mut self, set: &mut QueueSet<Host>) {
        let request = Request::send(b"inline").id(BUFFERS as u64);
        set.post(self.qp, request).unwrap();
    }

    fn poll(&mut self, set: &mut QueueSet<Host>) {
        let mut keep = |completion: Completion| {
            completion.status().unwrap();
            let id = completion.id() as usize;
            self.buffers[id] = completion.into_buffer();
        };
        keep(set.poll().unwrap());
        assert_eq!(set.poll_each(REQUESTS, keep), REQUESTS - 1);
    }
}

fn in_turn(turn: usize, calls: impl FnOnce()) {
    MARKS[turn].store(1, Relaxed);
    barrier::full();
    calls();
    barrier::full();
    MARKS[TURNS].store(1, Relaxed);
}

fn work() -> Result<()> {
    let (_sim, relay, hosts) = host::hosts();
    let mut rig = Rig::new(hosts, relay)?;
    let ((first, first_qp, pd), (second, second_qp, _)) = (rig.looped(DEPTH)?, rig.looped(DEPTH)?);
    let device = rig.device();
    let target = device.allocate(LINE)?;
    let target = device.expose(&pd, target, Access::REMOTE_WRITE)?;
    let target = device.wait(target)?;
    // Both threads' buffers are pieces of one allocation.
    let mut buffers = device.allocate(2 * BUFFERS * LINE)?.into_chunks(LINE)?;
    let mut threads = Box::new([first_qp, second_qp].map(|qp| Thread {
        qp,
        remote: target.remote(),
        buffers: std::array::from_fn(|id| (id < BUFFERS).then(|| buffers.next()).flatten()),
    }));
    let mut sets = Box::new(Sets {
        _before: [0; _],
        sets: [first, second],
    });
    println!(
        "places: {:x} {:x}",
        MARKS.as_ptr().addr(),
        (&raw const pd).addr()
    );
    for turn in (0..2 * ROUNDS).map(|turn| turn % TURNS) {
        let (thread, set) = (&mut threads[turn % 2], &mut sets.sets[turn % 2]);
        in_turn(turn, || thread.post(set));
        rig.await_entries_of(set, BUFFERS - 1);
        in_turn(turn, || thread.send(set));
        rig.await_entries_of(set, REQUESTS);
        in_turn(turn, || thread.poll(set));
        assert_eq!(thread.buffers[0].as_deref(), Some(&b"inline"[..]));
    }
    Ok(())
}

/// Cache lines, by their address over [`LINE`].
#[derive(Clone, Default)]
struct Lines {
    written: BTreeSet<usize>,
    /// Read or written.
    used: BTreeSet<usize>,
}

impl Lines {
    fn and(&self, other: &Self) -> Self {
        Self {
            written: &self.written | &other.written,
            used: &self.used | &other.used,
        }
    }

    /// How many lines one of the two writes and the other uses.
    fn contended(&self, other: &Self) -> usize {
        (&(&self.written & &other.used) | &(&self.used & &other.written)).len()
    }
}

/// The lines of each turn, from a trace whose loads and stores read ` KIND ADDRESS,SIZE`.
fn read_trace(trace: impl BufRead) -> Result<[Lines; TURNS]> {
    let (mut turns, mut turn) = (<[Lines; TURNS]>::default(), TURNS);
    let mut places = None;
    for line in trace.lines() {
        let line = line?;
        let hex = |text: &str| usize::from_str_radix(text, 16);
        if let Some((marks, stack)) = line
            .strip_prefix("places: ")
            .and_then(|it| it.split_once(' '))
        {
            places = Some((hex(marks)?, hex(stack)?));
        }
        let Some((marks, stack)) = places else {
            continue;
        };
        let Some((kind @ (" L " | " S " | " M "), access)) = line.split_at_checked(3) else {
            continue;
        };
        let (address, size) = access.split_once(',').context("an access has no size")?;
        let (address, size) = (hex(address)?, size.parse::<usize>()?);
        if (marks..marks + MARKS.len()).contains(&address) {
            turn = address - marks;
        } else if turn < TURNS && address.abs_diff(stack) > STACK_BYTES {
            let lines = address / LINE..(address + size).div_ceil(LINE);
            turns[turn].used.extend(lines.clone());
            turns[turn].written.extend(lines.filter(|_| kind != " L "));
        }
    }
    Ok(turns)
}

fn main() -> Result<()> {
    if env::args().any(|argument| argument == "--work") {
        return work();
    }
    let mut valgrind = Command::new("valgrind")
        .args(["--tool=lackey", "--trace-mem=yes", "--log-fd=1", "--quiet"])
        .arg(env::current_exe()?)
        .arg("--work")
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot run valgrind: is it installed?")?;
    let turns = read_trace(BufReader::new(valgrind.stdout.take().context("no trace")?))?;
    let status = valgrind.wait()?;
    ensure!(status.success(), "the work failed: {status}");

    let (first, second) = (turns[0].and(&turns[2]), turns[1].and(&turns[3]));
    let (contended, control) = (first.contended(&second), turns[0].contended(&turns[2]));
    for (what, lines) in [
        ("written by the first thread", first.written.len()),
        ("written by the second", second.written.len()),
        ("read by both", (&first.used & &second.used).len()),
        ("written by one and used by the other", contended),
        ("the same, if both took turns on one set", control),
    ] {
        println!("cache lines {what:44}{lines:6}");
    }
    ensure!(control > 0, "the trace does not show sharing where it is");
    ensure!(contended == 0, "the threads share a line that is written");
    Ok(())
}
