//! Debian's own programs of libibverbs and librdmacm, unmodified, under `bareverbs run`.

mod abi;
mod firmware;
mod guest;
mod host;
mod speed;
mod suite;
mod user;

use anyhow::Result;

use crate::Lab;
pub(super) use speed::speed;

pub(super) fn run(lab: &Lab) -> Result<()> {
    lab.run_parts(&[
        ("abi", abi::check),
        ("suite", suite::run),
        ("ib", |lab| host::every_program(lab, "ib")),
        ("roce2", |lab| host::every_program(lab, "roce2")),
        ("members", host::members),
        ("memcheck", host::memcheck),
        ("guest", guest::run),
        ("guest-roce", guest::roce),
        ("firmware", firmware::run),
    ])
}
