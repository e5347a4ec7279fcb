//! IDs: what C sees of one, and what is kept under the lock.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ffi::{c_int, c_void};
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicUsize, Ordering::Acquire};
use core::time::Duration;

use bareverbs::verbs_cm::{CmId, PathRecord, Target};
use bareverbs::{Gid, Instant, PortNumber, PortSpace, Transport};

use super::abi::*;
use super::address::Address;
use super::{Channel, Cm, Membership, Request, Shared, locked};
use crate::abi::*;
use crate::device::Device;
use crate::error::{Error, Result, ensure};
use crate::{call, sys};

#[repr(C)]
struct Object {
    public: rdma_cm_id,
    path: ibv_sa_path_rec,
    device: &'static Device,
    events: Events,
}

/// Counts an ID's events, which the program acknowledges without the lock.
#[derive(Default)]
pub(super) struct Events {
    pub(super) alive: AtomicUsize,
    /// Those of them that the program has been given.
    pub(super) reported: AtomicUsize,
}

/// An `rdma_cm_id` that has not been freed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Id(NonNull<Object>);

impl Id {
    /// # Safety
    ///
    /// `id` is null, or one of this library's that is not destroyed while the result is in use.
    pub(super) unsafe fn of(id: *mut rdma_cm_id) -> Result<Self> {
        let id = NonNull::new(id.cast()).map(Self);
        id.ok_or(Error::invalid("the ID is null"))
    }

    pub(super) fn pointer(self) -> *mut rdma_cm_id {
        self.0.as_ptr().cast()
    }

    /// Its public fields as they are now. The program may set some of them itself.
    pub(super) fn get(self) -> rdma_cm_id {
        // SAFETY: it has not been freed.
        unsafe { self.pointer().read() }
    }

    pub(super) fn update<T>(self, change: impl FnOnce(&mut rdma_cm_id) -> T) -> T {
        // SAFETY: as above. A field is the program's to read only once it has been told of it.
        change(unsafe { &mut *self.pointer() })
    }

    pub(super) fn peer_gid(self) -> Gid {
        Gid::new(self.get().route.addr.addr.dgid.raw)
    }

    pub(super) fn set_path(self, path: ibv_sa_path_rec) {
        // SAFETY: as above.
        let place = unsafe { &raw mut (*self.0.as_ptr()).path };
        // SAFETY: as above.
        unsafe { place.write(path) };
        self.update(|id| (id.route.path_rec, id.route.num_paths) = (place, 1));
    }

    pub(super) fn events(&self) -> &Events {
        // SAFETY: it has not been freed.
        unsafe { &(*self.0.as_ptr()).events }
    }

