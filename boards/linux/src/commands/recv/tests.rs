//! `send` and `recv` on simulated cards, with real files and their threads.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bareverbs::{Address, Gid, Node, Options, PortNumber};
use bareverbs_apps::copy::{self, Cause, Sender, Summary};
use bareverbs_sim::{CardType, SimPlatform, Simulation};
use tempfile::{TempDir, tempdir};

use super::inbox::{Inbox, SENDERS};
use crate::files::{Destination, Input, ReadAhead};

const STALL: Duration = Duration::from_secs(70);
/// The longest that a node goes unpolled here.
const STEP: Duration = Duration::from_millis(100);

type Sent = Result<Summary, copy::Error<std::io::Error>>;

struct Bench {
    senders: Vec<Option<Sender<SimPlatform, ReadAhead>>>,
    sent: Vec<Option<Sent>>,
    inbox: Inbox<SimPlatform>,
    received: Option<Result<Summary, String>>,
    near: Node<SimPlatform>,
    far: Node<SimPlatform>,
    sim: Simulation,
}

impl Bench {
    fn new(destination: Destination) -> Self {
        let (sim, config) = (Simulation::new(1), crate::target::config());
        let [a, b] = [(); 2].map(|()| sim.add_card(CardType::ConnectX3));
        sim.connect(&a, &b);
        let mut far = Node::start(b.platform(), &config).unwrap();
        let listener = far.listen(Address::gid(Gid::UNSPECIFIED, copy::DEFAULT_PORT));
        destination.check().unwrap();
        let mut bench = Self {
            senders: Vec::new(),
            sent: Vec::new(),
            inbox: Inbox::new(vec![listener.unwrap()], Options::new(), destination),
            received: None,
            near: Node::start(a.platform(), &config.subnet_manager(true)).unwrap(),
            far,
            sim,
        };
        bench.until(|bench| {
            bench
                .near
                .active_port()
                .and(bench.far.active_port())
                .is_some()
        });
        bench
    }

    fn send(&mut self, path: &Path) {
        let input = Input::open(path).unwrap();
        let (offer, source) = (input.offer.clone(), ReadAhead::new(input).unwrap());
        let to = Address::gid(
            self.far.port(PortNumber::One).unwrap().gid,
            copy::DEFAULT_PORT,
        );
        let sender = Sender::connect(&mut self.near, Options::new(), to, &[], &offer, source);
        self.senders.push(Some(sender.unwrap()));
        self.sent.push(None);
    }

    /// The limit is in real time, since the files' threads know no other.
    fn until(&mut self, mut done: impl FnMut(&Self) -> bool) {
        let start = std::time::Instant::now();
        while !done(self) {
            assert!(start.elapsed().as_secs() < 300, "it hangs");
            let now = self.sim.now();
            let next = self.near.poll(now).min(self.far.poll(now));
            for (sender, sent) in self.senders.iter_mut().zip(&mut self.sent) {
                if let Some(outcome) = sender
                    .as_mut()
                    .and_then(|one| one.poll(&mut self.near).transpose())
                {
                    (*sender, *sent) = (None, Some(outcome));
                }
            }
            if self.received.is_none() {
                let polled = self
                    .inbox
                    .poll(&mut self.far)
                    .map_err(|error| format!("{error:#}"));
                self.received = polled.map(|file| Some(file?.summary)).transpose();
            }
            self.sim.step(next.min(now + STEP));
            std::thread::yield_now();
        }
    }

    fn run_for(&mut self, time: Duration) {
        let end = self.sim.now() + time;
        self.until(|bench| bench.sim.now() >= end);
    }

    /// How the last sender and the receiver end.
    fn finish(&mut self) -> (Sent, Result<Summary, String>) {
        self.until(|bench| bench.received.is_some() && bench.sent.iter().all(Option::is_some));
        (
            self.sent.pop().flatten().unwrap(),
            self.received.clone().unwrap(),
        )
    }

    fn succeed(&mut self, bytes: usize) {
        let (sent, received) = self.finish();
        let summary = received.unwrap();
        assert_eq!((sent.unwrap(), summary.bytes), (summary, bytes as u64));
    }
}

fn folder(dir: &TempDir, replace: bool) -> Destination {
    Destination::new(dir.path(), replace)
}

fn file(dir: &TempDir, name: &str, bytes: &[u8], mode: u32) -> PathBuf {
    let path = dir.path().join(name);
    fs::write(&path, bytes).unwrap();
    fs::set_permissions(&path, PermissionsExt::from_mode(mode)).unwrap();
    path
}

fn fifo(dir: &TempDir, name: &str) -> PathBuf {
    let path = dir.path().join(name);
    rustix::fs::mkfifoat(rustix::fs::CWD, &path, rustix::fs::Mode::RWXU).unwrap();
    path
}

/// A FIFO, and its writer.
fn pipe(dir: &TempDir, name: &str) -> (PathBuf, File) {
    let path = fifo(dir, name);
    let writer = File::options().read(true).write(true).open(&path).unwrap();
    (path, writer)
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o7777
}

