//! The targets on a node: accepting hosts, and moving their data.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bareverbs::{
    Address, Config, Connection, Error, Instant, IpAddress, Listener, Node, Options, RemoteSlice,
    Request,
};
use bareverbs_sim::{SimCard, SimPlatform, Simulation};

use crate::{ADDRESS, Peer, Storage, Transfer};

/// An address for a host on the [`Server`]'s subnet.
pub const HOST: &str = "10.0.0.2/24";

const RECEIVES: usize = 80;
const RECEIVE_LEN: usize = 1024;
/// The wr_id of a read.
const FETCH: u64 = 1;

struct Client {
    connection: Connection<SimPlatform>,
    peer: Peer,
    /// Requests that have not been looked at, and those whose data is being fetched.
    held: VecDeque<Vec<u8>>,
    fetching: VecDeque<Vec<u8>>,
}

type Tamper = Box<dyn FnMut(&mut Vec<u8>) + Send>;

/// Both kinds of target, at [`ADDRESS`] on their usual ports.
pub struct Server {
    /// The disks, and the targets' behaviour.
    pub storage: Storage,
    /// Leaves requests unanswered until it is cleared, and then takes the last first.
    pub holds: bool,
    /// Sees, and may change, each message and each piece of data that is sent.
    pub tamper: Option<Tamper>,
    /// The memory of the last request that had any.
    pub last_transfer: Option<Transfer>,
    clients: Vec<Client>,
    listeners: Vec<Listener>,
    has_address: bool,
    node: Node<SimPlatform>,
}

impl Server {
    /// Starts a node on `card`, which on InfiniBand manages the subnet.
    pub fn start(card: &SimCard, storage: Storage) -> Self {
        let config = Config::for_connections(16).subnet_manager(true);
        let mut server = Self {
            storage,
            holds: false,
            tamper: None,
            last_transfer: None,
            clients: Vec::new(),
            listeners: Vec::new(),
            has_address: false,
            node: Node::start(card.platform(), &config).unwrap(),
        };
        server.listen();
        server
    }

    /// Takes new connections again.
    pub fn listen(&mut self) {
        for address in ["ip:4420", "ip:3260"] {
            let address: Address = address.parse().unwrap();
            self.listeners.push(self.node.listen(address).unwrap());
        }
    }

    /// Ends every connection, and rejects new ones.
    pub fn stop(&mut self) {
        self.storage.has_controller = false;
        for client in self.clients.drain(..) {
            self.node.abort(&client.connection).unwrap();
        }
        for listener in self.listeners.drain(..) {
            self.node.stop_listening(listener).unwrap();
        }
    }

    /// The connections that are open.
    pub fn connections(&self) -> usize {
        self.clients.len()
    }

    /// The requests that it [holds](Self::holds).
    pub fn held(&self) -> usize {
        self.clients.iter().map(|client| client.held.len()).sum()
    }

    /// Sends a ping on each iSCSI session.
    pub fn ping(&mut self) {
        for client in &mut self.clients {
            if let Peer::Iser(session) = &mut client.peer {
                let ping = session.ping(&self.storage);
                client.connection.send(&ping[..]).unwrap();
            }
        }
    }

    /// Writes to the host's memory on the newest connection, unasked.
    pub fn write(&mut self, bytes: &[u8], to: RemoteSlice) {
        let client = self.clients.last_mut().expect("a host is connected");
        client.connection.write(bytes, to).unwrap();
    }

    /// Does what there is to do, and says when to call again.
    pub fn poll(&mut self) -> Instant {
        let now = self.node.now();
        let mut next = self.node.poll(now);
        if !self.has_address && self.node.device().ensure_running().is_ok() {
            let address: IpAddress = format!("{ADDRESS}/24").parse().unwrap();
            (self.has_address, next) = (self.node.add_address(address).is_ok(), now);
        }
        for (listener, peer) in self
            .listeners
            .clone()
            .into_iter()
            .zip([Peer::nvme, Peer::iser])
        {
            // A host that has given up meanwhile is no fault of the server's.
            if self.accept(listener, peer()).unwrap_or(true) {
                next = now;
            }
        }
        let mut clients = std::mem::take(&mut self.clients);
        clients.retain_mut(|client| self.serve(client).is_ok());
        self.clients = clients;
        next
    }

