//! A command running in a guest. `guest/agent.sh` is the other half.

use std::fmt;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};

use crate::Guest;
use crate::process::{quote, read_log};

const DEFAULT_LIMIT: Duration = Duration::from_secs(240);

/// A command running in a guest. Dropping it leaves the command running.
pub struct Job {
    guest: Guest,
    name: String,
    title: String,
    limit: Duration,
}

/// How a command ended.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// Its exit status, or 128 plus the signal that ended it.
    pub status: i32,
    /// Its standard output and standard error.
    pub output: String,
}

impl Job {
    pub(crate) fn create(guest: Guest, name: &str, script: &str) -> Result<Self> {
        let job = Self {
            guest,
            name: name.to_owned(),
            title: script.trim().lines().next().unwrap_or("").to_owned(),
            limit: DEFAULT_LIMIT,
        };
        fs::write(job.file("sh"), format!(". jobs/prelude.sh\n{script}\n"))?;
        Ok(job)
    }

    /// Lets each wait on this job last `limit`, in place of four minutes.
    #[must_use]
    pub fn limit(mut self, limit: Duration) -> Self {
        self.limit = limit;
        self
    }

    /// What it has printed so far.
    pub fn output(&self) -> String {
        read_log(&self.file("log"))
    }

    /// Its exit status, if it has ended.
    pub fn status(&self) -> Option<i32> {
        self.number("status")
    }

    /// Waits until it has printed `text`, and returns all it has printed.
    pub fn wait_for(&self, text: &str) -> Result<String> {
        self.wait_for_times(text, 1)
    }

    /// As [`Job::wait_for`], until it has printed `text` this many times.
    pub fn wait_for_times(&self, text: &str, times: usize) -> Result<String> {
        self.wait(&format!("print `{text}`"), || {
            match (self.status(), self.output()) {
                (_, output) if output.matches(text).count() >= times => Ok(Some(output)),
                (Some(status), _) => bail!("{self} ended with status {status} before `{text}`"),
                (None, _) => Ok(None),
            }
        })
    }

    /// Sends a signal, named as for `kill`, to each of its processes.
    pub fn signal(&self, signal: &str) -> Result<()> {
        let group = self.wait("start", || Ok(self.number("pid")))?;
        self.guest.run(format!("kill -{signal} -{group}")).map(drop)
    }

    /// Waits for its end, whatever the status.
    pub fn outcome(&self) -> Result<Outcome> {
        let status = self.wait("end", || Ok(self.status()))?;
        let output = self.output();
        Ok(Outcome { status, output })
    }

    /// Waits for its end and returns its output. A non-zero status is an error.
    pub fn finish(&self) -> Result<String> {
        let Outcome { status, output } = self.outcome()?;
        let ending = quote(&output);
        ensure!(status == 0, "{self} ended with status {status}:\n{ending}");
        Ok(output)
    }

    /// As [`Job::finish`], but fails as soon as `partner` does, and quotes both.
    pub fn finish_beside(&self, partner: &Job) -> Result<String> {
        let ended = self.wait("end", || match partner.status() {
            Some(status @ 1..) => bail!("{partner} ended with status {status}"),
            _ => Ok(self.status()),
        });
        let finished = ended.and_then(|_| self.finish());
        let partners = || quote(&partner.output());
        finished.map_err(|error| anyhow!("{error:#}\n{partner} printed:\n{}", partners()))
    }

    /// Follows a program to its end, and takes a `note` after each of its steps. The program prints
    /// `done: STEP`, and goes on once it can remove the file `go`.
    pub fn each_step<T>(
        &self,
        mut note: impl FnMut(&str) -> Result<T>,
    ) -> Result<Vec<(String, T)>> {
        let mut steps = Vec::new();
        self.wait("end", || {
            let output = self.output();
            let lines = output.split_inclusive('\n');
            // Anywhere in a line, since opensm leaves its last one unfinished.
            let mut done = lines.filter_map(|it| it.split_once("done: ")?.1.strip_suffix('\n'));
            if let Some(step) = done.nth(steps.len()) {
                steps.push((step.to_owned(), note(step)?));
                fs::write(self.guest.lab.share().join("go"), "")?;
            }
            Ok(self.status())
        })?;
        self.finish()?;
        Ok(steps)
    }

    fn wait<T>(&self, event: &str, probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let what = format!("{self} to {event}");
        let waited = self.guest.lab.wait_until(what, self.limit, probe);
        waited.map_err(|error| anyhow!("{error:#}\nits output ends:\n{}", quote(&self.output())))
    }

    fn file(&self, extension: &str) -> PathBuf {
        let share = self.guest.lab.share();
        share.join(format!("jobs/{}.{extension}", self.name))
    }

    fn number(&self, extension: &str) -> Option<i32> {
        let line = read_log(&self.file(extension));
        line.strip_suffix('\n')?.parse().ok()
    }
}

impl fmt::Display for Job {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "job {} (`{}`)", self.name, self.title)
    }
}
