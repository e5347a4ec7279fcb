//! Unstable: what this project's own tests need. Any release may change it.

/// Layouts of management datagrams.
pub mod wire {
    pub use crate::wire::*;
}

/// The fuzz targets that need no card.
#[cfg(fuzzing)]
pub mod fuzz {
    pub use crate::cm::fuzz as cm;
    pub use crate::fuzz::parsers;
}
