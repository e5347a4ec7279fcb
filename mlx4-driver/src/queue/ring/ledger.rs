//! What each outstanding request holds, kept where the card cannot reach it.

use core::mem;
use core::ptr::NonNull;

use bareverbs_hal::{Bus, OutOfTableMemory, Table, TableMemory};

use crate::memory::Buffer;
use crate::queue::hint::in_one_register;

pub(crate) struct Record {
    id: u64,
    buffer: Option<Buffer>,
}

impl Record {
    /// The id of a finished request that needs no care and, if `OWNED`, its buffer, which then holds
    /// `filled` bytes if that is given.
    #[inline(always)]
    pub(crate) fn finish<const OWNED: bool>(
        &mut self,
        filled: Option<u32>,
        bus: &impl Bus,
    ) -> (u64, Option<Buffer>) {
        let mut buffer = if OWNED { self.buffer.take() } else { None };
        if let Some(buffer) = &mut buffer {
            reclaim(buffer, filled, bus);
        }
        (self.id, buffer)
    }
}

/// Where a record is. It holds until the ledger is used for anything but [`Ledger::open`].
#[derive(Clone, Copy)]
pub(crate) struct Line {
    record: NonNull<Record>,
    index: u32,
}

// SAFETY: it is only followed by whoever has the ledger.
unsafe impl Send for Line {}

impl Line {
    #[inline(always)]
    pub(crate) fn in_one_register(self) -> Self {
        let record = in_one_register(self.record);
        Self { record, ..self }
    }

    /// # Safety
    ///
    /// This is not past the last record already.
    #[inline(always)]
    pub(crate) unsafe fn next(self) -> Self {
        Self {
            // SAFETY: the caller's promise.
            record: unsafe { self.record.add(1) },
            index: self.index + 1,
        }
    }
}

/// The second and later buffers of scatter lists.
struct Extras {
    buffers: Table<Option<Buffer>>,
    /// How many each record has.
    each: u32,
    /// How many are in use, plus the first buffers that are only kept alive.
    unusual: u32,
}

/// One record for each entry of a ring.
pub(crate) struct Ledger {
    records: Table<Record>,
    extras: Extras,
}

impl Ledger {
    pub(crate) fn new(
        memory: &mut dyn TableMemory,
        entries: u32,
        segments: u32,
    ) -> Result<Self, OutOfTableMemory> {
        let each = segments.saturating_sub(1);
        let records = Table::from_fn(memory, entries as usize, |_| Record {
            id: 0,
            buffer: None,
        })?;
        let buffers = Table::from_fn(memory, (entries * each) as usize, |_| None)?;
        Ok(Self {
            records,
            extras: Extras {
                buffers,
                each,
                unusual: 0,
            },
        })
    }

    pub(crate) const fn bytes_for(entries: u32, segments: u32) -> usize {
        Table::<Record>::bytes_for(entries as usize)
            + Table::<Option<Buffer>>::bytes_for((entries * segments.saturating_sub(1)) as usize)
    }

    /// Moves every record `steps` entries on, round the end.
    pub(crate) fn rotate(&mut self, steps: usize) {
        self.records.rotate_right(steps);
        (self.extras.buffers).rotate_right(steps * self.extras.each as usize);
    }

    /// The longest list that a request may carry.
    #[inline(always)]
    pub(crate) fn segments(&self) -> usize {
        self.extras.each as usize + 1
    }

    /// Whether some request needs [`take_next`](Self::take_next) rather than [`Record::finish`].
    #[inline(always)]
    pub(crate) fn needs_care(&self) -> bool {
        self.extras.unusual != 0
    }

    /// # Safety
    ///
    /// `index` is an entry of the ring.
    #[inline(always)]
    pub(crate) unsafe fn line(&mut self, index: u32) -> Line {
        // SAFETY: the caller's promise.
        let record = unsafe { NonNull::from(&mut *self.records).cast().add(index as usize) };
        Line { record, index }
    }

