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

pub(super) struct Driver<P: Platform>(pub(super) Node<P>);

impl<P: Platform> Driver<P> {
    /// Polls the node until `probe` has a value.
    pub(super) async fn until<T>(
        &mut self,
        wait: Duration,
        what: &'static str,
        mut probe: impl FnMut(&mut Node<P>) -> Result<Option<T>, Fault>,
    ) -> Result<T, Fault> {
        let node = &mut self.0;
        let deadline = node.now() + wait;
        loop {
            let now = node.now();
            let next = node.poll(now);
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
        self.0.begin_shutdown();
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
        let mut pending = operation(self.0.device_mut()).map_err(Into::into)?;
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
    pub(super) driver: &'a mut Driver<P>,
    pub(super) status: PortStatus,
    pub(super) path: Path,
    pub(super) pd: Pd,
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
        Ok(self.driver.0.device().capabilities().require(feature)?)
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
        self.driver
            .ask(|device| device.create_qp(set, &self.pd, options))
            .await
    }

    pub(super) async fn join(
        &mut self,
        mut set: QueueSet<P>,
        near: &QpOptions,
        far: &QpOptions,
    ) -> Result<Loop<P>, Fault> {
        let (near, far) = (
            self.qp(&mut set, near).await?,
            self.qp(&mut set, far).await?,
        );
        for (qp, peer) in [(near, far), (far, near)] {
            let route = Route::new(
                self.path,
                peer.number(),
                self.status.max_mtu.min(Mtu::Bytes1024),
            );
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
        Ok(self.driver.0.buffer(len)?)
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
        self.driver
            .until(DATA_WAIT, "a completion", |_| Ok(set.poll()))
            .await
    }

    pub(super) async fn success(&mut self, set: &mut QueueSet<P>) -> Result<Completion, Fault> {
        let completion = self.completion(set).await?;
        completion.status()?;
        Ok(completion)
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
