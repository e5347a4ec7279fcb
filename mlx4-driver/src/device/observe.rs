//! What is kept for a bug report.

use core::any::Any;

use bareverbs_hal::Platform;

use crate::hca::Hca;
use crate::owned::TableBox;
use crate::{Device, Error, Observer};

impl<P: Platform> Device<P> {
    /// Shows `observer` each reset, command, event and fault from now on. It lives in table memory.
    pub fn observe(&mut self, observer: impl Observer) -> Result<(), Error> {
        let observer = TableBox::new(self.table_memory(), || observer)?;
        self.hca.observer = Some((observer.map(|observer| observer as _), Hca::show));
        Ok(())
    }

    /// What [`observe`](Self::observe) was last given, if it is a `T`.
    pub fn observer<T: Observer>(&mut self) -> Option<&mut T> {
        let (observer, _) = self.hca.observer.as_mut()?;
        (&mut **observer as &mut dyn Any).downcast_mut()
    }

    /// The first refusal that the last bring-up went on after, though no healthy card gives it.
    pub fn tolerated(&self) -> Option<Error> {
        self.hca.tolerated
    }
}
