//! `bareverbs selftest`: the self-test, and a report to attach to a bug.

use std::env::consts::{ARCH, OS};
use std::fmt;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::task::Poll;
use std::thread;

use anyhow::{Context, Result, ensure};
use bareverbs::{Config, PortNumber, Report};
use bareverbs_apps::selftest::{self, Fault, Line, Outcome, Step};
use bareverbs_apps::task;
use bareverbs_hal::Platform;
use serde_json::{Value, json};

use crate::interrupt::{self, Interrupt};
use crate::output::{self, say, shown};
use crate::target::{self, Job, Target};
use crate::worker::Worker;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    target: Target,

    /// Where to write the report [default: a new bareverbs-selftest-*.txt in the temporary folder]
    #[arg(long, value_name = "PATH")]
    report: Option<PathBuf>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let [from, to] =
        [&args.target.like, &args.report].map(|path| fs::canonicalize(path.as_ref()?).ok());
    ensure!(
        from.is_none() || from != to,
        "--report would overwrite the report that --like reads"
    );
    args.target.run(&args)
}

/// The report, which goes to its file line by line, so that a test that hangs leaves one too.
struct ReportFile {
    file: Worker<File>,
    path: PathBuf,
}

impl fmt::Write for ReportFile {
    fn write_str(&mut self, line: &str) -> fmt::Result {
        let line = line.to_owned();
        self.file
            .submit(move |file| file.write_all(line.as_bytes()));
        Ok(())
    }
}

impl ReportFile {
    fn create(args: &Args) -> Result<Self> {
        let (file, path) = match &args.report {
            Some(path) => {
                let owned = path.clone();
                let file = interrupt::abandonable(|| Ok(File::create(owned)?));
                (
                    file.with_context(|| format!("cannot create {}", shown(path)))?,
                    path.clone(),
                )
            }
            None => {
                let file = tempfile::Builder::new()
                    .prefix("bareverbs-selftest-")
                    .suffix(".txt")
                    .tempfile();
                file.context("cannot create the report; name its place with --report")?
                    .keep()?
            }
        };
        Ok(Self {
            file: Worker::start(|| Ok(file))?,
            path,
        })
    }

    fn flush(&mut self) -> Result<()> {
        let written = interrupt::wait(|patience| match self.file.settle(0) {
            Poll::Ready(outcome) => Some(outcome),
            Poll::Pending => {
                thread::sleep(patience);
                None
            }
        })?;
        written.with_context(|| format!("cannot write {}", shown(&self.path)))
    }
}

impl Job for &Args {
    fn run<P: Platform>(
        self,
        platform: P,
        config: &Config,
        port: PortNumber,
        name: &str,
    ) -> Result<()> {
        let interrupt = Interrupt::catch()?;
        let mut file = ReportFile::create(self)?;
        let echo = |text: &dyn fmt::Display| {
            if !self.json {
                say!("{text}");
            }
        };
        let (version, kernel) = (
            env!("CARGO_PKG_VERSION"),
            fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default(),
        );
        let host = format!("{ARCH} {OS} {kernel}");
        let title = format!("bareverbs {version} on {}, testing {name}", host.trim());
        echo(&title);

        let mut facts = json!({"version": version, "host": host.trim(), "device": name, "report": file.path.to_string_lossy()});
        let (mut steps, mut first_fault) = (Vec::new(), None);
        let mut print = |line: &Line<'_>| {
            match *line {
                Line::Card(card) => {
                    facts["card"] = json!({"model": card.model.to_string(), "board_id": card.board_id(), "firmware": card.firmware.to_string()});
                }
                Line::Step(step, outcome) => {
                    steps.push(describe(step, outcome));
                    if let Outcome::Failed { fault, .. } = outcome {
                        first_fault.get_or_insert(fault);
                    }
                }
                _ => {}
            }
            echo(line);
        };
        let mut report = Report::new(&mut file);
        report.comment(title);
        let test = selftest::record(platform, config, port, &mut print, &mut report);
        let outcome = task::run_while(test, || interrupt.check());
        if outcome.is_err() {
            report.comment("the self-test was interrupted");
        }
        report.finish()?;
        let (summary, _) = outcome?;
        echo(&summary);
        file.flush()?;

        if self.json {
            (facts["steps"], facts["passed"]) = (steps.into(), summary.is_pass().into());
            output::json(&facts);
        } else {
            say!("the report is in {}", shown(&file.path));
        }
        match first_fault {
            Some(Fault::Stack(error)) => {
                return Err(target::advise(error).context("the self-test failed"));
            }
            Some(fault) => return Err(fault).context("the self-test failed"),
            None => ensure!(
                summary.is_pass(),
                "{} steps of the self-test could not be run",
                summary.not_run
            ),
        }
        Ok(())
    }
}

fn describe(step: Step, outcome: Outcome) -> Value {
    let (result, reason, suspect) = match outcome {
        Outcome::Passed => ("ok", None, None),
        Outcome::Tolerated(refusal) => ("warning", Some(refusal.to_string()), None),
        Outcome::Unsupported(feature) => {
            ("absent", Some(format!("the card lacks {feature}")), None)
        }
        Outcome::NotRun(reason) => ("not run", Some(reason.into()), None),
        Outcome::Failed { fault, suspect, .. } => ("failed", Some(fault.to_string()), suspect),
        _ => ("unknown", None, None),
    };
    json!({"name": step.name(), "result": result, "reason": reason, "suspect": suspect})
}
