//! A QEMU new enough to have a vfio-user client (10.1), run from its own folder.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::{SUITE, bootstrap, cached};

const BACKPORTS: &str = "trixie-backports";
const PACKAGES: &str = "base-files qemu-system-x86 qemu-system-arm qemu-system-riscv ovmf";

pub(crate) struct Qemu(PathBuf);

pub(crate) fn qemu() -> Result<Qemu> {
    let dir = cached("qemu", &[BACKPORTS, PACKAGES], |dir| {
        let prefer = format!("--aptopt=APT::Default-Release \"{BACKPORTS}\"");
        let options = ["--variant=extract", "--mode=chrootless", &prefer];
        bootstrap(&options, PACKAGES, &[SUITE, BACKPORTS], &dir.join("root"))
    })?;
    Ok(Qemu(dir.join("root")))
}

impl Qemu {
    /// `qemu-system-ARCH`, on the C library that it was built for.
    pub(crate) fn command(&self, arch: &str) -> Command {
        let libraries = self.0.join("usr/lib/x86_64-linux-gnu");
        let mut command = Command::new(libraries.join("ld-linux-x86-64.so.2"));
        command
            .env("QEMU_MODULE_DIR", libraries.join("qemu"))
            .arg("--library-path")
            .arg(libraries)
            .arg(self.0.join(format!("usr/bin/qemu-system-{arch}")));
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            command.arg("-L").arg(self.0.join(firmware));
        }
        command
    }

    pub(crate) fn ovmf(&self) -> PathBuf {
        self.0.join("usr/share/ovmf/OVMF.fd")
    }
}
