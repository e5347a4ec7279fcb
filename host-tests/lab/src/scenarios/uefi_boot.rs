//! `uefi-boot [ib|ethernet] [nvmet|tgtd|lio]`: a machine whose only disk holds our image boots Debian
//! from each target.

use std::fs;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::linux::{IP, expect_text};
use super::storage::targets::{CHAP, Choice, Link, Server, Target, refuse_the_rest};
use crate::firmware::{Board, Firmware, Image};
use crate::{Lab, SimBuilder, kernel_log, provision};

/// The image in the lab's folder, and in the server.
const DISK: [&str; 2] = ["remote.img", "/dev/vdb"];
/// Unless named, each iSER target boots on one link only.
const LEFT_OUT: [(Link, Target); 2] = [(Link::Ib, Target::Lio), (Link::Ethernet, Target::Tgtd)];
const CLIENT: usize = 1;
const MENU: &str = "Leave";
/// Longer than tgtd leaves between its pings.
const MENU_TIME: Duration = Duration::from_secs(6);
const SAVED_BY_GRUB: &str = "chosen_in_menu=debian\n";
const SAVED_BY_LINUX: &str = "the root is /dev/nvme0n1p2 over rdma through mlx4_core";

pub(super) fn run(lab: &Lab) -> Result<()> {
    let words = &mut lab.arguments().to_vec();
    let left_out = if words.is_empty() { &LEFT_OUT[..] } else { &[] };
    let (links, targets) = (Link::take(words), Target::take(words));
    refuse_the_rest(words)?;
    let original = provision::boot_disk()?;
    let image = Board::Uefi.build("boot")?;
    for link in links {
        lab.step(format!("{}: start the targets", link.name()));
        let drive = format!("file={},format=raw,if=none,id=remote", DISK[0]);
        fs::copy(&original, lab.dir().join(DISK[0]))?;
        let device = "virtio-blk-pci,drive=remote,addr=0x1c";
        let server = Server::boot(lab, link, SimBuilder::with_real_link_time, |it| {
            it.args(["-drive", &drive, "-device", device])
        })?;
        server.join_network()?;
        // nvmet comes last, since it would notice that its Linux has been switched off.
        let is_wanted = |target: &&Target| !left_out.contains(&(link, **target));
        for &target in targets.iter().rev().filter(is_wanted) {
            let name = target.name();
            boot(lab, &server, &image, target).with_context(|| format!("from {name}"))?;
        }
        lab.shut_down()?;
    }
    Ok(())
}

/// The machine, and its keyboard.
struct Client {
    firmware: Firmware,
    monitor: UnixStream,
}

impl Client {
    /// Returns when the menu shows. tgtd's options come as arguments, and the others' in a file.
    fn start(lab: &Lab, server: &Server, image: &Image, target: Target) -> Result<Self> {
        let name = lab.unique_name("client");
        let (url, ours, [user, secret]) = (target.url(), IP[CLIENT], CHAP);
        let options = format!("{url} {ours}/24 --timeout 4m");
        let stick = image.on_stick(&lab.dir().join(&name))?;
        let beside = |file| stick.path.join("EFI/BOOT").join(file);
        let (image, arguments) = match target {
            Target::Tgtd => (image, vec!["-append", &options]),
            Target::Nvmet => {
                fs::write(stick.path.join("bareverbs.txt"), &options)?;
                (&stick, vec![])
            }
            Target::Lio => {
                let text = format!(
                    "\u{feff}# Windows\r\n{options}\r\n--chap-user={user} --secret-file s.txt"
                );
                let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
                fs::write(beside("bareverbs.txt"), utf16)?;
                fs::write(beside("s.txt"), format!("{secret}\r\n"))?;
                (&stick, vec![])
            }
        };
        server.guest.run("ip neighbour flush all")?;
        let monitor = format!("unix:{name}.monitor,server,nowait");
        let firmware = image.boot(lab, |machine| {
            let machine = machine.memory_mib(512).args(arguments);
            let port = "pcie-root-port,id=upstream,chassis=1";
            let machine = machine.args(["-monitor", &monitor, "-device", port]);
            machine.card(server.sim.card(CLIENT).with("bus", "upstream"))
        })?;
        // The image has to wait for a target that starts later.
        firmware.wait_for("trying again", 1)?;
        server.start(target, DISK[1])?;
        firmware.wait_for(MENU, 1)?;
        let monitor = UnixStream::connect(lab.dir().join(name + ".monitor"))?;
        Ok(Self { firmware, monitor })
    }

