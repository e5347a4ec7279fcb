//! opensm and infiniband-diags referee the simulated InfiniBand switch.

use anyhow::{Result, ensure};

use super::linux::{IP, exchange, expect_text, in_both, serve, start_subnet};
use crate::{Card, Lab};

const PINGS: u64 = 10;
const PING_BYTES: u64 = 8192;

pub(super) fn run(lab: &Lab) -> Result<()> {
    let sim = lab.sim(Card::Cx3).args(["--switch"]).start()?;
    let guests = lab.guests(&sim, ["manager", "peer"])?;
    in_both(&guests, |_| "load_mlx4".into())?;
    let [manager, peer] = &guests;

    lab.step("opensm routes the subnet, and IPoIB joins its broadcast group");
    start_subnet(&guests)?;
    let topology = peer.run("ibnetdiscover")?;
    expect_text(&topology, "bareverbs simulated switch")?;
    let cards = topology.lines().filter(|line| line.starts_with("Ca"));
    ensure!(cards.count() == 2, "expected two cards in:\n{topology}");

    lab.step("ARP crosses by multicast, then rping by unicast");
    let rping = format!("rping -V -C {PINGS} -S {PING_BYTES} -a {}", IP[0]);
    peer.run(format!("until_true ping -c 1 -W 1 {}", IP[0]))?;
    exchange(
        &sim,
        || serve(manager, &format!("{rping} -s"), "cm_listening"),
        || peer.spawn(format!("{rping} -c")),
        [PINGS * PING_BYTES; 2],
    )?;
    Ok(())
}
