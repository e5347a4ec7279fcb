//! Multicast groups, and Ethernet addresses, which the card looks up in the same table.
//!
//! The lower half of the table is a hash table whose chains overflow into the upper half. The
//! driver keeps the list of members and derives each entry from it, so it never reads one back.
//! A chain runs in order of entry number.

use bareverbs_hal::{OutOfTableMemory, Table, TableMemory};
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::hw::Opcode;
use crate::{Error, Gid, Qpn, ResourceKind};

pub(crate) const ENTRY_BYTES: u16 = size_of::<MgmEntry>() as u16;
/// iPXE found that a ConnectX-2 needs at least this many.
pub(crate) const BUCKETS: u16 = 128;
pub(crate) const TABLE_ENTRIES: u16 = 2 * BUCKETS;
/// What fits in the smallest entry that Linux allows.
pub(crate) const MEMBERS_PER_GROUP: usize = 24;
/// In a member's word: it does not get what it has sent itself.
const BLOCK_LOOPBACK_SHIFT: u32 = 30;
const NEXT_SHIFT: u32 = 6;
const PROTOCOL_SHIFT: u32 = 30;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, align(4))]
pub(crate) struct MgmEntry {
    next: U32,
    protocol_and_count: U32,
    _reserved: [u8; 8],
    address: [u8; 16],
    members: [U32; MEMBERS_PER_GROUP],
}

/// GET_OP_REQ's reply: the firmware asks for its own queue pairs to join or leave a group.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct SteeringRequest {
    _reserved0: [u8; 0x14],
    pub(crate) token: U16,
    _reserved1: [u8; 4],
    /// The command that it stands for, in 12 bits.
    kind: U16,
    _reserved2: [u8; 4],
    entry: MgmEntry,
}

impl SteeringRequest {
    const REMOVE: u32 = 1 << 24;

    /// None unless the request is understood.
    pub(crate) fn members(&self) -> Option<impl Iterator<Item = Membership>> {
        let word = self.entry.protocol_and_count.get();
        let qpns = self.entry.members.get(..(word % Self::REMOVE) as usize)?;
        let members = qpns.iter().map(move |qpn| Membership {
            address: Gid::new(self.entry.address),
            ethernet: word >> PROTOCOL_SHIFT == 1,
            blocks_loopback: false,
            qpn: Qpn::new(qpn.get()),
        });
        (self.kind.get() & 0xfff == Opcode::WriteMcg.code()).then_some(members)
    }

    pub(crate) fn is_removal(&self) -> bool {
        self.entry.protocol_and_count.get() & Self::REMOVE != 0
    }
}

/// A queue pair's wish to receive what is sent to an address.
#[derive(Clone, Copy)]
pub(crate) struct Membership {
    pub(crate) address: Gid,
    /// Whether `address` holds a port and a MAC address rather than a GID.
    pub(crate) ethernet: bool,
    pub(crate) blocks_loopback: bool,
    pub(crate) qpn: Qpn,
}

#[derive(Clone, Copy)]
struct Member {
    membership: Membership,
    bucket: u16,
    entry: u16,
    /// Its queue pair is gone, so it is due to leave.
    orphaned: bool,
}

pub(crate) struct Groups {
    members: Table<Option<Member>>,
    /// No later place has ever held a member.
    used: usize,
    orphans: bool,
}

impl Groups {
    pub(crate) const fn table_bytes(members: u32) -> usize {
        Table::<Option<Member>>::bytes_for(members as usize)
    }

    pub(crate) fn new(
        memory: &mut dyn TableMemory,
        members: u32,
    ) -> Result<Self, OutOfTableMemory> {
        Ok(Self {
            members: Table::from_fn(memory, members as usize, |_| None)?,
            used: 0,
            orphans: false,
        })
    }

    fn iter(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter_map(Option::as_ref)
    }

    fn chain(&self, bucket: u16) -> impl Iterator<Item = u16> {
        let members = self.iter().filter(move |member| member.bucket == bucket);
        members.map(|member| member.entry)
    }

    fn before(&self, bucket: u16, entry: u16) -> Option<u16> {
        self.chain(bucket).filter(|&other| other < entry).max()
    }

    fn after(&self, bucket: u16, entry: u16) -> Option<u16> {
        self.chain(bucket).filter(|&other| other > entry).min()
    }

    fn population(&self, entry: u16) -> usize {
        self.iter().filter(|member| member.entry == entry).count()
    }

    fn find(&self, membership: &Membership) -> Option<usize> {
        let matches = |Member {
                           membership: own, ..
                       }: &Member| {
            (own.qpn, own.ethernet) == (membership.qpn, membership.ethernet)
                && own.address == membership.address
        };
        let mut members = self.members.iter();
        members.position(|member| member.as_ref().is_some_and(matches))
    }

