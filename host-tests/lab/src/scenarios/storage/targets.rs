//! The three stock targets in one guest, set up by the commands of the manual.

use anyhow::{Context, Result, bail};

use crate::scenarios::linux::IP;
use crate::scenarios::roce::expect_mlx4_en;
use crate::{Card, Guest, GuestBuilder, Lab, Sim, SimBuilder};

const MANUAL: &str = "docs/targets.md";
/// As the manual gives them to LIO.
pub(in crate::scenarios) const CHAP: [&str; 2] = ["lab", "open-sesame-1234"];
/// Our default name on card 1.
pub(super) const INITIATOR: &str = "eui.0002c90300b00020";
/// LIO looks for a folder that only targetcli makes.
const NO_TARGETCLI: &str = "db_root: cannot open";
/// nvmet's answer to a host that has lost it in mid-write, and asks.
const OLD_CONTROLLER_IS_GONE: &str = "could not find controller";
/// LIO is stopped in steps, and says this of a login between the first and the second: its group is
/// disabled, but its portal still listens. It answers "service unavailable", and the host tries again.
const LOGIN_WHILE_STOPPING: [&str; 2] = [
    "Unable to locate Target Portal Group",
    "iSCSI Login negotiation failed",
];
/// Each page that Linux maps would cost a message to the simulator, and tgtd maps 40,000.
const NO_IOMMU: &str = "intel_iommu=off";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::scenarios) enum Target {
    Nvmet,
    Tgtd,
    Lio,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::scenarios) enum Link {
    Ib,
    Ethernet,
}

/// One of the ways in which a scenario's cases differ, by which its arguments choose among them.
pub(in crate::scenarios) trait Choice:
    Copy + std::fmt::Debug + 'static
{
    const ALL: &[Self];

    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// Those that `words` name, which it takes out; or all, if they name none.
    fn take(words: &mut Vec<String>) -> Vec<Self> {
        let all = Self::ALL.iter().copied();
        let named: Vec<_> = all.filter(|it| words.contains(&it.name())).collect();
        words.retain(|word| named.iter().all(|it| it.name() != *word));
        match named.is_empty() {
            true => Self::ALL.into(),
            false => named,
        }
    }
}

pub(in crate::scenarios) fn refuse_the_rest(words: &[String]) -> Result<()> {
    match words.first() {
        Some(word) => bail!("`{word}` is no part of this scenario; see `cargo lab --list`"),
        None => Ok(()),
    }
}

impl Choice for Target {
    const ALL: &[Self] = &[Self::Nvmet, Self::Tgtd, Self::Lio];
}

impl Choice for Link {
    const ALL: &[Self] = &[Self::Ib, Self::Ethernet];
}

impl Target {
    /// Its scheme and address.
    pub(in crate::scenarios) fn portal(self) -> String {
        match self {
            Self::Nvmet => format!("nvme+rdma://{}:4420", IP[0]),
            Self::Tgtd => format!("iser://{}:3260", IP[0]),
            Self::Lio => format!("iser://{}:3261", IP[0]),
        }
    }

    pub(in crate::scenarios) fn qualified_name(self) -> String {
        let kind = if self == Self::Nvmet { "nqn" } else { "iqn" };
        format!("{kind}.2026-01.org.example:{}", self.name())
    }

    /// The URL of a unit.
    pub(super) fn unit(self, number: u32) -> String {
        format!("{}/{}/{number}", self.portal(), self.qualified_name())
    }

    /// The URL of the manual's disk.
    pub(in crate::scenarios) fn url(self) -> String {
        self.unit(u32::from(self != Self::Lio))
    }

    /// The manual's commands to start it, and to stop it.
    fn scripts(self) -> Result<[String; 2]> {
        let manual = std::fs::read_to_string(Lab::workspace().join(MANUAL))?;
        let is_ours = |section: &&str| section.to_lowercase().starts_with(&(self.name() + "\n"));
        let section = manual.split("\n## ").find(is_ours).unwrap_or_default();
        let blocks = section.split("```sh\n").skip(1);
        let blocks: Vec<_> = blocks
            .filter_map(|it| it.split("```").next())
            .map(String::from)
            .collect();
        let scripts = blocks.try_into().ok();
        scripts.with_context(|| format!("{MANUAL} needs two blocks for {}", self.name()))
    }
}

/// Linux on card 0, for one client after another on card 1.
pub(in crate::scenarios) struct Server {
    pub(in crate::scenarios) sim: Sim,
    pub(in crate::scenarios) guest: Guest,
    link: Link,
}

impl Server {
    /// Returns while the guest boots.
    pub(in crate::scenarios) fn boot(
        lab: &Lab,
        link: Link,
        tune: impl FnOnce(SimBuilder) -> SimBuilder,
        equip: impl FnOnce(GuestBuilder) -> GuestBuilder,
    ) -> Result<Self> {
        let sim = match link {
            Link::Ib => lab.sim(Card::Cx3),
            Link::Ethernet => lab.sim(Card::Cx3pro).args(["--link=roce2"]),
        };
        let sim = tune(sim).without_capture().start()?;
        let guest = lab.guest("server").memory_mib(1024).card(sim.card(0));
        let guest = equip(guest.kernel_options(NO_IOMMU)).boot()?;
        guest.expect_ports_to_leave();
        expect_mlx4_en(&guest);
        guest.expect_warning(NO_TARGETCLI);
        guest.expect_warning(OLD_CONTROLLER_IS_GONE);
        Ok(Self { sim, guest, link })
    }

    /// Gives the port its address, which needs no link yet.
    pub(in crate::scenarios) fn join_network(&self) -> Result<()> {
        let (drivers, interface) = match self.link {
            Link::Ib => (
                "start_opensm --guid 0x$(port gids/0 | cut -c21- | tr -d :); modprobe ib_ipoib",
                "ib0",
            ),
            Link::Ethernet => ("modprobe mlx4_en", "eth0"),
        };
        self.guest.run(format!(
            "load_mlx4; {drivers}; until_true test -e /sys/class/net/{interface}
             ip address add {}/24 dev {interface}; ip link set {interface} up",
            IP[0]
        ))?;
        Ok(())
    }

    pub(in crate::scenarios) fn start(&self, target: Target, disk: &str) -> Result<()> {
        let [start, _] = target.scripts()?;
        self.run(disk, &start)
    }

    pub(in crate::scenarios) fn restart(&self, target: Target, disk: &str) -> Result<()> {
        let [start, stop] = target.scripts()?;
        if target == Target::Lio {
            (LOGIN_WHILE_STOPPING.iter()).for_each(|text| self.guest.expect_warning(text));
        }
        self.run(disk, &format!("{stop}{start}"))
    }

    fn run(&self, disk: &str, script: &str) -> Result<()> {
        let script = format!(
            "ADDRESS={} DISK={disk} INITIATOR={INITIATOR}\n{script}",
            IP[0]
        );
        self.guest.run(script).map(drop)
    }
}
