//! Bookkeeping that the card must not reach, sized at run time without a heap.

use core::alloc::Layout;
use core::fmt;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use crate::Error;

/// Tables of different cores never share a cache line.
const CACHE_LINE: usize = 64;

/// Where tables come from: a static arena in firmware, the heap in a process.
///
/// Tables are made when a card is opened or a queue or region is created, never per operation.
///
/// # Safety
///
/// A block fits the layout it was asked for.
pub unsafe trait TableMemory {
    /// Allocates uninitialised memory. The size is never zero.
    fn allocate_table(&mut self, layout: Layout) -> Result<TableBlock, Error>;
}

/// Takes table memory back, on any core and at any time after the platform is gone.
pub trait TableOwner: Sync {
    /// Frees one block.
    ///
    /// # Safety
    ///
    /// `memory` came from this owner with this `layout`, and is not used again.
    unsafe fn release(&self, memory: NonNull<u8>, layout: Layout);
}

/// Uninitialised memory and the way to give it back.
#[must_use]
pub struct TableBlock {
    pub(crate) memory: NonNull<u8>,
    pub(crate) owner: &'static dyn TableOwner,
}

impl TableBlock {
    /// Wraps an allocation.
    ///
    /// # Safety
    ///
    /// The block answers one call of [`TableMemory::allocate_table`]: `memory` fits that call's
    /// layout, and is exclusive and valid until `owner` releases it.
    pub unsafe fn new(memory: NonNull<u8>, owner: &'static dyn TableOwner) -> Self {
        Self { memory, owner }
    }
}

type Owner = &'static dyn TableOwner;

/// There is no memory for a [`Table`] or a [`Shared`](crate::Shared).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutOfTableMemory(usize);

impl From<OutOfTableMemory> for Error {
    fn from(OutOfTableMemory(needed): OutOfTableMemory) -> Self {
        Self::OutOfTableMemory { needed }
    }
}

/// Whole cache lines for `count` items and, at the very end, their owner. Keeping that out of the
/// handle makes a table two words, which firmware passes in registers.
const fn padded(item_bytes: usize, count: usize) -> Option<Layout> {
    let bytes = item_bytes.saturating_mul(count);
    match Layout::from_size_align(bytes.saturating_add(size_of::<Owner>()), CACHE_LINE) {
        Ok(layout) => Some(layout.pad_to_align()),
        Err(_) => None,
    }
}

/// Room for `count` items. This and [`release`] take a size rather than a type, so that firmware
/// holds one copy of each.
#[inline(never)]
fn allocate_items(
    memory: &mut dyn TableMemory,
    item_bytes: usize,
    count: usize,
) -> Result<NonNull<u8>, OutOfTableMemory> {
    let layout = padded(item_bytes, count).ok_or(OutOfTableMemory(usize::MAX))?;
    if count == 0 {
        return Ok(layout.dangling_ptr());
    }
    let block = memory.allocate_table(layout);
    let block = block.map_err(|_| OutOfTableMemory(layout.size()))?;
    // SAFETY: the block fits the layout, whose end is aligned and left for this.
    unsafe { owner_of(block.memory, layout).write(block.owner) };
    Ok(block.memory)
}

/// # Safety
///
/// `items` is a block with this `layout`, which is from [`padded`].
unsafe fn owner_of(items: NonNull<u8>, layout: Layout) -> NonNull<Owner> {
    // SAFETY: the caller's promise.
    unsafe { items.add(layout.size() - size_of::<Owner>()).cast() }
}

pub(crate) fn allocate<T>(
    memory: &mut dyn TableMemory,
    count: usize,
) -> Result<NonNull<T>, OutOfTableMemory> {
    const { assert!(align_of::<T>() <= CACHE_LINE) };
    allocate_items(memory, size_of::<T>(), count).map(NonNull::cast)
}

/// # Safety
///
/// There are no `items`, or they came from [`allocate`] with this size and count and are not used
/// again.
#[inline(never)]
pub(crate) unsafe fn release(items: NonNull<u8>, item_bytes: usize, count: usize) {
    if count != 0
        && let Some(layout) = padded(item_bytes, count)
    {
        // SAFETY: the caller's promise, so `allocate_items` wrote the owner.
        unsafe { owner_of(items, layout).read().release(items, layout) }
    }
}

