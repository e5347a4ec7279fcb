//! The hardware addresses of the neighbours that this side has asked for.
//!
//! Only a question of this side's makes an entry, so no traffic from the link can crowd one out,
//! and each connection has room for one, so none waits for another's.

use core::net::IpAddr;
use core::task::Poll;
use core::time::Duration;

use bareverbs_hal::{Instant, OutOfTableMemory, TableMemory};

use super::{LinkAddress, Message, Segment, Unsolicited, is_same};
use crate::list::List;

/// How long a neighbour is asked for, on a link that is known to carry frames.
pub(super) const TIMEOUT: Duration = Duration::from_secs(10);
pub(super) const RETRY_INTERVAL: Duration = Duration::from_millis(500);
pub(super) const LIFETIME: Duration = Duration::from_secs(30);
/// A failure that nobody has read in this time was for a caller who has given up.
const UNREAD_FAILURE: Duration = Duration::from_secs(4);

#[derive(Clone, Copy)]
enum State {
    Asking { since: Instant },
    Found(LinkAddress),
    Silent,
}

pub(super) struct Neighbour {
    address: IpAddr,
    segment: Segment,
    /// The own address that the question comes from.
    source: IpAddr,
    state: State,
    /// When to ask again, or to forget.
    due: Instant,
    wanted_at: Instant,
}

impl Neighbour {
    fn is_asking(&self) -> bool {
        matches!(self.state, State::Asking { .. })
    }
}

pub(super) struct Neighbours {
    entries: List<Neighbour>,
    /// No question is due before this.
    deadline: Instant,
}

impl Neighbours {
    pub(super) fn new(entries: List<Neighbour>) -> Self {
        let deadline = Instant::NEVER;
        Self { entries, deadline }
    }

    pub(super) const fn table_bytes(connections: usize) -> usize {
        List::<Neighbour>::growing_bytes(0, connections)
    }

    pub(super) fn reserve(
        &mut self,
        memory: &mut dyn TableMemory,
        connections: usize,
    ) -> Result<(), OutOfTableMemory> {
        self.entries.grow_if_full(memory, connections)
    }

    /// Forgets the neighbours that were found at such hardware addresses.
    pub(super) fn forget(&mut self, is_stale: &dyn Fn(LinkAddress) -> bool) {
        self.entries
            .retain(|entry| !matches!(entry.state, State::Found(found) if is_stale(found)));
    }

    /// Stops asking from an address that the port is giving up.
    pub(super) fn forget_source(&mut self, source: IpAddr) {
        self.entries
            .retain(|entry| !is_same(&entry.source, &source));
        self.plan();
    }

    /// None if it never answered.
    pub(super) fn find(
        &mut self,
        now: Instant,
        segment: Segment,
        source: IpAddr,
        address: IpAddr,
    ) -> Poll<Option<LinkAddress>> {
        self.entries
            .retain(|entry| entry.is_asking() || now <= entry.due);
        let is_wanted =
            |entry: &&mut Neighbour| entry.segment == segment && is_same(&entry.address, &address);
        let Some(entry) = self.entries.iter_mut().find(is_wanted) else {
            let new = Neighbour {
                address,
                segment,
                source,
                state: State::Asking { since: now },
                due: now,
                wanted_at: now,
            };
            // Callers keep asking, so what was asked for longest ago is wanted no more.
            self.entries.push_over(new, |old| Some(old.wanted_at));
            self.plan();
            return Poll::Pending;
        };
        entry.wanted_at = now;
        match entry.state {
            State::Asking { .. } => Poll::Pending,
            State::Found(hardware) => Poll::Ready(Some(hardware)),
            State::Silent => {
                // All who wait see the failure in this instant; a later question is asked anew.
                entry.due = now;
                Poll::Ready(None)
            }
        }
    }

    /// Says whether anybody has asked for `address`.
    pub(super) fn learn(
        &mut self,
        now: Instant,
        heard_on: Segment,
        address: IpAddr,
        hardware: LinkAddress,
    ) -> bool {
        let mut is_wanted = false;
        for entry in self.entries.iter_mut() {
            // One that answers in several partitions stays in the first.
            let is_elsewhere =
                matches!(entry.state, State::Found(old) if old.partition() != hardware.partition());
            if entry.segment.covers(heard_on) && is_same(&entry.address, &address) && !is_elsewhere
            {
                log!(debug, "the neighbour {} has answered", address);
                (entry.state, entry.due) = (State::Found(hardware), now + LIFETIME);
                is_wanted = true;
            }
        }
        self.plan();
        is_wanted
    }

    /// Takes the most overdue question a step further; None if that gives it up, which none is
    /// before `not_before`.
    pub(super) fn ask(&mut self, now: Instant, not_before: Instant) -> Option<Unsolicited> {
        let asking = self.entries.iter_mut().filter(|entry| entry.is_asking());
        let entry = asking.min_by_key(|entry| entry.due)?;
        let (source, target) = (entry.source, entry.address);
        let unsolicited = match entry.state {
            State::Asking { since } if now < not_before.max(since + TIMEOUT) => {
                log!(debug, "asking for the neighbour {}", target);
                entry.due = now + RETRY_INTERVAL;
                Some(Unsolicited::new(
                    entry.segment,
                    Message::Ask { source, target },
                ))
            }
            _ => {
                log!(debug, "giving up on the neighbour {}", target);
                (entry.state, entry.due) = (State::Silent, now + UNREAD_FAILURE);
                None
            }
        };
        self.plan();
        unsolicited
    }

    fn plan(&mut self) {
        let asking = self.entries.iter().filter(|entry| entry.is_asking());
        self.deadline = asking.fold(Instant::NEVER, |first, entry| first.min(entry.due));
    }

    pub(super) fn deadline(&self) -> Instant {
        self.deadline
    }
}
