//! Enumeration against a model of a PCI tree that routes by its bridges' registers.

use core::cell::Cell;
use std::vec;
use std::vec::Vec;

use super::Enumeration;
use crate::PciAddress;
use crate::pci_config::ConfigAccess;

const MIB: u64 = 1 << 20;
const FOUR_GIB: u64 = 1 << 32;
const WIDE: u32 = 0b0100;
const WIDE_PREFETCHABLE: u32 = 0b1100;

/// A function; its place in its parent's list is its device number.
struct Model {
    words: [Cell<u32>; 16],
    writable: [u32; 16],
    bars: Vec<(usize, u64)>,
    children: Vec<Model>,
}

fn endpoint(bars: &[(u64, u32)]) -> Model {
    let mut model = Model {
        words: Default::default(),
        writable: [0; 16],
        bars: vec![],
        children: vec![],
    };
    model.words[0].set(0x1003_15b3);
    model.writable[1] = 0xffff;
    let mut word = 4;
    for &(size, flags) in bars {
        model.bars.push((word, size));
        model.words[word].set(flags);
        model.writable[word] = !(size - 1) as u32;
        if flags & WIDE != 0 {
            word += 1;
            model.writable[word] = (!(size - 1) >> 32) as u32;
        }
        word += 1;
    }
    model
}

fn card() -> Model {
    endpoint(&[(MIB, WIDE), (8 * MIB, WIDE_PREFETCHABLE)])
}

fn bridge(wide: bool, children: Vec<Model>) -> Model {
    let mut model = Model {
        children,
        ..endpoint(&[(4096, 0)])
    };
    model.words[3].set(1 << 16);
    model.writable[6] = 0x00ff_ffff;
    model.writable[8..10].fill(0xfff0_fff0);
    if wide {
        model.words[9].set(0x0001_0001);
        model.writable[10..12].fill(!0);
    }
    model
}

impl Model {
    fn word(&self, index: usize) -> u64 {
        self.words[index].get().into()
    }

    fn bar(&self, which: usize) -> core::ops::Range<u64> {
        let (word, size) = self.bars[which];
        let high = if self.word(word) & u64::from(WIDE) != 0 {
            self.word(word + 1)
        } else {
            0
        };
        let base = high << 32 | self.word(word) & !0xf;
        base..base + size
    }

    fn forwards(&self, address: u64) -> bool {
        [
            (self.word(8), 0, 0),
            (self.word(9), self.word(10), self.word(11)),
        ]
        .iter()
        .any(|&(low, base, limit)| {
            (base << 32 | (low & 0xfff0) << 16..=limit << 32 | low | 0xf_ffff).contains(&address)
        })
    }

    /// Every function at or below this one that would answer a memory access.
    fn claimants(&self, address: u64) -> Vec<*const Model> {
        if self.word(1) & 2 == 0 {
            return vec![];
        }
        let own = (0..self.bars.len()).filter(|&bar| self.bar(bar).contains(&address));
        let below = self.children.iter().filter(|_| self.forwards(address));
        own.map(|_| &raw const *self)
            .chain(below.flat_map(|child| child.claimants(address)))
            .collect()
    }
}

struct Tree(Vec<Model>);

fn route(functions: &[Model], bus: u8, address: PciAddress) -> Option<&Model> {
    if address.bus() == bus {
        return functions.get(usize::from(address.device()));
    }
    let buses = |bridge: &Model| bridge.words[6].get().to_le_bytes();
    let mut bridges = functions.iter().filter(|model| {
        model.word(3) != 0 && (buses(model)[1]..=buses(model)[2]).contains(&address.bus())
    });
    let bridge = bridges.next()?;
    assert!(
        bridges.next().is_none(),
        "two bridges claim bus {}",
        address.bus()
    );
    route(&bridge.children, buses(bridge)[1], address)
}

