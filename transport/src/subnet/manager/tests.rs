//! Managers on a model fabric that answers directed-route packets at once.

extern crate std;

use core::task::Poll;
use std::vec::Vec;

use bareverbs_hal::Heap;
use bareverbs_mlx4::{Gid, Guid, Lid, Mtu, PKey};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use zerocopy::FromZeros;

use super::*;
use crate::path::LocalPort;
use crate::sa;
use crate::subnet::{Disposition, dispatch};
use crate::wire::smp::{NodeInfo, PortInfo, port_state};
use crate::wire::view;

const SWITCH_PORTS: usize = 20;

struct Node {
    /// Index 0 is a switch's own port.
    ports: Vec<PortInfo>,
    linear: [u8; 1024],
    multicast: u32,
    manager: Option<Manager>,
    real_manager: bool,
    sets: usize,
}

/// A node and one of its ports.
type End = (usize, u8);

struct Model {
    now: Instant,
    nodes: Vec<Node>,
    cables: Vec<[End; 2]>,
    /// How many different requests have been sent, and the last one's transaction.
    requests: (usize, u64),
    /// The request of this number is never answered.
    lost: Option<usize>,
}

impl Model {
    /// In `kinds`, S is a switch, M a port with our manager, R one with a real one, and P a plain one.
    fn new(kinds: &str, cables: &[[End; 2]]) -> Self {
        let mut down = PortInfo::new_zeroed();
        down.states.set_logical(port_state::DOWN);
        down.states.set_speed_active(4);
        down.width_active = 2;
        down.limits.set_mtu_supported(Mtu::Bytes4096.code());
        let node = |kind| Node {
            ports: std::vec![down; if kind == 'S' { SWITCH_PORTS + 1 } else { 2 }],
            linear: [0xff; _],
            multicast: 0,
            manager: (kind == 'M').then(|| {
                Manager::new(&mut Heap, 8, PortNumber::One, Random::new([1; 16])).unwrap()
            }),
            real_manager: kind == 'R',
            sets: 0,
        };
        let mut model = Self {
            now: Instant::ZERO,
            nodes: kinds.chars().map(node).collect(),
            cables: Vec::new(),
            requests: (0, 0),
            lost: None,
        };
        cables.iter().for_each(|&cable| model.plug(cable));
        model
    }

    fn cabled(kinds: &str) -> Self {
        Self::new(kinds, &[[(0, 1), (1, 1)]])
    }

    fn plug(&mut self, cable: [End; 2]) {
        self.cables.push(cable);
        for (node, port) in cable {
            let node = &mut self.nodes[node];
            node.ports[usize::from(port)]
                .states
                .set_logical(port_state::INIT);
            node.manager
                .iter_mut()
                .for_each(|manager| manager.set_link(self.now, Link::Unmanaged));
        }
    }

    fn across(&self, end: End) -> Option<End> {
        self.cables.iter().find_map(|&[one, other]| {
            (one == end)
                .then_some(other)
                .or((other == end).then_some(one))
        })
    }

