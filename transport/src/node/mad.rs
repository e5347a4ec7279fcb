//! QP0 and QP1, and the management datagrams that wait for the firmware or for the send queue.

use core::task::Poll;

use bareverbs_hal::{Fifo, Instant, OutOfTableMemory, Platform, TableMemory};
use bareverbs_mlx4::queue::{MadQp, MadQueues, Path, PostError};
use bareverbs_mlx4::{Device, Event, MAD_BYTES, MadOrigin, PKey, Pending, QKey, Qpn};
use zerocopy::{IntoBytes, transmute_ref};

use super::alarm::Alarm;
use crate::path::AddressVector;
use crate::wire::Mad;
use crate::{Config, DeviceError, subnet};

/// Subnet managers keep four requests outstanding. What does not fit is dropped, and repeated.
const JOBS: usize = 6;
const RECOVERY_PAUSE: core::time::Duration = core::time::Duration::from_millis(10);
/// Those that only SMPs may take, so that a flood on QP1 cannot cut the port off.
const SMP_JOBS: usize = 4;

/// A datagram, and the peer that it comes from or goes to.
#[derive(Clone, Copy, Default)]
pub(super) struct Packet {
    pub(super) mad: Mad,
    pub(super) av: AddressVector,
    /// The peer's queue pair, which for a client of a general service need not be QP1.
    pub(super) qpn: Qpn,
}

impl Packet {
    /// Addresses it to QP0 or QP1 at `av`.
    pub(super) fn address(&mut self, av: &AddressVector) {
        self.av = *av;
        self.qpn = match self.mad.is_smp() {
            true => Qpn::SUBNET_MANAGEMENT,
            false => Qpn::GENERAL_SERVICES,
        };
    }
}

/// To process a datagram is to hand it to the firmware, by MAD_IFC.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Action {
    Send,
    Process,
    ProcessAndReply,
    /// The answer is for this port's own subnet manager.
    ProcessLocal,
}

#[derive(Clone, Copy)]
pub(super) struct Job {
    pub(super) packet: Packet,
    pub(super) action: Action,
    pub(super) pkey_index: u8,
}

impl Job {
    fn process<P: Platform>(
        &self,
        device: &mut Device<P>,
    ) -> Result<Pending<[u8; MAD_BYTES]>, DeviceError> {
        let Packet { mad, av, qpn } = &self.packet;
        let mut origin = MadOrigin::default();
        (origin.lid, origin.qpn) = (av.remote_lid, *qpn);
        (origin.service_level, origin.path_bits) = (av.service_level, av.path_bits);
        origin.pkey_index = self.pkey_index.into();
        let origin = (self.action != Action::ProcessLocal).then_some(&origin);
        device.process_mad(av.port, transmute_ref!(mad), origin)
    }
}

/// What [`MadLayer::advance`] came to.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Advance {
    Idle,
    Stepped,
    /// The outgoing datagram is ready to be sent.
    ToWire,
    /// The outgoing datagram is the firmware's answer to this port's subnet manager.
    ToManager,
}

pub(super) struct MadLayer<P: Platform> {
    queues: Option<MadQueues<P>>,
    depth: u32,
    alarm: Alarm,
    next_recovery: Instant,
    jobs: Fifo<Job>,
    /// The firmware's answer to the first job.
    answer: Option<Pending<[u8; MAD_BYTES]>>,
    /// The datagram that is being sent. Datagrams are large, so they are written in place.
    pub(super) outgoing: Packet,
    /// If the send queue had no room for that: when to give it up.
    pub(super) held_until: Option<Instant>,
}

/// The datagrams that QP1 holds each way, so that a burst of requests is not lost.
fn depth(config: &Config) -> usize {
    config.connections.clamp(4, 256)
}

/// At most, with two ports.
fn datagram_count(config: &Config) -> usize {
    const SUBNET_DEPTH: usize = 8;
    2 * (2 * depth(config) + depth(config).max(2 * SUBNET_DEPTH))
}

// A test holds these two against what a node really takes.
pub(super) fn table_bytes(config: &Config) -> usize {
    const QUEUES: usize = 6 << 10;
    const PER_DATAGRAM: usize = 128;
    Fifo::<Job>::table_bytes(JOBS) + QUEUES + PER_DATAGRAM * datagram_count(config)
}

pub(super) fn dma_bytes(config: &Config) -> usize {
    const QUEUES: usize = 48 << 10;
    const PER_DATAGRAM: usize = 512;
    QUEUES + PER_DATAGRAM * datagram_count(config)
}

impl<P: Platform> MadLayer<P> {
    pub(super) fn new(
        memory: &mut dyn TableMemory,
        config: &Config,
    ) -> Result<Self, OutOfTableMemory> {
        Ok(Self {
            queues: None,
            depth: depth(config) as u32,
            alarm: Alarm::default(),
            next_recovery: Instant::ZERO,
            jobs: Fifo::new(memory, JOBS)?,
            answer: None,
            outgoing: Packet::default(),
            held_until: None,
        })
    }

