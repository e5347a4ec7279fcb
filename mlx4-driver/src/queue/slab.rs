//! Values found in constant time, by their place or by the number that the card gives them.

use core::mem::MaybeUninit;
use core::ptr::NonNull;

use bareverbs_hal::{OutOfTableMemory, Table, TableMemory};

use crate::verbs::handle::Handle;

/// The end of a chain of places.
const NOWHERE: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Link {
    /// The first place whose number hashes to this index.
    bucket: u32,
    number: u32,
    /// The next place in the same bucket, or the next vacant one.
    next: u32,
}

/// Which places are taken, and under which numbers.
///
/// The card tells its queues apart by the low bits of their numbers, and those are handed out in
/// sequence, so the low bits are the hash.
struct Directory {
    links: Table<Link>,
    vacant: u32,
}

impl Directory {
    fn new(memory: &mut dyn TableMemory, places: usize) -> Result<Self, OutOfTableMemory> {
        let place = |index: usize| {
            if index < places {
                index as u32
            } else {
                NOWHERE
            }
        };
        let links = Table::from_fn(memory, Self::buckets(places), |index| Link {
            bucket: NOWHERE,
            number: 0,
            next: place(index + 1),
        })?;
        Ok(Self {
            links,
            vacant: place(0),
        })
    }

    const fn buckets(places: usize) -> usize {
        places.next_power_of_two() * (places != 0) as usize
    }

    #[inline]
    fn hash(&self, number: u32) -> usize {
        number as usize & self.links.len().wrapping_sub(1)
    }

    #[inline]
    fn find(&self, number: u32) -> Option<u32> {
        let mut place = self.links.get(self.hash(number))?.bucket;
        loop {
            let link = self.links.get(place as usize)?;
            if link.number == number {
                return Some(place);
            }
            place = link.next;
        }
    }

    fn take(&mut self, number: u32) -> usize {
        let (place, hash) = (self.vacant, self.hash(number));
        let next = core::mem::replace(&mut self.links[hash].bucket, place);
        let link = &mut self.links[place as usize];
        link.number = number;
        self.vacant = core::mem::replace(&mut link.next, next);
        place as usize
    }

    fn vacate(&mut self, place: u32) {
        let Link { number, next, .. } = self.links[place as usize];
        let hash = self.hash(number);
        let mut before = self.links[hash].bucket;
        if before == place {
            self.links[hash].bucket = next;
        } else {
            while self.links[before as usize].next != place {
                before = self.links[before as usize].next;
            }
            self.links[before as usize].next = next;
        }
        self.links[place as usize].next = core::mem::replace(&mut self.vacant, place);
    }
}

struct Slot<T, const EXISTS: bool> {
    /// Zero exactly when there is no value.
    serial: u32,
    value: MaybeUninit<T>,
}

impl<T, const EXISTS: bool> Slot<T, EXISTS> {
    fn is_full(&self) -> bool {
        EXISTS && self.serial != 0
    }

    fn get(&self) -> Option<&T> {
        // SAFETY: a slot with a serial has a value.
        self.is_full()
            .then(|| unsafe { self.value.assume_init_ref() })
    }

    fn get_mut(&mut self) -> Option<&mut T> {
        // SAFETY: a slot with a serial has a value.
        self.is_full()
            .then(|| unsafe { self.value.assume_init_mut() })
    }

    /// Says whether there was a value.
    fn clear(&mut self) -> bool {
        let was_full = self.is_full();
        if was_full {
            self.serial = 0;
            // SAFETY: there was a value, and nothing will look for it again.
            unsafe { self.value.assume_init_drop() }
        }
        was_full
    }
}

impl<T, const EXISTS: bool> Drop for Slot<T, EXISTS> {
    fn drop(&mut self) {
        self.clear();
    }
}

/// Unless such values exist in this build, every look-up is known to fail.
pub(crate) struct Slab<T, const EXISTS: bool> {
    slots: Table<Slot<T, EXISTS>>,
    /// The offset after the last slot.
    end: u32,
    directory: Directory,
    /// The number that was last looked up, and the offset of its value. CQEs come in streaks.
    last: (u32, u32),
}