    /// What the card must hold in `entry`.
    pub(crate) fn entry(&self, entry: u16) -> MgmEntry {
        let mut layout = MgmEntry::new_zeroed();
        let mut count = 0;
        for member in self.iter().filter(|member| member.entry == entry) {
            let slot = &mut layout.members[count as usize];
            count += 1;
            let protocol = u32::from(member.membership.ethernet) << PROTOCOL_SHIFT;
            let next = self.after(member.bucket, entry).unwrap_or(0);
            let blocks = u32::from(member.membership.blocks_loopback) << BLOCK_LOOPBACK_SHIFT;
            *slot = (member.membership.qpn.get() | blocks).into();
            layout.address = member.membership.address.octets();
            layout.protocol_and_count = (protocol | count).into();
            layout.next = (u32::from(next) << NEXT_SHIFT).into();
        }
        layout
    }

    /// Adds a member whose address hashes to `bucket`, and gives the entries to write, in order.
    pub(crate) fn join(
        &mut self,
        membership: Membership,
        bucket: u16,
    ) -> Result<[Option<u16>; 2], Error> {
        if bucket >= BUCKETS {
            return Err(Error::BadReply {
                command: Opcode::MgidHash,
                field: "hash",
            });
        }
        if self.find(&membership).is_some() {
            return Ok([None; 2]);
        }
        let full = Error::Exhausted {
            resource: ResourceKind::MulticastAttachment,
            needed: 1,
            free: 0,
            capacity: self.usage().0,
        };
        let place = self.members.iter().position(Option::is_none).ok_or(full)?;
        let group = self.iter().find(|member| {
            let other = &member.membership;
            (other.address, other.ethernet) == (membership.address, membership.ethernet)
        });
        let entry = match group {
            Some(member) => member.entry,
            None if self.population(bucket) == 0 => bucket,
            None => (BUCKETS..TABLE_ENTRIES)
                .find(|&entry| self.population(entry) == 0)
                .ok_or(Error::Invalid(
                    "the card's multicast table is full: 128 groups already share a hash with another",
                ))?,
        };
        let population = self.population(entry) as u32;
        let limit = MEMBERS_PER_GROUP as u32;
        Error::check_limit("members of one group", population + 1, limit)?;
        // A new entry is written before the one that leads to it.
        let link = self.before(bucket, entry).filter(|_| population == 0);
        self.used = self.used.max(place + 1);
        self.members[place] = Some(Member {
            membership,
            bucket,
            entry,
            orphaned: false,
        });
        Ok([Some(entry), link])
    }

    /// Undoes a [`join`](Self::join) that the card has not heard of.
    pub(crate) fn forget(&mut self, membership: &Membership) {
        if let Some(place) = self.find(membership) {
            self.members[place] = None;
        }
    }

    /// Removes a member, and returns the one entry that has to be written for it.
    pub(crate) fn leave(&mut self, membership: &Membership) -> Option<u16> {
        let place = self.find(membership)?;
        let Member { bucket, entry, .. } = self.members[place].take()?;
        if self.population(entry) > 0 {
            return Some(entry);
        }
        if entry != bucket {
            return self.before(bucket, entry);
        }
        // The head of a chain cannot be unlinked, so the next group moves into it.
        let successor = self.after(bucket, entry);
        for member in self.members.iter_mut().filter_map(Option::as_mut) {
            if Some(member.entry) == successor {
                member.entry = bucket;
            }
        }
        Some(bucket)
    }

    /// Marks the memberships of `qpn`, or all of them, as due to end.
    pub(crate) fn orphan(&mut self, qpn: Option<Qpn>) {
        for member in self.members.iter_mut().take(self.used).flatten() {
            member.orphaned |= qpn.is_none_or(|qpn| qpn == member.membership.qpn);
            self.orphans |= member.orphaned;
        }
    }

    /// Removes one such member, as [`leave`](Self::leave) does.
    pub(crate) fn remove_orphan(&mut self) -> Option<u16> {
        if !self.orphans {
            return None;
        }
        let orphan = self.iter().find(|member| member.orphaned).copied();
        self.orphans = orphan.is_some();
        self.leave(&orphan?.membership)
    }

    /// Records that the card has lost its table.
    pub(crate) fn clear(&mut self) {
        self.members.fill(None);
    }

    /// Attachments in use, and attachments in all.
    pub(crate) fn usage(&self) -> (u32, u32) {
        (self.iter().count() as u32, self.members.len() as u32)
    }
}
