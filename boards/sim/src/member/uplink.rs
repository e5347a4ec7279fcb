//! The cable from a member's card to the fabric, with its losses and its capture.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use super::address::Peer;
use super::manager;
use super::stream::LONGEST_STALL;
use super::switch::{Destination, Switch};
use crate::fabric::Capture;
use crate::rng::Rng;
use crate::simulation::Outside;
use crate::wire::Frame;
use crate::{Direction, Fabric, NodeId, PortState, Violation};

pub(super) type Reporter = Arc<Mutex<Box<dyn FnMut(&Violation) + Send>>>;

pub(super) struct Uplink {
    pub(super) own: Peer,
    /// The last frame to arrive.
    pub(super) arrival: Frame,
    pub(super) card: NodeId,
    pub(super) tap: NodeId,
    pub(super) switch: Switch,
    pub(super) loss: f64,
    pub(super) rng: Rng,
    pub(super) capture: Option<Capture>,
    pub(super) reporter: Reporter,
    pub(super) violations_reported: usize,
}

fn record(capture: &mut Option<Capture>, direction: Direction, frame: &Frame) {
    if let Some(capture) = capture {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        capture.record(now, direction, frame);
    }
}

impl Uplink {
    fn collect(&mut self, fabric: &mut Fabric) {
        while let Some(frame) = fabric.tap_receive(self.tap) {
            record(&mut self.capture, Direction::Forward, &frame);
            match Destination::of(&frame) {
                Some(Destination::Manager) => {
                    if let Some(answer) = manager::answer(&frame, self.own) {
                        record(&mut self.capture, Direction::Backward, &answer);
                        fabric.tap_send(self.tap, answer);
                    }
                }
                _ if self.rng.chance(self.loss) => {}
                Some(Destination::Everyone) => self.switch.flood(&frame.bytes),
                Some(Destination::Member(peer)) if peer != self.own => {
                    self.switch.forward(peer, &frame.bytes)
                }
                _ => {}
            }
        }
    }
}

impl Outside for Uplink {
    fn descriptor(&self) -> Arc<OwnedFd> {
        self.switch.events.clone()
    }

    fn attend(&mut self) {
        self.switch.attend();
    }

    fn has_news(&self) -> bool {
        self.switch.has_news()
    }

    fn want_bells(&self, wanted: bool) {
        self.switch.want_bells(wanted);
    }

    fn receive(&mut self, fabric: &mut Fabric) {
        // Frames go to the card one by one, in one buffer. Queued on the cable, a batch of them
        // would grow and shrink the heap each time.
        let (own, now, card) = (
            self.switch.greeting,
            fabric.now(),
            fabric.card_mut(self.card),
        );
        self.switch.receive(&mut self.arrival, |sender, frame| {
            if sender.capture != own.capture {
                record(&mut self.capture, Direction::Backward, frame);
            }
            if sender.loses_frames != 0 || !self.rng.chance(self.loss) {
                card.receive(now, 1, frame);
            }
        });
    }

    fn step(&mut self, fabric: &mut Fabric, mut due: Duration) {
        // A process that waits for a CPU, this one or a peer, is not a packet that was lost.
        let timer = fabric.card_mut(self.card).next_timer();
        if timer.is_some_and(|timer| timer <= due) {
            self.attend();
            if self.has_news() {
                self.receive(fabric);
                // The answer may be behind what has been read.
                due = fabric.now();
            }
            fabric.card_mut(self.card).chip.peer_is_late = self.switch.a_peer_is_late();
        }
        fabric.step(due);
        self.collect(fabric);
        let card = fabric.card_mut(self.card);
        card.chip.cable_is_full = self.switch.flush();
        if card.port_state(1) == Some(PortState::Init) {
            manager::activate(card, self.own).expect("a port in INIT takes a LID");
        }
    }

    fn finish(&mut self, fabric: &mut Fabric) -> Option<Duration> {
        let card = fabric.card_mut(self.card);
        card.chip.cable_is_full = self.switch.flush();
        let reported = std::mem::replace(&mut self.violations_reported, card.violations().len());
        for violation in card.violations().iter().skip(reported) {
            _ = self.reporter.lock().map(|mut report| report(violation));
        }
        card.chip.cable_is_full.then_some(LONGEST_STALL / 4)
    }
}
