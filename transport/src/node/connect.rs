//! Opening and connecting, and what a connection has agreed on.

use core::time::Duration;

use bareverbs_hal::{Instant, Platform};
use bareverbs_mlx4::queue::{Completion, Destination, QueueSet, SetOptions};
use bareverbs_mlx4::{Gid, Mtu, PKey, Pd, Pending, PortNumber, PortState, Qpn};

use super::Node;
use super::slots::Slot;
use crate::address::Host;
use crate::cm::{self, Offer};
use crate::{
    Address, Closed, CmError, ConnectionId, ConnectionState, DeviceError, Error, Options, Stage,
    Transport,
};

/// The most that a completion queue and a queue pair take together.
pub(super) const OPENING_COMMANDS: usize = 4;
/// How long opening waits for the firmware. A command takes well under a millisecond.
const OPEN_TIMEOUT: Duration = Duration::from_millis(50);

/// What the two ends of a connection have settled on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Agreed {
    /// Our port.
    pub port: PortNumber,
    /// The peer's port.
    pub peer_gid: Gid,
    /// The peer's queue pair.
    pub peer_qpn: Qpn,
    /// The partition, as the key of a full member.
    pub partition: PKey,
    /// The largest payload of a packet, in both directions.
    pub mtu: Mtu,
    /// Reads and atomics of ours that may be outstanding.
    pub initiator_depth: u8,
    /// Reads and atomics of the peer's that may be outstanding.
    pub responder_depth: u8,
    /// The longest that a dead peer can go unnoticed while a request is outstanding, if limited.
    pub detection_time: Option<Duration>,
}

impl<P: Platform> Node<P> {
    /// Makes a queue set with one connection in it.
    pub(crate) fn open_alone(
        &mut self,
        options: &Options,
    ) -> Result<(QueueSet<P>, ConnectionId), Error> {
        self.retry_while_busy(|node| node.try_open(options))
    }

    // Its large temporaries are then off the stack while the node is polled.
    #[inline(never)]
    fn try_open(&mut self, options: &Options) -> Result<(QueueSet<P>, ConnectionId), Error> {
        self.reserve_opening(OPENING_COMMANDS + usize::from(options.own_interrupt))?;
        let set = SetOptions::for_qps(1, &options.queue_pair());
        let set = (self.device).create_queue_set(&set.own_interrupt(options.own_interrupt))?;
        let (created, mut queues) = set.into_parts()?;
        let id = self.add_queue_pair(&mut queues, Some(created), options)?;
        Ok((queues, id))
    }

    /// Makes a connection in a set that others share, so that one poll serves thousands.
    ///
    /// Post to its [`qp`](ConnectionId::qp) in `queues`. It lasts until it is
    /// [`release`](Self::release)d or the set is dropped.
    #[doc(alias = "rdma_create_qp")]
    pub fn open_on(
        &mut self,
        queues: &mut QueueSet<P>,
        options: &Options,
    ) -> Result<ConnectionId, Error> {
        self.retry_while_busy(|node| node.add_queue_pair(queues, None, options))
    }

    /// Is busy where opening would wait for the firmware.
    pub(crate) fn ensure_room_to_open(&mut self) -> Result<(), Error> {
        match self.reserve_opening(OPENING_COMMANDS) {
            Err(_) if self.device.has_commands() => Err(DeviceError::Busy.into()),
            reserved => reserved.map(drop),
        }
    }

