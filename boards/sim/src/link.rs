//! What a port speaks, and how far its link has come.

/// What a port speaks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum LinkLayer {
    /// InfiniBand.
    #[default]
    InfiniBand,
    /// Ethernet, which carries RoCE.
    Ethernet,
}

/// A port's logical state. An Ethernet port is only ever down or active.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum PortState {
    /// No link.
    Down = 1,
    /// The link is up and carries only subnet management.
    Init = 2,
    /// The port receives data but does not yet send it.
    Armed = 3,
    /// The port carries everything.
    Active = 4,
}
