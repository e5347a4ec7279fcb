//! Writes to UAR and BlueFlame pages.

use std::collections::BTreeMap;

use zerocopy::{FromBytes, transmute};

use super::cq::Arm;
use super::layout::{Number, words};
use super::qp::{Qp, Qps};
use super::wqe::{CHUNK_BYTES, Control, SEGMENT_BYTES};
use super::{Cx, Engine};
use crate::Rule;
use crate::chip::Chip;

const SEND_DOORBELL: u32 = 0x14;
const CQ_DOORBELL: u32 = 0x20;
const CQ_DOORBELL_INDEX: u32 = 0x24;
const WORD: usize = size_of::<u32>();
/// Half of a BlueFlame register, which takes one WQE.
const BURST_BYTES: usize = 256;

words! {
    SendDoorbell { qp: u32 = 24, __: u8 = 8 }
}

/// A BlueFlame buffer that is being filled.
struct Burst {
    bytes: [u8; BURST_BYTES],
    /// One bit for each word.
    written: u64,
}

/// Doorbells of which only a part has arrived.
#[derive(Default)]
pub(super) struct Doorbells {
    /// The first word of an arming doorbell, by UAR.
    arming: BTreeMap<u32, Arm>,
    /// By UAR and buffer.
    bursts: BTreeMap<(u32, usize), Burst>,
}

/// The QP that a doorbell on `uar` names, if it may be rung there.
fn target<'a>(qps: &'a mut Qps, chip: &mut Chip, uar: u32, number: u32) -> Option<&'a mut Qp> {
    let qp = qps.get(chip, number);
    let home = qp.as_ref().map(|qp| qp.uar());
    if home != Some(uar) {
        let home = home.map_or("the card does not own".into(), |home| {
            format!("belongs to UAR {home}")
        });
        chip.violate(
            Rule::DoorbellTarget,
            format_args!("a doorbell on UAR {uar} names QP {number:#x}, which {home}"),
        );
        return None;
    }
    qp
}

impl Engine {
    /// A write of whole words at `offset` within UAR page `uar`, other than an EQ doorbell.
    pub(crate) fn doorbell(&mut self, chip: &mut Chip, uar: u32, offset: u32, data: &[u8]) {
        let (words, _) = data.as_chunks::<WORD>();
        for (offset, &word) in (offset..).step_by(WORD).zip(words) {
            match offset {
                SEND_DOORBELL => self.ring_send_queue(chip, uar, transmute!(word)),
                CQ_DOORBELL => {
                    if self
                        .doorbells
                        .arming
                        .insert(uar, transmute!(word))
                        .is_some()
                    {
                        chip.violate(
                            Rule::CqArming,
                            format_args!("an arming doorbell on UAR {uar} lacks its second word"),
                        );
                    }
                }
                CQ_DOORBELL_INDEX => self.arm_cq(chip, uar, transmute!(word)),
                _ => chip.violate(
                    Rule::DoorbellTarget,
                    format_args!("UAR {uar} has no doorbell at offset {offset:#x}"),
                ),
            }
        }
    }

    fn ring_send_queue(&mut self, chip: &mut Chip, uar: u32, doorbell: SendDoorbell) {
        chip.counters.doorbells += 1;
        let (qps, mut cx) = self.split(chip);
        cx.watch.check_doorbell(cx.chip, doorbell.qp());
        if let Some(qp) = target(qps, cx.chip, uar, doorbell.qp()) {
            qp.ring_doorbell(&mut cx);
        }
    }

    fn arm_cq(&mut self, chip: &mut Chip, uar: u32, consumer: Number) {
        let Some(request) = self.doorbells.arming.remove(&uar) else {
            return chip.violate(
                Rule::CqArming,
                format_args!("an arming doorbell on UAR {uar} lacks its first word"),
            );
        };
        chip.counters.cq_doorbells += 1;
        match self.cqs.get(request.number()).filter(|cq| cq.uar() == uar) {
            Some(cq) => cq.arm(
                chip,
                &mut self.agenda,
                request,
                consumer.value(),
                self.watch.enabled,
            ),
            None => chip.violate(
                Rule::DoorbellTarget,
                format_args!("UAR {uar} has no CQ {:#x} to arm", request.number()),
            ),
        }
    }

    /// A write of whole words at `offset` within the BlueFlame page of UAR `uar`.
    pub(crate) fn blueflame(&mut self, chip: &mut Chip, uar: u32, offset: u32, data: &[u8]) {
        let (buffer, start) = (
            (uar, offset as usize / BURST_BYTES),
            offset as usize % BURST_BYTES,
        );
        let first_words = |bytes: usize| ((1_u128 << (bytes / WORD)) - 1) as u64;
        let mut fault = |why: &str| {
            chip.violate(
                Rule::BlueFlameBurst,
                format_args!("at offset {offset:#x} of UAR {uar}: {why}"),
            )
        };
        if start + data.len() > BURST_BYTES {
            return fault("a write runs past the end of half a register");
        }
        let words = first_words(data.len()) << (start / WORD);
        let burst = self.doorbells.bursts.entry(buffer).or_insert(Burst {
            bytes: [0; BURST_BYTES],
            written: 0,
        });
        if burst.written & words != 0 {
            fault("the previous burst was not a WQE in whole 64-byte units");
            burst.written = 0;
        }
        burst.bytes[start..][..data.len()].copy_from_slice(data);
        burst.written |= words;

        let Ok((control, _)) = Control::read_from_prefix(&burst.bytes) else {
            return;
        };
        let length = control.size.segments() * SEGMENT_BYTES;
        let needed = first_words(
            length
                .next_multiple_of(CHUNK_BYTES)
                .clamp(CHUNK_BYTES, BURST_BYTES),
        );
        if burst.written & needed != needed {
            return;
        }
        let bytes = burst.bytes;
        self.doorbells.bursts.remove(&buffer);
        match bytes.get(..length) {
            Some(wqe) => {
                let (qps, mut cx) = self.split(chip);
                take_burst(qps, &mut cx, uar, &control, wqe);
            }
            None => fault("the WQE is longer than half a register"),
        }
    }
}

/// The card may run the burst or the ring's copy, so they have to agree.
fn take_burst(qps: &mut Qps, cx: &mut Cx, uar: u32, control: &Control, wqe: &[u8]) {
    cx.chip.counters.blueflame_bursts += 1;
    let (number, counter) = (control.size.qp(), control.ownership.counter());
    cx.watch.check_doorbell(cx.chip, number);
    let Some(qp) = target(qps, cx.chip, uar, number) else {
        return;
    };
    let queue = &qp.send_queue;
    let ahead = i32::from(counter.wrapping_sub(queue.fetched as u16) as i16);
    let mut in_ring = vec![0; wqe.len().min(queue.ring.bytes() as usize)];
    let agrees = ahead.unsigned_abs() <= queue.ring.entries
        && queue.is_posted(counter.into(), control.ownership)
        // A WQE that the card has found by itself may already have been overwritten.
        && (ahead < 0 && !cx.watch.enabled
            || queue.ring.read(cx.chip, queue.ring.offset(counter.into()), &mut in_ring).is_ok() && in_ring == wqe);
    if agrees {
        qp.ring_doorbell(cx);
    } else {
        let message = format_args!(
            "the burst for QP {number:#x} is not a copy of WQE {counter} in its ring; the card is at {}",
            queue.fetched
        );
        cx.chip.violate(Rule::BlueFlameBurst, message);
    }
}
