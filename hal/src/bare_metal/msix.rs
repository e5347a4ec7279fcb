//! MSI-X: what a board says of each vector, and the card's table of them.

use core::task::{Context, Poll};

use super::bridge::Function;
use crate::pci_config::{ConfigAccess, find_capability};
use crate::{Bar, BarIndex, BusAddress, Error, Flag, Instant, Notifier, Notify, PAGE};

const CAPABILITY: u8 = 0x11;
/// The capability's first word has the table's size less one, and these.
const SIZE_SHIFT: u32 = 16;
const SIZE_MASK: u32 = 0x7ff;
const MASK_ALL: u32 = 1 << 30;
const ENABLE: u32 = 1 << 31;
/// Its second has the table's offset, and in these bits its BAR.
const TABLE_BAR: u32 = 0b111;
const ENTRY_BYTES: usize = 16;

/// The write by which the card raises one interrupt, and the notifier that its handler raises.
#[derive(Clone, Debug)]
pub struct Msi {
    address: BusAddress,
    data: u32,
    pub(super) notifier: Notifier,
}

impl Msi {
    /// The card is to write `data` to `address`, and the board then raises `notifier`.
    ///
    /// # Safety
    ///
    /// That write does nothing but interrupt.
    pub const unsafe fn new(address: BusAddress, data: u32, notifier: &'static dyn Notify) -> Self {
        let notifier = Notifier::from_static(notifier);
        Self {
            address,
            data,
            notifier,
        }
    }
}

/// A notifier for a `static`, which an interrupt handler [raises](Notify::notify).
#[derive(Debug)]
pub struct Interrupt {
    flag: Flag,
    now: fn() -> Instant,
    idle: fn(&Flag, Instant),
}

impl Interrupt {
    /// `now` is the board's clock. `idle` stops the core until an interrupt or the time given, unless
    /// the flag is raised; it may return sooner.
    ///
    /// It must look at the flag with interrupts masked, and stop the core before it unmasks them.
    pub const fn new(now: fn() -> Instant, idle: fn(&Flag, Instant)) -> Self {
        let flag = Flag::new();
        Self { flag, now, idle }
    }
}

impl Notify for Interrupt {
    fn notify(&self) {
        self.flag.raise();
    }

    fn clear(&self) -> bool {
        self.flag.clear()
    }

    fn wait(&self, until: Instant) -> bool {
        (self.idle)(&self.flag, until);
        self.clear()
    }

    fn poll_wait(&self, context: &mut Context<'_>) -> Poll<()> {
        self.flag.poll_wait(context)
    }

    fn now(&self) -> Instant {
        (self.now)()
    }
}

impl<C: ConfigAccess> Function<C> {
    /// Turns MSI-X off, and gives the capability's offset and first word.
    pub(super) fn disable_msix(&self) -> Result<(u16, u32), Error> {
        let offset = find_capability(CAPABILITY, |offset| self.read(offset))?;
        let offset = offset.ok_or(Error::NoInterrupts)?;
        let control = self.read(offset)? & !(ENABLE | MASK_ALL);
        // SAFETY: this starts no DMA.
        unsafe { self.write(offset, control)? };
        Ok((offset, control))
    }

    /// Fills the table with as many `messages` as fit, turns MSI-X on, and says how many.
    pub(super) fn enable_msix(&self, messages: impl Iterator<Item = Msi>) -> Result<u16, Error> {
        let (offset, control) = self.disable_msix()?;
        let entries = (control >> SIZE_SHIFT & SIZE_MASK) as usize + 1;
        let table = self.read(offset + 4)?;
        let (bar, start) = (
            BarIndex((table & TABLE_BAR) as u8),
            (table & !TABLE_BAR) as usize,
        );
        let len = (start % PAGE + entries * ENTRY_BYTES).next_multiple_of(PAGE);
        let window = self.map(bar, (start - start % PAGE) as u64, len)?;
        // As in Linux: some devices ignore their table while MSI-X is off.
        // SAFETY: every vector is masked.
        unsafe { self.write(offset, control | ENABLE | MASK_ALL)? };
        let mut routed = 0;
        for (vector, msi) in messages.take(entries).enumerate() {
            let entry = start % PAGE + vector * ENTRY_BYTES;
            // The last word unmasks it.
            let words = [
                msi.address.0 as u32,
                (msi.address.0 >> 32) as u32,
                msi.data,
                0,
            ];
            for (at, word) in (entry..).step_by(size_of::<u32>()).zip(words) {
                // SAFETY: the window covers the table, and `Msi::new` vouches for the message.
                unsafe { window.write(at, word.to_le_bytes()) };
            }
            routed += 1;
        }
        // SAFETY: a reset has left the other vectors masked.
        unsafe { self.write(offset, control | (ENABLE * u32::from(routed > 0)))? };
        (routed > 0).then_some(routed).ok_or(Error::NoInterrupts)
    }
}