    /// Lets every manager send one packet at a time, in turn.
    fn run(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            for index in 0..self.nodes.len() {
                let (mut mad, now) = (Mad::default(), self.now);
                let sent = self.nodes[index]
                    .manager
                    .as_mut()
                    .and_then(|manager| manager.transmit(now, &mut mad));
                if let Some(av) = sent.filter(|_| self.carry(index, &mut mad).is_some()) {
                    self.nodes[index]
                        .manager
                        .as_mut()
                        .unwrap()
                        .receive(now, &av, &mad);
                }
            }
            let deadlines = self
                .nodes
                .iter()
                .flat_map(|node| &node.manager)
                .map(Manager::deadline);
            self.now = deadlines.min().unwrap_or(end).clamp(self.now, end);
        }
    }

    /// Takes a request along its route and turns it into the answer.
    fn carry(&mut self, sender: usize, mad: &mut Mad) -> Option<()> {
        let (count, last) = self.requests;
        let transaction = mad.header.transaction.get();
        self.requests = (count + usize::from(transaction != last), transaction);
        if self.lost == Some(self.requests.0) {
            return None;
        }
        let ports = mad.body::<Smp>().initial_path;
        let mut hops = ports[1..=mad.header.hop_count.into()].iter();
        let (index, entry) =
            hops.try_fold((sender, 1), |(node, _), &port| self.across((node, port)))?;
        let (node, from) = (
            &mut self.nodes[index],
            AddressVector::directed(PortNumber::One),
        );
        if let Some(manager) = node.manager.as_mut().filter(|_| !mad.is_local()) {
            if mad.header.attribute == attribute::MANAGER_INFO {
                manager.receive(self.now, &from, mad);
                return manager.transmit(self.now, mad).map(drop);
            }
            manager.observe(self.now, mad);
        }
        let (set, modifier, attribute) = (
            mad.is_set(),
            mad.header.modifier.get() as usize,
            mad.header.attribute.get(),
        );
        node.sets += usize::from(set);
        mad.respond(status::OK);
        let data = &mut mad.body_mut::<Smp>().data;
        match attribute {
            attribute::NODE_INFO => {
                let info: &mut NodeInfo = view_mut(data);
                (info.port_guid, info.local_port) = ((index as u64 + 1).into(), entry);
                info.port_count = node.ports.len() as u8 - 1;
                info.kind = if info.port_count > 1 {
                    NodeInfo::SWITCH
                } else {
                    1
                };
            }
            attribute::PORT_INFO if set => {
                let before = core::mem::replace(&mut node.ports[modifier], *view(data))
                    .states
                    .logical();
                let states = &mut node.ports[modifier].states;
                assert!([port_state::UNCHANGED, before + 1].contains(&states.logical()));
                states.set_logical(states.logical().max(before));
            }
            attribute::PORT_INFO => {
                let capabilities = if node.real_manager {
                    bareverbs_mlx4::PortCapabilities::SUBNET_MANAGER.bits()
                } else {
                    0
                };
                *view_mut(data) = node.ports[modifier];
                view_mut::<PortInfo, _>(data).capabilities.set(capabilities);
            }
            attribute::MANAGER_INFO if node.real_manager => {
                let info: &mut ManagerInfo = view_mut(data);
                info.guid.set(u64::MAX);
                info.priority_state.set_state(manager_state::DISCOVERING);
            }
            attribute::MANAGER_INFO => mad.respond(status::UNSUPPORTED),
            attribute::LINEAR_FORWARDING => {
                node.linear[modifier * 64..][..64].copy_from_slice(data)
            }
            attribute::MULTICAST_FORWARDING => {
                let shift = (modifier >> 28) * 16;
                node.multicast = node.multicast & !(0xffff << shift)
                    | u32::from(u16::from_be_bytes([data[0], data[1]])) << shift;
            }
            _ => {}
        }
        Some(())
    }

    fn lid(&self, node: usize) -> u16 {
        self.nodes[node].ports[1].lid.get()
    }

    fn sets(&self) -> usize {
        self.nodes.iter().map(|node| node.sets).sum()
    }

    fn is_active(&self, (node, port): End) -> bool {
        self.nodes[node].ports[usize::from(port)].states.logical() == port_state::ACTIVE
    }

    fn masters(&self) -> Vec<usize> {
        let is_master = |&index: &usize| {
            self.nodes[index]
                .manager
                .as_ref()
                .is_some_and(Manager::is_master)
        };
        (0..self.nodes.len()).filter(is_master).collect()
    }

    /// Follows the forwarding tables over active links.
    fn reaches(&self, from: usize, to: usize) -> bool {
        let mut exit = (from, 1);
        for _ in &self.nodes {
            match self
                .across(exit)
                .filter(|&entry| self.is_active(exit) && self.is_active(entry))
            {
                Some((node, _)) if node == to => return self.lid(from) != self.lid(to),
                Some((node, _)) => {
                    exit = (node, self.nodes[node].linear[usize::from(self.lid(to))])
                }
                None => break,
            }
        }
        false
    }

    /// Puts a question to node 0's manager through the real client.
    fn ask<T>(&mut self, mut question: impl FnMut(&mut sa::Client) -> Poll<T>) -> T {
        let (number, lid, now) = (PortNumber::One, Lid::new(self.lid(0)), self.now);
        let mut client = sa::Client::for_tests(Random::new([2; 16]));
        client.set_port(Some(LocalPort {
            number,
            lid,
            gid: gid(0),
            pkey: PKey::DEFAULT,
            mtu: Mtu::Bytes4096,
            manager_lid: lid,
            manager_service_level: 0,
        }));
        assert!(question(&mut client).is_pending());
        let (mut mad, manager) = (Mad::default(), self.nodes[0].manager.as_mut().unwrap());
        let av = client.transmit(now, &mut mad).unwrap();
        assert_eq!(dispatch(&av, &mut mad), Disposition::Manager);
        manager.receive(now, &av, &mad);
        manager.transmit(now, &mut mad).unwrap();
        assert_eq!(dispatch(&av, &mut mad), Disposition::SaClient);
        client.receive(&av, &mad);
        let Poll::Ready(answer) = question(&mut client) else {
            panic!("no answer")
        };
        answer
    }
}

