//! Ports: their state, and the layouts that read and change it.

pub(crate) mod agent;
pub(crate) mod counters;
#[cfg(feature = "roce")]
pub(crate) mod ethernet;
mod status;

use core::time::Duration;

use bareverbs_hal::Instant;
use bitfield_struct::bitfield;
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, IntoBytes};

pub use self::agent::{MAD_BYTES, MadOrigin};
pub(crate) use self::agent::{Query, read_node_info, snoop};
pub use self::counters::{PortErrors, PortTraffic};
pub use self::status::{PortCapabilities, PortEvent, PortState, PortStatus};
use crate::cmd::{Reply, parse};
use crate::{Error, Gid, LinkLayer, MacAddress, Mtu, PortNumber, Profile};

/// Some firmware raises no event when a link comes up, and polling flat out starves the other port.
const LINK_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// News that is announced once the port has been queried again.
const DEFERRED: [PortEvent; 5] = [
    PortEvent::Gid,
    PortEvent::Partitions,
    PortEvent::ServiceLevels,
    PortEvent::Reregister,
    PortEvent::BadCable,
];

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct QueryPort {
    flags: u8,
    mtu: u8,
    ethernet_mtu: U16,
    _reserved0: u8,
    ethernet_speed: u8,
    _width: u8,
    log_gids_and_pkeys: u8,
    _reserved1: [u8; 10],
    mac: [u8; 6],
}

impl QueryPort {
    const INFINIBAND: u8 = 1 << 0;
    const ETHERNET: u8 = 1 << 1;
    const PREFERS_ETHERNET: u8 = 1 << 3;
    const SENSES: u8 = 1 << 4;
    const LINK_UP: u8 = 1 << 7;

    fn ethernet_rate_mbps(&self) -> u32 {
        match self.ethernet_speed & 0x6f {
            0x04 => 100,
            0x02 => 1_000,
            0x00 | 0x01 => 10_000,
            0x08 => 20_000,
            0x40 => 40_000,
            0x20 => 56_000,
            _ => 0,
        }
    }
}

/// The first word of SET_PORT's input for InfiniBand. The second is the capability mask.
#[bitfield(u32, debug = false)]
struct Changes {
    #[bits(4)]
    _reserved0: u8,
    #[bits(4)]
    virtual_lanes: u8,
    #[bits(4)]
    _reserved1: u8,
    #[bits(4)]
    mtu: u8,
    #[bits(5)]
    _reserved2: u8,
    change_virtual_lanes: bool,
    change_mtu: bool,
    #[bits(9)]
    _reserved3: u16,
}

#[derive(Clone, Copy)]
pub(crate) struct Port {
    pub(crate) status: PortStatus,
    /// Whether it has a link layer that this build speaks.
    pub(crate) is_usable: bool,
    /// Whether it may have either, and is to take the one that its cable leads to.
    pub(crate) wants_sensing: bool,
    pub(crate) next_query: Instant,
    /// Whether the next query starts with the table of virtual lanes.
    pub(crate) lanes_are_stale: bool,
    /// The capability mask as last sent, which may be ahead of `status`.
    pub(crate) offered: PortCapabilities,
    /// One bit for each of `DEFERRED`.
    deferred: u8,
}

impl Default for Port {
    fn default() -> Self {
        Self {
            status: PortStatus::UNKNOWN,
            is_usable: false,
            wants_sensing: false,
            next_query: Instant::NEVER,
            lanes_are_stale: true,
            offered: PortCapabilities::empty(),
            deferred: 0,
        }
    }
}

impl Port {
    /// Takes in QUERY_PORT's reply at bring-up, and settles what the port will speak: what has been
    /// `chosen`, or else what its firmware suggests.
    #[inline(never)] // Smaller than inside the control task.
    pub(crate) fn describe(
        port: PortNumber,
        reply: &Reply,
        profile: &Profile,
        chosen: Option<LinkLayer>,
    ) -> Result<Self, Error> {
        let raw: QueryPort = parse(reply);
        let has = |flag| raw.flags & flag != 0;
        let infiniband = has(QueryPort::INFINIBAND);
        let ethernet = cfg!(feature = "roce") && has(QueryPort::ETHERNET);
        let needed = match (chosen, infiniband, ethernet) {
            (None, false, false) => return Ok(Self::default()),
            // The preference means nothing on a port that can do only one.
            (None, true, true) if has(QueryPort::PREFERS_ETHERNET) => LinkLayer::Ethernet,
            (None | Some(LinkLayer::InfiniBand), true, _) => LinkLayer::InfiniBand,
            (None | Some(LinkLayer::Ethernet), _, true) => LinkLayer::Ethernet,
            (Some(needed), ..) => return Err(Error::WrongLinkLayer { port, needed }),
        };
        let mac = MacAddress::new(raw.mac);
        let max_mtu = Mtu::from_code(raw.mtu & 0xf).unwrap_or(Mtu::Bytes2048);
        let mut status = PortStatus {
            link_layer: needed,
            mac,
            max_mtu: max_mtu.min(profile.max_mtu),
            gid_table_len: 1 << (raw.log_gids_and_pkeys >> 4),
            pkey_table_len: 1 << (raw.log_gids_and_pkeys & 0xf),
            ..PortStatus::UNKNOWN
        };
        if needed == LinkLayer::Ethernet {
            status.gid = Gid::from_parts(Gid::DEFAULT_PREFIX, mac.to_guid());
            status.pkey_table_len = 1;
            #[cfg(feature = "roce")]
            ethernet::choose_mtu(&mut status, profile, raw.ethernet_mtu.get())?;
        }
        Ok(Self {
            status,
            is_usable: true,
            wants_sensing: chosen.is_none() && infiniband && ethernet && has(QueryPort::SENSES),
            ..Self::default()
        })
    }

