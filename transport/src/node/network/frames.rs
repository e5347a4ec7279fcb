//! The queue pair that carries a port's IP frames, and its buffers.

use bareverbs_hal::{Instant, Platform};
use bareverbs_mlx4::queue::{
    Destination, GRH_LEN, Path, Qp, QpOptions, QueueSet, Request, Sender, SetOptions, Wake,
};
use bareverbs_mlx4::{Buffer, Device, Event, Pd, Pending, QKey, Qpn};

use crate::net::{Frame, Interface, LinkAddress, Outgoing, Recipient, Unsolicited, Verdict};
use crate::node::addressing::global_back;
use crate::node::alarm::Alarm;
use crate::{Closed, DeviceError};

/// The most buffers for sending. A queue pair has twice as many for receiving.
pub(super) const SENDS: usize = 8;
/// So many frames may wait for another IP stack, and this one still hears its questions.
#[cfg(feature = "smoltcp-014")]
pub(super) const KEPT: usize = SENDS;
/// Buffers start on cache lines of their own, on any platform.
const ALIGNMENT: usize = 256;
/// For the completion queue, and for taking the queue pair through its states.
const OPENING_COMMANDS: usize = 4;

/// How IPoIB frames are addressed: all share the broadcast group's partition and key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Broadcast {
    pub(super) path: Path,
    pub(super) qkey: QKey,
    pub(super) mtu: usize,
}

pub(super) struct Frames<P: Platform> {
    pub(super) sender: Transmitter<P>,
    alarm: Alarm,
    /// Frames that wait for the program's own IP stack, oldest first.
    #[cfg(feature = "smoltcp-014")]
    pub(super) kept: heapless::Deque<Buffer, KEPT>,
    /// The one that it is reading.
    #[cfg(feature = "smoltcp-014")]
    pub(super) lent: Option<Buffer>,
}

pub(super) struct Transmitter<P: Platform> {
    set: QueueSet<P>,
    qp: Qp,
    pd: Pd,
    idle: heapless::Vec<Buffer, SENDS>,
    /// None on Ethernet.
    pub(super) broadcast: Option<Broadcast>,
}

impl<P: Platform> Frames<P> {
    /// Makes the queue pair, for frames of up to `longest` bytes.
    pub(super) fn open(
        device: &mut Device<P>,
        options: QpOptions,
        sends: usize,
        longest: usize,
    ) -> Result<(Pending<()>, Self), DeviceError> {
        device.reserve_commands(OPENING_COMMANDS)?;
        let size = longest.next_multiple_of(ALIGNMENT);
        let buffers = device.allocate(size * sends * 3)?.into_chunks(size)?;
        let options = options
            .send_depth(sends as u32)
            .receive_depth(2 * sends as u32);
        let pd = device.create_pd()?;
        // If the set cannot be made, neither can its queue pair.
        let (_, mut set) = device
            .create_queue_set(&SetOptions::for_qps(1, &options))?
            .into_parts()?;
        let (created, qp) = device.create_qp(&mut set, &pd, &options)?.into_parts()?;
        let mut frames = Self {
            sender: Transmitter {
                set,
                qp,
                pd,
                idle: heapless::Vec::new(),
                broadcast: None,
            },
            alarm: Alarm::default(),
            #[cfg(feature = "smoltcp-014")]
            kept: heapless::Deque::new(),
            #[cfg(feature = "smoltcp-014")]
            lent: None,
        };
        for buffer in buffers {
            match frames.sender.idle.len() < sends {
                true => drop(frames.sender.idle.push(buffer)),
                false => frames.repost(buffer),
            }
        }
        Ok((created, frames))
    }

    pub(super) fn qpn(&self) -> Qpn {
        self.sender.qp.number()
    }

    pub(super) fn claims(&mut self, event: &Event) -> bool {
        match *event {
            Event::Completion(set) if set == self.sender.set.number() => {
                self.alarm.note_event();
                true
            }
            Event::Qp { qp, .. } => qp == self.sender.qp,
            _ => false,
        }
    }

    pub(super) fn arm(&mut self) {
        if self.alarm.may_arm() {
            self.sender.set.arm(Wake::Any);
        }
    }

    pub(super) fn repost(&mut self, buffer: Buffer) {
        // Only a failed queue pair refuses, and that one is about to be replaced.
        drop(self.sender.set.receive(self.sender.qp, 0, buffer));
    }

    #[cfg(feature = "smoltcp-014")]
    pub(super) fn keep(&mut self, frame: Buffer) {
        if let Err(frame) = self.kept.push_back(frame) {
            log!(
                debug,
                "dropped a frame: smoltcp has not taken the last {}",
                KEPT
            );
            self.repost(frame);
        }
    }

