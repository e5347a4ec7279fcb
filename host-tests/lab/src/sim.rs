//! `bareverbs sim`: the simulated cards and the cable between them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use serde_json::Value;

use crate::lab::Watched;
use crate::process::{Process, read_log};
use crate::{Capture, Lab};

const ANSWER_LIMIT: Duration = Duration::from_secs(60);

/// A type of card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Card {
    /// ConnectX-2.
    Cx2,
    /// ConnectX-3.
    Cx3,
    /// ConnectX-3 Pro.
    Cx3pro,
    /// ConnectX-2 with firmware 2.6.900.
    #[value(name = "cx2-2.6")]
    Cx2Firmware2_6,
    /// ConnectX-2 with firmware 2.8.000.
    #[value(name = "cx2-2.8")]
    Cx2Firmware2_8,
    /// ConnectX-3 with firmware 2.11.500.
    #[value(name = "cx3-2.11")]
    Cx3Firmware2_11,
}

impl Card {
    /// One of each generation.
    pub const ALL: [Self; 3] = [Self::Cx2, Self::Cx3, Self::Cx3pro];

    /// Every firmware, oldest first.
    pub const PROFILES: [Self; 6] = [
        Self::Cx2Firmware2_6,
        Self::Cx2Firmware2_8,
        Self::Cx2,
        Self::Cx3Firmware2_11,
        Self::Cx3,
        Self::Cx3pro,
    ];

    /// The types with these names, or `otherwise` if there is no name.
    pub fn named(names: &[String], otherwise: &[Self]) -> Result<Vec<Self>> {
        if names.is_empty() {
            return Ok(otherwise.into());
        }
        let all = Self::PROFILES.map(|it| it.to_string());
        let parse = |name: &String| {
            Self::from_str(name, false)
                .map_err(|_| anyhow!("`{name}` is none of the cards {all:?}"))
        };
        names.iter().map(parse).collect()
    }
}

impl fmt::Display for Card {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// One card of a [`Sim`], to plug into a guest or machine.
#[derive(Clone, Debug)]
pub struct Slot {
    pub(crate) socket: String,
    pub(crate) properties: Vec<(&'static str, Value)>,
}

impl Slot {
    /// Sets a property of QEMU's device, such as `bus` and `addr` for a card behind a bridge.
    #[must_use]
    pub fn with(mut self, property: &'static str, value: impl Into<Value>) -> Self {
        self.properties.push((property, value.into()));
        self
    }
}

/// Options for a [`Sim`].
#[must_use]
pub struct SimBuilder {
    lab: Lab,
    /// One for all, or one for each.
    types: Vec<Card>,
    cards: usize,
    capture: bool,
    fail_fast: bool,
    quick_links: bool,
    options: Vec<String>,
}

/// A running simulator.
pub struct Sim {
    lab: Lab,
    server: Rc<Server>,
}

struct Server {
    process: Process,
    fail_fast: bool,
    /// How the line of each violation that is to come starts, and its rule.
    expected: RefCell<Vec<[String; 2]>>,
}

/// The simulator's counters at one moment.
#[derive(Clone, Debug)]
pub struct Counters(BTreeMap<String, u64>);

impl Lab {
    /// Two cabled cards of one type.
    pub fn sim(&self, card: Card) -> SimBuilder {
        self.sim_of(&[card]).cards(2)
    }

    /// One card of each of these types.
    pub fn sim_of(&self, types: &[Card]) -> SimBuilder {
        SimBuilder {
            lab: self.clone(),
            types: types.into(),
            cards: types.len(),
            capture: true,
            fail_fast: true,
            quick_links: true,
            options: Vec::new(),
        }
    }
}

impl SimBuilder {
    /// Serves this many cards.
    pub fn cards(mut self, cards: usize) -> Self {
        self.cards = cards;
        self
    }