    fn order(&self, line: &str) -> Result<()> {
        Ok(writeln!(&self.monitor, "{line}")?)
    }

    /// Returns all that it has printed.
    fn switch_off(self) -> Result<String> {
        self.order("quit")?;
        self.firmware.finish()
    }
}

fn boot(lab: &Lab, server: &Server, image: &Image, target: Target) -> Result<()> {
    let (name, disk) = (target.name(), lab.dir().join(DISK[0]));
    // GRUB writes only what it changes, so each boot gets the disk as new.
    let mut file = fs::OpenOptions::new().write(true).open(&disk)?;
    std::io::copy(&mut fs::File::open(provision::boot_disk()?)?, &mut file)?;
    server
        .guest
        .run(format!("blockdev --flushbufs {}", DISK[1]))?;
    ensure!(!holds(&disk, SAVED_BY_GRUB)? && !holds(&disk, SAVED_BY_LINUX)?);
    let client = Client::start(lab, server, image, target)?;

    lab.step(format!(
        "{name}: GRUB's menu waits, and the target restarts"
    ));
    server.restart(target, DISK[1])?;
    lab.pause(MENU_TIME)?;
    let ping = format!("ping -q -c 1 -W 2 {}", IP[CLIENT]);
    server
        .guest
        .run(format!("ip neighbour flush all; until_true {ping}"))?;

    // The card would store these in the operating system's memory, if it still ran.
    let pings = server
        .guest
        .spawn(format!("ping -q -i 0.1 {}", IP[CLIENT]))?;
    client.order("sendkey d")?;
    client.firmware.wait_for("Linux version", 1)?;
    let handed_over = server.sim.counters()?;
    let commands = server.sim.commands_of(CLIENT)?;
    client.firmware.wait_for("Freeing initrd memory", 1)?;
    let since = server
        .sim
        .counters()?
        .since(&handed_over)
        .get(CLIENT, "dma_accesses")?;
    pings.signal("KILL")?;
    let before = handed_over.get(CLIENT, "dma_accesses")?;
    let held = handed_over.get(CLIENT, "host_bytes_mapped")?;
    lab.step(format!(
        "{name}: Linux runs; {before} DMA accesses so far, {since} after the hand-over"
    ));
    ensure!(
        before > 0 && since == 0 && held == 0,
        "the card still holds {held} bytes"
    );
    expect_text(commands.lines().last().unwrap_or_default(), "UNMAP_FA")?;
    ensure!(
        holds(&disk, SAVED_BY_GRUB)?,
        "GRUB's write is not on the disk"
    );

    if target != Target::Nvmet {
        return client.switch_off().map(drop);
    }
    client.firmware.wait_for(SAVED_BY_LINUX, 1)?;
    let log = client.switch_off()?;
    let log = log.replace("Run /init as init process", kernel_log::READY);
    let expected = crate::guest::SLOW_HOST_WARNINGS
        .into_iter()
        .chain(super::roce::MLX4_EN_WARNINGS);
    let warning = kernel_log::first_warning(&log, &expected.map(String::from).collect::<Vec<_>>());
    ensure!(warning.is_none(), "the booted kernel warns: {warning:?}");
    ensure!(
        holds(&disk, SAVED_BY_LINUX)?,
        "Linux's write is not on the disk"
    );
    lab.step(format!("{name}: {SAVED_BY_LINUX}"));
    Ok(())
}

fn holds(disk: &Path, text: &str) -> Result<bool> {
    let mut grep = std::process::Command::new("grep");
    Ok(grep
        .args(["-qaF", text.trim_end()])
        .arg(disk)
        .status()?
        .success())
}
