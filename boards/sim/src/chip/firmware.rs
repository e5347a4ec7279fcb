//! Firmware's life from `MAP_FA` to `UNMAP_FA`, and which command goes where.

use std::time::Duration;

use super::icm::Icm;
use super::loans::{Loans, Purpose};
use super::port::Port;
use super::{Chip, Command, Outcome};
use crate::{Opcode, Rule, Status};

pub(super) const PAGE_BYTES: u64 = 4096;
/// How much of its area firmware writes when it starts.
const LOADED_BYTES: u64 = 900_000;

/// How far bring-up has come. Each stage includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    #[default]
    Boot,
    Running,
    IcmSized,
    Open,
}

impl Stage {
    fn reached_by(self) -> &'static str {
        match self {
            Self::Boot => "a reset or UNMAP_FA",
            Self::Running => "RUN_FW",
            Self::IcmSized => "SET_ICM_SIZE",
            Self::Open => "INIT_HCA",
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Firmware {
    pub(super) stage: Stage,
    pub(crate) dead: bool,
    /// Whether `MOD_STAT_CFG` has been run.
    pub(super) configured: bool,
    pub(super) capability_queries: u32,
    /// When `RUN_FW` ended.
    pub(super) started: Duration,
}

/// The first and last stage in which a command is allowed.
fn stages_for(opcode: Opcode) -> (Stage, Stage) {
    use Stage::{Boot, IcmSized, Open, Running};
    match opcode {
        // UNMAP_ICM has a status of its own for coming too early.
        Opcode::QUERY_FW | Opcode::NOP | Opcode::UNMAP_ICM => (Boot, Open),
        Opcode::MAP_FA | Opcode::RUN_FW => (Boot, Boot),
        Opcode::UNMAP_FA => (Boot, IcmSized),
        Opcode::SET_ICM_SIZE | Opcode::UNMAP_ICM_AUX => (Running, IcmSized),
        Opcode::MAP_ICM_AUX | Opcode::INIT_HCA => (IcmSized, IcmSized),
        Opcode::MAP_ICM => (IcmSized, Open),
        Opcode::QUERY_DEV_CAP
        | Opcode::QUERY_ADAPTER
        | Opcode::QUERY_PORT
        | Opcode::QUERY_FUNC
        | Opcode::QUERY_HCA
        | Opcode::SENSE_PORT
        | Opcode::MOD_STAT_CFG => (Running, Open),
        _ => (Open, Open),
    }
}

impl Chip {
    /// Runs a command, unless it is one for the engine.
    pub(crate) fn command(&mut self, command: &Command) -> Option<Outcome> {
        Some(match command.opcode {
            Opcode::NOP => Ok(0),
            Opcode::QUERY_FW => self.output(command, &{ self.profile.firmware }),
            Opcode::MAP_FA => self.map_area(command, Purpose::FirmwareArea),
            Opcode::RUN_FW => self.run_firmware(),
            Opcode::UNMAP_FA => self.unmap_firmware_area(),
            Opcode::MOD_STAT_CFG => self.static_configuration(command),
            Opcode::QUERY_DEV_CAP => self.query_capabilities(command),
            Opcode::QUERY_ADAPTER => self.output(command, &{ self.profile.adapter }),
            Opcode::QUERY_FUNC => self.query_function(command),
            Opcode::SET_ICM_SIZE => self.set_icm_size(command),
            Opcode::MAP_ICM_AUX => self.map_area(command, Purpose::Auxiliary),
            Opcode::UNMAP_ICM_AUX => self.unmap_auxiliary(),
            Opcode::MAP_ICM => self.map_icm(command),
            Opcode::UNMAP_ICM => self.unmap_icm(command),
            Opcode::INIT_HCA => self.init_hca(command),
            Opcode::QUERY_HCA => self.query_hca(command),
            Opcode::SW2HW_EQ => self.create_eq(command),
            Opcode::HW2SW_EQ => self.destroy_eq(command),
            Opcode::QUERY_EQ => self.query_eq(command),
            Opcode::MAP_EQ => self.map_events(command),
            Opcode::QUERY_PORT => self.query_port(command),
            Opcode::SENSE_PORT => self.sense_port(command),
            Opcode::SET_PORT => self.set_port(command),
            Opcode::INIT_PORT => self.set_port_open(command, true),
            Opcode::CLOSE_PORT => self.set_port_open(command, false),
            Opcode::MAD_IFC => self.relay_mad(command),
            Opcode::SET_NODE => self.set_node_description(command),
            Opcode::DIAG_RPRT => self.report_diagnostics(command),
            Opcode::QUERY_IF_STAT => self.query_counter_set(command),
            Opcode::MAD_DEMUX => self.demultiplex_mads(command),
            Opcode::GET_OP_REQ => self.exchange_request(command),
            Opcode::ACCESS_REG => self.access_register(command),
            Opcode::CONFIG_DEV => self.configure_device(command),
            Opcode::SET_VLAN_FLTR => self.set_vlan_filter(command),
            Opcode::SET_MCAST_FLTR => self.set_multicast_filter(command),
            Opcode::DUMP_ETH_STATS => self.dump_ethernet_statistics(command),
            Opcode::MGID_HASH => self.hash_group(command),
            Opcode::READ_MCG => self.read_group(command),
            Opcode::WRITE_MCG => self.write_group(command),
            _ => return None,
        })
    }

    /// Forgets all that was made since `INIT_HCA`.
    pub(crate) fn close_hca(&mut self) {
        self.eqs = Default::default();
        self.icm.close();
        self.groups = Default::default();
        self.node = Default::default();
        self.requests = Default::default();
        self.special_qp_base = None;
        self.roce_v2_udp_port = None;
        for port in &mut self.ports {
            *port = Port::after_reset(port, &self.model);
        }
        self.firmware.stage = self.firmware.stage.min(Stage::IcmSized);
    }

    /// Whether the engine may run: the HCA is open, firmware is healthy and DMA is allowed.
    pub(crate) fn is_running(&self) -> bool {
        self.firmware.stage == Stage::Open && !self.firmware.dead && self.bus_master
    }

    pub(crate) fn check_stage(&mut self, opcode: Opcode) -> Result<(), Status> {
        let ((first, last), stage) = (stages_for(opcode), self.firmware.stage);
        let (order, other) = if opcode.name().is_none() {
            return Err(Status::BAD_OPCODE);
        } else if stage < first {
            ("before", first.reached_by())
        } else if stage > last {
            ("after", stage.reached_by())
        } else {
            return Ok(());
        };
        Err(self.out_of_order(format_args!("{opcode} is not allowed {order} {other}")))
    }

    pub(super) fn out_of_order(&mut self, message: impl std::fmt::Display) -> Status {
        self.refuse(Status::BAD_SYSTEM_STATE, Rule::CommandOrder, message)
    }

    /// Refuses `opcode` unless the driver has mapped `pages` for `purpose`.
    pub(super) fn require_area(
        &mut self,
        opcode: Opcode,
        purpose: Purpose,
        pages: u64,
    ) -> Result<(), Status> {
        let mapped = self.loans.blocks(purpose).map(|(_, len)| len).sum::<u64>() / PAGE_BYTES;
        if mapped >= pages {
            return Ok(());
        }
        let message =
            format_args!("{opcode} needs {pages} pages mapped for {purpose}, but has {mapped}");
        Err(self.refuse(Status::BAD_SYSTEM_STATE, Rule::AreaTooSmall, message))
    }

    fn run_firmware(&mut self) -> Outcome {
        const IMAGE_PAGE: [u8; PAGE_BYTES as usize] = [0xf1; PAGE_BYTES as usize];
        let area_pages = self.profile.firmware.area_pages.get().into();
        self.require_area(Opcode::RUN_FW, Purpose::FirmwareArea, area_pages)?;
        let pages: Vec<u64> = (self.loans.blocks(Purpose::FirmwareArea))
            .flat_map(|(address, len)| (address..address + len).step_by(IMAGE_PAGE.len()))
            .take((LOADED_BYTES / PAGE_BYTES) as usize)
            .collect();
        for page in pages {
            self.dma_write(page, &IMAGE_PAGE, Purpose::FirmwareArea)
                .map_err(|_| Status::INTERNAL_ERROR)?;
        }
        (self.firmware.stage, self.firmware.started) = (Stage::Running, self.now);
        Ok(0)
    }

    fn unmap_firmware_area(&mut self) -> Outcome {
        if self.loans.blocks(Purpose::Auxiliary).next().is_some() {
            return Err(self.out_of_order("UNMAP_FA is not allowed before UNMAP_ICM_AUX"));
        }
        self.stop_firmware();
        Ok(0)
    }

    /// Stops firmware, which lets go of all host memory.
    pub(crate) fn stop_firmware(&mut self) {
        self.firmware = Firmware::default();
        self.icm = Icm::default();
        self.loans = Loans::default();
        self.counters.host_bytes_mapped = 0;
    }
}
