//! Runs the self-test, then answers `rping -c -a 10.0.0.2`.

#![no_std]
#![no_main]

use bareverbs_apps::task;
use bareverbs_qemu_virt::{card, entry, programs};
use static_cell::StaticCell;

static TABLES: StaticCell<[u8; 128 << 10]> = StaticCell::new();

entry!(main);

fn main() {
    let card = task::run(programs::self_test(card(TABLES.uninit().as_mut())));
    task::run(programs::serve_one_client(&mut programs::node(card)));
}
