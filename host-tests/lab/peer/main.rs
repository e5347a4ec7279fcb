//! Our side of the lab's scenarios, run in a guest on a card bound to vfio-pci.
//!
//! `lab-peer serve` keeps a node up. Every other call but `commands` hands its arguments to that
//! node and prints the answer, so that one start of the card serves many exchanges.

mod channel;
mod commands;
#[path = "../src/hex.rs"]
mod hex;
mod probe;
mod transfer;
mod xrc;

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bareverbs::driver::Model;
use bareverbs::{Address, Closed, Config, Connection, Incoming, IpAddress, Stage, Transport};
use bareverbs_hal::vfio::{Host, Vfio};
use clap::{Args, Parser, ValueEnum};

type Node = bareverbs::Node<Vfio>;

const SOCKET: &str = "/run/lab-peer.sock";
/// The last line of an answer that reports success.
const SUCCESS: &str = "ok";
const TIMEOUT: Duration = Duration::from_secs(200);
const BUFFER_BYTES: usize = 8 << 20;

#[derive(Parser)]
enum Order {
    /// Starts the card and takes orders
    Serve {
        #[arg(long)]
        subnet_manager: bool,
        /// An address and prefix, such as 10.0.0.1/24
        #[arg(long)]
        ip: Vec<IpAddress>,
    },
    /// Shuts the serving node down
    Stop,
    /// The other half of transport/examples/linux/peer.c
    Transfer(Endpoint),
    /// The other half of transport/examples/linux/xrc_peer.c
    Xrc(Endpoint),
    /// The other half of transport/examples/linux/channel.c
    Channel(Endpoint),
    /// The other half of host-tests/lab/guest/cm_probe.c
    Probe(probe::Probe),
    /// Does the jobs of host-tests/lab/guest/commands.c on a card of its own
    Commands,
}

#[derive(Args, Clone, Copy)]
struct Endpoint {
    role: Role,
    address: Address,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Role {
    Listen,
    Connect,
}

fn main() -> Result<()> {
    match Order::parse() {
        Order::Serve { subnet_manager, ip } => serve(subnet_manager, &ip),
        Order::Commands => commands::run(),
        _ => ask(),
    }
}

fn open_card(config: &Config) -> Result<Vfio> {
    let mut functions = Host::default().functions()?.into_iter();
    let card = functions.find(|it| {
        Model::from_pci_id(it.vendor, it.device).is_some()
            && it.driver.as_deref() == Some("vfio-pci")
    });
    let address = card
        .context("no card of this guest is bound to vfio-pci")?
        .address;
    Ok(Vfio::open(address, config.dma_bytes() + BUFFER_BYTES)?)
}

fn ask() -> Result<()> {
    let mut node = UnixStream::connect(SOCKET).context("`lab-peer serve` is not running")?;
    writeln!(node, "{}", std::env::args().collect::<Vec<_>>().join("\t"))?;
    for line in BufReader::new(node).lines() {
        match line? {
            line if line == SUCCESS => return Ok(()),
            line => println!("{line}"),
        }
    }
    bail!("the order failed")
}

fn serve(subnet_manager: bool, addresses: &[IpAddress]) -> Result<()> {
    let config = Config::new().subnet_manager(subnet_manager);
    let mut node = Node::start(open_card(&config)?, &config)?;
    for &address in addresses {
        node.add_address(address)?;
    }
    let port = node.wait_active(TIMEOUT)?;
    node.wait_for(TIMEOUT, "IPoIB", |node| {
        Ok(node.ip_ready(port)?.then_some(()))
    })?;
    let orders = UnixListener::bind(SOCKET)?;
    orders.set_nonblocking(true)?;
    println!("gid: {}\nserving", node.port(port)?.gid);
    loop {
        let next = |_: &mut Node| Ok(orders.accept().ok());
        let (mut out, _) = node.wait_for(10 * TIMEOUT, "an order", next)?;
        let mut line = String::new();
        BufReader::new(&out).read_line(&mut line)?;
        let order = Order::try_parse_from(line.trim_end_matches('\n').split('\t'))?;
        let result = match &order {
            Order::Transfer(endpoint) => transfer::run(&mut node, *endpoint, &mut out),
            Order::Channel(endpoint) => channel::run(&mut node, *endpoint, &mut out),
            Order::Xrc(endpoint) => xrc::run(&mut node, *endpoint, &mut out),
            Order::Probe(probe) => probe.run(&mut node, &mut out),
            Order::Stop => node.shutdown().map_err(Into::into),
            Order::Serve { .. } | Order::Commands => bail!("that is no order for a node"),
        };
        match result {
            Ok(()) => writeln!(out, "{SUCCESS}")?,
            Err(error) => writeln!(out, "error: {error:#}")?,
        }
        if matches!(order, Order::Stop) {
            return Ok(std::fs::remove_file(SOCKET)?);
        }
    }
}

impl Endpoint {
    /// Listens for as long as it takes to answer one request.
    fn answer<T>(
        self,
        node: &mut Node,
        transport: Transport,
        out: &mut impl Write,
        answer: impl FnOnce(&mut Node, &Incoming) -> Result<T>,
    ) -> Result<T> {
        let listener = node.listen_for(self.address, transport, 1)?;
        writeln!(out, "listening")?;
        let request = node.wait_request(listener, TIMEOUT);
        let result = answer(node, &request?);
        node.stop_listening(listener)?;
        result
    }

    /// Connects or accepts with `mine` as private data, and returns the peer's.
    fn establish(
        self,
        node: &mut Node,
        connection: &Connection<Vfio>,
        transport: Transport,
        mine: &[u8],
        out: &mut impl Write,
    ) -> Result<Vec<u8>> {
        match self.role {
            Role::Connect => node.connect(connection, self.address, mine)?,
            Role::Listen => self.answer(node, transport, out, |node, request| {
                Ok(node.accept(request, connection, mine)?)
            })?,
        }
        node.wait_connected(connection, TIMEOUT)?;
        Ok(node.private_data(connection, Stage::Opening).to_vec())
    }

    /// The client hangs up, and the server waits for that.
    fn hang_up(self, node: &mut Node, connection: &Connection<Vfio>) -> Result<()> {
        if self.role == Role::Connect {
            node.disconnect(connection, b"")?;
        }
        match node.wait_closed(connection, TIMEOUT)? {
            Closed::Here | Closed::ByPeer => Ok(()),
            cause => Err(cause.into()),
        }
    }
}

fn print_hex(out: &mut impl Write, label: &str, bytes: &[u8]) -> io::Result<()> {
    writeln!(out, "{label}: {}", hex::encode(bytes))
}
