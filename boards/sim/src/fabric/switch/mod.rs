//! Switches. They forward at once and never run out of buffers.

mod agent;
pub(super) mod ethernet;
pub(super) mod infiniband;

use std::collections::VecDeque;

use crate::wire::Frame;

/// Frames waiting to leave a switch, with their ports.
pub(super) type Outgoing = VecDeque<(u8, Frame)>;
