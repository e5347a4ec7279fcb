//! QP0 and QP1: management datagrams in and out, by copy.

mod header;
mod wqe;

use core::fmt;

use bareverbs_hal::{Platform, Table};

use self::header::{Headers, MANAGEMENT_LANE, TransportHeaders};
use super::{GRH_LEN, Path, PostError, Qp, QueueSet, Sender, Verb, Wake};
use crate::memory::Buffer;
use crate::verbs::options::Service;
use crate::{CqNumber, MAD_BYTES, PKey, PortNumber, Psn, QKey, Qpn};

pub(crate) const MOST_QUEUES: usize = 2 * PortNumber::ALL.len();

/// One of a port's two management queue pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum MadQp {
    /// QP0, for subnet management. InfiniBand ports only.
    Subnet,
    /// QP1, for everything else.
    General,
}

impl MadQp {
    /// Its number on the wire.
    #[must_use]
    pub const fn number(self) -> Qpn {
        match self {
            Self::Subnet => Qpn::SUBNET_MANAGEMENT,
            Self::General => Qpn::GENERAL_SERVICES,
        }
    }
}

/// A management datagram that has arrived.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ReceivedMad {
    /// The datagram. A short one is padded with zeros, and a long one never arrives.
    pub bytes: [u8; MAD_BYTES],
    /// The port that it came in by.
    pub port: PortNumber,
    /// The queue pair that it was for.
    pub qp: MadQp,
    /// Where it came from.
    pub sender: Sender,
    /// Its global route header; see [`GRH_LEN`].
    pub grh: Option<[u8; GRH_LEN]>,
}

pub(crate) struct Queue {
    pub(crate) qp: Qp,
    pub(crate) port: PortNumber,
    pub(crate) service: Service,
}

/// The management queue pairs of every port of a card, with buffers of their own.
pub struct MadQueues<P: Platform> {
    pub(crate) set: QueueSet<P>,
    /// A queue pair's tag is its index here.
    pub(crate) queues: heapless::Vec<Queue, MOST_QUEUES, u8>,
    /// A stack of the send buffers that are not with the card.
    pub(crate) idle: Table<Option<Buffer>>,
    pub(crate) idle_count: usize,
    pub(crate) psn: Psn,
    /// Each port's virtual lane for each service level, which the card does not fill in.
    pub(crate) lanes: [[u8; 16]; 2],
    pub(crate) depth: u32,
    pub(crate) needs_recovery: bool,
}

/// Only a failed queue pair refuses, and `recover` gives that new buffers.
pub(crate) fn repost<P: Platform>(set: &mut QueueSet<P>, qp: Qp, buffer: Buffer) {
    drop(set.receive(qp, 0, buffer));
}

impl<P: Platform> MadQueues<P> {
    /// Sends a copy of `mad` along `path`, from one of its port's queue pairs to queue pair `to`.
    ///
    /// Room for sends is won back by [`receive`](Self::receive), so after
    /// [`Full`](PostError::Full) call that and try again.
    pub fn send(
        &mut self,
        from: MadQp,
        path: &Path,
        to: Qpn,
        qkey: QKey,
        pkey: PKey,
        mad: &[u8; MAD_BYTES],
    ) -> Result<(), PostError> {
        let service = match from {
            MadQp::Subnet => Service::SubnetManagement,
            #[cfg(feature = "roce")]
            _ if path
                .ethernet
                .is_some_and(|ethernet| ethernet.version == crate::RoceVersion::V2) =>
            {
                Service::GeneralServicesV2
            }
            MadQp::General => Service::GeneralServices,
        };
        let queue = self
            .queues
            .iter()
            .find(|queue| (queue.port, queue.service) == (path.port, service));
        let qp = queue.ok_or(PostError::Unsupported(Verb::Management))?.qp;
        let lane = match (
            from,
            self.lanes[path.port.index()][usize::from(path.level())] % 16,
        ) {
            (MadQp::Subnet, _) => MANAGEMENT_LANE,
            (_, MANAGEMENT_LANE) => return Err(PostError::ServiceLevelClosed(path.level())),
            (_, lane) => lane,
        };
        self.idle_count = self.idle_count.checked_sub(1).ok_or(PostError::Full)?;
        let mut buffer = self.idle[self.idle_count].take().ok_or(PostError::Full)?;
        buffer.set_len_clamped(MAD_BYTES);
        buffer.copy_from_slice(mad);

        let headers = Headers::new(
            path,
            lane,
            &TransportHeaders::new(from.number(), to, qkey, pkey, self.psn),
        );
        self.psn = Psn::new(self.psn.get() + 1);
        self.set
            .post_general(qp, wqe::request(from, path, headers, buffer))
            .map_err(|refused| {
                self.shelve(refused.value);
                refused.error
            })
    }

