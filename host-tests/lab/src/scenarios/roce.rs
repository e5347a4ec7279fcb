//! RoCE against Linux's mlx4 drivers on a second card, and against Soft-RoCE, whose transport
//! shares nothing with the simulator's.

use std::process::Command;

use anyhow::{Result, bail, ensure};

use super::ip_peer::{LINUX, Pair, install};
use crate::{Card, Lab, output_of};

const VLAN: u16 = 7;

pub(super) fn run(lab: &Lab) -> Result<()> {
    const PARTS: [&str; 4] = ["v1", "v2", "soft", "lossy"];
    let chosen: Vec<_> = lab.arguments().iter().map(String::as_str).collect();
    for &part in if chosen.is_empty() {
        &PARTS[..]
    } else {
        &chosen
    } {
        match part {
            "v1" => against_mlx4(lab, Card::Cx3, 1)?,
            "v2" => against_mlx4(lab, Card::Cx3pro, 2)?,
            "soft" => against_soft_roce(lab, false)?,
            "lossy" => against_soft_roce(lab, true)?,
            _ => bail!("`roce` has the parts {PARTS:?}"),
        }
    }
    Ok(())
}

fn addresses_up(interface: &str) -> String {
    let [v4, v6] = LINUX;
    format!("link_up {interface} {v4}/24; ip address add {v6}/64 dev {interface} nodad")
}

fn against_mlx4(lab: &Lab, card: Card, version: u8) -> Result<()> {
    lab.step(format!(
        "RoCE v{version}, against mlx4_en and mlx4_ib on a {card}"
    ));
    let link = format!("--link=roce{version}");
    install(lab)?;
    let sim = lab.sim(card).args([&link]).start()?;
    let guests = lab.guests(&sim, ["ours", "linux"])?;
    let linux = &guests[1];
    // mlx4_en reports these at the level of a warning on any card.
    ["TX rings", "RX rings", "Initializing port"]
        .into_iter()
        .for_each(|text| linux.expect_warning(text));
    let pair = Pair::new(
        lab,
        &sim,
        &guests,
        2,
        "load_mlx4; modprobe -a mlx4_en 8021q",
    )?;

    let peer = pair.start_peer("")?;
    linux.run(addresses_up("eth0"))?;
    peer.ping()?;
    peer.both_ways("ucmatose", 1)?;
    peer.both_ways("udaddy", 0)?;
    peer.multicast()?;
    peer.tcp_echo()?;
    peer.quit()?;
    pair.rping(&link, 0)?;

    lab.step(format!("in VLAN {VLAN}"));
    let tagged = format!(
        "ip address flush dev eth0 scope global; ip link add link eth0 name tagged type vlan id {VLAN}"
    );
    let peer = pair.start_peer(&format!("--vlan {VLAN}"))?;
    linux.run(format!("{tagged}; {}", addresses_up("tagged")))?;
    peer.ping()?;
    peer.both_ways("ucmatose", 0)?;
    peer.tcp_echo()?;
    peer.quit()?;
    lab.shut_down()?;

    let packets = |filter| {
        output_of(
            Command::new("tshark")
                .args(["-Y", filter, "-r"])
                .arg(sim.pcap()),
        )
    };
    let by_version = [
        packets("infiniband && !udp")?,
        packets("infiniband && udp")?,
    ]
    .map(|list| list.lines().count());
    let only_this = by_version.map(|count| count > 0) == [version == 1, version == 2];
    ensure!(
        only_this,
        "tshark counts {by_version:?} packets of RoCE v1 and v2"
    );
    Ok(())
}

fn against_soft_roce(lab: &Lab, lossy: bool) -> Result<()> {
    lab.step(if lossy {
        "against Soft-RoCE, with 1% loss"
    } else {
        "against Soft-RoCE"
    });
    let socket = lab.unique_name("netdev") + ".sock";
    let options = [
        "--link=roce2".into(),
        format!("--netdev={socket}"),
        format!("--loss={}", if lossy { 0.01 } else { 0.0 }),
    ];
    let sim = lab.sim(Card::Cx3pro).cards(1).args(options).start()?;
    let ours = lab.guest("ours").card(sim.card(0)).boot()?;
    let backend = format!("stream,id=cable,server=off,addr.type=unix,addr.path={socket}");
    let linux = lab
        .guest("linux")
        .args([
            "-netdev",
            &backend,
            "-device",
            "virtio-net-pci,netdev=cable,romfile=",
        ])
        .boot()?;
    let guests = [ours, linux];
    let set_up = format!(
        "modprobe -a virtio_net rdma_rxe rdma_ucm; {}; rdma link add rxe0 type rxe netdev eth0",
        addresses_up("eth0")
    );
    let pair = Pair::new(lab, &sim, &guests, 1, &set_up)?;
    (0..2).try_for_each(|version| pair.rping("--link=roce2", version))?;
    if lossy {
        let lost = sim.counters()?.lost();
        ensure!(lost > 0, "the cable lost nothing");
    }
    lab.shut_down()
}
