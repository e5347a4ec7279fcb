//! By IP over InfiniBand, with opensm started late and restarted, and with only our manager.

use anyhow::{Result, ensure};

use super::ip_peer::{LINUX, Pair, Peer, install};
use super::linux::expect_text;
use crate::{Card, Lab};

pub(super) fn run(lab: &Lab) -> Result<()> {
    install(lab)?;
    let sim = lab.sim(Card::Cx3).start()?;
    let guests = lab.guests(&sim, ["ours", "linux"])?;
    let pair = Pair::new(lab, &sim, &guests, 2, "load_mlx4")?;
    pair.linux.expect_ports_to_leave();
    with_our_manager(&pair)?;
    rping_before_opensm(&pair)?;
    with_opensm(&pair)?;
    lab.shut_down()
}

fn with_our_manager(pair: &Pair<'_>) -> Result<()> {
    pair.lab.step("only our subnet manager");
    let peer = pair.start_peer("--subnet-manager")?;
    let [v4, v6] = LINUX;
    pair.linux.run(format!(
        "wait_active; ipoib_up {v4}/24; ip address add {v6}/64 dev ib0 nodad"
    ))?;
    every_program(&peer)?;
    expect_text(&pair.linux.run("sminfo")?, "SMINFO_MASTER")?;

    pair.lab.step("our manager stands down for opensm");
    let follows_opensm = "follows() { test $(port sm_lid) = $(port lid); }; until_true follows";
    pair.linux
        .run(format!("start_opensm; {follows_opensm}; wait_active"))?;
    peer.ping()?;
    peer.both_ways("ucmatose", 0)?;
    expect_text(&pair.linux.run("sminfo -D 0,1")?, "SMINFO_STANDBY")?;
    pair.linux.run("stop_opensm")?;
    peer.quit()?;
    pair.rping("", 0)
}

/// `bareverbs ping` starts the card once as server and once as client, and opensm follows each time.
fn rping_before_opensm(pair: &Pair<'_>) -> Result<()> {
    pair.lab.step("opensm starts after `bareverbs ping`");
    for role in [Pair::rping_to_us, Pair::rping_from_us] {
        let latecomer = pair.linux.spawn("wait_state INIT; start_opensm")?;
        role(pair, "--no-subnet-manager", 0)?;
        latecomer.finish()?;
        pair.linux.run("wait_state DOWN; stop_opensm")?;
    }
    Ok(())
}

fn with_opensm(pair: &Pair<'_>) -> Result<()> {
    pair.lab.step("opensm starts late");
    let peer = pair.start_peer("")?;
    pair.linux
        .run("wait_state INIT; start_opensm; wait_active")?;
    every_program(&peer)?;
    diagnostics(pair)?;

    pair.lab
        .step("opensm restarts, and gives every port another LID");
    let before = our_lid(pair)?;
    let renumber = "start_opensm --reassign_lids --lmc 2";
    pair.linux.run(format!("old=$(port lid); stop_opensm; {renumber}; moved() {{ test $(port lid) != $old; }}; until_true moved; wait_active"))?;
    peer.ping()?;
    ensure!(our_lid(pair)? != before, "our LID is still {before}");
    peer.both_ways("ucmatose", 1)?;
    peer.both_ways("udaddy", 0)?;
    peer.quit()?;
    (0..2).try_for_each(|version| pair.rping("--no-subnet-manager", version))
}

fn every_program(peer: &Peer<'_>) -> Result<()> {
    peer.ping()?;
    peer.both_ways("ucmatose", 0)?;
    peer.both_ways("udaddy", 1)?;
    peer.multicast()
}

fn our_lid(pair: &Pair<'_>) -> Result<String> {
    let line = pair.linux.run("smpquery -D portinfo 0,1 | grep '^Lid:'")?;
    Ok(line
        .trim()
        .trim_start_matches(|letter: char| !letter.is_ascii_digit())
        .to_owned())
}

fn diagnostics(pair: &Pair<'_>) -> Result<()> {
    pair.lab
        .step("iblinkinfo, ibnetdiscover, smpquery and perfquery");
    let lid = our_lid(pair)?;
    let guid = pair.linux.run(format!(
        "smpquery nodeinfo {lid} | sed -n 's/^Guid:.*0x0*//p'"
    ))?;
    ensure!(!guid.trim().is_empty(), "smpquery gave no GUID");
    expect_text(&pair.linux.run("ibnetdiscover")?, guid.trim())?;
    let links = pair.linux.run("iblinkinfo")?;
    ensure!(
        links.matches("Active/").count() == 2,
        "both ends should be active:\n{links}"
    );
    expect_text(&pair.linux.run(format!("smpquery pkeys {lid}"))?, "0xffff")?;
    let counters = pair
        .linux
        .run(format!("perfquery {lid} 1 | grep '^PortRcvPkts:'"))?;
    ensure!(
        !counters.trim().ends_with(".0"),
        "our port has counted nothing: {counters}"
    );
    Ok(())
}
