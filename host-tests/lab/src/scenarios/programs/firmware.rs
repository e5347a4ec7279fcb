//! A C program with no operating system, on the static library, as a client of Linux's `rping`.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use super::guest::{start_linux, switched};
use crate::firmware::{build_dir, cross_cargo};
use crate::scenarios::linux::{expect_text, serve};
use crate::{Arch, Build, Lab, output_of};

const TARGET: &str = "aarch64-unknown-none";
const LIBRARY: &str = "boards/libibverbs/static";
const LIMIT: Duration = Duration::from_secs(300);
/// Ten pings of 1,000 bytes.
const PAYLOAD: u64 = 10_000;

pub(super) fn run(lab: &Lab) -> Result<()> {
    // For the simulator, built as the other parts build it.
    lab.install_verbs(Build::Quick)?;
    let image = build(lab)?;
    let sim = switched(lab)?;
    let linux = lab.guest("linux").card(sim.card(0)).boot()?;
    start_linux(&linux)?.finish()?;
    let server = serve(&linux, "rping -s -v -S 1000 -a 10.0.0.1", "cm_listening")?;
    lab.step("aarch64: a C program connects to rping");
    sim.expect_payload([PAYLOAD; 2], || {
        let machine = lab.machine("aarch64", Arch::Aarch64).card(sim.card(1));
        let machine = machine.args(["-semihosting"]).boot(&image)?;
        machine.wait_for("10 pings came back intact", LIMIT)
    })?;
    expect_text(&server.finish()?, "server ping data: JKLMNOP")?;
    lab.shut_down()
}

/// As `docs/porting.md` says.
fn build(lab: &Lab) -> Result<PathBuf> {
    output_of(&mut cross_cargo(LIBRARY, "build", TARGET)?)?;
    let image = lab.dir().join("ping.elf");
    let tools = output_of(Command::new("rustc").args(["--print", "target-libdir"]))?;
    let lld = PathBuf::from(tools.trim()).with_file_name("bin/gcc-ld/ld.lld");
    output_of(
        Command::new("clang")
            .current_dir(Lab::workspace().join("boards/qemu-virt/c"))
            .args(["--target=aarch64-none-elf", "-ffreestanding", "-nostdlib"])
            .args(["-O2", "-Wall", "-Wextra", "-Werror"])
            .arg(format!("--ld-path={}", lld.display()))
            .arg("-I")
            .arg(Lab::workspace().join(LIBRARY).join("include"))
            .args([
                "-T",
                "link.ld",
                "-Wl,--gc-sections",
                "start.S",
                "board.c",
                "ping.c",
            ])
            .arg(
                build_dir()
                    .join(TARGET)
                    .join("release/libbareverbs_firmware.a"),
            )
            .arg("-o")
            .arg(&image),
    )?;
    Ok(image)
}
