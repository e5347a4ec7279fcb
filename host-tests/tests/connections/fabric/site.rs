//! Two nodes on a fabric whose subnet manager is the test: it writes their ports' tables, and
//! answers their queries by opensm's rules.

use std::time::Duration;

use bareverbs::driver::queue::Destination;
use bareverbs::internals::wire::sa::{
    MemberRecord, Message, PathRecord, Selected, attribute, path_component, status,
};
use bareverbs::internals::wire::{Mad, method, view_mut};
use bareverbs::{
    Address, Closed, Config, ConnectionState, Error, Group, Listener, NodeState, Options, PKey,
    PortNumber,
};
use bareverbs_sim::wire::{Frame, LocalRoute, Route};
use bareverbs_sim::{Direction, PortState};
use zerocopy::{FromBytes, IntoBytes};

use crate::ip::addresses;
use crate::pair::{Connection, LIMIT, Pair, SimNode, small};
use crate::wiretap::{FROM_CLIENT, FROM_SERVER, Wiretap};

pub(super) const CLIENT: usize = 0;
pub(super) const SERVER: usize = 1;
pub(super) const LIDS: [u16; 2] = [0x10, 0x20];
const MANAGER_LID: u16 = 1;
const PORT_INFO: u16 = 0x15;
const PKEY_TABLE: u16 = 0x16;
const MTU_2048: u8 = 4;

pub(super) struct Site {
    pub(super) pair: Pair,
    tap: Wiretap,
    /// All but queries and their answers, for tests to read.
    pub(super) frames: Vec<(Direction, Frame)>,
    /// Each query, and who made it.
    pub(super) queries: Vec<(usize, Mad)>,
    tables: [Vec<u16>; 2],
    /// The partitions that have a broadcast group; all if None.
    pub(super) ipoib: Option<Vec<u16>>,
    /// It has the last word on each path record.
    pub(super) policy: fn(&mut PathRecord),
    pub(super) is_silent: bool,
    pub(super) refuses_programs_groups: bool,
    pub(super) group_lid: u16,
}

impl Site {
    /// With these P_Key tables, the client's first.
    pub(super) fn new(tables: [&[u16]; 2]) -> Self {
        Self::with(small(), tables, 0)
    }

    pub(super) fn with(config: Config, tables: [&[u16]; 2], lmc: u8) -> Self {
        let pair = Pair::starting(1, [config; 2], |model| model);
        let mut site = Self {
            tap: Wiretap::dropping(&pair, |_, frame| is_query(frame)),
            pair,
            frames: Vec::new(),
            queries: Vec::new(),
            tables: Default::default(),
            ipoib: None,
            policy: |_| {},
            is_silent: false,
            refuses_programs_groups: false,
            group_lid: 0xc000,
        };
        site.until_true(|pair| {
            [&pair.client, &pair.server].map(|node| node.state()) == [NodeState::Running; 2]
                && [&pair.client_card, &pair.server_card].map(|card| card.port_state(1))
                    == [Some(PortState::Init); 2]
        });
        for side in [CLIENT, SERVER] {
            site.set_table(side, tables[side]);
            for state in [PortState::Armed, PortState::Active] {
                site.set_port(side, |info| {
                    info[16..20]
                        .copy_from_slice([LIDS[side], MANAGER_LID].map(u16::to_be).as_bytes());
                    (info[32], info[34], info[36]) = (state as u8, lmc, MTU_2048 << 4);
                });
            }
        }
        site.pair.activate();
        site
    }

    fn plug(&self, side: usize) -> bareverbs_sim::Plug {
        [&self.pair.client_card, &self.pair.server_card][side].port(1)
    }

    fn set_port(&self, side: usize, change: impl FnOnce(&mut [u8; 64])) {
        let sim = &self.pair.sim;
        let mut info = sim.get_attribute(self.plug(side), PORT_INFO, 0).unwrap();
        // No change of state.
        info[32..34].fill(0);
        change(&mut info);
        sim.set_attribute(self.plug(side), PORT_INFO, 0, info)
            .unwrap();
    }

    pub(super) fn set_table(&mut self, side: usize, keys: &[u16]) {
        self.tables[side] = keys.to_vec();
        let mut table = keys.iter().map(|key| key.to_be()).collect::<Vec<_>>();
        table.resize(128, 0);
        for (block, bytes) in (0..).zip(table.as_bytes().as_chunks().0) {
            let set = self
                .pair
                .sim
                .set_attribute(self.plug(side), PKEY_TABLE, block, *bytes);
            set.unwrap();
        }
    }

