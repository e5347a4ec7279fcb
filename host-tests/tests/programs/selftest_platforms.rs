//! The self-test on platforms whose own services are wrong.

use std::alloc::Layout;
use std::ptr::NonNull;

use bareverbs::{Config, PortNumber};
use bareverbs_apps::selftest::{self, Line};
use bareverbs_apps::task;
use bareverbs_hal::{
    BarIndex, BarUse, DmaAccess, DmaBlock, DmaKind, Error, Instant, Pinned, Platform, TableBlock,
    TableMemory,
};
use bareverbs_sim::{CardType, LinkLayer, SimBar, SimBus, SimPlatform, Simulation};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    StoppedClock,
    FixedEntropy,
    ShortBlocks,
    MisalignedBlocks,
    /// Windows on BAR2 show other pages than were asked for.
    MisplacedDoorbells,
}

struct Unfit(SimPlatform, Flaw);

const PAGE: usize = 4096;

// SAFETY: forwarded.
unsafe impl TableMemory for Unfit {
    fn allocate_table(&mut self, layout: Layout) -> Result<TableBlock, Error> {
        self.0.allocate_table(layout)
    }
}

// SAFETY: each flaw is one that the self-test finds before it relies on the promise.
unsafe impl Platform for Unfit {
    type Bar = SimBar;
    type Bus = SimBus;

    bareverbs_host_tests::forward_platform! {
        fn read_config(offset: u16) -> Result<u32, Error>;
        @unsafe fn write_config(offset: u16, value: u32) -> Result<(), Error>;
        fn bar_size(bar: BarIndex) -> Result<u64, Error>;
        @unsafe fn pin(memory: NonNull<[u8]>, access: DmaAccess) -> Result<Pinned, Error>;
        @unsafe fn unpin(pinned: &Pinned) -> Result<(), Error>;
    }

    fn bus(&self) -> SimBus {
        self.0.bus()
    }

    fn now(&self) -> Instant {
        match self.1 {
            Flaw::StoppedClock => Instant::ZERO,
            _ => self.0.now(),
        }
    }

    fn pause(&mut self, until: Instant) {
        if self.1 != Flaw::StoppedClock {
            self.0.pause(until);
        }
    }

    fn fill_entropy(&mut self, bytes: &mut [u8]) -> Result<(), Error> {
        match self.1 {
            Flaw::FixedEntropy => Ok(()),
            _ => self.0.fill_entropy(bytes),
        }
    }

    fn map_bar(
        &mut self,
        bar: BarIndex,
        offset: u64,
        len: usize,
        purpose: BarUse,
    ) -> Result<SimBar, Error> {
        let is_misplaced = self.1 == Flaw::MisplacedDoorbells && bar.0 == 2;
        let shift = if is_misplaced { 64 * PAGE as u64 } else { 0 };
        self.0.map_bar(bar, offset + shift, len, purpose)
    }

    fn allocate(&mut self, layout: Layout, kind: DmaKind) -> Result<DmaBlock, Error> {
        let block = self.0.allocate(layout, kind)?;
        let first_page = NonNull::slice_from_raw_parts(block.cpu(), PAGE);
        Ok(match self.1 {
            Flaw::ShortBlocks => DmaBlock::new(first_page, block.bus()),
            Flaw::MisalignedBlocks => DmaBlock::new(block.memory(), block.bus().offset(PAGE)),
            _ => block,
        })
    }

    unsafe fn free(&mut self, block: DmaBlock) {
        if !matches!(self.1, Flaw::ShortBlocks | Flaw::MisalignedBlocks) {
            // SAFETY: the caller's promise, for a block that is as the simulator gave it.
            unsafe { self.0.free(block) }
        }
    }
}

#[test]
fn each_flaw_fails_with_a_message_that_says_how() {
    for (flaw, words) in [
        (Flaw::StoppedClock, "its clock stands still"),
        (Flaw::FixedEntropy, "its entropy repeats"),
        (Flaw::ShortBlocks, "shorter than was asked"),
        (Flaw::MisalignedBlocks, "not aligned as was asked"),
        (Flaw::MisplacedDoorbells, "check BAR2's mapping"),
    ] {
        let sim = Simulation::new(1);
        let card = sim.add_card(CardType::ConnectX3);
        sim.connect(&card, sim.add_tap(LinkLayer::InfiniBand));
        let platform = Unfit(card.platform(), flaw);
        let (config, mut text) = (Config::minimal(), String::new());
        let mut print = |line: &Line<'_>| text += &format!("{line}\n");
        let (summary, _) = task::run(selftest::run(
            platform,
            &config,
            PortNumber::One,
            &mut print,
        ));
        sim.take_violations();
        let first_failure = text.lines().find(|line| line.starts_with("FAILED"));
        assert!(
            !summary.is_pass() && first_failure.is_some_and(|line| line.contains(words)),
            "{flaw:?}:\n{text}"
        );
    }
}
