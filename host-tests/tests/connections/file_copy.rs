//! The file copy, against peers that fail or misbehave.

use std::cell::Cell;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use bareverbs::{Access, Closed, ConnectionState, Exposed, Options, RemoteSlice, Request, Stage};
use bareverbs_apps::copy::{
    BadName, Cause, Error, Mode, Name, Offer, Receiver, Sender, Source, Store, Summary,
};
use bareverbs_sim::{Faults, SimPlatform};

use crate::pair::{Connection, Pair, filled, pattern};

type Outcome = Result<Summary, Error<&'static str>>;
type SimSender = Sender<SimPlatform, Trickle>;
type SimReceiver = Receiver<SimPlatform, Disk>;

const STALL: Duration = Duration::from_secs(70);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Call {
    Read,
    Confirm,
    Write,
    Flush,
    Commit,
}

/// The call that is pending for as long as it is named here.
#[derive(Clone, Default)]
struct Stall(Rc<Cell<Option<Call>>>);

impl Stall {
    fn at(call: Call) -> Self {
        Self(Rc::new(Cell::new(Some(call))))
    }

    fn unless<T>(&self, call: Call, work: impl FnOnce() -> T) -> Poll<Result<T, &'static str>> {
        match self.0.get() == Some(call) {
            true => Poll::Pending,
            false => Poll::Ready(Ok(work())),
        }
    }
}

/// Hands out its bytes in uneven pieces, as a pipe does.
struct Trickle(Vec<u8>, Stall);

impl Source for Trickle {
    type Error = &'static str;

    fn read(&mut self, into: &mut [u8]) -> Poll<Result<usize, Self::Error>> {
        self.1.unless(Call::Read, || {
            let len = into.len().min(self.0.len()).min(self.0.len() % 30_011 + 1);
            into[..len].copy_from_slice(self.0.drain(..len).as_slice());
            len
        })
    }

    fn confirm(&mut self, _: Summary) -> Poll<Result<(), Self::Error>> {
        self.1.unless(Call::Confirm, || ())
    }
}

#[derive(Default)]
struct Disk {
    bytes: Vec<u8>,
    full: bool,
    committed: bool,
    stall: Stall,
}

impl Disk {
    fn stalling(stall: &Stall) -> Self {
        Self {
            stall: stall.clone(),
            ..Self::default()
        }
    }
}

impl Store for Disk {
    type Error = &'static str;

    fn begin(&mut self, _: &Offer) -> Result<(), Self::Error> {
        Ok(())
    }

    fn ready(&mut self) -> Poll<Result<(), Self::Error>> {
        self.stall.unless(Call::Write, || ())
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), Self::Error> {
        self.bytes.extend(bytes);
        if self.full { Err("disk full") } else { Ok(()) }
    }

    fn flush(&mut self) -> Poll<Result<(), Self::Error>> {
        self.stall.unless(Call::Flush, || ())
    }

    fn commit(&mut self) -> Poll<Result<(), Self::Error>> {
        self.stall.unless(Call::Commit, || self.committed = true)
    }

    fn cause(_: &Self::Error) -> Cause {
        Cause::Full
    }
}

fn connect(pair: &mut Pair, mode: Option<u32>, source: Trickle) -> SimSender {
    let (name, to) = (Name::new(b"file").unwrap(), pair.address());
    let offer = Offer {
        name,
        size: None,
        mode: mode.map(Mode::new),
    };
    Sender::connect(&mut pair.client, Options::new(), to, b"", &offer, source).unwrap()
}

fn start(pair: &mut Pair, len: usize, disk: Disk) -> (SimSender, SimReceiver) {
    let sender = connect(pair, Some(0o600), Trickle(pattern(len), disk.stall.clone()));
    let request = pair.until(|pair| pair.server.next_request(pair.listener).unwrap());
    let receiver = Receiver::accept(&mut pair.server, Options::new(), &request, disk);
    (sender, receiver.unwrap())
}

