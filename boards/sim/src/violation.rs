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
    /// Memory that firmware or an EQ holds is freed only after it is taken back, or after a reset.
    FreedInUse,
    /// A BAR is used only with memory decoding on, and after a reset only once it is restored.
    DecodingOff,
    /// Configuration words 0x58 and 0x5c are never written.
    ConfigGateway,
    /// Registers are accessed in whole, aligned 32-bit words.
    RegisterWidth,
    /// Only the registers that Linux or iPXE uses are touched.
    UnknownRegister,
    /// The reset register is given big-endian 1 or 0x01000001.
    ResetValue,
    /// A card that is resetting gets only configuration reads.
    AccessDuringReset,
    /// The reset semaphore is not read between a reset and `RUN_FW`.
    ResetSemaphoreHeld,
    /// The command register is not written while its go bit is set.
    CommandRegisterBusy,
    /// Each command flips the toggle bit.
    CommandToggle,
    /// Commands come in the order that bring-up and tear-down need.
    CommandOrder,
    /// A command asks for an event only while an EQ takes command events.
    CommandEventUnmapped,
    /// Mailboxes are aligned.
    MailboxAlignment,
    /// A `MAP_*` mailbox holds 1 to 256 blocks, each aligned to its size and inside ICM.
    MapEntry,
    /// No host page or ICM address is mapped twice.
    MappedTwice,
    /// The firmware area and auxiliary ICM get all the pages that firmware asked for.
    AreaTooSmall,
    /// `INIT_HCA` stays within the limits and features that the card reports.
    HcaOptions,
    /// ICM tables hold firmware's entries, are aligned to their size, fit and do not overlap.
    IcmLayout,
    /// ICM is not unmapped under a context that the card owns.
    IcmInUse,
    /// The lowest QPs, CQs, SRQs, EQs and MPT entries are left to firmware.
    ReservedNumber,
    /// CQ, SRQ and EQ numbers lie within their tables.
    NumberOutOfRange,
    /// EQ commands name the right EQ, with a valid context and present MTT entries.
    EqContext,
    /// The first 128 UAR pages get only EQ doorbells, with an index that the EQ has reached.
    EqDoorbell,
    /// An EQ's consumer index is updated before the ring fills.
    EqOverrun,
    /// The first EQ is made before a port is opened.
    PortBeforeEq,
    /// Port commands name a port that exists, in the form for its link layer, with valid settings.
    PortCommand,
    /// SMInfo is kept away from `MAD_IFC`.
    SmInfoToFirmware,
    /// Multicast entries and their links lie in the table, and list no more members than fit.
    MulticastEntry,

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
