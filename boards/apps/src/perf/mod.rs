//! Bandwidth and latency, against another of these or against perftest run with `-R`.
//!
//! As with perftest, both sides must be given the same test: nothing on the wire names it. One
//! connection carries the parameters and the result, and a second the data.

mod control;
mod traffic;

use core::time::Duration;

use bareverbs::hal::{Instant, Platform};
use bareverbs::{
    Access, Address, Closed, Connection, ConnectionState, Listener, Node, Options, RejectReason,
};

use crate::task::breathe;
use control::Control;

/// The port that perftest uses unless told otherwise.
pub const DEFAULT_PORT: u16 = 18515;
/// The longest message that a card sends.
pub const MAX_SIZE: usize = 1 << 30;

/// perftest listens only once its port is active, and anew for the second connection.
const CONNECT_PAUSE: Duration = Duration::from_millis(100);
/// The queues raise no interrupt.
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// The node is polled this often even if the test never has to wait.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// What to measure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// `ib_write_bw`.
    WriteBandwidth,
    /// `ib_read_bw`.
    ReadBandwidth,
    /// `ib_send_lat`.
    SendLatency,
}

/// A test, which must be the same on both sides.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Test {
    /// What to measure.
    pub kind: Kind,
    /// The bytes of each message.
    pub size: usize,
    /// How many messages, or round trips.
    pub iterations: u64,
    /// How long any one step may take.
    pub timeout: Duration,
}

impl Test {
    /// With perftest's defaults.
    pub const fn new(kind: Kind) -> Self {
        let (size, iterations) = match kind {
            Kind::WriteBandwidth => (65536, 5000),
            Kind::ReadBandwidth => (65536, 1000),
            Kind::SendLatency => (2, 1000),
        };
        Self {
            kind,
            size,
            iterations,
            timeout: Duration::from_secs(30),
        }
    }

    /// What one side's buffers take, to within a mebibyte.
    pub const fn buffer_bytes(&self, is_client: bool) -> usize {
        match (self.kind, is_client) {
            (Kind::SendLatency, _) | (_, true) => self.size.saturating_mul(2),
            _ => self.size,
        }
    }
}

/// What was measured.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Report {
    /// The client's figures, on both sides.
    Bandwidth {
        /// The bytes of each message.
        size: u64,
        /// How many there were.
        iterations: u64,
        /// Messages in a second.
        rate: f64,
    },
    /// Half of the round trips that this side timed.
    Latency {
        /// The shortest.
        least: Duration,
        /// The mean.
        mean: Duration,
        /// The longest.
        most: Duration,
    },
}

/// Why a test did not end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The stack refused, or a connection ended.
    #[error(transparent)]
    Stack(#[from] bareverbs::Error),
    /// The test cannot be run.
    #[error("a test needs 1 to {MAX_SIZE} bytes, and at least 2 iterations")]
    Test,
    /// The peer's message is not the one that is due.
    #[error("the peer is not perftest 5.70 or later, or runs another test or other options")]
    Mismatch,
}

fn stack(error: impl Into<bareverbs::Error>) -> Error {
    Error::Stack(error.into())
}

/// Runs `test` against `server`, from the port of `options`, which is active.
pub async fn measure<P: Platform>(
    node: &mut Node<P>,
    options: &Options,
    server: Address,
    test: &Test,
) -> Result<Report, Error> {
    Side {
        polled: node.now(),
        node,
        role: Role::Client(server),
        options,
        test,
    }
    .run()
    .await
}

/// Waits for a client at any of `listeners`, for as long as it takes, and serves its `test`.
pub async fn serve<P: Platform>(
    node: &mut Node<P>,
    options: &Options,
    listeners: &[Listener],
    test: &Test,
) -> Result<Report, Error> {
    Side {
        polled: node.now(),
        node,
        role: Role::Server(listeners),
        options,
        test,
    }
    .run()
    .await
}

#[derive(Clone, Copy)]
enum Role<'a> {
    Client(Address),
    Server(&'a [Listener]),
}

struct Side<'a, P: Platform> {
    node: &'a mut Node<P>,
    role: Role<'a>,
    options: &'a Options,
    test: &'a Test,
    polled: Instant,
}