/// Polls both sides for `time`, in which neither may end.
fn linger(pair: &mut Pair, sender: &mut SimSender, receiver: &mut SimReceiver, time: Duration) {
    pair.try_until(time, |pair| {
        assert_eq!(sender.poll(&mut pair.client), Ok(None));
        assert_eq!(receiver.poll(&mut pair.server), Ok(None));
        None::<()>
    });
}

fn finish(
    pair: &mut Pair,
    sender: &mut SimSender,
    receiver: &mut SimReceiver,
) -> (Outcome, Outcome) {
    let (mut sent, mut received) = (None, None);
    pair.until(|pair| {
        sent = sent.or_else(|| sender.poll(&mut pair.client).transpose());
        received = received.or_else(|| receiver.poll(&mut pair.server).transpose());
        sent.zip(received)
    })
}

#[test]
fn a_stall_of_70_seconds_at_any_step_ends_in_success_at_both_ends() {
    for call in [
        Call::Read,
        Call::Confirm,
        Call::Write,
        Call::Flush,
        Call::Commit,
    ] {
        let (mut pair, stall) = (Pair::new(), Stall::at(call));
        let (mut sender, mut receiver) = start(&mut pair, 300_000, Disk::stalling(&stall));
        linger(&mut pair, &mut sender, &mut receiver, STALL);
        stall.0.set(None);
        let (sent, received) = finish(&mut pair, &mut sender, &mut receiver);
        assert_eq!(
            (sent, sent.map(|file| file.bytes)),
            (received, Ok(300_000)),
            "{call:?}"
        );
        assert!(receiver.store().committed && receiver.store().bytes == pattern(300_000));
        assert_eq!(receiver.offer().unwrap().mode, Some(Mode::new(0o600)));
    }
}

#[test]
fn a_sender_that_gives_up_during_a_stall_leaves_no_file_unless_the_commit_has_begun() {
    for (call, is_kept) in [
        (Call::Write, false),
        (Call::Flush, false),
        (Call::Commit, true),
    ] {
        let (mut pair, stall) = (Pair::new(), Stall::at(call));
        let (mut sender, mut receiver) = start(&mut pair, 9, Disk::stalling(&stall));
        linger(
            &mut pair,
            &mut sender,
            &mut receiver,
            Duration::from_secs(2),
        );
        drop(sender);
        pair.run_for(Duration::from_secs(1));
        stall.0.set(None);
        let received = pair.until(|pair| receiver.poll(&mut pair.server).transpose());
        assert_eq!(received.err(), (!is_kept).then_some(Error::Abandoned));
        assert_eq!(receiver.store().committed, is_kept);
    }
}

#[test]
fn a_cable_that_dies_during_a_stall_ends_both_sides_within_30_seconds() {
    let mut pair = Pair::new();
    let (mut sender, mut receiver) = start(&mut pair, 9, Disk::stalling(&Stall::at(Call::Flush)));
    linger(
        &mut pair,
        &mut sender,
        &mut receiver,
        Duration::from_secs(2),
    );
    pair.cable.set_faults(Faults::none().loss(1.0));
    let start = pair.sim.now();
    let (sent, received) = finish(&mut pair, &mut sender, &mut receiver);
    assert!(pair.sim.now().since(start) <= Duration::from_secs(30));
    assert!(sent.is_err() && received.is_err() && !receiver.store().committed);
}

#[test]
fn a_sender_that_never_hears_the_verdict_says_that_it_does_not_know() {
    let mut pair = Pair::new();
    let (mut sender, mut receiver) = start(&mut pair, 9, Disk::stalling(&Stall::at(Call::Commit)));
    linger(
        &mut pair,
        &mut sender,
        &mut receiver,
        Duration::from_secs(2),
    );
    drop(receiver);
    let sent = pair.until(|pair| sender.poll(&mut pair.client).transpose());
    assert_eq!(sent, Err(Error::Unconfirmed(Closed::ByPeer.into())));
}

