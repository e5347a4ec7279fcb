//! A learning Ethernet switch that passes every VLAN.

use std::collections::BTreeMap;

use super::Outgoing;
use crate::wire::Frame;
use crate::wire::ethernet::{self, is_multicast};

/// A full table is emptied, so that a flood of addresses cannot exhaust memory.
const MOST_ADDRESSES: usize = 4096;

pub(in crate::fabric) struct EthernetSwitch {
    pub(in crate::fabric) ports: u8,
    pub(in crate::fabric) outgoing: Outgoing,
    learned: BTreeMap<[u8; 6], u8>,
}

impl EthernetSwitch {
    pub(in crate::fabric) fn new(ports: u8) -> Self {
        Self {
            ports,
            outgoing: Outgoing::new(),
            learned: BTreeMap::new(),
        }
    }

    pub(in crate::fabric) fn receive(&mut self, port: u8, frame: Frame) {
        let Some((route, ..)) = ethernet::split(&frame.bytes) else {
            return;
        };
        if self.learned.len() >= MOST_ADDRESSES {
            self.learned.clear();
        }
        self.learned.insert(route.source, port);
        match self
            .learned
            .get(&route.destination)
            .filter(|_| !is_multicast(route.destination))
        {
            Some(&known) if known == port => {}
            Some(&known) => self.outgoing.push_back((known, frame)),
            None => self.outgoing.extend(
                (1..=self.ports)
                    .filter(|&other| other != port)
                    .map(|other| (other, frame.clone())),
            ),
        }
    }
}
