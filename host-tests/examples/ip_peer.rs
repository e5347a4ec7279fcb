//! The lab's counterpart to rdma-core's `ucmatose`, `udaddy` and `mckey`, on a card under VFIO.
//!
//! It keeps one node running, and does the tasks that it reads from standard input, one a line.

use std::net::{IpAddr, SocketAddr};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bareverbs::driver::queue::{Completion, Destination, GRH_LEN, Request};
use bareverbs::driver::{PortNumber, QKey, Qpn};
use bareverbs::hal::PciAddress;
use bareverbs::hal::vfio::Vfio;
use bareverbs::{
    Address, Closed, Config, Connection, ConnectionState, IpAddress, Node, Options, Transport,
};
use clap::Parser;
use smoltcp::iface::{Interface, SocketSet, SocketStorage};
use smoltcp::socket::tcp;

const UCMATOSE_PORT: u16 = 7471;
const UDADDY_PORT: u16 = 7174;
const IDLE_PORT: u16 = 7471;
const ECHO_PORT: u16 = 7;
/// The key of every endpoint in `RDMA_PS_UDP`.
const UDP_QKEY: QKey = QKey::new(0x0123_4567);
/// What those programs do unless told otherwise.
const MESSAGES: usize = 10;
const MESSAGE_BYTES: usize = 100;
const PATIENCE: Duration = Duration::from_secs(180);

#[derive(Parser)]
struct Args {
    device: PciAddress,
    addresses: Vec<IpAddress>,
    #[arg(long)]
    subnet_manager: bool,
    #[arg(long)]
    vlan: Option<u16>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let config = Config::for_connections(8).subnet_manager(args.subnet_manager);
    let mut peer = Peer(Node::start(
        Vfio::open(args.device, 2 * config.dma_bytes())?,
        &config,
    )?);
    let addresses: Vec<_> = (args.addresses.iter())
        .map(|&address| args.vlan.into_iter().fold(address, IpAddress::vlan))
        .collect();
    addresses
        .iter()
        .try_for_each(|&address| peer.0.add_address(address))?;
    println!("started");

    let (lines, tasks) = mpsc::channel();
    std::thread::spawn(move || {
        std::io::stdin()
            .lines()
            .try_for_each(|line| lines.send(line))
    });
    for number in 1.. {
        let task = peer
            .0
            .wait_for(Duration::MAX, "a task", |_| Ok(tasks.try_recv().ok()))??;
        let reach = |stage: &str| println!("{stage} {number}.");
        let ready = || reach("ready");
        match task.split(' ').collect::<Vec<_>>()[..] {
            ["wait-for-ip"] => peer.0.wait_for(PATIENCE, "IP", |node| {
                Ok((node.ip_ready(PortNumber::One) == Ok(true)).then_some(()))
            })?,
            ["ucmatose-server"] => peer.ucmatose_server(ready)?,
            ["ucmatose-client", server] => peer.ucmatose_client(server.parse()?)?,
            ["udaddy-server"] => peer.udaddy_server(ready)?,
            ["udaddy-client", server] => peer.udaddy_client(server.parse()?)?,
            ["mckey", group] => peer.mckey(group.parse()?, ready)?,
            ["mckey-sender", group] => peer.mckey_sender(group.parse()?)?,
            ["tcp-echo"] => peer.tcp_echo(*addresses.first().context("no address")?, ready)?,
            ["idle", server] => peer.idle(server.parse()?, reach)?,
            ["quit"] => break,
            _ => bail!("no such task: {task}"),
        }
        reach("done");
    }
    Ok(peer.0.shutdown()?)
}

fn anywhere(port: u16) -> Address {
    SocketAddr::from(([0; 16], port)).into()
}

struct Peer(Node<Vfio>);

impl Peer {
    fn open(&mut self, options: &Options) -> Result<Connection<Vfio>> {
        let mut connection = self.0.open(options)?;
        for _ in 0..MESSAGES {
            connection.receive(self.0.buffer(GRH_LEN + MESSAGE_BYTES)?)?;
        }
        Ok(connection)
    }

    fn endpoint(&mut self) -> Result<Connection<Vfio>> {
        let endpoint = self.open(&Options::datagram().qkey(UDP_QKEY))?;
        self.0.wait_connected(&endpoint, PATIENCE)?;
        Ok(endpoint)
    }

    /// Waits for as many sends and receives, and returns the last receive.
    fn complete(
        &mut self,
        connection: &mut Connection<Vfio>,
        [sends, receives]: [usize; 2],
        bytes: usize,
    ) -> Result<Option<Completion>> {
        let mut received = Vec::new();
        for _ in 0..sends + receives {
            received.extend(
                Some(connection.wait(&mut self.0, PATIENCE)?).filter(Completion::is_receive),
            );
        }
        let lengths: Vec<_> = received.iter().map(Completion::len).collect();
        ensure!(lengths == vec![bytes; receives], "received {lengths:?}");
        Ok(received.pop())
    }

