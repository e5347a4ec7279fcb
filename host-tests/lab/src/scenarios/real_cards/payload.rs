//! The PCIe payload size survives our reset under the kernel's own vfio-pci, which keeps it virtual.
//! A card that gets a command with another size records a violation.

use anyhow::Result;

use super::super::linux::expect_text;
use super::super::rack::Rack;
use crate::{Card, Lab};

/// Reads the card itself, and not vfio-pci's copy.
const SHOW_SIZES: &str = "lspci -vv -s $card 2> /dev/null | grep MaxReadReq";
/// Sets Device Control's payload size to 256 bytes.
const ENLARGE: &str = "setpci -s $card CAP_EXP+8.w=20:e0";

pub(super) fn run(lab: &Lab) -> Result<()> {
    let cards = [
        Card::Cx3,
        Card::Cx3pro,
        Card::Cx2Firmware2_8,
        Card::Cx2Firmware2_8,
    ];
    let sim = lab.sim_of(&cards).args(["--switch"]).start()?;
    let mut rack = Rack::new(lab.guest("payload"));
    let cases = [
        (rack.integrate(&sim, 0), "", 256, "a function-level reset"),
        (rack.integrate(&sim, 1), "", 512, "a function-level reset"),
        (rack.slot(&sim, 2), ENLARGE, 256, "a reset of the bus"),
    ];
    let stranded = rack.integrate(&sim, 3);
    let guest = rack.boot()?;

    for (bay, prepare, bytes, reset) in cases {
        lab.step(format!("payloads of {bytes} bytes, across {reset}"));
        let listen = "bareverbs ping --listen --device $card --timeout 1h || test $? = 130";
        let card = format!("card={}", bay.address);
        let node = guest.spawn(format!(
            "{card}; {prepare}\n{}",
            bay.under("vfio-pci", listen)
        ))?;
        node.wait_for("waiting")?;
        let sizes = guest.run(format!("{card}; {SHOW_SIZES}"))?;
        expect_text(&sizes, &format!("MaxPayload {bytes} bytes"))?;
        node.signal("INT")?;
        node.finish()?;
    }

    lab.step("a card that the kernel cannot reset is left alone");
    let refusal = guest.attempt(stranded.under("vfio-pci", "bareverbs info --device $card"))?;
    expect_text(&refusal.output, "the kernel cannot reset the card")
}