    pub(crate) fn is_open(&self) -> bool {
        self.status.state != PortState::Closed
    }

    pub(crate) fn set_open(&mut self, open: bool) -> Option<PortEvent> {
        if open == self.is_open() {
            return None;
        }
        (self.status.state, self.next_query) = match open {
            true => (PortState::NoLink, Instant::ZERO),
            false => (PortState::Closed, Instant::NEVER),
        };
        self.status.rate_mbps = 0;
        Some(PortEvent::State(self.status.state))
    }

    /// Has the port queried at once, and `event` announced after that.
    pub(crate) fn suspect_change(&mut self, event: Option<PortEvent>) {
        if self.is_open() {
            self.next_query = Instant::ZERO;
        }
        self.lanes_are_stale |= event == Some(PortEvent::ServiceLevels);
        if let Some(bit) = DEFERRED.iter().position(|&known| Some(known) == event) {
            self.deferred |= 1 << bit;
        }
    }

    /// Takes in the reply to a query, if it succeeded, and announces what has changed.
    pub(crate) fn update(
        &mut self,
        reply: Option<&Reply>,
        now: Instant,
        mut news: impl FnMut(PortEvent),
    ) {
        let old = self.status;
        let answered = reply.is_some_and(|reply| match old.link_layer {
            LinkLayer::Ethernet if cfg!(feature = "roce") => {
                let raw: QueryPort = parse(reply);
                (self.status.state, self.status.rate_mbps) = match raw.flags & QueryPort::LINK_UP {
                    0 => (PortState::NoLink, 0),
                    _ => (PortState::Active, raw.ethernet_rate_mbps()),
                };
                true
            }
            _ => self.read_port_info(reply).is_ok(),
        });
        let new = &self.status;
        if !answered || new.state != PortState::Active {
            self.next_query = self.next_query.min(now + LINK_POLL_INTERVAL);
        }
        // Something newer than this reply may be waiting to be announced.
        let current = answered && self.next_query != Instant::ZERO;
        let deferred = if current {
            core::mem::take(&mut self.deferred)
        } else {
            0
        };
        let deferred = deferred | u8::from(new.gid != old.gid);
        let manager = |status: &PortStatus| (status.sm_lid, status.sm_service_level);
        let mut announce = |happened, event| {
            if happened {
                news(event);
            }
        };
        announce((new.lid, new.lmc) != (old.lid, old.lmc), PortEvent::Lid);
        announce(manager(new) != manager(&old), PortEvent::SubnetManager);
        announce(new.state != old.state, PortEvent::State(new.state));
        for (bit, &event) in DEFERRED.iter().enumerate() {
            announce(deferred >> bit & 1 != 0, event);
        }
    }

    /// SET_PORT's input that changes the capability mask, and nothing else.
    pub(crate) fn offering(mask: PortCapabilities) -> [U32; 2] {
        [Changes::new().into_bits(), mask.bits()].map(U32::new)
    }

    /// SET_PORT's input for an InfiniBand port that is about to be opened.
    pub(crate) fn settings(&self, max_mtu: Mtu, virtual_lanes: u8) -> [U32; 2] {
        let changes = Changes::new()
            .with_change_mtu(true)
            .with_mtu(max_mtu.code())
            .with_change_virtual_lanes(true)
            .with_virtual_lanes(virtual_lanes);
        [changes.into_bits(), self.offered.bits()].map(U32::new)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn whatever_a_port_answers_it_is_active_or_is_asked_again_later(
            mut reply: Reply,
            ethernet: bool,
            refused: bool,
        ) {
            reply[4..6].fill(refused.into());
            let mut events = 0;
            let mut port = Port::default();
            port.status.link_layer = if ethernet { LinkLayer::Ethernet } else { LinkLayer::InfiniBand };
            port.status.state = PortState::NoLink;
            let now = Instant::from_nanos(1);
            port.update(Some(&reply), now, |_| events += 1);
            let active = port.status.state == PortState::Active;
            prop_assert_eq!(port.next_query, if active { Instant::NEVER } else { now + LINK_POLL_INTERVAL });
            prop_assert!(port.is_open() && (ethernet || !refused || events == 0));
        }
    }
}
