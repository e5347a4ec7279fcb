//! `bareverbs send`: a file to a waiting `bareverbs recv`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use bareverbs::{Address, Options};
use bareverbs_apps::copy::{self, Sender};

use crate::files::{self, Input};
use crate::options::PortOptions;
use crate::parse;
use crate::session::Session;

/// Send a file to a host that runs `bareverbs recv`
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The file; the receiver is told only the last part of its path
    file: PathBuf,

    /// The receiver: an IP address, a GID or a port GUID
    address: String,

    /// The receiver's port number
    #[arg(long, short, default_value_t = copy::DEFAULT_PORT)]
    port: u16,

    /// Print the summary as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    card: PortOptions,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let to = parse::peer(&args.address, args.port).map_err(anyhow::Error::msg)?;
    let input = Input::open(&args.file)?;
    let failure = format!("cannot send {} to {to}", input.label);
    Session::run(&args.card, |session| {
        send(session, input, to, args.json).context(failure)
    })
}

fn send(session: &mut Session, input: Input, to: Address, json: bool) -> Result<()> {
    let (label, name, size) = (input.label.clone(), input.name.clone(), input.size);
    let options = Options::new().port(session.port);
    let mut sender = Sender::connect(&mut session.node, options, to, &[], &name, size, input)?;
    let (bar, start) = (files::progress_bar(size), Instant::now());
    let summary = loop {
        session.turn(true)?;
        if let Some(summary) = sender.poll(&mut session.node)? {
            break summary;
        }
        bar.set_position(sender.bytes());
    };
    drop(bar);
    files::report("sent", &label, summary, start.elapsed(), json)
}
