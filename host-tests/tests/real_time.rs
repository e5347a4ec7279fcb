//! Nodes on simulated cards that work by themselves: in one simulation, and as members of a fabric.
#![cfg(target_os = "linux")]

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use bareverbs::{Address, Config, IpAddress, Node, Options, PortNumber};
use bareverbs_sim::{CardType, LinkLayer, Member, MemberOptions, Peer, SimPlatform, Simulation};

const TIMEOUT: Duration = Duration::from_secs(60);
const PORT: u16 = 7471;
const TCP: u16 = 0x106;

/// Far more than the sockets between two members hold.
fn message() -> Vec<u8> {
    b"no power of two".repeat(200_000)
}

fn send(mut node: Node<SimPlatform>, server: Address) {
    let mut connection = node.open(&Options::new()).unwrap();
    node.connect(&connection, server, b"").unwrap();
    node.wait_connected(&connection, TIMEOUT).unwrap();
    let buffer = node.device_mut().adopt(message()).unwrap();
    connection.send(buffer).unwrap();
    connection.wait(&mut node, TIMEOUT).unwrap();
    node.shutdown().unwrap();
}

fn receive(mut node: Node<SimPlatform>, address: Address, listening: impl FnOnce()) {
    let listener = node.listen(address).unwrap();
    listening();
    let request = node.wait_request(listener, TIMEOUT).unwrap();
    let mut connection = node.open(&Options::new()).unwrap();
    let buffer = node.device_mut().adopt(vec![0; message().len()]).unwrap();
    connection.receive(buffer).unwrap();
    node.accept(&request, &connection, b"").unwrap();
    let received = connection.wait(&mut node, TIMEOUT).unwrap();
    assert!(received.buffer().unwrap()[..] == message());
    node.wait_closed(&connection, TIMEOUT).unwrap();
}

fn start(platform: SimPlatform, config: Config) -> Node<SimPlatform> {
    let mut node = Node::start(platform, &config).unwrap();
    node.wait_active(TIMEOUT).unwrap();
    node
}

#[test]
fn cabled_cards_work_with_nobody_moving_the_clock() {
    let sim = Simulation::real_time(1);
    let [a, b] = [(); 2].map(|()| sim.add_card(CardType::ConnectX3));
    sim.connect(&a, &b);
    let address = Address::gid(b.gid(1).into(), PORT);
    thread::scope(|scope| {
        scope.spawn(|| send(start(a.platform(), Config::minimal()), address));
        let node = Node::start(b.platform(), &Config::minimal().subnet_manager(true));
        receive(node.unwrap(), address, || {});
    });
}

fn options(fabric: &Path, link: LinkLayer) -> MemberOptions {
    let mut options = MemberOptions::default();
    (options.fabric, options.card, options.link) =
        (Some(fabric.into()), CardType::ConnectX3Pro, link);
    options
}

fn start_with_ip(member: &Member) -> Node<SimPlatform> {
    let mut node = start(member.platform(), Config::for_connections(2));
    let address = format!("{}/{}", member.ipv4(), Member::IPV4_PREFIX);
    node.add_address(address.parse::<IpAddress>().unwrap())
        .unwrap();
    let is_ready = |node: &mut Node<_>| Ok(node.ip_ready(PortNumber::One)?.then_some(()));
    node.wait_for(TIMEOUT, "the address", is_ready).unwrap();
    node
}

/// Returns the client, which has sent [`message`] to the server.
fn copy_between_members(client: &MemberOptions, server: &MemberOptions) -> Member {
    let [client, server] = [client, server].map(|options| Member::join(options).unwrap());
    let (address, ready) = (Address::ip((server.ipv4(), PORT).into()), Barrier::new(2));
    thread::scope(|scope| {
        scope.spawn(|| {
            let node = start_with_ip(&client);
            ready.wait();
            send(node, address);
        });
        receive(start_with_ip(&server), address, || _ = ready.wait());
    });
    for member in [&client, &server] {
        assert_eq!(member.card().with(|card| card.violations().to_vec()), []);
    }
    client
}

#[test]
fn members_lose_nothing_on_infiniband_in_a_folder_with_a_long_name() {
    let folder = tempfile::tempdir().unwrap();
    let options = options(&folder.path().join("f".repeat(200)), LinkLayer::InfiniBand);
    let client = copy_between_members(&options, &options);
    assert_eq!(client.card().counters().retransmissions, 0);
}

#[test]
fn a_lossy_member_loses_what_comes_to_it_too() {
    let folder = tempfile::tempdir().unwrap();
    let client = options(folder.path(), LinkLayer::Ethernet);
    let mut server = client.clone();
    server.loss = 0.005;
    assert_ne!(
        copy_between_members(&client, &server)
            .card()
            .counters()
            .retransmissions,
        0
    );
}

#[test]
fn a_port_has_one_holder_on_the_whole_fabric() {
    let folder = tempfile::tempdir().unwrap();
    let join = |name| Member::join(&options(&folder.path().join(name), LinkLayer::InfiniBand));
    let [first, second, stranger] = ["a", "a", "b"].map(|name| join(name).unwrap());
    assert_ne!(first.address(), second.address());

    let claim = first.claim_port(TCP, PORT).unwrap();
    for member in [&first, &second] {
        assert_eq!(
            member.claim_port(TCP, PORT).unwrap_err().kind(),
            ErrorKind::AddrInUse
        );
        assert_eq!(member.find_port(TCP, PORT).unwrap(), Some(first.address()));
        assert_eq!(member.find_port(TCP, PORT + 1).unwrap(), None);
        assert_eq!(member.find_port(TCP + 1, PORT).unwrap(), None);
    }
    assert_eq!(stranger.find_port(TCP, PORT).unwrap(), None);
    drop(claim);
    assert_eq!(second.find_port(TCP, PORT).unwrap(), None);

    let any = second.claim_port(TCP, 0).unwrap();
    assert_eq!(
        first.find_port(TCP, any.port()).unwrap(),
        Some(second.address())
    );
}

#[test]
fn a_member_is_known_by_its_gid_until_it_goes_and_the_next_has_other_addresses() {
    for link in [LinkLayer::InfiniBand, LinkLayer::Ethernet] {
        let folder = tempfile::tempdir().unwrap();
        let join = || Member::join(&options(folder.path(), link)).unwrap();
        let (watcher, watched) = (join(), join());
        let peer = Peer::from_ip(watched.gid().into()).unwrap();
        assert_eq!(peer, watched.address());
        assert!(watcher.is_alive(peer).unwrap() && watched.is_alive(peer).unwrap());
        drop(watched);
        assert!(!join().is_alive(peer).unwrap());
    }
}
