//! The `verbs` layer: the card's own queues, with no set.

use std::time::Duration;

use bareverbs_mlx4::verbs::{
    CompletionQueue, Gather, QpAttributes, QpMask, QueuePair, SendWr, SharedReceiveQueue, Wc,
    WrOpcode,
};
use bareverbs_mlx4::{ResourceKind, WindowKind};
use bareverbs_sim::{Fault, Status};

use super::rig::*;
use crate::fixture::poll_until;

type Cq = CompletionQueue<SimPlatform>;
type RawQp = QueuePair<SimPlatform>;

const TO_INIT: QpMask = (QpMask::STATE.union(QpMask::PORT))
    .union(QpMask::PKEY_INDEX)
    .union(QpMask::ACCESS_FLAGS);

fn to_rtr() -> QpMask {
    let peer = QpMask::AV | QpMask::PATH_MTU | QpMask::DEST_QPN | QpMask::RQ_PSN;
    QpMask::STATE | peer | QpMask::MAX_DEST_RD_ATOMIC | QpMask::MIN_RNR_TIMER
}

fn to_rts() -> QpMask {
    let patience = QpMask::TIMEOUT | QpMask::RETRY_CNT | QpMask::RNR_RETRY;
    QpMask::STATE | QpMask::SQ_PSN | patience | QpMask::MAX_QP_RD_ATOMIC
}

impl End<'_> {
    fn cq(&mut self, entries: u32) -> Cq {
        self.run(|device, _| Cq::create(device, entries))
    }

    fn raw(&mut self, options: &QpOptions, send_cq: &Cq, recv_cq: &Cq) -> RawQp {
        RawQp::create(&mut self.device, &self.pd, options, send_cq, recv_cq, None).unwrap()
    }

    fn modify(&mut self, qp: &RawQp, attributes: QpAttributes, mask: QpMask) -> Result<(), Error> {
        self.attempt(|device, _| device.modify_qp(qp.handle(), &attributes, mask))
    }

    #[track_caller]
    fn wc(&self, cq: &mut Cq) -> Wc {
        let wc = self.sim.run_until(Duration::from_secs(5), |_| cq.poll());
        wc.expect("an entry")
    }

    /// Connects `qp`, as `ibv_rc_pingpong` does, to a new queue pair in the set of `peer`.
    fn connect_raw(&mut self, qp: &RawQp, peer: &mut End<'_>) -> Qp {
        let theirs = peer.qp(&QpOptions::reliable().access(ALL_RIGHTS));
        let mut attributes = QpAttributes::new(QpState::Init);
        (attributes.access, attributes.route) = (ALL_RIGHTS, peer.route_to(theirs));
        for (state, mask) in [
            (QpState::Init, TO_INIT),
            (QpState::ReadyToReceive, to_rtr()),
            (QpState::ReadyToSend, to_rts()),
        ] {
            attributes.state = state;
            self.modify(qp, attributes, mask).unwrap();
        }
        let back = self.route_to(qp.handle());
        peer.run(|device, _| device.connect_qp(theirs, &back));
        theirs
    }
}

fn post(qp: &mut RawQp, requests: &[SendWr<'_>]) -> Result<(), (usize, PostError)> {
    // SAFETY: each test keeps its buffers until their requests have ended.
    unsafe { qp.post_send(requests) }.map_err(|refused| (refused.value, refused.error))
}

fn receive(qp: &mut RawQp, id: u64, buffer: &Buffer) -> Result<(), PostError> {
    // SAFETY: as for `post`.
    unsafe { qp.post_receive(id, &[buffer.into()]) }
}

fn send(id: u64, bytes: &[u8]) -> SendWr<'_> {
    SendWr::new(id, WrOpcode::Send(None), Gather::Inline(bytes))
}

