//! What windows and fast regions share: an MPT entry to which work requests give new keys.

use super::registration::Registration;
use crate::owned::Owned;
use crate::{Access, Error, MemoryError, RemoteKey};

pub(crate) struct Grants {
    pub(crate) backing: Owned<Registration>,
    made: u8,
    /// Whether the first key follows the last.
    pub(crate) cycles: bool,
}

impl Grants {
    pub(crate) fn new(backing: Owned<Registration>) -> Self {
        Self {
            backing,
            made: 0,
            cycles: false,
        }
    }

    /// A work request may change only the low byte of a key.
    fn key_of(&self, grant: u8) -> RemoteKey {
        let [a, b, c, low] = self.backing.key().to_be_bytes();
        RemoteKey::new(u32::from_be_bytes([a, b, c, low.wrapping_add(grant)]))
    }

    /// The key that the entry was made with, which no grant has.
    pub(crate) fn idle_key(&self) -> RemoteKey {
        self.key_of(0)
    }

    pub(crate) fn latest_key(&self) -> RemoteKey {
        self.key_of(self.made)
    }

    pub(crate) fn left(&self) -> u32 {
        match self.cycles {
            true => u32::MAX,
            false => (u8::MAX - self.made).into(),
        }
    }

    /// The key for a grant of `access`, which counts once it has been [posted](Self::posted).
    pub(crate) fn next_key(&self, access: Access) -> Result<RemoteKey, Error> {
        if access.contains(Access::BIND) {
            return Err(Error::Invalid("only a region can have the right to bind"));
        }
        if self.left() == 0 {
            return Err(MemoryError::KeysUsedUp.into());
        }
        Ok(self.key_of(self.next_grant()))
    }

    fn next_grant(&self) -> u8 {
        self.made.checked_add(1).unwrap_or(1)
    }

    pub(crate) fn posted(&mut self) {
        self.made = self.next_grant();
    }
}
