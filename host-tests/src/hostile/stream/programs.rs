//! The victim's programs. Each may fail, but succeeds only if its peer has earned that.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use bareverbs::{Address, Incoming, Instant, Listener, Options, PortNumber};
use bareverbs_apps::{copy, perf, ping};
use bareverbs_sim::SimPlatform;

use super::peer::Step;
use super::{SERVICE, address, channel};

pub(super) type Node = bareverbs::Node<SimPlatform>;

pub(super) const PING_BYTES: usize = 32;
/// The file comes in pieces of this size, so that it takes more of them than there are slots.
const PIECE: usize = 100;
pub(super) const PIECES: usize = 10;

/// A message or a write.
pub(super) struct Frame {
    pub(super) is_write: bool,
    pub(super) immediate: Option<u32>,
    pub(super) bytes: Vec<u8>,
}

/// What the two sides have done so far.
#[derive(Default)]
pub(super) struct Log {
    /// The peer's.
    pub(super) private_data: Vec<u8>,
    pub(super) to_victim: Vec<Frame>,
    pub(super) from_victim: Vec<Frame>,
    /// Those that a channel's program has yet to make.
    pub(super) calls: VecDeque<Step>,
    pub(super) peer_has_left: bool,
    /// When the victim's node wants its next poll.
    pub(super) next_poll: Instant,
}

impl Log {
    /// Whether the peer has sent a message of copy's with these three fields.
    fn has_said(&self, kind: u32, word: u32, count: Option<u64>) -> bool {
        let mut start = [kind, word].map(u32::to_be_bytes).concat();
        start.extend(count.into_iter().flat_map(u64::to_be_bytes));
        let says = |frame: &Frame| !frame.is_write && frame.bytes.starts_with(&start);
        self.to_victim.iter().any(says)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Program {
    ChannelServer,
    ChannelClient,
    CopyReceiver,
    CopySender,
    PingServer,
    PingClient,
    PerfServer,
    PerfClient,
}

pub(super) const PROGRAMS: [Program; 8] = {
    use Program::*;
    [
        ChannelServer,
        ChannelClient,
        CopyReceiver,
        CopySender,
        PingServer,
        PingClient,
        PerfServer,
        PerfClient,
    ]
};

/// Polls the node, and lets the peer have a turn.
pub(super) async fn turn(node: &mut Node, log: &RefCell<Log>) {
    let mut has_waited = false;
    let wait = |_: &mut std::task::Context<'_>| match std::mem::replace(&mut has_waited, true) {
        true => Poll::Ready(()),
        false => Poll::Pending,
    };
    log.borrow_mut().next_poll = node.poll(node.now());
    poll_fn(wait).await;
}

pub(super) async fn request(
    node: &mut Node,
    listener: Listener,
    log: &RefCell<Log>,
) -> Option<Incoming> {
    while !log.borrow().peer_has_left {
        if let Some(request) = node.next_request(listener).unwrap() {
            return Some(request);
        }
        turn(node, log).await;
    }
    None
}

impl Program {
    pub(super) fn is_client(self) -> bool {
        self as u8 % 2 == 1
    }

    pub(super) async fn run(
        self,
        node: &mut Node,
        pings: &mut ping::Server<SimPlatform>,
        peer: Address,
        log: &RefCell<Log>,
    ) -> usize {
        let listener = node.listen(address(node, SERVICE)).unwrap();
        let mut test = perf::Test::new(perf::Kind::WriteBandwidth);
        (test.size, test.iterations, test.timeout) = (64, 2, Duration::from_millis(100));
        let successes = match self {
            Self::ChannelServer => channel::run(node, Ok(listener), log).await,
            Self::ChannelClient => channel::run(node, Err(peer), log).await,
            Self::CopyReceiver => receive_file(node, listener, log).await.unwrap_or(0),
            Self::CopySender => send_file(node, peer, log).await,
            Self::PingServer => answer_pings(node, pings, log).await,
            Self::PingClient => send_pings(node, peer, log).await,
            Self::PerfServer => perf::serve(node, &Options::new(), &[listener], &test)
                .await
                .iter()
                .count(),
            Self::PerfClient => perf::measure(node, &Options::new(), peer, &test)
                .await
                .iter()
                .count(),
        };
        node.stop_listening(listener).unwrap();
        successes
    }
}

#[derive(Default)]
struct File {
    is_open: bool,
    is_committed: bool,
    len: u64,
}

impl copy::Store for File {
    type Error = Infallible;

