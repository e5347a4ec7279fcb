//! Asynchronous events and completion channels.

use alloc::sync::Arc;
use core::cell::UnsafeCell;
use core::ffi::{c_int, c_uint, c_void};
use core::ptr;

use bareverbs::driver::{Event, PortEvent, QpEvent};
use bareverbs::{Node, PortNumber, PortState};

use super::object::{Kind, Object};
use super::{Context, Cq, Qp, Srq, State};
use crate::abi::*;
use crate::call;
use crate::card::Card;
use crate::error::{Result, ensure};
use crate::events::EventQueue;

impl State {
    /// Passes an event of the card's on to whoever it concerns.
    pub(crate) fn deliver(&mut self, event: Event) {
        match event {
            Event::Completion(cq) => self
                .cq(cq)
                .iter()
                .for_each(|cq| cq.announce(&mut cq.poller.lock())),
            Event::CqError { cq, overrun } => {
                let cause = if overrun {
                    "has overflowed"
                } else {
                    "cannot be written"
                };
                log::warn!("completion queue {cq} {cause}, and its queue pairs have failed");
                self.cq(cq)
                    .iter()
                    .for_each(|cq| raise(cq, IBV_EVENT_CQ_ERR));
            }
            Event::SrqLimit(srq) => {
                (self.srq(srq).iter()).for_each(|srq| raise(srq, IBV_EVENT_SRQ_LIMIT_REACHED))
            }
            Event::SrqError(srq) => self
                .srq(srq)
                .iter()
                .for_each(|srq| raise(srq, IBV_EVENT_SRQ_ERR)),
            Event::Qp { qp, event } => {
                for qp in self.qps(qp.number().get()) {
                    of_qp(&qp, event)
                        .into_iter()
                        .for_each(|kind| raise(&qp, kind));
                }
            }
            Event::Port { port, event } => {
                if let Some(kind) = self.of_port(port, event) {
                    self.broadcast(kind, port.get());
                }
            }
            Event::Fatal => {
                log::error!("the card has failed");
                self.broadcast(IBV_EVENT_DEVICE_FATAL, 0);
            }
            other => log::warn!("the card reports {other:?}"),
        }
    }

    /// Takes the ports' states as known.
    pub(super) fn follow_ports(&mut self, node: &Node<Card>) {
        if self.contexts.is_empty() {
            let is_active = |port| {
                node.port(port)
                    .is_ok_and(|it| it.state == PortState::Active)
            };
            self.active = PortNumber::ALL.map(is_active);
        }
    }

    fn of_port(&mut self, port: PortNumber, event: PortEvent) -> Option<u32> {
        match event {
            PortEvent::State(state) => {
                let is_active = state == PortState::Active;
                let was_active = core::mem::replace(&mut self.active[port.index()], is_active);
                let kind = if is_active {
                    IBV_EVENT_PORT_ACTIVE
                } else {
                    IBV_EVENT_PORT_ERR
                };
                (is_active != was_active).then_some(kind)
            }
            PortEvent::Lid => Some(IBV_EVENT_LID_CHANGE),
            PortEvent::SubnetManager => Some(IBV_EVENT_SM_CHANGE),
            PortEvent::Gid => Some(IBV_EVENT_GID_CHANGE),
            PortEvent::Partitions => Some(IBV_EVENT_PKEY_CHANGE),
            PortEvent::Reregister => Some(IBV_EVENT_CLIENT_REREGISTER),
            _ => None,
        }
    }

    fn broadcast(&self, event_type: u32, port: u8) {
        // The union's `int`, on a little-endian CPU.
        let element = ptr::without_provenance_mut(port.into());
        for context in &self.contexts {
            context.events.push(ibv_async_event {
                element,
                event_type,
            });
        }
    }
}

fn of_qp(qp: &Qp, event: QpEvent) -> Option<u32> {
    match event {
        QpEvent::CommunicationEstablished => Some(IBV_EVENT_COMM_EST),
        QpEvent::SendQueueDrained => {
            (qp.settings().en_sqd_async_notify != 0).then_some(IBV_EVENT_SQ_DRAINED)
        }
        QpEvent::LastReceiveTaken => Some(IBV_EVENT_QP_LAST_WQE_REACHED),
        QpEvent::PathMigrated => Some(IBV_EVENT_PATH_MIG),
        QpEvent::PathMigrationFailed => Some(IBV_EVENT_PATH_MIG_ERR),
        QpEvent::Fatal => Some(IBV_EVENT_QP_FATAL),
        QpEvent::InvalidRequest => Some(IBV_EVENT_QP_REQ_ERR),
        QpEvent::AccessViolation => Some(IBV_EVENT_QP_ACCESS_ERR),
        _ => None,
    }
}

