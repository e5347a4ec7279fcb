//! One run of one scenario: its folder, its clock and everything it has started.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::provision;

const POLL_INTERVAL: Duration = Duration::from_millis(40);
/// No scenario takes a quarter of this on a quiet two-core machine.
const SCENARIO_LIMIT: Duration = Duration::from_secs(45 * 60);

/// Something running that can go wrong while the scenario waits for something else.
pub(crate) trait Watched {
    fn check(&self) -> Result<()>;
    /// Ends it, and reports whatever it found.
    fn stop(&self, lab: &Lab) -> Result<()>;
}

/// A part of a scenario, and the argument that selects it.
pub type Part = (&'static str, fn(&Lab) -> Result<()>);

/// What a scenario works with. Clones refer to the same run.
#[derive(Clone)]
pub struct Lab(Rc<Run>);

struct Run {
    dir: PathBuf,
    arguments: Vec<String>,
    patience: f64,
    started: Cell<Instant>,
    names: RefCell<Vec<String>>,
    watched: RefCell<Vec<Rc<dyn Watched>>>,
}

impl Lab {
    pub(crate) fn conduct(
        name: &str,
        arguments: Vec<String>,
        scenario: fn(&Lab) -> Result<()>,
    ) -> Result<()> {
        let dir = Self::output_dir().join(name);
        if dir.exists() {
            fs::remove_dir_all(&dir).with_context(|| format!("cannot clear {}", dir.display()))?;
        }
        for folder in ["bin", "share/jobs"] {
            fs::create_dir_all(dir.join(folder))?;
        }
        let lab = Self(Rc::new(Run {
            dir,
            arguments,
            patience: patience()?,
            started: Cell::new(Instant::now()),
            names: RefCell::default(),
            watched: RefCell::default(),
        }));
        let result = scenario(&lab).and_then(|()| lab.shut_down());
        result.with_context(|| format!("{name} (logs in {})", lab.dir().display()))
    }

    /// The root of the repository.
    pub fn workspace() -> &'static Path {
        let manifest = Path::new(env!("CARGO_MANIFEST_DIR"));
        manifest.ancestors().nth(2).unwrap_or(manifest)
    }

    /// `target/lab`, which holds a folder for each scenario.
    pub fn output_dir() -> PathBuf {
        let target = std::env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into());
        Self::workspace().join(target).join("lab")
    }

    /// This scenario's folder, emptied before it starts.
    pub fn dir(&self) -> &Path {
        &self.0.dir
    }

    /// The folder that every guest sees as `/lab`, and starts its commands in.
    pub fn share(&self) -> PathBuf {
        self.dir().join("share")
    }

    /// The words that followed the scenario's name on the command line.
    pub fn arguments(&self) -> &[String] {
        &self.0.arguments
    }

    /// Runs the parts that the arguments name, or all if there are none.
    pub fn run_parts(&self, parts: &[Part]) -> Result<()> {
        let names: Vec<_> = parts.iter().map(|(name, _)| *name).collect();
        let named = |name: &str| self.arguments().iter().any(|word| word == name);
        if let Some(word) = self
            .arguments()
            .iter()
            .find(|it| !names.contains(&it.as_str()))
        {
            bail!("`{word}` is none of the parts {names:?}");
        }
        let mut chosen = parts
            .iter()
            .filter(|(name, _)| self.arguments().is_empty() || named(name));
        chosen.try_for_each(|(name, part)| part(self).with_context(|| format!("part `{name}`")))
    }

    /// Lets `time` pass, and fails as [`Lab::wait_until`] does on trouble meanwhile.
    pub fn pause(&self, time: Duration) -> Result<()> {
        let started = Instant::now();
        self.wait_until("a pause to end", SCENARIO_LIMIT, || {
            Ok((started.elapsed() >= time).then_some(()))
        })
    }

    /// Prints a line of progress.
    pub fn step(&self, text: impl Display) {
        println!("{:>5} s  {text}", self.0.started.get().elapsed().as_secs());
    }

    /// Polls `probe` until it yields a value. Fails after `limit`, or as soon as a guest's kernel
    /// warns, the simulator reports a violation, or one of them ends.
    pub fn wait_until<T>(
        &self,
        what: impl Display,
        limit: Duration,
        mut probe: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let limit = limit.mul_f64(self.0.patience);
        let started = Instant::now();
        loop {
            let value = probe()?;
            let healthy = self.0.watched.borrow().iter().try_for_each(|it| it.check());
            healthy.with_context(|| format!("while waiting for {what}"))?;
            if let Some(value) = value {
                return Ok(value);
            }
            if started.elapsed() > limit {
                bail!("waited {} s in vain for {what}", limit.as_secs());
            }
            if self.0.started.get().elapsed() > SCENARIO_LIMIT.mul_f64(self.0.patience) {
                bail!("the scenario ran out of time while waiting for {what}");
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    /// Ends every guest, machine and simulator, and fails on anything they found. The lab does
    /// this after a scenario; call it between parts that need different cards.
    pub fn shut_down(&self) -> Result<()> {
        let watched = self.0.watched.take();
        watched.iter().try_for_each(|it| it.check())?;
        watched.iter().rev().try_for_each(|it| it.stop(self))
    }

    pub(crate) fn watch(&self, watched: Rc<dyn Watched>) {
        self.0.watched.borrow_mut().push(watched);
    }

    /// `name`, numbered if this run has used it before, so that no log is overwritten.
    pub(crate) fn unique_name(&self, name: &str) -> String {
        let mut names = self.0.names.borrow_mut();
        names.push(name.to_owned());
        match names.iter().filter(|used| *used == name).count() {
            1 => name.to_owned(),
            count => format!("{name}-{count}"),
        }
    }

    /// Waits until few enough other labs are emulating on this machine. The wait is not charged
    /// to the scenario.
    pub(crate) fn take_turn(&self) -> Result<()> {
        // Kept to the end of the process, so that a run queues once.
        static TURN: OnceLock<fs::File> = OnceLock::new();
        if TURN.get().is_none() {
            let turn = provision::wait_for_turn()?;
            TURN.get_or_init(|| turn);
            self.0.started.set(Instant::now());
        }
        Ok(())
    }
}

fn patience() -> Result<f64> {
    let Ok(text) = std::env::var("BAREVERBS_LAB_PATIENCE") else {
        return Ok(1.0);
    };
    let factor = text.parse().ok().filter(|it| (0.01..=1000.0).contains(it));
    factor.with_context(|| format!("BAREVERBS_LAB_PATIENCE={text} is not from 0.01 to 1000"))
}
