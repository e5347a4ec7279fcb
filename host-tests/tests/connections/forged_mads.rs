//! Management datagrams that no node has sent, put straight on the cable.

use std::sync::{Arc, Mutex};

use bareverbs::internals::wire::Mad;
use bareverbs_sim::Direction;
use bareverbs_sim::wire::{Frame, Route};
use zerocopy::{FromBytes, IntoBytes};

use crate::pair::Pair;

pub(crate) const TO_SERVER: Direction = Direction::Forward;
pub(crate) const TO_CLIENT: Direction = Direction::Backward;

/// A datagram with the headers that it travelled in.
#[derive(Clone)]
pub(crate) struct CapturedMad {
    pub(crate) mad: Mad,
    direction: Direction,
    frame: Frame,
    is_strangers: bool,
}

impl CapturedMad {
    /// The same, from a port that is not the sender's.
    pub(crate) fn of_stranger(mut self) -> Self {
        self.is_strangers = true;
        self
    }

    pub(crate) fn inject(&self, pair: &Pair) {
        let packet = self.frame.packet().unwrap();
        let mut route = packet.route;
        match &mut route {
            _ if !self.is_strangers => {}
            Route::InfiniBand(local, _) => local.source = 99,
            Route::RoceV1(_, global) | Route::RoceV2(_, global, _) => global.source[15] ^= 0x40,
        }
        let frame = Frame::build(&route, &packet.transport, self.mad.as_bytes());
        pair.cable.inject(self.direction, frame);
    }
}

/// The datagrams that the nodes have sent.
pub(crate) struct Tap(Arc<Mutex<Vec<CapturedMad>>>);

impl Tap {
    pub(crate) fn new(pair: &Pair) -> Self {
        let captured = Arc::<Mutex<Vec<_>>>::default();
        let tap = Self(captured.clone());
        pair.cable.drop_when(move |direction, frame| {
            let payload = frame.packet().map_or(&[][..], |packet| packet.payload);
            captured
                .lock()
                .unwrap()
                .extend(Mad::read_from_bytes(payload).map(|mad| CapturedMad {
                    mad,
                    direction,
                    frame: frame.clone(),
                    is_strangers: false,
                }));
            false
        });
        tap
    }

    pub(crate) fn all(&self, direction: Direction, class: u8, attribute: u16) -> Vec<CapturedMad> {
        let is_wanted = |datagram: &&CapturedMad| {
            let header = &datagram.mad.header;
            (datagram.direction, header.class, header.attribute.get())
                == (direction, class, attribute)
        };
        self.0
            .lock()
            .unwrap()
            .iter()
            .filter(is_wanted)
            .cloned()
            .collect()
    }

    #[track_caller]
    pub(crate) fn last(&self, direction: Direction, class: u8, attribute: u16) -> CapturedMad {
        self.all(direction, class, attribute).pop().unwrap()
    }
}
