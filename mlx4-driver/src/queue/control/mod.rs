//! What a device does for its queues: making, changing and destroying them.

mod context;
mod create;
mod hardware;
mod modify;
mod query;
mod record;
mod registry;
mod sets;
mod shared;

pub(super) use create::commands_to_start;
pub use hardware::XrcDomain;
pub(super) use hardware::{CqHardware, QpHardware, RingMemory, SrqHardware};
pub use query::QpStatus;
pub use record::QpState;
pub(crate) use registry::Registry;
