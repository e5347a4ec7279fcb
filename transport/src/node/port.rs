//! The protocols that each port runs, kept in step with the port.

use core::task::Poll;

use bareverbs_hal::{Instant, OutOfTableMemory, Platform, Table, TableMemory};
use bareverbs_mlx4::{LinkLayer, PKey, Pending, PortEvent, PortNumber, PortState};

use super::Node;
use crate::random::Random;
use crate::route::{LocalPort, Route};
#[cfg(feature = "subnet-manager")]
use crate::subnet::{Link, Manager, ManagerState};
use crate::wire::Mad;
use crate::{Config, sa};

/// The partitions that a port can use: the first block of its table.
const PARTITIONS: usize = 32;

pub(super) struct Port {
    pub(super) sa: sa::Client,
    #[cfg(feature = "subnet-manager")]
    pub(super) manager: Option<Manager>,
    pkeys: [PKey; PARTITIONS],
    pkeys_are_stale: bool,
    pkey_query: Option<Pending<[PKey; PARTITIONS]>>,
}

impl Port {
    fn new(random: &mut Random) -> Self {
        let mut pkeys = [PKey::new(0); PARTITIONS];
        pkeys[0] = PKey::DEFAULT;
        Self {
            sa: sa::Client::new(random.fork()),
            #[cfg(feature = "subnet-manager")]
            manager: None,
            pkeys,
            pkeys_are_stale: false,
            pkey_query: None,
        }
    }

    pub(super) fn pkey(&self, index: u8) -> Option<PKey> {
        self.pkeys.get(usize::from(index)).copied()
    }

    /// The entry for `pkey`'s partition, as a full member if the port is one.
    pub(super) fn pkey_index(&self, pkey: PKey) -> Option<u8> {
        let mut found = None;
        for (index, ours) in (0..).zip(self.pkeys) {
            if ours.partition() == pkey.partition() && (found.is_none() || ours.is_full_member()) {
                found = Some(index);
            }
        }
        found
    }

    pub(super) fn transmit(&mut self, now: Instant, mad: &mut Mad) -> Option<Route> {
        #[cfg(feature = "subnet-manager")]
        if let Some(route) = self
            .manager
            .as_mut()
            .and_then(|manager| manager.transmit(now, mad))
        {
            return Some(route);
        }
        self.sa.transmit(now, mad)
    }

    pub(super) fn deadline(&self) -> Instant {
        #[cfg(feature = "subnet-manager")]
        if let Some(manager) = &self.manager {
            return manager.deadline().min(self.sa.deadline());
        }
        self.sa.deadline()
    }
}

pub(super) fn make_ports(
    memory: &mut dyn TableMemory,
    config: &Config,
    random: &mut Random,
) -> Result<Table<Port>, OutOfTableMemory> {
    let mut ports = Table::from_fn(memory, PortNumber::ALL.len(), |_| Port::new(random))?;
    for port in ports.iter_mut() {
        port.sa
            .make_room(memory, config.profile.groups(), config.connections)?;
    }
    #[cfg(feature = "subnet-manager")]
    for number in PortNumber::ALL {
        ports[number.index()].manager = Manager::on_port(memory, config, number, random)?;
    }
    Ok(ports)
}

pub(super) fn table_bytes(config: &Config) -> usize {
    let count = PortNumber::ALL.len();
    #[cfg(feature = "subnet-manager")]
    let managers = Manager::table_bytes_for(config);
    #[cfg(not(feature = "subnet-manager"))]
    let managers = 0;
    let clients = count * sa::Client::table_bytes(config.profile.groups(), config.connections);
    Table::<Port>::bytes_for(count) + clients + managers
}

impl<P: Platform> Node<P> {
    /// Where the built-in subnet manager of `port` stands, and why if it stands aside.
    #[cfg(feature = "subnet-manager")]
    pub fn subnet_manager(&self, port: PortNumber) -> ManagerState {
        let manager = self.ports[port.index()].manager.as_ref();
        manager.map_or(ManagerState::Off, Manager::state)
    }

    pub(super) fn on_port_event(&mut self, number: PortNumber, event: PortEvent) {
        let port = &mut self.ports[number.index()];
        match event {
            PortEvent::Reregister => port.sa.reregister(),
            PortEvent::Partitions | PortEvent::State(PortState::Active) => {
                port.pkeys_are_stale = true
            }
            _ => {}
        }
        self.refresh_port(number);
    }

    /// Reads a table of partitions that has changed.
    pub(super) fn follow_ports(&mut self) {
        for number in PortNumber::ALL {
            let port = &mut self.ports[number.index()];
            if let Some(query) = &mut port.pkey_query {
                if let Poll::Ready(outcome) = self.device.check(query) {
                    // If it cannot be read, the last that is known is the best guess.
                    (port.pkeys, port.pkey_query) = (outcome.unwrap_or(port.pkeys), None);
                    self.refresh_port(number);
                }
            } else if port.pkeys_are_stale {
                match self.device.query_pkeys(number, 0) {
                    Err(crate::DeviceError::Busy) => continue,
                    query => (port.pkey_query, port.pkeys_are_stale) = (query.ok(), false),
                }
                self.refresh_port(number);
            }
        }
    }

    /// Tells the port's protocols how it stands.
    pub(super) fn refresh_port(&mut self, number: PortNumber) {
        let port = &mut self.ports[number.index()];
        let running = self
            .device
            .ensure_running()
            .and(self.device.port(number))
            .ok();
        let status = running.filter(|status| status.link_layer == LinkLayer::InfiniBand);
        #[cfg(feature = "subnet-manager")]
        if let Some(manager) = &mut port.manager {
            let link = match status.map(|status| status.state) {
                Some(PortState::NoManager) => Link::Unmanaged,
                Some(PortState::Armed | PortState::Active) => Link::Managed,
                _ => Link::Down,
            };
            manager.set_link(self.now, link);
        }
        let settled = !port.pkeys_are_stale && port.pkey_query.is_none();
        let active = status.filter(|status| settled && status.state == PortState::Active);
        port.sa.set_port(active.map(|status| LocalPort {
            number,
            lid: status.lid,
            gid: status.gid,
            pkey: port.pkeys[0],
            mtu: status.mtu,
            manager_lid: status.sm_lid,
            manager_service_level: status.sm_service_level,
        }));
        self.progress.ask_again();
        self.stirred = true;
    }
}
