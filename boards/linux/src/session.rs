//! A node on a real or simulated card for the length of one subcommand.

use std::fs::File;
use std::net::{Ipv6Addr, SocketAddr, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use bareverbs::{
    Address, Closed, Error, Event, Gid, IpAddress, IpError, ManagerState, Node, NodeState,
    Obstacle, PortNumber, PortSpace, PortState,
};
use bareverbs_hal::Platform;
use bareverbs_hal::vfio::Vfio;
use bareverbs_sim::{Member, Peer, PortClaim, SimPlatform};

use crate::interrupt::Interrupt;
use crate::link::Link;
use crate::options::{PortOptions, socket_address};
use crate::output::{self, note};
use crate::target::Device;
use crate::{card, target};

const SHORTEST_SLEEP: Duration = Duration::from_micros(50);
const TCP_PORTS: u16 = PortSpace::Tcp as u16;

/// A running node whose port is active.
pub(crate) struct Session<P: Platform> {
    pub(crate) node: Node<P>,
    pub(crate) port: PortNumber,
    pub(crate) interrupt: Interrupt,
    last_busy: bareverbs::Instant,
    /// With `--device sim`.
    member: Option<Member>,
    link: Option<Link>,
}

/// What a session needs beside its card.
#[derive(Default)]
pub(crate) struct Setting {
    interrupt: Interrupt,
    member: Option<Member>,
    _claim: Option<PortClaim>,
    _capture: Option<File>,
}

pub(crate) enum Card {
    Real(Box<Vfio>),
    Simulated(SimPlatform),
}

/// Opens the card, for a server on `port` or for a client.
pub(crate) fn open(options: &PortOptions, port: Option<u16>) -> Result<(Card, Setting)> {
    options.check()?;
    let interrupt = Interrupt::catch()?;
    let address = match options.device {
        Some(Device::Simulated) => return join(options, port, interrupt),
        Some(Device::Pci(address)) => Some(address),
        None => None,
    };
    let card = Card::Real(Box::new(card::open(address, options.extra_bytes)?));
    Ok((
        card,
        Setting {
            interrupt,
            ..Setting::default()
        },
    ))
}

fn join(options: &PortOptions, port: Option<u16>, interrupt: Interrupt) -> Result<(Card, Setting)> {
    let claim = |member: &Member| {
        let claim = |port| {
            let claim = member.claim_port(TCP_PORTS, port);
            claim.with_context(|| format!("cannot listen on port {port} of the fabric"))
        };
        port.map(claim).transpose()
    };
    let (joining, _capture) = options.fabric.resolve(options.link(), claim)?;
    let member = Member::join(&joining)?;
    let (card, _claim) = (Card::Simulated(member.platform()), claim(&member)?);
    Ok((
        card,
        Setting {
            interrupt,
            member: Some(member),
            _claim,
            _capture,
        },
    ))
}

/// Starts the card, waits for its port, and does `$work`, a closure that takes the [`Session`] of
/// either kind of card. However that ends, peers are told and the card is shut down.
macro_rules! run {
    ($options:expr, |$session:ident| $work:expr $(,)?) => {
        $crate::session::serve!($options, None, |_| Ok(()), |$session, ()| $work)
    };
}

/// Like [`run`], but does `$listen` before the card starts, so that a peer that sees the port come
/// up is never too early.
macro_rules! serve {
    ($options:expr, $port:expr, $listen:expr, $work:expr $(,)?) => {{
        use $crate::session::{Card, Session};
        match $crate::session::open($options, $port.into())? {
            (Card::Real(card), setting) => {
                Session::serve_on(*card, $options, setting, $listen, $work)
            }
            (Card::Simulated(card), setting) => {
                Session::serve_on(card, $options, setting, $listen, $work)
            }
        }
    }};
}

pub(crate) use {run, serve};

impl<P: Platform> Session<P> {
    pub(crate) fn serve_on<L, T>(
        platform: P,
        options: &PortOptions,
        setting: Setting,
        listen: impl FnOnce(&mut Node<P>) -> Result<L>,
        work: impl FnOnce(&mut Self, L) -> Result<T>,
    ) -> Result<T> {
        let mut node = Node::start(platform, &options.config())?;
        let listeners = listen(&mut node)?;
        let mut session = Self {
            last_busy: node.now(),
            node,
            port: options.card_port,
            interrupt: setting.interrupt,
            member: setting.member,
            link: options.link(),
        };
        let outcome = session
            .activate(options)
            .and_then(|()| work(&mut session, listeners));
        session.report_events();
        let stopped = session.node.shutdown();
        outcome.and_then(|value| Ok(stopped.map(|()| value)?))
    }

    /// Where `peer` is. On the simulated fabric, this host's addresses stand for whoever has the port.
    pub(crate) fn reach(&self, mut peer: Address) -> Result<Address> {
        let is_local = |to: &SocketAddr| UdpSocket::bind((to.ip(), 0)).is_ok();
        let Some(member) = &self.member else {
            return Ok(peer);
        };
        if let Some(to) = socket_address(peer).filter(|to| to.ip().is_loopback() || is_local(to)) {
            let port = to.port();
            let holder = member.find_port(TCP_PORTS, port)?.with_context(|| {
                format!("nothing listens on port {port} of the fabric, with this --link")
            })?;
            peer = Address::ip((holder.ip_like(to.ip()), port).into());
        }
        // A GID is written as an IPv6 address is.
        if let (Some(Link::Roce2), Ok(to)) = (self.link, peer.to_string().parse::<SocketAddr>()) {
            Peer::from_ip(to.ip()).map_or(Ok(()), |peer| member.ensure_roce_v2(peer))?;
        }
        Ok(peer)
    }

    /// Polls the node once. It fails on Ctrl-C, or if the card has. With nothing under way it
    /// also sleeps a moment; a transfer would be slowed by that.
    pub(crate) fn turn(&mut self, busy: bool) -> Result<()> {
        let now = self.node.now();
        let next = self.node.poll(now);
        self.report_events();
        self.interrupt.check()?;
        if let NodeState::Failed(error) = self.node.state() {
            return Err(target::advise(error.into()));
        }
        if busy {
            self.last_busy = now;
            thread::yield_now();
        } else {
            // Files, the terminal and pauses raise no interrupt, so sleeps grow with the lull.
            let longest = (now.since(self.last_busy) / 64).max(SHORTEST_SLEEP);
            self.node.sleep(next.min(now + longest))?;
        }
        Ok(())
    }

    /// How a peer reaches a listener on `port`: without IP, unless the simulated fabric has given us
    /// an address.
    pub(crate) fn address(&self, port: u16) -> Result<Address> {
        if let Some(member) = &self.member {
            return Ok(Address::ip((member.ipv4(), port).into()));
        }
        Ok(Address::gid(self.node.port(self.port)?.gid, port))
    }

    fn activate(&mut self, options: &PortOptions) -> Result<()> {
        while self.node.state() == NodeState::Starting {
            self.turn(false)?;
        }
        options.check_layer(self.node.port(self.port)?.link_layer)?;
        for address in options.addresses().chain(self.fabric_addresses()) {
            self.node
                .add_address(address)
                .with_context(|| format!("cannot use {address}"))?;
        }
        let (deadline, mut announced) = (self.node.now() + options.timeout, None);
        while let Some(hindrance) = self.hindrance(options)? {
            if self.node.now() > deadline {
                bail!("port {} is not ready: {hindrance}", self.port);
            }
            // The simulated fabric is ready at once.
            let is_news = self.member.is_none() && announced.as_ref() != Some(&hindrance);
            if is_news && !output::is_backed_up() {
                note!("waiting for port {}: {hindrance}", self.port);
            }
            announced = Some(hindrance);
            self.turn(false)?;
        }
        Ok(())
    }

    /// Those that the simulated fabric keeps for us.
    fn fabric_addresses(&self) -> impl Iterator<Item = IpAddress> + use<P> {
        let addresses = |member: &Member| {
            [
                IpAddress::new(member.ipv4().into(), Member::IPV4_PREFIX).unique(),
                IpAddress::new(member.ipv6().into(), Member::IPV6_PREFIX).unique(),
            ]
        };
        self.member.as_ref().map(addresses).into_iter().flatten()
    }

    /// Why the port cannot be used yet. What no waiting can cure is an error.
    fn hindrance(&self, options: &PortOptions) -> Result<Option<String>> {
        let (state, manager) = (
            self.node.port(self.port)?.state,
            self.node.subnet_manager(self.port),
        );
        if let Some(partition) = options.pkey.filter(|_| state == PortState::Active) {
            let port = self.port;
            match self.node.is_in_partition(port, partition) {
                Some(true) => {}
                Some(false) => return Err(Closed::NotInPartition { port, partition }.into()),
                None => return Ok(Some("reading its partitions".into())),
            }
        }
        let has_ip = self.member.is_some() || options.addresses().next().is_some();
        Ok(Some(match (state, manager) {
            (PortState::Active, _) if !has_ip => return Ok(None),
            (PortState::Active, _) => match self.node.ip_ready(self.port) {
                Ok(true) => return Ok(None),
                Ok(false) => "claiming its IP address".into(),
                Err(
                    error @ Error::Closed(
                        Closed::Ip(IpError::AddressInUse(_)) | Closed::NotInPartition { .. },
                    ),
                ) => return Err(error.into()),
                Err(error) => error.to_string(),
            },
            (_, ManagerState::Aside(Obstacle::Switch)) => {
                format!(
                    "{state}; {manager}; start opensm, or pass --subnet-manager if this fabric has no manager of its own"
                )
            }
            (_, ManagerState::Aside(_)) => format!("{state}; {manager}"),
            _ => state.to_string(),
        }))
    }

    fn report_events(&mut self) {
        while let Some(event) = self.node.next_event() {
            if let Event::AddressConflict(address) = event
                && !output::is_backed_up()
            {
                note!("another host uses the address {}", address.ip());
            }
        }
    }
}

/// Follows a copy, to draw its bar and to let the loop sleep while nothing moves.
#[derive(Default)]
pub(crate) struct Pace {
    bytes: u64,
    moved: Option<Instant>,
}

impl Pace {
    /// Whether the copy is busy, now that it has come to `bytes`.
    pub(crate) fn follow(&mut self, bytes: u64, size: Option<u64>) -> bool {
        const LULL: Duration = Duration::from_millis(20);
        if std::mem::replace(&mut self.bytes, bytes) != bytes {
            self.moved = Some(Instant::now());
            output::progress(bytes, size);
        }
        self.moved.is_some_and(|time| time.elapsed() < LULL)
    }
}

/// What a server listens on: `port` of any IP address, and of any GID.
pub(crate) fn any_address(port: u16) -> [Address; 2] {
    [
        Address::ip((Ipv6Addr::UNSPECIFIED, port).into()),
        Address::gid(Gid::UNSPECIFIED, port),
    ]
}

#[cfg(test)]
mod tests {
    use bareverbs_sim::{CardType, LinkLayer, SimCard, Simulation};
    use clap::{Args, FromArgMatches};

    use super::*;

    /// Gives the port's state, or the error, of a subcommand that runs for `seconds`.
    fn run(card: &SimCard, flags: &str, seconds: u64) -> Result<bareverbs::PortStatus, String> {
        let command = PortOptions::augment_args(clap::Command::new("test").no_binary_name(true));
        let options = PortOptions::from_arg_matches(&command.get_matches_from(flags.split(' ')));
        let work = |session: &mut Session<SimPlatform>, ()| {
            let end = session.node.now() + Duration::from_secs(seconds);
            while session.node.now() < end {
                session.turn(false)?;
            }
            Ok(*session.node.port(session.port)?)
        };
        Session::serve_on(
            card.platform(),
            &options.unwrap(),
            Setting::default(),
            |_| Ok(()),
            work,
        )
        .map_err(|error| format!("{error:#}"))
    }

    fn cards(sim: &Simulation, layer: LinkLayer) -> [SimCard; 2] {
        let model = || sim.next_model(CardType::ConnectX3Pro).with_link(layer);
        [(); 2].map(|()| sim.add_card_with(model(), bareverbs_sim::Host::default()))
    }

    fn cabled(sim: &Simulation, layer: LinkLayer) -> [SimCard; 2] {
        let cards = cards(sim, layer);
        sim.connect(&cards[0], &cards[1]);
        cards
    }

    #[test]
    fn a_switch_is_managed_only_when_asked_and_the_error_says_so() {
        let sim = Simulation::new(1);
        let card = sim.add_card(CardType::ConnectX3);
        sim.connect(&card, sim.add_switch(LinkLayer::InfiniBand, 4).port(1));
        let error = run(&card, "--timeout 10", 0).unwrap_err();
        assert!(
            error.contains("stands aside") && error.contains("--subnet-manager"),
            "{error}"
        );
        assert_eq!(
            run(&card, "--subnet-manager", 0).unwrap().state,
            PortState::Active
        );
    }

    #[test]
    fn an_address_that_another_host_has_is_refused() {
        for layer in [LinkLayer::InfiniBand, LinkLayer::Ethernet] {
            let sim = Simulation::new(1);
            // On a cable the owner would lose its link, and claim the address anew.
            let ([first, second], switch) = (cards(&sim, layer), sim.add_switch(layer, 2));
            sim.connect(&first, switch.port(1));
            sim.connect(&second, switch.port(2));
            let manager = match layer {
                LinkLayer::InfiniBand => " --subnet-manager",
                LinkLayer::Ethernet => "",
            };
            let (owner, late) = sim.run_both(
                || run(&first, &format!("--ip 10.0.0.1/24{manager}"), 20),
                || {
                    run(&second, "--ip 10.0.0.2/24", 2).unwrap();
                    run(&second, "--ip 10.0.0.1/24", 0)
                },
            );
            owner.unwrap();
            assert_eq!(late.unwrap_err(), "another host has the address 10.0.0.1");
        }
    }

    #[test]
    fn options_that_the_port_cannot_serve_are_refused_once_it_is_known() {
        let sim = Simulation::new(1);
        let [card, peer] = cabled(&sim, LinkLayer::InfiniBand);
        let error = run(&card, "--mtu 9000", 0).unwrap_err();
        assert!(
            error.contains("--mtu is for Ethernet, and port 1 is set to InfiniBand"),
            "{error}"
        );
        for flags in ["--pkey 0x8001", "--pkey 0x8001 --ip 10.0.0.1/24"] {
            let (refused, _) =
                sim.run_both(|| run(&card, flags, 0), || run(&peer, "--timeout 30", 2));
            let error = refused.unwrap_err();
            assert!(error.contains("port 1 is not in partition"), "{error}");
        }

        let [card, peer] = cabled(&sim, LinkLayer::Ethernet);
        let error = run(&card, "--pkey 0x8001", 0).unwrap_err();
        assert!(error.contains("--pkey is for InfiniBand"), "{error}");
        let (jumbo, _) = sim.run_both(
            || run(&card, "--mtu 9000", 0),
            || run(&peer, "--timeout 30", 2),
        );
        assert_eq!(jumbo.unwrap().mtu.bytes(), 4096);
    }
}