    fn send_messages(&mut self, connection: &mut Connection<Vfio>) -> Result<()> {
        (0..MESSAGES).try_for_each(|_| Ok(connection.send(self.0.buffer(MESSAGE_BYTES)?)?))
    }

    /// Each carries the sender's queue pair, as `udaddy` expects.
    fn send_datagrams(&mut self, endpoint: &mut Connection<Vfio>, to: &Destination) -> Result<()> {
        let own = endpoint.id().qp().number().get();
        (0..MESSAGES).try_for_each(|_| {
            Ok(endpoint.post(
                Request::send(self.0.buffer(MESSAGE_BYTES)?)
                    .immediate(own)
                    .to(to),
            )?)
        })
    }

    fn ucmatose_server(&mut self, ready: impl Fn()) -> Result<()> {
        let listener = self.0.listen(anywhere(UCMATOSE_PORT))?;
        ready();
        let request = self.0.wait_request(listener, PATIENCE)?;
        self.0.stop_listening(listener)?;
        let mut connection = self.open(&Options::new())?;
        self.0.accept(&request, &connection, b"")?;
        self.0.wait_connected(&connection, PATIENCE)?;
        self.send_messages(&mut connection)?;
        self.complete(&mut connection, [MESSAGES; 2], MESSAGE_BYTES)?;
        self.0.disconnect(&connection, b"")?;
        Ok(self.0.wait_closed(&connection, PATIENCE).map(drop)?)
    }

    fn ucmatose_client(&mut self, server: IpAddr) -> Result<()> {
        let mut connection = self.open(&Options::new())?;
        self.0.connect(
            &connection,
            SocketAddr::new(server, UCMATOSE_PORT).into(),
            b"",
        )?;
        self.0.wait_connected(&connection, PATIENCE)?;
        self.complete(&mut connection, [0, MESSAGES], MESSAGE_BYTES)?;
        self.send_messages(&mut connection)?;
        // The server leaves only once it has had every reply.
        let ending = self.0.wait_closed(&connection, PATIENCE)?;
        ensure!(ending == Closed::ByPeer, "{ending}");
        Ok(())
    }

    /// The other half of two `idle_peer`s, a server and a client, whose host dies at the end.
    fn idle(&mut self, server: IpAddr, reach: impl Fn(&str)) -> Result<()> {
        let listener = self.0.listen(anywhere(IDLE_PORT))?;
        let mut connections = [self.0.open(&Options::new())?, self.0.open(&Options::new())?];
        for connection in &mut connections {
            connection.receive(self.0.buffer(MESSAGE_BYTES)?)?;
        }
        let [made, accepted] = &connections;
        self.0
            .connect(made, SocketAddr::new(server, IDLE_PORT).into(), b"")?;
        self.0.wait_connected(made, PATIENCE)?;
        reach("ready");
        let request = self.0.wait_request(listener, PATIENCE)?;
        self.0.accept(&request, accepted, b"")?;
        self.0.wait_connected(accepted, PATIENCE)?;
        reach("connected");

        // Any completion but the peer's message fails these.
        let mut messages = [None, None];
        self.0.wait_for(PATIENCE, "the peers' messages", |_| {
            for (message, connection) in messages.iter_mut().zip(&mut connections) {
                *message = message.take().or_else(|| connection.poll());
            }
            Ok(messages.iter().all(Option::is_some).then_some(()))
        })?;
        for (message, connection) in messages.into_iter().flatten().zip(&mut connections) {
            ensure!(
                message.is_receive() && message.len() == MESSAGE_BYTES,
                "{message:?}"
            );
            connection.send(message.into_buffer().context("no buffer came back")?)?;
            self.complete(connection, [1, 0], 0)?;
        }
        reach("echoed");

        let stray = self.0.wait_for(PATIENCE, "the peers' death", |node| {
            let stray = connections.iter_mut().find_map(Connection::poll);
            let [made, accepted] = &connections;
            let states = [
                node.connection_state(made)?,
                node.connection_state(accepted)?,
            ];
            Ok((stray.is_some() || !states.contains(&ConnectionState::Connected)).then_some(stray))
        })?;
        ensure!(stray.is_none(), "nothing was posted, yet {stray:?} came");
        for connection in &connections {
            let ending = self.0.wait_closed(connection, PATIENCE)?;
            ensure!(ending == Closed::PeerDead, "{ending}");
        }
        Ok(())
    }

