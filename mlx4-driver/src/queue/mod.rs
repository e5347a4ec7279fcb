//! The data plane for safe code: the queues of [`verbs`](crate::verbs), with owners for their buffers.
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
mod diagnosis;
mod footprint;
mod keys;
pub(crate) mod mad;
pub mod operation;
mod options;
mod payload;
mod poll;
mod post_receive;
mod post_send;
mod request;
pub(crate) mod set;
pub(crate) mod slab;
pub(crate) mod sleep;

pub use self::completion::Completion;
pub use self::diagnosis::{Diagnosis, Finding, Outstanding};
pub use self::footprint::Footprint;
pub use self::mad::{MadQp, MadQueues, ReceivedMad};
pub use self::options::SetOptions;
pub use self::payload::{Payload, Safe, Sink};
#[doc(hidden)]
pub use self::poll::Expected;
pub use self::post_send::{Batch, Posted};
pub use self::request::Request;
pub use self::set::QueueSet;
#[doc(hidden)]
pub use self::sleep::SetWaker;
pub use crate::error::{Failure, PostError, Verb};
pub use crate::hw::QpState;
pub use crate::verbs::cq::Wake;
pub use crate::verbs::event::QpEvent;
pub use crate::verbs::handle::{Qp, Srq};
pub use crate::verbs::hardware::XrcDomain;
pub use crate::verbs::options::QpOptions;
#[cfg(feature = "roce")]
pub use crate::verbs::path::Ethernet;
pub use crate::verbs::path::{Destination, Global, Path};
pub use crate::verbs::probe::Probe;
pub use crate::verbs::route::Route;
pub use crate::verbs::sge::Segment;
#[cfg(feature = "srq")]
pub use crate::verbs::srq_options::SrqOptions;
pub use crate::verbs::status::QpStatus;
pub use crate::verbs::supervise::{SendReport, Sends};
pub use crate::verbs::wc::{CompletionOpcode, GRH_LEN, Sender};
