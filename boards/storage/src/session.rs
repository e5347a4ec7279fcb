//! What the two protocols have in common: the terms in which they direct a link.
//!
//! A session runs one [`Step`] at a time until it is ready, and then encodes I/O beside its own
//! steps. It does no I/O and reads no clock.

use core::time::Duration;

use bareverbs::driver::Guid;
use bareverbs::{Closed, Instant, Node, Platform, RejectReason, RemoteSlice};

use crate::{Error, Info, Options, Protocol, Url, iser, nvme};

/// Where a session keeps the data of its own commands.
pub(crate) const SCRATCH_LEN: usize = 16 << 10;

/// An iSER header and an iSCSI header, which is more than an NVMe command.
pub(crate) const CAPSULE_LEN: usize = 76;

/// A command without its data.
pub(crate) type Capsule = heapless::Vec<u8, CAPSULE_LEN>;

pub(crate) fn capsule<const N: usize>(bytes: [u8; N]) -> Capsule {
    Capsule::from_array(bytes)
}

/// Who talks to whom. It outlasts the sessions.
#[derive(Clone, Debug)]
pub(crate) struct Nexus {
    pub(crate) url: Url,
    pub(crate) options: Options,
    /// The same in each session, so that a new one makes an iSCSI target end the last.
    pub(crate) isid: [u8; 6],
    pub(crate) fence: Option<Fence>,
}

/// A session has ended with writes unanswered. The target may still carry them out, over whatever
/// is written next, so no session becomes ready until the target has shown that they are over.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fence {
    /// The NVMe controller, or the TSIH of the iSCSI session, that got them.
    pub(crate) holder: u16,
    /// When they count as over at a target that never shows it.
    pub(crate) until: Instant,
}

impl Fence {
    /// By then an NVMe controller must have noticed that its host has gone, and stopped.
    const LONGEST: Duration = nvme::KATO.saturating_mul(3);
}

/// What a session is for, which follows from its URL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Goal {
    ListTargets,
    ListUnits,
    Disk(u32),
}

impl Nexus {
    pub(crate) fn new<P: Platform>(
        node: &mut Node<P>,
        url: &Url,
        options: &Options,
    ) -> Result<Self, Error> {
        if !(1..=Options::MAX_DEPTH).contains(&options.depth) {
            return Err(Error::Invalid("a disk's depth is from 1 to 64"));
        }
        if options.chap.is_some() && url.protocol != Protocol::Iser {
            return Err(Error::Invalid("CHAP is for iSER targets only"));
        }
        // Its first byte says that the rest is random.
        let mut isid = [0x80; 6];
        node.device_mut().fill_entropy(&mut isid[1..])?;
        Ok(Self {
            url: url.clone(),
            options: options.clone(),
            isid,
            fence: None,
        })
    }

    pub(crate) fn goal(&self) -> Goal {
        match (&self.url.name, self.url.unit) {
            (None, _) => Goal::ListTargets,
            (_, None) => Goal::ListUnits,
            (_, Some(unit)) => Goal::Disk(unit),
        }
    }

    /// The I/O commands to make room for.
    pub(crate) fn depth(&self) -> usize {
        match self.goal() {
            Goal::Disk(_) => self.options.depth as usize,
            _ => 0,
        }
    }
}

/// Names a command: its slot, and how often that has been used, so that a late answer fits none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tag(pub(crate) u16);

impl Tag {
    /// The slot of the session's own commands. Those of I/O follow.
    pub(crate) const CONTROL_SLOT: usize = 0;

    pub(crate) fn first(slot: usize) -> Self {
        Self(slot as u16)
    }

    pub(crate) fn next(self) -> Self {
        Self(self.0.wrapping_add(1 << 8))
    }

    pub(crate) fn slot(self) -> usize {
        usize::from(self.0 as u8)
    }

    pub(crate) fn is_control(self) -> bool {
        self.slot() == Self::CONTROL_SLOT
    }
}

/// One of a session's connections. iSER has only the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Queue {
    First,
    Second,
}

/// Which way data moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    FromTarget,
    ToTarget,
}

/// What goes with one of a session's own commands. Each is at the start of the scratch memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Data {
    None,
    /// So many bytes, under a key. Those from the target are zeroed first.
    Keyed(Direction, usize),
    /// So many bytes, behind the capsule in the same message.
    Appended(usize),
}

/// What a session wants of its link next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// Connects a queue, with this private data.
    Connect(Queue, heapless::Vec<u8, 32>),
    /// Posts more receives. Each is posted again whenever it has been used.
    Receive {
        queue: Queue,
        count: usize,
        len: usize,
    },
    /// Sends a command, whose outcome goes to [`Session::conclude`].
    Exchange(Queue, Capsule, Data),
    /// Nothing before this time.
    Wait(Instant),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Read,
    Write,
    Flush,
}

/// One I/O command.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Command {
    pub(crate) operation: Operation,
    pub(crate) block: u64,
    pub(crate) blocks: u32,
}

