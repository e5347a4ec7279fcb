//! `bare-metal [BOARD...]`: each firmware image on one card, and stock Linux on the other.

use std::fs;
use std::io::Write;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use super::linux::{IP, expect_text};
use crate::firmware::{Board, Firmware, Image};
use crate::{Card, Guest, Lab, Sim};

const PINGS: u64 = 10;
const PING_BYTES: u64 = 10_000;
const MONITOR: &str = "uefi.monitor";
const COLLECTOR: &str = "collector listen ip 10.0.0.1 7474";

/// Boots firmware images on a simulated card, and prints their logs.
#[derive(Parser)]
#[command(name = "cargo lab bare-metal", no_binary_name = true)]
struct Options {
    #[arg(default_values = ["riscv64", "armv7", "aarch64", "uefi"])]
    boards: Vec<Board>,
}

/// Linux on card 0 with opensm and IPoIB, for one image after another on card 1.
pub(super) struct Bench<'a> {
    lab: &'a Lab,
    pub(super) sim: Sim,
    linux: Guest,
}

pub(super) fn run(lab: &Lab) -> Result<()> {
    let boards = Options::try_parse_from(lab.arguments())?.boards;
    let images = boards
        .iter()
        .map(|board| board.build("selftest"))
        .collect::<Result<Vec<_>>>()?;
    let bench = Bench::start(lab, 1)?;
    for (board, image) in boards.into_iter().zip(images) {
        lab.step(format!("{}: self-test and rping", board.name()));
        match board {
            Board::Uefi => bench.uefi(&image)?,
            _ => print!("{}", bench.self_test_and_ping(&image)?),
        }
        if board == Board::Aarch64 {
            bench.embassy()?;
            bench.xrc()?;
            bench.acquisition()?;
        }
    }
    Ok(())
}

/// The number after `name=` in a log.
pub(super) fn figure(log: &str, name: &str) -> Result<u64> {
    let value = log
        .split_whitespace()
        .find_map(|word| word.strip_prefix(name)?.strip_prefix('=')?.parse().ok());
    value.with_context(|| format!("no `{name}=` in:\n{log}"))
}

impl<'a> Bench<'a> {
    pub(super) fn start(lab: &'a Lab, ports: u8) -> Result<Self> {
        Self::start_with(lab, ports, "")
    }

    pub(super) fn start_with(lab: &'a Lab, ports: u8, opensm_options: &str) -> Result<Self> {
        let sim = lab
            .sim(Card::Cx3)
            .args(["--ports", &ports.to_string()])
            .start()?;
        let linux = lab.guest("linux").card(sim.card(0)).boot()?;
        linux.expect_ports_to_leave();
        // Left to itself, opensm takes whichever port links first.
        let guid = "0x$(port gids/0 | cut -c21- | tr -d :)";
        linux.run(format!(
            "load_mlx4; start_opensm --guid {guid} {opensm_options}"
        ))?;
        Ok(Self { lab, sim, linux })
    }

    /// The card sits behind a root port, so that the image has a bridge to set up.
    pub(super) fn boot(&self, image: &Image, options: &[&str]) -> Result<Firmware> {
        image.boot(self.lab, |machine| {
            let machine = machine
                .args(["-device", "pcie-root-port,id=upstream,chassis=1"])
                .args(options);
            machine.card(self.sim.card(1).with("bus", "upstream"))
        })
    }

    pub(super) fn await_address(&self) -> Result<()> {
        let [ours, theirs] = IP;
        let script = format!(
            "wait_active; ipoib_up {ours}/24; ip neighbour flush dev ib0; until_true ping -q -c 1 -W 2 {theirs}"
        );
        self.linux.run(script).map(drop)
    }

    pub(super) fn rping(&self, firmware: &Firmware) -> Result<()> {
        self.rping_times(firmware, PINGS)
    }

