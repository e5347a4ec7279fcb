//! Who may do what to a region.

use core::fmt;

/// The rights that a region or window grants, joined with `|`. The card can always read a region
/// locally, and a remote write or atomic right brings local write with it, as InfiniBand demands.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Access(u8);

bitflags::bitflags! {
    impl Access: u8 {
        /// Receives and RDMA reads may land in it.
        const LOCAL_WRITE = 1 << 0;
        /// A peer may read it.
        const REMOTE_READ = 1 << 1;
        /// A peer may write it.
        const REMOTE_WRITE = 1 << 2;
        /// A peer may compare-and-swap and fetch-and-add in it.
        const REMOTE_ATOMIC = 1 << 3;
        /// Windows may be bound to it.
        const BIND = 1 << 4;
    }
}

impl Access {
    /// Whether the card can change the memory under these rights.
    pub(crate) fn writes(self) -> bool {
        self.intersects(Self::LOCAL_WRITE | Self::REMOTE_WRITE | Self::REMOTE_ATOMIC)
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.is_empty() {
            true => f.write_str("no rights"),
            false => bitflags::parser::to_writer(self, f),
        }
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
