//! QP0 and QP1: management datagrams in and out, by copy.

mod header;
mod wqe;

use core::fmt;

use bareverbs_hal::{Bus, Platform, Table};

use self::header::{Headers, MANAGEMENT_LANE, TransportHeaders};
pub(super) use self::wqe::OVERHEAD;
use super::control::commands_to_start;
use super::options::Service;
use super::ring::wqe::CHUNK;
use super::{
    GRH_LEN, Path, PostError, Qp, QpOptions, QpState, QueueSet, Sender, SetOptions, Verb, Wake,
};
use crate::memory::{Buffer, Chunks};
use crate::{
    CqNumber, Device, Error, LinkLayer, MAD_BYTES, PKey, Pending, PortNumber, Provisional, Psn,
    QKey, Qpn,
};

/// A subnet manager keeps few packets in flight to one port.
const SUBNET_DEPTH: u32 = 7;
const MOST_QUEUES: usize = 2 * PortNumber::ALL.len();

/// One of a port's two management queue pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[doc(hidden)]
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
#[doc(hidden)]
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

struct Queue {
    qp: Qp,
    port: PortNumber,
    service: Service,
}

/// The management queue pairs of every port of a card, with buffers of their own.
#[doc(hidden)]
pub struct MadQueues<P: Platform> {
    set: QueueSet<P>,
    /// A queue pair's tag is its index here.
    queues: heapless::Vec<Queue, MOST_QUEUES, u8>,
    /// A stack of the send buffers that are not with the card.
    idle: Table<Option<Buffer>>,
    idle_count: usize,
    psn: Psn,
    /// Each port's virtual lane for each service level, which the card does not fill in.
    lanes: [[u8; 16]; 2],
    depth: u32,
    needs_recovery: bool,
}

impl<P: Platform> Provisional for MadQueues<P> {}

/// Posts receives on a queue pair that has just been started, and so has room for them.
fn stock<P: Platform>(set: &mut QueueSet<P>, qp: Qp, buffers: &mut Chunks, count: u32) {
    for buffer in buffers.take(count as usize) {
        repost(set, qp, buffer);
    }
}

/// Only a failed queue pair refuses, and `recover` gives that new buffers.
fn repost<P: Platform>(set: &mut QueueSet<P>, qp: Qp, buffer: Buffer) {
    drop(set.receive(qp, 0, buffer));
}

impl<P: Platform> Device<P> {
    fn mad_buffers(&mut self, count: u32) -> Result<Chunks, Error> {
        let size =
            (GRH_LEN + MAD_BYTES).next_multiple_of(self.platform.bus().sync_unit().max(CHUNK));
        Ok(self
            .allocate(count as usize * size)?
            .into_chunks(size)
            .map_err(|refused| refused.error)?)
    }

