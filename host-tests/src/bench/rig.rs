//! Two cabled cards with a connection between them, and the control jobs whose commands are counted.

use std::time::Duration;

use bareverbs_hal::Platform;
use bareverbs_mlx4::queue::{MadQueues, Path, Qp, QpOptions, QueueSet, Route, SetOptions};
use bareverbs_mlx4::{
    Access, Device, Error, Lid, MAD_BYTES, Mtu, Pd, Pending, PortNumber, PortState, Profile,
};

const PORT: PortNumber = PortNumber::One;
const DEPTH: u32 = 128;
const PATIENCE: Duration = Duration::from_secs(120);

/// What the work needs from its surroundings.
pub trait Harness {
    /// A job has ended, so that counters can be read.
    fn done(&mut self, job: &str);

    /// The work is about to wait for the cards.
    fn before_waiting(&mut self) {}
}

pub(super) struct Side<P: Platform> {
    pub(super) set: QueueSet<P>,
    pub(super) qp: Qp,
    pub(super) pd: Pd,
    _management: MadQueues<P>,
    pub(super) device: Device<P>,
}

/// A sender and a receiver.
pub struct Rig<P: Platform, H> {
    pub(super) sides: [Side<P>; 2],
    pub(super) harness: H,
}

fn run<P: Platform, T>(
    device: &mut Device<P>,
    start: impl FnOnce(&mut Device<P>) -> Result<Pending<T>, Error>,
) -> Result<T, Error> {
    let pending = start(device)?;
    device.wait(pending)
}

/// Lets the commands that the driver sends unasked run.
fn settle<P: Platform>(device: &mut Device<P>) -> Result<(), Error> {
    while device.wait_for_event(Duration::from_secs(1))?.is_some() {}
    Ok(())
}

fn queues<P: Platform>(
    device: &mut Device<P>,
    pd: &Pd,
    depth: u32,
) -> Result<(QueueSet<P>, Qp), Error> {
    let options = QpOptions::reliable()
        .send_depth(depth)
        .receive_depth(depth)
        .access(Access::REMOTE_WRITE)
        .tag(7);
    let mut set = run(device, |device| {
        device.create_queue_set(&SetOptions::for_qps(1, &options))
    })?;
    let qp = run(device, |device| device.create_qp(&mut set, pd, &options))?;
    Ok((set, qp))
}

fn route(lid: u16, peer: Qp) -> Route {
    // An emulated guest can be slow to answer.
    Route::new(
        Path::infiniband(PORT, Lid::new(lid)),
        peer.number(),
        Mtu::Bytes1024,
    )
    .ack_timeout_code(20)
}

impl<P: Platform> Side<P> {
    fn await_port(&mut self, state: PortState) -> Result<(), Error> {
        let deadline = self.device.now() + PATIENCE;
        while self.device.port(PORT)?.state != state {
            assert!(self.device.now() < deadline, "the port is not {state}");
            self.device.wait_for_event(Duration::from_millis(10))?;
        }
        Ok(())
    }

    /// Does a subnet manager's job on its own port, so that nothing else crosses the cable.
    fn activate(&mut self, lid: u16) -> Result<(), Error> {
        const GET_PORT_INFO: [u8; 18] = [1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x15];
        const METHOD: usize = 3;
        const SET: u8 = 2;
        const LID: usize = 80;
        const STATES: usize = 96;
        const ARMED_THEN_ACTIVE: [u8; 2] = [3, 4];
        self.await_port(PortState::NoManager)?;
        let mut mad = [0; MAD_BYTES];
        mad[..GET_PORT_INFO.len()].copy_from_slice(&GET_PORT_INFO);
        let mut mad = run(&mut self.device, |device| {
            device.process_mad(PORT, &mad, None)
        })?;
        for state in ARMED_THEN_ACTIVE {
            mad[METHOD] = SET;
            mad[LID..][..2].copy_from_slice(&lid.to_be_bytes());
            mad[STATES..][..2].copy_from_slice(&[state, 0]);
            run(&mut self.device, |device| {
                device.process_mad(PORT, &mad, None)
            })?;
        }
        self.await_port(PortState::Active)
    }
}

