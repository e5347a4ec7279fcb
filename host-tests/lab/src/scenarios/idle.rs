//! `idle`: keep-alive checks leave a live Linux peer untouched, and find a dead one.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::ip_peer::{LINUX, OURS, Pair, install};
use super::roce::{LOAD_SOFT_ROCE, beside_virtio};
use crate::{Capture, Card, Guest, Lab, Sim};

/// The default of `Options::keep_alive`.
const KEEP_ALIVE: Duration = Duration::from_secs(30);
const IDLE: Duration = Duration::from_secs(35);
const LEAST_CHECKS: usize = 3;
const PORT: u16 = 7471;

pub(super) fn run(lab: &Lab) -> Result<()> {
    install(lab)?;
    lab.install_c("host-tests/lab/guest/idle_peer.c")?;
    lab.run_parts(&[("mlx4", mlx4), ("soft", soft)])
}

fn mlx4(lab: &Lab) -> Result<()> {
    lab.step("against mlx4_ib, through a switch, so that our link outlives the peer");
    let options = ["--switch", "--pcap-card=0"];
    let sim = lab.sim(Card::Cx3).args(options).start()?;
    let guests = lab.guests(&sim, ["ours", "linux"])?;
    let set_up = format!(
        "load_mlx4; start_opensm; wait_active; ipoib_up {}/24",
        LINUX[0]
    );
    idle_then_dead(lab, &sim, &guests, &set_up)
}

fn soft(lab: &Lab) -> Result<()> {
    lab.step("against Soft-RoCE");
    let (sim, guests) = beside_virtio(lab, 0.0)?;
    let set_up = format!(
        "{LOAD_SOFT_ROCE}; link_up eth0 {}/24; rdma link add rxe0 type rxe netdev eth0",
        LINUX[0]
    );
    idle_then_dead(lab, &sim, &guests, &set_up)
}

/// With one connection that Linux accepts and one that it makes.
fn idle_then_dead(lab: &Lab, sim: &Sim, guests: &[Guest; 2], set_up: &str) -> Result<()> {
    let pair = Pair::new(lab, sim, guests, 1, set_up)?;
    let wake = lab.unique_name("wake");
    let start = |role, address| {
        let command = format!("idle_peer {role} ip {address} {PORT} {wake}");
        pair.linux.spawn(command)
    };
    let server = start("listen", LINUX[0])?;
    let ours = pair.start_peer("")?;
    ours.ping_each(&OURS[..1])?;
    server.wait_for("listening")?;
    ours.begin(&format!("idle {}", LINUX[0]))?;
    ours.reach("ready")?;
    let theirs = [server, start("connect", OURS[0])?];
    let both_print = |text| {
        theirs
            .iter()
            .try_for_each(|job| job.wait_for(text).map(drop))
    };
    both_print("connected")?;
    ours.reach("connected")?;

    lab.step(format!("two connections are idle for {IDLE:?}"));
    let idle = sim.record(|| lab.pause(IDLE))?;
    fs::write(lab.share().join(&wake), "")?;
    both_print("echoed")?;
    ours.reach("echoed")?;

    lab.step("both still carry data, and now Linux loses power");
    pair.linux.cut_power();
    let died = Instant::now();
    ours.reach("done")?;
    let noticed = died.elapsed();
    lab.step(format!("both ended within {noticed:.1?}"));
    ensure!(noticed <= KEEP_ALIVE, "that is over {KEEP_ALIVE:?}");
    ours.quit()?;
    lab.shut_down()?;
    count_checks(lab, &idle)
}

fn count_checks(lab: &Lab, idle: &Capture) -> Result<()> {
    const OPCODE: &str = "infiniband.bth.opcode";
    const EMPTY_WRITE: [(&str, &str); 2] = [(OPCODE, "10"), ("infiniband.reth.dmalen", "0")];
    const ACK: [(&str, &str); 2] = [(OPCODE, "17"), ("infiniband.aeth.syndrome.opcode", "0")];
    let [sent, answered] = [Capture::OUTWARD, Capture::INWARD].map(|way| [way, Capture::RELIABLE]);
    idle.expect(&sent, &EMPTY_WRITE)?;
    idle.expect(&answered, &ACK)?;

    // By the PSNs that were acknowledged, so that neither a repeat nor a lost check counts.
    let answers = idle.fields(&answered, &["infiniband.bth.destqp", "infiniband.bth.psn"])?;
    let mut by_qp = BTreeMap::<_, BTreeSet<_>>::new();
    for (qp, psn) in answers.iter().filter_map(|line| line.split_once(' ')) {
        by_qp.entry(qp).or_default().insert(psn);
    }
    let checks: Vec<_> = by_qp.values().map(BTreeSet::len).collect();
    lab.step(format!("Linux acknowledged {checks:?} checks while idle"));
    ensure!(
        checks.len() == 2 && checks.iter().all(|&count| count >= LEAST_CHECKS),
        "each connection should have had {LEAST_CHECKS}"
    );
    Ok(())
}