#[test]
fn a_disk_that_stalls_for_70_seconds_ends_in_success_at_both_ends() {
    let (dir, bytes) = (tempdir().unwrap(), vec![7; 3 << 20]);
    let out = fifo(&dir, "out");
    let mut bench = Bench::new(Destination::new(&out, false));
    bench.send(&file(&dir, "in", &bytes, 0o644));
    bench.until(|bench| bench.inbox.progress().0 > 0);
    bench.run_for(STALL);
    assert!(bench.inbox.progress().0 < bytes.len() as u64);
    let reader = std::thread::spawn(|| fs::read(out).unwrap());
    bench.succeed(bytes.len());
    assert!(reader.join().unwrap() == bytes);
}

#[test]
fn a_pipe_that_is_silent_for_70_seconds_ends_in_success_at_both_ends() {
    let (from, to) = (tempdir().unwrap(), tempdir().unwrap());
    let (path, mut writer) = pipe(&from, "log");
    let mut bench = Bench::new(folder(&to, false));
    bench.send(&path);
    bench.run_for(STALL);
    writer.write_all(b"at last").unwrap();
    drop(writer);
    bench.succeed(7);
    let copy = to.path().join("log");
    assert_eq!(
        (fs::read(&copy).unwrap(), mode(&copy)),
        (b"at last".into(), 0o600)
    );
}

#[test]
fn silent_senders_do_not_hold_up_a_healthy_one_and_are_told_of_it() {
    for silent in [1, SENDERS] {
        let (from, to) = (tempdir().unwrap(), tempdir().unwrap());
        let mut bench = Bench::new(folder(&to, false));
        let pipes: Vec<_> = (0..silent)
            .map(|index| pipe(&from, &index.to_string()))
            .collect();
        pipes.iter().for_each(|(path, _)| bench.send(path));
        bench.run_for(Duration::from_secs(1));
        bench.send(&file(&from, "healthy", b"abc", 0o644));
        bench.succeed(3);
        for sent in &bench.sent {
            assert!(
                matches!(sent, Some(Err(copy::Error::NotStored(Cause::Taken)))),
                "{sent:?}"
            );
        }
        assert_eq!(fs::read_dir(&to).unwrap().count(), 1);
    }
}

#[test]
fn two_senders_never_mix_their_bytes_in_a_pipe() {
    let dir = tempdir().unwrap();
    let ((out, mut reader), (first, mut writer)) = (pipe(&dir, "out"), pipe(&dir, "first"));
    let mut bench = Bench::new(Destination::new(&out, false));
    bench.send(&first);
    writer.write_all(b"one ").unwrap();
    bench.until(|bench| bench.inbox.progress().0 > 0);
    let mut bytes = [0; 16];
    assert_eq!(reader.read(&mut bytes).unwrap(), 4);
    bench.send(&file(&dir, "second", b"intruder", 0o644));
    bench.until(|bench| bench.sent[1].is_some());
    let second = bench.sent.pop().flatten();
    assert!(
        matches!(second, Some(Err(copy::Error::NotStored(Cause::Taken)))),
        "{second:?}"
    );
    writer.write_all(b"two").unwrap();
    drop(writer);
    bench.succeed(7);
    let len = reader.read(&mut bytes).unwrap();
    assert_eq!(&bytes[..len], b"two");
}

#[test]
fn a_name_in_use_is_replaced_only_by_force_and_never_through_a_link() {
    let (from, to) = (tempdir().unwrap(), tempdir().unwrap());
    let (source, target) = (
        file(&from, "name", b"new", 0o4700),
        file(&from, "target", b"old", 0o644),
    );
    let copy = to.path().join("name");
    symlink(&target, &copy).unwrap();

    let mut bench = Bench::new(folder(&to, false));
    bench.send(&source);
    let (sent, received) = bench.finish();
    assert!(
        matches!(sent, Err(copy::Error::NotStored(Cause::Exists))),
        "{sent:?}"
    );
    assert!(received.unwrap_err().contains("--force"));

    let mut bench = Bench::new(folder(&to, true));
    bench.send(&source);
    bench.succeed(3);
    assert_eq!(
        (fs::read(&copy).unwrap(), mode(&copy)),
        (b"new".into(), 0o700)
    );
    assert_eq!(fs::read(target).unwrap(), b"old");
}

#[test]
fn the_sender_learns_that_the_disk_is_full() {
    let dir = tempdir().unwrap();
    let mut bench = Bench::new(Destination::new(Path::new("/dev/full"), false));
    bench.send(&file(&dir, "in", b"abc", 0o644));
    let (sent, received) = bench.finish();
    assert!(
        matches!(sent, Err(copy::Error::NotStored(Cause::Full))),
        "{sent:?}"
    );
    assert!(received.unwrap_err().contains("No space left"));
}

#[test]
fn a_file_that_is_rewritten_after_it_was_read_fails_at_both_ends() {
    let (from, to) = (tempdir().unwrap(), tempdir().unwrap());
    let source = file(&from, "in", b"before", 0o644);
    let mut bench = Bench::new(folder(&to, false));
    bench.send(&source);
    bench.until(|bench| bench.senders[0].as_ref().unwrap().bytes() > 0);
    File::options()
        .write(true)
        .open(source)
        .unwrap()
        .write_all(b"after!")
        .unwrap();
    let (sent, received) = bench.finish();
    assert!(
        sent.unwrap_err()
            .to_string()
            .contains("changed during the copy")
    );
    assert!(received.unwrap_err().contains("gave up"));
    assert_eq!(fs::read_dir(&to).unwrap().count(), 0);
}
