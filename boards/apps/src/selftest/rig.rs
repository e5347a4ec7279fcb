//! What the steps share: waiting, looped-back queue pairs, and patterned data.

use core::task::Poll;
use core::time::Duration;

use bareverbs::driver::queue::{Path, Qp, QpOptions, Route, SetOptions};
use bareverbs::driver::{self, Device, Feature, Pending};
use bareverbs::hal::Platform;
use bareverbs::{
    Access, Buffer, Completion, Error, Event, Exposed, Mtu, Node, NodeState, Pd, PortStatus,
    QueueSet, Request,
};

use super::recorder::Recorder;
use super::{Fault, link};
use crate::task::breathe;

/// The driver times each firmware command, and reports the one that overruns.
const COMMAND_WAIT: Duration = Duration::from_secs(600);
const DATA_WAIT: Duration = Duration::from_secs(10);
/// The most firmware commands that one operation queues.
const COMMANDS: usize = 4;
pub(super) const DEPTH: u32 = 16;
/// Several packets at any MTU, several pages, and an odd tail.
pub(super) const LONG: usize = 10_001;
/// Less than the smallest MTU.
pub(super) const SHORT: usize = 101;
pub(super) const EVERY_RIGHT: Access = Access::REMOTE_READ
    .union(Access::REMOTE_WRITE)
    .union(Access::REMOTE_ATOMIC);

pub(super) struct Driver<'a, P: Platform> {
    pub(super) node: &'a mut Node<P>,
    pub(super) recorder: Option<&'a dyn Recorder>,
}

impl<P: Platform> Driver<'_, P> {
    pub(super) fn reborrow(&mut self) -> Driver<'_, P> {
        Driver {
            node: self.node,
            recorder: self.recorder,
        }
    }

    /// Polls the node until `probe` has a value.
    pub(super) async fn until<T>(
        &mut self,
        wait: Duration,
        what: &'static str,
        mut probe: impl FnMut(&mut Node<P>) -> Result<Option<T>, Fault>,
    ) -> Result<T, Fault> {
        let node = &mut *self.node;
        let deadline = node.now() + wait;
        loop {
            let now = node.now();
            let next = node.poll(now);
            if let Some(recorder) = self.recorder {
                while let Some(record) = node.next_record() {
                    recorder.record(&record);
                }
            }
            if let NodeState::Failed(error) = node.state() {
                return Err(error.into());
            }
            if let Some(value) = probe(node)? {
                return Ok(value);
            }
            if now > deadline {
                return Err(Error::TimedOut(what).into());
            }
            breathe(node, next).await?;
        }
    }

    async fn reach(&mut self, state: NodeState, what: &'static str) -> Result<(), Fault> {
        self.until(COMMAND_WAIT, what, |node| {
            Ok((node.state() == state).then_some(()))
        })
        .await
    }

    pub(super) async fn start(&mut self) -> Result<(), Fault> {
        self.reach(NodeState::Running, "the card to start").await
    }

    pub(super) async fn stop(&mut self) -> Result<(), Fault> {
        self.node.begin_shutdown();
        self.reach(NodeState::Stopped, "the card to stop").await
    }

    /// Starts a control operation once there is room for its commands, and waits for its end.
    pub(super) async fn ask<T, E: Into<Fault>>(
        &mut self,
        operation: impl FnOnce(&mut Device<P>) -> Result<Pending<T>, E>,
    ) -> Result<T, Fault> {
        self.until(COMMAND_WAIT, "the firmware", |node| {
            Ok(node.device_mut().reserve_commands(COMMANDS).ok())
        })
        .await?;
        let mut pending = operation(self.node.device_mut()).map_err(Into::into)?;
        self.until(COMMAND_WAIT, "the firmware", |node| {
            match node.device_mut().check(&mut pending) {
                Poll::Ready(outcome) => Ok(Some(outcome?)),
                Poll::Pending => Ok(None),
            }
        })
        .await
    }
}

/// A running card, and the way to its own port.
pub(super) struct Rig<'a, P: Platform> {
    pub(super) driver: Driver<'a, P>,
    pub(super) status: PortStatus,
    pub(super) path: Path,
    pub(super) pd: Pd,
    /// The last two that were made, which are those of the step that is under way.
    pub(super) qps: [Option<Qp>; 2],
}

