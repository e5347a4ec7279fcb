//! One host: its node, and when its program gets to run.

use std::time::Duration;

use bareverbs::driver::ResourceKind;
use bareverbs::{
    CmError, ConnectionState, DeviceError, Error, Instant, Listener, Node, NodeState, Options,
    Platform, PortNumber, PortState, PortStatus, hal,
};
use bareverbs_sim::{MemoryUse, SimCard};

use super::ledger::{Exit, Manner};
use super::program::{End, Goods, Mode, Program};
use super::rack::{CONNECTIONS, Plan, Service, Setup};
use super::{Bite, Scene};

/// Between two moves. It grows while nothing new happens, so that a long wait costs little.
const LONGEST_THOUGHT: Duration = Duration::from_millis(300);
/// A host that has lost power, or a program that has ended, is away for at least this long.
const BOOT_TIME: Duration = Duration::from_millis(5);
/// No work takes so many polls in a row that each ask for the next at once.
const LONGEST_RUSH: u32 = 10_000;
/// A poll that comes later than this after its time has been missed.
const PUNCTUAL: Duration = Duration::from_millis(1);

/// How `open_on` refuses a set that has overrun.
const BROKEN_SET: &str = "completion queue has failed";

/// How much of the host's memory and of each of the card's tables is in use.
pub(super) type Holdings = (MemoryUse, Vec<(ResourceKind, u32)>);

pub(super) struct Station<P: Platform> {
    pub(super) program: Program<P>,
    pub(super) node: Option<Node<P>>,
    listeners: Vec<(Service, Listener)>,
    pub(super) setup: Setup,
    platform: fn(&SimCard) -> P,
    next_move: Instant,
    stirred: Instant,
    /// It polls nothing before this.
    pub(super) wakes: Instant,
    /// When it wanted to be polled next.
    due: Instant,
    /// Since when it has missed no poll.
    attended: Instant,
    state: Option<NodeState>,
    active_lid: Option<u16>,
    rush: u32,
    /// An overrun has been arranged since it last had no queue set.
    pub(super) may_overrun: bool,
}

