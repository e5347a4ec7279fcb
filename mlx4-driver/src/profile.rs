//! How large the card's tables are, and what that costs in memory.

use crate::hw::{EQE_BYTES, PAGE};
use crate::{LinkLayer, Mtu, PortNumber};

/// Slack in the event ring for entries that were read but not yet acknowledged.
const SPARE_EVENTS: usize = 128;
const PORT_EVENTS: usize = 32;
/// The most that the firmware of any card on record keeps for itself.
pub(crate) const MOST_RESERVED_MTTS: u32 = 64;
/// A page of MTT entries.
const MIN_TRANSLATION_ENTRIES: u32 = 1 << 9;
/// Opening the management queues of two ports takes this many at once.
const MIN_COMMAND_QUEUE: u32 = 13;

/// The sizes of the card's tables, and the choices that are fixed when it starts.
///
/// Counts are of objects that the program can have at once; what the firmware reserves comes on
/// top. [`dma_bytes`](Self::dma_bytes) and [`table_bytes`](Self::table_bytes) give the cost.
///
/// ```
/// use bareverbs_mlx4::Profile;
///
/// let profile = Profile::minimal().queue_pairs(40);
/// assert!(profile.dma_bytes() < 16 << 20);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Profile {
    pub(crate) queue_pairs: u32,
    pub(crate) completion_queues: u32,
    pub(crate) shared_receive_queues: u32,
    pub(crate) memory_keys: u32,
    pub(crate) translation_entries: u32,
    pub(crate) protection_domains: u32,
    pub(crate) xrc_domains: u32,
    pub(crate) multicast_attachments: u32,
    pub(crate) responder_depth: u32,
    pub(crate) command_slots: u32,
    pub(crate) link_layers: [Option<LinkLayer>; 2],
    pub(crate) max_mtu: Mtu,
    #[cfg(feature = "roce")]
    pub(crate) ethernet_mtu: u16,
    #[cfg(feature = "roce")]
    pub(crate) pfc: u8,
    pub(crate) take_over: bool,
    /// Unless set, they are used if the platform has them.
    pub(crate) interrupts: Option<bool>,
    pub(crate) interrupt_vectors: u32,
    pub(crate) uncached_blue_flame: bool,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $type:ty,)*) => {$(
        $(#[$doc])*
        pub const fn $name(mut self, value: $type) -> Self {
            self.$name = value;
            self
        }
    )*};
}

impl Profile {
    /// Room for 240 connections.
    pub const fn new() -> Self {
        Self::for_connections(240)
    }

    /// Room for eight connections, in about half a megabyte beyond what the card itself demands.
    pub const fn minimal() -> Self {
        Self {
            queue_pairs: 16,
            completion_queues: 16,
            shared_receive_queues: 8,
            memory_keys: 64,
            translation_entries: 1024,
            protection_domains: 16,
            xrc_domains: 4,
            multicast_attachments: 16,
            responder_depth: 16,
            // Beside a few results that the program has not collected.
            command_slots: MIN_COMMAND_QUEUE + 4,
            link_layers: [None; 2],
            max_mtu: Mtu::Bytes4096,
            #[cfg(feature = "roce")]
            ethernet_mtu: 1500,
            #[cfg(feature = "roce")]
            pfc: 0,
            take_over: false,
            interrupts: None,
            interrupt_vectors: 0,
            uncached_blue_flame: false,
        }
    }

    /// Room for `count` connections, each with its own queues, domain and a few regions, and for
    /// the queues that management needs.
    pub const fn for_connections(count: u32) -> Self {
        let each = count.saturating_add(8);
        Self {
            queue_pairs: each,
            completion_queues: each,
            shared_receive_queues: 64,
            memory_keys: each.saturating_mul(3).saturating_add(256),
            translation_entries: each.saturating_mul(16).saturating_add(1 << 16),
            protection_domains: each,
            xrc_domains: 16,
            multicast_attachments: 64,
            command_slots: 64,
            ..Self::minimal()
        }
    }

    /// How many completion queues it has room for: each [`cq_index`](crate::Device::cq_index) is less.
    #[must_use]
    pub const fn completion_queue_count(&self) -> usize {
        self.completion_queues as usize
    }