    /// As a new manager does early in its first sweep.
    pub(super) fn ask_to_reregister(&self, side: usize) {
        self.set_port(side, |info| info[51] |= 0x80);
    }

    pub(super) fn node(&mut self, side: usize) -> &mut SimNode {
        [&mut self.pair.client, &mut self.pair.server]
            .into_iter()
            .nth(side)
            .unwrap()
    }

    pub(super) fn try_until<T>(
        &mut self,
        limit: Duration,
        mut done: impl FnMut(&mut Pair) -> Option<T>,
    ) -> Option<T> {
        let deadline = self.pair.sim.now() + limit;
        loop {
            let mut frames = Vec::new();
            let left = deadline.since(self.pair.sim.now());
            let outcome = self.pair.try_until(left, |pair| {
                frames = self.tap.take_all();
                done(pair)
                    .map(Some)
                    .or((!frames.is_empty()).then_some(None))
            });
            for (direction, frame) in frames {
                match is_query(&frame) {
                    true => self.serve(direction, &frame),
                    false if is_answer(&frame) => {}
                    false => self.frames.push((direction, frame)),
                }
            }
            if let Some(value) = outcome? {
                return Some(value);
            }
        }
    }

    #[track_caller]
    pub(super) fn until<T>(&mut self, done: impl FnMut(&mut Pair) -> Option<T>) -> T {
        self.try_until(LIMIT, done)
            .expect("it did not happen in time")
    }

    #[track_caller]
    pub(super) fn until_true(&mut self, mut done: impl FnMut(&mut Pair) -> bool) {
        self.until(|pair| done(pair).then_some(()));
    }

    pub(super) fn run_for(&mut self, time: Duration) {
        self.try_until(time, |_| None::<()>);
    }

    /// What one side has sent since the last call for that side.
    pub(super) fn sent(&mut self, from: Direction) -> Vec<Frame> {
        self.run_for(Duration::from_millis(1));
        let taken = self
            .frames
            .extract_if(.., |(direction, _)| *direction == from);
        taken.map(|(_, frame)| frame).collect()
    }

    fn serve(&mut self, direction: Direction, frame: &Frame) {
        let (packet, side) = (
            frame.packet().unwrap(),
            usize::from(direction == FROM_SERVER),
        );
        let mut mad = Mad::read_from_bytes(packet.payload).unwrap();
        self.queries.push((side, mad));
        let (is_path, is_leave) = (
            mad.header.attribute == attribute::PATH_RECORD,
            mad.header.method == method::DELETE,
        );
        let message = mad.body_mut::<Message>();
        let code = match is_path {
            _ if self.is_silent => return,
            true => self.find_path(
                side,
                message.components.get(),
                view_mut(&mut message.record),
            ),
            false if is_leave => 0,
            false => self.admit(side, view_mut(&mut message.record)),
        };
        mad.respond(code);
        let back = LocalRoute {
            source: MANAGER_LID,
            destination: LIDS[side],
            ..LocalRoute::default()
        };
        let mut transport = packet.transport;
        transport.partition_key = PKey::DEFAULT.get();
        let answer = Frame::build(&Route::InfiniBand(back, None), &transport, mad.as_bytes());
        self.pair
            .cable
            .inject([FROM_SERVER, FROM_CLIENT][side], answer);
    }

    fn keys(&self, side: usize) -> impl Iterator<Item = PKey> {
        self.tables[side].iter().map(|&key| PKey::new(key))
    }

    fn find_path(&self, from: usize, components: u64, record: &mut PathRecord) -> u16 {
        let cards = [&self.pair.client_card, &self.pair.server_card];
        let Some(to) = cards
            .iter()
            .position(|card| card.gid(1).octets() == record.destination_gid)
        else {
            return status::INVALID_GID;
        };
        let asked = PKey::new(record.selection.pkey());
        let shared = self
            .keys(from)
            .filter(|&own| self.keys(to).any(|other| own.matches(other)))
            .find(|own| {
                components & path_component::PKEY == 0 || own.partition() == asked.partition()
            });
        let Some(pkey) = shared else {
            return status::NO_RECORDS;
        };
        record.selection.set_pkey(pkey.get());
        record.selection.set_traffic_class(0);
        (record.source_lid, record.destination_lid) = (LIDS[from].into(), LIDS[to].into());
        record.quality.set_mtu(Selected::exactly(MTU_2048));
        record.packet_lifetime = Selected::exactly(14);
        (self.policy)(record);
        0
    }

