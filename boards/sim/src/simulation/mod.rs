//! Simulated cards inside the test's own process, on virtual time or on the wall clock.

mod access;
mod cable;
mod cache;
mod clock;
mod host;
mod interrupts;
mod machine;
mod memory;
mod pages;
mod platform;
mod real_time;
mod turns;
mod undisturbed;
mod world;

use std::fmt;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use access::{SimBar, SimBus};
use bareverbs_hal::Instant;
pub use cable::Cable;
pub use host::{Breach, Host};
use machine::Machine;
pub use machine::SimCard;
use memory::Memory;
pub use memory::MemoryUse;
pub use platform::SimPlatform;
pub(crate) use real_time::Outside;
use real_time::{Pacer, Worker};
use turns::Cause;
pub use undisturbed::Undisturbed;
use world::{IDLE_STEP, Shared};

use crate::{Card, CardType, LinkLayer, Model, NodeId, Plug, Report, Violation};

/// A switch, from [`Simulation::add_switch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Switch(NodeId);

impl Switch {
    /// One of its ports, counted from 1, to plug a cable into.
    pub fn port(self, number: u8) -> Plug {
        self.0.port(number)
    }
}

/// Cards, their hosts and their cables, on one virtual clock. The same seed and the same calls give
/// the same run.
///
/// Nothing happens until the clock moves: through [`step`](Self::step) and its kin, or a blocking
/// call of the driver.
///
/// # Panics
///
/// Dropping a simulation panics if a card recorded violations that nobody
/// [took](Self::take_violations), so a driver that breaks a rule fails its test.
pub struct Simulation {
    shared: Arc<Shared>,
    seed: u64,
    worker: Option<Worker>,
}

impl Simulation {
    /// An empty simulation, in which every random choice follows from `seed`.
    pub fn new(seed: u64) -> Self {
        Self {
            shared: Arc::new(Shared::new(seed, None)),
            seed,
            worker: None,
        }
    }

    /// An empty simulation whose cards work by themselves, on the wall clock, until it is dropped.
    /// Their interrupts come on file descriptors, so any thread or event loop can wait for them.
    ///
    /// A run does not repeat, and the order of stores is not checked. Links come up at once.
    ///
    /// # Panics
    /// If the process is out of threads or file descriptors.
    pub fn real_time(seed: u64) -> Self {
        Self::try_real_time(seed).expect("a thread and an eventfd for the simulated cards")
    }

    pub(crate) fn try_real_time(seed: u64) -> io::Result<Self> {
        let shared = Arc::new(Shared::new(seed, Some(Pacer::new()?)));
        Ok(Self {
            worker: Some(Worker::start(&shared)?),
            shared,
            seed,
        })
    }

    /// Puts `outside` behind the taps of a real-time simulation.
    pub(crate) fn attach(&self, outside: impl Outside + 'static) {
        if let Some(pacer) = &mut self.shared.lock().pacer {
            pacer.outside = Some(Box::new(outside));
            pacer.wake();
        }
    }

    /// Adds a card with one InfiniBand port and GUIDs of its own, in an ordinary host.
    pub fn add_card(&self, card_type: CardType) -> SimCard {
        self.add_card_with(self.next_model(card_type), Host::default())
    }

    /// The model that [`Self::add_card`] would use next, to change for [`Self::add_card_with`].
    pub fn next_model(&self, card_type: CardType) -> Model {
        Model::new(card_type, self.next_serial())
    }

    /// Adds any card in any host.
    pub fn add_card_with(&self, mut model: Model, mut host: Host) -> SimCard {
        if self.worker.is_some() {
            (host.watches_stores, host.doubts_pins) = (false, true);
            model.unknowns.ethernet_link_time = model.unknowns.link_training_time;
        }
        let world = &mut *self.shared.lock();
        let mut card = Card::new(model, world.rng.next_u64(), Memory::new(host.clone()));
        if host.watches_stores {
            card.watch_stores();
        }
        let node = world.fabric.add_card(card);
        world.machine_at.insert(node, world.machines.len());
        world
            .machines
            .push(Machine::new(node, world.rng.next_u64()));
        SimCard {
            shared: self.shared.clone(),
            index: world.machines.len() - 1,
            host,
        }
    }

