//! Steps that several scenarios take with Linux's own stack.

use anyhow::{Context, Result, ensure};

use crate::{Guest, Job, Sim};

/// The addresses of the hosts on cards 0 and 1.
pub(super) const IP: [&str; 2] = ["10.0.0.1", "10.0.0.2"];

/// Runs a script in each guest at once.
pub(super) fn in_both(guests: &[Guest; 2], script: impl Fn(usize) -> String) -> Result<()> {
    let jobs = [guests[0].spawn(script(0))?, guests[1].spawn(script(1))?];
    jobs.iter().try_for_each(|job| job.finish().map(drop))
}

/// With Linux's driver loaded in both guests, starts opensm in the first and IPoIB in both.
pub(super) fn start_subnet(guests: &[Guest; 2]) -> Result<()> {
    guests[0].run("start_opensm")?;
    in_both(guests, |index| {
        format!("wait_active; ipoib_up {}/24", IP[index])
    })
}

/// Starts a server, and returns when `ready`, a shell command, has.
pub(super) fn serve(guest: &Guest, command: &str, ready: &str) -> Result<Job> {
    let server = guest.spawn(command)?;
    guest.spawn(ready)?.finish_beside(&server)?;
    Ok(server)
}

/// Runs a client against a started server, and returns the output of the server and the client.
/// Each card must put `payload` on the cable.
pub(super) fn exchange(
    sim: &Sim,
    server: impl FnOnce() -> Result<Job>,
    client: impl FnOnce() -> Result<Job>,
    payload: [u64; 2],
) -> Result<[String; 2]> {
    sim.expect_payload(payload, || {
        let server = server()?;
        let client = client()?;
        let output = client.finish_beside(&server)?;
        Ok([server.finish()?, output])
    })
}

/// Fails unless `output` contains `text`.
pub(super) fn expect_text(output: &str, text: &str) -> Result<()> {
    ensure!(output.contains(text), "expected `{text}` in:\n{output}");
    Ok(())
}

/// What follows `label` and a colon on the first line that starts with them.
pub(super) fn labelled<'a>(output: &'a str, label: &str) -> Result<&'a str> {
    let value = output.lines().find_map(|line| {
        let rest = line.trim_start().strip_prefix(label)?;
        Some(rest.strip_prefix(':')?.trim())
    });
    value.with_context(|| format!("no `{label}:` in:\n{output}"))
}
