//! Numbers of queues, keys and domains, and whether the card holds the object of each.
//!
//! Freed numbers go to the back of the line, so that a late packet or event finds no successor.

use bareverbs_hal::{OutOfTableMemory, Table, TableMemory};

use crate::{Error, ResourceKind};

/// The bits of a key's number that no work request can change.
const FIXED_KEY_BITS: u32 = (1 << 24) - 1;

#[derive(Clone, Copy, Default)]
pub(crate) struct Entry {
    /// The last number given out, tag bits included.
    pub(crate) number: u32,
    next_free: u32,
    in_use: bool,
    /// Whether it takes a command to destroy the object.
    pub(crate) on_card: bool,
    /// Whether a window or fast region has been made on this key.
    pub(crate) has_children: bool,
}

pub(crate) struct Numbers {
    kind: ResourceKind,
    entries: Table<Entry>,
    /// The number of entry 0.
    first: u32,
    /// The bits of a number that select its entry; the card keeps the others as a tag.
    index_mask: u32,
    /// Entries below this are only ever claimed by number.
    fixed: u32,
    capacity: u32,
    /// Entries from here on have never been used.
    untouched: u32,
    free: u32,
    /// The queue of freed entries.
    oldest: u32,
    newest: u32,
    /// Odd and secret once chosen: what each reuse adds to a key's tag.
    stride: u32,
}

impl Numbers {
    pub(crate) const fn table_bytes(entries: u32) -> usize {
        Table::<Entry>::bytes_for(entries as usize)
    }

    pub(crate) fn new(
        memory: &mut dyn TableMemory,
        kind: ResourceKind,
        (fixed, count): (u32, u32),
    ) -> Result<Self, OutOfTableMemory> {
        Ok(Self {
            kind,
            entries: Table::from_fn(memory, (fixed + count) as usize, |_| Entry::default())?,
            first: 0,
            index_mask: 0,
            fixed,
            capacity: 0,
            untouched: fixed,
            free: 0,
            oldest: 0,
            newest: 0,
            stride: 0,
        })
    }

    /// Places the entries in `first..end`, as many as fit. Done once, before any is used.
    pub(crate) fn place(&mut self, first: u32, end: u32) {
        let entries = end.saturating_sub(first).min(self.entries.len() as u32);
        self.first = first;
        self.index_mask = end.next_power_of_two() - 1;
        self.capacity = entries.saturating_sub(self.fixed);
        self.free = self.capacity;
    }

    /// Takes a number. Those of `tag_bits` that select no entry come from `random`, and differ
    /// from what the entry had before.
    pub(crate) fn allocate(&mut self, tag_bits: u32, random: u32) -> Result<u32, Error> {
        let tag_bits = tag_bits & !self.index_mask;
        self.take(|last| {
            let repeats = (random ^ last.unwrap_or(0)) & tag_bits == 0;
            tag_bits & if repeats { !random } else { random }
        })
    }

    /// Takes a memory key's number. A window goes through every value of its top byte, so the tag
    /// bits below that go through all of theirs before an entry has the same ones again.
    pub(crate) fn allocate_key(&mut self, [random, secret]: [u32; 2]) -> Result<u32, Error> {
        if self.stride == 0 {
            self.stride = secret | 1;
        }
        let (step, counted) = (
            self.stride.wrapping_mul(self.index_mask + 1),
            FIXED_KEY_BITS & !self.index_mask,
        );
        self.take(|last| {
            last.map_or(random, |last| last.wrapping_add(step)) & counted | random & !FIXED_KEY_BITS
        })
    }

    /// Takes the next entry, with the `tag` for its last number.
    fn take(&mut self, tag: impl FnOnce(Option<u32>) -> u32) -> Result<u32, Error> {
        if self.free == 0 {
            return Err(Error::Exhausted {
                resource: self.kind,
                needed: 1,
                free: 0,
                capacity: self.capacity,
            });
        }
        self.free -= 1;
        let (mut index, mut last) = (self.untouched, None);
        if index < self.fixed + self.capacity {
            self.untouched += 1;
        } else {
            index = self.oldest;
            self.oldest = self.entries[index as usize].next_free;
            last = Some(self.entries[index as usize].number);
        }
        let entry = &mut self.entries[index as usize];
        *entry = Entry {
            number: (self.first + index) | tag(last),
            in_use: true,
            ..Entry::default()
        };
        Ok(entry.number)
    }

    /// Sets `bits`, which are tag bits, in a number that was just allocated.
    pub(crate) fn mark(&mut self, number: u32, bits: u32) -> u32 {
        if let Some(entry) = self.entry_mut(number) {
            entry.number |= bits;
        }
        number | bits
    }

    /// Takes one of the fixed numbers, unless it is in use.
    pub(crate) fn claim(&mut self, index: u32) -> Option<u32> {
        let entry = self.entries.get_mut(index as usize)?;
        if entry.in_use {
            return None;
        }
        *entry = Entry {
            number: self.first + index,
            in_use: true,
            ..Entry::default()
        };
        Some(entry.number)
    }

    pub(crate) fn free(&mut self, number: u32) {
        let index = self.index(number);
        let Some(entry) = self.entry_mut(number) else {
            return;
        };
        entry.in_use = false;
        if index < self.fixed {
            return;
        }
        let never_used = self.fixed + self.capacity - self.untouched;
        match self.free == never_used {
            true => self.oldest = index,
            false => self.entries[self.newest as usize].next_free = index,
        }
        self.newest = index;
        self.free += 1;
    }

