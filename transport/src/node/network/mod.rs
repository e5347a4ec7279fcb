//! IP on a node's ports: IPoIB on InfiniBand, and on Ethernet the addresses that RoCE uses.
//!
//! After any change, each poll compares what the card has been told with the port's addresses and
//! takes one step toward them, so the same code serves start-up, a new address, a new subnet
//! manager and a restart.

mod addresses;
#[cfg(feature = "smoltcp-014")]
mod device;
mod filters;
mod frames;
#[cfg(feature = "ipoib")]
mod ipoib;
mod multicast;
#[cfg(feature = "roce")]
mod roce;
mod setup;
#[cfg(feature = "verbs-cm")]
mod verbs_cm;

use core::time::Duration;

use bareverbs_hal::{Instant, OutOfTableMemory, Platform, Table, TableMemory};
use bareverbs_mlx4::{Event as DeviceEvent, LinkLayer, PKey, Pending, PortNumber};

use super::{BUDGET, Node, POLL_INTERVAL};
use crate::list::List;
use crate::net::{Interface, MAX_LINKS};
use crate::{Closed, Config, DeviceError, Event};
use filters::Filter;
use frames::Frames;
use multicast::Member;
use setup::SetUp;

/// The pause before a set-up that has failed is tried again.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// How soon to look for a buffer again, while all are with the card.
const SEND_PAUSE: Duration = Duration::from_micros(100);
/// If none comes back in this time, what was to be sent counts as lost.
const SEND_TIMEOUT: Duration = Duration::from_millis(20);

// What a link takes, with frames of the usual size. A test holds these against a node.
const LINK_TABLE_BYTES: usize = 4 << 10;
const LINK_DMA_BYTES: usize = 72 << 10;

pub(super) const DMA_BYTES: usize = PortNumber::ALL.len() * MAX_LINKS * LINK_DMA_BYTES;

pub(super) fn table_bytes(config: &Config) -> usize {
    let groups = config.profile.groups();
    let port = MAX_LINKS * LINK_TABLE_BYTES + Interface::table_bytes(config.connections, groups);
    PortNumber::ALL.len() * port
        + List::<Filter>::table_bytes(groups)
        + List::<Member>::table_bytes(groups)
}

/// The queue pair that carries IP on an Ethernet port, or in one partition of an InfiniBand port.
struct Link<P: Platform> {
    /// None while the link is not in use.
    partition: Option<PKey>,
    frames: Option<Frames<P>>,
    command: Option<Pending<()>>,
    /// When to take the next step of the set-up.
    due: Instant,
    /// Whether the card has been told of every address.
    is_ready: bool,
    /// Why the set-up last failed, until it succeeds.
    failure: Option<Closed>,
}

/// IP on one port.
struct IpPort<P: Platform> {
    interface: Interface,
    links: [Link<P>; MAX_LINKS],
    #[cfg(feature = "roce")]
    tables: roce::Tables,
    /// The port, its addresses or its groups have changed since its links were chosen.
    needs_review: bool,
    /// Why the port cannot have its addresses.
    fault: Option<Closed>,
    /// Since when a frame has been waiting for a buffer.
    stalled_since: Instant,
}

pub(super) struct Network<P: Platform> {
    ports: Table<IpPort<P>>,
    filters: List<Filter>,
    /// Made by the first join, so that it takes no memory from other programs.
    members: List<Member>,
    /// When it is next to be polled, and the time that it last asked for. They differ while it
    /// waits for the firmware.
    due: Instant,
    deadline: Instant,
    /// Whether it has been polled since it was found to have no event for the program.
    may_have_events: bool,
    #[cfg(feature = "roce")]
    roce: Option<crate::RoceVersion>,
    #[cfg(feature = "smoltcp-014")]
    tap: Option<device::Tap>,
}

impl<P: Platform> Network<P> {
    pub(super) fn new(
        memory: &mut dyn TableMemory,
        config: &Config,
    ) -> Result<Self, OutOfTableMemory> {
        let groups = config.profile.groups();
        let mut ports = Table::from_fn(memory, PortNumber::ALL.len(), |_| IpPort {
            interface: Interface::new(),
            links: core::array::from_fn(|_| Link {
                partition: None,
                frames: None,
                command: None,
                due: Instant::NEVER,
                is_ready: false,
                failure: None,
            }),
            #[cfg(feature = "roce")]
            tables: roce::Tables::default(),
            needs_review: true,
            fault: None,
            stalled_since: Instant::NEVER,
        })?;
        for port in ports.iter_mut() {
            port.interface
                .make_room(memory, config.connections, groups)?;
        }
        Ok(Self {
            ports,
            filters: List::new(memory, groups)?,
            members: List::empty(),
            due: Instant::ZERO,
            deadline: Instant::NEVER,
            may_have_events: false,
            #[cfg(feature = "roce")]
            roce: config.roce,
            #[cfg(feature = "smoltcp-014")]
            tap: None,
        })
    }

