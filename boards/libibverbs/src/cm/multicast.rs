//! Multicast groups. The port is in a group while any of its IDs is.

use alloc::vec::Vec;
use core::ffi::{c_int, c_void};
use core::net::IpAddr;
use core::task::Poll;

use bareverbs::driver::{Lid, QKey, Qpn};
use bareverbs::verbs_cm::PathRecord;
use bareverbs::{Gid, Group, Transport};

use super::abi::*;
use super::address::Address;
use super::{Cm, Event, Id, Stage, blocking, done, with_linux_errno};
use crate::abi::*;
use crate::call;
use crate::error::{Error, Result, ensure};
use crate::verbs::{ah, ibv_attach_mcast, ibv_detach_mcast};

#[derive(Clone, Copy)]
pub(super) struct Membership {
    address: Address,
    context: *mut c_void,
    only_sends: bool,
    standing: Standing,
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Asking,
    Joined(Gid, Lid),
    /// It keeps the group's names, if it had them, to be detached by.
    Failed(Option<(Gid, Lid)>),
}

impl Membership {
    fn group(&self) -> Group {
        /// Marks an IPv6 address as a GID that a subnet manager has given out.
        const ASSIGNED: u16 = 0xa01b;
        match (self.address, self.address.host()) {
            (Address::Ib { gid, .. }, _) => gid.into(),
            (_, IpAddr::V6(ip)) if ip.segments()[1] == ASSIGNED => Gid::from(ip).into(),
            (_, ip) => ip.into(),
        }
    }

    /// The names by which a queue pair is attached for it.
    fn attachment(&self) -> Option<(ibv_gid, u16)> {
        let (Standing::Joined(gid, lid) | Standing::Failed(Some((gid, lid)))) = self.standing
        else {
            return None;
        };
        (!self.only_sends).then(|| (ibv_gid { raw: gid.octets() }, lid.get()))
    }
}

impl Cm<'_> {
    fn join(&mut self, id: Id, new: Membership) -> Result<()> {
        let record = self.state.record(id);
        record.port()?;
        let why = "only a datagram ID that is bound, or has resolved an address, joins a group";
        record.expect(&[Stage::Bound, Stage::HasAddress], why)?;
        ensure(record.transport == Transport::Ud, EINVAL, why)?;
        ensure(
            new.address.host().is_multicast(),
            EINVAL,
            "that is no multicast address",
        )?;
        record.groups.push(new);
        self.state.asking.insert(id);
        Ok(())
    }

    fn ask_for(&mut self, id: Id, group: Group) -> Poll<Result<(PathRecord, QKey)>> {
        let record = self.state.record(id);
        let joined = (self.node.verbs_cm()).join_group(record.port()?, group, record.space);
        joined.map_err(with_linux_errno)
    }

    pub(super) fn advance_joins(&mut self, id: Id) -> Poll<()> {
        let mut all = Poll::Ready(());
        for index in 0..self.state.record(id).groups.len() {
            let member = self.state.record(id).groups[index];
            if member.standing == Standing::Asking {
                match self.ask_for(id, member.group()) {
                    Poll::Pending => all = Poll::Pending,
                    Poll::Ready(outcome) => self.report_membership(id, index, outcome),
                }
            }
        }
        all
    }

    /// A new subnet manager may refuse a group, or give it another LID.
    pub(super) fn check_groups(&mut self) {
        let members = (self.state.ids.iter()).flat_map(|(&id, record)| {
            let groups = record.groups.iter().copied().enumerate();
            groups.map(move |(index, member)| (id, index, member))
        });
        for (id, index, member) in Vec::from_iter(members) {
            let Standing::Joined(_, lid) = member.standing else {
                continue;
            };
            match self.ask_for(id, member.group()) {
                Poll::Ready(Ok((found, _))) if found.path.lid != lid => {
                    let moved = Error::new(ENETRESET, "the group has a new LID");
                    self.report_membership(id, index, Err(moved));
                }
                Poll::Ready(Err(error)) => self.report_membership(id, index, Err(error)),
                _ => self.check_soon(),
            }
        }
    }

    fn report_membership(&mut self, id: Id, index: usize, outcome: Result<(PathRecord, QKey)>) {
        let member = &mut self.state.record(id).groups[index];
        let mut event = Event::of_outcome(id, RDMA_CM_EVENT_MULTICAST_ERROR, outcome.map(drop));
        let mut parameters = rdma_ud_param {
            private_data: member.context,
            ..rdma_ud_param::default()
        };
        member.standing = match (outcome, member.standing) {
            (Ok((found, qkey)), _) => {
                event.public.event = RDMA_CM_EVENT_MULTICAST_JOIN;
                parameters.ah_attr = ah::from_path(&found.path);
                (parameters.qp_num, parameters.qkey) = (Qpn::MULTICAST.get(), qkey.get());
                Standing::Joined(found.destination, found.path.lid)
            }
            (Err(_), Standing::Joined(gid, lid)) => Standing::Failed(Some((gid, lid))),
            (Err(_), _) => Standing::Failed(None),
        };
        (event.public.param.ud, event.group) = (parameters, Some(member.address));
        self.post(event);
        self.check_soon();
    }

    fn leave(&mut self, id: Id, address: Address) -> Result<Membership> {
        let record = self.state.record(id);
        let index = record.groups.iter().position(|it| it.address == address);
        let unknown = Error::new(EADDRNOTAVAIL, "the ID has not joined that group");
        let gone = record.groups.remove(index.ok_or(unknown)?);
        let (port, space, group) = (record.port()?, record.space, gone.group());
        if let Some(channel) = &record.channel {
            (channel.events).withdraw(|event| event.owner == id && event.group == Some(address));
        }
        let mut others = (self.state.ids.values())
            .filter(|other| (other.port, other.space) == (Some(port), space))
            .flat_map(|other| &other.groups);
        if others.all(|other| other.group() != group) {
            self.node.verbs_cm().leave_group(port, group, space);
        }
        Ok(gone)
    }

    pub(super) fn leave_groups(&mut self, id: Id) {
        for member in self.state.record(id).groups.clone() {
            _ = self.leave(id, member.address);
        }
    }
}

