//! Giving memory an MPT entry, and MTT entries for its pages.

use core::mem;
use core::ptr::NonNull;

use bareverbs_hal::Platform;

use super::{Hca, Operation, Then};
use crate::cmd::Command;
use crate::hw::Opcode;
use crate::icm::MttRange;
use crate::memory::entry::{MptEntry, Shape, key_of};
use crate::memory::paging::{Paging, Run, Runs, last_byte};
use crate::memory::registration::{Entry, Registration, Storage, unshared};
use crate::owned::{Holdings, Number, Owned};
use crate::{Access, Buffer, Error, MemoryError, PageList, Pd, Pending, Region, ResourceKind};

impl<P: Platform> Hca<P> {
    /// A region over the bytes of `buffer`, which keeps them alive.
    pub(crate) fn cover(
        &mut self,
        buffer: &Buffer,
        pd: &Pd,
        access: Access,
        predecessor: Option<&mut Region>,
    ) -> Result<(Pending<()>, Region), Error> {
        if !buffer.belongs_to(&self.home) {
            return Err(Error::WrongDevice);
        }
        let storage = Storage::Within(buffer.backing.clone());
        let mut backing = self.own(Registration {
            storage,
            ..Registration::default()
        })?;
        match self.enter_storage(
            &mut backing,
            (buffer.memory(), None),
            pd,
            access,
            predecessor,
        ) {
            Ok((pending, extent)) => Ok((pending, Region { backing, extent })),
            Err(error) => {
                self.release_now(backing);
                Err(error)
            }
        }
    }

    /// Gives `backing` an entry for `memory`, which lies in its storage. Unless given, the I/O address is the
    /// bus address of the first byte, which allows the largest pages and gives away no pointer.
    pub(crate) fn enter_storage(
        &mut self,
        backing: &mut Owned<Registration>,
        (memory, io_address): (NonNull<[u8]>, Option<u64>),
        pd: &Pd,
        access: Access,
        predecessor: Option<&mut Region>,
    ) -> Result<(Pending<()>, Paging), Error> {
        if memory.is_empty() {
            return Err(MemoryError::Empty.into());
        }
        let runs = |platform: &P, offset: u64| {
            backing
                .storage
                .run(platform, memory.addr().get() + offset as usize)
        };
        let (start, len) = (
            io_address.unwrap_or(runs(&self.platform, 0).bus),
            memory.len() as u64,
        );
        last_byte(start, len)?;
        let paging = Paging::largest(start, len, &|offset| runs(&self.platform, offset));
        let translation = self.translate(paging, runs)?;
        unshared(backing)?.translation = Some(translation);
        let pending = self.enter_mpt(
            backing,
            pd,
            (Shape::Region(paging, access), None),
            predecessor,
        )?;
        Ok((pending, paging))
    }

    pub(crate) fn enter_pages(
        &mut self,
        pd: &Pd,
        pages: &PageList<'_>,
        access: Access,
        predecessor: Option<&mut Region>,
    ) -> Result<(Pending<()>, Region), Error> {
        let extent = pages.paging()?;
        let mut backing = self.own(Registration::default())?;
        let translation = self.translate(extent, |_, offset| pages.run(offset))?;
        unshared(&mut backing)?.translation = Some(translation);
        let shape = (Shape::Region(extent, access), None);
        let pending = self.enter_mpt(&mut backing, pd, shape, predecessor)?;
        Ok((pending, Region { backing, extent }))
    }

    /// Allocates and fills the translation entries for `paging`.
    fn translate(
        &mut self,
        paging: Paging,
        runs: impl Fn(&P, u64) -> Run,
    ) -> Result<MttRange, Error> {
        let range = self.allocate_mtt(paging.entries().try_into().unwrap_or(u32::MAX))?;
        let runs: Runs<'_> = &|offset| runs(&self.platform, offset);
        let pages = (0..paging.entries()).map(|entry| paging.page(entry, runs));
        match self.write_mtt(&range, pages) {
            Ok(()) => Ok(range),
            Err(error) => {
                self.tables.mtt.free(range);
                Err(error)
            }
        }
    }

    /// Unwinds a new registration that the card has not heard of. The caller's memory goes back
    /// with the error, so it cannot wait for a poll to be unpinned.
    pub(crate) fn release_now(&mut self, mut handle: Owned<Registration>) {
        if let Some(registration) = handle.get_mut() {
            // Should it stay pinned, the card was never told where it is.
            let _ = self.free(Holdings::of(mem::take(registration)));
        }
    }

    /// Gives `handle`, which is new, an entry of `shape` and queues it for the card.
    ///
    /// With `parent` it opens memory of that region, and goes when that does.
    /// With `predecessor` it takes over that one's key, which the card gives up first. On failure
    /// the card has heard of nothing, and the predecessor is unchanged.
    pub(crate) fn enter_mpt(
        &mut self,
        handle: &mut Owned<Registration>,
        pd: &Pd,
        (shape, parent): (Shape, Option<&Entry>),
        predecessor: Option<&mut Region>,
    ) -> Result<Pending<()>, Error> {
        pd.check_home(&self.home)?;
        self.batch(1 + usize::from(predecessor.is_some()))?;
        let registration = unshared(handle)?;
        let has_predecessor = predecessor.is_some();
        let number = match predecessor.map(|region| &mut region.backing) {
            Some(predecessor) if predecessor.home() != &self.home => {
                return Err(Error::WrongDevice);
            }
            Some(predecessor) => {
                let entry = unshared(predecessor)?.entry.take().ok_or(Error::Stale)?;
                self.withdraw_key(entry.number);
                entry.number
            }
            None => self.allocate_number(ResourceKind::MemoryKey)?,
        };
        registration.key_be = key_of(number).to_be();
        let position = self.open_key(number, parent.map(|parent| parent.number));
        let mtt = registration.translation.as_ref();
        let mpt = MptEntry::new(number, pd.number(), shape, mtt.map_or(0, MttRange::address));
        let pd = pd.clone();
        registration.entry = Some(Entry {
            number,
            position,
            pd,
        });
        let tables = &mut self.tables;
        let index = tables.numbers(ResourceKind::MemoryKey).untagged(number);
        let batch = &mut tables.operations;
        if has_predecessor {
            let key = Number(ResourceKind::MemoryKey, number);
            batch.push(Operation::TakeBack(key), Then::Nothing);
        }
        let command = Command::new(Opcode::Sw2HwMpt, index).inbox(&mpt);
        batch.append(&command, Then::Nothing);
        Ok(batch.end_batch())
    }
}
