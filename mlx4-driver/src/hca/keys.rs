//! Keeping windows and fast regions tied to the regions that they open a part of.
//!
//! A key is named here by its number, with or without its tag.

use bareverbs_hal::Platform;

use super::Hca;
use crate::ResourceKind::MemoryKey;
use crate::owned::Number;

impl<P: Platform> Hca<P> {
    /// Records that `key` is about to be given to the card, and says where its state is.
    pub(crate) fn open_key(&mut self, key: u32, parent: Option<u32>) -> usize {
        let numbers = self.tables.numbers_mut(MemoryKey);
        let (position, parent) = (
            numbers.position(key),
            parent.map(|key| numbers.untagged(key)),
        );
        self.home.keys().open(position, parent);
        if let Some(entry) = parent.and_then(|parent| numbers.entry_mut(parent)) {
            entry.has_children = true;
        }
        position
    }

    /// The MPT index of `key`, if it has had children.
    fn as_parent(&mut self, key: u32) -> Option<u32> {
        let numbers = self.tables.numbers_mut(MemoryKey);
        numbers.entry_mut(key).filter(|entry| entry.has_children)?;
        Some(numbers.untagged(key))
    }

    /// Refuses further use of `key` and its children, since its HW2SW_MPT is queued.
    pub(crate) fn withdraw_key(&mut self, key: u32) {
        let position = self.tables.numbers(MemoryKey).position(key);
        self.home.keys().withdraw(position);
        if let Some(parent) = self.as_parent(key) {
            self.home.keys().withdraw_children(parent);
        }
    }

    /// A key that the card must give up before `object`.
    pub(crate) fn child_on_card(&mut self, Number(kind, key): Number) -> Option<Number> {
        let parent = (kind == MemoryKey).then(|| self.as_parent(key))??;
        let is_child = |position| self.home.keys().is_child(position, parent);
        let (_, child) = self.tables.numbers(MemoryKey).next_on_card(0, is_child)?;
        Some(Number(MemoryKey, child))
    }
}
