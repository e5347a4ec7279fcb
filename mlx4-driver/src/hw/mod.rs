//! The card's own constants and codes, with no logic.

mod access;
mod feature;
mod opcode;
mod qp_state;
mod registers;

pub use access::Access;
pub use feature::Feature;
pub use opcode::{Opcode, Status};
pub use qp_state::{QpMask, QpState};
pub(crate) use registers::{ALL_ONES, DOORBELL_BAR, Page, REGISTER_BAR};

/// The card's page size, whatever the host's.
pub(crate) const PAGE: usize = 4096;
pub(crate) const MAILBOX_BYTES: usize = 4096;
pub(crate) const EQE_BYTES: usize = 32;
