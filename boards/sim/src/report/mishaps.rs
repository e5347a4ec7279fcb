//! What a report says went wrong.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use zerocopy::big_endian::U32;

use super::Exchange;
use super::records::{Entry, Record};
use crate::model::{Collapse, Mishap};
use crate::profile::{ERROR_WORDS, Profile};
use crate::{Model, Status};

pub(super) fn note(
    model: &mut Model,
    profile: &mut Profile,
    records: &[Record],
    exchanges: &[Exchange],
) {
    let before_commands = records
        .iter()
        .take_while(|record| !matches!(record.entry, Entry::Command { .. } | Entry::Lost));
    for record in before_commands {
        match fault(record) {
            Some("owned") => model.starts_owned = true,
            Some("flash-busy") => model.starts_with_flash_busy = true,
            Some("reset-failed") => model.unknowns.reset_time = Duration::from_secs(24 * 3600),
            _ => {}
        }
    }
    if let Some(record) = records
        .iter()
        .find(|it| collapse(it) == Some(Collapse::Crash))
    {
        profile.last_words = record.read::<[U32; ERROR_WORDS]>().map(U32::get);
    }

    let form = |exchange: &Exchange| (exchange.opcode, exchange.op_modifier);
    let succeeded = exchanges.iter().filter(|it| it.success().is_some());
    let possible: BTreeSet<_> = succeeded.map(form).collect();
    let mut counts = BTreeMap::new();
    for exchange in exchanges {
        let count = counts.entry(exchange.opcode).or_insert(0);
        *count += 1;
        let status = exchange.ending().map(|record| match record.entry {
            Entry::Done { status, .. } => status,
            _ => Status::OK,
        });
        let collapse = exchange.sequel.iter().find_map(collapse);
        if status == Some(Status::OK) && collapse.is_none() {
            continue;
        }
        let mishap = Mishap {
            opcode: exchange.opcode,
            op_modifier: exchange.op_modifier,
            nth: Some(*count),
            status,
            collapse,
        };
        model.mishaps.push(mishap);
        // What was refused whenever it was tried is taken to be something that the card never does.
        if status.is_some_and(|it| it != Status::OK) && !possible.contains(&form(exchange)) {
            model.mishaps.push(Mishap {
                nth: None,
                collapse: None,
                ..mishap
            });
        }
    }
}

fn fault(record: &Record) -> Option<&str> {
    match &record.entry {
        Entry::Fault(kind) => Some(kind),
        _ => None,
    }
}

fn collapse(record: &Record) -> Option<Collapse> {
    match fault(record)? {
        "vanished" => Some(Collapse::Vanish),
        "unexpected-reset" => Some(Collapse::Reset),
        // A timeout is often how a crash first shows.
        kind if kind == "crashed" || !record.dump.is_empty() => Some(Collapse::Crash),
        _ => None,
    }
}