    fn udaddy_server(&mut self, ready: impl Fn()) -> Result<()> {
        let listener = self.0.listen_for(anywhere(UDADDY_PORT), Transport::Ud, 1)?;
        let mut endpoint = self.endpoint()?;
        ready();
        let request = self.0.wait_request(listener, PATIENCE)?;
        self.0.stop_listening(listener)?;
        self.0.accept(&request, &endpoint, b"")?;
        let last = self
            .complete(&mut endpoint, [0, MESSAGES], GRH_LEN + MESSAGE_BYTES)?
            .context("no datagram")?;
        ensure!(
            last.immediate().map(Qpn::new) == Some(last.sender().qpn()),
            "the datagram names another sender"
        );
        let back = self.0.sender(&endpoint, &last)?;
        self.send_datagrams(&mut endpoint, &back)?;
        self.complete(&mut endpoint, [MESSAGES, 0], 0).map(drop)
    }

    fn udaddy_client(&mut self, server: IpAddr) -> Result<()> {
        let mut endpoint = self.endpoint()?;
        self.0
            .connect(&endpoint, SocketAddr::new(server, UDADDY_PORT).into(), b"")?;
        self.0.wait_connected(&endpoint, PATIENCE)?;
        let server = self.0.destination(&endpoint)?;
        self.send_datagrams(&mut endpoint, &server)?;
        self.complete(&mut endpoint, [MESSAGES; 2], GRH_LEN + MESSAGE_BYTES)
            .map(drop)
    }

    fn join(&mut self, group: IpAddr) -> Result<(Connection<Vfio>, Destination)> {
        let endpoint = self.endpoint()?;
        let joining = self.0.wait_for(PATIENCE, "the group", |node| {
            match node.join_multicast(&endpoint, group) {
                Err(error) if error.is_busy() => Ok(None),
                joining => joining.map(Some),
            }
        })?;
        Ok((endpoint, self.0.wait(joining)?))
    }

    fn mckey(&mut self, group: IpAddr, ready: impl Fn()) -> Result<()> {
        let (mut endpoint, _) = self.join(group)?;
        ready();
        self.complete(&mut endpoint, [0, MESSAGES], GRH_LEN + MESSAGE_BYTES)
            .map(drop)
    }

    fn mckey_sender(&mut self, group: IpAddr) -> Result<()> {
        let (mut endpoint, group_destination) = self.join(group)?;
        self.send_datagrams(&mut endpoint, &group_destination)?;
        let mut unsent = MESSAGES;
        while unsent > 0 {
            // A member may hear its own datagrams.
            unsent -= usize::from(!endpoint.wait(&mut self.0, PATIENCE)?.is_receive());
        }
        let left = self.0.leave_multicast(&endpoint, group)?;
        Ok(self.0.wait(left)?)
    }

    /// Echoes one TCP connection through smoltcp.
    fn tcp_echo(&mut self, address: IpAddress, ready: impl Fn()) -> Result<()> {
        self.0.share_ethernet(address)?;
        let mac = smoltcp::wire::EthernetAddress(self.0.port(PortNumber::One)?.mac.octets());
        let time = |node: &Node<Vfio>| {
            smoltcp::time::Instant::from_micros((node.now().as_nanos() / 1000) as i64)
        };
        let (config, now) = (smoltcp::iface::Config::new(mac.into()), time(&self.0));
        let mut interface = Interface::new(config, &mut self.0, now);
        interface.update_ip_addrs(|addresses| addresses.extend(address.to_string().parse().ok()));
        let (mut storage, mut inward, mut outward) = ([SocketStorage::EMPTY], [0; 8192], [0; 8192]);
        let mut socket = tcp::Socket::new(
            tcp::SocketBuffer::new(&mut inward[..]),
            tcp::SocketBuffer::new(&mut outward[..]),
        );
        socket.listen(ECHO_PORT)?;
        let mut sockets = SocketSet::new(&mut storage[..]);
        let handle = sockets.add(socket);
        ready();
        Ok(self.0.wait_for(PATIENCE, "the TCP peer to leave", |node| {
            interface.poll(time(node), node, &mut sockets);
            let socket = sockets.get_mut::<tcp::Socket<'_>>(handle);
            let mut bytes = vec![0; socket.send_capacity() - socket.send_queue()];
            match socket.recv_slice(&mut bytes) {
                Ok(length) => drop(socket.send_slice(&bytes[..length])),
                Err(tcp::RecvError::Finished) => socket.close(),
                Err(tcp::RecvError::InvalidState) => {}
            }
            Ok((!socket.is_open()).then_some(()))
        })?)
    }
}
