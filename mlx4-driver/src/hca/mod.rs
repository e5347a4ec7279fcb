//! The state of one card (an HCA, in InfiniBand's words), and the bookkeeping on it.
//!
//! Nothing here waits. The device's calls queue operations, and the control task carries them out.

mod buffers;
mod cq;
mod faults;
mod icm;
mod keys;
mod modify_qp;
mod mpt;
mod observer;
mod operations;
mod pci;
mod pending;
mod qp;
mod registry;
mod resources;
mod sizes;
mod sleep;
#[cfg(feature = "srq")]
mod srq;
mod tables;
mod vector;
mod watch;

use core::ops::{Deref, DerefMut, Range};

use bareverbs_hal::{BusAddress, Coherent, DmaBlock, Instant, Platform};

pub(crate) use self::icm::{IcmMemory, allocate_pages};
pub(crate) use self::modify_qp::commands_to_start;
pub(crate) use self::observer::Moment;
pub use self::observer::{Activity, Observer};
pub(crate) use self::operations::{Operation, OperationQueue, Then};
use self::pci::Pci;
pub use self::pending::{Pending, Provisional};
pub(crate) use self::qp::QpLinks;
use self::sleep::Watchlist;
use self::tables::Tables;
use crate::cmd::Hcr;
use crate::event::EventRing;
use crate::hw::{MAILBOX_BYTES, Page, REGISTER_BAR};
use crate::owned::{DroppedList, Home, Room, TableBox};
use crate::port::Port;
use crate::verbs::rq::OVERFLOW_BYTES;
use crate::{Capabilities, Error, Event, PortNumber, PortStatus, Profile, Refused, Stage};

/// The page of BAR0 with the command register and the ownership word.
const COMMAND_PAGE: u64 = 0x8_0000;

/// What the control task is doing, or has been asked to do.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub(crate) enum Phase {
    Starting,
    Running,
    /// Finishing the operations that were queued before shutdown.
    Draining,
    /// Undoing bring-up.
    Stopping,
    /// Stopping the card by a reset.
    Aborting,
    Stopped,
}

/// A platform that its device can give away although it has a destructor.
pub(crate) struct Held<P>(pub(crate) Option<P>);

const GIVEN_AWAY: &str = "the platform is given away only as the device ends";

impl<P> Deref for Held<P> {
    type Target = P;

    fn deref(&self) -> &P {
        self.0.as_ref().expect(GIVEN_AWAY)
    }
}

impl<P> DerefMut for Held<P> {
    fn deref_mut(&mut self) -> &mut P {
        self.0.as_mut().expect(GIVEN_AWAY)
    }
}

/// Where the platform goes if resources outlive the device.
pub(crate) type PlatformRoom<P> = Room<P, 32>;

pub(crate) struct Hca<P: Platform> {
    pub(crate) platform: Held<P>,
    /// Reserved at the start, because a drop cannot fail.
    pub(crate) platform_room: Option<TableBox<PlatformRoom<P>>>,
    pub(crate) profile: Profile,
    pub(crate) capabilities: Capabilities,
    phase: Phase,
    /// What a failed command is said to have been part of.
    pub(crate) stage: Stage,
    pub(crate) fault: Option<Error>,
    /// Whether the card may still reach memory that it has been told of.
    pub(crate) card_is_live: bool,
    /// The time of the poll that is under way.
    pub(crate) now: Instant,
    pub(crate) pci: Pci<P>,
    pub(crate) hcr: Hcr<P>,
    pub(crate) eq: EventRing<P>,
    /// There is one unless the card is polled.
    watchlist: Option<Watchlist>,
    /// Where the card puts the rest of a long datagram.
    pub(crate) overflow_address: BusAddress,
    /// The mailboxes, the EQ and the overflow area; freed only with the device.
    pub(crate) control_block: Option<DmaBlock>,
    pub(crate) icm: IcmMemory,
    /// The catastrophic-error buffer.
    pub(crate) error_buffer: Option<(Page<P::Bar>, Range<usize>)>,
    pub(crate) observer: Option<observer::Observing<P>>,
    pub(crate) tolerated: Option<Error>,
    pub(crate) next_health_check: Instant,
    /// Until when the control task has nothing to do of its own accord.
    pub(crate) idle_until: Instant,
    /// When to see again whether the running command has ended.
    pub(crate) next_look: Instant,
    pub(crate) tables: Tables,
    pub(crate) ports: [Port; 2],
    pub(crate) home: Home,
    /// How many resources have not been destroyed.
    pub(crate) resources: usize,
    /// Dropped resources that wait for room in the operation queue.
    dropped: DroppedList,
    /// Dropped resources that the card would not give up; a reset frees them.
    stuck: DroppedList,
}

