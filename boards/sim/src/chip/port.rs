//! A port's link, state and addresses.

use std::time::Duration;

use super::Chip;
use super::agent::Management;
use super::ethernet::EthernetTables;
use super::event::Event;
use crate::{LinkLayer, Model, PortMode, PortState};

/// The size of the GID, P_Key, MAC and VLAN tables.
pub(super) const TABLE_ENTRIES: usize = 128;
const DEFAULT_PKEY: u16 = 0xffff;

pub(crate) type Gid = [u8; 16];
pub(crate) type Mac = [u8; 6];

/// How packets from a GID are framed on Ethernet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RoceVersion {
    V1,
    V2,
}

/// What the engine counts for the performance agent and the Ethernet statistics.
#[derive(Clone, Debug, Default)]
pub(crate) struct PortCounters {
    pub(crate) sent_packets: u64,
    pub(crate) sent_bytes: u64,
    pub(crate) received_packets: u64,
    pub(crate) received_bytes: u64,
    /// Packets with a bad CRC or a malformed header.
    pub(crate) receive_errors: u64,
    pub(crate) send_discards: u64,
    pub(crate) link_downs: u64,
    pub(crate) vl15_dropped: u64,
    pub(crate) pkey_violations: u64,
    pub(crate) qkey_violations: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct Port {
    /// What it was last set up as.
    pub(crate) link_layer: LinkLayer,
    pub(super) mode: PortMode,
    pub(crate) state: PortState,
    pub(crate) lid: u16,
    pub(crate) lmc: u8,
    pub(crate) pkeys: Vec<u16>,
    pub(crate) sl_to_vl: [u8; 16],
    /// The largest payload on InfiniBand, or the largest frame on Ethernet with its FCS.
    pub(crate) mtu_bytes: u32,
    pub(crate) counters: PortCounters,
    pub(super) number: u8,
    pub(super) management: Management,
    pub(super) ethernet: EthernetTables,
    /// Between `INIT_PORT` and `CLOSE_PORT`.
    pub(crate) open: bool,
    /// The signal that the far end of the cable is sending.
    pub(super) far_end: Option<LinkLayer>,
    /// When the link, which is training, comes up.
    trained_at: Option<Duration>,
    /// A manager has restarted the link, and the far end has yet to notice.
    pub(super) restarted: bool,
    /// When a port that a manager took down sends a signal again.
    dark_until: Option<Duration>,
}

fn first_mtu(link_layer: LinkLayer, management: &Management) -> u32 {
    const STANDARD_FRAME: u32 = 1522;
    match link_layer {
        LinkLayer::InfiniBand => management.mtu_bytes(),
        LinkLayer::Ethernet => STANDARD_FRAME,
    }
}

impl Port {
    pub(super) fn new(model: &Model, number: u8) -> Self {
        let link_layer = model.links[usize::from(number - 1)];
        let mut pkeys = vec![0; TABLE_ENTRIES];
        pkeys[0] = DEFAULT_PKEY;
        let management = Management::new(model, number);
        Self {
            link_layer,
            mode: model.port_modes[usize::from(number - 1)],
            state: PortState::Down,
            lid: 0,
            lmc: 0,
            pkeys,
            sl_to_vl: [0; 16],
            mtu_bytes: first_mtu(link_layer, &management),
            counters: PortCounters::default(),
            number,
            management,
            ethernet: EthernetTables::default(),
            open: false,
            far_end: None,
            trained_at: None,
            restarted: false,
            dark_until: None,
        }
    }

    /// The port as a reset leaves it: only its cable is remembered.
    pub(super) fn after_reset(&self, model: &Model) -> Self {
        Self {
            far_end: self.far_end,
            ..Self::new(model, self.number)
        }
    }

    pub(super) fn can_be_either(&self) -> bool {
        matches!(self.mode, PortMode::Either | PortMode::AutoSensing)
    }

    /// No command names the link layer: a closed port that can be either becomes what it is set
    /// up as.
    pub(super) fn set_up_as(&mut self, link_layer: LinkLayer) {
        if self.can_be_either() && !self.open && self.link_layer != link_layer {
            self.link_layer = link_layer;
            self.mtu_bytes = first_mtu(link_layer, &self.management);
        }
    }

    pub(crate) fn guid(&self) -> u64 {
        self.management.guids[0]
    }

    /// The address burnt into the card: the GUID without its middle two bytes.
    pub(crate) fn permanent_mac(&self) -> Mac {
        let [a, b, c, _, _, d, e, f] = self.guid().to_be_bytes();
        [a, b, c, d, e, f]
    }

    /// Whether the driver has opened the port, and no manager holds it down.
    pub(super) fn is_open(&self) -> bool {
        self.open && !self.management.disabled && self.dark_until.is_none()
    }

    pub(crate) fn next_deadline(&self) -> Option<Duration> {
        self.dark_until.or(self.trained_at)
    }

