//! Circular lists of slots, threaded through one table of links.
//!
//! Each slot has one link per [`Lane`] and each [`List`] one link as its head, so a slot joins or
//! leaves any list in constant time.

use bareverbs_hal::{OutOfTableMemory, Table, TableMemory};

use super::listener::SHARES;
use super::timers::MAX_EXPONENT;

/// A slot is in at most one list of each lane.
#[derive(Clone, Copy)]
pub(super) enum Lane {
    Timer,
    Transmit,
    Changed,
    /// Vacant, reclaimable or in a backlog.
    Queue,
    LocalId,
    RemoteId,
    RemoteQpn,
}

const LANES: usize = Lane::RemoteQpn as usize + 1;

#[derive(Clone, Copy)]
pub(super) enum List {
    Transmit,
    Changed,
    #[cfg(feature = "verbs-cm")]
    ChangedForProgram,
    Vacant,
    /// Released, and disconnecting or in timewait, oldest first.
    Reclaimable,
    /// Timers of one length, which therefore run out in order.
    Timer(u8),
    Backlog {
        listener: usize,
        share: usize,
    },
    /// The bucket for a hash, in one of three indexes with as many buckets as there are slots.
    ByLocalId(u32),
    ByRemoteId(u32),
    ByRemoteQpn(u32),
}

const SINGLE_LISTS: usize = 4 + cfg!(feature = "verbs-cm") as usize;
const TIMER_LISTS: usize = MAX_EXPONENT as usize + 1;
const INDEXES: usize = 3;

#[derive(Clone, Copy)]
struct Link {
    previous: u32,
    next: u32,
}

pub(super) struct Lists {
    /// The slots' links, then the heads. A link in no list points to itself.
    links: Table<Link>,
    slots: usize,
}

impl Lists {
    const fn link_count(slots: usize, listeners: usize) -> usize {
        let count = slots
            .saturating_mul(LANES + INDEXES)
            .saturating_add(listeners.saturating_mul(SHARES))
            .saturating_add(SINGLE_LISTS + TIMER_LISTS);
        // A count that links cannot number becomes one that no memory can hold.
        if count > u32::MAX as usize {
            usize::MAX
        } else {
            count
        }
    }

    pub(super) const fn table_bytes(slots: usize, listeners: usize) -> usize {
        Table::<Link>::bytes_for(Self::link_count(slots, listeners))
    }

    pub(super) fn new(
        memory: &mut dyn TableMemory,
        slots: usize,
        listeners: usize,
    ) -> Result<Self, OutOfTableMemory> {
        let alone = |link| Link {
            previous: link as u32,
            next: link as u32,
        };
        let links = Table::from_fn(memory, Self::link_count(slots, listeners), alone)?;
        Ok(Self { links, slots })
    }

    /// The list's head, and its members' lane.
    #[inline]
    fn locate(&self, list: List) -> (usize, Lane) {
        const BUCKETS: usize = SINGLE_LISTS + TIMER_LISTS;
        // With no slots every list is empty, so any head will do.
        let bucket = |index: usize, hash: u32| {
            (hash as usize)
                .checked_rem(self.slots)
                .map_or(0, |at| BUCKETS + index * self.slots + at)
        };
        let (head, lane) = match list {
            List::Transmit => (0, Lane::Transmit),
            List::Changed => (1, Lane::Changed),
            List::Vacant => (2, Lane::Queue),
            List::Reclaimable => (3, Lane::Queue),
            #[cfg(feature = "verbs-cm")]
            List::ChangedForProgram => (4, Lane::Changed),
            List::Timer(exponent) => (SINGLE_LISTS + usize::from(exponent), Lane::Timer),
            List::ByLocalId(hash) => (bucket(0, hash), Lane::LocalId),
            List::ByRemoteId(hash) => (bucket(1, hash), Lane::RemoteId),
            List::ByRemoteQpn(hash) => (bucket(2, hash), Lane::RemoteQpn),
            List::Backlog { listener, share } => (
                BUCKETS + INDEXES * self.slots + listener * SHARES + share,
                Lane::Queue,
            ),
        };
        (self.slots * LANES + head, lane)
    }

