//! Faults that are made of single frames.

use std::time::Duration;

use bareverbs::driver::LinkLayer;
use bareverbs::{Gid, Platform, PortStatus};
use bareverbs_sim::Direction;
use bareverbs_sim::wire::{
    Frame, GlobalRoute, LocalRoute, MacRoute, Opcode, Operation, Position, Route, Service,
    Transport,
};

use super::ledger::LONGEST;
use super::program::endpoint::STRANGER;
use super::world::World;

/// The key that endpoints have by default.
const QUEUE_KEY: u32 = 0x0123_4567;
/// Enough for a message to cross the switch, and too little for it to be sent again.
const CROSSING: Duration = Duration::from_micros(100);

impl<P: Platform + 'static> World<P> {
    /// Has a message to one of `victim`'s shared receives stop short of its last packet, and
    /// gives the end that has got the rest.
    pub(super) fn cut_message(&mut self, victim: usize) -> Option<usize> {
        let mut ends = self.stations[victim].program.ends.iter();
        let end = ends.find(|end| end.is_pooled() && self.stations[victim].is_up(end))?;
        let (number, qpn) = (end.number, end.id.qp().number().get());
        let (sender, index) = self.find(self.scene.ledger.peer(number)?)?;
        let cable = self.hardware[victim].cable.clone();
        cable.drop_when(move |_, frame| {
            frame.packet().is_ok_and(|packet| {
                let header = packet.transport;
                header.destination_qp == qpn
                    && header.opcode.operation == Operation::Send(Position::Last)
            })
        });
        (self.stations[sender].program).post(index, 1, Some(LONGEST), &mut self.scene);
        self.run(CROSSING, |_| false);
        cable.drop_when(|_, _| false);
        Some(number)
    }

    /// Sends `victim`'s endpoint a datagram from an address that is nobody's.
    pub(super) fn send_from_nowhere(&self, victim: usize, bytes: &[u8]) {
        let station = &self.stations[victim];
        let (Some(port), Some(target)) = (station.active_port(), &station.program.endpoint) else {
            return;
        };
        let mut header = datagram();
        header.destination_qp = target.connection.id().qp().number().get();
        (header.source_qp, header.queue_key) = (STRANGER.into(), QUEUE_KEY);
        let frame = Frame::build(&from_nowhere(port), &header, bytes);
        (self.hardware[victim].cable).inject(Direction::Backward, frame);
    }
}

fn from_nowhere(to: &PortStatus) -> Route {
    if to.link_layer == LinkLayer::InfiniBand {
        let local = LocalRoute {
            destination: to.lid.get(),
            source: STRANGER.into(),
            ..LocalRoute::default()
        };
        return Route::InfiniBand(local, None);
    }
    let link = MacRoute {
        destination: to.mac.octets(),
        source: [2, 0, 0, 0, 0, STRANGER],
        vlan_tag: None,
    };
    let global = GlobalRoute {
        destination: to.gid.octets(),
        source: (u128::from(Gid::DEFAULT_PREFIX) << 64 | u128::from(STRANGER)).to_be_bytes(),
        ..GlobalRoute::default()
    };
    Route::RoceV1(link, global)
}

/// A subnet manager's Set of PortInfo that changes the LID and leaves the state alone.
pub(super) fn set_lid(manager: u16, old: u16, new: u16) -> Frame {
    const SET_BY_LID: [u8; 4] = [1, 1, 1, 2];
    const PORT_INFO: u16 = 0x15;
    const MANAGEMENT_LANE: u8 = 15;
    /// By this, bareverbs managers know their own kind, and go on managing afterwards.
    const SUBNET_TIMEOUT: u8 = 14;
    let mut mad = [0; 256];
    mad[..4].copy_from_slice(&SET_BY_LID);
    mad[16..18].copy_from_slice(&PORT_INFO.to_be_bytes());
    let info = &mut mad[64..128];
    info[8..16].copy_from_slice(&Gid::DEFAULT_PREFIX.to_be_bytes());
    info[16..18].copy_from_slice(&new.to_be_bytes());
    info[18..20].copy_from_slice(&manager.to_be_bytes());
    info[51] = SUBNET_TIMEOUT;
    let route = LocalRoute {
        lane: MANAGEMENT_LANE,
        service_level: 0,
        destination: old,
        source: manager,
    };
    Frame::build(&Route::InfiniBand(route, None), &datagram(), &mad)
}

fn datagram() -> Transport {
    let mut transport = Transport::default();
    transport.partition_key = u16::MAX;
    transport.opcode = Opcode {
        service: Service::UnreliableDatagram,
        operation: Operation::Send(Position::Only),
    };
    transport
}
