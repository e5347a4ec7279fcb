use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use zerocopy::IntoBytes;

use super::*;
use crate::wire::cm::{Number, Req};

const STRANGER_LID: u16 = 9;

/// Distinct requests from the stranger, made from a genuine one.
fn flood(pair: &mut Pair, model: &Mad, numbers: core::ops::Range<u32>) {
    for number in numbers {
        let mut mad = *model;
        let req = mad.body_mut::<Req>();
        (req.local_id, req.qpn) = (number.into(), Number::new().with_number(number));
        pair.server
            .receive(pair.now, &from_lid(STRANGER_LID), &mad, Mtu::Bytes4096);
        assert!(drain(&mut pair.server, pair.now).len() <= 1);
    }
}

#[test]
fn a_flood_of_requests_keeps_nobody_else_out() {
    // The flood runs into the backlog's limit first, then into the table's.
    for (backlog, connections) in [(4, 16), (16, 4)] {
        let mut pair = Pair::listening(&SERVICE, Transport::Rc, backlog, connections);
        let (_, established) = pair.connect(1);
        pair.start(&SERVICE, &offer(2), &[]);
        let req = pair.client_loses(&[REQ])[0];
        flood(&mut pair, &req, 0..500);
        pair.deliver_to_server(&req);
        flood(&mut pair, &req, 500..1000);

        let first_two = [(); 2].map(|()| {
            let id = pair.server.take_request(pair.listener).unwrap();
            pair.server
                .request(id)
                .unwrap()
                .terms
                .path
                .route
                .remote_lid
                .get()
        });
        assert!(first_two.contains(&CLIENT_LID));
        assert!(pair.server.open(&SERVICE, &offer(3), &[]).is_ok());
        assert_eq!(pair.server.state(established), State::Established);
    }
}

#[test]
fn a_stranger_who_knows_every_id_cannot_end_a_connection() {
    let mut pair = Pair::new();
    let client = pair.start(&SERVICE, &offer(1), &[]);
    let mut same_queue_pair = pair.client_sends(&[REQ])[0];
    same_queue_pair.body_mut::<Req>().local_id += 1;
    let server = pair.finish(client, 2);
    pair.client.disconnect(pair.now, client, &[]).unwrap();
    let dreq = pair.client_loses(&[DREQ])[0];
    let mut rej = dreq;
    rej.header.attribute.set(REJ);
    for mad in [dreq, rej, same_queue_pair] {
        pair.server
            .receive(pair.now, &from_lid(STRANGER_LID), &mad, Mtu::Bytes4096);
        assert_eq!(pair.server.state(server), State::Established);
    }
    pair.deliver_to_server(&rej);
    assert!(matches!(
        pair.server.state(server),
        State::Closed(Ending::Rejected(_))
    ));
}

#[derive(Clone, Debug)]
enum Action {
    Connect(u32, bool),
    /// The program does the next thing to one of its connections.
    Advance(usize),
    Release(usize),
    /// The newest message not yet delivered, or an old one again.
    Deliver(Option<usize>),
    /// An old message as another kind, with some bytes changed.
    Forge(usize, u16, Vec<(u8, u8)>),
    Wait(u8),
}

fn actions() -> impl Strategy<Value = Vec<(bool, Action)>> {
    let pick = 0..1000usize;
    let changes = prop::collection::vec(any::<(u8, u8)>(), 0..6);
    let action = prop_oneof![
        2 => (0..3u32, prop::bool::weighted(0.2)).prop_map(|(qpn, lookup)| Action::Connect(qpn, lookup)),
        6 => pick.clone().prop_map(Action::Advance),
        1 => pick.clone().prop_map(Action::Release),
        8 => prop::option::weighted(0.3, pick.clone()).prop_map(Action::Deliver),
        3 => (pick, REQ..=attribute::APR, changes).prop_map(|(at, kind, changes)| Action::Forge(at, kind, changes)),
        1 => (10..22u8).prop_map(Action::Wait),
    ];
    prop::collection::vec((any::<bool>(), action), 0..200)
}

const CAPACITY: usize = 4;

struct Side {
    cm: Cm,
    peer: Route,
    listeners: [ListenerId; 2],
    held: Vec<ConnectionId>,
    inbox: Vec<Mad>,
    delivered: usize,
}

