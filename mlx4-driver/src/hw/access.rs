//! Who may do what to a region.

use core::fmt;
use core::ops::{BitOr, BitOrAssign};

/// The rights that a region or window grants, joined with `|`. The card can always read a region
/// locally, and a remote write or atomic right brings local write with it, as InfiniBand demands.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Access(u8);

impl Access {
    /// Receives and RDMA reads may land in it.
    pub const LOCAL_WRITE: Self = Self(1 << 0);
    /// A peer may read it.
    pub const REMOTE_READ: Self = Self(1 << 1);
    /// A peer may write it.
    pub const REMOTE_WRITE: Self = Self(1 << 2);
    /// A peer may compare-and-swap and fetch-and-add in it.
    pub const REMOTE_ATOMIC: Self = Self(1 << 3);
    /// Windows may be bound to it.
    pub const BIND: Self = Self(1 << 4);

    const NAMES: [&str; 5] = [
        "LOCAL_WRITE",
        "REMOTE_READ",
        "REMOTE_WRITE",
        "REMOTE_ATOMIC",
        "BIND",
    ];
    const WRITES: Self = Self::LOCAL_WRITE
        .union(Self::REMOTE_WRITE)
        .union(Self::REMOTE_ATOMIC);

    /// No rights.
    #[must_use]
    pub const fn empty() -> Self {
        Self(0)
    }

    /// The rights of both: `|`, for constants.
    #[must_use]
    pub const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// Whether all of `other` are among them.
    #[must_use]
    pub const fn contains(self, other: Self) -> bool {
        other.without(self).0 == 0
    }

    pub(crate) const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub(crate) const fn only_if(self, granted: bool) -> Self {
        if granted { self } else { Self::empty() }
    }

    /// Whether the card can change the memory under these rights.
    pub(crate) const fn writes(self) -> bool {
        self.0 & Self::WRITES.0 != 0
    }
}

impl BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        self.union(other)
    }
}

impl BitOrAssign for Access {
    fn bitor_assign(&mut self, other: Self) {
        *self = self.union(other);
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut names = (0..)
            .zip(Self::NAMES)
            .filter(|(bit, _)| self.0 >> bit & 1 != 0);
        f.write_str(names.next().map_or("no rights", |(_, name)| name))?;
        names.try_for_each(|(_, name)| write!(f, " | {name}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rights_are_shown_by_name() {
        let rights = [Access::empty(), Access::BIND | Access::REMOTE_READ];
        assert_eq!(
            std::format!("{rights:?}"),
            "[no rights, REMOTE_READ | BIND]"
        );
    }
}