    /// How many datagrams the card has not finished sending, as of the last
    /// [`receive`](Self::receive).
    #[must_use]
    pub fn sending(&self) -> usize {
        self.idle.len() - self.idle_count
    }

    pub(crate) fn shelve(&mut self, buffer: Buffer) {
        if let Some(place) = self.idle.get_mut(self.idle_count) {
            *place = Some(buffer);
            self.idle_count += 1;
        }
    }

    /// The next datagram that has arrived on any port.
    pub fn receive(&mut self) -> Option<ReceivedMad> {
        while !self.is_idle() {
            let completion = self.set.poll()?;
            let (status, sender, is_receive) = (
                completion.status(),
                completion.sender(),
                completion.is_receive(),
            );
            let &Queue { qp, port, service } = self.queues.get(completion.tag() as usize)?;
            self.needs_recovery |= status.is_err();
            let Some(buffer) = completion.into_buffer() else {
                continue;
            };
            if !is_receive {
                self.shelve(buffer);
                continue;
            }
            let parts = buffer.split_first_chunk();
            let parts = parts.filter(|(_, body)| body.len() <= MAD_BYTES);
            let mad = parts.map(|(grh, body)| {
                let mut bytes = [0; MAD_BYTES];
                bytes[..body.len()].copy_from_slice(body);
                let qp = if service == Service::SubnetManagement {
                    MadQp::Subnet
                } else {
                    MadQp::General
                };
                let on_ethernet = cfg!(feature = "roce")
                    && !self.queues.iter().any(|queue| {
                        (queue.port, queue.service) == (port, Service::SubnetManagement)
                    });
                ReceivedMad {
                    bytes,
                    port,
                    qp,
                    sender,
                    grh: (sender.is_global() || on_ethernet).then_some(*grh),
                }
            });
            repost(&mut self.set, qp, buffer);
            if mad.is_some() {
                return mad;
            }
        }
        None
    }

    /// Whether [`receive`](Self::receive) has nothing to do.
    #[inline]
    #[must_use]
    pub fn is_idle(&self) -> bool {
        self.set.is_idle()
    }

    /// Whether the card has left [`receive`](Self::receive) something to do.
    #[inline]
    #[must_use]
    pub fn has_entry(&self) -> bool {
        self.set.cq.ring.peek(&self.set.cq.bus).is_some()
    }

    /// Whether [`recover`](Self::recover) has a queue pair to put back to work.
    #[must_use]
    pub fn needs_recovery(&self) -> bool {
        self.needs_recovery
    }

    /// Asks for an [`Event::Completion`](crate::Event::Completion) when there is something for
    /// [`receive`](Self::receive) to do.
    pub fn arm(&mut self) {
        self.set.arm(Wake::Any);
    }

    /// The number by which that event names these queues.
    #[must_use]
    pub fn number(&self) -> CqNumber {
        self.set.number()
    }
}

impl<P: Platform> fmt::Debug for MadQueues<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MadQueues")
            .field("set", &self.set)
            .finish_non_exhaustive()
    }
}
