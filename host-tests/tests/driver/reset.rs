//! The reset, on a host that stands between the driver and configuration space as vfio-pci does.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::time::Duration;

use bareverbs_hal::{
    self as hal, BarIndex, BarUse, DmaAccess, DmaBlock, DmaKind, Instant, Pinned, Platform,
    TableBlock, TableMemory,
};
use bareverbs_mlx4::{Device, Error, Profile};
use bareverbs_sim::{CardType, Fault, SimCard, SimPlatform, Simulation};

use crate::fixture::*;

/// Its card, and what it says when asked for a reset.
struct Mediated(SimPlatform, SimCard, Result<bool, hal::Error>);

// SAFETY: a bus reset stops the card, and everything else is forwarded.
unsafe impl Platform for Mediated {
    type Bar = <SimPlatform as Platform>::Bar;
    type Bus = <SimPlatform as Platform>::Bus;

    fn read_config(&mut self, offset: u16) -> Result<u32, hal::Error> {
        match offset {
            0 => Ok(0x1003_15b3),
            _ => self.0.read_config(offset),
        }
    }

    fn reset_function(&mut self) -> Result<bool, hal::Error> {
        if self.2 == Ok(true) {
            self.1.with(|card| card.bus_reset());
        }
        self.2
    }

    fn now(&self) -> Instant {
        self.0.now()
    }

    fn bus(&self) -> Self::Bus {
        self.0.bus()
    }

    bareverbs_host_tests::forward_platform! {
        @unsafe fn write_config(offset: u16, value: u32) -> Result<(), hal::Error>;
        fn bar_size(bar: BarIndex) -> Result<u64, hal::Error>;
        fn map_bar(bar: BarIndex, offset: u64, len: usize, purpose: BarUse) -> Result<Self::Bar, hal::Error>;
        fn allocate(layout: Layout, kind: DmaKind) -> Result<DmaBlock, hal::Error>;
        @unsafe fn free(block: DmaBlock);
        @unsafe fn pin(memory: NonNull<[u8]>, access: DmaAccess) -> Result<Pinned, hal::Error>;
        @unsafe fn unpin(pinned: &Pinned) -> Result<(), hal::Error>;
        fn pause(until: Instant);
        fn fill_entropy(bytes: &mut [u8]) -> Result<(), hal::Error>;
    }
}

// SAFETY: it is forwarded.
unsafe impl TableMemory for Mediated {
    bareverbs_host_tests::forward_platform! {
        fn allocate_table(layout: Layout) -> Result<TableBlock, hal::Error>;
    }
}

fn open(card: &SimCard, reset: Result<bool, hal::Error>) -> Result<Device<Mediated>, Error> {
    let platform = Mediated(card.platform(), card.clone(), reset);
    Device::open(platform, &Profile::minimal())
}

#[test]
fn the_platforms_reset_takes_the_place_of_the_register_at_the_start_and_after_a_fault() {
    let sim = Simulation::new(1);
    let card = sim.add_card(CardType::ConnectX3);
    let mut device = open(&card, Ok(true)).unwrap();
    assert_eq!(card.counters().resets, 1);
    card.inject(Fault::FatalError);
    poll_for(&sim, &mut device, Duration::from_secs(5));
    assert_eq!(card.counters().resets, 2);
    drop(device);
    assert_left_clean(&card);
}

#[test]
fn a_platform_that_forbids_a_reset_is_obeyed() {
    let sim = Simulation::new(2);
    let card = sim.add_card(CardType::ConnectX3);
    let refusal = hal::Error::ConfigSpace { offset: 0x68 };
    assert_eq!(open(&card, Err(refusal)).err(), Some(refusal.into()));
    assert_eq!(card.counters().resets, 0);
    assert_left_clean(&card);
}

/// Touching the card while it is silent would be a violation.
#[test]
fn a_vendor_id_that_always_answers_does_not_end_the_wait() {
    let sim = Simulation::new(3);
    let card = card_with(&sim, CardType::ConnectX3, |model| {
        model.unknowns.reset_time = Duration::from_millis(1500);
    });
    assert_eq!(open(&card, Ok(false)).unwrap().shutdown(), Ok(()));
}
