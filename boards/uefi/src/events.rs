//! Code that the firmware calls while something else has control: on a timer, and as boot services end.

use core::ffi::c_void;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicBool, Ordering};
use core::time::Duration;

use uefi::Event;
use uefi::boot::{self, EventNotifyFn, EventType, TimerTrigger, Tpl};

static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// Whether the operating system already has the memory map, so that nothing may change it.
pub(crate) fn is_exiting() -> bool {
    IS_EXITING.load(Ordering::Relaxed)
}

/// An event with a function. Dropping it ends the calls.
pub(crate) struct Hook(Event);

impl Hook {
    /// # Safety
    ///
    /// `function` is safe to call with `context` until the hook is dropped.
    pub(crate) unsafe fn new(
        kind: EventType,
        level: Tpl,
        function: EventNotifyFn,
        context: NonNull<c_void>,
    ) -> uefi::Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { boot::create_event(kind, level, Some(function), Some(context)) }.map(Self)
    }
}

impl Drop for Hook {
    fn drop(&mut self) {
        // SAFETY: this is the event's last use.
        boot::close_event(unsafe { self.0.unsafe_clone() }).ok();
    }
}

/// Runs `body`, such as a boot loader, and keeps `state` going meanwhile.
///
/// `tick` is called every `period`, at `TPL_CALLBACK`: `body` must raise to that level while it
/// touches the same state. `exit` is called within `ExitBootServices`, while an IOMMU still
/// translates. There it may use a [`Uefi`](crate::Uefi), but neither drop it nor print.
pub fn resident<R>(
    period: Duration,
    tick: &dyn Fn(),
    exit: &dyn Fn(),
    body: impl FnOnce() -> R,
) -> uefi::Result<R> {
    let exit: &dyn Fn() = &|| {
        IS_EXITING.store(true, Ordering::Relaxed);
        exit();
    };
    let timer = EventType::TIMER | EventType::NOTIFY_SIGNAL;
    let ending = EventType::SIGNAL_EXIT_BOOT_SERVICES;
    // SAFETY: each context is a `&dyn Fn()` that outlives its hook.
    let (timer, _ending) = unsafe {
        (
            Hook::new(timer, Tpl::CALLBACK, call, NonNull::from(&tick).cast())?,
            Hook::new(ending, Tpl::NOTIFY, call, NonNull::from(&exit).cast())?,
        )
    };
    boot::set_timer(&timer.0, TimerTrigger::Periodic(period))?;
    Ok(body())
}

/// # Safety
///
/// `context` points at a `&dyn Fn()`.
unsafe extern "efiapi" fn call(_: Event, context: Option<NonNull<c_void>>) {
    if let Some(function) = context {
        // SAFETY: the caller's promise.
        unsafe { function.cast::<&dyn Fn()>().read()() }
    }
}
