//! Ethernet ports: link, steering of frames, and the tables that RoCE uses.

use std::net::IpAddr;

use bareverbs_mlx4::queue::{
    Ethernet, Global, Path, Qp, QpOptions, QueueSet, Request, Route, SetOptions,
};
use bareverbs_mlx4::{
    Device, Error, FIRST_VLAN_INDEX, Feature, Gid, LinkLayer, MAX_GIDS, MacAddress, Mtu, Pending,
    PortNumber, PortState, Profile, RoceVersion,
};
use bareverbs_sim::{self as sim, Cable, CardType, SimPlatform, Simulation};

use crate::fixture::*;

fn ethernet_card(sim: &Simulation, card_type: CardType, profile: &Profile) -> Running {
    let card = card_with(sim, card_type, |model| {
        model.links = [sim::LinkLayer::Ethernet; 2]
    });
    Running::new(card, profile)
}

/// An open port with one queue pair.
struct Station {
    set: QueueSet<SimPlatform>,
    qp: Qp,
    mac: MacAddress,
    device: Device<SimPlatform>,
}

impl Station {
    fn pair(sim: &Simulation, card_type: CardType, options: &QpOptions) -> ([Self; 2], Cable) {
        let mut ends = [(); 2].map(|()| ethernet_card(sim, card_type, &Profile::minimal()));
        let cable = sim.connect(&ends[0].card, &ends[1].card);
        ends.iter_mut().for_each(|end| open(&mut end.device, PORT));
        let stations = ends.map(|Running { mut device, .. }| {
            await_state(sim, &mut device, PORT, PortState::Active);
            let pd = device.create_pd().unwrap();
            let pending = device
                .create_queue_set(&SetOptions::for_qps(1, options))
                .unwrap();
            let mut set = device.wait(pending).unwrap();
            let pending = device.create_qp(&mut set, &pd, options).unwrap();
            let qp = device.wait(pending).unwrap();
            for _ in 0..8 {
                set.receive(qp, 0, device.allocate(2048).unwrap()).unwrap();
            }
            let mac = device.port(PORT).unwrap().mac;
            Self {
                set,
                qp,
                mac,
                device,
            }
        });
        (stations, cable)
    }

    fn run(&mut self, start: impl FnOnce(&mut Device<SimPlatform>) -> Result<Pending<()>, Error>) {
        let pending = start(&mut self.device).unwrap();
        self.device.wait(pending).unwrap();
    }

    /// The lengths of what has arrived.
    fn received(&mut self, sim: &Simulation) -> Vec<usize> {
        settle(sim, &mut self.device);
        let completions = std::iter::from_fn(|| self.set.poll());
        let completions = completions.inspect(|completion| assert_eq!(completion.status(), Ok(())));
        completions
            .filter(|completion| completion.is_receive())
            .map(|completion| completion.len())
            .collect()
    }
}

#[test]
fn an_ethernet_port_follows_its_cable_and_needs_no_manager() {
    for card_type in CardType::ALL {
        let sim = Simulation::new(1);
        let ([mut a, _b], cable) = Station::pair(&sim, card_type, &QpOptions::reliable());
        let port = *a.device.port(PORT).unwrap();
        assert_eq!(
            (port.link_layer, port.mtu),
            (LinkLayer::Ethernet, Mtu::Bytes1024)
        );
        assert_eq!(
            port.gid,
            Gid::from_parts(Gid::DEFAULT_PREFIX, port.mac.to_guid())
        );
        assert!(port.rate_mbps >= 10_000);
        cable.unplug();
        await_state(&sim, &mut a.device, PORT, PortState::NoLink);
        cable.plug_in();
        await_state(&sim, &mut a.device, PORT, PortState::Active);
    }
}

#[test]
fn the_roce_mtu_follows_the_ethernet_mtu() {
    let sim = Simulation::new(2);
    for (frame, mtu) in [
        (1119, Mtu::Bytes512),
        (1120, Mtu::Bytes1024),
        (9000, Mtu::Bytes4096),
    ] {
        let running = ethernet_card(
            &sim,
            CardType::ConnectX3,
            &Profile::minimal().ethernet_mtu(frame),
        );
        assert_eq!(running.device.port(PORT).unwrap().mtu, mtu);
    }
    let Running { card, .. } = ethernet_card(&sim, CardType::ConnectX3, &Profile::minimal());
    let start = |frame| Device::open(card.platform(), &Profile::minimal().ethernet_mtu(frame));
    assert!(matches!(start(u16::MAX), Err(Error::Limit { .. })));
    assert!(matches!(start(300), Err(Error::Invalid(_))));
}

#[test]
fn one_card_can_have_a_port_of_each_kind() {
    let sim = Simulation::new(3);
    let card = card_with(&sim, CardType::ConnectX3, |model| {
        model.dual_port = true;
        model.links = [sim::LinkLayer::InfiniBand, sim::LinkLayer::Ethernet];
    });
    let mut running = Running::new(card, &Profile::minimal());
    let layers = PortNumber::ALL.map(|port| {
        open(&mut running.device, port);
        running.device.port(port).unwrap().link_layer
    });
    assert_eq!(layers, [LinkLayer::InfiniBand, LinkLayer::Ethernet]);
    running.finish();
}

