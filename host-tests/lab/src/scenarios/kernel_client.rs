//! Linux's NVMe over RDMA, host and target. Only a kernel client can use fast registration and
//! invalidation, so this is their referee.

use anyhow::{Result, ensure};

use super::linux::{IP, in_both, start_subnet};
use crate::{Card, Guest, Lab};

const TARGET: usize = 0;
const HOST: usize = 1;
const MIB: u64 = 1 << 20;
const DISK_MIB: u64 = 4;

pub(super) fn run(lab: &Lab) -> Result<()> {
    let sim = lab.sim(Card::Cx3).start()?;
    let guests = lab.guests(&sim, ["target", "host"])?;
    // With `force_mr` the target registers and locally invalidates its side of each transfer.
    in_both(&guests, |_| "modprobe ib_core force_mr=1; load_mlx4".into())?;
    start_subnet(&guests)?;
    let [target, host] = &guests;

    lab.step("connect nvme-rdma to nvmet-rdma");
    export_disk(target, IP[TARGET])?;
    connect_disk(host, IP[TARGET])?;

    lab.step("write, read back and compare");
    let before = sim.counters()?;
    sim.expect_payload([DISK_MIB * MIB; 2], || {
        // Small blocks travel in the command itself, large ones by RDMA.
        host.run(format!(
            "head -c {DISK_MIB}M /dev/urandom > /tmp/data
             dd if=/tmp/data of=/dev/nvme0n1 oflag=direct bs=4k count=32
             dd if=/tmp/data of=/dev/nvme0n1 oflag=direct bs=128k skip=1 seek=1
             dd if=/dev/nvme0n1 iflag=direct bs=64k | cmp - /tmp/data
             cp /tmp/data written"
        ))
    })?;
    target.run("cmp /tmp/disk written")?;
    host.run("nvme disconnect -n lab")?;

    let during = sim.counters()?.since(&before);
    for (card, counter) in [
        (HOST, "fast_registrations"),
        (HOST, "remote_invalidations"),
        (TARGET, "local_invalidations"),
    ] {
        let rise = during.get(card, counter)?;
        lab.step(format!("card {card}: {counter} rose by {rise}"));
        ensure!(rise > 0, "card {card} counted no {counter}");
    }
    Ok(())
}

/// Serves a file in RAM as the NVMe subsystem `lab`.
pub(super) fn export_disk(guest: &Guest, address: &str) -> Result<()> {
    guest.run(format!(
        "modprobe -a nvmet-rdma loop
         truncate -s {DISK_MIB}M /tmp/disk
         losetup /dev/loop0 /tmp/disk
         mount -t configfs configfs /sys/kernel/config
         cd /sys/kernel/config/nvmet
         mkdir -p subsystems/lab/namespaces/1 ports/1
         echo 1 > subsystems/lab/attr_allow_any_host
         echo /dev/loop0 > subsystems/lab/namespaces/1/device_path
         echo 1 > subsystems/lab/namespaces/1/enable
         echo rdma > ports/1/addr_trtype
         echo ipv4 > ports/1/addr_adrfam
         echo {address} > ports/1/addr_traddr
         echo 4420 > ports/1/addr_trsvcid
         ln -s /sys/kernel/config/nvmet/subsystems/lab ports/1/subsystems/lab"
    ))?;
    Ok(())
}

/// Attaches that subsystem as `/dev/nvme0n1`.
pub(super) fn connect_disk(guest: &Guest, address: &str) -> Result<()> {
    guest.run(format!(
        "modprobe nvme-rdma
         nvme connect -t rdma -a {address} -n lab --queue-size 16 --keep-alive-tmo 120
         until_true test -e /dev/nvme0n1"
    ))?;
    Ok(())
}
