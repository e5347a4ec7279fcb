//! Telling Ethernet switches and routers which groups a port is in.
//!
//! IGMPv2 (RFC 2236) and MLDv1 (RFC 2710) say all that there is to say, and every later querier
//! takes them. A later version's query begins like theirs.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use core::time::Duration;

use bareverbs_hal::Instant;
use bareverbs_mlx4::{Gid, MacAddress};
use smoltcp::wire::{
    EthernetProtocol, IPV4_HEADER_LEN, IPV6_HEADER_LEN, IPV6_LINK_LOCAL_ALL_ROUTERS, Icmpv4Packet,
    Icmpv6Packet, IpProtocol, Ipv4Packet, Ipv6Packet, Ipv6Repr,
};
use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::link::LinkHeader;
use super::{Frame, LinkAddress, Outgoing, ethernet_group, is_same};
use crate::list::List;

/// Where IGMP's general queries go.
const ALL_HOSTS: Ipv4Addr = Ipv4Addr::new(224, 0, 0, 1);
const ALL_ROUTERS: Ipv4Addr = Ipv4Addr::new(224, 0, 0, 2);
/// A join is reported again after this, in case the first report is lost.
const REPEAT_INTERVAL: Duration = Duration::from_secs(1);

const IPV4_ROUTER_ALERT: [u8; 4] = [0x94, 4, 0, 0];
/// A hop-by-hop header in front of ICMP, padded to eight bytes.
const IPV6_ROUTER_ALERT: [u8; 8] = [58, 0, 5, 2, 0, 0, 1, 0];

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Igmp {
    kind: u8,
    longest_delay_tenths: u8,
    checksum: U16,
    group: [u8; 4],
}

impl Igmp {
    const QUERY: u8 = 0x11;
    const REPORT: u8 = 0x16;
    const LEAVE: u8 = 0x17;
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Mld {
    kind: u8,
    code: u8,
    checksum: U16,
    longest_delay_millis: U16,
    reserved: U16,
    group: [u8; 16],
}

impl Mld {
    const QUERY: u8 = 130;
    const REPORT: u8 = 131;
    const DONE: u8 = 132;
}

pub(super) struct Subscription {
    group: IpAddr,
    vlan: Option<u16>,
    /// At none, the leave is still to be sent.
    users: u16,
    /// Whether the next report is the first on this link.
    is_new: bool,
    due: Instant,
}

pub(super) struct Groups {
    entries: List<Subscription>,
    /// No report is due before this.
    deadline: Instant,
}

impl Groups {
    pub(super) fn new(entries: List<Subscription>) -> Self {
        let deadline = Instant::NEVER;
        Self { entries, deadline }
    }

    pub(super) const fn table_bytes(count: usize) -> usize {
        List::<Subscription>::table_bytes(count)
    }

    /// The groups whose frames the port must receive: its own, and those that queries go to.
    pub(super) fn iter(&self) -> impl Iterator<Item = IpAddr> {
        let own = || {
            let used = self.entries.iter().filter(|entry| entry.users > 0);
            used.map(|entry| entry.group)
        };
        own().chain(own().find(IpAddr::is_ipv4).map(|_| ALL_HOSTS.into()))
    }

    /// Counts a user of `group` in or out. Callers have no more groups than there is room for.
    pub(super) fn change(&mut self, vlan: Option<u16>, group: IpAddr, joins: bool) {
        let is_it = |entry: &&mut Subscription| entry.vlan == vlan && is_same(&entry.group, &group);
        let new = Subscription {
            group,
            vlan,
            users: 1,
            is_new: true,
            due: Instant::ZERO,
        };
        let known = self.entries.iter_mut().find(is_it);
        match (known, joins) {
            (Some(entry), true) if entry.users == 0 => *entry = new,
            (Some(entry), true) => entry.users += 1,
            (Some(entry), false) if entry.users > 1 => entry.users -= 1,
            (Some(entry), false) => (entry.users, entry.due) = (0, Instant::ZERO),
            // A switch that is not told of a leave forgets the group by itself.
            (None, true) => self
                .entries
                .push_over(new, |old| (old.users == 0).then_some(())),
            (None, false) => {}
        }
        self.plan();
    }

    /// Has every group reported as on a new link.
    pub(super) fn renew(&mut self) {
        for entry in self.entries.iter_mut() {
            (entry.is_new, entry.due) = (true, Instant::ZERO);
        }
        self.plan();
    }

    /// Plans the answers to `frame`, if it is a query.
    pub(super) fn on_frame(&mut self, now: Instant, own: MacAddress, frame: &Frame<'_>) {
        let Some((asked, longest)) = read_query(frame) else {
            return;
        };
        for entry in self.entries.iter_mut() {
            let is_general = asked.is_unspecified() && asked.is_ipv4() == entry.group.is_ipv4();
            if entry.vlan == frame.vlan && (is_general || is_same(&asked, &entry.group)) {
                // Hosts must not all answer at once. Half the time leaves room for a late poll.
                let spread = own.to_guid().get() ^ Gid::from(entry.group).guid().get();
                let delay =
                    longest * u32::from(spread.to_be_bytes().into_iter().fold(0, u8::wrapping_add));
                entry.due = entry.due.min(now + delay / (2 << u8::BITS));
            }
        }
        self.plan();
    }

    pub(super) fn deadline(&self) -> Instant {
        self.deadline
    }