    pub(super) fn locked<T>(self, body: impl FnOnce(&mut Cm<'_>) -> Result<T>) -> Result<T> {
        // SAFETY: it has not been freed.
        locked(unsafe { (*self.0.as_ptr()).device }, |cm| {
            let is_there = cm.state.ids.contains_key(&self);
            ensure(is_there, EINVAL, "the ID is being destroyed")?;
            body(cm)
        })
    }

    pub(super) fn create(
        channel: Option<Arc<Channel>>,
        context: *mut c_void,
        space: u32,
        qp_type: u32,
    ) -> Result<Self> {
        let shared = Shared::get()?;
        let (space, transport) = match (space, qp_type) {
            (RDMA_PS_TCP, _) => (PortSpace::Tcp, Transport::Rc),
            (RDMA_PS_UDP, _) => (PortSpace::Udp, Transport::Ud),
            (RDMA_PS_IPOIB, _) => (PortSpace::Ipoib, Transport::Ud),
            (RDMA_PS_IB, IBV_QPT_RC) => (PortSpace::Ib, Transport::Rc),
            (RDMA_PS_IB, IBV_QPT_UC) => (PortSpace::Ib, Transport::Uc),
            (RDMA_PS_IB, IBV_QPT_UD) => (PortSpace::Ib, Transport::Ud),
            (RDMA_PS_IB, IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV) => (PortSpace::Ib, Transport::Xrc),
            _ => return Err(Error::invalid("no such port space or kind of queue pair")),
        };
        let is_synchronous = channel.is_none();
        let channel = channel.map_or_else(Channel::new, Ok)?;
        locked(shared.device, |cm| {
            let id = cm.add(space, transport, qp_type);
            id.update(|id| id.context = context);
            cm.attach(id, channel, is_synchronous);
            Ok(id)
        })
    }

    pub(super) fn destroy(self) -> Result<()> {
        self.locked(|cm| {
            cm.remove(self);
            Ok(())
        })?;
        self.acknowledge_own_event();
        await_zero(&self.events().alive);
        self.free();
        Ok(())
    }

    /// It must have been removed, and have no events.
    pub(super) fn free(self) {
        // SAFETY: `Cm::add` has made it, and nothing leads to it any more.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// Waits until the program's other threads have acknowledged the events that `count` counts.
pub(super) fn await_zero(count: &AtomicUsize) {
    while count.load(Acquire) != 0 {
        sys::pause(Duration::from_millis(1));
    }
}

/// How far an ID has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Idle,
    Bound,
    Listening,
    FindingAddress,
    HasAddress,
    FindingRoute,
    HasRoute,
    /// It has been told to connect, and the request has yet to be sent, or sent again.
    Dialling,
    Connecting,
    Replied,
    /// The peer's request awaits the program's answer.
    Requested,
    Accepted,
    Connected,
    Disconnecting,
    /// The peer has disconnected, and awaits the program's answer.
    PeerLeft,
    Over,
}

pub(super) struct Record {
    pub(super) space: PortSpace,
    pub(super) transport: Transport,
    pub(super) stage: Stage,
    /// None until the program has the ID, and once the channel is destroyed.
    pub(super) channel: Option<Arc<Channel>>,
    /// The channel is its own, and its calls wait for their events.
    pub(super) is_synchronous: bool,
    pub(super) source: Option<Address>,
    pub(super) destination: Option<Address>,
    /// None while it is bound to every port.
    pub(super) port: Option<PortNumber>,
    pub(super) path: Option<(Target, PathRecord)>,
    /// When to give up looking for a path.
    pub(super) deadline: Instant,
    pub(super) request: Option<Request>,
    pub(super) connection: Option<CmId>,
    /// The peer's process was gone at the last look.
    pub(super) peer_is_gone: bool,
    /// The responder resources and the initiator depth that it has accepted with.
    pub(super) depths: Option<(u8, u8)>,
    /// A listener's room for requests that the program has not collected.
    pub(super) backlog_room: isize,
    /// What `rdma_get_request` makes each queue pair with.
    pub(super) template: Option<ibv_qp_init_attr>,
    pub(super) groups: Vec<Membership>,
    pub(super) type_of_service: u8,
    pub(super) ack_timeout: Option<u8>,
    pub(super) reuses_address: bool,
    pub(super) is_for_one_family: Option<bool>,
}

impl Record {
    pub(super) fn expect(&self, stages: &[Stage], why: &'static str) -> Result<()> {
        ensure(stages.contains(&self.stage), EINVAL, why)
    }

    pub(super) fn source(&self) -> Result<Address> {
        self.source.ok_or(Error::invalid("the ID is not bound"))
    }

    pub(super) fn destination(&self) -> Result<Address> {
        (self.destination).ok_or(Error::invalid("the ID has no destination"))
    }

    pub(super) fn port(&self) -> Result<PortNumber> {
        (self.port).ok_or(Error::invalid("the ID is not bound to a device"))
    }
}

impl Cm<'_> {
    pub(super) fn add(&mut self, space: PortSpace, transport: Transport, qp_type: u32) -> Id {
        let id = Id(NonNull::from(Box::leak(Box::new(Object {
            public: rdma_cm_id {
                ps: space as u32,
                qp_type,
                ..rdma_cm_id::default()
            },
            path: ibv_sa_path_rec::default(),
            device: self.shared.device,
            events: Events::default(),
        }))));
        let record = Record {
            space,
            transport,
            stage: Stage::Idle,
            channel: None,
            is_synchronous: false,
            source: None,
            destination: None,
            port: None,
            path: None,
            deadline: Instant::NEVER,
            request: None,
            connection: None,
            peer_is_gone: false,
            depths: None,
            backlog_room: 0,
            template: None,
            groups: Vec::new(),
            type_of_service: 0,
            ack_timeout: None,
            reuses_address: false,
            is_for_one_family: None,
        };
        self.state.ids.insert(id, record);
        id
    }

    pub(super) fn remove(&mut self, id: Id) {
        self.close(id);
        self.state.ids.remove(&id);
    }

    /// Ends all that `id` does, and takes back the events that the program has not collected.
    pub(super) fn close(&mut self, id: Id) {
        self.release_connection(id);
        self.leave_groups(id);
        self.unbind(id);
        self.state.asking.remove(&id);
        self.state.timewait.retain(|&(_, other)| other != id);
        for event in self.detach(id) {
            if let Some(request) = event.new_id() {
                self.remove(request);
                request.free();
            }
        }
    }

    pub(super) fn release_connection(&mut self, id: Id) {
        let record = self.state.record(id);
        record.stage = Stage::Over;
        if let Some(connection) = record.connection.take() {
            self.state.connections.remove(&connection.index());
            self.node.verbs_cm().release(connection);
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_create_id(
    channel: *mut rdma_event_channel,
    id: *mut *mut rdma_cm_id,
    context: *mut c_void,
    space: u32,
) -> c_int {
    // SAFETY: the caller's promise.
    call::minus_one("rdma_create_id", || unsafe {
        call::output(id, ptr::null_mut())?;
        let qp_type = match space {
            RDMA_PS_UDP | RDMA_PS_IPOIB => IBV_QPT_UD,
            _ => IBV_QPT_RC,
        };
        let new = Id::create(Channel::of(channel), context, space, qp_type)?;
        call::output(id, new.pointer())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_destroy_id(id: *mut rdma_cm_id) -> c_int {
    // SAFETY: the caller's promise.
    call::minus_one("rdma_destroy_id", || unsafe { Id::of(id) }?.destroy())
}
