//! The protocols that each port runs, kept in step with the port.

use bareverbs_hal::{Instant, OutOfTableMemory, Platform, Table, TableMemory};
use bareverbs_mlx4::{LinkLayer, PortEvent, PortNumber, PortState};

use super::Node;
use super::pkeys::PKeyTable;
use crate::path::{AddressVector, LocalPort};
use crate::random::Random;
#[cfg(feature = "subnet-manager")]
use crate::subnet::{Link, Manager, ManagerState};
use crate::wire::Mad;
use crate::{Config, sa};

pub(super) struct Port {
    pub(super) sa: sa::Client,
    #[cfg(feature = "subnet-manager")]
    pub(super) manager: Option<Manager>,
    pub(super) pkeys: PKeyTable,
}

impl Port {
    fn new(random: &mut Random) -> Self {
        Self {
            sa: sa::Client::new(random.fork()),
            #[cfg(feature = "subnet-manager")]
            manager: None,
            pkeys: PKeyTable::new(),
        }
    }

    pub(super) fn transmit(&mut self, now: Instant, mad: &mut Mad) -> Option<AddressVector> {
        #[cfg(feature = "subnet-manager")]
        if let Some(av) = self
            .manager
            .as_mut()
            .and_then(|manager| manager.transmit(now, mad))
        {
            return Some(av);
        }
        self.sa.transmit(now, mad)
    }

    #[inline]
    pub(super) fn deadline(&self) -> Instant {
        #[cfg(feature = "subnet-manager")]
        if let Some(manager) = &self.manager {
            return manager.deadline().min(self.sa.deadline());
        }
        self.sa.deadline()
    }
}

fn groups(config: &Config) -> usize {
    usize::from(cfg!(feature = "ipoib")) * config.profile.groups()
}

pub(super) fn make_ports(
    memory: &mut dyn TableMemory,
    config: &Config,
    random: &mut Random,
) -> Result<Table<Port>, OutOfTableMemory> {
    let mut ports = Table::from_fn(memory, PortNumber::ALL.len(), |_| Port::new(random))?;
    for port in ports.iter_mut() {
        port.sa
            .make_room(memory, groups(config), config.connections)?;
    }
    #[cfg(feature = "subnet-manager")]
    for number in PortNumber::ALL {
        let scope = config.managers[number.index()];
        ports[number.index()].manager = Manager::on_port(memory, scope, number, random)?;
    }
    Ok(ports)
}

pub(super) fn table_bytes(config: &Config) -> usize {
    let count = PortNumber::ALL.len();
    #[cfg(feature = "subnet-manager")]
    let managers: usize = config.managers.into_iter().map(Manager::table_bytes).sum();
    #[cfg(not(feature = "subnet-manager"))]
    let managers = 0;
    let clients = count * sa::Client::table_bytes(groups(config), config.connections);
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
            PortEvent::Partitions | PortEvent::State(PortState::Active) => port.pkeys.invalidate(),
            _ => {}
        }
        self.refresh_port(number);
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
        let settled = port.pkeys.is_current();
        let active = status.filter(|status| settled && status.state == PortState::Active);
        port.sa.set_port(active.map(|status| LocalPort {
            number,
            lid: status.lid,
            gid: status.gid,
            pkey: port.pkeys.preferred(),
            mtu: status.mtu,
            manager_lid: status.sm_lid,
            manager_service_level: status.sm_service_level,
        }));
        #[cfg(feature = "ip")]
        self.network.review(number);
        self.resolver.retry_all();
        self.poll_again = true;
    }
}
