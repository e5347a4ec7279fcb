//! One firmware command, as its handler sees it.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Chip;
use crate::{Opcode, Rule, Status};

/// A command's immediate result, or the status that refuses it.
pub(crate) type Outcome = Result<u64, Status>;

/// The parameters of a command, as written to the command register.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Command {
    pub(crate) opcode: Opcode,
    pub(crate) op_modifier: u8,
    pub(crate) in_modifier: u32,
    /// An immediate value, or the input mailbox's bus address.
    pub(crate) in_param: u64,
    /// The output mailbox's bus address.
    pub(crate) out_param: u64,
}

impl Chip {
    /// Reads the start of the input mailbox as a `T`.
    pub(crate) fn input<T: FromBytes + IntoBytes>(
        &mut self,
        command: &Command,
    ) -> Result<T, Status> {
        let mut value = T::new_zeroed();
        self.input_bytes(command, value.as_mut_bytes())?;
        Ok(value)
    }

    /// Fills `into` from the start of the input mailbox.
    pub(crate) fn input_bytes(&mut self, command: &Command, into: &mut [u8]) -> Result<(), Status> {
        let purpose = format_args!("the input mailbox of {}", command.opcode);
        self.check_mailbox(command.in_param, purpose)?;
        self.dma_read(command.in_param, into, purpose)
            .map_err(|_| Status::INTERNAL_ERROR)?;
        if let Some(traced) = self.trace.current() {
            traced.input = into.to_vec();
        }
        Ok(())
    }

    /// Writes `value` to the output mailbox.
    pub(crate) fn output<T>(&mut self, command: &Command, value: &T) -> Outcome
    where
        T: IntoBytes + Immutable + ?Sized,
    {
        let purpose = format_args!("the output mailbox of {}", command.opcode);
        self.check_mailbox(command.out_param, purpose)?;
        self.dma_write(command.out_param, value.as_bytes(), purpose)
            .map_err(|_| Status::INTERNAL_ERROR)?;
        if let Some(traced) = self.trace.current() {
            traced.output = value.as_bytes().to_vec();
        }
        Ok(0)
    }

    fn check_mailbox(
        &mut self,
        address: u64,
        mailbox: impl std::fmt::Display,
    ) -> Result<(), Status> {
        let alignment = self.model.unknowns.mailbox_alignment;
        if address.is_multiple_of(alignment) {
            return Ok(());
        }
        let message =
            format_args!("{mailbox} is at {address:#x}, which is not a multiple of {alignment}");
        Err(self.refuse(Status::BAD_PARAMETER, Rule::MailboxAlignment, message))
    }
}
