//! What the library needs of firmware: a card. There are no threads, so whatever waits polls it.

use alloc::boxed::Box;
use core::ffi::{CStr, c_int};
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use core::str::FromStr;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use core::sync::atomic::{AtomicI32, AtomicUsize};
use core::time::Duration;

use bareverbs::driver::LinkLayer;
use bareverbs::driver::queue::Path;
use bareverbs::hal::CoherentBus;
use bareverbs::verbs_cm::{IpHeader, Target};
use bareverbs::{Config, Gid, IpAddress, Platform, PortNumber, PortSpace};

use crate::abi::{EBUSY, ENODEV, EOPNOTSUPP};
use crate::card::Card;
use crate::cm::Lookup;
use crate::cm::abi::AF_INET6;
use crate::device::Device;
use crate::error::{Error, Result, ensure};
use crate::lock::SpinLock;
pub(crate) use crate::lock::{Held as MutexGuard, SpinLock as Mutex};

pub(crate) type PthreadMutex = [u8; 0];
pub(crate) type PthreadCond = [u8; 0];

static DEVICE: SpinLock<Option<&'static Device>> = SpinLock::new(None);

/// The `errno` of the freestanding header.
#[unsafe(export_name = "bareverbs_errno")]
static ERRNO: AtomicI32 = AtomicI32::new(0);

/// Starts the card behind C's calls, with these IP `addresses`, and waits until it runs.
pub fn start(
    platform: impl Platform<Bus = CoherentBus>,
    config: &Config,
    addresses: &[IpAddress],
) -> Result<()> {
    ensure(device().is_err(), EBUSY, "the library has a card already")?;
    // SAFETY: that is its own bus.
    let core = Device::start(
        unsafe { Card::new(platform) },
        config,
        PortNumber::One,
        addresses,
    )?;
    *DEVICE.lock() = Some(Box::leak(Box::new(Device::new(core, Host))));
    Ok(())
}

pub(crate) fn device() -> Result<&'static Device> {
    (*DEVICE.lock()).ok_or(Error::new(ENODEV, "the firmware has started no card"))
}

/// Gives the node a turn. Calls that block or find nothing to do call this themselves. Says whether
/// there is a node.
pub fn idle() -> bool {
    device().map(|device| device.core.lock().progress()).is_ok()
}

pub(crate) struct Host;

impl Host {
    pub(crate) fn wake(&self) {}

    // Firmware has no addresses but its card's, and shares no ports with anybody.

    pub(crate) fn shares_address(&self, _: IpAddr) -> bool {
        false
    }

    pub(crate) fn claim_port(&self, _: PortSpace, _: u16) -> Result<Option<PortClaim>> {
        Ok(Some(PortClaim))
    }

    pub(crate) fn find_port(&self, _: PortSpace, _: u16, _: LinkLayer) -> Result<Option<Target>> {
        Ok(None)
    }

    pub(crate) fn translate(&self, _: &mut IpHeader, _: Gid) {}

    pub(crate) fn check_path(&self, _: &Path) -> Result<()> {
        Ok(())
    }

    pub(crate) fn is_alive(&self, _: Gid) -> Option<bool> {
        None
    }
}

pub(crate) struct PortClaim;

/// Firmware has no resolver, so hosts and services are numbers.
pub(crate) fn look_up(question: &Lookup<'_>) -> core::result::Result<SocketAddr, c_int> {
    const EAI_NONAME: c_int = -2;
    fn parse<T: FromStr>(text: &CStr) -> core::result::Result<T, c_int> {
        let number = text.to_str().ok().and_then(|text| text.parse().ok());
        number.ok_or(EAI_NONAME)
    }
    let unnamed = match (
        question.family == c_int::from(AF_INET6),
        question.is_passive,
    ) {
        (false, true) => Ipv4Addr::UNSPECIFIED.into(),
        (false, false) => Ipv4Addr::LOCALHOST.into(),
        (true, true) => Ipv6Addr::UNSPECIFIED.into(),
        (true, false) => Ipv6Addr::LOCALHOST.into(),
    };
    let host = question.host.map_or(Ok(unnamed), parse)?;
    Ok(SocketAddr::new(
        host,
        question.service.map_or(Ok(0), parse)?,
    ))
}

pub(crate) struct Semaphore(AtomicUsize);

impl Semaphore {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self(AtomicUsize::new(0)))
    }

    pub(crate) fn fd(&self) -> c_int {
        -1
    }

    pub(crate) fn give(&self) {
        self.0.fetch_add(1, AcqRel);
    }

    pub(crate) fn take(&self) -> Result<()> {
        while self.0.load(Acquire) == 0 {
            idle();
        }
        self.try_take();
        Ok(())
    }

    pub(crate) fn try_take(&self) {
        _ = self
            .0
            .try_update(AcqRel, Acquire, |count| count.checked_sub(1));
    }
}

pub(crate) struct Uncancellable;

impl Uncancellable {
    pub(crate) fn begin() -> Self {
        Self
    }
}

/// A panic goes to the firmware's handler, which does not return.
#[inline]
pub(crate) fn contain<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    body()
}

pub(crate) fn set_errno(errno: c_int) {
    ERRNO.store(errno, Relaxed);
}

/// The failure of the call that was just made.
pub(crate) fn last_error(why: &'static str) -> Error {
    Error::new(ERRNO.load(Relaxed), why)
}

pub(crate) fn pause(_: Duration) {}

pub(crate) fn relax(_tries: u32) {
    core::hint::spin_loop();
}

pub(crate) fn file_identity(_fd: c_int) -> Result<(u64, u64)> {
    Err(Error::new(EOPNOTSUPP, "firmware has no files"))
}
