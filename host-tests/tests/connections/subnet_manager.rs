//! The built-in subnet manager keeps off fabrics that are not its own.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bareverbs::driver::Lid;
use bareverbs::internals::wire::smp::{PortInfo, Smp, attribute, port_state};
use bareverbs::internals::wire::{Mad, class, method, view, view_mut};
use bareverbs::{
    Config, Gid, ManagerScope, ManagerState, Node, NodeState, Obstacle, PortNumber, PortState,
    PortStatus,
};
use bareverbs_sim::wire::Frame;
use bareverbs_sim::{Cable, CardType, Direction, LinkLayer, Plug, SimCard, Simulation, Switch};
use zerocopy::{FromBytes, IntoBytes};

use crate::pair::{LIMIT, Pair, SimNode, port_state as state_of, small};
use ManagerState::{Aside, Master, Standby};

const PORT: PortNumber = PortNumber::One;
const MINUTE: Duration = Duration::from_secs(60);
/// Longer than a standby takes to notice that the master has gone.
const A_WHILE: Duration = Duration::from_secs(10);
const THEIR_LID: u16 = 1;
const THEIRS: ManagerState = Aside(Obstacle::Configured {
    manager: Lid::new(THEIR_LID),
});

/// The subnet management requests that have left one card.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Sent {
    gets: usize,
    sets: usize,
}

struct Host {
    node: SimNode,
    config: Config,
    card: SimCard,
    cable: Cable,
    sent: Arc<Mutex<Sent>>,
    /// A busy program does not poll.
    busy: bool,
}

struct Site {
    hosts: Vec<Host>,
    sim: Simulation,
}

impl Site {
    fn new() -> Self {
        Self {
            hosts: Vec::new(),
            sim: Simulation::new(1),
        }
    }

    fn switch(&self, ports: u8) -> Switch {
        self.sim.add_switch(LinkLayer::InfiniBand, ports)
    }

    fn end_port(&self, on: Plug) -> (Plug, Cable) {
        let end = self.sim.add_end_port();
        (end, self.sim.connect(end, on))
    }

    /// Starts a node that is cabled to `to`, and returns its index.
    fn start(&mut self, to: Plug, scope: ManagerScope) -> usize {
        let card = self.sim.add_card(CardType::ConnectX3);
        let cable = self.sim.connect(&card, to);
        let sent = Arc::new(Mutex::new(Sent::default()));
        let count = sent.clone();
        cable.drop_when(move |direction, frame| {
            if let Some(mad) = smp(frame).filter(|_| direction == Direction::Forward) {
                let mut count = count.lock().unwrap();
                count.gets += usize::from(mad.header.method == method::GET);
                count.sets += usize::from(mad.is_set());
            }
            false
        });
        let config = Config::minimal().subnet_manager_on(PORT, scope);
        self.hosts.push(Host {
            node: Node::start(card.platform(), &config).unwrap(),
            config,
            card,
            cable,
            sent,
            busy: false,
        });
        self.hosts.len() - 1
    }

    /// Ends the host's program, and starts it again after `absence`.
    fn restart(&mut self, index: usize, absence: Duration) {
        self.hosts[index].node.begin_shutdown();
        self.until(|site| site.hosts[index].node.state() == NodeState::Stopped);
        self.run_for(absence);
        let host = &mut self.hosts[index];
        host.node = Node::start(host.card.platform(), &host.config).unwrap();
    }

    fn replug(&mut self, index: usize) {
        self.hosts[index].cable.unplug();
        self.until(|site| site.state(index) == ManagerState::Off);
        self.hosts[index].cable.plug_in();
    }

    fn run(&mut self, limit: Duration, done: impl Fn(&Self) -> bool) -> bool {
        let deadline = self.sim.now() + limit;
        while self.sim.now() < deadline {
            let now = self.sim.now();
            let polled = self.hosts.iter_mut().filter(|host| !host.busy);
            let next = polled.fold(deadline, |next, host| next.min(host.node.poll(now)));
            if done(self) {
                return true;
            }
            self.sim.step(next);
        }
        false
    }

    fn run_for(&mut self, time: Duration) {
        self.run(time, |_| false);
    }

    #[track_caller]
    fn until(&mut self, done: impl Fn(&Self) -> bool) {
        assert!(self.run(LIMIT, done), "it did not happen in time");
    }

    #[track_caller]
    fn activate(&mut self, index: usize) {
        self.until(|site| state_of(&site.hosts[index].node) == Some(PortState::Active));
    }

    fn state(&self, index: usize) -> ManagerState {
        self.hosts[index].node.subnet_manager(PORT)
    }

    fn port(&self, index: usize) -> PortStatus {
        *self.hosts[index].node.port(PORT).unwrap()
    }

