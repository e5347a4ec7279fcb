//! The account of every connection's requests, and the checks on what becomes of them.
//!
//! An end of a connection is known by its number. Each method panics if a promise is broken.

mod endings;

use std::collections::VecDeque;

use endings::Life;
pub(super) use endings::{KEEP_ALIVE, Manner};

/// Three packets of the usual MTU, and whole cache lines.
pub(super) const LONGEST: usize = 8704;
/// Less than any packet holds, so that a write takes effect whole or not at all.
pub(super) const WINDOW: usize = 256;

/// What a request does.
pub(super) enum Work {
    /// The next message, of this length.
    Send(usize),
    /// These bytes go to the start of the peer's window.
    Write(Vec<u8>),
    Read,
    /// An atomic that leaves this in the first word of the peer's window.
    Atomic(u64),
    Datagram,
}

struct Request {
    id: u64,
    /// Where its buffer is.
    buffer: usize,
    work: Work,
}

/// How an end has left the run.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Exit {
    /// It was closed, and has had its buffers back.
    Finished,
    /// Its host lost power, just after the completions that had been written were read.
    PowerCut,
    /// It was dropped while the card could still receive.
    Dropped,
}

#[derive(Default)]
struct Account {
    peer: Option<usize>,
    requests: VecDeque<Request>,
    receives: VecDeque<usize>,
    last_id: u64,
    has_failed: bool,
    /// The length of each message that has not arrived yet. The end of a channel has none.
    under_way: VecDeque<Option<usize>>,
    reported_sent: usize,
    arrived: usize,
    /// What the peer's window holds after the requests that have completed, and after each other.
    windows: VecDeque<Vec<u8>>,
    /// Its completion queue may have overrun, and lost the news of a message.
    may_overrun: bool,
    life: Life,
    /// With what its own window held by then.
    exit: Option<(Exit, Vec<u8>)>,
}

impl Account {
    fn sent(&self) -> usize {
        self.arrived + self.under_way.len()
    }

    fn last_window(&self) -> &[u8] {
        &self.windows[self.windows.len() - 1]
    }

    /// Whether all its messages have arrived, and `window` is what its requests make of the peer's.
    fn has_delivered(&self, window: &[u8]) -> bool {
        self.under_way.is_empty() && self.last_window() == window
    }

