//! Starting, shutting down, failing and starting again.

use core::task::Poll;
use core::time::Duration;

use bareverbs_hal::{Instant, Platform};
use bareverbs_mlx4::{LinkLayer, Pending, PortCapabilities, PortNumber, State as CardState};

use super::Node;
use crate::{Closed, ConnectionState, DeviceError, Error, NodeState};

/// How long a shutdown waits for its last messages to leave the card.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a node that restarts by itself leaves a failed card alone.
const RESTART_PAUSE: Duration = Duration::from_secs(1);

/// Whether and when a failed card is started again.
pub(super) struct Recovery {
    is_automatic: bool,
    /// The program has asked for a shutdown, and not for a restart since.
    is_suspended: bool,
    /// Set from a failure until the node runs again.
    cause: Option<DeviceError>,
    due: Instant,
    /// The device's count as the node left it. A restart by anybody else has cost the node its queues.
    restarts: u32,
}

impl Recovery {
    pub(super) fn new(is_automatic: bool) -> Self {
        Self {
            is_automatic,
            is_suspended: false,
            cause: None,
            due: Instant::NEVER,
            restarts: 0,
        }
    }
}

pub(super) enum Phase {
    Starting,
    /// First the management queues, then each port's capabilities and its link in turn.
    Opening {
        next_step: usize,
        pending: Pending<()>,
    },
    Running,
    /// The connections below `closed` are over.
    Disconnecting {
        closed: usize,
        deadline: Instant,
    },
    /// The rest is up to the device. The node may have stopped it for an error of its own.
    Stopping(Option<DeviceError>),
}

impl<P: Platform> Node<P> {
    /// Where the node stands.
    pub fn state(&self) -> NodeState {
        if let Some(cause) = self.recovery.cause {
            return NodeState::Recovering(cause);
        }
        match (&self.phase, self.device.state()) {
            (Phase::Stopping(Some(error)), CardState::Stopped) => NodeState::Failed(*error),
            (_, CardState::Failed(fault)) => NodeState::Failed(fault),
            (_, CardState::Stopped) => NodeState::Stopped,
            (Phase::Disconnecting { .. } | Phase::Stopping(_), _) | (_, CardState::Stopping) => {
                NodeState::Stopping
            }
            (Phase::Running, _) => NodeState::Running,
            _ => NodeState::Starting,
        }
    }

    /// Starts to [disconnect](Self::disconnect) every connection, to reject every request that has
    /// no answer yet, and then to shut the card down.
    pub fn begin_shutdown(&mut self) {
        (self.recovery.is_suspended, self.recovery.cause) = (true, None);
        self.poll_again = true;
        match self.phase {
            Phase::Running => {
                log!(info, "the node is shutting down");
                self.cm.reject_unanswered(self.now());
                self.cm.begin_shutdown();
                (0..self.slots.capacity()).for_each(|index| self.close(index));
                self.phase = Phase::Disconnecting {
                    closed: 0,
                    deadline: Instant::NEVER,
                };
            }
            Phase::Disconnecting { .. } => {}
            Phase::Stopping(_) => self.device.begin_shutdown(),
            _ => self.stop(None),
        }
    }

    /// Starts a node that has failed or stopped again, from the card's reset on.
    ///
    /// Listeners and buffers stay good. Connections and exposed memory from before must be dropped.
    pub fn restart(&mut self) -> Result<(), Error> {
        self.follow_device();
        Ok(self.start_again()?)
    }

    fn start_again(&mut self) -> Result<(), DeviceError> {
        self.device.restart()?;
        log!(info, "the node is starting again");
        self.recovery.restarts = self.device.restarts();
        (self.recovery.is_suspended, self.recovery.due) = (false, Instant::NEVER);
        (self.phase, self.poll_again) = (Phase::Starting, true);
        for index in 0..self.slots.capacity() {
            let cm_id = self.slots.orphan(index);
            self.release_protocols(index, cm_id);
        }
        Ok(())
    }

    pub(super) fn ensure_running(&self) -> Result<(), DeviceError> {
        self.device.ensure_running()?;
        match self.phase {
            Phase::Running => Ok(()),
            _ => Err(DeviceError::NotRunning),
        }
    }

