//! MSI-X vectors, each of which the kernel delivers to an eventfd.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time;
use std::vec::Vec;

use vfio_bindings::bindings::vfio::{
    VFIO_BASE, VFIO_IRQ_SET_ACTION_TRIGGER, VFIO_IRQ_SET_DATA_EVENTFD, VFIO_IRQ_SET_DATA_NONE,
    VFIO_PCI_MSIX_IRQ_INDEX, VFIO_TYPE, vfio_irq_set,
};
use vmm_sys_util::ioctl::ioctl_with_ptr;

use crate::{Error, EventFd, Notifier};

/// vfio-ioctls has this, but takes the kernel's "only so many" for success.
const SET_IRQS: libc::c_ulong =
    (VFIO_TYPE as libc::c_ulong) << 8 | (VFIO_BASE + 10) as libc::c_ulong;

pub(super) struct Vectors {
    events: Vec<Arc<EventFd>>,
    epoch: time::Instant,
}

/// Routes the first vectors to `events`, or with none turns MSI-X off. Says whether that worked.
fn route(device: &File, events: &[Arc<EventFd>]) -> bool {
    let data = match events {
        [] => VFIO_IRQ_SET_DATA_NONE,
        _ => VFIO_IRQ_SET_DATA_EVENTFD,
    };
    let (flags, count) = (data | VFIO_IRQ_SET_ACTION_TRIGGER, events.len() as u32);
    let bytes = size_of::<vfio_irq_set>() as u32 + count * size_of::<u32>() as u32;
    let header = [bytes, flags, VFIO_PCI_MSIX_IRQ_INDEX, 0, count];
    let descriptors = events.iter().map(|event| event.as_fd().as_raw_fd() as u32);
    let request: Vec<u32> = header.into_iter().chain(descriptors).collect();
    // SAFETY: the request is a `vfio_irq_set` of the size that it states.
    unsafe { ioctl_with_ptr(device, SET_IRQS as _, request.as_ptr()) == 0 }
}

impl Vectors {
    pub(super) fn new(epoch: time::Instant) -> Self {
        let events = Vec::new();
        Self { events, epoch }
    }

    pub(super) fn notifier(&mut self, vector: u16) -> Result<Notifier, Error> {
        while self.events.len() <= vector.into() {
            self.events.push(Arc::new(EventFd::new(self.epoch)?));
        }
        Ok(Notifier::from_arc(self.events[usize::from(vector)].clone()))
    }

    pub(super) fn enable(&mut self, device: &File, wanted: u16) -> Result<u16, Error> {
        // A reset has wiped what the kernel still takes to be on.
        Self::disable(device);
        // The card, the host or the process's descriptors may not run to so many.
        let works = |&count: &u16| {
            self.notifier(count - 1).is_ok() && route(device, &self.events[..count.into()])
        };
        (1..=wanted).rev().find(works).ok_or(Error::NoInterrupts)
    }

    pub(super) fn disable(device: &File) {
        // It fails if MSI-X is off already.
        route(device, &[]);
    }
}
