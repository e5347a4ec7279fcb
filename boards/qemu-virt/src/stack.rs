//! Measures the deepest use of the stack, by painting it and seeing how much paint is left.

use core::ptr;

const PAINT: usize = 0x5a5a_a5a5;
/// Left unpainted below a local of [`paint`], for the rest of its frame.
const MARGIN: usize = 256;

unsafe extern "C" {
    static stack_bottom: usize;
    static stack_top: usize;
}

fn words_below(end: usize) -> impl Iterator<Item = *mut usize> {
    ((&raw const stack_bottom).addr()..end)
        .step_by(size_of::<usize>())
        .map(ptr::with_exposed_provenance_mut)
}

#[inline(never)]
pub(crate) fn paint() {
    let here = 0u8;
    for word in words_below((&raw const here).addr() - MARGIN) {
        // SAFETY: the word is stack that nothing uses yet, and interrupts are off.
        unsafe { word.write_volatile(PAINT) };
    }
}

/// The most bytes of stack that were in use at once.
pub(crate) fn peak() -> usize {
    let top = (&raw const stack_top).addr();
    // SAFETY: the search stops at the first word that was ever used.
    let deepest = words_below(top).find(|word| unsafe { word.read_volatile() } != PAINT);
    deepest.map_or(0, |word| top - word.addr())
}
