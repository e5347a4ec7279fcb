//! The contract between the driver and whatever it runs on.

use core::alloc::Layout;
use core::ptr::NonNull;

use crate::{
    Bar, BarIndex, BarUse, Bus, BusAddress, DmaAccess, DmaBlock, DmaKind, Error, Instant, Notifier,
    Pinned, TableMemory,
};

/// One PCI function and the machine around it.
///
/// A platform lasts until the last buffer or queue of its device is dropped, which may be after
/// the device and on another core. Hence `Send + 'static`.
///
/// # Safety
///
/// The driver points the card at whatever this trait returns, so an implementer promises:
///
/// - A [`DmaBlock`] is zeroed, exclusive, and contiguous on the bus; its CPU and bus addresses
///   name the same bytes. The same holds for the runs of a [`Pinned`] range, bar the zeroing.
/// - A block stays valid for the CPU until it is passed to [`free`](Self::free), **even after the
///   platform is dropped**, and its bus address is never reused before then. What is not freed
///   leaks.
/// - A [`Bar`] may be accessed for as long as any clone of it lives.
/// - When [`reset_function`](Self::reset_function) gives true, the card has forgotten every address.
/// - [`DmaKind::Coherent`] memory needs no cache maintenance, and [`Bus`] orders and syncs memory
///   as it documents.
pub unsafe trait Platform: TableMemory + Send + 'static {
    /// A window on the card's registers.
    type Bar: Bar;
    /// Ordering and cache rules; zero-sized on most platforms.
    type Bus: Bus;

    /// Whether it implements [`notifier`](Self::notifier) and [`enable_msix`](Self::enable_msix).
    /// Polling alone is enough, and an image for a platform without them holds no code for sleeping.
    const INTERRUPTS: bool = false;

    /// Reads the configuration dword at `offset`, a multiple of 4.
    ///
    /// A function that does not answer reads as all ones, which is no error.
    fn read_config(&mut self, offset: u16) -> Result<u32, Error>;

    /// Writes the configuration dword at `offset`, a multiple of 4.
    ///
    /// # Safety
    ///
    /// The write must not move a BAR over other memory or start DMA that nobody expects.
    unsafe fn write_config(&mut self, offset: u16, value: u32) -> Result<(), Error>;

    /// Resets the function and keeps its configuration, or gives false to have the driver use the
    /// card's reset register and restore configuration space itself.
    ///
    /// Override this where [`write_config`](Self::write_config) does not reach all that a reset
    /// wipes. It may block for as long as the reset takes.
    fn reset_function(&mut self) -> Result<bool, Error> {
        Ok(false)
    }

    /// The size of a BAR in bytes.
    fn bar_size(&mut self, bar: BarIndex) -> Result<u64, Error>;

    /// Maps `len` bytes of a BAR from `offset`, both multiples of 4 KiB whatever the host's page
    /// size. Windows may overlap, and the driver maps one for each queue set.
    fn map_bar(
        &mut self,
        bar: BarIndex,
        offset: u64,
        len: usize,
        purpose: BarUse,
    ) -> Result<Self::Bar, Error>;

    /// The ordering and cache rules, as a value that can move to another core.
    fn bus(&self) -> Self::Bus;

    /// Allocates zeroed memory that the card can read and write.
    ///
    /// The bus address is aligned as `layout` asks; the CPU address is too, up to 4 KiB. The size
    /// is never zero. A [`DmaKind::Payload`] block shares no cache line with anything else.
    fn allocate(&mut self, layout: Layout, kind: DmaKind) -> Result<DmaBlock, Error>;

    /// Takes back a block.
    ///
    /// # Safety
    ///
    /// `block` came from this platform's [`allocate`](Self::allocate), and neither the card nor
    /// the CPU will touch it again.
    unsafe fn free(&mut self, block: DmaBlock);

    /// Lets the card reach memory that the program already has, at any alignment.
    ///
    /// Every fault must show here: a range that is unmapped, out of the card's reach or
    /// impossible to pin is an error, and one that could be pinned only for reading is
    /// [`Error::ReadOnly`]. Ranges may share pages. The bus address has the same offset in its
    /// 4 KiB page as the CPU address.
    ///
    /// # Safety
    ///
    /// `memory` is not empty and stays mapped until it is [unpinned](Self::unpin).
    unsafe fn pin(&mut self, memory: NonNull<[u8]>, access: DmaAccess) -> Result<Pinned, Error>;

    /// Undoes [`pin`](Self::pin). An error means that the card can still reach some of the range.
    ///
    /// # Safety
    ///
    /// `pinned` came from this platform and is still pinned, and the card will not touch it again.
    unsafe fn unpin(&mut self, pinned: &Pinned) -> Result<(), Error>;

    /// The bus address of the byte at `offset` in a pinned range, and how many bytes are
    /// contiguous on the bus from there.
    ///
    /// Override this where paging scatters memory. Runs end only on 4 KiB boundaries.
    fn bus_run(&self, pinned: &Pinned, offset: usize) -> (BusAddress, usize) {
        (pinned.bus().offset(offset), pinned.len() - offset)
    }

    /// A clock that never goes back.
    fn now(&self) -> Instant;

    /// Gives the CPU away until `until` at the latest; only blocking calls use it.
    ///
    /// A polled card announces nothing, so return soon (within about a millisecond) however far
    /// off `until` is. Returning at once is correct.
    fn pause(&mut self, until: Instant);

    /// Fills `bytes` with values that a peer cannot predict and that differ between boots.
    fn fill_entropy(&mut self, bytes: &mut [u8]) -> Result<(), Error>;

    /// The notifier that MSI-X `vector` raises: the same at each call, and good with MSI-X off.
    fn notifier(&mut self, vector: u16) -> Result<Notifier, Error> {
        let _ = vector;
        Err(Error::NoNotifier)
    }

    /// Turns MSI-X on for the first `vectors`, or as many as it can, and says how many: at least one.
    /// The driver calls it after each reset of the card.
    fn enable_msix(&mut self, vectors: u16) -> Result<u16, Error> {
        let _ = vectors;
        Err(Error::NoInterrupts)
    }

    /// Turns MSI-X off, if it is on.
    fn disable_msix(&mut self) {}
}
