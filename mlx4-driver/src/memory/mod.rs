//! Memory that the card may use, and the rules for who may touch it when.
//!
//! A [`Buffer`] is for this node's own requests, and is a slice whenever the program holds it.
//! [`Exposed`] memory is open to a peer, so it is reached by copy. A [`Region`] is a bare key over
//! memory that Rust's ownership does not cover.

mod access;
mod buffer;
mod domain;
mod entry;
mod error;
mod exposed;
mod fast;
mod grant;
mod keys;
mod local;
mod owner;
mod paging;
mod read_only;
mod region;
mod registration;
mod window;

pub use access::{Access, RemoteSlice};
pub use buffer::{Buffer, Chunks};
pub use domain::Pd;
pub use error::{MemoryError, Refused};
pub use exposed::Exposed;
pub use fast::FastRegion;
pub use paging::PageList;
pub use read_only::ReadOnly;
pub use region::Region;
pub use window::{Window, WindowKind};

pub(crate) use self::keys::KeyStates;
pub(crate) use crate::device::Home;