    /// Adds a card like the one in `report`, in an ordinary host. A port that had a link is cabled
    /// to a [tap](Self::add_tap); to cable it yourself, give [`Report::model`] to
    /// [`Self::add_card_with`].
    pub fn add_card_like(&self, report: &Report) -> SimCard {
        let model = report.model(self.next_serial());
        let ports = 1..=model.port_count();
        let card = self.add_card_with(model, Host::default());
        for port in ports {
            if let Some(layer) = report.cable(port) {
                self.connect(card.port(port), self.add_tap(layer));
            }
        }
        card
    }

    fn next_serial(&self) -> u16 {
        self.shared.lock().machines.len() as u16 + 1
    }

    /// Joins two ports; a card stands for its first port. [`Direction::Forward`](crate::Direction)
    /// is from `first` to `second`.
    ///
    /// # Panics
    /// If a port does not exist or already has a cable.
    pub fn connect(&self, first: impl Into<Plug>, second: impl Into<Plug>) -> Cable {
        let (first, second) = (first.into(), second.into());
        Cable {
            shared: self.shared.clone(),
            id: self.shared.lock().fabric.connect(first, second),
        }
    }

    /// Adds a switch, whose ports [`Switch::port`] names. An InfiniBand one has to be set up by a
    /// subnet manager, like a real one.
    ///
    /// # Panics
    /// Unless it has 1 to 63 ports.
    pub fn add_switch(&self, layer: LinkLayer, ports: u8) -> Switch {
        Switch(self.shared.lock().fabric.add_switch(layer, ports))
    }

    /// A live port with nothing behind it. Cabled to a card, it brings the link up, and the test
    /// plays the peer through [`Cable::inject`] and [`Cable::drop_when`].
    pub fn add_tap(&self, layer: LinkLayer) -> Plug {
        self.shared.lock().fabric.add_tap(layer).port(1)
    }

    /// An InfiniBand port with no host, to fill a fabric cheaply. It answers subnet management as
    /// a card's firmware does, and drops everything else.
    pub fn add_end_port(&self) -> Plug {
        self.shared.lock().fabric.add_end_port()
    }

    /// Makes an end port show a subnet manager, or stop: it sets IsSM, and answers SMInfo as a
    /// master of `priority` (0 to 15). It configures nothing.
    ///
    /// # Panics
    /// Unless `end_port` came from [`Self::add_end_port`].
    pub fn set_manager(&self, end_port: Plug, priority: Option<u8>) {
        self.shared.lock().fabric.set_manager(end_port, priority);
    }

    /// Reads a subnet management attribute of the card, end port or switch that has `plug`, with no
    /// packet and whatever its M_Key. An error is the status that the agent's answer would carry.
    pub fn get_attribute(
        &self,
        plug: impl Into<Plug>,
        attribute: u16,
        modifier: u32,
    ) -> Result<[u8; 64], u16> {
        let plug = plug.into();
        self.shared
            .lock()
            .fabric
            .attribute(plug, attribute, modifier, None)
    }

    /// Sets an attribute as another subnet manager would, and reads it like
    /// [`Self::get_attribute`]. A card's driver sees no packet, so it learns of the change only
    /// from a port management event, which a ConnectX-2 does not raise.
    pub fn set_attribute(
        &self,
        plug: impl Into<Plug>,
        attribute: u16,
        modifier: u32,
        data: [u8; 64],
    ) -> Result<[u8; 64], u16> {
        let plug = plug.into();
        self.shared
            .lock()
            .fabric
            .attribute(plug, attribute, modifier, Some(data))
    }

    /// Writes every frame sent from now on to a pcap file that Wireshark decodes.
    pub fn start_capture(&self, path: impl AsRef<Path>) -> io::Result<()> {
        self.shared.lock().fabric.start_capture(path.as_ref())
    }

