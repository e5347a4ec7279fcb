//! Which partition a connection may use, and each datagram endpoint's entry in the P_Key table.
//!
//! A connection gets its entry with its route. An endpoint has one from the start, and is moved
//! when its first peer is in another partition, or when the subnet manager rewrites the table.

use bareverbs_hal::Platform;
use bareverbs_mlx4::{LinkLayer, PKey, PortNumber, PortState};

use super::Node;
use super::slots::Slot;
use crate::options::{Policy, Terms};
use crate::path::full_member;
use crate::{Closed, ConnectionState, DeviceError, Error, Transport};

/// The queue pair is paused, changed and resumed.
const MOVING_COMMANDS: usize = 3;
const HIGHEST_DSCP: u8 = 63;
const HIGHEST_PRIORITY: u8 = 7;
const NO_PRIORITIES: &str =
    "a priority is for Ethernet: on InfiniBand the subnet manager sets the service level";

impl Slot {
    /// The partition that it is tied to, by its options or by a peer that an endpoint has found.
    pub(super) fn partition(&self) -> Option<PKey> {
        let policy = &self.terms.policy;
        let found = (self.is_datagram() && self.was_connected).then_some(policy.entry.1);
        policy.partition.or(found)
    }
}

impl<P: Platform> Node<P> {
    /// Whether `port` is a member of `partition`; None until its subnet manager has made it active.
    #[doc(alias = "ibv_query_pkey")]
    pub fn is_in_partition(&self, port: PortNumber, partition: PKey) -> Option<bool> {
        self.knows_partitions(port)
            .then(|| self.check_partition(port, partition).is_ok())
    }

    /// Reads a table that has changed, and has the endpoints follow it.
    pub(super) fn follow_ports(&mut self) {
        for port in PortNumber::ALL {
            let table = &mut self.ports[port.index()].pkeys;
            if !table.is_current() {
                if table.read(&mut self.device, port) {
                    self.refresh_port(port);
                }
            } else if table.has_stale_indices && self.knows_partitions(port) {
                self.ports[port.index()].pkeys.has_stale_indices =
                    self.update_pkey_indices(port).is_err();
            }
        }
    }

    /// Whether the port's table is the one that its subnet manager means it to have.
    pub(super) fn knows_partitions(&self, port: PortNumber) -> bool {
        let is_active = |status: &crate::PortStatus| status.state == PortState::Active;
        self.ports[port.index()].pkeys.is_current() && self.device.port(port).is_ok_and(is_active)
    }

    /// Fails if the port is known not to be in `partition`.
    pub(super) fn check_partition(&self, port: PortNumber, partition: PKey) -> Result<(), Closed> {
        match self.ports[port.index()].pkeys.index_of(partition) {
            None if self.knows_partitions(port) => Err(Closed::NotInPartition { port, partition }),
            _ => Ok(()),
        }
    }

    /// Refuses options that `port` cannot serve.
    pub(super) fn check_policy(&self, policy: &Policy, port: PortNumber) -> Result<(), Error> {
        let why = match (self.port(port)?.link_layer, policy.partition) {
            (LinkLayer::InfiniBand, _) if policy.priority.is_some() => NO_PRIORITIES,
            (LinkLayer::Ethernet, Some(partition)) if partition != PKey::DEFAULT => {
                "an Ethernet port has VLANs, and no partition but the default one"
            }
            (_, Some(partition)) => return Ok(self.check_partition(port, partition)?),
            (_, None) => return Ok(()),
        };
        Err(DeviceError::Invalid(why).into())
    }

