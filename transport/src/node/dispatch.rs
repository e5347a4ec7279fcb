//! Management datagrams, between the queues and the protocols that read and write them.

use core::time::Duration;

use bareverbs_hal::{Instant, Platform};
use bareverbs_mlx4::PortState;
use bareverbs_mlx4::queue::{MadQp, Path, PostError, ReceivedMad};
use zerocopy::transmute;

use super::mad::{Action, Advance, Job, Packet};
use super::{BUDGET, Node};
use crate::cm::Arrival;
use crate::path::AddressVector;
use crate::subnet::{self, Disposition};

/// A datagram waits this long for room in its queue; then it must not hold up the others.
const SEND_TIMEOUT: Duration = Duration::from_millis(20);

impl<P: Platform> Node<P> {
    pub(super) fn receive_mads(&mut self) {
        for _ in 0..BUDGET {
            let Some(queues) = self.mads.stirred() else {
                return;
            };
            let Some(received) = &queues.receive() else {
                return;
            };
            // Each protocol keeps only one answer, and a request may need the slot of a
            // connection whose last message is still to go.
            self.transmit_mads();
            self.dispatch(received);
            self.note_news();
        }
        self.has_connection_work = true;
    }

    fn dispatch(&mut self, received: &ReceivedMad) {
        let sender = &received.sender;
        let Some(av) = self.av_from_wc(received.port, sender, received.grh.as_ref()) else {
            return log!(
                debug,
                "dropped a MAD on port {}: no way back to its sender",
                received.port
            );
        };
        let mut job = Job {
            packet: Packet {
                mad: transmute!(received.bytes),
                av,
                qpn: sender.qpn(),
            },
            action: Action::Send,
            pkey_index: sender.pkey_index(),
        };
        if let Some(action) = self.deliver(received.qp, &mut job) {
            job.action = action;
            self.mads.enqueue(&job);
        }
    }

    /// Gives a datagram to its protocol, or says what else is to be done with it.
    fn deliver(&mut self, qp: MadQp, job: &mut Job) -> Option<Action> {
        let (now, Packet { mad, av, .. }) = (self.now, &mut job.packet);
        let (summary, peer) = (mad.summary(), av.peer());
        log!(trace, "received {} from {}", summary, peer);
        let dropped = |why: &str| log!(debug, "dropped {} from {}: {}", summary, peer, why);
        let port = av.port.index();
        if qp == MadQp::General {
            let Some(pkey) = self.ports[port].pkeys.key(job.pkey_index) else {
                dropped("its P_Key index is beyond the table");
                return None;
            };
            av.pkey = pkey;
        }
        if mad.is_smp() != (qp == MadQp::Subnet) {
            dropped("its class belongs on the other of QP0 and QP1");
            return None;
        }
        let status = self.device.port(av.port).ok()?;
        match subnet::dispatch(av, mad) {
            Disposition::Connections if self.card_path(av).is_none() => {
                dropped("the port lacks its address, VLAN or partition");
            }
            Disposition::Connections => {
                #[cfg(feature = "ip")]
                let has_address = &|address| self.network.has_address(av, address);
                #[cfg(not(feature = "ip"))]
                let has_address = &|_| false;
                let (mtu, memory) = (status.mtu, self.device.table_memory());
                (self.cm).receive_at(memory, now, av, mad, &Arrival { mtu, has_address });
            }
            Disposition::SaClient => {
                self.ports[port].sa.receive(av, mad);
                self.resolver.retry_all();
                self.poll_again = true;
            }
            Disposition::Manager => {
                #[cfg(feature = "subnet-manager")]
                if let Some(manager) = &mut self.ports[port].manager {
                    manager.receive(now, av, mad);
                    return None;
                }
                if subnet::decline(mad) {
                    return Some(Action::Send);
                }
                dropped("no subnet manager runs here");
            }
            Disposition::Firmware => {
                #[cfg(feature = "subnet-manager")]
                if let Some(manager) = &mut self.ports[port].manager {
                    manager.observe(now, mad);
                }
                return Some(Action::ProcessAndReply);
            }
            Disposition::FirmwareNoReply => return Some(Action::Process),
            Disposition::TrapToManager if status.sm_lid.is_unicast() => {
                let to_manager = AddressVector {
                    service_level: status.sm_service_level,
                    ..AddressVector::to_lid(av.port, status.sm_lid)
                };
                job.packet.address(&to_manager);
                return Some(Action::Send);
            }
            Disposition::TrapToManager => dropped("the port has no subnet manager to tell"),
            Disposition::Reply => return Some(Action::Send),
            Disposition::Drop => {}
        }
        None
    }

