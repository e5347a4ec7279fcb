//! Programs under `bareverbs run` on the host, as a user with no privileges.

use std::fs::{self, Permissions};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::process::{Process, quote, read_log};
use crate::scenarios::linux::labelled;
use crate::{Build, Lab};

const NOBODY: u32 = 65534;
const LIMIT: Duration = Duration::from_secs(180);
/// A server is waiting for its client once its main thread has slept through this many looks, and
/// none found a thread at work. Time would also pass while the host stalls.
const QUIET_LOOKS: u32 = 8;

/// A folder that holds the command, its library and the fabric.
pub(super) struct User {
    lab: Lab,
    home: TempDir,
    /// For `bareverbs run`.
    options: String,
}

/// A program that was started.
pub(super) struct Running {
    lab: Lab,
    process: Process,
}

/// A port that no TCP server of this host has.
pub(super) fn free_port() -> Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?
        .local_addr()?
        .port())
}

impl User {
    pub(super) fn new(lab: &Lab, options: &str) -> Result<Self> {
        // The repository may be where only its owner can look.
        let home = tempfile::tempdir()?;
        fs::set_permissions(&home, Permissions::from_mode(0o1777))?;
        for file in lab.install_verbs(Build::Quick)? {
            fs::copy(
                &file,
                home.path().join(file.file_name().context("no name")?),
            )?;
        }
        Ok(Self {
            lab: lab.clone(),
            home,
            options: options.into(),
        })
    }

    pub(super) fn home(&self) -> &Path {
        self.home.path()
    }

    /// Starts `line`, whose words are split at spaces.
    pub(super) fn start(&self, line: &str) -> Result<Running> {
        let mut command = Command::new("setpriv");
        // SAFETY: the call takes nothing, and cannot fail.
        if unsafe { libc::geteuid() } == 0 {
            command.args([format!("--reuid={NOBODY}"), format!("--regid={NOBODY}")]);
            command.arg("--clear-groups");
        }
        command
            .args(["--pdeathsig=KILL", "env", "--chdir"])
            .arg(self.home());
        command.env("TMPDIR", self.home()).env("HOME", self.home());
        command
            .args(["./bareverbs", "run"])
            .args(self.options.split_whitespace());
        command.arg("--").args(line.split_whitespace());
        let program = line.split(' ').next().unwrap_or(line).replace("./", "");
        let name = self.lab.unique_name(&program);
        Ok(Running {
            lab: self.lab.clone(),
            process: Process::start(&name, &mut command, self.lab.dir())?,
        })
    }

    /// Starts a server, and returns when it waits for its client.
    pub(super) fn serve(&self, line: &str) -> Result<Running> {
        let server = self.start(line)?;
        let (mut last, mut looks) = (None, 0);
        self.lab
            .wait_until(format!("`{line}` to listen"), LIMIT, || {
                let now = server.sleeps()?;
                looks = if now.is_some() && now == last {
                    looks + 1
                } else {
                    0
                };
                last = now;
                Ok((looks == QUIET_LOOKS).then_some(()))
            })?;
        Ok(server)
    }

    /// Runs a server and its client, and returns what each printed.
    pub(super) fn pair(&self, server: &str, client: &str) -> Result<[String; 2]> {
        let server = self.serve(server)?;
        let client = self.start(client)?.finish_beside(&server)?;
        Ok([server.finish()?, client])
    }
}

impl Running {
    /// How often its main thread has gone to sleep, if all its threads sleep now.
    fn sleeps(&self) -> Result<Option<u64>> {
        self.process.ensure_running()?;
        let folder = format!("/proc/{}", self.process.id());
        let status = |thread: &Path| fs::read_to_string(thread.join("status"));
        let all_sleep = fs::read_dir(format!("{folder}/task"))?
            .flatten()
            .all(|it| status(&it.path()).is_ok_and(|it| it.contains("(sleeping)")));
        let count = labelled(&status(folder.as_ref())?, "voluntary_ctxt_switches")?.parse()?;
        Ok(all_sleep.then_some(count))
    }

    /// The CPU time that all its threads have had.
    pub(super) fn cpu_time(&self) -> Result<Duration> {
        self.process.ensure_running()?;
        let threads = fs::read_dir(format!("/proc/{}/task", self.process.id()))?;
        let time = |thread: std::io::Result<fs::DirEntry>| {
            let figures = fs::read_to_string(thread?.path().join("schedstat"))?;
            Ok(Duration::from_nanos(
                figures.split(' ').next().unwrap_or("").parse()?,
            ))
        };
        threads.map(time).sum()
    }

    pub(super) fn signal(&self, signal: i32) -> Result<()> {
        self.process.ensure_running()?;
        // SAFETY: the call takes no pointer, and the child has not been reaped.
        let failed = unsafe { libc::kill(self.process.id().cast_signed(), signal) };
        ensure!(failed == 0, "cannot signal {}", self.process.name);
        Ok(())
    }

    /// All that it has printed so far.
    pub(super) fn output(&self) -> String {
        read_log(&self.process.stdout()) + &read_log(&self.process.stderr)
    }

    pub(super) fn await_text(&self, text: &str) -> Result<()> {
        self.lab.wait_until(
            format!("{} to say `{text}`", self.process.name),
            LIMIT,
            || {
                let running = self.process.ensure_running();
                match self.output().contains(text) {
                    true => Ok(Some(())),
                    false => running.map(|()| None),
                }
            },
        )
    }

    pub(super) fn await_end(&self) -> Result<ExitStatus> {
        let what = format!("{} to end", self.process.name);
        self.lab.wait_until(what, LIMIT, || self.process.status())
    }

    /// Waits for it to succeed, with no complaint from the simulator, and returns what it printed.
    pub(super) fn finish(&self) -> Result<String> {
        let (status, output, name) = (self.await_end()?, self.output(), &self.process.name);
        ensure!(
            status.success(),
            "{name} ended ({status}):\n{}",
            quote(&output)
        );
        ensure!(
            !output.contains("rule broken"),
            "{name} broke a rule:\n{}",
            quote(&output)
        );
        Ok(output)
    }

    /// Like [`Self::finish`], but fails as soon as `other` does.
    pub(super) fn finish_beside(&self, other: &Self) -> Result<String> {
        self.lab
            .wait_until(format!("{} to end", self.process.name), LIMIT, || {
                if other.process.status()?.is_some() {
                    other.finish()?;
                }
                self.process.status()
            })?;
        self.finish()
    }
}