    /// What the host has sent since this was last called.
    fn take_sent(&self, index: usize) -> Sent {
        std::mem::take(&mut self.hosts[index].sent.lock().unwrap())
    }

    /// Lets a minute pass, in which the host writes nothing, and says where it stands.
    #[track_caller]
    fn keeps_off(&mut self, index: usize) -> ManagerState {
        self.run_for(MINUTE);
        assert_eq!(self.take_sent(index).sets, 0);
        self.state(index)
    }

    /// That of an end port, or of a switch's port 0.
    fn info(&self, plug: Plug) -> PortInfo {
        let data = self.sim.get_attribute(plug, attribute::PORT_INFO, 0);
        *view(&data.unwrap())
    }

    fn edited(&self, plug: Plug, edit: impl FnOnce(&mut PortInfo)) -> [u8; 64] {
        let mut info = self.info(plug);
        info.states.set_logical(port_state::UNCHANGED);
        info.states.set_physical(port_state::UNCHANGED);
        edit(&mut info);
        zerocopy::transmute!(info)
    }

    fn set(&self, plug: Plug, edit: impl FnOnce(&mut PortInfo)) {
        let data = self.edited(plug, edit);
        self.sim
            .set_attribute(plug, attribute::PORT_INFO, 0, data)
            .unwrap();
    }

    /// Addresses a port as `manager` does, and activates it if it waits for that.
    fn configure(&self, plug: Plug, lid: u16, manager: fn(&mut PortInfo)) {
        self.set(plug, |info| {
            (info.lid, info.manager_lid) = (lid.into(), THEIR_LID.into());
            info.gid_prefix.set(Gid::DEFAULT_PREFIX);
            manager(info);
        });
        if self.info(plug).states.logical() == port_state::INIT {
            for state in [port_state::ARMED, port_state::ACTIVE] {
                self.set(plug, |info| info.states.set_logical(state));
            }
        }
    }

    /// Has opensm address the host's port, by a packet.
    fn opensm_addresses(&self, index: usize, lid: u16) {
        let host = &self.hosts[index];
        let mut mad = Mad::default();
        mad.begin(class::SUBNET_DIRECTED, method::SET, attribute::PORT_INFO, 9);
        (mad.header.hop_count, mad.header.hop_pointer) = (1, 1);
        let smp: &mut Smp = view_mut(&mut mad.body);
        (smp.directed_source_lid, smp.directed_destination_lid) = (0xffff.into(), 0xffff.into());
        smp.data = self.edited(host.card.port(1), |info| {
            (info.lid, info.manager_lid) = (lid.into(), THEIR_LID.into());
            opensm(info);
        });
        let frame = Frame::subnet_management(0xffff, 0xffff, mad.as_bytes());
        host.cable.inject(Direction::Backward, frame);
    }

    fn exit_port(&self, switch: Switch, lid: Lid) -> u8 {
        let table = self
            .sim
            .get_attribute(switch.port(1), attribute::LINEAR_FORWARDING, 0);
        table.unwrap()[usize::from(lid.get())]
    }
}

fn smp(frame: &Frame) -> Option<Mad> {
    let mad = Mad::read_from_bytes(frame.packet().ok()?.payload).ok()?;
    mad.is_smp().then_some(mad)
}

/// What opensm sets by default, beside addresses.
fn opensm(info: &mut PortInfo) {
    info.timing.set_subnet_timeout(18);
    info.error_thresholds = 0x88;
}

/// What the manager of bareverbs 0.1 sets.
fn released(info: &mut PortInfo) {
    info.timing.set_subnet_timeout(14);
}

#[test]
fn two_cards_on_a_cable_need_no_set_up_and_only_the_chosen_port_is_managed() {
    let config = small().subnet_manager_on(PORT, ManagerScope::Cable);
    let mut pair = Pair::starting(1, [config; 2], |model| model.with_two_ports());
    pair.sim
        .connect(pair.client_card.port(2), pair.server_card.port(2));
    pair.activate();
    let (mut client, mut server) = pair.connected(&bareverbs::Options::new());
    pair.transfer(&mut client, &mut server, 100);
    pair.run_for(A_WHILE);
    let nodes = [&pair.client, &pair.server];
    assert_eq!(
        nodes.map(|node| node.subnet_manager(PORT)),
        [Master, Standby]
    );
    for node in nodes {
        assert_eq!(node.subnet_manager(PortNumber::Two), ManagerState::Off);
        let second = node.port(PortNumber::Two).unwrap();
        assert_eq!(second.state, PortState::NoManager);
    }
}

