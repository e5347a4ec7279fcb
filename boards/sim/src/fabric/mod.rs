//! Cards, switches and the cables between them, on one clock.

mod agenda;
mod cable;
mod capture;
mod node;
mod stepping;
mod switch;

use std::io;
use std::path::Path;
use std::time::Duration;

use agenda::Agenda;
pub(crate) use agenda::Deadlines;
use cable::Wiring;
pub use cable::{Direction, Faults, Traffic};
pub(crate) use capture::Capture;
use node::Node;
use switch::ethernet::EthernetSwitch;
use switch::infiniband::InfiniBandSwitch;

use crate::card::EndPort;
use crate::rng::Rng;
use crate::wire::Frame;
use crate::{Card, LinkLayer};

/// A card, end port, switch or tap of a [`Fabric`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(usize);

impl NodeId {
    /// One of the node's ports, counted from 1.
    pub fn port(self, number: u8) -> Plug {
        Plug {
            node: self,
            port: number,
        }
    }
}

/// A port that a cable can be plugged into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Plug {
    pub(crate) node: NodeId,
    port: u8,
}

/// A cable of a [`Fabric`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CableId(usize);

/// Cards and cables with no host attached: the part that [`Simulation`](crate::Simulation) and the
/// vfio-user server share. Methods panic when given an ID of the wrong kind or of another fabric.
pub struct Fabric {
    now: Duration,
    rng: Rng,
    nodes: Vec<Node>,
    cables: Vec<Wiring>,
    /// By node and port: the cable there, and which way the port sends on it.
    sockets: Vec<Vec<Option<(usize, Direction)>>>,
    agenda: Agenda,
    capture: Option<Capture>,
    /// The cables that a capture is limited to.
    captured: Option<Vec<CableId>>,
}

impl Fabric {
    /// The most ports that a switch can have.
    pub const MOST_SWITCH_PORTS: u8 = 63;

    /// An empty fabric whose faults follow from `seed`.
    pub fn new(seed: u64) -> Self {
        Self {
            now: Duration::ZERO,
            rng: Rng::new(seed),
            nodes: Vec::new(),
            cables: Vec::new(),
            sockets: Vec::new(),
            agenda: Agenda::default(),
            capture: None,
            captured: None,
        }
    }

    fn add(&mut self, node: Node) -> NodeId {
        self.agenda.touch(self.nodes.len());
        self.nodes.push(node);
        self.sockets.push(Vec::new());
        NodeId(self.nodes.len() - 1)
    }

    /// A node at the present time, for the caller to change.
    fn touch(&mut self, id: NodeId) -> &mut Node {
        self.agenda.touch(id.0);
        let node = &mut self.nodes[id.0];
        node.set_time(self.now);
        node
    }

    /// Adds a card.
    pub fn add_card(&mut self, mut card: Card) -> NodeId {
        card.advance(self.now);
        self.add(Node::Card(Box::new(card)))
    }

    /// Adds a one-port node that the program stands behind, through [`Self::tap_send`] and
    /// [`Self::tap_receive`].
    pub fn add_tap(&mut self, layer: LinkLayer) -> NodeId {
        self.add(Node::Tap {
            layer,
            arrived: Default::default(),
        })
    }

    /// Adds an InfiniBand port with no host, which answers subnet management by itself.
    pub fn add_end_port(&mut self) -> Plug {
        const FIRST_GUID: u64 = 0x0002_c903_00e0_0000;
        let mut end = EndPort::new(FIRST_GUID + ((self.nodes.len() as u64) << 4));
        end.card.advance(self.now);
        self.add(Node::EndPort(Box::new(end))).port(1)
    }

    /// Makes an end port show a master subnet manager of this priority, or none.
    pub fn set_manager(&mut self, end_port: Plug, priority: Option<u8>) {
        match self.touch(end_port.node) {
            Node::EndPort(end) => end.set_manager(priority),
            _ => panic!("{end_port:?} is not an end port"),
        }
    }

    /// Reads an attribute of the subnet agent behind `plug`, or sets it to `new`. An error is the
    /// status that the agent's answer would carry.
    pub fn attribute(
        &mut self,
        plug: Plug,
        attribute: u16,
        modifier: u32,
        new: Option<[u8; 64]>,
    ) -> Result<[u8; 64], u16> {
        let answer = self
            .touch(plug.node)
            .attribute(plug.port, attribute, modifier, new);
        self.agenda.stirred.insert(plug.node.0);
        self.settle();
        answer.map_err(|refusal| refusal as u16)
    }

    /// Adds a switch. An InfiniBand one has to be set up by a subnet manager, like a real one.
    ///
    /// # Panics
    /// Unless it has 1 to 63 ports.
    pub fn add_switch(&mut self, layer: LinkLayer, ports: u8) -> NodeId {
        const FIRST_GUID: u64 = 0x0002_c902_00b0_0000;
        assert!(
            (1..=Self::MOST_SWITCH_PORTS).contains(&ports),
            "a switch has 1 to 63 ports"
        );
        let guid = FIRST_GUID + self.nodes.len() as u64;
        self.add(match layer {
            LinkLayer::InfiniBand => Node::InfiniBandSwitch(InfiniBandSwitch::new(guid, ports)),
            LinkLayer::Ethernet => Node::EthernetSwitch(EthernetSwitch::new(ports)),
        })
    }

