//! A session's one or two connections, which share a queue set and a protection domain.

use bareverbs::driver::queue::{Qp, SetOptions};
use bareverbs::hal::Bus;
use bareverbs::{
    Access, Closed, ConnectionId, ConnectionState, Node, Options, Pd, Pending, Platform, QueueSet,
};

use crate::Error;
use crate::session::{CAPSULE_LEN, Nexus, Queue};

/// Beyond the I/O: the session's own command, pings, and a send that has yet to be seen to complete.
const SPARE_REQUESTS: u32 = 8;
/// A registration, a send and an invalidation.
const REQUESTS_PER_COMMAND: u32 = 3;

pub(super) struct Queues<P: Platform> {
    pub(super) set: QueueSet<P>,
    /// New, so that no key of an earlier session works in this one.
    pub(super) pd: Pd,
    creation: Option<Pending<()>>,
    connections: [Option<ConnectionId>; 2],
}

fn options(nexus: &Nexus, commands: usize) -> Options {
    let options = nexus.options.connection.clone();
    options
        .send_depth(commands as u32 * REQUESTS_PER_COMMAND + SPARE_REQUESTS)
        .receive_depth(commands as u32 + SPARE_REQUESTS)
        .inline(CAPSULE_LEN as u32)
        .segments(1)
        .access(Access::REMOTE_READ | Access::REMOTE_WRITE)
        .initiator_depth(1)
        .manual_replies(false)
}

impl<P: Platform> Queues<P> {
    pub(super) fn new(node: &mut Node<P>, nexus: &Nexus) -> Result<Self, Error> {
        let size = SetOptions::for_qps(2, &options(nexus, nexus.depth()).queue_pair());
        let device = node.device_mut();
        let (creation, set) = device.create_queue_set(&size)?.into_parts()?;
        Ok(Self {
            set,
            pd: device.create_pd()?,
            creation: Some(creation),
            connections: [None; 2],
        })
    }

    /// Connects a queue for that many I/O `commands`. It can be called again after a refusal.
    pub(super) fn dial(
        &mut self,
        node: &mut Node<P>,
        nexus: &Nexus,
        queue: Queue,
        commands: usize,
        private_data: &[u8],
    ) -> Result<(), Error> {
        // It has ended by now, since the commands that made the keys came after it.
        if let Some(mut creation) = self.creation.take() {
            node.check(&mut creation)?;
        }
        let id = match self.connections[queue as usize] {
            Some(id) => id,
            None => node.open_on(&mut self.set, &options(nexus, commands).pd(&self.pd))?,
        };
        self.connections[queue as usize] = Some(id);
        Ok(node.connect(id, nexus.url.address.into(), private_data)?)
    }

    pub(super) fn qp(&self, queue: Queue) -> Result<Qp, Error> {
        let id = self.connections[queue as usize];
        id.map(|id| id.qp()).ok_or(Error::Closed)
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = ConnectionId> + use<P> {
        self.connections.into_iter().flatten()
    }

    pub(super) fn post_receives(
        &mut self,
        node: &mut Node<P>,
        queue: Queue,
        count: usize,
        len: usize,
    ) -> Result<(), Error> {
        let qp = self.qp(queue)?;
        let len = len.next_multiple_of(node.device().platform().bus().sync_unit());
        for buffer in node.buffer(count * len)?.into_chunks(len)? {
            self.set.receive(qp, 0, buffer)?;
        }
        Ok(())
    }

    /// Whether all connections are up, unless one has ended.
    pub(super) fn are_up(&self, node: &Node<P>) -> Result<bool, (ConnectionId, Closed)> {
        self.ids()
            .try_fold(true, |are_up, id| match state(node, id) {
                ConnectionState::Closed(reason) => Err((id, reason)),
                state => Ok(are_up && state == ConnectionState::Connected),
            })
    }

    /// Why they ended, once the card has stopped serving every one of them.
    pub(super) fn closed(&self, node: &Node<P>) -> Option<Closed> {
        self.ids()
            .try_fold(Closed::Here, |so_far, id| match state(node, id) {
                ConnectionState::Closed(Closed::Here) => Some(so_far),
                ConnectionState::Closed(reason) => Some(reason),
                _ => None,
            })
    }
}

/// A connection that the node no longer knows went with its card.
fn state<P: Platform>(node: &Node<P>, id: ConnectionId) -> ConnectionState {
    let gone = ConnectionState::Closed(Closed::Device(bareverbs::DeviceError::Stale));
    node.connection_state(id).unwrap_or(gone)
}