    /// Sends what is due, and says when more will be.
    #[inline]
    pub(super) fn transmit_mads(&mut self) -> Instant {
        match self.next_mad() {
            next if self.now < next && !self.mads.has_unsent() => next,
            _ => self.send_due(),
        }
    }

    /// No protocol has anything to send before this.
    #[inline]
    pub(super) fn next_mad(&self) -> Instant {
        let ports = self.ports.iter().map(|port| port.deadline());
        ports.fold(self.cm.next_transmission(), Instant::min)
    }

    #[inline(never)] // As for `advance`.
    fn send_due(&mut self) -> Instant {
        for _ in 0..BUDGET {
            let limit = match self.mads.held_until.take() {
                Some(limit) => limit,
                None if self.mads.has_unsent() && self.take_from_jobs() => self.now + SEND_TIMEOUT,
                None => match self.next_mad() {
                    next if self.now < next => return next,
                    _ if self.take_from_protocols() => self.now + SEND_TIMEOUT,
                    _ => return self.next_mad(),
                },
            };
            let posted = self.send_outgoing();
            let Packet { mad, av, .. } = &self.mads.outgoing;
            let (summary, peer) = (mad.summary(), av.peer());
            match posted {
                Some(Err(PostError::Full)) if self.now < limit => {
                    self.mads.held_until = Some(limit);
                    return limit;
                }
                Some(Ok(())) => log!(trace, "sent {} to {}", summary, peer),
                Some(Err(why)) => log!(debug, "dropped {} to {}: {}", summary, peer, why),
                None => log!(
                    debug,
                    "dropped {} to {}: the port cannot carry it",
                    summary,
                    peer
                ),
            }
        }
        self.now
    }

    /// Says whether the first job has become the outgoing datagram.
    fn take_from_jobs(&mut self) -> bool {
        let advance = self.mads.advance(&mut self.device);
        self.has_connection_work |= advance != Advance::Idle;
        #[cfg(feature = "subnet-manager")]
        if advance == Advance::ToManager
            && let Packet { mad, av, .. } = &self.mads.outgoing
            && let Some(manager) = &mut self.ports[av.port.index()].manager
        {
            manager.receive(self.now, av, mad);
        }
        advance == Advance::ToWire
    }

    /// Has a protocol write the outgoing datagram, and says whether one did.
    fn take_from_protocols(&mut self) -> bool {
        for port in self
            .ports
            .iter_mut()
            .filter(|port| port.deadline() <= self.now)
        {
            // A query may run out of attempts here, which the next poll must follow up.
            if port.sa.deadline() <= self.now {
                self.resolver.retry_all();
                self.poll_again = true;
            }
            let packet = &mut self.mads.outgoing;
            let Some(av) = &port.transmit(self.now, &mut packet.mad) else {
                continue;
            };
            packet.address(av);
            if !cfg!(feature = "subnet-manager") || !packet.mad.is_local() {
                return true;
            }
            let job = Job {
                packet: *packet,
                action: Action::ProcessLocal,
                pkey_index: 0,
            };
            self.mads.enqueue(&job);
            self.poll_again = true;
        }
        let packet = &mut self.mads.outgoing;
        let av = self.cm.transmit(self.now, &mut packet.mad);
        av.as_ref().map(|av| packet.address(av)).is_some()
    }

    /// None if the port cannot carry it now. It is then as good as lost on the wire.
    fn send_outgoing(&mut self) -> Option<Result<(), PostError>> {
        let Packet { mad, av, .. } = &self.mads.outgoing;
        let (path, pkey) = match self.device.port(av.port).ok()?.state {
            PortState::Closed => return None,
            _ if mad.is_smp() => {
                let path = Path::infiniband(av.port, av.remote_lid);
                (path.source_bits(av.path_bits), av.pkey)
            }
            PortState::NoLink => return None,
            _ => {
                let path = self.card_path(av)?;
                (
                    path,
                    self.ports[av.port.index()].pkeys.key(path.pkey_index)?,
                )
            }
        };
        self.mads.send(&path, pkey)
    }
}
