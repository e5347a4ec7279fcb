//! Management datagrams: between QP0 and QP1, the firmware and the protocols.

use core::task::Poll;
use core::time::Duration;

use bareverbs_hal::{Instant, OutOfTableMemory, Platform, TableMemory};
use bareverbs_mlx4::queue::{MadQp, MadQueues, Path, PostError, ReceivedMad};
use bareverbs_mlx4::{Device, Event, MAD_BYTES, MadOrigin, Pending, PortState, QKey, Qpn};
use zerocopy::{IntoBytes, transmute, transmute_ref};

use super::{BUDGET, Node};
use crate::cm::Arrival;
use crate::fifo::Fifo;
use crate::route::Route;
use crate::subnet::{self, Disposition};
use crate::wire::Mad;
use crate::{Config, DeviceError};

/// Subnet managers keep four requests outstanding. What does not fit is dropped, and repeated.
const ERRANDS: usize = 6;
/// Those that only subnet management may take, so that a flood on QP1 cannot cut the port off.
const SUBNET_ERRANDS: usize = 4;
/// A datagram waits this long for room in its queue; then it must not hold up the others.
const PATIENCE: Duration = Duration::from_millis(20);

/// A datagram, and the peer that it comes from or goes to.
#[derive(Clone, Copy, Default)]
struct Letter {
    mad: Mad,
    route: Route,
    /// The peer's queue pair, which for a client of a general service need not be QP1.
    qpn: Qpn,
}

