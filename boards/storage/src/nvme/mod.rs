//! The host's side of NVMe over Fabrics: an admin queue, and for a disk one I/O queue.
//!
//! Behind a [fence](crate::session::Fence), a session only asks the old controller for its I/O queue again. A target
//! refuses that while the old queue has commands, and says so if the controller is gone.

mod identify;
mod status;
mod wire;

use core::time::Duration;

use bareverbs::Instant;
use bareverbs::driver::Guid;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

pub use self::status::NvmeStatus;
pub(crate) use self::status::explain_rejection;
pub(crate) use self::wire::attach;
use self::wire::{
    CmRequest, ConnectData, Cqe, DiscoveryEntry, DiscoveryHeader, IDENTIFY_LEN, cns, command,
    fctype, opcode, property,
};
use crate::error::Remedy;
use crate::session::{
    Answer, Capsule, Command, Context, Data, Direction, Goal, Nexus, Operation, Queue, SCRATCH_LEN,
    Step, Tag,
};
use crate::{Error, Info, Protocol};

const DISCOVERY_NQN: &[u8] = b"nqn.2014-08.org.nvmexpress.discovery";
/// The fewest that every controller's admin queue has. One command is in it at a time.
const ADMIN_ENTRIES: u16 = 32;
const ANY_CONTROLLER: u16 = 0xffff;
/// How long the target keeps a controller whose host has gone silent.
pub(crate) const KATO: Duration = Duration::from_secs(15);
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(5);
const READY_INTERVAL: Duration = Duration::from_millis(20);
const DISCOVERY_LOG: u32 = 0x70;
const NUMBER_OF_QUEUES: u32 = 0x07;
const FORCE_UNIT_ACCESS: u32 = 1 << 30;
/// In the answer to Connect: the host must authenticate.
const AUTHREQ: u64 = 0b11 << 17;
/// In the answer to a Connect that failed: the subsystem's NQN, in the data, is at fault.
const SUBNQN_IS_INVALID: u32 = 1 << 16 | 256;
/// The same of the controller's ID.
const CNTLID_IS_INVALID: u32 = 1 << 16 | 16;

/// What happens next. A session passes through these from top to bottom, on its goal's branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Dial(Queue),
    Receive(Queue),
    Connect(Queue),
    Capabilities,
    Enable,
    AwaitReady,

    LogHeader,
    LogEntries {
        next: u64,
        count: u64,
        genctr: u64,
    },
    LogHeaderAgain {
        genctr: u64,
    },

    Namespaces {
        after: u32,
    },

    Controller,
    Namespace,
    Descriptors,
    QueueCount,
    /// After `Dial`, `Receive` and `Connect` for the I/O queue. Its exchange is a keep-alive.
    Ready,

    Shutdown,
    End,
}

pub(crate) struct Host {
    goal: Goal,
    stage: Stage,
    not_before: Instant,
    is_closing: bool,
    pub(crate) is_fenced: bool,
    card: Guid,
    pub(crate) cntlid: u16,
    /// CAP.MPSMIN.
    page_doublings: u32,
    transfer_limit: u64,
    write_flags: u32,
    /// Of the last exchange.
    result: u64,
    info: Info,
}

impl Host {
    pub(crate) fn new(nexus: &Nexus, card: Guid) -> Self {
        let (queue, cntlid) = match nexus.fence {
            Some(fence) => (Queue::Second, fence.holder),
            None => (Queue::First, ANY_CONTROLLER),
        };
        Self {
            goal: nexus.goal(),
            stage: Stage::Dial(queue),
            not_before: Instant::ZERO,
            is_closing: false,
            is_fenced: nexus.fence.is_some(),
            card,
            cntlid,
            page_doublings: 0,
            transfer_limit: 0,
            write_flags: FORCE_UNIT_ACCESS * u32::from(!nexus.options.write_back),
            result: 0,
            info: Info {
                // The one size that every controller takes, where its own limit is not asked for.
                depth: nexus.fence.map_or(nexus.options.depth, |_| 1),
                ..Info::default()
            },
        }
    }

    fn nsid(&self) -> u32 {
        match self.goal {
            Goal::Disk(nsid) => nsid,
            _ => 0,
        }
    }

