//! Random sends, writes, reads and atomics on a reliable connection.

use bareverbs::driver::queue::operation::Operation;
use bareverbs::driver::queue::{Posted, Safe};
use bareverbs::{
    Access, Buffer, Completion, Connection, ConnectionId, Error, Exposed, Node, Options, Platform,
    QueueSet, Refused, RemoteSlice, Request, Stage,
};

use super::pool::Pool;
use super::spare::{Spare, unpack};
use crate::soak::ledger::{LONGEST, WINDOW, Work};
use crate::soak::{Feature, Scene};

pub(in crate::soak) const DEPTH: usize = 4;

pub(in crate::soak) struct Verbs<P: Platform> {
    pub(super) id: ConnectionId,
    pub(in crate::soak) number: usize,
    /// None if its queues are in the pool.
    pub(in crate::soak) connection: Option<Connection<P>>,
    pub(super) window: Exposed<P>,
    peer_window: Option<RemoteSlice>,
    pub(in crate::soak) spare: Vec<Spare>,
}

impl<P: Platform> Verbs<P> {
    pub(super) fn open(
        node: &mut Node<P>,
        (number, options): (usize, Options),
        pool: Option<&mut Pool<P>>,
        scene: &mut Scene,
    ) -> Result<Self, Error> {
        let options = options.send_depth(DEPTH as u32);
        let (id, connection, receives) = match pool {
            Some(pool) => (pool.admit(node, number, options)?, None, 0),
            None => {
                // With few receives the peer has to wait and send again.
                let receives = 1 + scene.dice.below(DEPTH);
                let connection = node.open(&options.receive_depth(receives as u32))?;
                (connection.id(), Some(connection), receives)
            }
        };
        let block = node.buffer((DEPTH + receives) * LONGEST)?;
        let mut buffers = block.into_chunks(LONGEST)?;
        let (pd, memory) = (node.pd(id)?.clone(), node.buffer(WINDOW)?);
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        // If the card refuses, the peer's first access ends the connection.
        let exposed = node.device_mut().expose(&pd, memory, access)?;
        let mut verbs = Self {
            id,
            number,
            connection,
            window: exposed.into_parts()?.1,
            peer_window: None,
            spare: buffers.by_ref().take(DEPTH).map(Spare::new).collect(),
        };
        buffers.for_each(|buffer| verbs.post_receive(buffer, scene));
        Ok(verbs)
    }

    pub(super) fn greeting(&self) -> Vec<u8> {
        let number = self.number.to_le_bytes();
        [&number[..], &self.window.remote().to_bytes()].concat()
    }

    pub(super) fn meet(&mut self, node: &Node<P>, scene: &mut Scene) {
        if self.peer_window.is_none()
            && let greeting = node.private_data(self.id, Stage::Opening)
            && let Some((&peer, window)) = greeting.split_first_chunk()
        {
            scene.ledger.meet(self.number, usize::from_le_bytes(peer));
            self.peer_window = Some(RemoteSlice::from_bytes(window).unwrap());
        }
    }

    fn post_receive(&mut self, mut buffer: Buffer, scene: &mut Scene) {
        buffer.reset_len();
        let address = buffer.as_ptr().addr();
        match self.connection.as_mut().unwrap().receive(buffer) {
            Ok(()) => scene.ledger.posted_receive(self.number, address),
            Err(Refused { value, .. }) => self.spare.push(Spare::new(value)),
        }
    }

