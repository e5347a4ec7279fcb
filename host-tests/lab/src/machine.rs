//! QEMU machines with simulated cards. They have no network unless a scenario adds a cable.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;

use crate::lab::Watched;
use crate::process::{Process, quote, read_log};
use crate::{Lab, Slot, provision};

/// A kind of machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    /// `q35` with a BIOS.
    X86,
    /// `q35` with OVMF, which starts a `.efi` image.
    X86Uefi,
    /// `virt,highmem=off` with a Cortex-A53.
    Aarch64,
    /// `virt,highmem=off` with a Cortex-A15.
    Armv7,
    /// `virt`, starting the image in machine mode.
    Riscv64,
}

impl Arch {
    /// QEMU's name for the architecture, the board, and the board's other options.
    fn qemu(self) -> (&'static str, &'static str, &'static [&'static str]) {
        match self {
            // Without AVX, which is slower to emulate than the code that it replaces.
            Self::X86 | Self::X86Uefi => ("x86_64", "q35", &["-cpu", "Westmere,+rdrand,+x2apic"]),
            Self::Aarch64 => ("aarch64", "virt,highmem=off", &["-cpu", "cortex-a53"]),
            Self::Armv7 => ("arm", "virt,highmem=off", &["-cpu", "cortex-a15"]),
            Self::Riscv64 => ("riscv64", "virt", &["-bios", "none"]),
        }
    }
}

/// Options for a [`Machine`].
#[must_use]
pub struct MachineBuilder {
    lab: Lab,
    pub(crate) name: String,
    arch: Arch,
    memory_mib: u32,
    cards: Vec<Slot>,
    options: Vec<OsString>,
}

/// A machine that runs a firmware image.
pub struct Machine {
    lab: Lab,
    qemu: Rc<Process>,
}

impl Lab {
    /// A machine with 128 MiB, whose first serial port is logged to `NAME.console`.
    pub fn machine(&self, name: &str, arch: Arch) -> MachineBuilder {
        MachineBuilder {
            lab: self.clone(),
            name: self.unique_name(name),
            arch,
            memory_mib: 128,
            cards: Vec::new(),
            options: Vec::new(),
        }
    }
}

impl MachineBuilder {
    /// Plugs a card in.
    pub fn card(mut self, card: Slot) -> Self {
        self.cards.push(card);
        self
    }

    /// Sets the size of RAM.
    pub fn memory_mib(mut self, memory_mib: u32) -> Self {
        self.memory_mib = memory_mib;
        self
    }

    /// Adds QEMU options. Relative paths start from [`Lab::dir`].
    pub fn args(mut self, options: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.options.extend(options.into_iter().map(Into::into));
        self
    }

    /// Starts `image`, as QEMU's `-kernel` does. A folder is booted as a FAT disk.
    pub fn boot(self, image: &Path) -> Result<Machine> {
        let lab = self.lab.clone();
        let qemu = Rc::new(self.launch(image)?);
        lab.watch(qemu.clone());
        Ok(Machine { lab, qemu })
    }

    pub(crate) fn launch(self, image: &Path) -> Result<Process> {
        let qemu = provision::qemu()?;
        self.lab.take_turn()?;
        let (system, board, board_options) = self.arch.qemu();
        let size = format!("{}M", self.memory_mib);
        // The simulator reaches RAM through this descriptor.
        let ram = format!("memory-backend-memfd,id=ram,size={size},share=on");
        let mut command = qemu.command(system);
        command
            .args(["-nodefaults", "-no-user-config", "-no-reboot"])
            .args(["-display", "none", "-nic", "none", "-accel", "tcg"])
            .args(["-m", &size, "-object", &ram])
            .args(["-machine", &format!("{board},memory-backend=ram")])
            .args(board_options)
            .args(["-serial", &format!("file:{}.console", self.name)])
            .args(self.options);
        match image.is_dir() {
            true => command
                .arg("-drive")
                .arg(format!("format=raw,file=fat:rw:{}", image.display())),
            false => command.arg("-kernel").arg(image),
        };
        if self.arch == Arch::X86Uefi {
            command.arg("-bios").arg(qemu.ovmf());
        }
        for card in self.cards {
            let mut device = json!({
                "driver": "vfio-user-pci",
                "socket": {"type": "unix", "path": card.socket},
                "rombar": 0,
                // The default of 5 s is too short on a busy host.
                "x-msg-timeout": 60_000,
            });
            for (property, value) in card.properties {
                device[property] = value;
            }
            command.args(["-device", &device.to_string()]);
        }
        Process::start(&self.name, &mut command, self.lab.dir())
    }
}

impl Machine {
    /// The file that the first serial port writes.
    pub fn console(&self) -> PathBuf {
        console(&self.qemu)
    }

    /// The file that holds QEMU's own output, which is where semihosting writes.
    pub fn stdout(&self) -> PathBuf {
        self.qemu.stdout()
    }

    /// Waits until the serial port has printed `text`, and returns all it has printed.
    pub fn wait_for(&self, text: &str, limit: Duration) -> Result<String> {
        let what = format!("{} to print `{text}`", self.qemu.name);
        let printed = || read_log(&self.console());
        let found = self.lab.wait_until(what, limit, || {
            let status = self.qemu.status()?;
            match (printed(), status) {
                (printed, _) if printed.contains(text) => Ok(Some(printed)),
                (_, Some(status)) => Err(self.qemu.ended(status)),
                (_, None) => Ok(None),
            }
        });
        found.with_context(|| format!("its console ends:\n{}\n", quote(&printed())))
    }

    /// QEMU's exit status, if the machine has stopped.
    pub fn status(&self) -> Result<Option<ExitStatus>> {
        self.qemu.status()
    }
}

pub(crate) fn console(qemu: &Process) -> PathBuf {
    qemu.stderr.with_extension("console")
}

/// Firmware may power its machine off, but not report a failure by doing so.
impl Watched for Process {
    fn check(&self) -> Result<()> {
        match self.status()? {
            Some(status) if !status.success() => Err(self.ended(status)),
            _ => Ok(()),
        }
    }

    fn stop(&self, _: &Lab) -> Result<()> {
        self.kill();
        Ok(())
    }
}
