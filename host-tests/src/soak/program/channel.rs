//! Random messages on a channel.
//!
//! A channel's private data is its own, so each side's first message says which end it is.

use bareverbs::{Channel, ChannelOptions, Error, Node, Options, Platform, Received};

use crate::soak::{Feature, Scene};

/// Two packets of the usual MTU.
const LONGEST: usize = 4224;

pub(in crate::soak) struct Messages<P: Platform> {
    pub(in crate::soak) channel: Channel<P>,
    number: usize,
    has_greeted: bool,
    has_met: bool,
    /// It has read the peer's end, or an error.
    pub(super) is_drained: bool,
}

impl<P: Platform> Messages<P> {
    pub(super) fn open(
        node: &mut Node<P>,
        (number, options): (usize, Options),
        scene: &mut Scene,
    ) -> Result<Self, Error> {
        let options = ChannelOptions::new()
            .window(scene.dice.pick(&[1, 2, 4]))
            .message_size(scene.dice.pick(&[128, LONGEST]))
            .connection(options);
        Ok(Self {
            channel: Channel::open(node, &options)?,
            number,
            has_greeted: false,
            has_met: false,
            is_drained: false,
        })
    }

    /// Sends up to `count` messages.
    pub(super) fn post(&mut self, count: usize, scene: &mut Scene) {
        for _ in (0..count).filter(|_| self.has_greeted && self.has_met) {
            let len = scene.dice.length(self.channel.max_message());
            let message = scene.ledger.next_message(self.number, len);
            if self.channel.send(&message).is_ok() {
                scene.ledger.sent(self.number, Some(len));
            }
        }
    }

    pub(super) fn finish(&mut self, scene: &mut Scene) {
        if self.has_greeted && self.has_met && self.channel.finish().is_ok() {
            scene.ledger.sent(self.number, None);
        }
    }

    /// Says whether a message has arrived.
    pub(super) fn poll(&mut self, node: &Node<P>, scene: &mut Scene) -> bool {
        if !self.has_greeted {
            match self.channel.is_ready(node) {
                Ok(true) => {
                    self.has_greeted = self.channel.send(&self.number.to_le_bytes()).is_ok()
                }
                Ok(false) => return false,
                Err(_) => self.is_drained = true,
            }
        }
        let heard = self.read(scene);
        if self.channel.is_flushed() == Ok(true) {
            scene.ledger.flushed(self.number);
        }
        heard
    }

    fn read(&mut self, scene: &mut Scene) -> bool {
        let (ledger, number, mut heard) = (&mut scene.ledger, self.number, false);
        while !self.is_drained {
            match self.channel.receive() {
                Ok(None) => break,
                Ok(Some(Received::Message(greeting))) if !self.has_met => {
                    let peer = usize::from_le_bytes(greeting.try_into().unwrap());
                    ledger.meet(number, peer);
                    ledger.meet(peer, number);
                    self.has_met = true;
                }
                Ok(Some(Received::Message(message))) => {
                    ledger.arrived(number, Some(message));
                    scene.journal.tally.note(Feature::ChannelMessage);
                    heard = true;
                }
                Ok(Some(Received::End)) => {
                    ledger.arrived(number, None);
                    scene.journal.tally.note(Feature::ChannelEnd);
                    self.is_drained = true;
                }
                Err(Error::Request(_) | Error::Post(_) | Error::Closed(_)) => {
                    self.is_drained = true
                }
                other => panic!("the channel of end {number} gave {other:?}"),
            }
        }
        heard
    }
}
