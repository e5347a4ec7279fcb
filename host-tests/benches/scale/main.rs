//! What a connection costs when there are 1,000 and when there are 10,000.
//!
//! `cargo bench -p bareverbs-host-tests --bench scale` runs itself under callgrind.

mod costs;

use anyhow::{Result, ensure};
use bareverbs_host_tests::crowd::Crowd;

use crate::costs::Steps;

const COUNTS: [usize; 2] = [1000, 10_000];
/// The card's tables are rounded up to powers of two, and these three counts are rounded alike.
const MEMORY_COUNTS: [usize; 3] = [COUNTS[1] / 4, COUNTS[1] / 2, COUNTS[1]];
const TOLERANCE: f64 = 0.2;
/// The most instructions in one poll of a node that is flooded, and of one whose card has failed.
const LONGEST_POLLS: [f64; 2] = [150_000.0, 1_500_000.0];
/// The most table memory that a further connection may take.
const TABLE_BYTES: f64 = 2700.0;

/// One node's bytes of DMA memory and of table memory.
fn memory(count: usize) -> [f64; 2] {
    let mut crowd = Crowd::new(count);
    crowd.connect();
    let memory = crowd.cards[0].memory_in_use();
    [memory.dma_bytes as f64, memory.table_bytes as f64]
}

/// Prints a row of the table.
fn is_flat(key: &str, few: f64, many: f64) -> bool {
    let change = many / few - 1.0;
    println!("{key:<32}{few:>10.0}{many:>10.0}{:>+8.1}%", change * 100.0);
    change.abs() <= TOLERANCE
}

fn heading(what: &str, few: usize, many: usize) {
    println!("{what:<32}{few:>10}{many:>10}{:>9}", "change");
}

fn main() -> Result<()> {
    if costs::work_if_asked() {
        return Ok(());
    }
    let mut flat = true;
    heading("instructions, with connections", COUNTS[0], COUNTS[1]);
    let [few, many] = COUNTS.map(|count| costs::measure(count, Steps::Usual));
    for ((key, few), (_, many)) in few?.into_iter().zip(many?) {
        flat &= is_flat(&key, few, many);
    }
    let [few, many] = COUNTS.map(|count| costs::measure(count, Steps::Longest));
    let mut bounded = true;
    for (((key, few), (_, many)), limit) in few?.into_iter().zip(many?).zip(LONGEST_POLLS) {
        is_flat(&key, few, many);
        bounded &= few.max(many) <= limit;
    }
    println!();
    let [quarter, half, all] = MEMORY_COUNTS;
    heading("bytes for each more, up to", half, all);
    let bytes = MEMORY_COUNTS.map(memory);
    for (index, key) in ["dma_bytes", "table_bytes"].into_iter().enumerate() {
        let early = (bytes[1][index] - bytes[0][index]) / (half - quarter) as f64;
        let late = (bytes[2][index] - bytes[1][index]) / (all - half) as f64;
        flat &= is_flat(key, early, late);
        ensure!(
            key != "table_bytes" || late <= TABLE_BYTES,
            "a connection takes too much table memory"
        );
    }
    ensure!(bounded, "a poll is too long");
    ensure!(flat, "a cost changed by more than {}%", TOLERANCE * 100.0);
    Ok(())
}
