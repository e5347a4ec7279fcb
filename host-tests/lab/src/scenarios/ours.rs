//! Our stack in a guest: the example `lab-peer`, on a card bound to vfio-pci.

use anyhow::Result;

use super::linux::{IP, labelled};
use crate::{Build, Card, Guest, Job, Lab, Sim};

pub(super) fn install(lab: &Lab) -> Result<()> {
    lab.install_example("bareverbs-cli", "lab-peer", Build::Quick)
        .map(drop)
}

/// A guest, the stack that drives its card, and how a peer reaches it.
pub(super) struct Host {
    pub(super) guest: Guest,
    gid: String,
    card: usize,
    /// Our node, unless the stack is Linux's.
    node: Option<Job>,
}

/// How a client names its server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum By {
    Gid,
    Ipv4,
    Ipv6,
    /// The plain service ID that a GID and port stand for. Only our side can say this.
    ServiceId,
}

/// One job, as a C program for Linux and as an order for `lab-peer`.
#[derive(Clone, Copy)]
pub(super) struct Program {
    pub(super) linux: &'static str,
    pub(super) ours: &'static str,
}

const PORT: u16 = 7471;
const IB_PORT_SPACE: u64 = 0x13f << 16;
const IPV6: [&str; 2] = ["fd00::1", "fd00::2"];

/// Our node on card 0, and Linux with opensm and IPoIB on card 1.
pub(super) fn beside_linux(lab: &Lab, card: Card) -> Result<(Sim, [Host; 2])> {
    install(lab)?;
    let sim = lab.sim(card).start()?;
    let [ours, linux] = lab.guests(&sim, ["ours", "linux"])?;
    let starting = linux.spawn(format!(
        "load_mlx4; start_opensm; wait_active; ipoib_up {}/24
         ip address add {}/64 dev ib0 nodad",
        IP[1], IPV6[1]
    ))?;
    let ours = Starting::new(ours, 0, "")?.until_active()?;
    starting.finish()?;
    let gid = linux.run("port gids/0")?.trim().to_owned();
    Ok((
        sim,
        [
            ours,
            Host {
                guest: linux,
                gid,
                card: 1,
                node: None,
            },
        ],
    ))
}

/// Our node, before its port is active.
pub(super) struct Starting {
    guest: Guest,
    card: usize,
    node: Job,
}

impl Starting {
    /// `options` are those of `lab-peer serve`.
    pub(super) fn new(guest: Guest, card: usize, options: &str) -> Result<Self> {
        let addresses = format!("--ip {}/24 --ip {}/64", IP[card], IPV6[card]);
        let node = guest.spawn(format!("bind_vfio; lab-peer serve {addresses} {options}"))?;
        Ok(Self { guest, card, node })
    }

    pub(super) fn until_active(self) -> Result<Host> {
        let Self { guest, card, node } = self;
        let gid = labelled(&node.wait_for("serving")?, "gid")?.to_owned();
        Ok(Host {
            guest,
            gid,
            card,
            node: Some(node),
        })
    }
}

impl Host {
    pub(super) fn name(&self) -> &'static str {
        if self.node.is_some() { "ours" } else { "Linux" }
    }

    /// Starts `program` as a server, and waits until it listens.
    pub(super) fn listen(&self, program: Program, by: By, rest: &str) -> Result<Job> {
        let job = self.start(program, "listen", self, by, rest)?;
        job.wait_for("listening")?;
        Ok(job)
    }

    pub(super) fn connect(
        &self,
        program: Program,
        server: &Self,
        by: By,
        rest: &str,
    ) -> Result<Job> {
        self.start(program, "connect", server, by, rest)
    }

    /// Shuts our node down, and fails if that does.
    pub(super) fn stop(&self) -> Result<()> {
        self.node.iter().try_for_each(|node| {
            self.guest.run("lab-peer stop")?;
            node.finish().map(drop)
        })
    }

    fn start(
        &self,
        program: Program,
        role: &str,
        server: &Self,
        by: By,
        rest: &str,
    ) -> Result<Job> {
        let (gid, v4, v6) = (&server.gid, IP[server.card], IPV6[server.card]);
        let (command, address) = match self.node {
            None => (
                program.linux.to_owned(),
                match by {
                    By::Gid | By::ServiceId => format!("gid {gid} {PORT}"),
                    By::Ipv4 => format!("ip {v4} {PORT}"),
                    By::Ipv6 => format!("ip {v6} {PORT}"),
                },
            ),
            Some(_) => (
                format!("lab-peer {}", program.ours),
                match by {
                    By::Gid => format!("'[{gid}]:{PORT}'"),
                    By::ServiceId => format!("service:{}@{gid}", IB_PORT_SPACE | u64::from(PORT)),
                    By::Ipv4 => format!("{v4}:{PORT}"),
                    By::Ipv6 => format!("'[{v6}]:{PORT}'"),
                },
            ),
        };
        self.guest
            .spawn(format!("{command} {role} {address} {rest}"))
    }
}
