//! Why VFIO would refuse a device, found without opening it.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::string::String;
use std::vec::Vec;
use std::{fmt, format, vec};

use super::host::Host;
use super::pool::Pool;
use crate::PciAddress;

/// Something that keeps VFIO from giving this process a device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Obstacle {
    /// Nothing is at this address.
    NoDevice(PciAddress),
    /// No IOMMU translates for the device.
    NoIommu(PciAddress),
    /// The device is not bound to vfio-pci.
    WrongDriver {
        /// The device.
        address: PciAddress,
        /// The driver that has it, if any.
        driver: Option<String>,
    },
    /// Kernel drivers hold other devices that the IOMMU cannot tell from this one.
    SharedGroup {
        /// The IOMMU group.
        group: u32,
        /// Each such device's address and driver.
        others: Vec<(String, String)>,
    },
    /// The machine's firmware demands a one-to-one mapping for the device.
    FirmwareRegion {
        /// The region's first address.
        first: u64,
        /// Its last address.
        last: u64,
    },
    /// This device node does not exist, although the device is bound to vfio-pci.
    NoNode(PathBuf),
    /// This user may not read and write this device node.
    Permissions(PathBuf),
    /// The memory that the card must reach is more than this process may lock.
    Memlock {
        /// Bytes that must be locked in all.
        needed: u64,
        /// The limit, in bytes.
        limit: u64,
    },
}

impl Obstacle {
    /// A short name that scripts can rely on.
    pub fn name(&self) -> &'static str {
        match self {
            Self::NoDevice(_) => "no-card",
            Self::NoIommu(_) => "no-iommu",
            Self::WrongDriver { .. } => "wrong-driver",
            Self::SharedGroup { .. } => "shared-group",
            Self::FirmwareRegion { .. } => "firmware-region",
            Self::NoNode(_) => "no-device-node",
            Self::Permissions(_) => "permissions",
            Self::Memlock { .. } => "memlock",
        }
    }

    /// What to run: a line for the shell, with any advice in a trailing comment.
    pub fn cure(&self) -> String {
        match self {
            Self::NoDevice(_) => "lspci -D -d 15b3:  # lists the Mellanox cards".into(),
            Self::NoIommu(_) => "sudo systemctl reboot --firmware-setup  # turn on VT-d or AMD-Vi; \
                on Intel, also add intel_iommu=on to the kernel's command line"
                .into(),
            Self::WrongDriver { address, driver } => format!(
                "sudo modprobe vfio-pci && {}",
                bind_to_vfio(&format!("{address}"), driver.is_some())
            ),
            Self::SharedGroup { others, .. } => {
                let unbind: Vec<_> = others.iter().map(|(name, _)| unbind(name)).collect();
                format!("{}  # Linux loses them; or move the card to another slot", unbind.join(" && "))
            }
            Self::FirmwareRegion { .. } => "sudo systemctl reboot --firmware-setup  # turn off \
                the slot's reserved memory region (RMRR, on HPE \"shared memory\"), or use another slot"
                .into(),
            Self::NoNode(_) => "sudo modprobe vfio-pci  # a container needs /dev/vfio passed in".into(),
            Self::Permissions(path) => format!("sudo chown $(id -u) {}", path.display()),
            Self::Memlock { needed, .. } => format!(
                "sudo prlimit --memlock={needed} --pid $$  # for this shell; \
                 /etc/security/limits.conf makes it last"
            ),
        }
    }
}

fn unbind(name: &str) -> String {
    format!("echo {name} | sudo tee /sys/bus/pci/devices/{name}/driver/unbind")
}

