//! The rules a driver must keep, and the record of those it broke.

use std::fmt;
use std::time::Duration;

macro_rules! rules {
    ($(#[doc = $summary:literal] $rule:ident,)*) => {
        /// A rule of the hardware interface that silicon enforces badly or not at all.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum Rule {
            $(#[doc = $summary] $rule,)*
        }

        impl Rule {
            /// Every rule that the simulator checks.
            pub const ALL: &[Rule] = &[$(Rule::$rule),*];

            /// The rule, in one sentence.
            pub fn summary(self) -> &'static str {
                match self {
                    $(Rule::$rule => $summary.trim_ascii_start(),)*
                }
            }
        }
    };
}

rules! {
    // The bus, registers and firmware.

    /// The card is only given addresses that the host has mapped for it.
    DmaUnmapped,
    /// Bus mastering is on whenever the card has to reach memory.
    BusMasterOff,

    // Queues, memory keys and the transport.

    /// A context's ICM pages are mapped for as long as the card owns it.
    IcmUnmapped,
    /// The platform is given back only what it handed out, and windows are used within their bounds.
    PlatformMisuse,
    /// A cache line is not discarded while it holds a store that was never written back.
    CachedStoreLost,
}

/// One breach of a [`Rule`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// The rule that was broken.
    pub rule: Rule,
    /// What the card saw, and what it expected.
    pub message: String,
    /// The simulated time of the breach.
    pub at: Duration,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (seconds, rule) = (self.at.as_secs_f64(), self.rule);
        write!(f, "[{seconds:.6} s] {rule:?}: {}", self.message)
    }
}

/// The violations so far. A driver that breaks a rule in a loop must not exhaust memory, so only
/// the first few breaches of each rule are kept.
#[derive(Debug, Default)]
pub(crate) struct Violations(Vec<Violation>);

impl Violations {
    const KEPT_PER_RULE: usize = 16;

    pub(crate) fn record(&mut self, rule: Rule, at: Duration, message: impl fmt::Display) {
        if self.0.iter().filter(|seen| seen.rule == rule).count() < Self::KEPT_PER_RULE {
            let message = message.to_string();
            self.0.push(Violation { rule, message, at });
        }
    }

    pub(crate) fn as_slice(&self) -> &[Violation] {
        &self.0
    }

    pub(crate) fn take(&mut self) -> Vec<Violation> {
        std::mem::take(&mut self.0)
    }
}
