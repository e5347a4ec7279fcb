//! A card built from the report of a self-test.

mod describe;
mod mishaps;
mod records;

use std::str::FromStr;
use std::time::Duration;

pub use records::ReportError;
use records::{Entry, Record};

use crate::{LinkLayer, Model, Opcode, Status, Unknowns};

/// What `bareverbs selftest` recorded of a card, from which
/// [`Simulation::add_card_like`](crate::Simulation::add_card_like) builds another like it.
#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    model: Model,
    cables: [Option<LinkLayer>; 2],
    port: Option<u8>,
}

impl Report {
    /// A card with the reported identity, capabilities, ports and answers to the guesses. It
    /// refuses the same commands, and hangs, crashes or vanishes at the same one. Its GUIDs follow
    /// from `serial`, as in [`Model::new`].
    pub fn model(&self, serial: u16) -> Model {
        Model {
            node_guid: Model::new(self.model.card_type, serial).node_guid,
            ..self.model.clone()
        }
    }

    /// The port that was tested, if it is the report of a self-test.
    pub fn port(&self) -> Option<u8> {
        self.port
    }

    /// What the cable in port 1 or 2 carried, if the card sensed one or had a link.
    pub fn cable(&self, port: u8) -> Option<LinkLayer> {
        *self.cables.get(usize::from(port).checked_sub(1)?)?
    }
}

/// A command, and its `done` if the report has one.
struct Exchange<'a> {
    opcode: Opcode,
    op_modifier: u8,
    in_modifier: u32,
    in_param: u64,
    command: &'a Record,
    /// Up to the next command.
    sequel: &'a [Record],
}

impl<'a> Exchange<'a> {
    fn all(records: &'a [Record]) -> Vec<Self> {
        let is_command = |record: &Record| matches!(record.entry, Entry::Command { .. });
        let runs = records.chunk_by(|_, next| !is_command(next));
        runs.filter_map(|run| {
            let (command, sequel) = run.split_first()?;
            let Entry::Command {
                opcode,
                op_modifier,
                in_modifier,
                in_param,
            } = command.entry
            else {
                return None;
            };
            Some(Self {
                opcode,
                op_modifier,
                in_modifier,
                in_param,
                command,
                sequel,
            })
        })
        .collect()
    }

    /// Its `done`, or the `lost` that may have held it. `None` if the command never ended.
    fn ending(&self) -> Option<&'a Record> {
        let ends = |record: &&Record| matches!(record.entry, Entry::Done { .. } | Entry::Lost);
        self.sequel.iter().find(ends)
    }

    /// The immediate result and the output mailbox, if it succeeded.
    fn success(&self) -> Option<(u64, &'a Record)> {
        let record = self.ending()?;
        match record.entry {
            Entry::Done {
                status: Status::OK,
                result,
            } => Some((result, record)),
            _ => None,
        }
    }
}

impl FromStr for Report {
    type Err = ReportError;

    fn from_str(text: &str) -> Result<Self, ReportError> {
        let records = records::parse(text)?;
        let exchanges = Exchange::all(&records);
        let (card_type, mut profile) = describe::identity(&records)?;
        describe::firmware(&mut profile, &exchanges);
        let mut model = Model::new(card_type, 0);
        model.dual_port = profile.capabilities.ports.low() == 2;
        let cables = [1, 2].map(|port| describe::port(port, &mut model, &mut profile, &exchanges));
        for record in &records {
            if let Entry::Guess { name, value } = &record.entry {
                model.unknowns.answer(name, value).ok_or(ReportError {
                    line: record.line,
                    problem: format!("{value:?} is not a value of `{name}`"),
                })?;
            }
        }
        mishaps::note(&mut model, &mut profile, &records, &exchanges);
        model.reported = Some(Box::new(profile));
        let port = records.iter().find_map(|record| match record.entry {
            Entry::Port(port) => Some(port),
            _ => None,
        });
        Ok(Self {
            model,
            cables,
            port,
        })
    }
}

/// The value of a `guess` line.
trait Answer: Sized {
    fn parse(text: &str) -> Option<Self>;
}

impl Answer for bool {
    fn parse(text: &str) -> Option<Self> {
        text.parse().ok()
    }
}

impl Answer for Duration {
    fn parse(text: &str) -> Option<Self> {
        let microseconds: u32 = text.strip_suffix("us")?.parse().ok()?;
        Some(Self::from_micros(microseconds.into()))
    }
}

impl Unknowns {
    /// Passes over a name that it does not know, as the format asks.
    fn answer(&mut self, name: &str, value: &str) -> Option<()> {
        macro_rules! answers {
            ($($count:ident),*; $($other:ident),*) => {{
                // A new guess does not compile until it is listed.
                let Self { $($count,)* $($other,)* } = self;
                match name {
                    $(stringify!($count) => *$count = value.parse().ok()?,)*
                    $(stringify!($other) => *$other = Answer::parse(value)?,)*
                    _ => {}
                }
            }};
        }
        answers! {
            mailbox_alignment, empty_capability_queries;
            reset_frees_ownership, reset_clears_payload_size, reset_write_delay, reset_time,
            command_time, boot_time, link_training_time, ethernet_link_time, sensing_time,
            event_on_port_init, low_eqs_usable, groups_collide, repeated_port_state_fails,
            loopback_needs_link, idle_port_signals, doorbell_delay, stale_arming_takes_effect,
            empty_receive_segment_is_2_gib, long_datagram_fails_qp, checks_packet_source,
            retry_rewinds_psn, retry_rewinds_wqe_counter
        }
        Some(())
    }
}
