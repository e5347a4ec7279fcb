//! Memory windows: keys to part of exposed memory, granted and withdrawn by work requests.

use core::fmt;

use super::RemoteSlice;
use super::grant::Grants;
use crate::{Access, RemoteKey};

/// How a window is tied down, and how it is withdrawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum WindowKind {
    /// Works on every queue pair of the domain. Each bind replaces the last.
    Type1,
    /// Works only on the queue pair that bound it, and must be invalidated, by this node or by the
    /// peer, before it is bound again.
    Type2,
}

/// A key that can be bound to any part of one [`Exposed`](crate::Exposed) memory, with no firmware command.
///
/// It can be bound 255 times, each under a new key. Revoking or dropping the memory withdraws it.
pub struct Window {
    pub(crate) grants: Grants,
    pub(crate) kind: WindowKind,
    /// The memory under it, by the region's own key.
    pub(crate) region: RemoteSlice,
    pub(crate) region_access: Access,
}

impl Window {
    /// The key of the latest bind.
    pub fn key(&self) -> RemoteKey {
        self.grants.latest_key()
    }

    /// How many more times it can be bound.
    pub fn grants_left(&self) -> u32 {
        self.grants.left()
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window")
            .field("kind", &self.kind)
            .field("key", &self.key())
            .finish_non_exhaustive()
    }
}
