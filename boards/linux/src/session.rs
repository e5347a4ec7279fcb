//! A node on a real card for the length of one subcommand.

use std::net::Ipv6Addr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bareverbs::{Address, Error, Gid, Node, NodeState, PortNumber, PortState};
use bareverbs_hal::vfio::Vfio;

use crate::interrupt::Interrupt;
use crate::options::PortOptions;
use crate::output::{self, note};
use crate::{card, target};

/// A running node whose port is active.
pub(crate) struct Session {
    pub(crate) node: Node<Vfio>,
    pub(crate) port: PortNumber,
    pub(crate) interrupt: Interrupt,
}

impl Session {
    /// Starts the card, waits for its port, and does `work`. However that ends, peers are told
    /// and the card is shut down.
    pub(crate) fn run<T>(
        options: &PortOptions,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        Self::serve(options, |_| Ok(()), |session, ()| work(session))
    }

    /// Like [`run`](Self::run), but does `listen` before the card starts, so that a peer that
    /// sees the port come up is never too early.
    pub(crate) fn serve<L, T>(
        options: &PortOptions,
        listen: impl FnOnce(&mut Node<Vfio>) -> Result<L>,
        work: impl FnOnce(&mut Self, L) -> Result<T>,
    ) -> Result<T> {
        let interrupt = Interrupt::catch()?;
        let mut node = Node::start(card::open(options.device)?, &options.config())?;
        let listeners = listen(&mut node)?;
        let mut session = Self {
            node,
            port: options.card_port,
            interrupt,
        };
        let outcome = session
            .activate(options)
            .and_then(|()| work(&mut session, listeners));
        let stopped = session.node.shutdown();
        outcome.and_then(|value| Ok(stopped.map(|()| value)?))
    }

    /// Polls the node once. It fails on Ctrl-C, or if the card has. With nothing under way it
    /// also sleeps a moment; a transfer would be slowed by that.
    pub(crate) fn turn(&mut self, busy: bool) -> Result<()> {
        let next = self.node.poll(self.node.now());
        self.interrupt.check()?;
        if let NodeState::Failed(error) = self.node.state() {
            return Err(target::advise(error.into()));
        }
        if busy {
            thread::yield_now();
        } else {
            self.node.sleep(next)?;
        }
        Ok(())
    }

    /// How a peer reaches a listener on `port` without IP.
    pub(crate) fn address(&self, port: u16) -> Result<Address> {
        Ok(Address::gid(self.node.port(self.port)?.gid, port))
    }

    fn activate(&mut self, options: &PortOptions) -> Result<()> {
        while self.node.state() == NodeState::Starting {
            self.turn(false)?;
        }
        for address in options.addresses() {
            self.node
                .add_address(address)
                .with_context(|| format!("cannot use {address}"))?;
        }
        let (port, deadline, mut announced) = (self.port, self.node.now() + options.timeout, None);
        loop {
            let state = self.node.port(port)?.state;
            if state == PortState::Active {
                return Ok(());
            }
            if self.node.now() > deadline {
                return Err(Error::PortNotActive { port, state }.into());
            }
            if announced.replace(state) != Some(state) {
                note!("waiting for port {port}: {state}");
            }
            self.turn(false)?;
        }
    }
}

/// Follows a copy, to draw its bar and to let the loop sleep while nothing moves.
#[derive(Default)]
pub(crate) struct Pace {
    bytes: u64,
    moved: Option<Instant>,
}

impl Pace {
    /// Whether the copy is busy, now that it has come to `bytes`.
    pub(crate) fn follow(&mut self, bytes: u64, size: Option<u64>) -> bool {
        const LULL: Duration = Duration::from_millis(20);
        if std::mem::replace(&mut self.bytes, bytes) != bytes {
            self.moved = Some(Instant::now());
            output::progress(bytes, size);
        }
        self.moved.is_some_and(|time| time.elapsed() < LULL)
    }
}

/// What a server listens on: `port` of any IP address, and of any GID.
pub(crate) fn any_address(port: u16) -> [Address; 2] {
    [
        Address::ip((Ipv6Addr::UNSPECIFIED, port).into()),
        Address::gid(Gid::UNSPECIFIED, port),
    ]
}
