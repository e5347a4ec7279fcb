//! Host processes that cannot outlive the lab.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, anyhow, ensure};

/// How much of a log an error quotes.
const QUOTED_LINES: usize = 30;
/// Enough for a first build or download on a slow machine.
const COMMAND_LIMIT_SECONDS: u32 = 30 * 60;

/// A background process. It is killed when dropped, and when the lab itself is killed.
pub(crate) struct Process {
    pub(crate) name: String,
    pub(crate) stderr: PathBuf,
    child: RefCell<Child>,
}

impl Process {
    /// Starts `command` in `dir`, with its output in `NAME.out` and `NAME.err` there.
    pub(crate) fn start(name: &str, command: &mut Command, dir: &Path) -> Result<Self> {
        let stderr = dir.join(format!("{name}.err"));
        fs::write(
            dir.join(format!("{name}.command")),
            format!("{command:?}\n"),
        )?;
        // Working in `dir` keeps socket paths relative, and so under their 108-byte limit.
        command
            .current_dir(dir)
            .stdin(Stdio::piped())
            .stdout(File::create(dir.join(format!("{name}.out")))?)
            .stderr(File::create(&stderr)?);
        // SAFETY: the closure makes one async-signal-safe system call and allocates nothing.
        unsafe {
            command.pre_exec(
                || match libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) {
                    0 => Ok(()),
                    _ => Err(io::Error::last_os_error()),
                },
            );
        }
        let child = command.spawn().map_err(|error| not_run(command, &error))?;
        Ok(Self {
            name: name.to_owned(),
            stderr,
            child: RefCell::new(child),
        })
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.borrow().id()
    }

    pub(crate) fn stdout(&self) -> PathBuf {
        self.stderr.with_extension("out")
    }

    pub(crate) fn send_line(&self, line: &str) -> Result<()> {
        let mut child = self.child.borrow_mut();
        let stdin = child.stdin.as_mut();
        let stdin = stdin.with_context(|| format!("{} was already shut down", self.name))?;
        let written = stdin.write_all(format!("{line}\n").as_bytes());
        written.with_context(|| format!("{} has ended:\n{}", self.name, self.last_words()))
    }

    pub(crate) fn close_stdin(&self) {
        self.child.borrow_mut().stdin = None;
    }

    pub(crate) fn status(&self) -> Result<Option<ExitStatus>> {
        Ok(self.child.borrow_mut().try_wait()?)
    }

    pub(crate) fn ensure_running(&self) -> Result<()> {
        match self.status()? {
            None => Ok(()),
            Some(status) => Err(self.ended(status)),
        }
    }

    pub(crate) fn ended(&self, status: ExitStatus) -> anyhow::Error {
        anyhow!("{} ended ({status}):\n{}", self.name, self.last_words())
    }

    pub(crate) fn kill(&self) {
        let mut child = self.child.borrow_mut();
        // Either call fails only if the process is already gone.
        let _ = child.kill();
        let _ = child.wait();
    }

    fn last_words(&self) -> String {
        quote(&read_log(&self.stderr))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Runs a host command to its end and returns what it printed. A failure quotes its errors.
pub fn output_of(command: &mut Command) -> Result<String> {
    // SAFETY: the closure makes one async-signal-safe system call and allocates nothing.
    unsafe {
        command.pre_exec(|| {
            // The alarm outlasts `exec`, and ends a program that hangs.
            libc::alarm(COMMAND_LIMIT_SECONDS);
            Ok(())
        });
    }
    let output = command.output().map_err(|error| not_run(command, &error))?;
    let errors = quote(&String::from_utf8_lossy(&output.stderr));
    let status = output.status;
    let in_time = status.signal() != Some(libc::SIGALRM);
    ensure!(
        in_time,
        "{command:?} did not end in {COMMAND_LIMIT_SECONDS} s"
    );
    ensure!(status.success(), "{command:?} failed ({status}):\n{errors}");
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn not_run(command: &Command, error: &io::Error) -> anyhow::Error {
    let program = command.get_program().display();
    match error.kind() {
        io::ErrorKind::NotFound => anyhow!("the lab needs `{program}`, which is not installed"),
        _ => anyhow!("cannot run `{program}`: {error}"),
    }
}

/// A log's text so far; one that is not yet created is empty.
pub(crate) fn read_log(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// The end of `text`, indented for an error message.
pub(crate) fn quote(text: &str) -> String {
    let skipped = text.lines().count().saturating_sub(QUOTED_LINES);
    let lines = text.lines().skip(skipped);
    let indented: Vec<_> = lines.map(|line| format!("    | {line}")).collect();
    indented.join("\n")
}
