//! The card's own queues, as verbs has them. A [`QueueSet`](crate::queue::QueueSet) is built of the
//! same parts, and is the safe way to use them.
//!
//! Here nothing owns the memory that a request names, so posting is `unsafe`. In return a queue
//! pair may complete its sends and its receives on different queues, a shared receive queue may
//! serve any of them, and a request is plain data. Each object may be on a core of its own, and is
//! destroyed when it and its users have been dropped.
//!
//! ```
//! use bareverbs_hal::Platform;
//! use bareverbs_mlx4::verbs::{CompletionQueue, QpAttributes, QpMask, QueuePair};
//! use bareverbs_mlx4::{Device, Error, Pd, queue::QpOptions, queue::QpState};
//!
//! fn in_init<P: Platform>(
//!     device: &mut Device<P>,
//!     pd: &Pd,
//!     [sends, receives]: [&CompletionQueue<P>; 2],
//! ) -> Result<QueuePair<P>, Error> {
//!     let qp = QueuePair::create(device, pd, &QpOptions::reliable(), sends, receives, None)?;
//!     let mask = QpMask::STATE | QpMask::PKEY_INDEX | QpMask::ACCESS_FLAGS;
//!     let pending = device.modify_qp(qp.handle(), &QpAttributes::new(QpState::Init), mask)?;
//!     device.wait(pending).map(|()| qp)
//! }
//! ```

pub(crate) mod arming;
pub(crate) mod context;
pub(crate) mod cq;
pub(crate) mod cqe;
pub(crate) mod event;
pub(crate) mod handle;
pub(crate) mod hardware;
pub(crate) mod modify;
pub(crate) mod options;
pub(crate) mod path;
pub(crate) mod probe;
pub(crate) mod qp;
pub(crate) mod record;
pub(crate) mod ring;
pub(crate) mod route;
pub(crate) mod rq;
pub(crate) mod sge;
pub(crate) mod signal;
pub(crate) mod sq;
pub(crate) mod srq;
#[cfg(feature = "srq")]
pub(crate) mod srq_options;
pub(crate) mod status;
pub(crate) mod supervise;
mod transition;
pub(crate) mod uar;
pub(crate) mod wc;
pub(crate) mod worklist;
pub(crate) mod wqe;
pub(crate) mod wr;

use core::sync::atomic;

pub use self::cq::CompletionQueue;
pub use self::modify::QpAttributes;
pub use self::options::QpSizes;
pub use self::qp::QueuePair;
pub use self::srq::SharedReceiveQueue;
pub use self::wc::Wc;
pub use self::wr::{Gather, SendWr, WrOpcode};
pub use crate::hw::QpMask;

/// Whether there can be shared receive queues and XRC. If not, their branches compile to nothing.
pub(crate) const WITH_SRQ: bool = cfg!(feature = "srq");