    /// The slot that a link belongs to; None for a head.
    fn slot_of(&self, link: u32) -> Option<usize> {
        Some(link as usize / LANES).filter(|&slot| slot < self.slots)
    }

    #[inline]
    pub(super) fn is_linked(&self, lane: Lane, slot: usize) -> bool {
        let link = slot * LANES + lane as usize;
        self.links[link].next as usize != link
    }

    /// Takes the slot out of its list in `lane`, if it is in one.
    #[inline]
    pub(super) fn unlink(&mut self, lane: Lane, slot: usize) {
        let link = slot * LANES + lane as usize;
        let alone = Link {
            previous: link as u32,
            next: link as u32,
        };
        let Link { previous, next } = self.links[link];
        if next as usize == link {
            return;
        }
        self.links[previous as usize].next = next;
        self.links[next as usize].previous = previous;
        self.links[link] = alone;
    }

    /// Moves the slot to the end of `list`.
    #[inline]
    pub(super) fn push(&mut self, list: List, slot: usize) {
        let (head, lane) = self.locate(list);
        self.unlink(lane, slot);
        let link = slot * LANES + lane as usize;
        let previous = core::mem::replace(&mut self.links[head].previous, link as u32);
        self.links[previous as usize].next = link as u32;
        self.links[link] = Link {
            previous,
            next: head as u32,
        };
    }

    #[inline]
    pub(super) fn is_empty(&self, list: List) -> bool {
        let head = self.locate(list).0;
        self.links[head].next as usize == head
    }

    #[inline]
    pub(super) fn first(&self, list: List) -> Option<usize> {
        self.slot_of(self.links[self.locate(list).0].next)
    }

    pub(super) fn last(&self, list: List) -> Option<usize> {
        self.slot_of(self.links[self.locate(list).0].previous)
    }

    #[inline]
    pub(super) fn pop(&mut self, list: List) -> Option<usize> {
        let (head, lane) = self.locate(list);
        let slot = self.slot_of(self.links[head].next)?;
        self.unlink(lane, slot);
        Some(slot)
    }

    /// The first slot in `list` that is `wanted`.
    #[inline]
    pub(super) fn find(&self, list: List, wanted: &dyn Fn(usize) -> bool) -> Option<usize> {
        let mut link = self.locate(list).0 as u32;
        loop {
            link = self.links[link as usize].next;
            let slot = self.slot_of(link)?;
            if wanted(slot) {
                return Some(slot);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::collections::BTreeSet;

    use bareverbs_hal::Heap;

    use super::*;

    #[test]
    fn every_list_has_a_head_of_its_own_within_the_stated_memory() {
        let (slots, listeners) = (3, 2);
        let lists = Lists::new(&mut Heap, slots, listeners).unwrap();
        let singles = [
            List::Transmit,
            List::Changed,
            #[cfg(feature = "verbs-cm")]
            List::ChangedForProgram,
            List::Vacant,
            List::Reclaimable,
        ];
        let buckets = [List::ByLocalId, List::ByRemoteId, List::ByRemoteQpn]
            .into_iter()
            .flat_map(|index| (0..slots as u32).map(index));
        let backlogs = (0..listeners)
            .flat_map(|listener| (0..SHARES).map(move |share| List::Backlog { listener, share }));
        let all = singles
            .into_iter()
            .chain((0..=MAX_EXPONENT).map(List::Timer))
            .chain(buckets)
            .chain(backlogs);
        let mut heads = BTreeSet::new();
        for list in all {
            assert!(heads.insert(lists.locate(list).0));
        }
        assert!(heads.into_iter().eq(slots * LANES..lists.links.len()));
        assert!(Lists::table_bytes(slots, listeners) >= size_of_val(&*lists.links));
    }

    #[test]
    fn more_links_than_can_be_numbered_fit_no_memory() {
        assert_eq!(Lists::link_count(1 << 29, 1), usize::MAX);
    }
}