    /// A queue with that many entries holds one command fewer.
    fn entries(&self, queue: Queue) -> u16 {
        match queue {
            Queue::First => ADMIN_ENTRIES,
            Queue::Second => self.info.depth as u16 + 1,
        }
    }

    pub(crate) fn step(&mut self, cx: &mut Context<'_>, tag: Tag) -> Result<Step, Error> {
        if self.is_closing && self.stage == Stage::Ready {
            self.stage = Stage::Shutdown;
        } else if cx.now < self.not_before {
            return Ok(Step::Wait(self.not_before));
        }
        let plain = |capsule| Step::Exchange(Queue::First, capsule, Data::None);
        let reading = |capsule, len| {
            Step::Exchange(
                Queue::First,
                capsule,
                Data::Keyed(Direction::FromTarget, len),
            )
        };
        let fabrics = |kind, words: [u32; 3]| plain(command(tag, opcode::FABRICS, kind, words));
        let configure = |bits| {
            let cc = property::CC_ENABLED | self.page_doublings << property::CC_MPS_SHIFT | bits;
            fabrics(fctype::PROPERTY_SET, [0, property::CC, cc])
        };
        let identify =
            |cns, nsid| reading(command(tag, opcode::IDENTIFY, nsid, [cns]), IDENTIFY_LEN);
        // The header is as long as an entry, so it is record 0.
        let log = |record: u64, count: usize| {
            let len = count * size_of::<DiscoveryEntry>();
            let offset = record * size_of::<DiscoveryEntry>() as u64;
            let cdw10 = DISCOVERY_LOG | (len as u32 / 4 - 1) << 16;
            let words = [cdw10, 0, offset as u32, (offset >> 32) as u32];
            reading(command(tag, opcode::GET_LOG_PAGE, 0, words), len)
        };
        Ok(match self.stage {
            Stage::Dial(queue) => {
                self.stage = Stage::Receive(queue);
                Step::Connect(
                    queue,
                    self.cm_request(queue).as_bytes().iter().copied().collect(),
                )
            }
            Stage::Receive(queue) => {
                self.stage = Stage::Connect(queue);
                let count = match queue {
                    Queue::First => 1,
                    Queue::Second => self.entries(queue).into(),
                };
                let len = size_of::<Cqe>();
                Step::Receive { queue, count, len }
            }
            Stage::Connect(queue) => self.connect(cx, tag, queue)?,
            Stage::Capabilities => fabrics(fctype::PROPERTY_GET, [1, property::CAP, 0]),
            Stage::Enable => configure(0),
            Stage::AwaitReady => fabrics(fctype::PROPERTY_GET, [0, property::CSTS, 0]),
            Stage::LogHeader | Stage::LogHeaderAgain { .. } => log(0, 1),
            Stage::LogEntries { next, count, .. } => log(1 + next, entries_at_once(next, count)),
            Stage::Namespaces { after } => identify(cns::ACTIVE_NAMESPACES, after),
            Stage::Controller => identify(cns::CONTROLLER, 0),
            Stage::Namespace => identify(cns::NAMESPACE, self.nsid()),
            Stage::Descriptors => identify(cns::NAMESPACE_DESCRIPTORS, self.nsid()),
            Stage::QueueCount => plain(command(tag, opcode::SET_FEATURES, 0, [NUMBER_OF_QUEUES])),
            Stage::Ready => plain(command(tag, opcode::KEEP_ALIVE, 0, [])),
            Stage::Shutdown => configure(property::CC_SHUTDOWN),
            Stage::End => Step::Wait(Instant::NEVER),
        })
    }

    fn cm_request(&self, queue: Queue) -> CmRequest {
        let cntlid = match queue {
            Queue::First => 0,
            Queue::Second => self.cntlid,
        };
        CmRequest {
            qid: (queue as u16).into(),
            hrqsize: self.entries(queue).into(),
            hsqsize: (self.entries(queue) - 1).into(),
            cntlid: cntlid.into(),
            ..CmRequest::new_zeroed()
        }
    }

