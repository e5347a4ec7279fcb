//! `device-memory`: a process's own memory, and another device's, registered under VFIO.

use std::fs;

use anyhow::{Result, ensure};

use super::linux::{expect_text, labelled};
use crate::{Build, Card, Guest, Lab};

/// What `peer.c` reads from the start of the exposed memory, and writes after that.
const LEN: usize = 10_000;
const BAR_FILE: &str = "bar.bin";
/// QEMU's `ivshmem-plain`, whose BAR is a file of the host.
const BAR: &str = "/sys/bus/pci/devices/$(lspci -D -d 1af4:1110 | cut -d ' ' -f 1)/resource2";
/// usbfs maps ordinary RAM by frame number, for a host controller that does no DMA.
const DRIVER_RAM: &str = "/dev/bus/usb/001/001";

pub(super) fn run(lab: &Lab) -> Result<()> {
    lab.install_c("transport/examples/linux/peer.c")?;
    for example in ["process_memory", "device_memory"] {
        lab.install_example("bareverbs-cli", example, Build::Quick)?;
    }
    let sim = lab.sim(Card::Cx3).with_real_link_time().start()?;
    let ours = lab
        .guest("ours")
        .args([
            "-object",
            &format!("memory-backend-file,id=bar,size=1M,share=on,mem-path={BAR_FILE}"),
        ])
        .args(["-device", "ivshmem-plain,memdev=bar"])
        .card(sim.card(0))
        .boot()?;
    let linux = lab.guest("linux").card(sim.card(1)).boot()?;
    let manager = linux.spawn("load_mlx4; start_opensm")?;
    ours.run("load_mlx4")?;
    manager.finish()?;

    lab.step("ibv_reg_mr refuses the BAR");
    ours.run(format!("wait_active; echo 1 > $(dirname {BAR})/enable"))?;
    let gid = linux.run("wait_active; port gids/0")?;
    let refused = ours.attempt(format!("peer connect gid {} 7471 {BAR}", gid.trim()))?;
    expect_text(&refused.output, "ibv_reg_mr: Bad address")?;

    lab.step("we register it, and Linux reads and writes it");
    linux.expect_ports_to_leave();
    ours.run("unload_mlx4; bind_vfio")?;
    sim.expect_payload([LEN as u64; 2], || {
        let listener = ours.spawn(format!("device_memory $(cards) {BAR}"))?;
        let output = listener.wait_for("listening on")?;
        let connect = format!(
            "wait_active; peer connect gid {} 7471",
            labelled(&output, "listening on")?
        );
        linux.spawn(connect)?.finish_beside(&listener)?;
        listener.finish()
    })?;
    let bar = fs::read(lab.dir().join(BAR_FILE))?;
    ensure!(
        bar[LEN..2 * LEN]
            .iter()
            .copied()
            .eq((1..=251).cycle().take(LEN)),
        "Linux's write is not in the device's memory"
    );

    lab.step("a driver's unreserved RAM is refused, with the cures");
    let refused = ours.attempt(format!(
        "modprobe dummy_hcd; until_true test -e {DRIVER_RAM}; device_memory $(cards) {DRIVER_RAM}"
    ))?;
    expect_text(&refused.output, "vm_insert_page")?;

    process_memory(lab, &ours)
}

fn process_memory(lab: &Lab, guest: &Guest) -> Result<()> {
    lab.step("heap, memfd, tmpfs, huge and read-only pages, with MSI-X");
    let output = guest.run(
        "mkdir -p /dev/shm; mount -t tmpfs shm /dev/shm; echo 16 > /proc/sys/vm/nr_hugepages
         process_memory $(cards) &
         until_true grep -Eq ' [1-9][0-9]* .*vfio-msix' /proc/interrupts
         grep HugePages_Free /proc/meminfo
         wait $!",
    )?;
    for kind in [
        "heap",
        "memfd",
        "tmpfs",
        "huge page",
        "a half that shares a page",
        "the other half",
        "read-only",
    ] {
        expect_text(&output, &format!("{kind}: ok"))?;
    }
    for (kind, cause) in [
        ("unmapped", "is not mapped"),
        ("read-only, for writing", "is read-only"),
        ("file on disk", "is on disk"),
    ] {
        expect_text(labelled(&output, kind)?, cause)?;
    }
    ensure!(
        labelled(&output, "HugePages_Free")?.parse::<u32>()? <= 8,
        "the card's own memory is not in huge pages"
    );
    Ok(())
}
