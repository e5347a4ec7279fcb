//! Arming what a sleeping device waits for: its EQ, and the queue sets that nobody else arms.
//!
//! A set stays armed until its next completion, so an idle one costs nothing. Only those that have
//! had an event since are looked at, and what their poller has consumed says what becomes of them.

use core::time::Duration;

use bareverbs_hal::{Instant, OutOfTableMemory, Platform, Table, TableMemory};

use super::Hca;
use crate::owned::Number;
use crate::verbs::arming::{Answered, Purpose};
use crate::verbs::cqe::arm_doorbell;
use crate::{CqNumber, Error, Event, Profile};

/// How long a set that another thread polls is left alone, since it may come back.
const ELSEWHERE_FOR: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    /// Not on the list: armed, or not ours to arm.
    Unlisted,
    /// It is to be armed once its poller stops taking completions.
    Active,
    /// Armed at the last look, and listed only until it is known who polls it.
    Armed,
    /// It has had an event, and the program has perhaps not had its turn since.
    Fired,
    /// It holds entries that the program leaves there. Armed, it would fire at once for ever.
    Neglected,
    /// It was polled while this thread slept.
    Elsewhere,
}

#[derive(Clone, Copy)]
struct Watched {
    standing: Standing,
    /// Its poller's consumer index when it was last seen unarmed. An event is for an entry from there on.
    consumed: u32,
}

/// The sets that the next sleep has to look at.
pub(crate) struct Watchlist {
    /// By position in the registry.
    sets: Table<Watched>,
    listed: Table<u32>,
    len: usize,
    /// When the sets that are elsewhere are tried again.
    retry: Instant,
}

impl Watchlist {
    pub(super) fn table_bytes(profile: &Profile) -> usize {
        let count =
            profile.completion_queues as usize * usize::from(profile.interrupts != Some(false));
        Table::<Watched>::bytes_for(count) + Table::<u32>::bytes_for(count)
    }

    pub(super) fn new(
        memory: &mut dyn TableMemory,
        profile: &Profile,
    ) -> Result<Self, OutOfTableMemory> {
        let count = profile.completion_queues as usize;
        let unlisted = Watched {
            standing: Standing::Unlisted,
            consumed: 0,
        };
        Ok(Self {
            sets: Table::from_fn(memory, count, |_| unlisted)?,
            listed: Table::from_fn(memory, count, |_| 0)?,
            len: 0,
            retry: Instant::ZERO,
        })
    }

    fn list(&mut self, position: usize, standing: Standing) {
        let set = &mut self.sets[position];
        if set.standing == Standing::Unlisted {
            self.listed[self.len] = position as u32;
            self.len += 1;
        }
        set.standing = standing;
    }
}

impl<P: Platform> Hca<P> {
    /// Whether events interrupt, or will once the card runs.
    pub(crate) fn has_interrupts(&self) -> bool {
        P::INTERRUPTS && self.watchlist.is_some()
    }

    /// Turns MSI-X on, and says whether it is. Unless the profile insists, a refusal leaves the card polled.
    pub(crate) fn enable_interrupts(&mut self) -> Result<bool, Error> {
        let vectors = 1 + self.profile.interrupt_vectors as u16;
        let routed = match self.has_interrupts() {
            true => self.platform.enable_msix(vectors),
            false => Err(bareverbs_hal::Error::NoInterrupts),
        };
        match routed {
            Ok(routed) => self.place_vectors(routed)?,
            Err(error) if self.profile.interrupts == Some(true) => return Err(error.into()),
            Err(_) if P::INTERRUPTS => self.watchlist = None,
            Err(_) => {}
        }
        Ok(routed.is_ok())
    }

    pub(crate) fn disable_interrupts(&mut self) {
        if self.has_interrupts() {
            self.platform.disable_msix();
        }
    }

    /// Takes in a completion event.
    pub(super) fn note_completion(&mut self, number: CqNumber) {
        let answered = match self.cq_entry(number) {
            Some(Some(cq)) => cq.signals.arming.fire(),
            _ => return self.tables.report(Event::Completion(number)),
        };
        self.answer(number, answered);
        let position = self.position(Number::cq(number));
        if let Some(watchlist) = self.watchlist.as_mut().filter(|_| P::INTERRUPTS)
            && watchlist.sets[position].standing != Standing::Elsewhere
        {
            watchlist.list(position, Standing::Fired);
        }
    }

