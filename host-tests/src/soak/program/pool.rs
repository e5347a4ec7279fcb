//! One queue set with one shared receive queue, for several connections.

use std::task::Poll;

use bareverbs::driver::queue::{SetOptions, Srq, SrqOptions};
use bareverbs::{
    Buffer, Completion, ConnectionId, Error, Node, Options, Pending, Platform, QueueSet, Refused,
};

use super::closing::allow_stale;
use super::end::{End, Traffic};
use super::spare::{Spare, unpack};
use super::verbs::DEPTH;
use crate::soak::ledger::{LONGEST, Ledger};
use crate::soak::rack::CONNECTIONS;
use crate::soak::{Bite, Feature, Scene};

struct Member {
    id: ConnectionId,
    number: usize,
    is_released: bool,
}

pub(in crate::soak) struct Pool<P: Platform> {
    pub(in crate::soak) queues: QueueSet<P>,
    srq: Srq,
    /// The creation of the set and of the queue.
    commands: Vec<Pending<()>>,
    /// Every connection that it has had, since completions can follow a release.
    members: Vec<Member>,
    /// Where each posted receive's buffer is, oldest first.
    pub(in crate::soak) posted: Vec<usize>,
    /// How many of the oldest must be seen to complete.
    audited: usize,
    /// Buffers that it has no more use for.
    pub(super) spare: Vec<Spare>,
    is_destroyed: bool,
}

impl<P: Platform> Pool<P> {
    pub(super) fn open(node: &mut Node<P>, scene: &mut Scene) -> Result<Self, Error> {
        let (device, depth) = (node.device_mut(), DEPTH as u32);
        let each = Options::new().send_depth(depth).receive_depth(depth);
        let sizes = SetOptions::for_qps(2 * CONNECTIONS, &each.queue_pair()).srqs(1);
        let (set_made, mut queues) = device.create_queue_set(&sizes)?.into_parts()?;
        let (pd, receives) = (device.create_pd()?, 1 + scene.dice.below(DEPTH));
        let srq = device.create_srq(&mut queues, &pd, &SrqOptions::new(receives as u32))?;
        let (srq_made, srq) = srq.into_parts()?;
        let mut pool = Self {
            queues,
            srq,
            commands: vec![set_made, srq_made],
            members: Vec::new(),
            posted: Vec::new(),
            audited: 0,
            spare: Vec::new(),
            is_destroyed: false,
        };
        let buffers = node.buffer(receives * LONGEST)?.into_chunks(LONGEST)?;
        buffers.for_each(|buffer| pool.post_receive(buffer));
        Ok(pool)
    }

    pub(super) fn is_usable(&self) -> bool {
        !self.is_destroyed && !self.posted.is_empty()
    }

    /// Opens a connection, which lasts for as long as an end has its ID.
    pub(super) fn admit(
        &mut self,
        node: &mut Node<P>,
        number: usize,
        options: Options,
    ) -> Result<ConnectionId, Error> {
        let id = node.open_on(&mut self.queues, &options.srq(self.srq))?;
        self.members.push(Member {
            id,
            number,
            is_released: false,
        });
        Ok(id)
    }

    /// Releases the connections that are not in `ends`. Fails if the card did not make the pool.
    pub(super) fn tend(&mut self, node: &mut Node<P>, ends: &[End<P>]) -> Result<(), Error> {
        for member in self.members.iter_mut().filter(|one| !one.is_released) {
            if ends.iter().all(|end| end.id != member.id) {
                allow_stale(node.release(member.id));
                member.is_released = true;
            }
        }
        while let Some(command) = self.commands.first_mut()
            && let Poll::Ready(outcome) = node.device_mut().check(command)
        {
            drop(self.commands.remove(0));
            outcome?;
        }
        Ok(())
    }

    /// Destroys the shared queue, if no connection uses it any more.
    pub(super) fn retire(&mut self, node: &mut Node<P>) {
        let device = node.device_mut();
        self.is_destroyed =
            self.is_destroyed || device.destroy_srq(&mut self.queues, self.srq).is_ok();
    }

    /// Whether all that it was given has come back.
    pub(super) fn is_finished(&self, ledger: &Ledger) -> bool {
        let is_over = |one: &Member| one.is_released && !ledger.has_requests(one.number);
        self.posted.is_empty() && self.members.iter().all(is_over)
    }

    /// A receive that the card has lost looks like one that waits. The card takes them in order
    /// though, so under traffic each that is posted now must complete.
    pub(super) fn audit(&mut self) {
        self.audited = self.posted.len();
    }

    pub(super) fn is_in_audit(&self) -> bool {
        self.audited > 0
    }

    fn post_receive(&mut self, mut buffer: Buffer) {
        buffer.reset_len();
        let address = buffer.as_ptr().addr();
        match self.queues.receive_shared(self.srq, 0, buffer) {
            Ok(()) => self.posted.push(address),
            Err(Refused { value, .. }) => self.spare.push(Spare::new(value)),
        }
    }

    pub(super) fn poll(&mut self, ends: &mut [End<P>], scene: &mut Scene) {
        while let Some(completion) = self.queues.poll() {
            let is_its = |member: &&Member| Some(member.id.qp()) == completion.qp();
            let number = self.members.iter().find(is_its).map(|one| one.number);
            let end = ends.iter_mut().find(|end| Some(end.number) == number);
            if completion.is_receive() {
                self.received(completion, number, end, scene);
                continue;
            }
            let number = number.expect("a request that nobody posted has completed");
            let spare = Spare::from_request(number, completion, scene);
            match end.map(|end| &mut end.traffic) {
                Some(Traffic::Verbs(verbs)) => verbs.spare.push(spare),
                _ => self.spare.push(spare),
            }
        }
    }

    fn received(
        &mut self,
        completion: Completion,
        number: Option<usize>,
        end: Option<&mut End<P>>,
        scene: &mut Scene,
    ) {
        let (buffer, succeeded) = unpack(number.unwrap_or_default(), completion, scene);
        let address = buffer.as_ptr().addr();
        let Some(place) = self.posted.iter().position(|&one| one == address) else {
            panic!("a shared receive completed twice, or gave another buffer back");
        };
        self.posted.remove(place);
        self.audited -= usize::from(place < self.audited);
        let is_released = number.is_some() && end.is_none();
        let journal = &mut scene.journal;
        journal.bite_if(is_released && !succeeded, Bite::ReleaseInMidMessage);
        journal.note_if(succeeded, Feature::SharedReceive);
        if succeeded {
            let number = number.expect("a shared receive got a message from a stranger");
            scene.ledger.arrived(number, Some(&buffer));
            end.into_iter().for_each(|end| end.has_heard = true);
        }
        self.post_receive(buffer);
    }

    pub(super) fn describe(&self) -> String {
        let (posted, audited) = (self.posted.len(), self.audited);
        format!("{posted} shared receives are posted, and {audited} of them never complete")
    }
}
