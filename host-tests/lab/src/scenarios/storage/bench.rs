//! `storage-bench [nvmet|tgtd|lio]`: what one read costs us, beside Linux's own initiators.

use std::fs;

use anyhow::{Context, Result, ensure};

use super::targets::{CHAP, Choice, INITIATOR, Link, Server, Target, refuse_the_rest};
use super::{install_workload, serve_files};
use crate::scenarios::linux::IP;
use crate::{Build, Counters, Guest, Lab, SimBuilder};

/// As in `lab-disk`.
const SIZES: [u64; 2] = [4 << 10, 1 << 20];
const READS: u64 = 16;
/// For each size. A copy of 1 MiB takes at least 32,768, with the widest loads and stores there are.
const MOST_INSTRUCTIONS: [u64; 2] = [7_500, 12_000];
const SEND_DOORBELLS: [&str; 2] = ["doorbells", "blueflame_bursts"];
const DOORBELLS: [&str; 4] = [
    "doorbells",
    "blueflame_bursts",
    "cq_doorbells",
    "eq_doorbells",
];

/// How far the counters rose while one initiator read at each size.
struct Traffic(Vec<Counters>);

pub(in crate::scenarios) fn run(lab: &Lab) -> Result<()> {
    let words = &mut lab.arguments().to_vec();
    let targets = Target::take(words);
    refuse_the_rest(words)?;
    install_workload(lab, Build::Release)?;
    let server = Server::boot(lab, Link::Ib, SimBuilder::with_real_link_time, |it| it)?;
    let client = lab.guest("client").card(server.sim.card(1));
    // Linux's driver then maps nothing page by page, and VFIO works as ever.
    let client = client.kernel_options("iommu=pt").boot()?;
    // A target's greeting to each new session.
    client.expect_warning("Power-on or device reset occurred");
    // Linux's disk driver asks for a page that LIO lacks.
    server
        .guest
        .expect_warning("MODE SENSE: unimplemented page");
    // Stopping opensm interrupts a system call.
    server.guest.expect_warning("ERR 5404");
    serve_files(&server, &targets)?;

    lab.step("Linux");
    client.run(format!(
        "load_mlx4; wait_active; ipoib_up {}/24; modprobe -a nvme-rdma ib_iser sd_mod
         echo InitiatorName={INITIATOR} > /etc/iscsi/initiatorname.iscsi
         mkdir -p /run/lock; iscsid",
        IP[1]
    ))?;
    let theirs = targets
        .iter()
        .map(|&it| record(&server, &client, &linux_reads(it)));
    let theirs: Vec<_> = theirs.collect::<Result<_>>()?;
    client.run("rmmod ib_ipoib; unload_mlx4; bind_vfio")?;

    lab.step("this stack");
    let mut faults = Vec::new();
    let mut table = format!(
        "\n{:50}{:>8}{:>8}\n",
        "per read, one at a time", "Linux", "ours"
    );
    for (target, (theirs, _)) in targets.iter().zip(theirs) {
        let (name, url) = (target.name(), target.url());
        let (ours, log) = record(
            &server,
            &client,
            &format!("lab-disk traffic $(cards) {url}"),
        )?;
        let (polling, _) = record(&server, &client, &count_instructions(&name, &url))?;
        let growths = log.lines().filter_map(|it| it.strip_prefix("growth="));
        let growths: Vec<u64> = growths.map(str::parse).collect::<Result<_, _>>()?;
        ensure!(growths.len() == SIZES.len(), "no memory figures in:\n{log}");

        for (index, size) in SIZES.into_iter().enumerate() {
            let mut row = |what: &str, theirs: Option<u64>, count: u64, limit: Option<u64>| {
                let what = format!("{name}, {} KiB: {what}", size >> 10);
                let shown = theirs.map_or(String::new(), |it| it.to_string());
                table += &format!("{what:50}{shown:>8}{count:>8}\n");
                faults.extend(limit.is_some_and(|it| count > it).then_some(what));
            };
            let instructions = instructions(lab, &name, index)?;
            row(
                "instructions",
                None,
                instructions,
                Some(MOST_INSTRUCTIONS[index]),
            );
            for (what, ours, cards, counters, is_limit) in [
                (
                    "doorbells, polling",
                    &polling,
                    &[1][..],
                    &DOORBELLS[..],
                    true,
                ),
                ("doorbells, sleeping", &ours, &[1], &DOORBELLS, false),
                ("of which to send", &ours, &[1], &SEND_DOORBELLS, false),
                (
                    "packets, both ways",
                    &ours,
                    &[0, 1],
                    &["packets_sent"],
                    true,
                ),
            ] {
                let [theirs, count] = [&theirs, ours].map(|it| it.per_read(index, cards, counters));
                let theirs = theirs?;
                row(what, Some(theirs), count?, is_limit.then_some(theirs));
            }
            let during = &ours.0[index];
            let moved = during.get(0, "payload_bytes_sent")?;
            ensure!(moved >= READS * size, "{name} sent only {moved} bytes");
            let commands = ours.per_read(index, &[1], &["commands"])?;
            row("firmware commands", None, commands, Some(0));
            let growth = growths[index] + during.get(1, "host_bytes_mapped")?;
            row("bytes that memory grew by, in all", None, growth, Some(0));
        }
    }
    print!("{table}");
    ensure!(faults.is_empty(), "over the limit: {}", faults.join("; "));
    Ok(())
}

