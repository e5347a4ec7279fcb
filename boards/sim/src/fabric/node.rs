//! The things that cables join.

use std::collections::VecDeque;
use std::time::Duration;

use super::{EthernetSwitch, InfiniBandSwitch};
use crate::wire::Frame;
use crate::{Card, LinkLayer};

/// Frames that nobody collects from a tap are dropped beyond this many.
const TAP_DEPTH: usize = 4096;

pub(super) enum Node {
    Card(Box<Card>),
    InfiniBandSwitch(InfiniBandSwitch),
    EthernetSwitch(EthernetSwitch),
    /// A port whose frames the program itself reads and writes.
    Tap {
        layer: LinkLayer,
        arrived: VecDeque<Frame>,
    },
}

impl Node {
    /// The link layer of `port`, if there is such a port.
    pub(super) fn layer(&self, port: u8) -> Option<LinkLayer> {
        let (layer, ports) = match self {
            Self::Card(card) => return card.chip.port(port).map(|port| port.link_layer),
            Self::InfiniBandSwitch(switch) => (LinkLayer::InfiniBand, switch.ports()),
            Self::EthernetSwitch(switch) => (LinkLayer::Ethernet, switch.ports),
            Self::Tap { layer, .. } => (*layer, 1),
        };
        (1..=ports).contains(&port).then_some(layer)
    }

    /// Whether the far end of a cable in `port` sees a signal.
    pub(super) fn is_open(&self, port: u8) -> bool {
        match self {
            Self::Card(card) => card.port_is_open(port),
            _ => true,
        }
    }

    /// Whether `port` has finished training.
    pub(super) fn is_up(&self, port: u8) -> bool {
        match self {
            Self::Card(card) => card.port_state(port) > Some(crate::PortState::Down),
            _ => true,
        }
    }

    /// Tells `port` what is at the far end: a signal, and perhaps a port that has trained.
    pub(super) fn set_far_end(&mut self, port: u8, open: bool, up: bool) {
        match self {
            Self::Card(card) => card.set_carrier(port, open),
            Self::InfiniBandSwitch(switch) => switch.set_carrier(port, open && up),
            Self::EthernetSwitch(_) | Self::Tap { .. } => {}
        }
    }

    pub(super) fn receive(&mut self, now: Duration, port: u8, frame: Frame) {
        match self {
            Self::Card(card) => card.receive(now, port, &frame),
            Self::InfiniBandSwitch(switch) => switch.receive(port, frame),
            Self::EthernetSwitch(switch) => switch.receive(port, frame),
            Self::Tap { arrived, .. } if arrived.len() < TAP_DEPTH => arrived.push_back(frame),
            Self::Tap { .. } => {}
        }
    }

    pub(super) fn next_deadline(&self) -> Option<Duration> {
        match self {
            Self::Card(card) => card.next_deadline(),
            // A trap can be raised between steps.
            Self::InfiniBandSwitch(switch) if !switch.outgoing.is_empty() => Some(Duration::ZERO),
            _ => None,
        }
    }

    pub(super) fn take_sent(&mut self) -> Option<(u8, Frame)> {
        match self {
            Self::Card(card) => card.take_sent(),
            Self::InfiniBandSwitch(switch) => switch.outgoing.pop_front(),
            Self::EthernetSwitch(switch) => switch.outgoing.pop_front(),
            Self::Tap { .. } => None,
        }
    }
}