    setters! {
        /// Queue pairs, not counting QP0 and QP1.
        queue_pairs: u32,
        /// Completion queues, and so queue sets.
        completion_queues: u32,
        /// Shared receive queues, XRC ones included.
        shared_receive_queues: u32,
        /// Memory regions, windows and fast regions.
        memory_keys: u32,
        /// Entries in the address translation table. Each ring and region takes one for each of its
        /// pages, in one run; a node's own rings take about 100.
        translation_entries: u32,
        /// Protection domains.
        protection_domains: u32,
        /// XRC domains.
        xrc_domains: u32,
        /// Pairs of a queue pair and a multicast group or Ethernet address that it receives for.
        multicast_attachments: u32,
        /// RDMA reads and atomics that each queue pair can serve at once, rounded up to a power of
        /// two.
        responder_depth: u32,
        /// Firmware commands that can wait their turn before [`Error::Busy`](crate::Error::Busy); at least 13. A reply
        /// or a failure keeps its slot until its [`Pending`](crate::Pending) is checked or dropped.
        command_slots: u32,
        /// The largest MTU that InfiniBand ports offer.
        max_mtu: Mtu,
        /// Starts the card even if its ownership word is taken, as it is after a driver was
        /// killed. Whoever still uses the card loses it.
        take_over: bool,
        /// Queue sets with [an interrupt of their own](crate::queue::SetOptions::own_interrupt); none
        /// unless set, and at most 63. The platform may have fewer.
        interrupt_vectors: u32,
        /// Uses BlueFlame even where the platform does not combine writes, as under VFIO. No other
        /// driver is known to do that to a card.
        uncached_blue_flame: bool,
    }

    /// Whether events raise an MSI-X interrupt, so that [`Device::sleep`](crate::Device::sleep)
    /// needs no polling. Unless set they do wherever the platform offers that; with `true` the card
    /// does not start elsewhere.
    pub const fn interrupts(mut self, value: bool) -> Self {
        self.interrupts = Some(value);
        self
    }

    /// The largest payload of a frame on Ethernet ports; 1,500 unless set.
    #[cfg(feature = "roce")]
    pub const fn ethernet_mtu(mut self, bytes: u16) -> Self {
        self.ethernet_mtu = bytes;
        self
    }

    /// Turns priority flow control on for Ethernet ports: bit n stands for priority n. It replaces
    /// the pause frames that stop all priorities, which are on unless this is set.
    #[cfg(feature = "roce")]
    pub const fn pfc(mut self, priorities: u8) -> Self {
        self.pfc = priorities;
        self
    }

    /// What `port` speaks. Unless set, a port that can do both follows its firmware's setting,
    /// which may be to sense what its cable leads to when the card starts.
    pub const fn link_layer(mut self, port: PortNumber, link_layer: LinkLayer) -> Self {
        self.link_layers[port.index()] = Some(link_layer);
        self
    }

    /// The most multicast groups that the card can be in.
    pub const fn groups(&self) -> usize {
        self.multicast_attachments as usize
    }

    /// An event for each queue and two for each queue pair, which raises both when it fails.
    pub(crate) fn event_entries(&self) -> usize {
        (self.event_backlog() + SPARE_EVENTS).next_power_of_two()
    }

    pub(crate) fn event_backlog(&self) -> usize {
        let queues = 2 * self.queue_pairs + self.completion_queues + self.shared_receive_queues;
        queues as usize + PORT_EVENTS
    }

    pub(crate) fn translation_table_len(&self) -> u32 {
        let event_pages = (self.event_entries() * EQE_BYTES / PAGE) as u32;
        let needed = self.translation_entries + MOST_RESERVED_MTTS + event_pages;
        needed.max(MIN_TRANSLATION_ENTRIES).next_power_of_two()
    }

    pub(crate) fn slot_count(&self) -> usize {
        self.command_slots.max(MIN_COMMAND_QUEUE) as usize
    }
}

impl Default for Profile {
    fn default() -> Self {
        Self::new()
    }
}
