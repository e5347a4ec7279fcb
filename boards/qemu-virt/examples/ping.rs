//! The smallest useful image: it answers `rping -c -a 10.0.0.2` on InfiniBand.

#![no_std]
#![no_main]

use bareverbs::Config;
use bareverbs::driver::Profile;
use bareverbs_apps::task;
use bareverbs_qemu_virt::{card, entry, programs};
use static_cell::StaticCell;

/// One connection, beside the queues of management and IPoIB.
const CONFIG: Config = Config::for_connections(1).listeners(1).profile(
    Profile::minimal()
        .queue_pairs(4)
        .completion_queues(4)
        .shared_receive_queues(0)
        .xrc_domains(0)
        .memory_keys(4)
        .protection_domains(4)
        .multicast_attachments(8),
);

static TABLES: StaticCell<[u8; 48 << 10]> = StaticCell::new();

entry!(main);

fn main() {
    let mut node = programs::sized_node(card(TABLES.uninit().as_mut()), &CONFIG);
    task::run(programs::serve_one_client(&mut node));
}
