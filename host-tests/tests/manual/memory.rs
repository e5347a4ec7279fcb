use bareverbs_sim::Simulation;

use crate::rig::{Outcome, TIMEOUT, connected, filled, received};

bareverbs_manual::block!("docs/memory.md", "fn offer");

mod peer {
    bareverbs_manual::block!("docs/memory.md", "fn fill");

    pub(super) fn write(to: &mut crate::rig::Connection, offer: &[u8], data: Buffer) {
        fill(to, offer, data).unwrap();
    }
}

#[test]
fn memory_is_offered_filled_in_part_and_collected() -> Outcome {
    let sim = Simulation::new(1);
    let [(mut node, mut connection), (mut peer, mut far_end)] = connected(&sim)?;
    let buffer = node.buffer(32)?;
    let exposed = offer(&mut node, &mut connection, buffer)?;
    let message = received(&mut peer, &mut far_end)?;
    peer::write(&mut far_end, &message, filled(&mut peer, b"hello")?);
    far_end.wait(&mut peer, TIMEOUT)?;
    assert_eq!(collect(&mut node, exposed)?[..6], *b"hello\0");
    Ok(())
}
