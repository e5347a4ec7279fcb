//! `bareverbs disk` on a second unit of each target: 3 TiB, written off its block boundaries.

use anyhow::Result;

use super::targets::{CHAP, Choice, Link, Server, Target};
use crate::scenarios::linux::{IP, expect_text};
use crate::{Guest, Lab};

const UNIT: u32 = 7;
const DISK_BYTES: u64 = 3 << 40;
/// Past what 32 bits can count in blocks of 512 bytes.
const OFFSET: u64 = (5 << 39) + 1234;
const LENGTH: u64 = 1_300_001;
/// Around the write, which must leave these as they are.
const MARGIN: u64 = 5000;

pub(super) fn check(
    lab: &Lab,
    server: &Server,
    ours: &Guest,
    targets: &[Target],
    link: Link,
) -> Result<()> {
    let [user, secret] = CHAP;
    let (start, span) = (OFFSET - MARGIN, LENGTH + 2 * MARGIN);
    for &target in targets {
        lab.step(format!("{}: bareverbs disk", target.name()));
        let (url, file) = (target.unit(UNIT), format!("/tmp/{}.large", target.name()));
        let chap = match target {
            Target::Lio => format!("--chap-user {user}"),
            _ => String::new(),
        };
        let disk = |words: &str| {
            server.guest.run("ip neighbour flush all")?;
            ours.run(format!(
                "BAREVERBS_CHAP_SECRET={secret} bareverbs disk {words} --ip {}/24 {chap}",
                IP[1]
            ))
        };
        server.guest.run(format!(
            "truncate -s {DISK_BYTES} {file}; {}
             head -c {span} /dev/urandom > expected; head -c {LENGTH} /dev/urandom > data
             dd if=expected of={file} bs=1M seek={start}B conv=notrunc
             dd if=data of=expected bs=1M seek={MARGIN}B conv=notrunc",
            add_unit(target, &file)
        ))?;
        // Each start of the card takes seconds, so the links share the commands.
        if link == Link::Ib {
            let found = disk(&format!("list {}", target.portal()))?;
            expect_text(&found, &target.qualified_name())?;
        } else {
            expect_text(
                &disk(&format!("info {url} --json"))?,
                &DISK_BYTES.to_string(),
            )?;
        }
        disk(&format!("write {url} data --offset {OFFSET}"))?;
        let compare = format!("cmp -n {span} -i {start}:0 {file} expected");
        server.guest.run(compare)?;
        if link == Link::Ib {
            disk(&format!(
                "read {url} --out back --offset {start} --length {span}"
            ))?;
            server.guest.run("cmp back expected; rm back")?;
        }
    }
    Ok(())
}

fn add_unit(target: Target, file: &str) -> String {
    let name = target.qualified_name();
    match target {
        Target::Nvmet => format!(
            "unit=/sys/kernel/config/nvmet/subsystems/{name}/namespaces/{UNIT}; mkdir $unit
             echo {file} > $unit/device_path; echo 1 > $unit/enable"
        ),
        Target::Tgtd => format!("tgtadm -L iser -m logicalunit -o new -t 1 -l {UNIT} -b {file}"),
        Target::Lio => format!(
            "store=/sys/kernel/config/target/core/fileio_0/disk2; mkdir $store
             echo fd_dev_name={file},fd_dev_size={DISK_BYTES} > $store/control; echo 1 > $store/enable
             echo 4096 > $store/attrib/block_size
             unit=/sys/kernel/config/target/iscsi/{name}/tpgt_1/lun/lun_{UNIT}; mkdir $unit
             ln -s $store $unit/disk2"
        ),
    }
}