impl Traffic {
    /// To the nearest, since keep-alives and the subnet manager add a little now and then.
    fn per_read(&self, size: usize, cards: &[usize], counters: &[&str]) -> Result<u64> {
        let each = cards
            .iter()
            .flat_map(|&card| counters.iter().map(move |it| (card, it)));
        let total: u64 = each
            .map(|(card, it)| self.0[size].get(card, it))
            .sum::<Result<_>>()?;
        Ok((total + READS / 2) / READS)
    }
}

/// Runs a script whose steps are its opening and then each size, and also returns its output.
fn record(server: &Server, client: &Guest, script: &str) -> Result<(Traffic, String)> {
    server.guest.run("ip neighbour flush all")?;
    let mut before = server.sim.counters()?;
    let job = client.spawn(script)?;
    let mut steps = 0;
    let traffic = job.each_step(|_| {
        let during = server.sim.counters()?.since(&before);
        // opensm rests while the reads run, so that its sweeps are not counted.
        steps += 1;
        let signal = if steps <= SIZES.len() { "STOP" } else { "CONT" };
        server.guest.run(format!("pkill -{signal} -x opensm"))?;
        before = server.sim.counters()?;
        Ok(during)
    })?;
    let traffic: Vec<_> = traffic.into_iter().skip(1).map(|(_, it)| it).collect();
    ensure!(traffic.len() == SIZES.len(), "{job} left out a step");
    Ok((Traffic(traffic), job.output()))
}

fn linux_reads(target: Target) -> String {
    let ([user, secret], name) = (CHAP, target.qualified_name());
    let portal = target.portal().replace("iser://", "");
    let node = format!("iscsiadm -m node -T {name}");
    let (connect, device, disconnect) = match target {
        Target::Nvmet => (
            format!("nvme connect -t rdma -a {} -n {name} -Q 32 -k 120", IP[0]),
            "/dev/nvme0n1",
            format!("nvme disconnect -n {name}"),
        ),
        Target::Tgtd | Target::Lio => (
            format!(
                "{node} -o new -I iser -p {portal}
                 {node} -o update -n node.session.auth.authmethod -v CHAP \
                     -n node.session.auth.username -v {user} -n node.session.auth.password -v {secret} \
                     -n 'node.conn[0].timeo.noop_out_interval' -v 0
                 {node} --login"
            ),
            "/dev/sda",
            format!("{node} --logout"),
        ),
    };
    let [small, large] = SIZES;
    format!(
        "{connect}; until_true dd if={device} of=/dev/null count=1 status=none; step_done opening
         for size in {small} {large}; do
             for read in $(seq {READS}); do dd if={device} of=/dev/null iflag=direct bs=$size count=1 status=none; done
             step_done $size
         done
         {disconnect}"
    )
}

/// Callgrind writes a profile at the end of each step, numbered from 1.
fn count_instructions(name: &str, url: &str) -> String {
    format!(
        "valgrind --tool=callgrind --quiet --collect-atstart=no '--toggle-collect=*measured_*' \
         '--dump-before=*::end_step' --callgrind-out-file={name}.callgrind lab-disk instructions $(cards) {url}"
    )
}

fn instructions(lab: &Lab, name: &str, size: usize) -> Result<u64> {
    let profile = fs::read_to_string(lab.share().join(format!("{name}.callgrind.{}", size + 2)))?;
    let total = profile
        .lines()
        .find_map(|it| it.strip_prefix("totals: ")?.parse().ok());
    let total: u64 = total
        .filter(|&it| it > 0)
        .context("callgrind counted nothing")?;
    Ok(total / READS)
}
