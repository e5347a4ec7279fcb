//! Completion queues.

use alloc::sync::Arc;
use core::ffi::{c_int, c_void};
use core::time::Duration;

use bareverbs::driver::queue::Wake;
use bareverbs::driver::verbs::CompletionQueue;

use super::object::{Kind, Object};
use super::{Channel, Context, Poller, extended};
use crate::abi::*;
use crate::call;
use crate::device::Core;
use crate::error::{Result, ensure};
use crate::lock::SpinLock;

pub(super) struct Cq {
    pub(super) poller: SpinLock<Poller>,
    channel: Option<Arc<Channel>>,
    /// Held from `ibv_start_poll` to `ibv_end_poll`, with the completion that the program is at.
    pub(super) current: SpinLock<ibv_wc>,
}

impl Kind for Cq {
    /// It starts with an `ibv_cq`.
    type C = ibv_cq_ex;

    fn release(cq: &Object<Self>, core: &mut Core) -> Result<()> {
        core.verbs.cqs.remove(&cq.poller.lock().ring.number().get());
        if let Some(channel) = &cq.channel {
            let queued = channel.events.withdraw(|&event| event == cq.c().cast());
            cq.owe(-(queued.len() as i32));
            channel.count(&mut core.verbs, -1);
        }
        Ok(())
    }
}

impl Object<Cq> {
    /// Queues a completion event.
    pub(super) fn announce(&self, poller: &mut Poller) {
        if let Some(channel) = &self.channel {
            poller.report_one();
            self.owe(1);
            channel.events.push(self.c().cast());
        }
    }
}

fn entries(wanted: u32) -> Result<u32> {
    ensure(
        wanted != 0,
        EINVAL,
        "a completion queue needs at least one entry",
    )
    .map(|()| wanted)
}

/// # Safety
///
/// The pointers are those of a call from C.
pub(super) unsafe fn create(
    context: *mut ibv_context,
    attr: &ibv_cq_init_attr_ex,
) -> Result<*mut ibv_cq_ex> {
    // SAFETY: the caller's promise.
    let own = unsafe { Context::share(context) }?;
    // SAFETY: likewise.
    let (channel, entries) = (
        unsafe { Channel::share(attr.channel, &own) }?,
        entries(attr.cqe)?,
    );
    ensure(
        attr.comp_vector == 0,
        EINVAL,
        "there is only one completion vector",
    )?;
    let core = &mut *own.device.lock()?;
    let ring = core.run(|device| CompletionQueue::create(device, entries))?;
    let (number, cqe) = (ring.number(), ring.capacity() as c_int);
    channel
        .iter()
        .for_each(|channel| channel.count(&mut core.verbs, 1));
    let cq = Cq {
        poller: SpinLock::new(Poller::new(ring)),
        channel,
        current: SpinLock::default(),
    };
    let cq = Object::create(core, &own, cq, |handle| ibv_cq_ex {
        context,
        channel: attr.channel,
        cq_context: attr.cq_context,
        handle,
        cqe,
        ..extended()
    });
    core.verbs.cqs.insert(number.get(), Arc::downgrade(&cq));
    Ok(cq.handle())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    cqe: c_int,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    comp_vector: c_int,
) -> *mut ibv_cq {
    let attr = ibv_cq_init_attr_ex {
        cqe: cqe.cast_unsigned(),
        cq_context,
        channel,
        comp_vector: comp_vector.cast_unsigned(),
        ..Default::default()
    };
    // SAFETY: the program's promise.
    call::pointer("ibv_create_cq", || unsafe { create(context, &attr) }).cast()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
    // SAFETY: the program's promise.
    call::errno("ibv_destroy_cq", || unsafe {
        Object::<Cq>::destroy(cq.cast())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_resize_cq(cq: *mut ibv_cq, cqe: c_int) -> c_int {
    call::errno("ibv_resize_cq", || {
        // SAFETY: the program's promise.
        let (own, entries) = (
            unsafe { Object::<Cq>::get(cq.cast()) }?,
            entries(cqe.cast_unsigned())?,
        );
        let core = &mut *own.lock_device()?;
        core.run(|device| {
            let mut poller = own.poller.lock();
            if poller.empty_ring() > entries as usize {
                return Err(bareverbs::DeviceError::Invalid(
                    "more completions than that are waiting",
                ));
            }
            poller.ring.resize(device, entries)
        })?;
        let mut poller = own.poller.lock();
        // The card's marker would otherwise count as a waiting entry.
        poller.empty_ring();
        // SAFETY: only the holder of the device's lock writes it.
        unsafe { (*cq).cqe = poller.ring.capacity() as c_int };
        Ok(())
    })
}

pub unsafe extern "C" fn ibv_modify_cq(cq: *mut ibv_cq, attr: *mut ibv_modify_cq_attr) -> c_int {
    call::errno("ibv_modify_cq", || {
        // SAFETY: the program's promise.
        let (own, attr) = unsafe { (Object::<Cq>::get(cq.cast())?, call::input(attr)?) };
        ensure(
            attr.attr_mask == IBV_CQ_ATTR_MODERATE,
            EINVAL,
            "only moderation can be set",
        )?;
        let (count, delay) = (
            attr.moderate.cq_count,
            Duration::from_micros(attr.moderate.cq_period.into()),
        );
        (own.lock_device()?).run(|device| own.poller.lock().ring.moderate(device, count, delay))
    })
}

pub unsafe extern "C" fn ibv_req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    call::errno("ibv_req_notify_cq", || {
        // SAFETY: the program's promise.
        let own = unsafe { Object::<Cq>::at(cq.cast()) };
        own.context.device.ensure_own()?;
        let mut poller = own.poller.lock();
        match solicited_only {
            // The card would do so for those entries, if it still had them.
            0 if poller.has_unreported() => own.announce(&mut poller),
            0 => poller.ring.arm(Wake::Any),
            _ => poller.ring.arm(Wake::Solicited),
        }
        Ok(())
    })
}
