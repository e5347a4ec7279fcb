//! What several examples share: two connected nodes on simulated cards.

use std::time::Duration;

use bareverbs::{Address, Completion, Config, Connection, Error, Node, Options, RemoteSlice};
use bareverbs_sim::{CardType, SimPlatform, Simulation};

const TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct End {
    pub(crate) node: Node<SimPlatform>,
    pub(crate) connection: Connection<SimPlatform>,
}

impl End {
    pub(crate) fn wait(&mut self) -> Result<Completion, Error> {
        self.connection.wait(&mut self.node, TIMEOUT)
    }

    /// Writes `bytes` to the other end's memory, and waits until they are there.
    pub(crate) fn write(&mut self, bytes: &[u8], to: RemoteSlice) -> Result<(), Error> {
        let mut buffer = self.node.buffer(bytes.len())?;
        buffer.copy_from_slice(bytes);
        self.connection.write(buffer, to)?;
        self.wait().map(drop)
    }
}

pub(crate) fn connected(sim: &Simulation) -> Result<[End; 2], Error> {
    let cards = [(); 2].map(|()| sim.add_card(CardType::ConnectX3));
    sim.connect(&cards[0], &cards[1]);
    let address = Address::gid(cards[1].gid(1).into(), 7471);
    let end = |index: usize| {
        let listens = index == 1;
        let mut node = Node::start(
            cards[index].platform(),
            &Config::new().subnet_manager(listens),
        )?;
        let listener = node.listen(address)?;
        node.wait_active(TIMEOUT)?;
        let connection = node.open(&Options::new())?;
        if listens {
            let request = node.wait_request(listener, TIMEOUT)?;
            node.accept(&request, &connection, b"")?;
        } else {
            node.connect(&connection, address, b"")?;
        }
        node.wait_connected(&connection, TIMEOUT)?;
        Ok::<_, Error>(End { node, connection })
    };
    let (first, second) = sim.run_both(|| end(0), || end(1));
    Ok([first?, second?])
}
