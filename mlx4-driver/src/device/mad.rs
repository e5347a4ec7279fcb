//! Making the management queues, and mending them.

use bareverbs_hal::{Bus, Platform, Table};

use crate::hca::commands_to_start;
use crate::hw::QpState;
use crate::memory::Chunks;
use crate::queue::mad::{MOST_QUEUES, Queue};
use crate::queue::{GRH_LEN, MadQueues, Qp, QpOptions, QueueSet, SetOptions};
use crate::verbs::options::Service;
use crate::verbs::wqe::CHUNK;
use crate::{Device, Error, LinkLayer, MAD_BYTES, Pending, Provisional, Psn, QKey};

impl<P: Platform> Provisional for MadQueues<P> {}

/// A subnet manager keeps few packets in flight to one port.
const SUBNET_DEPTH: u32 = 7;

/// Posts receives on a queue pair that has just been started, and so has room for them.
fn stock<P: Platform>(set: &mut QueueSet<P>, qp: Qp, buffers: &mut Chunks, count: u32) {
    for buffer in buffers.take(count as usize) {
        crate::queue::mad::repost(set, qp, buffer);
    }
}

impl<P: Platform> Device<P> {
    fn mad_buffers(&mut self, count: u32) -> Result<Chunks, Error> {
        let size =
            (GRH_LEN + MAD_BYTES).next_multiple_of(self.hca.platform.bus().sync_unit().max(CHUNK));
        Ok(self
            .allocate(count as usize * size)?
            .into_chunks(size)
            .map_err(|refused| refused.error)?)
    }

    /// Takes QP0 and QP1 of every port into use. QP1 can hold `depth` datagrams each way.
    ///
    /// Do this before [opening](Self::open_port) an InfiniBand port, which cannot answer its subnet
    /// manager without.
    pub fn open_management(&mut self, depth: u32) -> Result<Pending<MadQueues<P>>, Error> {
        self.ensure_running()?;
        let mut plan = heapless::Vec::<_, MOST_QUEUES, u8>::new();
        let (mut sends, mut receives) = (0u32, 0u32);
        for port in self.capabilities().ports() {
            let mut add = |service, send_depth, receive_depth| {
                _ = plan.push((port, service, send_depth, receive_depth));
                sends = sends.saturating_add(send_depth);
                receives = receives.saturating_add(receive_depth);
            };
            match self.hca.ports[port.index()].status.link_layer {
                LinkLayer::InfiniBand => add(Service::SubnetManagement, SUBNET_DEPTH, SUBNET_DEPTH),
                #[cfg(feature = "roce")]
                _ if self.capabilities().has(crate::Feature::RoceV2) => {
                    add(Service::GeneralServicesV2, depth.max(1), 0)
                }
                _ => {}
            }
            add(Service::GeneralServices, depth.max(1), depth.max(1));
        }
        Error::check_limit(
            "management datagrams in a queue",
            depth,
            self.capabilities().max_queue_entries,
        )?;
        self.reserve_commands(1 + plan.len() * commands_to_start(Service::GeneralServices))?;

        let pd = self.create_pd()?;
        let mut buffers = self.mad_buffers(sends + receives)?;
        let idle = Table::from_fn(self.table_memory(), sends as usize, |_| buffers.next())?;
        let options = SetOptions::new()
            .qps(plan.len() as u32)
            .requests(sends + receives + plan.len() as u32);
        let (mut pending, mut set) = self.create_queue_set(&options)?.into_parts()?;
        let mut queues = heapless::Vec::new();
        for (tag, &(port, service, sends, receives)) in (0..).zip(&plan) {
            let qkey = if service == Service::SubnetManagement {
                QKey::new(0)
            } else {
                QKey::GENERAL_SERVICES
            };
            let options = QpOptions::new(service, port, qkey)
                .send_depth(sends)
                .receive_depth(receives)
                .tag(tag);
            let (next, qp) = self.create_qp(&mut set, &pd, &options)?.into_parts()?;
            self.hca
                .tables
                .operations
                .merge(core::mem::replace(&mut pending, next));
            _ = queues.push(Queue { qp, port, service });
            stock(&mut set, qp, &mut buffers, receives);
        }
        Ok(pending.with(MadQueues {
            set,
            queues,
            idle_count: idle.len(),
            idle,
            psn: Psn::new(0),
            lanes: [[0; 16]; 2],
            depth,
            needs_recovery: false,
        }))
    }
}

impl<P: Platform> MadQueues<P> {
    /// Follows the ports' virtual lanes, and puts a queue pair back to work after the card has
    /// failed a request on it. Call it after [`receive`](Self::receive); it is quick while all is
    /// well.
    #[inline]
    pub fn recover(&mut self, device: &mut Device<P>) -> Result<(), Error> {
        for (lanes, port) in self.lanes.iter_mut().zip(&device.hca.ports) {
            *lanes = port.status.virtual_lanes;
        }
        match self.needs_recovery {
            true => self.repair(device),
            false => Ok(()),
        }
    }

    fn repair(&mut self, device: &mut Device<P>) -> Result<(), Error> {
        if self.set.cq.signals.fault.get().is_some() {
            return self.replace(device);
        }
        let mut all_well = true;
        for &Queue { qp, .. } in &self.queues {
            let record = device.hca.record(qp)?;
            let (state, receives) = (record.state(), record.plan.receive_depth);
            let is_settled = device.hca.is_settled(record);
            all_well &= is_settled && state == QpState::ReadyToSend;
            // Their outcome shows in the state at a later call.
            match state {
                _ if !is_settled => {}
                QpState::SendError => drop(device.resume_qp(qp)?),
                QpState::Reset if self.set.is_drained(qp) => {
                    let mut buffers = device.mad_buffers(receives)?;
                    drop(device.restart_qp(&mut self.set, qp)?);
                    stock(&mut self.set, qp, &mut buffers, receives);
                }
                QpState::ReadyToSend | QpState::Reset => {}
                _ => drop(device.reset_qp(qp)?),
            }
        }
        self.needs_recovery = !all_well;
        Ok(())
    }

    /// Makes new queues in place of a broken set's, once those have given up their numbers.
    fn replace(&mut self, device: &mut Device<P>) -> Result<(), Error> {
        for &Queue { qp, .. } in &self.queues {
            if device.hca.record(qp).is_ok() {
                drop(device.destroy_qp(qp)?);
            }
        }
        if (self.queues.iter()).all(|queue| {
            device
                .hca
                .record_at(queue.qp.number())
                .is_none_or(|record| record.qp != queue.qp)
        }) {
            (_, *self) = device.open_management(self.depth)?.into_parts()?;
            // The old set may have been armed.
            self.arm();
        }
        Ok(())
    }
}
