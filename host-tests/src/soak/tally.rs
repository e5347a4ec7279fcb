//! What runs went through.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use bareverbs::Instant;

macro_rules! kinds {
    ($(#[$doc:meta])* $kind:ident: $($name:ident = $text:literal,)*) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum $kind {
            $(#[doc = $text] $name,)*
        }

        impl $kind {
            const ALL: &[(Self, &str)] = &[$((Self::$name, $text)),*];
        }
    };
}

kinds! {
    /// A kind of work, or of ending, that puts a promise to the test.
    Feature:
    Atomic = "atomics",
    ChannelMessage = "messages on channels",
    ChannelEnd = "channels read to their end",
    Datagram = "datagrams echoed",
    SharedReceive = "messages in shared receives",
    NonCoherentHosts = "runs on hosts with non-coherent caches",
    Disconnect = "disconnections that delivered a backlog",
    Drop = "drops and releases that delivered a backlog",
    Shutdown = "connections whose backlog a shutdown delivered",
    LingerExpired = "closings that gave up on a peer with no receives, and said so",
    Abort = "aborts that did not wait for such a peer",
    DeadPeer = "connections that the keep-alive ended",
    SilentPeer = "connections that outlasted a peer which was not polled for over 30 s",
}

kinds! {
    /// A kind of fault, counted only if it hit something live or its effect was seen.
    Bite:
    Loss = "frames lost on a plugged cable",
    Duplication = "frames doubled",
    Reordering = "frames held back",
    Corruption = "frames damaged",
    CablePull = "cables pulled from an active port",
    ManagerRestart = "restarts of the master subnet manager",
    Renumbering = "changes of an active port's LID",
    ClientReboot = "power cuts under a connection's client",
    ServerReboot = "power cuts under a connection's server",
    Shutdown = "shutdowns and exits under a connection",
    Stall = "programs that stopped polling under a connection",
    ReleaseInMidMessage = "connections released with a shared receive half filled",
    LongDatagram = "datagrams that were too long for their receive",
    Stranger = "datagrams from a stranger",
    FailedCommand = "firmware commands that failed",
    HungCommand = "firmware commands that timed out",
    Overrun = "completion queues that overran",
    Crash = "fatal firmware errors",
    Vanishing = "cards that read as all ones",
    Reset = "resets that the driver had not asked for",
    FullCardTable = "operations that met a full table of the card",
    FullConnectionTable = "operations that met a full table of connections",
    NoDmaMemory = "operations that got no DMA memory",
    NoTableMemory = "operations that got no table memory",
}

/// What one run, or several, went through.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Ends of connections that came up.
    pub connections: u64,
    /// Requests and receives that completed.
    pub completions: u64,
    /// Those of them that failed or were flushed.
    pub failures: u64,
    /// How often each kind of work was done.
    pub features: BTreeMap<Feature, u64>,
    /// How often each kind of fault took effect.
    pub bites: BTreeMap<Bite, u64>,
    /// The longest that traffic took to resume on every node after the faults, in virtual time.
    pub slowest_recovery: Duration,
    /// A hash of every event and completion, and of when it came.
    pub digest: u64,
}

impl Tally {
    /// Adds another run.
    pub fn add(&mut self, run: &Self) {
        self.connections += run.connections;
        self.completions += run.completions;
        self.failures += run.failures;
        for (&feature, &count) in &run.features {
            *self.features.entry(feature).or_default() += count;
        }
        for (&bite, &count) in &run.bites {
            self.count(bite, count);
        }
        self.slowest_recovery = self.slowest_recovery.max(run.slowest_recovery);
        self.mix(run.digest);
    }

    /// The kinds of work and of fault that never came about.
    pub fn missing(&self) -> Vec<&'static str> {
        let missing = self.rows().filter(|&(count, _)| count == 0);
        missing.map(|(_, text)| text).collect()
    }

    fn rows(&self) -> impl Iterator<Item = (u64, &'static str)> {
        let row = |count: Option<&u64>, text| (count.copied().unwrap_or(0), text);
        let (features, bites) = (Feature::ALL.iter(), Bite::ALL.iter());
        let features = features.map(move |(kind, text)| row(self.features.get(kind), *text));
        features.chain(bites.map(move |(kind, text)| row(self.bites.get(kind), *text)))
    }

    pub(super) fn note(&mut self, feature: Feature) {
        *self.features.entry(feature).or_default() += 1;
    }

    pub(super) fn count(&mut self, bite: Bite, times: u64) {
        if times > 0 {
            *self.bites.entry(bite).or_default() += times;
        }
    }

    fn mix(&mut self, value: impl Hash) {
        let mut hasher = DefaultHasher::new();
        (self.digest, value).hash(&mut hasher);
        self.digest = hasher.finish();
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:>9} connection ends came up", self.connections)?;
        writeln!(f, "{:>9} completions", self.completions)?;
        writeln!(f, "{:>9} of them failed or flushed", self.failures)?;
        for (count, text) in self.rows() {
            writeln!(f, "{count:>9} {text}")?;
        }
        let recovery = self.slowest_recovery.as_secs_f64();
        writeln!(f, "{recovery:>7.1} s the slowest recovery, in virtual time")?;
        write!(f, "digest {:016x}", self.digest)
    }
}

/// One run's tally, and its story for whoever must find out why it failed.
pub(super) struct Journal {
    pub(super) now: Instant,
    pub(super) tally: Tally,
    pub(super) story: Vec<String>,
}

impl Journal {
    pub(super) fn new() -> Self {
        Self {
            now: Instant::ZERO,
            tally: Tally::default(),
            story: Vec::new(),
        }
    }

    pub(super) fn tell(&mut self, what: impl fmt::Display) {
        let seconds = self.now.since(Instant::ZERO).as_secs_f64();
        let line = format!("{seconds:>11.6} {what}");
        self.tally.mix(&line);
        self.story.push(line);
    }

    pub(super) fn bite_if(&mut self, happened: bool, bite: Bite) {
        self.tally.count(bite, happened.into());
    }

    pub(super) fn note_if(&mut self, happened: bool, feature: Feature) {
        if happened {
            self.tally.note(feature);
        }
    }

    pub(super) fn completion(&mut self, end: usize, id: u64, succeeded: bool) {
        self.tally.completions += 1;
        self.tally.failures += u64::from(!succeeded);
        self.tally.mix((self.now.as_nanos(), end, id, succeeded));
    }
}
