//! Instructions and bus traffic for the same work, with rdma-core and with this stack.

mod chart;
mod cost;
mod paths;
mod traffic;

use std::time::Duration;

use anyhow::Result;

use crate::instructions::CALLGRIND_OPTIONS;
use crate::{Build, Card, Guest, Lab, Sim};
use traffic::Jobs;

const WORK_LIMIT: Duration = Duration::from_secs(900);
/// Of 2 MiB: both halves register 1 GiB, and VFIO takes some for the cards.
const HUGE_PAGES: u32 = 512 + 64;
const GUEST_MIB: u32 = 2 * HUGE_PAGES + 768;

pub(super) fn run(lab: &Lab) -> Result<()> {
    lab.install_c("host-tests/lab/guest/verbs_bench.c")?;
    lab.install_c("host-tests/lab/guest/round_trip.c")?;
    paths::install_library(lab)?;
    lab.step("whole paths, on the host");
    let host = paths::count_on_host()?;
    lab.install_example("bareverbs-host-tests", "data_path", Build::Release)?;
    let sim = lab.sim(Card::Cx3).without_capture().start()?;
    let guest = lab.guest("both").memory_mib(GUEST_MIB);
    let guest = guest.card(sim.card(0)).card(sim.card(1)).boot()?;
    guest.run(format!("sysctl vm.nr_hugepages={HUGE_PAGES}"))?;

    lab.step("this stack");
    let ours = format!(
        "bind_vfio; {} data_path $(cards); unbind_vfio",
        callgrind("ours")
    );
    let ours = record(&sim, &guest, &ours)?;
    lab.step("rdma-core");
    // The subnet manager is stopped, so that only the work moves the counters.
    let linux = format!(
        "load_mlx4; until_true test -e /sys/class/infiniband/mlx4_1
        step_done bring-up
        start_opensm; wait_active; wait_active mlx4_1; stop_opensm
        {} verbs_bench",
        callgrind("linux")
    );
    let linux = record(&sim, &guest, &linux)?;

    lab.step("one C round trip, on both libraries");
    let (stock, ours_too) = (callgrind("stock-trip"), callgrind("our-trip"));
    let folder = paths::LIBRARY_FOLDER;
    guest.expect_ports_to_leave();
    let both = format!(
        "start_opensm --guid 0x$(port gids/0 | cut -c21- | tr -d :); {stock} round_trip
        card=$(basename $(readlink -f /sys/class/infiniband/mlx4_1/device))
        modprobe -a vfio_iommu_type1 vfio-pci; unbind_card $card; bind_card $card vfio-pci
        BAREVERBS_DEVICE=$card LD_LIBRARY_PATH=/lab/{folder} {ours_too} round_trip"
    );
    guest.spawn(both)?.limit(WORK_LIMIT).finish()?;

    let instructions = paths::compare(lab, &host).and(cost::compare(lab));
    traffic::compare(&ours, &linux).and(instructions)
}

fn callgrind(profile: &str) -> String {
    let options = CALLGRIND_OPTIONS.map(|it| format!("'{it}'")).join(" ");
    format!("valgrind {options} --callgrind-out-file=/lab/{profile}.callgrind")
}

fn record(sim: &Sim, guest: &Guest, script: &str) -> Result<Jobs> {
    let mut before = sim.counters()?;
    let jobs = guest.spawn(script)?.limit(WORK_LIMIT).each_step(|_| {
        let now = sim.counters()?;
        Ok(now.clone().since(&std::mem::replace(&mut before, now)))
    })?;
    Ok(Jobs(jobs))
}
