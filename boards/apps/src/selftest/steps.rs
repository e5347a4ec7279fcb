//! What the self-test finds, and how it reads.

use core::fmt;

use bareverbs::driver::{
    Capabilities, Feature, FirmwareVersion, LinkLayer, MemoryError, Model, Opcode,
};
use bareverbs::{DeviceError, Error, Failure, PortNumber, PortStatus, PostError, Refused};

macro_rules! steps {
    ($($step:ident = $name:literal,)*) => {
        /// One part of the self-test.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Step {
            $(#[doc = concat!("Shown as \"", $name, "\".")] $step,)*
        }

        impl Step {
            /// Every step, in the order that they run and are reported.
            pub const ALL: &[Self] = &[$(Self::$step),*];

            /// What it checks.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$step => $name,)*
                }
            }
        }
    };
}

steps! {
    Platform = "the platform's memory, clock and entropy",
    BringUp = "reset and bring-up",
    Port = "port set-up",
    Send = "send and receive",
    Inline = "inline, empty and immediate data",
    Lists = "scatter lists",
    Write = "RDMA write",
    Read = "RDMA read and fence",
    Atomics = "fetch-and-add and compare-and-swap",
    Batch = "unsignalled batches around the ring",
    Unreliable = "unreliable connection",
    Datagram = "datagram",
    Multicast = "multicast",
    SharedQueue = "shared receive queue and its limit event",
    Xrc = "XRC",
    Events = "completion events, solicited and moderated",
    Resize = "completion queue resize",
    Flush = "drain and flush",
    Queries = "queries and port counters",
    Reregistration = "re-registration and protection",
    WindowType1 = "type 1 memory window",
    WindowType2 = "type 2 memory window and remote invalidation",
    FastRegistration = "fast registration and local invalidation",
    TearDown = "tear-down",
}

/// Why a step failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// A call or a request failed.
    #[error(transparent)]
    Stack(#[from] Error),
    /// The platform plainly breaks its contract.
    #[error("the platform breaks its contract: {0}")]
    Contract(&'static str),
    /// A request succeeded, but the bytes are not those that were sent.
    #[error("the data is wrong from byte {0}")]
    Data(usize),
    /// Something else differs from what the verb promises.
    #[error("wrong {0}")]
    Wrong(&'static str),
}

macro_rules! faults_from {
    ($($error:ty: $via:ty,)*) => {$(
        impl From<$error> for Fault {
            fn from(error: $error) -> Self {
                Self::Stack(<$via>::from(error).into())
            }
        }
    )*};
}

faults_from! {
    DeviceError: Error,
    Failure: Error,
    PostError: Error,
    MemoryError: DeviceError,
    bareverbs::hal::Error: Error,
}

impl<T, E: Into<Fault>> From<Refused<T, E>> for Fault {
    fn from(refused: Refused<T, E>) -> Self {
        refused.error.into()
    }
}

impl Fault {
    /// Whether nothing came back.
    pub(super) fn is_silence(self) -> bool {
        matches!(
            self,
            Self::Stack(Error::TimedOut(_) | Error::Request(Failure::RetriesExceeded))
        )
    }

    /// The clause of the platform contract whose breach shows as this fault at this step.
    fn suspect(self, step: Step, is_high: bool) -> Option<&'static str> {
        use DeviceError::{BadReply, Command, CommandTimeout, NoDma};
        use Opcode::{MapFa, QueryFw, RunFw};
        Some(match (step, self) {
            (Step::BringUp, Self::Stack(Error::Device(error))) => match error {
                CommandTimeout {
                    command: QueryFw, ..
                }
                | DeviceError::ResetFailed => {
                    "register writes may not reach the card whole: each must be one 32-bit access, in order"
                }
                // It only writes, so the CPU's caches cannot have made it fail.
                Command {
                    command: QueryFw, ..
                } if is_high => {
                    "the card's DMA may miss the CPU: bus addresses must be right, bits above 4 GiB included"
                }
                // Once the firmware runs, it has read and written host memory.
                NoDma
                | BadReply {
                    command: QueryFw, ..
                }
                | Command {
                    command: QueryFw | MapFa | RunFw,
                    ..
                } => match is_high {
                    true => {
                        "the card's DMA may miss the CPU: coherent memory must need no cache maintenance, and \
                         bus addresses must be right, bits above 4 GiB included"
                    }
                    false => {
                        "the card's DMA may miss the CPU: coherent memory must need no cache maintenance, and \
                         bus addresses must be right"
                    }
                },
                _ => return None,
            },
            (
                Step::Send,
                Self::Data(_)
                | Self::Stack(Error::Request(Failure::LocalProtection | Failure::RemoteOperation)),
            ) => {
                "rings work but payload does not: its caches must be synced, and its bus addresses be right"
            }
            (Step::Send, Self::Stack(Error::TimedOut(_))) => {
                "doorbells may not reach the card: check BAR2's mapping and the barriers"
            }
            (Step::Inline | Step::Events, Self::Data(_) | Self::Stack(Error::TimedOut(_))) => {
                "64-bit register writes may not reach the card whole: write two halves, the low address first"
            }
            _ => return None,
        })
    }
}

/// How a step ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// All was as it should be.
    Passed,
    /// The driver went on after this refusal, as Linux would. That is no failure, but is worth a report.
    Tolerated(DeviceError),
    /// The card does not claim to have the verb, which is no failure.
    Unsupported(Feature),
    /// It could not be tried, for this reason.
    NotRun(&'static str),
    /// It failed.
    #[non_exhaustive]
    Failed {
        /// What was seen.
        fault: Fault,
        /// What in the platform could explain it.
        suspect: Option<&'static str>,
        /// The card, once it is known. Its version is zero until its firmware has answered.
        card: Option<(Model, FirmwareVersion)>,
    },
}

/// One line of the result.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Line<'a> {
    /// The card, once it runs.
    Card(&'a Capabilities),
    /// The port, as the steps after it use it.
    Port(PortNumber, &'a PortStatus),
    /// The end of a step.
    Step(Step, Outcome),
}

impl fmt::Display for Line<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Card(card) => write!(
                f,
                "         {}, board {}, firmware {}, node GUID {}",
                card.model,
                card.board_id(),
                card.firmware,
                card.node_guid
            ),
            Self::Port(number, port) => {
                write!(
                    f,
                    "         port {number}: {}, {}, GID {}",
                    port.link_layer, port.state, port.gid
                )?;
                match port.link_layer {
                    LinkLayer::InfiniBand => write!(f, ", LID {}", port.lid),
                    LinkLayer::Ethernet => write!(f, ", MAC {}", port.mac),
                }
            }
            Self::Step(step, Outcome::Passed) => write!(f, "ok       {}", step.name()),
            Self::Step(step, Outcome::Tolerated(refusal)) => {
                write!(f, "warning  {}: went on after {refusal}", step.name())
            }
            Self::Step(step, Outcome::Unsupported(feature)) => {
                write!(f, "absent   {}: the card lacks {feature}", step.name())
            }
            Self::Step(step, Outcome::NotRun(reason)) => {
                write!(f, "not run  {}: {reason}", step.name())
            }
            Self::Step(
                step,
                Outcome::Failed {
                    fault,
                    suspect,
                    card,
                },
            ) => {
                write!(f, "FAILED   {}: {fault}", step.name())?;
                suspect.map_or(Ok(()), |suspect| write!(f, "; {suspect}"))?;
                match card {
                    None => Ok(()),
                    Some((model, version)) if version == FirmwareVersion::default() => {
                        write!(f, " ({model}, firmware unknown)")
                    }
                    Some((model, version)) => write!(f, " ({model}, firmware {version})"),
                }
            }
        }
    }
}

