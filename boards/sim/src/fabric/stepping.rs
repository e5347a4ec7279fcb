//! Moving a fabric's clock. A step costs what happens in it, however large the fabric is.

use std::time::Duration;

use super::{Fabric, NodeId, Plug};

impl Fabric {
    /// How many overdue deadlines one call of [`Self::advance`] serves one by one.
    const CATCH_UP_STEPS: usize = 16;

    /// The fabric's clock.
    pub fn now(&self) -> Duration {
        self.now
    }

    /// When [`Self::advance`] next has work, if ever.
    pub fn next_deadline(&mut self) -> Option<Duration> {
        self.settle();
        let due = [&self.agenda.arrivals, &self.agenda.deadlines].map(|it| it.first());
        due.into_iter().flatten().min().map(|due| due.max(self.now))
    }

    /// Moves the clock to `now`, doing a bounded amount of the work that is due.
    pub fn advance(&mut self, now: Duration) {
        // A late caller must not make a timer fire before the packet that would have stopped it.
        for _ in 0..Self::CATCH_UP_STEPS {
            match self.next_deadline() {
                Some(due) if due < now => self.step(due),
                _ => break,
            }
        }
        self.step(now);
    }

    /// Jumps to `now`, and gives one turn to each cable and node that may have work.
    pub(crate) fn step(&mut self, now: Duration) {
        self.settle();
        self.now = self.now.max(now);
        let mut cables = Vec::from_iter(std::iter::from_fn(|| {
            self.agenda.arrivals.take_due(self.now)
        }));
        cables.sort_unstable();
        for index in cables {
            let cable = &mut self.cables[index];
            while let Some((to, frame)) = cable.take_arrived(self.now) {
                self.nodes[to.node.0].receive(self.now, to.port, frame);
                self.agenda.touched.insert(to.node.0);
                self.agenda.stirred.insert(to.node.0);
            }
            self.agenda.arrivals.set(index, cable.next_arrival());
        }
        while let Some(index) = self.agenda.deadlines.take_due(self.now) {
            self.agenda.touched.insert(index);
            self.agenda.stirred.insert(index);
        }
        self.agenda.touched.sort();
        while let Some(index) = self.agenda.touched.pop() {
            if let Some(card) = self.nodes[index].card_mut() {
                card.advance(self.now);
                if card.chip.has_interrupt() {
                    self.agenda.stirred.insert(index);
                }
            }
            while let Some((port, frame)) = self.nodes[index].take_sent() {
                self.send(NodeId(index).port(port), frame);
            }
            self.agenda.unsettled.insert(index);
        }
        self.settle();
    }

    /// Takes a node that the fabric has done something to, or whose time had come.
    pub(crate) fn take_stirred(&mut self) -> Option<NodeId> {
        self.agenda.stirred.pop().map(NodeId)
    }

    /// Brings links and deadlines into line with what has happened to their nodes.
    pub(super) fn settle(&mut self) {
        while let Some(index) = self.agenda.unsettled.pop() {
            if self.nodes[index].may_have_signalled() {
                for port in 0..self.sockets[index].len() {
                    if let Some((cable, _)) = self.sockets[index][port] {
                        self.update_carrier(cable);
                    }
                }
            }
            (self.agenda.deadlines).set(index, self.nodes[index].next_deadline());
        }
    }

    /// Tells each end of a cable what the other is sending.
    pub(super) fn update_carrier(&mut self, cable: usize) {
        let (plugged, ends) = (self.cables[cable].is_plugged(), self.cables[cable].ends());
        for end in ends {
            self.nodes[end.node.0].set_time(self.now);
        }
        let [first, second] = ends;
        let layer = |plug: Plug| self.nodes[plug.node.0].layer(plug.port);
        let joined = plugged && layer(first) == layer(second);
        // What the second end hears may change what it sends.
        for (near, far) in [(first, second), (second, first), (first, second)] {
            let node = &mut self.nodes[far.node.0];
            let signal = node
                .layer(far.port)
                .filter(|_| plugged && node.is_open(far.port));
            let (up, restarts) = (node.is_up(far.port), node.take_restart(far.port) && joined);
            let node = &mut self.nodes[near.node.0];
            if restarts {
                node.restart_link(near.port);
            }
            if node.set_far_end(near.port, signal, up) || restarts {
                self.agenda.touch(near.node.0);
                self.agenda.stirred.insert(near.node.0);
            }
        }
    }
}
