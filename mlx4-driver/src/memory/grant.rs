//! What windows and fast regions share: an MPT entry to which work requests give new keys.

use bareverbs_hal::Platform;

use super::registration::{Registration, standing_entry};
use super::{Access, Buffer, MemoryError};
use crate::device::Owned;
use crate::queue::{Qp, QueueSet, Request};
use crate::{Error, RemoteKey};

pub(super) struct Grants {
    pub(super) backing: Owned<Registration>,
    made: u8,
}

impl Grants {
    pub(super) fn new(backing: Owned<Registration>) -> Self {
        Self { backing, made: 0 }
    }

    /// A work request may change only the low byte of a key.
    fn key_of(&self, grant: u8) -> RemoteKey {
        let [a, b, c, low] = self.backing.key().to_be_bytes();
        RemoteKey::new(u32::from_be_bytes([a, b, c, low.wrapping_add(grant)]))
    }

    /// The key that the entry was made with, which no grant has.
    pub(super) fn idle_key(&self) -> RemoteKey {
        self.key_of(0)
    }

    pub(super) fn latest_key(&self) -> RemoteKey {
        self.key_of(self.made)
    }

    pub(super) fn left(&self) -> u32 {
        (u8::MAX - self.made).into()
    }

    /// The key for a grant of `access`, which counts once it has been [posted](Self::posted).
    pub(super) fn next_key(&self, access: Access) -> Result<RemoteKey, Error> {
        if access.contains(Access::BIND) {
            return Err(Error::Invalid("only a region can have the right to bind"));
        }
        let grant = self.made.checked_add(1).ok_or(MemoryError::KeysUsedUp)?;
        Ok(self.key_of(grant))
    }

    pub(super) fn posted(&mut self) {
        self.made += 1;
    }
}

impl<P: Platform> QueueSet<P> {
    /// Refuses a request that the card would fail, and the queue pair with it.
    pub(super) fn check_grants(&self, qp: Qp, grants: &Grants) -> Result<(), Error> {
        let entry = standing_entry(&grants.backing)?;
        // Posting names a stale handle.
        let Some(pd) = self.pd_of(qp) else {
            return Ok(());
        };
        pd.check_home(grants.backing.home())?;
        match *pd == entry.pd {
            true => Ok(()),
            false => Err(MemoryError::WrongDomain.into()),
        }
    }

    pub(super) fn invalidate_latest(
        &mut self,
        qp: Qp,
        id: u64,
        grants: &Grants,
    ) -> Result<(), Error> {
        self.check_grants(qp, grants)?;
        let request = Request::invalidate(grants.latest_key())
            .id(id)
            .holding(Buffer::keep_alive(grants.backing.clone()));
        // SAFETY: only peers use the key, and its entry is alive until the request completes.
        Ok(unsafe { self.post_raw(qp, request) }?)
    }
}