    /// Serves for as long as `host`, which blocks, runs on another card of `sim`.
    pub fn beside<T: Send>(&mut self, sim: &Simulation, host: impl FnOnce() -> T + Send) -> T {
        struct Done<'a>(&'a AtomicBool);
        impl Drop for Done<'_> {
            fn drop(&mut self) {
                self.0.store(true, Relaxed);
            }
        }
        let is_done = AtomicBool::new(false);
        let serve = || {
            while !is_done.load(Relaxed) {
                let next = self.poll();
                self.node.sleep(next).unwrap();
            }
        };
        let run = || {
            let _done = Done(&is_done);
            host()
        };
        sim.run_both(serve, run).1
    }

    fn accept(&mut self, listener: Listener, peer: Peer) -> Result<bool, Error> {
        let Some(request) = self.node.next_request(listener)? else {
            return Ok(false);
        };
        let options = Options::new()
            .send_depth(256)
            .receive_depth(RECEIVES as u32)
            .inline(76);
        let mut connection = self.node.open(&options.responder_depth(0))?;
        for buffer in self
            .node
            .buffer(RECEIVES * RECEIVE_LEN)?
            .into_chunks(RECEIVE_LEN)?
        {
            connection.receive(buffer)?;
        }
        self.node.accept(&request, &connection, b"")?;
        self.clients.push(Client {
            connection,
            peer,
            held: VecDeque::new(),
            fetching: VecDeque::new(),
        });
        Ok(true)
    }

    fn serve(&mut self, client: &mut Client) -> Result<(), Error> {
        let was_held = !client.held.is_empty();
        while let Some(completion) = client.connection.check(&self.node)? {
            let (is_request, id) = (completion.is_receive(), completion.id());
            match completion.into_buffer() {
                Some(buffer) if is_request => {
                    client.held.push_back(buffer.to_vec());
                    client.connection.receive(buffer)?;
                }
                Some(input) if id == FETCH => {
                    let request = client.fetching.pop_front().expect("a read has a request");
                    self.answer(client, &request, &input)?;
                }
                _ => {}
            }
        }
        if self.holds {
            return Ok(());
        }
        if was_held {
            client.held.make_contiguous().reverse();
        }
        while let Some(request) = client.held.pop_front() {
            let transfer = client.peer.transfer(&request);
            self.last_transfer = transfer.or(self.last_transfer);
            match transfer.filter(|transfer| transfer.is_input) {
                Some(Transfer { remote, .. }) => {
                    let sink = self.node.buffer(remote.len as usize)?;
                    client
                        .connection
                        .post(Request::read(sink, remote).id(FETCH))?;
                    client.fetching.push_back(request);
                }
                None => self.answer(client, &request, &[])?,
            }
        }
        Ok(())
    }

    fn answer(&mut self, client: &mut Client, request: &[u8], input: &[u8]) -> Result<(), Error> {
        let reply = client.peer.execute(&mut self.storage, request, input);
        let remote = client.peer.transfer(request).map(|it| it.remote);
        let invalidated = remote.filter(|_| self.storage.invalidates);
        for (mut bytes, is_data) in [(reply.data, true), (reply.message, false)] {
            self.tamper.iter_mut().for_each(|tamper| tamper(&mut bytes));
            if bytes.is_empty() {
                continue;
            }
            let mut buffer = self.node.buffer(bytes.len())?;
            buffer.copy_from_slice(&bytes);
            match (remote.filter(|_| is_data), invalidated) {
                (Some(remote), _) => client.connection.write(buffer, remote)?,
                (_, Some(RemoteSlice { key, .. })) => {
                    client
                        .connection
                        .post(Request::send(buffer).invalidating(key))?;
                }
                _ => client.connection.send(buffer)?,
            }
        }
        Ok(())
    }
}
