//! The initiator's side of iSCSI over RDMA: one connection, at error recovery level 0.
//!
//! A login makes a target end the last session and its commands, but tgt does not wait for those.
//! So behind a [fence](crate::session::Fence) a session only logs in with a wrong TSIH, which tgt
//! refuses as "not found" while the old session has commands, and then as "does not exist". An
//! ORDERED command would wait for them too, but two whose connections have ended crash tgtd.

mod login;
mod text;
mod wire;

use bareverbs::Instant;
use bareverbs::driver::Guid;

pub use self::login::LoginStatus;
use self::login::{LONGEST_SEGMENT, Login};
use self::text::{LONGEST_TEXT, TOO_MUCH_TEXT, Targets, Writer};
pub(crate) use self::wire::attach;
use self::wire::{Header, NO_TAG, PRIVATE_DATA, flag, opcode};
use crate::scsi::{self, Cdb, Probe};
use crate::session::{
    Answer, CAPSULE_LEN, Capsule, Command, Context, Data, Direction, Goal, Nexus, Queue, Step, Tag,
};
use crate::{Error, Info, ScsiStatus};

/// The task tag of all that is no SCSI command, since a dialogue keeps its tag.
const DIALOGUE: u32 = 1 << 16;
/// For pings and asynchronous messages.
const SPARE_RECEIVES: usize = 4;

/// What happens next. A session passes through these from top to bottom, on its goal's branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Dial,
    ReceiveText,
    Login,

    SendTargets,

    ReceiveAnswers,
    Probe,
    Ready,
    Logout,

    End,
}

pub(crate) struct Initiator {
    goal: Goal,
    stage: Stage,
    card: Guid,
    write_back: bool,
    pub(crate) is_fenced: bool,
    /// The target's name for the session.
    tsih: u16,
    login: Login,
    targets: Targets,
    probe: Probe,
    cmd_sn: u32,
    max_cmd_sn: u32,
    exp_stat_sn: u32,
    /// The exchange that a [`DIALOGUE`] response answers.
    exchange: Tag,
    /// The bytes at the start of the scratch memory that the next request carries.
    to_send: usize,
    /// The bytes of the target's text that have not been read, from [`LONGEST_TEXT`] on.
    unread: usize,
    /// The last login or text response.
    response: Option<Header>,
    /// The last ping that wants an answer.
    ping: Option<Header>,
}

/// Serial number arithmetic.
fn is_after(first: u32, second: u32) -> bool {
    first.wrapping_sub(second).cast_signed() > 0
}

impl Initiator {
    pub(crate) fn new(nexus: &Nexus, card: Guid) -> Self {
        Self {
            goal: nexus.goal(),
            stage: Stage::Dial,
            card,
            write_back: nexus.options.write_back,
            is_fenced: nexus.fence.is_some(),
            tsih: 0,
            login: Login::new(),
            targets: Targets::default(),
            probe: Probe::new(nexus.goal(), nexus.options.depth),
            cmd_sn: 1,
            max_cmd_sn: 0,
            exp_stat_sn: 0,
            exchange: Tag::default(),
            to_send: 0,
            unread: 0,
            response: None,
            ping: None,
        }
    }

    fn header(&self, opcode: u8, flags: u8, itt: u32) -> Header {
        let mut header = Header::new(opcode, flags, itt);
        (header.sn, header.expected_sn) = (self.cmd_sn.into(), self.exp_stat_sn.into());
        header
    }

    fn command(&mut self, tag: Tag, cdb: Cdb) -> Capsule {
        let mut header = self.header(
            opcode::SCSI_COMMAND,
            flag::FINAL | flag::SIMPLE,
            tag.0.into(),
        );
        (header.lun, header.tail) = (self.probe.lun.0, cdb);
        self.cmd_sn = self.cmd_sn.wrapping_add(1);
        header.into_capsule()
    }