#[test]
fn sends_and_receives_complete_on_queues_of_their_own() {
    let sim = Simulation::new(1);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (mut sends, mut receives) = (a.cq(8), a.cq(8));
    let mut qp = a.raw(&QpOptions::reliable(), &sends, &receives);
    let (theirs, sink) = (a.connect_raw(&qp, &mut b), a.empty(64));
    receive(&mut qp, 7, &sink).unwrap();
    b.receive(theirs, 0, 64);
    post(&mut qp, &[send(8, b"ping")]).unwrap();
    assert_eq!(b.bytes(0), b"ping");
    b.post(theirs, Request::send(b"pong").immediate(5));

    let wc = a.wc(&mut receives);
    assert_eq!(
        (wc.qpn, wc.opcode),
        (qp.handle().number(), Some(CompletionOpcode::Receive))
    );
    assert_eq!(
        (qp.complete(&wc), wc.len, wc.immediate),
        (Some(7), 4, Some(5))
    );
    assert_eq!(&sink[..4], b"pong");
    let wc = a.wc(&mut sends);
    assert_eq!((qp.complete(&wc), wc.status), (Some(8), Ok(())));
    assert_eq!(qp.complete(&wc), None);
    assert!(sends.poll().is_none() && receives.poll().is_none());
    drop((sends, receives, qp, sink));
    a.finish();
}

#[test]
fn one_shared_queue_serves_queue_pairs_on_different_completion_queues() {
    let sim = Simulation::new(2);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (mut cqs, pd) = ([a.cq(8), a.cq(8)], a.pd.clone());
    let mut srq =
        a.run(|device, _| SharedReceiveQueue::create(device, &pd, &SrqOptions::new(2), None));
    let (options, sinks) = (QpOptions::reliable(), [a.empty(8), a.empty(8)]);
    let qps = cqs
        .each_ref()
        .map(|cq| RawQp::create(&mut a.device, &pd, &options, cq, cq, Some(&srq)).unwrap());
    let theirs = qps.each_ref().map(|qp| a.connect_raw(qp, &mut b));
    // SAFETY: the buffers outlive the receives.
    let posted = [0, 1, 0].map(|id| unsafe { srq.post(id, &[(&sinks[id as usize]).into()]) });
    assert_eq!(posted, [Ok(()), Ok(()), Err(PostError::Full)]);
    a.run(|device, _| srq.arm(device, 2));
    assert_eq!(a.run(|device, _| srq.query_limit(device)), 2);

    for (id, which) in [(0, 1), (1, 0)] {
        b.post(theirs[which], Request::send(&[which as u8 + 1]));
        let wc = a.wc(&mut cqs[which]);
        let named = [
            None,
            Some(&qps[1 - which]),
            Some(&qps[which]),
            Some(&qps[which]),
        ];
        assert_eq!(
            named.map(|qp| srq.complete(&wc, qp)),
            [None, None, Some(id), None]
        );
        assert_eq!(sinks[id as usize][0], which as u8 + 1);
    }
    assert!(a.events().contains(&Event::SrqLimit(srq.handle().number())));
    let srq = srq.destroy(&mut a.device).unwrap_err().value;
    // The card must be asked in the other order.
    drop(cqs);
    a.idle();
    drop(qps);
    a.idle();
    a.run(|device, _| Ok(srq.destroy(device)?));
    drop((sinks, pd));
    assert_eq!(a.device.usage(ResourceKind::SharedReceiveQueue).used, 0);
    a.finish();
}

#[test]
fn a_list_of_requests_chosen_at_run_time_goes_with_one_doorbell() {
    use CompletionOpcode::*;
    let sim = Simulation::new(3);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let mut cq = a.cq(16);
    let mut qp = a.raw(&QpOptions::reliable().segments(2), &cq, &cq);
    let (theirs, target) = (a.connect_raw(&qp, &mut b), b.expose(&[0; 16]));
    let (word, text) = (target.remote(), target.remote().slice(8, 8).unwrap());
    let parts = [a.holding(b"gath"), a.holding(b"ered")];
    let sinks = [(); 3].map(|()| a.empty(8));
    let (gather, into) = (
        parts.each_ref().map(Segment::from),
        sinks.each_ref().map(|sink| [sink.into()]),
    );
    let mut requests = [
        SendWr::new(0, WrOpcode::Write(text, Some(9)), Gather::List(&gather)),
        SendWr::new(1, WrOpcode::FetchAdd(word, 40), Gather::List(&into[0])),
        SendWr::new(
            2,
            WrOpcode::CompareSwap(word, 40, 42),
            Gather::List(&into[1]),
        ),
        SendWr::new(3, WrOpcode::Read(text), Gather::List(&into[2])),
    ];
    requests[0].signalled = false;
    b.receive(theirs, 0, 8);
    let doorbells = a.card.counters().doorbells;
    post(&mut qp, &requests).unwrap();
    assert_eq!(a.card.counters().doorbells, doorbells + 1);

    for (id, opcode) in [(1, FetchAdd), (2, CompareSwap), (3, Read)] {
        let wc = a.wc(&mut cq);
        assert_eq!(
            (qp.complete(&wc), wc.opcode, wc.len),
            (Some(id), Some(opcode), 8)
        );
    }
    assert_eq!(
        (b.done(0).immediate(), target.read_u64(0)),
        (Some(9), Ok(42))
    );
    assert_eq!(
        (&sinks[1][..], &sinks[2][..]),
        (&40u64.to_ne_bytes()[..], &b"gathered"[..])
    );
}