    /// Ends the capture, and reports the error that cut it short, if any.
    pub fn finish_capture(&self) -> io::Result<()> {
        self.shared.lock().fabric.finish_capture()
    }

    /// The virtual time, which every platform of this simulation reads too.
    pub fn now(&self) -> Instant {
        self.shared.now()
    }

    /// Jumps to the next thing that a card or cable has to do, or to `until` if that is sooner.
    ///
    /// Call it after polling every program, with the earliest time that one asked for. The clock
    /// moves 1 µs if `until` has passed, and 1 ms if it is [`Instant::NEVER`] and all is idle.
    pub fn step(&self, until: Instant) {
        self.shared.pause(until, Cause::Step);
    }

    /// Lets the cards and cables run for `duration`.
    pub fn run_for(&self, duration: Duration) {
        let end = self.now() + duration;
        while self.now() < end {
            self.step(end);
        }
    }

    /// Calls `poll` after everything that happens, and at least every millisecond, until it returns
    /// a value. Gives `None` if `limit` passes first.
    #[must_use = "`None` means that the time ran out"]
    pub fn run_until<T>(
        &self,
        limit: Duration,
        mut poll: impl FnMut(Instant) -> Option<T>,
    ) -> Option<T> {
        let end = self.now() + limit;
        loop {
            let now = self.now();
            match poll(now) {
                None if now < end => self.step(end.min(now + IDLE_STEP)),
                outcome => return outcome,
            }
        }
    }

    /// Runs blocking programs side by side, and returns their results in order.
    ///
    /// Each has a thread, but only one runs at a time: it keeps its turn until it pauses, and the
    /// clock moves when all have paused. A run is therefore as repeatable as a single thread's.
    /// Programs must wait for each other only through the simulation. A panic in one ends them all.
    ///
    /// A pause ends when something happens to its card, or at its deadline, so idle programs cost
    /// nothing. In [real time](Self::real_time) the programs take no turns.
    pub fn run_all<T: Send>(
        &self,
        programs: impl IntoIterator<Item = impl FnOnce() -> T + Send>,
    ) -> Vec<T> {
        let mut slots: Vec<_> = programs
            .into_iter()
            .map(|program| (Some(program), None))
            .collect();
        let programs = slots.iter_mut().map(|(program, result)| {
            Box::new(|| *result = program.take().map(|program| program()))
                as Box<dyn FnOnce() + Send>
        });
        self.shared.run(programs.collect());
        slots.into_iter().filter_map(|(_, result)| result).collect()
    }

    /// [`Self::run_all`] for two programs of different types, such as a server and its client.
    pub fn run_both<A: Send, B: Send>(
        &self,
        first: impl FnOnce() -> A + Send,
        second: impl FnOnce() -> B + Send,
    ) -> (A, B) {
        let (mut a, mut b) = (None, None);
        self.shared.run(vec![
            Box::new(|| a = Some(first())),
            Box::new(|| b = Some(second())),
        ]);
        a.zip(b).expect("a program that does not panic returns")
    }

    /// Takes the violations that the cards have recorded, card by card.
    pub fn take_violations(&self) -> Vec<Violation> {
        self.shared
            .lock()
            .fabric
            .cards_mut()
            .flat_map(Card::take_violations)
            .collect()
    }
}

impl fmt::Debug for Simulation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Simulation")
            .field("seed", &self.seed)
            .finish_non_exhaustive()
    }
}

impl Drop for Simulation {
    fn drop(&mut self) {
        self.worker = None;
        let mut report = String::new();
        for (index, card) in self.shared.lock().fabric.cards_mut().enumerate() {
            report.extend(
                card.take_violations()
                    .iter()
                    .map(|violation| format!("\n  card {index}: {violation}")),
            );
        }
        if report.is_empty() {
            return;
        }
        let message = format!(
            "the driver broke the card's rules (seed {}):{report}",
            self.seed
        );
        if std::thread::panicking() {
            // The test has already failed, and this is probably why.
            eprintln!("{message}");
        } else {
            panic!("{message}");
        }
    }
}
