//! Injected faults that wait for some commands or completions to pass.

#[derive(Debug)]
struct Countdown<Subject, Effect> {
    only: Option<Subject>,
    left: u64,
    effect: Effect,
}

#[derive(Debug)]
pub(crate) struct Countdowns<Subject, Effect>(Vec<Countdown<Subject, Effect>>);

impl<Subject, Effect> Default for Countdowns<Subject, Effect> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<Subject: Copy + PartialEq, Effect: Copy> Countdowns<Subject, Effect> {
    /// Adds a fault that strikes once `left` have passed, counting `only` those if it is given.
    pub(crate) fn add(&mut self, only: Option<Subject>, left: u64, effect: Effect) {
        self.0.push(Countdown { only, left, effect });
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Counts one command or completion, and gives the effect of a fault that strikes it.
    pub(crate) fn count(&mut self, subject: Subject) -> Option<Effect> {
        let mut struck = None;
        self.0.retain_mut(|countdown| {
            if countdown.only.is_some_and(|wanted| wanted != subject) {
                return true;
            }
            match countdown.left.checked_sub(1) {
                Some(left) => countdown.left = left,
                None => {
                    struck = Some(countdown.effect);
                    return false;
                }
            }
            true
        });
        struck
    }
}
