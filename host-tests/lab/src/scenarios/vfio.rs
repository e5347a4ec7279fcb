//! `vfio`: the `bareverbs` command under vfio-pci and the guest's IOMMU, on both cards.

use anyhow::{Context, Result, ensure};
use clap::Parser;
use serde_json::Value;

use super::doctor;
use super::linux::expect_text;
use crate::{Card, Guest, Job, Lab, Sim};

const INTERRUPTED: i32 = 130;
const KILLED: i32 = 137;
const FILE_BYTES: u64 = 1_000_000;
const PINGS: u64 = 20;
const PING_BYTES: u64 = 10_000;

/// One guest with both cards: this stack has no short cut past the cable.
struct Bench<'a> {
    lab: &'a Lab,
    sim: Sim,
    guest: Guest,
    /// Each card's `--device` option.
    devices: [String; 2],
}

/// What real cards do with the ownership word at a reset, and with loopback without a link, is
/// not known, so each is tried both ways.
#[derive(Clone, Copy, clap::ValueEnum)]
enum Part {
    /// Each subcommand, kill -9 and Ctrl-C, on a ConnectX-3 whose reset keeps the ownership word
    Commands,
    /// kill -9 on a ConnectX-2 whose reset frees it
    Restart,
    /// The self-test on a ConnectX-3 Pro that loops nothing back without a link
    Link,
    /// Each finding of doctor, and its cure
    Doctor,
}

#[derive(Parser)]
#[command(name = "cargo lab vfio", no_binary_name = true)]
struct Options {
    #[arg(default_values = ["commands", "restart", "link", "doctor"])]
    parts: Vec<Part>,
}

pub(super) fn run(lab: &Lab) -> Result<()> {
    for part in Options::try_parse_from(lab.arguments())?.parts {
        match part {
            Part::Commands => {
                let bench = Bench::start(lab, Card::Cx3, Some("--reset-keeps-ownership"))?;
                bench.reports()?;
                let gid = bench.gid()?;
                bench.ping(&gid)?;
                bench.survive_kill(&gid, true)?;
                bench.interrupt_and_hand_back()?;
            }
            Part::Restart => {
                let bench = Bench::start(lab, Card::Cx2, None)?;
                bench.survive_kill(&bench.gid()?, false)?;
            }
            Part::Link => {
                Bench::start(lab, Card::Cx3pro, Some("--loopback-needs-link"))?.no_link()?
            }
            Part::Doctor => doctor::run(lab)?,
        }
        lab.shut_down()?;
    }
    Ok(())
}

impl<'a> Bench<'a> {
    fn start(lab: &'a Lab, card: Card, quirk: Option<&str>) -> Result<Self> {
        let sim = lab.sim(card).without_capture().args(quirk).start()?;
        let guest = lab
            .guest("owner")
            .card(sim.card(0))
            .card(sim.card(1))
            .boot()?;
        let listed: Value = serde_json::from_str(&guest.run("bind_vfio; bareverbs list --json")?)?;
        let device = |index: usize| {
            ensure!(
                listed[index]["driver"] == "vfio-pci",
                "unexpected list: {listed:#}"
            );
            // As plain lspci prints it.
            let address = listed[index]["address"]
                .as_str()
                .and_then(|it| it.strip_prefix("0000:"));
            Ok(format!("--device {}", address.context("no address")?))
        };
        Ok(Self {
            lab,
            sim,
            guest,
            devices: [device(0)?, device(1)?],
        })
    }

    fn command(&self, card: usize, words: &str) -> String {
        format!("bareverbs {words} {}", self.devices[card])
    }

    /// Starts a command on card 1 that says when it is listening, and its peer on card 0.
    fn pair(&self, server: &str, client: &str) -> Result<[Job; 2]> {
        let server = self.guest.spawn(self.command(1, server))?;
        Ok([server, self.guest.spawn(self.command(0, client))?])
    }

    fn reports(&self) -> Result<()> {
        self.lab.step("doctor and selftest");
        expect_text(&self.guest.run("bareverbs doctor")?, "ready")?;
        let printed = self
            .guest
            .run(self.command(0, "selftest --report /tmp/report"))?;
        expect_text(&printed, "self-test passed")?;
        expect_text(&self.guest.run("cat /tmp/report")?, "self-test passed")
    }

    /// Card 1's GID, as `info` gives it.
    fn gid(&self) -> Result<String> {
        let info: Value =
            serde_json::from_str(&self.guest.run(self.command(1, "info --json --wait 0"))?)?;
        Ok(info["ports"][0]["gid"]
            .as_str()
            .context("no GID")?
            .to_owned())
    }

