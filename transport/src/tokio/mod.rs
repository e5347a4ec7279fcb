//! The [`asynch`] handles for Tokio: they are `Send`, a task of their own runs the node, and
//! channels are [`AsyncRead`](tokio::io::AsyncRead) and [`AsyncWrite`](tokio::io::AsyncWrite).

mod io;

use core::future::poll_fn;
use core::pin::pin;
use core::task::Poll;
use core::time::Duration;
use std::io::ErrorKind;
use std::os::fd::BorrowedFd;
use std::sync::{Mutex, PoisonError};

use tokio::net::unix::pipe::Receiver;

use crate::asynch::{self, Lock};
use crate::{Node, Platform};

/// Tokio's timers count milliseconds, and a firmware command ends much sooner.
const SHORTEST_SLEEP: Duration = Duration::from_micros(200);

/// A mutex, so that tasks can be on any thread. None is held across an `await`.
#[derive(Debug)]
pub enum Threads {}

impl Lock for Threads {
    type Cell<T> = Mutex<T>;

    fn new<T>(value: T) -> Mutex<T> {
        Mutex::new(value)
    }

    #[inline]
    fn with<T, R>(cell: &Mutex<T>, action: impl FnOnce(&mut T) -> R) -> R {
        // Only a closure of the program's can have panicked, between two whole steps of ours.
        action(&mut cell.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// A node, from [`spawn`].
pub type AsyncNode<P> = asynch::AsyncNode<P, Threads>;
/// A connection or a datagram endpoint.
pub type AsyncConnection<P> = asynch::AsyncConnection<P, Threads>;
/// An address that is listened on.
pub type AsyncListener<P> = asynch::AsyncListener<P, Threads>;
/// A shared receive queue.
#[cfg(feature = "srq")]
pub type AsyncSrq<P> = asynch::AsyncSrq<P, Threads>;
/// Messages or a stream of bytes.
pub type AsyncChannel<P> = asynch::AsyncChannel<P, Threads>;
/// The half of a channel that receives.
pub type ChannelReader<P> = asynch::ChannelReader<P, Threads>;
/// The half of a channel that sends.
pub type ChannelWriter<P> = asynch::ChannelWriter<P, Threads>;

/// Spawns the task that runs `node`. It shuts the node down and ends when every handle has been dropped,
/// or with the runtime.
///
/// # Panics
///
/// Outside a runtime that has its I/O and time drivers.
pub fn spawn<P: Platform>(node: Node<P>) -> std::io::Result<AsyncNode<P>> {
    // So that the caller gets that panic, and not the task.
    drop(tokio::time::sleep(Duration::ZERO));
    let fd = node.notifier().and_then(|notifier| notifier.fd());
    let fd = fd
        .as_ref()
        .map(BorrowedFd::try_clone_to_owned)
        .transpose()?;
    // Only its readiness is used, which this gives of any descriptor without `unsafe`.
    let interrupts = fd.map(Receiver::from_owned_fd_unchecked);
    let (interrupts, node) = (interrupts.transpose()?, AsyncNode::with_lock(node)?);
    tokio::spawn(run(Runner(node.clone()), interrupts));
    Ok(node)
}

/// Stops the node if its task is dropped with the runtime, so that no handle waits for it in vain.
struct Runner<P: Platform>(AsyncNode<P>);

impl<P: Platform> Drop for Runner<P> {
    fn drop(&mut self) {
        self.0.stop();
    }
}

/// Unlike [`AsyncNode::run`] it outlasts a failure, after which the program may restart the node.
async fn run<P: Platform>(runner: Runner<P>, interrupts: Option<Receiver>) {
    let node = &runner.0;
    let mut is_abandoned = false;
    loop {
        is_abandoned = is_abandoned || node.wind_down();
        let (until, flow) = poll_fn(|context| Poll::Ready(node.turn(context))).await;
        if is_abandoned && flow.is_break() {
            return;
        }
        let pause = until.since(node.peek(Node::now));
        if pause < SHORTEST_SLEEP {
            tokio::task::yield_now().await;
            continue;
        }
        let mut timer = pin!(tokio::time::sleep(pause));
        poll_fn(|context| {
            if let Some(fd) = &interrupts
                && fd.poll_read_ready(context).is_ready()
            {
                // The next turn reads it empty.
                _ = fd.try_io(|| Err::<(), _>(ErrorKind::WouldBlock.into()));
                return Poll::Ready(());
            }
            match node.is_wanted(context) {
                true => Poll::Ready(()),
                false => timer.as_mut().poll(context),
            }
        })
        .await;
        tokio::task::consume_budget().await;
    }
}
