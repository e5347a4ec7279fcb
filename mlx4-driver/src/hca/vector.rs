//! An EQ and an MSI-X vector for one queue set.

use bareverbs_hal::{Coherent, Notifier, Platform};

use super::{Hca, Then};
use crate::cmd::Command;
use crate::event::{EqContext, EventRing};
use crate::hw::{Opcode, PAGE};
use crate::owned::{Owned, TableBox};
use crate::queue::sleep::OwnEq;
use crate::verbs::hardware::EqHardware;
use crate::{Error, ResourceKind};

/// An EQ that the card has yet to be told of.
pub(crate) struct NewEq {
    context: EqContext,
    pub(super) hardware: Owned<EqHardware>,
}

impl<P: Platform> Hca<P> {
    /// Numbers the EQs of the `routed` vectors, of which the device's own has the first.
    pub(crate) fn place_vectors(&mut self, routed: u16) -> Result<(), Error> {
        let first = self.eq.number;
        let numbers = self.tables.numbers_mut(ResourceKind::InterruptVector);
        match numbers.usage() {
            (_, 0) => numbers.place(first + 1, first + u32::from(routed)),
            (_, before) if before < routed.into() => {}
            _ => return Err(bareverbs_hal::Error::NoInterrupts.into()),
        }
        Ok(())
    }

    /// Takes a vector, and makes its EQ, the poller's view of that, and the notifier that it raises.
    pub(crate) fn prepare_eq(&mut self) -> Result<(NewEq, TableBox<OwnEq<P>>, Notifier), Error> {
        if !self.has_interrupts() {
            return Err(bareverbs_hal::Error::NoInterrupts.into());
        } else if self.profile.interrupt_vectors == 0 {
            let why = "a queue set's own interrupt needs `Profile::interrupt_vectors`";
            return Err(Error::Invalid(why));
        }
        let ring = self.own_ring(PAGE)?;
        let number = self.allocate_number(ResourceKind::InterruptVector)?;
        let hardware = self.own(EqHardware { number, ring })?;
        let vector = (number - self.eq.number) as u16;
        let notifier = self.platform.notifier(vector)?;
        let block = &hardware.ring.block;
        // SAFETY: the block is coherent, and the set's CQ holds it.
        let entries = unsafe { Coherent::new(block, self.platform.bus()) }.slice(0, PAGE);
        let mut ring = EventRing::new(entries, block.bus());
        ring.number = number;
        let context = ring.prepare(&mut *self.platform, &hardware.ring.pages, Some(vector))?;
        let is_ready = false;
        let reader = TableBox::new(&mut *self.platform, || OwnEq { ring, is_ready })?;
        Ok((NewEq { context, hardware }, reader, notifier))
    }

    /// Starts a batch with SW2HW_EQ.
    pub(super) fn queue_eq(&mut self, eq: &NewEq) {
        let command = Command::new(Opcode::Sw2HwEq, eq.hardware.number).inbox(&eq.context);
        self.tables.operations.append(&command, Then::Nothing);
    }
}