impl<P: Platform> Hca<P> {
    /// Takes the platform only if it succeeds. `with` is made from table memory too.
    pub(crate) fn new<T>(
        mut platform: P,
        profile: &Profile,
        with: impl FnOnce(&mut P) -> Result<T, Error>,
    ) -> Result<(Self, T), Refused<P>> {
        let parts = (|| {
            profile.validate()?;
            let (pci, capabilities) = Pci::identify(&mut platform)?;
            let page = Page::map(&mut platform, REGISTER_BAR, COMMAND_PAGE)?;
            let notifier = match P::INTERRUPTS.then(|| platform.notifier(0)) {
                Some(Err(error)) if profile.interrupts == Some(true) => return Err(error.into()),
                notifier => notifier.and_then(Result::ok),
            };
            let watchlist = (notifier.is_some() && profile.interrupts != Some(false))
                .then(|| Watchlist::new(&mut platform, profile))
                .transpose()?;
            let home = Home::new(&mut platform, profile, notifier)?;
            let tables = Tables::new(&mut platform, profile, &home)?;
            let room = PlatformRoom::reserve(&mut platform)?;
            let extra = with(&mut platform)?;
            let block = allocate_pages(&mut platform, profile.control_block_bytes())?;
            Ok((
                pci,
                capabilities,
                page,
                watchlist,
                home,
                tables,
                room,
                extra,
                block,
            ))
        })();
        let (pci, capabilities, page, watchlist, home, tables, room, extra, block) = match parts {
            Ok(parts) => parts,
            Err(error) => {
                let value = platform;
                return Err(Refused { error, value });
            }
        };
        // SAFETY: the block is coherent, and is freed only when the views are used no more.
        let view = unsafe { Coherent::new(&block, platform.bus()) };
        let (eq_offset, overflow_offset) = (
            2 * MAILBOX_BYTES,
            profile.control_block_bytes() - OVERFLOW_BYTES,
        );
        let eq = view.slice(eq_offset, overflow_offset - eq_offset);
        let hca = Self {
            platform: Held(Some(platform)),
            platform_room: Some(room),
            profile: *profile,
            capabilities,
            phase: Phase::Starting,
            stage: Stage::Firmware,
            fault: None,
            card_is_live: false,
            now: Instant::ZERO,
            pci,
            hcr: Hcr::new(page, view.slice(0, eq_offset), block.bus()),
            eq: EventRing::new(eq, block.bus().offset(eq_offset)),
            watchlist,
            overflow_address: block.bus().offset(overflow_offset),
            control_block: Some(block),
            icm: IcmMemory::default(),
            error_buffer: None,
            observer: None,
            tolerated: None,
            next_health_check: Instant::ZERO,
            idle_until: Instant::ZERO,
            next_look: Instant::ZERO,
            tables,
            ports: [Port::default(); 2],
            home,
            resources: 0,
            dropped: DroppedList::default(),
            stuck: DroppedList::default(),
        };
        Ok((hca, extra))
    }

    pub(crate) fn phase(&self) -> Phase {
        self.phase
    }

    pub(crate) fn enter(&mut self, phase: Phase) {
        log!(info, "card: {:?}", phase);
        self.phase = phase;
        let operations = &mut self.tables.operations;
        (operations.has_grown, operations.has_moved) = (true, true);
        self.home.wake();
    }

    pub(crate) fn ensure_running(&self) -> Result<(), Error> {
        match self.phase {
            Phase::Running => Ok(()),
            _ => Err(self.fault.unwrap_or(Error::NotRunning)),
        }
    }

    pub(crate) fn port(&self, port: PortNumber) -> Result<&PortStatus, Error> {
        match self.capabilities.usable_ports {
            [] => Err(self.fault.unwrap_or(Error::NotRunning)),
            _ if port.get() > self.capabilities.port_count => Err(Error::NoSuchPort(port)),
            &[only] if only != port => Err(Error::NoLinkLayer(port)),
            _ => Ok(&self.ports[port.index()].status),
        }
    }

    fn set_port_open(&mut self, port: PortNumber, open: bool) {
        if let Some(event) = self.ports[port.index()].set_open(open) {
            self.tables.report(Event::Port { port, event });
        }
        self.follow_mtus();
    }
}
