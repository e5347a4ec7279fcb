//! How memory that peers may only read is pinned.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use bareverbs_hal::{
    self as hal, BarIndex, BarUse, DmaAccess, DmaBlock, DmaKind, Instant, Pinned, TableBlock,
    TableMemory,
};
use bareverbs_sim::SimPlatform;

use super::*;

type Inner = SimPlatform<false>;

/// Its caches are not coherent, and it remembers how the last range was pinned.
struct Noting(Inner, Arc<Mutex<Option<DmaAccess>>>);

// SAFETY: everything is forwarded.
unsafe impl Platform for Noting {
    type Bar = <Inner as Platform>::Bar;
    type Bus = <Inner as Platform>::Bus;

    bareverbs_host_tests::forward_platform! {
        fn read_config(offset: u16) -> Result<u32, hal::Error>;
        @unsafe fn write_config(offset: u16, value: u32) -> Result<(), hal::Error>;
        fn bar_size(bar: BarIndex) -> Result<u64, hal::Error>;
        fn map_bar(bar: BarIndex, offset: u64, len: usize, purpose: BarUse) -> Result<Self::Bar, hal::Error>;
        fn allocate(layout: Layout, kind: DmaKind) -> Result<DmaBlock, hal::Error>;
        @unsafe fn free(block: DmaBlock);
        @unsafe fn unpin(pinned: &Pinned) -> Result<(), hal::Error>;
        fn pause(until: Instant);
        fn fill_entropy(bytes: &mut [u8]) -> Result<(), hal::Error>;
    }

    unsafe fn pin(
        &mut self,
        memory: NonNull<[u8]>,
        access: DmaAccess,
    ) -> Result<Pinned, hal::Error> {
        *self.1.lock().unwrap() = Some(access);
        // SAFETY: the caller's promise.
        unsafe { self.0.pin(memory, access) }
    }

    fn bus(&self) -> Self::Bus {
        self.0.bus()
    }

    fn now(&self) -> Instant {
        self.0.now()
    }
}

// SAFETY: everything is forwarded.
unsafe impl TableMemory for Noting {
    fn allocate_table(&mut self, layout: Layout) -> Result<TableBlock, hal::Error> {
        self.0.allocate_table(layout)
    }
}

#[derive(Clone, Copy)]
#[repr(align(4096))]
struct Page([u8; 4096]);

#[test]
fn it_is_pinned_for_writing_where_it_can_be_and_still_takes_no_write() {
    static CONSTANT: Page = Page([5; 4096]);
    let variable = &Box::leak(Box::new(CONSTANT)).0;
    let (sim, pinned) = (Simulation::new(1), Arc::default());
    let cards = [(); 2].map(|()| sim.add_card(CardType::ConnectX3));
    let noting = |card: &SimCard| Noting(card.non_coherent_platform(), Arc::clone(&pinned));
    let ([mut a, mut b], _) = link(cards, &sim, noting);
    for (bytes, expected) in [
        (&variable[..], DmaAccess::ReadWrite),
        (&variable[1..100], DmaAccess::Read),
        (&CONSTANT.0[..], DmaAccess::Read),
    ] {
        let (memory, pd) = (NonNull::from(bytes), b.pd.clone());
        // SAFETY: it is never freed, and the card may not write it.
        let region =
            b.run(|device, _| unsafe { device.register_memory(&pd, memory, Access::REMOTE_READ) });
        assert_eq!(*pinned.lock().unwrap(), Some(expected));

        let read = Request::read(a.empty(bytes.len()), region.remote());
        assert_eq!(outcome(&mut a, &mut b, read), Ok(()));
        let written = write(&mut a, &mut b, &[9], region.remote());
        assert_eq!(written, Err(Failure::RemoteAccess));
    }
}