    /// The next frame that has arrived. An error means that the queue pair has stopped.
    pub(super) fn next_frame(&mut self) -> Result<Option<(Buffer, Sender)>, Closed> {
        while let Some(completion) = self.sender.set.poll() {
            self.alarm.note_completion();
            completion.status().map_err(Closed::Failed)?;
            let (is_receive, sender) = (completion.is_receive(), completion.sender());
            match completion.into_buffer() {
                Some(frame) if is_receive => return Ok(Some((frame, sender))),
                Some(buffer) => drop(self.sender.idle.push(buffer)),
                None => {}
            }
        }
        Ok(None)
    }

    /// Shows a frame to the interface, whose `link` this is, sends its answer, and says whether
    /// there was one.
    pub(super) fn answer(
        &mut self,
        now: Instant,
        interface: &mut Interface,
        link: usize,
        bytes: &[u8],
        sender: Sender,
    ) -> bool {
        let (frame, asker) = match self.sender.broadcast {
            #[cfg(feature = "roce")]
            None => (Frame::ethernet(bytes, sender.vlan()), None),
            _ => self.read_ipoib(bytes, sender).unzip(),
        };
        if frame.is_none() {
            log!(
                trace,
                "ignored a frame: it is the port's own, or its link header is bad"
            );
        }
        let verdict = frame.map_or(Verdict::Passed, |frame| {
            interface.receive(now, link, &frame, self.sender.room())
        });
        if let Verdict::Answered(answer) = verdict {
            self.sender.send(answer, asker);
        }
        !matches!(verdict, Verdict::Passed)
    }

    /// The frame, and the way back to its sender; None for one of this queue pair's own.
    fn read_ipoib<'b>(&self, bytes: &'b [u8], sender: Sender) -> Option<(Frame<'b>, (Path, Qpn))> {
        let (grh, frame) = bytes.split_first_chunk::<GRH_LEN>()?;
        let group = self.sender.broadcast?.path;
        // Paths within a subnet are reversible, so an answer needs no query.
        let mut back = Path::infiniband(group.port, sender.lid())
            .source_bits(sender.path_bits())
            .service_level(sender.service_level());
        if sender.is_global() {
            // A virtual function shares its LID, and is found only by its GID.
            let global = global_back(group.global?.source, grh);
            if (global.destination, sender.qpn()) == (global.source, self.qpn()) {
                return None;
            }
            back = back.global(global);
        }
        Some((Frame::ipoib(frame)?, (back, sender.qpn())))
    }

    /// Sends `unsolicited`, if it is for the link of `own`.
    pub(super) fn announce(&mut self, unsolicited: &Unsolicited, own: LinkAddress) {
        if let Some(outgoing) = unsolicited.write(own, self.sender.room()) {
            self.sender.send(outgoing, None);
        }
    }
}

impl<P: Platform> Transmitter<P> {
    pub(super) fn has_room(&self) -> bool {
        !self.idle.is_empty()
    }

    /// Where to write the next frame; empty while every buffer is with the card.
    pub(super) fn room(&mut self) -> &mut [u8] {
        let limit = self.broadcast.map_or(usize::MAX, |broadcast| broadcast.mtu);
        self.idle.last_mut().map_or(&mut [], |buffer| {
            buffer.reset_len();
            let length = limit.min(buffer.len());
            &mut buffer[..length]
        })
    }

    /// Sends what has been written to [`room`](Self::room).
    pub(super) fn send(
        &mut self,
        Outgoing { length, to }: Outgoing,
        asker: Option<(Path, Qpn)>,
    ) -> Option<()> {
        self.idle.last_mut()?.set_len(length).ok()?;
        let buffer = self.idle.pop()?;
        let posted = match self.broadcast {
            Some(Broadcast { path, qkey, .. }) => {
                let (path, qpn) = match (asker, to) {
                    (Some(asker), Recipient::Sender) => asker,
                    (Some((back, _)), Recipient::SendersQueue(qpn)) => (back, qpn),
                    _ => (path, Qpn::MULTICAST),
                };
                self.set.post(
                    self.qp,
                    Request::send(buffer).to(&Destination::new(&self.pd, &path, qpn, qkey)),
                )
            }
            #[cfg(feature = "roce")]
            None => self.set.post(self.qp, Request::frame(buffer)),
            #[cfg(not(feature = "roce"))]
            None => return self.idle.push(buffer).ok().and(None),
        };
        let Err(refused) = posted else {
            return Some(());
        };
        log!(debug, "dropped an outgoing frame: {}", refused.error);
        self.idle.push(refused.value).ok().and(None)
    }
}