    /// Repeats `open` while it lacks something that queued commands, or what was dropped, may free.
    fn retry_while_busy<T>(
        &mut self,
        mut open: impl FnMut(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (deadline, mut may_change) = (self.now() + OPEN_TIMEOUT, true);
        loop {
            match open(self) {
                Err(
                    Error::Device(DeviceError::Busy | DeviceError::Exhausted { .. })
                    | Error::Cm(CmError::TooManyConnections(_)),
                ) if may_change => may_change = self.catch_up(deadline),
                opened => return opened,
            }
        }
    }

    /// Polls once. If there is more to do, it waits for the next poll's time, and says so.
    fn catch_up(&mut self, deadline: Instant) -> bool {
        let now = self.now();
        let next = self.poll(now).min(deadline);
        let has_more = now < deadline && (self.device.has_commands() || next <= now);
        has_more && self.device.sleep(next).is_ok()
    }

    fn add_queue_pair(
        &mut self,
        queues: &mut QueueSet<P>,
        set_created: Option<Pending<()>>,
        options: &Options,
    ) -> Result<ConnectionId, Error> {
        let index = self.reserve_opening(1)?;
        let mut terms = options.terms();
        let pkey_index = self.initial_pkey_index(&mut terms)?;
        let pd = match &options.pd {
            Some(pd) => pd.clone(),
            None => self.device.create_pd()?,
        };
        let tagged = options
            .queue_pair()
            .pkey_index(pkey_index)
            .tag(index as u32);
        let (created, qp) = self.device.create_qp(queues, &pd, &tagged)?.into_parts()?;
        terms.offer = self.within_limits(Offer {
            qpn: qp.number(),
            ..terms.offer
        });
        let id = ConnectionId(qp);
        self.slots.insert(Slot::new(id, pd, terms));
        // In order, so that the first failure is the one that is reported.
        if let Some(pending) = set_created {
            self.await_command(index, pending);
        }
        self.await_command(index, created);
        Ok(id)
    }

    /// Starts to connect. The outcome shows in the [`connection_state`](Self::connection_state), and as an event.
    ///
    /// Private data that would not arrive exactly as given is refused; see [`Address`].
    #[doc(alias("rdma_connect", "rdma_resolve_addr", "rdma_resolve_route"))]
    pub fn connect(
        &mut self,
        connection: impl Into<ConnectionId>,
        to: Address,
        private_data: &[u8],
    ) -> Result<(), Error> {
        let id = connection.into();
        let slot = self.idle_slot(id)?;
        let (terms, earlier) = (slot.terms, slot.cm_id);
        if terms.is_xrc_target {
            return Err(DeviceError::Invalid("an XRC target only accepts").into());
        }
        let service = to.to_service(terms.offer.transport);
        service.check(terms.offer.transport, private_data)?;
        if !to.host().is_one_port() {
            return Err(Error::NoHost);
        }
        if !cfg!(feature = "ip") && matches!(to.host(), Host::Ip(_)) {
            let why = "connecting by IP needs the feature `ipoib` or `roce`";
            return Err(DeviceError::Invalid(why).into());
        }
        let (port, state) = (terms.port, self.port(terms.port)?.state);
        if state != PortState::Active {
            return Err(Error::PortNotActive { port, state });
        }
        self.check_destination(&terms, to.host())?;
        self.has_connection_work = true;
        if self.cm.is_held_up() {
            self.transmit_mads();
            if self.cm.is_held_up() {
                return Err(DeviceError::Busy.into());
            }
        }
        if let Some(earlier) = earlier {
            self.cm.release(self.now, earlier);
        }
        let cm_id = self.cm.open(&service, &terms.offer, private_data)?;
        self.slots.bind(id.index(), cm_id);
        self.slots.get_mut(id)?.host = Some(to.host());
        // The next poll finds the path in `resolve`, and `progress` takes the REP from there.
        self.resolver.add(id.index());
        Ok(())
    }

    /// In [`ConnectionState::Replied`], tells the peer that the connection is ready to use.
    #[doc(alias = "rdma_establish")]
    pub fn confirm(
        &mut self,
        connection: impl Into<ConnectionId>,
        private_data: &[u8],
    ) -> Result<(), Error> {
        let id = connection.into();
        let cm_id = self.in_state(id, ConnectionState::Replied)?;
        self.cm.confirm(cm_id, private_data)?;
        self.poll_again = true;
        // At once, or a disconnection would take its place.
        self.transmit_mads();
        self.slots.announce(id.index(), ConnectionState::Connected);
        Ok(())
    }

    /// Where a connection stands.
    pub fn connection_state(
        &self,
        connection: impl Into<ConnectionId>,
    ) -> Result<ConnectionState, Error> {
        Ok(self.slots.get(connection.into())?.state)
    }

    /// The private data of one of the peer's messages; empty if that has not come.
    ///
    /// The wire carries no length, so this is the message's whole field, padded with zeros.
    pub fn private_data(&self, connection: impl Into<ConnectionId>, stage: Stage) -> &[u8] {
        let cm_id = self
            .slots
            .get(connection.into())
            .ok()
            .and_then(|slot| slot.cm_id);
        cm_id.map_or(&[], |cm_id| self.cm.private_data(cm_id, stage))
    }

    /// The domain in which to expose memory to a connection's peer.
    pub fn pd(&self, connection: impl Into<ConnectionId>) -> Result<&Pd, Error> {
        self.slots.get(connection.into())?.pd()
    }

    /// The terms of a connection that is up.
    #[doc(alias = "ibv_query_qp")]
    pub fn agreed(&self, connection: impl Into<ConnectionId>) -> Result<Agreed, Error> {
        let id = connection.into();
        let agreement = self
            .cm
            .agreement(self.in_state(id, ConnectionState::Connected)?)?;
        let qp_route = self.card_route(agreement, &self.slots.get(id)?.terms)?;
        Ok(Agreed {
            port: agreement.path.av.port,
            peer_gid: agreement.path.av.remote_gid,
            peer_qpn: agreement.remote_qpn,
            partition: crate::path::full_member(agreement.path.av.pkey),
            mtu: agreement.path.mtu,
            initiator_depth: agreement.initiator_depth,
            responder_depth: agreement.responder_resources,
            detection_time: qp_route.detection_time(),
        })
    }

    /// Where to send datagrams for the service that an endpoint has last connected to.
    #[doc(alias = "ibv_create_ah")]
    pub fn destination(&self, endpoint: impl Into<ConnectionId>) -> Result<Destination, Error> {
        let id = endpoint.into();
        let slot = self.slots.get(id)?;
        if !slot.is_datagram() {
            return Err(Error::NotDatagram);
        }
        let agreement = self
            .cm
            .agreement(self.in_state(id, ConnectionState::Connected)?)?;
        let path = self.full_card_path(&agreement.path)?;
        Ok(Destination::new(
            slot.pd()?,
            &path,
            agreement.remote_qpn,
            agreement.remote_qkey,
        )
        .mtu(agreement.path.mtu))
    }

    /// Where to send the answer to a datagram that `endpoint` has received, with its own key.
    #[doc(alias = "ibv_create_ah_from_wc")]
    pub fn sender(
        &self,
        endpoint: impl Into<ConnectionId>,
        datagram: &Completion,
    ) -> Result<Destination, Error> {
        let slot = self.slots.get(endpoint.into())?;
        let header = datagram.buffer().and_then(|buffer| buffer.first_chunk());
        let (port, sender) = (slot.terms.port, datagram.sender());
        let mut av = header
            .filter(|_| slot.is_datagram() && datagram.is_receive())
            .and_then(|header| self.av_from_wc(port, &sender, sender.is_global().then_some(header)))
            .ok_or(DeviceError::Invalid(
                "the completion is not that of a datagram",
            ))?;
        av.pkey = slot.terms.policy.entry.1;
        slot.terms.policy.mark(&mut av);
        Ok(Destination::new(
            slot.pd()?,
            &self.card_path(&av).ok_or(Closed::PortLost(port))?,
            sender.qpn(),
            slot.terms.offer.qkey,
        ))
    }

    /// Why the connection is over, if it is.
    pub(crate) fn ensure_open(&self, id: ConnectionId) -> Result<(), Error> {
        self.closed(id)?.map_or(Ok(()), |reason| Err(reason.into()))
    }

    /// A slot that can connect or accept. A datagram endpoint can do so again and again.
    pub(super) fn idle_slot(&self, id: ConnectionId) -> Result<&Slot, Error> {
        let slot = self.slots.get(id)?;
        match slot.ending {
            Some(reason) => Err(reason.into()),
            None if slot.lingers() => Err(Closed::Here.into()),
            None if matches!(slot.state, ConnectionState::Idle) || slot.is_datagram() => Ok(slot),
            None => Err(CmError::WrongState.into()),
        }
    }

    fn in_state(
        &self,
        id: ConnectionId,
        state: ConnectionState,
    ) -> Result<cm::ConnectionId, Error> {
        let slot = self.slots.get(id)?;
        match (slot.cm_id, slot.ending) {
            (_, Some(reason)) => Err(reason.into()),
            (Some(cm_id), None) if slot.state == state => Ok(cm_id),
            _ => Err(CmError::WrongState.into()),
        }
    }

    /// The index of the next connection, if `commands` for it can be queued.
    fn reserve_opening(&mut self, commands: usize) -> Result<usize, Error> {
        self.ensure_running()?;
        let index = self.slots.next_index()?;
        self.reserve_commands(commands)?;
        Ok(index)
    }

    /// Offers no more reads and atomics than the card and the transport can do.
    fn within_limits(&self, offer: Offer) -> Offer {
        let card = self.device.capabilities();
        let reliable = matches!(offer.transport, Transport::Rc | Transport::Xrc);
        let limit = |wanted: u8, most| if reliable { wanted.min(most) } else { 0 };
        Offer {
            initiator_depth: limit(offer.initiator_depth, card.max_initiator_depth),
            responder_resources: limit(offer.responder_resources, card.max_responder_depth),
            ..offer
        }
    }
}
