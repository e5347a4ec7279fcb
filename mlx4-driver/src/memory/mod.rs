//! Memory that the card may use, and the rules for who may touch it when.
//!
//! A [`Buffer`] is for this node's own requests, and is a slice whenever the program holds it.
//! [`Exposed`] memory is open to a peer, so it is reached by copy. A [`Region`] is a bare key over
//! memory that Rust's ownership does not cover.

mod buffer;
mod domain;
pub(crate) mod entry;
mod exposed;
pub(crate) mod fast;
pub(crate) mod grant;
pub(crate) mod paging;
mod read_only;
mod region;
pub(crate) mod registration;
mod remote;
mod window;

pub use buffer::{Buffer, Chunks};
pub use domain::Pd;
pub use exposed::Exposed;
pub use fast::FastRegion;
pub use paging::PageList;
pub use read_only::ReadOnly;
pub use region::Region;
pub use remote::RemoteSlice;
pub use window::{Window, WindowKind};
