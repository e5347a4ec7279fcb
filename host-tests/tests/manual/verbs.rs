use bareverbs::driver::queue::{Path, QpOptions, Route, SetOptions};
use bareverbs::{Access, Mtu, PortNumber, Request};
use bareverbs_manual::block;
use bareverbs_sim::Simulation;

use crate::rig::*;

#[test]
fn a_queue_pair_is_made_connected_and_written_through() -> Outcome {
    let sim = Simulation::new(1);
    let [(mut node, _near), (mut peer, far)] = connected(&sim)?;
    let port = PortNumber::One;
    let (our_lid, peer_lid) = (node.port(port)?.lid, peer.port(port)?.lid);

    let (memory, peer) = (peer.buffer(5)?, peer.device_mut());
    let terms = QpOptions::reliable().access(Access::REMOTE_WRITE);
    let pending = peer.create_queue_set(&SetOptions::for_qps(1, &terms))?;
    let mut peer_set = peer.wait(pending)?;
    let pending = peer.create_qp(&mut peer_set, far.pd(), &terms)?;
    let peer_qp = peer.wait(pending)?;
    let pending = peer.expose(far.pd(), memory, Access::REMOTE_WRITE)?;
    let exposed = peer.wait(pending)?;

    let (buffer, device) = (filled(&mut node, b"hello")?, node.device_mut());
    let (pd, peer_qpn, remote) = (device.create_pd()?, peer_qp.number(), exposed.remote());
    block!("docs/verbs.md", "device.connect_qp");

    // The write is repeated until the peer is ready for it.
    let back = Route::new(Path::infiniband(port, our_lid), qp.number(), Mtu::Bytes2048);
    let pending = peer.connect_qp(peer_qp, &back)?;
    peer.wait(pending)?;
    let done = sim.run_until(TIMEOUT, |_| set.poll()).unwrap();
    let mut written = [0; 5];
    exposed.read(0, &mut written)?;
    assert_eq!((done.id(), done.status(), &written), (2, Ok(()), b"hello"));
    Ok(())
}
