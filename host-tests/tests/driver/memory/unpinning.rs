//! Memory that the platform cannot take out of the card's reach is never handed back.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::Arc;

use bareverbs_hal::{
    self as hal, BarIndex, BarUse, DmaAccess, DmaBlock, DmaKind, Instant, Pinned, TableBlock,
    TableMemory,
};

use super::*;

/// It unpins nothing.
struct Clinging(SimPlatform);

// SAFETY: everything else is forwarded.
unsafe impl Platform for Clinging {
    type Bar = <SimPlatform as Platform>::Bar;
    type Bus = <SimPlatform as Platform>::Bus;

    unsafe fn unpin(&mut self, pinned: &Pinned) -> Result<(), hal::Error> {
        let address = pinned.memory().addr().get();
        Err(hal::Error::StillPinned { address })
    }

    fn now(&self) -> Instant {
        self.0.now()
    }

    bareverbs_host_tests::forward_platform! {
        @unsafe fn pin(memory: NonNull<[u8]>, access: DmaAccess) -> Result<Pinned, hal::Error>;
        fn allocate(layout: Layout, kind: DmaKind) -> Result<DmaBlock, hal::Error>;
        @unsafe fn free(block: DmaBlock);
        fn read_config(offset: u16) -> Result<u32, hal::Error>;
        @unsafe fn write_config(offset: u16, value: u32) -> Result<(), hal::Error>;
        fn bar_size(bar: BarIndex) -> Result<u64, hal::Error>;
        fn map_bar(bar: BarIndex, offset: u64, len: usize, purpose: BarUse) -> Result<Self::Bar, hal::Error>;
        fn pause(until: Instant);
        fn fill_entropy(bytes: &mut [u8]) -> Result<(), hal::Error>;
    }

    fn bus(&self) -> Self::Bus {
        self.0.bus()
    }
}

// SAFETY: it is forwarded.
unsafe impl TableMemory for Clinging {
    bareverbs_host_tests::forward_platform! {
        fn allocate_table(layout: Layout) -> Result<TableBlock, hal::Error>;
    }
}

fn still_pinned(memory: &[u8]) -> Error {
    let address = memory.as_ptr().addr();
    hal::Error::StillPinned { address }.into()
}

#[test]
fn taking_it_back_or_deregistering_it_fails_and_dropping_it_is_an_event_that_frees_nothing() {
    let sim = Simulation::new(1);
    let card = sim.add_card(CardType::ConnectX3);
    let mut end = End::new(&sim, Clinging(card.platform()), card);

    let buffer = end.device.adopt(vec![7; 64]).unwrap();
    let refused = end.device.take_back::<Vec<u8>>(buffer).unwrap_err();
    assert_eq!(refused.error, still_pinned(&refused.value));
    assert_eq!(*refused.value, [7; 64]);

    let (bytes, pd): (Arc<[u8]>, _) = (Arc::new([0; 64]), end.pd.clone());
    drop(end.device.adopt_read_only(bytes.clone()).unwrap());
    assert!(end.events().contains(&Event::StillPinned));
    assert_eq!(Arc::strong_count(&bytes), 2);

    // SAFETY: the clone that leaked above keeps it mapped, and the card may not write it.
    let region = end.run(|device, _| unsafe {
        device.register_memory(&pd, NonNull::from(&*bytes), Access::REMOTE_READ)
    });
    let outcome = end.attempt(|device, _| Ok(device.deregister(region)?));
    assert_eq!(outcome, Err(still_pinned(&bytes)));
}