fn raise<T: Kind>(object: &Arc<Object<T>>, event_type: u32) {
    let element = object.handle().cast();
    object.owe(1);
    object.context.events.push(ibv_async_event {
        element,
        event_type,
    });
}

/// Waits for an event of the parent's device in vain, and would take it from the parent.
fn wait<T>(context: &Context, events: &EventQueue<T>) -> Result<T> {
    context.device.ensure_own()?;
    events.wait()
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ibv_get_async_event(
    context: *mut ibv_context,
    event: *mut ibv_async_event,
) -> c_int {
    // SAFETY: the program's promise.
    let taken = unsafe { Context::get(context) }.and_then(|context| wait(context, &context.events));
    // SAFETY: likewise.
    call::minus_one("ibv_get_async_event", || unsafe {
        call::output(event, taken?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_ack_async_event(event: *mut ibv_async_event) {
    // SAFETY: the program got the event, so its object is waiting for this.
    unsafe {
        let ibv_async_event {
            element,
            event_type,
        } = *event;
        match event_type {
            IBV_EVENT_CQ_ERR => Object::<Cq>::at(element.cast()).owe(-1),
            IBV_EVENT_SRQ_ERR | IBV_EVENT_SRQ_LIMIT_REACHED => {
                Object::<Srq>::at(element.cast()).owe(-1)
            }
            IBV_EVENT_QP_FATAL..=IBV_EVENT_PATH_MIG_ERR | IBV_EVENT_QP_LAST_WQE_REACHED => {
                Object::<Qp>::at(element.cast()).owe(-1);
            }
            _ => {}
        }
    }
}

#[repr(C)]
pub(super) struct Channel {
    c: UnsafeCell<ibv_comp_channel>,
    context: Arc<Context>,
    pub(super) events: EventQueue<*mut ibv_cq>,
}

// SAFETY: C's part changes under the device's lock, and any thread may use the CQs.
unsafe impl Send for Channel {}
// SAFETY: as above.
unsafe impl Sync for Channel {}

impl Channel {
    /// # Safety
    ///
    /// `handle` is null or a channel's.
    pub(super) unsafe fn share(
        handle: *mut ibv_comp_channel,
        context: &Context,
    ) -> Result<Option<Arc<Self>>> {
        let channel = handle.cast::<Self>();
        // SAFETY: the caller's promise; each channel is an `Arc`'s.
        unsafe {
            let Some(own) = channel.as_ref() else {
                return Ok(None);
            };
            context.ensure_is(&own.context)?;
            Arc::increment_strong_count(channel);
            Ok(Some(Arc::from_raw(channel)))
        }
    }

    /// Counts a CQ in or out, under the device's lock.
    pub(super) fn count(&self, _: &mut State, change: c_int) {
        // SAFETY: only the holder of that lock writes it.
        unsafe { (*self.c.get()).refcnt += change };
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_comp_channel(
    handle: *mut ibv_context,
) -> *mut ibv_comp_channel {
    call::pointer("ibv_create_comp_channel", || {
        // SAFETY: the program's promise.
        let (context, events) = (unsafe { Context::share(handle) }?, EventQueue::new()?);
        let c = UnsafeCell::new(ibv_comp_channel {
            context: handle,
            fd: events.fd(),
            refcnt: 0,
        });
        Ok(Arc::into_raw(Arc::new(Channel { c, context, events }))
            .cast_mut()
            .cast())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    // SAFETY: the program's promise; it gives up its reference.
    call::errno("ibv_destroy_comp_channel", || unsafe {
        let own = call::input(channel.cast::<Channel>())?;
        let core = own.context.device.lock();
        let is_free = (*channel).refcnt == 0 || core.is_err();
        ensure(is_free, EBUSY, "completion queues still use it")?;
        drop(Arc::from_raw(channel.cast::<Channel>()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    cq: *mut *mut ibv_cq,
    cq_context: *mut *mut c_void,
) -> c_int {
    // SAFETY: the program's promise. The CQ stays until the event is acknowledged.
    unsafe {
        let taken =
            call::input(channel.cast::<Channel>()).and_then(|own| wait(&own.context, &own.events));
        call::minus_one("ibv_get_cq_event", || {
            call::output(cq, taken?)?;
            call::output(cq_context, (*taken?).cq_context)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_ack_cq_events(cq: *mut ibv_cq, count: c_uint) {
    // SAFETY: the program's promise.
    unsafe { Object::<Cq>::at(cq.cast()) }.owe(count.cast_signed().wrapping_neg());
}
