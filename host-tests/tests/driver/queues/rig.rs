//! Two linked cards, each with a domain and a queue set.

use std::time::Duration;

pub(crate) use bareverbs_hal::Platform;
pub(crate) use bareverbs_mlx4::queue::*;
pub(crate) use bareverbs_mlx4::{
    Access, Buffer, Device, Error, Event, Exposed, Lid, Mtu, Pd, Pending, Profile, Psn, QKey,
    QpEvent, Qpn, RemoteSlice,
};
pub(crate) use bareverbs_sim::{Cable, CardType, Host, SimCard, SimPlatform, Simulation};

pub(crate) use crate::fixture::{LIDS, PORT};
use crate::fixture::{activate, assert_left_clean, events, open, poll_for};

pub(crate) const QKEY: QKey = QKey::new(0x1234);
pub(crate) const ALL_RIGHTS: Access = Access::REMOTE_READ
    .union(Access::REMOTE_WRITE)
    .union(Access::REMOTE_ATOMIC);

/// Bytes that differ from those of any other seed, and from themselves when shifted.
pub(crate) fn pattern(seed: u8, len: usize) -> Vec<u8> {
    (0..len)
        .map(|index| (index % 251) as u8 ^ (index >> 8) as u8 ^ seed)
        .collect()
}

pub(crate) struct End<'a, P: Platform = SimPlatform> {
    pub(crate) sim: &'a Simulation,
    pub(crate) card: SimCard,
    pub(crate) set: QueueSet<P>,
    pub(crate) pd: Pd,
    pub(crate) device: Device<P>,
    pub(crate) lid: Lid,
}

