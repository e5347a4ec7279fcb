//! `bareverbs perf` against perftest by IP, with each as the server.

use anyhow::{Result, ensure};

use super::linux::{IP, exchange, expect_text};
use crate::{Card, Lab};

const ITERATIONS: u64 = 100;
/// Linux's program, ours, the size of a message, and whether the client and the server send it.
const TESTS: [(&str, &str, u64, [u64; 2]); 4] = [
    ("ib_write_bw", "write-bw", 65536, [1, 0]),
    ("ib_write_bw", "write-bw", 8, [1, 0]),
    ("ib_read_bw", "read-bw", 65536, [0, 1]),
    ("ib_send_lat", "send-lat", 2, [1, 1]),
];

pub(super) fn run(lab: &Lab) -> Result<()> {
    let sim = lab.sim(Card::Cx3).start()?;
    let [ours, linux] = &lab.guests(&sim, ["ours", "linux"])?;
    let binding = ours.spawn("bind_vfio")?;
    linux.run("load_mlx4; start_opensm")?;
    binding.finish()?;
    let [our_ip, linux_ip] = IP;
    let link_up = format!("wait_active; ipoib_up {linux_ip}/24");
    let link_down = "until_true grep -q DOWN /sys/class/infiniband/mlx4_0/ports/1/state";
    for (program, name, size, senders) in TESTS {
        let options = format!("-s {size} -n {ITERATIONS}");
        let perf = format!(
            "bareverbs perf {name} {options} --timeout 120s --no-subnet-manager --ip {our_ip}/24"
        );
        let perftest = format!("{program} -R -F {options}");
        let [from_client, from_server] = senders.map(|sends| sends * size * ITERATIONS);

        lab.step(format!("{perftest} as the client"));
        let [our_report, their_report] = exchange(
            &sim,
            || ours.spawn(format!("{perf} --listen")),
            || {
                linux.spawn(format!(
                    "{link_up}; until_true ping -c 1 -W 1 {our_ip}; {perftest} {our_ip}"
                ))
            },
            [from_server, from_client],
        )?;
        check(&our_report, &their_report, size)?;
        linux.run(link_down)?;

        lab.step(format!("{perftest} as the server"));
        // It refuses to start before our card has brought the link up.
        let [their_report, our_report] = exchange(
            &sim,
            || linux.spawn(format!("{link_up}; {perftest}")),
            || ours.spawn(format!("{perf} {linux_ip}")),
            [from_client, from_server],
        )?;
        check(&our_report, &their_report, size)?;
        linux.run(link_down)?;
    }
    lab.shut_down()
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
