//! The client of the subnet administrator: paths and multicast groups.
//!
//! Callers ask the same question until it is answered. Equal questions share one query, and a
//! question that gets no answer is repeated with backoff and jitter, so that a whole rack which
//! starts at once does not keep asking in step. A join is repeated until it succeeds or is left.

#![forbid(unsafe_code)]

mod records;
#[cfg(test)]
mod tests;

use core::task::Poll;
use core::time::Duration;

use bareverbs_hal::{Instant, OutOfTableMemory, TableMemory};
use bareverbs_mlx4::{Gid, PKey, QKey};

use self::records::{Form, Record};
use crate::ServiceId;
use crate::list::List;
use crate::path::{AddressVector, LocalPort, Path, full_member};
use crate::random::Random;
use crate::wire::{Mad, class, sa, status};

const ATTEMPTS: u8 = 8;
/// Each later wait is twice as long, up to the longest, and all are up to half as long again.
const FIRST_WAIT: Duration = Duration::from_millis(128);
const LONGEST_WAIT: Duration = Duration::from_millis(2048);
/// The longest wait once a join has failed.
const LONGEST_BACKOFF: Duration = Duration::from_millis(8192);
/// Short, because nothing tells this port when another's LID changes.
const PATH_LIFETIME: Duration = Duration::from_secs(1);
/// An answer that nobody has asked for in this time was for a caller who has given up.
const UNREAD_LIFETIME: Duration = Duration::from_secs(4);

/// Why the subnet administrator gave no path or group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Error {
    /// It knows no such port or group, or the two ports share no partition.
    #[error("the subnet manager knows no such port or group, or none in the partition")]
    NoSuchRecord,
    /// It never answered, or was always busy or not running.
    #[error("the subnet manager was silent, busy or not running {ATTEMPTS} times")]
    NoAnswer,
    /// It refused, with this status.
    #[error("the subnet manager refused with status {0:#06x}")]
    Refused(u16),
    /// Its answer cannot be used.
    #[error("the subnet manager's record has an invalid address or MTU")]
    BadRecord,
    /// The table of memberships is full.
    #[error("the port is in as many multicast groups as `Profile::multicast_attachments` allows")]
    TooManyGroups,
}

/// How to send to a multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Group {
    /// The remote LID and GID are the group's.
    pub(crate) path: Path,
    pub(crate) qkey: QKey,
}

/// How a group is joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "ipoib"), allow(dead_code))]
pub(crate) enum Join {
    /// The manager has made it. It is the model for the others in the partition that its GID names.
    Broadcast,
    /// If it does not exist it is made like the partition's broadcast group. With a Q_Key it is a
    /// program's group, whose MTU and rate are the manager's choice.
    Creating(PKey, Option<QKey>),
}

/// What a path is for. The manager's policy may give each service and class another path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PathQuery {
    pub(crate) destination: Gid,
    /// Without one, the manager finds one that the destination shares.
    pub(crate) partition: Option<PKey>,
    /// Without one, the port's first is tried before that.
    pub(crate) prefers_first: bool,
    pub(crate) service: ServiceId,
    pub(crate) type_of_service: u8,
    /// Linux gives the type of service as the QoS class for IPv4, and else as the traffic class.
    pub(crate) is_ipv4: bool,
}

impl From<Gid> for PathQuery {
    fn from(destination: Gid) -> Self {
        Self {
            destination,
            ..Self::default()
        }
    }
}

#[derive(Clone, Copy)]
enum Kind {
    Path(PathQuery),
    Join(Join),
    Leave,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Path(_) => "path to",
            Self::Join(_) => "joining",
            Self::Leave => "leaving",
        }
    }
}

struct Entry {
    gid: Gid,
    kind: Kind,
    /// The partition to name in the query, if any.
    pkey: Option<PKey>,
    form: &'static Form,
    transaction: u64,
    asked_for: Instant,
    attempts: u8,
    /// None until the first outcome.
    answer: Option<Result<Record, Error>>,
    /// When to ask again.
    due: Instant,
    /// When to forget a path that has been read.
    expiry: Option<Instant>,
}