/// Two ends on ordinary hosts.
pub(crate) fn linked(sim: &Simulation, card_type: CardType) -> ([End<'_>; 2], Cable) {
    link(
        [(); 2].map(|()| sim.add_card(card_type)),
        sim,
        SimCard::platform,
    )
}

pub(crate) fn link<P: Platform>(
    cards: [SimCard; 2],
    sim: &Simulation,
    platform: impl Fn(&SimCard) -> P,
) -> ([End<'_, P>; 2], Cable) {
    let cable = sim.connect(&cards[0], &cards[1]);
    let mut ends = cards.map(|card| End::new(sim, platform(&card), card));
    for (end, lid) in ends.iter_mut().zip(LIDS) {
        activate(sim, &mut end.device, PORT, lid);
        end.lid = lid;
        end.events();
    }
    (ends, cable)
}

/// A queue pair on each end, connected to the other.
pub(crate) fn connect<P: Platform>(
    a: &mut End<'_, P>,
    b: &mut End<'_, P>,
    options: &QpOptions,
) -> (Qp, Qp) {
    connect_with(a, b, options, |route| route)
}

pub(crate) fn connect_with<P: Platform>(
    a: &mut End<'_, P>,
    b: &mut End<'_, P>,
    options: &QpOptions,
    adjust: impl Fn(Route) -> Route,
) -> (Qp, Qp) {
    let qps = (a.qp(options), b.qp(options));
    join(a, b, qps, adjust);
    qps
}

pub(crate) fn join<P: Platform>(
    a: &mut End<'_, P>,
    b: &mut End<'_, P>,
    (qa, qb): (Qp, Qp),
    adjust: impl Fn(Route) -> Route,
) {
    // Near the top, so that every test crosses the wrap of the sequence numbers.
    let (first, second) = (Psn::new(0xff_fffd), Psn::new(77));
    let (to_b, to_a) = (
        adjust(b.route_to(qb).psns(first, second)),
        adjust(a.route_to(qa).psns(second, first)),
    );
    a.run(|device, _| device.connect_qp(qa, &to_b));
    b.run(|device, _| device.connect_qp(qb, &to_a));
}

impl<'a, P: Platform> End<'a, P> {
    pub(crate) fn new(sim: &'a Simulation, platform: P, card: SimCard) -> Self {
        let profile = Profile::minimal().uncached_blue_flame(true);
        let mut device = Device::open(platform, &profile).unwrap();
        open(&mut device, PORT);
        let set = device
            .create_queue_set(&SetOptions::new().qps(8).srqs(4).requests(900))
            .unwrap();
        let (set, pd) = (device.wait(set).unwrap(), device.create_pd().unwrap());
        Self {
            sim,
            card,
            set,
            pd,
            device,
            lid: Lid::UNASSIGNED,
        }
    }

    /// Starts a control operation and waits for its outcome.
    pub(crate) fn attempt<T>(
        &mut self,
        start: impl FnOnce(&mut Device<P>, &mut QueueSet<P>) -> Result<Pending<T>, Error>,
    ) -> Result<T, Error> {
        let pending = start(&mut self.device, &mut self.set)?;
        self.device.wait(pending)
    }

    #[track_caller]
    pub(crate) fn run<T>(
        &mut self,
        start: impl FnOnce(&mut Device<P>, &mut QueueSet<P>) -> Result<Pending<T>, Error>,
    ) -> T {
        self.attempt(start).unwrap()
    }

    pub(crate) fn try_qp(&mut self, options: &QpOptions) -> Result<Qp, Error> {
        let pd = self.pd.clone();
        self.attempt(|device, set| device.create_qp(set, &pd, options))
    }

    #[track_caller]
    pub(crate) fn qp(&mut self, options: &QpOptions) -> Qp {
        self.try_qp(options).unwrap()
    }

    #[track_caller]
    pub(crate) fn srq(&mut self, options: &SrqOptions) -> Srq {
        let pd = self.pd.clone();
        self.run(|device, set| device.create_srq(set, &pd, options))
    }

    /// The way here from the other end.
    pub(crate) fn path(&self) -> Path {
        Path::infiniband(PORT, self.lid)
    }

    pub(crate) fn route_to(&self, qp: Qp) -> Route {
        Route::new(self.path(), qp.number(), Mtu::Bytes1024)
            .read_depths(4, 4)
            .ack_timeout_code(10)
    }

    pub(crate) fn empty(&mut self, capacity: usize) -> Buffer {
        self.device.allocate(capacity).unwrap()
    }

    pub(crate) fn holding(&mut self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.empty(bytes.len().max(1));
        buffer.set(bytes).unwrap();
        buffer
    }

    pub(crate) fn expose(&mut self, bytes: &[u8]) -> Exposed<P> {
        let buffer = self.holding(bytes);
        let pending = self.device.expose(&self.pd, buffer, ALL_RIGHTS).unwrap();
        self.device.wait(pending).unwrap()
    }

    #[track_caller]
    pub(crate) fn post<O: operation::Operation + Safe, D: Payload + Safe>(
        &mut self,
        qp: Qp,
        request: Request<O, D>,
    ) {
        assert_eq!(
            self.set.post(qp, request).map_err(|refused| refused.error),
            Ok(())
        );
    }

    #[track_caller]
    pub(crate) fn receive(&mut self, qp: Qp, id: u64, capacity: usize) {
        let buffer = self.empty(capacity);
        self.set.receive(qp, id, buffer).unwrap();
    }

    #[track_caller]
    pub(crate) fn receive_shared(&mut self, srq: Srq, id: u64, capacity: usize) {
        let buffer = self.empty(capacity);
        self.set.receive_shared(srq, id, buffer).unwrap();
    }

    #[track_caller]
    pub(crate) fn next(&mut self) -> Completion {
        self.sim
            .run_until(Duration::from_secs(5), |_| self.set.poll())
            .expect("a completion")
    }

    /// The next completion, which is the success of request `id`.
    #[track_caller]
    pub(crate) fn done(&mut self, id: u64) -> Completion {
        let completion = self.next();
        assert_eq!((completion.id(), completion.status()), (id, Ok(())));
        completion
    }

    /// The bytes that request `id` brought.
    #[track_caller]
    pub(crate) fn bytes(&mut self, id: u64) -> Vec<u8> {
        self.done(id).buffer().expect("a buffer").to_vec()
    }

    pub(crate) fn idle(&mut self) {
        poll_for(self.sim, &mut self.device, Duration::from_millis(50));
    }

    /// Each completion that comes within a while: its id, its status and whether it has a buffer.
    pub(crate) fn rest(&mut self) -> Vec<(u64, Result<(), Failure>, bool)> {
        self.idle();
        let summary = |done: Completion| (done.id(), done.status(), done.buffer().is_some());
        std::iter::from_fn(|| self.set.poll().map(summary)).collect()
    }

    pub(crate) fn events(&mut self) -> Vec<Event> {
        self.idle();
        events(&mut self.device)
    }

    /// Shuts down, and checks that nothing of the card or the host is still held.
    #[track_caller]
    pub(crate) fn finish(self) {
        let Self {
            card,
            set,
            pd,
            mut device,
            ..
        } = self;
        drop((set, pd));
        assert_eq!(device.shutdown(), Ok(()));
        drop(device);
        assert_left_clean(&card);
    }
}

pub(crate) fn contents<P: Platform>(exposed: &Exposed<P>) -> Vec<u8> {
    let mut bytes = vec![0; exposed.len()];
    exposed.read(0, &mut bytes).unwrap();
    bytes
}

pub(crate) fn refusal<D>(posted: Posted<D>) -> PostError {
    posted
        .map_err(|refused| refused.error)
        .expect_err("a refusal")
}
