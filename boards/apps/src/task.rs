//! Lets a program that is written as a future be stepped like any other, with no executor.

use core::future::poll_fn;
use core::pin::pin;
use core::task::{Context, Poll, Waker};
use core::time::Duration;

use bareverbs::hal::Platform;
use bareverbs::{Error, Instant, Node};

/// Other tasks of the thread wait meanwhile.
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

/// Pauses the platform, until `until` at the latest, and then lets other tasks have a turn.
pub(crate) async fn breathe<P: Platform>(node: &mut Node<P>, until: Instant) -> Result<(), Error> {
    node.sleep(until.min(node.now() + LONGEST_PAUSE))?;
    let mut yielded = false;
    poll_fn(|context| {
        if core::mem::replace(&mut yielded, true) {
            return Poll::Ready(Ok(()));
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}

/// Steps `program` until it ends, or until `between_steps` fails, which drops it.
pub fn run_while<T, E>(
    program: impl Future<Output = T>,
    mut between_steps: impl FnMut() -> Result<(), E>,
) -> Result<T, E> {
    let mut program = pin!(program);
    loop {
        match program
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
        {
            Poll::Ready(value) => return Ok(value),
            Poll::Pending => between_steps()?,
        }
    }
}

/// Steps `program` until it ends.
pub fn run<T>(program: impl Future<Output = T>) -> T {
    let Ok(value) = run_while(program, || Ok::<(), core::convert::Infallible>(()));
    value
}
