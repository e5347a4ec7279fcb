use bareverbs::driver::Lid;
use bareverbs::driver::queue::{
    Path, Qp, QpOptions, QpState, QueueSet, Route, Segment, SetOptions,
};
use bareverbs::driver::verbs::{
    CompletionQueue, Gather, QpAttributes, QpMask, QueuePair, SendWr, WrOpcode,
};
use bareverbs::{Access, Exposed, Mtu, Node, Pd, PortNumber, Request};
use bareverbs_manual::block;
use bareverbs_sim::{SimPlatform, Simulation};

use crate::rig::*;

const PORT: PortNumber = PortNumber::One;

/// A queue pair of the peer's, and five bytes that can be written through it.
struct Target {
    _set: QueueSet<SimPlatform>,
    qp: Qp,
    memory: Exposed<SimPlatform>,
}

impl Target {
    fn new(peer: &mut Node<SimPlatform>, pd: &Pd) -> anyhow::Result<Self> {
        let (memory, peer) = (peer.buffer(5)?, peer.device_mut());
        let terms = QpOptions::reliable().access(Access::REMOTE_WRITE);
        let pending = peer.create_queue_set(&SetOptions::for_qps(1, &terms))?;
        let mut _set = peer.wait(pending)?;
        let pending = peer.create_qp(&mut _set, pd, &terms)?;
        let qp = peer.wait(pending)?;
        let pending = peer.expose(pd, memory, Access::REMOTE_WRITE)?;
        let memory = peer.wait(pending)?;
        Ok(Self { _set, qp, memory })
    }

    /// A write is repeated until this has made the peer ready for it.
    fn connect(&self, peer: &mut Node<SimPlatform>, lid: Lid, qp: Qp) -> Outcome {
        let back = Route::new(Path::infiniband(PORT, lid), qp.number(), Mtu::Bytes2048);
        let pending = peer.device_mut().connect_qp(self.qp, &back)?;
        Ok(peer.wait(pending)?)
    }

    fn written(&self) -> [u8; 5] {
        let mut bytes = [0; 5];
        self.memory.read(0, &mut bytes).unwrap();
        bytes
    }
}

#[test]
fn a_queue_pair_is_made_connected_and_written_through() -> Outcome {
    let sim = Simulation::new(1);
    let [(mut node, _near), (mut peer, far)] = connected(&sim)?;
    let (port, our_lid, peer_lid) = (PORT, node.port(PORT)?.lid, peer.port(PORT)?.lid);
    let target = Target::new(&mut peer, far.pd())?;
    let (buffer, device) = (filled(&mut node, b"hello")?, node.device_mut());
    let (pd, peer_qpn, remote) = (
        device.create_pd()?,
        target.qp.number(),
        target.memory.remote(),
    );
    block!("docs/verbs.md", "device.connect_qp");

    target.connect(&mut peer, our_lid, qp)?;
    let done = sim.run_until(TIMEOUT, |_| set.poll()).unwrap();
    assert_eq!(
        (done.id(), done.status(), &target.written()),
        (2, Ok(()), b"hello")
    );
    Ok(())
}

#[test]
fn so_is_one_without_a_set() -> Outcome {
    let sim = Simulation::new(2);
    let [(mut node, _near), (mut peer, far)] = connected(&sim)?;
    let (port, our_lid, peer_lid) = (PORT, node.port(PORT)?.lid, peer.port(PORT)?.lid);
    let target = Target::new(&mut peer, far.pd())?;
    let (buffer, device) = (filled(&mut node, b"hello")?, node.device_mut());
    let (pd, peer_qpn, remote) = (
        device.create_pd()?,
        target.qp.number(),
        target.memory.remote(),
    );
    let [mut sends, receives] = [(); 2].map(|()| {
        let pending = CompletionQueue::create(device, 8).unwrap();
        device.wait(pending).unwrap()
    });
    block!("docs/verbs.md", "QueuePair::create");

    target.connect(&mut peer, our_lid, qp.handle())?;
    let wc = sim.run_until(TIMEOUT, |_| sends.poll()).unwrap();
    assert_eq!(
        (qp.complete(&wc), wc.status, &target.written()),
        (Some(2), Ok(()), b"hello")
    );
    Ok(())
}

#[test]
fn an_atomic_adds_and_gives_the_value_before() -> Outcome {
    let sim = Simulation::new(1);
    let [(mut node, mut connection), (mut peer, far)] = connected(&sim)?;
    let memory = filled(&mut peer, &37u64.to_ne_bytes())?;
    let pending = (peer.device_mut()).expose(far.pd(), memory, Access::REMOTE_ATOMIC)?;
    let exposed = peer.wait(pending)?;
    let (counter, timeout) = (exposed.remote(), TIMEOUT);
    block!("docs/verbs.md", "Request::fetch_add");
    assert_eq!((before, exposed.read_u64(0)?), (Some(37), 42));
    Ok(())
}