#[test]
fn a_file_of_unknown_size_crosses_a_bad_cable_and_no_message_finds_the_peer_unprepared() {
    let mut pair = Pair::new();
    pair.cable.set_faults(
        Faults::none()
            .loss(0.02)
            .duplication(0.02)
            .reordering(0.02)
            .corruption(0.02),
    );
    let (mut sender, mut receiver) = start(&mut pair, 600_000, Disk::default());
    let (sent, received) = finish(&mut pair, &mut sender, &mut receiver);
    assert_eq!(
        (sent, sent.map(|summary| summary.bytes)),
        (received, Ok(600_000))
    );
    assert!(receiver.store().committed && receiver.store().bytes == pattern(600_000));
    assert_eq!(
        [&pair.client_card, &pair.server_card].map(|card| card.counters().rnr_naks_sent),
        [0; 2]
    );
    drop((sender, receiver));
    pair.finish();
}

#[test]
fn a_short_piece_is_sent_before_the_source_is_asked_for_more() {
    let mut pair = Pair::new();
    let (mut sender, mut receiver) = start(&mut pair, 600_000, Disk::default());
    let piece = Trickle(pattern(600_000), Stall::default()).read(&mut vec![0; 600_000]);
    pair.until_true(|pair| {
        assert_eq!(receiver.poll(&mut pair.server), Ok(None));
        assert_eq!(sender.poll(&mut pair.client), Ok(None));
        sender.bytes() > 0
    });
    assert_eq!(Poll::Ready(Ok(sender.bytes() as usize)), piece);
}

#[test]
fn both_sides_learn_that_the_store_failed() {
    let mut pair = Pair::new();
    let (mut sender, mut receiver) = start(
        &mut pair,
        600_000,
        Disk {
            full: true,
            ..Disk::default()
        },
    );
    let outcomes = finish(&mut pair, &mut sender, &mut receiver);
    assert_eq!(
        outcomes,
        (
            Err(Error::NotStored(Cause::Full)),
            Err(Error::File("disk full"))
        )
    );
    assert!(!receiver.store().committed);
}

#[test]
fn a_pulled_cable_ends_both_sides_with_nothing_committed() {
    let mut pair = Pair::new();
    let (mut sender, mut receiver) = start(&mut pair, 600_000, Disk::default());
    pair.until_true(|pair| {
        assert_eq!(
            (
                sender.poll(&mut pair.client),
                receiver.poll(&mut pair.server)
            ),
            (Ok(None), Ok(None))
        );
        receiver.bytes() > 0
    });
    pair.cable.unplug();
    let (sent, received) = finish(&mut pair, &mut sender, &mut receiver);
    assert!(sent.is_err() && received.is_err() && !receiver.store().committed);
}

fn message(kind: u32, word: u32, count: u64, rest: &[u8]) -> Vec<u8> {
    [
        &kind.to_be_bytes()[..],
        &word.to_be_bytes(),
        &count.to_be_bytes(),
        rest,
    ]
    .concat()
}

/// A receiver whose peer, played by the test, has sent `offer`.
fn offered(pair: &mut Pair, offer: &[u8]) -> (SimReceiver, Connection, RemoteSlice) {
    let mut peer = pair.client.open(&Options::new()).unwrap();
    for _ in 0..4 {
        peer.receive(pair.client.buffer(64).unwrap()).unwrap();
    }
    let request = pair.request(&peer, b"");
    let receiver = Receiver::accept(&mut pair.server, Options::new(), &request, Disk::default());
    pair.until_true(|pair| pair.client.connection_state(&peer) == Ok(ConnectionState::Connected));
    let (version, window) = pair.client.private_data(&peer, Stage::Opening).split_at(8);
    assert_eq!(version, b"bvcp\0\0\0\x01");
    let window = RemoteSlice::from_bytes(window).unwrap();
    peer.send(filled(&mut pair.client, offer)).unwrap();
    (receiver.unwrap(), peer, window)
}

