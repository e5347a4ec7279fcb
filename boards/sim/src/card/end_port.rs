//! An InfiniBand port with no host: a card's firmware agents and nothing else.

use std::collections::VecDeque;
use std::time::Duration;

use crate::wire::{Frame, MANAGEMENT_LANE, PERMISSIVE_LID, Route};
use crate::{Card, CardType, DmaFault, HostMemory, Model, PortState};

struct NoHost;

impl HostMemory for NoHost {
    fn read(&mut self, address: u64, _: &mut [u8]) -> Result<(), DmaFault> {
        Err(DmaFault { address })
    }

    fn write(&mut self, address: u64, _: &[u8]) -> Result<(), DmaFault> {
        Err(DmaFault { address })
    }

    fn is_mapped(&self, _: u64, _: u64) -> bool {
        false
    }
}

/// It answers subnet management, and drops everything else.
pub(crate) struct EndPort {
    pub(crate) card: Card,
    pub(crate) outgoing: VecDeque<Frame>,
}

impl EndPort {
    pub(crate) fn new(node_guid: u64) -> Self {
        let mut model = Model::new(CardType::ConnectX3, 0);
        model.node_guid = node_guid;
        let mut card = Card::new(model, node_guid, NoHost);
        card.chip.ports[0].open = true;
        Self {
            card,
            outgoing: VecDeque::new(),
        }
    }

    pub(crate) fn receive(&mut self, now: Duration, frame: &Frame) {
        self.card.advance(now);
        let chip = &mut self.card.chip;
        let port = &chip.ports[0];
        if let Ok(packet) = frame.packet()
            && let Route::InfiniBand(local, _) = packet.route
            && port.state != PortState::Down
            && local.lane == MANAGEMENT_LANE
            && (local.destination == PERMISSIVE_LID || port.has_lid(local.destination))
        {
            self.outgoing.extend(chip.answer_packet(1, &packet));
        }
    }

    /// Shows a master subnet manager of this priority, or none.
    pub(crate) fn set_manager(&mut self, priority: Option<u8>) {
        let chip = &mut self.card.chip;
        chip.show_manager(priority);
        let lid = chip.ports[0].lid;
        if let Some((_, manager, trap)) = chip.take_trap() {
            self.outgoing
                .push_back(Frame::subnet_management(lid, manager, &trap));
        }
    }
}