    /// Takes QP0 and QP1 of every port into use. QP1 can hold `depth` datagrams each way.
    ///
    /// Do this before [opening](Self::open_port) an InfiniBand port, which cannot answer its subnet
    /// manager without.
    #[doc(hidden)]
    pub fn open_management(&mut self, depth: u32) -> Result<Pending<MadQueues<P>>, Error> {
        self.ensure_running()?;
        let mut plan = heapless::Vec::<_, MOST_QUEUES, u8>::new();
        let (mut sends, mut receives) = (0u32, 0u32);
        for port in self.capabilities().ports() {
            let mut add = |service, send_depth, receive_depth| {
                _ = plan.push((port, service, send_depth, receive_depth));
                sends = sends.saturating_add(send_depth);
                receives = receives.saturating_add(receive_depth);
            };
            match self.ports[port.index()].status.link_layer {
                LinkLayer::InfiniBand => add(Service::SubnetManagement, SUBNET_DEPTH, SUBNET_DEPTH),
                #[cfg(feature = "roce")]
                _ if self.capabilities().has(crate::Feature::RoceV2) => {
                    add(Service::GeneralServicesV2, depth.max(1), 0)
                }
                _ => {}
            }
            add(Service::GeneralServices, depth.max(1), depth.max(1));
        }
        Error::check_limit(
            "management datagrams in a queue",
            depth,
            self.capabilities().max_queue_entries,
        )?;
        self.reserve_commands(1 + plan.len() * commands_to_start(Service::GeneralServices))?;

        let pd = self.create_pd()?;
        let mut buffers = self.mad_buffers(sends + receives)?;
        let idle = Table::from_fn(self.table_memory(), sends as usize, |_| buffers.next())?;
        let options = SetOptions::new()
            .qps(plan.len() as u32)
            .requests(sends + receives + plan.len() as u32);
        let (mut pending, mut set) = self.create_queue_set(&options)?.into_parts()?;
        let mut queues = heapless::Vec::new();
        for (tag, &(port, service, sends, receives)) in (0..).zip(&plan) {
            let qkey = if service == Service::SubnetManagement {
                QKey::new(0)
            } else {
                QKey::GENERAL_SERVICES
            };
            let options = QpOptions::new(service, port, qkey)
                .send_depth(sends)
                .receive_depth(receives)
                .tag(tag);
            let (next, qp) = self.create_qp(&mut set, &pd, &options)?.into_parts()?;
            self.tables
                .commands
                .merge(core::mem::replace(&mut pending, next));
            _ = queues.push(Queue { qp, port, service });
            stock(&mut set, qp, &mut buffers, receives);
        }
        Ok(pending.with(MadQueues {
            set,
            queues,
            idle_count: idle.len(),
            idle,
            psn: Psn::new(0),
            lanes: [[0; 16]; 2],
            depth,
            needs_recovery: false,
        }))
    }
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
            .post(qp, wqe::request(from, path, headers, buffer))
            .map_err(|refused| {
                self.shelve(refused.value.0);
                refused.error
            })
    }

    /// How many datagrams the card has not finished sending, as of the last
    /// [`receive`](Self::receive).
    #[must_use]
    pub fn sending(&self) -> usize {
        self.idle.len() - self.idle_count
    }

    fn shelve(&mut self, buffer: Buffer) {
        if let Some(place) = self.idle.get_mut(self.idle_count) {
            *place = Some(buffer);
            self.idle_count += 1;
        }
    }

    /// The next datagram that has arrived on any port.
    pub fn receive(&mut self) -> Option<ReceivedMad> {
        loop {
            let completion = self.set.poll_slowly()?;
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
    }

    /// Follows the ports' virtual lanes, and puts a queue pair back to work after the card has
    /// failed a request on it. Call it after [`receive`](Self::receive); it is quick while all is
    /// well.
    pub fn recover(&mut self, device: &mut Device<P>) -> Result<(), Error> {
        for (lanes, port) in self.lanes.iter_mut().zip(&device.ports) {
            *lanes = port.status.virtual_lanes;
        }
        if !self.needs_recovery {
            return Ok(());
        }
        if self.set.signals.fault.get().is_some() {
            return self.replace(device);
        }
        let mut all_well = true;
        for &Queue { qp, .. } in &self.queues {
            let record = device.record(qp)?;
            let (state, receives) = (record.state(), record.plan.receive_depth);
            all_well &= state == QpState::ReadyToSend;
            // Their outcome shows in the state at the next call.
            match state {
                QpState::SendError => drop(device.resume_qp(qp)?),
                QpState::Reset if self.set.is_drained(qp) => {
                    let mut buffers = device.mad_buffers(receives)?;
                    drop(device.restart_qp(&mut self.set, qp)?);
                    stock(&mut self.set, qp, &mut buffers, receives);
                }
                QpState::ReadyToSend | QpState::Reset => {}
                _ => drop(device.reset_qp(qp)?),
            }
        }
        self.needs_recovery = !all_well;
        Ok(())
    }

    /// Makes new queues in place of a broken set's, once those have given up their numbers.
    fn replace(&mut self, device: &mut Device<P>) -> Result<(), Error> {
        for &Queue { qp, .. } in &self.queues {
            if device.record(qp).is_ok() {
                drop(device.destroy_qp(qp)?);
            }
        }
        if !self.queues.iter().any(|queue| device.remembers(queue.qp)) {
            (_, *self) = device.open_management(self.depth)?.into_parts()?;
            // The old set may have been armed.
            self.arm();
        }
        Ok(())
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
