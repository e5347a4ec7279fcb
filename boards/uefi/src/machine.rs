//! A clock and entropy, neither of which every UEFI firmware offers.

use core::arch::x86_64::{__cpuid, _rdrand64_step, _rdtsc};
use core::time::Duration;

use bareverbs_hal::Instant;
use uefi::boot;
use uefi::proto::rng::Rng;

const CALIBRATION: Duration = Duration::from_millis(10);
const CALIBRATIONS: usize = 5;
const FEATURE_LEAF: u32 = 1;
const HAS_RDRAND: u32 = 1 << 30;
/// An odd constant with no pattern, which spreads each sample over the whole word.
const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;
const SAMPLES_PER_WORD: usize = 256;

fn ticks() -> u64 {
    // SAFETY: every x86-64 CPU has the counter.
    unsafe { _rdtsc() }
}

/// The time-stamp counter, measured against the firmware's delay.
pub(crate) struct Clock {
    ticks_per_calibration: u64,
}

impl Clock {
    pub(crate) fn calibrate() -> Self {
        let measure = |_| {
            let start = ticks();
            boot::stall(CALIBRATION);
            ticks() - start
        };
        // A delay can only run long.
        Self {
            ticks_per_calibration: (0..CALIBRATIONS)
                .map(measure)
                .fold(u64::MAX, u64::min)
                .max(1),
        }
    }

    pub(crate) fn now(&self) -> Instant {
        Instant::from_nanos(
            (u128::from(ticks()) * CALIBRATION.as_nanos() / u128::from(self.ticks_per_calibration))
                as u64,
        )
    }
}

/// The firmware's generator, else the CPU's. Many servers of these cards' age have neither, and
/// get the jitter between two clocks: it differs between boots, but is no secret of cipher quality.
pub(crate) fn fill_entropy(bytes: &mut [u8]) {
    let from_firmware = boot::get_handle_for_protocol::<Rng>()
        .and_then(boot::open_protocol_exclusive::<Rng>)
        .and_then(|mut generator| generator.get_rng(None, bytes));
    if from_firmware.is_err() {
        for chunk in bytes.chunks_mut(size_of::<u64>()) {
            chunk.copy_from_slice(&from_cpu().unwrap_or_else(jitter).to_ne_bytes()[..chunk.len()]);
        }
    }
}

fn from_cpu() -> Option<u64> {
    let mut word = 0;
    // SAFETY: the instruction runs only if the CPU has it.
    (__cpuid(FEATURE_LEAF).ecx & HAS_RDRAND != 0 && unsafe { _rdrand64_step(&mut word) } == 1)
        .then_some(word)
}

fn jitter() -> u64 {
    (0..SAMPLES_PER_WORD).fold(0, |word: u64, _| {
        boot::stall(Duration::from_micros(1));
        (word.rotate_left(u32::BITS) ^ ticks()).wrapping_mul(MIXER)
    })
}
