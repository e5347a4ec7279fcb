//! Two simulated cards, a cable, and one thread that steps them all.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bareverbs::{Config, Node, NodeState, PortNumber, PortState, PortStatus};
use bareverbs_sim::{Cable, Direction, Faults, Host, SimPlatform, Simulation};

use super::Args;
use crate::interrupt::{Interrupt, Interrupted};
use crate::target::ensure_no_violations;

type SimNode = Node<SimPlatform>;

/// In simulated time, for each of booting, linking and shutting down.
const STAGE_LIMIT: Duration = Duration::from_secs(60);

pub(super) struct Bench {
    pub(super) a: SimNode,
    pub(super) b: SimNode,
    cable: Cable,
    simulation: Simulation,
    interrupt: Interrupt,
}

impl Bench {
    pub(super) fn new(args: &Args, pcap: Option<&Path>, interrupt: Interrupt) -> Result<Self> {
        let simulation = Simulation::new(args.seed);
        let card = args.link.simulated_card(args.card)?;
        let [a, b] = [(); 2].map(|()| {
            let model = simulation.next_model(card);
            let model = model.with_link(args.link.simulated_layer());
            simulation.add_card_with(model, Host::default())
        });
        let cable = simulation.connect(&a, &b);
        cable.set_faults(Faults::none().loss(args.loss));
        if let Some(path) = pcap {
            simulation
                .start_capture(path)
                .context("cannot write the capture")?;
        }
        let (config, roce) = (Config::minimal(), args.link.roce());
        let config = roce.map_or(config, |version| config.roce(version));
        let a = Node::start(a.platform(), &config.subnet_manager(roce.is_none()))?;
        let b = Node::start(b.platform(), &config)?;
        Ok(Self {
            a,
            b,
            cable,
            simulation,
            interrupt,
        })
    }

    /// Steps both nodes and then `program`, until that has a value or `limit` has passed.
    pub(super) fn run<T>(
        &mut self,
        limit: Duration,
        mut program: impl FnMut(&mut SimNode, &mut SimNode) -> Result<Option<T>>,
    ) -> Result<T> {
        let deadline = self.simulation.now() + limit;
        loop {
            self.interrupt.check()?;
            let now = self.simulation.now();
            self.a.poll(now);
            self.b.poll(now);
            if let Some(value) = program(&mut self.a, &mut self.b)? {
                return Ok(value);
            }
            for node in [&self.a, &self.b] {
                if let NodeState::Failed(error) = node.state() {
                    bail!(error);
                }
            }
            ensure!(
                now < deadline,
                "timed out after {} simulated seconds",
                limit.as_secs()
            );
            // The program may have given the nodes something to do.
            self.simulation.step(self.a.poll(now).min(self.b.poll(now)));
        }
    }

    fn reach(&mut self, state: NodeState) -> Result<()> {
        self.run(STAGE_LIMIT, |a, b| {
            Ok((a.state() == state && b.state() == state).then_some(()))
        })
    }

    pub(super) fn boot(&mut self) -> Result<()> {
        self.reach(NodeState::Running)
            .context("the cards did not start")
    }

    pub(super) fn bring_link_up(&mut self) -> Result<[PortStatus; 2]> {
        let ports = self.run(STAGE_LIMIT, |a, b| {
            let ports = [*a.port(PortNumber::One)?, *b.port(PortNumber::One)?];
            Ok(ports
                .iter()
                .all(|port| port.state == PortState::Active)
                .then_some(ports))
        });
        ports.context("the ports did not become active")
    }

    pub(super) fn shut_down(&mut self) -> Result<()> {
        self.a.begin_shutdown();
        self.b.begin_shutdown();
        self.reach(NodeState::Stopped)
            .context("the cards did not shut down")
    }

    /// The packets sent so far, and those of them that were lost.
    pub(super) fn packets(&self) -> (u64, u64) {
        let [forward, back] =
            [Direction::Forward, Direction::Backward].map(|way| self.cable.traffic(way));
        (forward.frames + back.frames, forward.lost + back.lost)
    }

    /// Ends the simulation.
    pub(super) fn finish(self, outcome: Result<()>) -> Result<()> {
        let (sent, lost) = self.packets();
        let Self {
            a, b, simulation, ..
        } = self;
        drop((a, b));
        ensure_no_violations(&simulation)?;
        match outcome {
            Err(error) if lost > 0 && !error.is::<Interrupted>() => {
                bail!("{error:#} (with this --loss the cable lost {lost} of {sent} packets)")
            }
            outcome => outcome?,
        }
        simulation
            .finish_capture()
            .context("cannot write the capture")
    }
}
