//! For platforms that wrap another.

/// Implements the methods of `Platform` other than `map_bar`, `bus` and `allocate`, by calling those
/// of `self.0`.
#[macro_export]
macro_rules! forward_platform {
    () => {
        $crate::forward_platform! {
            fn read_config(offset: u16) -> Result<u32, bareverbs_hal::Error>;
            @unsafe fn write_config(offset: u16, value: u32) -> Result<(), bareverbs_hal::Error>;
            fn reset_function() -> Result<bool, bareverbs_hal::Error>;
            fn bar_size(bar: bareverbs_hal::BarIndex) -> Result<u64, bareverbs_hal::Error>;
            @unsafe fn free(block: bareverbs_hal::DmaBlock);
            @unsafe fn pin(memory: std::ptr::NonNull<[u8]>, access: bareverbs_hal::DmaAccess)
                -> Result<bareverbs_hal::Pinned, bareverbs_hal::Error>;
            @unsafe fn unpin(pinned: &bareverbs_hal::Pinned) -> Result<(), bareverbs_hal::Error>;
            fn pause(until: bareverbs_hal::Instant);
            fn fill_entropy(bytes: &mut [u8]) -> Result<(), bareverbs_hal::Error>;
        }

        fn now(&self) -> bareverbs_hal::Instant {
            self.0.now()
        }
    };
    ($($(@$unsafe:tt)? fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)+) => {$(
        $($unsafe)? fn $name(&mut self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: the caller's promise.
            $($unsafe)? { self.0.$name($($argument),*) }
        }
    )+};
}
