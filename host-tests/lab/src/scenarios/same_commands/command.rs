//! One firmware command from the simulator's trace, taken apart into named values.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::Value;

use super::layouts::{self, Field};

/// What of a command's input can be compared between drivers.
#[derive(Clone, Copy)]
enum Input {
    /// The input parameter and modifier are plain values, or unused.
    Immediate,
    /// The input parameter is a plain value, and the modifier a number that the driver chose.
    ForObject,
    /// A mailbox, and a modifier that is a plain value.
    Mailbox(&'static [Field]),
    /// A mailbox, and a modifier that the driver chose.
    Context(&'static [Field]),
    /// Only addresses and amounts that the driver chose.
    Chosen,
    /// A management datagram, of which the class, method and attribute count.
    Mad,
}
use Input::{Chosen, Context as Ctx, ForObject, Immediate, Mad, Mailbox};

#[rustfmt::skip]
const COMMANDS: &[(u64, &str, Input)] = &[
    (0x03, "QUERY_DEV_CAP", Immediate), (0x04, "QUERY_FW", Immediate), (0x06, "QUERY_ADAPTER", Immediate),
    (0x07, "INIT_HCA", Mailbox(layouts::INIT_HCA)), (0x08, "CLOSE_HCA", Immediate),
    (0x09, "INIT_PORT", Immediate), (0x0a, "CLOSE_PORT", Immediate), (0x0b, "QUERY_HCA", Immediate),
    (0x0c, "SET_PORT", Mailbox(layouts::SET_PORT)), (0x0d, "SW2HW_MPT", Ctx(layouts::MPT)),
    (0x0e, "QUERY_MPT", ForObject), (0x0f, "HW2SW_MPT", ForObject), (0x11, "WRITE_MTT", Chosen),
    (0x12, "MAP_EQ", ForObject), (0x13, "SW2HW_EQ", Ctx(layouts::EQ)), (0x14, "HW2SW_EQ", ForObject),
    (0x16, "SW2HW_CQ", Ctx(layouts::CQ)), (0x17, "HW2SW_CQ", ForObject),
    (0x19, "RST2INIT_QP", Ctx(layouts::QP)), (0x1a, "INIT2RTR_QP", Ctx(layouts::QP)),
    (0x1b, "RTR2RTS_QP", Ctx(layouts::QP)), (0x1c, "RTS2RTS_QP", Ctx(layouts::QP)),
    (0x1e, "2ERR_QP", Ctx(layouts::QP)), (0x21, "2RST_QP", ForObject), (0x22, "QUERY_QP", ForObject),
    (0x23, "CONF_SPECIAL_QP", ForObject), (0x24, "MAD_IFC", Mad), (0x25, "READ_MCG", ForObject),
    (0x26, "WRITE_MCG", Ctx(layouts::MULTICAST)), (0x27, "MGID_HASH", Mailbox(&[])),
    (0x2c, "MODIFY_CQ", Ctx(layouts::CQ)), (0x2d, "INIT2INIT_QP", Ctx(layouts::QP)),
    (0x2f, "SYNC_TPT", Immediate), (0x30, "DIAG_RPRT", Immediate), (0x31, "NOP", Immediate),
    (0x34, "MOD_STAT_CFG", Mailbox(&[])), (0x35, "SW2HW_SRQ", Ctx(layouts::SRQ)),
    (0x36, "HW2SW_SRQ", ForObject), (0x3a, "CONFIG_DEV", Mailbox(&[])), (0x3b, "ACCESS_REG", Mailbox(&[])),
    (0x40, "ARM_SRQ", ForObject), (0x47, "SET_VLAN_FLTR", Mailbox(&[])), (0x48, "SET_MCAST_FLTR", Immediate),
    (0x49, "DUMP_ETH_STATS", Immediate), (0x59, "GET_OP_REQ", Immediate), (0x61, "UPDATE_QP", Ctx(&[])),
    (0x43, "QUERY_PORT", Immediate), (0x4d, "SENSE_PORT", Immediate), (0x54, "QUERY_IF_STAT", ForObject),
    (0x56, "QUERY_FUNC", Immediate), (0x5a, "SET_NODE", Chosen), (0x203, "MAD_DEMUX", Mailbox(&[])),
    (0xff6, "RUN_FW", Immediate), (0xff9, "UNMAP_ICM", Chosen), (0xffa, "MAP_ICM", Chosen),
    (0xffb, "UNMAP_ICM_AUX", Immediate), (0xffc, "MAP_ICM_AUX", Chosen), (0xffd, "SET_ICM_SIZE", Chosen),
    (0xffe, "UNMAP_FA", Immediate), (0xfff, "MAP_FA", Chosen),
];

/// The service type of QP0 and QP1, and where a transition's mailbox holds it.
const SPECIAL_SERVICE: (usize, u8) = (9, 7);
/// A raw Ethernet QP has that service type too, but this MTU code.
const ETHERNET_MTU: u8 = 7;
const MTU_CODE: usize = 16;
const MAD_ATTRIBUTE: usize = 16;

#[derive(Clone, Debug)]
pub(super) struct Command {
    /// The name, and whatever else makes it a different request, such as `MAD_IFC/0x0015`.
    pub(super) kind: String,
    /// Every value that is not zero. A chosen one reads `set`.
    pub(super) values: BTreeMap<String, String>,
}

impl Command {
    /// `special_base` follows `CONF_SPECIAL_QP`.
    pub(super) fn parse(line: &str, special_base: &mut u64) -> Result<Self> {
        let unreadable = || format!("unreadable line in the command trace: {line}");
        let json: Value = serde_json::from_str(line).with_context(unreadable)?;
        let number = |key: &str| json[key].as_u64().with_context(unreadable);
        let mailbox = json["mailbox"].as_str().and_then(crate::hex::decode);
        let mailbox = mailbox.with_context(unreadable)?;
        let (opcode, object) = (number("opcode")?, number("input_modifier")?);
        let known = COMMANDS.iter().find(|command| command.0 == opcode);
        let &(_, name, mut input) =
            known.with_context(|| format!("no layout for opcode {opcode:#x}"))?;

        let mut command = Self {
            kind: name.to_owned(),
            values: BTreeMap::new(),
        };
        match (name, number("modifier")?) {
            ("SW2HW_CQ", modifier) => command.note("sw_cq_init", modifier.into()),
            ("CONF_SPECIAL_QP", 0) => *special_base = object,
            (_, 0) => {}
            (_, modifier) => command.kind += &format!(".{modifier}"),
        }
        if command.kind == "SET_PORT.1" {
            let table = (object >> 8) as u8;
            command.kind += &format!("/{table:02x}");
            input = Mailbox(layouts::ethernet_port(table));
        }
        match input {
            Immediate | ForObject => command.note("input", number("input")?.into()),
            Mailbox(fields) | Ctx(fields) => command.note_mailbox(fields, mailbox.clone()),
            Mad => {
                let attribute = mailbox
                    .get(MAD_ATTRIBUTE..MAD_ATTRIBUTE + 2)
                    .with_context(unreadable)?;
                command.kind += &format!("/{}", crate::hex::encode(attribute));
                command.note_mailbox(&[], mailbox[..MAD_ATTRIBUTE / 4].to_vec());
            }
            Chosen => {}
        }
        if matches!(input, Immediate | Mailbox(_)) {
            command.note("input_modifier", object.into());
        }
        if name.ends_with("_QP") && mailbox.get(SPECIAL_SERVICE.0) == Some(&SPECIAL_SERVICE.1) {
            let is_raw = mailbox
                .get(MTU_CODE)
                .is_some_and(|byte| byte >> 5 == ETHERNET_MTU);
            command.kind += match object.wrapping_sub(*special_base) {
                0 | 1 => "/QP0",
                2 | 3 => "/QP1",
                _ if is_raw => "/raw",
                _ => "/v2-GSI",
            };
        }
        Ok(command)
    }

    fn note(&mut self, name: &str, value: u128) {
        if value != 0 {
            self.values.insert(name.to_owned(), format!("{value:#x}"));
        }
    }

    /// Bits that no field names are noted by the byte, so that nothing escapes the comparison.
    fn note_mailbox(&mut self, fields: &[Field], mut mailbox: Vec<u8>) {
        for field in fields {
            let value = (field.first_bit..field.first_bit + field.bits).fold(0, |value, bit| {
                // A chosen field may be longer than the value.
                value << u8::from(!field.chosen) | u128::from(take_bit(&mut mailbox, bit))
            });
            if field.chosen && value != 0 {
                self.values.insert(field.name.to_owned(), "set".to_owned());
            } else {
                self.note(field.name, value);
            }
        }
        for (offset, byte) in mailbox.into_iter().enumerate() {
            self.note(&format!("byte_{offset:#x}"), byte.into());
        }
    }
}

fn take_bit(bytes: &mut [u8], bit: usize) -> bool {
    let mask = 0x80 >> (bit % 8);
    bytes
        .get_mut(bit / 8)
        .is_some_and(|byte| std::mem::replace(byte, *byte & !mask) & mask != 0)
}

#[cfg(test)]
mod tests {
    use super::Command;

    #[test]
    fn a_mailbox_yields_its_fields_and_its_unnamed_bytes() {
        let line = r#"{"opcode":13,"modifier":0,"input_modifier":256,"input":4096,
            "mailbox":"f0020d010000000000000100"}"#;
        let command = Command::parse(line, &mut 0).unwrap();
        let values: Vec<_> = command
            .values
            .iter()
            .map(|(k, v)| format!("{k}={v}"))
            .collect();
        assert_eq!(command.kind, "SW2HW_MPT");
        assert_eq!(
            values.join(" "),
            "byte_0x3=0x1 key=set local_read=0x1 local_write=0x1 mio=0x1 region=0x1 status=0xf"
        );
    }
}
