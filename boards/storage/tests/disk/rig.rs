//! A host and a server on one cable, stepped by one thread.

use std::time::Duration;

use bareverbs::{Buffer, Config, Instant, Node, Platform};
use bareverbs_mock_targets::{ADDRESS, HOST, Server, Storage};
use bareverbs_sim::{Cable, CardType, Host, LinkLayer, SimCard, SimPlatform, Simulation};
use bareverbs_storage::{Completion, Disk, Error, Options, Protocol, Request, State, Url};

pub(crate) const PROTOCOLS: [Protocol; 2] = [Protocol::Nvme, Protocol::Iser];

pub(crate) struct Rig<P: Platform = SimPlatform> {
    pub(crate) node: Node<P>,
    pub(crate) server: Server,
    pub(crate) card: SimCard,
    pub(crate) server_card: SimCard,
    pub(crate) cable: Cable,
    pub(crate) sim: Simulation,
}

pub(crate) fn url(protocol: Protocol, path: &str) -> Url {
    let path = path.replace("NAME", Storage::NAME);
    let url = format!("{}://{ADDRESS}{path}", protocol.scheme());
    url.parse().unwrap()
}

pub(crate) fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub(crate) fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::with(LinkLayer::Ethernet, Config::minimal(), SimCard::platform)
    }
}

impl<P: Platform> Rig<P> {
    pub(crate) fn with(layer: LinkLayer, config: Config, platform: fn(&SimCard) -> P) -> Self {
        let sim = Simulation::new(1);
        let model = || sim.next_model(CardType::ConnectX3Pro).with_link(layer);
        let card = sim.add_card_with(model(), Host::default());
        let server_card = sim.add_card_with(model(), Host::default().without_store_checks());
        let mut rig = Self {
            node: Node::start(platform(&card), &config).unwrap(),
            server: Server::start(&server_card, Storage::default()),
            cable: sim.connect(&card, &server_card),
            card,
            server_card,
            sim,
        };
        rig.step_until(|node, _| (node.device().ensure_running().ok(), Instant::NEVER));
        rig.node.add_address(HOST.parse().unwrap()).unwrap();
        rig
    }

    /// `poll` gives a result, and the time for its next call.
    pub(crate) fn step_until<T>(
        &mut self,
        mut poll: impl FnMut(&mut Node<P>, &mut Server) -> (Option<T>, Instant),
    ) -> T {
        let deadline = self.sim.now() + seconds(300);
        loop {
            let next = self.node.poll(self.sim.now()).min(self.server.poll());
            match poll(&mut self.node, &mut self.server) {
                (Some(value), _) => return value,
                (None, own) => self.sim.step(next.min(own)),
            }
            assert!(self.sim.now() < deadline, "it hangs");
        }
    }

    pub(crate) fn until<T>(
        &mut self,
        disk: &mut Disk<P>,
        mut done: impl FnMut(&mut Disk<P>, &mut Server) -> Option<T>,
    ) -> T {
        self.step_until(|node, server| {
            let next = disk.poll(node);
            (done(disk, server), next)
        })
    }

    pub(crate) fn run_for(&mut self, disk: &mut Disk<P>, time: Duration) {
        let end = self.sim.now() + time;
        self.step_until(|node, _| ((node.now() >= end).then_some(()), disk.poll(node).min(end)));
    }

    /// Polls only the nodes.
    pub(crate) fn idle(&mut self, time: Duration) {
        let end = self.sim.now() + time;
        self.step_until(|node, _| ((node.now() >= end).then_some(()), end));
    }

    pub(crate) fn try_open(&mut self, url: &Url, options: &Options) -> Result<Disk<P>, Error> {
        let mut disk = Disk::open(&mut self.node, url, options)?;
        self.until(&mut disk, |disk, _| match disk.state() {
            State::Ready => Some(Ok(())),
            State::Failed(cause) => Some(Err(cause)),
            _ => None,
        })?;
        Ok(disk)
    }

    pub(crate) fn open(&mut self, protocol: Protocol) -> Disk<P> {
        (self.try_open(&url(protocol, "/NAME/1"), &Options::new())).unwrap()
    }

    pub(crate) fn close(&mut self, mut disk: Disk<P>) {
        disk.begin_close();
        self.until(&mut disk, |disk, _| {
            (disk.state() == State::Closed).then_some(())
        });
    }

    pub(crate) fn open_and_close(&mut self, protocol: Protocol) {
        let disk = self.open(protocol);
        self.close(disk);
    }

    pub(crate) fn holding(&mut self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.node.buffer(bytes.len()).unwrap();
        buffer.copy_from_slice(bytes);
        buffer
    }

    pub(crate) fn next(&mut self, disk: &mut Disk<P>) -> Completion {
        self.until(disk, |disk, _| disk.next_completion())
    }

    pub(crate) fn read(
        &mut self,
        disk: &mut Disk<P>,
        block: u64,
        len: usize,
    ) -> Result<Vec<u8>, Error> {
        let buffer = self.holding(&vec![0xee; len]);
        disk.submit(Request::read(block, buffer))?;
        let Completion { result, buffer, .. } = self.next(disk);
        let bytes = buffer.expect("even a failure returns it").to_vec();
        result.map(|()| bytes)
    }

    pub(crate) fn write(
        &mut self,
        disk: &mut Disk<P>,
        block: u64,
        bytes: &[u8],
    ) -> Result<(), Error> {
        disk.submit(Request::write(block, self.holding(bytes)))?;
        self.next(disk).result
    }

    /// Runs blocking calls.
    pub(crate) fn block<T: Send>(&mut self, host: impl FnOnce(&mut Node<P>) -> T + Send) -> T
    where
        Node<P>: Send,
    {
        self.server.beside(&self.sim, || host(&mut self.node))
    }
}