/// The messages that have come to a peer played by the test.
fn heard(peer: &mut Connection) -> Vec<Vec<u8>> {
    let receives = std::iter::from_fn(|| peer.poll()).filter(|one| one.is_receive());
    receives
        .filter(|one| one.status().is_ok())
        .map(|one| one.buffer().unwrap().to_vec())
        .collect()
}

/// What release 0.1.0 sends for a file that holds `123456789`.
mod released {
    pub(super) const OFFER: &[u8] = b"\0\0\0\x01\0\0\0\0\0\0\0\0\0\0\0\x09file";
    pub(super) const FREED: &[u8] = b"\0\0\0\x02\0\0\0\0\0\0\0\0\0\0\0\x01";
    pub(super) const END: &[u8] = b"\0\0\0\x03\xcb\xf4\x39\x26\0\0\0\0\0\0\0\x09";
    pub(super) const STORED: &[u8] = b"\0\0\0\x04\0\0\0\0\0\0\0\0\0\0\0\0";
}

#[test]
fn a_released_sender_is_answered_with_the_released_bytes() {
    let mut pair = Pair::new();
    let (mut receiver, mut peer, window) = offered(&mut pair, released::OFFER);
    assert_eq!(window.len, 1 << 20);
    peer.post(Request::write(b"123456789", window).immediate(9))
        .unwrap();
    peer.send(released::END).unwrap();
    pair.until(|pair| receiver.poll(&mut pair.server).unwrap());
    assert_eq!(heard(&mut peer), [released::FREED, released::STORED]);
    assert_eq!(receiver.offer().unwrap().mode, None);
    assert!(receiver.store().committed && receiver.store().bytes == b"123456789");
}

/// Accepts the next request as release 0.1.0 does.
fn released_receiver(pair: &mut Pair) -> (Connection, Exposed<SimPlatform>) {
    let request = pair.until(|pair| pair.server.next_request(pair.listener).unwrap());
    let mut peer = pair
        .server
        .open(&Options::new().access(Access::REMOTE_WRITE))
        .unwrap();
    for _ in 0..10 {
        peer.receive(pair.server.buffer(512).unwrap()).unwrap();
    }
    let window = pair.expose(peer.pd(), &vec![0; 1 << 20], Access::REMOTE_WRITE);
    let welcome = [&b"bvcp\0\0\0\x01"[..], &window.remote().to_bytes()].concat();
    pair.server.accept(&request, &peer, &welcome).unwrap();
    (peer, window)
}

fn next_receive(
    pair: &mut Pair,
    sender: &mut SimSender,
    peer: &mut Connection,
) -> bareverbs::Completion {
    pair.until(|pair| {
        assert_eq!(sender.poll(&mut pair.client), Ok(None));
        peer.poll().filter(|one| one.is_receive())
    })
}

#[test]
fn a_released_receiver_gets_the_released_bytes_but_for_a_word_that_it_ignores() {
    let mut pair = Pair::new();
    let mut sender = connect(
        &mut pair,
        Some(0o644),
        Trickle(b"123456789".into(), Stall::default()),
    );
    let (mut peer, window) = released_receiver(&mut pair);
    let offer = next_receive(&mut pair, &mut sender, &mut peer);
    assert_eq!(
        **offer.buffer().unwrap(),
        message(1, 0x8000_0000 | 0o644, u64::MAX, b"file")
    );
    assert_eq!(
        next_receive(&mut pair, &mut sender, &mut peer).immediate(),
        Some(9)
    );
    let mut chunk = [0; 9];
    window.read(0, &mut chunk).unwrap();
    assert_eq!(&chunk, b"123456789");
    peer.send(released::FREED).unwrap();
    assert_eq!(
        **next_receive(&mut pair, &mut sender, &mut peer)
            .buffer()
            .unwrap(),
        *released::END
    );
    peer.send(released::STORED).unwrap();
    assert_eq!(
        pair.until(|pair| sender.poll(&mut pair.client).unwrap())
            .bytes,
        9
    );
}

