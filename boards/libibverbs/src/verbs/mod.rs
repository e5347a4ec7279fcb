//! The calls of libibverbs. Those that its header has inline are here too, but are not symbols.
//!
//! | Job | Files |
//! |---|---|
//! | Devices | `context`, `query`, `tables`, `events` |
//! | Memory and addresses | `memory`, `window`, `ah` |
//! | Queues | `cq`, `cq_ex`, `srq`, `xrcd`, `qp`, `modify`, `multicast` |
//! | The data path, which takes only the locks of its own queues | `post`, `poll` |
//! | The life of each object | `object` |
//! | The rest of the symbols | `names`, `absent` |
//!
//! Locks are taken in this order: the device, a CQ, a queue pair, an SRQ.

#![allow(missing_docs, reason = "rdma-core's manual describes each call")]

mod absent;
pub(crate) mod ah;
mod context;
mod cq;
mod cq_ex;
mod events;
mod memory;
mod modify;
mod multicast;
mod names;
mod object;
mod poll;
mod post;
mod qp;
mod query;
mod srq;
mod tables;
mod window;
mod xrcd;

use alloc::collections::BTreeMap;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;

use bareverbs::driver::{CqNumber, SrqNumber};

pub use self::{
    absent::*, ah::*, context::*, cq::*, cq_ex::*, events::*, memory::*, modify::*, multicast::*,
    names::*, poll::*, post::*, qp::*, query::*, srq::*, tables::*, window::*, xrcd::*,
};
use object::{Live, Object};

/// What this library keeps under the device's lock.
#[derive(Default)]
pub(crate) struct State {
    contexts: Vec<Arc<Context>>,
    /// Every object that the program has, oldest first.
    objects: BTreeMap<u64, Arc<dyn Live>>,
    made: u64,
    cqs: BTreeMap<u32, Weak<Object<Cq>>>,
    srqs: BTreeMap<u32, Weak<Object<Srq>>>,
    /// An XRC target may be open several times.
    qps: BTreeMap<u32, Vec<Weak<Object<Qp>>>>,
    /// The XRC domains that files name.
    domains: BTreeMap<(u64, u64), Weak<Domain>>,
    /// For each port, whether it was last said to be active.
    active: [bool; 2],
}

impl State {
    fn cq(&self, number: CqNumber) -> Option<Arc<Object<Cq>>> {
        self.cqs.get(&number.get())?.upgrade()
    }

    fn srq(&self, number: SrqNumber) -> Option<Arc<Object<Srq>>> {
        self.srqs.get(&number.get())?.upgrade()
    }

    fn qps(&self, qpn: u32) -> impl Iterator<Item = Arc<Object<Qp>>> {
        self.qps
            .get(&qpn)
            .into_iter()
            .flatten()
            .filter_map(Weak::upgrade)
    }
}
