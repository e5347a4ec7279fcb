//! Queues, memory keys and the transport.
//!
//! Commands and doorbells only note what there is to do. The work happens in [`Engine::advance`],
//! a burst at a time at the pace of the link, so a driver always finds the card behind it.

mod address;
mod agenda;
mod cq;
mod cqe;
mod doorbell;
mod keys;
mod layout;
mod link;
mod mtt;
mod offload;
mod psn;
mod qp;
mod receive_queue;
mod send_queue;
mod srq;
mod watch;
mod wqe;

use std::fmt::Display;
use std::time::Duration;

use agenda::{Agenda, Timer};
use cq::Cqs;
use doorbell::Doorbells;
use keys::Keys;
use link::Outbox;
use qp::Qps;
use srq::Srqs;

use watch::Watch;

use crate::chip::{Chip, Command, Outcome};
use crate::{Opcode, Rule, Status};

/// How much one call of [`Engine::advance`] sends.
const BURST_BYTES: usize = 128 << 10;
/// What a packet's headers, or a turn that sends nothing, count as.
const TURN_BYTES: usize = 256;
/// 40 Gb/s.
const BYTES_PER_NANOSECOND: u64 = 5;

#[derive(Default)]
pub(crate) struct Engine {
    qps: Qps,
    cqs: Cqs,
    srqs: Srqs,
    keys: Keys,
    agenda: Agenda,
    outbox: Outbox,
    doorbells: Doorbells,
    watch: Watch,
    spare_burst: Vec<u8>,
}

/// Everything that a QP works with, apart from other QPs.
struct Cx<'a> {
    chip: &'a mut Chip,
    cqs: &'a mut Cqs,
    srqs: &'a mut Srqs,
    keys: &'a mut Keys,
    agenda: &'a mut Agenda,
    outbox: &'a mut Outbox,
    watch: &'a mut Watch,
    /// The buffer of the last burst of DMA. A new one each time would grow and shrink the heap.
    spare_burst: &'a mut Vec<u8>,
}

