//! What a device shares with its handles, on any core, and what it leaves them when it is dropped.

use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU8, AtomicU32};

use bareverbs_hal::{OutOfTableMemory, Platform, Shared, Table, TableMemory};

use super::retire::{Header, Heir, RetireList, Retiree};
use crate::Profile;
use crate::memory::KeyStates;

/// Somebody has the job of destroying dropped resources: the device, for as long as it lives.
const SWEEPING: u8 = 1;
/// More have been dropped since they last looked.
const MORE: u8 = 2;

/// The platform of a device that is gone, in table memory and with its type erased.
struct Bequest {
    platform: NonNull<()>,
    drop: unsafe fn(NonNull<()>),
}

impl Drop for Bequest {
    fn drop(&mut self) {
        // SAFETY: `bequeath` paired the pointer with this function.
        unsafe { (self.drop)(self.platform) }
    }
}

struct HomeState {
    /// Resources whose last handle is gone, newest first.
    dropped: AtomicPtr<Header>,
    /// [`SWEEPING`] and [`MORE`].
    sweep: AtomicU8,
    bequest: UnsafeCell<Option<Bequest>>,
    /// For each command slot, the serial of the ticket that waits on it, or zero.
    claims: Table<AtomicU32>,
    keys: KeyStates,
}

// SAFETY: a bequest owns a platform, which is `Send`.
unsafe impl Send for HomeState {}
// SAFETY: only whoever set `SWEEPING` reaches the bequest.
unsafe impl Sync for HomeState {}

/// What a device shares with its handles. Two are equal if they are of one device.
#[derive(Clone)]
pub(crate) struct Home(Shared<HomeState>);

impl PartialEq for Home {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        Shared::ptr_eq(&self.0, &other.0)
    }
}

impl Home {
    pub(super) fn table_bytes(profile: &Profile) -> usize {
        Shared::<HomeState>::BYTES
            + Table::<AtomicU32>::bytes_for(profile.slot_count())
            + KeyStates::table_bytes(profile.memory_keys)
    }

    pub(super) fn new(
        memory: &mut dyn TableMemory,
        profile: &Profile,
    ) -> Result<Self, OutOfTableMemory> {
        let claims = Table::from_fn(memory, profile.slot_count(), |_| AtomicU32::new(0))?;
        let keys = KeyStates::new(memory, profile.memory_keys)?;
        let state = || HomeState {
            dropped: AtomicPtr::default(),
            sweep: AtomicU8::new(SWEEPING),
            bequest: UnsafeCell::new(None),
            claims,
            keys,
        };
        Shared::new(memory, state).map(Self)
    }

    pub(crate) fn claims(&self) -> &[AtomicU32] {
        &self.0.claims
    }

    pub(crate) fn keys(&self) -> &KeyStates {
        &self.0.keys
    }

    /// Lists a resource whose last handle is gone, and destroys it if the device is gone too.
    pub(super) fn receive(&self, retiree: Retiree) {
        let push = |head| retiree.link(NonNull::new(head)).as_ptr();
        self.0.dropped.update(Release, Acquire, push);
        if self.0.sweep.fetch_or(SWEEPING | MORE, AcqRel) & SWEEPING == 0 {
            // SAFETY: the job was free, so the device has closed its home.
            unsafe { self.close() }
        }
    }

    /// Takes everything that has been dropped so far.
    pub(super) fn take_dropped(&self) -> RetireList {
        // An idle poll writes no shared cache line.
        if self.0.dropped.load(Relaxed).is_null() {
            return RetireList::default();
        }
        RetireList(NonNull::new(self.0.dropped.swap(ptr::null_mut(), Acquire)))
    }

    /// Keeps `platform` for the resources that outlive the device, until the last handle is gone.
    ///
    /// # Safety
    ///
    /// It is the platform of this home's device, which has yet to [close](Self::close) it.
    pub(super) unsafe fn bequeath<P: Platform>(&self, mut platform: P) {
        /// # Safety
        ///
        /// `place` is a filled `Shared<MaybeUninit<P>>` that nothing uses again.
        unsafe fn drop<P>(place: NonNull<()>) {
            // SAFETY: the caller's promise.
            unsafe { Shared::<MaybeUninit<P>>::from_raw(place.cast()).assume_init_read() };
        }
        let Ok(place) = Shared::new(&mut platform, MaybeUninit::<P>::uninit) else {
            return;
        };
        let place = Shared::into_raw(place).cast::<P>();
        // SAFETY: the place is new, and the device still has the job of sweeping.
        unsafe {
            place.write(platform);
            *self.0.bequest.get() = Some(Bequest {
                platform: place.cast(),
                drop: drop::<P>,
            });
        }
    }

    /// Destroys what has been dropped, and leaves the job to whoever drops a resource next.
    ///
    /// # Safety
    ///
    /// The card has stopped for good, and the caller has the job: it is the device, or has just
    /// set [`SWEEPING`].
    pub(super) unsafe fn close(&self) {
        // SAFETY: the caller has the job.
        let bequest = unsafe { &*self.0.bequest.get() }.as_ref();
        let heir = bequest.map_or(Heir::Nobody, |bequest| Heir::Platform(bequest.platform));
        loop {
            self.0.sweep.swap(SWEEPING, AcqRel);
            let mut late = self.take_dropped();
            while let Some(retiree) = late.pop() {
                // Nobody is left to hear of memory that stays pinned.
                // SAFETY: the platform is that of the resource's device, and the caller's alone.
                let _ = unsafe { retiree.destroy(heir) };
            }
            if self
                .0
                .sweep
                .compare_exchange(SWEEPING, 0, AcqRel, Relaxed)
                .is_ok()
            {
                return;
            }
        }
    }
}
