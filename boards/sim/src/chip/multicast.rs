//! The table of groups: InfiniBand multicast, and Ethernet addresses when they are steered by it.
//!
//! The driver keeps the hash chains, and the card only follows them.

use std::collections::BTreeMap;

use bitfield_struct::bitfield;
use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, Immutable, KnownLayout};

use super::icm::Table;
use super::port::{Gid, Mac};
use super::{Chip, Command, Outcome};
use crate::wire::ethernet::is_multicast;
use crate::{Rule, Status};

const INFINIBAND: u8 = 0;
const ETHERNET: u8 = 1;
const NEXT_SHIFT: u32 = 6;

/// A QP that a packet is to be copied to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Member {
    pub(crate) qp: u32,
    /// The QP does not want what it sent itself.
    pub(crate) block_loopback: bool,
}

#[derive(FromBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Entry {
    next: U32,
    summary: U32,
    _reserved: [u8; 8],
    gid: Gid,
    members: [U32],
}

#[bitfield(u32)]
struct Summary {
    #[bits(24)]
    members: usize,
    #[bits(6)]
    __: u8,
    #[bits(2)]
    protocol: u8,
}

#[bitfield(u32)]
struct MemberWord {
    #[bits(24)]
    qp: u32,
    #[bits(6)]
    __: u8,
    block_loopback: bool,
    __: bool,
}

impl Entry {
    fn summary(&self) -> Summary {
        Summary::from_bits(self.summary.get())
    }

    fn next(&self) -> u32 {
        self.next.get() >> NEXT_SHIFT
    }

    fn members(&self) -> Vec<Member> {
        let words = self
            .members
            .iter()
            .take(self.summary().members())
            .map(|word| MemberWord::from_bits(word.get()));
        words
            .map(|word| Member {
                qp: word.qp(),
                block_loopback: word.block_loopback(),
            })
            .collect()
    }
}

#[derive(Debug, Default)]
pub(super) struct Groups {
    /// 1 if the model makes every group collide.
    buckets: u32,
    pub(super) steer_ethernet: bool,
    /// The entries that have been written. The rest are zero.
    entries: BTreeMap<u32, Vec<u8>>,
    /// Who receives frames that match no entry, by port and by whether they are unicast.
    promiscuous: BTreeMap<(u8, bool), Vec<Member>>,
}

impl Groups {
    pub(super) fn new(buckets: u32, steer_ethernet: bool) -> Self {
        Self {
            buckets,
            steer_ethernet,
            ..Self::default()
        }
    }

    /// The real function is unknown, and a driver has no need to know it.
    fn hash(&self, gid: &Gid) -> u32 {
        crc32fast::hash(gid) % self.buckets.max(1)
    }

    fn entry(&self, index: u32) -> Option<&Entry> {
        Entry::ref_from_bytes(self.entries.get(&index)?).ok()
    }

    fn find(&self, gid: &Gid, protocol: u8) -> Option<Vec<Member>> {
        let next = |entry: &&Entry| self.entry(Some(entry.next()).filter(|&next| next != 0)?);
        // The bound ends a chain that loops.
        let mut chain =
            std::iter::successors(self.entry(self.hash(gid)), next).take(self.entries.len());
        let matches = |entry: &&Entry| {
            entry.gid == *gid
                && entry.summary().protocol() == protocol
                && entry.summary().members() > 0
        };
        chain.find(matches).map(Entry::members)
    }

    pub(super) fn ethernet_members(&self, port: u8, address: &Mac) -> Option<Vec<Member>> {
        self.find(&ethernet_gid(port, address), ETHERNET)
    }

    pub(super) fn frame_receivers(&self, port: u8, destination: &Mac) -> Vec<Member> {
        let promiscuous = self.promiscuous.get(&(port, !is_multicast(*destination)));
        self.ethernet_members(port, destination)
            .or_else(|| promiscuous.cloned())
            .unwrap_or_default()
    }
}

/// What stands for a port's Ethernet address in the table.
pub(super) fn ethernet_gid(port: u8, address: &Mac) -> Gid {
    let mut gid = [0; 16];
    gid[5] = port;
    gid[7] = u8::from(!is_multicast(*address)) << 1;
    gid[10..].copy_from_slice(address);
    gid
}

impl Chip {
    /// The QPs attached to `mgid`, on either port.
    pub(crate) fn multicast_members(&self, mgid: &Gid) -> Vec<Member> {
        self.groups.find(mgid, INFINIBAND).unwrap_or_default()
    }

    pub(super) fn hash_group(&mut self, command: &Command) -> Outcome {
        let gid = self.input(command)?;
        Ok(self.groups.hash(&gid).into())
    }

    fn group_entry_bytes(&self) -> usize {
        self.icm
            .extent(Table::Multicast)
            .map_or(0, |extent| extent.entry_bytes as usize)
    }

    fn check_group_index(&mut self, command: &Command, index: u32) -> Result<(), Status> {
        if self.icm_is_mapped(Table::Multicast, index.into()) {
            return Ok(());
        }
        let message = format_args!(
            "{} names multicast entry {index}, which is outside the table or not mapped",
            command.opcode
        );
        Err(self.refuse(Status::BAD_INDEX, Rule::MulticastEntry, message))
    }

    pub(super) fn read_group(&mut self, command: &Command) -> Outcome {
        self.check_group_index(command, command.in_modifier)?;
        let entry = self.groups.entries.get(&command.in_modifier).cloned();
        self.output(
            command,
            &entry.unwrap_or_else(|| vec![0; self.group_entry_bytes()])[..],
        )
    }

    pub(super) fn write_group(&mut self, command: &Command) -> Outcome {
        const PROMISCUOUS: u8 = 1;
        const UNICAST: u32 = 1 << 1;
        let index = command.in_modifier;
        let mut bytes = vec![0; self.group_entry_bytes()];
        self.input_bytes(command, &mut bytes)?;
        let entry = Entry::ref_from_bytes(&bytes).map_err(|_| Status::INTERNAL_ERROR)?;
        let (members, room) = (entry.summary().members(), entry.members.len());
        if members > room {
            let message =
                format_args!("WRITE_MCG lists {members} members in an entry with room for {room}");
            return Err(self.refuse(Status::BAD_PARAMETER, Rule::MulticastEntry, message));
        }
        if command.op_modifier == PROMISCUOUS {
            let port = self.commanded_port(command, index >> 16)?.number;
            self.groups
                .promiscuous
                .insert((port, index & UNICAST != 0), entry.members());
            return Ok(0);
        }
        self.check_group_index(command, index)?;
        if entry.next() != 0 {
            self.check_group_index(command, entry.next())?;
        }
        self.groups.entries.insert(index, bytes);
        Ok(0)
    }
}