    pub(super) fn follow_device(&mut self) -> Instant {
        let outcome = match (&self.phase, self.device.state()) {
            (Phase::Stopping(_), CardState::Stopped | CardState::Failed(_))
                if self.recovery.cause.is_some() =>
            {
                self.recovery.due = self.recovery.due.min(self.now + RESTART_PAUSE);
                if self.now < self.recovery.due {
                    return self.recovery.due;
                }
                self.start_again()
            }
            _ if self.recovery.restarts != self.device.restarts() => {
                self.recovery.restarts = self.device.restarts();
                Err(DeviceError::Stale)
            }
            (Phase::Stopping(_), _) | (Phase::Starting, CardState::Starting) => Ok(()),
            (Phase::Running, CardState::Running) => Ok(()),
            (&Phase::Disconnecting { closed, deadline }, CardState::Running) => {
                return self.await_disconnections(closed, deadline);
            }
            (_, CardState::Running) => self.bring_up(),
            _ => {
                self.stop(self.device.fault());
                Ok(())
            }
        };
        match outcome {
            Ok(()) | Err(DeviceError::Busy) => {}
            Err(error) => self.stop(Some(error)),
        }
        Instant::NEVER
    }

    fn bring_up(&mut self) -> Result<(), DeviceError> {
        self.phase = match &mut self.phase {
            Phase::Opening { next_step, pending } => {
                match (*next_step, self.device.check(pending)?) {
                    (_, Poll::Pending) => return Ok(()),
                    (step, Poll::Ready(())) => {
                        // In case the next step has to wait for room.
                        *pending = Pending::ready(());
                        self.open_ports(step)?
                    }
                }
            }
            _ => {
                let card = self.device.capabilities();
                #[cfg(feature = "roce")]
                self.network.check_card(card)?;
                self.cm.set_card(card.node_guid, card.ack_delay);
                Phase::Opening {
                    next_step: 0,
                    pending: self.mads.open(&mut self.device)?,
                }
            }
        };
        self.poll_again = true;
        Ok(())
    }

    fn open_ports(&mut self, step: usize) -> Result<Phase, DeviceError> {
        let Some(port) = self.device.capabilities().ports().nth(step / 2) else {
            log!(info, "the node is running");
            self.recovery.cause = None;
            return Ok(Phase::Running);
        };
        let pending = match (step % 2, self.device.port(port)?.link_layer) {
            (0, LinkLayer::InfiniBand) => self.device.set_port_capabilities(
                port,
                PortCapabilities::CONNECTION_MANAGER,
                true,
            )?,
            (0, LinkLayer::Ethernet) => Pending::ready(()),
            _ => self.device.open_port(port)?,
        };
        Ok(Phase::Opening {
            next_step: step + 1,
            pending,
        })
    }

    /// Each thing that this waits for has a time limit of its own.
    fn await_disconnections(&mut self, mut closed: usize, mut deadline: Instant) -> Instant {
        while closed < self.slots.capacity()
            && self
                .slots
                .at(closed)
                .is_none_or(|slot| matches!(slot.state, ConnectionState::Closed(_)))
        {
            closed += 1;
        }
        if closed == self.slots.capacity() {
            let is_rejecting = self.cm.reject_unanswered(self.now);
            if !self.cm.is_disconnecting() {
                deadline = deadline.min(self.now + DRAIN_TIMEOUT);
                let said = !is_rejecting && !self.cm.has_unsent() && self.mads.is_quiet();
                if said || self.now >= deadline {
                    self.stop(None);
                    self.poll_again = true;
                    return deadline;
                }
            }
        } else if self.is_starved_of_commands() {
            deadline = deadline.min(self.now + DRAIN_TIMEOUT);
            if self.now >= deadline {
                log!(
                    warn,
                    "stopping without a word to the peers: unchecked operations fill the command queue"
                );
                self.stop(None);
                self.poll_again = true;
                return deadline;
            }
        } else {
            deadline = Instant::NEVER;
        }
        self.phase = Phase::Disconnecting { closed, deadline };
        deadline
    }

    /// Whether all that is left of closing takes commands, for which no poll will make room.
    fn is_starved_of_commands(&mut self) -> bool {
        matches!(
            self.commands.reserve_step(&mut self.device),
            Err(DeviceError::Busy)
        ) && !self.device.has_commands()
            && !(0..self.slots.capacity())
                .any(|index| self.slots.at(index).is_some_and(|slot| slot.lingers()))
    }

    /// Whether the program has asked for a shutdown, and not for a restart since.
    pub(super) fn is_shutting_down(&self) -> bool {
        self.recovery.is_suspended
    }

    fn stop(&mut self, error: Option<DeviceError>) {
        if let Some(error) = error {
            log!(warn, "the node has failed: {}", error);
        }
        self.phase = Phase::Stopping(error);
        let recovery = &mut self.recovery;
        recovery.cause = error.filter(|_| recovery.is_automatic && !recovery.is_suspended);
        recovery.due = Instant::NEVER;
        for index in 0..self.slots.capacity() {
            (self.slots).fail(index, error.map_or(Closed::Here, Closed::Device));
            self.slots.due.add(index);
        }
        self.mads.close();
        #[cfg(feature = "ip")]
        self.network.close();
        self.device.begin_shutdown();
        PortNumber::ALL
            .into_iter()
            .for_each(|port| self.refresh_port(port));
    }
}
