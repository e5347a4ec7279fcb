//! A node's device, in a place that it can leave although the node has a destructor.

use core::ops::{Deref, DerefMut};

use bareverbs_hal::Platform;
use bareverbs_mlx4::Device;

const TAKEN: &str = "the device is taken only as its node ends";

pub(super) struct Card<P: Platform>(Option<Device<P>>);

impl<P: Platform> Card<P> {
    pub(super) fn new(device: Device<P>) -> Self {
        Self(Some(device))
    }

    pub(super) fn is_there(&self) -> bool {
        self.0.is_some()
    }

    pub(super) fn take(&mut self) -> Device<P> {
        self.0.take().expect(TAKEN)
    }

    // Apart, so that its copy of the device is not on the stack of every start.
    #[inline(never)]
    pub(super) fn take_platform(&mut self) -> P {
        self.take().into_platform()
    }
}

impl<P: Platform> Deref for Card<P> {
    type Target = Device<P>;

    fn deref(&self) -> &Device<P> {
        self.0.as_ref().expect(TAKEN)
    }
}

impl<P: Platform> DerefMut for Card<P> {
    fn deref_mut(&mut self) -> &mut Device<P> {
        self.0.as_mut().expect(TAKEN)
    }
}