impl Id {
    /// Has the ID's queue pair receive from a group that it has joined. None if it has left since.
    pub(super) fn attach_qp(self, address: Address) -> Option<Result<()>> {
        let member = self.locked(|cm| {
            let mut groups = cm.state.record(self).groups.iter();
            Ok(groups.find(|it| it.address == address).copied())
        });
        let qp = self.get().qp;
        Some(match member.ok()??.attachment().filter(|_| !qp.is_null()) {
            // SAFETY: it is the ID's.
            Some((gid, lid)) => done(unsafe { ibv_attach_mcast(qp, &gid, lid) }),
            None => Ok(()),
        })
    }
}

/// # Safety
///
/// As for `rdma_join_multicast`.
unsafe fn join(
    id: *mut rdma_cm_id,
    address: *const sockaddr,
    context: *mut c_void,
    only_sends: bool,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let (id, address) = unsafe { (Id::of(id)?, Address::read(address)?) };
    let new = Membership {
        address,
        context,
        only_sends,
        standing: Standing::Asking,
    };
    id.perform(|| id.locked(|cm| cm.join(id, new)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_join_multicast(
    id: *mut rdma_cm_id,
    address: *mut sockaddr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    blocking("rdma_join_multicast", || unsafe {
        join(id, address, context, false)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_join_multicast_ex(
    id: *mut rdma_cm_id,
    attributes: *mut rdma_cm_join_mc_attr_ex,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    blocking("rdma_join_multicast_ex", || unsafe {
        let given = call::input(attributes)?;
        let is_known = given.comp_mask < RDMA_CM_JOIN_MC_ATTR_RESERVED;
        ensure(is_known, EOPNOTSUPP, "the mask names an unknown attribute")?;
        let is_whole = given.comp_mask
            == RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS
            && given.join_flags <= RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER;
        ensure(
            is_whole,
            EINVAL,
            "a join needs an address, and one of the two flags",
        )?;
        join(
            id,
            given.addr,
            context,
            given.join_flags != RDMA_MC_JOIN_FLAG_FULLMEMBER,
        )
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_leave_multicast(
    id: *mut rdma_cm_id,
    address: *mut sockaddr,
) -> c_int {
    // SAFETY: the caller's promise.
    call::minus_one("rdma_leave_multicast", || unsafe {
        let (id, address) = (Id::of(id)?, Address::read(address)?);
        let (gone, qp) = (id.locked(|cm| cm.leave(id, address))?, id.get().qp);
        if let Some((gid, lid)) = gone.attachment().filter(|_| !qp.is_null()) {
            // It is not attached if the program has yet to collect the event.
            ibv_detach_mcast(qp, &gid, lid);
        }
        Ok(())
    })
}
