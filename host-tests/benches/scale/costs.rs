//! What a crowd of connections costs: the instructions of both nodes, less those of the simulator
//! beneath them.

#[path = "callgrind.rs"]
mod callgrind;

use std::env;

use anyhow::Result;
use bareverbs_host_tests::crowd::Crowd;

use self::callgrind::end_of_step;

const IDLE_POLLS: usize = 1000;

/// What to count.
#[derive(Clone, Copy)]
pub(crate) enum Steps {
    /// Making connections, using them, leaving them idle and closing them.
    Usual,
    /// Single polls of a node that is flooded, and then loses its card.
    Longest,
}

impl Steps {
    /// Asks the process under callgrind for them.
    fn flag(self) -> &'static str {
        match self {
            Self::Usual => "--usual=",
            Self::Longest => "--longest=",
        }
    }
}

/// Does the work if this process is the one under callgrind, and says whether it was.
pub(crate) fn work_if_asked() -> bool {
    let count =
        |steps: Steps| env::args().find_map(|it| it.strip_prefix(steps.flag())?.parse().ok());
    (count(Steps::Usual)
        .map(usual)
        .or_else(|| count(Steps::Longest).map(longest)))
    .is_some()
}

fn longest(count: usize) {
    let mut crowd = Crowd::new(count);
    let frames = crowd.tap();
    crowd.add_addresses();
    crowd.connect();
    end_of_step("start", 0);
    crowd.flood(&frames, || end_of_step("longest_poll_flooded", 1));
    crowd.fail(|| end_of_step("longest_poll_failing", 1));
}

fn usual(count: usize) {
    let mut crowd = Crowd::new(count);
    crowd.add_addresses();
    end_of_step("start", 0);
    crowd.connect();
    end_of_step("connection_made", count);
    end_of_step("completion", crowd.exchange());
    crowd.settle();
    end_of_step("rest", 0);
    crowd.idle(IDLE_POLLS);
    end_of_step("idle_poll", IDLE_POLLS);
    crowd.close();
    end_of_step("connection_closed", count);
}

/// Each step's key, and its instructions for each operation: the most, if it was repeated.
pub(crate) fn measure(count: usize, steps: Steps) -> Result<Vec<(String, f64)>> {
    callgrind::measure("*crowd::metered", &format!("{}{count}", steps.flag()))
}
