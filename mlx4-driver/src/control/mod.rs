//! Whatever takes several firmware commands, or time: reset, bring-up, queued operations, tear-down.
//!
//! Each is an `async fn` that reads top to bottom. Together they are one [`Task`], which
//! `Device::poll` polls; it needs no executor, waker or heap.

mod required;
mod reset;
mod run;
mod start;
mod stop;
mod task;

use core::convert::Infallible;
use core::time::Duration;

use bareverbs_hal::{Instant, OutOfTableMemory, Platform};

use self::task::Cx;
pub(crate) use self::task::{TASK_BYTES, Task};
use crate::Error;
use crate::hca::{Hca, Phase};

/// Queue sets have been told to stop. One on another core may be in the middle of a post.
const DOORBELL_GRACE: Duration = Duration::from_millis(1);

pub(crate) fn spawn<P: Platform>(platform: &mut P) -> Result<Task<P>, OutOfTableMemory> {
    Task::new(platform, life)
}

async fn life<P: Platform>(cx: Cx<P>) -> Infallible {
    loop {
        if let Err(error) = serve(&cx).await {
            cx.with(|hca| {
                hca.fail(error);
                hca.disable_interrupts();
            });
        }
        cx.with(reset::release);
        while cx.phase() == Phase::Stopped {
            match cx.with(Hca::free_one_dropped) {
                true => cx.spend_step().await,
                false => cx.pause(Instant::NEVER).await,
            }
        }
    }
}

/// From claiming the card until it holds nothing of ours. An error means that it could not be reset.
async fn serve<P: Platform>(cx: &Cx<P>) -> Result<(), Error> {
    if cx.with(|hca| hca.phase() == Phase::Aborting && !hca.card_is_live) {
        return Ok(());
    }
    cx.with(reset::claim)?;
    reset::reset(cx).await?;
    if cx.phase() == Phase::Aborting {
        return Ok(());
    }
    let Err(error) = operate(cx).await else {
        return Ok(());
    };
    // A shutdown during bring-up ends it with an error too, but is no fault.
    if cx.phase() != Phase::Aborting {
        cx.with(|hca| hca.fail(error));
    }
    cx.sleep_until(cx.now() + DOORBELL_GRACE).await;
    reset::reset(cx).await
}

/// An error means that the card needs a reset.
async fn operate<P: Platform>(cx: &Cx<P>) -> Result<(), Error> {
    start::bring_up(cx).await?;
    run::run(cx).await?;
    stop::tear_down(cx).await
}
