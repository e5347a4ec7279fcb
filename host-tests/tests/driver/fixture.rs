//! Cards and links that are ready for a test. Declare the `Simulation` first, so that it outlives
//! the devices.

use std::time::Duration;

use bareverbs_hal::{Instant, Platform};
use bareverbs_mlx4::{Device, Event, Lid, MAD_BYTES, PortNumber, PortState, Profile};
use bareverbs_sim::{
    Cable, CardType, Host, Model, Opcode, SimCard, SimPlatform, Simulation, TracedCommand,
};

/// The LIDs that [`linked_pair`] gives its two ports.
pub(crate) const LIDS: [Lid; 2] = [Lid::new(1), Lid::new(2)];
pub(crate) const PORT: PortNumber = PortNumber::One;

/// A running card and its driver.
pub(crate) struct Running {
    pub(crate) card: SimCard,
    pub(crate) device: Device<SimPlatform>,
}

impl Running {
    pub(crate) fn new(card: SimCard, profile: &Profile) -> Self {
        let device = Device::open(card.platform(), profile).expect("the card starts");
        Self { card, device }
    }

    /// Shuts down, and checks that nothing of the card or the host is still held.
    pub(crate) fn finish(mut self) {
        assert_eq!(self.device.shutdown(), Ok(()));
        drop(self.device);
        assert_left_clean(&self.card);
    }
}

/// A ConnectX-3 with the smallest profile, whose port is closed.
pub(crate) fn running(sim: &Simulation) -> Running {
    Running::new(sim.add_card(CardType::ConnectX3), &Profile::minimal())
}

/// A card of `card_type` as `change` leaves its model, in an ordinary host.
pub(crate) fn card_with(
    sim: &Simulation,
    card_type: CardType,
    change: impl FnOnce(&mut Model),
) -> SimCard {
    let mut model = sim.next_model(card_type);
    change(&mut model);
    sim.add_card_with(model, Host::default())
}

/// Two cabled cards whose first ports are active, with [`LIDS`].
pub(crate) fn linked_pair(
    sim: &Simulation,
    card_type: CardType,
    profile: &Profile,
) -> ([Running; 2], Cable) {
    let mut pair = [(); 2].map(|()| Running::new(sim.add_card(card_type), profile));
    let cable = sim.connect(&pair[0].card, &pair[1].card);
    for end in &mut pair {
        open(&mut end.device, PORT);
    }
    for (end, lid) in pair.iter_mut().zip(LIDS) {
        activate(sim, &mut end.device, PORT, lid);
    }
    (pair, cable)
}

pub(crate) fn open<P: Platform>(device: &mut Device<P>, port: PortNumber) {
    let pending = device.open_port(port).unwrap();
    device.wait(pending).unwrap();
}

/// Does a subnet manager's job on an open, cabled InfiniBand port, through its own agent.
pub(crate) fn activate<P: Platform>(
    sim: &Simulation,
    device: &mut Device<P>,
    port: PortNumber,
    lid: Lid,
) {
    const ARMED: u8 = 3;
    const ACTIVE: u8 = 4;
    await_state(sim, device, port, PortState::NoManager);
    for state in [ARMED, ACTIVE] {
        set_port_info(device, port, |info| {
            info[16..18].copy_from_slice(&lid.get().to_be_bytes());
            info[18..20].copy_from_slice(&LIDS[0].get().to_be_bytes());
            info[32] = state;
        });
    }
    await_state(sim, device, port, PortState::Active);
}

/// A LID-routed subnet management request.
pub(crate) fn subnet_request(method: u8, attribute: u16, modifier: u32) -> [u8; MAD_BYTES] {
    let mut mad = [0; MAD_BYTES];
    mad[..4].copy_from_slice(&[1, 1, 1, method]);
    mad[16..18].copy_from_slice(&attribute.to_be_bytes());
    mad[20..24].copy_from_slice(&modifier.to_be_bytes());
    mad
}

/// Has the card's agent answer `mad`, and checks that it reports success.
pub(crate) fn ask_agent<P: Platform>(
    device: &mut Device<P>,
    port: PortNumber,
    mad: &[u8; MAD_BYTES],
) -> [u8; MAD_BYTES] {
    let pending = device.process_mad(port, mad, None).unwrap();
    let reply = device.wait(pending).unwrap();
    assert_eq!(reply[4..6], [0, 0], "the agent's status");
    reply
}

/// Reads the port's PortInfo and writes it back as `change` leaves it, by default in the same state.
pub(crate) fn set_port_info<P: Platform>(
    device: &mut Device<P>,
    port: PortNumber,
    change: impl FnOnce(&mut [u8]),
) {
    const PORT_INFO: u16 = 0x15;
    let request = |method| subnet_request(method, PORT_INFO, port.get().into());
    let mut set = request(2);
    set[64..128].copy_from_slice(&ask_agent(device, port, &request(1))[64..128]);
    let info = &mut set[64..128];
    info[32..34].fill(0);
    change(info);
    ask_agent(device, port, &set);
}

/// Polls as often as the device asks, until `done` or for `limit`. Says whether `done` held.
pub(crate) fn poll_until<P: Platform>(
    sim: &Simulation,
    device: &mut Device<P>,
    limit: Duration,
    mut done: impl FnMut(&mut Device<P>) -> bool,
) -> bool {
    let end: Instant = sim.now() + limit;
    loop {
        let next = device.poll(sim.now());
        if done(device) {
            return true;
        }
        if sim.now() >= end {
            return false;
        }
        sim.step(next.min(end));
    }
}

pub(crate) fn poll_for<P: Platform>(sim: &Simulation, device: &mut Device<P>, time: Duration) {
    poll_until(sim, device, time, |_| false);
}

/// Lets queued commands and the destruction of dropped resources run their course.
pub(crate) fn settle<P: Platform>(sim: &Simulation, device: &mut Device<P>) {
    poll_for(sim, device, Duration::from_millis(200));
}

pub(crate) fn await_state<P: Platform>(
    sim: &Simulation,
    device: &mut Device<P>,
    port: PortNumber,
    state: PortState,
) {
    let is_there = |device: &mut Device<P>| device.port(port).unwrap().state == state;
    let reached = poll_until(sim, device, Duration::from_secs(20), is_there);
    assert!(reached, "not {state}: {:?}", device.port(port));
}

pub(crate) fn events<P: Platform>(device: &mut Device<P>) -> Vec<Event> {
    std::iter::from_fn(|| device.next_event()).collect()
}

/// The commands that reach the card while `action` runs.
pub(crate) fn commands_during(card: &SimCard, action: impl FnOnce()) -> Vec<TracedCommand> {
    card.with(|card| {
        card.trace_commands();
        card.take_trace();
    });
    action();
    card.with(|card| card.take_trace())
}

/// The simulator's name for one of the driver's commands.
pub(crate) fn opcode(command: bareverbs_mlx4::Opcode) -> Opcode {
    Opcode(command.code())
}

/// The host has all its memory back, and the card is free for the next driver.
#[track_caller]
pub(crate) fn assert_left_clean(card: &SimCard) {
    let memory = card.memory_in_use();
    assert!(memory.is_empty(), "still in use: {memory:?}");
    assert!(!card.with(|card| card.holds_host_memory()));
    assert!(!card.with(|card| card.is_owned()));
}
