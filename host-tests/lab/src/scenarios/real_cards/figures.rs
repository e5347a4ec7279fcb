//! What Linux prints of a simulated card with `debug_level=1`, beside what it printed of a real one.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};

use crate::Card;

/// The page that users read is also the table that is enforced.
const PAGE: &str = include_str!("../../../../../docs/real-cards.md");
/// A figure that the published log does not give.
const UNKNOWN: &str = "-";

/// Each row's first cell, and its cell for `card`, in the table whose first column is `title`. An
/// empty cell is the same as the one to its left. `None` if the table has no such card.
fn column<'a>(page: &'a str, title: &str, card: Card) -> Option<Vec<(&'a str, &'a str)>> {
    let cells = |line: &'a str| {
        line.split('|')
            .skip(1)
            .map(|it| it.trim().trim_matches('`'))
    };
    let mut rows = page
        .lines()
        .skip_while(|it| cells(it).next() != Some(title));
    let index = cells(rows.next()?).position(|name| name == card.to_string())?;
    let rows = rows.skip(1).take_while(|line| line.starts_with('|'));
    rows.map(|line| {
        let filled = cells(line).take(index + 1).filter(|it| !it.is_empty());
        Some((cells(line).next()?, filled.skip(1).last()?))
    })
    .collect()
}

/// Whether a log of `card` has been published.
pub(super) fn are_published(card: Card) -> bool {
    column(PAGE, "Linux prints", card).is_some()
}

/// Returns how many lines and flags agreed.
pub(super) fn check(card: Card, log: &str) -> Result<usize> {
    compare(PAGE, card, log).with_context(|| format!("{card} is not as docs/real-cards.md has it"))
}

fn compare(page: &str, card: Card, log: &str) -> Result<usize> {
    let table = |title| column(page, title, card).with_context(|| format!("no table `{title}`"));
    let messages = log.lines().filter_map(|line| line.split_once(".0: "));
    let messages: Vec<_> = messages.map(|(_, text)| text.trim_end()).collect();
    let mut agreed = 0;
    for (pattern, figures) in table("Linux prints")? {
        if figures != UNKNOWN {
            let fill = |line: String, figure| line.replacen('#', figure, 1);
            let line = figures.split(", ").fold(pattern.to_owned(), fill);
            let start = pattern.split('#').next().unwrap_or(pattern);
            let printed: Vec<_> = messages.iter().filter(|it| it.starts_with(start)).collect();
            ensure!(
                printed.contains(&&&*line),
                "expected {line:?}, found {printed:?}"
            );
            agreed += 1;
        }
    }

    let flags = messages
        .iter()
        .skip_while(|it| **it != "DEV_CAP flags:")
        .skip(1);
    let mut printed: BTreeSet<_> = flags.map_while(|it| it.strip_prefix("    ")).collect();
    for (names, published) in table("Flags")? {
        for name in names.split("; ") {
            let present = printed.remove(name);
            let shown = if present { "yes" } else { "no" };
            ensure!(
                [shown, UNKNOWN].contains(&published),
                "`{name}` is {shown}, but {published} in the log"
            );
            agreed += usize::from(published == shown);
        }
    }
    ensure!(printed.is_empty(), "no row has the flags {printed:?}");
    Ok(agreed)
}

#[cfg(test)]
mod tests {
    use super::{Card, compare};

    const PAGE: &str = "| Linux prints | `cx3` | `cx2` |\n|---|---|---|\n\
        | `Max PDs: #, UARs: #` | 8, 2 | |\n| `Max counters: #` | 1 | - |\n\n\
        | Flags | `cx3` | `cx2` |\n|---|---|---|\n| RC; UC | yes | |\n| MW | yes | no |\n";

    #[test]
    fn a_wrong_figure_or_flag_is_found() {
        let agreed = |lines: &str| {
            let log: String = lines.split('/').map(|it| format!("00.0: {it}\n")).collect();
            compare(PAGE, Card::Cx2, &log).ok()
        };
        let right = "Max PDs: 8, UARs: 2/DEV_CAP flags:/    RC/    UC";
        assert_eq!(agreed(right), Some(4));
        for (old, new) in [
            ("2", "28"),
            ("/    UC", ""),
            ("UC", "UC/    MW"),
            ("UC", "UC/    X"),
        ] {
            assert_eq!(agreed(&right.replace(old, new)), None, "{new}");
        }
    }
}
