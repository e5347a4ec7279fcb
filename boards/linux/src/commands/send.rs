//! `bareverbs send`: a file to a waiting `bareverbs recv`.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use bareverbs_apps::copy::{self, Mode, Name, Sender, Summary};
use bareverbs_hal::Platform;
use clap::builder::{OsStringValueParser, TypedValueParser};

use crate::files::{self, Input, ReadAhead};
use crate::options::CopyOptions;
use crate::output::note;
use crate::session::{self, Pace, Session};
use crate::{interrupt, parse};

/// Send a file to a host that runs `bareverbs recv`
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The file, or - for standard input; the receiver is told only the last part of its path
    file: PathBuf,

    /// The receiver: an IP address, a GID or a port GUID
    address: String,

    /// The name to give the receiver [default: the file's own, or stdin]
    #[arg(long, value_parser = OsStringValueParser::new().try_map(name))]
    name: Option<Name>,

    /// The permissions to ask for, such as 644 [default: the file's own, or 600 for a pipe]
    #[arg(long, value_parser = parse::mode)]
    mode: Option<Mode>,

    #[command(flatten)]
    copy: CopyOptions,
}

fn name(text: OsString) -> Result<Name, copy::BadName> {
    Name::new(text.as_encoded_bytes())
}

pub(crate) fn run(args: Args) -> Result<()> {
    let CopyOptions {
        port,
        json,
        ref card,
    } = args.copy;
    let to = card.peer(&args.address, port)?;
    let path = args.file.clone();
    let input = interrupt::abandonable(move || Input::open(&path))?;
    let mut offer = input.offer.clone();
    offer.mode = args.mode.or(offer.mode);
    match args.name {
        Some(name) => offer.name = name,
        None if offer.name.as_bytes() == files::last_part(&args.file).as_encoded_bytes() => {}
        None => note!("{} is sent as {}", input.label, offer.name),
    }
    let failure = format!("cannot send {} to {to}", input.label);
    let source = ReadAhead::new(input)?;
    session::run!(card, |session| {
        let to = session.reach(to).context(failure.clone())?;
        let (options, start) = (card.connection(), Instant::now());
        let sender = Sender::connect(&mut session.node, options, to, &[], &offer, source);
        let sent = sender
            .map_err(advise)
            .and_then(|sender| send(session, sender, offer.size));
        files::report(
            "sent",
            &args.file,
            sent.context(failure)?,
            start.elapsed(),
            json,
        );
        Ok(())
    })
}

fn send<P: Platform>(
    session: &mut Session<P>,
    mut sender: Sender<P, ReadAhead>,
    size: Option<u64>,
) -> Result<Summary> {
    let mut pace = Pace::default();
    loop {
        match session.turn(pace.follow(sender.bytes(), size)) {
            Ok(()) => {}
            // The verdict may have come with it.
            Err(error) if sender.awaits_verdict() => {
                let summary = sender.poll(&mut session.node)?;
                return summary.ok_or(error.context("the receiver may have kept the file"));
            }
            Err(error) => return Err(error),
        }
        if let Some(summary) = sender.poll(&mut session.node).map_err(advise)? {
            return Ok(summary);
        }
    }
}

fn advise(error: copy::Error<io::Error>) -> anyhow::Error {
    match error {
        copy::Error::WouldExpose => anyhow!("{error}; upgrade it, or allow that with --mode 644"),
        copy::Error::NotStored(copy::Cause::Exists) => {
            anyhow!("{error}; use --name, or `recv --force`")
        }
        _ => error.into(),
    }
}
