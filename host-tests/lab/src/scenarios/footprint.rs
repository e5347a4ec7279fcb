//! `footprint`: what the aarch64 InfiniBand `ping` image takes, measured on a run of `rping`.

use std::fs;

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSection, SectionKind};

use super::bare_metal::{Bench, figure};
use crate::Lab;
use crate::firmware::{Board, Image};

const KIB: u64 = 1024;
/// Parts of the names of code that `ping` does not use, each with an image that does use it.
const UNUSED: [(&str, &[&str]); 2] = [
    // Connecting, and formatting text.
    (
        "acquisition",
        &["resolve_paths", "on_answer", "select_path", "4core3fmt"],
    ),
    // Shared receive queues, windows, fast regions, `Device::reregister`, and the flight recorder.
    (
        "selftest",
        &[
            "3srq19SharedRing",
            "memory..window",
            "memory..fast",
            "$GT$10reregister",
            "4node8recorder",
        ],
    ),
];

fn links(image: &Image, name: &str) -> Result<bool> {
    Ok(image
        .symbols()?
        .iter()
        .any(|symbol| symbol.name.contains(name)))
}

pub(super) fn run(lab: &Lab) -> Result<()> {
    let image = Board::Aarch64.build_with("ping", &["--no-default-features"])?;
    for (user, names) in UNUSED {
        let user = Board::Aarch64.build(user)?;
        for name in names {
            ensure!(links(&user, name)?, "nothing is called `{name}` any more");
            ensure!(
                !links(&image, name)?,
                "the image links `{name}`, which it does not use"
            );
        }
    }
    let bytes = fs::read(&image.path)?;
    let (mut code, mut ram) = (0, 0);
    for section in object::File::parse(&*bytes)?.sections() {
        match section.kind() {
            SectionKind::Text | SectionKind::ReadOnlyData | SectionKind::ReadOnlyString => {
                code += section.size()
            }
            // The stack's use is measured instead.
            _ if section.name()? == ".stack" => {}
            SectionKind::Data | SectionKind::UninitializedData => ram += section.size(),
            _ => {}
        }
    }
    let arena = image
        .symbols()?
        .into_iter()
        .find(|symbol| symbol.name.contains("DMA_ARENA"));
    // Less the cell's flag, which is ordinary RAM.
    let arena = arena.context("the image has no DMA arena")?.size - 1;
    ram -= arena;

    // A second port takes queues too, though the image gives it no address.
    let bench = Bench::start(lab, 2)?;
    let firmware = bench.boot(&image, &[])?;
    bench.rping(&firmware)?;
    let log = firmware.finish()?;
    let card = figure(&log, "card")?;

    let figures = [
        ("code and constants", code, 192 * KIB),
        ("static RAM outside the DMA arena", ram, 48 * KIB),
        ("stack, at its deepest", figure(&log, "stack")?, 24 * KIB),
        (
            "DMA memory beyond the card's own",
            figure(&log, "dma")? - card,
            1024 * KIB,
        ),
        (
            "the DMA arena that it ran in, likewise",
            arena - card,
            1024 * KIB,
        ),
    ];
    println!("{:<40}{:>10}{:>10}", "bytes", "measured", "limit");
    for (what, measured, limit) in figures {
        println!("{what:<40}{measured:>10}{limit:>10}");
    }
    println!(
        "{:<40}{:>10}",
        "tables in use, of that static RAM",
        figure(&log, "tables")?
    );
    println!("{:<40}{card:>10}", "firmware area and auxiliary pages");
    for (what, measured, limit) in figures {
        ensure!(
            measured <= limit,
            "{what}: {measured} bytes is over the limit of {limit}"
        );
    }
    Ok(())
}