    /// Whether `lid` is one of this port's, given its LMC.
    pub(crate) fn has_lid(&self, lid: u16) -> bool {
        self.lid != 0 && lid >> self.lmc == self.lid >> self.lmc
    }

    /// Entry `index` of the GID table, unless it is empty. The version matters on Ethernet only.
    pub(crate) fn gid(&self, index: u8) -> Option<(Gid, RoceVersion)> {
        let index = usize::from(index);
        if self.link_layer == LinkLayer::Ethernet {
            return *self.ethernet.gids.get(index)?;
        }
        let guid = *self
            .management
            .guids
            .get(index)
            .filter(|&&guid| guid != 0)?;
        let gid = u128::from(self.management.prefix()) << 64 | u128::from(guid);
        Some((gid.to_be_bytes(), RoceVersion::V1))
    }

    pub(crate) fn gid_index(&self, gid: &Gid, version: RoceVersion) -> Option<u8> {
        (0..TABLE_ENTRIES as u8).find(|&index| self.gid(index) == Some((*gid, version)))
    }

    /// Entry `index` of the MAC table, if it is valid.
    pub(crate) fn mac(&self, index: u8) -> Option<Mac> {
        *self.ethernet.macs.get(usize::from(index))?
    }

    pub(crate) fn mac_index(&self, mac: &Mac) -> Option<u8> {
        self.ethernet
            .macs
            .iter()
            .position(|entry| *entry == Some(*mac))
            .map(|index| index as u8)
    }

    /// The VLAN ID in entry `index` of the VLAN table, if it is valid.
    pub(crate) fn vlan(&self, index: u8) -> Option<u16> {
        *self.ethernet.vlans.get(usize::from(index))?
    }
}

impl Chip {
    /// Whether a packet for `port`'s own address gets back to it.
    pub(crate) fn can_loop_back(&self, port: u8) -> bool {
        let any_state = !self.model.unknowns.loopback_needs_link;
        self.port(port)
            .is_some_and(|port| port.state == PortState::Active || port.open && any_state)
    }

    /// Whether the far end of `port`'s cable sees a signal.
    pub(crate) fn signals(&self, port: u8) -> bool {
        let idle_signals = self.model.unknowns.idle_port_signals;
        self.port(port)
            .is_some_and(|port| port.is_open() || idle_signals && !port.open)
    }

    /// Says whether the signal has changed.
    pub(crate) fn set_far_end(&mut self, port: u8, signal: Option<LinkLayer>) -> bool {
        let Some(port) = self.port_mut(port).filter(|port| port.far_end != signal) else {
            return false;
        };
        port.far_end = signal;
        self.advance_links();
        true
    }

    /// Brings each link's state into line with its port, its cable and the time.
    pub(crate) fn advance_links(&mut self) {
        for index in 0..self.ports.len() {
            let (now, unknowns) = (self.now, &self.model.unknowns);
            let port = &mut self.ports[index];
            port.dark_until.take_if(|until| *until <= now);
            let mut announce = true;
            if !(port.is_open() && port.far_end == Some(port.link_layer)) {
                port.trained_at = None;
                if port.state == PortState::Down {
                    continue;
                }
                port.state = PortState::Down;
                port.counters.link_downs += 1;
            } else if port.state == PortState::Down {
                let (training, state) = match port.link_layer {
                    LinkLayer::Ethernet => (unknowns.ethernet_link_time, PortState::Active),
                    LinkLayer::InfiniBand if port.management.is_sdr_only() => {
                        (unknowns.link_training_time / 4, PortState::Init)
                    }
                    LinkLayer::InfiniBand => (unknowns.link_training_time, PortState::Init),
                };
                if now < *port.trained_at.get_or_insert(now + training) {
                    continue;
                }
                (port.trained_at, port.state) = (None, state);
                announce = state == PortState::Active || unknowns.event_on_port_init;
            } else {
                continue;
            }
            let event = Event::Link {
                port: port.number,
                up: port.state != PortState::Down,
            };
            if announce && !self.firmware.dead {
                self.raise(event);
            }
        }
    }

    /// Takes a link's logical state through Down. The physical link stays up, so it is in Init at
    /// once, and management packets go on crossing it.
    pub(crate) fn restart_link(&mut self, number: u8) {
        if let Some(port) = self
            .port_mut(number)
            .filter(|port| port.state > PortState::Init)
        {
            port.state = PortState::Init;
            if !self.firmware.dead {
                self.raise(Event::Link {
                    port: number,
                    up: false,
                });
            }
        }
    }

    /// Whether a manager has restarted this end of a link since the last call.
    pub(crate) fn take_restart(&mut self, number: u8) -> bool {
        self.port_mut(number)
            .is_some_and(|port| std::mem::take(&mut port.restarted))
    }

    /// Takes a link down for long enough that its far end notices, after which it trains again.
    pub(super) fn bounce_link(&mut self, number: u8) {
        let until = self.now + self.model.unknowns.link_training_time;
        if let Some(port) = self.port_mut(number) {
            port.dark_until = Some(until);
        }
    }
}
