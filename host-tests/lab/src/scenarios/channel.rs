//! The message channel against its Linux half, which is written from the documented format.

use anyhow::Result;

use super::linux::{exchange, expect_text};
use super::ours::{By, Program, beside_linux};
use crate::{Card, Lab};

const PEER: Program = Program {
    linux: "channel",
    ours: "channel",
};
/// The large messages alone, each way.
const PAYLOAD: u64 = 800_000;

pub(super) fn run(lab: &Lab) -> Result<()> {
    lab.install_c("transport/examples/linux/channel.c")?;
    let (sim, [ours, linux]) = beside_linux(lab, Card::Cx3)?;
    for (server, client) in [(&linux, &ours), (&ours, &linux)] {
        lab.step(format!("with {} as the server", server.name()));
        let [echoed, checked] = exchange(
            &sim,
            || server.listen(PEER, By::Gid, ""),
            || client.connect(PEER, server, By::Gid, ""),
            [PAYLOAD; 2],
        )?;
        expect_text(&echoed, "echoed 48 messages")?;
        expect_text(&checked, "48 messages came back whole")?;
    }
    ours.stop()
}
