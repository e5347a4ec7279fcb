//! Our stack against rdma-core's programs by IP, each way. Several scenarios share these.

use std::cell::Cell;

use anyhow::{Result, ensure};

use super::linux::{expect_text, labelled, serve};
use crate::{Build, Guest, Job, Lab, Sim};

/// Our addresses, and Linux's.
pub(super) const OURS: [&str; 2] = ["10.0.0.1", "fd00::1"];
pub(super) const LINUX: [&str; 2] = ["10.0.0.2", "fd00::2"];

const ROUNDS: u64 = 20;
const PING_BYTES: u64 = 10_000;
/// Ten messages of a hundred bytes, which is what the other programs send unless told otherwise.
const DEFAULT_PAYLOAD: u64 = 1000;
const GROUP: &str = "239.1.2.3";

/// Our guest on card 0, and Linux's at the other end of the cable.
pub(super) struct Pair<'a> {
    pub(super) lab: &'a Lab,
    sim: &'a Sim,
    ours: &'a Guest,
    pub(super) linux: &'a Guest,
    /// Where `rping` serves.
    pub(super) linux_addresses: [&'static str; 2],
    /// Two if Linux's side is a simulated card too, whose payload is counted.
    cards: usize,
}

/// Builds `ip_peer`. Guests that idle meanwhile would only slow that down.
pub(super) fn install(lab: &Lab) -> Result<()> {
    lab.install_example("bareverbs-host-tests", "ip_peer", Build::Quick)
        .map(drop)
}

/// The start of our command and of Linux's.
fn pings(options: &str, version: usize) -> [String; 2] {
    let (address, prefix) = (OURS[version], [24, 64][version]);
    [
        format!("bareverbs ping {options} --ip {address}/{prefix}"),
        format!("rping -V -C {ROUNDS} -S {PING_BYTES}"),
    ]
}

/// Whether our server answered every ping, and then met silence. `rping` exits right after its DREQ,
/// so Linux never repeats one that the cable loses.
fn missed_the_dreq(output: &str) -> bool {
    let ending = labelled(output, &format!("failed after {ROUNDS} pings"));
    let silences = ["the peer does not answer", "the peer has stopped answering"];
    ending.is_ok_and(|cause| silences.iter().any(|it| cause.ends_with(it)))
}

impl<'a> Pair<'a> {
    /// Hands our card to VFIO, while Linux runs `set_up`.
    pub(super) fn new(
        lab: &'a Lab,
        sim: &'a Sim,
        [ours, linux]: &'a [Guest; 2],
        cards: usize,
        set_up: &str,
    ) -> Result<Self> {
        let binding = ours.spawn("bind_vfio")?;
        linux.run(set_up)?;
        binding.finish()?;
        Ok(Self {
            lab,
            sim,
            ours,
            linux,
            linux_addresses: LINUX,
            cards,
        })
    }

    /// Runs `work`, which must put `bytes` on the cable from our side and from Linux's.
    fn moving<T>(&self, bytes: [u64; 2], work: impl FnOnce() -> Result<T>) -> Result<T> {
        let before = self.sim.counters()?;
        let result = work()?;
        let during = self.sim.counters()?.since(&before);
        for (card, &least) in bytes[..self.cards].iter().enumerate() {
            let sent = during.get(card, "payload_bytes_sent")?;
            ensure!(
                sent >= least,
                "card {card} put {sent} bytes on the cable, not {least}"
            );
        }
        Ok(result)
    }

    /// `rping -V` against `bareverbs ping` with `options`, each way. `version` picks IPv4 or IPv6.
    pub(super) fn rping(&self, options: &str, version: usize) -> Result<()> {
        self.rping_to_us(options, version)?;
        self.rping_from_us(options, version)
    }

    pub(super) fn rping_to_us(&self, options: &str, version: usize) -> Result<()> {
        let (ours, [ping, rping]) = (OURS[version], pings(options, version));
        self.lab.step(format!("rping -V to {ours}"));
        self.moving([ROUNDS * PING_BYTES; 2], || {
            let before = self.sim.counters()?.lost();
            let server = self.ours.spawn(format!("{ping} --listen --clients 1"))?;
            self.linux
                .spawn(format!(
                    "until_true ping -c 1 -W 1 {ours}; {rping} -c -a {ours}"
                ))?
                .finish_beside(&server)?;
            let lost = self.sim.counters()?.lost() > before;
            if lost && missed_the_dreq(&server.outcome()?.output) {
                return Ok(());
            }
            server.finish().map(drop)
        })
    }

    pub(super) fn rping_from_us(&self, options: &str, version: usize) -> Result<()> {
        let (linux, [ping, rping]) = (self.linux_addresses[version], pings(options, version));
        self.lab.step(format!("bareverbs ping to {linux}"));
        self.moving([ROUNDS * PING_BYTES; 2], || {
            let server = serve(
                self.linux,
                &format!("{rping} -s -a {linux}"),
                "cm_listening",
            )?;
            self.ours
                .spawn(format!(
                    "{ping} --count {ROUNDS} --size {PING_BYTES} {linux}"
                ))?
                .finish_beside(&server)?;
            server.finish().map(drop)
        })
    }