#[test]
fn a_window_is_bound_and_invalidated_by_run_time_requests() {
    let sim = Simulation::new(4);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (mut cq, pd, buffer) = (a.cq(8), a.pd.clone(), a.empty(8));
    let mut qp = a.raw(&QpOptions::reliable(), &cq, &cq);
    let theirs = a.connect_raw(&qp, &mut b);
    let memory =
        a.run(|device, _| Ok(device.expose(&pd, buffer, Access::LOCAL_WRITE | Access::BIND)?));
    let window = a.run(|device, _| device.create_window(&memory, WindowKind::Type2));
    let key = bareverbs_mlx4::RemoteKey::new(window.key().get() ^ 1);
    let (slice, region) = (
        RemoteSlice {
            key,
            ..memory.remote()
        },
        memory.region().local_key(),
    );
    let bind = WrOpcode::Bind(slice, region, Access::REMOTE_WRITE, WindowKind::Type2);
    for (opcode, outcome) in [
        (bind, Ok(())),
        (WrOpcode::Invalidate(key), Err(Failure::RemoteAccess)),
    ] {
        post(&mut qp, &[SendWr::new(0, opcode, Gather::List(&[]))]).unwrap();
        let wc = a.wc(&mut cq);
        assert_eq!((qp.complete(&wc), wc.status), (Some(0), Ok(())));
        b.post(theirs, Request::write(b"x", slice));
        assert_eq!(b.next().status(), outcome);
    }
}

#[test]
fn a_request_that_cannot_be_posted_is_named_and_those_before_it_go() {
    let sim = Simulation::new(5);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let mut cq = a.cq(8);
    let mut qp = a.raw(&QpOptions::reliable().send_depth(2), &cq, &cq);
    assert_eq!(
        post(&mut qp, &[send(0, b"")]),
        Err((0, PostError::NotReady))
    );
    let (theirs, remote) = (a.connect_raw(&qp, &mut b), b.expose(&[0; 8]).remote());
    let (buffer, to) = (
        a.empty(8),
        Destination::new(&a.pd, &b.path(), theirs.number(), QKEY),
    );
    let (two, mut datagram) = ([Segment::from(&buffer); 2], send(0, b""));
    datagram.to = Some(&to);
    for (request, error) in [
        (
            send(0, &[0; 45]),
            PostError::InlineTooLong { len: 45, limit: 44 },
        ),
        (
            SendWr::new(0, WrOpcode::Read(remote), Gather::Inline(b"x")),
            PostError::InlineTooLong { len: 1, limit: 0 },
        ),
        (
            SendWr::new(0, WrOpcode::FetchAdd(remote, 1), Gather::List(&two)),
            PostError::TooManySegments { given: 2, limit: 1 },
        ),
        (datagram, PostError::Unsupported(Verb::Datagram)),
    ] {
        assert_eq!(post(&mut qp, &[request]), Err((0, error)));
    }
    (0..2).for_each(|id| b.receive(theirs, id, 8));
    let three = [send(0, b"a"), send(1, b"b"), send(2, b"c")];
    assert_eq!(post(&mut qp, &three), Err((2, PostError::Full)));
    assert_eq!([b.bytes(0), b.bytes(1)], [b"a", b"b"]);
    let wc = a.wc(&mut cq);
    assert_eq!(
        (qp.complete(&wc), post(&mut qp, &three[2..])),
        (Some(0), Ok(()))
    );
}