    /// Starts the record of a request.
    ///
    /// # Safety
    ///
    /// `line` is a record of this ledger, and still holds.
    #[inline(always)]
    pub(crate) unsafe fn open(&mut self, mut line: Line, id: u64) -> Pocket<'_> {
        // SAFETY: the caller's promise.
        let record = unsafe { line.record.as_mut() };
        record.id = id;
        Pocket {
            record,
            extras: &mut self.extras,
            index: line.index,
        }
    }

    /// # Safety
    ///
    /// `index` is an entry of the ring.
    #[inline(always)]
    pub(crate) unsafe fn record(&mut self, index: u32) -> &mut Record {
        // SAFETY: the caller's promise.
        unsafe { self.records.get_unchecked_mut(index as usize) }
    }

    /// Up to `count` records from `index`, as far as the ring goes before it wraps.
    ///
    /// # Safety
    ///
    /// `index` is an entry of the ring.
    #[inline(always)]
    pub(crate) unsafe fn span(&mut self, index: u32, count: usize) -> &mut [Record] {
        // SAFETY: the caller's promise.
        let rest = unsafe { self.records.get_unchecked_mut(index as usize..) };
        let count = count.min(rest.len());
        &mut rest[..count]
    }

    /// Whether the request at `index` has a buffer, and has given none back.
    pub(crate) fn is_whole(&self, index: u32) -> bool {
        self.records[index as usize].buffer.is_some()
    }

    /// The buffers that the request at `index` holds after its first.
    pub(crate) fn extras(&mut self, index: u32) -> impl Iterator<Item = &mut Buffer> {
        let each = self.extras.each as usize;
        let extras = &mut self.extras.buffers[index as usize * each..][..each];
        extras.iter_mut().flatten()
    }

    /// Moves a request to the entry `to`, which is the same or has none.
    pub(crate) fn relocate(&mut self, from: u32, to: u32) {
        let (from, to, each) = (from as usize, to as usize, self.extras.each as usize);
        self.records.swap(from, to);
        (0..each).for_each(|part| {
            self.extras
                .buffers
                .swap(from * each + part, to * each + part)
        });
    }

    /// Moves the next buffer of any finished request to `into`, which is empty. Returns the request's
    /// id, and whether more buffers remain.
    pub(crate) fn take_next(
        &mut self,
        index: u32,
        mut filled: Option<u32>,
        into: &mut Option<Buffer>,
        bus: &impl Bus,
    ) -> (u64, bool) {
        let record = &mut self.records[index as usize];
        let Extras {
            buffers,
            each,
            unusual,
        } = &mut self.extras;
        let each = if *unusual == 0 { 0 } else { *each as usize };
        mem::swap(into, &mut record.buffer);
        // The whole list is reclaimed with its first buffer.
        let (is_first, mut more) = (into.is_some(), false);
        let mut take_share = |part: &mut Buffer| {
            reclaim(part, filled, bus);
            filled = filled.map(|len| len - part.len() as u32);
        };
        if let Some(first) = into {
            take_share(first);
            *unusual -= u32::from(first.is_keep_alive());
        }
        for place in index as usize * each..(index as usize + 1) * each {
            let extra = &mut buffers[place];
            match extra {
                None => {}
                Some(part) if is_first => {
                    take_share(part);
                    more = true;
                }
                Some(_) if into.is_some() => more = true,
                Some(_) => {
                    mem::swap(into, extra);
                    *unusual -= 1;
                }
            }
        }
        if into.as_ref().is_some_and(Buffer::is_keep_alive) {
            *into = None;
        }
        (record.id, more)
    }
}

/// Makes what the card wrote visible to the CPU.
#[inline(always)]
fn reclaim<B: Bus>(buffer: &mut Buffer, filled: Option<u32>, bus: &B) {
    if let Some(len) = filled {
        buffer.set_len_clamped(len as usize);
    }
    if !B::COHERENT && !buffer.is_keep_alive() {
        // SAFETY: these lines were synced when the buffer was posted, and nobody has held it since.
        unsafe { bus.sync_for_cpu(buffer.memory()) }
    }
}

/// Where a request that is being posted leaves its buffers.
pub struct Pocket<'a> {
    record: &'a mut Record,
    extras: &'a mut Extras,
    index: u32,
}

impl Pocket<'_> {
    /// Holds the first buffer, which is to come back.
    #[inline(always)]
    pub(crate) fn hold_first(&mut self, buffer: Buffer) {
        // The old value is not dropped, which saves a test: it was taken when its request completed.
        mem::forget(self.record.buffer.replace(buffer));
    }

    /// Holds the buffer at `position` in a list no longer than [`Ledger::segments`].
    #[inline(always)]
    pub(crate) fn hold_any(&mut self, position: usize, buffer: Buffer) {
        let extras = &mut *self.extras;
        extras.unusual += u32::from(position != 0 || buffer.is_keep_alive());
        match position {
            0 => self.hold_first(buffer),
            _ => {
                extras.buffers[self.index as usize * extras.each as usize + position - 1] =
                    Some(buffer)
            }
        }
    }
}