#[test]
fn a_switch_is_left_alone_unless_the_scope_is_the_fabric() {
    let mut site = Site::new();
    let switch = site.switch(4);
    let guest = site.start(switch.port(1), ManagerScope::Cable);
    site.run_for(MINUTE);
    assert_eq!(site.take_sent(guest), Sent { gets: 1, sets: 0 });
    assert_eq!(
        site.state(guest).to_string(),
        "the built-in subnet manager stands aside: \
         the cable leads to a switch, and it may manage only a direct cable"
    );
    // Though its GUID is the lower, it does not keep a willing node from managing.
    let manager = site.start(switch.port(2), ManagerScope::Fabric);
    site.activate(guest);
    assert_eq!(site.state(manager), Master);
    site.restart(manager, A_WHILE);
    assert_eq!(site.take_sent(guest), Sent::default());
}

#[test]
fn a_cable_that_opensm_has_configured_stays_its_own_until_the_link_drops() {
    for scope in [ManagerScope::Cable, ManagerScope::Fabric] {
        let mut site = Site::new();
        let linux = site.sim.add_end_port();
        let ours = site.start(linux, scope);
        site.activate(ours);
        site.sim.set_manager(linux, Some(0));
        site.configure(linux, THEIR_LID, opensm);
        site.opensm_addresses(ours, 2);
        site.until(|site| site.port(ours).lid.get() == 2);
        site.sim.set_manager(linux, None);
        site.take_sent(ours);
        site.run_for(MINUTE);
        assert_eq!(
            (site.state(ours), site.take_sent(ours)),
            (THEIRS, Sent::default())
        );

        site.replug(ours);
        site.activate(ours);
        assert_eq!(site.state(ours), Master);
        assert_eq!(site.info(linux).manager_lid, site.port(ours).lid.get());
    }
}

#[test]
fn a_manager_that_runs_on_the_peer_is_waited_for() {
    let mut site = Site::new();
    let linux = site.sim.add_end_port();
    site.sim.set_manager(linux, Some(0));
    let ours = site.start(linux, ManagerScope::Cable);
    let state = site.keeps_off(ours);
    assert!(matches!(state, Aside(Obstacle::OtherManager { .. })));
    assert_eq!(site.port(ours).lid, Lid::UNASSIGNED);
}

#[test]
fn a_peer_with_no_manager_is_activated_by_each_run_whatever_it_remembers() {
    let mut site = Site::new();
    let linux = site.sim.add_end_port();
    // From an earlier link: the very addresses that ours will give out.
    site.configure(linux, 2, opensm);
    let ours = site.start(linux, ManagerScope::Cable);
    for _ in 0..3 {
        site.activate(ours);
        site.run_for(A_WHILE);
        let info = site.info(linux);
        assert_eq!(
            (site.state(ours), info.states.logical(), info.lid.get()),
            (Master, port_state::ACTIVE, 2)
        );
        site.restart(ours, Duration::ZERO);
    }
}

#[test]
fn a_fabric_whose_manager_is_away_is_known_by_any_of_its_settings() {
    let managers: [fn(&mut PortInfo); 6] = [
        opensm,
        |_| (),
        |info| {
            opensm(info);
            released(info);
        },
        |info| {
            released(info);
            info.states.set_lid_mask_count(1);
        },
        |info| {
            released(info);
            info.gid_prefix.set(0xfec0 << 48);
        },
        |info| {
            released(info);
            info.management_key.set(7);
        },
    ];
    for manager in managers {
        // Either the switch has been restarted since, or every host has.
        for only_the_switch in [true, false] {
            let mut site = Site::new();
            let switch = site.switch(4);
            let (other, _) = site.end_port(switch.port(2));
            site.run_for(A_WHILE);
            let configured = if only_the_switch {
                switch.port(1)
            } else {
                other
            };
            site.configure(configured, 4, manager);
            let ours = site.start(switch.port(1), ManagerScope::Fabric);
            assert_eq!(site.keeps_off(ours), THEIRS);
            site.replug(ours);
            assert_eq!(site.keeps_off(ours), THEIRS);
        }
    }
}

#[test]
fn a_master_writes_nothing_while_it_is_cabled_to_a_fabric_whose_manager_had_its_lid() {
    let mut site = Site::new();
    let [near, far] = [(); 2].map(|()| site.switch(4));
    site.configure(far.port(1), 9, opensm);
    let ours = site.start(near.port(1), ManagerScope::Fabric);
    site.activate(ours);
    assert_eq!(site.port(ours).lid.get(), THEIR_LID);
    site.take_sent(ours);
    let trunk = site.sim.connect(near.port(4), far.port(4));
    assert_eq!(site.keeps_off(ours), THEIRS);
    trunk.unplug();
    site.until(|site| site.state(ours) == Master);
}

