//! The platform over plain memory that stands in for a host bridge.

use core::cell::RefCell;
use core::ptr;
use std::boxed::Box;
use std::sync::Mutex;
use std::vec::Vec;
use std::{thread_local, vec};

use super::*;
use crate::{BusAddress, PAGE};

const LINE: usize = 128;
const RAM: usize = 0x4000_0000;
const FLASH: usize = 0x0800_0000;
const REACH: &[Window] = &[
    Window::new(RAM, 1 << 20).on_bus_at(BusAddress(0x10_0000_0000)),
    Window::new(FLASH, 1 << 20).read_only(),
];

thread_local!(static WRITTEN_BACK: RefCell<Vec<NonNull<[u8]>>> = RefCell::default());

#[derive(Clone, Default)]
struct Cached;

// SAFETY: no card is behind it.
unsafe impl Bus for Cached {
    const COHERENT: bool = false;

    fn sync_unit(&self) -> usize {
        LINE
    }

    unsafe fn sync_for_device(&self, memory: NonNull<[u8]>) {
        WRITTEN_BACK.with_borrow_mut(|all| all.push(memory));
    }
}

impl Board for Cached {
    type Bus = Self;

    fn now(&self) -> Instant {
        Instant::ZERO
    }

    fn fill_entropy(&mut self, _: &mut [u8]) -> Result<(), Error> {
        Err(Error::NoEntropy)
    }
}

fn arena(bus: u64) -> DmaArena {
    let memory = Box::leak(Box::<[u8]>::new_uninit_slice(4 * PAGE));
    let bus = BusAddress(bus).offset(memory.as_ptr().addr() % PAGE);
    DmaArena::new(memory, bus)
}

/// A bus with one card, at 00:02.0, whose BAR0 is outside the bridge's window.
fn platform() -> BareMetal<Cached> {
    let space = vec![u32::MAX; 1 << 18].leak();
    space[2 << 13..][..10]
        .copy_from_slice(&[0x1003_15b3, 0, 0, 0, 0x9000_0000, 0, 0, 0, 0, 0].map(u32::to_le));
    let tables = TableArena::new(Box::leak(Box::new_uninit_slice(PAGE))).unwrap();
    let memory = Memory::new(arena(0x1000_0000), tables)
        .with_payload(arena(0x2000_0000))
        .with_reach(REACH);
    // SAFETY: the space is leaked, and nothing accesses the window or does DMA.
    unsafe {
        let ecam = Ecam::new(
            space.as_mut_ptr().expose_provenance(),
            1 << 20,
            Window::new(1 << 28, 1 << 28),
        );
        let found: Vec<_> = ecam.find(|vendor, _| vendor == 0x15b3).collect();
        assert_eq!(found, ["00:02.0".parse().unwrap()]);
        BareMetal::new(ecam, found[0], memory, Cached)
    }
}

#[test]
fn configuration_space_ends_with_the_function_s_page() {
    let mut platform = platform();
    assert_eq!(platform.read_config(0), Ok(0x1003_15b3));
    for offset in [2, 4096] {
        assert_eq!(
            platform.read_config(offset),
            Err(Error::ConfigSpace { offset })
        );
    }
}

#[test]
fn a_bar_that_the_cpu_cannot_reach_is_its_own_error() {
    let mut platform = platform();
    let mut refusal = |bar, len| {
        platform
            .map_bar(BarIndex(bar), 0, len, BarUse::Registers)
            .unwrap_err()
    };
    assert_eq!(refusal(0, 16), Error::BarOutsideWindows(BarIndex(0)));
    assert_eq!(refusal(0, 1 << 30), Error::Bar(BarIndex(0)));
    assert_eq!(refusal(2, 16), Error::BarOutsideWindows(BarIndex(2)));
    assert_eq!(refusal(6, 16), Error::Bar(BarIndex(6)));
}

#[test]
fn cached_payload_is_whole_lines_that_are_written_back_before_use() {
    let mut platform = platform();
    let layout = Layout::new::<[u8; 10]>();
    let ring = platform.allocate(layout, DmaKind::Coherent).unwrap();
    let payload = platform.allocate(layout, DmaKind::Payload).unwrap();
    assert_eq!((ring.bus().0 >> 28, payload.bus().0 >> 28), (1, 2));
    assert_eq!(
        (payload.cpu().addr().get() % LINE, payload.len()),
        (0, LINE)
    );
    assert_eq!(WRITTEN_BACK.take(), [payload.memory()]);
    for block in [ring, payload] {
        // SAFETY: nothing uses it.
        unsafe { platform.free(block) };
    }
    assert_eq!(
        (
            platform.memory.coherent.used(),
            platform.memory.payload.unwrap().used()
        ),
        (0, 0)
    );
}