    fn admit(&self, side: usize, record: &mut MemberRecord) -> u16 {
        const RDMA_CM_SIGNATURE: u8 = 1;
        let pkey = PKey::new(record.pkey.get());
        // opensm takes a limited key as it is, and then refuses the group to other limited members.
        assert!(pkey.is_full_member());
        let is_programs = record.group[3] == RDMA_CM_SIGNATURE;
        if !self.keys(side).any(|own| own.matches(pkey))
            || is_programs && self.refuses_programs_groups
        {
            return status::INVALID_REQUEST;
        }
        if self
            .ipoib
            .as_ref()
            .is_some_and(|with| !with.contains(&pkey.get()))
        {
            return status::INSUFFICIENT_COMPONENTS;
        }
        if !is_programs {
            record.qkey.set(0x0b1b);
        }
        (record.lid, record.mtu) = (self.group_lid.into(), Selected::exactly(MTU_2048));
        0
    }

    /// Gives each side an IPv4 and an IPv6 address, in a partition or in all.
    pub(super) fn add_addresses(&mut self, partitions: [Option<u16>; 2]) {
        for (side, partition) in partitions.into_iter().enumerate() {
            for address in addresses(side + 1) {
                let address = partition.map_or(address, |key| address.partition(PKey::new(key)));
                self.node(side).add_address(address).unwrap();
            }
        }
        self.until_true(|pair| {
            [&pair.client, &pair.server]
                .iter()
                .all(|node| node.ip_ready(PortNumber::One).unwrap())
        });
    }

    /// Connects, or looks a service up, and has the server accept.
    #[track_caller]
    pub(super) fn connect(
        &mut self,
        (client, server): (&Connection, &Connection),
        to: Address,
        listener: Listener,
    ) -> Result<(), Error> {
        self.pair.client.connect(client, to, b"")?;
        self.until(|pair| {
            if let Some(request) = pair.server.next_request(listener).unwrap()
                && let Err(error) = pair.server.accept(&request, server, b"")
            {
                return Some(Err(error));
            }
            match pair.client.connection_state(client).unwrap() {
                ConnectionState::Connected => Some(Ok(())),
                ConnectionState::Closed(why) | ConnectionState::LookupFailed(why) => {
                    Some(Err(why.into()))
                }
                _ => None,
            }
        })
    }

    /// Makes a reliable connection, moves a message, and says in which partition.
    #[track_caller]
    pub(super) fn talk(
        &mut self,
        options: &Options,
        to: Address,
        listener: Listener,
    ) -> Result<u16, Error> {
        let mut client = self.pair.client.open(options)?;
        let mut server = self.pair.server.open(&Options::new())?;
        self.connect((&client, &server), to, listener)?;
        self.pair.transfer(&mut client, &mut server, 5000);
        let partition = self.pair.client.agreed(&client)?.partition;
        assert_eq!(self.pair.server.agreed(&server)?.partition, partition);
        Ok(partition.get())
    }

    pub(super) fn talk_by_gid(&mut self, options: &Options) -> Result<u16, Error> {
        self.talk(options, self.pair.address(), self.pair.listener)
    }

    #[track_caller]
    pub(super) fn join(
        &mut self,
        side: usize,
        endpoint: &Connection,
        group: impl Into<Group> + Copy,
    ) -> Result<Destination, Error> {
        let joining = self.until(|pair| {
            let node = [&mut pair.client, &mut pair.server].into_iter().nth(side)?;
            Some(node.join_multicast(endpoint, group))
                .filter(|joined| !joined.as_ref().is_err_and(Error::is_busy))
        });
        self.node(side).wait(joining?)
    }
}

fn local_route(frame: &Frame) -> Option<LocalRoute> {
    match frame.packet().ok()?.route {
        Route::InfiniBand(local, _) => Some(local),
        _ => None,
    }
}

fn is_query(frame: &Frame) -> bool {
    local_route(frame).is_some_and(|local| local.destination == MANAGER_LID)
}

fn is_answer(frame: &Frame) -> bool {
    local_route(frame).is_some_and(|local| local.source == MANAGER_LID)
}

pub(super) fn not_in(partition: u16) -> Closed {
    Closed::NotInPartition {
        port: PortNumber::One,
        partition: PKey::new(partition),
    }
}
