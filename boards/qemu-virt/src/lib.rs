//! QEMU's `virt` machines as a board: start-up, the card, and defmt logs over semihosting.
//!
//! The images are this package's examples. Each defines `main` and names it with [`entry!`].

#![no_std]

mod arch;
pub mod interrupts;
mod no_heap;
pub mod programs;
mod stack;

use core::mem::MaybeUninit;
use core::panic::PanicInfo;
use core::time::Duration;

use bareverbs::driver::Model;
use bareverbs::hal::bare_metal::{BareMetal, Board, Memory, Msi, Window};
use bareverbs::hal::{BusAddress, CoherentBus, DmaArena, Error, Instant, TableArena};
use defmt::Format;
use defmt_semihosting as _;
use semihosting::io::Read;
use static_cell::StaticCell;

const RAM_BYTES: usize = 32 << 20;
/// The firmware area and auxiliary pages of a ConnectX-3, and a mebibyte for all else.
const DMA_BYTES: usize = 14_798_848 + (1 << 20);
const NANOS_PER_SECOND: u64 = 1_000_000_000;

static DMA_ARENA: StaticCell<[u8; DMA_BYTES]> = StaticCell::new();

/// The platform that [`card`] gives.
pub type Card = BareMetal<Virt>;

/// The platform that [`sleeping_card`] gives.
pub type SleepingCard = BareMetal<Virt<{ arch::HAS_INTERRUPTS }>>;

/// The machine's clock, entropy and interrupts.
pub struct Virt<const INTERRUPTS: bool = false>(());

/// The time on the machine's counter.
pub fn now() -> Instant {
    let (ticks, frequency) = arch::counter();
    let nanos = ticks % frequency * NANOS_PER_SECOND / frequency;
    Instant::ZERO + Duration::new(ticks / frequency, nanos as u32)
}

impl<const INTERRUPTS: bool> Board for Virt<INTERRUPTS> {
    type Bus = CoherentBus;

    const INTERRUPTS: bool = INTERRUPTS;

    fn now(&self) -> Instant {
        now()
    }

    fn interrupt(&mut self, vector: u16) -> Option<Msi> {
        (vector == 0).then(interrupts::route_card)?
    }

    /// The host's generator stands in for the one that a real chip has.
    fn fill_entropy(&mut self, bytes: &mut [u8]) -> Result<(), Error> {
        let source = semihosting::fs::File::open(c"/dev/urandom");
        source
            .and_then(|mut source| source.read_exact(bytes))
            .map_err(|_| Error::NoEntropy)
    }
}

/// Sets up the PCI bus and takes the first card, with `tables` for the stack's bookkeeping.
/// Call it once. The card is polled, which makes the smaller image.
pub fn card(tables: &'static mut [MaybeUninit<u8>]) -> Card {
    take_card(tables)
}

/// In place of [`card`], for a card that [interrupts].
pub fn sleeping_card(tables: &'static mut [MaybeUninit<u8>]) -> SleepingCard {
    take_card(tables)
}

#[inline(never)]
fn take_card<const INTERRUPTS: bool>(
    tables: &'static mut [MaybeUninit<u8>],
) -> BareMetal<Virt<INTERRUPTS>> {
    let dma: &mut [MaybeUninit<u8>] = DMA_ARENA.uninit().as_mut();
    let bus = BusAddress(dma.as_ptr().addr() as u64);
    let memory = Memory::new(DmaArena::new(dma, bus), or_exit(TableArena::new(tables)))
        .with_reach(const { &[Window::new(arch::RAM_START, RAM_BYTES)] });
    // SAFETY: a second call has panicked above, so nothing uses the bus yet.
    unsafe { arch::PCI.enumerate() };
    let address = or_exit(
        arch::PCI
            .find(|vendor, device| Model::from_pci_id(vendor, device).is_some())
            .next()
            .ok_or("no ConnectX card is on the PCI bus"),
    );
    // SAFETY: the card is unused, and sees RAM coherently at the CPU's addresses.
    unsafe { BareMetal::new(arch::PCI, address, memory, Virt(())) }
}

/// The value, or else logs the error and stops QEMU with a failing status.
pub fn or_exit<T>(result: Result<T, impl Format>) -> T {
    result.unwrap_or_else(|error| fail(&error))
}

fn fail(error: &impl Format) -> ! {
    defmt::error!("{}", error);
    semihosting::process::exit(1)
}

/// Names the image's `main`. QEMU stops when it returns.
#[macro_export]
macro_rules! entry {
    ($main:path) => {
        #[unsafe(no_mangle)]
        fn firmware_main() {
            $main()
        }
    };
}

fn start() -> ! {
    unsafe extern "Rust" {
        safe fn firmware_main();
    }
    stack::paint();
    firmware_main();
    defmt::info!("peak bytes: stack={=usize}", stack::peak());
    semihosting::process::exit(0)
}

/// The message is never read, so that the image holds none, nor the code that formats them.
#[panic_handler]
fn panic(info: &PanicInfo) -> ! {
    match info.location().filter(|_| cfg!(feature = "post-mortem")) {
        Some(place) => defmt::error!("panicked at {=str}:{=u32}", place.file(), place.line()),
        None => defmt::error!("panicked: build with `post-mortem` to learn where"),
    }
    semihosting::process::exit(1)
}

struct InterruptsStayOff;
critical_section::set_impl!(InterruptsStayOff);

// SAFETY: one core runs, and it never unmasks interrupts.
unsafe impl critical_section::Impl for InterruptsStayOff {
    unsafe fn acquire() {}
    unsafe fn release((): ()) {}
}
