//! One thing at a time, after the faults, so that nothing else excuses a broken promise.

use std::time::Duration;

use bareverbs::Platform;

use super::Feature;
use super::ledger::{KEEP_ALIVE, Manner};
use super::program::{DEPTH, End, Mode};
use super::world::World;

const CLOSINGS: usize = 2;
/// Long enough for any connection to find its peer dead.
const VIGIL: Duration = KEEP_ALIVE.saturating_add(Duration::from_secs(2));

/// How a station falls silent.
#[derive(Clone, Copy, Debug)]
pub(super) enum Silence {
    PowerCut,
    CablePull,
    /// Its program polls nothing, while its card works.
    Stall,
}

impl<P: Platform + 'static> World<P> {
    pub(super) fn undergo_closings(&mut self) {
        for _ in 0..CLOSINGS {
            let dice = &mut self.scene.dice;
            let (manner, is_peer_deaf) = (dice.pick(&Manner::OF_ONE), dice.one_in(3));
            self.close_under_load(manner, is_peer_deaf);
        }
    }

    pub(super) fn undergo_silence(&mut self) {
        use Silence::*;
        // Half a minute costs as much as the rest of a run.
        if self.scene.dice.one_in(3) {
            let silence = self.scene.dice.pick(&[PowerCut, CablePull, Stall]);
            self.fall_silent(silence);
        }
    }

    /// The station that has an end, and its place there.
    pub(super) fn find(&self, number: usize) -> Option<(usize, usize)> {
        self.stations.iter().find_map(|station| {
            let mut ends = station.program.ends.iter();
            Some((station.index(), ends.position(|end| end.number == number)?))
        })
    }

    /// Every end that has met its peer, with that peer.
    fn pairs(&self) -> Vec<(usize, usize)> {
        let ends = self.stations.iter().flat_map(|one| &one.program.ends);
        let pair = |end: &End<P>| Some((end.number, self.scene.ledger.peer(end.number)?));
        let is_open = |&end: &usize| !self.scene.ledger.is_ending(end);
        let pairs = ends.filter_map(pair);
        pairs
            .filter(|(end, peer)| is_open(end) && is_open(peer))
            .collect()
    }

    fn set_deaf(&mut self, end: usize, is_deaf: bool) {
        if let Some((station, index)) = self.find(end) {
            self.stations[station].program.ends[index].is_deaf = is_deaf;
        }
    }

    /// Ends a connection with requests under way, which may find no receive.
    pub(super) fn close_under_load(&mut self, manner: Manner, is_peer_deaf: bool) {
        let pairs = self.pairs();
        if pairs.is_empty() {
            return;
        }
        let (end, peer) = self.scene.dice.pick(&pairs);
        // The first round uses up the peer's receives, and the second has to wait for more.
        self.set_deaf(peer, true);
        for _ in 0..2 {
            if let Some((station, index)) = self.find(end) {
                (self.stations[station].program).post(index, DEPTH, Some(100), &mut self.scene);
            }
            self.run(Duration::from_millis(1), |_| false);
        }
        match is_peer_deaf {
            true => self.scene.ledger.deafen(peer),
            false => self.set_deaf(peer, false),
        }
        if let Some((station, index)) = self.find(end) {
            self.stations[station].close(index, manner, &mut self.scene);
        }
        self.expect("both ends to close", |station| {
            let mut ends = station.program.ends.iter();
            ends.all(|one| one.number != end && one.number != peer)
        });
    }

    /// Has one station fall silent, while most ends have nothing to send.
    pub(super) fn fall_silent(&mut self, silence: Silence) {
        self.expect_traffic("messages before the silence");
        for station in &mut self.stations {
            station.program.mode = Mode::Idling;
            for end in &mut station.program.ends {
                end.is_quiet = !self.scene.dice.one_in(4);
            }
        }
        self.expect("connections to settle", |station| {
            station.program.ends.iter().all(|end| station.is_up(end))
        });
        let victim = self.scene.dice.below(self.stations.len());
        (self.scene.journal).tell(format_args!("** {silence:?} silences node {victim}"));
        let is_victims = |end| self.find(end).is_some_and(|(station, _)| station == victim);
        let mut links = self.pairs();
        links.retain(|&(end, peer)| is_victims(end) && !is_victims(peer));
        if !matches!(silence, Silence::Stall) {
            self.scene.ledger.disturb();
            self.cut_message((victim + 1) % self.stations.len());
        }
        let Self { scene, .. } = self;
        match silence {
            Silence::PowerCut => self.stations[victim].lose_power(scene),
            Silence::CablePull => {
                self.hardware[victim].unplug();
                for end in links.into_iter().flat_map(<[_; 2]>::from) {
                    scene.ledger.died(end, scene.journal.now);
                }
            }
            Silence::Stall => {
                // It posts no more receives, which a peer that is still closing may be waiting for.
                for end in &self.stations[victim].program.ends {
                    let peer = scene.ledger.peer(end.number);
                    if peer.is_some_and(|peer| scene.ledger.is_closing(peer)) {
                        scene.ledger.deafen(end.number);
                    }
                }
                self.stations[victim].wakes = scene.journal.now + VIGIL;
                (links.iter()).for_each(|_| scene.journal.tally.note(Feature::SilentPeer));
            }
        }
        self.run(VIGIL, |_| false);
        self.repair();
        self.expect_traffic("messages after the silence");
    }
}
