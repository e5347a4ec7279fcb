//! An unordered list whose capacity is chosen at run time. Searching it costs only what it holds.

use bareverbs_hal::{OutOfTableMemory, Table, TableMemory};

/// What a [growing](List::growing) list has room for at first.
const FEW: usize = 64;

pub(crate) struct List<T> {
    items: Table<Option<T>>,
    len: usize,
}

impl<T> List<T> {
    /// It has room for nothing.
    pub(crate) const fn empty() -> Self {
        Self {
            items: Table::empty(),
            len: 0,
        }
    }

    pub(crate) fn new(
        memory: &mut dyn TableMemory,
        capacity: usize,
    ) -> Result<Self, OutOfTableMemory> {
        Ok(Self {
            items: Table::from_fn(memory, capacity, |_| None)?,
            len: 0,
        })
    }

    pub(crate) const fn table_bytes(capacity: usize) -> usize {
        Table::<Option<T>>::bytes_for(capacity)
    }

    /// For `fixed` items and up to `most` more, of which there are seldom many: it has room for
    /// a few until it is told to [grow](Self::grow_if_full).
    pub(crate) fn growing(
        memory: &mut dyn TableMemory,
        fixed: usize,
        most: usize,
    ) -> Result<Self, OutOfTableMemory> {
        Self::new(memory, fixed + most.min(FEW))
    }

    /// The most that a growing list takes, which is as it grows.
    pub(crate) const fn growing_bytes(fixed: usize, most: usize) -> usize {
        Self::table_bytes(fixed + most) + Self::table_bytes(fixed + FEW) * (most > FEW) as usize
    }

    pub(crate) fn grow_if_full(
        &mut self,
        memory: &mut dyn TableMemory,
        capacity: usize,
    ) -> Result<(), OutOfTableMemory> {
        if self.len == self.capacity() && self.len < capacity {
            let moved = |index| self.items.get_mut(index).and_then(Option::take);
            self.items = Table::from_fn(memory, capacity, moved)?;
        }
        Ok(())
    }

    #[cfg(feature = "ip")]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn capacity(&self) -> usize {
        self.items.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.items[..self.len].iter().flatten()
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.items[..self.len].iter_mut().flatten()
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<T> {
        let last = self.items.get_mut(self.len.wrapping_sub(1))?;
        self.len -= 1;
        last.take()
    }

    /// Adds `item` at the end; None if there is no room.
    #[inline]
    pub(crate) fn push(&mut self, item: T) -> Option<&mut T> {
        let place = self.items.get_mut(self.len)?;
        self.len += 1;
        Some(place.insert(item))
    }

    /// Adds `item`, if need be in place of the one with the least `rank`. Those with none stay.
    pub(crate) fn push_over<R: Ord>(&mut self, item: T, rank: impl Fn(&T) -> Option<R>) {
        if self.len < self.capacity() {
            self.push(item);
        } else if let Some((_, least)) = self
            .iter_mut()
            .filter_map(|old| Some((rank(old)?, old)))
            .min_by(|one, other| one.0.cmp(&other.0))
        {
            *least = item;
        }
    }

    pub(crate) fn retain(&mut self, mut keeps: impl FnMut(&mut T) -> bool) {
        let mut kept = 0;
        for index in 0..self.len {
            if !self.items[index].as_mut().is_some_and(&mut keeps) {
                self.items[index] = None;
                continue;
            }
            if kept != index {
                self.items[kept] = self.items[index].take();
            }
            kept += 1;
        }
        self.len = kept;
    }
}

impl<T> core::ops::Index<usize> for List<T> {
    type Output = T;

    fn index(&self, index: usize) -> &T {
        self.items[index].as_ref().expect("below the length")
    }
}

impl<T> core::ops::IndexMut<usize> for List<T> {
    fn index_mut(&mut self, index: usize) -> &mut T {
        self.items[index].as_mut().expect("below the length")
    }
}
