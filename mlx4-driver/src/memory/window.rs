//! Memory windows: keys to part of exposed memory, granted and withdrawn by work requests.

use core::fmt;

use bareverbs_hal::Platform;

use super::entry::Shape;
use super::grant::Grants;
use super::registration::{Registration, standing_entry};
use super::{Access, Buffer, Exposed, MemoryError, RemoteSlice};
use crate::command::Provisional;
use crate::queue::{Qp, QueueSet, Request};
use crate::{Device, Error, Feature, LocalKey, Pending, RemoteKey};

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

/// A key that can be bound to any part of one [`Exposed`] memory, with no firmware command.
///
/// It can be bound 255 times, each under a new key. Revoking or dropping the memory withdraws it.
pub struct Window {
    grants: Grants,
    kind: WindowKind,
    /// The memory under it, by the region's own key.
    region: RemoteSlice,
    region_access: Access,
}

/// Before it has been created, a bind only fails.
impl Provisional for Window {}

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

impl<P: Platform> Device<P> {
    /// Makes an unbound window on `memory`, which was exposed with [`Access::BIND`].
    pub fn create_window(
        &mut self,
        memory: &Exposed<P>,
        kind: WindowKind,
    ) -> Result<Pending<Window>, Error> {
        let type_2 = kind == WindowKind::Type2;
        let feature = if type_2 {
            Feature::MemoryWindowType2
        } else {
            Feature::MemoryWindow
        };
        self.capabilities().require(feature)?;
        MemoryError::check_rights(Access::BIND, memory.access)?;
        let parent = standing_entry(&memory.region.backing)?;
        let mut backing = self.own(Registration::default())?;
        let pending = self.enter_child(&mut backing, parent, Shape::Window { type_2 })?;
        let (region, region_access) = (memory.remote(), memory.access);
        Ok(pending.with(Window {
            grants: Grants::new(backing),
            kind,
            region,
            region_access,
        }))
    }
}

impl<P: Platform> QueueSet<P> {
    /// Opens `len` bytes from `offset` of a window's memory to peers, under a new key.
    ///
    /// The request completes with `id`. A later send on the same queue pair may already carry the
    /// returned slice.
    pub fn bind(
        &mut self,
        qp: Qp,
        id: u64,
        window: &mut Window,
        offset: usize,
        len: usize,
        access: Access,
    ) -> Result<RemoteSlice, Error> {
        if access.writes() && !window.region_access.writes() {
            MemoryError::check_rights(Access::LOCAL_WRITE, window.region_access)?;
        }
        if len == 0 && window.kind == WindowKind::Type2 {
            return Err(MemoryError::Empty.into());
        }
        let slice = RemoteSlice {
            key: window.grants.next_key(access)?,
            ..window.region.part(offset, len)?
        };
        self.post_bind(qp, id, window, slice, access)?;
        window.grants.posted();
        Ok(slice)
    }

    /// Closes a window. The request completes with `id`.
    pub fn unbind(&mut self, qp: Qp, id: u64, window: &mut Window) -> Result<(), Error> {
        let nothing = RemoteSlice {
            key: window.grants.idle_key(),
            len: 0,
            ..window.region
        };
        match window.kind {
            WindowKind::Type1 => self.post_bind(qp, id, window, nothing, Access::empty()),
            WindowKind::Type2 => self.invalidate_latest(qp, id, &window.grants),
        }
    }

    fn post_bind(
        &mut self,
        qp: Qp,
        id: u64,
        window: &Window,
        slice: RemoteSlice,
        access: Access,
    ) -> Result<(), Error> {
        self.check_grants(qp, &window.grants)?;
        let region_key = LocalKey::new(window.region.key.get());
        let request = Request::bind(slice, region_key, access, window.kind == WindowKind::Type2)
            .id(id)
            .holding(Buffer::keep_alive(window.grants.backing.clone()));
        // SAFETY: the window is alive until the request completes. The card keeps the bind inside
        // the exposed region, and gives the window up before that.
        Ok(unsafe { self.post_raw(qp, request) }?)
    }
}
