//! Debian's own programs of libibverbs and librdmacm, unmodified, under `bareverbs run`.

mod firmware;
mod guest;
mod host;
mod speed;
mod user;

use anyhow::Result;

use crate::Lab;
pub(super) use speed::speed;

pub(super) fn run(lab: &Lab) -> Result<()> {
    lab.run_parts(&[
        ("ib", |lab| host::every_program(lab, "ib")),
        ("roce2", |lab| host::every_program(lab, "roce2")),
        ("fabric", host::fabric),
        ("memcheck", host::memcheck),
        ("guest", guest::run),
        ("firmware", firmware::run),
    ])
}
