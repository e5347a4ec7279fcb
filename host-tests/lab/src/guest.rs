//! Linux guests, driven by shell commands.

use std::cell::{Cell, RefCell};
use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::lab::Watched;
use crate::process::{Process, quote, read_log};
use crate::{
    Arch, Job, Lab, MachineBuilder, Outcome, Sim, Slot, kernel_log, machine, opensm_log, provision,
};

const BOOT_LIMIT: Duration = Duration::from_secs(300);
const SCRIPTS: [(&str, &str); 2] = [
    ("agent.sh", include_str!("../guest/agent.sh")),
    ("prelude.sh", include_str!("../guest/prelude.sh")),
];
/// After the console and the IOMMU, these drop work that only costs time under emulation.
const KERNEL_OPTIONS: &str = "console=ttyS0 console_msg_format=syslog quiet panic=-1 \
    intel_iommu=on iommu.strict=1 mitigations=off nokaslr norandmaps init_on_alloc=0 audit=0 \
    tsc=reliable no_timer_check nosoftlockup rcupdate.rcu_cpu_stall_suppress=1 cryptomgr.notests";
/// Warnings that say only that the host is busy.
pub(crate) const SLOW_HOST_WARNINGS: [&str; 4] = [
    "hrtimer: interrupt took",
    "hogged CPU for",
    "sched: DL replenish lagged",
    "clocksource: Long readout interval",
];

/// Options for a [`Guest`].
#[must_use]
pub struct GuestBuilder {
    lab: Lab,
    machine: MachineBuilder,
    kernel_options: String,
}

/// Debian under QEMU, with an IOMMU. Its disk forgets every change when it ends.
///
/// Commands run as root in `sh -e -o pipefail`, in `/lab` (see [`Lab::share`]), and can call the
/// functions of `guest/prelude.sh`.
#[derive(Clone)]
pub struct Guest {
    pub(crate) lab: Lab,
    system: Rc<System>,
}

struct System {
    qemu: Process,
    jobs: Cell<u32>,
    powered: Cell<bool>,
    expected_warnings: RefCell<Vec<String>>,
    /// Where `start_opensm` has it log.
    opensm_log: PathBuf,
}

impl Lab {
    /// A guest with one CPU and 512 MiB.
    pub fn guest(&self, name: &str) -> GuestBuilder {
        // QEMU wants the IOMMU before the devices that it translates for.
        let iommu = ["-device", "intel-iommu,intremap=on,caching-mode=on"];
        GuestBuilder {
            lab: self.clone(),
            machine: self.machine(name, Arch::X86).memory_mib(512).args(iommu),
            kernel_options: format!("{KERNEL_OPTIONS} tsc_early_khz={}", tsc_khz()),
        }
    }

    /// Guests with these names on cards 0 and 1.
    pub fn guests(&self, sim: &Sim, names: [&str; 2]) -> Result<[Guest; 2]> {
        let boot = |index: usize| self.guest(names[index]).card(sim.card(index)).boot();
        Ok([boot(0)?, boot(1)?])
    }
}

/// The rate of the host's time-stamp counter, which a guest reads too. A guest that measures it on a
/// busy host can be out by a factor of 30, and then so is each of its timeouts.
fn tsc_khz() -> u128 {
    let ticks = || -> u64 {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 CPU has the counter.
        return unsafe { std::arch::x86_64::_rdtsc() };
        // Zero has the guest measure after all.
        #[cfg(not(target_arch = "x86_64"))]
        0
    };
    let (start, first) = (Instant::now(), ticks());
    std::thread::sleep(Duration::from_millis(100));
    u128::from(ticks().wrapping_sub(first)) * 1_000_000 / start.elapsed().as_nanos()
}

impl GuestBuilder {
    /// Plugs a card in.
    pub fn card(mut self, card: Slot) -> Self {
        self.machine = self.machine.card(card);
        self
    }

    /// Sets the size of RAM.
    pub fn memory_mib(mut self, memory_mib: u32) -> Self {
        self.machine = self.machine.memory_mib(memory_mib);
        self
    }

    /// Adds QEMU options. Relative paths start from [`Lab::dir`].
    pub fn args(mut self, options: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.machine = self.machine.args(options);
        self
    }

    /// Appends to the kernel's command line.
    pub fn kernel_options(mut self, options: &str) -> Self {
        self.kernel_options = format!("{} {options}", self.kernel_options);
        self
    }

