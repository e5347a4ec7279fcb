//! `storage [ib|ethernet] [nvmet|tgtd|lio] [process|command|firmware]`: our initiators against stock targets.

pub(super) mod bench;
mod command;
pub(super) mod targets;

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use self::targets::{Choice, Link, Server, Target, refuse_the_rest};
use super::bare_metal::figure;
use crate::firmware::{Board, Firmware};
use crate::{Build, Job, Lab};

/// What the workload expects.
const DISK_SIZE: &str = "4M";
/// Of 100 requests each, before the loss and during it.
const LINES_PER_PHASE: usize = 2;
const LOSS_LIMIT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Client {
    /// The workload in a Linux process.
    Process,
    /// `bareverbs disk`.
    Command,
    /// The workload in an aarch64 image.
    Firmware,
}

impl Choice for Client {
    const ALL: &[Self] = &[Self::Process, Self::Command, Self::Firmware];
}

/// Waits until a client has logged this text so many times, and returns its whole log.
type Follow<'a> = &'a dyn Fn(&str, usize) -> Result<String>;

pub(super) fn run(lab: &Lab) -> Result<()> {
    let words = &mut lab.arguments().to_vec();
    let (links, targets, clients) = (Link::take(words), Target::take(words), Client::take(words));
    refuse_the_rest(words)?;
    let image = clients.contains(&Client::Firmware).then(|| {
        let options = ["--features", "disk"];
        Board::Aarch64.build_with("disk", &options)
    });
    let image = image.transpose()?;
    if clients.contains(&Client::Process) {
        install_workload(lab, Build::Quick)?;
    }
    for link in links {
        lab.step(format!("{}: start the targets", link.name()));
        let server = Server::boot(lab, link, |sim| sim, |guest| guest)?;
        let ours = (clients != [Client::Firmware]).then(|| lab.guest("ours"));
        let ours = ours.map(|it| it.card(server.sim.card(1)).boot());
        serve_files(&server, &targets)?;
        if let Some(ours) = ours.transpose()? {
            ours.run("bind_vfio")?;
            if clients.contains(&Client::Process) {
                lab.step("under VFIO");
                let start = || ours.spawn(format!("lab-disk exercise $(cards) {}", urls(&targets)));
                exercise(lab, &server, &targets, start, Job::wait_for_times)?.finish()?;
            }
            if clients.contains(&Client::Command) {
                command::check(lab, &server, &ours, &targets, link)?;
            }
            ours.cut_power();
        }
        if let Some(image) = &image {
            lab.step("from a bare-metal image");
            fs::write(
                lab.dir().join("disks.txt"),
                urls(&targets).replace(' ', "\n"),
            )?;
            let start = || image.boot(lab, |machine| machine.card(server.sim.card(1)));
            exercise(lab, &server, &targets, start, Firmware::wait_for)?.finish()?;
        }
        lab.shut_down()?;
    }
    Ok(())
}

fn install_workload(lab: &Lab, build: Build) -> Result<()> {
    lab.install_example("bareverbs-lab-disk", "lab-disk", build)
        .map(drop)
}

fn file(target: Target) -> String {
    format!("/tmp/{}.disk", target.name())
}

fn urls(targets: &[Target]) -> String {
    let urls: Vec<_> = targets.iter().map(|it| it.url()).collect();
    urls.join(" ")
}

/// Has each target serve a file of random bytes.
fn serve_files(server: &Server, targets: &[Target]) -> Result<()> {
    server.join_network()?;
    targets.iter().try_for_each(|&target| {
        let fill = format!("head -c {DISK_SIZE} /dev/urandom > {}", file(target));
        server.guest.run(fill)?;
        server.start(target, &file(target))
    })
}

/// The CRCs of the targets' own files.
fn crcs(lab: &Lab, server: &Server, targets: &[Target]) -> Result<Vec<u64>> {
    server.guest.run("cp /tmp/*.disk .")?;
    let read = |it: &Target| fs::read(lab.share().join(it.name() + ".disk"));
    let crc = |it| Ok(crc32fast::hash(&read(it)?).into());
    targets.iter().map(crc).collect()
}

/// Follows the workload on a client that `start` starts.
fn exercise<C>(
    lab: &Lab,
    server: &Server,
    targets: &[Target],
    start: impl FnOnce() -> Result<C>,
    follow: fn(&C, &str, usize) -> Result<String>,
) -> Result<C> {
    let before = crcs(lab, server, targets)?;
    // An earlier client had the same address, but another queue pair for IP.
    server.guest.run("ip neighbour flush all")?;
    let client = start()?;
    let follow = &|text: &str, times| follow(&client, text, times);
    let logged = targets.iter().map(|&target| {
        disturb(lab, server, target, follow).with_context(|| format!("against {}", target.name()))
    });
    let (first, last): (Vec<_>, Vec<_>) = logged.collect::<Result<_>>()?;
    ensure!(
        first == before,
        "it read {first:?} of files with {before:?}"
    );
    let after = crcs(lab, server, targets)?;
    ensure!(last == after, "it wrote {last:?} to files with {after:?}");
    Ok(client)
}

/// Lets the workload run clean, with loss, and through a restart. Returns the CRCs that it gives
/// for the disk before and after.
fn disturb(lab: &Lab, server: &Server, target: Target, follow: Follow<'_>) -> Result<(u64, u64)> {
    let url = target.url();
    let line = |event: &str| -> Result<String> {
        let label = format!("{url} {event}:");
        let log = follow(&label, 1)?;
        let rest = log.split(&label).nth(1).unwrap_or_default();
        Ok(rest.lines().next().unwrap_or_default().into())
    };
    let busy = format!("{url} busy:");
    let go_on = || {
        let so_far = follow(&busy, 0)?.matches(&busy).count();
        follow(&busy, so_far + LINES_PER_PHASE)
    };
    let opened = line("opened")?;
    go_on()?;

    let before = server.sim.counters()?.lost();
    server.sim.control("loss 0.01")?;
    let lost = || anyhow::Ok(server.sim.counters()?.lost() - before);
    lab.wait_until("the cable to lose a packet", LOSS_LIMIT, || {
        Ok((lost()? > 0).then_some(()))
    })?;
    go_on()?;
    server.sim.control("loss 0")?;
    let lost = lost()?;
    // Or else the loss has broken the connection, and the run is over.
    go_on()?;

    server.restart(target, &file(target))?;
    let closed = line("closed")?;
    let cut_off = figure(&closed, "writes_cut_off")?;
    ensure!(cut_off > 0, "the restart met no write:{closed}");
    ensure!(figure(&closed, "reconnections")? == 1, "{closed}");
    let requests = 100 * follow(&busy, 0)?.matches(&busy).count();
    lab.step(format!(
        "{}: {requests} requests on blocks of {}, {lost} packets lost, {cut_off} writes cut off",
        target.name(),
        figure(&opened, "block")?
    ));
    Ok((figure(&opened, "crc")?, figure(&closed, "crc")?))
}