    /// Tells whoever had armed a CQ.
    pub(super) fn answer(&mut self, number: CqNumber, answered: Answered) {
        let position = self.position(Number::cq(number));
        let is_owed = P::INTERRUPTS
            && answered.owes_solicited()
            && self.arm_cq(position, Purpose::SolicitedEvent).is_err();
        if answered.is_reported() || is_owed {
            self.tables.report(Event::Completion(number));
        }
        if let Some(cq) = &self.tables.queues.cqs[position]
            && P::INTERRUPTS
            && answered.notifies()
        {
            cq.signals.notify();
        }
    }

    /// Has the next sleep arm a CQ that the card has just been given.
    pub(super) fn watch_new_cq(&mut self, number: CqNumber) {
        let position = self.position(Number::cq(number));
        if let Some(watchlist) = self.watchlist.as_mut().filter(|_| P::INTERRUPTS) {
            watchlist.sets[position].consumed = 0;
            watchlist.list(position, Standing::Active);
        }
    }

    /// Arms a CQ in its poller's stead.
    fn arm_cq(&mut self, position: usize, purpose: Purpose) -> Result<(), Error> {
        let page = self.tables.queues.cqs[position].as_ref();
        let page = page.ok_or(Error::Stale)?.signals.uar.1;
        let (mut uar, bus) = (self.map_uar(page, false)?, self.platform.bus());
        if let Some(cq) = &self.tables.queues.cqs[position]
            && let Some(events) = cq.signals.arming.request(purpose)
        {
            let consumed = cq.signals.consumed();
            let doorbell = arm_doorbell(&cq.record, cq.number, consumed, events, purpose, &bus);
            uar.arm_cq(doorbell, &bus);
        }
        Ok(())
    }

    /// Gives each listed set the standing that `review` says, and drops those that it unlists.
    fn review_sets(&mut self, mut review: impl FnMut(&mut Self, usize, &mut Watched) -> Standing) {
        let Some(mut watchlist) = self.watchlist.take() else {
            return;
        };
        for index in (0..watchlist.len).rev() {
            let position = watchlist.listed[index] as usize;
            let set = &mut watchlist.sets[position];
            set.standing = review(self, position, set);
            if set.standing == Standing::Unlisted {
                watchlist.len -= 1;
                watchlist.listed[index] = watchlist.listed[watchlist.len];
            }
        }
        self.watchlist = Some(watchlist);
    }

    /// Arms the sets and the EQ of a running card. Says whether an interrupt will tell of all that
    /// the program has yet to see.
    pub(crate) fn arm(&mut self, now: Instant) -> bool {
        let due = self.watchlist.as_mut().filter(|list| now >= list.retry);
        let retries = due.map(|list| list.retry = now + ELSEWHERE_FOR).is_some();
        let mut may_sleep = true;
        self.review_sets(|hca, position, set| {
            let (standing, is_busy) = hca.look_at(position, set, retries);
            may_sleep &= !is_busy;
            standing
        });
        if may_sleep {
            self.eq.arm();
        }
        may_sleep && !self.eq.has_entry()
    }

    /// A set's new standing, and whether the program should have another turn first.
    fn look_at(&mut self, position: usize, set: &mut Watched, retries: bool) -> (Standing, bool) {
        let cq = self.tables.queues.cqs[position].as_ref();
        let Some(signals) = cq.map(|cq| &cq.signals).filter(|cq| cq.wakes_device()) else {
            return (Standing::Unlisted, false);
        };
        // One entry may stand for many completions, so a poller can be busy and consume nothing.
        let is_mid_entry = signals.take_busy();
        let consumed = signals.consumed();
        if set.standing == Standing::Elsewhere && !retries {
            return (Standing::Elsewhere, false);
        } else if signals.arming.is_armed() {
            return (Standing::Unlisted, is_mid_entry);
        }
        let has_moved = core::mem::replace(&mut set.consumed, consumed) != consumed;
        match set.standing {
            Standing::Elsewhere => {}
            _ if has_moved || is_mid_entry => return (Standing::Active, true),
            Standing::Fired => return (Standing::Neglected, true),
            Standing::Neglected => return (Standing::Neglected, false),
            _ => {}
        }
        // The card fires at once if an entry lies beyond the index, so none can slip in between.
        match self.arm_cq(position, Purpose::Interrupt) {
            Ok(()) => (Standing::Armed, is_mid_entry),
            Err(_) => (Standing::Active, true),
        }
    }

    /// Ends a sleep. A set that was polled during it is another thread's, and need not end the next.
    pub(crate) fn wake_up(&mut self) {
        self.home.sleeper().wake_up();
        self.review_sets(
            |hca, position, set| match &hca.tables.queues.cqs[position] {
                Some(cq) if cq.signals.consumed() != set.consumed => Standing::Elsewhere,
                _ => set.standing,
            },
        );
    }
}
