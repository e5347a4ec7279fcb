//! A queue of connections, by index, that needs no search.

use core::mem;

use bareverbs_hal::{OutOfTableMemory, Table, TableMemory};

/// Indices in the order they were added, each at most once.
pub(super) struct Worklist {
    /// For each index that is listed, the next one; the last links to itself.
    links: Table<u32>,
    first: u32,
    last: u32,
    len: u32,
}

const UNLISTED: u32 = u32::MAX;

impl Worklist {
    pub(super) fn new(
        memory: &mut dyn TableMemory,
        count: usize,
    ) -> Result<Self, OutOfTableMemory> {
        Ok(Self {
            links: Table::from_fn(memory, count, |_| UNLISTED)?,
            first: 0,
            last: 0,
            len: 0,
        })
    }

    pub(super) const fn table_bytes(count: usize) -> usize {
        Table::<u32>::bytes_for(count)
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len as usize
    }

    /// Says whether it was not listed before.
    #[inline]
    pub(super) fn add(&mut self, index: usize) -> bool {
        if self.links[index] != UNLISTED {
            return false;
        }
        self.links[index] = index as u32;
        match self.len {
            0 => self.first = index as u32,
            _ => self.links[self.last as usize] = index as u32,
        }
        (self.last, self.len) = (index as u32, self.len + 1);
        true
    }

    /// Like [`add`](Self::add), at the front.
    pub(super) fn add_first(&mut self, index: usize) {
        if self.len == 0 || self.links[index] != UNLISTED {
            self.add(index);
        } else {
            self.links[index] = mem::replace(&mut self.first, index as u32);
            self.len += 1;
        }
    }

    #[inline]
    pub(super) fn first(&self) -> Option<usize> {
        (self.len > 0).then_some(self.first as usize)
    }

    #[inline]
    pub(super) fn take(&mut self) -> Option<usize> {
        let index = self.first()?;
        self.first = mem::replace(&mut self.links[index], UNLISTED);
        self.len -= 1;
        Some(index)
    }
}