    /// Writes no pcap, for a scenario that moves a lot of data.
    pub fn without_capture(mut self) -> Self {
        self.capture = false;
        self
    }

    /// Lets a long suite run on after a violation, which then fails the scenario at its end.
    pub fn violations_at_end(mut self) -> Self {
        self.fail_fast = false;
        self
    }

    /// Lets InfiniBand links take their seconds to train, which the lab otherwise spares itself.
    /// Linux needs them if it loads its driver while a subnet manager runs.
    pub fn with_real_link_time(mut self) -> Self {
        self.quick_links = false;
        self
    }

    /// Adds options of `bareverbs sim`.
    pub fn args(mut self, options: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.options.extend(options.into_iter().map(Into::into));
        self
    }

    /// Builds `bareverbs`, starts it, and waits for its sockets.
    pub fn start(self) -> Result<Sim> {
        let lab = self.lab;
        let mut command = Command::new(lab.install_bareverbs()?);
        let name = lab.unique_name("sim");
        command.args(["sim", "--control"]);
        command.args(self.types.iter().map(|card| format!("--card={card}")));
        command.args(["--trace-commands", &format!("{name}.commands")]);
        if self.capture {
            command.args(["--pcap", &format!("{name}.pcap")]);
        }
        if self.quick_links {
            command.arg("--link-time=2ms");
        }
        let sockets: Vec<_> = (0..self.cards).map(|card| socket(&name, card)).collect();
        for socket in &sockets {
            command.args(["--socket", socket]);
        }
        command.args(self.options);
        let server = Rc::new(Server {
            process: Process::start(&name, &mut command, lab.dir())?,
            fail_fast: self.fail_fast,
            expected: RefCell::default(),
        });
        lab.watch(server.clone());
        lab.wait_until("the simulator's sockets", ANSWER_LIMIT, || {
            server.process.ensure_running()?;
            let listening = sockets.iter().all(|it| lab.dir().join(it).exists());
            Ok(listening.then_some(()))
        })?;
        Ok(Sim { lab, server })
    }
}

fn socket(sim: &str, card: usize) -> String {
    format!("{sim}.card{card}.sock")
}

impl Sim {
    /// Card number `index`, from 0.
    pub fn card(&self, index: usize) -> Slot {
        Slot {
            socket: socket(&self.server.process.name, index),
            properties: Vec::new(),
        }
    }

    /// A program is about to break `rule` once on purpose, on card `index`. The scenario fails
    /// unless the simulator reports that.
    pub fn expect_violation(&self, index: usize, rule: &str) {
        let parts = [format!("violation on card {index}:"), format!("] {rule}:")];
        self.server.expected.borrow_mut().push(parts);
    }

    /// The whole capture.
    pub fn capture(&self) -> Capture {
        Capture {
            file: self.server.process.stderr.with_extension("pcap"),
            period: None,
        }
    }

    /// Runs `work`, and returns that stretch of the capture.
    pub fn record(&self, work: impl FnOnce() -> Result<()>) -> Result<Capture> {
        let now = || {
            self.counters()?
                .named("microseconds")
                .map(Duration::from_micros)
        };
        let start = now()?;
        work()?;
        Ok(Capture {
            period: Some(start..now()?),
            ..self.capture()
        })
    }

