//! Firmware commands: what one is, and the register that carries it.

mod hcr;

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(crate) use self::hcr::Hcr;
use crate::hw::Opcode;

/// The most that a queued command can put in its input mailbox. The rest of it is zero.
pub(crate) const INPUT_BYTES: usize = if cfg!(feature = "roce") { 512 } else { 276 };
/// How much of an output mailbox is kept.
pub(crate) const REPLY_BYTES: usize = 256;

/// The output mailbox of a command.
pub(crate) type Reply = [u8; REPLY_BYTES];

/// Copies the start of a reply as a layout.
pub(crate) fn parse<T: FromBytes + IntoBytes>(reply: &Reply) -> T {
    /// Fields that are known to be aligned are read in one access on every CPU.
    #[repr(align(8))]
    struct Aligned<T>(T);

    /// Inlined, the copy is optimised away, and the alignment with it.
    #[inline(never)]
    fn copy(reply: &Reply, into: &mut [u8]) {
        into.copy_from_slice(&reply[..into.len()]);
    }

    const { assert!(size_of::<T>() <= REPLY_BYTES) };
    let mut layout = Aligned(T::new_zeroed());
    copy(reply, layout.0.as_mut_bytes());
    layout.0
}

/// What the command register is told.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub(crate) opcode: Opcode,
    /// For most commands, the number of the object.
    pub(crate) in_modifier: u32,
    pub(crate) op_modifier: u8,
    /// The input parameter, where that is not a mailbox.
    pub(crate) in_param: u64,
    pub(crate) has_inbox: bool,
    pub(crate) has_outbox: bool,
}

/// One command, ready to be started or queued.
#[derive(Clone, Copy)]
#[must_use]
pub(crate) struct Command<'a> {
    pub(crate) request: Request,
    /// The start of the input mailbox. If it is empty, that is left as it has been filled.
    pub(crate) inbox: &'a [u8],
}

impl<'a> Command<'a> {
    /// A command with no mailboxes.
    pub(crate) fn new(opcode: Opcode, in_modifier: u32) -> Self {
        Self {
            request: Request {
                opcode,
                in_modifier,
                op_modifier: 0,
                in_param: 0,
                has_inbox: false,
                has_outbox: false,
            },
            inbox: &[],
        }
    }

    /// 2RST or an HW2SW command, with the modifier that asks for no copy of the context.
    pub(crate) fn take_back(opcode: Opcode, in_modifier: u32) -> Self {
        Self::new(opcode, in_modifier).op_modifier(if opcode == Opcode::ToRstQp { 2 } else { 1 })
    }

    pub(crate) fn op_modifier(mut self, op_modifier: u8) -> Self {
        self.request.op_modifier = op_modifier;
        self
    }

    /// Sets the input parameter of a command that has no input mailbox.
    pub(crate) fn in_param(mut self, value: u64) -> Self {
        self.request.in_param = value;
        self
    }

    /// Sets the start of the input mailbox, which is copied when the command is started or queued.
    pub(crate) fn inbox<T: IntoBytes + Immutable>(mut self, layout: &'a T) -> Self {
        const { assert!(size_of::<T>() <= INPUT_BYTES) };
        self.request.has_inbox = true;
        self.inbox = layout.as_bytes();
        self
    }

    /// Gives the command the input mailbox as [`Hcr::inbox`] has had it filled.
    pub(crate) fn with_filled_inbox(self) -> Self {
        self.inbox(&())
    }

    /// Gives the command an output mailbox.
    pub(crate) fn with_outbox(mut self) -> Self {
        self.request.has_outbox = true;
        self
    }
}
