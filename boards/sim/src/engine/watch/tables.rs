//! Stores straight into the MTT and the MPT, of which the card caches what it owns.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Store, WORD, Watch, Watched};
use crate::Rule;
use crate::chip::Chip;
use crate::chip::icm::Table;
use crate::engine::Engine;
use crate::engine::keys::{MPT_BYTES, is_revived};

/// The MTT entries that keys and queues use.
#[derive(Default)]
pub(super) struct Translations {
    /// The end of each run, by its start.
    ends: BTreeMap<(u64, Watched), u64>,
    starts: BTreeMap<Watched, Vec<u64>>,
}

impl Translations {
    pub(super) fn add(&mut self, user: Watched, entries: Range<u64>) {
        self.starts.entry(user).or_default().push(entries.start);
        let end = self.ends.entry((entries.start, user)).or_default();
        *end = entries.end.max(*end);
    }

    pub(super) fn remove(&mut self, user: Watched) {
        for start in self.starts.remove(&user).unwrap_or_default() {
            self.ends.remove(&(start, user));
        }
    }

    /// Asks only the nearest run, so one with another nested in it is watched up to there.
    fn user_of(&self, entry: u64) -> Option<Watched> {
        let (&(_, user), &end) = self.ends.range(..(entry + 1, Watched::Qp(0))).next_back()?;
        (entry < end).then_some(user)
    }
}

impl Watch {
    /// Watches the MTT entries of a region that the running command hands over.
    pub(in crate::engine) fn add_region(
        &mut self,
        chip: &mut Chip,
        slot: u32,
        entries: Range<u64>,
    ) {
        if !self.enabled {
            return;
        }
        let late = (chip.stores.behind_command())
            .flat_map(|store| chip.icm_entries_at(Table::Mtt, store))
            .any(|(entry, _)| entries.contains(&entry));
        if late {
            chip.read_too_early(&format_args!("the MTT entries of MPT entry {slot:#x}"));
        }
        self.translations.add(Watched::Mpt(slot), entries);
    }
}

impl Engine {
    pub(super) fn check_table_store(&mut self, chip: &mut Chip, store: Store) {
        for (entry, address) in chip.icm_entries_at(Table::Mtt, &store.addresses()) {
            if let Some(user) = self.watch.translations.user_of(entry)
                && store
                    .effect::<8>(chip, address)
                    .is_some_and(|(before, after)| before != after)
            {
                let message = format_args!(
                    "MTT entry {entry:#x} changed after {user:x?} was handed over with it"
                );
                chip.violate(Rule::OwnedEntryChanged, message);
            }
        }
        for (slot, address) in chip.icm_entries_at(Table::Mpt, &store.addresses()) {
            if let Some((rule, what)) = self.mpt_store_fault(chip, slot as u32, address, store) {
                chip.violate(rule, format_args!("MPT entry {slot:#x} {what}"));
            }
        }
    }

    fn mpt_store_fault(
        &self,
        chip: &mut Chip,
        slot: u32,
        address: u64,
        store: Store,
    ) -> Option<(Rule, &'static str)> {
        let (before, after) = store
            .effect(chip, address)
            .filter(|(before, after)| before != after)?;
        if self.keys.owns(slot) {
            return Some((Rule::OwnedEntryChanged, "changed while the card owns it"));
        }
        if !self.keys.was_returned(slot) || !is_revived(after) {
            return None;
        }
        if is_revived(before) {
            return Some((Rule::StoreOrder, "changed after its status made it valid"));
        }
        let torn = !store.atomic && before[WORD..] != after[WORD..];
        (torn
            || chip
                .stores
                .is_unordered(&(address..address + MPT_BYTES as u64)))
        .then_some((
            Rule::MissingBarrier,
            "is made valid with no barrier after the stores to its other fields",
        ))
    }
}
