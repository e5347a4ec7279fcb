//! Finding the targets at an address, and the disks of a target.

use core::fmt;
use core::ops::ControlFlow;

use bareverbs::{Instant, Node, Platform};

use crate::disk::wait;
use crate::link::{Link, Progress};
use crate::session::Nexus;
use crate::{Error, Options, Url};

/// Calls `found` with each target at a URL that has no name, or with each disk of one that has.
///
/// It polls until the list is complete, which must be within the [timeout](Options::timeout).
pub fn list<P: Platform>(
    node: &mut Node<P>,
    url: &Url,
    options: &Options,
    mut found: impl FnMut(Url),
) -> Result<(), Error> {
    let mut listing = Listing::start(node, url, options)?;
    wait(node, |node| match listing.poll(node, &mut found) {
        ControlFlow::Break(outcome) => Ok(outcome),
        ControlFlow::Continue(next) => Err(next),
    })?
}

/// [`list`], for a program that polls: NVMe's discovery log or active namespaces, or iSCSI's
/// `SendTargets` or those of a target's LUNs that are disks.
pub struct Listing<P: Platform> {
    nexus: Nexus,
    link: Link<P>,
}

impl<P: Platform> Listing<P> {
    /// Starts to list what is at `url`, whose namespace or LUN is ignored.
    pub fn start(node: &mut Node<P>, url: &Url, options: &Options) -> Result<Self, Error> {
        let mut nexus = Nexus::new(node, url, options)?;
        nexus.url.unit = None;
        let link = Link::new(node.now() + options.timeout);
        Ok(Self { nexus, link })
    }

    /// Calls `found` with what has come in. Gives the outcome, or else the latest time at which to
    /// poll the node, and then this, again.
    pub fn poll(
        &mut self,
        node: &mut Node<P>,
        mut found: impl FnMut(Url),
    ) -> ControlFlow<Result<(), Error>, Instant> {
        match self.link.poll(node, &self.nexus, node.now(), &mut found) {
            Progress::Until(next) => ControlFlow::Continue(next),
            Progress::Ended(outcome) => ControlFlow::Break(outcome),
        }
    }
}

impl<P: Platform> fmt::Debug for Listing<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listing").field(&self.nexus.url).finish()
    }
}
