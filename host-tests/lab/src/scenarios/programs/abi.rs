//! Our definitions and symbols, against rdma-core's as the host and the guest have it.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::{Build, Lab, output_of, provision};

const LIBRARIES: &str = "usr/lib/x86_64-linux-gnu";

pub(super) fn check(lab: &Lab) -> Result<()> {
    let printer = lab.install_example("bareverbs-ibverbs", "abi_facts", Build::Quick)?;
    let (facts, source) = (
        output_of(&mut Command::new(printer))?,
        lab.dir().join("facts.c"),
    );
    let count = facts.matches("_Static_assert").count();
    ensure!(count != 0, "the library states no fact");
    fs::write(&source, facts)?;
    let [_, library] = lab.install_verbs(Build::Quick)?;
    let ours = symbols(&library, |_| true)?;

    for root in [Path::new("/"), &provision::guest()?.root()] {
        output_of(
            Command::new("cc")
                .args(["-fsyntax-only", "--sysroot"])
                .args([root, &source]),
        )?;
        let mut theirs = BTreeSet::new();
        for name in ["libibverbs.so.1", "librdmacm.so.1"] {
            // A symbol's older versions serve only programs from before 2007.
            theirs.extend(symbols(&root.join(LIBRARIES).join(name), |it| {
                it.contains("@@")
            })?);
        }
        // A private one need not be found by `dlvsym`, so its plain name will do.
        let is_ours = |symbol: &&String| match symbol.split_once("@IBVERBS_PRIVATE") {
            Some((name, _)) if ours.contains(name) => true,
            _ => ours.contains(*symbol),
        };
        let missing: Vec<_> = theirs.iter().filter(|it| !is_ours(it)).collect();
        ensure!(
            !theirs.is_empty() && missing.is_empty(),
            "the library lacks {missing:?}"
        );
        lab.step(format!(
            "{count} sizes, offsets and constants, and {} symbols, as in {}",
            theirs.len(),
            root.display()
        ));
    }
    Ok(())
}

/// What a library defines, each as `name@version` or as a plain name.
fn symbols(library: &Path, is_wanted: fn(&str) -> bool) -> Result<BTreeSet<String>> {
    let list = output_of(
        Command::new("nm")
            .args(["-D", "--defined-only", "-j"])
            .arg(library),
    )?;
    Ok(list
        .lines()
        .filter(|it| is_wanted(it))
        .map(|it| it.replace("@@", "@"))
        .collect())
}
