//! The sizes of a new shared receive queue.

use super::hardware::XrcDomain;
use super::options::DEEPEST;
use super::ring::Shape;
use super::srq::SharedRing;
use crate::{Capabilities, Error, Feature};

/// The sizes of a shared receive queue.
#[doc(alias = "ibv_srq_init_attr")]
#[derive(Clone, Debug)]
#[must_use]
pub struct SrqOptions {
    pub(crate) depth: u32,
    pub(crate) segments: u32,
    pub(crate) tag: u32,
    pub(crate) domain: Option<XrcDomain>,
}

impl SrqOptions {
    /// A queue for `depth` receives, at least 1.
    pub const fn new(depth: u32) -> Self {
        Self {
            depth: if depth == 0 { 1 } else { depth },
            segments: 1,
            tag: 0,
            domain: None,
        }
    }

    /// How many receives it takes.
    #[must_use]
    pub const fn depth(&self) -> u32 {
        self.depth
    }

    /// Sets the longest scatter list: at least 1.
    pub const fn segments(mut self, segments: u32) -> Self {
        self.segments = if segments == 0 { 1 } else { segments };
        self
    }

    /// Sets a number of the program's own, which the handle carries.
    pub const fn tag(mut self, tag: u32) -> Self {
        self.tag = tag;
        self
    }

    /// Opens the queue, by its number, to the XRC targets of `domain` instead of to queue pairs of
    /// its set.
    pub fn xrc(self, domain: &XrcDomain) -> Self {
        Self {
            domain: Some(domain.clone()),
            ..self
        }
    }

    /// The most receives, and the most segments in each, that `card` allows.
    #[must_use]
    pub fn limits(card: &Capabilities) -> (u32, u32) {
        // One entry stays spare, and each has a link and an overflow segment.
        (
            card.max_srq_entries.min(DEEPEST).saturating_sub(1),
            card.max_receive_segments.saturating_sub(2).into(),
        )
    }

    pub(crate) fn plan(&self, card: &Capabilities) -> Result<Shape, Error> {
        card.require(Feature::SharedReceiveQueue)?;
        let (depth, segments) = Self::limits(card);
        Error::check_limit("receives in a shared queue", self.depth, depth)?;
        Error::check_limit("segments in a list", self.segments, segments)?;
        Ok(SharedRing::shape(self.depth, self.segments))
    }
}
