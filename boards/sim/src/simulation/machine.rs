//! One card in its host.

use std::fmt;
use std::net::Ipv6Addr;
use std::sync::Arc;

use super::interrupts::Vectors;
use super::memory::{Memory, MemoryUse};
use super::platform::{SimPlatform, TableLedger};
use super::world::Shared;
use super::{Breach, Host};
use crate::card::config::DEVICE_CONTROL;
use crate::rng::Rng;
use crate::{
    Card, Counters, Fault, FlowControl, LinkLayer, Model, NodeId, Plug, PortState, TracedCommand,
};

const CONFIG_COMMAND: u16 = 0x04;
const MEMORY_AND_BUS_MASTER: u16 = 0b110;
/// Where system firmware puts each BAR: its register in configuration space, and its address.
const BAR_PLACES: [(u16, u32); 2] = [(0x10, 0xfb00_0000), (0x18, 0x8000_0000)];
/// Device Control as system firmware leaves it: payloads of 256 bytes, and reads of 512.
const PCIE_SETTINGS: u16 = 0x2020;

/// The state of a host, apart from its memory, which its card holds.
pub(super) struct Machine {
    pub(super) node: NodeId,
    pub(super) entropy: Rng,
    pub(super) tables: &'static TableLedger,
    pub(super) vectors: Vectors,
    boots: u64,
    allocations: u64,
    refused_allocation: Option<u64>,
}

impl Machine {
    pub(super) fn new(node: NodeId, seed: u64) -> Self {
        let tables = Box::leak(Box::default());
        Self {
            node,
            entropy: Rng::new(seed),
            tables,
            vectors: Vectors::default(),
            boots: 0,
            allocations: 0,
            refused_allocation: None,
        }
    }

    /// Counts a request for memory or a mapping, and says whether it may succeed.
    pub(super) fn grants_allocation(&mut self) -> bool {
        self.allocations += 1;
        self.refused_allocation != Some(self.allocations)
    }
}

pub(super) fn memory(card: &mut Card) -> &mut Memory {
    card.host_mut()
        .expect("a simulation makes its cards with its own memory")
}

/// A simulated card and the host it sits in, from [`Simulation::add_card`](crate::Simulation::add_card).
#[derive(Clone)]
pub struct SimCard {
    pub(super) shared: Arc<Shared>,
    pub(super) index: usize,
    pub(super) host: Host,
}

impl SimCard {
    fn with_machine<T>(&self, action: impl FnOnce(&mut Card, &mut Machine) -> T) -> T {
        let world = &mut *self.shared.lock();
        let machine = &mut world.machines[self.index];
        let card = world.fabric.card_mut(machine.node);
        let outcome = action(card, machine);
        if card.chip.has_interrupt() {
            world.deliver_interrupts(self.index);
        }
        outcome
    }

    /// Runs `action` on the card itself. `action` must not use the simulation.
    #[doc(hidden)]
    pub fn with<T>(&self, action: impl FnOnce(&mut Card) -> T) -> T {
        self.with_machine(|card, _| action(card))
    }

    fn open<const COHERENT: bool>(&self) -> SimPlatform<COHERENT> {
        let number = self.with_machine(|card, machine| {
            memory(card).caches_payload = !COHERENT || self.host.has(Breach::UnsyncedCaches);
            for (register, address) in BAR_PLACES {
                card.config_write(register, &address.to_le_bytes());
            }
            card.config_write(DEVICE_CONTROL as u16, &PCIE_SETTINGS.to_le_bytes());
            card.config_write(CONFIG_COMMAND, &MEMORY_AND_BUS_MASTER.to_le_bytes());
            machine.vectors = Vectors::default();
            machine.boots
        });
        SimPlatform {
            boot: Boot(Arc::new((self.clone(), number))),
        }
    }

    /// The platform to hand to the driver, with BARs assigned and bus mastering on.
    ///
    /// A second call finds the card as the last driver left it, as after a kexec.
    pub fn platform(&self) -> SimPlatform {
        self.open()
    }

    /// Like [`Self::platform`], on a host whose caches the card does not snoop: each side sees
    /// stale payload until the driver syncs it.
    pub fn non_coherent_platform(&self) -> SimPlatform<false> {
        self.open()
    }

    /// Cuts the host's power and restores it. The card is reset and keeps its GUIDs; what the old
    /// driver still holds reaches nothing, and is no longer counted as in use.
    pub fn reboot(&self) {
        self.with_machine(|card, machine| {
            card.cycle_power();
            memory(card).reboot();
            machine.boots += 1;
            machine.tables = Box::leak(Box::default());
        });
    }

    /// Frees the DMA memory that drivers held when the host [rebooted](Self::reboot). It otherwise
    /// leaks, as the platform contract demands, which matters only over thousands of runs.
    ///
    /// # Safety
    ///
    /// Every device, queue and buffer of those boots has been dropped or forgotten.
    pub unsafe fn free_abandoned_memory(&self) {
        // SAFETY: the caller's promise.
        self.with(|card| unsafe { memory(card).free_abandoned() });
    }

