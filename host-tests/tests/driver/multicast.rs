//! Multicast groups, judged by who receives what is sent to them.

use std::collections::BTreeSet;

use bareverbs_mlx4::queue::{
    Destination, Global, Path, Qp, QpOptions, QueueSet, Request, SetOptions,
};
use bareverbs_mlx4::{Device, Error, Gid, Guid, Lid, Opcode, Pd, Profile, QKey, Qpn, ResourceKind};
use bareverbs_sim::{CardType, Fault, LinkLayer, SimCard, SimPlatform, Simulation, Status};
use proptest::prelude::*;

use crate::fixture::*;

const QKEY: QKey = QKey::new(0x1234);

fn group(number: u64) -> Gid {
    Gid::from_parts(0xff12_401b_ffff_0000, Guid::new(number))
}

/// Datagram queue pairs on one active port, which hear what that port itself sends.
struct Listeners<'a> {
    sim: &'a Simulation,
    set: QueueSet<SimPlatform>,
    qps: Vec<Qp>,
    sender: Qp,
    pd: Pd,
    device: Device<SimPlatform>,
    card: SimCard,
}

impl<'a> Listeners<'a> {
    fn new(sim: &'a Simulation, count: u32, groups_collide: bool) -> Self {
        let card = card_with(sim, CardType::ConnectX3, |model| {
            model.unknowns.groups_collide = groups_collide
        });
        let profile = Profile::minimal()
            .queue_pairs(count + 1)
            .multicast_attachments(30);
        let Running { card, mut device } = Running::new(card, &profile);
        sim.connect(&card, sim.add_tap(LinkLayer::InfiniBand));
        open(&mut device, PORT);
        activate(sim, &mut device, PORT, LIDS[0]);
        let options = QpOptions::datagram(PORT, QKEY)
            .send_depth(4)
            .receive_depth(4);
        let pd = device.create_pd().unwrap();
        let pending = device
            .create_queue_set(&SetOptions::for_qps(count + 1, &options))
            .unwrap();
        let mut set = device.wait(pending).unwrap();
        let mut create = |_| {
            let pending = device.create_qp(&mut set, &pd, &options).unwrap();
            let qp = device.wait(pending).unwrap();
            set.receive(qp, 0, device.allocate(64).unwrap()).unwrap();
            qp
        };
        let (qps, sender) = ((0..count).map(&mut create).collect(), create(0));
        Self {
            sim,
            set,
            qps,
            sender,
            pd,
            device,
            card,
        }
    }

    fn set_member(&mut self, qp: usize, number: u64, member: bool) -> Result<(), Error> {
        let (qpn, group) = (self.qps[qp].number(), group(number));
        let pending = match member {
            true => self.device.attach_multicast(qpn, group)?,
            false => self.device.detach_multicast(qpn, group)?,
        };
        self.device.wait(pending)
    }

    /// Sends to a group, and returns which queue pairs received it.
    fn members(&mut self, number: u64) -> BTreeSet<usize> {
        let global = Global::new(0, self.device.port(PORT).unwrap().gid, group(number));
        let path = Path::infiniband(PORT, Lid::FIRST_MULTICAST).global(global);
        let destination = Destination::new(&self.pd, &path, Qpn::MULTICAST, QKEY);
        let request = Request::send(self.device.allocate(8).unwrap()).to(&destination);
        self.set.post(self.sender, request).unwrap();
        settle(self.sim, &mut self.device);
        let mut heard = BTreeSet::new();
        while let Some(completion) = self.set.poll() {
            assert_eq!(completion.status(), Ok(()));
            if let Some(index) = self.qps.iter().position(|&qp| Some(qp) == completion.qp()) {
                assert!(heard.insert(index));
                self.set
                    .receive(self.qps[index], 0, self.device.allocate(64).unwrap())
                    .unwrap();
            }
        }
        heard
    }

