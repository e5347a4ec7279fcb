//! Firmware images: building them, booting them, and reading their logs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use defmt_decoder::{DecodeError, Table};
use object::{Object, ObjectSymbol};

use crate::process::{quote, read_log};
use crate::{Arch, Lab, Machine, MachineBuilder, output_of, provision};

const LOG_LIMIT: Duration = Duration::from_secs(300);

/// A board that the repository has images for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Board {
    Aarch64,
    Armv7,
    Riscv64,
    Uefi,
}

impl Board {
    pub(crate) const ALL: [Self; 4] = [Self::Aarch64, Self::Armv7, Self::Riscv64, Self::Uefi];

    pub(crate) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// The board's folder, its Rust target and its machine.
    fn parts(self) -> (&'static str, &'static str, Arch) {
        match self {
            Self::Aarch64 => ("boards/qemu-virt", "aarch64-unknown-none", Arch::Aarch64),
            Self::Armv7 => ("boards/qemu-virt", "armv7a-none-eabi", Arch::Armv7),
            Self::Riscv64 => (
                "boards/qemu-virt",
                "riscv64gc-unknown-none-elf",
                Arch::Riscv64,
            ),
            Self::Uefi => ("boards/uefi", "x86_64-unknown-uefi", Arch::X86Uefi),
        }
    }

    /// `cargo VERB` for this board.
    pub(crate) fn cargo(self, verb: &str) -> Result<Command> {
        let (folder, target, _) = self.parts();
        cross_cargo(folder, verb, target)
    }

    /// Builds one of the board's examples.
    pub(crate) fn build(self, example: &str) -> Result<Image> {
        self.build_with(example, &[])
    }

    pub(crate) fn build_with(self, example: &str, options: &[&str]) -> Result<Image> {
        output_of(
            self.cargo("build")?
                .args(["--example", example])
                .args(options),
        )?;
        let mut path = build_dir()
            .join(self.parts().1)
            .join("release/examples")
            .join(example);
        if self == Self::Uefi {
            path.set_extension("efi");
        }
        Ok(Image { board: self, path })
    }
}

pub(crate) fn build_dir() -> PathBuf {
    Lab::output_dir().with_file_name("firmware")
}

/// `cargo VERB` for a bare-metal target, in a folder of the repository.
pub(crate) fn cross_cargo(folder: &str, verb: &str, target: &str) -> Result<Command> {
    let mut command = provision::cross_cargo(verb, target)?;
    command
        .current_dir(Lab::workspace().join(folder))
        .env("CARGO_TARGET_DIR", build_dir())
        .arg("--release")
        .stderr(Stdio::inherit());
    Ok(command)
}

/// A built image.
pub(crate) struct Image {
    board: Board,
    pub(crate) path: PathBuf,
}

pub(crate) struct Symbol {
    pub(crate) name: String,
    pub(crate) size: u64,
}

impl Image {
    pub(crate) fn symbols(&self) -> Result<Vec<Symbol>> {
        let bytes = fs::read(&self.path)?;
        let file = object::File::parse(&*bytes)?;
        let symbols = file.symbols().map(|symbol| {
            Ok(Symbol {
                name: symbol.name()?.into(),
                size: symbol.size(),
            })
        });
        symbols.collect()
    }

    /// A UEFI image as the one that a stick boots, which is a new folder in `parent`.
    pub(crate) fn on_stick(&self, parent: &Path) -> Result<Self> {
        let path = parent.join("stick");
        fs::create_dir_all(path.join("EFI/BOOT"))?;
        fs::copy(&self.path, path.join("EFI/BOOT/BOOTX64.EFI"))?;
        Ok(Self { path, ..*self })
    }

    /// Starts the image on a machine that `equip` has given its card.
    pub(crate) fn boot(
        &self,
        lab: &Lab,
        equip: impl FnOnce(MachineBuilder) -> MachineBuilder,
    ) -> Result<Firmware> {
        let mut machine = equip(lab.machine(&self.board.name(), self.board.parts().2));
        let mut strings = None;
        if self.board != Board::Uefi {
            machine = machine.args(["-semihosting"]);
            strings = Some(
                Table::parse(&fs::read(&self.path)?)?.context("the image has no defmt table")?,
            );
        }
        Ok(Firmware {
            lab: lab.clone(),
            machine: machine.boot(&self.path)?,
            strings,
        })
    }
}

/// A running image.
pub(crate) struct Firmware {
    lab: Lab,
    machine: Machine,
    /// What defmt's frames refer to; none where the image prints text.
    strings: Option<Table>,
}

impl Firmware {
    /// All that it has logged, decoded.
    fn log(&self) -> Result<String> {
        let Some(strings) = &self.strings else {
            return Ok(read_log(&self.machine.console()));
        };
        let mut decoder = strings.new_stream_decoder();
        decoder.received(&fs::read(self.machine.stdout())?);
        let mut log = String::new();
        loop {
            match decoder.decode() {
                Ok(frame) => log += &format!("{}\n", frame.display(false)),
                Err(DecodeError::UnexpectedEof) => return Ok(log),
                Err(error) => return Err(anyhow!("the defmt log is unreadable: {error}")),
            }
        }
    }

    /// Waits until it has logged `text` this many times, and returns the whole log.
    pub(crate) fn wait_for(&self, text: &str, times: usize) -> Result<String> {
        let found = self
            .lab
            .wait_until(format!("the firmware to log `{text}`"), LOG_LIMIT, || {
                let (running, log) = (self.machine.status()?.is_none(), self.log()?);
                let found = log.matches(text).count() >= times;
                ensure!(
                    found || running,
                    "the machine stopped before it logged `{text}`"
                );
                Ok(found.then_some(log))
            });
        found.with_context(|| self.ending())
    }

    /// Waits for the machine to stop, which it must do with success, and returns the log.
    pub(crate) fn finish(self) -> Result<String> {
        let stopped = self
            .lab
            .wait_until("the firmware to end", LOG_LIMIT, || self.machine.status());
        ensure!(
            stopped.with_context(|| self.ending())?.success(),
            self.ending()
        );
        self.log()
    }

    fn ending(&self) -> String {
        format!(
            "its log ends:\n{}\n",
            quote(&self.log().unwrap_or_default())
        )
    }
}

impl Drop for Firmware {
    /// Keeps the decoded log beside the raw one.
    fn drop(&mut self) {
        if let Ok(log) = self.log() {
            fs::write(self.machine.stdout().with_extension("log"), log).ok();
        }
    }
}
