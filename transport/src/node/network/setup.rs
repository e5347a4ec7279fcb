//! Bringing one link in line with its port's addresses.
//!
//! The sequences are in `roce` and `ipoib`. Each of their steps is ready if the card already has
//! what it should, and otherwise asks for that and is pending. So a sequence runs from the top
//! after every command, and after every change.

use core::task::Poll;

use bareverbs_hal::{Instant, Platform};
use bareverbs_mlx4::{Device, LinkLayer, Pending, PortNumber, PortState};

use super::{IpPort, Link, Network};
use crate::Closed;

pub(super) type Step<T = ()> = Poll<Result<T, Closed>>;

/// A link, and what setting it up takes.
pub(super) struct SetUp<'a, P: Platform> {
    pub(super) now: Instant,
    pub(super) device: &'a mut Device<P>,
    pub(super) network: &'a mut Network<P>,
    #[cfg(feature = "ipoib")]
    pub(super) subnet: &'a mut crate::node::port::Port,
    pub(super) port: PortNumber,
    pub(super) index: usize,
}

impl<P: Platform> SetUp<'_, P> {
    /// Runs the link's sequence if that is due, and says whether it has issued a command.
    pub(super) fn advance(&mut self) -> Result<bool, Closed> {
        let (now, port, index) = (self.now, self.port, self.index);
        let link = &mut self.network.ports[port.index()].links[index];
        let Some(partition) = link.partition.filter(|_| link.due <= now) else {
            return Ok(false);
        };
        if let Some(command) = &mut link.command {
            let Poll::Ready(outcome) = self.device.check(command) else {
                return Ok(false);
            };
            link.command = None;
            outcome.map_err(Closed::Device)?;
        }
        let status = *self.device.port(port).map_err(Closed::Device)?;
        let address = match status.link_layer {
            #[cfg(feature = "roce")]
            LinkLayer::Ethernet => self.roce(&status)?,
            #[cfg(feature = "ipoib")]
            LinkLayer::InfiniBand => self.ipoib(partition)?,
            #[cfg(not(all(feature = "ipoib", feature = "roce")))]
            _ => return Ok(false),
        };
        let link = self.link();
        match address {
            Poll::Pending if link.command.is_some() => return Ok(true),
            // The subnet manager's answer makes it due again.
            Poll::Pending => (link.is_ready, link.due) = (false, Instant::NEVER),
            Poll::Ready(address) => {
                if !link.is_ready {
                    log!(
                        debug,
                        "IP is set up on port {}, in partition {}",
                        port,
                        partition
                    );
                }
                (link.is_ready, link.failure, link.due) = (true, None, Instant::NEVER);
                let address = (status.state == PortState::Active).then_some(address);
                self.ip().interface.set_link_address(now, index, address);
            }
        }
        Ok(false)
    }

    pub(super) fn ip(&mut self) -> &mut IpPort<P> {
        &mut self.network.ports[self.port.index()]
    }

    pub(super) fn link(&mut self) -> &mut Link<P> {
        &mut self.network.ports[self.port.index()].links[self.index]
    }

    /// Holds the sequence back until `command` is done.
    pub(super) fn wait_for<T>(&mut self, command: Pending<()>) -> Step<T> {
        self.link().command = Some(command);
        Poll::Pending
    }
}
