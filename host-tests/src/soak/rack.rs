//! The cards, hosts and fabric that a seed chooses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bareverbs::driver::{self, Profile};
use bareverbs::{
    Address, Config, IpAddress, Options, PortNumber, RoceVersion, ServiceId, Transport,
};
use bareverbs_sim::{Cable, CardType, Host, LinkLayer, Model, SimCard, Simulation};

use super::Dice;

/// Few enough that the table fills up at times.
pub(super) const CONNECTIONS: u32 = 6;
const FIRST_PORT: u16 = 7471;
/// DMA memory for connections and their buffers.
const ROOM: usize = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fabric {
    InfiniBand,
    IpOverInfiniBand,
    Roce(RoceVersion),
}

/// What the stations do beside verbs on connections of their own. Most runs leave some out, so
/// that the rest meet more faults.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Mix {
    pub(super) channels: bool,
    pub(super) shared_receives: bool,
    pub(super) datagrams: bool,
}

impl Mix {
    pub(super) fn from_fn(mut is_in: impl FnMut() -> bool) -> Self {
        Self {
            channels: is_in(),
            shared_receives: is_in(),
            datagrams: is_in(),
        }
    }
}

/// What a station listens for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Service {
    Verbs,
    Channel,
    Datagrams,
}

impl Service {
    pub(super) const ALL: [Self; 3] = [Self::Verbs, Self::Channel, Self::Datagrams];

    pub(super) fn transport(self) -> Transport {
        match self {
            Self::Datagrams => Transport::Ud,
            _ => Transport::Rc,
        }
    }
}

/// What a station's program is told.
pub(super) struct Plan {
    pub(super) index: usize,
    pub(super) mix: Mix,
    /// The defaults, unless a test breaks a promise with them.
    pub(super) options: Options,
    /// Where each station has each service.
    pub(super) directory: Vec<[Address; 3]>,
}

impl Plan {
    pub(super) fn next(&self) -> usize {
        (self.index + 1) % self.directory.len()
    }

    pub(super) fn address(&self, station: usize, service: Service) -> Address {
        self.directory[station][service as usize]
    }
}

/// A station's card, and what its node is started with.
pub(super) struct Setup {
    pub(super) card: SimCard,
    pub(super) config: Config,
    pub(super) ip: Option<IpAddress>,
}

/// Cables `count` stations to a switch, each from its card.
pub(super) fn build(
    sim: &Simulation,
    (fabric, count, mix): (Fabric, u8, Mix),
    dice: &mut Dice,
) -> Vec<(Setup, Plan, Cable)> {
    let (layer, driver_layer) = match fabric {
        Fabric::Roce(_) => (LinkLayer::Ethernet, driver::LinkLayer::Ethernet),
        _ => (LinkLayer::InfiniBand, driver::LinkLayer::InfiniBand),
    };
    let is_ipv6 = dice.one_in(2);
    let managers = dice.pick(&[1, 1, 2, count]);
    let switch = sim.add_switch(layer, count);
    let profile = Profile::for_connections(CONNECTIONS)
        .memory_keys(24)
        .translation_entries(1024)
        .link_layer(PortNumber::One, driver_layer);
    let mut rack = Vec::new();
    let mut directory = Vec::new();
    for index in 0..count {
        let model = choose_model(sim, fabric, dice).with_link(layer);
        let mut config = Config::for_connections(CONNECTIONS)
            .profile(profile.interrupts(dice.one_in(4)))
            // On such a card the ownership word outlasts a power cut too.
            .take_over(!model.unknowns.reset_frees_ownership)
            .subnet_manager(index < managers)
            .auto_restart(true);
        if let Fabric::Roce(version) = fabric {
            config = config.roce(version);
        }
        let host = choose_host(dice).with_dma_budget(config.dma_bytes() + ROOM);
        let card = sim.add_card_with(model, host);
        let ip = (fabric != Fabric::InfiniBand).then(|| ip_address(index + 1, is_ipv6));
        directory.push([0, 1, 2].map(|service| match ip {
            Some(ip) => Address::ip(SocketAddr::new(ip.ip(), FIRST_PORT + service)),
            None => Address::service(card.gid(1).into(), ServiceId::new(1 + u64::from(service))),
        }));
        let cable = sim.connect(&card, switch.port(index + 1));
        rack.push((Setup { card, config, ip }, cable));
    }
    let plan = |index| Plan {
        index,
        mix,
        options: Options::new(),
        directory: directory.clone(),
    };
    let rack = rack.into_iter().enumerate();
    rack.map(|(index, (setup, cable))| (setup, plan(index), cable))
        .collect()
}

fn choose_model(sim: &Simulation, fabric: Fabric, dice: &mut Dice) -> Model {
    let mut model = sim.next_model(match fabric {
        Fabric::Roce(RoceVersion::V2) => CardType::ConnectX3Pro,
        _ => dice.pick(&CardType::ALL),
    });
    let unknowns = &mut model.unknowns;
    for guess in [
        &mut unknowns.reset_frees_ownership,
        &mut unknowns.event_on_port_init,
        &mut unknowns.repeated_port_state_fails,
        &mut unknowns.loopback_needs_link,
        &mut unknowns.idle_port_signals,
        &mut unknowns.checks_packet_source,
        &mut unknowns.groups_collide,
        &mut unknowns.long_datagram_fails_qp,
    ] {
        *guess ^= dice.one_in(3);
    }
    model
}

fn choose_host(dice: &mut Dice) -> Host {
    match dice.below(4) {
        0 => Host::default().with_32_bit_cpu().with_32_bit_dma(),
        1 => Host::default().without_write_combining(),
        _ => Host::default(),
    }
}

fn ip_address(host: u8, is_ipv6: bool) -> IpAddress {
    match is_ipv6 {
        true => {
            let address = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, host.into());
            IpAddress::new(IpAddr::V6(address), 64)
        }
        false => IpAddress::new(IpAddr::V4(Ipv4Addr::new(10, 0, 0, host)), 24),
    }
}
