//! Our stack on one card and Linux on the other, each as client and as server.

use anyhow::{Result, bail};

use super::linux::{exchange, expect_text};
use super::ours::{By, Program, beside_linux};
use crate::{Card, Lab};

const PEER: Program = Program {
    linux: "peer",
    ours: "transfer",
};
/// Each side answers a read, and makes a write and a send.
const PAYLOAD: u64 = 3 * 10_000;

/// An argument, `peer` or `ip`, chooses one half.
pub(super) fn run(lab: &Lab) -> Result<()> {
    match lab.arguments() {
        [] => example_peer(lab).and_then(|()| super::interop_ip::run(lab)),
        [half] if half == "peer" => example_peer(lab),
        [half] if half == "ip" => super::interop_ip::run(lab),
        _ => bail!("the halves of interop are `peer` and `ip`"),
    }
}

fn example_peer(lab: &Lab) -> Result<()> {
    lab.install_c("transport/examples/linux/peer.c")?;
    let (sim, [ours, linux]) = beside_linux(lab, Card::Cx3)?;
    for by in [By::Gid, By::Ipv4, By::Ipv6] {
        for (server, client) in [(&linux, &ours), (&ours, &linux)] {
            lab.step(format!(
                "the example peer by {by:?}, {} listening",
                server.name()
            ));
            let outputs = exchange(
                &sim,
                || server.listen(PEER, by, ""),
                || client.connect(PEER, server, by, ""),
                [PAYLOAD; 2],
            )?;
            for greeter in ["bareverbs", "librdmacm"] {
                expect_text(
                    &outputs.concat(),
                    &format!("greeting: hello from {greeter}\n"),
                )?;
            }
            for output in &outputs {
                for operation in ["read", "write", "send"] {
                    expect_text(output, &format!("{operation}: 10000 bytes correct"))?;
                }
            }
        }
    }
    ours.stop()?;
    lab.shut_down()
}