#[test]
fn a_fabric_that_a_released_node_configured_is_taken_over() {
    let mut site = Site::new();
    let switch = site.switch(4);
    let (other, _) = site.end_port(switch.port(2));
    site.run_for(A_WHILE);
    site.configure(switch.port(1), 2, released);
    site.configure(other, 3, released);
    let ours = site.start(switch.port(1), ManagerScope::Fabric);
    site.activate(ours);
    assert_eq!((site.state(ours), site.info(other).lid.get()), (Master, 3));
}

#[test]
fn two_nodes_take_over_from_each_other_after_each_restart() {
    let mut site = Site::new();
    let switch = site.switch(4);
    let (other, _) = site.end_port(switch.port(3));
    let [mut master, mut standby] =
        [1, 2].map(|port| site.start(switch.port(port), ManagerScope::Fabric));
    for _ in 0..3 {
        site.activate(standby);
        site.run_for(A_WHILE);
        assert_eq!([site.state(master), site.state(standby)], [Master, Standby]);
        assert_eq!(site.info(other).manager_lid, site.port(master).lid.get());
        site.restart(master, A_WHILE);
        (master, standby) = (standby, master);
    }
}

#[test]
fn sixty_four_stations_are_served_and_with_one_more_nothing_is_written() {
    let mut site = Site::new();
    let switches = [(); 2].map(|()| site.switch(40));
    site.sim.connect(switches[0].port(40), switches[1].port(40));
    let plug = |index: u8| switches[usize::from(index % 2)].port(index / 2 + 2);
    let mut ends: Vec<_> = (0..62).map(|index| site.end_port(plug(index))).collect();
    let ours = site.start(switches[0].port(1), ManagerScope::Fabric);
    assert_eq!(site.keeps_off(ours), Aside(Obstacle::TooLarge));

    ends.remove(0).1.unplug();
    site.activate(ours);
    let is_active = |site: &Site, end| site.info(end).states.logical() == port_state::ACTIVE;
    assert!(ends.iter().all(|&(end, _)| is_active(&site, end)));

    site.take_sent(ours);
    let (newcomer, _) = site.end_port(plug(70));
    assert_eq!(site.keeps_off(ours), Aside(Obstacle::TooLarge));
    // No sweep has seen the table with a free place.
    ends[0].1.unplug();
    site.until(|site| is_active(site, newcomer));
}

#[test]
fn a_busy_node_keeps_its_route_and_holds_up_no_newcomer() {
    let mut site = Site::new();
    let switch = site.switch(4);
    let manager = site.start(switch.port(1), ManagerScope::Fabric);
    let busy = site.start(switch.port(2), ManagerScope::Off);
    site.activate(manager);
    site.activate(busy);
    let lid = site.port(busy).lid;
    site.hosts[busy].busy = true;
    site.run_for(A_WHILE);
    let newcomer = site.start(switch.port(3), ManagerScope::Off);
    site.activate(newcomer);
    site.run_for(A_WHILE);
    assert_eq!(
        (site.state(manager), site.exit_port(switch, lid)),
        (Master, 2)
    );
    site.hosts[busy].cable.unplug();
    site.until(|site| site.exit_port(switch, lid) == 0xff);
}

#[test]
fn a_switch_that_an_m_key_hides_is_probed_ever_more_rarely() {
    let mut site = Site::new();
    let switch = site.switch(4);
    site.set(switch.port(1), |info| {
        info.management_key.set(7);
        info.states.set_key_protection(2);
    });
    let ours = site.start(switch.port(1), ManagerScope::Fabric);
    let state = site.keeps_off(ours);
    let behind = site.port(ours).gid.guid();
    assert_eq!(state, Aside(Obstacle::NoAnswer { behind, port: 1 }));
    site.run_for(MINUTE);
    let Sent { gets, sets } = site.take_sent(ours);
    assert!((1..=10).contains(&gets) && sets == 0, "{gets}, {sets}");
}

#[test]
fn a_port_with_an_m_key_is_not_written_even_if_it_is_our_own() {
    for (own, level) in [(true, 0), (true, 2), (false, 0), (false, 1)] {
        let mut site = Site::new();
        let peer = site.sim.add_end_port();
        let ours = site.start(peer, ManagerScope::Cable);
        site.hosts[ours].cable.unplug();
        site.until(|site| site.hosts[ours].node.state() == NodeState::Running);
        let protected = if own {
            site.hosts[ours].card.port(1)
        } else {
            peer
        };
        site.set(protected, |info| {
            info.management_key.set(7);
            info.states.set_key_protection(level);
        });
        site.hosts[ours].cable.plug_in();
        let Aside(Obstacle::Protected { port }) = site.keeps_off(ours) else {
            panic!("{}", site.state(ours));
        };
        assert_eq!(port == site.port(ours).gid.guid(), own);
        assert_eq!(site.port(ours).lid, Lid::UNASSIGNED);
    }
}
