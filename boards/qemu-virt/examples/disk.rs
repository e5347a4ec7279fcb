//! Runs the lab's random reads and writes on each remote disk that the host's `disks.txt` names.
//! It overwrites them.

#![no_std]
#![no_main]

use bareverbs_lab_disk::{BUFFER_BYTES, DISK_BYTES, Workload};
use bareverbs_qemu_virt::{card, entry, or_exit, programs};
use defmt::{Display2Format, info};
use semihosting::fs::File;
use semihosting::io::Read;
use static_cell::{ConstStaticCell, StaticCell};

static TABLES: StaticCell<[u8; 192 << 10]> = StaticCell::new();
static COPY: ConstStaticCell<[u8; DISK_BYTES]> = ConstStaticCell::new([0; DISK_BYTES]);
/// Ordinary static memory, which the target reads and writes in place.
static BUFFERS: [ConstStaticCell<[u8; BUFFER_BYTES]>; 2] =
    [const { ConstStaticCell::new([0; BUFFER_BYTES]) }; 2];

entry!(main);

fn main() {
    let mut text = [0; 512];
    let len = must(File::open(c"disks.txt").and_then(|mut file| file.read(&mut text)));
    let mut node = programs::node(card(TABLES.uninit().as_mut()));
    or_exit(node.wait_active(core::time::Duration::from_secs(240)));
    let buffers = BUFFERS.each_ref().map(|memory| {
        let adopted = node.device_mut().adopt(&mut memory.take()[..]);
        or_exit(adopted.map_err(|refused| refused.error))
    });
    let mut workload = must(Workload::new(COPY.take(), buffers));
    for url in must(str::from_utf8(&text[..len])).lines() {
        must(workload.run(&mut node, &must(url.parse()), &|line| {
            info!("{}", Display2Format(&line));
        }));
    }
    or_exit(node.shutdown());
}

fn must<T>(result: Result<T, impl core::fmt::Display>) -> T {
    if let Err(error) = &result {
        defmt::error!("{}", Display2Format(error));
    }
    or_exit(result.map_err(|_| "the run has failed"))
}
