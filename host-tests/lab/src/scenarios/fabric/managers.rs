//! Two of our nodes, one with `--subnet-manager`, on a large fabric that opensm manages or has left.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::scenarios::linux::IP;
use crate::{Capture, Card, Guest, Job, Lab};

const END_PORTS: usize = 100;
const SWITCHES: usize = 7;
/// The address and the options of each of our nodes.
const NODES: [(&str, &str); 2] = [(IP[0], ""), ("10.0.0.3", "--subnet-manager")];
/// Longer than a standby of ours waits for a master on a fabric of its own.
const ABSENCE: Duration = Duration::from_secs(30);
/// Long enough for a node that is left waiting to look at the fabric several times.
const WAIT: Duration = Duration::from_secs(5);

// The reasons that the nodes give for standing aside.
const SEES_A_SWITCH: &str = "stands aside: the cable leads to a switch";
const TOO_LARGE: &str = "stands aside: the fabric has more than 64";
const CONFIGURED: &str = "has configured this fabric";

const SUBNET_MANAGEMENT: &str = "infiniband.mad.mgmtclass in {0x01, 0x81}";
const GET: &str = "infiniband.mad.method == 0x01";
const SET: &str = "infiniband.mad.method == 0x02";

/// opensm answers no query until its first sweep has ended, and only then has the port had its events.
const START_OPENSM: &str =
    "start_opensm; wait_state ACTIVE; until_true saquery --timeout 200 -c; wait_active";

struct Nodes([Job; 2]);

impl Nodes {
    fn start(ours: &Guest) -> Result<Self> {
        let start = |index: usize| {
            let (address, options) = NODES[index];
            let device = format!("$(cards | sed -n {}p)", index + 1);
            ours.spawn(format!(
                "bareverbs ping --listen --device {device} --ip {address}/24 --timeout 1h {options}"
            ))
        };
        Ok(Self([start(0)?, start(1)?]))
    }

    /// Waits until each node has printed its text.
    fn wait_for(&self, texts: [&str; 2]) -> Result<()> {
        let mut expected = self.0.iter().zip(texts);
        expected.try_for_each(|(job, text)| job.wait_for(text).map(drop))
    }

    fn restart(self, ours: &Guest) -> Result<Self> {
        for job in &self.0 {
            ensure!(job.status().is_none(), "{job} ended:\n{}", job.output());
            job.signal("INT")?;
        }
        self.0.iter().try_for_each(|job| job.outcome().map(drop))?;
        Self::start(ours)
    }

    /// Has Linux reach each node by IP, and then run `command` on its `$address`.
    fn reach(&self, linux: &Guest, command: &str) -> Result<()> {
        NODES
            .iter()
            .zip(&self.0)
            .try_for_each(|((address, _), node)| {
                let script =
                    format!("address={address}; until_true ping -c 1 -W 1 $address; {command}");
                linux.spawn(script)?.finish_beside(node).map(drop)
            })
    }
}

pub(super) fn run(lab: &Lab) -> Result<()> {
    const RPING: &str = "rping -c -V -C 3 -a $address";
    let end_ports = format!("--end-ports={END_PORTS}");
    let options = ["--switch", &end_ports, "--pcap-card=0", "--pcap-card=1"];
    let sim = lab.sim(Card::Cx3).cards(3).args(options).start()?;
    let ours = lab.guest("ours").card(sim.card(0)).card(sim.card(1));
    let ours = ours.boot()?;
    let linux = lab.guest("linux").card(sim.card(2)).boot()?;
    let loading = linux.spawn("load_mlx4")?;
    ours.run("bind_vfio")?;

    lab.step("our nodes start on a fabric that has never had a manager");
    let nodes = Nodes::start(&ours)?;
    nodes.wait_for([SEES_A_SWITCH, TOO_LARGE])?;
    loading.finish()?;

    lab.step("opensm starts");
    linux.run(format!("{START_OPENSM}; ipoib_up {}/24", IP[1]))?;
    nodes.reach(&linux, RPING)?;
    let found = linux.run("ibnetdiscover --list")?;
    let count = |kind| found.lines().filter(|line| line.starts_with(kind)).count();
    ensure!(
        [count("Ca"), count("Switch")] == [END_PORTS + 3, SWITCHES],
        "ibnetdiscover finds another fabric:\n{found}"
    );

    lab.step("our nodes start again while it runs");
    linux.expect_ports_to_leave();
    let nodes = nodes.restart(&ours)?;
    nodes.wait_for(["listening"; 2])?;

    lab.step("opensm restarts");
    linux.run(format!("stop_opensm; {START_OPENSM}"))?;
    nodes.reach(&linux, RPING)?;

    lab.step("opensm is away, and the fabric goes on forwarding");
    linux.run("stop_opensm")?;
    lab.pause(ABSENCE)?;
    nodes.reach(&linux, "test $(port sm_lid) = $(port lid)")?;

    lab.step("our nodes start again while it is away");
    let nodes = nodes.restart(&ours)?;
    nodes.wait_for([SEES_A_SWITCH, CONFIGURED])?;
    lab.pause(WAIT)?;

    lab.step("opensm comes back");
    linux.run(START_OPENSM)?;
    nodes.reach(&linux, RPING)?;
    lab.shut_down()?;

    let count = |way, method| sim.capture().count(&[way, SUBNET_MANAGEMENT, method]);
    let (gets, sets) = (count(Capture::OUTWARD, GET)?, count(Capture::OUTWARD, SET)?);
    let received = count(Capture::INWARD, SET)?;
    lab.step(format!(
        "our nodes sent {gets} Gets and {sets} Sets, and were sent {received} Sets"
    ));
    ensure!(gets > 0 && received > 0, "the capture is blind");
    ensure!(sets == 0, "our nodes wrote to a fabric that is not theirs");
    Ok(())
}
