//! Everything that reads text, frames or management datagrams, bar the connection manager.

extern crate std;

use std::vec::Vec;

use super::{behind, frames, sa, subnet_manager, text};

type Part = (fn(&[u8]) -> usize, fn() -> Vec<Vec<u8>>);

const PARTS: [Part; 4] = [
    (text::run, text::seeds),
    (frames::run, frames::seeds),
    (sa::run, sa::seeds),
    (subnet_manager::run, subnet_manager::seeds),
];

/// The first byte picks the reader.
pub fn run(input: &[u8]) -> usize {
    input.split_first().map_or(0, |(&part, rest)| {
        PARTS[usize::from(part) % PARTS.len()].0(rest)
    })
}

/// Valid inputs for each reader.
pub fn seeds() -> Vec<Vec<u8>> {
    (0..)
        .zip(PARTS)
        .flat_map(|(part, (_, seeds))| behind(part, seeds()))
        .collect()
}

#[test]
fn no_input_breaks_a_parser() {
    super::endure(run, &seeds(), 1000);
}