impl<P: Platform + 'static> Station<P> {
    pub(super) fn new(setup: Setup, plan: Plan, platform: fn(&SimCard) -> P) -> Self {
        Self {
            program: Program::new(plan),
            node: None,
            listeners: Vec::new(),
            setup,
            platform,
            next_move: Instant::ZERO,
            stirred: Instant::ZERO,
            wakes: Instant::ZERO,
            due: Instant::ZERO,
            attended: Instant::ZERO,
            state: None,
            active_lid: None,
            rush: 0,
            may_overrun: false,
        }
    }

    pub(super) fn index(&self) -> usize {
        self.program.plan.index
    }

    /// Has it move at once, and often from then on.
    pub(super) fn stir(&mut self, now: Instant) {
        (self.next_move, self.stirred) = (now, now);
    }

    /// Returns when to call again.
    pub(super) fn poll(&mut self, scene: &mut Scene) -> Instant {
        let now = scene.now();
        if now < self.wakes {
            return self.wakes;
        }
        if now > self.due + PUNCTUAL {
            self.attended = now;
        }
        if now >= self.next_move {
            let longest = LONGEST_THOUGHT.max(now.since(self.stirred) / 8);
            let thought = scene.dice.below(longest.as_micros() as usize);
            self.next_move = now + Duration::from_micros(thought as u64);
            let moved = self.make_move(scene);
            self.put_up_with(moved, scene);
        }
        let Some(node) = &mut self.node else {
            return self.next_move;
        };
        let now = scene.now();
        self.program.prepare(node, self.attended, scene);
        let next = node.poll(now);
        self.program.poll(node, scene);
        let has_dropped = self.drop_finished(scene);
        self.follow_node(scene);
        let has_answered = self.answer_request(scene);
        let next = if has_answered || has_dropped {
            now
        } else {
            next
        };
        self.note_deadline(next, now);
        self.due = next.min(self.next_move).max(now);
        self.due
    }

    /// A card that has failed still serves its peers until it is reset, so the books stay open.
    fn drop_finished(&mut self, scene: &mut Scene) -> bool {
        let has_failed = (self.node.as_ref()).is_some_and(|node| {
            matches!(node.state(), NodeState::Recovering(_)) || node.device().fault().is_some()
        });
        let awaits_reset = has_failed && self.setup.card.with(|card| card.holds_host_memory());
        !awaits_reset && self.program.drop_finished(scene)
    }

    pub(super) fn note_deadline(&mut self, next: Instant, now: Instant) {
        self.rush = if next <= now { self.rush + 1 } else { 0 };
        let index = self.index();
        assert!(self.rush < LONGEST_RUSH, "node {index} never rests");
    }

    fn make_move(&mut self, scene: &mut Scene) -> Result<(), Error> {
        let Some(node) = &mut self.node else {
            return self.start();
        };
        // Only a shutdown that the program asked for ends in one of these.
        let is_off = matches!(node.state(), NodeState::Stopped | NodeState::Failed(_));
        match is_off && self.program.mode != Mode::Retiring {
            true => node.restart(),
            false => self.program.make_move(node, scene),
        }
    }

    fn start(&mut self) -> Result<(), Error> {
        let (setup, plan) = (&self.setup, &self.program.plan);
        let mut node = Node::start((self.platform)(&setup.card), &setup.config)?;
        setup.ip.iter().try_for_each(|&ip| node.add_address(ip))?;
        self.listeners.clear();
        for service in Service::ALL {
            let address = plan.address(plan.index, service);
            let listener = node.listen_for(address, service.transport(), CONNECTIONS as usize)?;
            self.listeners.push((service, listener));
        }
        self.node = Some(node);
        Ok(())
    }

    fn answer_request(&mut self, scene: &mut Scene) -> bool {
        let Some(node) = &mut self.node else {
            return false;
        };
        let next =
            |&(service, listener): &_| Some((service, node.next_request(listener).unwrap()?));
        let Some((service, request)) = self.listeners.iter().find_map(next) else {
            return false;
        };
        let asked = node.now();
        // While the card is down, a refusal would only repeat why.
        let accepted = match node.state() {
            NodeState::Running => self.program.accept(node, (service, &request), scene),
            _ => Ok(false),
        };
        let has_waited = node.now() > asked;
        let rejected = match accepted {
            Ok(true) => Ok(()),
            _ => node.reject(&request, b""),
        };
        // An `open` that waits polls the node, which may hear that the peer has given up.
        let is_gone = has_waited && rejected == Err(Error::RequestGone);
        assert!(rejected.is_ok() || is_gone, "{rejected:?}");
        if !(is_gone && accepted == Err(Error::RequestGone)) {
            self.put_up_with(accepted.map(drop), scene);
        }
        true
    }

    fn follow_node(&mut self, scene: &mut Scene) {
        let (Some(node), index) = (&self.node, self.index()) else {
            return;
        };
        let state = node.state();
        if self.state.replace(state) != Some(state) {
            scene.journal.tell(format_args!("node {index}: {state:?}"));
            if let NodeState::Recovering(cause) | NodeState::Failed(cause) = state {
                self.put_up_with(Err(cause.into()), scene);
            }
        }
        let lid = self.active_port().map(|port| port.lid.get());
        let before = std::mem::replace(&mut self.active_lid, lid);
        if before != lid {
            let journal = &mut scene.journal;
            journal.tell(format_args!("node {index}: active with LID {lid:?}"));
            journal.bite_if(before.and(lid).is_some(), Bite::Renumbering);
        }
    }

    /// Counts an error that a fault explains. Whatever failed is tried again at a later move.
    fn put_up_with(&self, outcome: Result<(), Error>, scene: &mut Scene) {
        use DeviceError::*;
        let (Err(error), index) = (outcome, self.index()) else {
            return;
        };
        scene.journal.tell(format_args!("node {index}: {error}"));
        let bite = match error {
            Error::Device(CommandTimeout { .. }) => Bite::HungCommand,
            Error::Device(FirmwareCrashed { .. }) => Bite::Crash,
            Error::Device(Vanished) => Bite::Vanishing,
            Error::Device(UnexpectedReset) => Bite::Reset,
            Error::Device(Exhausted { .. }) => Bite::FullCardTable,
            Error::Cm(CmError::TooManyConnections(_)) => Bite::FullConnectionTable,
            Error::Device(Platform(hal::Error::OutOfDmaMemory { .. })) => Bite::NoDmaMemory,
            Error::Device(Platform(hal::Error::OutOfTableMemory { .. })) => Bite::NoTableMemory,
            Error::Device(
                Platform(hal::Error::Bar(_)) | Command { .. } | ResetFailed | Busy | NotRunning,
            ) => return,
            Error::Device(Invalid(why)) if self.may_overrun && why.contains(BROKEN_SET) => return,
            // The link may go down while `open` waits.
            Error::PortNotActive { .. } if self.active_port().is_none() => return,
            _ => panic!("no fault explains this on node {index}: {error}"),
        };
        scene.journal.tally.count(bite, 1);
    }

    pub(super) fn active_port(&self) -> Option<&PortStatus> {
        let port = self.node.as_ref()?.port(PortNumber::One).ok()?;
        (port.state == PortState::Active).then_some(port)
    }

    pub(super) fn is_up(&self, end: &End<P>) -> bool {
        let state = self.node.as_ref().map(|node| node.connection_state(end.id));
        state == Some(Ok(ConnectionState::Connected))
    }

    /// Whether a connection is up that it made, or else one that it accepted.
    pub(super) fn is_connected(&self, as_client: bool) -> bool {
        let mut ends = self.program.ends.iter();
        ends.any(|end| end.server.is_some() == as_client && self.is_up(end))
    }

    /// What it holds, if it is ready for connections and has none.
    pub(super) fn holdings_at_rest(&self) -> Option<Holdings> {
        let node = self.node.as_ref().filter(|_| self.program.is_empty())?;
        node.active_port()?;
        if self.setup.ip.is_some() && node.ip_ready(PortNumber::One) != Ok(true) {
            return None;
        }
        let used = |&kind| (kind, node.device().usage(kind).used);
        let tables = ResourceKind::ALL.iter().map(used).collect();
        Some((self.setup.card.memory_in_use(), tables))
    }

    /// Shows that no place in the node's own tables has been lost.
    pub(super) fn check_capacity(&mut self) -> Result<(), Error> {
        let plan = &self.program.plan;
        let address = plan.address(plan.next(), Service::Verbs);
        let node = self.node.as_mut().ok_or(DeviceError::NotRunning)?;
        let mut all = Vec::new();
        for _ in 0..CONNECTIONS {
            let connection = node.open(&Options::new().send_depth(1).receive_depth(1))?;
            node.connect(&connection, address, b"")?;
            all.push(connection);
        }
        // None must reach the peer, which would take it for one of the run's.
        all.iter().try_for_each(|one| node.disconnect(one, b""))
    }

    pub(super) fn grab(&mut self, goods: Goods) {
        if let Some(node) = &mut self.node {
            // It is the station's own work that must meet the shortage.
            let _ = self.program.hoard.grab(node, goods);
        }
    }

    pub(super) fn note_overrun(&self, scene: &mut Scene) {
        let index = self.index();
        (scene.journal).tell(format_args!(
            "** a completion queue of node {index} overruns"
        ));
        scene.journal.tally.count(Bite::Overrun, 1);
        for (number, _) in self.program.connections() {
            scene.ledger.expect_overrun(number);
        }
    }

    pub(super) fn close(&mut self, index: usize, manner: Manner, scene: &mut Scene) {
        if let Some(node) = &mut self.node {
            self.program.close(node, index, manner, scene);
        }
    }

    pub(super) fn close_all(&mut self, manner: Manner, scene: &mut Scene) {
        if let Some(node) = &mut self.node {
            self.program.close_all(node, manner, scene);
        }
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.program.is_empty() && self.state == Some(NodeState::Stopped)
    }

    pub(super) fn lose_power(&mut self, scene: &mut Scene) {
        if let Some(node) = &mut self.node {
            // For the ledger to see what has arrived.
            self.program
                .ends
                .iter_mut()
                .for_each(|end| end.is_deaf = false);
            self.program.poll(node, scene);
            self.drop_finished(scene);
        }
        self.drop_everything(Exit::PowerCut, scene);
        // SAFETY: the node, its connections and their buffers have just been dropped.
        unsafe { self.setup.card.free_abandoned_memory() };
    }

    /// Ends the program without a word to its peers, and checks that it leaves nothing behind.
    pub(super) fn exit(&mut self, scene: &mut Scene) {
        self.drop_everything(Exit::Dropped, scene);
        let (card, index) = (&self.setup.card, self.index());
        let left = card.memory_in_use();
        assert!(left.is_empty(), "node {index} left memory behind: {left:?}");
        let is_held = card.with(|card| card.holds_host_memory() || card.is_owned());
        assert!(!is_held, "node {index} did not let go of its card");
    }

    /// In any order, the node included.
    fn drop_everything(&mut self, exit: Exit, scene: &mut Scene) {
        let connections = self.program.connections();
        let mut parts = self.program.dismantle(exit, scene);
        parts.push(Box::new(self.node.take()));
        if exit == Exit::PowerCut {
            self.setup.card.reboot();
        }
        while !parts.is_empty() {
            parts.swap_remove(scene.dice.below(parts.len()));
        }
        // Dropping a node waits for its card.
        let now = scene.now();
        for (number, _) in connections {
            scene.ledger.died(number, now);
        }
        (self.state, self.active_lid, self.wakes) = (None, None, now + BOOT_TIME);
    }

    pub(super) fn describe(&self, scene: &Scene) -> String {
        let mut text = format!("\n  node {}: {:?}", self.index(), self.state);
        if let Some(node) = &self.node {
            let port = node.port(PortNumber::One);
            let port = port.map(|port| (port.state, port.lid, port.sm_lid));
            text += &format!(", {port:?}, IP {:?}", node.ip_ready(PortNumber::One));
            text += &self.program.describe(node, scene);
        }
        text
    }
}
