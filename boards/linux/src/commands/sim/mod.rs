//! `bareverbs sim`: simulated cards for QEMU.

mod cards;
mod output;
mod switches;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bareverbs_sim::server::{Notice, Server, ServerBuilder};
use bareverbs_sim::{CableId, Direction, Fabric, Fault, Faults, LinkLayer};
use cards::Cards;
use output::Record;
use serde_json::json;

use crate::interrupt::Interrupt;
use crate::mistake::{refuse, require};
use crate::parse::fraction;

const CTRL_C_CHECK: Duration = Duration::from_millis(250);

/// Serve simulated cards, joined by a cable, to QEMU's vfio-user-pci device
///
/// Ends when its clients have gone, and fails if a driver broke a rule of the hardware.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where a card listens; give it twice for two cabled cards
    #[arg(long, value_name = "PATH", required = true)]
    socket: Vec<PathBuf>,
    #[command(flatten)]
    cards: Cards,
    /// Cable a single card to a QEMU `-netdev stream` that connects to this socket
    #[arg(long, value_name = "PATH")]
    netdev: Option<PathBuf>,
    /// Cable every port to one switch instead, which allows more than two cards
    #[arg(long)]
    switch: bool,
    /// Add this many InfiniBand ports with no host, and make the switch a fat tree with the last
    /// card at its far end
    #[arg(long, value_name = "N", requires = "switch", value_parser = clap::value_parser!(u16).range(1..=1000))]
    end_ports: Option<u16>,
    /// The share of packets that the cable loses, from 0 to 1
    #[arg(long, value_name = "FRACTION", default_value = "0", value_parser = fraction)]
    loss: f64,
    /// Decides which packets are lost and how long commands take
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Write what crosses the cable to a file for Wireshark
    #[arg(long, value_name = "PATH")]
    pcap: Option<PathBuf>,
    /// Capture only the cables between this card, counted from 0, and the switch; may be repeated
    #[arg(long, value_name = "N", requires_all = ["pcap", "switch"])]
    pcap_card: Vec<usize>,
    /// Write each firmware command and its mailboxes, a JSON object a line
    #[arg(long, value_name = "PATH")]
    trace_commands: Option<PathBuf>,
    /// At the end, write the counters and violations as JSON
    #[arg(long, value_name = "PATH")]
    report: Option<PathBuf>,
    /// Run until standard input ends, answering each of its lines with one of JSON:
    /// `counters`, `loss FRACTION`, `unplug`, `plug` or `op-required CARD`
    #[arg(long)]
    control: bool,
}

enum Input {
    Notice(Notice),
    Request(String),
    EndOfRequests,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let interrupt = Interrupt::catch()?;
    let (mut builder, cables) = assemble(&args)?;
    let _outputs = output::check([&args.pcap, &args.trace_commands, &args.report])?;
    let mut record = Record::create(args.trace_commands.as_deref(), args.report.as_deref())?;
    let fabric = builder.fabric();
    set_loss(fabric, &cables, args.loss);
    if args.trace_commands.is_some() {
        fabric.cards_mut().for_each(|card| card.trace_commands());
    }
    if let Some(path) = &args.pcap {
        fabric
            .start_capture(path)
            .with_context(|| format!("cannot create {}", path.display()))?;
    }

    let (sender, inputs) = mpsc::channel();
    if args.control {
        let sender = sender.clone();
        thread::spawn(move || read_requests(&sender));
    }
    let server = builder.start(move |notice| _ = sender.send(Input::Notice(notice)));
    let server = server.context("cannot start the simulator's threads")?;
    let served = serve(
        &server,
        &cables,
        &inputs,
        &mut record,
        &interrupt,
        args.control,
    );

    let (counters, captured) =
        server.with_fabric(|fabric| (output::counters(fabric, &cables), fabric.finish_capture()));
    drop(server);
    for input in inputs.try_iter() {
        if let Input::Notice(notice) = input {
            record.note(notice)?;
        }
    }
    record.finish(counters)?;
    captured.context("cannot write the capture")?;
    served
}

