//! What runs on a station. It keeps a connection to the next, makes others at random and accepts any.
//!
//! All that it does about faults is to drop what has ended, and to connect again.

mod channel;
mod closing;
mod end;
pub(super) mod endpoint;
mod hoard;
mod pool;
mod spare;
mod verbs;

use bareverbs::{ConnectionId, Error, Event, Incoming, Instant, Node, Platform};

use super::Scene;
use super::ledger::{Exit, Manner};
use super::rack::{Plan, Service};
use closing::Remains;
use end::Kind;
pub(super) use end::{End, Traffic};
use endpoint::Endpoint;
pub(super) use hoard::{Goods, Hoard};
use pool::Pool;
pub(super) use verbs::DEPTH;
#[cfg(test)]
pub(super) use verbs::Verbs;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Mode {
    Working,
    /// It keeps its connections, and makes and accepts no more.
    Idling,
    /// It also gives its pool up.
    Resting,
    /// It leaves a node that has stopped alone.
    Retiring,
}

pub(super) struct Program<P: Platform> {
    pub(super) plan: Plan,
    pub(super) mode: Mode,
    pub(super) ends: Vec<End<P>>,
    pub(super) pool: Option<Pool<P>>,
    pub(super) endpoint: Option<Endpoint<P>>,
    /// Ends that were dropped while open. If one loses messages, an event must say so.
    dropped: Vec<(usize, ConnectionId)>,
    remains: Vec<Remains<P>>,
    pub(super) hoard: Hoard,
    /// A message has come from the next station, and so has a datagram.
    heard: (bool, bool),
}

