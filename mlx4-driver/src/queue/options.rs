//! The size of a new queue set.

use super::QpOptions;

/// How much a [`QueueSet`](super::QueueSet) can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct SetOptions {
    pub(crate) qps: u32,
    pub(crate) srqs: u32,
    pub(crate) requests: u32,
    pub(crate) own_interrupt: bool,
}

impl SetOptions {
    /// Room for one queue pair of the default size.
    pub const fn new() -> Self {
        Self {
            qps: 1,
            srqs: 0,
            requests: 2 * QpOptions::DEPTH,
            own_interrupt: false,
        }
    }

    /// Room for `count` queue pairs like `options`.
    pub fn for_qps(count: u32, options: &QpOptions) -> Self {
        (Self::new().qps(count)).requests(count.saturating_mul(options.requests()))
    }

    /// Sets the number of queue pairs.
    pub const fn qps(self, qps: u32) -> Self {
        Self { qps, ..self }
    }

    /// Sets the number of shared receive queues.
    #[cfg(feature = "srq")]
    pub const fn srqs(self, srqs: u32) -> Self {
        Self { srqs, ..self }
    }

    /// Sets the sum of the depths of all its send, receive and shared receive queues. It is rounded
    /// up to what the completion queue, at 32 bytes a request, then has room for.
    pub const fn requests(self, requests: u32) -> Self {
        Self { requests, ..self }
    }

    /// Gives the set one of the [`Profile::interrupt_vectors`](crate::Profile::interrupt_vectors),
    /// so that the card raises its [notifier](super::QueueSet::notifier) without the device's
    /// thread. Its completions then raise no event, and do not end the device's sleep.
    #[doc(alias = "comp_vector")]
    pub const fn own_interrupt(self, own_interrupt: bool) -> Self {
        Self {
            own_interrupt,
            ..self
        }
    }
}

impl Default for SetOptions {
    fn default() -> Self {
        Self::new()
    }
}
