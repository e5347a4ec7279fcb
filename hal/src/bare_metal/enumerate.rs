//! Numbers the buses and gives every memory BAR an address, as boot firmware does.

use core::ops::Range;

use crate::pci_config::{self as config, ConfigAccess, Header, MemoryBar};

/// Bridges forward memory in units of this size.
const BRIDGE_GRANULE: u64 = 1 << 20;
/// The low bits of a bridge's prefetch register where it can forward above 4 GiB.
const PREFETCH_IS_WIDE: u32 = 1;
const PREFETCH_WIDTH_BITS: u32 = 0xf;
/// Each level of bridges costs a stack frame, and real trees are a few levels deep.
const DEEPEST: u8 = 16;

/// The buses and bus addresses that are still to be given out.
pub(super) struct Enumeration {
    pub(super) buses: Range<u16>,
    pub(super) low: Range<u64>,
    pub(super) high: Range<u64>,
}

impl Enumeration {
    /// A function that finds no room is left with its BARs at zero and switched off, so one greedy
    /// device does not cost the others their place.
    pub(super) fn run(mut self, access: &impl ConfigAccess) {
        if let Some(root) = self.buses.next() {
            self.scan(access, root as u8, 0, true);
        }
    }

    fn scan(&mut self, access: &impl ConfigAccess, bus: u8, depth: u8, reaches_high: bool) {
        // Numbers that an earlier boot stage left could collide with the new ones.
        for bridge in config::functions(access, bus).filter(Header::is_bridge) {
            bridge.write(config::BRIDGE_BUSES, 0);
        }
        for function in config::functions(access, bus) {
            function.write(config::COMMAND, 0);
            if !self.place_bars(&function, reaches_high) {
                continue;
            }
            if !function.is_bridge() {
                function.write(config::COMMAND, config::DECODE_MEMORY);
            } else if depth < DEEPEST {
                self.descend(&function, depth + 1, reaches_high);
            }
        }
    }

    fn place_bars(&mut self, function: &Header<'_, impl ConfigAccess>, reaches_high: bool) -> bool {
        let before = (self.low.start, self.high.start);
        let placed = function.memory_bars().all(|bar| {
            self.take(&bar, reaches_high)
                .map(|base| function.set_base(&bar, base))
                .is_some()
        });
        if !placed {
            function
                .memory_bars()
                .for_each(|bar| function.set_base(&bar, 0));
            (self.low.start, self.high.start) = before;
        }
        placed
    }

    fn take(&mut self, bar: &MemoryBar, reaches_high: bool) -> Option<u64> {
        // A bridge forwards above 4 GiB only through its prefetchable window.
        let may_go_high = bar.wide && bar.prefetchable && reaches_high;
        let high = may_go_high
            .then(|| take_aligned(&mut self.high, bar.size))
            .flatten();
        high.or_else(|| take_aligned(&mut self.low, bar.size))
    }

    fn descend<C: ConfigAccess>(&mut self, bridge: &Header<'_, C>, depth: u8, reaches_high: bool) {
        let Some(secondary) = self.buses.next() else {
            return;
        };
        let set_last_bus = |last: u16| {
            let numbers = [bridge.address.bus(), secondary as u8, last as u8, 0];
            bridge.write(config::BRIDGE_BUSES, u32::from_le_bytes(numbers));
        };
        let wide = bridge.read(config::BRIDGE_PREFETCH) & PREFETCH_WIDTH_BITS == PREFETCH_IS_WIDE;

        let (low, high) = self.round_to_granule();
        set_last_bus(self.buses.end - 1);
        self.scan(bridge.access, secondary as u8, depth, reaches_high && wide);
        set_last_bus(self.buses.start - 1);
        let (low_end, high_end) = self.round_to_granule();

        bridge.write(config::BRIDGE_MEMORY, base_and_limit(bounds(low..low_end)));
        let (base, limit) = bounds(high..high_end);
        bridge.write(config::BRIDGE_PREFETCH, base_and_limit((base, limit)));
        bridge.write(config::BRIDGE_PREFETCH_BASE_HIGH, (base >> 32) as u32);
        bridge.write(config::BRIDGE_PREFETCH_LIMIT_HIGH, (limit >> 32) as u32);
        bridge.write(config::COMMAND, config::DECODE_MEMORY | config::BUS_MASTER);
    }

    fn round_to_granule(&mut self) -> (u64, u64) {
        for free in [&mut self.low, &mut self.high] {
            free.start = free
                .start
                .checked_next_multiple_of(BRIDGE_GRANULE)
                .unwrap_or(free.end);
        }
        (self.low.start, self.high.start)
    }
}

fn take_aligned(free: &mut Range<u64>, size: u64) -> Option<u64> {
    // A BAR at zero reads as one that has no address.
    let base = free.start.max(1).checked_next_multiple_of(size)?;
    free.start = base.checked_add(size).filter(|&end| end <= free.end)?;
    Some(base)
}

/// A window's first and last address; a bridge takes a base above the limit as closed.
fn bounds(window: Range<u64>) -> (u64, u64) {
    if window.is_empty() {
        (BRIDGE_GRANULE, 0)
    } else {
        (window.start, window.end - 1)
    }
}

/// Each half of the register holds bits 31 to 20 of an address at its top.
fn base_and_limit((base, limit): (u64, u64)) -> u32 {
    let top = |address: u64| address as u32 & !(BRIDGE_GRANULE as u32 - 1);
    top(limit) | top(base) >> 16
}

#[cfg(test)]
mod tests;
