//! The host command register and its two mailboxes. One command runs at a time, and is polled.

use core::mem;
use core::time::Duration;

use bareverbs_hal::{Bus, BusAddress, Coherent, Instant, Platform};
use bitfield_struct::bitfield;

use super::{Command, REPLY_BYTES, Reply, Request};
use crate::hw::{ALL_ONES, MAILBOX_BYTES, Opcode, Page, Status};
use crate::{Error, Stage};

const INPUT_MAILBOX: usize = 0;
const OUTPUT_MAILBOX: usize = MAILBOX_BYTES;

/// Offsets in the page that also holds the ownership word.
const PARAMETERS: usize = 0x680;
const OUTPUT_HIGH: usize = PARAMETERS + 0x0c;
const OUTPUT_LOW: usize = PARAMETERS + 0x10;
const CONTROL: usize = PARAMETERS + 0x18;
const OWNERSHIP: usize = 0x69c;
/// The token that Linux gives a polled command, in the word's upper half.
const POLLED_TOKEN: u32 = 0xffff << 16;

/// Linux's limit, for bring-up, where commands can take seconds.
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// iPXE's limit, for a card whose peers and subnet manager are waiting.
const TIMEOUT: Duration = Duration::from_secs(10);
const SHORTEST_WAIT_NANOS: u64 = 10_000;
const LONGEST_WAIT_NANOS: u64 = 10_000_000;
/// The most that a quick command can be kept waiting because those before it were slow.
const LONGEST_USUAL_NANOS: u64 = 100_000;

#[bitfield(u32, order = Msb, debug = false)]
struct Control {
    status: u8,
    go: bool,
    _event: bool,
    toggle: bool,
    #[bits(5)]
    _reserved: u8,
    #[bits(4)]
    op_modifier: u8,
    #[bits(12)]
    opcode: u16,
}

struct Running {
    stage: Stage,
    since: Instant,
    deadline: Instant,
    /// False if the card was in no state to be given it.
    is_posted: bool,
}

pub(crate) struct Hcr<P: Platform> {
    page: Page<P::Bar>,
    mailboxes: Coherent<P::Bus>,
    mailboxes_on_bus: BusAddress,
    /// How much of the input mailbox may not be zero.
    dirty: usize,
    /// The toggle bit as last written; clear after a reset.
    toggle: bool,
    /// The junk that the control word showed after the last reset, and whether that has gone.
    after_reset: Control,
    has_answered: bool,
    /// The last that was started, and the status of the last that ended.
    pub(crate) request: Request,
    pub(crate) status: Status,
    running: Option<Running>,
    /// A little less than the last commands took. A look before then would mostly be in vain.
    usual_nanos: u64,
}

impl<P: Platform> Hcr<P> {
    /// `mailboxes` is two zeroed pages, which the card reaches at `mailboxes_on_bus`.
    pub(crate) fn new(
        page: Page<P::Bar>,
        mailboxes: Coherent<P::Bus>,
        mailboxes_on_bus: BusAddress,
    ) -> Self {
        Self {
            page,
            mailboxes,
            mailboxes_on_bus,
            dirty: 0,
            toggle: false,
            after_reset: Control::new(),
            has_answered: false,
            request: Command::new(Opcode::QueryFw, 0).request,
            status: Status(0),
            running: None,
            usual_nanos: 0,
        }
    }

    /// Reading the ownership word takes it. It is zero if it was free.
    pub(crate) fn take_ownership(&self) -> u32 {
        self.page.read(OWNERSHIP)
    }

    pub(crate) fn release_ownership(&self) {
        self.page.write(OWNERSHIP, 0);
    }

    /// Forgets the past, and says whether a card fresh from reset can take a command. The rest of
    /// its control word is junk at that point.
    pub(crate) fn ready_after_reset(&mut self) -> bool {
        self.toggle = false;
        self.running = None;
        // Firmware that an earlier driver left running may have written anywhere.
        self.dirty = MAILBOX_BYTES;
        self.after_reset = Control::from_bits(self.page.read(CONTROL));
        self.has_answered = false;
        self.is_idle(self.after_reset)
    }