    /// Gives up all that is on the card, and keeps the addresses.
    pub(super) fn close(&mut self) {
        for port in PortNumber::ALL {
            (0..MAX_LINKS).for_each(|link| self.close_link(port, link));
            self.start_over(port);
        }
    }

    fn close_link(&mut self, port: PortNumber, index: usize) {
        let own = &mut self.ports[port.index()];
        let link = &mut own.links[index];
        (link.frames, link.command, link.is_ready) = (None, None, false);
        own.interface.set_link_address(Instant::ZERO, index, None);
        // A queue pair that is destroyed leaves its groups.
        self.filters.retain(|filter| filter.link != (port, index));
    }

    /// Has the port's links set up anew, and forgets why that has failed before.
    fn start_over(&mut self, port: PortNumber) {
        let own = &mut self.ports[port.index()];
        #[cfg(feature = "roce")]
        own.tables.follow(own.interface.addresses());
        for link in &mut own.links {
            (link.is_ready, link.failure) = (false, None);
        }
        (own.fault, own.needs_review) = (None, true);
    }

    fn free_link(&mut self, port: PortNumber, index: usize) {
        self.close_link(port, index);
        let link = &mut self.ports[port.index()].links[index];
        (link.partition, link.failure) = (None, None);
    }

    /// Has the next poll bring the port's links up to date.
    pub(super) fn review(&mut self, port: PortNumber) {
        (self.ports[port.index()].needs_review, self.due) = (true, Instant::ZERO);
    }

    /// Has the next poll look at IP, if `is_wanted`.
    pub(super) fn wake_if(&mut self, is_wanted: bool) {
        if is_wanted {
            self.due = Instant::ZERO;
        }
    }

    /// Has the next frame raise an event.
    fn arm(&mut self) {
        (self.ports.iter_mut().flat_map(|port| &mut port.links))
            .filter_map(|link| link.frames.as_mut())
            .for_each(Frames::arm);
    }

    /// Whether `event` is about these queues, and so nothing to the program.
    pub(super) fn claims(&mut self, event: &DeviceEvent) -> bool {
        (self.ports.iter_mut().flat_map(|port| &mut port.links))
            .filter_map(|link| link.frames.as_mut())
            .any(|frames| frames.claims(event))
    }

    #[inline]
    pub(super) fn next_event(&mut self) -> Option<Event> {
        let event = self.may_have_events.then(|| self.find_event())?;
        self.may_have_events = event.is_some();
        event
    }

    fn find_event(&mut self) -> Option<Event> {
        #[cfg(feature = "ipoib")]
        if let Some(event) = self.members.iter_mut().find_map(Member::take_event) {
            return Some(event);
        }
        let mut ports = self.ports.iter_mut();
        ports.find_map(|port| port.interface.take_conflict().map(Event::AddressConflict))
    }
}

impl<P: Platform> Node<P> {
    /// Does what IP has to do, if that can be anything, and returns when to come back.
    pub(super) fn poll_network(&mut self) -> Instant {
        if self.network.due <= self.now {
            self.network.due = self.now + POLL_INTERVAL;
            self.receive_frames();
            let (deadline, network) = (self.advance_network(), &mut self.network);
            (network.due, network.deadline) = (network.due.min(deadline), deadline);
            network.may_have_events = true;
            if !self.poll_again {
                network.arm();
            }
        }
        self.network.deadline
    }

    fn receive_frames(&mut self) {
        for port in PortNumber::ALL {
            for link in 0..MAX_LINKS {
                match self.network.answer_frames(self.now, port, link) {
                    Ok(has_received) => self.poll_again |= has_received,
                    Err(reason) => self.fail_link(port, link, reason),
                }
            }
        }
    }

    /// Returns when to come back.
    pub(super) fn advance_network(&mut self) -> Instant {
        if self.ensure_running().is_err() {
            return Instant::NEVER;
        }
        let mut next = Instant::NEVER;
        for port in PortNumber::ALL {
            #[cfg(feature = "ipoib")]
            if self.ports[port.index()].sa.take_group_change() {
                self.follow_groups(port);
                self.network.review(port);
            }
            let mut has_changed =
                core::mem::take(&mut self.network.ports[port.index()].needs_review);
            if has_changed {
                self.choose_links(port);
            }
            for link in 0..MAX_LINKS {
                has_changed |= self.advance_link(port, link);
                match self.network.ports[port.index()].links[link] {
                    Link {
                        partition: None, ..
                    } => {}
                    Link { due, .. } if self.now < due => next = next.min(due),
                    _ => self.network.due = Instant::ZERO,
                }
            }
            next = next.min(self.network.ports[port.index()].send_unsolicited(self.now));
            if self.network.ports[port.index()].interface.take_change() || has_changed {
                self.resolver.retry_all();
                self.poll_again = true;
            }
        }
        next
    }

