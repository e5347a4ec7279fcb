//! XRC with a Linux process, in both directions: one connection, several SRQs.

use anyhow::{Result, ensure};

use super::linux::{exchange, expect_text};
use super::ours::{By, Program, beside_linux};
use crate::{Card, Lab};

const PEER: Program = Program {
    linux: "xrc_peer",
    ours: "xrc",
};
const OWN_QUEUES: usize = 3;
/// Four bytes for each of those, and for the one of another domain.
const PAYLOAD: u64 = 16;

pub(super) fn run(lab: &Lab) -> Result<()> {
    lab.install_c("transport/examples/linux/xrc_peer.c")?;
    let (sim, [ours, linux]) = beside_linux(lab, Card::Cx3)?;
    for by in [By::Gid, By::Ipv4] {
        for (target, initiator, payload) in
            [(&linux, &ours, [PAYLOAD, 0]), (&ours, &linux, [0, PAYLOAD])]
        {
            lab.step(format!("by {by:?}, with {} as the target", target.name()));
            let [received, sent] = exchange(
                &sim,
                || target.listen(PEER, by, ""),
                || initiator.connect(PEER, target, by, ""),
                payload,
            )?;
            let (arrived, acknowledged) = (deliveries(&received), deliveries(&sent));
            ensure!(
                arrived.len() == OWN_QUEUES && arrived == acknowledged,
                "the target saw {arrived:?}, and the initiator {acknowledged:?}"
            );
            expect_text(&sent, "foreign SRQ: refused")?;
            expect_text(&received, "foreign SRQ: untouched")?;
        }
    }
    ours.stop()
}

fn deliveries(output: &str) -> Vec<&str> {
    output
        .lines()
        .filter_map(|line| line.strip_suffix(": delivered"))
        .collect()
}
