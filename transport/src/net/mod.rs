//! As much IP as it takes to be found and to find others: ARP, neighbour discovery and ping, over
//! Ethernet or datagram IPoIB (RFC 4391).
//!
//! An [`Interface`] does no I/O and reads no clock. It answers a frame at once, to whoever sent it,
//! so answering needs neither a queue nor a neighbour.

#![forbid(unsafe_code)]

mod address;
mod claim;
mod group;
#[cfg(feature = "roce")]
mod igmp;
mod ipv4;
mod ipv6;
mod link;
mod neighbours;
#[cfg(test)]
mod tests;
mod unsolicited;

use core::net::IpAddr;
use core::task::Poll;
use core::time::Duration;

use bareverbs_hal::{Instant, OutOfTableMemory, TableMemory};
use bareverbs_mlx4::PKey;
use smoltcp::wire::EthernetProtocol;

use crate::list::List;
pub(crate) use address::Segment;
use address::is_same;
pub use address::{IpAddress, ParseIpAddressError};
pub(crate) use claim::AddressState;
use claim::Claim;
pub use group::Group;
pub(crate) use ipv6::solicited_node;
#[cfg(feature = "ipoib")]
pub(crate) use link::ipoib_group;
pub(crate) use link::{Frame, LinkAddress, Outgoing, Recipient, ethernet_group};
#[cfg(any(test, feature = "smoltcp-014"))]
pub(crate) use link::{VLAN_TAG_BYTES, insert_tag, remove_tag};
use neighbours::Neighbours;
use unsolicited::Message;
pub(crate) use unsolicited::Unsolicited;

/// The most addresses that a port has, an Ethernet port's link-local one included.
pub(crate) const MAX_ADDRESSES: usize = 6;
/// The most links that a port has: one on Ethernet, and on InfiniBand one for each partition.
pub(crate) const MAX_LINKS: usize = if cfg!(feature = "ipoib") { 3 } else { 1 };

pub(crate) const HOP_LIMIT: u8 = 64;
/// A spanning-tree switch drops all frames for 30 s after a link has come up.
const SPANNING_TREE_DELAY: Duration = Duration::from_secs(35);
/// Time for a few more questions, once a frame has shown that the switch forwards.
const AFTER_BLOCKING: Duration = Duration::from_secs(2);

/// Why an IP address cannot be given to a port, or reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Error {
    /// The address cannot be a port's.
    #[error("cannot use this IP address: {0}")]
    InvalidAddress(&'static str),
    /// The port has as many addresses as it can.
    #[error("a port has at most {} IP addresses", MAX_ADDRESSES - 1)]
    TooManyAddresses,
    /// The node's endpoints are in as many multicast groups as they can be.
    #[error("all {0} multicast memberships are in use: raise `Profile::multicast_attachments`")]
    TooManyMemberships(usize),
    /// The destination, or the gateway to it, is silent.
    #[error("{0} does not answer ARP or neighbour discovery")]
    NoNeighbour(IpAddr),
    /// Another host answered for the address before the port had begun to use it.
    #[error("another host has the address {0}")]
    AddressInUse(IpAddr),
    /// The port does not have the address, in that VLAN or partition.
    #[error("the port does not have the address {0}")]
    NoSuchAddress(IpAddr),
    /// The address is the GID of connections that have not ended.
    #[error("connections still use the address {0}: close them first")]
    HasConnections(IpAddr),
    /// The port has IP in as many partitions as it can.
    #[error(
        "a port has IP in {MAX_LINKS} partitions at most: name them with `IpAddress::partition`"
    )]
    TooManyPartitions,
    /// The destination is behind a router, and the source address uses RoCE v1.
    #[error("{0} is in another subnet, and RoCE v1 does not cross routers")]
    NotRoutable(IpAddr),
}

/// What became of a received frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// It asked something of this interface, and the answer has been written.
    Answered(Outgoing),
    /// It may be of use to another IP stack on the port.
    Passed,
}

/// For a frame that gets no answer although it may have wanted one.
fn dropped<T>(why: &str) -> Option<T> {
    log!(debug, "dropped a frame: {}", why);
    None
}

/// For the traffic of other hosts and other stacks, of which a link has much.
fn ignored<T>(why: &str) -> Option<T> {
    log!(trace, "ignored a frame: {}", why);
    None
}