    pub(super) fn open(&mut self, device: &mut Device<P>) -> Result<Pending<()>, DeviceError> {
        let (opened, mut queues) = device.open_management(self.depth)?.into_parts()?;
        queues.arm();
        (self.queues, self.alarm) = (Some(queues), Alarm::default());
        Ok(opened)
    }

    pub(super) fn close(&mut self) {
        (self.queues, self.answer, self.held_until) = (None, None, None);
        while self.jobs.discard() {}
    }

    /// Whether all that was sent has left the card.
    pub(super) fn is_quiet(&mut self) -> bool {
        self.held_until.is_none()
            && self
                .queues
                .as_mut()
                .is_none_or(|queues| queues.sending() == 0)
    }

    /// Whether `event` is about these queues, and so nothing to the program.
    pub(super) fn claims(&mut self, event: &Event) -> bool {
        let number = self.queues.as_ref().map(MadQueues::number);
        let is_ours = matches!(*event, Event::Completion(set) if Some(set) == number);
        is_ours.then(|| self.alarm.note_event()).is_some()
    }

    pub(super) fn arm(&mut self) {
        if let Some(queues) = self.queues.as_mut().filter(|_| self.alarm.may_arm()) {
            queues.arm();
        }
    }

    /// Whether it waits for room in a send queue, or has a queue pair to put back to work.
    pub(super) fn is_held_up(&self) -> bool {
        self.held_until.is_some() || self.queues.as_ref().is_some_and(MadQueues::needs_recovery)
    }

    #[inline]
    pub(super) fn has_entry(&self) -> bool {
        self.queues.as_ref().is_some_and(MadQueues::has_entry)
    }

    /// The queues, unless nothing has happened on them.
    #[inline]
    pub(super) fn stirred(&mut self) -> Option<&mut MadQueues<P>> {
        let queues = self.queues.as_mut().filter(|queues| !queues.is_idle())?;
        self.alarm.note_completion();
        Some(queues)
    }

    /// An attempt that finds no memory frees what it had taken, which counts as the device's
    /// progress. So the next one waits, or the two would chase each other for ever.
    pub(super) fn recover(&mut self, device: &mut Device<P>, now: Instant) {
        let queues = self.queues.as_mut().filter(|_| now >= self.next_recovery);
        match queues.map(|queues| queues.recover(device)) {
            None | Some(Ok(()) | Err(DeviceError::Busy)) => {}
            Some(Err(_)) => self.next_recovery = now + RECOVERY_PAUSE,
        }
    }

    pub(super) fn enqueue(&mut self, job: &Job) {
        let Packet { mad, av, .. } = &job.packet;
        let reserved = if mad.is_smp() { 0 } else { SMP_JOBS };
        if self.jobs.room() > reserved {
            self.jobs.push(*job);
        } else {
            log!(
                debug,
                "dropped {} from {}: too many wait",
                mad.summary(),
                av.peer()
            );
        }
    }

    /// Whether a datagram waits for the firmware or for the send queue.
    pub(super) fn has_unsent(&self) -> bool {
        self.held_until.is_some() || !self.jobs.is_empty()
    }

    /// Takes the first job a step further.
    pub(super) fn advance(&mut self, device: &mut Device<P>) -> Advance {
        let Some(job) = self.jobs.front_mut() else {
            return Advance::Idle;
        };
        let outcome = match &mut self.answer {
            _ if job.action == Action::Send => Ok(()),
            Some(pending) => match &device.check(pending) {
                Poll::Pending => return Advance::Idle,
                Poll::Ready(Err(error)) => Err(*error),
                Poll::Ready(Ok(reply)) => {
                    job.packet.mad.as_mut_bytes().copy_from_slice(reply);
                    subnet::finish_relay(&mut job.packet.mad);
                    Ok(())
                }
            },
            None => match job.process(device) {
                Ok(pending) => {
                    self.answer = Some(pending);
                    return Advance::Stepped;
                }
                Err(DeviceError::Busy) => return Advance::Idle,
                Err(error) => Err(error),
            },
        };
        let action = job.action;
        (self.answer, self.outgoing) = (None, job.packet);
        self.jobs.discard();
        match (outcome, action) {
            (Ok(()), Action::Send | Action::ProcessAndReply) => Advance::ToWire,
            (Ok(()), Action::ProcessLocal) => Advance::ToManager,
            (Ok(()), Action::Process) => Advance::Stepped,
            (Err(error), _) => {
                log!(debug, "dropped {}: {}", self.outgoing.mad.summary(), error);
                Advance::Stepped
            }
        }
    }

    /// Posts the outgoing datagram. None if the queues are closed.
    pub(super) fn send(&mut self, path: &Path, pkey: PKey) -> Option<Result<(), PostError>> {
        let Packet { mad, qpn, .. } = &self.outgoing;
        let (qp, qkey) = match mad.is_smp() {
            true => (MadQp::Subnet, QKey::new(0)),
            false => (MadQp::General, QKey::GENERAL_SERVICES),
        };
        let queues = self.queues.as_mut()?;
        Some(queues.send(qp, path, *qpn, qkey, pkey, transmute_ref!(mad)))
    }
}