    pub(crate) fn step(&mut self, cx: &mut Context<'_>, tag: Tag) -> Result<Step, Error> {
        const QUEUE: Queue = Queue::First;
        self.exchange = tag;
        let dialogue = |header: Header, len| {
            Step::Exchange(
                QUEUE,
                header.with_data(len).into_capsule(),
                Data::Appended(len),
            )
        };
        let receive = |count, segment| Step::Receive {
            queue: QUEUE,
            count,
            len: CAPSULE_LEN + segment,
        };
        let mut out = Writer::new(&mut cx.scratch[..LONGEST_TEXT]);
        Ok(match self.stage {
            Stage::Dial => {
                self.stage = Stage::ReceiveText;
                Step::Connect(QUEUE, heapless::Vec::from_array(PRIVATE_DATA))
            }
            Stage::ReceiveText => {
                Login::introduce(cx.nexus, self.card, &mut out)?;
                (self.stage, self.to_send) = (Stage::Login, out.len);
                receive(1, LONGEST_TEXT)
            }
            Stage::Login => {
                let opcode = opcode::LOGIN | opcode::IMMEDIATE;
                let mut header = self.header(opcode, self.login.flags(), DIALOGUE);
                header.lun[..6].copy_from_slice(&cx.nexus.isid);
                let tsih = cx.nexus.fence.map_or(0, |fence| (!fence.holder).max(1));
                header.lun[6..].copy_from_slice(&tsih.to_be_bytes());
                dialogue(header, self.to_send)
            }
            Stage::SendTargets => {
                let mut header =
                    self.header(opcode::TEXT | opcode::IMMEDIATE, flag::FINAL, DIALOGUE);
                match self.response {
                    Some(last) => (header.lun, header.word_20) = (last.lun, last.word_20),
                    None => {
                        header.word_20.set(NO_TAG);
                        out.pair("SendTargets", "All")?;
                    }
                }
                dialogue(header, out.len)
            }
            Stage::ReceiveAnswers => {
                self.stage = Stage::Probe;
                receive(cx.nexus.depth() + SPARE_RECEIVES, LONGEST_SEGMENT)
            }
            Stage::Probe => match (self.probe.setback, self.probe.next()) {
                (Some((_, retry)), _) if cx.now < retry => Step::Wait(retry),
                (_, Some((cdb, len))) if self.has_room() => {
                    let data = Some(Data::Keyed(Direction::FromTarget, len)).filter(|_| len > 0);
                    Step::Exchange(QUEUE, self.command(tag, cdb), data.unwrap_or(Data::None))
                }
                _ => Step::Wait(Instant::NEVER),
            },
            Stage::Ready | Stage::End => Step::Wait(Instant::NEVER),
            Stage::Logout => {
                let opcode = opcode::LOGOUT | opcode::IMMEDIATE;
                dialogue(self.header(opcode, flag::FINAL, DIALOGUE), 0)
            }
        })
    }

    pub(crate) fn conclude(
        &mut self,
        cx: &mut Context<'_>,
        outcome: Result<(), Error>,
    ) -> Result<(), Error> {
        let flags = self.response.map_or(0, |response| response.flags);
        self.stage = match self.stage {
            Stage::Login => match (outcome, self.is_fenced) {
                (Ok(()), _) => self.continue_login(cx, flags)?,
                (Err(Error::Login(LoginStatus::NO_SESSION)), true) => {
                    self.is_fenced = false;
                    Stage::End
                }
                (Err(Error::NoSuchTarget), true) => {
                    let why = "is gone, or has not finished the writes of the lost connection";
                    return Err(Error::Interrupted(why));
                }
                (Err(error), _) => return Err(error),
            },
            Stage::SendTargets => {
                let is_last = flags & flag::FINAL != 0;
                let (nexus, now) = (cx.nexus, cx.now);
                let (scratch, found) = (&mut cx.scratch[LONGEST_TEXT..], &mut *cx.found);
                let text = &mut Context {
                    nexus,
                    now,
                    scratch,
                    found,
                };
                self.unread = self.targets.read(text, self.unread, is_last)?;
                // tgt has no session to log a discovery out of.
                if is_last {
                    Stage::End
                } else {
                    Stage::SendTargets
                }
            }
            Stage::Probe => {
                self.probe.conclude(cx, outcome)?;
                match (self.probe.next(), self.goal) {
                    (Some(_), _) => Stage::Probe,
                    (None, Goal::Disk(_)) => Stage::Ready,
                    (None, _) => Stage::Logout,
                }
            }
            _ => Stage::End,
        };
        Ok(())
    }

    fn continue_login(&mut self, cx: &mut Context<'_>, flags: u8) -> Result<Stage, Error> {
        let (out, text) = cx.scratch.split_at_mut(LONGEST_TEXT);
        let mut out = Writer::new(out);
        if self.login.count_round(flags)? {
            let text = &text[..core::mem::take(&mut self.unread)];
            self.login.answer(cx.nexus, flags, text, &mut out)?;
        }
        if let Some(Header {
            lun: [.., high, low],
            ..
        }) = self.response.take()
        {
            self.tsih = u16::from_be_bytes([high, low]);
        }
        self.to_send = out.len;
        Ok(match self.goal {
            _ if !self.login.is_done() => Stage::Login,
            Goal::ListTargets => Stage::SendTargets,
            _ => Stage::ReceiveAnswers,
        })
    }

