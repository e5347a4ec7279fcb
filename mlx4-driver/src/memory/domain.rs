//! Protection domains: which queue pairs a key works on.

use core::fmt;

use crate::Error;
use crate::owned::{Home, Number, Owned};

/// A protection domain. A key opens its memory only through queue pairs of the same domain.
///
/// Clones name the same domain, which lasts as long as any of them or anything made in it.
#[derive(Clone)]
pub struct Pd(pub(crate) Owned<Number>);

impl Pd {
    pub(crate) fn number(&self) -> u32 {
        self.0.1
    }

    /// Refuses a domain of another card, whose number would mean something else here.
    pub(crate) fn check_home(&self, home: &Home) -> Result<(), Error> {
        (self.0.home() == home)
            .then_some(())
            .ok_or(Error::WrongDevice)
    }
}

impl PartialEq for Pd {
    fn eq(&self, other: &Self) -> bool {
        self.number() == other.number() && self.0.home() == other.0.home()
    }
}

impl Eq for Pd {}

impl fmt::Debug for Pd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pd").field(&self.number()).finish()
    }
}
