//! News of a queue pair.

use crate::error::Failure;

/// What happened to a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum QpEvent {
    /// The first packet arrived while it was only ready to receive.
    CommunicationEstablished,
    /// Its send queue has drained.
    SendQueueDrained,
    /// It has failed and will take no more requests from its shared receive queue.
    LastReceiveTaken,
    /// It moved to its alternate path.
    PathMigrated,
    /// It could not move to its alternate path.
    PathMigrationFailed,
    /// It failed in a way that no completion can report.
    Fatal,
    /// It failed because the peer sent an invalid request.
    InvalidRequest,
    /// It failed because the peer asked for memory that it has no right to.
    AccessViolation,
    /// Its set has been polled for the first request that failed, other than by being flushed.
    Failed(Failure),
    /// Its peer has not acknowledged a keep-alive [probe](crate::queue::Probe).
    PeerDead,
    /// It is [supervised](crate::queue::QpOptions::supervised), and its set has been dropped.
    SetDropped {
        /// It has sends outstanding, so it stays until it is destroyed.
        lingers: bool,
    },
    /// It is gone: its set has been dropped, or polled empty since it was destroyed.
    Destroyed,
}
