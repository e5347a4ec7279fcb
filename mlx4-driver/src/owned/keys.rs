//! Which keys still stand, and which region each window or fast region opens a part of.
//!
//! The card refuses to give up a region while a window is bound to it, and knows nothing of the
//! region under a fast region. So whatever takes a region from the card takes those first.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use bareverbs_hal::{OutOfTableMemory, Table, TableMemory};

/// The key is on its way from the card, or was lost in a reset.
const WITHDRAWN: u32 = 1 << 31;
/// The bits below hold the MPT index of a region.
const HAS_PARENT: u32 = 1 << 30;

/// A word for each key, by its position. The device writes them, and handles on any core read.
pub(crate) struct KeyStates(Table<AtomicU32>);

impl KeyStates {
    pub(crate) const fn table_bytes(keys: u32) -> usize {
        Table::<AtomicU32>::bytes_for(keys as usize)
    }

    pub(crate) fn new(memory: &mut dyn TableMemory, keys: u32) -> Result<Self, OutOfTableMemory> {
        Table::from_fn(memory, keys as usize, |_| AtomicU32::new(0)).map(Self)
    }

    pub(crate) fn is_withdrawn(&self, position: usize) -> bool {
        self.0[position].load(Relaxed) & WITHDRAWN != 0
    }

    pub(crate) fn is_child(&self, position: usize, parent: u32) -> bool {
        self.0[position].load(Relaxed) & !WITHDRAWN == HAS_PARENT | parent
    }

    /// Records that a key is about to be given to the card, perhaps over the region at MPT index `parent`.
    pub(crate) fn open(&self, position: usize, parent: Option<u32>) {
        self.0[position].store(parent.map_or(0, |index| HAS_PARENT | index), Relaxed);
    }

    pub(crate) fn withdraw_children(&self, parent: u32) {
        let children = (0..self.0.len()).filter(|&position| self.is_child(position, parent));
        children.for_each(|position| self.withdraw(position));
    }

    pub(crate) fn withdraw(&self, position: usize) {
        self.0[position].fetch_or(WITHDRAWN, Relaxed);
    }

    pub(crate) fn withdraw_all(&self) {
        (0..self.0.len()).for_each(|position| self.withdraw(position));
    }
}
