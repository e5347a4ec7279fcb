//! What a report says that the card is. Where it stops short, the generation's profile stands.

use zerocopy::big_endian::U32;

use super::Exchange;
use super::records::{Entry, Record, ReportError};
use crate::chip::agent::Packet;
use crate::chip::agent::attribute::PORT_INFO;
use crate::chip::agent::port_info::PortInfo;
use crate::chip::port_commands::Changes;
use crate::profile::{Link, PortCapabilities, Profile, auxiliary_pages_for_span};
use crate::{CardType, LinkLayer, Model, Opcode, PortMode, PortState};

/// From the first dump of configuration space. A ring that has overflowed has none.
pub(super) fn identity(records: &[Record]) -> Result<(CardType, Profile), ReportError> {
    const MELLANOX: u16 = 0x15b3;
    const EXPRESS: u8 = 0x10;
    const MSIX: u8 = 0x11;
    let Some(config) = records.iter().find(|it| matches!(it.entry, Entry::Config)) else {
        return Err(ReportError {
            line: records.first().map_or(1, |record| record.line),
            problem: "no `config` line follows, so the report lacks the bring-up that a card is built from".into(),
        });
    };
    let words: [U32; 64] = config.read();
    let word = |offset: usize| words.get(offset / 4).map_or(0, |word| word.get());
    let (vendor, device) = (word(0) as u16, (word(0) >> 16) as u16);
    let card_type = match (vendor, device) {
        (MELLANOX, 0x1003) => CardType::ConnectX3,
        (MELLANOX, 0x1007) => CardType::ConnectX3Pro,
        (MELLANOX, _) => CardType::ConnectX2,
        _ => {
            return Err(ReportError {
                line: config.line,
                problem: format!("the device was {vendor:04x}:{device:04x}, which is no ConnectX"),
            });
        }
    };
    let mut profile = card_type.profile();
    let pci = &mut profile.pci;
    (pci.device_id, pci.revision, pci.class) = (device, word(8) as u8, (word(8) >> 16) as u16);
    let pointer = |byte: u32| Some(byte as usize & 0xfc).filter(|&offset| offset != 0);
    let chain = std::iter::successors(pointer(word(0x34)), |&at| pointer(word(at) >> 8));
    // The bound ends a chain that loops.
    for offset in chain.take(words.len()) {
        match word(offset) as u8 {
            MSIX => pci.msix_vectors = (word(offset) >> 16 & 0x7ff) as u16 + 1,
            EXPRESS => {
                pci.log_max_payload = word(offset + 4) as u8 & 7;
                pci.function_reset = word(offset + 4) >> 28 & 1 != 0;
                pci.generation = word(offset + 0xc) as u8 & 0xf;
            }
            _ => {}
        }
    }
    Ok((card_type, profile))
}

/// The last answer to each query counts.
pub(super) fn firmware(profile: &mut Profile, exchanges: &[Exchange]) {
    for exchange in exchanges {
        let Some((result, output)) = exchange.success() else {
            continue;
        };
        match (exchange.opcode, exchange.op_modifier) {
            (Opcode::QUERY_FW, _) => profile.firmware = output.read(),
            (Opcode::QUERY_DEV_CAP, _) => profile.capabilities = output.read(),
            (Opcode::QUERY_ADAPTER, _) => profile.adapter = output.read(),
            (Opcode::QUERY_FUNC, _) => profile.function = output.read(),
            (Opcode::SET_ICM_SIZE, _) => {
                let growing = auxiliary_pages_for_span(exchange.in_param);
                profile.fixed_auxiliary_pages = result.wrapping_sub(growing) as i64;
            }
            (Opcode::SET_PORT, 0) => {
                let changes = Changes::from_bits(exchange.command.read::<U32>().get());
                if let Some(vls) = changes.vls_at_largest_mtu() {
                    profile.vls_at_largest_mtu = vls;
                }
            }
            _ => {}
        }
    }
}

/// Describes port `number`, and gives what its cable carried.
pub(super) fn port(
    number: u8,
    model: &mut Model,
    profile: &mut Profile,
    exchanges: &[Exchange],
) -> Option<LinkLayer> {
    let index = usize::from(number - 1);
    let (mut described, mut cable) = (false, None);
    let mut opened_as = LinkLayer::InfiniBand;
    for exchange in exchanges.iter().filter(|it| it.in_modifier as u8 == number) {
        let Some((result, output)) = exchange.success() else {
            continue;
        };
        match (exchange.opcode, result) {
            (Opcode::QUERY_PORT, _) => {
                let capabilities: PortCapabilities = output.read();
                let link = Link::from_bits(capabilities.link);
                if !std::mem::replace(&mut described, true) {
                    profile.ports[index] = capabilities;
                    (model.port_modes[index], model.links[index]) = mode_and_layer(link);
                    opened_as = model.links[index];
                }
                cable = link.up().then_some(opened_as).or(cable);
            }
            (Opcode::SET_PORT, _) if exchange.op_modifier == 0 => opened_as = LinkLayer::InfiniBand,
            (Opcode::SET_PORT, _) => opened_as = LinkLayer::Ethernet,
            (Opcode::SENSE_PORT, 1) => cable = Some(LinkLayer::InfiniBand),
            (Opcode::SENSE_PORT, 2) => cable = Some(LinkLayer::Ethernet),
            (Opcode::MAD_IFC, _) if shows_link(&output.read()) => cable = Some(opened_as),
            _ => {}
        }
    }
    cable
}

fn mode_and_layer(link: Link) -> (PortMode, LinkLayer) {
    let (mode, ethernet) = match (link.infiniband(), link.ethernet()) {
        (true, true) if link.senses() => (PortMode::AutoSensing, link.suggests_ethernet()),
        (true, true) => (PortMode::Either, link.suggests_ethernet()),
        (false, false) => (PortMode::Absent, false),
        (_, ethernet) => (PortMode::Fixed, ethernet),
    };
    let layer = if ethernet {
        LinkLayer::Ethernet
    } else {
        LinkLayer::InfiniBand
    };
    (mode, layer)
}

fn shows_link(reply: &Packet) -> bool {
    let info: PortInfo = zerocopy::transmute!(reply.data);
    reply.attribute == PORT_INFO && info.speeds_and_state.low() > PortState::Down as u8
}
