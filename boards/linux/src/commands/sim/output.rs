//! What `bareverbs sim` writes: violations, the command trace, counters and the report.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bareverbs_sim::server::Notice;
use bareverbs_sim::{CableId, Direction, Fabric, TracedCommand, Violation};
use serde_json::{Map, Value, json};

pub(super) struct Record {
    trace: Option<File>,
    report: Option<File>,
    violations: Vec<(usize, Violation)>,
}

/// Opens the files as they are, so that one bad path empties none of the others. They must stay
/// open, or a FIFO's reader would see its end.
pub(super) fn check(paths: [&Option<PathBuf>; 3]) -> Result<Vec<File>> {
    let open = |path: &PathBuf| {
        let file = File::options().append(true).create(true).open(path);
        file.with_context(|| format!("cannot create {}", path.display()))
    };
    paths.into_iter().flatten().map(open).collect()
}

impl Record {
    /// Opens the files now, so that a bad path does not cost a whole run.
    pub(super) fn create(trace: Option<&Path>, report: Option<&Path>) -> Result<Self> {
        let create = |path: &Path| {
            File::create(path).with_context(|| format!("cannot create {}", path.display()))
        };
        Ok(Self {
            trace: trace.map(create).transpose()?,
            report: report.map(create).transpose()?,
            violations: Vec::new(),
        })
    }

    pub(super) fn note(&mut self, notice: Notice) -> Result<()> {
        match (notice, &mut self.trace) {
            (Notice::Violation { card, violation }, _) => {
                eprintln!("violation on card {card}: {violation}");
                self.violations.push((card, violation));
            }
            (Notice::Command { card, command }, Some(trace)) => {
                write_line(trace, &describe(card, &command))
                    .context("cannot write the command trace")?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Writes the report, and fails with the list of violations if there were any.
    pub(super) fn finish(self, counters: Value) -> Result<()> {
        if let Some(mut file) = self.report {
            let violations = self.violations.iter().map(|(card, violation)| {
                json!({
                    "card": card,
                    "rule": format!("{:?}", violation.rule),
                    "message": violation.message,
                    "seconds": violation.at.as_secs_f64(),
                })
            });
            let report =
                json!({ "counters": counters, "violations": violations.collect::<Value>() });
            write_line(&mut file, &report).context("cannot write the report")?;
        }
        let list: String = self
            .violations
            .iter()
            .map(|(card, violation)| format!("\n  card {card}: {violation}"))
            .collect();
        ensure!(list.is_empty(), "the cards recorded violations:{list}");
        Ok(())
    }
}

/// One write, so that a reader never sees half a line.
fn write_line(output: &mut impl Write, value: &Value) -> io::Result<()> {
    output.write_all(format!("{value}\n").as_bytes())
}

pub(super) fn answer(value: &Value) -> Result<()> {
    write_line(&mut io::stdout(), value).context("cannot answer on standard output")
}

fn describe(card: usize, command: &TracedCommand) -> Value {
    let hex = |bytes: &[u8]| {
        bytes
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect::<String>()
    };
    json!({
        "card": card,
        "seconds": command.at.as_secs_f64(),
        "name": command.opcode.to_string(),
        "opcode": command.opcode.0,
        "modifier": command.op_modifier,
        "input_modifier": command.in_modifier,
        "input": command.in_param,
        "mailbox": hex(&command.input),
        "output_mailbox": hex(&command.output),
        "result": command.result,
        "status": command.status.0,
    })
}

/// A flat object with keys such as `card0.doorbells` and `cable0.forward.frames`, and the clock of
/// the capture as `microseconds`.
pub(super) fn counters(fabric: &mut Fabric, cables: &[CableId]) -> Value {
    let mut all = Map::new();
    all.insert(
        "microseconds".into(),
        (fabric.now().as_micros() as u64).into(),
    );
    for (index, card) in fabric.cards_mut().enumerate() {
        for (name, count) in card.counters().named() {
            all.insert(format!("card{index}.{name}"), count.into());
        }
        for (opcode, &count) in &card.counters().commands_by_opcode {
            all.insert(format!("card{index}.commands.{opcode}"), count.into());
        }
    }
    for (index, &cable) in cables.iter().enumerate() {
        for (way, direction) in [
            ("forward", Direction::Forward),
            ("backward", Direction::Backward),
        ] {
            let traffic = fabric.traffic(cable, direction);
            for (name, count) in [
                ("frames", traffic.frames),
                ("bytes", traffic.bytes),
                ("lost", traffic.lost),
            ] {
                all.insert(format!("cable{index}.{way}.{name}"), count.into());
            }
        }
    }
    all.into()
}