fn bind_to_vfio(name: &str, bound: bool) -> String {
    let mut steps = vec![format!(
        "echo vfio-pci | sudo tee /sys/bus/pci/devices/{name}/driver_override"
    )];
    steps.extend(bound.then(|| unbind(name)));
    steps.push(format!("echo {name} | sudo tee /sys/bus/pci/drivers_probe"));
    steps.join(" && ")
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoDevice(address) => write!(f, "there is no PCI device at {address}"),
            Self::NoIommu(address) => write!(f, "no IOMMU is active for {address}"),
            Self::WrongDriver { address, driver } => {
                let driver = driver.as_deref().unwrap_or("no driver");
                write!(
                    f,
                    "{address} is bound to {driver}, and must be bound to vfio-pci"
                )
            }
            Self::SharedGroup { group, others } => {
                let others: Vec<_> = others
                    .iter()
                    .map(|(name, driver)| format!("{name} ({driver})"))
                    .collect();
                write!(
                    f,
                    "IOMMU group {group} is shared with {}",
                    others.join(", ")
                )
            }
            Self::FirmwareRegion { first, last } => write!(
                f,
                "the machine's firmware demands a one-to-one mapping of {first:#x}-{last:#x} for this device"
            ),
            Self::NoNode(path) => write!(f, "{} does not exist", path.display()),
            Self::Permissions(path) => {
                write!(f, "this user may not read and write {}", path.display())
            }
            Self::Memlock { needed, limit } => {
                write!(
                    f,
                    "{needed} bytes must be locked in memory, and the memlock limit is {limit}"
                )
            }
        }
    }
}

/// Whether the kernel lets VFIO have a group while `driver` holds one of its devices.
fn leaves_dma_alone(driver: &str) -> bool {
    is_vfio(driver) || matches!(driver, "pci-stub" | "pcieport")
}

fn is_vfio(driver: &str) -> bool {
    driver.replace('_', "-").ends_with("vfio-pci")
}

fn node_obstacle(path: &Path) -> Option<Obstacle> {
    if !path.exists() {
        return Some(Obstacle::NoNode(path.into()));
    }
    // Opening a group to find out would keep other programs out of it meanwhile.
    let name = CString::new(path.as_os_str().as_bytes()).ok()?;
    // SAFETY: `name` is a C string that outlives the call.
    let refused = unsafe {
        libc::faccessat(
            libc::AT_FDCWD,
            name.as_ptr(),
            libc::R_OK | libc::W_OK,
            libc::AT_EACCESS,
        )
    } != 0;
    refused.then(|| Obstacle::Permissions(path.into()))
}

