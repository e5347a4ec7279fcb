//! A list of what has changed. `host-tests/tests/loom.rs` builds this file over loom's atomics.

use bareverbs_hal::{OutOfTableMemory, Table, TableMemory};

use super::atomic::AtomicU32;
use super::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

const NOWHERE: u32 = u32::MAX;
const UNLISTED: u32 = NOWHERE - 1;

/// A lock-free set of indices that any core adds to and one owner takes from.
pub(crate) struct Worklist {
    first: AtomicU32,
    links: Table<AtomicU32>,
}

impl Worklist {
    pub(crate) fn new(
        memory: &mut dyn TableMemory,
        indices: usize,
    ) -> Result<Self, OutOfTableMemory> {
        Ok(Self {
            first: AtomicU32::new(NOWHERE),
            links: Table::from_fn(memory, indices, |_| AtomicU32::new(UNLISTED))?,
        })
    }

    pub(crate) const fn bytes_for(indices: usize) -> usize {
        Table::<AtomicU32>::bytes_for(indices)
    }

    pub(crate) fn indices(&self) -> u32 {
        self.links.len() as u32
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.first.load(Relaxed) == NOWHERE
    }

    /// Whoever takes `index` next sees all that the caller did before.
    pub(crate) fn add(&self, index: u32) {
        let link = &self.links[index as usize];
        // A link is rewritten even when it is listed, so that `take` synchronises with this call.
        let claim = |next| Some(if next == UNLISTED { NOWHERE } else { next });
        if link.fetch_update(AcqRel, Acquire, claim) != Ok(UNLISTED) {
            return;
        }
        let push = |first| {
            link.swap(first, AcqRel);
            Some(index)
        };
        let _ = self.first.fetch_update(Release, Relaxed, push);
    }

    /// Only the owner takes, so the first index cannot leave and return in between.
    #[inline]
    pub(crate) fn take(&self) -> Option<u32> {
        let pop = |first| Some(self.links.get(first as usize)?.load(Relaxed));
        let index = self.first.fetch_update(AcqRel, Acquire, pop).ok()?;
        self.links[index as usize].swap(UNLISTED, AcqRel);
        Some(index)
    }
}
