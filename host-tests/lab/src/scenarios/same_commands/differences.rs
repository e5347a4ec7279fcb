//! Compares two drivers' commands, and checks the result against the documented list.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::{Context, Result, ensure};

use super::command::Command;

/// Each job's name and commands.
pub(super) type Jobs = Vec<(String, Vec<Command>)>;

/// The columns of the documented table: job, command, field, our value and Linux's.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Difference([String; 5]);

/// In place of a field, for a command that only one driver sends.
const WHOLE_COMMAND: &str = "sent";

impl fmt::Display for Difference {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "| {} |", self.0.join(" | "))
    }
}

pub(super) fn between(ours: &Jobs, linux: &Jobs) -> Result<BTreeSet<Difference>> {
    let names = |jobs: &Jobs| jobs.iter().map(|it| it.0.clone()).collect::<Vec<_>>();
    let (our_names, linux_names) = (names(ours), names(linux));
    ensure!(
        our_names == linux_names,
        "we did {our_names:?}, but Linux did {linux_names:?}"
    );
    let mut found = BTreeSet::new();
    for ((job, ours), (_, linux)) in ours.iter().zip(linux) {
        for kind in ours.iter().chain(linux).map(|command| &command.kind) {
            let of_kind =
                |all: &[Command]| all.iter().filter(|it| it.kind == *kind).cloned().collect();
            for [field, ours, linux] in compare(of_kind(ours), of_kind(linux)) {
                found.insert(Difference([job.clone(), kind.clone(), field, ours, linux]));
            }
        }
    }
    Ok(found)
}

/// Sets each of our commands beside the most similar of Linux's.
fn compare(ours: Vec<Command>, linux: Vec<Command>) -> Vec<[String; 3]> {
    match (ours.is_empty(), linux.is_empty()) {
        (true, _) => vec![[WHOLE_COMMAND, "no", "yes"].map(String::from)],
        (_, true) => vec![[WHOLE_COMMAND, "yes", "no"].map(String::from)],
        _ => {
            let nearest = |ours| linux.iter().map(|it| fields(ours, it)).min_by_key(Vec::len);
            ours.iter().filter_map(nearest).flatten().collect()
        }
    }
}

fn fields(ours: &Command, linux: &Command) -> Vec<[String; 3]> {
    let names: BTreeSet<_> = ours.values.keys().chain(linux.values.keys()).collect();
    let value = |command: &Command, name| command.values.get(name).cloned().unwrap_or("0".into());
    let rows = names
        .into_iter()
        .map(|it| [it.clone(), value(ours, it), value(linux, it)]);
    rows.filter(|[_, ours, linux]| ours != linux).collect()
}

/// The rows of the documented tables.
pub(super) struct Listing(Vec<Row>);

struct Row {
    /// For each column of a [`Difference`], alternatives divided by commas, or `any`.
    patterns: [String; 5],
    seen: bool,
}

impl Listing {
    pub(super) fn parse(page: &str) -> Result<Self> {
        let is_row = |line: &&str| line.starts_with("| ") && !line.starts_with("| Job ");
        let parse_row = |line: &str| {
            let cells: Vec<_> = line.trim_matches('|').split('|').map(str::trim).collect();
            let (patterns, explanation) = cells.split_first_chunk::<5>()?;
            let explained = explanation.len() == 2 && !explanation.contains(&"");
            explained.then(|| Row {
                patterns: patterns.map(String::from),
                seen: false,
            })
        };
        let rows = page.lines().filter(is_row).map(|line| {
            parse_row(line).with_context(|| format!("a row needs a reason and a precedent: {line}"))
        });
        Ok(Self(rows.collect::<Result<_>>()?))
    }

    pub(super) fn explains(&mut self, difference: &Difference) -> bool {
        let matches = |(pattern, value): (&String, &String)| {
            pattern == "any" || pattern.split(", ").any(|it| it == value)
        };
        let mut rows = self.0.iter_mut();
        let row = rows.find(|row| row.patterns.iter().zip(&difference.0).all(matches));
        row.map(|row| row.seen = true).is_some()
    }

    /// A row that explains nothing would hide a later change.
    pub(super) fn ensure_all_seen(self) -> Result<()> {
        let stale = self.0.into_iter().filter(|row| !row.seen);
        let stale: Vec<_> = stale
            .map(|row| Difference(row.patterns).to_string())
            .collect();
        ensure!(
            stale.is_empty(),
            "docs/same-commands.md lists what no longer differs:\n{}",
            stale.join("\n")
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::{Command, Jobs, Listing, between};

    fn job(mtu: &str) -> Jobs {
        let values = [("mtu".to_owned(), mtu.to_owned())].into();
        vec![(
            "rc".into(),
            vec![Command {
                kind: "INIT2RTR_QP".into(),
                values,
            }],
        )]
    }

    #[test]
    fn a_row_explains_only_the_values_it_names() {
        let mut listing =
            Listing::parse("| rc, uc | any | mtu | 0x3 | 0x4 | why | iPXE |").unwrap();
        for (ours, explained) in [("0x3", true), ("0x5", false)] {
            let found = between(&job(ours), &job("0x4")).unwrap();
            assert_eq!(listing.explains(found.first().unwrap()), explained);
        }
    }

    #[test]
    fn a_row_that_explained_nothing_is_an_error() {
        let listing = Listing::parse("| rc | any | mtu | 0x3 | 0x4 | why | iPXE |").unwrap();
        assert!(listing.ensure_all_seen().is_err());
    }

    #[test]
    fn a_row_without_a_precedent_is_refused() {
        assert!(Listing::parse("| rc | any | mtu | 0x3 | 0x4 | why | |").is_err());
    }
}
