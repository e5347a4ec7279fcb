//! One end of a connection: its random requests, and the account of what became of them.

use std::collections::{BTreeMap, VecDeque};

use bareverbs::{
    Access, Buffer, Completion, Connection, Error, Exposed, Node, Options, Refused, RemoteSlice,
    Request, Stage,
};
use bareverbs_sim::SimPlatform;

use super::{Dice, Tally};

const DEPTH: usize = 4;
/// Three packets of the usual MTU.
const LONGEST: usize = 9000;
const WINDOW: usize = 512;

/// What has been sent in one direction of one connection.
#[derive(Default)]
struct Flow {
    reported_delivered: u64,
    received: u64,
    /// The receiver lost power, and with it what it had not read.
    excused: bool,
}

/// Flows by their sender's number.
#[derive(Default)]
pub(super) struct Ledger {
    flows: BTreeMap<u64, Flow>,
    pub(super) tally: Tally,
}

impl Ledger {
    pub(super) fn settle(self) -> Tally {
        for (sender, flow) in self.flows {
            let Flow {
                reported_delivered,
                received,
                excused,
            } = flow;
            assert!(
                excused || received >= reported_delivered,
                "end {sender} was told of {reported_delivered} deliveries, and {received} arrived"
            );
        }
        self.tally
    }

    fn flow(&mut self, sender: u64) -> &mut Flow {
        self.flows.entry(sender).or_default()
    }
}

/// Its length and bytes follow from who sends it and when.
fn message(sender: u64, number: u64) -> Vec<u8> {
    let key = (sender * 7919 + number * 104_729) as usize;
    let len = (key % LONGEST) >> (key % 11);
    (key..key + len).map(|byte| (byte % 251) as u8).collect()
}

enum Work {
    Send,
    Write,
    Read(Vec<u8>),
}

pub(super) struct End {
    pub(super) connection: Connection<SimPlatform>,
    number: u64,
    window: Exposed<SimPlatform>,
    /// The peer's number and window, and what that holds once all our writes are done.
    peer: Option<(u64, RemoteSlice, Vec<u8>)>,
    spare: Vec<Buffer>,
    sent: u64,
    /// The IDs of the outstanding requests are the last that were given out.
    requests: VecDeque<Work>,
    last_id: u64,
    receives: usize,
    pub(super) is_closed: bool,
}

impl End {
    pub(super) fn open(node: &mut Node<SimPlatform>, ledger: &mut Ledger) -> Result<Self, Error> {
        let mut connection = node.open(
            &Options::new()
                .send_depth(DEPTH as u32)
                .receive_depth(DEPTH as u32),
        )?;
        let mut spare = (0..2 * DEPTH)
            .map(|_| node.buffer(LONGEST))
            .collect::<Result<Vec<_>, _>>()?;
        spare
            .drain(DEPTH..)
            .try_for_each(|buffer| connection.receive(buffer))?;
        let (memory, access) = (
            node.buffer(WINDOW)?,
            Access::REMOTE_READ | Access::REMOTE_WRITE,
        );
        // If the card refuses, the peer's first access ends the connection.
        let (_, window) = node
            .device_mut()
            .expose(connection.pd(), memory, access)?
            .into_parts()?;
        let number = ledger.flows.len() as u64;
        ledger.flow(number);
        Ok(Self {
            connection,
            number,
            window,
            peer: None,
            spare,
            sent: 0,
            requests: VecDeque::new(),
            last_id: 0,
            receives: DEPTH,
            is_closed: false,
        })
    }

    pub(super) fn greeting(&self) -> Vec<u8> {
        [
            &self.number.to_le_bytes()[..],
            &self.window.remote().to_bytes(),
        ]
        .concat()
    }

    pub(super) fn meet(&mut self, node: &Node<SimPlatform>) {
        if let (None, Some((number, window))) = (
            &self.peer,
            node.private_data(&self.connection, Stage::Opening)
                .split_first_chunk(),
        ) {
            self.peer = Some((
                u64::from_le_bytes(*number),
                RemoteSlice::from_bytes(window).unwrap(),
                vec![0; WINDOW],
            ));
        }
    }

    pub(super) fn post(&mut self, dice: &mut Dice) -> Option<()> {
        let (_, remote, contents) = self.peer.as_mut()?;
        let (mut buffer, id) = (self.spare.pop()?, self.last_id + 1);
        let (work, posted) = match dice.below(4) {
            0 => (
                Work::Read(contents.clone()),
                self.connection.post(Request::read(buffer, *remote).id(id)),
            ),
            1 => {
                let bytes = vec![id as u8; 1 + dice.below(WINDOW)];
                buffer.set(&bytes).unwrap();
                let posted = self
                    .connection
                    .post(Request::write(buffer, *remote).fence().id(id));
                (
                    Work::Write,
                    posted.map(|()| contents[..bytes.len()].copy_from_slice(&bytes)),
                )
            }
            _ => {
                buffer.set(&message(self.number, self.sent)).unwrap();
                (
                    Work::Send,
                    self.connection
                        .post(Request::send(buffer).id(id))
                        .map(|()| self.sent += 1),
                )
            }
        };
        match posted {
            Ok(()) => {
                self.last_id = id;
                self.requests.push_back(work);
            }
            Err(Refused { value, .. }) => self.spare.push(value),
        }
        Some(())
    }

    /// Says whether a message has arrived.
    pub(super) fn poll(&mut self, ledger: &mut Ledger) -> bool {
        let mut heard = false;
        while let Some(completion) = self.connection.poll() {
            let succeeded = completion.status().is_ok();
            ledger.tally.completions += 1;
            ledger.tally.failures += u64::from(!succeeded);
            if completion.is_receive() {
                heard |= succeeded;
                self.receive(completion, ledger);
            } else {
                self.complete(completion, ledger);
            }
        }
        heard
    }

    fn receive(&mut self, completion: Completion, ledger: &mut Ledger) {
        let (status, buffer) = (
            completion.status(),
            completion.into_buffer().expect("a receive kept its buffer"),
        );
        if status.is_ok() {
            let sender = self.peer.as_ref().expect("a message came from nobody").0;
            let flow = ledger.flow(sender);
            assert!(
                *buffer == message(sender, flow.received),
                "a message is wrong or out of turn"
            );
            flow.received += 1;
        }
        if status.is_err() || self.connection.receive(buffer).is_err() {
            self.receives = self
                .receives
                .checked_sub(1)
                .expect("a receive completed twice");
        }
    }

    fn complete(&mut self, completion: Completion, ledger: &mut Ledger) {
        let work = self
            .requests
            .pop_front()
            .expect("a request completed twice");
        assert_eq!(
            completion.id(),
            self.last_id - self.requests.len() as u64,
            "a request completed out of turn"
        );
        let (status, buffer) = (
            completion.status(),
            completion.into_buffer().expect("a request kept its buffer"),
        );
        match (status, work) {
            (Ok(()), Work::Send) => ledger.flow(self.number).reported_delivered += 1,
            (Ok(()), Work::Read(contents)) => assert!(*buffer == contents, "a read is wrong"),
            _ => {}
        }
        self.spare.push(buffer);
    }

    pub(super) fn is_drained(&self) -> bool {
        self.receives == 0 && self.requests.is_empty()
    }

    /// The program goes without reading what has arrived.
    pub(super) fn abandon(self, ledger: &mut Ledger) {
        if let Some((sender, ..)) = self.peer {
            ledger.flow(sender).excused = true;
        }
    }
}