    /// The VLAN and group of the most overdue report, and whether the port is in the group. The
    /// switch may drop all that is sent before `blocked_until`.
    pub(super) fn report(
        &mut self,
        now: Instant,
        blocked_until: Instant,
    ) -> Option<(Option<u16>, IpAddr, bool)> {
        let entry = self.entries.iter_mut().min_by_key(|entry| entry.due)?;
        let report = (entry.vlan, entry.group, entry.users > 0);
        entry.due = match core::mem::take(&mut entry.is_new) {
            _ if entry.users == 0 => Instant::NEVER,
            true => now + REPEAT_INTERVAL,
            false if now < blocked_until => blocked_until,
            false => Instant::NEVER,
        };
        self.entries
            .retain(|entry| entry.users > 0 || entry.due != Instant::NEVER);
        self.plan();
        Some(report)
    }

    fn plan(&mut self) {
        let entries = self.entries.iter();
        self.deadline = entries.fold(Instant::NEVER, |first, entry| first.min(entry.due));
    }
}

/// The group that a query asks for, unspecified for all, and the time in which to answer.
fn read_query(frame: &Frame<'_>) -> Option<(IpAddr, Duration)> {
    if frame.protocol == EthernetProtocol::Ipv4 {
        let packet = Ipv4Packet::new_checked(frame.payload).ok()?;
        let (query, _) = Igmp::ref_from_prefix(packet.payload()).ok()?;
        let is_query = packet.next_header() == IpProtocol::Igmp
            && query.kind == Igmp::QUERY
            && packet.verify_checksum()
            // ICMP has the same checksum, in the same place.
            && Icmpv4Packet::new_unchecked(packet.payload()).verify_checksum();
        let delay = Duration::from_millis(100) * query.longest_delay_tenths.into();
        return is_query.then_some((query.group.into(), delay));
    }
    let packet = Ipv6Packet::new_checked(frame.payload).ok()?;
    let (&[next, more_words, ..], rest) = packet.payload().split_first_chunk::<8>()?;
    let message = rest.get(usize::from(more_words) * 8..)?;
    let (query, _) = Mld::ref_from_prefix(message).ok()?;
    let is_query = frame.protocol == EthernetProtocol::Ipv6
        && packet.next_header() == IpProtocol::HopByHop
        && IpProtocol::from(next) == IpProtocol::Icmpv6
        && query.kind == Mld::QUERY
        && Icmpv6Packet::new_unchecked(message)
            .verify_checksum(&packet.src_addr(), &packet.dst_addr());
    let delay = Duration::from_millis(query.longest_delay_millis.get().into());
    is_query.then_some((query.group.into(), delay))
}

pub(super) fn write_igmp(
    own: LinkAddress,
    vlan: Option<u16>,
    source: Ipv4Addr,
    group: Ipv4Addr,
    is_member: bool,
    out: &mut [u8],
) -> Option<Outgoing> {
    const HEADER_BYTES: usize = IPV4_HEADER_LEN + IPV4_ROUTER_ALERT.len();
    const LENGTH: usize = HEADER_BYTES + size_of::<Igmp>();
    let (kind, destination) = match is_member {
        true => (Igmp::REPORT, group),
        false => (Igmp::LEAVE, ALL_ROUTERS),
    };
    let link_header = LinkHeader {
        destination: ethernet_group(destination.into()),
        vlan,
        protocol: EthernetProtocol::Ipv4,
    };
    let (outgoing, bytes) = own.begin_frame(&link_header, LENGTH, out)?;
    let (header, message) = bytes.split_at_mut(HEADER_BYTES);
    header[IPV4_HEADER_LEN..].copy_from_slice(&IPV4_ROUTER_ALERT);
    super::ipv4::write_header(header, LENGTH, 1, IpProtocol::Igmp, source, destination);
    let igmp = Igmp::mut_from_bytes(message).ok()?;
    (igmp.kind, igmp.group) = (kind, group.octets());
    Icmpv4Packet::new_unchecked(message).fill_checksum();
    Some(outgoing)
}

pub(super) fn write_mld(
    own: LinkAddress,
    vlan: Option<u16>,
    source: Ipv6Addr,
    group: Ipv6Addr,
    is_member: bool,
    out: &mut [u8],
) -> Option<Outgoing> {
    const PAYLOAD_BYTES: usize = IPV6_ROUTER_ALERT.len() + size_of::<Mld>();
    let (kind, destination) = match is_member {
        true => (Mld::REPORT, group),
        false => (Mld::DONE, IPV6_LINK_LOCAL_ALL_ROUTERS),
    };
    let link_header = LinkHeader {
        destination: ethernet_group(destination.into()),
        vlan,
        protocol: EthernetProtocol::Ipv6,
    };
    let (outgoing, bytes) = own.begin_frame(&link_header, IPV6_HEADER_LEN + PAYLOAD_BYTES, out)?;
    let (header, payload) = bytes.split_at_mut(IPV6_HEADER_LEN);
    Ipv6Repr {
        src_addr: source,
        dst_addr: destination,
        next_header: IpProtocol::HopByHop,
        payload_len: PAYLOAD_BYTES,
        hop_limit: 1,
    }
    .emit(&mut Ipv6Packet::new_unchecked(header));
    let (alert, message) = payload.split_first_chunk_mut()?;
    *alert = IPV6_ROUTER_ALERT;
    let mld = Mld::mut_from_bytes(message).ok()?;
    (mld.kind, mld.group) = (kind, group.octets());
    Icmpv6Packet::new_unchecked(message).fill_checksum(&source, &destination);
    Some(outgoing)
}