impl Engine {
    fn split<'a>(&'a mut self, chip: &'a mut Chip) -> (&'a mut Qps, Cx<'a>) {
        let Self {
            qps,
            cqs,
            srqs,
            keys,
            agenda,
            outbox,
            watch,
            spare_burst,
            ..
        } = self;
        (
            qps,
            Cx {
                chip,
                cqs,
                srqs,
                keys,
                agenda,
                outbox,
                watch,
                spare_burst,
            },
        )
    }

    /// Forgets every context, at a reset or `CLOSE_HCA`.
    pub(crate) fn reset(&mut self) {
        let watching = self.watch.enabled;
        *self = Self::default();
        self.watch.enabled = watching;
    }

    /// Runs a command for a key or a queue. Called only while the HCA is open.
    pub(crate) fn command(&mut self, chip: &mut Chip, command: &Command) -> Outcome {
        match command.opcode {
            Opcode::SW2HW_MPT => self.keys.create(chip, &mut self.watch, command),
            Opcode::QUERY_MPT => self.keys.query(chip, command),
            Opcode::HW2SW_MPT => self.keys.destroy(chip, &mut self.watch, command),
            Opcode::SYNC_TPT => self.keys.synchronise(chip, &mut self.watch),
            Opcode::WRITE_MTT => mtt::write_entries(chip, command),
            Opcode::SW2HW_CQ => self.cqs.create(chip, &mut self.watch, command),
            Opcode::QUERY_CQ => self.cqs.query(chip, command),
            Opcode::MODIFY_CQ => self.cqs.modify(chip, &mut self.watch, command),
            Opcode::HW2SW_CQ => self.cqs.destroy(chip, &mut self.watch, command),
            Opcode::SW2HW_SRQ => self.srqs.create(chip, &mut self.watch, command),
            Opcode::QUERY_SRQ => self.srqs.query(chip, command),
            Opcode::ARM_SRQ => self.srqs.arm(chip, command),
            Opcode::HW2SW_SRQ => self.srqs.destroy(chip, &mut self.watch, command),
            Opcode::CONF_SPECIAL_QP => Qps::configure_special(chip, command),
            Opcode::RST2INIT_QP
            | Opcode::INIT2INIT_QP
            | Opcode::INIT2RTR_QP
            | Opcode::RTR2RTS_QP
            | Opcode::RTS2RTS_QP
            | Opcode::RTS2SQD_QP
            | Opcode::SQD2SQD_QP
            | Opcode::SQD2RTS_QP
            | Opcode::SQERR2RTS_QP
            | Opcode::TO_ERR_QP
            | Opcode::TO_RST_QP
            | Opcode::UPDATE_QP
            | Opcode::QUERY_QP => {
                let (qps, mut cx) = self.split(chip);
                qps.command(&mut cx, command)
            }
            _ => Err(Status::BAD_OPCODE),
        }
    }

    pub(crate) fn fail_qp(&mut self, chip: &mut Chip, number: u32) {
        let (qps, mut cx) = self.split(chip);
        let qp = qps.get(cx.chip, number);
        qp.expect("the card has that QP").break_down(&mut cx);
    }

    pub(crate) fn fail_srq(&mut self, chip: &mut Chip, number: u32) {
        let srq = self.srqs.get(number);
        srq.expect("the card has that SRQ").fail(chip);
    }

    /// Does the work that is due at `chip.now`. Called only while the HCA is open and healthy.
    pub(crate) fn advance(&mut self, chip: &mut Chip) {
        let now = chip.now;
        let (qps, mut cx) = self.split(chip);
        let cx = &mut cx;
        qps.forward_traps(cx);
        // A frame that loops back arrives in the next call, like one from a cable.
        for (port, frame, origin) in std::mem::take(&mut cx.outbox.looped) {
            qps.dispatch(cx, port, &frame, origin);
        }
        while let Some(timer) = cx.agenda.take_expired(now) {
            match timer {
                Timer::Qp(qp) => qps
                    .get(cx.chip, qp)
                    .into_iter()
                    .for_each(|qp| qp.timer_expired(cx)),
                Timer::Cq(cq) => cx
                    .cqs
                    .get(cq)
                    .into_iter()
                    .for_each(|cq| cq.notify(cx.chip, cx.agenda)),
            }
        }
        for qp in cx.agenda.sweep(now) {
            qps.get(cx.chip, qp)
                .into_iter()
                .for_each(|qp| qp.flush_receives(cx));
        }
        if now < cx.agenda.busy_until || cx.chip.cable_is_full {
            return;
        }
        let mut sent = 0;
        while sent < BURST_BYTES
            && let Some(qp) = cx.agenda.ready.pop_front()
        {
            sent += TURN_BYTES + qps.get(cx.chip, qp).map_or(0, |qp| qp.take_turn(cx));
        }
        cx.agenda.busy_until = now + Duration::from_nanos(sent as u64 / BYTES_PER_NANOSECOND);
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn next_timer(&self) -> Option<Duration> {
        self.agenda.next_timer()
    }

    pub(crate) fn next_deadline(&self, chip: &Chip) -> Option<Duration> {
        if self.outbox.looped.is_empty() {
            self.agenda.next_deadline(!chip.cable_is_full)
        } else {
            Some(chip.now)
        }
    }
}

/// Refuses a command whose context is not `sound`.
fn require(chip: &mut Chip, sound: bool, complaint: impl Display) -> Result<(), Status> {
    if sound {
        Ok(())
    } else {
        Err(chip.refuse(Status::BAD_PARAMETER, Rule::ContextField, complaint))
    }
}

fn check_pd(chip: &mut Chip, pd: u32) -> Result<(), Status> {
    let usable = chip.profile.usable_pds();
    require(
        chip,
        usable.contains(&pd),
        format_args!("PD {pd} is outside {usable:?}, which the driver may use"),
    )
}

fn check_uar(chip: &mut Chip, uar: u32) -> Result<(), Status> {
    let usable = chip.setup.first_queue_uar..chip.setup.uar_pages;
    require(
        chip,
        usable.contains(&uar),
        format_args!("UAR {uar} is outside {usable:?}, which queues may use"),
    )
}

/// Where the card reads a doorbell record: it drops the low bits of the address.
fn doorbell_record(chip: &mut Chip, address: u64, alignment: u64) -> u64 {
    if !address.is_multiple_of(alignment) {
        chip.violate(
            Rule::DoorbellRecord,
            format_args!("the doorbell record at {address:#x} is not {alignment}-byte aligned"),
        );
    }
    address - address % alignment
}
