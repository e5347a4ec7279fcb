//! The things that cables join.

use std::collections::VecDeque;
use std::time::Duration;

use super::{EthernetSwitch, InfiniBandSwitch};
use crate::card::EndPort;
use crate::chip::agent::{Data, Refusal};
use crate::wire::Frame;
use crate::{Card, LinkLayer};

/// Frames that nobody collects from a tap are dropped beyond this many.
const TAP_DEPTH: usize = 4096;

pub(super) enum Node {
    Card(Box<Card>),
    EndPort(Box<EndPort>),
    InfiniBandSwitch(InfiniBandSwitch),
    EthernetSwitch(EthernetSwitch),
    /// A port whose frames the program itself reads and writes.
    Tap {
        layer: LinkLayer,
        arrived: VecDeque<Frame>,
    },
}

impl Node {
    /// The card whose ports these are, with or without a host.
    fn card(&self) -> Option<&Card> {
        match self {
            Self::Card(card) => Some(card),
            Self::EndPort(end) => Some(&end.card),
            _ => None,
        }
    }

    pub(super) fn card_mut(&mut self) -> Option<&mut Card> {
        match self {
            Self::Card(card) => Some(card),
            Self::EndPort(end) => Some(&mut end.card),
            _ => None,
        }
    }

    /// The link layer of `port`, if there is such a port.
    pub(super) fn layer(&self, port: u8) -> Option<LinkLayer> {
        let (layer, ports) = match self {
            Self::Card(card) => return card.chip.port(port).map(|port| port.link_layer),
            Self::EndPort(_) => (LinkLayer::InfiniBand, 1),
            Self::InfiniBandSwitch(switch) => (LinkLayer::InfiniBand, switch.ports()),
            Self::EthernetSwitch(switch) => (LinkLayer::Ethernet, switch.ports),
            Self::Tap { layer, .. } => (*layer, 1),
        };
        (1..=ports).contains(&port).then_some(layer)
    }

    /// Whether the far end of a cable in `port` sees a signal.
    pub(super) fn is_open(&self, port: u8) -> bool {
        self.card().is_none_or(|card| card.port_is_open(port))
    }

    /// Whether `port` has finished training.
    pub(super) fn is_up(&self, port: u8) -> bool {
        self.card()
            .is_none_or(|card| card.port_state(port) > Some(crate::PortState::Down))
    }

    /// Tells `port` what is at the far end: a signal of some kind, and perhaps a port that has
    /// trained. Says whether that is news.
    pub(super) fn set_far_end(&mut self, port: u8, signal: Option<LinkLayer>, up: bool) -> bool {
        if let Self::InfiniBandSwitch(switch) = self {
            switch.set_carrier(port, signal == Some(LinkLayer::InfiniBand) && up)
        } else {
            self.card_mut()
                .is_some_and(|card| card.chip.set_far_end(port, signal))
        }
    }

    /// Whether its ports may be sending something else than they were. A switch's are always on.
    pub(super) fn may_have_signalled(&self) -> bool {
        match self {
            Self::InfiniBandSwitch(switch) => switch.has_restarted(),
            _ => self.card().is_some(),
        }
    }

    /// Moves on the clock of a node that had nothing to do meanwhile.
    pub(super) fn set_time(&mut self, now: Duration) {
        if let Some(card) = self.card_mut() {
            card.chip.now = card.chip.now.max(now);
        }
    }

    /// Whether a manager has set `port` to Down since the last call.
    pub(super) fn take_restart(&mut self, port: u8) -> bool {
        match self {
            Self::InfiniBandSwitch(switch) => switch.take_restart(port),
            _ => self
                .card_mut()
                .is_some_and(|card| card.chip.take_restart(port)),
        }
    }

    /// Tells `port` that a manager has set the far end to Down.
    pub(super) fn restart_link(&mut self, port: u8) {
        if let Self::InfiniBandSwitch(switch) = self {
            switch.restart_link(port);
        } else if let Some(card) = self.card_mut() {
            card.chip.restart_link(port);
        }
    }

    /// Reads an attribute of the subnet agent behind `port`, or sets it to `new`.
    pub(super) fn attribute(
        &mut self,
        port: u8,
        attribute: u16,
        modifier: u32,
        new: Option<Data>,
    ) -> Result<Data, Refusal> {
        match self {
            Self::InfiniBandSwitch(switch) => switch.attribute(port, attribute, modifier, new),
            _ => {
                let card = self.card_mut().ok_or(Refusal::Attribute)?;
                card.chip.attribute(port, attribute, modifier, new)
            }
        }
    }

    pub(super) fn receive(&mut self, now: Duration, port: u8, frame: Frame) {
        match self {
            Self::Card(card) => card.receive(now, port, &frame),
            Self::EndPort(end) => end.receive(now, &frame),
            Self::InfiniBandSwitch(switch) => switch.receive(port, frame),
            Self::EthernetSwitch(switch) => switch.receive(port, frame),
            Self::Tap { arrived, .. } if arrived.len() < TAP_DEPTH => arrived.push_back(frame),
            Self::Tap { .. } => {}
        }
    }

    pub(super) fn next_deadline(&self) -> Option<Duration> {
        match self {
            // A trap can be raised between steps.
            Self::InfiniBandSwitch(switch) if !switch.outgoing.is_empty() => Some(Duration::ZERO),
            Self::EndPort(end) if !end.outgoing.is_empty() => Some(Duration::ZERO),
            _ => self.card()?.next_deadline(),
        }
    }

    pub(super) fn take_sent(&mut self) -> Option<(u8, Frame)> {
        match self {
            Self::Card(card) => card.take_sent(),
            Self::EndPort(end) => Some((1, end.outgoing.pop_front()?)),
            Self::InfiniBandSwitch(switch) => switch.outgoing.pop_front(),
            Self::EthernetSwitch(switch) => switch.outgoing.pop_front(),
            Self::Tap { .. } => None,
        }
    }
}