    pub(super) fn rping_times(&self, firmware: &Firmware, pings: u64) -> Result<()> {
        self.await_address()?;
        let rping = format!("rping -c -V -a {} -C {pings} -S {PING_BYTES}", IP[1]);
        self.sim
            .expect_payload([pings * PING_BYTES; 2], || self.linux.run(rping))?;
        firmware
            .wait_for(&format!("answered {pings} pings"), 1)
            .map(drop)
    }

    fn self_test_and_ping(&self, image: &Image) -> Result<String> {
        let firmware = self.boot(image, &[])?;
        firmware.wait_for("self-test passed", 1)?;
        self.rping(&firmware)?;
        firmware.finish()
    }

    fn uefi(&self, image: &Image) -> Result<()> {
        let stick = image.on_stick(self.lab.dir())?;
        fs::write(stick.path.join("bareverbs.txt"), "--link ib --card-port 1")?;
        fs::write(stick.path.join("report01.txt"), "an earlier report")?;
        let firmware = self.boot(
            &stick,
            &["-monitor", &format!("unix:{MONITOR},server,nowait")],
        )?;
        expect_text(&firmware.wait_for("press a key", 1)?, "self-test passed")?;
        self.rping(&firmware)?;
        let mut monitor = UnixStream::connect(self.lab.dir().join(MONITOR))?;
        monitor.write_all(b"sendkey spc\n")?;
        let log = firmware.wait_for("the card is shut down", 1)?;
        println!(
            "{}",
            log[log.find("bareverbs").unwrap_or(0)..]
                .split('\x1b')
                .next()
                .unwrap_or_default()
        );
        let commands = self.sim.commands_of(1)?;
        expect_text(commands.lines().last().unwrap_or_default(), "UNMAP_FA")?;
        monitor.write_all(b"quit\n")?;
        firmware.finish()?;
        let report = fs::read_to_string(stick.path.join("report02.txt"))?;
        ["QUERY_DEV_CAP", "# self-test passed", "\nend "]
            .into_iter()
            .try_for_each(|words| expect_text(&report, words))
    }

    fn embassy(&self) -> Result<()> {
        self.lab.step("aarch64: the same under Embassy");
        let log = self.self_test_and_ping(&Board::Aarch64.build("embassy")?)?;
        ensure!(
            figure(&log, "turns")? > PINGS,
            "the other task was starved:\n{log}"
        );
        Ok(())
    }

    fn xrc(&self) -> Result<()> {
        self.lab
            .step("aarch64: XRC with a Linux process, both ways");
        self.lab.install_c("transport/examples/linux/xrc_peer.c")?;
        let firmware = self.boot(&Board::Aarch64.build("xrc")?, &[])?;
        let log = firmware.wait_for("listening on: ", 1)?;
        let gid = log
            .rsplit("listening on: ")
            .next()
            .unwrap_or_default()
            .trim();
        let target = self
            .linux
            .spawn("wait_active; xrc_peer listen gid :: 7473")?;
        target.wait_for("listening")?;
        expect_text(
            &self.linux.run(format!("xrc_peer connect gid {gid} 7472"))?,
            "foreign SRQ: refused",
        )?;
        expect_text(&target.finish()?, "disconnected")?;
        firmware.finish().map(drop)
    }

    fn acquisition(&self) -> Result<()> {
        self.lab
            .step("aarch64: acquisition, through two restarts of the collector");
        self.lab
            .install_c("boards/qemu-virt/examples/collector.c")?;
        let monitor = ["-monitor", &format!("unix:{MONITOR},server,nowait")];
        let firmware = self.boot(&Board::Aarch64.build("acquisition")?, &monitor)?;
        self.await_address()?;
        for run in 1..=3 {
            let collector = self.linux.spawn(COLLECTOR)?;
            collector.wait_for("50 blocks intact")?;
            firmware.wait_for("streaming from block", run)?;
            self.linux.run("pkill -KILL -x collector")?;
            collector.outcome()?;
        }
        let mut monitor = UnixStream::connect(self.lab.dir().join(MONITOR))?;
        monitor.write_all(b"quit\n")?;
        firmware.finish().map(drop)
    }
}