/// One port's addresses and neighbours.
pub(crate) struct Interface {
    /// None for each link that cannot carry frames.
    links: [Option<LinkAddress>; MAX_LINKS],
    addresses: heapless::Vec<IpAddress, MAX_ADDRESSES>,
    /// One for each address.
    claims: heapless::Vec<Claim, MAX_ADDRESSES>,
    neighbours: Neighbours,
    #[cfg(feature = "roce")]
    groups: igmp::Groups,
    /// Until when silence may only mean that the switch does not forward yet.
    blocked_until: Instant,
    has_changed: bool,
}

impl Interface {
    /// It can look for no neighbour until it has been given [room](Self::make_room).
    pub(crate) fn new() -> Self {
        Self {
            links: [None; MAX_LINKS],
            addresses: heapless::Vec::new(),
            claims: heapless::Vec::new(),
            neighbours: Neighbours::new(List::empty()),
            #[cfg(feature = "roce")]
            groups: igmp::Groups::new(List::empty()),
            blocked_until: Instant::ZERO,
            has_changed: false,
        }
    }

    /// For the neighbours of `connections`, and for `groups` of the program's.
    pub(crate) fn make_room(
        &mut self,
        memory: &mut dyn TableMemory,
        connections: usize,
        _groups: usize,
    ) -> Result<(), OutOfTableMemory> {
        self.neighbours = Neighbours::new(List::growing(memory, 0, connections)?);
        #[cfg(feature = "roce")]
        {
            self.groups = igmp::Groups::new(List::new(memory, MAX_ADDRESSES + _groups)?);
        }
        Ok(())
    }

    /// Makes sure of room for one more of the neighbours that `connections` can want at once.
    pub(crate) fn reserve_neighbour(
        &mut self,
        memory: &mut dyn TableMemory,
        connections: usize,
    ) -> Result<(), OutOfTableMemory> {
        self.neighbours.reserve(memory, connections)
    }

    pub(crate) const fn table_bytes(connections: usize, _groups: usize) -> usize {
        #[cfg(feature = "roce")]
        let groups = igmp::Groups::table_bytes(MAX_ADDRESSES + _groups);
        #[cfg(not(feature = "roce"))]
        let groups = 0;
        Neighbours::table_bytes(connections) + groups
    }

