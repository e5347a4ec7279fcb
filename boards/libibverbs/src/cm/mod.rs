//! The calls of librdmacm, over the node's [`verbs_cm`](bareverbs::verbs_cm).
//!
//! What a kernel would do is done under the device's lock, by `Cm`. Queue pairs are made and moved
//! outside it and on the program's threads, through the same calls as the program's own.
//!
//! | Job | Files |
//! |---|---|
//! | IDs, their options, and their events | `id`, `options`, `channel`, `event` |
//! | Addresses, ports and paths | `address`, `addrinfo`, `bind`, `resolve` |
//! | The program's side of a connection | `listen`, `connect`, `close`, `endpoint` |
//! | The peer's side, and time | `progress` |
//! | Queues and groups | `queues`, `transition`, `multicast` |

#![allow(missing_docs, reason = "rdma-core's manual describes each call")]

pub mod abi;
mod address;
mod addrinfo;
mod bind;
mod channel;
mod close;
mod connect;
mod endpoint;
mod event;
mod id;
mod listen;
mod multicast;
mod options;
mod progress;
mod queues;
mod resolve;
mod transition;

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, BTreeSet, VecDeque};
use core::ffi::c_int;
use core::ptr;

use bareverbs::{Instant, Node, ServiceId};

use crate::abi::{Fact, ibv_context, ibv_pd, ibv_xrcd};
use crate::card::Card;
use crate::device::{Core, Device};
use crate::error::{Error, Result};
use crate::{call, sys, verbs};
#[cfg(target_os = "linux")]
pub(crate) use address::socket_address;
pub use addrinfo::*;
pub use bind::*;
pub use channel::*;
pub use close::*;
pub use connect::*;
pub use endpoint::*;
pub use event::*;
pub use id::*;
pub use listen::*;
pub use multicast::*;
pub use options::*;
pub(crate) use progress::*;
pub use queues::*;
pub use resolve::*;
pub use transition::*;

/// What [`facts`](crate::abi::facts) takes from this library.
pub(crate) const FACTS: &[&[Fact]] = &[abi::STRUCTS, abi::UNIONS, abi::CONSTANTS];

/// What this library keeps under the device's lock.
#[derive(Default)]
pub(crate) struct State {
    shared: Option<Shared>,
    ids: BTreeMap<Id, Record>,
    /// By the index of the connection manager's own ID.
    connections: BTreeMap<usize, Id>,
    ports: BTreeMap<ServiceId, Port>,
    listeners: BTreeMap<ServiceId, Listening>,
    /// Those that wait for a path or a group.
    asking: BTreeSet<Id>,
    /// Oldest first.
    timewait: VecDeque<(Instant, Id)>,
    /// When to see whether peers and groups are still there.
    next_check: Option<Instant>,
    has_failed: bool,
}

impl State {
    fn record(&mut self, id: Id) -> &mut Record {
        let record = self.ids.get_mut(&id);
        record.expect("an ID leaves every table when it is destroyed")
    }
}

/// What all IDs have in common. It lasts as long as the process.
#[derive(Clone, Copy)]
struct Shared {
    device: &'static Device,
    context: *mut ibv_context,
    pd: *mut ibv_pd,
    /// Null until XRC needs it.
    xrcd: *mut ibv_xrcd,
}

impl Shared {
    fn get() -> Result<Self> {
        let device = Device::get()?;
        if let Some(shared) = device.lock()?.cm.shared {
            return Ok(shared);
        }
        // SAFETY: each call is given what the one before has made.
        unsafe {
            let list = made(verbs::ibv_get_device_list(ptr::null_mut()))?;
            let context = made(verbs::ibv_open_device(*list));
            verbs::ibv_free_device_list(list);
            let context = context?;
            let pd = made(verbs::ibv_alloc_pd(context))
                .inspect_err(|_| _ = verbs::ibv_close_device(context))?;
            let first = *device.lock()?.cm.shared.get_or_insert(Self {
                device,
                context,
                pd,
                xrcd: ptr::null_mut(),
            });
            if first.context != context {
                verbs::ibv_dealloc_pd(pd);
                verbs::ibv_close_device(context);
            }
            Ok(first)
        }
    }
}

/// The node and this library's state, under the lock.
struct Cm<'a> {
    node: &'a mut Node<Card>,
    state: &'a mut State,
    shared: Shared,
    host: &'static sys::Host,
}

impl<'a> Cm<'a> {
    /// None until the program has used this library.
    fn of(core: &'a mut Core) -> Option<Self> {
        let shared = core.cm.shared?;
        Some(Self {
            node: &mut core.node,
            state: &mut core.cm,
            shared,
            host: &shared.device.host,
        })
    }
}

fn locked<T>(device: &Device, body: impl FnOnce(&mut Cm<'_>) -> Result<T>) -> Result<T> {
    let mut core = device.lock()?;
    body(&mut Cm::of(&mut core).expect("an ID or a channel has been made"))
}

const VERB_FAILED: &str = "a call of libibverbs has failed";

/// The outcome of a verb that returns an object.
fn made<T>(object: *mut T) -> Result<*mut T> {
    match object.is_null() {
        true => Err(sys::last_error(VERB_FAILED)),
        false => Ok(object),
    }
}

/// The outcome of a verb that returns `errno`.
fn done(errno: c_int) -> Result<()> {
    crate::error::ensure(errno == 0, errno, VERB_FAILED)
}

/// Like [`call::minus_one`], for a `body` that may block. It guards the rest of its work itself.
fn blocking(name: &str, body: impl FnOnce() -> Result<()>) -> c_int {
    let outcome = body().map_err(|error: Error| call::fail(name, error));
    outcome.map_or(-1, |()| 0)
}

type DeviceList = [*mut ibv_context; 2];

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_get_devices(count: *mut c_int) -> *mut *mut ibv_context {
    let list = call::pointer("rdma_get_devices", || {
        let list: DeviceList = [Shared::get()?.context, ptr::null_mut()];
        Ok(Box::into_raw(Box::new(list)))
    });
    // SAFETY: the caller's promise. It may be null.
    _ = unsafe { call::output(count, c_int::from(!list.is_null())) };
    list.cast()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_free_devices(list: *mut *mut ibv_context) {
    if !list.is_null() {
        // SAFETY: it is from `rdma_get_devices`.
        drop(unsafe { Box::from_raw(list.cast::<DeviceList>()) });
    }
}
