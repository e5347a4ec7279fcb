//! Event channels, and what is done for the program as it collects an event.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ffi::c_int;
use core::ptr;

use super::abi::*;
use super::{Cm, Event, Id, Shared, await_zero, blocking, locked};
use crate::abi::{ECONNREFUSED, EINVAL};
use crate::call::{self, guarded};
use crate::device::Device;
use crate::error::{Error, Result, ensure};
use crate::events::EventQueue;

/// C's pointer counts as one reference, except to the channel of a synchronous ID.
#[repr(C)]
pub(super) struct Channel {
    public: rdma_event_channel,
    pub(super) events: EventQueue<Box<Event>>,
    device: &'static Device,
}

// SAFETY: its events lead to IDs, which any thread may use.
unsafe impl Send for Channel {}
// SAFETY: as above.
unsafe impl Sync for Channel {}

impl Channel {
    pub(super) fn new() -> Result<Arc<Self>> {
        let (device, events) = (Shared::get()?.device, EventQueue::new()?);
        let public = rdma_event_channel { fd: events.fd() };
        Ok(Arc::new(Self {
            public,
            events,
            device,
        }))
    }

    /// # Safety
    ///
    /// `channel` is null, or one of this library's.
    pub(super) unsafe fn of(channel: *mut rdma_event_channel) -> Option<Arc<Self>> {
        let channel = channel.cast_const().cast::<Self>();
        // SAFETY: the caller's promise.
        (!channel.is_null()).then(|| unsafe {
            Arc::increment_strong_count(channel);
            Arc::from_raw(channel)
        })
    }

    /// This may block, and the thread may be cancelled in it. The reference keeps the queue for a
    /// thread that still waits while another destroys the channel, as rping's does.
    pub(super) fn next(self: Arc<Self>) -> Result<*mut rdma_cm_event> {
        self.device.ensure_own()?;
        loop {
            let event = self.events.wait()?;
            if let Some(event) = guarded(|| Ok(prepare(event)))? {
                return Ok(event.report());
            }
        }
    }
}

/// Does what `event` calls for before the program sees it. None if it has lost its meaning.
fn prepare(mut event: Box<Event>) -> Option<Box<Event>> {
    let id = event.owner;
    let (outcome, failure) = match event.public.event {
        RDMA_CM_EVENT_CONNECT_REQUEST => return id.adopt(event.new_id()?).is_ok().then_some(event),
        RDMA_CM_EVENT_CONNECT_RESPONSE if !id.get().qp.is_null() => {
            event.public.event = RDMA_CM_EVENT_ESTABLISHED;
            (id.establish(), RDMA_CM_EVENT_CONNECT_ERROR)
        }
        RDMA_CM_EVENT_REJECTED => {
            _ = id.fail_qp();
            return Some(event);
        }
        RDMA_CM_EVENT_MULTICAST_JOIN => {
            (id.attach_qp(event.group?)?, RDMA_CM_EVENT_MULTICAST_ERROR)
        }
        _ => return Some(event),
    };
    if let Err(error) = outcome {
        log::info!("the queue pair cannot follow its ID: {error}");
        (event.public.event, event.public.status) = (failure, -error.errno);
    }
    Some(event)
}

impl Cm<'_> {
    pub(super) fn attach(&mut self, id: Id, channel: Arc<Channel>, is_synchronous: bool) {
        id.update(|id| id.channel = Arc::as_ptr(&channel).cast_mut().cast());
        let record = self.state.record(id);
        (record.channel, record.is_synchronous) = (Some(channel), is_synchronous);
    }

    /// Takes `id` from its channel, with the events that wait there.
    pub(super) fn detach(&mut self, id: Id) -> VecDeque<Box<Event>> {
        let channel = self.state.record(id).channel.take();
        let withdraw = |old: Arc<Channel>| old.events.withdraw(|event| event.owner == id);
        channel.map(withdraw).unwrap_or_default()
    }
}

impl Id {
    /// Its channel, if it is synchronous.
    pub(super) fn own_channel(self) -> Result<Option<Arc<Channel>>> {
        self.locked(|cm| {
            let record = cm.state.record(self);
            Ok(record.channel.clone().filter(|_| record.is_synchronous))
        })
    }

    /// Begins an operation, and if the ID is synchronous waits for its event.
    pub(super) fn perform(self, begin: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some(channel) = guarded(|| begin().and_then(|()| self.own_channel()))? else {
            return Ok(());
        };
        self.acknowledge_own_event();
        let event = channel.next()?;
        self.update(|id| id.event = event);
        // SAFETY: it has just been reported.
        outcome_of(unsafe { &*event })
    }
}

pub(super) fn outcome_of(event: &rdma_cm_event) -> Result<()> {
    let errno = match event.event {
        RDMA_CM_EVENT_REJECTED => ECONNREFUSED,
        _ => event.status.abs(),
    };
    ensure(errno == 0, errno, "its event reports a failure")
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_create_event_channel() -> *mut rdma_event_channel {
    call::pointer("rdma_create_event_channel", || {
        Ok(Arc::into_raw(Channel::new()?).cast_mut().cast())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_destroy_event_channel(channel: *mut rdma_event_channel) {
    call::minus_one("rdma_destroy_event_channel", || {
        // SAFETY: the caller's promise, who gives its reference up.
        let channel = unsafe {
            call::input(channel)?;
            Arc::from_raw(channel.cast_const().cast::<Channel>())
        };
        // Those that the program has left behind end with it, as they do with a kernel's file.
        locked(channel.device, |cm| {
            let is_on_it = |own: &Arc<Channel>| Arc::ptr_eq(own, &channel);
            let ids = cm.state.ids.iter();
            let left = ids.filter(|(_, record)| record.channel.as_ref().is_some_and(is_on_it));
            for id in Vec::from_iter(left.map(|(&id, _)| id)) {
                cm.close(id);
            }
            Ok(())
        })
    });
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_get_cm_event(
    channel: *mut rdma_event_channel,
    event: *mut *mut rdma_cm_event,
) -> c_int {
    // SAFETY: the caller's promise.
    blocking("rdma_get_cm_event", || unsafe {
        call::output(event, ptr::null_mut())?;
        let channel = Channel::of(channel).ok_or(Error::invalid("the channel is null"))?;
        call::output(event, channel.next()?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_migrate_id(
    id: *mut rdma_cm_id,
    channel: *mut rdma_event_channel,
) -> c_int {
    call::minus_one("rdma_migrate_id", || {
        // SAFETY: the caller's promise.
        let (id, channel) = unsafe { (Id::of(id)?, Channel::of(channel)) };
        let (was_synchronous, is_synchronous) = (id.own_channel()?.is_some(), channel.is_none());
        let why = "the ID is synchronous already";
        ensure(!(was_synchronous && is_synchronous), EINVAL, why)?;
        let channel = channel.map_or_else(Channel::new, Ok)?;
        id.locked(|cm| {
            (cm.detach(id).into_iter()).for_each(|event| channel.events.push(event));
            cm.attach(id, channel, is_synchronous);
            Ok(())
        })?;
        if was_synchronous {
            id.acknowledge_own_event();
        }
        await_zero(&id.events().reported);
        Ok(())
    })
}
