//! A disk to boot from: Debian's shim and GRUB in its ESP, and Debian's kernel in its root.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::cached;
use super::guest::{guest, pack_initramfs, write_program};
use crate::output_of;

const INIT: &str = include_str!("../../guest/remote_init.sh");
const ROOT_INIT: &str = include_str!("../../guest/remote_root.sh");
const MENU: &str = include_str!("../../guest/grub.cfg");
/// Debian's GRUB reads this first, as after an installation.
const FIND_MENU: &str = "search --label --set=root remote\nconfigfile /boot/grub.cfg\n";
const MODULES: [&str; 6] = [
    "crc32c_generic",
    "ext4",
    "nvme-rdma",
    "ib_ipoib",
    "mlx4_ib",
    "mlx4_en",
];
const DISK_BYTES: u64 = 100 << 20;
const PARTITIONS: &str = "label: gpt\nstart=1MiB, size=34MiB, type=uefi\nstart=35MiB, size=64MiB\n";
/// Programs of the guest's, each with its arguments.
const MAKE_ESP: [&str; 2] = [
    "usr/sbin/mkfs.fat -F 32 -s 1 --offset 2048 disk.img 34816",
    "usr/bin/mcopy -s -i disk.img@@1M EFI ::",
];
const MAKE_ROOT: &str =
    "-q -t ext4 -O ^has_journal -L remote -E offset=36700160 -d root disk.img 64M";
const GRUB_ENVIRONMENT_BYTES: usize = 1024;

pub(crate) fn boot_disk() -> Result<PathBuf> {
    let files = guest()?;
    let (debian, kernel) = (files.root(), files.kernel());
    let steps = format!("{MODULES:?} {PARTITIONS} {MAKE_ESP:?} {MAKE_ROOT}");
    let origin = debian.to_string_lossy();
    let recipe = [&origin, INIT, ROOT_INIT, MENU, FIND_MENU, &steps];
    let dir = cached("boot-disk", &recipe, |dir| {
        fill_esp(&debian, &dir.join("EFI"))?;
        fill_root(&debian, &kernel, &dir.join("root"))?;
        File::create(dir.join("disk.img"))?.set_len(DISK_BYTES)?;
        fs::write(dir.join("partitions"), PARTITIONS)?;
        let table = File::open(dir.join("partitions"))?;
        output_of(program(&debian, "usr/sbin/sfdisk -q disk.img", dir).stdin(table))?;
        for line in MAKE_ESP {
            output_of(&mut program(&debian, line, dir))?;
        }
        let mut mke2fs = Command::new("/sbin/mke2fs");
        output_of(mke2fs.args(MAKE_ROOT.split(' ')).current_dir(dir))?;
        Ok(fs::remove_dir_all(dir.join("root"))?)
    })?;
    Ok(dir.join("disk.img"))
}

fn fill_esp(debian: &Path, efi: &Path) -> Result<()> {
    fs::create_dir_all(efi.join("BOOT"))?;
    fs::create_dir_all(efi.join("debian"))?;
    for (from, to) in [
        ("shim/shimx64.efi.signed", "BOOTX64.EFI"),
        ("grub/x86_64-efi-signed/grubx64.efi.signed", "grubx64.efi"),
    ] {
        fs::copy(debian.join("usr/lib").join(from), efi.join("BOOT").join(to))?;
    }
    Ok(fs::write(efi.join("debian/grub.cfg"), FIND_MENU)?)
}

fn fill_root(debian: &Path, kernel: &Path, root: &Path) -> Result<()> {
    for folder in ["boot", "dev", "proc", "sbin", "sys"] {
        fs::create_dir_all(root.join(folder))?;
    }
    fs::copy(debian.join("usr/bin/busybox"), root.join("busybox"))?;
    write_program(&root.join("sbin/init"), ROOT_INIT)?;
    fs::copy(kernel, root.join("boot/vmlinuz"))?;
    pack_initramfs(debian, INIT, &MODULES, &root.join("boot"))?;
    let heading = "# GRUB Environment Block\n";
    let environment = format!("{heading:#<GRUB_ENVIRONMENT_BYTES$}");
    fs::write(root.join("boot/grubenv"), environment)?;
    Ok(fs::write(root.join("boot/grub.cfg"), MENU)?)
}

/// A program of the guest's, run on the host with the C library that it was built for.
fn program(debian: &Path, line: &str, dir: &Path) -> Command {
    let libraries = debian.join("usr/lib/x86_64-linux-gnu");
    let (name, arguments) = line.split_once(' ').unwrap_or((line, ""));
    let mut command = Command::new(libraries.join("ld-linux-x86-64.so.2"));
    command
        .current_dir(dir)
        .env("GCONV_PATH", libraries.join("gconv"))
        .args(["--argv0", name, "--library-path"])
        .args([libraries, debian.join(name)])
        .args(arguments.split(' '));
    command
}