impl<P: Platform, H: Harness> Rig<P, H> {
    /// Brings both cards up and connects them. On the way it ends the jobs `bring-up`, `set-up`,
    /// `connection` and `disconnection`, which the first card does.
    pub fn new(platforms: [P; 2], mut harness: H) -> Result<Self, Error> {
        let [first, second] = platforms.map(|platform| {
            // As rdma-core does, so that the inline row counts the same work.
            let profile = Profile::new().uncached_blue_flame(true);
            let mut device = Device::open(platform, &profile)?;
            let management = run(&mut device, |device| device.open_management(32))?;
            for port in device.capabilities().ports().collect::<Vec<_>>() {
                run(&mut device, |device| device.open_port(port))?;
            }
            Ok::<_, Error>((device, management))
        });
        harness.done("bring-up");
        let [first, second] = [first?, second?].map(|(mut device, _management)| {
            let pd = device.create_pd()?;
            let (set, qp) = queues(&mut device, &pd, DEPTH)?;
            Ok::<_, Error>(Side {
                set,
                qp,
                pd,
                _management,
                device,
            })
        });
        let mut sides = [first?, second?];
        let routes = [route(2, sides[1].qp), route(1, sides[0].qp)];
        for ((side, lid), route) in sides.iter_mut().zip(1..).zip(&routes) {
            side.activate(lid)?;
            run(&mut side.device, |device| device.connect_qp(side.qp, route))?;
        }
        let Side { device, pd, .. } = &mut sides[0];
        settle(device)?;
        harness.done("set-up");

        let (set, qp) = queues(device, pd, DEPTH)?;
        run(device, |device| device.connect_qp(qp, &routes[0]))?;
        harness.done("connection");
        drop(set);
        settle(device)?;
        harness.done("disconnection");
        Ok(Self { sides, harness })
    }

    /// Has the first card register `memory` for a peer to write, which ends `job`, and give it up
    /// again, which ends the job `its release`.
    pub fn register(
        &mut self,
        job: &str,
        memory: impl AsMut<[u8]> + Send + 'static,
    ) -> Result<(), Error> {
        let Side { device, pd, .. } = &mut self.sides[0];
        let buffer = device.adopt(memory)?;
        let region = run(device, |device| {
            Ok(device.expose(pd, buffer, Access::REMOTE_WRITE)?)
        })?;
        self.harness.done(job);
        drop(region);
        settle(device)?;
        self.harness.done("its release");
        Ok(())
    }

    /// The first card.
    pub fn device(&mut self) -> &mut Device<P> {
        &mut self.sides[0].device
    }

    /// Another set on the first card, with a queue pair of `depth` that is its own peer.
    pub fn looped(&mut self, depth: u32) -> Result<(QueueSet<P>, Qp, Pd), Error> {
        let Side { device, pd, .. } = &mut self.sides[0];
        let (set, qp) = queues(device, pd, depth)?;
        run(device, |device| device.connect_qp(qp, &route(1, qp)))?;
        Ok((set, qp, pd.clone()))
    }

    /// Waits until the first card has written `entries` for a set from [`looped`](Self::looped).
    pub fn await_entries_of(&mut self, set: &QueueSet<P>, entries: usize) {
        self.harness.before_waiting();
        await_entries(self.device(), set, entries);
    }

    /// Waits until the card of `side` has written `entries`, so that no measured poll is empty.
    pub(super) fn await_entries(&mut self, side: usize, entries: usize) {
        self.harness.before_waiting();
        let Side { set, device, .. } = &mut self.sides[side];
        await_entries(device, set, entries);
    }
}

fn await_entries<P: Platform>(device: &mut Device<P>, set: &QueueSet<P>, entries: usize) {
    let deadline = device.now() + PATIENCE;
    while (set.entries_waiting() as usize) < entries {
        assert!(device.now() < deadline, "a request did not complete");
        device
            .sleep(device.now() + Duration::from_millis(1))
            .expect("sleeping without interrupts cannot fail");
    }
}