    fn attachments(&self) -> u32 {
        self.device.usage(ResourceKind::MulticastAttachment).used
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 12,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn exactly_the_attached_queue_pairs_receive_whether_or_not_groups_collide(
        groups_collide: bool,
        steps in prop::collection::vec((0..2usize, 0..5u64, any::<bool>()), 30),
    ) {
        let sim = Simulation::new(1);
        let mut listeners = Listeners::new(&sim, 2, groups_collide);
        let mut expected = vec![BTreeSet::new(); 5];
        for (qp, number, member) in steps {
            let members = &mut expected[number as usize];
            let outcome = match member || members.remove(&qp) {
                true => Ok(()),
                false => Err(Error::NotAttached(listeners.qps[qp].number())),
            };
            members.extend(member.then_some(qp));
            prop_assert_eq!(listeners.set_member(qp, number, member), outcome);
            for (number, members) in (0..).zip(&expected) {
                prop_assert_eq!(&listeners.members(number), members);
            }
        }
    }
}

#[test]
fn a_destroyed_queue_pair_leaves_its_groups_and_its_number_goes_stale() {
    let sim = Simulation::new(2);
    let mut listeners = Listeners::new(&sim, 2, true);
    for (qp, number) in [(0, 1), (0, 2), (1, 2), (1, 3)] {
        listeners.set_member(qp, number, true).unwrap();
    }
    drop(listeners.device.destroy_qp(listeners.qps[0]).unwrap());
    settle(&sim, &mut listeners.device);
    while listeners.set.poll().is_some() {}
    settle(&sim, &mut listeners.device);
    assert_eq!(listeners.attachments(), 2);
    assert_eq!(
        [1, 2, 3].map(|number| listeners.members(number).len()),
        [0, 1, 1]
    );
    assert_eq!(listeners.set_member(0, 1, true), Err(Error::Stale));
}

#[test]
fn a_full_group_and_a_full_table_are_different_errors() {
    let sim = Simulation::new(3);
    let mut listeners = Listeners::new(&sim, 25, false);
    (0..24).for_each(|qp| listeners.set_member(qp, 1, true).unwrap());
    assert_eq!(
        listeners.set_member(24, 1, true).unwrap_err().to_string(),
        "too many members of one group: 25 asked for, the limit is 24"
    );
    assert_eq!(listeners.members(1).len(), 24);
    (2..8).for_each(|number| listeners.set_member(0, number, true).unwrap());
    assert_eq!(
        listeners.set_member(0, 8, true).unwrap_err().to_string(),
        "out of multicast attachments: 1 needed, 0 of 30 free"
    );
    let unicast = listeners
        .device
        .attach_multicast(listeners.sender.number(), Gid::UNSPECIFIED);
    assert!(matches!(unicast, Err(Error::Invalid(_))));
}

#[test]
fn an_attachment_that_fails_at_any_command_changes_nothing() {
    for after in 0..3 {
        let sim = Simulation::new(4);
        let mut listeners = Listeners::new(&sim, 1, true);
        listeners.set_member(0, 1, true).unwrap();
        let status = Status::INTERNAL_ERROR;
        let fault = Fault::CommandFails {
            opcode: None,
            after,
            status,
        };
        listeners.card.with(|card| card.inject(fault));
        assert!(matches!(
            listeners.set_member(0, 2, true),
            Err(Error::Command {
                command: Opcode::MgidHash | Opcode::WriteMcg,
                ..
            })
        ));
        assert_eq!(listeners.attachments(), 1);
        assert_eq!([1, 2].map(|number| listeners.members(number).len()), [1, 0]);
        listeners.set_member(0, 2, true).unwrap();
        assert_eq!([1, 2].map(|number| listeners.members(number).len()), [1, 1]);
    }
}

#[test]
fn the_traffic_counters_count_what_is_sent_to_a_group() {
    let sim = Simulation::new(5);
    let mut listeners = Listeners::new(&sim, 1, false);
    (0..3).for_each(|number| drop(listeners.members(number)));
    let pending = listeners.device.port_traffic(PORT).unwrap();
    let traffic = listeners.device.wait(pending).unwrap();
    // LRH, GRH, BTH, DETH, the payload and the ICRC.
    let packet = 8 + 40 + 12 + 8 + 8 + 4;
    assert_eq!((traffic.sent_packets, traffic.sent_bytes), (3, 3 * packet));
    assert_eq!((traffic.received_packets, traffic.received_bytes), (0, 0));
}
