//! The ways in which a program ends its connections, and itself.

use std::any::Any;

use bareverbs::{ConnectionId, ConnectionState, Error, Exposed, Node, Platform};

use super::spare::Spare;
use super::{End, Program, Traffic};
use crate::soak::Scene;
use crate::soak::ledger::{Exit, Manner};

/// The memory of something that is gone, watched until the next move.
pub(super) struct Remains<P: Platform> {
    spare: Vec<Spare>,
    /// Kept until its connection is over, which a peer's request would otherwise break.
    window: Option<(ConnectionId, Exposed<P>)>,
}

impl<P: Platform> From<Vec<Spare>> for Remains<P> {
    fn from(spare: Vec<Spare>) -> Self {
        let window = None;
        Self { spare, window }
    }
}

impl<P: Platform + 'static> Program<P> {
    /// The number and ID of each end, and of the endpoint.
    pub(in crate::soak) fn connections(&self) -> Vec<(usize, ConnectionId)> {
        let ends = self.ends.iter().map(|end| (end.number, end.id));
        let endpoint = self.endpoint.iter();
        let endpoint = endpoint.map(|one| (one.number, one.connection.id()));
        ends.chain(endpoint).collect()
    }

    /// Posts a last few requests, and enters that the end is about to be closed.
    fn take_leave(&mut self, index: usize, manner: Manner, scene: &mut Scene) {
        let end = &mut self.ends[index];
        let (number, station) = (end.number, self.plan.index);
        end.is_deaf = false;
        self.post(index, scene.dice.below(5), None, scene);
        if let Traffic::Channel(messages) = &mut self.ends[index].traffic
            && !scene.ledger.is_ending(number)
        {
            messages.finish(scene);
        }
        (scene.journal).tell(format_args!("node {station}: end {number}: {manner:?}"));
        scene.ledger.closing(number, manner, scene.journal.now);
    }

    pub(in crate::soak) fn close(
        &mut self,
        node: &mut Node<P>,
        index: usize,
        manner: Manner,
        scene: &mut Scene,
    ) {
        self.take_leave(index, manner, scene);
        match manner {
            Manner::Drop => self.drop_end(index, Exit::Dropped, scene),
            Manner::Abort => allow_stale(node.abort(self.ends[index].id)),
            _ => allow_stale(node.disconnect(self.ends[index].id, b"")),
        }
    }

    /// Disconnects everything, or shuts the node down.
    pub(in crate::soak) fn close_all(
        &mut self,
        node: &mut Node<P>,
        manner: Manner,
        scene: &mut Scene,
    ) {
        (0..self.ends.len()).for_each(|index| self.take_leave(index, manner, scene));
        for (number, id) in self.connections() {
            scene.ledger.closing(number, manner, scene.journal.now);
            if manner == Manner::Disconnect {
                allow_stale(node.disconnect(id, b""));
            }
        }
        if manner == Manner::Shutdown {
            node.begin_shutdown();
        }
    }

    pub(super) fn drop_end(&mut self, index: usize, exit: Exit, scene: &mut Scene) {
        let end = self.ends.remove(index);
        scene.ledger.leave(end.number, exit, end.window());
        if exit == Exit::Dropped {
            self.dropped.push((end.number, end.id));
        }
        self.remains.push(match end.traffic {
            Traffic::Channel(_) => Vec::new().into(),
            Traffic::Verbs(verbs) => Remains {
                spare: verbs.spare,
                window: (scene.ledger.is_calm()).then_some((end.id, verbs.window)),
            },
        });
    }

    /// Drops the queue set with all that is in it.
    pub(in crate::soak) fn drop_pool(&mut self, scene: &mut Scene) {
        while let Some(index) = self.ends.iter().position(End::is_pooled) {
            let number = self.ends[index].number;
            scene
                .ledger
                .closing(number, Manner::Drop, scene.journal.now);
            self.drop_end(index, Exit::Dropped, scene);
        }
        let pool = self.pool.take();
        self.remains.extend(pool.map(|pool| pool.spare.into()));
    }

    pub(in crate::soak) fn clear_remains(&mut self, node: &Node<P>) {
        self.check_remains();
        self.remains.retain(|Remains { window, .. }| {
            let state = window.as_ref().map(|&(id, _)| node.connection_state(id));
            !matches!(state, None | Some(Err(_) | Ok(ConnectionState::Closed(_))))
        });
    }

    fn check_remains(&self) {
        let spare = self.remains.iter().flat_map(|one| &one.spare);
        spare.for_each(Spare::check);
    }

    /// Closes its books, and gives up all that it holds.
    pub(in crate::soak) fn dismantle(
        &mut self,
        exit: Exit,
        scene: &mut Scene,
    ) -> Vec<Box<dyn Any>> {
        self.check_remains();
        self.dropped.clear();
        let mut parts: Vec<Box<dyn Any>> = vec![
            Box::new(self.pool.take()),
            Box::new(self.endpoint.take()),
            Box::new(std::mem::take(&mut self.remains)),
            Box::new(std::mem::take(&mut self.hoard)),
        ];
        for end in self.ends.drain(..) {
            scene.ledger.leave(end.number, exit, end.window());
            match end.traffic {
                Traffic::Channel(messages) => parts.push(Box::new(messages)),
                Traffic::Verbs(verbs) => {
                    verbs.spare.iter().for_each(Spare::check);
                    parts.push(Box::new(verbs.connection));
                    parts.push(Box::new(verbs.window));
                    parts.push(Box::new(verbs.spare));
                }
            }
        }
        parts
    }
}

/// The connection may be from before a restart.
pub(super) fn allow_stale(outcome: Result<(), Error>) {
    assert!(
        matches!(outcome, Ok(()) | Err(Error::StaleHandle)),
        "{outcome:?}"
    );
}
