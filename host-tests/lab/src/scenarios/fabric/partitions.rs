//! Tenant partitions and a QoS policy, both from opensm.

use std::fs;

use anyhow::Result;

use crate::scenarios::ip_peer::{LINUX, Pair};
use crate::{Capture, Card, Lab};

const LEVEL: &str = "5";
/// `rping`'s port, 7174, in the TCP port space.
const SERVICE_ID: &str = "0x0000000001061c06";
/// Each tenant, and the P_Key that our packets carry in it: as a full member, then a limited one.
const TENANTS: [(u16, u16); 2] = [(0x8001, 0x8001), (0x8002, 0x0002)];

/// opensm runs on the second port of Linux's card, so the first is an ordinary limited member.
const SET_UP: &str = r#"load_mlx4
    guid() { sed 's/^.\{20\}/0x/; s/://g' /sys/class/infiniband/mlx4_0/ports/$1/gids/0; }
    echo "Default=0x7fff, ipoib: ALL=limited, SELF=full;
          full=0x0001, ipoib: ALL=full;
          limited=0x0002, ipoib: ALL=limited, $(guid 1)=full;" > partitions.conf
    start_opensm --guid $(guid 2) --Pconfig /lab/partitions.conf --qos --qos_policy_file /lab/qos.conf
    wait_active
    until_true grep -q 0x7fff /sys/class/infiniband/mlx4_0/ports/1/pkeys/0
    modprobe ib_ipoib recv_queue_size=64 send_queue_size=64
    ip link set ib0 up"#;

pub(super) fn run(lab: &Lab) -> Result<()> {
    let rules = format!("default : 0\nany, service-id {SERVICE_ID} : {LEVEL}");
    let policy = format!("qos-ulps\n{rules}\nend-qos-ulps\n");
    fs::write(lab.share().join("qos.conf"), policy)?;
    let options = ["--switch", "--ports=2", "--pcap-card=0"];
    let sim = lab.sim(Card::Cx3).args(options).start()?;
    let guests = lab.guests(&sim, ["ours", "linux"])?;
    let pair = Pair::new(lab, &sim, &guests, 2, SET_UP)?;
    pair.linux.expect_ports_to_leave();

    let mut captures = Vec::new();
    for (tenant, ours) in TENANTS {
        lab.step(format!("in partition {tenant:#x}, with key {ours:#06x}"));
        let child = format!("ib0.{tenant:x}");
        pair.linux.run(format!(
            "ip link add link ib0 name {child} type ipoib pkey {tenant:#x}; link_up {child} {}/24",
            LINUX[0]
        ))?;
        captures.push(sim.record(|| pair.rping(&format!("--pkey {tenant:#x}"), 0))?);
        pair.linux.run(format!("ip link delete {child}"))?;
    }
    lab.shut_down()?;

    for (capture, (tenant, ours)) in captures.iter().zip(TENANTS) {
        for (way, key) in [(Capture::OUTWARD, ours), (Capture::INWARD, tenant)] {
            let key = key.to_string();
            let header = [
                ("infiniband.bth.p_key", &key[..]),
                ("infiniband.lrh.sl", LEVEL),
            ];
            capture.expect(&[way, Capture::RELIABLE], &header)?;
        }
    }
    // The level is the service's, and not the partition's.
    let ipoib = [Capture::OUTWARD, "arp || icmp"];
    sim.capture()
        .expect(&ipoib, &[("infiniband.lrh.sl", "0")])?;
    lab.step(format!("each ran in its partition, on level {LEVEL}"));
    Ok(())
}
