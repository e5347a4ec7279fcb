//! What a host tells a card about its memory.

use std::any::Any;

use crate::{Barrier, Card, HostMemory};

impl Card {
    /// The host memory given to [`Self::new`], if it is an `H`.
    pub fn host_mut<H: HostMemory>(&mut self) -> Option<&mut H> {
        (&mut *self.chip.host as &mut dyn Any).downcast_mut()
    }

    /// Tells the card that the host has just withdrawn `len` bytes at `address` from DMA.
    pub fn host_unmapped(&mut self, address: u64, len: u64) {
        self.chip.host_unmapped(address, len);
    }

    /// Whether firmware holds any host memory. A card handed on like this corrupts its next host.
    pub fn holds_host_memory(&self) -> bool {
        self.chip.counters.host_bytes_mapped != 0
    }

    /// Checks the order of stores to the queues and keys made from now on. The host must then
    /// report every store and barrier, and deliver each register write before it runs on, as a
    /// [`Simulation`](crate::Simulation)'s hosts do.
    pub fn watch_stores(&mut self) {
        self.engine.watch_stores();
    }

    /// The CPU is about to store `data` at bus address `address`. It is `atomic` if the card cannot
    /// see only a part of it.
    pub fn before_store(&mut self, address: u64, data: &[u8], atomic: bool) {
        self.engine
            .before_store(&mut self.chip, address, data, atomic);
    }

    /// The CPU has passed a barrier.
    pub fn after_barrier(&mut self, barrier: Barrier) {
        self.engine.after_barrier(&mut self.chip, barrier);
    }
}
