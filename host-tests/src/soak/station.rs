//! One host, whose program keeps a connection to the next and accepts any.

use std::fmt;
use std::time::Duration;

use bareverbs::{
    Address, Config, Error, Event, Gid, Instant, Listener, Node, NodeState, PortNumber, ServiceId,
};
use bareverbs_sim::{SimCard, SimPlatform};

use super::Dice;
use super::end::{End, Ledger};

const SERVICE: ServiceId = ServiceId::new(1);
/// Few enough that the tables fill up at times.
const CONNECTIONS: u32 = 4;
const LONGEST_THOUGHT_MS: usize = 200;

pub(super) struct Station {
    /// Each with whether this station connected it.
    ends: Vec<(End, bool)>,
    node: Option<(Node<SimPlatform>, Listener)>,
    pub(super) card: SimCard,
    peer: Address,
    pub(super) manages: bool,
    /// A message has arrived on a connection that this station made.
    pub(super) heard: bool,
    retiring: bool,
    next_move: Instant,
}

impl Station {
    pub(super) fn new(card: SimCard, peer: Gid, manages: bool) -> Self {
        Self {
            ends: Vec::new(),
            node: None,
            card,
            peer: Address::service(peer, SERVICE),
            manages,
            heard: false,
            retiring: false,
            next_move: Instant::ZERO,
        }
    }

    pub(super) fn poll(&mut self, now: Instant, dice: &mut Dice, ledger: &mut Ledger) -> Instant {
        if now >= self.next_move {
            self.next_move = now + Duration::from_millis(1 + dice.below(LONGEST_THOUGHT_MS) as u64);
            // Whatever fails is tried again at a later move.
            let _ = self.make_move(dice, ledger);
        }
        let Some((node, listener)) = &mut self.node else {
            return self.next_move;
        };
        if let Some(request) = node.next_request(*listener) {
            match End::open(node, ledger) {
                Ok(end)
                    if node
                        .accept(&request, &end.connection, &end.greeting())
                        .is_ok() =>
                {
                    self.ends.push((end, false))
                }
                _ => _ = node.reject(&request, b""),
            }
        }
        let next = node.poll(now);
        while let Some(event) = node.next_event() {
            match event {
                Event::Connected(_) => ledger.tally.connections += 1,
                Event::Closed(id, _) => {
                    // One that could not be opened or accepted has been dropped.
                    if let Some((end, _)) = self
                        .ends
                        .iter_mut()
                        .find(|(end, _)| end.connection.id() == id)
                    {
                        assert!(
                            !std::mem::replace(&mut end.is_closed, true),
                            "a connection ended twice"
                        );
                    }
                }
                _ => {}
            }
        }
        self.ends.retain_mut(|(end, is_ours)| {
            end.meet(node);
            self.heard |= end.poll(ledger) && *is_ours;
            !(end.is_closed && end.is_drained())
        });
        next.min(self.next_move)
    }

    fn make_move(&mut self, dice: &mut Dice, ledger: &mut Ledger) -> Result<(), Error> {
        if self.retiring {
            return Ok(());
        }
        let Some((node, _)) = &mut self.node else {
            let config = Config::for_connections(CONNECTIONS).subnet_manager(self.manages);
            let mut node = Node::start(self.card.platform(), &config)?;
            let listener = node.listen(self.peer)?;
            self.node = Some((node, listener));
            return Ok(());
        };
        if matches!(node.node_state(), NodeState::Failed(_) | NodeState::Stopped) {
            return node.restart();
        }
        for (end, _) in &mut self.ends {
            (0..dice.below(4)).for_each(|_| _ = end.post(dice));
        }
        if node.active_port().is_some() && !self.ends.iter().any(|&(_, is_ours)| is_ours) {
            let end = End::open(node, ledger)?;
            node.connect(&end.connection, self.peer, &end.greeting())?;
            self.ends.push((end, true));
        }
        Ok(())
    }

    pub(super) fn hang_up(&mut self, dice: &mut Dice) {
        if let (Some((node, _)), count @ 1..) = (&mut self.node, self.ends.len()) {
            // The connection may be from before a restart.
            let _ = node.disconnect(&self.ends[dice.below(count)].0.connection, b"");
        }
    }

    pub(super) fn shut_down(&mut self) {
        self.node
            .iter_mut()
            .for_each(|(node, _)| node.begin_shutdown());
    }

    pub(super) fn reboot(&mut self, ledger: &mut Ledger) {
        self.card.reboot();
        self.ends.drain(..).for_each(|(end, _)| end.abandon(ledger));
        self.node = None;
        // SAFETY: the node, its connections and their buffers have just been dropped.
        unsafe { self.card.free_abandoned_memory() };
    }

    pub(super) fn retire(&mut self) {
        self.retiring = true;
        self.shut_down();
    }

    pub(super) fn is_retired(&self) -> bool {
        let has_stopped =
            |node: &Node<_>| matches!(node.node_state(), NodeState::Stopped | NodeState::Failed(_));
        self.ends.is_empty() && self.node.as_ref().is_none_or(|(node, _)| has_stopped(node))
    }

    pub(super) fn finish(self) {
        drop(self.node);
        let left = self.card.memory_in_use();
        assert!(left.is_empty(), "memory is left: {left:?}");
    }
}

impl fmt::Debug for Station {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "manages: {}, heard: {}", self.manages, self.heard)?;
        let Some((node, _)) = &self.node else {
            return Ok(());
        };
        let port = node
            .port(PortNumber::One)
            .map(|port| (port.state, port.lid, port.sm_lid));
        let ends = self
            .ends
            .iter()
            .map(|(end, is_ours)| (is_ours, node.state(&end.connection), end.is_closed));
        write!(
            f,
            ", {:?}, {port:?}, {:?}",
            node.node_state(),
            ends.collect::<Vec<_>>()
        )
    }
}
