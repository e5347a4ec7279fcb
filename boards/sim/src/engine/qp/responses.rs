//! What a requester makes of acknowledgements and of the answers to reads and atomics.

use std::time::Duration;

use super::Qp;
use crate::chip::Chip;
use crate::engine::Cx;
use crate::engine::cqe::Syndrome;
use crate::engine::psn::Psn;
use crate::engine::receive_queue::scatter;
use crate::engine::wqe::Work;
use crate::wire::{Operation, Packet};

const RETRY_FOR_EVER: u8 = 7;
/// The wait that each RNR timer code asks for, in tens of microseconds.
const RNR_WAITS: [u32; 32] = [
    65536, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536,
    2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152,
];

/// The meaning of an AETH syndrome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Answer {
    Ack,
    /// With the code of the time to wait.
    NotReady(u8),
    OutOfSequence,
    InvalidRequest,
    AccessError,
    OperationalError,
}

impl Answer {
    const CODE: u8 = 0x1f;
    const NOT_READY: u8 = 0x20;
    const NAK: u8 = 0x60;
    const NAKS: [Self; 4] = [
        Self::OutOfSequence,
        Self::InvalidRequest,
        Self::AccessError,
        Self::OperationalError,
    ];

    pub(super) fn syndrome(self) -> u8 {
        match self {
            // All ones says that end-to-end credits are not in use.
            Self::Ack => Self::CODE,
            Self::NotReady(code) => Self::NOT_READY | code,
            nak => Self::NAK | Self::NAKS.iter().take_while(|&&other| other != nak).count() as u8,
        }
    }

    fn from_syndrome(syndrome: u8) -> Option<Self> {
        let code = syndrome & Self::CODE;
        match syndrome & !Self::CODE {
            0 => Some(Self::Ack),
            Self::NOT_READY => Some(Self::NotReady(code)),
            Self::NAK => Self::NAKS.get(usize::from(code)).copied(),
            _ => None,
        }
    }
}

/// An atomic's operand as it lies in this host's memory.
pub(super) fn host_order(chip: &Chip, value: u64) -> [u8; 8] {
    if chip.setup.big_endian_host {
        value.to_be_bytes()
    } else {
        value.to_le_bytes()
    }
}

impl Qp {
    pub(super) fn receive_response(&mut self, cx: &mut Cx, packet: &Packet) {
        let (psn, requester) = (Psn::new(packet.transport.psn), &self.requester);
        let Some(answer) = Answer::from_syndrome(packet.transport.syndrome) else {
            return;
        };
        if psn.since(requester.oldest) >= requester.unsent.since(requester.oldest) {
            return;
        }
        // Any response acknowledges all before it, but a read or atomic needs its own answer.
        let plain = packet.transport.opcode.operation == Operation::Acknowledge;
        let implied = if plain && answer == Answer::Ack {
            psn + 1
        } else {
            psn
        };
        let unanswered = (requester.fetches > 0).then(|| {
            requester
                .requests
                .iter()
                .find(|request| request.wqe.work.fetches())
        });
        let limit = unanswered.flatten().map(|request| {
            if request.first.precedes(requester.oldest) {
                requester.oldest
            } else {
                request.first
            }
        });
        if let Some(limit) = limit.filter(|limit| limit.precedes(implied)) {
            self.advance_to(cx, limit);
            return self.retry_once(cx);
        }
        self.advance_to(cx, implied);
        match answer {
            Answer::Ack if plain => {}
            Answer::Ack => match self.take_answer(cx, packet) {
                Ok(()) => self.advance_to(cx, psn + 1),
                Err(why) => self.fail_oldest(cx, why),
            },
            Answer::NotReady(code) => self.back_off(cx, code),
            Answer::OutOfSequence => self.retry_once(cx),
            Answer::InvalidRequest => self.fail_oldest(cx, Syndrome::RemoteInvalidRequest),
            Answer::AccessError => self.fail_oldest(cx, Syndrome::RemoteAccess),
            Answer::OperationalError => self.fail_oldest(cx, Syndrome::RemoteOperation),
        }
    }

    fn retry_once(&mut self, cx: &mut Cx) {
        if !self.requester.retrying && !self.requester.backing_off {
            self.retry(cx);
        }
    }

    fn back_off(&mut self, cx: &mut Cx, code: u8) {
        let (requester, allowed) = (&mut self.requester, self.context.requester.rnr_retries());
        if requester.backing_off {
            return;
        }
        if allowed != RETRY_FOR_EVER {
            if requester.rnr_retries >= allowed {
                return self.fail_oldest(cx, Syndrome::RnrRetriesExceeded);
            }
            requester.rnr_retries += 1;
        }
        // The peer is alive, so earlier timeouts no longer count against it.
        (requester.backing_off, requester.retries, requester.cursor) = (true, 0, requester.oldest);
        self.set_timer(
            cx,
            Some(Duration::from_micros(10) * RNR_WAITS[usize::from(code)]),
        );
    }

    /// Stores the data of a response whose PSN is the oldest.
    fn take_answer(&self, cx: &mut Cx, packet: &Packet) -> Result<(), Syndrome> {
        let request = self
            .requester
            .requests
            .front()
            .ok_or(Syndrome::BadResponse)?;
        let (wqe, mtu) = (&request.wqe, self.context.mtu());
        let offset = self.requester.oldest.since(request.first) * mtu;
        let original = host_order(cx.chip, packet.transport.original);
        let data = match (wqe.work, packet.transport.opcode.operation) {
            (Work::Read(_), Operation::ReadResponse(_)) => packet.payload,
            (Work::CompareSwap(..) | Work::FetchAdd(..), Operation::AtomicAcknowledge) => &original,
            _ => return Err(Syndrome::BadResponse),
        };
        if data.len() != (wqe.length as u32 - offset).min(mtu) as usize {
            return Err(Syndrome::BadResponse);
        }
        scatter(cx, self.accessor(), wqe.segments(), offset, data)
    }
}
