//! The lines of a report, version 1, as `docs/report.md` defines them.

use std::str::SplitWhitespace;

use crate::{Opcode, Status};

const HEADING: [&str; 2] = ["bareverbs", "report"];
const VERSION: &str = "1";
/// An offset has three digits.
const DUMP_BYTES: usize = 0x1000;
const ROW_BYTES: usize = 16;

/// Why a text is not a report.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct ReportError {
    /// Counted from 1.
    pub line: usize,
    /// What is wrong with it.
    pub problem: String,
}

#[derive(Debug)]
pub(super) enum Entry {
    Port(u8),
    Config,
    Command {
        opcode: Opcode,
        op_modifier: u8,
        in_modifier: u32,
        in_param: u64,
    },
    Done {
        status: Status,
        result: u64,
    },
    Fault(String),
    Guess {
        name: String,
        value: String,
    },
    Lost,
    /// What no card is built from, and the area of its dump.
    Other(Option<&'static str>),
}

/// A line and the dump that follows it.
#[derive(Debug)]
pub(super) struct Record {
    pub(super) line: usize,
    pub(super) entry: Entry,
    /// The digits of each word in order, up to the last row.
    pub(super) dump: Vec<u8>,
}

impl Entry {
    fn takes(&self, area: &str) -> bool {
        match self {
            Self::Config => area == "pci",
            Self::Command { .. } => area == "in",
            Self::Done { .. } => area == "out",
            Self::Fault(_) => area == "err",
            Self::Other(own) => *own == Some(area),
            Self::Port(_) | Self::Guess { .. } | Self::Lost => false,
        }
    }
}

impl Record {
    /// The start of the dump as a `T`. Rows that were left out are zero.
    pub(super) fn read<T: zerocopy::FromBytes + zerocopy::IntoBytes>(&self) -> T {
        let mut value = T::new_zeroed();
        for (byte, dumped) in value.as_mut_bytes().iter_mut().zip(&self.dump) {
            *byte = *dumped;
        }
        value
    }

    fn add_row(&mut self, words: SplitWhitespace) -> Result<(), String> {
        let [offset, row @ ..] = &words.collect::<Vec<_>>()[..] else {
            return Err("a row has no offset".into());
        };
        let start = hex::<usize>(offset)?;
        if !start.is_multiple_of(ROW_BYTES) || !(self.dump.len()..DUMP_BYTES).contains(&start) {
            return Err(format!("a row cannot be at offset {offset} here"));
        }
        if row.len() != 4 || row.iter().any(|word| word.len() != 8) {
            return Err("a row has four words of eight digits".into());
        }
        self.dump.resize(start, 0);
        for &word in row {
            let word: u32 = if word == "xxxxxxxx" { 0 } else { hex(word)? };
            self.dump.extend(word.to_be_bytes());
        }
        Ok(())
    }
}

fn hex<T: TryFrom<u64>>(word: &str) -> Result<T, String> {
    let number = u64::from_str_radix(word, 16).ok();
    (number.and_then(|number| number.try_into().ok()))
        .ok_or_else(|| format!("{} is not a hexadecimal number that fits", quoted(word)))
}

/// A foreign file's first word may be megabytes of anything.
fn quoted(word: &str) -> String {
    format!("{:?}", word.chars().take(24).collect::<String>())
}

fn entry(kind: &str, words: SplitWhitespace) -> Result<Entry, String> {
    let find = |name: &str| (words.clone()).find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
    let field = |name: &str| find(name).ok_or_else(|| format!("`{kind}` has no `{name}=`"));
    let word = |index| (words.clone().nth(index)).ok_or_else(|| format!("`{kind}` lacks a word"));
    Ok(match kind {
        "port" => match word(0)? {
            "1" => Entry::Port(1),
            "2" => Entry::Port(2),
            other => return Err(format!("a card has no port {}", quoted(other))),
        },
        "config" => Entry::Config,
        "cmd" => Entry::Command {
            opcode: Opcode(hex(field("op")?)?),
            op_modifier: hex(field("mod")?)?,
            in_modifier: hex(field("in")?)?,
            in_param: find("param").map_or(Ok(0), hex)?,
        },
        "done" => Entry::Done {
            status: Status(hex(field("status")?)?),
            result: find("result").map_or(Ok(0), hex)?,
        },
        "fault" => Entry::Fault(word(1)?.into()),
        "guess" => Entry::Guess {
            name: word(0)?.into(),
            value: word(1)?.into(),
        },
        "lost" => Entry::Lost,
        "reset" => Entry::Other(None),
        "event" => Entry::Other(Some("eqe")),
        "completion" => Entry::Other(Some("cqe")),
        _ => return Err(format!("no line of a report starts with {}", quoted(kind))),
    })
}

fn check_heading(line: &str) -> Result<(), String> {
    match line.split_whitespace().collect::<Vec<_>>().split_last() {
        Some((&VERSION, heading)) if heading == HEADING => Ok(()),
        Some((version, heading)) if heading == HEADING => Err(format!(
            "this report is of version {}, and the simulator reads version {VERSION}",
            quoted(version)
        )),
        _ => Err(format!(
            "a report starts with `bareverbs report {VERSION}`, and this with {}",
            quoted(line)
        )),
    }
}

pub(super) fn parse(text: &str) -> Result<Vec<Record>, ReportError> {
    let at = |line| move |problem: String| ReportError { line, problem };
    let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim));
    let mut lines = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
    // A mail has a greeting before the report, and a signature after it.
    let is_heading = |(_, line): &(usize, &str)| line.split_whitespace().take(2).eq(HEADING);
    let first = lines.clone().next().unwrap_or((1, ""));
    let (number, heading) = lines.find(is_heading).unwrap_or(first);
    check_heading(heading).map_err(at(number))?;

    let mut records = Vec::<Record>::new();
    let mut before = 1;
    while let Some((number, line)) = lines.next() {
        let mut words = line.split_whitespace();
        let outcome = match words.next().unwrap_or_default() {
            "end" if words.next() == Some(&before.to_string()) => {
                return match lines.find(is_heading) {
                    None => Ok(records),
                    Some((number, _)) => Err(at(number)(
                        "this follows the report's `end`, and starts another".into(),
                    )),
                };
            }
            "end" => Err(format!(
                "this should read `end {before}`: lines were lost or added"
            )),
            area @ ("pci" | "in" | "out" | "eqe" | "cqe" | "err") => match records.last_mut() {
                // Its own line was among those lost.
                Some(Record {
                    entry: Entry::Lost, ..
                }) => Ok(()),
                Some(record) if record.entry.takes(area) => record.add_row(words),
                _ => Err(format!("this `{area}` row does not follow its own line")),
            },
            kind => entry(kind, words).map(|entry| {
                records.push(Record {
                    line: number,
                    entry,
                    dump: Vec::new(),
                })
            }),
        };
        let is_cut = lines.clone().next().is_none() && !line.starts_with("end");
        let hint = if is_cut {
            "; the report stops here, so it was cut"
        } else {
            ""
        };
        outcome.map_err(|problem| at(number)(problem + hint))?;
        before += 1;
    }
    Err(at(text.lines().count())(format!(
        "the report stops here with no `end`: it was cut, or its machine hung. \
         If it hung, add the line `end {before}`"
    )))
}