    fn connect(&self, cx: &mut Context<'_>, tag: Tag, queue: Queue) -> Result<Step, Error> {
        let len = size_of::<ConnectData>();
        let data = ConnectData::mut_from_bytes(&mut cx.scratch[..len]);
        let data = data.map_err(|_| Error::Invalid("the scratch memory is too small"))?;
        data.zero();
        (data.hostid, data.cntlid) = (host_id(self.card), self.cntlid.into());
        let subnqn = cx.nexus.url.name().unwrap_or(DISCOVERY_NQN);
        data.subnqn[..subnqn.len()].copy_from_slice(subnqn);
        let host = cx.nexus.options.name_of_host(Protocol::Nvme, self.card);
        data.hostnqn[..host.as_bytes().len()].copy_from_slice(host.as_bytes());

        let is_kept_alive = queue == Queue::First && self.goal != Goal::ListTargets;
        let kato = KATO.as_millis() as u32 * u32::from(is_kept_alive);
        let words = [(queue as u32) << 16, (self.entries(queue) - 1).into(), kato];
        let capsule = command(tag, opcode::FABRICS, fctype::CONNECT, words);
        Ok(Step::Exchange(
            queue,
            capsule,
            Data::Keyed(Direction::ToTarget, len),
        ))
    }

    pub(crate) fn conclude(
        &mut self,
        cx: &mut Context<'_>,
        outcome: Result<(), Error>,
    ) -> Result<(), Error> {
        self.check(outcome)?;
        self.stage = match self.stage {
            Stage::Connect(Queue::First) if self.result & AUTHREQ != 0 => {
                return Err(Error::Unsupported("NVMe in-band authentication"));
            }
            Stage::Connect(Queue::First) => {
                self.cntlid = self.result as u16;
                Stage::Capabilities
            }
            Stage::Connect(Queue::Second) if self.is_fenced => {
                self.is_fenced = false;
                Stage::End
            }
            Stage::Capabilities => {
                let mqes = self.result as u16;
                self.info.depth = self.info.depth.min(mqes.max(1).into());
                self.page_doublings = (self.result >> 48 & 0xf) as u32;
                Stage::Enable
            }
            Stage::Enable => Stage::AwaitReady,
            Stage::AwaitReady => self.after_status(cx.now)?,
            Stage::LogHeader => {
                let header: &DiscoveryHeader = identify::view(cx.scratch)?;
                if header.numrec > u64::from(u32::MAX) {
                    return Err(Error::Protocol("an impossible number of log entries"));
                }
                log_from(0, header.numrec.get(), header.genctr.get())
            }
            Stage::LogEntries {
                next,
                count,
                genctr,
            } => {
                let read = entries_at_once(next, count);
                identify::subsystems(cx, read)?;
                log_from(next + read as u64, count, genctr)
            }
            Stage::LogHeaderAgain { genctr } => {
                if identify::view::<DiscoveryHeader>(cx.scratch)?.genctr != genctr {
                    return Err(Error::Interrupted("changed its list while that was read"));
                }
                Stage::Shutdown
            }
            Stage::Namespaces { after } => match identify::namespaces(cx, after)? {
                Some(after) => Stage::Namespaces { after },
                None => Stage::Shutdown,
            },
            Stage::Controller => {
                let page = 4096 << self.page_doublings;
                self.transfer_limit = identify::controller(cx.scratch, page, &mut self.info)?;
                Stage::Namespace
            }
            Stage::Namespace => {
                identify::namespace(cx.scratch, &mut self.info)?;
                self.info.set_transfer_limit(self.transfer_limit)?;
                Stage::Descriptors
            }
            Stage::Descriptors => {
                if outcome.is_ok() {
                    identify::descriptors(cx.scratch, &mut self.info);
                }
                Stage::QueueCount
            }
            Stage::QueueCount => Stage::Dial(Queue::Second),
            Stage::Connect(Queue::Second) | Stage::Ready => {
                self.not_before = cx.now + KEEP_ALIVE_INTERVAL;
                Stage::Ready
            }
            Stage::Dial(_) | Stage::Receive(_) | Stage::Shutdown | Stage::End => Stage::End,
        };
        Ok(())
    }

