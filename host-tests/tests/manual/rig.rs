//! The cards and peers that the pages take for granted.

use std::time::Duration;

use bareverbs::{Address, Buffer, Config, Error, Listener, Node, Options, Platform};
use bareverbs_sim::{CardType, SimCard, SimPlatform, Simulation};

pub(crate) type SimNode = Node<SimPlatform>;
pub(crate) type Connection = bareverbs::Connection<SimPlatform>;
pub(crate) type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) fn cabled(sim: &Simulation) -> [SimCard; 2] {
    let cards = [(); 2].map(|()| sim.add_card(CardType::ConnectX3));
    sim.connect(&cards[0], &cards[1]);
    cards
}

/// Where [`server`] listens.
pub(crate) fn service(gid: std::net::Ipv6Addr) -> Address {
    format!("service:7471@{gid}").parse().unwrap()
}

/// It runs the subnet manager.
pub(crate) fn server<P: Platform>(platform: P) -> Result<(Node<P>, Listener), Error> {
    let mut node = Node::start(platform, &Config::new().subnet_manager(true))?;
    let listener = node.listen("service:7471".parse()?)?;
    Ok((node, listener))
}

pub(crate) fn client<P: Platform>(platform: P, config: &Config) -> Result<Node<P>, Error> {
    let mut node = Node::start(platform, config)?;
    node.wait_active(TIMEOUT)?;
    Ok(node)
}

pub(crate) fn connect(node: &mut SimNode, to: Address) -> Result<Connection, Error> {
    let connection = node.open(&Options::new())?;
    node.connect(&connection, to, b"")?;
    node.wait_connected(&connection, TIMEOUT)?;
    Ok(connection)
}

/// Serves one client, with one receive posted.
pub(crate) fn accept(platform: SimPlatform) -> Result<(SimNode, Connection), Error> {
    let (mut node, listener) = server(platform)?;
    let request = node.wait_request(listener, TIMEOUT)?;
    let mut connection = node.open(&Options::new())?;
    connection.receive(node.buffer(4096)?)?;
    node.accept(&request, &connection, b"")?;
    node.wait_connected(&connection, TIMEOUT)?;
    Ok((node, connection))
}

/// Serves one client until it leaves, and returns its message.
pub(crate) fn receive_one(platform: SimPlatform) -> Result<Vec<u8>, Error> {
    let (mut node, mut connection) = accept(platform)?;
    let message = received(&mut node, &mut connection)?;
    node.wait_closed(&connection, TIMEOUT)?;
    Ok(message)
}

pub(crate) fn received(node: &mut SimNode, connection: &mut Connection) -> Result<Vec<u8>, Error> {
    Ok(connection.wait(node, TIMEOUT)?.buffer().unwrap().to_vec())
}

/// The client's end, and that of [`accept`].
pub(crate) fn connected(sim: &Simulation) -> Result<[(SimNode, Connection); 2], Error> {
    let [near, far] = cabled(sim);
    let (near, far) = sim.run_both(
        || {
            let mut node = client(near.platform(), &Config::new())?;
            connect(&mut node, service(far.gid(1))).map(|connection| (node, connection))
        },
        || accept(far.platform()),
    );
    Ok([near?, far?])
}

pub(crate) fn filled(node: &mut SimNode, bytes: &[u8]) -> Result<Buffer, Error> {
    let mut buffer = node.buffer(bytes.len())?;
    buffer.copy_from_slice(bytes);
    Ok(buffer)
}