    fn copy_a_file(&self, gid: &str) -> Result<()> {
        self.lab.step("send and recv");
        self.guest
            .run(format!("head -c {FILE_BYTES} /dev/urandom > /tmp/data"))?;
        self.sim.expect_payload([FILE_BYTES, 0], || {
            let [receiver, sender] =
                self.pair("recv --dir /tmp/in", &format!("send /tmp/data {gid}"))?;
            sender.finish_beside(&receiver)?;
            receiver.finish()
        })?;
        self.guest
            .run("cmp /tmp/data /tmp/in/data && rm /tmp/in/data")
            .map(drop)
    }

    fn ping(&self, gid: &str) -> Result<()> {
        self.lab.step("ping");
        self.sim.expect_payload([PINGS * PING_BYTES; 2], || {
            let [server, client] = self.pair(
                "ping --listen --clients 1",
                &format!("ping {gid} -c {PINGS} -s 10kB"),
            )?;
            expect_text(&client.finish_beside(&server)?, &format!("{PINGS} pings"))?;
            server.finish().map(drop)
        })
    }

    fn survive_kill(&self, gid: &str, stays_owned: bool) -> Result<()> {
        self.lab.step("kill -9 in mid-transfer, then start again");
        self.guest
            .run("mkdir /tmp/in; truncate -s 200M /tmp/large")?;
        let before = self.sim.counters()?;
        let jobs = self.pair("recv --dir /tmp/in", &format!("send /tmp/large {gid}"))?;
        self.lab.wait_until(
            "the transfer to be under way",
            std::time::Duration::from_secs(120),
            || {
                let sent = self
                    .sim
                    .counters()?
                    .since(&before)
                    .get(0, "payload_bytes_sent")?;
                Ok((sent > FILE_BYTES).then_some(()))
            },
        )?;
        self.guest
            .run("pkill -KILL -x bareverbs; while pgrep -x bareverbs; do sleep 0.2; done")?;
        for job in jobs {
            ensure!(
                job.outcome()?.status == KILLED,
                "the transfer ended before it was killed"
            );
        }
        self.guest.run("test ! -e /tmp/in/large")?;
        if stays_owned {
            for card in 0..2 {
                let refused = self.guest.attempt(self.command(card, "info"))?;
                ensure!(
                    refused.status != 0,
                    "a card that was still owned was started"
                );
                expect_text(&refused.output, "--take-over")?;
                self.guest
                    .run(self.command(card, "info --take-over --wait 0"))?;
            }
        } else {
            self.linux_takes_both()?;
            self.guest.run("unload_mlx4; bind_vfio")?;
        }
        self.copy_a_file(gid)
    }

    fn interrupt_and_hand_back(&self) -> Result<()> {
        self.lab.step("Ctrl-C, then Linux takes the cards back");
        let server = self
            .guest
            .spawn(self.command(1, "ping --listen --timeout 1h"))?;
        server.wait_for("waiting")?;
        expect_text(
            &self.guest.attempt(self.command(1, "info"))?.output,
            "another process",
        )?;
        let traced = self.sim.commands_of(1)?.len();
        server.signal("INT")?;
        let outcome = server.outcome()?;
        ensure!(
            outcome.status == INTERRUPTED,
            "Ctrl-C gave status {}: {}",
            outcome.status,
            outcome.output
        );
        expect_text(&self.sim.commands_of(1)?[traced..], "UNMAP_FA")?;
        self.linux_takes_both()
    }

    fn linux_takes_both(&self) -> Result<()> {
        let devices = self.guest.run("unbind_vfio; load_mlx4; ibv_devices")?;
        expect_text(&devices, "mlx4_1")
    }

    fn no_link(&self) -> Result<()> {
        self.lab.step("selftest with no link");
        let outcome = self
            .guest
            .attempt(self.command(0, "selftest --report /tmp/report"))?;
        ensure!(outcome.status != 0, "the self-test passed with no link");
        expect_text(&outcome.output, "no link")?;
        expect_text(&outcome.output, "4 ok, 0 failed, 20 not run")?;

        self.lab.step("selftest with a link, and no subnet manager");
        let far_end = self
            .guest
            .spawn(self.command(1, "ping --listen --no-subnet-manager --timeout 1h"))?;
        far_end.wait_for("waiting")?;
        self.guest
            .run(self.command(0, "selftest --report /tmp/report"))?;
        far_end.signal("TERM")?;
        far_end.outcome().map(drop)
    }
}
