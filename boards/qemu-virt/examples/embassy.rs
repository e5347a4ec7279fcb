//! The self-test and `rping` as one task of the Embassy executor, beside another that keeps running.

#![no_std]
#![no_main]

use core::sync::atomic::{AtomicUsize, Ordering};

use bareverbs_qemu_virt::{Card, card, entry, programs};
use embassy_executor::{Executor, task};
use embassy_futures::yield_now;
use static_cell::StaticCell;

static TABLES: StaticCell<[u8; 128 << 10]> = StaticCell::new();
static EXECUTOR: StaticCell<Executor> = StaticCell::new();
static TURNS: AtomicUsize = AtomicUsize::new(0);

entry!(main);

fn main() {
    EXECUTOR.init(Executor::new()).run(|spawner| {
        spawner.spawn(rdma(card(TABLES.uninit().as_mut())).unwrap());
        spawner.spawn(other_work().unwrap());
    })
}

#[task]
async fn rdma(card: Card) {
    let mut node = programs::node(programs::self_test(card).await);
    programs::serve_one_client(&mut node).await;
    defmt::info!(
        "meanwhile the other task had: turns={=usize}",
        TURNS.load(Ordering::Relaxed)
    );
    semihosting::process::exit(0)
}

#[task]
async fn other_work() {
    loop {
        TURNS.fetch_add(1, Ordering::Relaxed);
        yield_now().await;
    }
}