impl<T, const EXISTS: bool> Slab<T, EXISTS> {
    pub(crate) fn new(
        memory: &mut dyn TableMemory,
        places: usize,
    ) -> Result<Self, OutOfTableMemory> {
        if !EXISTS {
            return Ok(Self::default());
        }
        Ok(Self {
            slots: Table::from_fn(memory, places, |_| Slot {
                serial: 0,
                value: MaybeUninit::uninit(),
            })?,
            end: Self::offset_of(places as u32),
            directory: Directory::new(memory, places)?,
            last: (NOWHERE, 0),
        })
    }

    pub(crate) const fn bytes_for(places: usize) -> usize {
        Table::<Slot<T, EXISTS>>::bytes_for(places)
            + Table::<Link>::bytes_for(Directory::buckets(places))
    }

    pub(crate) fn places(&self) -> u32 {
        self.slots.len() as u32
    }

    /// Where the next value will go; `what` names the values if there is no room.
    pub(crate) fn vacancy(&self, what: &'static str) -> Result<u32, crate::Error> {
        match self.directory.vacant {
            NOWHERE => Err(crate::Error::SetFull {
                what,
                needed: self.places() + 1,
                room: self.places(),
            }),
            place => Ok(place),
        }
    }

    /// Fills the [`vacancy`](Self::vacancy), which is the handle's place.
    pub(crate) fn insert(&mut self, handle: Handle, value: T) {
        let place = self.directory.take(handle.number);
        self.last = (NOWHERE, 0);
        let slot = &mut self.slots[place];
        slot.value.write(value);
        slot.serial = handle.serial.get();
    }

    pub(super) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().filter_map(Slot::get_mut)
    }

    /// Drops the value at `place`.
    pub(super) fn remove(&mut self, place: u32) {
        if self.slots.get_mut(place as usize).is_some_and(Slot::clear) {
            self.directory.vacate(place);
            self.last = (NOWHERE, 0);
        }
    }

    #[inline]
    pub(crate) fn find(&self, number: u32) -> Option<u32> {
        self.directory.find(number)
    }

    #[inline]
    pub(super) fn by_number(&mut self, number: u32) -> Option<&mut T> {
        if number != self.last.0 || number == NOWHERE {
            self.last = (number, Self::offset_of(self.find(number)?));
        }
        // SAFETY: the directory lists only places that hold a value, and `remove` clears `last`.
        Some(unsafe { self.slot(self.last.1).value.assume_init_mut() })
    }

    #[inline]
    pub(crate) fn at(&self, place: u32) -> Option<&T> {
        self.slots.get(place as usize)?.get()
    }

    #[inline]
    pub(super) fn at_mut(&mut self, place: u32) -> Option<&mut T> {
        self.slots.get_mut(place as usize)?.get_mut()
    }

    #[inline]
    pub(crate) const fn offset_of(place: u32) -> u32 {
        place * size_of::<Slot<T, EXISTS>>() as u32
    }

    const fn place_of(handle: Handle) -> u32 {
        handle.offset / size_of::<Slot<T, EXISTS>>() as u32
    }

    /// # Safety
    ///
    /// `offset` is that of a place.
    #[inline]
    unsafe fn slot(&mut self, offset: u32) -> &mut Slot<T, EXISTS> {
        let first = NonNull::from(&mut *self.slots).cast::<Slot<T, EXISTS>>();
        // SAFETY: a place lies in the table, which is borrowed exclusively.
        unsafe { first.byte_add(offset as usize).as_mut() }
    }

    pub(crate) fn get(&self, handle: Handle) -> Option<&T> {
        let slot = self.slots.get(Self::place_of(handle) as usize)?;
        slot.get().filter(|_| slot.serial == handle.serial.get())
    }

    /// `handle` may be stale or of another slab, but is for values of this type.
    #[inline]
    pub(crate) fn get_mut(&mut self, handle: Handle) -> Option<&mut T> {
        if !EXISTS || handle.offset >= self.end {
            return None;
        }
        // SAFETY: a handle's offset is a whole number of slots, and a slot with a serial has a value.
        unsafe {
            let slot = self.slot(handle.offset);
            (slot.serial == handle.serial.get()).then(|| slot.value.assume_init_mut())
        }
    }
}

impl<T, const EXISTS: bool> Default for Slab<T, EXISTS> {
    fn default() -> Self {
        Self {
            slots: Table::empty(),
            end: 0,
            directory: Directory {
                links: Table::empty(),
                vacant: NOWHERE,
            },
            last: (NOWHERE, 0),
        }
    }
}