impl Entry {
    fn ask_anew(&mut self, transaction: u64) {
        (self.transaction, self.attempts, self.due) = (transaction, 0, Instant::ZERO);
        (self.answer, self.expiry) = (None, None);
    }

    fn is_path(&self) -> bool {
        matches!(self.kind, Kind::Path(_))
    }

    fn is_membership(&self) -> bool {
        matches!(self.kind, Kind::Join(_))
    }

    fn is_asking(&self) -> bool {
        match self.answer {
            Some(Err(_)) => self.is_membership(),
            answer => answer.is_none(),
        }
    }

    fn has_expired(&self, now: Instant) -> bool {
        let unread = self.asked_for + UNREAD_LIFETIME;
        self.is_path() && !self.is_asking() && self.expiry.unwrap_or(unread) < now
    }
}

/// The client for one port.
pub(crate) struct Client {
    port: Option<LocalPort>,
    entries: List<Entry>,
    most_groups: usize,
    /// No query is due before this.
    deadline: Instant,
    groups_have_changed: bool,
    random: Random,
}

impl Client {
    /// It can ask nothing until it has been given [room](Self::make_room).
    pub(crate) fn new(random: Random) -> Self {
        Self {
            port: None,
            entries: List::empty(),
            most_groups: 0,
            deadline: Instant::NEVER,
            groups_have_changed: false,
            random,
        }
    }

    /// For `groups`, and a path for each of `connections`, so that none waits for another's.
    pub(crate) fn make_room(
        &mut self,
        memory: &mut dyn TableMemory,
        groups: usize,
        connections: usize,
    ) -> Result<(), OutOfTableMemory> {
        (self.most_groups, self.entries) = (groups, List::growing(memory, groups, connections)?);
        Ok(())
    }

    /// Makes sure of room for one more of the paths that `connections` can want at once.
    pub(crate) fn reserve_path(
        &mut self,
        memory: &mut dyn TableMemory,
        connections: usize,
    ) -> Result<(), OutOfTableMemory> {
        (self.entries).grow_if_full(memory, self.most_groups + connections)
    }

