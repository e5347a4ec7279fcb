//! Showing what passes between the driver and the card, to a flight recorder or the like.

use core::any::Any;
use core::iter::empty;

use bareverbs_hal::{Coherent, Instant, Platform};

use super::Hca;
use super::pci::read_config;
use crate::Error;
use crate::hw::{Opcode, Status};
use crate::owned::TableBox;

const WORD: usize = size_of::<u32>();
/// As far as the error-reporting capability of every card on record.
const CONFIG_BYTES: u16 = 0x200;

/// What an [`Observer`] is shown, and which words come with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Activity {
    /// Configuration space, before a reset or once it is restored; zero where it is not read.
    Config { is_restored: bool },
    /// The reset register was written, or else the platform reset the function.
    Reset { by_register: bool },
    /// Whether the reset had freed the ownership word.
    OwnershipFreed(bool),
    /// A command was started, with this input mailbox.
    Command {
        opcode: Opcode,
        op_modifier: u8,
        in_modifier: u32,
        in_param: u64,
    },
    /// It ended, with the start of this output mailbox.
    Done { status: Status, out_param: u64 },
    /// The card wrote this EQE.
    Event,
    /// The driver gave the card up, with this error buffer if that could be read.
    Fault(Error),
}

/// See [`Device::observe`](crate::Device::observe).
pub trait Observer: Any + Send {
    /// `time` is the platform's. The `words` are as the card has them, keys included.
    fn observe(&mut self, time: Instant, activity: Activity, words: &mut dyn Iterator<Item = u32>);
}

/// When there is something to show.
pub(crate) enum Moment<'a> {
    Of(&'a Activity),
    Started,
    Ended,
}

/// The function is reached through a pointer, so that a program with no observer does not link it.
pub(crate) type Observing<P> = (TableBox<dyn Observer>, fn(&mut Hca<P>, Moment<'_>));

impl<P: Platform> Hca<P> {
    pub(crate) fn note(&mut self, moment: Moment<'_>) {
        if let Some((_, show)) = self.observer {
            show(self, moment);
        }
    }

    pub(crate) fn show(&mut self, moment: Moment<'_>) {
        use Error::{BadReply, Command, CommandTimeout, FirmwareCrashed};
        let (time, hcr, request) = (self.platform.now(), &self.hcr, self.hcr.request);
        let Some((observer, _)) = &mut self.observer else {
            return;
        };
        let mut show = |activity, words: &mut dyn Iterator<Item = u32>| {
            observer.observe(time, activity, words)
        };
        let words = |memory: Coherent<P::Bus>| {
            (0..memory.len() / WORD).map(move |word| memory.load32(word * WORD))
        };
        match moment {
            Moment::Started => {
                let command = Activity::Command {
                    opcode: request.opcode,
                    op_modifier: request.op_modifier,
                    in_modifier: request.in_modifier,
                    in_param: request.in_param,
                };
                show(command, &mut words(hcr.input()));
            }
            Moment::Ended => {
                let (status, out_param) = (hcr.status, hcr.out_param());
                let has_outbox = request.has_outbox && status.code() == 0;
                let mut outbox = words(hcr.output()).take_while(|_| has_outbox);
                show(Activity::Done { status, out_param }, &mut outbox);
            }
            Moment::Of(&activity @ Activity::Config { is_restored }) => {
                let read = |offset| read_config(&mut *self.platform, offset).unwrap_or(0);
                show(activity, &mut (0..CONFIG_BYTES).step_by(WORD).map(read));
                if is_restored {
                    let was_free = hcr.take_ownership() == 0;
                    show(Activity::OwnershipFreed(was_free), &mut empty());
                }
            }
            Moment::Of(&Activity::Event) => show(Activity::Event, &mut words(self.eq.last())),
            // After any other fault the card may be in no state to be read.
            Moment::Of(
                &fault @ Activity::Fault(CommandTimeout { .. } | FirmwareCrashed { .. }),
            )
            | Moment::Of(&fault @ Activity::Fault(Command { .. } | BadReply { .. }))
                if let Some((page, buffer)) = &self.error_buffer =>
            {
                let offsets = buffer.clone().step_by(WORD);
                show(fault, &mut offsets.map(|offset| page.read(offset)));
            }
            Moment::Of(&activity) => show(activity, &mut empty()),
        }
    }
}