#[test]
fn pinning_applies_the_bus_offset_and_refuses_what_the_card_cannot_reach() {
    let mut platform = platform();
    let mut pin = |address, len, access| {
        let start = NonNull::new(ptr::without_provenance_mut(address)).unwrap();
        // SAFETY: the memory is never accessed.
        unsafe { platform.pin(NonNull::slice_from_raw_parts(start, len), access) }
            .map(|pinned| pinned.bus().0)
    };
    assert_eq!(pin(RAM + 5, 100, DmaAccess::ReadWrite), Ok(0x10_0000_0005));
    assert_eq!(pin(FLASH, 100, DmaAccess::Read), Ok(FLASH as u64));
    assert_eq!(
        pin(FLASH, 100, DmaAccess::ReadWrite),
        Err(Error::ReadOnly { address: FLASH })
    );
    assert_eq!(
        pin(RAM - 1, 2, DmaAccess::Read),
        Err(Error::OutOfReach { address: RAM - 1 })
    );
    assert_eq!(
        pin(RAM + 1, usize::MAX, DmaAccess::Read),
        Err(Error::OutOfReach {
            address: RAM + (1 << 20)
        })
    );
}

/// A card at 00:00.0 behind an address and a data register, with an MSI-X table of two in its BAR0.
struct Indirect(Mutex<[u32; 64]>);

const MSIX: usize = 0x9c / 4;
const TABLE: usize = 0x1800;
const BAR_BYTES: usize = 2 * PAGE;

impl ConfigAccess for Indirect {
    fn read(&self, address: PciAddress, offset: u16) -> u32 {
        match (address.device(), address.function()) {
            (0, 0) => self.0.lock().unwrap()[usize::from(offset) / 4],
            _ => u32::MAX,
        }
    }

    unsafe fn write(&self, _: PciAddress, offset: u16, value: u32) {
        self.0.lock().unwrap()[usize::from(offset) / 4] = match offset {
            0x10 => value & !(BAR_BYTES as u32 - 1),
            0x14..0x28 => 0,
            _ => value,
        };
    }
}

static CARD: Interrupt = Interrupt::new(|| Instant::ZERO, |_, _| {});

/// It has this many vectors.
struct Interrupting(u16);

impl Board for Interrupting {
    type Bus = crate::CoherentBus;

    const INTERRUPTS: bool = true;

    fn now(&self) -> Instant {
        Instant::ZERO
    }

    fn fill_entropy(&mut self, _: &mut [u8]) -> Result<(), Error> {
        Err(Error::NoEntropy)
    }

    fn interrupt(&mut self, vector: u16) -> Option<Msi> {
        // SAFETY: no card is behind it.
        let msi = unsafe { Msi::new(BusAddress(0x7_0802_0040), 80 + u32::from(vector), &CARD) };
        (vector < self.0).then_some(msi)
    }
}

#[test]
fn a_bridge_without_ecam_is_enumerated_and_its_card_gets_the_vectors_that_all_have() {
    use crate::Notify;

    for (on_board, wanted, routed) in [(1, 4, 1), (4, 1, 1), (4, 4, 2), (0, 1, 0)] {
        let mut header = [0; 64];
        (header[0], header[0x34 / 4]) = (0x1003_15b3, 0x9c);
        (header[MSIX], header[MSIX + 1]) = (1 << 16 | 0x11, TABLE as u32);
        let bar = vec![0u32; BAR_BYTES / 4].leak().as_mut_ptr();
        let window = Window::new(bar.expose_provenance(), 1 << 20).on_bus_at(BusAddress(1 << 28));
        let tables = TableArena::new(Box::leak(Box::new_uninit_slice(PAGE))).unwrap();
        let memory = Memory::new(arena(0x1000_0000), tables);
        // SAFETY: the BAR is placed first in the window, and is leaked. Nothing does DMA.
        let mut platform = unsafe {
            let bridge = HostBridge::with_access(Indirect(Mutex::new(header)), 1, window);
            bridge.enumerate();
            let address = bridge.find(|vendor, _| vendor == 0x15b3).next().unwrap();
            BareMetal::new(bridge, address, memory, Interrupting(on_board))
        };
        let expected = (routed > 0).then_some(routed).ok_or(Error::NoInterrupts);
        assert_eq!(platform.enable_msix(wanted), expected);
        assert_eq!(
            platform.read_config(0x9c).unwrap() >> 30,
            2 * u32::from(routed > 0)
        );
        for vector in 0..3 {
            // SAFETY: within the BAR's memory.
            let entry = unsafe { bar.add(TABLE / 4 + 4 * vector).cast::<[u32; 4]>().read() };
            let message = [0x0802_0040, 7, 80 + vector as u32, 0];
            let expected = if vector < routed.into() {
                message
            } else {
                [0; 4]
            };
            assert_eq!(entry.map(u32::from_le), expected);
        }
        platform.disable_msix();
        assert_eq!(platform.read_config(0x9c), Ok(1 << 16 | 0x11));
        CARD.notify();
        let woken = platform.notifier(0).map(|card| card.wait(Instant::NEVER));
        assert_eq!(woken, expected.map(|_| true));
    }
}
