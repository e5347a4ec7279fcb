//! What crosses the cable, and Ethernet frames of hosts that are not there.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};

use bareverbs_sim::wire::{Frame, Packet, Route};
use bareverbs_sim::{Direction, LinkLayer};

use crate::pair::Pair;

pub(crate) const FROM_CLIENT: Direction = Direction::Forward;
pub(crate) const FROM_SERVER: Direction = Direction::Backward;
pub(crate) const ARP: u16 = 0x0806;

pub(crate) struct Wiretap(Arc<Mutex<Vec<(Direction, Frame)>>>);

impl Wiretap {
    pub(crate) fn new(pair: &Pair) -> Self {
        Self::dropping(pair, |_, _| false)
    }

    /// It also records the frames that `is_lost`.
    pub(crate) fn dropping(
        pair: &Pair,
        mut is_lost: impl FnMut(Direction, &Frame) -> bool + Send + 'static,
    ) -> Self {
        let frames = Arc::<Mutex<Vec<_>>>::default();
        let tap = Self(frames.clone());
        pair.cable.drop_when(move |direction, frame| {
            frames.lock().unwrap().push((direction, frame.clone()));
            is_lost(direction, frame)
        });
        tap
    }

    /// How many of the frames that have not been taken are `wanted`.
    pub(crate) fn count(&self, wanted: impl Fn(&Frame) -> bool) -> usize {
        let frames = self.0.lock().unwrap();
        frames.iter().filter(|(_, frame)| wanted(frame)).count()
    }

    /// What has been sent in either direction since the last call.
    pub(crate) fn take_all(&self) -> Vec<(Direction, Frame)> {
        std::mem::take(&mut self.0.lock().unwrap())
    }

    /// What one side has sent since the last call for that side.
    pub(crate) fn take(&self, from: Direction) -> Vec<Frame> {
        let mut frames = self.0.lock().unwrap();
        let taken = frames.extract_if(.., |(direction, _)| *direction == from);
        taken.map(|(_, frame)| frame).collect()
    }
}

/// The different values that `read` finds in the RDMA packets among `frames`.
pub(crate) fn distinct<T: Ord>(frames: &[Frame], read: impl Fn(Packet<'_>) -> Option<T>) -> Vec<T> {
    let values = frames.iter().filter_map(|frame| read(frame.packet().ok()?));
    Vec::from_iter(std::collections::BTreeSet::from_iter(values))
}

/// The destination MAC and the VLAN tag of a RoCE packet.
pub(crate) fn link_header(packet: Packet<'_>) -> Option<([u8; 6], Option<u16>)> {
    match packet.route {
        Route::RoceV1(mac, _) | Route::RoceV2(mac, ..) => Some((mac.destination, mac.vlan_tag)),
        Route::InfiniBand(..) => None,
    }
}

pub(crate) fn ethernet(to: [u8; 6], from: [u8; 6], protocol: u16, payload: &[u8]) -> Frame {
    let mut bytes = [&to[..], &from, &protocol.to_be_bytes(), payload].concat();
    bytes.resize(bytes.len().max(60), 0);
    let layer = LinkLayer::Ethernet;
    Frame { layer, bytes }
}

/// The payload of an untagged frame of `protocol`.
pub(crate) fn payload(frame: &Frame, protocol: u16) -> Option<&[u8]> {
    (frame.bytes[12..14] == protocol.to_be_bytes()).then(|| &frame.bytes[14..])
}

/// A broadcast in which `mac` says that it has `address`.
pub(crate) fn announcement(mac: [u8; 6], address: Ipv4Addr) -> Frame {
    let (request, ip) = ([0, 1, 8, 0, 6, 4, 0, 1], address.octets());
    let arp = [&request[..], &mac, &ip, &[0; 6], &ip].concat();
    ethernet([0xff; 6], mac, ARP, &arp)
}

/// The sender's and the target's address in an ARP message.
pub(crate) fn arp_addresses(frame: &Frame) -> Option<[Ipv4Addr; 2]> {
    let arp = payload(frame, ARP)?;
    Some([14, 24].map(|at| Ipv4Addr::from(*arp[at..].first_chunk::<4>().unwrap())))
}
