//! RoCE v2 on a lossless network with jumbo frames, and through a router.

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::scenarios::ip_peer::{LINUX, Pair};
use crate::scenarios::roce::{LOAD_SOFT_ROCE, beside_mlx4_en, beside_virtio};
use crate::{Capture, Card, Lab, Sim, hex};

const MTU: u32 = 9000;
const VLAN: &str = "7";
const DSCP: &str = "26";
const PRIORITY: u8 = 3;

pub(super) fn lossless(lab: &Lab) -> Result<()> {
    let class = format!("--dscp {DSCP} --priority {PRIORITY} --pfc {PRIORITY}");
    let options = format!("--mtu {MTU} --vlan {VLAN} {class}");
    lab.step(format!("against mlx4_en and mlx4_ib, with {options}"));
    let (sim, guests) = beside_mlx4_en(lab, Card::Cx3pro, "--link=roce2")?;
    let set_up = format!(
        "load_mlx4; modprobe -a mlx4_en 8021q; until_true test -e /sys/class/net/eth0
         ip link set eth0 mtu {MTU} up
         ip link add link eth0 name tagged type vlan id {VLAN}
         ip address add {}/24 dev tagged; ip link set tagged up",
        LINUX[0]
    );
    let pair = Pair::new(lab, &sim, &guests, 2, &set_up)?;
    let as_server = sim.record(|| pair.rping_to_us(&options, 0))?;
    let as_client = sim.record(|| pair.rping_from_us(&options, 0))?;
    ensure!(
        enables_pfc(&sim)?,
        "no SET_PORT of ours turns PFC on for priority {PRIORITY} alone"
    );
    lab.shut_down()?;

    let priority = PRIORITY.to_string();
    let class = [
        ("vlan.id", VLAN),
        ("vlan.priority", &priority),
        ("ip.dsfield.dscp", DSCP),
    ];
    as_server.expect(&[Capture::OUTWARD, Capture::RELIABLE], &class)?;
    for way in [Capture::OUTWARD, Capture::INWARD] {
        // Linux takes them from our request.
        as_client.expect(&[way, Capture::RELIABLE], &class)?;
        for capture in [&as_server, &as_client] {
            // A middle packet is as long as the path allows, which is at most 4,096 bytes.
            let middle = "infiniband.bth.opcode in {0x07, 0x0e}";
            capture.expect(&[way, middle], &[("udp.length", "4120")])?;
        }
    }
    Ok(())
}

/// Whether card 0 was given what `mlx4_SET_PORT_general` makes of PFC on our priority.
fn enables_pfc(sim: &Sim) -> Result<bool> {
    const DIGITS: std::ops::Range<usize> = 2 * 8..2 * 14;
    let expected = hex::encode(&[0, 1 << PRIORITY, 0, 0, 0, 1 << PRIORITY]);
    let trace = sim.commands_of(0)?;
    let commands = trace.lines().map(serde_json::from_str::<Value>);
    Ok(commands.collect::<Result<Vec<_>, _>>()?.iter().any(|it| {
        let general = it["name"] == "SET_PORT" && it["modifier"] == 1 && it["input_modifier"] == 1;
        let flow_control = it["mailbox"].as_str().and_then(|it| it.get(DIGITS));
        general && flow_control == Some(&expected)
    }))
}

const GATEWAYS: [&str; 2] = ["10.0.0.254", "fd00::fe"];
/// As with VRRP, the gateway's MAC address is not the one that the router forwards from.
const GATEWAY_MAC: &str = "00:00:5e:00:01:01";
const FAR: [&str; 2] = ["10.1.0.2", "fd01::2"];

/// The router is a network namespace that has the cable, and Soft-RoCE is on a veth behind it.
fn router_set_up() -> String {
    let ([gateway4, gateway6], [far4, far6]) = (GATEWAYS, FAR);
    format!(
        "{LOAD_SOFT_ROCE}; modprobe -a veth macvlan
         ip netns add router; ip link set eth0 netns router
         ip link add far type veth peer name near netns router
         ip netns exec router sysctl -w net.ipv4.ip_forward=1 net.ipv4.conf.all.arp_ignore=1 \\
             net.ipv6.conf.all.forwarding=1
         echo 'link add gateway link eth0 address {GATEWAY_MAC} type macvlan
               address add 10.0.0.253/24 dev eth0
               address add fd00::fd/64 dev eth0 nodad
               address add {gateway4}/24 dev gateway metric 2000
               address add {gateway6}/64 dev gateway metric 2000 nodad
               address add 10.1.0.1/24 dev near
               address add fd01::1/64 dev near nodad
               link set eth0 up
               link set gateway up
               link set near up' | ip -netns router -batch -
         link_up far {far4}/24; ip address add {far6}/64 dev far nodad
         ip route add default via 10.1.0.1; ip route add default via fd01::1
         rdma link add rxe0 type rxe netdev far"
    )
}

pub(super) fn router(lab: &Lab) -> Result<()> {
    lab.step("against Soft-RoCE, behind a Linux router");
    let (sim, guests) = beside_virtio(lab, 0.0)?;
    let mut pair = Pair::new(lab, &sim, &guests, 1, &router_set_up())?;
    pair.linux_addresses = FAR;
    for (version, gateway) in GATEWAYS.iter().enumerate() {
        pair.rping(&format!("--gateway {gateway}"), version)?;
    }
    lab.shut_down()?;

    let capture = sim.capture();
    let other_source = format!("eth.src != {GATEWAY_MAC}");
    for (ip, far) in ["ip", "ipv6"].into_iter().zip(FAR) {
        let route = [("eth.dst", GATEWAY_MAC), (&format!("{ip}.dst"), far)];
        capture.expect(&[Capture::OUTWARD, Capture::RELIABLE, ip], &route)?;
        ensure!(
            capture.count(&[Capture::INWARD, Capture::RELIABLE, ip, &other_source])? > 0,
            "the router forwards from the gateway's MAC address, which proves nothing"
        );
    }
    Ok(())
}