    /// With room for 8 neighbours and 4 groups.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn for_tests() -> Self {
        let mut interface = Self::new();
        interface.make_room(&mut bareverbs_hal::Heap, 8, 4).unwrap();
        interface
    }

    /// The frames that are due on the first link.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn due_frames(
        &mut self,
        now: Instant,
    ) -> impl Iterator<Item = heapless::Vec<u8, 128>> {
        core::iter::from_fn(move || {
            let mut out = [0xaa; 128];
            let frame = self
                .next_unsolicited(now)?
                .write(self.links[0]?, &mut out)?;
            out[..frame.length].try_into().ok()
        })
    }

    /// Follows a link; None while it is down. On a new link, neighbours are asked and told anew.
    pub(crate) fn set_link_address(
        &mut self,
        now: Instant,
        link: usize,
        hardware: Option<LinkAddress>,
    ) {
        let old = core::mem::replace(&mut self.links[link], hardware);
        if old == hardware {
            return;
        }
        let lost = old.map(LinkAddress::partition);
        self.neighbours
            .forget(&|found| Some(found.partition()) == lost);
        for index in 0..self.addresses.len() {
            let segment = self.addresses[index].segment();
            let is_joined = hardware.is_some_and(|new| segment.is_in(new.partition()));
            if is_joined || self.link_address_in(segment).is_none() {
                self.claims[index].renew();
            }
        }
        #[cfg(feature = "roce")]
        self.groups.renew();
        self.blocked_until = match hardware {
            Some(LinkAddress::InfiniBand { .. }) | None => Instant::ZERO,
            #[cfg_attr(not(feature = "roce"), allow(unreachable_patterns))]
            Some(_) => now + SPANNING_TREE_DELAY,
        };
        self.has_changed = true;
    }

    /// None unless the link can carry frames.
    pub(crate) fn link_address(&self, link: usize) -> Option<LinkAddress> {
        self.links[link]
    }

    fn link_address_in(&self, segment: Segment) -> Option<LinkAddress> {
        let mut links = self.links.into_iter().flatten();
        links.find(|own| segment.is_in(own.partition()))
    }

    /// In the order in which they were added.
    pub(crate) fn addresses(&self) -> &[IpAddress] {
        &self.addresses
    }

    /// Each address with its standing, and its place in the card's tables.
    pub(crate) fn claims(&self) -> impl Iterator<Item = (&IpAddress, AddressState, usize)> {
        let pairs = self.addresses.iter().zip(&self.claims);
        pairs.map(|(own, claim)| (own, claim.state, claim.place.into()))
    }

    fn position(&self, address: &IpAddress) -> Option<usize> {
        self.addresses.iter().position(|own| {
            own.segment() == address.segment() && is_same(&own.address, &address.address)
        })
    }

    pub(crate) fn state(&self, address: &IpAddress) -> Option<AddressState> {
        Some(self.claims[self.position(address)?].state)
    }

    /// Adds an address, or changes the settings of one that the port has. One that was taken is
    /// tried again.
    pub(crate) fn add(&mut self, new: IpAddress) -> Result<(), Error> {
        new.check().map_err(Error::InvalidAddress)?;
        if let Some(old) = self.position(&new) {
            self.addresses[old] = new;
            match &mut self.claims[old] {
                claim if claim.state == AddressState::Duplicate => claim.renew(),
                claim => claim.forget_gateway(),
            }
            return Ok(());
        }
        let chosen = self.claims.iter().filter(|claim| !claim.is_automatic);
        if chosen.count() == MAX_ADDRESSES - 1 {
            return Err(Error::TooManyAddresses);
        }
        let mut partitions = heapless::Vec::<PKey, MAX_LINKS>::new();
        for partition in (self.addresses.iter().chain([&new])).filter_map(|own| own.partition) {
            if !partitions.contains(&partition) {
                partitions
                    .push(partition)
                    .or(Err(Error::TooManyPartitions))?;
            }
        }
        self.insert(new, false);
        Ok(())
    }

    /// Adds the address that the port gives itself, for which a place is kept.
    #[cfg(feature = "roce")]
    pub(crate) fn add_link_local(&mut self, address: IpAddress) {
        if self.position(&address).is_none() {
            self.insert(address, true);
        }
    }

    fn insert(&mut self, new: IpAddress, is_automatic: bool) {
        let is_free = |&place: &u8| self.claims.iter().all(|claim| claim.place != place);
        if let Some(place) = (0..MAX_ADDRESSES as u8).find(is_free) {
            _ = self.addresses.push(new);
            _ = self.claims.push(Claim::new(place, is_automatic));
            self.listen_for(&new, true);
        }
    }

    pub(crate) fn remove(&mut self, address: &IpAddress) -> Result<(), Error> {
        let index = (self.position(address)).ok_or(Error::NoSuchAddress(address.address))?;
        if self.claims[index].is_automatic {
            return Err(Error::InvalidAddress(
                "the link-local address is the port's GID",
            ));
        }
        _ = self.addresses.remove(index);
        self.claims.remove(index);
        self.neighbours.forget_source(address.address);
        self.listen_for(address, false);
        self.has_changed = true;
        Ok(())
    }

    /// Joins or leaves the group in which an IPv6 address is asked for.
    fn listen_for(&mut self, _own: &IpAddress, _joins: bool) {
        #[cfg(feature = "roce")]
        if let IpAddr::V6(address) = _own.address {
            self.subscribe(_own.vlan, solicited_node(address).into(), _joins);
        }
    }

    /// Counts a user of an Ethernet group in or out.
    #[cfg(feature = "roce")]
    pub(crate) fn subscribe(&mut self, vlan: Option<u16>, group: IpAddr, joins: bool) {
        self.groups.change(vlan, group, joins);
    }

    /// The groups whose frames an Ethernet port must receive.
    #[cfg(feature = "roce")]
    pub(crate) fn groups(&self) -> impl Iterator<Item = IpAddr> {
        self.groups.iter()
    }

    /// The address to send to `destination` from, in `partition` if there is one: the longer prefix
    /// wins, and then the older address.
    pub(crate) fn route(&self, destination: IpAddr, partition: Option<PKey>) -> Option<&IpAddress> {
        let ranked = (self.addresses.iter())
            .filter(|own| partition.is_none_or(|partition| own.segment().is_in(partition)))
            .filter_map(|own| Some((own.rank_for(destination)?, own)));
        ranked
            .rev()
            .max_by_key(|&(rank, _)| rank)
            .map(|(_, address)| address)
    }

    /// The gateway by which `own` answers `peer`, if it takes one and that has been found.
    #[cfg(feature = "roce")]
    pub(crate) fn gateway_to(
        &self,
        vlan: Option<u16>,
        own: IpAddr,
        peer: IpAddr,
    ) -> Option<LinkAddress> {
        let in_vlan = || {
            let pairs = self.addresses.iter().zip(&self.claims);
            pairs.filter(|(address, _)| address.vlan == vlan)
        };
        if in_vlan().any(|(address, _)| address.is_on_link(peer)) {
            return None;
        }
        let routers = in_vlan().filter(|(address, _)| address.rank_for(peer).is_some());
        let (_, claim) = routers.min_by_key(|(address, _)| !is_same(&address.address, &own))?;
        claim.gateway
    }

    /// The hardware address that leads from `source` to `destination` within `segment`. Ask until
    /// it is ready.
    pub(crate) fn resolve(
        &mut self,
        now: Instant,
        source: &IpAddress,
        segment: Segment,
        destination: IpAddr,
    ) -> Poll<Result<LinkAddress, Error>> {
        let Some(own) = self.link_address_in(segment) else {
            return Poll::Pending;
        };
        if self.has(own.segment(source.vlan), destination) {
            return Poll::Ready(Ok(own));
        }
        let next_hop = source
            .gateway
            .filter(|_| !source.is_on_link(destination))
            .unwrap_or(destination);
        self.neighbours
            .find(now, segment, source.address, next_hop)
            .map(|found| found.ok_or(Error::NoNeighbour(next_hop)))
    }

    /// Forgets the neighbours and gateways at hardware addresses that have led nowhere.
    pub(crate) fn forget(&mut self, is_stale: &dyn Fn(LinkAddress) -> bool) {
        self.neighbours.forget(is_stale);
        let claims = self.claims.iter_mut();
        claims
            .filter(|claim| claim.gateway.is_some_and(is_stale))
            .for_each(Claim::forget_gateway);
    }

    /// Takes a frame from `link`, and writes its answer to `out` if one is due and fits.
    pub(crate) fn receive(
        &mut self,
        now: Instant,
        link: usize,
        frame: &Frame<'_>,
        out: &mut [u8],
    ) -> Verdict {
        let Some(own) = self.links[link].filter(|&own| !frame.is_from(own)) else {
            log!(
                trace,
                "ignored a frame: it is the port's own, or the link is not up"
            );
            return Verdict::Passed;
        };
        let answer = match frame.protocol {
            EthernetProtocol::Arp => self.on_arp(now, own, frame, out),
            EthernetProtocol::Ipv4 => self.on_ipv4(own, frame, out),
            EthernetProtocol::Ipv6 if cfg!(feature = "ipv6") => self.on_ipv6(now, own, frame, out),
            // A port that blocks still sends the switch's own protocols.
            other => {
                log!(
                    trace,
                    "ignored a frame: EtherType {:#06x}",
                    u16::from(other)
                );
                return Verdict::Passed;
            }
        };
        self.blocked_until = self.blocked_until.min(now + AFTER_BLOCKING);
        #[cfg(feature = "roce")]
        if let LinkAddress::Ethernet(mac) = own {
            self.groups.on_frame(now, mac, frame);
        }
        answer.map_or(Verdict::Passed, Verdict::Answered)
    }

    /// The claim that is due first, among those whose address is on a link.
    fn next_claim(&self) -> Option<(usize, Instant)> {
        let deadlines = self.claims.iter().map(Claim::deadline).enumerate();
        deadlines
            .filter(|&(index, due)| {
                due != Instant::NEVER
                    && self
                        .link_address_in(self.addresses[index].segment())
                        .is_some()
            })
            .min_by_key(|&(_, due)| due)
    }

    /// The next probe, announcement, question or report that is due.
    pub(crate) fn next_unsolicited(&mut self, now: Instant) -> Option<Unsolicited> {
        // First, so that the switch lets the answer to a probe through.
        #[cfg(feature = "roce")]
        if self.next_report() <= now {
            return self.report(now);
        }
        while let Some((index, _)) = self.next_claim().filter(|&(_, due)| due <= now) {
            let own = &self.addresses[index];
            if let Some(message) = self.claims[index].advance(now, own) {
                self.has_changed |= matches!(message, Message::Announce(_));
                return Some(Unsolicited::new(own.segment(), message));
            }
        }
        while self.neighbours.deadline() <= now {
            match self.neighbours.ask(now, self.blocked_until) {
                None => self.has_changed = true,
                question => return question,
            }
        }
        None
    }

    /// On InfiniBand the subnet manager knows of every group, and nothing is reported.
    #[cfg(feature = "roce")]
    fn next_report(&self) -> Instant {
        match self.links[0] {
            Some(LinkAddress::Ethernet(_)) => self.groups.deadline(),
            _ => Instant::NEVER,
        }
    }

    #[cfg(feature = "roce")]
    fn report(&mut self, now: Instant) -> Option<Unsolicited> {
        use bareverbs_mlx4::Gid;
        let (vlan, group, is_member) = self.groups.report(now, self.blocked_until)?;
        let source = match (group, self.links[0]?) {
            // MLD must come from a link-local address, which is the same in every VLAN.
            (IpAddr::V6(_), LinkAddress::Ethernet(mac)) => {
                Gid::from_parts(Gid::DEFAULT_PREFIX, mac.to_guid()).to_ip()
            }
            _ => (self.claims())
                .filter(|&(own, state, _)| own.vlan == vlan && state == AddressState::Assigned)
                .map(|(own, ..)| own.address)
                .find(IpAddr::is_ipv4)
                .unwrap_or(core::net::Ipv4Addr::UNSPECIFIED.into()),
        };
        let segment = Segment {
            vlan,
            partition: None,
        };
        Some(Unsolicited::new(
            segment,
            Message::Report {
                source,
                group,
                is_member,
            },
        ))
    }

    /// When to call [`Interface::next_unsolicited`] again.
    pub(crate) fn deadline(&self) -> Instant {
        let claim = self.next_claim().map_or(Instant::NEVER, |(_, due)| due);
        #[cfg(feature = "roce")]
        let claim = claim.min(self.next_report());
        claim.min(self.neighbours.deadline())
    }

    /// Whether an address or a neighbour has been settled since the last call.
    pub(crate) fn take_change(&mut self) -> bool {
        core::mem::take(&mut self.has_changed)
    }

    /// An address that another host has been heard to use, once for each time.
    pub(crate) fn take_conflict(&mut self) -> Option<IpAddress> {
        let is_news = |claim: &mut Claim| core::mem::take(&mut claim.has_unreported_conflict);
        Some(self.addresses[self.claims.iter_mut().position(is_news)?])
    }

    /// Whether the port uses `address` where a frame was `heard`.
    fn has(&self, heard: Segment, address: IpAddr) -> bool {
        self.claims().any(|(own, state, _)| {
            state == AddressState::Assigned
                && own.segment().covers(heard)
                && is_same(&own.address, &address)
        })
    }

    /// Another host uses `address`, or if `is_probe` would like to.
    fn on_conflict(&mut self, now: Instant, heard: Segment, address: IpAddr, is_probe: bool) {
        for (own, claim) in self.addresses.iter().zip(&mut self.claims) {
            if own.segment().covers(heard) && is_same(&own.address, &address) {
                claim.on_conflict(now, address, is_probe);
                self.has_changed = true;
            }
        }
    }

    fn learn(&mut self, now: Instant, heard: Segment, address: IpAddr, hardware: LinkAddress) {
        self.has_changed |= self.neighbours.learn(now, heard, address, hardware);
        for (own, claim) in self.addresses.iter().zip(&mut self.claims) {
            let is_gateway = own
                .gateway
                .is_some_and(|gateway| is_same(&gateway, &address));
            if is_gateway && own.segment().covers(heard) {
                claim.learn_gateway(now, hardware);
            }
        }
    }
}