    /// The partitions that the port needs a link in; None if that is not known yet.
    fn wanted_links(&self, port: PortNumber) -> Option<heapless::Vec<PKey, MAX_LINKS>> {
        let status = self.device.port(port).ok();
        let is_sound = self.network.ports[port.index()].fault.is_none();
        match status.filter(|_| is_sound).map(|status| status.link_layer) {
            Some(LinkLayer::Ethernet) if cfg!(feature = "roce") => {
                Some([PKey::DEFAULT].into_iter().collect())
            }
            #[cfg(feature = "ipoib")]
            Some(LinkLayer::InfiniBand) if !self.addresses(port).is_empty() => self
                .knows_partitions(port)
                .then(|| self.ipoib_partitions(port)),
            _ => Some(heapless::Vec::new()),
        }
    }

    fn choose_links(&mut self, port: PortNumber) {
        let checked = self
            .addresses(port)
            .iter()
            .try_for_each(|own| self.check_address(own));
        self.network.ports[port.index()].fault = checked.err();
        if let Some(mut wanted) = self.wanted_links(port) {
            for index in 0..MAX_LINKS {
                let old = self.network.ports[port.index()].links[index].partition;
                match old.filter(|old| wanted.contains(old)) {
                    Some(kept) => wanted.retain(|&new| new != kept),
                    None => self.network.free_link(port, index),
                }
            }
            let links = self.network.ports[port.index()].links.iter_mut();
            for (link, new) in links.filter(|link| link.partition.is_none()).zip(wanted) {
                link.partition = Some(new);
            }
        }
        for link in &mut self.network.ports[port.index()].links {
            link.due = Instant::ZERO;
        }
        #[cfg(feature = "ipoib")]
        self.leave_unused_groups(port);
    }

    /// Says whether the link has become ready, or has ceased to be.
    fn advance_link(&mut self, port: PortNumber, index: usize) -> bool {
        let was_ready = self.network.ports[port.index()].links[index].is_ready;
        let mut set_up = SetUp {
            now: self.now,
            device: &mut self.device,
            network: &mut self.network,
            #[cfg(feature = "ipoib")]
            subnet: &mut self.ports[port.index()],
            port,
            index,
        };
        match set_up.advance() {
            Ok(has_issued) => self.poll_again |= has_issued,
            Err(Closed::Device(DeviceError::Busy)) => {}
            Err(reason) => self.fail_link(port, index, reason),
        }
        self.network.ports[port.index()].links[index].is_ready != was_ready
    }

    fn fail_link(&mut self, port: PortNumber, index: usize, reason: Closed) {
        log!(
            info,
            "IP on port {} has failed, and is tried again: {}",
            port,
            reason
        );
        let link = &mut self.network.ports[port.index()].links[index];
        (link.failure, link.due) = (Some(reason), self.now + RETRY_PAUSE);
        self.network.close_link(port, index);
        self.resolver.retry_all();
        self.poll_again = true;
    }
}

impl<P: Platform> Network<P> {
    /// Says whether there were any.
    fn answer_frames(
        &mut self,
        now: Instant,
        port: PortNumber,
        index: usize,
    ) -> Result<bool, Closed> {
        let own = &mut self.ports[port.index()];
        let Some(frames) = &mut own.links[index].frames else {
            return Ok(false);
        };
        let mut has_received = false;
        for _ in 0..BUDGET {
            let Some((frame, sender)) = frames.next_frame()? else {
                break;
            };
            has_received = true;
            match frames.answer(now, &mut own.interface, index, &frame, sender) {
                #[cfg(feature = "smoltcp-014")]
                false if self.tap.is_some_and(|tap| tap.takes(port, &frame, sender)) => {
                    frames.keep(frame)
                }
                _ => frames.repost(frame),
            }
        }
        Ok(has_received)
    }
}

impl<P: Platform> IpPort<P> {
    /// Sends what the interface has to say, and returns when to come back.
    fn send_unsolicited(&mut self, now: Instant) -> Instant {
        let Self {
            interface,
            links,
            stalled_since,
            ..
        } = self;
        for _ in 0..BUDGET {
            let deadline = interface.deadline();
            if now < deadline {
                *stalled_since = Instant::NEVER;
                return deadline;
            }
            let up = || (0..MAX_LINKS).filter(|&index| interface.link_address(index).is_some());
            if up().any(|index| !links[index].is_ready) {
                // The answer to a probe might not be received.
                return Instant::NEVER;
            }
            let mut senders = up().filter_map(|index| links[index].frames.as_ref());
            if senders.all(|frames| frames.sender.has_room()) {
                *stalled_since = Instant::NEVER;
            } else {
                *stalled_since = now.min(*stalled_since);
                if now < *stalled_since + SEND_TIMEOUT {
                    return now + SEND_PAUSE;
                }
            }
            let unsolicited = interface.next_unsolicited(now);
            for (index, link) in links.iter_mut().enumerate() {
                if let (Some(unsolicited), Some(own), Some(frames)) = (
                    &unsolicited,
                    interface.link_address(index),
                    &mut link.frames,
                ) {
                    frames.announce(unsolicited, own);
                }
            }
        }
        now
    }
}
