//! The calls of librdmacm.

use bareverbs::{Instant, driver};

use crate::abi::Fact;
use crate::device::Core;

/// What [`facts`](crate::abi::facts) takes from this library.
pub(crate) const FACTS: &[&[Fact]] = &[];

/// What this library keeps under the device's lock.
#[derive(Default)]
pub(crate) struct State {}

/// Follows a poll of the node, which wants the `next` by then; gives the time for both.
pub(crate) fn progress(_core: &mut Core, next: Instant) -> Instant {
    next
}

/// Sees each event of the card before the program does. It must not wait for the firmware.
pub(crate) fn on_device_event(_core: &mut Core, _event: &driver::Event) {}

/// Tells the peers that the process is ending.
pub(crate) fn shutdown(_core: &mut Core) {}