impl Side {
    fn new(lid: u16, peer: u16) -> Self {
        let mut cm = boot(lid, CAPACITY, lid as u8);
        let listeners = [Transport::Rc, Transport::Ud]
            .map(|transport| cm.listen(&SERVICE, transport, 2).unwrap());
        Self {
            cm,
            peer: from_lid(peer),
            listeners,
            held: Vec::new(),
            inbox: Vec::new(),
            delivered: 0,
        }
    }

    fn act(&mut self, now: &mut Instant, action: Action) {
        let cm = &mut self.cm;
        match action {
            Action::Connect(qpn, lookup) => {
                let transport = if lookup { Transport::Ud } else { Transport::Rc };
                if let Ok(id) = cm.open(
                    &SERVICE,
                    &Offer {
                        transport,
                        ..offer(qpn)
                    },
                    &[],
                ) {
                    cm.start(
                        *now,
                        id,
                        &Path {
                            route: self.peer,
                            ..path()
                        },
                        None,
                    )
                    .unwrap();
                    self.held.push(id);
                }
            }
            Action::Advance(at) => {
                self.held.extend(
                    self.listeners
                        .iter()
                        .find_map(|&listener| cm.take_request(listener)),
                );
                let Some(&id) = self.held.get(at % self.held.len().max(1)) else {
                    return;
                };
                let transport = cm.request(id).unwrap().transport;
                match cm.state(id) {
                    State::Requested => {
                        _ = cm
                            .accept(
                                id,
                                &Offer {
                                    transport,
                                    ..offer(at as u32 % 3)
                                },
                                &[],
                            )
                            .unwrap()
                    }
                    State::Accepted => cm.reply(*now, id).unwrap(),
                    State::Replied => cm.confirm(id, &[]).unwrap(),
                    State::Established | State::DisconnectRequested => {
                        cm.disconnect(*now, id, &[]).unwrap()
                    }
                    _ => {}
                }
            }
            Action::Release(at) if !self.held.is_empty() => {
                cm.release(*now, self.held.swap_remove(at % self.held.len()))
            }
            Action::Deliver(None) if self.delivered < self.inbox.len() => {
                cm.receive(
                    *now,
                    &self.peer,
                    &self.inbox[self.delivered],
                    Mtu::Bytes4096,
                );
                self.delivered += 1;
            }
            Action::Deliver(Some(at)) if !self.inbox.is_empty() => {
                cm.receive(
                    *now,
                    &self.peer,
                    &self.inbox[at % self.inbox.len()],
                    Mtu::Bytes4096,
                );
            }
            Action::Forge(at, kind, changes) => {
                let mut mad = self
                    .inbox
                    .get(at % self.inbox.len().max(1))
                    .copied()
                    .unwrap_or_default();
                mad.header.attribute.set(kind);
                changes
                    .into_iter()
                    .for_each(|(offset, byte)| mad.as_mut_bytes()[usize::from(offset)] = byte);
                cm.receive(*now, &self.peer, &mad, Mtu::Bytes2048);
            }
            Action::Wait(exponent) => *now += timers::duration(exponent),
            _ => {}
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 200, ..Default::default() })]

    #[test]
    fn no_order_of_genuine_and_forged_messages_leaks_a_slot(script in actions()) {
        let mut now = Instant::ZERO;
        let mut sides = [Side::new(CLIENT_LID, SERVER_LID), Side::new(SERVER_LID, CLIENT_LID)];
        for (second, action) in script {
            let side = &mut sides[usize::from(second)];
            side.act(&mut now, action);
            while let Some(id) = side.cm.next_change() {
                prop_assert!(side.held.contains(&id));
            }
            let sent = drain(&mut side.cm, now);
            sides[usize::from(!second)].inbox.extend(sent);
        }
        for Side { mut cm, held, listeners, .. } in sides {
            let (mut now, limit) = (now, now + Duration::from_secs(3600));
            held.into_iter().for_each(|id| cm.release(now, id));
            while cm.deadline() != Instant::NEVER {
                now = now.max(cm.deadline());
                prop_assert!(now < limit);
                drain(&mut cm, now);
            }
            prop_assert!(!listeners.iter().any(|&listener| cm.has_request(listener)));
            prop_assert_eq!(core::iter::from_fn(|| cm.lists.pop(List::Vacant)).count(), CAPACITY);
        }
    }
}