    fn begin(&mut self, offer: &copy::Offer) -> Result<(), Infallible> {
        let name = &offer.name;
        assert!(offer.mode.is_none_or(|mode| mode.bits() <= 0o777));
        assert!(!std::mem::replace(&mut self.is_open, true));
        assert!(!name.as_bytes().contains(&b'/') && !matches!(name.as_bytes(), b"" | b"." | b".."));
        assert!(!name.to_string().contains(char::is_control));
        Ok(())
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), Infallible> {
        assert!(self.is_open && !self.is_committed);
        self.len += bytes.len() as u64;
        Ok(())
    }

    fn commit(&mut self) -> Poll<Result<(), Infallible>> {
        assert!(self.is_open && !std::mem::replace(&mut self.is_committed, true));
        Poll::Ready(Ok(()))
    }
}

impl copy::Source for File {
    type Error = Infallible;

    fn read(&mut self, _: &mut [u8]) -> Poll<Result<usize, Infallible>> {
        self.len += 1;
        Poll::Ready(Ok(if self.len <= PIECES as u64 { PIECE } else { 0 }))
    }
}

async fn receive_file(node: &mut Node, listener: Listener, log: &RefCell<Log>) -> Option<usize> {
    const END: u32 = 3;
    let request = request(node, listener, log).await?;
    let mut receiver =
        copy::Receiver::accept(node, Options::new(), &request, File::default()).unwrap();
    let outcome = loop {
        match receiver.poll(node).transpose() {
            Some(outcome) => break outcome,
            None => turn(node, log).await,
        }
    };
    assert_eq!(outcome.is_ok(), receiver.store().is_committed);
    let summary = outcome.ok()?;
    assert_eq!(summary.bytes, receiver.store().len);
    assert!(
        log.borrow()
            .has_said(END, summary.crc32, Some(summary.bytes))
    );
    Some(1)
}

async fn send_file(node: &mut Node, to: Address, log: &RefCell<Log>) -> usize {
    const VERDICT: u32 = 4;
    let (name, file) = (copy::Name::new(b"file").unwrap(), File::default());
    let offer = copy::Offer {
        name,
        size: None,
        mode: None,
    };
    let mut sender = copy::Sender::connect(node, Options::new(), to, b"", &offer, file).unwrap();
    loop {
        match sender.poll(node) {
            Ok(None) => turn(node, log).await,
            Ok(Some(summary)) => {
                assert_eq!(summary.bytes, (PIECES * PIECE) as u64);
                assert!(log.borrow().has_said(VERDICT, 0, None));
                return 1;
            }
            Err(_) => return 0,
        }
    }
}

async fn answer_pings(
    node: &mut Node,
    server: &mut ping::Server<SimPlatform>,
    log: &RefCell<Log>,
) -> usize {
    loop {
        if let Some(ping::Event::Finished { pings, .. }) = server.poll(node) {
            assert!(2 * pings as usize <= log.borrow().to_victim.len());
            return pings as usize;
        }
        turn(node, log).await;
    }
}

async fn send_pings(node: &mut Node, to: Address, log: &RefCell<Log>) -> usize {
    let mut client = ping::Client::connect(node, PortNumber::One, to, PING_BYTES).unwrap();
    let mut pongs = 0;
    while let Ok(pong) = client.poll(node) {
        pongs += pong.iter().count();
        assert!(
            pongs
                <= log
                    .borrow()
                    .to_victim
                    .iter()
                    .filter(|frame| frame.is_write)
                    .count()
        );
        turn(node, log).await;
    }
    pongs
}
