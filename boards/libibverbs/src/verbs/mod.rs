//! The calls of libibverbs.

use bareverbs::driver::Event;

/// What this library keeps under the device's lock.
#[derive(Default)]
pub(crate) struct State {}

impl State {
    pub(crate) fn deliver(&mut self, _event: Event) {}
}