    /// Makes the card fail, now or later.
    pub fn inject(&self, fault: Fault) {
        self.with(|card| card.inject(fault));
    }

    /// Whether an injected fault has yet to strike.
    pub fn has_pending_fault(&self) -> bool {
        self.with(|card| card.has_pending_fault())
    }

    /// Withdraws faults that have not struck, a [failing allocation](Self::fail_allocation)
    /// included, and ends [`Fault::Wedge`] and [`Fault::Vanish`]. A card that had vanished comes
    /// back freshly reset. Dead or hung firmware still needs a reset.
    pub fn clear_faults(&self) {
        self.with_machine(|card, machine| {
            card.clear_faults();
            machine.refused_allocation = None;
        });
    }

    /// Starts recording firmware commands. They take memory until [`Self::take_trace`].
    pub fn trace_commands(&self) {
        self.with(Card::trace_commands);
    }

    /// Takes the commands recorded since the last call.
    pub fn take_trace(&self) -> Vec<TracedCommand> {
        self.with(Card::take_trace)
    }

    /// Makes the `nth` allocation from now fail, counting from 1. DMA blocks, table memory, pins
    /// and BAR windows all count.
    pub fn fail_allocation(&self, nth: u64) {
        self.with_machine(|_, machine| {
            machine.refused_allocation = machine.allocations.checked_add(nth)
        });
    }

    /// How many allocations have been asked for, as [`Self::fail_allocation`] counts them.
    pub fn allocations(&self) -> u64 {
        self.with_machine(|_, machine| machine.allocations)
    }

    /// What the driver holds of the host's memory. After a clean shutdown it is empty.
    pub fn memory_in_use(&self) -> MemoryUse {
        self.with_machine(|card, machine| MemoryUse {
            table_bytes: machine.tables.bytes(),
            ..memory(card).used
        })
    }

    /// The most DMA memory that has been allocated at once since the host booted.
    pub fn peak_dma_bytes(&self) -> usize {
        self.with(|card| memory(card).peak_dma_bytes)
    }

    /// What has crossed the card's bus.
    pub fn counters(&self) -> Counters {
        self.with(|card| card.counters().clone())
    }

    /// The card's description.
    pub fn model(&self) -> Model {
        self.with(|card| card.model().clone())
    }

    /// The state of a port, if the card has it.
    pub fn port_state(&self, port: u8) -> Option<PortState> {
        self.with(|card| card.port_state(port))
    }

    /// The flow control that the driver chose for a port, if the card has it and it is Ethernet.
    pub fn flow_control(&self, port: u8) -> Option<FlowControl> {
        self.with(|card| card.flow_control(port))
    }

    /// The link-local GID that a port is born with, known before any driver runs: from its GUID on
    /// InfiniBand, and from its MAC address on Ethernet.
    ///
    /// # Panics
    /// If the card has no such port.
    pub fn gid(&self, port: u8) -> Ipv6Addr {
        const LINK_LOCAL: u128 = 0xfe80 << 112;
        const UNIVERSAL: u8 = 1 << 1;
        let interface = self.with(|card| {
            let port = card.chip.port(port)?;
            let [a, b, c, d, e, f] = port.permanent_mac();
            Some(match port.link_layer {
                LinkLayer::InfiniBand => port.guid(),
                LinkLayer::Ethernet => {
                    u64::from_be_bytes([a ^ UNIVERSAL, b, c, 0xff, 0xfe, d, e, f])
                }
            })
        });
        Ipv6Addr::from(LINK_LOCAL | u128::from(interface.expect("the card has that port")))
    }

    /// Port 1 or 2, to plug a cable into.
    pub fn port(&self, number: u8) -> Plug {
        self.with_machine(|_, machine| machine.node.port(number))
    }
}

impl fmt::Debug for SimCard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimCard")
            .field("index", &self.index)
            .finish_non_exhaustive()
    }
}

impl From<&SimCard> for Plug {
    /// The card's first port.
    fn from(card: &SimCard) -> Self {
        card.port(1)
    }
}

/// A card as one boot of its host sees it.
#[derive(Clone)]
pub(super) struct Boot(Arc<(SimCard, u64)>);

impl Boot {
    /// Runs `action` unless the host has since rebooted.
    pub(super) fn with<T>(&self, action: impl FnOnce(&mut Card, &mut Machine) -> T) -> Option<T> {
        let (card, number) = &*self.0;
        card.with_machine(|card, machine| (machine.boots == *number).then(|| action(card, machine)))
    }

    pub(super) fn bar_bytes(&self, bar: u8) -> Option<u64> {
        self.0.0.with(|card| card.chip.profile.bar_bytes(bar))
    }

    pub(super) fn host(&self) -> &Host {
        &self.0.0.host
    }

    pub(super) fn machine(&self) -> usize {
        self.0.0.index
    }

    pub(super) fn shared(&self) -> &Arc<Shared> {
        &self.0.0.shared
    }
}
