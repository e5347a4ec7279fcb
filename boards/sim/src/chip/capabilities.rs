//! What firmware says about itself and the card.

use zerocopy::FromZeros;
use zerocopy::big_endian::{U32, U64};

use super::{Chip, Command, Outcome};
use crate::Status;
use crate::layout::{Nibbles, layout};
use crate::profile::Feature;

layout! {
    struct PortGuid[0x100] {
        0x14 => high: U32,
        0x1c => low: U32,
    }
}

impl Chip {
    /// Refuses a command that belongs to a feature which the card does not offer.
    pub(crate) fn offers(&self, feature: Feature) -> Result<(), Status> {
        let offered = self.profile.has(feature);
        offered.then_some(()).ok_or(Status::BAD_OPCODE)
    }

    pub(super) fn query_function(&mut self, command: &Command) -> Outcome {
        if !self.profile.has_system_eqs() {
            return Err(Status::BAD_OPCODE);
        }
        self.output(command, &{ self.profile.function })
    }

    pub(super) fn static_configuration(&mut self, command: &Command) -> Outcome {
        const SET: u8 = 0;
        const QUERY_PORT_GUID: u8 = 2;
        match command.op_modifier {
            SET => {
                self.input::<[u8; 0x100]>(command)?;
                self.firmware.configured = true;
                Ok(0)
            }
            QUERY_PORT_GUID => {
                let guid = self
                    .commanded_port(command, command.in_modifier >> 8)?
                    .guid();
                let (high, low) = (U32::new((guid >> 32) as u32), U32::new(guid as u32));
                self.output(
                    command,
                    &PortGuid {
                        high,
                        low,
                        ..FromZeros::new_zeroed()
                    },
                )
            }
            _ => Err(Status::BAD_OPCODE),
        }
    }

    fn keeps_low_eqs(&self) -> bool {
        self.profile.has_system_eqs() && !self.model.unknowns.low_eqs_usable
    }

    /// The EQs that firmware keeps when `INIT_HCA` sizes the EQ table itself.
    pub(super) fn reserved_eqs_in_sized_table(&self) -> u32 {
        if self.keeps_low_eqs() {
            self.profile.function.reserved_eqs.get().into()
        } else {
            self.profile.reserved_eqs()
        }
    }

    pub(super) fn query_capabilities(&mut self, command: &Command) -> Outcome {
        let mut capabilities = self.profile.capabilities;
        self.firmware.capability_queries += 1;
        if !self.firmware.configured
            && self.firmware.capability_queries <= self.model.unknowns.empty_capability_queries
        {
            capabilities.max_icm_bytes = U64::ZERO;
        }
        if self.keeps_low_eqs() {
            capabilities.reserved_eqs = self.reserved_eqs_in_sized_table() as u8;
        }
        // A reported card that gave an impossible count gives it again.
        if matches!(capabilities.ports.low(), 1 | 2) {
            capabilities.ports = Nibbles::new(capabilities.ports.high(), self.model.port_count());
        }
        self.output(command, &capabilities)
    }

    /// The transport's error counters, which Linux must be able to read. None is modelled.
    pub(super) fn report_diagnostics(&mut self, command: &Command) -> Outcome {
        self.output(command, &[0u8; 0x200])
    }

    /// `QUERY_IF_STAT`: a set of counters that QPs can share. Nothing is counted there.
    pub(super) fn query_counter_set(&mut self, command: &Command) -> Outcome {
        self.offers(Feature::Counters)?;
        self.output(command, &[0u8; 0x30])
    }

    /// `MAD_DEMUX`, on a card whose firmware keeps no management attribute from the host.
    pub(super) fn demultiplex_mads(&mut self, command: &Command) -> Outcome {
        const CONFIGURE: u8 = 0;
        const QUERY_STATE: u8 = 1;
        const QUERY_RESTRICTIONS: u8 = 2;
        self.offers(Feature::MadDemux)?;
        match command.op_modifier {
            CONFIGURE => self.input::<[u8; 0x100]>(command).map(|_| 0),
            QUERY_STATE | QUERY_RESTRICTIONS => self.output(command, &[0u8; 0x100]),
            _ => Err(Status::BAD_OPCODE),
        }
    }
}
