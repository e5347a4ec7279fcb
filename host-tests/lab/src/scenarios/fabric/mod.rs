//! `fabric`: large, managed and routed fabrics, with stock opensm and Linux.

mod ethernet;
mod managers;
mod partitions;

use anyhow::Result;

use crate::Lab;

pub(super) fn run(lab: &Lab) -> Result<()> {
    lab.run_parts(&[
        ("managers", managers::run),
        ("partitions", partitions::run),
        ("lossless", ethernet::lossless),
        ("router", ethernet::router),
    ])
}
