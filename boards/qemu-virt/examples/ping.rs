//! The smallest useful image: it answers `rping -c -a 10.0.0.2` on InfiniBand.

#![no_std]
#![no_main]

use bareverbs::{Config, Node, Profile};
use bareverbs_apps::task;
use bareverbs_qemu_virt::{card, entry, or_exit, programs};
use static_cell::StaticCell;

/// One connection, beside the queues of management and IPoIB.
const CONFIG: Config = Config::for_connections(1).listeners(1).profile(
    Profile::minimal()
        .queue_pairs(4)
        .completion_queues(4)
        .shared_receive_queues(0)
        .xrc_domains(0)
        .memory_keys(4)
        .translation_entries(512)
        .protection_domains(4)
        .multicast_attachments(1)
        .command_slots(13),
);

static TABLES: StaticCell<[u8; 42 << 10]> = StaticCell::new();

entry!(main);

fn main() {
    // Used where it lies: moving a node out of its `Result` would take as much stack again.
    let mut started = Node::start(card(TABLES.uninit().as_mut()), &CONFIG);
    let node = or_exit(started.as_mut());
    or_exit(node.add_address(programs::ADDRESS));
    task::run(programs::serve_one_client(node));
}
