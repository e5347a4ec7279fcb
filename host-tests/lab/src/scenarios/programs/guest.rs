//! Debian's programs on our library under VFIO, against a Linux peer on the stock libraries.

use anyhow::{Result, ensure};

use crate::scenarios::linux::{IP, expect_text, in_both};
use crate::scenarios::roce::{LOAD_SOFT_ROCE, beside_virtio};
use crate::{Build, Card, Guest, Job, Lab, Sim};

/// Where the guests reach each other by TCP, over which some programs exchange their addresses.
const SIDE_CHANNEL: [&str; 2] = ["192.168.0.1", "192.168.0.2"];
const ROUNDS: u64 = 20;
const MESSAGE: u64 = 10_000;
const OPTIONS: &str = "-n 20 -s 10000";

/// Where a client finds its server.
#[derive(Clone, Copy)]
enum By {
    Tcp,
    RdmaCm,
}

struct Program {
    /// `HOST` stands for the server's address, and `OPTIONS` for [`OPTIONS`].
    server: &'static str,
    client: &'static str,
    by: By,
    /// The least that the server and the client each put on the cable.
    payload: [u64; 2],
}

impl Program {
    const fn new(server: &'static str, client: &'static str, by: By, payload: [u64; 2]) -> Self {
        Self {
            server,
            client,
            by,
            payload,
        }
    }

    /// One that is the client when it is given the server's address.
    const fn pair(command: &'static str, by: By, payload: [u64; 2]) -> Self {
        Self::new(command, "", by, payload)
    }
}

const ALL: u64 = ROUNDS * MESSAGE;
const RPING: Program = Program::new(
    "rping -s -V -C 20 -S 10000",
    "rping -c -V -C 20 -S 10000 -a HOST",
    By::RdmaCm,
    [ALL; 2],
);
const UDADDY: Program = Program::new("udaddy", "udaddy -s HOST", By::RdmaCm, [1000; 2]);
const PROGRAMS: [Program; 6] = [
    RPING,
    UDADDY,
    Program::pair("ibv_srq_pingpong --chk -e -q 4 OPTIONS", By::Tcp, [ALL; 2]),
    Program::pair("ibv_uc_pingpong --chk -e OPTIONS", By::Tcp, [ALL; 2]),
    // Each side waits for the other's write to land.
    Program::pair("ib_write_lat -F -c UC OPTIONS", By::Tcp, [ALL; 2]),
    Program::pair("ib_atomic_bw -F -n 20", By::Tcp, [0; 2]),
];
const RARE_VERBS: Program = Program::new(
    "rare_verbs listen ip 0.0.0.0 7471",
    "rare_verbs connect ip HOST 7471",
    By::RdmaCm,
    [1 << 16; 2],
);
/// What the server and the client of `rare_verbs` each judge.
#[rustfmt::skip]
const JUDGED: [&[&str]; 2] = [
    &["write with immediate data", "fence", "solicited events", "queried PSNs", "a chosen I/O address", "windows", "remote invalidation"],
    &["atomics", "CQ moderation", "pausing and draining", "resuming after a send error", "CQ overrun"],
];

/// Two cards on a switch, so that Linux's port stays up while ours comes and goes.
pub(super) fn switched(lab: &Lab) -> Result<Sim> {
    lab.sim(Card::Cx3).args(["--switch"]).start()
}

/// Has Linux manage the subnet, with the first of the addresses.
pub(super) fn start_linux(linux: &Guest) -> Result<Job> {
    linux.expect_ports_to_leave();
    let address = IP[0];
    linux.spawn(format!(
        "load_mlx4; start_opensm; wait_active; ipoib_up {address}/24"
    ))
}