    /// With room for 12 groups and 4 paths.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn for_tests(random: Random) -> Self {
        let mut client = Self::new(random);
        client.make_room(&mut bareverbs_hal::Heap, 12, 4).unwrap();
        client
    }

    pub(crate) fn table_bytes(groups: usize, connections: usize) -> usize {
        List::<Entry>::growing_bytes(groups, connections)
    }

    fn position(&self, is_wanted: &dyn Fn(&Entry) -> bool) -> Option<usize> {
        self.entries.iter().position(is_wanted)
    }

    /// Follows the port; None unless it is active. Questions wait while it is not.
    pub(crate) fn set_port(&mut self, port: Option<LocalPort>) {
        if self.port != port {
            self.port = port;
            self.reregister();
        }
    }

    /// Forgets every answer and joins every group again, as a new or restarted manager asks.
    pub(crate) fn reregister(&mut self) {
        self.entries.retain(|entry| {
            let is_wanted = entry.is_membership() || entry.is_asking();
            entry.ask_anew(self.random.next());
            is_wanted
        });
        self.groups_have_changed = true;
        self.plan();
    }

    pub(crate) fn path(
        &mut self,
        now: Instant,
        query: impl Into<PathQuery>,
    ) -> Poll<Result<Path, Error>> {
        let (query, Some(port)) = (query.into(), self.port) else {
            return Poll::Pending;
        };
        self.entries.retain(|entry| !entry.has_expired(now));
        let is_same = |entry: &Entry| matches!(entry.kind, Kind::Path(old) if old == query);
        let Some(index) = self.position(&is_same) else {
            let pkey = query.partition.or(query.prefers_first.then_some(port.pkey));
            let kind = Kind::Path(query);
            self.add(now, query.destination, kind, pkey, &records::PATH);
            return Poll::Pending;
        };
        let entry = &mut self.entries[index];
        entry.asked_for = now;
        if let Some(answer) = entry.answer {
            // An error lasts only this instant, so that all who wait see it and a later question
            // is asked anew.
            let expiry = answer.map_or(now, |_| now + PATH_LIFETIME);
            entry.expiry.get_or_insert(expiry);
        }
        self.outcome(index).map_ok(|answer| answer.path)
    }

    /// Forgets the paths to a port that could not be reached by them.
    pub(crate) fn forget_paths(&mut self, destination: Gid) {
        self.entries
            .retain(|entry| !(entry.gid == destination && entry.expiry.is_some()));
    }

    /// Joins `group`, and keeps trying to be in it until it is [left](Self::leave_unless).
    #[cfg_attr(not(feature = "ipoib"), allow(dead_code))]
    pub(crate) fn join(
        &mut self,
        now: Instant,
        group: Gid,
        how: Join,
    ) -> Poll<Result<Group, Error>> {
        let (pkey, form) = match how {
            Join::Broadcast => (
                PKey::new((group.prefix() >> u16::BITS) as u16),
                &records::JOIN,
            ),
            Join::Creating(pkey, _) => (pkey, &records::CREATE),
        };
        if let Some(index) = self.position(&|entry| entry.gid == group && entry.is_membership()) {
            return self.outcome(index);
        }
        let groups = self.entries.iter().filter(|entry| entry.is_membership());
        if groups.count() == self.most_groups {
            return Poll::Ready(Err(Error::TooManyGroups));
        }
        // A leave that is still being repeated would undo the join.
        self.entries.retain(|entry| entry.gid != group);
        self.add(now, group, Kind::Join(how), Some(pkey), form);
        Poll::Pending
    }

    /// Leaves each group that is no longer wanted.
    #[cfg_attr(not(feature = "ipoib"), allow(dead_code))]
    pub(crate) fn leave_unless(&mut self, is_wanted: &dyn Fn(Gid) -> bool) {
        self.entries.retain(|entry| {
            if !entry.is_membership() || is_wanted(entry.gid) {
                return true;
            }
            let was_refused = matches!(entry.answer, Some(Err(why)) if why != Error::NoAnswer);
            (entry.kind, entry.form) = (Kind::Leave, &records::LEAVE);
            entry.ask_anew(self.random.next());
            !was_refused
        });
        self.plan();
    }

    /// Whether a join may have a new outcome since the last call.
    #[cfg_attr(not(feature = "ipoib"), allow(dead_code))]
    pub(crate) fn take_group_change(&mut self) -> bool {
        core::mem::take(&mut self.groups_have_changed)
    }

    fn add(&mut self, now: Instant, gid: Gid, kind: Kind, pkey: Option<PKey>, form: &'static Form) {
        let entry = Entry {
            gid,
            kind,
            // The manager knows which kind of member the port is.
            pkey: pkey.map(full_member),
            form,
            transaction: self.random.next(),
            asked_for: now,
            attempts: 0,
            answer: None,
            due: Instant::ZERO,
            expiry: None,
        };
        // There is a place for each caller, and callers keep asking, so what was asked for longest
        // ago is wanted no more.
        self.entries
            .push_over(entry, |old| (!old.is_membership()).then_some(old.asked_for));
        self.plan();
    }

    fn outcome(&self, index: usize) -> Poll<Result<Group, Error>> {
        let entry = &self.entries[index];
        // A change of the port forgets every answer, so there is none without one.
        let (Some(answer), Some(port)) = (&entry.answer, &self.port) else {
            return Poll::Pending;
        };
        Poll::Ready(answer.map(|record| record.to_group(port, entry.gid)))
    }

    /// Takes a response. Late and repeated ones, and those not from the manager, change nothing.
    pub(crate) fn receive(&mut self, from: &AddressVector, mad: &Mad) {
        let is_ours = self
            .port
            .as_ref()
            .is_some_and(|port| port.manager_lid == from.remote_lid)
            && mad.header.class == class::SUBNET_ADMINISTRATION
            && mad.is_response()
            && mad.has_known_version();
        let transaction = mad.header.transaction.get();
        let awaits = |entry: &Entry| entry.transaction == transaction && entry.is_asking();
        let Some(index) = self.position(&awaits).filter(|_| is_ours) else {
            return log!(
                debug,
                "dropped {} from {}: it answers no open query to the manager",
                mad.summary(),
                from.peer()
            );
        };
        let entry = &mut self.entries[index];
        let is_busy = || {
            log!(
                debug,
                "the SA is busy or not running: status {:#06x}",
                mad.status()
            )
        };
        let answer = match mad.status() {
            busy if busy & status::BUSY != 0 => return is_busy(),
            sa::status::NO_RESOURCES if entry.is_path() => return is_busy(),
            // A Linux host answers so while its manager is not running, as during a restart.
            status::UNSUPPORTED => return is_busy(),
            status::OK => entry.form.read(mad).ok_or(Error::BadRecord),
            sa::status::NO_RECORDS
            | sa::status::INVALID_GID
            | sa::status::INSUFFICIENT_COMPONENTS => Err(Error::NoSuchRecord),
            other => Err(Error::Refused(other)),
        };
        let is_free = matches!(entry.kind, Kind::Path(query) if query.partition.is_none());
        if is_free && mad.status() == sa::status::NO_RECORDS && entry.pkey.take().is_some() {
            entry.ask_anew(self.random.next());
        } else {
            self.settle(index, answer);
        }
        self.plan();
    }

    fn settle(&mut self, index: usize, answer: Result<Record, Error>) {
        let entry = &mut self.entries[index];
        match answer {
            Ok(_) => log!(debug, "{} {}: done", entry.kind.name(), entry.gid),
            Err(why) => log!(debug, "{} {}: {}", entry.kind.name(), entry.gid, why),
        }
        entry.answer = Some(answer);
        self.groups_have_changed |= entry.is_membership();
        self.entries
            .retain(|entry| entry.answer.is_none() || !matches!(entry.kind, Kind::Leave));
    }

    /// The broadcast group of the partition in which `entry` would create a group.
    fn model(&self, entry: &Entry) -> Option<&Entry> {
        let Kind::Join(Join::Creating(..)) = entry.kind else {
            return None;
        };
        self.entries.iter().find(|model| {
            matches!(model.kind, Kind::Join(Join::Broadcast)) && model.pkey == entry.pkey
        })
    }

    /// The entry whose next attempt comes first.
    fn next(&self) -> Option<(usize, &Entry)> {
        // A group made like the last manager's broadcast group would be one that Linux cannot join.
        let lacks_model = |entry| {
            self.model(entry)
                .is_some_and(|model| matches!(model.answer, None | Some(Err(Error::NoAnswer))))
        };
        let entries = self.entries.iter().enumerate();
        entries
            .filter(|(_, entry)| self.port.is_some() && entry.is_asking() && !lacks_model(entry))
            .min_by_key(|(_, entry)| entry.due)
    }

    fn plan(&mut self) {
        self.deadline = self.next().map_or(Instant::NEVER, |(_, entry)| entry.due);
    }

    /// Writes the next query that is due to `mad`, and says where it goes.
    pub(crate) fn transmit(&mut self, now: Instant, mad: &mut Mad) -> Option<AddressVector> {
        while self.deadline <= now {
            let ((index, entry), port) = self.next().zip(self.port)?;
            if entry.attempts == ATTEMPTS && entry.answer.is_none() {
                self.settle(index, Err(Error::NoAnswer));
                self.plan();
                continue;
            }
            let model = self.model(entry).and_then(|model| model.answer?.ok());
            entry.form.write(&port, entry, model.as_ref(), mad);
            log!(
                debug,
                "{} {}: asking LID {}",
                entry.kind.name(),
                entry.gid,
                port.manager_lid
            );
            let longest = entry.answer.map_or(LONGEST_WAIT, |_| LONGEST_BACKOFF);
            let wait = (FIRST_WAIT.as_nanos() as u64) << entry.attempts;
            let wait = wait.min(longest.as_nanos() as u64);
            let jitter = self.random.next() % (wait / 2);
            let entry = &mut self.entries[index];
            entry.attempts = ATTEMPTS.min(entry.attempts + 1);
            entry.due = now + Duration::from_nanos(wait + jitter);
            self.plan();
            return Some(AddressVector {
                service_level: port.manager_service_level,
                ..AddressVector::to_lid(port.number, port.manager_lid)
            });
        }
        None
    }

    /// When to call [`Client::transmit`] again.
    #[inline]
    pub(crate) fn deadline(&self) -> Instant {
        self.deadline
    }
}
