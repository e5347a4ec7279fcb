//! The way that a refused value comes back.

use core::fmt;

use super::Error;

/// A refusal that hands back what was moved into the call. `?` keeps only the error.
pub struct Refused<T, E = Error> {
    /// The cause.
    pub error: E,
    /// The value, unchanged.
    pub value: T,
}

impl<T, E: Into<Error>> From<Refused<T, E>> for Error {
    fn from(refusal: Refused<T, E>) -> Self {
        refusal.error.into()
    }
}

impl<T, E: fmt::Debug> fmt::Debug for Refused<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T, E: fmt::Display> fmt::Display for Refused<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T, E: fmt::Debug + fmt::Display> core::error::Error for Refused<T, E> {}

pub(crate) fn refuse<R, T>(error: impl Into<Error>, value: T) -> Result<R, Refused<T>> {
    Err(Refused {
        error: error.into(),
        value,
    })
}
