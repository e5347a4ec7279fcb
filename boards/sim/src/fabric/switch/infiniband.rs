//! An InfiniBand switch. Until a subnet manager has set it up, it forwards only directed routes.

use std::collections::BTreeMap;

use zerocopy::FromBytes;

use super::Outgoing;
use super::agent::Settings;
use crate::PortState;
use crate::wire::{Frame, Lrh, MANAGEMENT_LANE, MULTICAST_LIDS, PERMISSIVE_LID};

/// A forwarding entry that leads nowhere.
pub(super) const NO_PORT: u8 = 0xff;

pub(in crate::fabric) struct InfiniBandSwitch {
    pub(in crate::fabric) outgoing: Outgoing,
    pub(super) guid: u64,
    pub(super) lid: u16,
    /// Port 0 is the switch's own.
    pub(super) states: Vec<PortState>,
    /// A bit for each port whose link a manager has restarted, until the far end notices.
    pub(super) restarted: u64,
    /// The port for each unicast LID.
    pub(super) unicast: Vec<u8>,
    /// A bit for each port, by multicast LID.
    pub(super) multicast: BTreeMap<u16, u64>,
    pub(super) settings: Settings,
}

impl InfiniBandSwitch {
    pub(in crate::fabric) fn new(guid: u64, ports: u8) -> Self {
        let mut states = vec![PortState::Down; usize::from(ports) + 1];
        states[0] = PortState::Active;
        let (unicast, settings) = (
            vec![NO_PORT; MULTICAST_LIDS.start.into()],
            Settings::default(),
        );
        Self {
            outgoing: Outgoing::new(),
            guid,
            lid: 0,
            states,
            restarted: 0,
            unicast,
            multicast: BTreeMap::new(),
            settings,
        }
    }

    pub(in crate::fabric) fn ports(&self) -> u8 {
        self.states.len() as u8 - 1
    }

    pub(in crate::fabric) fn set_carrier(&mut self, port: u8, present: bool) -> bool {
        let state = &mut self.states[usize::from(port)];
        let changes = present == (*state == PortState::Down);
        if changes {
            *state = if present {
                PortState::Init
            } else {
                PortState::Down
            };
            self.report_link_change();
        }
        changes
    }

    pub(in crate::fabric) fn has_restarted(&self) -> bool {
        self.restarted != 0
    }

    pub(in crate::fabric) fn take_restart(&mut self, port: u8) -> bool {
        let restarted = self.restarted >> port & 1 != 0;
        self.restarted &= !(1 << port);
        restarted
    }

    /// The far end has taken the link's logical state through Down.
    pub(in crate::fabric) fn restart_link(&mut self, port: u8) {
        if self.states[usize::from(port)] > PortState::Init {
            self.states[usize::from(port)] = PortState::Init;
            self.report_link_change();
        }
    }

    pub(in crate::fabric) fn receive(&mut self, port: u8, frame: Frame) {
        let Ok((lrh, _)) = Lrh::read_from_prefix(&frame.bytes) else {
            return;
        };
        let (destination, managing) = (lrh.destination(), lrh.lane() == MANAGEMENT_LANE);
        if destination == PERMISSIVE_LID || destination == self.lid {
            if managing {
                self.manage(port, &frame);
            }
        } else if managing {
            self.forward(destination, frame, PortState::Init);
        } else if self.states[usize::from(port)] >= PortState::Armed {
            let members = self.multicast.get(&destination).copied().unwrap_or(0);
            for other in
                (1..=self.ports()).filter(|&other| other != port && members >> other & 1 != 0)
            {
                self.send(other, frame.clone(), PortState::Active);
            }
            self.forward(destination, frame, PortState::Active);
        }
    }

    /// Sends a frame towards a unicast LID.
    pub(super) fn forward(&mut self, lid: u16, frame: Frame, needs: PortState) {
        if let Some(&port) = self
            .unicast
            .get(usize::from(lid))
            .filter(|_| lid <= self.settings.highest_lid())
        {
            self.send(port, frame, needs);
        }
    }

    pub(super) fn send(&mut self, port: u8, frame: Frame, needs: PortState) {
        if port != 0
            && self
                .states
                .get(usize::from(port))
                .is_some_and(|&state| state >= needs)
        {
            self.outgoing.push_back((port, frame));
        }
    }
}
