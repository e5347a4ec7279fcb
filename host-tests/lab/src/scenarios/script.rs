//! Runs the user's own shell scripts in guests, and shows their output and the kernels'.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::{Card, Guest, Job, Lab};

/// Runs each script in a guest of its own, as root, on cabled simulated cards.
///
/// Scripts can call `bareverbs` and the functions of host-tests/lab/guest/prelude.sh.
#[derive(Parser)]
#[command(name = "cargo lab script", no_binary_name = true)]
struct Options {
    /// Shell scripts for guests `a` and `b`
    #[arg(required = true, num_args = 1..=2)]
    scripts: Vec<PathBuf>,
    /// The type of card
    #[arg(long, default_value = "cx3")]
    card: Card,
    /// Cards in each guest; 0 starts no simulator
    #[arg(long, default_value_t = 1)]
    cards: usize,
    /// An option for `bareverbs sim`, such as --sim=--loss=0.01
    #[arg(long, value_name = "OPTION")]
    sim: Vec<String>,
    /// A C file to compile for the guests, from the repository's root
    #[arg(long, value_name = "FILE")]
    compile: Vec<String>,
    /// Go on after a kernel warning
    #[arg(long)]
    allow_warnings: bool,
    /// The time that the scripts may take
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    timeout: u32,
}

struct Running {
    name: &'static str,
    guest: Guest,
    job: Job,
    shown: [usize; 2],
}

pub(super) fn run(lab: &Lab) -> Result<()> {
    let options = Options::parse_from(lab.arguments());
    let read = |path| fs::read_to_string(path).with_context(|| format!("cannot read {path:?}"));
    let scripts: Vec<_> = options.scripts.iter().map(read).collect::<Result<_>>()?;
    for source in &options.compile {
        lab.install_c(source)?;
    }
    let sim = lab.sim(options.card).args(&options.sim);
    let sim = sim.cards(options.cards * scripts.len());
    let sim = (options.cards > 0).then(|| sim.start()).transpose()?;

    let mut guests = Vec::new();
    for (index, name) in ["a", "b"].into_iter().take(scripts.len()).enumerate() {
        let cards = (index * options.cards..).take(options.cards);
        let slots = cards.filter_map(|card| Some(sim.as_ref()?.card(card)));
        let guest = slots
            .fold(lab.guest(name), |it, slot| it.card(slot))
            .boot()?;
        if options.allow_warnings {
            guest.expect_warning("");
        }
        guests.push((name, guest));
    }
    let mut running = Vec::new();
    for ((name, guest), script) in guests.into_iter().zip(scripts) {
        running.push(Running {
            name,
            job: guest.spawn(script)?,
            guest,
            shown: [0; 2],
        });
    }

    let limit = Duration::from_secs(options.timeout.into());
    lab.wait_until("the scripts to end", limit, || {
        let statuses: Vec<_> = running.iter().map(|it| it.job.status()).collect();
        running.iter_mut().for_each(Running::show_new_lines);
        for (script, status) in running.iter().zip(&statuses) {
            let (name, status) = (script.name, status.unwrap_or(0));
            ensure!(status == 0, "script {name} ended with status {status}");
        }
        Ok(statuses.iter().all(Option::is_some).then_some(()))
    })
}

impl Running {
    fn show_new_lines(&mut self) {
        let logs = [self.guest.kernel_log(), self.job.output()];
        for (log, shown) in logs.iter().zip(&mut self.shown) {
            let whole_lines = log.split_inclusive('\n').filter(|it| it.ends_with('\n'));
            for line in whole_lines.skip(*shown) {
                println!("{}| {}", self.name, line.trim_end());
                *shown += 1;
            }
        }
    }
}
