//! The clauses of the platform contract that can be checked without the card.

use core::alloc::Layout;
use core::time::Duration;

use bareverbs::hal::{BusAddress, DmaKind, Platform};

use super::Fault;

const BLOCK_BYTES: usize = 16 << 10;
const PAGE: usize = 4096;
const DIRT: u8 = 0xa5;
const TICK: Duration = Duration::from_millis(1);
/// A pause may return at once, so this many give even a coarse clock the time to move.
const MOST_PAUSES: u32 = 50_000_000;

/// Returns a bus address that the platform gave.
pub(super) fn check<P: Platform>(platform: &mut P) -> Result<BusAddress, Fault> {
    let start = platform.now();
    let moved = (0..MOST_PAUSES).any(|_| {
        platform.pause(start + TICK);
        platform.now() > start
    });
    require(moved, "its clock stands still")?;

    let mut samples = [[0; 16]; 2];
    samples
        .iter_mut()
        .try_for_each(|sample| platform.fill_entropy(sample))?;
    require(samples[0] != samples[1], "its entropy repeats")?;

    // Twice each, so that the second block is likely to be the first one reused.
    let kinds = [
        DmaKind::Payload,
        DmaKind::Payload,
        DmaKind::Coherent,
        DmaKind::Coherent,
    ];
    kinds
        .into_iter()
        .try_fold(BusAddress(0), |_, kind| check_block(platform, kind))
}

fn check_block<P: Platform>(platform: &mut P, kind: DmaKind) -> Result<BusAddress, Fault> {
    const LAYOUT: Layout = match Layout::from_size_align(BLOCK_BYTES, BLOCK_BYTES) {
        Ok(layout) => layout,
        Err(_) => panic!("the size is a power of two"),
    };
    let block = platform.allocate(LAYOUT, kind)?;
    let (bus, cpu, len) = (block.bus(), block.cpu().addr().get(), block.len());
    // SAFETY: the block is ours alone, no card knows of it, and it is not used after it is freed.
    let zeroed = unsafe {
        let bytes = block.memory().as_mut();
        let zeroed = bytes.iter().all(|&byte| byte == 0);
        bytes.fill(DIRT);
        platform.free(block);
        zeroed
    };
    require(len >= BLOCK_BYTES, "DMA memory is shorter than was asked")?;
    require(zeroed, "DMA memory is not zeroed")?;
    require(
        bus.0.is_multiple_of(BLOCK_BYTES as u64) && cpu.is_multiple_of(PAGE),
        "DMA memory is not aligned as was asked",
    )?;
    Ok(bus)
}

fn require(holds: bool, breach: &'static str) -> Result<(), Fault> {
    holds.then_some(()).ok_or(Fault::Contract(breach))
}
