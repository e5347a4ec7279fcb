//! Cards served over vfio-user, for QEMU to attach as PCI devices.

mod backend;
mod bench;
mod device;
mod memory;

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use bench::Bench;
use memory::ClientMemory;

use crate::{Card, Fabric, LinkLayer, Model, NodeId, TracedCommand, Violation};

/// Something that a running [`Server`] tells its owner.
#[derive(Debug)]
#[non_exhaustive]
pub enum Notice {
    /// A driver broke a rule.
    Violation {
        /// The card, counted from 0 in the order they were added.
        card: usize,
        /// What it saw.
        violation: Violation,
    },
    /// A command ended on a card that has [`Card::trace_commands`] on.
    Command {
        /// The card, counted from 0 in the order they were added.
        card: usize,
        /// The command.
        command: TracedCommand,
    },
    /// The last client has left. The server goes on listening.
    ClientsGone,
}

/// A listening socket, whose file goes when it does.
struct Socket {
    path: PathBuf,
    listener: UnixListener,
}

impl Socket {
    fn bind(path: &Path) -> io::Result<Self> {
        Ok(Self {
            listener: UnixListener::bind(path)?,
            path: path.into(),
        })
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // SAFETY: the descriptor is open. Shutting it down wakes the thread that accepts on it.
        unsafe { libc::shutdown(self.listener.as_raw_fd(), libc::SHUT_RDWR) };
        _ = std::fs::remove_file(&self.path);
    }
}

/// The cards and cables of a [`Server`] that has not started.
pub struct ServerBuilder {
    seed: u64,
    fabric: Fabric,
    cards: Vec<(NodeId, Socket)>,
    backend: Option<(NodeId, Socket)>,
}

impl ServerBuilder {
    /// Adds a card that one client at a time reaches at `socket`, which must not exist yet.
    pub fn add_card(&mut self, model: Model, socket: &Path) -> io::Result<NodeId> {
        let socket = Socket::bind(socket)?;
        let seed = self.seed.wrapping_add(self.cards.len() as u64);
        let card = self
            .fabric
            .add_card(Card::new(model, seed, ClientMemory::default()));
        self.cards.push((card, socket));
        Ok(card)
    }

    /// Sets up the one-port Ethernet node that a QEMU `-netdev stream` stands behind, once it has
    /// connected to `socket`.
    pub fn network_backend(&mut self, socket: &Path) -> io::Result<NodeId> {
        let socket = Socket::bind(socket)?;
        Ok(self
            .backend
            .insert((self.fabric.add_tap(LinkLayer::Ethernet), socket))
            .0)
    }

    /// The fabric, to cable its nodes.
    pub fn fabric(&mut self) -> &mut Fabric {
        &mut self.fabric
    }

    /// Starts serving. `notify` is called with the cards stopped, so it must be brief and must not
    /// call the server.
    pub fn start(self, notify: impl FnMut(Notice) + Send + 'static) -> io::Result<Server> {
        let cards: Vec<_> = self.cards.iter().map(|(card, _)| *card).collect();
        let bench = Arc::new(Bench::new(self.fabric, &cards, Box::new(notify)));
        let mut server = Server {
            bench,
            sockets: Vec::new(),
        };
        server.spawn("engine".into(), Bench::run_engine)?;
        for (slot, (_, socket)) in self.cards.into_iter().enumerate() {
            let listener = socket.listener.try_clone()?;
            server.sockets.push(socket);
            server.spawn(format!("card {slot}"), move |bench| {
                device::serve(bench, slot, listener)
            })?;
        }
        if let Some((tap, socket)) = self.backend {
            let listener = socket.listener.try_clone()?;
            server.sockets.push(socket);
            server.spawn("network backend".into(), move |bench| {
                backend::serve(bench, tap, &listener)
            })?;
        }
        Ok(server)
    }
}

/// Serves cards to QEMU's `vfio-user-pci` device, on wall-clock time, until it is dropped.
pub struct Server {
    bench: Arc<Bench>,
    sockets: Vec<Socket>,
}

impl Server {
    /// Begins a server whose random choices follow from `seed`.
    pub fn builder(seed: u64) -> ServerBuilder {
        ServerBuilder {
            seed,
            fabric: Fabric::new(seed),
            cards: Vec::new(),
            backend: None,
        }
    }

    /// Stops the cards for as long as `access` runs, to read counters or inject faults.
    pub fn with_fabric<T>(&self, access: impl FnOnce(&mut Fabric) -> T) -> T {
        self.bench.with(|state| access(&mut state.fabric))
    }

    fn spawn(&self, name: String, work: impl FnOnce(&Bench) + Send + 'static) -> io::Result<()> {
        let bench = Arc::clone(&self.bench);
        thread::Builder::new()
            .name(name)
            .spawn(move || work(&bench))
            .map(drop)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if !thread::panicking() {
            self.bench.with(|state| state.stopping = true);
        }
    }
}
