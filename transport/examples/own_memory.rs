//! Uses memory that the program already owns, in place and at any alignment.
//!
//! A static, a `Box`, a `Vec` or a file mapping all go the same way: whatever gives `&mut [u8]`
//! can be adopted, and whatever gives `&[u8]` can be adopted read-only.

mod support;

use bareverbs::{Access, Error};
use bareverbs_sim::Simulation;

static BANNER: &[u8] = b"a constant, sent from where the linker put it";

/// What the peer received, and what it wrote into our vector.
fn run() -> Result<(Vec<u8>, Vec<u8>), Error> {
    let sim = Simulation::new(1);
    let [mut ours, mut peer] = support::connected(&sim)?;

    let banner = ours.node.device_mut().adopt_read_only(BANNER)?;
    peer.connection.receive(peer.node.buffer(100)?)?;
    ours.connection.send(banner)?;
    let received = peer
        .wait()?
        .buffer()
        .map_or(Vec::new(), |bytes| bytes.to_vec());

    let device = ours.node.device_mut();
    let buffer = device.adopt(b"a vector, ...........".to_vec())?;
    let exposing = device.expose(ours.connection.pd(), buffer, Access::REMOTE_WRITE)?;
    let mut exposed = ours.node.wait(exposing)?;
    let tail = exposed
        .remote()
        .slice(10, 11)
        .expect("it lies inside the vector");
    peer.write(b"written to!", tail)?;

    // While a peer can write it, the memory is reached only by copy. Revoked, it is ours again.
    let revoking = ours.node.device_mut().revoke(&mut exposed)?;
    ours.node.wait(revoking)?;
    let vector: Vec<u8> = ours.node.device_mut().take_back(exposed.into_buffer()?)?;
    Ok((received, vector))
}

fn main() -> Result<(), Error> {
    let (received, vector) = run()?;
    println!("the peer received \"{}\"", received.escape_ascii());
    println!("our vector holds \"{}\"", vector.escape_ascii());
    Ok(())
}

#[test]
fn both_kinds_of_memory_work_in_place() {
    assert_eq!(
        run(),
        Ok((BANNER.to_vec(), b"a vector, written to!".to_vec()))
    );
}