/// Two queue pairs that are each other's peers, in a set of their own.
pub(super) struct Loop<P: Platform> {
    pub(super) set: QueueSet<P>,
    pub(super) near: Qp,
    pub(super) far: Qp,
}

pub(super) fn sized(options: QpOptions) -> QpOptions {
    options.send_depth(DEPTH).receive_depth(DEPTH).segments(3)
}

impl<P: Platform> Rig<'_, P> {
    pub(super) fn has_link(&self) -> bool {
        link::has_link(self.status.state)
    }

    pub(super) fn require(&self, feature: Feature) -> Result<(), Fault> {
        Ok(self.driver.node.device().capabilities().require(feature)?)
    }

    pub(super) async fn set(&mut self) -> Result<QueueSet<P>, Fault> {
        let options = SetOptions::new().qps(2).requests(6 * DEPTH);
        #[cfg(feature = "srq")]
        let options = options.srqs(2);
        self.driver
            .ask(|device| device.create_queue_set(&options))
            .await
    }

    pub(super) async fn qp(
        &mut self,
        set: &mut QueueSet<P>,
        options: &QpOptions,
    ) -> Result<Qp, Fault> {
        let qp = (self.driver)
            .ask(|device| device.create_qp(set, &self.pd, options))
            .await?;
        self.qps = [self.qps[1], Some(qp)];
        Ok(qp)
    }

    pub(super) async fn join(
        &mut self,
        set: QueueSet<P>,
        near: &QpOptions,
        far: &QpOptions,
    ) -> Result<Loop<P>, Fault> {
        self.join_by(set, [near, far], [self.path; 2], |route| route)
            .await
    }

    /// The pairs are of the near end and the far one.
    pub(super) async fn join_by(
        &mut self,
        mut set: QueueSet<P>,
        [near, far]: [&QpOptions; 2],
        paths: [Path; 2],
        adjust: impl Fn(Route) -> Route,
    ) -> Result<Loop<P>, Fault> {
        let (near, far) = (
            self.qp(&mut set, near).await?,
            self.qp(&mut set, far).await?,
        );
        for (qp, peer, path) in [(near, far, paths[0]), (far, near, paths[1])] {
            let route = Route::new(path, peer.number(), self.status.max_mtu.min(Mtu::Bytes1024));
            let route = adjust(route);
            self.driver
                .ask(|device| device.connect_qp(qp, &route))
                .await?;
        }
        Ok(Loop { set, near, far })
    }

    pub(super) async fn reliable(&mut self) -> Result<Loop<P>, Fault> {
        let (set, options) = (
            self.set().await?,
            sized(QpOptions::reliable()).access(EVERY_RIGHT),
        );
        self.join(set, &options, &options).await
    }

    pub(super) fn blank(&mut self, len: usize) -> Result<Buffer, Fault> {
        Ok(self.driver.node.buffer(len)?)
    }

    pub(super) fn patterned(&mut self, seed: u8, len: usize) -> Result<Buffer, Fault> {
        let mut buffer = self.blank(len)?;
        buffer
            .iter_mut()
            .zip(pattern(seed))
            .for_each(|(byte, value)| *byte = value);
        Ok(buffer)
    }

    pub(super) async fn expose(
        &mut self,
        buffer: Buffer,
        access: Access,
    ) -> Result<Exposed<P>, Fault> {
        self.driver
            .ask(|device| device.expose(&self.pd, buffer, access))
            .await
    }

    /// The next completion, whatever its status.
    pub(super) async fn completion(&mut self, set: &mut QueueSet<P>) -> Result<Completion, Fault> {
        let outcome = (self.driver)
            .until(DATA_WAIT, "a completion", |_| Ok(set.poll()))
            .await;
        if let Some(recorder) = self.driver.recorder {
            if let Some(cqe) = set.take_failed_cqe() {
                recorder.failed_cqe(self.driver.node.now(), cqe);
            }
            match outcome.as_ref().map(Completion::status) {
                Ok(Ok(())) => {}
                Ok(Err(failure)) => {
                    recorder.comment(&format_args!("a request ended in: {failure}"))
                }
                Err(_) => self.record_qps(set).await,
            }
        }
        outcome
    }

    pub(super) async fn success(&mut self, set: &mut QueueSet<P>) -> Result<Completion, Fault> {
        let completion = self.completion(set).await?;
        if completion.status().is_err() {
            self.record_qps(set).await;
        }
        completion.status()?;
        Ok(completion)
    }

    /// Records the step's queue pairs as the driver sees them, and has the card give their contexts.
    async fn record_qps(&mut self, set: &QueueSet<P>) {
        let Some(recorder) = self.driver.recorder else {
            return;
        };
        for qp in self.qps.into_iter().flatten() {
            if let Ok(diagnosis) = self.driver.node.device().diagnose(set, qp) {
                recorder.comment(&diagnosis);
            }
            if let Ok(status) = self.driver.ask(|device| device.query_qp(qp)).await {
                recorder.comment(&format_args!(
                    "the card has it in {}, and has taken up {} send WQEs",
                    status.state, status.send_wqe_counter
                ));
            }
        }
    }

    /// Waits for a send and its receive, which may complete in either order, and gives the receive.
    pub(super) async fn delivery(&mut self, set: &mut QueueSet<P>) -> Result<Completion, Fault> {
        let both = [self.success(set).await?, self.success(set).await?];
        both.into_iter()
            .find(Completion::is_receive)
            .ok_or(Fault::Wrong("kind of completion"))
    }

    /// Sends a pattern from the near end to a receive of the far one.
    pub(super) async fn exchange(
        &mut self,
        pair: &mut Loop<P>,
        seed: u8,
        len: usize,
    ) -> Result<(), Fault> {
        pair.set.receive(pair.far, 0, self.blank(len)?)?;
        pair.set
            .post(pair.near, Request::send(self.patterned(seed, len)?))?;
        verify(received(&self.delivery(&mut pair.set).await?), seed, len)
    }

    /// Waits for an event of the card, and passes over any other.
    pub(super) async fn event(
        &mut self,
        what: &'static str,
        wanted: impl Fn(driver::Event) -> bool,
    ) -> Result<(), Fault> {
        self.driver
            .until(DATA_WAIT, what, |node| {
                Ok(has_event(node, &wanted).then_some(()))
            })
            .await
    }
}