impl<P: Platform + 'static> Program<P> {
    pub(super) fn new(plan: Plan) -> Self {
        Self {
            plan,
            mode: Mode::Resting,
            ends: Vec::new(),
            pool: None,
            endpoint: None,
            dropped: Vec::new(),
            remains: Vec::new(),
            hoard: Hoard::default(),
            heard: (false, false),
        }
    }

    /// Has it work, and show that everything does.
    pub(super) fn resume(&mut self) {
        (self.mode, self.heard) = (Mode::Working, (false, !self.plan.mix.datagrams));
        self.pool.iter_mut().for_each(Pool::audit);
        for end in &mut self.ends {
            (end.is_quiet, end.is_deaf) = (false, false);
        }
    }

    pub(super) fn has_resumed(&self) -> bool {
        self.heard == (true, true) && !self.is_in_audit()
    }

    fn is_in_audit(&self) -> bool {
        self.pool.as_ref().is_some_and(Pool::is_in_audit)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ends.is_empty() && self.pool.is_none() && self.endpoint.is_none()
    }

    pub(super) fn make_move(&mut self, node: &mut Node<P>, scene: &mut Scene) -> Result<(), Error> {
        self.clear_remains(node);
        for index in 0..self.ends.len() {
            if !self.ends[index].is_quiet {
                self.post(index, scene.dice.below(5), None, scene);
            }
        }
        if self.mode != Mode::Working || node.active_port().is_none() {
            return Ok(());
        }
        let (mix, next) = (self.plan.mix, self.plan.next());
        if mix.shared_receives && self.pool.is_none() {
            self.pool = Some(Pool::open(node, scene)?);
        }
        if mix.datagrams && self.endpoint.is_none() {
            self.endpoint = Some(Endpoint::open(node, self.plan.index as u8, scene)?);
        }
        if let Some(endpoint) = &mut self.endpoint {
            endpoint.make_move(node, self.plan.address(next, Service::Datagrams), scene)?;
        }
        match self.choose_server(node, scene) {
            Some(server) => self.connect(node, server, scene),
            None => Ok(()),
        }
    }

    /// Posts up to `count` requests, which on a connection of verbs are sends if `len` is given.
    pub(super) fn post(&mut self, end: usize, count: usize, len: Option<usize>, scene: &mut Scene) {
        let end = &mut self.ends[end];
        match &mut end.traffic {
            _ if end.is_deaf || scene.ledger.is_closing(end.number) => {}
            Traffic::Verbs(verbs) => verbs.post((count, len), self.pool.as_mut(), scene),
            Traffic::Channel(messages) => messages.post(count, scene),
        }
    }

    /// Whom to connect to now, if anybody. It may end a connection instead.
    fn choose_server(&mut self, node: &mut Node<P>, scene: &mut Scene) -> Option<usize> {
        let (next, count) = (self.plan.next(), self.plan.directory.len());
        let Some(main) = self.ends.iter().position(|end| end.server == Some(next)) else {
            return Some(next);
        };
        let is_extra = |end: &End<P>| end.server.is_some_and(|server| server != next);
        let unwanted = if self.is_in_audit() && !self.ends[main].is_pooled() {
            main
        } else if !scene.dice.one_in(8) {
            return None;
        } else if let Some(extra) = self.ends.iter().position(is_extra) {
            extra
        } else {
            // Any other, this one included.
            return Some((next + 1 + scene.dice.below(count - 1)) % count);
        };
        self.close(node, unwanted, scene.dice.pick(&Manner::OF_ONE), scene);
        None
    }

    fn connect(
        &mut self,
        node: &mut Node<P>,
        server: usize,
        scene: &mut Scene,
    ) -> Result<(), Error> {
        let service = match self.plan.mix.channels && !self.is_in_audit() {
            true => scene.dice.pick(&[Service::Verbs, Service::Channel]),
            false => Service::Verbs,
        };
        let mut end = self.open(node, service, scene)?;
        end.connect(node, self.plan.address(server, service))?;
        end.server = Some(server);
        end.is_quiet = server != self.plan.next() && scene.dice.one_in(2);
        self.ends.push(end);
        Ok(())
    }

    fn open(
        &mut self,
        node: &mut Node<P>,
        service: Service,
        scene: &mut Scene,
    ) -> Result<End<P>, Error> {
        let is_pooled = self.is_in_audit() || !scene.dice.one_in(3);
        let pool = self.pool.as_mut().filter(|pool| pool.is_usable());
        let kind = match service {
            Service::Channel => Kind::Channel,
            _ => Kind::Verbs(pool.filter(|_| is_pooled)),
        };
        End::open(node, kind, self.plan.options.clone(), scene)
    }

    /// Says whether it has accepted.
    pub(super) fn accept(
        &mut self,
        node: &mut Node<P>,
        (service, request): (Service, &Incoming),
        scene: &mut Scene,
    ) -> Result<bool, Error> {
        match (service, &self.endpoint) {
            _ if self.mode != Mode::Working => return Ok(false),
            (Service::Datagrams, Some(endpoint)) if endpoint.is_open(node) => {
                node.accept(request, &endpoint.connection, b"")?
            }
            (Service::Datagrams, _) => return Ok(false),
            _ => {
                let mut end = self.open(node, service, scene)?;
                end.accept(node, request)?;
                end.meet(node, scene);
                self.ends.push(end);
            }
        }
        Ok(true)
    }

    /// What has to be done before the node is polled.
    pub(super) fn prepare(&mut self, node: &mut Node<P>, attended: Instant, scene: &mut Scene) {
        for end in &self.ends {
            (scene.ledger).check_deadlines(end.number, attended, scene.journal.now);
        }
        let Some(pool) = &mut self.pool else {
            return;
        };
        if let Err(error) = pool.tend(node, &self.ends) {
            let index = self.plan.index;
            (scene.journal).tell(format_args!("node {index} has no pool: {error}"));
            self.drop_pool(scene);
        } else if self.mode == Mode::Resting {
            pool.retire(node);
        }
    }

    /// Takes in the node's events and all completions.
    pub(super) fn poll(&mut self, node: &mut Node<P>, scene: &mut Scene) {
        self.ends.iter_mut().for_each(|end| end.meet(node, scene));
        while let Some(event) = node.next_event() {
            self.follow(event, scene);
        }
        if let Some(pool) = &mut self.pool {
            pool.poll(&mut self.ends, scene);
        }
        for end in &mut self.ends {
            end.poll(node, scene);
            let has_heard = std::mem::take(&mut end.has_heard);
            self.heard.0 |= has_heard && end.server == Some(self.plan.next());
        }
        if let Some(endpoint) = &mut self.endpoint {
            self.heard.1 |= endpoint.poll(node, scene);
        }
    }

    fn follow(&mut self, event: Event, scene: &mut Scene) {
        let (ledger, journal) = (&mut scene.ledger, &mut scene.journal);
        let (index, now) = (self.plan.index, journal.now);
        match event {
            // For an endpoint it only ends a look-up.
            Event::Connected(id) if let Some(end) = self.ends.iter().find(|end| end.id == id) => {
                journal.tell(format_args!("node {index}: end {} is up", end.number));
                journal.tally.connections += 1;
                ledger.connected(end.number, now);
            }
            Event::Closed(id, reason) => {
                let mut known = self.connections().into_iter().chain(self.dropped.clone());
                // Any other could not be connected or accepted.
                if let Some((number, _)) = known.find(|&(_, one)| one == id) {
                    journal.tell(format_args!("node {index}: end {number} is over: {reason}"));
                    ledger.closed(number, reason, now);
                }
                self.ends
                    .iter_mut()
                    .for_each(|end| end.is_deaf &= end.id != id);
            }
            _ => {}
        }
    }

    /// Says whether there was anything to drop.
    pub(super) fn drop_finished(&mut self, scene: &mut Scene) -> bool {
        let (count, ledger) = (self.remains.len(), &scene.ledger);
        let pool = self.pool.take_if(|pool| pool.is_finished(ledger));
        let endpoint = self.endpoint.take_if(|one| ledger.is_finished(one.number));
        self.remains.extend(pool.map(|one| one.spare.into()));
        self.remains.extend(endpoint.map(|one| one.spare.into()));
        while let Some(index) = self
            .ends
            .iter()
            .position(|end| end.is_finished(&scene.ledger))
        {
            self.drop_end(index, Exit::Finished, scene);
        }
        self.remains.len() > count
    }

    pub(super) fn describe(&self, node: &Node<P>, scene: &Scene) -> String {
        let mut lines = vec![format!("heard a message, a datagram: {:?}", self.heard)];
        for (number, id) in self.connections() {
            let (account, state) = (scene.ledger.describe(number), node.connection_state(id));
            lines.push(format!("{account}: {state:?}"));
        }
        lines.extend(self.pool.as_ref().map(Pool::describe));
        lines.iter().map(|line| format!("\n    {line}")).collect()
    }
}