    /// Says what a status means at this stage.
    fn check(&self, outcome: Result<(), Error>) -> Result<(), Error> {
        const INVALID_NAMESPACE: u16 = 0x00b;
        let Err(Error::Nvme(status)) = outcome else {
            return outcome;
        };
        match (self.stage, status.code()) {
            (Stage::Connect(_), code) => {
                let is_invalid = code == NvmeStatus::CONNECT_INVALID_PARAMETERS;
                match (is_invalid.then_some(self.result as u32), self.is_fenced) {
                    (Some(SUBNQN_IS_INVALID), _) => Err(Error::NoSuchTarget),
                    (Some(CNTLID_IS_INVALID), true) => Ok(()),
                    (_, true) => Err(Error::Interrupted(
                        "has not finished the writes of the lost connection",
                    )),
                    (_, false) => outcome,
                }
            }
            (Stage::Namespace, INVALID_NAMESPACE) => Err(Error::NoSuchDisk),
            // Controllers from before NVMe 1.3 have no descriptors.
            (Stage::Descriptors, _) if status.remedy() == Remedy::None => Ok(()),
            (Stage::Shutdown, _) => Ok(()),
            _ => outcome,
        }
    }

    fn after_status(&mut self, now: Instant) -> Result<Stage, Error> {
        if self.result & property::CSTS_FATAL != 0 {
            return Err(Error::Refused("Controller Fatal Status"));
        }
        if self.result & property::CSTS_READY == 0 {
            self.not_before = now + READY_INTERVAL;
            return Ok(Stage::AwaitReady);
        }
        Ok(match self.goal {
            Goal::ListTargets => Stage::LogHeader,
            Goal::ListUnits => Stage::Namespaces { after: 0 },
            Goal::Disk(_) => Stage::Controller,
        })
    }

    pub(crate) fn receive(&mut self, message: &[u8]) -> Result<Answer, Error> {
        let cqe = Cqe::ref_from_bytes(message);
        let cqe = cqe.map_err(|_| Error::Protocol("a completion of the wrong size"))?;
        let tag = Tag(cqe.cid.get());
        if tag.is_control() {
            self.result = cqe.result.get();
        }
        let status = NvmeStatus {
            field: cqe.status.get() >> 1,
            is_connect: matches!(self.stage, Stage::Connect(_)),
        };
        let outcome = match status.code() {
            0 => Ok(()),
            _ => Err(Error::Nvme(status)),
        };
        Ok(Answer { tag, outcome })
    }

    pub(crate) fn encode(&self, tag: Tag, io: Command) -> Capsule {
        let (opcode, flags) = match io.operation {
            Operation::Read => (opcode::READ, 0),
            Operation::Write => (opcode::WRITE, self.write_flags),
            Operation::Flush => return command(tag, opcode::FLUSH, self.nsid(), []),
        };
        let words = [
            io.block as u32,
            (io.block >> 32) as u32,
            flags | (io.blocks - 1),
        ];
        command(tag, opcode, self.nsid(), words)
    }

    pub(crate) fn disk(&self) -> Option<&Info> {
        (self.stage == Stage::Ready && !self.is_closing).then_some(&self.info)
    }

    pub(crate) fn close(&mut self) {
        self.is_closing = true;
    }

    pub(crate) fn is_over(&self) -> bool {
        self.stage == Stage::End
    }

    pub(crate) fn stall(&self) -> Error {
        Error::TimedOut(match self.stage {
            Stage::Dial(_) | Stage::Receive(_) => "the connection",
            Stage::Connect(_) => "the answer to Connect",
            Stage::AwaitReady => "the controller to become ready",
            Stage::Ready => "the answer to a keep-alive",
            _ => "the answer to an admin command",
        })
    }
}

/// A UUID of version 8, whose other bits are ours to choose.
pub(crate) fn host_id(card: Guid) -> [u8; 16] {
    let (high, low) = (u128::from(card.get() >> 32), u128::from(card.get() as u32));
    (high << 96 | 0x8000_8000 << 48 | low).to_be_bytes()
}

/// Never past the log's end, where Linux's target has no defined answer.
fn entries_at_once(next: u64, count: u64) -> usize {
    // A controller's transfer limit is at least two pages.
    const MOST: usize = SCRATCH_LEN / 2 / size_of::<DiscoveryEntry>();
    (count - next).min(MOST as u64) as usize
}

fn log_from(next: u64, count: u64, genctr: u64) -> Stage {
    match next < count {
        true => Stage::LogEntries {
            next,
            count,
            genctr,
        },
        false => Stage::LogHeaderAgain { genctr },
    }
}