#[test]
fn a_datagram_queue_pair_takes_its_key_from_the_attributes() {
    let sim = Simulation::new(6);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (mut cq, sink) = (a.cq(8), a.empty(64));
    let mut qp = a.raw(&QpOptions::datagram(PORT, QKey::new(0)), &cq, &cq);
    let mut attributes = QpAttributes::new(QpState::Init);
    attributes.qkey = QKEY;
    for (state, mask) in [
        (
            QpState::Init,
            QpMask::PORT | QpMask::PKEY_INDEX | QpMask::QKEY,
        ),
        (QpState::ReadyToReceive, QpMask::empty()),
        (QpState::ReadyToSend, QpMask::SQ_PSN),
    ] {
        attributes.state = state;
        a.modify(&qp, attributes, QpMask::STATE | mask).unwrap();
    }
    let theirs = b.qp(&QpOptions::datagram(PORT, QKEY));
    b.receive(theirs, 0, 64);
    let (there, mut request) = (
        Destination::new(&a.pd, &b.path(), theirs.number(), QKEY),
        send(0, b"out"),
    );
    (request.to, request.signalled) = (Some(&there), false);
    post(&mut qp, &[request]).unwrap();
    assert_eq!(&b.bytes(0)[GRH_LEN..], b"out");

    receive(&mut qp, 1, &sink).unwrap();
    let back = Destination::new(&b.pd, &a.path(), qp.handle().number(), QKEY);
    b.post(theirs, Request::send(b"in").to(&back));
    let wc = a.wc(&mut cq);
    assert_eq!(
        (qp.complete(&wc), wc.sender.qpn(), wc.sender.lid()),
        (Some(1), theirs.number(), b.lid)
    );
}

#[test]
fn a_mask_that_does_not_fit_the_transition_is_refused_with_the_attributes_at_fault() {
    let sim = Simulation::new(7);
    let ([mut a, _b], _) = linked(&sim, CardType::ConnectX3);
    let cq = a.cq(8);
    let qp = a.raw(&QpOptions::reliable(), &cq, &cq);
    let [init, rtr, rts] =
        [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend].map(QpAttributes::new);
    assert_eq!(
        a.modify(&qp, rts, to_rts()),
        Err(Error::QpState(QpState::Reset))
    );
    let keyed = a.modify(&qp, init, TO_INIT | QpMask::QKEY);
    assert_eq!(keyed, Err(Error::UnexpectedAttributes(QpMask::QKEY)));
    a.modify(&qp, init, TO_INIT).unwrap();
    let short = a.modify(&qp, rtr, to_rtr() - QpMask::RQ_PSN - QpMask::PATH_MTU);
    assert_eq!(
        short.unwrap_err().to_string(),
        "this transition of the queue pair needs PATH_MTU | RQ_PSN"
    );
    let mut far = init;
    far.pkey_index = 200;
    assert!(matches!(
        a.modify(&qp, far, QpMask::PKEY_INDEX),
        Err(Error::Limit { what: "P_Keys", .. })
    ));
}

#[test]
fn a_drained_queue_pair_takes_new_timers_and_keeps_the_rest() {
    let sim = Simulation::new(8);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let cq = a.cq(8);
    let qp = a.raw(&QpOptions::reliable(), &cq, &cq);
    a.connect_raw(&qp, &mut b);
    let mut expected = a.run(|device, _| device.query_qp(qp.handle()));
    let mut attributes = QpAttributes::new(QpState::Paused);
    a.modify(&qp, attributes, QpMask::STATE).unwrap();
    a.idle();
    attributes.route = attributes
        .route
        .retries(2)
        .ack_timeout_code(20)
        .rnr_retries(1);
    a.modify(&qp, attributes, QpMask::RETRY_CNT | QpMask::TIMEOUT)
        .unwrap();
    (expected.state, expected.retries, expected.ack_timeout_code) = (QpState::Paused, 2, 20);
    assert_eq!(a.run(|device, _| device.query_qp(qp.handle())), expected);
}