fn gid(node: u64) -> Gid {
    Gid::from_parts(Gid::DEFAULT_PREFIX, Guid::new(node + 1))
}

const AT_ONCE: Duration = Duration::from_nanos(1);

#[test]
fn two_cabled_ports_come_up_at_once_whichever_runs_the_manager() {
    for (kinds, master) in [("MP", 0), ("PM", 1), ("MM", 0)] {
        let mut model = Model::cabled(kinds);
        model.run(AT_ONCE);
        assert!(model.reaches(0, 1) && model.reaches(1, 0), "{kinds}");
        let sets = model.nodes[0].sets;
        model.run(SWEEP_INTERVAL * 5);
        assert_eq!(
            (model.masters(), model.nodes[0].sets),
            (std::vec![master], sets)
        );
        assert!(
            model
                .nodes
                .iter()
                .all(|node| node.ports[1].manager_lid == model.lid(master))
        );
    }
}

#[test]
fn paths_and_the_broadcast_group_fit_the_weaker_port() {
    let mut model = Model::cabled("MP");
    model.nodes[1].ports[1]
        .limits
        .set_mtu_supported(Mtu::Bytes1024.code());
    model.nodes[1].ports[1].states.set_speed_active(2);
    model.run(AT_ONCE);
    let now = model.now;
    let path = model.ask(|client| client.path(now, gid(1))).unwrap();
    const GBPS_20: u8 = 6;
    assert_eq!(
        (path.av.remote_lid.get(), path.mtu, path.rate),
        (model.lid(1), Mtu::Bytes1024, GBPS_20)
    );
    assert_eq!(
        model.ask(|client| client.path(now, gid(7))),
        Err(sa::Error::NoSuchRecord)
    );
    let broadcast = "ff12:401b:ffff::ffff:ffff".parse().unwrap();
    let group = model
        .ask(|client| client.join(now, broadcast, sa::Join::Broadcast))
        .unwrap();
    assert_eq!(
        (
            group.qkey.get(),
            group.path.av.remote_lid.get(),
            group.path.mtu
        ),
        (0x0b1b, 0xc000, Mtu::Bytes1024)
    );
}

#[test]
fn a_real_manager_is_left_alone_and_replaced_if_it_goes_having_configured_nothing() {
    let mut model = Model::cabled("MR");
    (model.nodes[0].ports[1].lid, model.nodes[1].ports[1].lid) = (7.into(), 3.into());
    model.run(SWEEP_INTERVAL * 3);
    assert_eq!(
        (model.masters(), model.nodes[0].sets, model.nodes[1].sets),
        (Vec::new(), 0, 0)
    );
    model.nodes[1].real_manager = false;
    model.run(LONGEST_PAUSE);
    assert_eq!(
        (model.masters(), model.lid(0), model.lid(1)),
        (std::vec![0], 7, 3)
    );
    model.nodes[1].real_manager = true;
    model.run(SWEEP_INTERVAL * 2);
    assert!(model.masters().is_empty());
}

