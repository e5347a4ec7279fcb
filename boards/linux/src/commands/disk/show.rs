//! Listing disks, and what the subcommands print.

use std::ops::ControlFlow;

use anyhow::Result;
use bareverbs_hal::Platform;
use bareverbs_storage::{Error, Info, Listing, Options, Url};
use indicatif::HumanBytes;
use serde_json::{Value, json};

use super::copy::Copied;
use super::remote::Remote;
use crate::files;
use crate::output::{self, say, shown};
use crate::session::Session;

/// A disk, or a target or a disk that could not be looked into.
pub(super) type Row = (Url, Result<Info, Error>);

fn members<P: Platform>(
    session: &mut Session<P>,
    url: &Url,
    options: &Options,
) -> Result<Vec<Url>> {
    let (mut listing, mut found) = (Listing::start(&mut session.node, url, options)?, Vec::new());
    loop {
        match listing.poll(&mut session.node, |url| found.push(url)) {
            ControlFlow::Break(outcome) => return Ok(outcome.map(|()| found)?),
            ControlFlow::Continue(next) => session.turn(next <= session.node.now())?,
        }
    }
}

/// The disks at `url`. What goes wrong further down spoils only its own row.
pub(super) fn survey<P: Platform>(
    session: &mut Session<P>,
    url: &Url,
    options: &Options,
) -> Result<Vec<Row>> {
    if url.unit().is_some() {
        let info = Remote::open(session, url, &options.clone().depth(1))?.close()?;
        return Ok(vec![(url.clone(), Ok(info))]);
    }
    let mut rows = Vec::new();
    for member in members(session, url, options)? {
        match survey(session, &member, options) {
            Ok(more) => rows.extend(more),
            Err(error) => rows.push((member, Err(error.downcast()?))),
        }
    }
    Ok(rows)
}

pub(super) fn list(rows: &[Row], json: bool) {
    if json {
        let row = |(url, info): &Row| match info {
            Ok(info) => describe(url, info),
            Err(error) => json!({"url": url.to_string(), "error": error.to_string()}),
        };
        return output::json(&rows.iter().map(row).collect());
    }
    let widths = rows.iter().map(|(url, _)| url.to_string().len());
    let width = widths.max().unwrap_or(0);
    for (url, info) in rows {
        let url = url.to_string();
        match info {
            Ok(info) => say!(
                "{url:width$}  {:>10}  {}{}",
                HumanBytes(info.bytes()).to_string(),
                info.model,
                if info.read_only { "  (read-only)" } else { "" }
            ),
            Err(error) => say!("{url:width$}  unavailable: {error}"),
        }
    }
}

fn describe(url: &Url, info: &Info) -> Value {
    json!({
        "url": url.to_string(),
        "bytes": info.bytes(),
        "blocks": info.blocks,
        "block_size": info.block_size,
        "max_transfer": info.max_transfer,
        "read_only": info.read_only,
        "model": info.model.to_string(),
        "serial": info.serial.to_string(),
        "id": info.id.to_string(),
    })
}

pub(super) fn info(url: &Url, info: &Info, json: bool) {
    if json {
        return output::json(&describe(url, info));
    }
    say!("{url}");
    say!(
        "  size:      {} bytes ({})",
        info.bytes(),
        HumanBytes(info.bytes())
    );
    say!("  blocks:    {} of {} bytes", info.blocks, info.block_size);
    say!(
        "  transfer:  up to {} a command",
        HumanBytes(info.max_transfer.into())
    );
    say!(
        "  access:    {}",
        if info.read_only {
            "read-only"
        } else {
            "read and write"
        }
    );
    say!("  model:     {}", info.model);
    say!("  serial:    {}", info.serial);
    say!("  id:        {}", info.id);
}

pub(super) fn copied(url: &Url, done: &Copied, json: bool) {
    let Copied {
        summary,
        offset,
        time,
        ..
    } = *done;
    if json {
        return output::json(&json!({
            "url": url.to_string(),
            "file": done.file.to_string_lossy(),
            "offset": offset,
            "bytes": summary.bytes,
            "crc32": format!("{:08x}", summary.crc32),
            "seconds": time.as_secs_f64(),
            "reconnections": done.reconnections,
        }));
    }
    let (file, speed) = (shown(&done.file), files::speed(summary.bytes, time));
    let summary = files::describe(summary);
    match done.is_write {
        true => say!("wrote {file} at byte {offset}: {summary}, flushed; {speed}"),
        false => say!("read {file} from byte {offset}: {summary}; {speed}"),
    }
}
