//! What a channel learns from its node as the connection comes up and ends, wherever the channel is by then.

use core::mem;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU8};

use bareverbs_hal::{Platform, Shared};
use bareverbs_mlx4::queue::SetWaker;

use super::Node;
use crate::{Closed, ConnectionId, Error};

/// How much of the peer's private data is kept.
const GREETING_LEN: usize = 12;
/// The endings that fit an atomic byte. The others come before the connection is up, or with an
/// error of the queue's own.
const ENDINGS: [Closed; 9] = [
    Closed::Here,
    Closed::Undelivered,
    Closed::PeerDead,
    Closed::ByPeer,
    Closed::PeerRestarted,
    Closed::Broken,
    Closed::AccessViolation,
    Closed::InvalidRequest,
    Closed::QueueFault,
];

pub(crate) struct Handshake {
    channel: SetWaker,
    greeting: [AtomicU8; GREETING_LEN],
    serves_reads: AtomicBool,
    is_complete: AtomicBool,
    /// Zero until the connection ends; then one more than the reason's place in [`ENDINGS`].
    ending: AtomicU8,
}

impl Handshake {
    pub(super) fn complete(&self) {
        self.is_complete.store(true, Release);
        self.channel.wake();
    }

    pub(super) fn end(&self, reason: Closed) {
        // None of them has fields, and comparing those of the others would link 2 KiB.
        let differs = |known: &&Closed| mem::discriminant(*known) != mem::discriminant(&reason);
        let place = ENDINGS.iter().take_while(differs).count();
        self.ending.store(place as u8 + 1, Relaxed);
        self.channel.wake();
    }

    #[inline]
    pub(crate) fn has_ended(&self) -> bool {
        self.ending.load(Relaxed) != 0
    }

    /// Why the connection has ended, if it has and that is one of the [`ENDINGS`].
    #[inline]
    pub(crate) fn ending(&self) -> Option<Closed> {
        let place = self.ending.load(Relaxed).checked_sub(1)?;
        ENDINGS.get(usize::from(place)).copied()
    }

    /// Once the connection is up: the start of the peer's private data.
    pub(crate) fn greeting(&self) -> Option<[u8; GREETING_LEN]> {
        let is_complete = self.is_complete.load(Acquire);
        is_complete.then(|| self.greeting.each_ref().map(|byte| byte.load(Relaxed)))
    }

    /// Once the connection is up: whether the peer has agreed to any outstanding read of its own.
    pub(crate) fn serves_reads(&self) -> bool {
        self.serves_reads.load(Relaxed)
    }
}

impl<P: Platform> Node<P> {
    pub(crate) fn share_handshake(
        &mut self,
        id: ConnectionId,
        channel: SetWaker,
    ) -> Result<Shared<Handshake>, Error> {
        let handshake = Shared::new(self.device.table_memory(), || Handshake {
            channel,
            greeting: Default::default(),
            serves_reads: AtomicBool::new(false),
            is_complete: AtomicBool::new(false),
            ending: AtomicU8::new(0),
        })?;
        self.slots.get_mut(id)?.handshake = Some(handshake.clone());
        Ok(handshake)
    }

    /// Notes what the two ends have agreed on, before the queue pair is connected.
    pub(super) fn note_handshake(&self, id: ConnectionId, responder_depth: u8) {
        if let Ok(slot) = self.slots.get(id)
            && let (Some(handshake), Some(cm_id)) = (&slot.handshake, slot.cm_id)
        {
            let private_data = self.cm.opening_data(cm_id);
            for (kept, &byte) in handshake.greeting.iter().zip(private_data) {
                kept.store(byte, Relaxed);
            }
            handshake.serves_reads.store(responder_depth != 0, Relaxed);
        }
    }
}
