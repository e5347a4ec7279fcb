//! RoCE against Linux's mlx4 drivers on a second card, and against Soft-RoCE, whose transport
//! shares nothing with the simulator's.

use anyhow::{Result, ensure};

use super::ip_peer::{LINUX, Pair, install};
use crate::{Card, Guest, Lab, Sim};

const VLAN: u16 = 7;
pub(super) const LOAD_SOFT_ROCE: &str = "modprobe -a virtio_net rdma_rxe rdma_ucm";

pub(super) fn run(lab: &Lab) -> Result<()> {
    lab.run_parts(&[
        ("v1", |lab| against_mlx4(lab, Card::Cx3, 1)),
        ("v2", |lab| against_mlx4(lab, Card::Cx3pro, 2)),
        ("soft", |lab| against_soft_roce(lab, false)),
        ("lossy", |lab| against_soft_roce(lab, true)),
    ])
}

/// Our guest and one for Linux, on two cabled Ethernet cards.
pub(super) fn beside_mlx4_en(lab: &Lab, card: Card, link: &str) -> Result<(Sim, [Guest; 2])> {
    let sim = lab.sim(card).args([link]).start()?;
    let guests = lab.guests(&sim, ["ours", "linux"])?;
    expect_mlx4_en(&guests[1]);
    Ok((sim, guests))
}

/// mlx4_en reports these at the level of a warning on any card.
pub(super) const MLX4_EN_WARNINGS: [&str; 3] = ["TX rings", "RX rings", "Initializing port"];

pub(super) fn expect_mlx4_en(guest: &Guest) {
    for text in MLX4_EN_WARNINGS {
        guest.expect_warning(text);
    }
}

/// Our guest on a RoCE v2 card, cabled to the virtio NIC of one for Linux.
pub(super) fn beside_virtio(lab: &Lab, loss: f64) -> Result<(Sim, [Guest; 2])> {
    let socket = lab.unique_name("netdev") + ".sock";
    let options = [
        "--link=roce2".into(),
        format!("--netdev={socket}"),
        format!("--loss={loss}"),
    ];
    let sim = lab.sim(Card::Cx3pro).cards(1).args(options).start()?;
    let ours = lab.guest("ours").card(sim.card(0)).boot()?;
    let backend = format!("stream,id=cable,server=off,addr.type=unix,addr.path={socket}");
    let nic = [
        "-netdev",
        &backend,
        "-device",
        "virtio-net-pci,netdev=cable,romfile=",
    ];
    let linux = lab.guest("linux").args(nic).boot()?;
    Ok((sim, [ours, linux]))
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
    let (sim, guests) = beside_mlx4_en(lab, card, &link)?;
    let linux = &guests[1];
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

    let count = |filter| sim.capture().count(&["infiniband", filter]);
    let by_version = [count("!udp")?, count("udp")?];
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
    let (sim, guests) = beside_virtio(lab, if lossy { 0.01 } else { 0.0 })?;
    let set_up = format!(
        "{LOAD_SOFT_ROCE}; {}; rdma link add rxe0 type rxe netdev eth0",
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
