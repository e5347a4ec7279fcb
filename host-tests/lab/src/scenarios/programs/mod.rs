//! Debian's own programs of libibverbs and librdmacm, unmodified, under `bareverbs run`.

mod host;
mod user;

use anyhow::Result;

use crate::Lab;

pub(super) fn run(lab: &Lab) -> Result<()> {
    lab.run_parts(&[
        ("ib", |lab| host::every_program(lab, "ib")),
        ("roce2", |lab| host::every_program(lab, "roce2")),
        ("fabric", host::fabric),
        ("memcheck", host::memcheck),
    ])
}
