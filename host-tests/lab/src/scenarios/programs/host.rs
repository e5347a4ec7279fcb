//! The host's own programs, on the fabric between processes.

use std::fs;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::user::{User, free_port};
use crate::scenarios::linux::expect_text;
use crate::{Lab, output_of};

const PINGPONGS: [&str; 5] = ["rc", "uc", "ud", "srq", "xsrq"];
const PERFTESTS: [&str; 4] = ["send", "write", "read", "atomic"];
const FIO: &str =
    "fio --thread --name=rdma --ioengine=rdma --verb=send --bs=64k --size=8m --verify=pattern";

pub(super) fn every_program(lab: &Lab, link: &str) -> Result<()> {
    let user = User::new(lab, &format!("--link {link}"))?;
    // On Ethernet every packet has a GID. The last is the IPv4 address, for RoCE v2.
    let gid = match link {
        "ib" => None,
        _ => Some(ipv4_gid_index(&user)?),
    };
    let gid = |option| {
        gid.as_ref()
            .map_or(String::new(), |index| format!("{option} {index}"))
    };

    lab.step(format!("{link}: ibverbs-utils"));
    expect_text(&user.start("ibv_devices")?.finish()?, "mlx4_0")?;
    expect_text(&user.start("ibv_devinfo -v")?.finish()?, "PORT_ACTIVE")?;
    user.start("stdbuf -oL ibv_asyncwatch")?
        .await_text("async event FD")?;
    for (kind, options) in PINGPONGS
        .into_iter()
        .zip(["-c", "-c -e", "-c -s 1024", "-c -e", ""])
    {
        let server = format!(
            "ibv_{kind}_pingpong -n 100 -p {} {options} {}",
            free_port()?,
            gid("-g")
        );
        for output in user.pair(&server, &format!("{server} 127.0.0.1"))? {
            expect_text(
                &output,
                if kind == "xsrq" {
                    "success"
                } else {
                    "100 iters in"
                },
            )?;
            ensure!(!output.contains("invalid data"), "{output}");
        }
    }

    lab.step(format!("{link}: rping and ucmatose"));
    rping(&user, "", "127.0.0.1")?;
    rping(&user, "", "::1")?;
    for output in user.pair("ucmatose -c 4", "ucmatose -c 4 -s 127.0.0.1")? {
        expect_text(&output, "return status 0")?;
    }

    lab.step(format!("{link}: perftest"));
    for (verb, figure) in PERFTESTS
        .into_iter()
        .flat_map(|it| [(it, "bw"), (it, "lat")])
    {
        for way in [gid("-x"), "-R".into()] {
            let server = format!("ib_{verb}_{figure} -F -n 200 -p {} {way}", free_port()?);
            let [_, report] = user.pair(&server, &format!("{server} 127.0.0.1"))?;
            let has_row = report
                .lines()
                .any(|it| it.split_whitespace().nth(1) == Some("200"));
            ensure!(has_row, "`{server}` measured nothing:\n{report}");
        }
    }

    lab.step(format!("{link}: fio"));
    ensure!(
        fio(&user, "0x1234abcd")?,
        "fio found other data than was sent"
    );
    ensure!(!fio(&user, "0x1234abce")?, "fio does not notice other data");

    lab.step(format!("{link}: fi_pingpong"));
    // `rdm` loses its last message if a disconnection overtakes the completions before it.
    for endpoint in ["msg", "rdm"] {
        let test = format!("fi_pingpong -p verbs -e {endpoint} -c -I 20");
        let port = free_port()?;
        for output in user.pair(
            &format!("{test} -B {port}"),
            &format!("{test} -P {port} 127.0.0.1"),
        )? {
            expect_text(&output, "=20")?;
        }
    }
    Ok(())
}

fn ipv4_gid_index(user: &User) -> Result<String> {
    let description = user.start("ibv_devinfo -v")?.finish()?;
    let is_it = |line: &&str| line.contains("::ffff:") && line.contains("RoCE v2");
    let line = description.lines().find(is_it);
    let index = line.and_then(|line| line.split(['[', ']']).nth(1));
    Ok(index
        .with_context(|| format!("no GID for IPv4 in:\n{description}"))?
        .trim()
        .into())
}

