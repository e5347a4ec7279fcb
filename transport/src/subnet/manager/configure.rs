//! The second half of a sweep: addresses and routes, then every link armed, then every link active.

use bareverbs_hal::Instant;

use bareverbs_mlx4::PortCapabilities;

use super::fabric::ROOT;
use super::{Failure, Manager, Reply, ownership};
use crate::wire::smp::{
    FIRST_MULTICAST_LID, LinearForwarding, MulticastBlock, MulticastForwarding, PortInfo,
    SwitchInfo, attribute, port_state,
};
use crate::wire::{method, view, view_mut};

const LIDS_PER_BLOCK: u16 = size_of::<LinearForwarding>() as u16;
const PORTS_PER_MASK: u8 = u16::BITS as u8;
/// The code for "VL0 only", which is all that service level 0 needs.
const ONE_LANE: u8 = 1;

/// One thing to set for a station.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Job {
    /// The parent switch's end of the uplink.
    Uplink,
    /// A switch's own end of it.
    Entry,
    /// The port that has the LID.
    Address,
    SwitchInfo,
    Linear {
        block: u16,
    },
    Multicast {
        position: u8,
    },
}

#[derive(Clone, Copy)]
pub(super) struct Step {
    /// The state that this pass brings links to.
    target: u8,
    station: usize,
    job: Job,
    /// Ports and `SwitchInfo` are read, changed and written back.
    reading: bool,
}

impl Manager {
    pub(super) fn begin_configuring(&mut self, now: Instant) {
        let first = self.first_job(port_state::ARMED, self.fabric.stations.len());
        self.begin_job(now, first);
    }

    pub(super) fn configured(&mut self, now: Instant, step: Step, reply: Reply<'_>) {
        let go_on = match reply {
            // Another manager may have started since the discovery.
            Ok(data) if step.reading && step.job == Job::Address => {
                self.check_owner(step.station, view(data))
            }
            Err(Failure::Unanswered) => {
                Err(self.no_answer(self.fabric.stations[self.recipient(step)].uplink))
            }
            _ => Ok(()),
        };
        if let Err(stop) = go_on {
            self.fabric.changed = true;
            return self.stop(now, stop);
        }
        match reply {
            Ok(data) if step.reading => {
                let mut data = *data;
                let needed = match step.job {
                    Job::SwitchInfo => self.edit_switch(view_mut(&mut data)),
                    _ => self.edit_port(step, view_mut(&mut data)),
                };
                if needed {
                    return self.write(step, &data);
                }
            }
            Ok(_) => {}
            Err(_) => (self.fabric.changed, self.unfinished) = (true, true),
        }
        self.begin_job(now, self.job_after(step));
    }

    /// The first job of the last station before `end`. The own port thus becomes active last.
    fn first_job(&self, target: u8, end: usize) -> Option<Step> {
        let stations = &self.fabric.stations;
        let station = stations[..end]
            .iter()
            .rposition(|station| station.present && !station.silent)?;
        let job = match stations[station].uplink {
            Some(hop) if hop.station != ROOT => Job::Uplink,
            _ if stations[station].switch_ports.is_some() => Job::Entry,
            _ => Job::Address,
        };
        Some(Step {
            target,
            station,
            job,
            reading: true,
        })
    }

    fn job_after(&self, step: Step) -> Option<Step> {
        let arming = step.target == port_state::ARMED;
        let job = match (step.job, self.fabric.stations[step.station].switch_ports) {
            (Job::Uplink, Some(_)) => Job::Entry,
            (Job::Uplink | Job::Entry, _) => Job::Address,
            (Job::Address, Some(_)) if arming => Job::SwitchInfo,
            (Job::SwitchInfo, _) => Job::Linear { block: 0 },
            (Job::Linear { block }, _) if block < self.fabric.highest_lid() / LIDS_PER_BLOCK => {
                Job::Linear { block: block + 1 }
            }
            (Job::Linear { .. }, _) => Job::Multicast { position: 0 },
            (Job::Multicast { position }, Some(ports)) if position < ports / PORTS_PER_MASK => {
                Job::Multicast {
                    position: position + 1,
                }
            }
            _ => {
                let next_pass = || {
                    self.first_job(port_state::ACTIVE, self.fabric.stations.len())
                        .filter(|_| arming)
                };
                return self.first_job(step.target, step.station).or_else(next_pass);
            }
        };
        Some(Step {
            job,
            reading: true,
            ..step
        })
    }

