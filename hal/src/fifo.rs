//! A first-in, first-out queue whose capacity is chosen at run time.

use crate::{OutOfTableMemory, Table, TableMemory};

#[doc(hidden)]
pub struct Fifo<T> {
    items: Table<Option<T>>,
    first: usize,
    len: usize,
}

impl<T> Fifo<T> {
    pub fn new(memory: &mut dyn TableMemory, capacity: usize) -> Result<Self, OutOfTableMemory> {
        Ok(Self {
            items: Table::from_fn(memory, capacity, |_| None)?,
            first: 0,
            len: 0,
        })
    }

    pub const fn table_bytes(capacity: usize) -> usize {
        Table::<Option<T>>::bytes_for(capacity)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn room(&self) -> usize {
        self.items.len() - self.len
    }

    /// Adds `item` if there is [room](Self::room), which callers make sure of.
    #[inline]
    pub fn push(&mut self, item: T) {
        debug_assert!(self.room() > 0);
        let index = self.wrapped(self.first + self.len);
        if let Some(place @ None) = self.items.get_mut(index) {
            *place = Some(item);
            self.len += 1;
        }
    }

    #[inline]
    fn wrapped(&self, index: usize) -> usize {
        index.checked_sub(self.items.len()).unwrap_or(index)
    }

    /// In no particular order.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.items.iter_mut().flatten()
    }

    pub fn front(&self) -> Option<&T> {
        self.items.get(self.first)?.as_ref()
    }

    pub fn front_mut(&mut self) -> Option<&mut T> {
        self.items.get_mut(self.first)?.as_mut()
    }

    /// Drops the first item, without the moves of a [`pop`](Self::pop). False if there is none.
    pub fn discard(&mut self) -> bool {
        let Some(place @ Some(_)) = self.items.get_mut(self.first) else {
            return false;
        };
        *place = None;
        self.advance();
        true
    }

    #[inline]
    fn advance(&mut self) {
        self.first = self.wrapped(self.first + 1);
        self.len -= 1;
    }

    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        let item = self.items.get_mut(self.first)?.take()?;
        self.advance();
        Some(item)
    }
}
