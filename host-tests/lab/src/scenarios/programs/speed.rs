//! perftest between two processes on the shared fabric, beside Soft-RoCE in the same guest.

use anyhow::{Context, Result, ensure};

use crate::scenarios::linux::serve;
use crate::scenarios::roce::LOAD_SOFT_ROCE;
use crate::{Build, Guest, Lab};

const RUNS: usize = 7;
const ADDRESS: &str = "10.0.0.1";
/// Each one's name, and what goes before a program. On InfiniBand ours has the same MTU of 4,096.
const STACKS: [(&str, &str); 2] = [("Soft-RoCE", ""), ("bareverbs", "bareverbs run --")];
/// The command, its unit, and the column of its result.
const BANDWIDTH: (&str, &str, usize) = ("ib_write_bw -s 65536 -n 1000", "MiB/s", 3);
const LATENCY: (&str, &str, usize) = ("ib_send_lat -s 2 -n 300", "µs", 4);

pub(in crate::scenarios) fn speed(lab: &Lab) -> Result<()> {
    // The command only starts the program.
    lab.install_verbs(Build::Quick)?;
    lab.install_release_library()?;
    let guest = lab
        .guest("both")
        .memory_mib(1024)
        .args(["-smp", "2"])
        .boot()?;
    guest.expect_warning("wire speed is unknown");
    guest.run(format!(
        "{LOAD_SOFT_ROCE} dummy; ip link set lo up; ip link add wire mtu 4200 type dummy
         ip address add {ADDRESS}/24 dev wire; ip link set wire up
         rdma link add rxe0 type rxe netdev wire"
    ))?;
    let [theirs, ours] = compare(lab, &guest, BANDWIDTH)?;
    compare(lab, &guest, LATENCY)?;
    ensure!(ours >= theirs, "our bandwidth is below Soft-RoCE's");
    Ok(())
}

/// The median of each stack. They take turns, so that both meet the same load on the host.
fn compare(
    lab: &Lab,
    guest: &Guest,
    (command, unit, column): (&str, &str, usize),
) -> Result<[f64; 2]> {
    let mut results = [[0.0; RUNS]; 2];
    for run in 0..RUNS {
        for (results, (_, prefix)) in results.iter_mut().zip(STACKS) {
            let command = format!("{prefix} {command} -F -m 4096");
            let server = serve(guest, &command, "tcp_listening 18515")?;
            let output = guest
                .spawn(format!("{command} {ADDRESS}"))?
                .finish_beside(&server)?;
            server.finish()?;
            let mut rows = output
                .lines()
                .skip_while(|line| !line.contains("#bytes"))
                .skip(1);
            let figure = rows.find_map(|row| row.split_whitespace().nth(column)?.parse().ok());
            results[run] = figure.with_context(|| format!("no result in:\n{output}"))?;
        }
    }
    for (results, (name, _)) in results.iter_mut().zip(STACKS) {
        results.sort_by(f64::total_cmp);
        lab.step(format!("{command}, {name}: {results:.1?} {unit}"));
    }
    Ok(results.map(|sorted| sorted[RUNS / 2]))
}