/// An owned slice of fixed length, freed on drop.
pub struct Table<T> {
    items: NonNull<[T]>,
    owns: PhantomData<T>,
}

// SAFETY: a table owns its items, and its owner is `Sync`.
unsafe impl<T: Send> Send for Table<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Table<T> {}

impl<T> Table<T> {
    /// A table of no items, which takes no memory.
    pub const fn empty() -> Self {
        Self {
            items: NonNull::slice_from_raw_parts(NonNull::dangling(), 0),
            owns: PhantomData,
        }
    }

    /// A table of `len` items, each made from its index.
    pub fn from_fn(
        memory: &mut dyn TableMemory,
        len: usize,
        mut item: impl FnMut(usize) -> T,
    ) -> Result<Self, OutOfTableMemory> {
        let first = allocate::<T>(memory, len)?;
        for index in 0..len {
            // SAFETY: the block has room for `len` items. A panic in `item` only leaks.
            unsafe { first.add(index).write(item(index)) };
        }
        Ok(Self {
            items: NonNull::slice_from_raw_parts(first, len),
            owns: PhantomData,
        })
    }

    /// The table memory that `len` items take, for profiles.
    pub const fn bytes_for(len: usize) -> usize {
        match padded(size_of::<T>(), len) {
            _ if len == 0 => 0,
            Some(layout) => layout.size(),
            None => usize::MAX,
        }
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self::empty()
    }
}

impl<T> Deref for Table<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: the table owns its initialised items.
        unsafe { self.items.as_ref() }
    }
}

impl<T> DerefMut for Table<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the table owns its initialised items.
        unsafe { self.items.as_mut() }
    }
}

impl<T> Drop for Table<T> {
    fn drop(&mut self) {
        // SAFETY: `from_fn` allocated and filled exactly these items, or there are none.
        unsafe {
            self.items.drop_in_place();
            release(self.items.cast(), size_of::<T>(), self.items.len());
        }
    }
}

impl<T: fmt::Debug> fmt::Debug for Table<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

/// Table memory from the global allocator.
#[cfg(feature = "std")]
#[derive(Clone, Copy, Debug, Default)]
pub struct Heap;

#[cfg(feature = "std")]
// SAFETY: each block comes from the global allocator with the layout asked for.
unsafe impl TableMemory for Heap {
    fn allocate_table(&mut self, layout: Layout) -> Result<TableBlock, Error> {
        let refusal = Error::OutOfTableMemory {
            needed: layout.size(),
        };
        if layout.size() == 0 {
            return Err(refusal);
        }
        // SAFETY: the size is not zero.
        let memory = NonNull::new(unsafe { std::alloc::alloc(layout) }).ok_or(refusal)?;
        // SAFETY: fresh memory of this layout, which `release` frees.
        Ok(unsafe { TableBlock::new(memory, &Heap) })
    }
}

#[cfg(feature = "std")]
impl TableOwner for Heap {
    unsafe fn release(&self, memory: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { std::alloc::dealloc(memory.as_ptr(), layout) }
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;

    #[test]
    fn items_are_made_in_order_and_dropped_once() {
        let witness = Rc::new(());
        let table = Table::from_fn(&mut Heap, 5, |index| (index, witness.clone())).unwrap();
        assert!(table.iter().map(|item| item.0).eq(0..5));
        assert_eq!(table.as_ptr().addr() % CACHE_LINE, 0);
        assert_eq!(Rc::strong_count(&witness), 6);
        drop(table);
        assert_eq!(Rc::strong_count(&witness), 1);
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        let refused = Table::from_fn(&mut Heap, usize::MAX, |_| 0u64);
        assert_eq!(refused.err(), Some(OutOfTableMemory(usize::MAX)));
    }

    #[test]
    fn sizes_are_whole_cache_lines() {
        assert_eq!(
            [0, 1, 12, 17].map(Table::<u32>::bytes_for),
            [0, 64, 64, 128]
        );
    }
}