#[test]
fn switches_in_a_loop_route_every_pair_and_multicast_follows_a_tree() {
    let ring = [[(3, 2), (4, 2)], [(4, 3), (5, 3)], [(5, 4), (3, 4)]];
    let hosts = [[(0, 1), (3, 1)], [(1, 1), (4, 18)], [(2, 1), (5, 20)]];
    let mut model = Model::new("MMPSSSP", &[ring, hosts].concat());
    // Two ports come with the same LID, and one that needs a second block of the tables.
    (model.nodes[1].ports[1].lid, model.nodes[2].ports[1].lid) = (100.into(), 100.into());
    model.run(AT_ONCE);
    model.plug([(6, 1), (5, 7)]);
    model.run(SWEEP_INTERVAL * 2);
    for (from, to) in [0, 1, 2, 6]
        .into_iter()
        .flat_map(|from| [0, 1, 2, 6].map(|to| (from, to)))
    {
        assert!(from == to || model.reaches(from, to), "{from} to {to}");
    }
    let masks = [3, 4, 5].map(|switch| model.nodes[switch].multicast);
    assert_eq!(
        masks,
        [
            1 << 1 | 1 << 2 | 1 << 4,
            1 << 2 | 1 << 18,
            1 << 4 | 1 << 7 | 1 << 20
        ]
    );

    model.nodes[0].manager = None;
    model.run(SWEEP_INTERVAL * 2);
    assert_eq!(model.masters(), [1]);
    assert!(model.reaches(2, 6) && model.nodes[2].ports[1].manager_lid == model.lid(1));
}

#[test]
fn whichever_request_goes_unanswered_nothing_more_is_written_until_a_whole_sweep_is() {
    let cables = [[(0, 1), (1, 1)], [(1, 2), (2, 2)], [(2, 3), (3, 1)]];
    let mut whole = Model::new("MSSP", &cables);
    whole.run(AT_ONCE);
    let (mut unwritten, mut sets_before) = (0, 0);
    for lost in 1..=whole.requests.0 {
        let mut model = Model::new("MSSP", &cables);
        model.lost = Some(lost);
        model.run(AT_ONCE);
        sets_before = model.sets();
        unwritten += usize::from(sets_before == 0);
        model.run(RESPONSE_TIME * ATTEMPTS.into() + FIRST_PAUSE / 2);
        let state = model.nodes[0].manager.as_ref().unwrap().state();
        assert!(
            matches!(state, ManagerState::Aside(Obstacle::NoAnswer { .. })),
            "{lost}: {state}"
        );
        assert_eq!(model.sets(), sets_before, "{lost}");
        model.run(SWEEP_INTERVAL);
        assert!(model.reaches(0, 3) && model.reaches(3, 0), "{lost}");
    }
    // The losses covered both halves of the sweep.
    assert!(unwritten > 2 * SWITCH_PORTS && sets_before == whole.sets() - 1);
}

#[test]
fn a_path_is_given_with_its_service_id_for_either_membership_or_none() {
    use crate::wire::sa::{Message, PathRecord, attribute, path_component, status::NO_RECORDS};
    const SERVICE_ID: u64 = 0b11;
    let mut model = Model::cabled("MP");
    model.run(AT_ONCE);
    let manager = model.nodes[0].manager.as_mut().unwrap();
    for pkey in [None, Some(0xffff), Some(0x7fff), Some(0x8001)] {
        let mut mad = Mad::default();
        mad.begin(
            class::SUBNET_ADMINISTRATION,
            method::GET,
            attribute::PATH_RECORD,
            77,
        );
        let query: &mut Message = mad.body_mut();
        let given = pkey.map_or(0, |_| path_component::PKEY);
        query.components = (SERVICE_ID | path_component::DESTINATION_GID | given).into();
        let record: &mut PathRecord = view_mut(&mut query.record);
        (record.service_id, record.destination_gid) = (4420.into(), gid(0).octets());
        record.selection.set_pkey(pkey.unwrap_or(0));
        let from = AddressVector::to_lid(PortNumber::One, Lid::new(2));
        manager.receive(model.now, &from, &mad);
        manager.transmit(model.now, &mut mad).unwrap();
        let path: &PathRecord = view(&mad.body::<Message>().record);
        assert_eq!(
            (mad.status(), path.service_id.get(), path.selection.pkey()),
            match pkey {
                Some(0x8001) => (NO_RECORDS, 4420, 0x8001),
                _ => (status::OK, 4420, 0xffff),
            }
        );
    }
}