    /// Posts up to `count` requests, each a send of `len` bytes if that is given. Only the last is
    /// sure to be signalled.
    pub(in crate::soak) fn post(
        &mut self,
        (count, len): (usize, Option<usize>),
        pool: Option<&mut Pool<P>>,
        scene: &mut Scene,
    ) {
        let Some(remote) = self.peer_window else {
            return;
        };
        let queues = match &mut self.connection {
            Some(connection) => connection.queues(),
            None => &mut pool.unwrap().queues,
        };
        for following in (0..count.min(self.spare.len())).rev() {
            let buffer = self.spare.remove(0).take();
            let address = buffer.as_ptr().addr();
            let poster = Poster {
                queues,
                id: self.id,
                number: self.number,
                is_signalled: following == 0 || scene.dice.one_in(2),
            };
            let (posted, work) = match len {
                Some(len) => poster.send(buffer, len, scene),
                None => poster.anything(buffer, remote, scene),
            };
            match posted {
                Ok(()) => scene.ledger.posted(self.number, address, work),
                Err(Refused { value, .. }) => self.spare.push(Spare::new(value)),
            }
        }
    }

    /// Says whether a message has arrived.
    pub(super) fn poll(&mut self, scene: &mut Scene) -> bool {
        let mut heard = false;
        while let Some(completion) = self.connection.as_mut().and_then(Connection::poll) {
            heard |= completion.is_receive() && completion.status().is_ok();
            self.complete(completion, scene);
        }
        heard
    }

    pub(in crate::soak) fn complete(&mut self, completion: Completion, scene: &mut Scene) {
        let number = self.number;
        if !completion.is_receive() {
            return (self.spare).push(Spare::from_request(number, completion, scene));
        }
        let (buffer, succeeded) = unpack(number, completion, scene);
        scene.ledger.returned(number, &buffer);
        if succeeded {
            scene.ledger.arrived(number, Some(&buffer));
            self.post_receive(buffer, scene);
        } else {
            self.spare.push(Spare::new(buffer));
        }
    }
}

/// Posts one request, and says what it does.
struct Poster<'a, P: Platform> {
    queues: &'a mut QueueSet<P>,
    id: ConnectionId,
    number: usize,
    is_signalled: bool,
}

type Attempt = (Posted<Buffer>, Work);

impl<P: Platform> Poster<'_, P> {
    /// Whatever changes the window is fenced, or a read that is served again would see the change.
    fn anything(self, mut buffer: Buffer, remote: RemoteSlice, scene: &mut Scene) -> Attempt {
        let (word, dice) = (scene.ledger.next_word(self.number), &mut scene.dice);
        let operand = dice.below(usize::MAX) as u64;
        let (request, result) = match dice.below(10) {
            0 | 1 => {
                buffer.set_len(WINDOW).unwrap();
                let request = Request::read(buffer, remote);
                return (self.submit(request, scene), Work::Read);
            }
            2 | 3 => {
                let bytes = vec![operand as u8; 1 + dice.below(WINDOW)];
                buffer.set(&bytes).unwrap();
                let request = Request::write(buffer, remote).fence();
                return (self.submit(request, scene), Work::Write(bytes));
            }
            4 => {
                let sum = word.wrapping_add(operand);
                (Request::fetch_add(buffer, remote, operand), sum)
            }
            5 => {
                let (expected, result) = dice.pick(&[(word, operand), (!word, word)]);
                let request = Request::compare_swap(buffer, remote, expected, operand);
                (request, result)
            }
            _ => {
                let len = dice.length(LONGEST);
                return self.send(buffer, len, scene);
            }
        };
        let posted = self.submit(request.fence(), scene);
        scene.journal.note_if(posted.is_ok(), Feature::Atomic);
        (posted, Work::Atomic(result))
    }

    fn send(self, mut buffer: Buffer, len: usize, scene: &Scene) -> Attempt {
        let message = scene.ledger.next_message(self.number, len);
        buffer.set(&message).unwrap();
        (self.submit(Request::send(buffer), scene), Work::Send(len))
    }

    fn submit<O: Operation + Safe>(
        self,
        request: Request<O, Buffer>,
        scene: &Scene,
    ) -> Posted<Buffer> {
        let request = request.id(scene.ledger.next_id(self.number));
        let request = match self.is_signalled {
            true => request,
            false => request.unsignalled(),
        };
        self.queues.post(self.id.qp(), request)
    }
}
