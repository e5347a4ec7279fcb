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
use crate::{Direction, Fabric, LinkLayer, NodeId, PortState, Violation};

pub(super) type Reporter = Arc<Mutex<Box<dyn FnMut(&Violation) + Send>>>;

pub(super) struct Uplink {
    pub(super) own: Peer,
    pub(super) layer: LinkLayer,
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

    fn receive(&mut self, fabric: &mut Fabric) {
        let own = self.switch.greeting;
        self.switch.receive(|sender, bytes| {
            let frame = Frame {
                layer: self.layer,
                bytes: bytes.into(),
            };
            if sender.capture != own.capture {
                record(&mut self.capture, Direction::Backward, &frame);
            }
            if sender.loses_frames != 0 || !self.rng.chance(self.loss) {
                fabric.tap_send(self.tap, frame);
            }
        });
    }

    fn step(&mut self, fabric: &mut Fabric, mut due: Duration) {
        // A process that waits for a CPU, this one or a peer, is not a packet that was lost.
        let timer = fabric.card_mut(self.card).next_timer();
        if timer.is_some_and(|timer| timer <= due) {
            self.receive(fabric);
            fabric.card_mut(self.card).chip.peer_is_late = self.switch.a_peer_is_late();
            due = fabric.next_deadline().map_or(due, |next| next.min(due));
        }
        fabric.step(due);
        self.collect(fabric);
        let card = fabric.card_mut(self.card);
        if self.switch.has_a_batch() {
            card.chip.cable_is_full = self.switch.flush();
        }
        if card.port_state(1) == Some(PortState::Init) {
            manager::activate(card, self.own).expect("a port in INIT takes a LID");
        }
    }

    fn send(&mut self, fabric: &mut Fabric) -> Option<Duration> {
        let card = fabric.card_mut(self.card);
        card.chip.cable_is_full = self.switch.flush();
        let reported = std::mem::replace(&mut self.violations_reported, card.violations().len());
        for violation in card.violations().iter().skip(reported) {
            _ = self.reporter.lock().map(|mut report| report(violation));
        }
        card.chip.cable_is_full.then_some(LONGEST_STALL / 4)
    }
}