pub(super) fn run(lab: &Lab) -> Result<()> {
    lab.install_verbs(Build::Quick)?;
    lab.install_c("host-tests/lab/guest/rare_verbs.c")?;
    let sim = switched(lab)?;
    let socket = lab.unique_name("side") + ".sock";
    let boot = |index: usize, name, role| {
        let backend = format!("stream,id=side,{role},addr.type=unix,addr.path={socket}");
        let nic = format!("virtio-net-pci,netdev=side,romfile=,mac=52:54:00:00:00:0{index}");
        let guest = lab.guest(name).card(sim.card(index));
        guest.args(["-netdev", &backend, "-device", &nic]).boot()
    };
    let guests = [
        boot(0, "linux", "server=on")?,
        boot(1, "ours", "server=off,reconnect-ms=200")?,
    ];
    let starting = start_linux(&guests[0])?;
    guests[1].run("bind_vfio")?;
    in_both(&guests, |index| {
        format!(
            "modprobe virtio_net; link_up eth0 {}/24",
            SIDE_CHANNEL[index]
        )
    })?;
    starting.finish()?;

    let bench = Bench {
        lab,
        guests: &guests,
        interface: "ib0",
        cards: Some(&sim),
    };
    for server in [0, 1] {
        // Each client overruns a CQ on purpose.
        sim.expect_violation(1 - server, "CqOverrun");
        guests[0].expect_warning("CQ overrun");
        let outputs = bench.run(server, &RARE_VERBS)?;
        for (output, steps) in outputs.iter().zip(JUDGED) {
            (steps.iter())
                .try_for_each(|step| expect_text(output, &format!("passed: {step}\n")))?;
        }
    }
    for program in &PROGRAMS {
        for server in [0, 1] {
            let outputs = bench.run(server, program)?;
            // The pingpong programs report bad data but still succeed.
            let spoiled = outputs.iter().find(|it| it.contains("invalid data"));
            ensure!(spoiled.is_none(), "data was spoiled: {spoiled:?}");
        }
    }
    lab.shut_down()
}

/// RoCE v2, against Soft-RoCE. Its transport shares nothing with the simulator's.
pub(super) fn roce(lab: &Lab) -> Result<()> {
    lab.install_verbs(Build::Quick)?;
    let (_sim, [ours, linux]) = beside_virtio(lab, 0.0)?;
    let starting = linux.spawn(format!(
        "{LOAD_SOFT_ROCE}; link_up eth0 {}/24; rdma link add rxe0 type rxe netdev eth0",
        IP[0]
    ))?;
    ours.run("bind_vfio")?;
    starting.finish()?;
    let bench = Bench {
        lab,
        guests: &[linux, ours],
        interface: "eth0",
        cards: None,
    };
    for program in [RPING, UDADDY] {
        for server in [0, 1] {
            bench.run(server, &program)?;
        }
    }
    lab.shut_down()
}

struct Bench<'a> {
    lab: &'a Lab,
    /// Linux's, and ours.
    guests: &'a [Guest; 2],
    /// Linux's end of the cable.
    interface: &'a str,
    /// If both guests have a simulated card, which counts what it sends.
    cards: Option<&'a Sim>,
}

impl Bench<'_> {
    /// Runs `program` with its server in the guest of that index, and gives that one's output first.
    fn run(&self, server: usize, program: &Program) -> Result<[String; 2]> {
        let (client, guests) = (1 - server, self.guests);
        let (host, ready) = match program.by {
            By::Tcp => (SIDE_CHANNEL[server], "tcp_listening 18515"),
            By::RdmaCm => (IP[server], "cm_listening"),
        };
        let prefixes = [
            // Our queue pair for IP is another each time.
            format!("ip neighbour flush dev {};", self.interface),
            format!(
                "bareverbs run --device $(cards) --ip {}/24 -- env BAREVERBS_LOG=info",
                IP[1]
            ),
        ];
        let command = |index: usize, words: &str| {
            let words = words.replace("HOST", host).replace("OPTIONS", OPTIONS);
            format!("{} {words}", prefixes[index])
        };
        let client_words = match program.client {
            "" => format!("{} HOST", program.server),
            words => words.into(),
        };
        let (name, whose) = (
            program.server.replace(" OPTIONS", ""),
            ["Linux", "ours"][server],
        );
        self.lab.step(format!("{name}, with {whose} as the server"));
        let exchange = || {
            let words = command(server, program.server);
            let serving = guests[server].spawn(words)?;
            let words = if let (1, By::RdmaCm) = (server, program.by) {
                serving.wait_for("listening on")?;
                // Linux's client would allow only 2 s for ARP, and for opensm to finish its sweep.
                format!("until_true ping -c 1 -W 1 HOST; {client_words}")
            } else {
                guests[server].spawn(ready)?.finish_beside(&serving)?;
                client_words
            };
            let asking = guests[client].spawn(command(client, &words))?;
            let output = asking.finish_beside(&serving)?;
            Ok([serving.finish()?, output])
        };
        let payload = [program.payload[server], program.payload[client]];
        match self.cards {
            Some(sim) => sim.expect_payload(payload, exchange),
            None => exchange(),
        }
    }
}
