//! Any platform as one type, since C's calls cannot be generic.

use alloc::boxed::Box;
use core::alloc::Layout;
use core::ptr::NonNull;

use bareverbs::hal::{
    Bar, BarIndex, BarUse, BusAddress, CoherentBus, DmaAccess, DmaBlock, DmaKind, Error, Instant,
    Notifier, Pinned, Platform, TableBlock, TableMemory,
};

/// Declares the trait `$erased` with methods of `$original`, for everything that has those, and
/// `$pass` to pass them on to the first field of a wrapper.
macro_rules! erase {
    (
        $erased:ident: $original:ident, $pass:ident;
        { $($extra:tt)* } { $($extra_body:tt)* }
        $($({$unsafe:tt})? fn $name:ident($this:ident: $self:ty $(, $argument:ident: $type:ty)*) $(-> $output:ty)?;)*
    ) => {
        trait $erased: Send {
            $($extra)*
            $($($unsafe)? fn $name($this: $self $(, $argument: $type)*) $(-> $output)?;)*
        }

        impl<T: $original + 'static> $erased for Erased<T> {
            $($extra_body)*
            $($($unsafe)? fn $name($this: $self $(, $argument: $type)*) $(-> $output)? {
                // SAFETY: the caller's promise, which is the original's.
                $($unsafe)? { $this.0.$name($($argument),*) }
            })*
        }

        macro_rules! $pass {
            () => {$(
                #[inline]
                $($unsafe)? fn $name($this: $self $(, $argument: $type)*) $(-> $output)? {
                    // SAFETY: the caller's promise, which is the original's.
                    $($unsafe)? { $this.0.$name($($argument),*) }
                }
            )*};
        }
    };
}

struct Erased<T>(T);

erase! {
    AnyBar: Bar, pass_bar;
    { fn duplicate(&self) -> Window; }
    {
        fn duplicate(&self) -> Window {
            Window(Box::new(Erased(self.0.clone())))
        }
    }
    {unsafe} fn read(self: &Self, offset: usize) -> [u8; 4];
    {unsafe} fn write(self: &Self, offset: usize, value: [u8; 4]);
    {unsafe} fn write_wide(self: &Self, offset: usize, value: [u8; 8]);
    {unsafe} fn write_burst(self: &Self, offset: usize, source: *const u8, len: usize);
    fn combines_writes(self: &Self) -> bool;
}

erase! {
    AnyPlatform: Platform, pass_platform;
    {
        fn map(&mut self, bar: BarIndex, offset: u64, len: usize, purpose: BarUse) -> Result<Window, Error>;
        fn table_memory(&mut self) -> &mut dyn TableMemory;
    }
    {
        fn map(&mut self, bar: BarIndex, offset: u64, len: usize, purpose: BarUse) -> Result<Window, Error> {
            Ok(Window(Box::new(Erased(self.0.map_bar(bar, offset, len, purpose)?))))
        }

        fn table_memory(&mut self) -> &mut dyn TableMemory {
            &mut self.0
        }
    }
    fn read_config(self: &mut Self, offset: u16) -> Result<u32, Error>;
    {unsafe} fn write_config(self: &mut Self, offset: u16, value: u32) -> Result<(), Error>;
    fn reset_function(self: &mut Self) -> Result<bool, Error>;
    fn bar_size(self: &mut Self, bar: BarIndex) -> Result<u64, Error>;
    fn allocate(self: &mut Self, layout: Layout, kind: DmaKind) -> Result<DmaBlock, Error>;
    {unsafe} fn free(self: &mut Self, block: DmaBlock);
    {unsafe} fn pin(self: &mut Self, memory: NonNull<[u8]>, access: DmaAccess) -> Result<Pinned, Error>;
    {unsafe} fn unpin(self: &mut Self, pinned: &Pinned) -> Result<(), Error>;
    fn bus_run(self: &Self, pinned: &Pinned, offset: usize) -> (BusAddress, usize);
    fn now(self: &Self) -> Instant;
    fn pause(self: &mut Self, until: Instant);
    fn fill_entropy(self: &mut Self, bytes: &mut [u8]) -> Result<(), Error>;
    fn notifier(self: &mut Self, vector: u16) -> Result<Notifier, Error>;
    fn enable_msix(self: &mut Self, vectors: u16) -> Result<u16, Error>;
    fn disable_msix(self: &mut Self);
}

/// A window on the registers of a [`Card`].
pub(crate) struct Window(Box<dyn AnyBar>);

impl Clone for Window {
    fn clone(&self) -> Self {
        self.0.duplicate()
    }
}

impl Bar for Window {
    pass_bar!();
}

/// The platform of this library's node.
pub(crate) struct Card(Box<dyn AnyPlatform>);

impl Card {
    /// # Safety
    ///
    /// The rules of [`CoherentBus`] are enough for the platform: verbs has no place to sync caches.
    pub(crate) unsafe fn new(platform: impl Platform) -> Self {
        Self(Box::new(Erased(platform)))
    }
}

// SAFETY: the blocks are the platform's.
unsafe impl TableMemory for Card {
    fn allocate_table(&mut self, layout: Layout) -> Result<TableBlock, Error> {
        self.0.table_memory().allocate_table(layout)
    }
}

// SAFETY: all but the bus is the platform's, and the caller of `new` has vouched for that.
unsafe impl Platform for Card {
    type Bar = Window;
    type Bus = CoherentBus;

    const INTERRUPTS: bool = cfg!(target_os = "linux");

    fn map_bar(
        &mut self,
        bar: BarIndex,
        offset: u64,
        len: usize,
        purpose: BarUse,
    ) -> Result<Window, Error> {
        self.0.map(bar, offset, len, purpose)
    }

    fn bus(&self) -> CoherentBus {
        CoherentBus
    }

    pass_platform!();
}
