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
    /// Registered memory stays mapped for as long as a request or a peer uses it.
    RegisteredMemoryFreed,
    /// A BAR is used only with memory decoding on, and after a reset only once it is restored.
    DecodingOff,
    /// BARs are sized with memory decoding off.
    BarSizedLive,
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
    /// After a reset, the PCIe payload size is put back before the card is given a command.
    PayloadSize,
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
    /// UAR pages kept for EQs get only their doorbells, with an index that the EQ has reached.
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
    /// What firmware asks for with `OP_REQUIRED` is fetched, done or declined, and answered.
    OperationRequired,

    // Queues, memory keys and the transport.

    /// A context's ICM pages are mapped for as long as the card owns it.
    IcmUnmapped,
    /// A command finds its key, CQ, SRQ or QP in the state that it needs.
    ContextState,
    /// A context's fields are within the card's limits, and name things that exist.
    ContextField,
    /// A CQ or SRQ is destroyed only after the QPs that use it.
    QueueInUse,
    /// An MPT entry's key field selects that entry.
    KeyIndex,
    /// MTT offsets are in bytes and past firmware's entries; entries are present and page-aligned.
    MttEntry,
    /// A fast-registration page list is 64-byte aligned and lies within one page.
    FastRegisterList,
    /// A send ring has its owner bits set and its chunks stamped before `RST2INIT`.
    SendRingUnprepared,
    /// 2 KiB and one more entry of a send ring stay unposted.
    SendHeadroom,
    /// A send WQE's size covers exactly its segments.
    MalformedWqe,
    /// An inline segment does not cross a 64-byte boundary.
    InlineCrossesChunk,
    /// No data segment has a byte count of 0.
    EmptySegment,
    /// Fast registration, invalidation and type 2 binds set the strong-ordering bit.
    StrongOrdering,
    /// A path or address vector suits its port, and names filled entries of the port's tables.
    UnusableAddress,
    /// A connected QP's path has a static rate that the card offers.
    StaticRate,
    /// Headers that software builds agree with their control segment, their QP and their length.
    SoftwareHeaders,
    /// A doorbell names a queue that belongs to its UAR.
    DoorbellTarget,
    /// A doorbell record is aligned, and holds a count that its queue can have reached.
    DoorbellRecord,
    /// A BlueFlame burst is a whole copy of a posted WQE, with its counter and QP number.
    BlueFlameBurst,
    /// A CQ always keeps one entry spare.
    CqOverrun,
    /// Arming writes the record, then both words of the doorbell, with the right sequence number.
    CqArming,
    /// An SRQ's list stays within its ring, and keeps one entry spare.
    SrqList,
    /// A WQE chunk is stamped in good time; its first word, or an MPT entry's status, is written last.
    StoreOrder,
    /// A barrier comes before each store, doorbell or go bit that lets the card read earlier stores.
    MissingBarrier,
    /// A WQE and its page list are left alone once the owner bit or doorbell record has posted it.
    PostedWqeChanged,
    /// CQ, MPT and MTT entries are not written while the card owns or uses them.
    OwnedEntryChanged,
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
