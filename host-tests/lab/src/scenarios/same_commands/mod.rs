//! The firmware commands that our driver and Linux's send for the same jobs, field by field.
//! It catches fields that the simulator ignores but silicon may not.

mod command;
mod differences;
mod layouts;

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::kernel_client::{connect_disk, export_disk};
use super::linux::IP;
use super::rack::Bay;
use crate::{Card, Guest, Lab};
use command::Command;
use differences::{Jobs, Listing};

/// The page that users read is also the list that is enforced.
const LISTING: &str = include_str!("../../../../../docs/same-commands.md");
const JOBS_LIMIT: Duration = Duration::from_secs(600);
/// The job in which firmware does the asking.
const OP_REQUIRED: &str = "eth-op-required";
const FAST_REGION: &str = "fast-region";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Link {
    InfiniBand,
    Ethernet,
}

pub(super) struct Comparison<'a> {
    lab: &'a Lab,
    listing: Listing,
    unlisted: BTreeSet<String>,
}

impl<'a> Comparison<'a> {
    pub(super) fn new(lab: &'a Lab) -> Result<Self> {
        lab.install_c("host-tests/lab/guest/commands.c")?;
        super::ours::install(lab)?;
        Ok(Self {
            lab,
            listing: Listing::parse(LISTING)?,
            unlisted: BTreeSet::new(),
        })
    }

    /// Has each driver do its jobs on the card in `bay`.
    pub(super) fn add(&mut self, guest: &Guest, card: Card, bay: &Bay, link: Link) -> Result<()> {
        let lab = self.lab;
        lab.step(format!("{card}: the same commands on {link:?}"));
        let mut recorder = Recorder {
            lab,
            bay,
            guest,
            taken: 0,
            special_base: 0,
        };
        let (linux_jobs, prefix) = match link {
            Link::InfiniBand => ("commands".into(), ""),
            Link::Ethernet => (
                format!(
                    "link_up eth0 {}/24; ip neighbour add {} lladdr 02:00:00:00:00:21 dev eth0
                     commands",
                    IP[0], IP[1]
                ),
                "eth-",
            ),
        };
        let script = |driver, jobs: &str| {
            format!("{}\nstep_done {prefix}tear-down", bay.under(driver, jobs))
        };
        let mut ours = recorder.record(&script("vfio-pci", "lab-peer commands"))?;
        let mut linux = recorder.record(&script("mlx4_core", &linux_jobs))?;
        // This job takes Linux a kernel client, and depends on no capability.
        match ours.iter().position(|(job, _)| job == FAST_REGION) {
            Some(index) if card == Card::Cx3 => {
                linux.insert(index, (FAST_REGION.into(), recorder.kernel_regions()?))
            }
            Some(index) => _ = ours.remove(index),
            None => {}
        }

        let found = differences::between(&ours, &linux)?;
        let report: String = found.iter().map(|it| format!("{it}\n")).collect();
        fs::write(
            lab.dir().join(format!("{prefix}{card}.differences")),
            report,
        )?;
        let unlisted = found.into_iter().filter(|it| !self.listing.explains(it));
        self.unlisted.extend(unlisted.map(|it| it.to_string()));
        Ok(())
    }

    /// `complete` says that every profile has been added, on both links.
    pub(super) fn finish(self, complete: bool) -> Result<()> {
        ensure!(
            self.unlisted.is_empty(),
            "docs/same-commands.md does not list:\n{}",
            Vec::from_iter(self.unlisted).join("\n")
        );
        if complete {
            self.listing.ensure_all_seen()?;
        }
        Ok(())
    }
}

struct Recorder<'a> {
    lab: &'a Lab,
    bay: &'a Bay<'a>,
    guest: &'a Guest,
    /// Lines of the trace that already belong to a job.
    taken: usize,
    special_base: u64,
}

impl Recorder<'_> {
    /// The commands of each step of a program.
    fn record(&mut self, script: &str) -> Result<Jobs> {
        self.skip()?;
        let program = self.guest.spawn(script)?.limit(JOBS_LIMIT);
        program.each_step(|job| {
            if job == OP_REQUIRED {
                self.require_operation()?;
            }
            self.take()
        })
    }

    fn require_operation(&self) -> Result<()> {
        let served = || self.bay.count("operations_served");
        let before = served()?;
        (self.bay.sim).control(&format!("op-required {}", self.bay.index))?;
        self.lab.wait_until("GET_OP_REQ", JOBS_LIMIT, || {
            Ok((served()? > before).then_some(()))
        })
    }

    /// Only a kernel client makes regions for fast registration.
    fn kernel_regions(&mut self) -> Result<Vec<Command>> {
        let (address, card) = (IP[0], &self.bay.address);
        self.guest.run(format!(
            "bind_card {card} mlx4_core; start_opensm; wait_active; ipoib_up {address}/24"
        ))?;
        export_disk(self.guest, address)?;
        self.skip()?;
        connect_disk(self.guest, address)?;
        let mut commands = self.take()?;
        self.guest.expect_opensm_to_stop();
        self.guest.run(format!(
            "nvme disconnect -n lab; rm /sys/kernel/config/nvmet/ports/1/subsystems/lab
             stop_opensm; rmmod ib_ipoib nvme_rdma; unbind_card {card}"
        ))?;
        commands.retain(|command| {
            command.values.contains_key("fast_reg") && command.kind == "SW2HW_MPT"
        });
        commands.truncate(1);
        Ok(commands)
    }

    fn skip(&mut self) -> Result<()> {
        self.taken = self.bay.sim.commands_of(self.bay.index)?.lines().count();
        Ok(())
    }

    fn take(&mut self) -> Result<Vec<Command>> {
        let trace = self.bay.sim.commands_of(self.bay.index)?;
        let lines: Vec<_> = trace.lines().skip(self.taken).collect();
        self.taken += lines.len();
        let parse = |line| Command::parse(line, &mut self.special_base);
        lines.into_iter().map(parse).collect()
    }
}
