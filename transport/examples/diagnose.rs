//! Polling finds nothing, and `diagnose` says why.

#[expect(dead_code, reason = "this example writes to no memory")]
mod support;

use std::time::Duration;

use bareverbs::driver::queue::Diagnosis;
use bareverbs::{Error, Request};
use bareverbs_sim::Simulation;

use crate::support::End;

fn stuck(sim: &Simulation, end: &mut End) -> Result<Diagnosis, Error> {
    sim.run_for(Duration::from_millis(100));
    end.node.poll(sim.now());
    assert!(end.connection.poll().is_none());
    let qp = end.connection.id().qp();
    Ok(end.node.device().diagnose(end.connection.queues(), qp)?)
}

fn run() -> Result<[Diagnosis; 3], Error> {
    let sim = Simulation::new(1);
    let [mut ours, mut peer] = support::connected(&sim)?;
    let forgot_to_post = stuck(&sim, &mut ours)?;

    ours.connection.receive(ours.node.buffer(64)?)?;
    ours.connection.send(b"the peer has no receive for this")?;
    let peer_not_ready = stuck(&sim, &mut ours)?;

    for _ in 0..2 {
        peer.connection.receive(peer.node.buffer(64)?)?;
    }
    ours.wait()?;
    ours.connection
        .post(Request::send(b"arrives, but asks for no completion").unsignalled())?;
    Ok([forgot_to_post, peer_not_ready, stuck(&sim, &mut ours)?])
}

fn main() -> Result<(), Error> {
    run()?
        .iter()
        .for_each(|diagnosis| println!("{diagnosis}\n"));
    Ok(())
}

#[test]
fn each_stall_is_named() {
    use bareverbs::driver::queue::Finding::*;
    let causes = run().unwrap().map(|diagnosis| diagnosis.findings()[0]);
    assert_eq!(causes, [NothingPosted, AwaitingPeer(1), Unsignalled(1)]);
}