    fn index(&self, number: u32) -> u32 {
        (number & self.index_mask).wrapping_sub(self.first)
    }

    /// `number` without its tag.
    pub(crate) fn untagged(&self, number: u32) -> u32 {
        number & self.index_mask
    }

    /// The entry in use that `number` selects, whatever its tag.
    pub(crate) fn entry_mut(&mut self, number: u32) -> Option<&mut Entry> {
        let index = self.index(number) as usize;
        self.entries.get_mut(index).filter(|entry| entry.in_use)
    }

    /// Whether exactly `number` is in use.
    pub(crate) fn holds(&self, number: u32) -> bool {
        let entry = self.entries.get(self.index(number) as usize);
        entry.is_some_and(|entry| entry.in_use && entry.number == number)
    }

    /// A place for `number` in a table as long as this one, which no other number in use shares.
    pub(crate) fn position(&self, number: u32) -> usize {
        self.index(number) as usize
    }

    /// The first `wanted` entry from `position` on whose object the card holds, and its position.
    pub(crate) fn next_on_card(
        &self,
        position: usize,
        wanted: impl Fn(usize) -> bool,
    ) -> Option<(usize, u32)> {
        let mut rest = self.entries.iter().enumerate().skip(position);
        rest.find_map(|(position, entry)| {
            (entry.on_card && wanted(position)).then_some((position, entry.number))
        })
    }

    /// Records that the card has lost every object.
    pub(crate) fn clear_card(&mut self) {
        self.entries
            .iter_mut()
            .for_each(|entry| entry.on_card = false);
    }

    /// Numbers in use, and numbers in all; the fixed ones are not counted.
    pub(crate) fn usage(&self) -> (u32, u32) {
        (self.capacity - self.free, self.capacity)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::vec::Vec;

    use bareverbs_hal::Heap;
    use proptest::prelude::*;

    use super::*;

    /// Two fixed numbers from 64, then five that are handed out.
    fn numbers() -> Numbers {
        let mut numbers = Numbers::new(&mut Heap, ResourceKind::QueuePair, (2, 5)).unwrap();
        numbers.place(64, 128);
        numbers
    }

    #[test]
    fn a_fixed_number_has_one_holder_at_a_time() {
        let mut numbers = numbers();
        assert_eq!([numbers.claim(1), numbers.claim(1)], [Some(65), None]);
        numbers.free(65);
        assert_eq!((numbers.claim(1), numbers.usage()), (Some(65), (0, 5)));
    }

    #[test]
    fn a_tag_is_the_entropy_within_its_bits_and_only_the_whole_number_is_held() {
        let mut numbers = numbers();
        let number = numbers.allocate(0xff_ffff, 0x1234_56ff).unwrap();
        assert_eq!((number, numbers.untagged(number)), (0x34_5680 | 66, 66));
        let marked = numbers.mark(number, 0x80_0080);
        assert_eq!(marked, 0xb4_5680 | 66);
        assert!(numbers.holds(marked) && !numbers.holds(number) && !numbers.holds(67));

        numbers.entry_mut(number).unwrap().on_card = true;
        let position = numbers.position(marked);
        assert_eq!(numbers.next_on_card(0, |_| true), Some((position, marked)));
        assert_eq!(numbers.next_on_card(position + 1, |_| true), None);
        assert_eq!(numbers.next_on_card(0, |at| at != position), None);
        numbers.clear_card();
        assert_eq!(numbers.next_on_card(0, |_| true), None);
    }

    #[test]
    fn a_key_entry_goes_through_every_tag_before_one_repeats() {
        let mut numbers = Numbers::new(&mut Heap, ResourceKind::MemoryKey, (0, 1)).unwrap();
        numbers.place(256, 1 << 14);
        let mut seen = std::collections::HashSet::new();
        for _ in 0..1 << (24 - 14) {
            let number = numbers.allocate_key([0xab12_3456, 0x1230]).unwrap();
            assert!(seen.insert(number & FIXED_KEY_BITS));
            assert_eq!((number >> 24, numbers.untagged(number)), (0xab, 256));
            numbers.free(number);
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn places_are_reused_oldest_first_and_with_a_new_tag_even_if_entropy_repeats(
            steps in prop::collection::vec(prop::option::of(0..5usize), 0..80),
        ) {
            let mut numbers = numbers();
            let mut line: VecDeque<u32> = (66..71).collect();
            let mut held = Vec::new();
            for step in steps {
                match step {
                    None => {
                        let (number, last) = (numbers.allocate(0xffff, 0x1234).ok(), line.pop_front());
                        prop_assert_eq!(number.map(|number| number & 127), last.map(|last| last & 127));
                        prop_assert!(number.is_none() || number != last);
                        prop_assert!(last.is_none_or(|last| !numbers.holds(last)));
                        held.extend(number);
                    }
                    Some(pick) if pick < held.len() => {
                        let number = held.swap_remove(pick);
                        prop_assert!(numbers.holds(number));
                        numbers.free(number);
                        line.push_back(number);
                    }
                    Some(_) => {}
                }
                prop_assert_eq!(numbers.usage(), (held.len() as u32, 5));
            }
        }
    }
}
