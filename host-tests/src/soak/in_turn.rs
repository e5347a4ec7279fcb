//! One fault to a run: each firmware command and each allocation of a node's life in turn.
//!
//! That life is bring-up, IP set-up, a subnet sweep, connecting, accepting, exposing memory, making
//! a shared receive queue and an endpoint, and disconnecting. Until its fault strikes, each run is the same as one that has none.

use bareverbs::RoceVersion;
use bareverbs_sim::{Fault, SimCard, Status};

use super::rack::{Fabric, Mix};
use super::{Failure, World, play};

const SEED: u64 = 0;

/// The links that [`fail_in_turn`] knows.
#[derive(Clone, Copy, Debug)]
pub enum Link {
    /// InfiniBand, addressed by IP.
    InfiniBand,
    /// RoCE v2.
    Ethernet,
}

/// What is made to go wrong.
#[derive(Clone, Copy, Debug)]
pub enum Mishap {
    /// A firmware command is refused.
    FailedCommand,
    /// A firmware command never ends.
    HungCommand,
    /// The platform refuses memory or a mapping.
    FailedAllocation,
}

impl Mishap {
    fn chances(self, card: &SimCard) -> u64 {
        match self {
            Self::FailedAllocation => card.allocations(),
            _ => card.counters().commands,
        }
    }

    fn arrange(self, card: &SimCard, after: u64) {
        let (opcode, status) = (None, Status::INTERNAL_ERROR);
        match self {
            Self::FailedCommand => card.inject(Fault::CommandFails {
                opcode,
                after,
                status,
            }),
            Self::HungCommand => card.inject(Fault::CommandHangs { opcode, after }),
            Self::FailedAllocation => card.fail_allocation(after + 1),
        }
    }
}

/// Has `mishap` strike at each of its chances, and says how many there were. Each run must keep
/// every promise of a seeded one; the error has the number of the first that does not.
pub fn fail_in_turn(link: Link, mishap: Mishap) -> Result<u64, (u64, Failure)> {
    let fabric = match link {
        Link::InfiniBand => Fabric::IpOverInfiniBand,
        Link::Ethernet => Fabric::Roce(RoceVersion::V2),
    };
    let world = || {
        let rack = (fabric, 2, Mix::from_fn(|| true));
        let mut world = World::on(SEED, rack, SimCard::platform);
        world.scene.ledger.disturb();
        world
    };
    let (mut chances, mut at_rest) = (0, Vec::new());
    let unharmed = play(world(), |world| {
        world.warm_up();
        world.expect_rest();
        chances = mishap.chances(&world.stations[0].setup.card);
        at_rest.clone_from(&world.at_rest);
    });
    unharmed.map_err(|failure| (0, failure))?;
    for turn in 0..chances {
        let harmed = play(world(), |world| {
            let card = world.stations[0].setup.card.clone();
            mishap.arrange(&card, turn);
            world.warm_up();
            world.at_rest.clone_from(&at_rest);
            world.expect_rest();
            assert!(mishap.chances(&card) > turn, "the fault never struck");
            world.expect_new_connections();
            world.finish();
        });
        harmed.map_err(|failure| (turn, failure))?;
    }
    Ok(chances)
}