fn assemble(args: &Args) -> Result<(ServerBuilder, Vec<CableId>)> {
    let (models, layer) = args.cards.models(args.socket.len())?;
    let mut cabled_ports = 1 + u8::from(models[0].dual_port);
    require!(
        args.switch || args.socket.len() <= 2,
        "a cable has two ends; give --socket once or twice, or add --switch"
    );
    if args.netdev.is_some() {
        require!(
            layer == LinkLayer::Ethernet,
            "--netdev carries Ethernet; add --link roce1 or --link roce2"
        );
        require!(
            args.switch || args.socket.len() == 1,
            "--netdev takes the second card's place; give --socket once"
        );
    }

    require!(
        args.end_ports.is_none() || layer == LinkLayer::InfiniBand,
        "--end-ports makes InfiniBand ports; leave it out or use --link ib"
    );
    if let Some(card) = args
        .pcap_card
        .iter()
        .find(|&&card| card >= args.socket.len())
    {
        refuse!("--pcap-card {card} names no card; they are counted from 0");
    }

    let cannot_listen = |path: &Path| {
        format!(
            "cannot listen on {} (remove it if it is left from an earlier run)",
            path.display()
        )
    };
    let mut builder = Server::builder(args.seed);
    let mut ends = Vec::new();
    for (model, socket) in models.into_iter().zip(&args.socket) {
        ends.push(
            builder
                .add_card(model, socket)
                .with_context(|| cannot_listen(socket))?,
        );
    }
    if let Some(socket) = &args.netdev {
        ends.push(
            builder
                .network_backend(socket)
                .with_context(|| cannot_listen(socket))?,
        );
        cabled_ports = 1;
    }
    let cables = match ends[..] {
        _ if args.switch => {
            let plugs: Vec<_> = ends
                .iter()
                .flat_map(|end| (1..=cabled_ports).map(|port| end.port(port)))
                .collect();
            let (near, far) = plugs.split_at(plugs.len() - usize::from(cabled_ports));
            match args.end_ports {
                Some(count) => switches::fat_tree(builder.fabric(), near, count.into(), far)?,
                None => switches::single(builder.fabric(), layer, &plugs)?,
            }
        }
        [first, second] => (1..=cabled_ports)
            .map(|port| {
                builder
                    .fabric()
                    .connect(first.port(port), second.port(port))
            })
            .collect(),
        _ => Vec::new(),
    };
    if !args.pcap_card.is_empty() {
        let by_card: Vec<_> = cables.chunks(cabled_ports.into()).collect();
        let chosen = args.pcap_card.iter().flat_map(|&card| by_card[card]);
        builder.fabric().capture_only(chosen.copied().collect());
    }
    Ok((builder, cables))
}

fn read_requests(sender: &Sender<Input>) {
    let requests = io::stdin()
        .lines()
        .map_while(Result::ok)
        .map(Input::Request);
    _ = requests
        .chain([Input::EndOfRequests])
        .try_for_each(|input| sender.send(input));
}

fn serve(
    server: &Server,
    cables: &[CableId],
    inputs: &Receiver<Input>,
    record: &mut Record,
    interrupt: &Interrupt,
    controlled: bool,
) -> Result<()> {
    loop {
        interrupt.check()?;
        match inputs.recv_timeout(CTRL_C_CHECK) {
            Ok(Input::Notice(Notice::ClientsGone)) if !controlled => return Ok(()),
            Ok(Input::EndOfRequests) => return Ok(()),
            Ok(Input::Notice(notice)) => record.note(notice)?,
            Ok(Input::Request(request)) => {
                let answer = server.with_fabric(|fabric| obey(fabric, cables, &request));
                output::answer(
                    &answer.unwrap_or_else(|error| json!({ "error": error.to_string() })),
                )?;
            }
            Err(_) => {}
        }
    }
}

fn obey(fabric: &mut Fabric, cables: &[CableId], request: &str) -> Result<serde_json::Value> {
    match request.split_whitespace().collect::<Vec<_>>()[..] {
        ["counters"] => return Ok(output::counters(fabric, cables)),
        ["loss", loss] => set_loss(fabric, cables, fraction(loss).map_err(anyhow::Error::msg)?),
        [verb @ ("plug" | "unplug")] => cables
            .iter()
            .for_each(|&cable| fabric.set_plugged(cable, verb == "plug")),
        ["op-required", number] => {
            let card = number
                .parse()
                .ok()
                .and_then(|it| fabric.cards_mut().nth(it));
            let card =
                card.with_context(|| format!("{number:?} names no card; they are counted from 0"))?;
            card.inject(Fault::SteeringRequired {
                port: 1,
                group: [0x01, 0x00, 0x5e, 0x7f, 0xff, 0xfa],
                attach: true,
            });
        }
        _ => bail!(
            "{request:?} is not `counters`, `loss FRACTION`, `unplug`, `plug` or `op-required CARD`"
        ),
    }
    Ok(json!({}))
}

fn set_loss(fabric: &mut Fabric, cables: &[CableId], loss: f64) {
    for &cable in cables {
        for direction in Direction::BOTH {
            fabric.set_faults(cable, direction, Faults::none().loss(loss));
        }
    }
}
