//! Which keys still stand, and which region each window or fast region opens a part of.
//!
//! The card refuses to give up a region while a window is bound to it, and knows nothing of the
//! region under a fast region. So whatever takes a region from the card takes those first.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use bareverbs_hal::{OutOfTableMemory, Platform, Table, TableMemory};

use crate::{Device, ResourceKind};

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

    pub(super) fn is_withdrawn(&self, position: usize) -> bool {
        self.0[position].load(Relaxed) & WITHDRAWN != 0
    }

    pub(crate) fn has_parent(&self, position: usize) -> bool {
        self.0[position].load(Relaxed) & HAS_PARENT != 0
    }

    fn is_child(&self, position: usize, parent: u32) -> bool {
        self.0[position].load(Relaxed) & !WITHDRAWN == HAS_PARENT | parent
    }

    fn withdraw(&self, position: usize) {
        self.0[position].fetch_or(WITHDRAWN, Relaxed);
    }

    pub(crate) fn withdraw_all(&self) {
        (0..self.0.len()).for_each(|position| self.withdraw(position));
    }
}

impl<P: Platform> Device<P> {
    fn key_position(&self, index: u32) -> usize {
        self.tables.numbers(ResourceKind::MemoryKey).position(index)
    }

    /// Records that the key at MPT `index` is about to be given to the card, and says where.
    pub(super) fn open_key(&self, index: u32) -> usize {
        let position = self.key_position(index);
        self.home().keys().0[position].store(0, Relaxed);
        position
    }

    /// Records that the key at MPT index `child` opens memory of the region at `parent`.
    pub(super) fn link_key(&mut self, child: u32, parent: u32) {
        self.home().keys().0[self.key_position(child)].store(HAS_PARENT | parent, Relaxed);
        let numbers = self.tables.numbers_mut(ResourceKind::MemoryKey);
        if let Some(entry) = numbers.entry_mut(parent) {
            entry.has_children = true;
        }
    }

    fn has_children(&mut self, index: u32) -> bool {
        let numbers = self.tables.numbers_mut(ResourceKind::MemoryKey);
        numbers
            .entry_mut(index)
            .is_some_and(|entry| entry.has_children)
    }

    /// Refuses further use of the key at MPT `index` and its children, since its HW2SW_MPT is queued.
    pub(crate) fn withdraw_key(&mut self, index: u32) {
        let has_children = self.has_children(index);
        let keys = self.home().keys();
        keys.withdraw(self.key_position(index));
        if has_children {
            let children = (0..keys.0.len()).filter(|&position| keys.is_child(position, index));
            children.for_each(|position| keys.withdraw(position));
        }
    }

    /// The MPT index of a key that the card must give up before the one at `index`.
    pub(crate) fn child_on_card(&mut self, index: u32) -> Option<u32> {
        if !self.has_children(index) {
            return None;
        }
        let numbers = self.tables.numbers(ResourceKind::MemoryKey);
        let is_child = |position| self.home().keys().is_child(position, index);
        let (_, number) = numbers.next_on_card(0, is_child)?;
        Some(numbers.untagged(number))
    }
}