/// How many steps ended in each way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// See [`Outcome::Passed`].
    pub passed: usize,
    /// See [`Outcome::Tolerated`].
    pub tolerated: usize,
    /// See [`Outcome::Unsupported`].
    pub unsupported: usize,
    /// See [`Outcome::NotRun`].
    pub not_run: usize,
    /// See [`Outcome::Failed`].
    pub failed: usize,
}

impl Summary {
    /// Whether every step that the card supports was run, and passed.
    pub fn is_pass(&self) -> bool {
        self.failed + self.not_run == 0
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            passed,
            tolerated,
            unsupported,
            not_run,
            failed,
        } = self;
        let verdict = if self.is_pass() {
            "passed"
        } else {
            "NOT passed"
        };
        write!(
            f,
            "self-test {verdict}: {passed} ok, {failed} failed, {not_run} not run, {unsupported} absent from this card"
        )?;
        match tolerated {
            0 => Ok(()),
            _ => write!(f, ", {tolerated} with a warning"),
        }
    }
}

/// Sees to it that each step is reported once.
pub(super) struct Steps<'a> {
    print: &'a mut dyn FnMut(&Line<'_>),
    summary: Summary,
    remaining: &'static [Step],
    /// Whether the platform's bus addresses need more than 32 bits.
    pub(super) is_high: bool,
    pub(super) card: Option<(Model, FirmwareVersion)>,
}

impl<'a> Steps<'a> {
    pub(super) fn new(print: &'a mut dyn FnMut(&Line<'_>)) -> Self {
        Self {
            print,
            summary: Summary::default(),
            remaining: Step::ALL,
            is_high: false,
            card: None,
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.summary.failed > 0
    }

    pub(super) fn print(&mut self, line: &Line<'_>) {
        (self.print)(line);
    }

    /// Returns whether the step passed.
    pub(super) fn record(&mut self, step: Step, result: Result<(), Fault>) -> bool {
        self.end(
            step,
            match result {
                Ok(()) => Outcome::Passed,
                Err(Fault::Stack(Error::Device(DeviceError::Unsupported(feature)))) => {
                    Outcome::Unsupported(feature)
                }
                Err(fault) => Outcome::Failed {
                    fault,
                    suspect: fault.suspect(step, self.is_high),
                    card: self.card,
                },
            },
        );
        result.is_ok()
    }

    pub(super) fn skip_to(&mut self, step: Step, reason: &'static str) {
        for &skipped in self.remaining.iter().take_while(|&&next| next != step) {
            self.end(skipped, Outcome::NotRun(reason));
        }
    }

    /// Any step that is left was not run.
    pub(super) fn finish(mut self, reason: &'static str) -> Summary {
        for &skipped in self.remaining {
            self.end(skipped, Outcome::NotRun(reason));
        }
        self.summary
    }

    pub(super) fn end(&mut self, step: Step, outcome: Outcome) {
        debug_assert_eq!(self.remaining.first(), Some(&step));
        self.remaining = self.remaining.get(1..).unwrap_or_default();
        *match outcome {
            Outcome::Passed => &mut self.summary.passed,
            Outcome::Tolerated(_) => &mut self.summary.tolerated,
            Outcome::Unsupported(_) => &mut self.summary.unsupported,
            Outcome::NotRun(_) => &mut self.summary.not_run,
            Outcome::Failed { .. } => &mut self.summary.failed,
        } += 1;
        self.print(&Line::Step(step, outcome));
    }
}
