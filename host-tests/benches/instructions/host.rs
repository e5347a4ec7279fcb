//! A simulated host on which the data path compiles to what it would on a real one.
//!
//! Rings go through the ordinary [`CoherentBus`]. Send doorbells and BlueFlame copies are plain
//! stores to a page of memory, which [`Relay`] passes on to the simulated card afterwards.

use std::alloc::Layout;
use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use bareverbs_hal::{
    Bar, BarIndex, BarUse, CoherentBus, DmaBlock, DmaKind, Error, Mmio, Notifier, Platform,
    TableBlock, TableMemory,
};
use bareverbs_host_tests::bench::Harness;
use bareverbs_sim::{CardType, SimBar, SimPlatform, Simulation};

const SEND_DOORBELL: usize = 0x14;
const BURST: usize = 64;
const HALVES: [usize; 2] = [0, 256];

#[repr(C, align(64))]
struct Page([u8; 4096]);

#[derive(Clone)]
pub(crate) struct Window {
    stand_in: Mmio,
    card: SimBar,
}

impl Bar for Window {
    unsafe fn read(&self, offset: usize) -> [u8; 4] {
        // SAFETY: the caller's promise.
        unsafe { self.card.read(offset) }
    }

    /// The offset is a constant on the data path, so the test costs nothing there.
    #[inline(always)]
    unsafe fn write(&self, offset: usize, value: [u8; 4]) {
        // SAFETY: the caller's promise.
        unsafe {
            if offset == SEND_DOORBELL {
                self.stand_in.write(offset, value)
            } else {
                self.card.write(offset, value)
            }
        }
    }

    unsafe fn write_wide(&self, offset: usize, value: [u8; 8]) {
        // SAFETY: the caller's promise.
        unsafe { self.card.write_wide(offset, value) }
    }

    #[inline(always)]
    unsafe fn write_burst(&self, offset: usize, source: *const u8, len: usize) {
        // SAFETY: the caller's promise; bursts go to windows of one page.
        unsafe { self.stand_in.write_burst(offset, source, len) }
    }

    fn combines_writes(&self) -> bool {
        false
    }
}

/// Every window's stand-in page, by its address, and the card's own.
#[derive(Clone, Default)]
pub(crate) struct Relay(Arc<Mutex<Vec<(usize, SimBar, BarUse)>>>);

impl Harness for Relay {
    fn done(&mut self, _: &str) {}

    fn before_waiting(&mut self) {
        for (page, card, purpose) in self.0.lock().unwrap().iter() {
            // SAFETY: the pages are never freed, and nothing stores to them meanwhile. What is
            // passed on is what the driver wrote.
            unsafe {
                let Page(bytes) = &mut *std::ptr::with_exposed_provenance_mut(*page);
                let written = |at: usize, len| bytes[at..at + len].iter().any(|&byte| byte != 0);
                if *purpose == BarUse::Bursts {
                    for half in HALVES.into_iter().filter(|&half| written(half, BURST)) {
                        card.write_burst(half, bytes[half..].as_ptr(), BURST);
                    }
                } else if written(SEND_DOORBELL, 4) {
                    card.write(
                        SEND_DOORBELL,
                        *bytes[SEND_DOORBELL..].first_chunk().unwrap(),
                    );
                }
                bytes[..HALVES[1] + BURST].fill(0);
            }
        }
    }
}

/// Two cabled cards, each in such a host.
pub(crate) fn hosts() -> (Simulation, Relay, [Host; 2]) {
    let (sim, relay) = (Simulation::new(1), Relay::default());
    let host = || {
        bareverbs_sim::Host::default()
            .without_store_checks()
            .without_write_combining()
    };
    let cards = [(); 2].map(|()| sim.add_card_with(sim.next_model(CardType::ConnectX3), host()));
    sim.connect(&cards[0], &cards[1]);
    let hosts = cards.map(|card| Host(card.platform(), relay.clone(), HashMap::new()));
    (sim, relay, hosts)
}

/// Two windows on one page of the card have one stand-in, whose address is kept here.
pub(crate) struct Host(SimPlatform, Relay, HashMap<(BarIndex, u64), usize>);

// SAFETY: forwarded.
unsafe impl TableMemory for Host {
    fn allocate_table(&mut self, layout: Layout) -> Result<TableBlock, Error> {
        self.0.allocate_table(layout)
    }
}

// SAFETY: memory comes from the simulator, whose coherent host needs no syncing.
unsafe impl Platform for Host {
    type Bar = Window;
    type Bus = CoherentBus;
    /// As under VFIO, so that polls tell a sleeping node how far they have come.
    const INTERRUPTS: bool = true;

    bareverbs_host_tests::forward_platform!();

    fn map_bar(
        &mut self,
        bar: BarIndex,
        offset: u64,
        len: usize,
        purpose: BarUse,
    ) -> Result<Window, Error> {
        let card = self.0.map_bar(bar, offset, len, purpose)?;
        let page = *self.2.entry((bar, offset)).or_insert_with(|| {
            let page = Box::into_raw(Box::new(Page([0; 4096]))).expose_provenance();
            self.1.0.lock().unwrap().push((page, card.clone(), purpose));
            page
        });
        let page = NonNull::new(std::ptr::with_exposed_provenance_mut(page)).unwrap();
        Ok(Window {
            // SAFETY: the page is aligned and lives for ever.
            stand_in: unsafe { Mmio::uncached(page) },
            card,
        })
    }

    fn notifier(&mut self, vector: u16) -> Result<Notifier, Error> {
        self.0.notifier(vector)
    }

    fn bus(&self) -> CoherentBus {
        CoherentBus
    }

    fn allocate(&mut self, layout: Layout, kind: DmaKind) -> Result<DmaBlock, Error> {
        self.0.allocate(layout, kind)
    }
}