#[test]
fn a_wrong_version_is_answered_only_if_the_method_expects_an_answer() {
    let mut model = Model::cabled("MP");
    model.run(AT_ONCE);
    let manager = model.nodes[0].manager.as_mut().unwrap();
    let from = AddressVector::to_lid(PortNumber::One, Lid::new(2));
    for (method, expects_answer) in [
        (method::GET, true),
        (method::GET_TABLE, true),
        (method::SEND, false),
        (method::TRAP, false),
        (method::TRAP_REPRESS, false),
    ] {
        let mut mad = Mad::default();
        mad.begin(crate::wire::class::SUBNET_ADMINISTRATION, method, 1, 77);
        mad.header.class_version += 1;
        manager.receive(model.now, &from, &mad);
        let answer = manager.transmit(model.now, &mut mad).map(|_| mad.status());
        assert_eq!(
            answer,
            expects_answer.then_some(crate::wire::status::BAD_VERSION)
        );
    }
}

#[test]
fn a_restarted_peer_gets_its_lid_back() {
    let mut model = Model::cabled("MP");
    model.nodes[1].ports[1].lid.set(9);
    model.run(AT_ONCE);
    model.nodes[1].ports[1].lid.set(0);
    model.nodes[0]
        .manager
        .as_mut()
        .unwrap()
        .set_link(model.now, Link::Down);
    model.plug([(0, 1), (1, 1)]);
    model.run(AT_ONCE);
    assert!(model.reaches(0, 1) && model.lid(1) == 9);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 64, ..Default::default() })]

    #[test]
    fn a_sweep_ends_whatever_the_fabric_answers(answers in prop::collection::vec((any::<[u8; 64]>(), any::<bool>()), 1..24)) {
        let mut manager = Manager::new(&mut Heap, 6, PortNumber::One, Random::new([1; 16])).unwrap();
        manager.set_link(Instant::ZERO, Link::Unmanaged);
        let mut mad = Mad::default();
        let ended = answers.iter().cycle().take(10_000).any(|&(data, is_switch)| {
            let Some(av) = manager.transmit(Instant::ZERO, &mut mad) else { return true };
            mad.respond(status::OK);
            mad.body_mut::<Smp>().data = data;
            if is_switch {
                view_mut::<NodeInfo, _>(&mut mad.body_mut::<Smp>().data).kind = NodeInfo::SWITCH;
            }
            manager.receive(Instant::ZERO, &av, &mad);
            false
        });
        prop_assert!(ended);
    }

    #[test]
    fn any_request_gets_at_most_its_own_answer(
        bytes in any::<[u8; 256]>(),
        class in prop::sample::select(&[0x01, 0x03, 0x04, 0x30, 0x81][..]),
        method in prop::sample::select(&[0x01, 0x02, 0x05, 0x12, 0x15, 0x81][..]),
        attribute in prop::sample::select(&[0x01, 0x20, 0x35, 0x38][..]),
    ) {
        let mut model = Model::cabled("MP");
        model.run(AT_ONCE);
        let manager = model.nodes[0].manager.as_mut().unwrap();
        let mut mad = Mad::default();
        mad.begin(class, method, attribute, 77);
        (mad.header.hop_count, mad.header.hop_pointer, mad.body) = (bytes[255] % 80, bytes[255] % 80, *view(&bytes));
        let from = AddressVector::to_lid(PortNumber::One, Lid::new(2));
        if dispatch(&from, &mut mad) == Disposition::Manager {
            manager.receive(model.now, &from, &mad);
        }
        if let Some(av) = manager.transmit(model.now, &mut mad) {
            prop_assert_eq!((av, mad.header.transaction.get()), (from, 77));
            prop_assert!(mad.is_response() || mad.header.method == method::TRAP_REPRESS);
        }
        prop_assert!(manager.transmit(model.now, &mut mad).is_none());
    }
}