impl<P: Platform> Side<'_, P> {
    fn is_client(&self) -> bool {
        matches!(self.role, Role::Client(..))
    }

    async fn run(mut self) -> Result<Report, Error> {
        let test = self.test;
        if !(1..=MAX_SIZE).contains(&test.size) || test.iterations < 2 {
            return Err(Error::Test);
        }
        let options = self.options.clone().inline(control::LONGEST_MESSAGE as u32);
        let connection = self.join(&options, Duration::MAX).await?;
        let mut control = Control::new(self.node, connection)?;
        let stride = control.agree(&mut self).await?;

        let options = self.options.clone().send_depth(traffic::DEPTH as u32);
        let mut data = self.join(&options, test.timeout).await?;
        control.meet(&mut self).await?;
        let access = match (self.is_client(), test.kind) {
            (false, Kind::WriteBandwidth) => Some(Access::REMOTE_WRITE),
            (false, Kind::ReadBandwidth) => Some(Access::REMOTE_READ),
            _ => None,
        };
        let mut target = None;
        if let Some(access) = access {
            // perftest spreads short messages over the stride.
            let buffer = self.node.buffer(test.size.max(stride))?;
            let mut exposing = self
                .node
                .device_mut()
                .expose(data.pd(), buffer, access)
                .map_err(stack)?;
            let exposed = self
                .until("the firmware", |node| node.check(&mut exposing))
                .await?;
            control.offer(exposed.remote());
            target = Some(exposed);
        }
        control.meet(&mut self).await?;
        control.meet(&mut self).await?;
        let remote = control.meet(&mut self).await?;

        let report = if test.kind == Kind::SendLatency {
            data.receive(self.node.buffer(test.size)?).map_err(stack)?;
            control.meet(&mut self).await?;
            self.bounce(&mut data).await?
        } else {
            let rate = if self.is_client() {
                self.stream(&mut data, remote).await?
            } else {
                0.0
            };
            control.report(&mut self, rate).await?
        };
        control.meet(&mut self).await?;

        // perftest's client waits for its server to hang up.
        if !self.is_client() {
            self.node.disconnect(&data, &[])?;
        }
        self.until("the peer to hang up", |node| {
            Ok(matches!(node.connection_state(&data)?, ConnectionState::Closed(_)).then_some(()))
        })
        .await?;
        drop(target);
        Ok(report)
    }

    /// Makes the next connection. Its peer retries the first message until a receive is posted.
    async fn join(&mut self, options: &Options, timeout: Duration) -> Result<Connection<P>, Error> {
        let deadline = self.node.now() + self.test.timeout;
        loop {
            let connection = match self.role {
                Role::Client(server) => {
                    let connection = self.node.open(options)?;
                    self.node.connect(&connection, server, &[])?;
                    connection
                }
                Role::Server(listeners) => {
                    let next = |node: &mut Node<P>| {
                        let mut listeners = listeners.iter();
                        listeners
                            .find_map(|&listener| node.next_request(listener).transpose())
                            .transpose()
                    };
                    let request = self.wait(timeout, "a client", false, next).await?;
                    let connection = self.node.open(options)?;
                    match self.node.accept(&request, &connection, &[]) {
                        // It is not our client, or is so no longer.
                        Err(
                            bareverbs::Error::WrongPartition(_) | bareverbs::Error::RequestGone,
                        ) => {
                            self.node.reject(&request, &[]).ok();
                            continue;
                        }
                        accepted => accepted?,
                    }
                    connection
                }
            };
            let settled = |node: &mut Node<P>| {
                node.connection_state(&connection).map(|state| {
                    matches!(
                        state,
                        ConnectionState::Connected | ConnectionState::Closed(_)
                    )
                    .then_some(state)
                })
            };
            match self.until("the connection", settled).await? {
                ConnectionState::Closed(Closed::Rejected(RejectReason::NO_LISTENER))
                    if self.node.now() < deadline => {}
                ConnectionState::Closed(reason) => return Err(stack(reason)),
                _ => return Ok(connection),
            }
            let resume = self.node.now() + CONNECT_PAUSE;
            self.wait(Duration::MAX, "a pause", false, |node| {
                Ok((node.now() >= resume).then_some(()))
            })
            .await?;
        }
    }

    async fn until<T>(
        &mut self,
        what: &'static str,
        done: impl FnMut(&mut Node<P>) -> Result<Option<T>, bareverbs::Error>,
    ) -> Result<T, Error> {
        self.wait(self.test.timeout, what, false, done).await
    }

    /// Polls the node if that is due, and gives the time.
    async fn keep_polling(&mut self) -> Result<Instant, Error> {
        let now = self.node.now();
        if now.since(self.polled) >= POLL_INTERVAL {
            self.polled = now;
            self.node.poll(now);
            breathe(self.node, now).await?;
        }
        Ok(now)
    }

    /// Polls until `done` gives a value. What is being `timed` never sleeps.
    async fn wait<T>(
        &mut self,
        timeout: Duration,
        what: &'static str,
        timed: bool,
        mut done: impl FnMut(&mut Node<P>) -> Result<Option<T>, bareverbs::Error>,
    ) -> Result<T, Error> {
        let deadline = self.keep_polling().await? + timeout;
        loop {
            if let Some(value) = done(self.node)? {
                return Ok(value);
            }
            let now = self.node.now();
            self.polled = now;
            let next = self.node.poll(now);
            if let bareverbs::NodeState::Failed(fault) = self.node.state() {
                return Err(stack(fault));
            }
            if now >= deadline {
                return Err(bareverbs::Error::TimedOut(what).into());
            }
            breathe(
                self.node,
                if timed {
                    now
                } else {
                    next.min(now + LONGEST_SLEEP)
                },
            )
            .await?;
        }
    }
}