    /// Fails if the card is gone, or has been reset behind the driver's back.
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.control().map(drop)
    }

    #[inline]
    fn control(&self) -> Result<Control, Error> {
        let word = self.page.read(CONTROL);
        if word == ALL_ONES {
            return Err(Error::Vanished);
        }
        let control = Control::from_bits(word);
        // Junk with no status in it could be what a command that succeeded leaves too.
        let is_junk = word == self.after_reset.into_bits() && control.status() != 0;
        let lost_toggle = self.running.is_none() && !self.is_idle(control);
        match (is_junk || lost_toggle) && self.has_answered {
            true => Err(Error::UnexpectedReset),
            false => Ok(control),
        }
    }

    pub(crate) fn is_gone(&self) -> bool {
        self.page.read(CONTROL) == ALL_ONES
    }

    fn is_idle(&self, control: Control) -> bool {
        !control.go() && control.toggle() == self.toggle
    }

    /// The zeroed input mailbox, of which the caller writes at most `len` bytes.
    pub(crate) fn inbox(&mut self, len: usize) -> Coherent<P::Bus> {
        self.mailboxes.zero(INPUT_MAILBOX, self.dirty);
        self.dirty = len;
        self.mailboxes.slice(INPUT_MAILBOX, len)
    }

    /// Starts `command`. No other is running.
    pub(crate) fn start(&mut self, command: &Command<'_>, stage: Stage, now: Instant) {
        let Command { request, inbox } = *command;
        log!(
            debug,
            "{} in_modifier {:#x} op_modifier {}",
            request.opcode,
            request.in_modifier,
            request.op_modifier
        );
        let is_posted = self.check().is_ok();
        self.request = request;
        let timeout = match stage {
            Stage::Running | Stage::Shutdown => TIMEOUT,
            _ => START_TIMEOUT,
        };
        self.running = Some(Running {
            stage,
            since: now,
            deadline: now + timeout,
            is_posted,
        });
        if !is_posted {
            return;
        }
        if !inbox.is_empty() {
            // Only what lies beyond it need be cleared.
            let words = inbox.len() & !(size_of::<u32>() - 1);
            let stale = mem::replace(&mut self.dirty, inbox.len()).saturating_sub(words);
            self.mailboxes.zero(INPUT_MAILBOX + words, stale);
            self.mailboxes.write(INPUT_MAILBOX, inbox);
        }
        let mut parameters = [request.in_param, 0];
        if request.has_inbox {
            parameters[0] = self.mailboxes_on_bus.offset(INPUT_MAILBOX).0;
        }
        if request.has_outbox {
            self.mailboxes.zero(OUTPUT_MAILBOX, REPLY_BYTES);
            parameters[1] = self.mailboxes_on_bus.offset(OUTPUT_MAILBOX).0;
        }
        let [input, output] = parameters;
        let words = [
            (input >> 32) as u32,
            input as u32,
            request.in_modifier,
            (output >> 32) as u32,
            output as u32,
            POLLED_TOKEN,
        ];
        for (index, word) in words.into_iter().enumerate() {
            self.page.write(PARAMETERS + index * size_of::<u32>(), word);
        }
        self.toggle = !self.toggle;
        let control = Control::new()
            .with_go(true)
            .with_toggle(self.toggle)
            .with_op_modifier(request.op_modifier)
            .with_opcode(request.opcode.code());
        // Those words, the mailbox, and the rings and tables that it names come before the go bit.
        self.mailboxes.bus().order_all();
        self.page.write(CONTROL, control.into_bits());
    }

    /// When to look again, if a command is still running. An error means that the card needs a reset.
    #[inline]
    pub(crate) fn poll(&mut self, now: Instant) -> Result<Option<Instant>, Error> {
        let Some(running) = &self.running else {
            return Ok(None);
        };
        let control = self.control()?;
        if !running.is_posted {
            return Err(Error::UnexpectedReset);
        }
        let waited = now.as_nanos().saturating_sub(running.since.as_nanos());
        if self.is_idle(control) {
            // It grows by little at a time, since the program may only have been slow to poll.
            let most = LONGEST_USUAL_NANOS.min(self.usual_nanos + SHORTEST_WAIT_NANOS);
            self.usual_nanos = most.min(waited - waited / 16);
            (self.running, self.has_answered) = (None, true);
            // What the command wrote, or stopped writing, is read only after its status.
            self.mailboxes.bus().order_all();
            self.status = Status(control.status());
            return Ok(None);
        }
        if now >= running.deadline {
            let (command, stage) = (self.request.opcode, running.stage);
            return Err(Error::CommandTimeout { command, stage });
        }
        // Most commands take microseconds and a few take seconds.
        let wait = (waited / 2).max(self.usual_nanos.saturating_sub(waited));
        let wait = wait.clamp(SHORTEST_WAIT_NANOS, LONGEST_WAIT_NANOS);
        Ok(Some(Instant::from_nanos(
            now.as_nanos().saturating_add(wait),
        )))
    }

    /// What the firmware has said to the command that has just ended.
    pub(crate) fn verdict(&self, stage: Stage) -> Result<(), Error> {
        let (command, status) = (self.request.opcode, self.status);
        if status.code() == 0 {
            return Ok(());
        }
        log!(debug, "{} was refused: {}", command, status);
        Err(Error::Command {
            command,
            stage,
            status,
        })
    }

    /// What the running command has in its input mailbox.
    pub(crate) fn input(&self) -> Coherent<P::Bus> {
        let is_posted = matches!(
            self.running,
            Some(Running {
                is_posted: true,
                ..
            })
        );
        let len = usize::from(is_posted && self.request.has_inbox) * self.dirty;
        self.mailboxes.slice(INPUT_MAILBOX, len)
    }

    pub(crate) fn output(&self) -> Coherent<P::Bus> {
        self.mailboxes.slice(OUTPUT_MAILBOX, REPLY_BYTES)
    }

    /// The output parameter of the command that just ended.
    pub(crate) fn out_param(&self) -> u64 {
        u64::from(self.page.read(OUTPUT_HIGH)) << 32 | u64::from(self.page.read(OUTPUT_LOW))
    }

    pub(crate) fn reply(&self) -> Reply {
        self.mailboxes.read(OUTPUT_MAILBOX)
    }
}
