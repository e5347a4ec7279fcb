//! The smallest useful image: it answers `rping -c -a 10.0.0.2` on InfiniBand.

#![no_std]
#![no_main]

use bareverbs_apps::task;
use bareverbs_qemu_virt::{card, entry, programs};
use static_cell::StaticCell;

static TABLES: StaticCell<[u8; 48 << 10]> = StaticCell::new();

entry!(main);

fn main() {
    let mut node = programs::node(card(TABLES.uninit().as_mut()));
    task::run(programs::serve_one_client(&mut node));
}
