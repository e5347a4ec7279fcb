//! Undoing bring-up, on a card that cooperates.

use bareverbs_hal::Platform;

use super::Cx;
use super::run::take_back;
use crate::cmd::Command;
use crate::event::event_mask;
use crate::hca::Phase;
use crate::hw::{Opcode, PAGE};
use crate::icm::REGIONS;
use crate::owned::Number;
use crate::{Error, PortNumber, ResourceKind, Stage};

/// In MAP_EQ's modifier.
const UNMAP_EVENTS: u32 = 1 << 31;

/// Objects that may outlive the device, in an order that takes users before what they use.
const LEFTOVERS: [ResourceKind; 5] = [
    ResourceKind::QueuePair,
    ResourceKind::SharedReceiveQueue,
    ResourceKind::CompletionQueue,
    ResourceKind::InterruptVector,
    ResourceKind::MemoryKey,
];

pub(super) async fn tear_down<P: Platform>(cx: &Cx<P>) -> Result<(), Error> {
    cx.with(|hca| {
        hca.tables.queues.close_all();
        hca.stage = Stage::Shutdown;
        hca.enter(Phase::Stopping);
    });
    for port in PortNumber::ALL {
        if cx.with(|hca| hca.ports[port.index()].is_open()) {
            cx.command(Command::new(Opcode::ClosePort, port.get().into()))
                .await?;
        }
    }
    for kind in LEFTOVERS {
        let mut searched = 0;
        while let Some((position, number)) =
            cx.with(|hca| hca.tables.numbers(kind).next_on_card(searched, |_| true))
        {
            take_back(cx, Number(kind, number)).await?;
            searched = position + 1;
        }
    }
    let (eqn, events) = cx.with(|hca| (hca.eq.number, event_mask(&hca.capabilities)));
    for command in &[
        Command::new(Opcode::ConfSpecialQp, 0),
        Command::new(Opcode::MapEq, UNMAP_EVENTS | eqn).in_param(events),
        Command::take_back(Opcode::Hw2SwEq, eqn),
        Command::new(Opcode::CloseHca, 0),
    ] {
        cx.command(*command).await?;
    }
    for region in (0..REGIONS).rev() {
        let (address, len) = cx.with(|hca| hca.icm.layout.region(region));
        cx.command(Command::new(Opcode::UnmapIcm, (len / PAGE) as u32).in_param(address))
            .await?;
    }
    for &opcode in &[Opcode::UnmapIcmAux, Opcode::UnmapFa] {
        cx.command(Command::new(opcode, 0)).await?;
    }
    cx.with(|hca| {
        hca.disable_interrupts();
        hca.card_has_stopped();
    });
    Ok(())
}