pub(super) fn has_event<P: Platform>(
    node: &mut Node<P>,
    wanted: impl Fn(driver::Event) -> bool,
) -> bool {
    core::iter::from_fn(|| node.next_event())
        .any(|event| matches!(event, Event::Device(event) if wanted(event)))
}

/// Never zero, and with a prime period, so that missing, stale and misplaced bytes all show.
pub(super) fn pattern(seed: u8) -> impl Iterator<Item = u8> {
    (1..=251).cycle().skip(seed.into())
}

pub(super) fn received(completion: &Completion) -> &[u8] {
    completion.buffer().map_or(&[], |buffer| buffer)
}

pub(super) fn verify(bytes: &[u8], seed: u8, len: usize) -> Result<(), Fault> {
    expect(bytes.len() == len, "length")?;
    bytes
        .iter()
        .zip(pattern(seed))
        .position(|(&byte, value)| byte != value)
        .map_or(Ok(()), |at| Err(Fault::Data(at)))
}

/// Checks all of `memory`, which holds `expected` and then zeros.
pub(super) fn verify_exposed<P: Platform>(
    memory: &Exposed<P>,
    expected: impl Iterator<Item = u8>,
) -> Result<(), Fault> {
    const CHUNK: usize = 128;
    let (mut expected, mut chunk) = (expected.fuse(), [0; CHUNK]);
    for offset in (0..memory.len()).step_by(CHUNK) {
        let chunk = &mut chunk[..CHUNK.min(memory.len() - offset)];
        memory.read(offset, chunk)?;
        if let Some(index) = chunk
            .iter()
            .position(|&byte| byte != expected.next().unwrap_or(0))
        {
            return Err(Fault::Data(offset + index));
        }
    }
    Ok(())
}

pub(super) fn expect(holds: bool, what: &'static str) -> Result<(), Fault> {
    holds.then_some(()).ok_or(Fault::Wrong(what))
}