/// A command has been answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Answer {
    pub(crate) tag: Tag,
    pub(crate) outcome: Result<(), Error>,
}

/// What a session's steps may use.
pub(crate) struct Context<'a> {
    pub(crate) nexus: &'a Nexus,
    pub(crate) now: Instant,
    pub(crate) scratch: &'a mut [u8],
    /// Takes what a listing finds.
    pub(crate) found: &'a mut dyn FnMut(Url),
}

#[expect(clippy::large_enum_variant, reason = "there is no heap")]
pub(crate) enum Session {
    Nvme(nvme::Host),
    Iser(iser::Initiator),
}

macro_rules! either {
    ($session:expr, $each:ident => $call:expr) => {
        match $session {
            Session::Nvme($each) => $call,
            Session::Iser($each) => $call,
        }
    };
}

impl Session {
    pub(crate) fn new(nexus: &Nexus, card: Guid) -> Self {
        match nexus.url.protocol {
            Protocol::Nvme => Self::Nvme(nvme::Host::new(nexus, card)),
            Protocol::Iser => Self::Iser(iser::Initiator::new(nexus, card)),
        }
    }

    /// The next step, once the last is over. An exchange gets `tag`.
    pub(crate) fn step(&mut self, cx: &mut Context<'_>, tag: Tag) -> Result<Step, Error> {
        either!(self, it => it.step(cx, tag))
    }

    /// Takes the outcome of an exchange, whose data is now in the scratch memory.
    pub(crate) fn conclude(
        &mut self,
        cx: &mut Context<'_>,
        outcome: Result<(), Error>,
    ) -> Result<(), Error> {
        either!(self, it => it.conclude(cx, outcome))
    }

    /// Takes a message. `scratch` is empty unless an exchange with [`Data::Appended`] is under way.
    pub(crate) fn receive(
        &mut self,
        message: &[u8],
        scratch: &mut [u8],
    ) -> Result<Option<Answer>, Error> {
        match self {
            Self::Nvme(host) => host.receive(message).map(Some),
            Self::Iser(initiator) => initiator.receive(message, scratch),
        }
    }

    /// The disk, from when it takes I/O until the session is closed.
    pub(crate) fn disk(&self) -> Option<&Info> {
        either!(self, it => it.disk())
    }

    /// The queue that takes I/O.
    pub(crate) fn io_queue(&self) -> Queue {
        match self {
            Self::Nvme(_) => Queue::Second,
            Self::Iser(_) => Queue::First,
        }
    }

    /// Whether the target's window has room for another command.
    pub(crate) fn has_room(&self) -> bool {
        match self {
            Self::Nvme(_) => true,
            Self::Iser(initiator) => initiator.has_room(),
        }
    }

    pub(crate) fn encode(&mut self, tag: Tag, command: Command) -> Capsule {
        either!(self, it => it.encode(tag, command))
    }

    /// Tells the target, in a capsule, where its command's data is.
    pub(crate) fn attach(&self, capsule: &mut Capsule, direction: Direction, data: RemoteSlice) {
        match self {
            Self::Nvme(_) => nvme::attach(capsule, data),
            Self::Iser(_) => iser::attach(capsule, direction, data),
        }
    }

    /// The answer to a ping of the target's, if one is owed.
    pub(crate) fn take_pong(&mut self) -> Option<Capsule> {
        match self {
            Self::Nvme(_) => None,
            Self::Iser(initiator) => initiator.take_pong(),
        }
    }

    /// Has the steps that follow end the session.
    pub(crate) fn close(&mut self) {
        either!(self, it => it.close())
    }

    /// Whether all that is left is to disconnect.
    pub(crate) fn is_over(&self) -> bool {
        either!(self, it => it.is_over())
    }

    /// What later sessions must wait for, if this one ends `now` with writes unanswered.
    pub(crate) fn fence(&self, now: Instant) -> Option<Fence> {
        let holder = match self {
            Self::Nvme(host) => host.cntlid,
            Self::Iser(initiator) => initiator.lingering_session()?,
        };
        let until = now + Fence::LONGEST;
        Some(Fence { holder, until })
    }

    /// Whether it has yet to get past the fence that it began with.
    pub(crate) fn is_fenced(&self) -> bool {
        either!(self, it => it.is_fenced)
    }

    /// Why it is not ready, should its time run out now.
    pub(crate) fn stall(&self) -> Error {
        either!(self, it => it.stall())
    }

    /// What it means that the target has ended a connection, with this private data.
    pub(crate) fn explain(&self, reason: Closed, private_data: &[u8]) -> Error {
        let meaning = match (self, reason) {
            (Self::Nvme(_), Closed::Rejected(RejectReason::APPLICATION)) => {
                nvme::explain_rejection(private_data)
            }
            (Self::Iser(initiator), Closed::ByPeer) => initiator.explain_disconnection(),
            _ => None,
        };
        meaning.unwrap_or(reason.into())
    }
}