impl ConfigAccess for Tree {
    fn read(&self, address: PciAddress, offset: u16) -> u32 {
        route(&self.0, 0, address).map_or(!0, |model| model.words[usize::from(offset / 4)].get())
    }

    unsafe fn write(&self, address: PciAddress, offset: u16, value: u32) {
        let (model, word) = (route(&self.0, 0, address).unwrap(), usize::from(offset / 4));
        let is_bar = model.bars.iter().any(|&(bar, _)| bar == word);
        assert!(
            !is_bar || model.word(1) & 2 == 0,
            "a BAR changed while decoding"
        );
        model.words[word].update(|old| old & !model.writable[word] | value & model.writable[word]);
    }
}

impl Tree {
    fn enumerate(functions: Vec<Model>, buses: u16, high: u64) -> Self {
        let tree = Self(functions);
        Enumeration {
            buses: 0..buses,
            low: 256 * MIB..512 * MIB,
            high: FOUR_GIB..FOUR_GIB + high,
        }
        .run(&tree);
        tree
    }

    /// Whether `model`, and nothing else, answers at both ends of each of its BARs.
    fn reaches(&self, model: &Model) -> bool {
        let ends =
            (0..model.bars.len()).flat_map(|bar| [model.bar(bar).start, model.bar(bar).end - 1]);
        ends.into_iter().all(|address| {
            self.0
                .iter()
                .flat_map(|root| root.claimants(address))
                .eq([&raw const *model])
        })
    }

    fn reaches_all(&self, functions: &[Model]) -> bool {
        functions
            .iter()
            .all(|model| self.reaches(model) && self.reaches_all(&model.children))
    }
}

fn nested() -> Vec<Model> {
    let switch = bridge(
        true,
        vec![
            bridge(true, vec![card()]),
            bridge(true, vec![]),
            bridge(true, vec![card()]),
        ],
    );
    vec![
        endpoint(&[(256, 0), (16384, WIDE)]),
        switch,
        card(),
        bridge(false, vec![card()]),
    ]
}

#[test]
fn every_bar_behind_nested_bridges_answers_alone() {
    for high in [0, 16 * MIB, FOUR_GIB] {
        let tree = Tree::enumerate(nested(), 256, high);
        assert!(tree.reaches_all(&tree.0));
    }
}

#[test]
fn prefetchable_bars_go_above_4_gib_only_where_every_bridge_can_forward_there() {
    let tree = Tree::enumerate(nested(), 256, FOUR_GIB);
    assert!(tree.0[1].children[0].children[0].bar(1).start >= FOUR_GIB);
    assert!(tree.0[1].children[0].children[0].bar(0).end <= FOUR_GIB);
    assert!(tree.0[3].children[0].bar(1).end <= FOUR_GIB);
}

#[test]
fn a_device_that_does_not_fit_costs_the_others_nothing() {
    let greedy = endpoint(&[(256 * MIB, 0), (8 << 30, WIDE_PREFETCHABLE)]);
    let tree = Tree::enumerate(vec![greedy, card()], 256, FOUR_GIB);
    assert_eq!((tree.0[0].bar(0).start, tree.0[0].word(1)), (0, 0));
    assert!(tree.reaches(&tree.0[1]));
}

#[test]
fn bus_numbers_from_an_earlier_boot_stage_are_replaced() {
    let functions = nested();
    functions[3].words[6].set(0x0001_0100);
    functions[2].words[1].set(6);
    let tree = Tree::enumerate(functions, 256, 0);
    assert!(tree.reaches_all(&tree.0));
}

#[test]
fn bridges_beyond_the_last_bus_number_stay_closed() {
    let tree = Tree::enumerate(
        vec![bridge(true, vec![card()]), bridge(true, vec![card()])],
        2,
        0,
    );
    assert!(tree.reaches(&tree.0[0].children[0]));
    assert_eq!((tree.0[1].word(6), tree.0[1].word(1)), (0, 0));
}