    /// Checks a new connection's options, and chooses the entry that its queue pair starts at.
    pub(super) fn initial_pkey_index(&mut self, terms: &mut Terms) -> Result<u8, Error> {
        self.port(terms.port)?;
        let mut ports = (PortNumber::ALL.into_iter()).filter_map(|port| self.port(port).ok());
        let has_ethernet = ports.any(|status| status.link_layer == LinkLayer::Ethernet);
        let policy = &mut terms.policy;
        let invalid = |why| Err(DeviceError::Invalid(why).into());
        if policy.partition.is_some_and(|key| key.partition() == 0) {
            return invalid("a partition is 1 to 0x7fff, with or without the membership bit");
        } else if policy.dscp > Some(HIGHEST_DSCP) {
            return invalid("a DSCP is 0 to 63");
        } else if policy.priority > Some(HIGHEST_PRIORITY) {
            return invalid("a priority is 0 to 7");
        } else if policy.priority.is_some() && !has_ethernet {
            return invalid(NO_PRIORITIES);
        } else if terms.offer.transport != Transport::Ud {
            // Which port it will use is known only when it connects or accepts.
            return Ok(0);
        }
        self.check_policy(policy, terms.port)?;
        let is_known = self.knows_partitions(terms.port);
        let table = &mut self.ports[terms.port.index()].pkeys;
        let partition = policy.partition.unwrap_or(table.preferred());
        policy.entry = (table.index_of(partition).unwrap_or(0), partition);
        table.has_stale_indices |= !is_known;
        Ok(policy.entry.0)
    }

    /// Whether an endpoint can send, and in the partition that it is meant for.
    pub(super) fn has_pkey_index(&self, slot: &Slot) -> bool {
        let (table, entry) = (
            &self.ports[slot.terms.port.index()].pkeys,
            slot.terms.policy.entry,
        );
        let is_due = !table.is_current() || table.index_of(entry.1) != Some(entry.0);
        slot.commands == 0 && !is_due
    }

    /// Has the endpoint at `index` send and receive in `partition`, once its commands have run.
    pub(super) fn set_endpoint_pkey(
        &mut self,
        index: usize,
        partition: PKey,
    ) -> Result<(), Closed> {
        let partition = full_member(partition);
        let slot = self.slots.at(index).ok_or(Closed::Here)?;
        let (qp, port, old) = (slot.id.qp(), slot.terms.port, slot.terms.policy.entry.0);
        let new = self.ports[port.index()].pkeys.index_of(partition);
        let new = new.ok_or(Closed::NotInPartition { port, partition })?;
        if new != old {
            log!(debug, "QP {} moves to partition {}", qp.number(), partition);
            let moved = self
                .reserve_commands(MOVING_COMMANDS)
                .and_then(|()| self.device.set_qp_pkey_index(qp, new));
            self.await_command(index, moved.map_err(Closed::Device)?);
        }
        self.slots.at(index).ok_or(Closed::Here)?.terms.policy.entry = (new, partition);
        Ok(())
    }

    /// Moves each endpoint to its partition's entry, and closes those whose partition is gone: their
    /// entry may now be another tenant's. An error means that the firmware is busy.
    fn update_pkey_indices(&mut self, port: PortNumber) -> Result<(), Closed> {
        let preferred = self.ports[port.index()].pkeys.preferred();
        for index in 0..self.slots.capacity() {
            let is_ours = |slot: &&mut Slot| slot.is_datagram() && slot.terms.port == port;
            let slot = self.slots.at(index).filter(is_ours);
            let Some(slot) = slot.filter(|slot| slot.ending.is_none()) else {
                continue;
            };
            let is_asking =
                matches!(slot.state, ConnectionState::Connecting) && slot.host.is_none();
            let asked_in = is_asking.then_some(slot.terms.policy.entry.1);
            let partition = slot.partition().or(asked_in).unwrap_or(preferred);
            match self.set_endpoint_pkey(index, partition) {
                Ok(()) => {}
                Err(busy @ Closed::Device(DeviceError::Busy)) => return Err(busy),
                Err(reason) => {
                    self.slots.fail(index, reason);
                    self.poll_again = true;
                }
            }
        }
        Ok(())
    }
}
