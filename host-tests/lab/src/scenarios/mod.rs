//! The list of scenarios, in the order that a plain `cargo lab` runs them.

mod script;

use anyhow::Result;

use crate::Lab;

pub(crate) const SCENARIOS: &[Scenario] = &[Scenario::new(
    "script",
    "your own shell scripts, in one or two guests",
    script::run,
)
.with_arguments()
.when(When::Named)];

pub(crate) struct Scenario {
    pub(crate) name: &'static str,
    pub(crate) summary: &'static str,
    pub(crate) run: fn(&Lab) -> Result<()>,
    pub(crate) takes_arguments: bool,
    pub(crate) when: When,
}

/// Whether a plain `cargo lab` runs a scenario.
#[derive(Clone, Copy)]
pub(crate) enum When {
    Always,
    Named,
    /// Unless this gives a reason, which is printed.
    Unless(fn() -> Option<String>),
}

impl Scenario {
    const fn new(name: &'static str, summary: &'static str, run: fn(&Lab) -> Result<()>) -> Self {
        Self {
            name,
            summary,
            run,
            takes_arguments: false,
            when: When::Always,
        }
    }

    /// It reads [`Lab::arguments`].
    const fn with_arguments(mut self) -> Self {
        self.takes_arguments = true;
        self
    }

    const fn when(mut self, when: When) -> Self {
        self.when = when;
        self
    }
}
