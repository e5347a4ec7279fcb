//! The firmware commands that connections are waiting for.

use core::task::Poll;

use bareverbs_hal::{Fifo, OutOfTableMemory, Platform, TableMemory};
use bareverbs_mlx4::{Device, Pending};

use super::connect::OPENING_COMMANDS;
use crate::{ConnectionId, DeviceError};

/// Places in the device's queue that connections leave to management and to the program.
const SPARE_COMMANDS: usize = 4;
/// The most that a step takes: INIT2RTR and RTR2RTS.
const STEP_COMMANDS: usize = 2;

/// Operations of connections that may be with the firmware at once.
fn capacity(connections: usize) -> usize {
    (4 * connections).clamp(4, 32)
}

/// In the order that firmware finishes them.
pub(super) struct QpCommands(Fifo<(ConnectionId, Pending<()>)>);

impl QpCommands {
    pub(super) fn new(
        memory: &mut dyn TableMemory,
        connections: usize,
    ) -> Result<Self, OutOfTableMemory> {
        Fifo::new(memory, capacity(connections)).map(Self)
    }

    pub(super) fn table_bytes(connections: usize) -> usize {
        Fifo::<(ConnectionId, Pending<()>)>::table_bytes(capacity(connections))
    }

    /// Is busy unless there is room for `count` more, here and in the device.
    #[inline]
    pub(super) fn reserve<P: Platform>(
        &self,
        device: &mut Device<P>,
        count: usize,
    ) -> Result<(), DeviceError> {
        if self.0.room() < count {
            return Err(DeviceError::Busy);
        }
        device.reserve_commands(count + SPARE_COMMANDS)
    }

    /// Like [`reserve`](Self::reserve), for a connection's next step. If only results that the
    /// program has not checked take the room, waiting makes none, and this takes the spare places.
    #[inline]
    pub(super) fn reserve_step<P: Platform>(
        &self,
        device: &mut Device<P>,
    ) -> Result<(), DeviceError> {
        match self.reserve(device, STEP_COMMANDS) {
            Err(DeviceError::Busy) if self.0.is_empty() && !device.has_commands() => {
                device.reserve_commands(STEP_COMMANDS)
            }
            reserved => reserved,
        }
    }

    /// Whether results that the program has not checked may keep the node from queueing commands.
    pub(super) fn are_crowded_out<P: Platform>(&self, device: &mut Device<P>) -> bool {
        !device.has_commands() && self.reserve(device, OPENING_COMMANDS).is_err()
    }

    #[inline]
    pub(super) fn push(&mut self, id: ConnectionId, pending: Pending<()>) {
        self.0.push((id, pending));
    }

    /// The oldest one, if it has finished.
    #[inline]
    pub(super) fn next_finished<P: Platform>(
        &mut self,
        device: &mut Device<P>,
    ) -> Option<(ConnectionId, Result<(), DeviceError>)> {
        let (id, pending) = self.0.front_mut()?;
        let (id, Poll::Ready(outcome)) = (*id, device.check(pending)) else {
            return None;
        };
        self.0.discard();
        Some((id, outcome))
    }
}