    /// The card that `id` names.
    pub fn card_mut(&mut self, id: NodeId) -> &mut Card {
        match self.touch(id) {
            Node::Card(card) => card,
            _ => panic!("{id:?} is not a card"),
        }
    }

    /// Takes the next MSI-X vector that a card has fired. With MSI-X off, all are lost.
    pub(crate) fn take_interrupt(&mut self, card: NodeId) -> Option<u16> {
        let card = self.nodes[card.0].card_mut()?;
        let is_on = card.has_msix_on();
        std::iter::from_fn(|| card.take_interrupt()).find(|_| is_on)
    }

    /// Every card, in the order they were added.
    pub fn cards_mut(&mut self) -> impl Iterator<Item = &mut Card> {
        for index in 0..self.nodes.len() {
            self.touch(NodeId(index));
        }
        self.nodes.iter_mut().filter_map(|node| match node {
            Node::Card(card) => Some(&mut **card),
            _ => None,
        })
    }

    /// Joins two ports. [`Direction::Forward`] is from `first` to `second`.
    ///
    /// # Panics
    /// If a port does not exist or already has a cable.
    pub fn connect(&mut self, first: Plug, second: Plug) -> CableId {
        for plug in [first, second] {
            assert!(
                self.nodes[plug.node.0].layer(plug.port).is_some(),
                "there is no port {} to plug into",
                plug.port
            );
            assert!(
                self.cable_at(plug).is_none(),
                "port {} already has a cable",
                plug.port
            );
        }
        let cable = self.cables.len();
        for (plug, direction) in [first, second].into_iter().zip(Direction::BOTH) {
            let (sockets, port) = (&mut self.sockets[plug.node.0], usize::from(plug.port));
            sockets.resize(sockets.len().max(port + 1), None);
            sockets[port] = Some((cable, direction));
        }
        self.cables
            .push(Wiring::new([first, second], self.rng.next_u64()));
        self.update_carrier(cable);
        CableId(cable)
    }

    fn cable_at(&self, plug: Plug) -> Option<(usize, Direction)> {
        *self.sockets[plug.node.0].get(usize::from(plug.port))?
    }

    /// Makes a cable misbehave in one direction from now on.
    pub fn set_faults(&mut self, cable: CableId, direction: Direction, faults: Faults) {
        self.cables[cable.0].set_faults(direction, faults);
    }

    /// Pulls a cable out, losing what is on it, or plugs it back in.
    pub fn set_plugged(&mut self, cable: CableId, plugged: bool) {
        self.cables[cable.0].set_plugged(plugged);
        (self.agenda.arrivals).set(cable.0, self.cables[cable.0].next_arrival());
        self.update_carrier(cable.0);
    }

    /// What has been put on a cable in one direction.
    pub fn traffic(&self, cable: CableId, direction: Direction) -> Traffic {
        self.cables[cable.0].traffic(direction)
    }

    pub(crate) fn wiring(&mut self, cable: CableId) -> &mut Wiring {
        &mut self.cables[cable.0]
    }

    /// Puts a frame on a cable as if the port behind it had sent it.
    pub fn inject(&mut self, cable: CableId, direction: Direction, frame: Frame) {
        if let Some(capture) = &mut self.capture
            && self
                .captured
                .as_ref()
                .is_none_or(|only| only.contains(&cable))
        {
            capture.record(self.now, direction, &frame);
        }
        self.cables[cable.0].send(self.now, direction, frame);
        (self.agenda.arrivals).set(cable.0, self.cables[cable.0].next_arrival());
    }

    /// Sends a frame from a tap.
    pub fn tap_send(&mut self, tap: NodeId, frame: Frame) {
        self.send(tap.port(1), frame);
    }

    /// Takes the oldest frame that has reached a tap.
    pub fn tap_receive(&mut self, tap: NodeId) -> Option<Frame> {
        match &mut self.nodes[tap.0] {
            Node::Tap { arrived, .. } => arrived.pop_front(),
            _ => panic!("{tap:?} is not a tap"),
        }
    }

    fn send(&mut self, from: Plug, frame: Frame) {
        if let Some((cable, direction)) = self.cable_at(from) {
            self.inject(CableId(cable), direction, frame);
        }
    }

    /// Writes every frame put on any cable from now on to a pcap file, as it was sent.
    pub fn start_capture(&mut self, path: &Path) -> io::Result<()> {
        self.capture = Some(Capture::create(path)?);
        Ok(())
    }

    /// Leaves all but these cables out of captures.
    pub fn capture_only(&mut self, cables: Vec<CableId>) {
        self.captured = Some(cables);
    }

    /// Ends the capture, and reports the error that cut it short, if any.
    pub fn finish_capture(&mut self) -> io::Result<()> {
        self.capture.take().map_or(Ok(()), Capture::finish)
    }
}
