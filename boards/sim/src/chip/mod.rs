//! Firmware, and the state that it shares with the packet engine.

pub(crate) mod agent;
mod capabilities;
mod command;
pub(crate) mod countdown;
pub(crate) mod eq;
mod ethernet;
pub(crate) mod event;
mod firmware;
mod hca;
pub(crate) mod icm;
mod loans;
mod multicast;
pub(crate) mod port;
pub(crate) mod port_commands;
pub(crate) mod requests;
pub(crate) mod stores;
mod trace;

use std::fmt::Display;
use std::time::Duration;

use agent::Node;
pub(crate) use command::{Command, Outcome};
use countdown::Countdowns;
use eq::EventQueues;
pub use ethernet::FlowControl;
use firmware::Firmware;
pub(crate) use hca::CORE_CLOCK_MHZ;
use hca::HcaParameters;
use icm::{Icm, Setup};
use loans::Loans;
use multicast::Groups;
use port::Port;
use requests::Requests;
pub use stores::Barrier;
use stores::{StoreLog, overlap};
use trace::Trace;
pub use trace::TracedCommand;

use crate::profile::Profile;
use crate::rng::Rng;
use crate::violation::Violations;
use crate::{Counters, DmaFault, HostMemory, Model, Rule, Status};

/// Everything of a card but its registers and its engine, which each borrow it in turn.
pub(crate) struct Chip {
    pub(crate) model: Model,
    pub(crate) profile: Profile,
    /// The time of the access or timer that is being served.
    pub(crate) now: Duration,
    pub(crate) rng: Rng,
    pub(crate) counters: Counters,
    /// What `INIT_HCA` chose.
    pub(crate) setup: Setup,
    /// The first of the eight special QPs, once `CONF_SPECIAL_QP` has named it.
    pub(crate) special_qp_base: Option<u32>,
    /// The UDP destination port of RoCE v2, once `CONFIG_DEV` has set it.
    pub(crate) roce_v2_udp_port: Option<u16>,
    pub(crate) stores: StoreLog,
    pub(crate) host: Box<dyn HostMemory>,
    pub(crate) bus_master: bool,
    pub(crate) violations: Violations,
    pub(crate) trace: Trace,
    pub(crate) firmware: Firmware,
    pub(crate) requests: Requests,
    loans: Loans,
    hca_parameters: HcaParameters,
    groups: Groups,
    node: Node,
    icm: Icm,
    eqs: EventQueues,
    pub(crate) ports: Vec<Port>,
    /// Injected CQ overruns that have yet to strike, by QP.
    pub(crate) overruns: Countdowns<u32, ()>,
    /// The link's flow control has no credit, so the QPs get no turn.
    pub(crate) cable_is_full: bool,
    /// A card in another process has had no CPU to answer with, so ACK timers start again.
    pub(crate) peer_is_late: bool,
}

impl Chip {
    pub(crate) fn new(model: Model, seed: u64, host: Box<dyn HostMemory>) -> Self {
        Self {
            profile: model.profile(),
            now: Duration::ZERO,
            rng: Rng::new(seed),
            counters: Counters::default(),
            setup: Setup::default(),
            special_qp_base: None,
            roce_v2_udp_port: None,
            stores: StoreLog::default(),
            host,
            bus_master: false,
            violations: Violations::default(),
            trace: Trace::default(),
            firmware: Firmware::default(),
            requests: Requests::default(),
            loans: Loans::default(),
            hca_parameters: zerocopy::FromZeros::new_zeroed(),
            groups: Groups::default(),
            node: Node::default(),
            icm: Icm::default(),
            eqs: EventQueues::default(),
            ports: (1..=model.port_count())
                .map(|number| Port::new(&model, number))
                .collect(),
            overruns: Countdowns::default(),
            cable_is_full: false,
            peer_is_late: false,
            model,
        }
    }

    /// Records that the driver broke `rule`.
    #[cold]
    pub(crate) fn violate(&mut self, rule: Rule, message: impl Display) {
        self.violations.record(rule, self.now, message);
    }

    /// Records a violation and gives back `status`, for a command that it makes fail.
    pub(crate) fn refuse(&mut self, status: Status, rule: Rule, message: impl Display) -> Status {
        self.violate(rule, message);
        status
    }

    /// Reads host memory. A fault is recorded as a violation that names `purpose`.
    pub(crate) fn dma_read(
        &mut self,
        address: u64,
        into: &mut [u8],
        purpose: impl Display,
    ) -> Result<(), DmaFault> {
        self.counters.dma_accesses += 1;
        let addresses = address..address.saturating_add(into.len() as u64);
        if self
            .stores
            .behind_command()
            .any(|store| overlap(store, &addresses))
        {
            self.read_too_early(&purpose);
        }
        let result = if self.bus_master {
            self.host.read(address, into)
        } else {
            Err(DmaFault { address })
        };
        result.inspect_err(|fault| self.dma_failed("read", *fault, &purpose))
    }

    /// Writes host memory. A fault is recorded as a violation that names `purpose`.
    pub(crate) fn dma_write(
        &mut self,
        address: u64,
        data: &[u8],
        purpose: impl Display,
    ) -> Result<(), DmaFault> {
        self.counters.dma_accesses += 1;
        let result = if self.bus_master {
            self.host.write(address, data)
        } else {
            Err(DmaFault { address })
        };
        result.inspect_err(|fault| self.dma_failed("write", *fault, &purpose))
    }

    /// Reads host memory at a moment of the simulator's choosing, when silicon would not look.
    /// A failure is therefore not the driver's fault, and is not recorded.
    pub(crate) fn dma_peek(&mut self, address: u64, into: &mut [u8]) -> bool {
        self.bus_master && self.host.read(address, into).is_ok()
    }

    #[cold]
    pub(crate) fn read_too_early(&mut self, purpose: &dyn Display) {
        let message = format_args!(
            "a command reads {purpose}, but its go bit may arrive before the stores there"
        );
        self.violate(Rule::MissingBarrier, message);
    }

    #[cold]
    fn dma_failed(&mut self, access: &str, fault: DmaFault, purpose: &dyn Display) {
        if self.bus_master && self.host.was_taken_away(fault.address) {
            let message = format_args!(
                "cannot {access} {purpose}: the program has unmapped or protected that memory while it is registered"
            );
            self.violate(Rule::RegisteredMemoryFreed, message);
        } else if self.bus_master {
            self.violate(
                Rule::DmaUnmapped,
                format_args!("cannot {access} {purpose}: {fault}"),
            );
        } else {
            let message = format_args!(
                "cannot {access} {purpose}: bus mastering is off in the PCI command register"
            );
            self.violate(Rule::BusMasterOff, message);
        }
    }

    /// Port 1 or 2, if the card has it.
    pub(crate) fn port(&self, number: u8) -> Option<&Port> {
        self.ports.get(usize::from(number).checked_sub(1)?)
    }

    pub(crate) fn port_mut(&mut self, number: u8) -> Option<&mut Port> {
        self.ports.get_mut(usize::from(number).checked_sub(1)?)
    }
}