/// Each end runs under `wrapper`.
fn rping(user: &User, wrapper: &str, address: &str) -> Result<()> {
    let rping = format!("{wrapper}rping -v -V -C 20 -S 4000 -a {address}");
    let [_, client] = user.pair(&format!("{rping} -s"), &format!("{rping} -c"))?;
    expect_text(&client, "rdma-ping-19")
}

/// Whether a server that expects `pattern` is content with what it gets.
fn fio(user: &User, pattern: &str) -> Result<bool> {
    let both = format!("{FIO} --port={}", free_port()?);
    // fio allows no RNR retry, so there is a receive for every block from the start.
    let server = user.start(&format!(
        "stdbuf -oL {both} --iodepth=256 --rw=read --verify_pattern={pattern}"
    ))?;
    server.await_text("waiting for connection")?;
    let sending =
        "--iodepth=4 --rw=write --do_verify=0 --verify_pattern=0x1234abcd --hostname=127.0.0.1";
    let client = user.start(&format!("{both} {sending}"))?;
    if !server.await_end()?.success() {
        return expect_text(&server.output(), "got pattern").map(|()| false);
    }
    client.finish()?;
    expect_text(&server.finish()?, "io=8192KiB").map(|()| true)
}

/// What the fabric promises, whatever the program.
pub(super) fn members(lab: &Lab) -> Result<()> {
    const IDLE_TIME: Duration = Duration::from_secs(5);
    let user = User::new(lab, "")?;

    lab.step("an idle server, and one that is killed");
    let server = user.serve("rping -s")?;
    let before = server.cpu_time()?;
    lab.pause(IDLE_TIME)?;
    let share = (server.cpu_time()? - before).div_duration_f64(IDLE_TIME);
    lab.step(format!("it idles at {:.3}% of a core", share * 100.0));
    ensure!(share < 0.01, "that is over 1%");
    let client = user.start("stdbuf -oL rping -c -v -a 127.0.0.1")?;
    client.await_text("rdma-ping-100")?;
    drop(server);
    client.await_end()?;
    rping(&user, "", "127.0.0.1")?;

    lab.step("a peer that is stopped for longer than its client's retries take");
    let writes = format!("stdbuf -oL ib_write_bw -F -n 10000 -p {}", free_port()?);
    let server = user.serve(&writes)?;
    let client = user.start(&format!("{writes} 127.0.0.1"))?;
    client.await_text("#bytes")?;
    server.signal(libc::SIGSTOP)?;
    lab.pause(Duration::from_secs(2))?;
    let is_over = client.output().contains(" 10000 ");
    ensure!(!is_over, "the transfer ended before its peer was stopped");
    server.signal(libc::SIGCONT)?;
    client.finish_beside(&server)?;
    server.finish()?;

    lab.step("rping against our own command");
    let ours = "./bareverbs ping --device sim";
    let server = user.start(&format!("{ours} --listen --clients 1"))?;
    server.await_text("listening on")?;
    user.start("rping -c -V -C 5 -a 127.0.0.1")?
        .finish_beside(&server)?;
    server.finish()?;
    user.pair(
        "rping -s -V -C 5 -a 127.0.0.1",
        &format!("{ours} 127.0.0.1"),
    )?;

    lab.step("a lossy cable, and its capture");
    let lossy = User::new(lab, "--loss 0.02 --pcap cable.pcap")?;
    rping(&lossy, "", "127.0.0.1")?;
    let pcap = lab.dir().join("cable.pcap");
    fs::copy(lossy.home().join("cable.pcap"), &pcap)?;
    let decoded = output_of(Command::new("tshark").arg("-r").arg(&pcap))?;
    ensure!(!decoded.contains("Malformed"), "{decoded}");
    ["PathRecord", "ConnectRequest", "RDMA Read Request"]
        .into_iter()
        .try_for_each(|message| expect_text(&decoded, message))
}

pub(super) fn memcheck(lab: &Lab) -> Result<()> {
    lab.step("rping under memcheck");
    let valgrind = "valgrind --quiet --error-exitcode=99 --fair-sched=yes ";
    rping(&User::new(lab, "")?, valgrind, "127.0.0.1")
}
