//! The data plane: queue pairs, shared receive queues and their completions.
//!
//! A [`QueueSet`] holds everything that one core needs to move data. Its [`Device`](crate::Device)
//! creates, connects and destroys the queues in it; posting and polling need only the set.
//!
//! ```
//! use bareverbs_hal::Platform;
//! use bareverbs_mlx4::queue::{Qp, QueueSet, Request};
//! use bareverbs_mlx4::{Buffer, RemoteSlice};
//!
//! /// Writes `data` to the peer, and gives it back when the peer has it.
//! fn put<P: Platform>(set: &mut QueueSet<P>, qp: Qp, data: Buffer, to: RemoteSlice) -> Option<Buffer> {
//!     if let Err(refused) = set.post(qp, Request::write(data, to)) {
//!         return Some(refused.value);
//!     }
//!     loop {
//!         if let Some(completion) = set.poll() {
//!             return completion.into_buffer();
//!         }
//!     }
//! }
//! ```
//!
//! # Safe code cannot race the card
//!
//! A posted buffer has moved into the set, so it cannot be read or written,
//!
//! ```compile_fail,E0382
//! # use bareverbs_mlx4::{Buffer, queue::*};
//! # fn f<P: bareverbs_hal::Platform>(set: &mut QueueSet<P>, qp: Qp, buffer: Buffer) {
//! let _ = set.receive(qp, 0, buffer);
//! let first = buffer[0];
//! # }
//! ```
//!
//! freed,
//!
//! ```compile_fail,E0382
//! # use bareverbs_mlx4::{Buffer, queue::*};
//! # fn f<P: bareverbs_hal::Platform>(set: &mut QueueSet<P>, qp: Qp, buffer: Buffer) {
//! let _ = set.post(qp, Request::send(buffer));
//! drop(buffer);
//! # }
//! ```
//!
//! or borrowed from before:
//!
//! ```compile_fail,E0505
//! # use bareverbs_mlx4::{Buffer, queue::*};
//! # fn f<P: bareverbs_hal::Platform>(set: &mut QueueSet<P>, qp: Qp, mut buffer: Buffer) {
//! let bytes = &mut buffer[..];
//! let _ = set.post(qp, Request::send(buffer));
//! bytes[0] = 1;
//! # }
//! ```
//!
//! Memory that is merely named takes `unsafe`,
//!
//! ```compile_fail,E0277
//! # use bareverbs_mlx4::{Buffer, queue::*};
//! # fn f<P: bareverbs_hal::Platform>(set: &mut QueueSet<P>, qp: Qp, buffer: Buffer) {
//! let _ = set.receive(qp, 0, Segment::from(&buffer));
//! # }
//! ```
//!
//! and the card never writes to what may be shared:
//!
//! ```compile_fail,E0277
//! # use bareverbs_mlx4::{ReadOnly, RemoteSlice, queue::*};
//! # fn f<P: bareverbs_hal::Platform>(set: &mut QueueSet<P>, qp: Qp, shared: ReadOnly, from: RemoteSlice) {
//! let _ = set.post(qp, Request::read(shared, from));
//! # }
//! ```

mod completion;
pub(crate) mod context;
pub(crate) mod cq;
mod diagnosis;
mod event;
mod footprint;
pub(crate) mod handle;
pub(crate) mod hardware;
mod keys;
pub(crate) mod mad;
pub(crate) mod options;
mod path;
mod payload;
mod poll;
mod post_receive;
mod post_send;
mod probe;
pub(crate) mod record;
mod request;
pub(crate) mod ring;
mod route;
pub(crate) mod rq;
pub(crate) mod set;
pub(crate) mod signal;
pub(crate) mod slab;
pub(crate) mod sq;
pub(crate) mod srq;
#[cfg(feature = "srq")]
mod srq_options;
pub(crate) mod status;
pub(crate) mod supervise;
pub(crate) mod uar;
pub(crate) mod wqe;

/// Whether there can be shared receive queues and XRC. If not, their branches compile to nothing.
pub(crate) const WITH_SRQ: bool = cfg!(feature = "srq");

pub use crate::error::{Failure, PostError, Verb};
pub use crate::hw::QpState;
pub use completion::{Completion, CompletionOpcode, GRH_LEN, Sender};
pub use diagnosis::{Diagnosis, Finding, Outstanding};
pub use event::QpEvent;
pub use footprint::Footprint;
pub use handle::{Qp, Srq};
pub use hardware::XrcDomain;
pub use mad::{MadQp, MadQueues, ReceivedMad};
pub use options::{QpOptions, SetOptions};
#[cfg(feature = "roce")]
pub use path::Ethernet;
pub use path::{Destination, Global, Path};
pub use payload::{Payload, Safe, Segment, Sink};
pub use post_send::{Batch, Posted};
pub use probe::Probe;
pub use request::{Request, operation};
pub use route::Route;
pub(crate) use rq::OVERFLOW_BYTES;
pub use set::{QueueSet, Wake};
#[cfg(feature = "srq")]
pub use srq_options::SrqOptions;
pub use status::QpStatus;
pub use supervise::{SendReport, Sends};