impl Host {
    /// Everything that would keep this process from opening the device at `address` and giving it
    /// `dma_bytes` of memory, in the order in which to cure it.
    pub fn obstacles(&self, address: PciAddress, dma_bytes: usize) -> Vec<Obstacle> {
        let Some(function) = self.function(address) else {
            return vec![Obstacle::NoDevice(address)];
        };
        let mut found = Vec::new();
        if function.iommu_group.is_none() {
            found.push(Obstacle::NoIommu(address));
        }
        let bound = function.driver.as_deref().is_some_and(is_vfio);
        if !bound {
            found.push(Obstacle::WrongDriver {
                address,
                driver: function.driver,
            });
        }
        if let Some(group) = function.iommu_group {
            let mut others = self.group_drivers(group);
            others
                .retain(|(name, driver)| name.parse() != Ok(address) && !leaves_dma_alone(driver));
            if !others.is_empty() {
                found.push(Obstacle::SharedGroup { group, others });
            }
            found.extend(
                self.firmware_region(group)
                    .map(|(first, last)| Obstacle::FirmwareRegion { first, last }),
            );
            if bound {
                let nodes = [
                    self.path("dev/vfio/vfio"),
                    self.path(&format!("dev/vfio/{group}")),
                ];
                found.extend(nodes.iter().filter_map(|node| node_obstacle(node)));
            }
        }
        if let Some(memlock) = self.memlock() {
            let needed = memlock
                .used
                .saturating_add(Pool::chunk_size(dma_bytes).unwrap_or(usize::MAX) as u64);
            if needed > memlock.limit {
                found.push(Obstacle::Memlock {
                    needed,
                    limit: memlock.limit,
                });
            }
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;
    use std::string::ToString;

    use super::*;

    const CARD: &str = "0000:03:00.0";
    const NEEDED: u64 = 20 << 20;

    /// The files of a machine on which nothing is wrong.
    struct Machine(tempfile::TempDir);

    impl Machine {
        fn new() -> Self {
            let machine = Self(tempfile::tempdir().unwrap());
            machine.add_device(CARD, "vfio-pci");
            machine.write("dev/vfio/vfio", "");
            machine.write("dev/vfio/7", "");
            machine.write(
                "proc/self/status",
                "VmLck:\t       0 kB\nCapEff:\t0000000000000000\n",
            );
            machine.write(
                "proc/self/limits",
                "Max locked memory   unlimited   unlimited   bytes\n",
            );
            machine
        }

        fn path(&self, path: &str) -> PathBuf {
            let path = self.0.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            path
        }

        fn write(&self, path: &str, text: &str) {
            fs::write(self.path(path), text).unwrap();
        }

        fn remove(&self, path: &str) {
            fs::remove_file(self.path(path)).unwrap();
        }

        fn add_device(&self, name: &str, driver: &str) {
            let folder = format!("sys/bus/pci/devices/{name}");
            self.write(&format!("{folder}/vendor"), "0x15b3\n");
            self.write(&format!("{folder}/device"), "0x1003\n");
            symlink(
                format!("../drivers/{driver}"),
                self.path(&format!("{folder}/driver")),
            )
            .unwrap();
            symlink(
                "../iommu_groups/7",
                self.path(&format!("{folder}/iommu_group")),
            )
            .unwrap();
            symlink(
                self.path(&folder),
                self.path(&format!("sys/kernel/iommu_groups/7/devices/{name}")),
            )
            .unwrap();
        }

        fn obstacles(&self) -> Vec<Obstacle> {
            Host::at(self.0.path()).obstacles(CARD.parse().unwrap(), NEEDED as usize - 1)
        }

        fn only_obstacle(&self) -> Obstacle {
            let [obstacle] = self.obstacles().try_into().unwrap();
            obstacle
        }
    }

    #[test]
    fn bridges_stubs_and_ordinary_reserved_ranges_are_no_obstacle() {
        let machine = Machine::new();
        machine.add_device("0000:00:01.0", "pcieport");
        machine.add_device("0000:03:00.1", "pci-stub");
        machine.write(
            "sys/kernel/iommu_groups/7/reserved_regions",
            "0x0000000000000000 0x0000000000ffffff direct-relaxable\n0x00000000fee00000 0x00000000feefffff msi\n",
        );
        assert_eq!(machine.obstacles(), []);
    }

    #[test]
    fn a_missing_card_iommu_driver_and_node_are_told_apart() {
        for (file, name) in [
            ("sys/bus/pci/devices/0000:03:00.0/vendor", "no-card"),
            ("sys/bus/pci/devices/0000:03:00.0/iommu_group", "no-iommu"),
            ("sys/bus/pci/devices/0000:03:00.0/driver", "wrong-driver"),
            ("dev/vfio/7", "no-device-node"),
        ] {
            let machine = Machine::new();
            machine.remove(file);
            assert_eq!(machine.only_obstacle().name(), name);
        }
    }

    #[test]
    fn a_shared_group_names_each_blocking_device_and_its_driver() {
        let machine = Machine::new();
        machine.add_device("0000:04:00.0", "nvme");
        machine.add_device("0000:05:00.0", "igb");
        let obstacle = machine.only_obstacle();
        assert_eq!(
            obstacle.to_string(),
            "IOMMU group 7 is shared with 0000:04:00.0 (nvme), 0000:05:00.0 (igb)"
        );
        assert!(obstacle.cure().contains("0000:05:00.0/driver/unbind"));
    }

    #[test]
    fn a_region_that_firmware_reserves_is_named() {
        let machine = Machine::new();
        machine.write(
            "sys/kernel/iommu_groups/7/reserved_regions",
            "0x00000000bdf83000 0x00000000bdf84fff direct\n",
        );
        assert_eq!(
            machine.obstacles(),
            [Obstacle::FirmwareRegion {
                first: 0xbdf8_3000,
                last: 0xbdf8_4fff
            }]
        );
    }

    #[test]
    fn a_low_memlock_limit_binds_only_those_without_the_capability() {
        let machine = Machine::new();
        let low = [Obstacle::Memlock {
            needed: NEEDED,
            limit: 8 << 20,
        }];
        machine.write(
            "proc/self/limits",
            "Max locked memory   8388608   8388608   bytes\n",
        );
        assert_eq!(machine.obstacles(), low);
        machine.write(
            "proc/self/status",
            "VmLck:\t       0 kB\nCapEff:\t000001ffffffffff\n",
        );
        assert_eq!(machine.obstacles(), []);
        machine.write("proc/self/uid_map", "         0       1000          1\n");
        assert_eq!(machine.obstacles(), low);
    }
}
