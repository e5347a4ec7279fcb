//! Events, from where they arise to their acknowledgement.

use alloc::boxed::Box;
use core::ffi::{CStr, c_char, c_int};
use core::sync::atomic::Ordering::{Relaxed, Release};
use core::{mem, ptr};

use bareverbs::CmMessage;

use super::abi::*;
use super::address::Address;
use super::{Cm, Id};
use crate::call;
use crate::error::Result;

#[repr(C)]
pub(super) struct Event {
    pub(super) public: rdma_cm_event,
    /// The ID that outlives it: for a request, the listener.
    pub(super) owner: Id,
    pub(super) group: Option<Address>,
    is_reported: bool,
    /// Programs read structures from it.
    private_data: [u64; CmMessage::ReadyToUse.capacity() / size_of::<u64>()],
}

impl Event {
    pub(super) fn new(id: Id, kind: u32, status: c_int) -> Box<Self> {
        id.events().alive.fetch_add(1, Relaxed);
        Box::new(Self {
            public: rdma_cm_event {
                id: id.pointer(),
                event: kind,
                status,
                ..rdma_cm_event::default()
            },
            owner: id,
            group: None,
            is_reported: false,
            private_data: [0; _],
        })
    }

    /// With the status that `outcome` calls for. Its cause goes to the log.
    pub(super) fn of_outcome(id: Id, kind: u32, outcome: Result<()>) -> Box<Self> {
        let failed = outcome.inspect_err(|error| log::info!("{:?}: {error}", name(kind)));
        Self::new(id, kind, failed.map_or_else(|error| -error.errno, |()| 0))
    }

    /// Call it after the other parameters are set.
    pub(super) fn with_data(mut self: Box<Self>, data: &[u8]) -> Box<Self> {
        let length = data.len().min(size_of_val(&self.private_data));
        let place = (&raw mut self.private_data).cast::<u8>();
        // SAFETY: both are that long.
        unsafe { place.copy_from_nonoverlapping(data.as_ptr(), length) };
        // Both kinds of parameters start with these.
        self.public.param.conn.private_data = if length == 0 {
            ptr::null()
        } else {
            place.cast()
        };
        self.public.param.conn.private_data_len = length as u8;
        self
    }

    /// The ID that a request has brought.
    pub(super) fn new_id(&self) -> Option<Id> {
        // SAFETY: it is freed only after the program has been given it, or with this event.
        let id = unsafe { Id::of(self.public.id) }.ok();
        id.filter(|&id| id != self.owner)
    }

    /// Hands it to the program, until `rdma_ack_cm_event`.
    pub(super) fn report(mut self: Box<Self>) -> *mut rdma_cm_event {
        self.is_reported = true;
        self.owner.events().reported.fetch_add(1, Relaxed);
        Box::into_raw(self).cast()
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let events = self.owner.events();
        events.reported.fetch_sub(self.is_reported.into(), Release);
        events.alive.fetch_sub(1, Release);
    }
}

impl Cm<'_> {
    pub(super) fn post(&mut self, event: Box<Event>) {
        let (kind, status) = (name(event.public.event), event.public.status);
        log::debug!("ID {:p}: {kind:?}, status {status}", event.public.id);
        if let Some(channel) = &self.state.record(event.owner).channel {
            channel.events.push(event);
        }
    }
}

impl Id {
    /// Whether an event of its own waits in its channel.
    pub(super) fn has_waiting_event(self) -> bool {
        let events = self.events();
        events.alive.load(Relaxed) > events.reported.load(Relaxed)
    }

    /// Acknowledges the event that a synchronous ID keeps of its last call.
    pub(super) fn acknowledge_own_event(self) {
        let event = self.update(|id| mem::replace(&mut id.event, ptr::null_mut()));
        if !event.is_null() {
            // SAFETY: it was reported, and the ID had the only pointer to it.
            unsafe { rdma_ack_cm_event(event) };
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int {
    // SAFETY: the caller's promise.
    call::minus_one("rdma_ack_cm_event", || unsafe {
        call::input(event)?;
        drop(Box::from_raw(event.cast::<Event>()));
        Ok(())
    })
}

fn name(kind: u32) -> &'static CStr {
    match kind {
        RDMA_CM_EVENT_ADDR_RESOLVED => c"RDMA_CM_EVENT_ADDR_RESOLVED",
        RDMA_CM_EVENT_ADDR_ERROR => c"RDMA_CM_EVENT_ADDR_ERROR",
        RDMA_CM_EVENT_ROUTE_RESOLVED => c"RDMA_CM_EVENT_ROUTE_RESOLVED",
        RDMA_CM_EVENT_ROUTE_ERROR => c"RDMA_CM_EVENT_ROUTE_ERROR",
        RDMA_CM_EVENT_CONNECT_REQUEST => c"RDMA_CM_EVENT_CONNECT_REQUEST",
        RDMA_CM_EVENT_CONNECT_RESPONSE => c"RDMA_CM_EVENT_CONNECT_RESPONSE",
        RDMA_CM_EVENT_CONNECT_ERROR => c"RDMA_CM_EVENT_CONNECT_ERROR",
        RDMA_CM_EVENT_UNREACHABLE => c"RDMA_CM_EVENT_UNREACHABLE",
        RDMA_CM_EVENT_REJECTED => c"RDMA_CM_EVENT_REJECTED",
        RDMA_CM_EVENT_ESTABLISHED => c"RDMA_CM_EVENT_ESTABLISHED",
        RDMA_CM_EVENT_DISCONNECTED => c"RDMA_CM_EVENT_DISCONNECTED",
        RDMA_CM_EVENT_DEVICE_REMOVAL => c"RDMA_CM_EVENT_DEVICE_REMOVAL",
        RDMA_CM_EVENT_MULTICAST_JOIN => c"RDMA_CM_EVENT_MULTICAST_JOIN",
        RDMA_CM_EVENT_MULTICAST_ERROR => c"RDMA_CM_EVENT_MULTICAST_ERROR",
        RDMA_CM_EVENT_ADDR_CHANGE => c"RDMA_CM_EVENT_ADDR_CHANGE",
        RDMA_CM_EVENT_TIMEWAIT_EXIT => c"RDMA_CM_EVENT_TIMEWAIT_EXIT",
        _ => c"UNKNOWN EVENT",
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_event_str(kind: u32) -> *const c_char {
    name(kind).as_ptr()
}
