//! One cable: frames in flight, and the harm that comes to them.

use std::collections::VecDeque;
use std::time::Duration;

use super::Plug;
use crate::rng::Rng;
use crate::wire::{Frame, ParseError};

/// The time a frame takes from port to port.
const LATENCY: Duration = Duration::from_micros(1);
/// The longest that a reordered frame is held back.
const LONGEST_HOLD: Duration = Duration::from_micros(50);

/// One of the two ways along a cable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// From the port named first when the cable was made to the second.
    Forward,
    /// From the second to the first.
    Backward,
}

impl Direction {
    /// Both directions.
    pub const BOTH: [Self; 2] = [Self::Forward, Self::Backward];
}

/// How a cable mistreats frames. Each fraction is the chance for each frame, from 0 to 1.
///
/// # Panics
/// The methods panic on a fraction outside that range.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Faults {
    loss: f64,
    duplication: f64,
    reordering: f64,
    corruption: f64,
    delay: Duration,
}

#[track_caller]
fn fraction(chance: f64) -> f64 {
    assert!(
        (0.0..=1.0).contains(&chance),
        "{chance} is not a fraction from 0 to 1"
    );
    chance
}

impl Faults {
    /// A perfect cable.
    pub fn none() -> Self {
        Self::default()
    }

    /// Loses frames.
    #[must_use]
    pub fn loss(self, loss: f64) -> Self {
        Self {
            loss: fraction(loss),
            ..self
        }
    }

    /// Delivers frames twice.
    #[must_use]
    pub fn duplication(self, duplication: f64) -> Self {
        Self {
            duplication: fraction(duplication),
            ..self
        }
    }

    /// Holds frames back for up to 50 µs, so that later ones overtake them.
    #[must_use]
    pub fn reordering(self, reordering: f64) -> Self {
        Self {
            reordering: fraction(reordering),
            ..self
        }
    }

    /// Flips one bit of frames.
    #[must_use]
    pub fn corruption(self, corruption: f64) -> Self {
        Self {
            corruption: fraction(corruption),
            ..self
        }
    }

    /// Makes every frame take this much longer.
    #[must_use]
    pub fn delay(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }
}

/// What has been put on a cable in one direction, and what became of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Frames sent.
    pub frames: u64,
    /// Their bytes, headers included.
    pub bytes: u64,
    /// Frames lost, by chance, to a filter or to a pulled cable.
    pub lost: u64,
    /// Frames delivered twice.
    pub duplicated: u64,
    /// Frames held back.
    pub reordered: u64,
    /// Frames damaged.
    pub corrupted: u64,
}

/// Sees each frame, and says whether to lose it.
pub(crate) type Filter = Box<dyn FnMut(Direction, &Frame) -> bool + Send>;

#[derive(Default)]
struct Lane {
    faults: Faults,
    traffic: Traffic,
    /// In order of arrival time.
    in_flight: VecDeque<(Duration, Frame)>,
}

impl Lane {
    fn launch(&mut self, arrival: Duration, frame: Frame) {
        let place = self
            .in_flight
            .partition_point(|(other, _)| *other <= arrival);
        self.in_flight.insert(place, (arrival, frame));
    }
}

pub(crate) struct Wiring {
    ends: [Plug; 2],
    lanes: [Lane; 2],
    plugged: bool,
    rng: Rng,
    pub(crate) filter: Option<Filter>,
}

impl Wiring {
    pub(super) fn new(ends: [Plug; 2], seed: u64) -> Self {
        Self {
            ends,
            lanes: Default::default(),
            plugged: true,
            rng: Rng::new(seed),
            filter: None,
        }
    }

    pub(super) fn ends(&self) -> [Plug; 2] {
        self.ends
    }

    pub(super) fn set_faults(&mut self, direction: Direction, faults: Faults) {
        self.lanes[direction as usize].faults = faults;
    }

    pub(super) fn traffic(&self, direction: Direction) -> Traffic {
        self.lanes[direction as usize].traffic
    }

    pub(super) fn is_plugged(&self) -> bool {
        self.plugged
    }

    pub(super) fn set_plugged(&mut self, plugged: bool) {
        self.plugged = plugged;
        for lane in self.lanes.iter_mut().filter(|_| !plugged) {
            lane.traffic.lost += lane.in_flight.drain(..).count() as u64;
        }
    }

    pub(super) fn send(&mut self, now: Duration, direction: Direction, mut frame: Frame) {
        let (lane, rng) = (&mut self.lanes[direction as usize], &mut self.rng);
        lane.traffic.frames += 1;
        lane.traffic.bytes += frame.bytes.len() as u64;
        let filtered = self
            .filter
            .as_mut()
            .is_some_and(|filter| filter(direction, &frame));
        if !self.plugged || filtered || rng.chance(lane.faults.loss) {
            lane.traffic.lost += 1;
            return;
        }
        if !frame.bytes.is_empty() && rng.chance(lane.faults.corruption) {
            lane.traffic.corrupted += 1;
            let byte = rng.below(frame.bytes.len() as u64) as usize;
            frame.bytes[byte] ^= 1 << rng.below(u8::BITS.into());
            // The link's own checksum stops any single flipped bit. Damage that the ICRC covers is
            // let through, as if done inside a switch, so that the receiver has to catch it.
            if !matches!(frame.packet(), Err(ParseError::BadIcrc { .. })) {
                return;
            }
        }
        let mut arrival = now + LATENCY + lane.faults.delay;
        if rng.chance(lane.faults.duplication) {
            lane.traffic.duplicated += 1;
            lane.launch(arrival, frame.clone());
        }
        if rng.chance(lane.faults.reordering) {
            lane.traffic.reordered += 1;
            arrival += Duration::from_nanos(1 + rng.below(LONGEST_HOLD.as_nanos() as u64));
        }
        lane.launch(arrival, frame);
    }

    pub(super) fn next_arrival(&self) -> Option<Duration> {
        self.lanes
            .iter()
            .filter_map(|lane| Some(lane.in_flight.front()?.0))
            .min()
    }

    /// Takes a frame that has reached its port by `now`.
    pub(super) fn take_arrived(&mut self, now: Duration) -> Option<(Plug, Frame)> {
        let destinations = self.ends.into_iter().rev();
        self.lanes
            .iter_mut()
            .zip(destinations)
            .find_map(|(lane, to)| {
                let (_, frame) = lane
                    .in_flight
                    .pop_front_if(|(arrival, _)| *arrival <= now)?;
                Some((to, frame))
            })
    }
}