#[test]
fn frames_for_attached_addresses_reach_the_queue_pair() {
    let group = MacAddress::new([0x33, 0x33, 0, 0, 0, 1]);
    let stranger = MacAddress::new([2, 0, 0, 0, 0, 9]);
    for card_type in CardType::ALL {
        let sim = Simulation::new(4);
        let ([mut a, mut b], _) = Station::pair(&sim, card_type, &QpOptions::ethernet(PORT));
        let (qpn, own) = (b.qp.number(), b.mac);
        let mut arrives = |b: &mut Station, to: MacAddress| {
            let mut frame = a.device.allocate(1514).unwrap();
            frame[..14]
                .copy_from_slice(&[&to.octets()[..], &a.mac.octets(), &[0x88, 0xb5]].concat());
            a.set.post(a.qp, Request::frame(frame)).unwrap();
            b.received(&sim) == [1514]
        };
        for mac in [own, MacAddress::BROADCAST, group] {
            b.run(|device| device.attach_mac(PORT, qpn, mac));
            assert!(arrives(&mut b, mac), "{card_type:?}: {mac}");
        }
        assert!(!arrives(&mut b, stranger), "{card_type:?}");
        b.run(|device| device.detach_mac(PORT, qpn, group));
        let steers = b.device.capabilities().has(Feature::AddressSteering);
        assert_eq!(arrives(&mut b, group), !steers);
    }
}

#[test]
fn roce_carries_a_message_by_each_version_address_family_and_vlan() {
    const VLAN: u16 = 1234;
    let cases = [
        (CardType::ConnectX2, RoceVersion::V1, "10.0.0."),
        (CardType::ConnectX3, RoceVersion::V1, "fd00::"),
        (CardType::ConnectX3Pro, RoceVersion::V1, "10.0.0."),
        (CardType::ConnectX3Pro, RoceVersion::V2, "10.0.0."),
        (CardType::ConnectX3Pro, RoceVersion::V2, "fd00::"),
    ];
    for ((card_type, version, network), tagged) in cases
        .into_iter()
        .flat_map(|case| [(case, false), (case, true)])
    {
        let sim = Simulation::new(5);
        let (mut ends, _) = Station::pair(&sim, card_type, &QpOptions::reliable());
        let gid =
            |host: usize| Gid::from(format!("{network}{}", host + 1).parse::<IpAddr>().unwrap());
        let mac = |host: usize| MacAddress::new([2, 0, 0, 0, 0, host as u8]);
        let qpns = ends.each_ref().map(|end| end.qp.number());
        for (host, end) in ends.iter_mut().enumerate() {
            let (peer, qp, own) = (1 - host, end.qp, end.mac);
            end.run(|device| {
                device.set_gids(
                    PORT,
                    &[(Gid::UNSPECIFIED, RoceVersion::V1), (gid(host), version)],
                )
            });
            end.run(|device| device.set_macs(PORT, &[own, mac(host)]));
            end.run(|device| device.set_vlans(PORT, &[7, VLAN]));
            let mut ethernet = Ethernet::new(1, mac(host), mac(peer), version);
            if tagged {
                ethernet = ethernet.vlan(FIRST_VLAN_INDEX + 1, VLAN);
            }
            let path = Path::ethernet(PORT, Global::new(1, gid(host), gid(peer)), ethernet);
            end.run(|device| device.connect_qp(qp, &Route::new(path, qpns[peer], Mtu::Bytes1024)));
        }
        let [a, b] = &mut ends;
        a.set
            .post(a.qp, Request::send(a.device.allocate(2000).unwrap()))
            .unwrap();
        assert_eq!(
            b.received(&sim),
            [2000],
            "{card_type:?} {version:?} {network} {tagged}"
        );
    }
}

#[test]
fn tables_that_the_card_cannot_hold_are_refused_before_anything_is_sent() {
    let sim = Simulation::new(6);
    let Running { card, mut device } =
        ethernet_card(&sim, CardType::ConnectX3, &Profile::minimal());
    let gid = device.port(PORT).unwrap().gid;
    let commands = commands_during(&card, || {
        let v2 = device
            .set_gids(PORT, &[(gid, RoceVersion::V2)])
            .unwrap_err();
        assert_eq!(v2.to_string(), "this card does not support RoCE v2");
        let many = device.set_gids(PORT, &[(gid, RoceVersion::V1); MAX_GIDS + 1]);
        assert!(matches!(many, Err(Error::Limit { limit: 16, .. })));
        assert!(matches!(
            device.set_vlans(PORT, &[4096]),
            Err(Error::Invalid(_))
        ));
        settle(&sim, &mut device);
    });
    assert_eq!(commands.len(), 0);
}