    fn overwrite(&mut self, bytes: &[u8]) {
        let mut window = self.last_window().to_vec();
        window[..bytes.len()].copy_from_slice(bytes);
        self.windows.push_back(window);
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    accounts: Vec<Account>,
    /// A fault has struck, and may not be over.
    is_disturbed: bool,
}

/// Bytes that follow from `key`.
pub(super) fn pattern(key: usize, len: usize) -> Vec<u8> {
    let period: Vec<_> = (key..key + 251).map(|byte| (byte % 251) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

fn message(sender: usize, number: usize, len: usize) -> Vec<u8> {
    pattern(sender * 7919 + number * 104_729, len)
}

impl Ledger {
    pub(super) fn open(&mut self) -> usize {
        self.accounts.push(Account {
            windows: [vec![0; WINDOW]].into(),
            life: Life::new(self.is_calm()),
            ..Account::default()
        });
        self.accounts.len() - 1
    }

    pub(super) fn meet(&mut self, end: usize, peer: usize) {
        self.accounts[end].peer = Some(peer);
    }

    /// A request that is answered twice leaves an end that its peer never hears of, which has none.
    pub(super) fn peer(&self, end: usize) -> Option<usize> {
        let peer = self.accounts[end].peer;
        peer.filter(|&peer| self.accounts[peer].peer == Some(end))
    }

    pub(super) fn next_id(&self, end: usize) -> u64 {
        self.accounts[end].last_id + 1
    }

    pub(super) fn next_message(&self, end: usize, len: usize) -> Vec<u8> {
        message(end, self.accounts[end].sent(), len)
    }

    /// What the next atomic will find.
    pub(super) fn next_word(&self, end: usize) -> u64 {
        u64::from_ne_bytes(*self.accounts[end].last_window().first_chunk().unwrap())
    }

    fn still_open(&mut self, end: usize) -> &mut Account {
        let account = &mut self.accounts[end];
        let is_closed = account.life.is_closed();
        assert!(!is_closed, "end {end} took a request after its end");
        account
    }

    pub(super) fn posted(&mut self, end: usize, buffer: usize, work: Work) {
        let account = self.still_open(end);
        match &work {
            Work::Send(len) => account.under_way.push_back(Some(*len)),
            Work::Write(bytes) => account.overwrite(bytes),
            Work::Atomic(word) => account.overwrite(&word.to_ne_bytes()),
            Work::Read | Work::Datagram => {}
        }
        account.last_id += 1;
        let id = account.last_id;
        account.requests.push_back(Request { id, buffer, work });
    }

    /// A channel has taken a message, or with no length its end.
    pub(super) fn sent(&mut self, end: usize, len: Option<usize>) {
        self.still_open(end).under_way.push_back(len);
    }

    /// A channel says that all it has taken has arrived.
    pub(super) fn flushed(&mut self, end: usize) {
        self.accounts[end].reported_sent = self.accounts[end].sent();
    }

    pub(super) fn posted_receive(&mut self, end: usize, buffer: usize) {
        self.accounts[end].receives.push_back(buffer);
    }

    pub(super) fn completed(&mut self, end: usize, id: u64, succeeded: bool, buffer: &[u8]) {
        let must_succeed = self.must_deliver(end);
        let account = &mut self.accounts[end];
        let Some(request) = account.requests.pop_front_if(|first| first.id == id) else {
            panic!("request {id} of end {end} completed twice or out of turn");
        };
        assert!(
            request.buffer == buffer.as_ptr().addr(),
            "request {id} of end {end} gave another buffer back"
        );
        assert!(
            succeeded || !must_succeed,
            "request {id} of end {end} failed with no fault"
        );
        account.has_failed |= !succeeded;
        match request.work {
            _ if !succeeded => {}
            _ if account.has_failed => panic!("request {id} of end {end} overtook a failure"),
            Work::Send(_) => account.reported_sent += 1,
            Work::Write(_) => drop(account.windows.pop_front()),
            Work::Read => assert!(
                buffer == account.windows[0],
                "request {id} of end {end} read the wrong bytes"
            ),
            Work::Atomic(_) => assert!(
                buffer == &account.windows.pop_front().unwrap()[..size_of::<u64>()],
                "atomic {id} of end {end} found the wrong word"
            ),
            Work::Datagram => {}
        }
    }

    /// A receive of the end's own has completed.
    pub(super) fn returned(&mut self, end: usize, buffer: &[u8]) {
        assert!(
            self.accounts[end].receives.pop_front() == Some(buffer.as_ptr().addr()),
            "a receive of end {end} completed twice, or gave another buffer back"
        );
    }

    /// An endpoint passes over a receive whose datagram was too long, and uses it again later.
    pub(super) fn pass_over_receives(&mut self, end: usize, until: &[u8]) {
        let receives = &mut self.accounts[end].receives;
        if let Some(place) = receives
            .iter()
            .position(|&one| one == until.as_ptr().addr())
        {
            receives.rotate_left(place);
        }
    }

    pub(super) fn expect_overrun(&mut self, end: usize) {
        self.accounts[end].may_overrun = true;
    }

    /// `end` has got a message, or with no bytes the end of its channel.
    pub(super) fn arrived(&mut self, end: usize, bytes: Option<&[u8]>) {
        let Some(sender) = self.peer(end) else {
            panic!("end {end} got a message from a stranger");
        };
        let account = &mut self.accounts[sender];
        let number = account.arrived;
        let expected = account.under_way.pop_front();
        let expected = expected.map(|len| len.map(|len| message(sender, number, len)));
        assert!(
            expected.is_some_and(|expected| expected.as_deref() == bytes),
            "message {number} of end {sender} arrived damaged, twice or out of turn"
        );
        account.arrived += 1;
    }

    pub(super) fn has_requests(&self, end: usize) -> bool {
        !self.accounts[end].requests.is_empty()
    }

    /// Whether it has ended, and every request and receive has completed.
    pub(super) fn is_finished(&self, end: usize) -> bool {
        let account = &self.accounts[end];
        account.life.is_closed() && account.requests.is_empty() && account.receives.is_empty()
    }

    pub(super) fn describe(&self, end: usize) -> String {
        let account = &self.accounts[end];
        let (requests, receives) = (account.requests.len(), account.receives.len());
        format!("end {end} awaits {requests} requests and {receives} receives")
    }

    pub(super) fn leave(&mut self, end: usize, exit: Exit, window: Vec<u8>) {
        if exit == Exit::Finished {
            self.check_delivery_to(end, &window);
        }
        self.accounts[end].exit = Some((exit, window));
    }

    /// Compares what senders were told with what their peers found.
    pub(super) fn settle(&self) {
        for (end, account) in self.accounts.iter().enumerate() {
            assert!(
                !account.life.hides_loss(),
                "end {end} lost messages, and its program was not told"
            );
            let peer = self.peer(end).map(|peer| &self.accounts[peer]);
            let found = peer.and_then(|peer| peer.exit.as_ref());
            if matches!(found, Some((Exit::Dropped, _))) || peer.is_some_and(|one| one.may_overrun)
            {
                continue;
            }
            let (reported, arrived) = (account.reported_sent, account.arrived);
            assert!(
                arrived >= reported,
                "end {end} was told of {reported} deliveries, and {arrived} arrived"
            );
            let Some((_, window)) = found else {
                continue;
            };
            assert!(
                account.windows.contains(window),
                "a write of end {end} was lost or damaged"
            );
            assert!(
                account.has_delivered(window) || !account.life.claims_delivery(),
                "end {end} ended as if all had arrived, and not all had"
            );
        }
    }
}