    fn begin_job(&mut self, now: Instant, step: Option<Step>) {
        let Some(step) = step else {
            return self.end_sweep(now);
        };
        let mut data = [0; 64];
        match step.job {
            Job::Linear { block } => {
                let ports = &mut view_mut::<LinearForwarding, _>(&mut data).ports;
                for (port, lid) in ports.iter_mut().zip(block * LIDS_PER_BLOCK..) {
                    *port = self.fabric.exit_port(step.station, lid);
                }
            }
            Job::Multicast { position } => {
                let ports = self
                    .fabric
                    .tree_ports(step.station)
                    .filter(|port| port / PORTS_PER_MASK == position);
                let mask = ports.fold(0, |mask, port| mask | 1 << (port % PORTS_PER_MASK));
                view_mut::<MulticastForwarding, _>(&mut data).masks[0].set(mask);
            }
            _ => {
                self.request_for(step, method::GET);
                return;
            }
        }
        self.write(step, &data);
    }

    fn write(&mut self, step: Step, data: &[u8; 64]) {
        *self.request_for(
            Step {
                reading: false,
                ..step
            },
            method::SET,
        ) = *data;
    }

    /// The station whose agent does the job.
    fn recipient(&self, step: Step) -> usize {
        match (step.job, self.fabric.stations[step.station].uplink) {
            (Job::Uplink, Some(hop)) => hop.station,
            _ => step.station,
        }
    }

    fn request_for(&mut self, step: Step, method: u8) -> &mut [u8; 64] {
        let station = &self.fabric.stations[step.station];
        let (attribute, modifier) = match (step.job, station.uplink) {
            (Job::Uplink, Some(hop)) => (attribute::PORT_INFO, hop.port.into()),
            (Job::Entry, _) => (attribute::PORT_INFO, station.entry_port.into()),
            (Job::Uplink | Job::Address, _) => {
                (attribute::PORT_INFO, self.own_port_of(step.station).into())
            }
            (Job::SwitchInfo, _) => (attribute::SWITCH_INFO, 0),
            (Job::Linear { block }, _) => (attribute::LINEAR_FORWARDING, block.into()),
            (Job::Multicast { position }, _) => {
                let block = MulticastBlock::new().with_position(position);
                (attribute::MULTICAST_FORWARDING, block.into_bits().get())
            }
        };
        let to = self.fabric.stations[self.recipient(step)].uplink;
        self.ask(
            super::Step::Configure(step),
            method,
            attribute,
            modifier,
            to,
        )
    }

    /// Returns whether it must be written back.
    fn edit_switch(&self, info: &mut SwitchInfo) -> bool {
        info.linear_top.set(self.fabric.highest_lid());
        // Zero means that the switch has no such limit.
        if info.multicast_top != 0 {
            info.multicast_top.set(FIRST_MULTICAST_LID);
        }
        true
    }

    /// Returns whether it must be written back.
    fn edit_port(&self, step: Step, info: &mut PortInfo) -> bool {
        let station = &self.fabric.stations[step.station];
        let has_link = step.job != Job::Address || station.switch_ports.is_none();
        let moves = info.states.logical() + 1 == step.target;
        info.states.set_logical(if moves {
            step.target
        } else {
            port_state::UNCHANGED
        });
        info.states.set_physical(port_state::UNCHANGED);
        info.states.set_link_down_default(port_state::UNCHANGED);
        info.timing.set_reregister(false);
        if step.target == port_state::ACTIVE {
            return moves;
        }
        if moves && has_link {
            info.lanes.set_neighbor_mtu(self.fabric.mtu.code());
            info.limits.set_operational_lanes(ONE_LANE);
        }
        let (lid, manager_lid) = (station.lid.get(), self.fabric.stations[ROOT].lid.get());
        let addressed =
            info.lid == lid && info.manager_lid == manager_lid && ownership::is_marked(info);
        if step.job != Job::Address || addressed {
            return moves;
        }
        log!(info, "giving LID {} to {}", station.lid, station.guid);
        // Groups that another manager made are gone.
        info.timing
            .set_reregister(!moves && info.offers(PortCapabilities::REREGISTRATION));
        info.lid.set(lid);
        info.manager_lid.set(manager_lid);
        ownership::mark(info);
        true
    }
}