#[test]
fn a_transition_behind_one_that_fails_meets_the_state_as_it_then_is() {
    let sim = Simulation::new(9);
    let ([mut a, b], _) = linked(&sim, CardType::ConnectX3);
    let qp = a.qp(&QpOptions::reliable());
    let route = b.route_to(qp);
    a.idle();
    a.card.inject(Fault::CommandFails {
        opcode: None,
        after: 0,
        status: Status::INTERNAL_ERROR,
    });
    let first = a.device.ready_to_receive(qp, &route).unwrap();
    let second = a.device.ready_to_send(qp, &route).unwrap();
    let retry = a.device.connect_qp(qp, &route).unwrap();
    assert!(matches!(a.device.wait(first), Err(Error::Command { .. })));
    assert_eq!(a.device.wait(second), Err(Error::QpState(QpState::Init)));
    assert_eq!(a.device.wait(retry), Ok(()));
}

#[test]
fn a_failed_queue_pair_flushes_what_is_posted_and_starts_again_only_with_fresh_rings() {
    let sim = Simulation::new(10);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let mut cq = a.cq(8);
    let mut qp = a.raw(&QpOptions::reliable(), &cq, &cq);
    a.connect_raw(&qp, &mut b);
    let nowhere = RemoteSlice {
        address: 0,
        len: 1,
        key: Default::default(),
    };
    let write = SendWr::new(1, WrOpcode::Write(nowhere, None), Gather::Inline(b"x"));
    for (request, failure) in [
        (write, Failure::RemoteAccess),
        (send(2, b""), Failure::Flushed),
    ] {
        post(&mut qp, &[request]).unwrap();
        let wc = a.wc(&mut cq);
        assert_eq!(
            (qp.complete(&wc), wc.status, wc.opcode),
            (Some(request.id), Err(failure), None)
        );
    }
    assert!(!qp.restart());
    a.modify(&qp, QpAttributes::new(QpState::Reset), QpMask::STATE)
        .unwrap();
    assert_eq!(post(&mut qp, &[send(3, b"")]), Err((0, PostError::Closed)));
    let early = a.modify(&qp, QpAttributes::new(QpState::Init), TO_INIT);
    assert_eq!(
        early,
        Err(Error::Invalid(
            "the queue pair has not been restarted since its reset"
        ))
    );

    assert!(qp.restart());
    let theirs = a.connect_raw(&qp, &mut b);
    b.receive(theirs, 0, 8);
    post(&mut qp, &[send(4, b"again")]).unwrap();
    assert_eq!(b.bytes(0), b"again");
}

#[test]
fn a_completion_queue_is_armed_and_resized_under_traffic() {
    let sim = Simulation::new(11);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let mut cq = a.cq(8);
    let mut qp = a.raw(&QpOptions::reliable().send_depth(300), &cq, &cq);
    let (_, target) = (a.connect_raw(&qp, &mut b), b.expose(&[0]));
    let write = |id| {
        SendWr::new(
            id,
            WrOpcode::Write(target.remote(), None),
            Gather::Inline(b"x"),
        )
    };
    a.run(|device, _| cq.moderate(device, 1, Duration::ZERO));
    cq.arm(Wake::Any);
    post(&mut qp, &[write(0)]).unwrap();
    assert_eq!(a.events(), [Event::Completion(cq.number())]);
    a.run(|device, _| cq.resize(device, 300));
    post(&mut qp, &Vec::from_iter((1..300).map(write))).unwrap();
    a.idle();
    let ids = std::iter::from_fn(|| qp.complete(&cq.poll()?));
    assert!(ids.eq(0..300));
}

#[test]
fn queues_of_a_failed_card_refuse_posts_and_ring_no_doorbell() {
    let sim = Simulation::new(12);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (mut cq, sink) = (a.cq(8), a.empty(8));
    let mut qp = a.raw(&QpOptions::reliable(), &cq, &cq);
    a.connect_raw(&qp, &mut b);
    let foreign = RawQp::create(&mut b.device, &b.pd, &QpOptions::reliable(), &cq, &cq, None);
    assert_eq!(foreign.err(), Some(Error::WrongDevice));
    a.card.inject(Fault::FatalError);
    assert!(poll_until(
        &sim,
        &mut a.device,
        Duration::from_secs(5),
        |device| device.fault().is_some()
    ));
    cq.arm(Wake::Any);
    assert_eq!(
        post(&mut qp, &[send(0, b"")]),
        Err((0, PostError::CardStopped))
    );
    assert_eq!(receive(&mut qp, 0, &sink), Err(PostError::CardStopped));
}

