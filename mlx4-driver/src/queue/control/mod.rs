//! What a device does for its queues: making, changing and destroying them.

mod context;
mod create;
mod drain;
mod faults;
mod hardware;
mod modify;
mod notice;
mod query;
mod record;
mod registry;
mod sets;
#[cfg(feature = "srq")]
mod shared;
mod supervise;

pub(super) use create::commands_to_start;
pub use hardware::XrcDomain;
pub(super) use hardware::{CqHardware, Number, QpHardware, RingMemory, SrqHardware};
pub(crate) use notice::Notice;
pub use query::QpStatus;
pub(super) use record::QpRecord;
pub use record::QpState;
pub(crate) use registry::Registry;
pub use supervise::{SendReport, Sends};
