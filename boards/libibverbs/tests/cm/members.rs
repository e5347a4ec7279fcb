//! Members of the fabric that are not like this one: nodes, other cards, and the dead.

use std::env;
use std::ptr::null_mut;
use std::time::Duration;

use bareverbs::{Address, Config, IpAddress, Node, Options, PortNumber, PortSpace};
use bareverbs_sim::{Member, MemberOptions, SimPlatform};

use crate::support::*;

const TIMEOUT: Duration = Duration::from_secs(60);
const TCP: u16 = PortSpace::Tcp as u16;
const LOOPBACKS: [&str; 2] = ["127.0.0.1:7000", "[::1]:7001"];

fn start_node(member: &Member) -> Node<SimPlatform> {
    let mut node = Node::start(member.platform(), &Config::for_connections(4)).unwrap();
    node.wait_active(TIMEOUT).unwrap();
    for address in [
        IpAddress::new(member.ipv4().into(), Member::IPV4_PREFIX),
        IpAddress::new(member.ipv6().into(), Member::IPV6_PREFIX),
    ] {
        node.add_address(address.unique()).unwrap();
    }
    let is_ready = |node: &mut Node<_>| Ok(node.ip_ready(PortNumber::One)?.then_some(()));
    node.wait_for(TIMEOUT, "the addresses", is_ready).unwrap();
    node
}

#[test]
fn the_hosts_addresses_lead_to_a_node_and_from_one() {
    fn node() {
        let member = Member::join(&MemberOptions::from_env().unwrap()).unwrap();
        let (mut node, _claim) = (start_node(&member), member.claim_port(TCP, 7002).unwrap());
        let listener = node.listen("[::]:7002".parse().unwrap()).unwrap();
        post("the node listens");
        wait_for("the program listens");
        let program = member.find_port(TCP, 7000).unwrap().unwrap();
        for loopback in LOOPBACKS.map(|it| it.parse::<std::net::SocketAddr>().unwrap()) {
            let ip = program.ip_like(loopback.ip());
            let request = node.wait_request(listener, TIMEOUT).unwrap();
            assert_eq!(request.peer_ip().unwrap().ip(), ip);
            node.reject(&request, b"heard").unwrap();

            let connection = node.open(&Options::new()).unwrap();
            let address = Address::ip((ip, loopback.port()).into());
            node.connect(&connection, address, b"").unwrap();
            node.wait_connected(&connection, TIMEOUT).unwrap_err();
        }
        post("the node is done");
    }
    unsafe fn program() {
        const REJECTED_BY_PROGRAM: i32 = 28;
        unsafe {
            let listeners = LOOPBACKS.map(|address| (address, listener(RDMA_PS_TCP, address).0));
            post("the program listens");
            wait_for("the node listens");
            for (address, requests) in listeners {
                let host = address.rsplit_once(':').unwrap().0;
                let (channel, id) = routed(RDMA_PS_TCP, &format!("{host}:7002"));
                Inbox::of(id);
                ok(rdma_connect(id, null_mut()));
                let (_, data) = expect(channel, RDMA_CM_EVENT_REJECTED, REJECTED_BY_PROGRAM);
                assert!(data.starts_with(b"heard"));

                let (request, _) = expect(requests, RDMA_CM_EVENT_CONNECT_REQUEST, 0);
                assert_eq!(ends(request.id)[0].to_string(), address);
                ok(rdma_reject(request.id, null_mut(), 0));
            }
            wait_for("the node is done");
        }
    }
    run(&["ib", "roce2"], &[node, program]);
}

#[test]
fn roce_v2_to_a_card_without_it_is_refused_before_anything_is_sent() {
    unsafe fn old() {
        unsafe {
            env::set_var("BAREVERBS_LINK", "roce1");
            listener(RDMA_PS_TCP, "0.0.0.0:7000");
            post("listening");
            wait_for("refused");
        }
    }
    unsafe fn new() {
        unsafe {
            let channel = rdma_create_event_channel();
            let id = new_id(channel, RDMA_PS_TCP);
            wait_for("listening");
            ok(rdma_resolve_addr(id, null_mut(), at(LOOPBACKS[0]), 2000));
            expect(channel, RDMA_CM_EVENT_ADDR_ERROR, -ENETUNREACH);

            let witness = Member::join(&MemberOptions::from_env().unwrap()).unwrap();
            let old = witness.find_port(TCP, 7000).unwrap().unwrap();
            let mut attr = ibv_ah_attr::default();
            (attr.is_global, attr.port_num) = (1, 1);
            attr.grh.dgid.raw = old.ipv4().to_ipv6_mapped().octets();
            // The IPv4 address is there for v1, and then for v2.
            let is_refused = [2, 3].map(|index| {
                attr.grh.sgid_index = index;
                ibv_create_ah((*id).pd, &mut attr).is_null()
            });
            assert_eq!(is_refused, [false, true]);
            post("refused");
        }
    }
    run(&["roce2"], &[old, new]);
}

#[test]
fn a_forked_child_keeps_neither_the_ports_nor_the_peers_of_its_dead_parent() {
    unsafe fn parent() {
        unsafe {
            let (channel, _) = listener(RDMA_PS_TCP, "0.0.0.0:7000");
            post("listening");
            let id = expect(channel, RDMA_CM_EVENT_CONNECT_REQUEST, 0).0.id;
            Inbox::of(id);
            ok(rdma_accept(id, null_mut()));
            expect(channel, RDMA_CM_EVENT_ESTABLISHED, 0);
            if libc::fork() == 0 {
                wait_for("taken");
                post("the child still lives");
            }
            // As under `kill -9`, nothing is tidied.
            libc::_exit(0);
        }
    }
    unsafe fn heir() {
        unsafe {
            wait_for("listening");
            let (channel, id) = routed(RDMA_PS_TCP, LOOPBACKS[0]);
            Inbox::of(id);
            ok(rdma_connect(id, null_mut()));
            expect(channel, RDMA_CM_EVENT_ESTABLISHED, 0);
            expect(channel, RDMA_CM_EVENT_DISCONNECTED, 0);
            listener(RDMA_PS_TCP, "0.0.0.0:7000");
            post("taken");
            wait_for("the child still lives");
        }
    }
    run(&["ib"], &[parent, heir]);
}
