//! `bareverbs info`: what a card is, and how its ports stand.

use std::time::Duration;

use anyhow::Result;
use bareverbs::driver::{Feature, LinkLayer};
use bareverbs::{Config, Error, Node, NodeState, PortNumber, PortState, PortStatus};
use bareverbs_hal::Platform;
use serde_json::{Map, Value};

use crate::interrupt::Interrupt;
use crate::output::say;
use crate::parse;
use crate::target::{self, Job, Target};

/// The driver has a deadline of its own for each step, and names the one that overruns.
const START_LIMIT: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    target: Target,

    /// How long to give the ports to become active, since starting the card takes their links down
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = parse::duration)]
    wait: Duration,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> Result<()> {
    args.target.run(&args)
}

/// Each fact's JSON name, its label for people, and its value.
type Facts = Vec<(&'static str, &'static str, Value)>;

impl Job for &Args {
    fn run<P: Platform>(
        self,
        platform: P,
        config: &Config,
        _: PortNumber,
        name: &str,
    ) -> Result<()> {
        let interrupt = Interrupt::catch()?;
        let mut node = Node::start(platform, config)?;
        let mut wait = |limit, settled: &dyn Fn(&Node<P>) -> bool| match node.wait_for(
            limit,
            "the card",
            |node| Ok((settled(node) || interrupt.check().is_err()).then_some(())),
        ) {
            Ok(()) | Err(Error::TimedOut(_)) => anyhow::Ok(interrupt.check()?),
            Err(error) => Err(target::advise(error)),
        };
        wait(START_LIMIT, &|node| node.state() == NodeState::Running)?;
        let chosen = self.target.card_port;
        wait(self.wait, &|node| {
            ports(node, chosen).all(|(_, port)| port.state == PortState::Active)
        })?;

        // A port that the card lacks is named, not passed over.
        chosen.map(|port| node.port(port)).transpose()?;
        let (card, limits) = (card_facts(&node, name), limit_facts(&node));
        let ports: Vec<_> = ports(&node, chosen)
            .map(|(number, port)| port_facts(number, port))
            .collect();
        node.shutdown()?;
        if self.json {
            let mut report = object(card);
            report["ports"] = ports.into_iter().map(object).collect();
            report["limits"] = object(limits);
            say!("{report:#}");
            return Ok(());
        }
        let sections: Vec<_> = [card]
            .into_iter()
            .chain(ports)
            .chain([limits])
            .map(table)
            .collect();
        say!("{}", sections.join("\n\n"));
        Ok(())
    }
}

fn ports<P: Platform>(
    node: &Node<P>,
    chosen: Option<PortNumber>,
) -> impl Iterator<Item = (PortNumber, &PortStatus)> {
    node.device()
        .capabilities()
        .ports()
        .filter(move |&number| chosen.is_none_or(|chosen| chosen == number))
        .filter_map(|number| Some((number, node.port(number).ok()?)))
}

fn text(value: impl ToString) -> Value {
    value.to_string().into()
}

fn card_facts<P: Platform>(node: &Node<P>, name: &str) -> Facts {
    let card = node.device().capabilities();
    let features = Feature::ALL.iter().filter(|&&feature| card.has(feature));
    vec![
        ("device", "Device", text(name)),
        ("model", "Model", text(card.model)),
        ("board_id", "Board ID", text(card.board_id())),
        ("firmware", "Firmware", text(card.firmware)),
        ("node_guid", "Node GUID", text(card.node_guid)),
        (
            "system_image_guid",
            "System image GUID",
            text(card.system_image_guid),
        ),
        ("features", "Features", features.map(text).collect()),
    ]
}

fn port_facts(number: PortNumber, port: &PortStatus) -> Facts {
    let mut facts = vec![
        ("port", "Port", number.get().into()),
        ("link_layer", "Link layer", text(port.link_layer)),
        ("state", "State", text(port.state)),
        ("rate_mbps", "Rate (Mbit/s)", port.rate_mbps.into()),
        ("mtu", "MTU", port.mtu.bytes().into()),
        ("max_mtu", "Largest MTU", port.max_mtu.bytes().into()),
        ("guid", "Port GUID", text(port.gid.guid())),
        ("gid", "GID", text(port.gid)),
    ];
    facts.extend(match port.link_layer {
        LinkLayer::InfiniBand => vec![
            ("lid", "LID", port.lid.get().into()),
            ("sm_lid", "Subnet manager's LID", port.sm_lid.get().into()),
        ],
        LinkLayer::Ethernet => vec![("mac", "MAC", text(port.mac))],
    });
    facts
}

fn limit_facts<P: Platform>(node: &Node<P>) -> Facts {
    let card = node.device().capabilities();
    vec![
        (
            "message_bytes",
            "Longest message (bytes)",
            card.max_message_bytes.into(),
        ),
        (
            "queue_entries",
            "Entries in a queue",
            card.max_queue_entries.into(),
        ),
        (
            "srq_entries",
            "Entries in a shared queue",
            card.max_srq_entries.into(),
        ),
        (
            "cq_entries",
            "Entries in a completion queue",
            card.max_cq_entries.into(),
        ),
        (
            "send_segments",
            "Segments in a send",
            card.max_send_segments.into(),
        ),
        (
            "receive_segments",
            "Segments in a receive",
            card.max_receive_segments.into(),
        ),
        (
            "initiator_depth",
            "Reads outstanding",
            card.max_initiator_depth.into(),
        ),
        (
            "responder_depth",
            "Reads served at once",
            card.max_responder_depth.into(),
        ),
        (
            "blue_flame_bytes",
            "BlueFlame register (bytes)",
            card.blue_flame_bytes.into(),
        ),
    ]
}

fn object(facts: Facts) -> Value {
    facts
        .into_iter()
        .map(|(name, _, value)| (name.to_owned(), value))
        .collect::<Map<_, _>>()
        .into()
}

fn table(facts: Facts) -> String {
    fn plain(value: &Value) -> String {
        match value {
            Value::String(text) => text.clone(),
            Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(", "),
            other => other.to_string(),
        }
    }
    let lines: Vec<_> = facts
        .iter()
        .map(|(_, label, value)| format!("{label:<31}{}", plain(value)))
        .collect();
    lines.join("\n")
}

#[test]
fn a_ports_facts_are_labelled_in_plain_words() {
    let sim = bareverbs_sim::Simulation::new(1);
    let card = sim.add_card(bareverbs_sim::CardType::ConnectX3);
    let mut node = Node::start(card.platform(), &Config::minimal()).unwrap();
    node.wait_active(std::time::Duration::from_secs(3))
        .unwrap_err();
    let text = table(port_facts(
        PortNumber::One,
        node.port(PortNumber::One).unwrap(),
    ));
    let labels: Vec<_> = text.lines().map(|line| line[..31].trim_end()).collect();
    assert_eq!(
        labels[..4],
        ["Port", "Link layer", "State", "Rate (Mbit/s)"]
    );
}
