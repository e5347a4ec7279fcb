//! `bareverbs perf` against perftest by IP, with each as the server, under each subnet manager.

use anyhow::{Result, ensure};

use super::linux::{IP, exchange, expect_text};
use crate::{Card, Guest, Lab, Sim};

const ITERATIONS: u64 = 20;
/// Linux's program, ours, the size of a message, and whether the client and the server send it.
const TESTS: [(&str, &str, u64, [u64; 2]); 3] = [
    ("ib_write_bw", "write-bw", 65536, [1, 0]),
    ("ib_read_bw", "read-bw", 65536, [0, 1]),
    ("ib_send_lat", "send-lat", 2, [1, 1]),
];

/// How the subnet is managed. Each run starts our card anew, so the link comes and goes with it.
struct Management {
    /// For `bareverbs perf`.
    option: &'static str,
    /// What Linux does before it starts perftest, which refuses a port that is not active.
    before: String,
    /// And once the link is down again.
    after: &'static str,
}

pub(super) fn run(lab: &Lab) -> Result<()> {
    let sim = lab.sim(Card::Cx3).start()?;
    let guests = lab.guests(&sim, ["ours", "linux"])?;
    let [ours, linux] = &guests;
    let binding = ours.spawn("bind_vfio")?;
    linux.run("load_mlx4")?;
    binding.finish()?;
    linux.expect_ports_to_leave();
    let [our_ip, linux_ip] = IP;
    let reach = format!("wait_active; ipoib_up {linux_ip}/24; until_true ping -c 1 -W 1 {our_ip}");

    lab.step("only our subnet manager");
    let only_ours = Management {
        option: "",
        before: reach.clone(),
        after: "true",
    };
    every_test(lab, &sim, &guests, &only_ours)?;

    lab.step("opensm starts late and restarts, while our program waits for its peer");
    let late_and_restarted = Management {
        option: "--no-subnet-manager",
        before: format!(
            "is_master() {{ sminfo | grep SMINFO_MASTER > /dev/null; }}
             wait_state INIT; start_opensm; {reach}
             stop_opensm; start_opensm; until_true is_master; {reach}"
        ),
        after: "stop_opensm",
    };
    every_test(lab, &sim, &guests, &late_and_restarted)?;

    lab.step("opensm runs throughout");
    linux.run("start_opensm")?;
    let opensm = Management {
        option: "--no-subnet-manager",
        before: reach,
        after: "true",
    };
    every_test(lab, &sim, &guests, &opensm)?;
    lab.shut_down()
}

fn every_test(lab: &Lab, sim: &Sim, guests: &[Guest; 2], management: &Management) -> Result<()> {
    let ([ours, linux], [our_ip, linux_ip]) = (guests, IP);
    let Management {
        option,
        before,
        after,
    } = management;
    let link_down = format!("wait_state DOWN; {after}");
    for (program, name, size, senders) in TESTS {
        let options = format!("-s {size} -n {ITERATIONS}");
        let perf = format!("bareverbs perf {name} {options} {option} --ip {our_ip}/24");
        let perftest = format!("{program} -R -F {options}");
        let [from_client, from_server] = senders.map(|sends| sends * size * ITERATIONS);

        lab.step(format!("{perftest} as the client"));
        let [our_report, their_report] = exchange(
            sim,
            || ours.spawn(format!("{perf} --listen")),
            || linux.spawn(format!("{before}; {perftest} {our_ip}")),
            [from_server, from_client],
        )?;
        check(&our_report, &their_report, size)?;
        linux.run(link_down.clone())?;

        // Our client tries again until there is a listener.
        lab.step(format!("{perftest} as the server"));
        let [their_report, our_report] = exchange(
            sim,
            || linux.spawn(format!("{before}; {perftest}")),
            || ours.spawn(format!("{perf} {linux_ip}")),
            [from_client, from_server],
        )?;
        check(&our_report, &their_report, size)?;
        linux.run(link_down.clone())?;
    }
    Ok(())
}

/// A server shows the figures that its client sent, so both must have the right ones.
fn check(ours: &str, theirs: &str, size: u64) -> Result<()> {
    expect_text(ours, &format!("{ITERATIONS} messages of {size} bytes"))?;
    let row = [size, ITERATIONS].map(|number| number.to_string());
    let has_row = theirs.lines().any(|line| {
        line.split_whitespace()
            .take(2)
            .eq(row.iter().map(String::as_str))
    });
    ensure!(has_row, "perftest shows no result:\n{theirs}");
    Ok(())
}
