//! One end of a reliable connection, whatever it carries.

use std::time::Duration;

use bareverbs::{Address, ConnectionId, Error, Incoming, Node, Options, Platform};

use super::channel::Messages;
use super::pool::Pool;
use super::verbs::Verbs;
use crate::soak::Scene;
use crate::soak::ledger::{Ledger, WINDOW};

/// For ends whose peers may wait long for a receive. At the default, their retries would be most
/// of the run's cost.
const SLOW_RNR_DELAY: Duration = Duration::from_millis(80);

/// What an end is opened as.
pub(super) enum Kind<'a, P: Platform> {
    Verbs(Option<&'a mut Pool<P>>),
    Channel,
}

pub(in crate::soak) enum Traffic<P: Platform> {
    Verbs(Verbs<P>),
    Channel(Messages<P>),
}

pub(in crate::soak) struct End<P: Platform> {
    pub(in crate::soak) id: ConnectionId,
    pub(in crate::soak) number: usize,
    /// The station that this one connected to, unless it accepted.
    pub(in crate::soak) server: Option<usize>,
    pub(in crate::soak) traffic: Traffic<P>,
    /// It only receives.
    pub(in crate::soak) is_quiet: bool,
    /// It is not polled until it has ended.
    pub(in crate::soak) is_deaf: bool,
    /// A message has arrived since this was last cleared.
    pub(super) has_heard: bool,
}

impl<P: Platform> End<P> {
    pub(super) fn open(
        node: &mut Node<P>,
        kind: Kind<P>,
        mut options: Options,
        scene: &mut Scene,
    ) -> Result<Self, Error> {
        if scene.ledger.is_calm() || matches!(kind, Kind::Verbs(Some(_))) {
            options = options.rnr_delay(SLOW_RNR_DELAY);
        }
        let number = scene.ledger.open();
        let (id, traffic) = match kind {
            Kind::Verbs(pool) => {
                let verbs = Verbs::open(node, (number, options), pool, scene)?;
                (verbs.id, Traffic::Verbs(verbs))
            }
            Kind::Channel => {
                let messages = Messages::open(node, (number, options), scene)?;
                ((&messages.channel).into(), Traffic::Channel(messages))
            }
        };
        Ok(Self {
            id,
            number,
            server: None,
            traffic,
            is_quiet: false,
            is_deaf: false,
            has_heard: false,
        })
    }

    pub(super) fn connect(&self, node: &mut Node<P>, to: Address) -> Result<(), Error> {
        match &self.traffic {
            Traffic::Verbs(verbs) => node.connect(self.id, to, &verbs.greeting()),
            Traffic::Channel(messages) => messages.channel.connect(node, to),
        }
    }

    pub(super) fn accept(&self, node: &mut Node<P>, request: &Incoming) -> Result<(), Error> {
        match &self.traffic {
            Traffic::Verbs(verbs) => node.accept(request, self.id, &verbs.greeting()),
            Traffic::Channel(messages) => messages.channel.accept(node, request),
        }
    }

    pub(super) fn meet(&mut self, node: &Node<P>, scene: &mut Scene) {
        if let Traffic::Verbs(verbs) = &mut self.traffic {
            verbs.meet(node, scene);
        }
    }

    pub(in crate::soak) fn is_pooled(&self) -> bool {
        matches!(&self.traffic, Traffic::Verbs(verbs) if verbs.connection.is_none())
    }

    pub(super) fn poll(&mut self, node: &Node<P>, scene: &mut Scene) {
        self.has_heard |= match &mut self.traffic {
            _ if self.is_deaf => false,
            Traffic::Verbs(verbs) => verbs.poll(scene),
            Traffic::Channel(messages) => messages.poll(node, scene),
        };
    }

    /// Whether it has ended, and has nothing more to give.
    pub(super) fn is_finished(&self, ledger: &Ledger) -> bool {
        ledger.is_finished(self.number)
            && !matches!(&self.traffic, Traffic::Channel(messages) if !messages.is_drained)
    }

    /// What the peer has written here.
    pub(super) fn window(&self) -> Vec<u8> {
        let mut bytes = vec![0; WINDOW];
        if let Traffic::Verbs(verbs) = &self.traffic {
            verbs.window.read(0, &mut bytes).unwrap();
        }
        bytes
    }
}