    /// Starts the guest and returns at once. Its first command waits for the boot.
    pub fn boot(self) -> Result<Guest> {
        let files = provision::guest()?;
        for (name, text) in SCRIPTS {
            let path = self.lab.share().join("jobs").join(name);
            if !path.exists() {
                fs::write(path, text)?;
            }
        }
        let disk = files.disk().display().to_string().replace(',', ",,");
        let disk = format!("file={disk},format=raw,if=virtio,snapshot=on");
        let folder = |it| format!("local,path={it},mount_tag={it},security_model=none");
        let kernel_options = format!("{} guest={}", self.kernel_options, self.machine.name);
        let qemu = self
            .machine
            .args(["-serial", "stdio", "-drive", &disk])
            .args(["-virtfs", &folder("share"), "-virtfs", &folder("bin")])
            .args(["-append", &kernel_options, "-initrd"])
            .args([files.initramfs()])
            .launch(&files.kernel())?;
        let system = Rc::new(System {
            opensm_log: self.lab.share().join(format!("opensm-{}.log", qemu.name)),
            qemu,
            jobs: Cell::new(0),
            powered: Cell::new(true),
            expected_warnings: RefCell::new(SLOW_HOST_WARNINGS.map(String::from).into()),
        });
        self.lab.watch(system.clone());
        Ok(Guest {
            lab: self.lab,
            system,
        })
    }
}

impl Guest {
    /// Runs `script` and returns its output, both streams. A non-zero status is an error.
    pub fn run(&self, script: impl AsRef<str>) -> Result<String> {
        self.spawn(script)?.finish()
    }

    /// Runs `script`, which may fail.
    pub fn attempt(&self, script: impl AsRef<str>) -> Result<Outcome> {
        self.spawn(script)?.outcome()
    }

    /// Starts `script` in the background.
    pub fn spawn(&self, script: impl AsRef<str>) -> Result<Job> {
        let qemu = &self.system.qemu;
        let number = self.system.jobs.replace(self.system.jobs.get() + 1);
        if number == 0 {
            let what = format!("guest {} to boot", qemu.name);
            let ready = || Ok(self.kernel_log().contains(kernel_log::READY).then_some(()));
            self.lab.wait_until(what, BOOT_LIMIT, ready)?;
        }
        let name = format!("{}-{number:03}", qemu.name);
        let job = Job::create(self.clone(), &name, script.as_ref())?;
        qemu.send_line(&name)?;
        Ok(job)
    }

    /// From now on, a kernel warning or an error of opensm's that contains `text` does not fail the scenario.
    pub fn expect_warning(&self, text: &str) {
        self.system.expected_warnings.borrow_mut().push(text.into());
    }

    /// From now on this guest's opensm may be stopped. In mid-sweep, it evicts the packets that
    /// still await an answer.
    pub fn expect_opensm_to_stop(&self) {
        self.expect_warning("ERR 5401");
    }

    /// From now on a port may go away under this guest's opensm. One that does so in mid-sweep
    /// leaves packets unanswered, and the sweep ends in errors.
    pub fn expect_ports_to_leave(&self) {
        self.expect_opensm_to_stop();
        for code in ["5410", "5411", "3113", "3119", "3120", "1A06"] {
            self.expect_warning(&format!("ERR {code}"));
        }
        self.expect_warning("Errors during initialization");
        // A join that ends as the carrier goes hands its packets to the queue that drops all.
        self.expect_warning(
            "ipoib_mcast_join_finish:dev_queue_xmit failed to re-queue packet, ret:2",
        );
    }

    /// Stops the machine dead, with no word to its peers.
    pub fn cut_power(&self) {
        self.system.powered.set(false);
        self.system.qemu.kill();
    }

    /// What the kernel has printed since the boot.
    pub fn kernel_log(&self) -> String {
        self.system.console()
    }
}

impl System {
    fn console(&self) -> String {
        read_log(&machine::console(&self.qemu))
    }
}

impl Watched for System {
    fn check(&self) -> Result<()> {
        let (name, console) = (&self.qemu.name, self.console());
        let ending = || format!("its console ends:\n{}\n", quote(&console));
        let expected = self.expected_warnings.borrow();
        if let Some(warning) = kernel_log::first_warning(&console, &expected) {
            bail!("the kernel of guest {name} warns: {warning}\n{}", ending());
        }
        if let Some(error) = opensm_log::first_error(&read_log(&self.opensm_log), &expected) {
            bail!("opensm in guest {name} logs: {error}");
        }
        if !self.powered.get() {
            return Ok(());
        }
        self.qemu.ensure_running().with_context(ending)
    }

    fn stop(&self, lab: &Lab) -> Result<()> {
        self.qemu.stop(lab)
    }
}