    pub(crate) fn receive(
        &mut self,
        message: &[u8],
        scratch: &mut [u8],
    ) -> Result<Option<Answer>, Error> {
        let (header, data) = Header::parse(message)?;
        let (opcode, itt, tail) = (header.opcode & 0x3f, header.itt.get(), header.tail());
        let max_cmd_sn = tail.max_cmd_sn.get();
        // A window that ends before it starts says nothing.
        let is_window = !is_after(header.expected_sn.get(), max_cmd_sn.wrapping_add(1));
        if is_window && is_after(max_cmd_sn, self.max_cmd_sn) {
            self.max_cmd_sn = max_cmd_sn;
        }
        if opcode != opcode::NOP_IN {
            self.exp_stat_sn = header.sn.get().wrapping_add(1);
        }
        let outcome = match (opcode, self.stage, itt) {
            (opcode::SCSI_RESPONSE, Stage::Probe | Stage::Ready, ..DIALOGUE) => {
                let tag = Tag(itt as u16);
                let outcome = scsi_outcome(header, data, tag)?;
                return Ok(Some(Answer { tag, outcome }));
            }
            (opcode::LOGIN_RESPONSE, Stage::Login, _) if tail.code[0] != 0 => {
                Err(match LoginStatus(u16::from_be_bytes(tail.code)) {
                    LoginStatus::NOT_FOUND => Error::NoSuchTarget,
                    status => Error::Login(status),
                })
            }
            (opcode::LOGIN_RESPONSE, Stage::Login, DIALOGUE)
            | (opcode::TEXT_RESPONSE, Stage::SendTargets, DIALOGUE) => {
                let start = LONGEST_TEXT + self.unread;
                let room = scratch.get_mut(start..start + data.len());
                room.ok_or(TOO_MUCH_TEXT)?.copy_from_slice(data);
                (self.unread, self.response) = (self.unread + data.len(), Some(*header));
                Ok(())
            }
            (opcode::LOGOUT_RESPONSE, Stage::Logout, DIALOGUE) => Ok(()),
            (opcode::NOP_IN, ..) => {
                self.ping = Some(*header)
                    .filter(|it| it.word_20 != NO_TAG)
                    .or(self.ping);
                return Ok(None);
            }
            (opcode::ASYNC_MESSAGE, ..) => {
                return match tail.code[0] {
                    0 | 255 => Ok(None),
                    _ => Err(Error::Interrupted("asked for the session to end")),
                };
            }
            (opcode::REJECT, ..) => return Err(Error::Refused(reject_reason(header.byte_2))),
            _ => return Err(Error::Protocol("a PDU that nothing asked for")),
        };
        let tag = self.exchange;
        Ok(Some(Answer { tag, outcome }))
    }

    pub(crate) fn encode(&mut self, tag: Tag, io: Command) -> Capsule {
        self.command(
            tag,
            scsi::encode(io, self.probe.has_fua && !self.write_back),
        )
    }

    pub(crate) fn has_room(&self) -> bool {
        !is_after(self.cmd_sn, self.max_cmd_sn)
    }

    pub(crate) fn take_pong(&mut self) -> Option<Capsule> {
        let ping = self.ping.take()?;
        let mut pong = self.header(opcode::NOP_OUT | opcode::IMMEDIATE, flag::FINAL, NO_TAG);
        (pong.lun, pong.word_20) = (ping.lun, ping.word_20);
        Some(pong.into_capsule())
    }

    pub(crate) fn disk(&self) -> Option<&Info> {
        (self.stage == Stage::Ready).then_some(&self.probe.info)
    }

    pub(crate) fn close(&mut self) {
        self.stage = Stage::Logout;
    }

    pub(crate) fn is_over(&self) -> bool {
        self.stage == Stage::End
    }

    /// Its TSIH, if its commands would outlast the next login.
    pub(crate) fn lingering_session(&self) -> Option<u16> {
        const TGT: &[u8] = b"IET";
        let is_tgt = self.probe.info.model.as_bytes().starts_with(TGT);
        is_tgt.then_some(self.tsih)
    }

    /// LIO disconnects before its refusal of a login has been sent.
    pub(crate) fn explain_disconnection(&self) -> Option<Error> {
        let why = "broke off the login: it may want a CHAP account, or another one, or not admit this host";
        (self.stage == Stage::Login).then_some(Error::Interrupted(why))
    }

    pub(crate) fn stall(&self) -> Error {
        Error::TimedOut(match (self.stage, self.probe.setback) {
            (_, Some((error, _))) => return error,
            (Stage::Dial | Stage::ReceiveText, _) => "the connection",
            (Stage::Login, _) => "the login",
            (Stage::SendTargets, _) => "the list of targets",
            (Stage::Logout, _) => "the logout",
            _ => "the answer to a command",
        })
    }
}

/// How a command ended, unless its response is malformed.
fn scsi_outcome(header: &Header, data: &[u8], tag: Tag) -> Result<Result<(), Error>, Error> {
    if header.byte_2 != 0 {
        return Err(Error::Refused("target failure"));
    }
    // The sense data follows its length.
    let sense = data.split_first_chunk().map_or(&[][..], |(&len, sense)| {
        &sense[..sense.len().min(u16::from_be_bytes(len).into())]
    });
    // Only a probe asks for more than there is.
    let is_short = header.flags & flag::RESIDUAL != 0 && header.tail().residual != 0;
    Ok(match ScsiStatus::new(header.status, sense) {
        Some(status) => Err(Error::Scsi(status)),
        None if is_short && !tag.is_control() => Err(Error::Protocol(
            "a success for only part of a command's data",
        )),
        None => Ok(()),
    })
}

fn reject_reason(reason: u8) -> &'static str {
    match reason {
        0x04 => "protocol error",
        0x05 => "command not supported",
        0x06 => "too many immediate commands",
        0x07 => "task in progress",
        0x09 => "invalid PDU field",
        0x0a => "out of resources",
        0x0b => "negotiation reset",
        0x0c => "waiting for logout",
        _ => "a PDU, for an unknown reason",
    }
}
