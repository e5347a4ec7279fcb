//! The self-test and `rping` as tasks of the Embassy executor. On aarch64 the core waits in `wfi`
//! until the card's MSI-X or a timer has work for one.

#![no_std]
#![no_main]

mod runtime;

use core::net::Ipv6Addr;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bareverbs::Address;
use bareverbs::asynch::AsyncNode;
use bareverbs_apps::ping::{DEFAULT_PORT, Event, Server};
use bareverbs_qemu_virt::{SleepingCard, entry, interrupts, or_exit, programs, sleeping_card};
use defmt::info;
use embassy_executor::{Spawner, task};
use embassy_time::{Duration, Instant, Timer};
use static_cell::StaticCell;

type Node = AsyncNode<SleepingCard>;

static TABLES: StaticCell<[u8; 128 << 10]> = StaticCell::new();
static TURNS: AtomicU32 = AtomicU32::new(0);
/// Sleeps of the node that no interrupt ended.
static TIMEOUTS: AtomicU32 = AtomicU32::new(0);

entry!(main);

fn main() {
    runtime::run(|spawner| {
        spawner.spawn(serve(spawner, sleeping_card(TABLES.uninit().as_mut())).unwrap());
        spawner.spawn(other_work().unwrap());
    })
}

/// Serves one client, so that the run has an end.
#[task]
async fn serve(spawner: Spawner, card: SleepingCard) {
    let node = or_exit(Node::new(programs::node(programs::self_test(card).await)));
    spawner.spawn(run(node.clone()).unwrap());
    spawner.spawn(report_each_second(node.clone()).unwrap());

    let address = Address::ip((Ipv6Addr::UNSPECIFIED, DEFAULT_PORT).into());
    let mut server = or_exit(node.with(|node| Server::listen(node, address)));
    loop {
        match or_exit(node.wait_for(|node| Ok(server.poll(node))).await) {
            Event::Finished { pings, error, .. } => {
                or_exit(error.map_or(Ok(()), Err));
                report(&node, "finished");
                info!("answered {=u64} pings", pings);
                break;
            }
            _ => report(&node, "accepted"),
        }
    }
    or_exit(node.shutdown().await);
    info!(
        "meanwhile the other task had: turns={=u32}",
        TURNS.load(Relaxed)
    );
    semihosting::process::exit(0)
}

#[task]
async fn run(node: Node) {
    let timer = async |until| {
        let (began, until) = (Instant::now(), runtime::embassy_time(until));
        Timer::at(until).await;
        // Shorter waits are for the firmware's commands, or for no time at all.
        TIMEOUTS.fetch_add((until > began + Duration::from_millis(10)).into(), Relaxed);
    };
    or_exit(node.run(timer).await);
}

#[task]
async fn report_each_second(node: Node) {
    loop {
        Timer::after_secs(1).await;
        report(&node, "so far");
    }
}

fn report(node: &Node, when: &str) {
    info!(
        "{=str}: ms={=u64} polls={=u64} interrupts={=u32} timeouts={=u32} rounds={=u32}",
        when,
        Instant::now().as_millis(),
        node.polls(),
        interrupts::taken(),
        TIMEOUTS.load(Relaxed),
        runtime::ROUNDS.load(Relaxed),
    );
}

#[task]
async fn other_work() {
    loop {
        TURNS.fetch_add(1, Relaxed);
        Timer::after_millis(100).await;
    }
}