#[test]
fn a_released_receiver_never_meets_a_minute_of_silence() {
    let mut pair = Pair::new();
    let mut sender = connect(&mut pair, None, Trickle(Vec::new(), Stall::at(Call::Read)));
    let (mut peer, _window) = released_receiver(&mut pair);
    next_receive(&mut pair, &mut sender, &mut peer);
    for chunks in 1..=2 {
        let start = pair.sim.now();
        assert_eq!(
            next_receive(&mut pair, &mut sender, &mut peer).immediate(),
            Some(0)
        );
        assert!(pair.sim.now().since(start) < Duration::from_secs(60));
        peer.send(&message(2, 0, chunks, b"")[..]).unwrap();
    }
}

#[test]
fn a_released_receiver_gets_nothing_of_a_private_file() {
    let mut pair = Pair::new();
    let mut sender = connect(
        &mut pair,
        Some(0o640),
        Trickle(pattern(9), Stall::default()),
    );
    let _receiver = released_receiver(&mut pair);
    let sent = pair.until(|pair| sender.poll(&mut pair.client).transpose());
    assert_eq!((sent, sender.bytes()), (Err(Error::WouldExpose), 0));
}

#[test]
fn no_set_id_bit_is_taken_from_a_peer() {
    let mut pair = Pair::new();
    let (mut receiver, _peer, _) = offered(&mut pair, &message(1, u32::MAX, 0, b"file"));
    let mode = pair.until(|pair| {
        assert_eq!(receiver.poll(&mut pair.server), Ok(None));
        receiver.offer()?.mode
    });
    assert_eq!(mode.bits(), 0o777);
}

/// How a receiver ends whose peer offers `name`, then does `misdeed` with the window.
fn receive_from(name: &[u8], misdeed: impl FnOnce(&mut Connection, RemoteSlice)) -> Outcome {
    let mut pair = Pair::new();
    let (mut receiver, mut peer, window) = offered(&mut pair, &message(1, 0, 3, name));
    misdeed(&mut peer, window);
    let outcome = pair.until(|pair| receiver.poll(&mut pair.server).transpose());
    assert!(!receiver.store().committed);
    outcome
}

#[test]
fn a_receiver_keeps_nothing_from_a_sender_that_misbehaves() {
    assert_eq!(
        receive_from(b"../up", |_, _| {}),
        Err(Error::Name(BadName::Separator))
    );
    let oversized = receive_from(b"file", |peer, window| {
        peer.post(Request::write(b"abc", window).immediate(u32::MAX))
            .unwrap()
    });
    assert_eq!(oversized, Err(Error::Protocol));
    let wrong_checksum = receive_from(b"file", |peer, window| {
        peer.post(Request::write(b"abc", window).immediate(3))
            .unwrap();
        peer.send(&message(3, 0x1234, 3, b"")[..]).unwrap();
    });
    assert_eq!(wrong_checksum, Err(Error::Differs));
    let trespass = receive_from(b"file", |peer, window| {
        peer.write(
            b"abc",
            RemoteSlice {
                address: window.address - 1,
                ..window
            },
        )
        .unwrap()
    });
    assert_eq!(trespass, Err(Error::Stack(Closed::AccessViolation.into())));
}

#[test]
fn a_sender_gives_nothing_to_a_listener_of_another_kind() {
    let mut pair = Pair::new();
    let mut sender = connect(&mut pair, None, Trickle(pattern(9), Stall::default()));
    let request = pair.until(|pair| pair.server.next_request(pair.listener).unwrap());
    let stranger = pair.server.open(&Options::new()).unwrap();
    pair.server.accept(&request, &stranger, b"hello").unwrap();
    assert_eq!(
        pair.until(|pair| sender.poll(&mut pair.client).transpose()),
        Err(Error::Protocol)
    );
    assert_eq!(sender.bytes(), 0);
}
