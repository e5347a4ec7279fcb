//! The device's life in a process: its first use, its thread, `fork` and `exit`.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::ptr;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use core::time::Duration;
use std::sync::{Once, OnceLock};
use std::thread;

use bareverbs::hal::Notifier;
use bareverbs_sim::{Member, Undisturbed};

use super::{Mutex, logging, open};
use crate::abi::{EAGAIN, ENODEV};
use crate::call::guarded;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::{cm, verbs};

/// What a [`Device`] has beside its card.
pub(crate) struct Host {
    /// Its place on a simulated fabric, unless the card is real.
    pub(crate) member: Option<Arc<Member>>,
    /// What its thread sleeps on, if the card has interrupts.
    notifier: Option<Notifier>,
}

impl Host {
    /// Has the node polled soon.
    pub(crate) fn wake(&self) {
        self.notifier.iter().for_each(Notifier::notify);
    }
}

#[derive(Default)]
struct Process {
    opening: Mutex<()>,
    device: OnceLock<&'static Device>,
}

/// A child of a fork starts again from null, since its parent's locks may be held.
static PROCESS: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());

fn process() -> Option<&'static Process> {
    // SAFETY: it is null or leaked.
    unsafe { PROCESS.load(Acquire).as_ref() }
}

pub(crate) fn device() -> Result<&'static Device> {
    static HOOKS: Once = Once::new();
    HOOKS.call_once(|| {
        logging::start();
        // SAFETY: the handler only touches atomics, and the library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(after_fork)) };
    });
    let process = loop {
        match process() {
            Some(process) => break process,
            None => {
                _ = PROCESS.compare_exchange(
                    ptr::null_mut(),
                    Box::leak(Box::default()),
                    AcqRel,
                    Acquire,
                )
            }
        }
    };
    let _alone = process.opening.lock();
    if let Some(device) = process.device.get() {
        return Ok(device);
    }
    // The threads that this starts take none of the program's signals.
    let _undisturbed = Undisturbed::begin();
    let device = guarded(start)?;
    Ok(process.device.get_or_init(|| device))
}

fn start() -> Result<&'static Device> {
    let (core, member) = open::from_environment().map_err(|error| {
        log::error!("{error}");
        Error::new(ENODEV, "the card cannot be started")
    })?;
    let notifier = core.node.notifier().cloned();
    let device = &*Box::leak(Box::new(Device::new(core, Host { member, notifier })));
    let spawned = thread::Builder::new()
        .name("bareverbs".into())
        .spawn(|| serve(device));
    spawned.map_err(|_| Error::new(EAGAIN, "cannot start a thread"))?;
    Ok(device)
}

/// The program has found nothing to do. A simulated card, unlike a real one, may need its CPU.
/// Says whether that has taken any time.
#[inline(never)]
pub(crate) extern "C" fn idle() -> bool {
    let device = process().and_then(|process| process.device.get());
    let member = device.and_then(|device| device.host.member.as_ref());
    member.is_some_and(|member| super::contain(|| Ok(member.idle())).unwrap_or(false))
}

/// Answers the fabric and delivers events, whatever the program does.
fn serve(device: &Device) {
    loop {
        let turn = guarded(|| {
            let mut core = device.core.lock();
            let next = core.progress();
            let (until, now) = (core.node.arm(next), core.node.now());
            drop(core);
            match &device.host.notifier {
                Some(notifier) if until > now => _ = notifier.wait(until),
                // The lock is not fair, so whoever waits for it is given a chance.
                _ if until <= now => thread::yield_now(),
                _ => thread::sleep(until.since(now)),
            }
            Ok(())
        });
        if turn.is_err() {
            thread::sleep(Duration::from_millis(100));
        }
    }
}

extern "C" fn after_fork() {
    if let Some(device) = process().and_then(|process| process.device.get()) {
        device.is_inherited.store(true, Relaxed);
    }
    PROCESS.store(ptr::null_mut(), Relaxed);
}

/// Later than any `atexit` handler, which may still use the device.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

/// Does what a kernel would for a process that has gone.
extern "C" fn at_exit() {
    let Some(device) = process().and_then(|process| process.device.get()) else {
        return;
    };
    _ = guarded(|| {
        // A signal handler may call `exit` while its own thread holds the lock.
        let Some(mut core) = device.core.lock_within(Duration::from_secs(1)) else {
            return Ok(());
        };
        cm::shutdown(&mut core);
        match &device.host.member {
            Some(member) => member.flush(),
            None => {
                _ = verbs::withdraw_windows(&mut core);
                core.node.shutdown()?;
            }
        }
        Ok(())
    });
}
