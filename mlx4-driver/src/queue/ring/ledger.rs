//! What each outstanding request holds, kept where the card cannot reach it.

use bareverbs_hal::{Bus, Error, Table, TableMemory};

use crate::memory::Buffer;

pub(crate) struct Record {
    id: u64,
    buffer: Option<Buffer>,
}

impl Record {
    /// The id of a finished request that has no list and, if `OWNED`, its buffer, which then holds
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

/// One record for each entry of a ring.
#[derive(Default)]
pub(crate) struct Ledger {
    records: Table<Record>,
    /// The second and later buffers of scatter lists, `spare` for each record.
    extras: Table<Option<Buffer>>,
    spare: u32,
    /// How many of `extras` are in use.
    held: u32,
}

impl Ledger {
    pub(crate) fn new(
        memory: &mut dyn TableMemory,
        entries: u32,
        segments: u32,
    ) -> Result<Self, Error> {
        let spare = segments.saturating_sub(1);
        Ok(Self {
            records: Table::from_fn(memory, entries as usize, |_| Record {
                id: 0,
                buffer: None,
            })?,
            extras: Table::from_fn(memory, (entries * spare) as usize, |_| None)?,
            spare,
            held: 0,
        })
    }

    pub(crate) const fn bytes_for(entries: u32, segments: u32) -> usize {
        Table::<Record>::bytes_for(entries as usize)
            + Table::<Option<Buffer>>::bytes_for((entries * segments.saturating_sub(1)) as usize)
    }

    /// The longest list that a request may carry.
    #[inline(always)]
    pub(crate) fn segments(&self) -> usize {
        self.spare as usize + 1
    }

    #[inline(always)]
    pub(crate) fn holds_lists(&self) -> bool {
        self.held != 0
    }

    /// Starts the record of a request.
    ///
    /// # Safety
    ///
    /// `index` is an entry of the ring.
    #[inline(always)]
    pub(crate) unsafe fn open(&mut self, index: u32, id: u64) -> Pocket<'_> {
        // SAFETY: the caller's promise.
        unsafe { self.record(index) }.id = id;
        Pocket {
            ledger: self,
            index,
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
    #[inline(always)]
    pub(crate) fn span(&mut self, index: u32, count: usize) -> &mut [Record] {
        let rest = self.records.get_mut(index as usize..).unwrap_or_default();
        let count = count.min(rest.len());
        &mut rest[..count]
    }

    /// Takes the next buffer of any finished request: its id, the buffer, and whether more remain.
    pub(crate) fn take_next(
        &mut self,
        index: u32,
        mut filled: Option<u32>,
        bus: &impl Bus,
    ) -> (u64, Option<Buffer>, bool) {
        let record = &mut self.records[index as usize];
        let spare = self.spare as usize;
        let extras =
            &mut self.extras[index as usize * spare..][..if self.held == 0 { 0 } else { spare }];
        let mut buffer = record.buffer.take();
        if buffer.is_some() {
            for part in buffer.iter_mut().chain(extras.iter_mut().flatten()) {
                reclaim(part, filled, bus);
                filled = filled.map(|len| len - part.len() as u32);
            }
        } else {
            buffer = extras.iter_mut().find_map(Option::take);
            self.held -= u32::from(buffer.is_some());
        }
        (record.id, buffer, extras.iter().any(Option::is_some))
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
    ledger: &'a mut Ledger,
    index: u32,
}

impl Pocket<'_> {
    /// Holds the buffer at `position` in a list no longer than [`Ledger::segments`].
    #[inline(always)]
    pub(crate) fn hold(&mut self, position: usize, buffer: Buffer) {
        let (ledger, index) = (&mut *self.ledger, self.index as usize);
        if position == 0 {
            // SAFETY: `open` vouches for the index. The old value is not dropped, which saves a
            // test: it was taken when its request completed.
            unsafe { (&raw mut ledger.records.get_unchecked_mut(index).buffer).write(Some(buffer)) }
        } else {
            ledger.extras[index * ledger.spare as usize + position - 1] = Some(buffer);
            ledger.held += 1;
        }
    }
}