impl Letter {
    /// Addresses it to the management queue pair at the end of `route`.
    fn address(&mut self, route: &Route) {
        self.route = *route;
        self.qpn = match self.mad.is_smp() {
            true => Qpn::SUBNET_MANAGEMENT,
            false => Qpn::GENERAL_SERVICES,
        };
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Task {
    /// Send it as it is.
    #[default]
    Send,
    /// Have the firmware answer the peer.
    Relay,
    /// Only show it to the firmware.
    Deliver,
    /// Have the firmware answer our own subnet manager.
    Local,
}

#[derive(Clone, Copy, Default)]
struct Errand {
    letter: Letter,
    task: Task,
    pkey_index: u8,
}

pub(super) struct Management<P: Platform> {
    queues: Option<MadQueues<P>>,
    depth: u32,
    armed: bool,
    errands: Fifo<Errand>,
    /// The firmware's answer to the first errand.
    answer: Option<Pending<[u8; MAD_BYTES]>>,
    /// The datagram that is being sent. Datagrams are large, so they are written in place.
    outgoing: Letter,
    /// If the send queue had no room for that: when to give it up.
    held_until: Option<Instant>,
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
    Fifo::<Errand>::table_bytes(ERRANDS) + QUEUES + PER_DATAGRAM * datagram_count(config)
}

pub(super) fn dma_bytes(config: &Config) -> usize {
    const QUEUES: usize = 48 << 10;
    const PER_DATAGRAM: usize = 512;
    QUEUES + PER_DATAGRAM * datagram_count(config)
}

impl<P: Platform> Management<P> {
    pub(super) fn new(
        memory: &mut dyn TableMemory,
        config: &Config,
    ) -> Result<Self, OutOfTableMemory> {
        Ok(Self {
            queues: None,
            depth: depth(config) as u32,
            armed: false,
            errands: Fifo::new(memory, ERRANDS)?,
            answer: None,
            outgoing: Letter::default(),
            held_until: None,
        })
    }

    pub(super) fn open(&mut self, device: &mut Device<P>) -> Result<Pending<()>, DeviceError> {
        let (opened, queues) = device.open_management(self.depth)?.into_parts()?;
        self.queues = Some(queues);
        Ok(opened)
    }

    pub(super) fn close(&mut self) {
        (self.queues, self.answer, self.held_until) = (None, None, None);
        self.armed = false;
        while self.errands.discard() {}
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
        let ours = self.queues.as_mut().is_some_and(
            |queues| matches!(event, Event::Completion(set) if *set == queues.number()),
        );
        self.armed &= !ours;
        ours
    }

    pub(super) fn arm(&mut self) {
        if let (Some(queues), false) = (&mut self.queues, self.armed) {
            queues.arm();
            self.armed = true;
        }
    }

    fn add_errand(&mut self, errand: &Errand) {
        let spared = if errand.letter.mad.is_smp() {
            0
        } else {
            SUBNET_ERRANDS
        };
        if self.errands.room() > spared {
            self.errands.push(*errand);
        }
    }
}

impl<P: Platform> Node<P> {
    pub(super) fn receive_mads(&mut self) {
        for _ in 0..BUDGET {
            let Some(queues) = self.management.queues.as_mut() else {
                return;
            };
            let Some(received) = queues.receive() else {
                // The next poll tries again.
                let _ = queues.recover(&mut self.device);
                return;
            };
            self.stirred = true;
            // Each protocol keeps only one answer, and a request may need the slot of a
            // connection whose last message is still to go.
            self.transmit_mads();
            self.dispatch(&received);
        }
    }

    fn dispatch(&mut self, received: &ReceivedMad) -> Option<()> {
        let (now, sender) = (self.now, &received.sender);
        let mut errand = Errand {
            letter: Letter {
                mad: transmute!(received.bytes),
                route: self.route_back(received.port, sender, received.grh.as_ref())?,
                qpn: sender.qpn(),
            },
            task: Task::Send,
            pkey_index: sender.pkey_index(),
        };
        let Letter { mad, route, .. } = &mut errand.letter;
        let port = &mut self.ports[route.port.index()];
        if received.qp == MadQp::General {
            route.pkey = port.partitions.key(sender.pkey_index())?;
        }
        if mad.is_smp() != (received.qp == MadQp::Subnet) {
            return None;
        }
        let status = self.device.port(route.port).ok()?;
        errand.task = match subnet::dispatch(route, mad) {
            Disposition::Connections => {
                // On Ethernet it may be for an address or VLAN that the port does not have.
                _ = self.card_path(route)?;
                #[cfg(feature = "ip")]
                let has_address = &|address| self.network.has_address(route, address);
                #[cfg(not(feature = "ip"))]
                let has_address = &|_| false;
                let mtu = status.mtu;
                self.cm
                    .receive_at(now, route, mad, &Arrival { mtu, has_address });
                return None;
            }
            Disposition::SaClient => {
                port.sa.receive(route, mad);
                self.progress.ask_again();
                return None;
            }
            Disposition::Manager => {
                #[cfg(feature = "subnet-manager")]
                if let Some(manager) = &mut port.manager {
                    manager.receive(now, route, mad);
                    return None;
                }
                subnet::decline(mad).then_some(Task::Send)?
            }
            Disposition::Firmware => {
                #[cfg(feature = "subnet-manager")]
                if let Some(manager) = &mut port.manager {
                    manager.observe(now, mad);
                }
                Task::Relay
            }
            Disposition::FirmwareNoReply => Task::Deliver,
            Disposition::TrapToManager if status.sm_lid.is_unicast() => {
                let to_manager = Route::to_lid(route.port, status.sm_lid);
                errand.letter.address(&Route {
                    service_level: status.sm_service_level,
                    ..to_manager
                });
                Task::Send
            }
            Disposition::Reply => Task::Send,
            Disposition::TrapToManager | Disposition::Drop => return None,
        };
        self.management.add_errand(&errand);
        Some(())
    }

    /// Sends what is due, and says when more will be.
    pub(super) fn transmit_mads(&mut self) -> Instant {
        // A query or a request may run out of attempts here, which the next poll must follow up.
        if self.ports.iter().any(|port| port.sa.deadline() <= self.now) {
            self.progress.ask_again();
            self.stirred = true;
        }
        self.stirred |= self.cm.deadline() <= self.now;
        for _ in 0..BUDGET {
            let limit = match self.management.held_until.take() {
                Some(limit) => limit,
                None if self.run_errand() || self.write_letter() => self.now + PATIENCE,
                None => {
                    let ports = self.ports.iter().map(|port| port.deadline());
                    return ports.fold(self.cm.deadline(), Instant::min);
                }
            };
            if matches!(self.send_letter(), Some(Err(PostError::Full))) && self.now < limit {
                self.management.held_until = Some(limit);
                return limit;
            }
            self.stirred = true;
        }
        self.now
    }

    /// Has a protocol write the outgoing datagram, and says whether one did.
    fn write_letter(&mut self) -> bool {
        for port in self.ports.iter_mut() {
            let letter = &mut self.management.outgoing;
            let Some(route) = &port.transmit(self.now, &mut letter.mad) else {
                continue;
            };
            letter.address(route);
            if !cfg!(feature = "subnet-manager") || !letter.mad.is_local() {
                return true;
            }
            let errand = Errand {
                letter: *letter,
                task: Task::Local,
                ..Errand::default()
            };
            self.management.add_errand(&errand);
            self.stirred = true;
        }
        let letter = &mut self.management.outgoing;
        let route = self.cm.transmit(self.now, &mut letter.mad);
        route.as_ref().map(|route| letter.address(route)).is_some()
    }

    /// Takes the first errand a step further, and says whether it has become the outgoing datagram.
    fn run_errand(&mut self) -> bool {
        let Management {
            errands,
            answer,
            outgoing,
            ..
        } = &mut self.management;
        let Some(errand) = errands.front_mut() else {
            return false;
        };
        let (letter, task) = (&mut errand.letter, errand.task);
        let is_answered = match answer {
            _ if task == Task::Send => true,
            Some(pending) => match &self.device.check(pending) {
                Poll::Pending => return false,
                Poll::Ready(Err(_)) => false,
                Poll::Ready(Ok(reply)) => {
                    letter.mad.as_mut_bytes().copy_from_slice(reply);
                    subnet::finish_relay(&mut letter.mad);
                    true
                }
            },
            None => {
                let mut origin = MadOrigin::default();
                (origin.lid, origin.qpn) = (letter.route.remote_lid, letter.qpn);
                origin.service_level = letter.route.service_level;
                (origin.path_bits, origin.pkey_index) =
                    (letter.route.path_bits, errand.pkey_index.into());
                let origin = (task != Task::Local).then_some(&origin);
                match self.device.process_mad(
                    letter.route.port,
                    transmute_ref!(&letter.mad),
                    origin,
                ) {
                    Ok(pending) => {
                        (*answer, self.stirred) = (Some(pending), true);
                        return false;
                    }
                    Err(DeviceError::Busy) => return false,
                    Err(_) => false,
                }
            }
        };
        (*answer, *outgoing, self.stirred) = (None, *letter, true);
        errands.discard();
        #[cfg(feature = "subnet-manager")]
        if let (true, Task::Local, Some(manager)) = (
            is_answered,
            task,
            &mut self.ports[outgoing.route.port.index()].manager,
        ) {
            manager.receive(self.now, &outgoing.route, &outgoing.mad);
        }
        is_answered && matches!(task, Task::Send | Task::Relay)
    }

    /// None if the port cannot carry it now. It is then as good as lost on the wire.
    fn send_letter(&mut self) -> Option<Result<(), PostError>> {
        let Letter { mad, route, qpn } = &self.management.outgoing;
        let (qp, qkey, path, pkey);
        match self.device.port(route.port).ok()?.state {
            PortState::Closed => return None,
            _ if mad.is_smp() => {
                (qp, qkey, pkey) = (MadQp::Subnet, QKey::new(0), route.pkey);
                path = Path::infiniband(route.port, route.remote_lid).source_bits(route.path_bits);
            }
            PortState::NoLink => return None,
            _ => {
                (qp, qkey) = (MadQp::General, QKey::GENERAL_SERVICES);
                path = self.card_path(route)?;
                pkey = self.ports[route.port.index()]
                    .partitions
                    .key(path.pkey_index)?;
            }
        }
        let queues = self.management.queues.as_mut()?;
        Some(queues.send(qp, &path, *qpn, qkey, pkey, transmute_ref!(mad)))
    }
}