#[test]
fn receives_from_before_a_reset_never_reach_the_card() {
    let sim = Simulation::new(13);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (mut cq, sinks) = (a.cq(8), [a.empty(8), a.empty(8)]);
    let mut qp = a.raw(&QpOptions::reliable(), &cq, &cq);
    receive(&mut qp, 0, &sinks[0]).unwrap();
    let failed = a.modify(&qp, QpAttributes::new(QpState::Error), QpMask::STATE);
    assert_eq!(failed, Err(Error::QpState(QpState::Reset)));
    a.run(|device, _| device.reset_qp(qp.handle()));
    assert!(qp.restart());
    let theirs = a.connect_raw(&qp, &mut b);
    receive(&mut qp, 1, &sinks[1]).unwrap();
    b.post(theirs, Request::send(b"x"));
    let wc = a.wc(&mut cq);
    assert_eq!((qp.complete(&wc), sinks[0][0]), (Some(1), 0));
}

#[test]
fn a_queue_pair_cannot_start_again_on_a_completion_queue_that_has_overrun() {
    let sim = Simulation::new(14);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (sends, receives, sink) = (a.cq(8), a.cq(8), a.empty(8));
    let mut qp = a.raw(&QpOptions::reliable(), &sends, &receives);
    let theirs = a.connect_raw(&qp, &mut b);
    receive(&mut qp, 0, &sink).unwrap();
    a.card.inject(Fault::CqOverrun { qp: None, after: 0 });
    b.post(theirs, Request::send(b"x"));
    a.idle();
    assert!(qp.restart());
    assert_eq!(
        a.modify(&qp, QpAttributes::new(QpState::Init), TO_INIT),
        Err(Error::Stale)
    );
    let (qp, event) = (qp.handle(), QpEvent::Failed(Failure::CqOverrun));
    assert!(a.events().contains(&Event::Qp { qp, event }));
}

#[test]
fn a_transition_that_is_refused_in_its_turn_closes_nothing() {
    let sim = Simulation::new(15);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (qa, qb) = (a.qp(&QpOptions::reliable()), b.qp(&QpOptions::reliable()));
    b.run(|device, _| device.connect_qp(qb, &a.route_to(qa)));
    drop(a.device.connect_qp(qa, &b.route_to(qb)).unwrap());
    let (error, mask) = (
        QpAttributes::new(QpState::Error),
        QpMask::STATE | QpMask::QKEY,
    );
    let refused = a.attempt(|device, _| device.modify_qp(qa, &error, mask));
    assert_eq!(refused, Err(Error::UnexpectedAttributes(QpMask::QKEY)));
    b.receive(qb, 0, 8);
    a.post(qa, Request::send(b"open"));
    assert_eq!(b.bytes(0), b"open");
}

#[test]
fn a_send_that_fails_while_another_transition_runs_is_not_forgotten() {
    let sim = Simulation::new(16);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (qa, qb) = connect(&mut a, &mut b, &QpOptions::unreliable());
    let granting = a.device.set_qp_access(qa, ALL_RIGHTS).unwrap();
    a.device.poll(sim.now());
    sim.run_for(Duration::from_millis(5));
    let nowhere = Segment::new(0, 8, bareverbs_mlx4::LocalKey::new(0x1234));
    // SAFETY: the key opens nothing.
    unsafe { a.set.post_raw(qa, Request::send(nowhere)) }.unwrap();
    assert_eq!(a.next().status(), Err(Failure::LocalProtection));
    a.device.wait(granting).unwrap();
    assert_eq!(
        refusal(a.set.post(qa, Request::send(()))),
        PostError::Closed
    );
    a.run(|device, _| device.resume_qp(qa));
    b.receive(qb, 0, 8);
    a.post(qa, Request::send(b"mended"));
    assert_eq!(b.bytes(0), b"mended");
}
