//! The guest: Debian's kernel, rdma-core and tools, unmodified, with a shell script for `init`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::{SUITE, bootstrap, cached};
use crate::output_of;

const PACKAGES: &str = "linux-image-amd64 tiny-initramfs busybox-static kmod procps pciutils \
    iproute2 iputils-ping iputils-arping ethtool strace rdma-core ibverbs-providers ibverbs-utils \
    rdmacm-utils perftest opensm infiniband-diags python3-pyverbs nvme-cli valgrind libc6-dev \
    libibverbs-dev librdmacm-dev fio libfabric-bin ucx-utils qperf tgt targetcli-fb \
    open-iscsi shim-signed grub-efi-amd64-signed dracut-core dracut-network jq dosfstools mtools \
    fdisk";
/// Left out only to install faster.
const UNUSED: [&str; 6] = [
    "/usr/share/man/*",
    "/usr/share/locale/*",
    "/usr/lib/modules/*/kernel/sound/*",
    "/usr/lib/modules/*/kernel/drivers/gpu/*",
    "/usr/lib/modules/*/kernel/drivers/media/*",
    "/usr/lib/modules/*/kernel/drivers/net/wireless/*",
];
const DISK_SIZE: &str = "2G";
/// What `init` needs to mount the disk and the host's folders.
const BOOT_MODULES: [&str; 5] = ["virtio_blk", "crc32c_generic", "ext4", "9pnet_virtio", "9p"];
const INIT: &str = include_str!("../../guest/init.sh");

pub(crate) struct GuestFiles {
    system: PathBuf,
    boot: PathBuf,
}

pub(crate) fn guest() -> Result<GuestFiles> {
    let system = cached("guest", &[SUITE, PACKAGES, &UNUSED.join(" ")], install)?;
    let recipe = [&system.to_string_lossy(), INIT, &BOOT_MODULES.join(" ")];
    let boot = cached("boot", &recipe, |dir| make_boot(&system.join("root"), dir))?;
    Ok(GuestFiles { system, boot })
}

impl GuestFiles {
    /// The guest's files, as the host sees them.
    pub(crate) fn root(&self) -> PathBuf {
        self.system.join("root")
    }

    pub(crate) fn disk(&self) -> PathBuf {
        self.system.join("disk.ext4")
    }

    pub(crate) fn kernel(&self) -> PathBuf {
        self.boot.join("kernel")
    }

    pub(crate) fn initramfs(&self) -> PathBuf {
        self.boot.join("initramfs")
    }
}

fn install(dir: &Path) -> Result<()> {
    // A tar file, since without root the installed files belong to IDs of a user namespace.
    let archive = dir.join("root.tar");
    let excluded = UNUSED.map(|path| format!("--dpkgopt=path-exclude={path}"));
    let mut options = vec!["--variant=apt"];
    options.extend(excluded.iter().map(String::as_str));
    bootstrap(&options, PACKAGES, &[SUITE], &archive)?;
    fs::create_dir(dir.join("root"))?;
    let unpack = "tar -xf root.tar -C root --no-same-owner --exclude=./dev/*";
    let format = "/sbin/mke2fs -q -t ext4 -O ^has_journal -d root disk.ext4";
    for line in [unpack, &format!("{format} {DISK_SIZE}")] {
        let words: Vec<_> = line.split(' ').collect();
        output_of(Command::new(words[0]).args(&words[1..]).current_dir(dir))?;
    }
    Ok(fs::remove_file(archive)?)
}

/// The folder of the kernel's modules.
fn release(root: &Path) -> Result<fs::DirEntry> {
    let release = fs::read_dir(root.join("usr/lib/modules"))?.next();
    Ok(release.context("the guest has no kernel")??)
}

fn make_boot(root: &Path, dir: &Path) -> Result<()> {
    let kernel = format!("boot/vmlinuz-{}", release(root)?.file_name().display());
    fs::copy(root.join(kernel), dir.join("kernel"))?;
    pack_initramfs(root, INIT, &BOOT_MODULES, dir)
}

pub(super) fn write_program(path: &Path, script: &str) -> Result<()> {
    fs::write(path, script)?;
    Ok(fs::set_permissions(
        path,
        fs::Permissions::from_mode(0o755),
    )?)
}

/// Makes `initramfs` in `dir`, of busybox, `init` and the modules in the order of their loading.
pub(super) fn pack_initramfs(root: &Path, init: &str, modules: &[&str], dir: &Path) -> Result<()> {
    let release = release(root)?;
    let tree = dir.join("tree");
    fs::create_dir_all(tree.join("modules"))?;
    fs::copy(root.join("usr/bin/busybox"), tree.join("busybox"))?;
    write_program(&tree.join("init"), init)?;
    let busybox = || Command::new(tree.join("busybox"));
    let dependencies = fs::read_to_string(release.path().join("modules.dep"))?;
    for (index, module) in load_order(&dependencies, modules)?.into_iter().enumerate() {
        // Unpacked here, where it is not emulated.
        let packed = tree.join(format!("modules/{index:02}.ko.xz"));
        fs::copy(release.path().join(module), &packed)?;
        output_of(busybox().arg("unxz").arg(packed))?;
    }
    let pack = "./busybox find . | ./busybox cpio -o -H newc -R 0:0 > ../initramfs";
    output_of(busybox().args(["sh", "-c", pack]).current_dir(&tree))?;
    Ok(fs::remove_dir_all(tree)?)
}

/// The files of `modules`, each after those it depends on.
fn load_order<'a>(modules_dep: &'a str, modules: &[&str]) -> Result<Vec<&'a str>> {
    let mut order = Vec::new();
    for module in modules {
        let entry = format!("/{module}.ko.xz:");
        let line = modules_dep.lines().find(|line| line.contains(&entry));
        let line = line.with_context(|| format!("the guest's kernel has no module {module}"))?;
        for file in line.split([':', ' ']).rev() {
            if !file.is_empty() && !order.contains(&file) {
                order.push(file);
            }
        }
    }
    Ok(order)
}