    /// The firmware commands that card `index` has run so far, a JSON object a line.
    pub fn commands_of(&self, index: usize) -> Result<String> {
        // The trace is written late, but before the answer to any later request.
        self.counters()?;
        let trace = read_log(&self.server.process.stderr.with_extension("commands"));
        let card = format!(r#""card":{index},"#);
        let lines = trace.split_inclusive('\n');
        Ok(lines
            .filter(|it| it.ends_with('\n') && it.contains(&card))
            .collect())
    }

    /// Sends one request of `bareverbs sim --control`, and returns the answer.
    pub fn control(&self, request: &str) -> Result<String> {
        let process = &self.server.process;
        let answered = read_log(&process.stdout()).len();
        process.send_line(request)?;
        let what = format!("the simulator to answer `{request}`");
        self.lab.wait_until(what, ANSWER_LIMIT, || {
            let answers = read_log(&process.stdout());
            Ok(answers[answered..].strip_suffix('\n').map(str::to_owned))
        })
    }

    /// The counters now.
    pub fn counters(&self) -> Result<Counters> {
        let answer = self.control("counters")?;
        let counters = serde_json::from_str(&answer);
        Ok(Counters(counters.with_context(|| {
            format!("the simulator's counters are unreadable: {answer}")
        })?))
    }

    /// Runs `work`, and fails unless cards 0 and 1 put at least `bytes` of payload on the cable
    /// meanwhile, and both sent packets.
    pub fn expect_payload<T>(
        &self,
        bytes: [u64; 2],
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let before = self.counters()?;
        let value = work()?;
        let during = self.counters()?.since(&before);
        for (card, least) in bytes.into_iter().enumerate() {
            let packets = during.get(card, "packets_sent")?;
            let sent = during.get(card, "payload_bytes_sent")?;
            ensure!(
                packets > 0 && sent >= least,
                "card {card} put {sent} bytes in {packets} packets on the cable; expected {least} bytes"
            );
        }
        Ok(value)
    }
}

impl Counters {
    /// One counter of one card. A name that the simulator does not know is an error.
    pub fn get(&self, card: usize, name: &str) -> Result<u64> {
        self.named(&format!("card{card}.{name}"))
    }

    fn named(&self, key: &str) -> Result<u64> {
        let value = self.0.get(key).copied();
        value.with_context(|| format!("the simulator has no counter {key}"))
    }

    /// The frames that the cables have lost.
    pub fn lost(&self) -> u64 {
        let lost = self.0.iter().filter(|(key, _)| key.ends_with(".lost"));
        lost.map(|(_, count)| count).sum()
    }

    /// How far each counter has risen since `earlier`.
    pub fn since(mut self, earlier: &Self) -> Self {
        for (key, value) in &mut self.0 {
            *value = value.saturating_sub(earlier.0.get(key).copied().unwrap_or(0));
        }
        self
    }
}

impl Server {
    /// The first violation in `log` that was not expected, and the expected ones that it lacks.
    fn compare<'l>(&self, log: &'l str) -> (Option<&'l str>, Vec<[String; 2]>) {
        let mut missing = self.expected.borrow().clone();
        let mut lines = log
            .split_inclusive('\n')
            .filter_map(|line| line.strip_suffix('\n'));
        let unexpected = lines.find(|line| {
            let is_it = |parts: &[String; 2]| parts.iter().all(|part| line.contains(part));
            let place = missing.iter().position(is_it);
            line.starts_with("violation") && place.map(|it| missing.remove(it)).is_none()
        });
        (unexpected, missing)
    }
}

impl Watched for Server {
    fn check(&self) -> Result<()> {
        let status = self.process.status()?;
        let log = read_log(&self.process.stderr);
        let (unexpected, _) = self.compare(&log);
        if let Some(violation) = unexpected.filter(|_| self.fail_fast) {
            bail!("the simulator reports a {violation}");
        }
        match status {
            Some(_) if unexpected.is_none() && log.contains("the cards recorded violations") => {
                Ok(())
            }
            Some(status) if !status.success() => Err(self.process.ended(status)),
            _ => Ok(()),
        }
    }

    fn stop(&self, lab: &Lab) -> Result<()> {
        self.process.close_stdin();
        lab.wait_until("the simulator to end", ANSWER_LIMIT, || {
            self.process.status()
        })?;
        self.check()?;
        let (_, missing) = self.compare(&read_log(&self.process.stderr));
        ensure!(
            missing.is_empty(),
            "the simulator has not reported {missing:?}"
        );
        Ok(())
    }
}
