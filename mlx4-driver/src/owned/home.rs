//! What a device shares with its handles, on any core, and what it leaves them when it is dropped.

use core::cell::UnsafeCell;
use core::sync::atomic::Ordering::{AcqRel, Relaxed};
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU32};

use bareverbs_hal::{Notifier, OutOfTableMemory, Shared, Table, TableMemory};

use super::keys::KeyStates;
use super::sleeper::Sleeper;
use super::{Dropped, DroppedList, FreeMemory, TableBox};
use crate::Profile;

/// Somebody has the job of destroying dropped resources: the device, for as long as it lives.
const SWEEPING: u8 = 1;
/// More have been dropped since they last looked.
const MORE: u8 = 2;

struct State {
    dropped: DroppedList,
    /// [`SWEEPING`] and [`MORE`].
    sweep: AtomicU8,
    /// A bit for each rate that the card can hold a path to. Destinations are made without the device.
    static_rates: AtomicU16,
    /// That of a device that is gone.
    platform: UnsafeCell<Option<TableBox<dyn FreeMemory>>>,
    /// For each slot of the operation queue, the serial of the ticket that waits on it, or zero.
    claims: Table<AtomicU32>,
    keys: KeyStates,
    sleeper: Sleeper,
    notifier: Option<Notifier>,
}

// SAFETY: only whoever has set `SWEEPING` reaches the platform, which is `Send`.
unsafe impl Sync for State {}

/// What a device shares with its handles. Two are equal if they are of one device.
#[derive(Clone)]
pub(crate) struct Home(Shared<State>);

impl PartialEq for Home {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Shared::ptr_eq(&self.0, &other.0)
    }
}

impl Home {
    pub(crate) fn table_bytes(profile: &Profile) -> usize {
        Shared::<State>::BYTES
            + Table::<AtomicU32>::bytes_for(profile.slot_count())
            + KeyStates::table_bytes(profile.memory_keys)
    }

    pub(crate) fn new(
        memory: &mut dyn TableMemory,
        profile: &Profile,
        notifier: Option<Notifier>,
    ) -> Result<Self, OutOfTableMemory> {
        let claims = Table::from_fn(memory, profile.slot_count(), |_| AtomicU32::new(0))?;
        let keys = KeyStates::new(memory, profile.memory_keys)?;
        let state = || State {
            dropped: DroppedList::default(),
            sweep: AtomicU8::new(SWEEPING),
            static_rates: AtomicU16::new(0),
            platform: UnsafeCell::new(None),
            claims,
            keys,
            sleeper: Sleeper::default(),
            notifier,
        };
        Shared::new(memory, state).map(Self)
    }

    #[inline]
    pub(crate) fn claims(&self) -> &[AtomicU32] {
        &self.0.claims
    }

    pub(crate) fn keys(&self) -> &KeyStates {
        &self.0.keys
    }

    pub(crate) fn sleeper(&self) -> &Sleeper {
        &self.0.sleeper
    }

    #[inline]
    pub(crate) fn notifier(&self) -> Option<&Notifier> {
        self.0.notifier.as_ref()
    }

    /// Has the device poll before it sleeps on, for work that has just been left for it.
    #[inline]
    pub(crate) fn wake(&self) {
        if let Some(notifier) = self.notifier()
            && self.0.sleeper.stir()
        {
            notifier.notify();
        }
    }

    pub(crate) fn static_rates(&self) -> u16 {
        self.0.static_rates.load(Relaxed)
    }

    pub(crate) fn set_static_rates(&self, offered: u16) {
        self.0.static_rates.store(offered, Relaxed);
    }

    /// Lists a resource whose last handle is gone, and destroys it if the device is gone too.
    pub(super) fn receive(&self, dropped: Dropped) {
        self.0.dropped.push(dropped);
        self.wake();
        if self.0.sweep.fetch_or(SWEEPING | MORE, AcqRel) & SWEEPING == 0 {
            self.sweep(None);
        }
    }

    #[inline]
    pub(crate) fn has_dropped(&self) -> bool {
        !self.0.dropped.is_empty()
    }

    /// Takes everything that has been dropped so far.
    pub(crate) fn take_dropped(&self) -> DroppedList {
        self.0.dropped.take()
    }

    /// A device's last act, once its card has stopped for good. Resources that are dropped from
    /// now on go straight to `platform`, which is kept until the last handle is gone.
    pub(crate) fn close(&self, platform: Option<TableBox<dyn FreeMemory>>) {
        self.sweep(platform);
    }

    /// Destroys what has been dropped, and leaves the job to whoever drops a resource next.
    fn sweep(&self, mut heir: Option<TableBox<dyn FreeMemory>>) {
        let sweep = &self.0.sweep;
        loop {
            sweep.swap(SWEEPING, AcqRel);
            // SAFETY: both callers have `SWEEPING`, until the exchange below.
            let platform = unsafe { &mut *self.0.platform.get() };
            *platform = heir.take().or(platform.take());
            let mut late = self.take_dropped();
            while let Some(dropped) = late.pop() {
                let memory = dropped.into_holdings().memory;
                if let Some(platform) = platform {
                    // Nobody is left to hear of memory that stays pinned.
                    let _ = platform.free_memory(memory);
                }
            }
            if sweep.compare_exchange(SWEEPING, 0, AcqRel, Relaxed).is_ok() {
                return;
            }
        }
    }
}
