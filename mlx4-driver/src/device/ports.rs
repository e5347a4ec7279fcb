//! Opening ports, and asking about them.

use bareverbs_hal::Platform;

use crate::cmd::Command;
use crate::hca::Then;
use crate::hw::Opcode;
use crate::port::agent::{Relay, read_pkeys};
use crate::port::counters::{read_errors, read_traffic};
use crate::port::{Port, Query};
use crate::{
    Device, Error, LinkLayer, MAD_BYTES, MadOrigin, PKey, Pending, PortCapabilities, PortErrors,
    PortNumber, PortStatus, PortTraffic,
};

impl<P: Platform> Device<P> {
    /// A port as the driver last saw it. This reads no register.
    ///
    /// An open port is queried when the card reports a change, and twice a second until it is
    /// active; [`Event::Port`](crate::Event::Port) announces each difference.
    #[doc(alias = "ibv_query_port", alias = "ibv_query_gid")]
    pub fn port(&self, port: PortNumber) -> Result<&PortStatus, Error> {
        self.hca.port(port)
    }

    /// Lets a port train its link. On InfiniBand its QP0 should exist by now, since the subnet
    /// manager's first packets go there.
    pub fn open_port(&mut self, port: PortNumber) -> Result<Pending<()>, Error> {
        let open = Command::new(Opcode::InitPort, port.get().into());
        match self.port(port)?.link_layer {
            LinkLayer::InfiniBand => self.hca.submit(&open, Then::PortIs(port, true)),
            #[cfg(feature = "roce")]
            LinkLayer::Ethernet => self.open_ethernet(port, open),
            #[cfg(not(feature = "roce"))]
            LinkLayer::Ethernet => Err(Error::Invalid("Ethernet ports need the `roce` feature")),
        }
    }

    /// Takes a port's link down.
    pub fn close_port(&mut self, port: PortNumber) -> Result<Pending<()>, Error> {
        self.port(port)?;
        let close = Command::new(Opcode::ClosePort, port.get().into());
        self.hca.submit(&close, Then::PortIs(port, false))
    }

    /// Sets or clears `bits` in an InfiniBand port's capability mask.
    pub fn set_port_capabilities(
        &mut self,
        port: PortNumber,
        bits: PortCapabilities,
        offered: bool,
    ) -> Result<Pending<()>, Error> {
        self.require_link_layer(port, LinkLayer::InfiniBand)?;
        let mut mask = self.hca.ports[port.index()].offered;
        mask.set(bits, offered);
        let input = Port::offering(mask);
        let set = Command::new(Opcode::SetPort, port.get().into()).inbox(&input);
        let pending = self.hca.submit(&set, Then::QueryPort(port))?;
        self.hca.ports[port.index()].offered = mask;
        Ok(pending)
    }

    pub(super) fn require_link_layer(
        &self,
        port: PortNumber,
        needed: LinkLayer,
    ) -> Result<(), Error> {
        match self.port(port)?.link_layer == needed {
            true => Ok(()),
            false => Err(Error::WrongLinkLayer { port, needed }),
        }
    }

    /// Has the firmware's agent answer a subnet or performance management request for `port`.
    ///
    /// Without an `origin` the request counts as the host's own, and no key is checked. The reply
    /// is as the firmware made it: setting the direction bit of a directed route is up to the
    /// caller. A request that it discards fails with [`Status::BAD_PACKET`](crate::Status).
    pub fn process_mad(
        &mut self,
        port: PortNumber,
        mad: &[u8; MAD_BYTES],
        origin: Option<&MadOrigin>,
    ) -> Result<Pending<[u8; MAD_BYTES]>, Error> {
        self.port(port)?;
        let pending = self
            .hca
            .submit(&Relay::new(port, mad, origin).command(), Then::Nothing)?;
        Ok(pending.decode(|reply| Ok(*reply)))
    }

    /// Reads an InfiniBand port's error counters.
    pub fn port_errors(&mut self, port: PortNumber) -> Result<Pending<PortErrors>, Error> {
        Ok(self
            .ask_agent(port, &Query::errors(port))?
            .decode(read_errors))
    }

    /// Reads an InfiniBand port's 64-bit traffic counters.
    pub fn port_traffic(&mut self, port: PortNumber) -> Result<Pending<PortTraffic>, Error> {
        Ok(self
            .ask_agent(port, &Query::traffic(port))?
            .decode(read_traffic))
    }

    /// Reads entries `32 * block` and up of an InfiniBand port's table of partition keys.
    #[doc(alias = "ibv_query_pkey")]
    pub fn query_pkeys(
        &mut self,
        port: PortNumber,
        block: u16,
    ) -> Result<Pending<[PKey; 32]>, Error> {
        Ok(self
            .ask_agent(port, &Query::pkeys(block))?
            .decode(read_pkeys))
    }

    fn ask_agent(&mut self, port: PortNumber, query: &Query) -> Result<Pending<()>, Error> {
        self.require_link_layer(port, LinkLayer::InfiniBand)?;
        self.hca.submit(&query.command(port), Then::Nothing)
    }
}
