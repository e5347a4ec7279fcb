//! Where things stand, and the events that say that they have moved.

use crate::{Closed, ConnectionId, DeviceError, Listener};

/// Something that happened, from [`Node::next_event`](crate::Node::next_event).
///
/// All of it can also be read as state, so a program need not collect events. Those of a
/// connection come once each, and are lost only if it is dropped first. If a dropped one could not
/// deliver its sends, its end is reported all the same, even once another has its
/// [index](ConnectionId::index). That of one which the card has lost is reported until then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "rdma_cm_event")]
pub enum Event {
    /// A peer asks for a connection, which [`next_request`](crate::Node::next_request) gives. After
    /// that call the event comes again if another waits.
    #[doc(alias = "RDMA_CM_EVENT_CONNECT_REQUEST")]
    Request(Listener),
    /// The connection can carry data.
    #[doc(alias = "RDMA_CM_EVENT_ESTABLISHED")]
    Connected(ConnectionId),
    /// The connection has reached [`ConnectionState::Replied`].
    #[doc(alias = "RDMA_CM_EVENT_CONNECT_RESPONSE")]
    Replied(ConnectionId),
    /// The endpoint has reached [`ConnectionState::LookupFailed`].
    LookupFailed(ConnectionId, Closed),
    /// The connection is over, and polling it gives back every buffer. If the card has failed,
    /// that is once it has been reset.
    #[doc(alias = "RDMA_CM_EVENT_DISCONNECTED")]
    Closed(ConnectionId, Closed),
    /// Another host has this address of ours. If it had it first, the port does not use it, and
    /// [`ip_ready`](crate::Node::ip_ready) fails; otherwise the port keeps it.
    #[cfg(feature = "ip")]
    AddressConflict(crate::IpAddress),
    /// The subnet manager has refused to let the endpoint's port join this group again. It
    /// receives nothing from the group meanwhile, and the port keeps trying.
    #[cfg(feature = "ipoib")]
    #[doc(alias = "RDMA_CM_EVENT_MULTICAST_ERROR")]
    GroupLost(ConnectionId, crate::Group, crate::SaError),
    /// The endpoint is back in a group that was lost, or the group has a new LID. To send to it,
    /// get the destination from [`join_multicast`](crate::Node::join_multicast) again.
    #[cfg(feature = "ipoib")]
    GroupRejoined(ConnectionId, crate::Group),
    /// An event of the card, a port, or a queue that the program made on the device itself.
    #[doc(alias = "ibv_async_event")]
    Device(bareverbs_mlx4::Event),
}

/// Where a connection stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum ConnectionState {
    /// It takes receives, and can connect or accept.
    Idle,
    /// It is being set up.
    Connecting,
    /// With [`manual_replies`](crate::Options::manual_replies): the peer has accepted, and waits
    /// for [`confirm`](crate::Node::confirm).
    Replied,
    /// It can carry data.
    Connected,
    /// A datagram endpoint did not find the service that it looked up. It still sends and receives,
    /// and can connect again.
    LookupFailed(Closed),
    /// It is ending.
    Closing,
    /// It is over.
    Closed(Closed),
}

/// Where a node stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NodeState {
    /// The card is being reset and started.
    Starting,
    /// The card runs. Each [port](crate::Node::port) has a state of its own.
    Running,
    /// Peers are being told, and the card shut down.
    Stopping,
    /// The card is shut down.
    Stopped,
    /// With [`auto_restart`](crate::Config::auto_restart): the card has failed, last for this
    /// reason, and is being started again.
    Recovering(DeviceError),
    /// The card did not start, or has failed. [`restart`](crate::Node::restart) tries again.
    Failed(DeviceError),
}