    /// Starts a node that keeps running while the fabric changes around it.
    pub(super) fn start_peer(&self, options: &str) -> Result<Peer<'_>> {
        let [v4, v6] = OURS;
        let command = format!(
            "rm -f /tmp/tasks; mkfifo /tmp/tasks; ip_peer $(cards) {v4}/24 {v6}/64 {options} <> /tmp/tasks"
        );
        let job = self.ours.spawn(command)?;
        job.wait_for("started")?;
        Ok(Peer {
            pair: self,
            job,
            tasks: Cell::new(0),
        })
    }
}

/// A running `ip_peer`.
pub(super) struct Peer<'a> {
    pair: &'a Pair<'a>,
    job: Job,
    tasks: Cell<u32>,
}

impl Peer<'_> {
    pub(super) fn begin(&self, task: &str) -> Result<()> {
        self.tasks.set(self.tasks.get() + 1);
        self.pair
            .ours
            .run(format!("echo '{task}' > /tmp/tasks"))
            .map(drop)
    }

    pub(super) fn reach(&self, stage: &str) -> Result<()> {
        self.job
            .wait_for(&format!("{stage} {}.", self.tasks.get()))
            .map(drop)
    }

    /// Our `task` serves Linux's `client`, whose output is returned.
    fn serves(&self, task: &str, client: &str, payload: [u64; 2]) -> Result<String> {
        self.pair.lab.step(client);
        self.pair.moving(payload, || {
            self.begin(task)?;
            self.reach("ready")?;
            let output = self.pair.linux.spawn(client)?.finish_beside(&self.job)?;
            self.reach("done").map(|()| output)
        })
    }

    /// Our `task` is the client of Linux's `server`, which is listening once it has printed `ready`.
    fn uses(
        &self,
        task: &str,
        server: &str,
        ready: Option<&str>,
        payload: [u64; 2],
    ) -> Result<String> {
        self.pair.lab.step(server);
        self.pair.moving(payload, || {
            let server = serve(
                self.pair.linux,
                &format!("stdbuf -oL {server}"),
                ready.map_or("cm_listening", |_| "true"),
            )?;
            ready.map(|text| server.wait_for(text)).transpose()?;
            self.begin(task)?;
            self.reach("done")?;
            server.finish()
        })
    }

    /// Waits until Linux can ping both of our addresses.
    pub(super) fn ping(&self) -> Result<()> {
        self.pair.lab.step("ping, over IPv4 and IPv6");
        self.ping_each(&OURS)
    }

    pub(super) fn ping_each(&self, addresses: &[&str]) -> Result<()> {
        self.begin("wait-for-ip")?;
        self.reach("done")?;
        addresses.iter().try_for_each(|address| {
            let command = format!(
                "until_true ping -c 1 -W 1 {address}; ping -c 3 -i 0.2 -w 60 -s 1400 {address}"
            );
            self.pair
                .linux
                .spawn(command)?
                .finish_beside(&self.job)
                .map(drop)
        })
    }

    /// `ucmatose` or `udaddy`, each way. `version` picks IPv4 or IPv6.
    pub(super) fn both_ways(&self, program: &str, version: usize) -> Result<()> {
        let (ours, linux, payload) = (OURS[version], LINUX[version], [DEFAULT_PAYLOAD; 2]);
        let client = self.serves(
            &format!("{program}-server"),
            &format!("{program} -s {ours}"),
            payload,
        )?;
        let server = self.uses(
            &format!("{program}-client {linux}"),
            &format!("{program} -b {linux}"),
            None,
            payload,
        )?;
        [client, server]
            .iter()
            .try_for_each(|output| expect_text(output, "data transfers complete"))
    }

    /// `mckey`, each way.
    pub(super) fn multicast(&self) -> Result<()> {
        let mckey = format!("mckey -m {GROUP} -b {}", LINUX[0]);
        self.serves(
            &format!("mckey {GROUP}"),
            &format!("{mckey} -s"),
            [0, DEFAULT_PAYLOAD],
        )?;
        let output = self.uses(
            &format!("mckey-sender {GROUP}"),
            &mckey,
            Some("receiving data"),
            [DEFAULT_PAYLOAD, 0],
        )?;
        expect_text(&output, "data transfers complete")
    }

    /// TCP through smoltcp, on the port that also carries RDMA.
    pub(super) fn tcp_echo(&self) -> Result<()> {
        let client = format!(
            "python3 -c \"import os, socket; s = socket.create_connection(('{}', 7)); f = s.makefile('rb')\n\
             for block in [os.urandom(5000) for _ in range(20)]: s.sendall(block); assert f.read(5000) == block\"",
            OURS[0]
        );
        self.pair.lab.step("TCP echo through smoltcp");
        self.begin("tcp-echo")?;
        self.reach("ready")?;
        self.pair.linux.spawn(client)?.finish_beside(&self.job)?;
        self.reach("done")
    }

    pub(super) fn quit(self) -> Result<()> {
        self.begin("quit")?;
        self.job.finish().map(drop)
    }
}
