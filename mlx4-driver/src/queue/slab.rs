//! Values found in constant time, by their place or by the number that the card gives them.

use bareverbs_hal::{Error, Table, TableMemory};

use super::handle::Handle;

/// The end of a chain of places.
pub(super) const NOWHERE: u32 = u32::MAX;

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
    fn new(memory: &mut dyn TableMemory, places: usize) -> Result<Self, Error> {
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
        if places == 0 {
            0
        } else {
            places.next_power_of_two()
        }
    }

    #[inline(always)]
    fn hash(&self, number: u32) -> usize {
        number as usize & self.links.len().wrapping_sub(1)
    }

    #[inline(always)]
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

struct Slot<T> {
    /// Zero exactly when there is no value.
    serial: u32,
    value: Option<T>,
}

pub(super) struct Slab<T> {
    slots: Table<Slot<T>>,
    /// The offset after the last slot.
    end: u32,
    directory: Directory,
}

impl<T> Slab<T> {
    pub(super) fn new(memory: &mut dyn TableMemory, places: usize) -> Result<Self, Error> {
        Ok(Self {
            slots: Table::from_fn(memory, places, |_| Slot {
                serial: 0,
                value: None,
            })?,
            end: Self::offset_of(places as u32),
            directory: Directory::new(memory, places)?,
        })
    }

    pub(super) const fn bytes_for(places: usize) -> usize {
        Table::<Slot<T>>::bytes_for(places) + Table::<Link>::bytes_for(Directory::buckets(places))
    }

    pub(super) fn places(&self) -> u32 {
        self.slots.len() as u32
    }

    /// Where the next value will go; `what` names the values if there is no room.
    pub(super) fn vacancy(&self, what: &'static str) -> Result<u32, crate::Error> {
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
    pub(super) fn insert(&mut self, handle: Handle, value: T) {
        let place = self.directory.take(handle.number);
        self.slots[place] = Slot {
            serial: handle.serial.get(),
            value: Some(value),
        };
    }

    pub(super) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().filter_map(|slot| slot.value.as_mut())
    }

    pub(super) fn remove(&mut self, place: u32) -> Option<T> {
        let slot = self.slots.get_mut(place as usize)?;
        let value = slot.value.take()?;
        slot.serial = 0;
        self.directory.vacate(place);
        Some(value)
    }

    #[inline(always)]
    pub(super) fn find(&self, number: u32) -> Option<u32> {
        self.directory.find(number)
    }

    #[inline(always)]
    pub(super) fn at(&self, place: u32) -> Option<&T> {
        self.slots.get(place as usize)?.value.as_ref()
    }

    #[inline(always)]
    pub(super) fn at_mut(&mut self, place: u32) -> Option<&mut T> {
        self.slots.get_mut(place as usize)?.value.as_mut()
    }

    pub(super) const fn offset_of(place: u32) -> u32 {
        place * size_of::<Slot<T>>() as u32
    }

    pub(super) const fn place_of(handle: Handle) -> u32 {
        handle.offset / size_of::<Slot<T>>() as u32
    }

    /// # Safety
    ///
    /// `offset` is that of a place.
    #[inline(always)]
    unsafe fn slot(&mut self, offset: u32) -> &mut Slot<T> {
        // SAFETY: the caller's promise.
        unsafe { &mut *self.slots.as_mut_ptr().byte_add(offset as usize) }
    }

    /// # Safety
    ///
    /// `offset` is that of a place that holds a value.
    #[inline(always)]
    pub(super) unsafe fn at_offset(&mut self, offset: u32) -> &mut T {
        // SAFETY: the caller's promise.
        unsafe { self.slot(offset).value.as_mut().unwrap_unchecked() }
    }

    pub(super) fn get(&self, handle: Handle) -> Option<&T> {
        let slot = self.slots.get(Self::place_of(handle) as usize)?;
        slot.value
            .as_ref()
            .filter(|_| slot.serial == handle.serial.get())
    }

    /// `handle` may be stale or of another slab, but is for values of this type.
    #[inline(always)]
    pub(super) fn get_mut(&mut self, handle: Handle) -> Option<&mut T> {
        // SAFETY: a handle's offset is a whole number of slots, and a slot with a serial has a value.
        unsafe {
            let is_here =
                handle.offset < self.end && self.slot(handle.offset).serial == handle.serial.get();
            is_here.then(|| self.at_offset(handle.offset))
        }
    }
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self {
            slots: Table::empty(),
            end: 0,
            directory: Directory {
                links: Table::empty(),
                vacant: NOWHERE,
            },
        }
    }
}
