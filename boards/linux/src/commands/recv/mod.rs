//! `bareverbs recv`: one file from a `bareverbs send`.

mod inbox;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use anyhow::Result;
use bareverbs_hal::Platform;

use self::inbox::{Delivery, Inbox};
use crate::files::{self, Destination};
use crate::interrupt;
use crate::options::CopyOptions;
use crate::output::note;
use crate::session::{self, Pace, Session, any_address};

/// Wait for one file from `bareverbs send`; it appears only once it is whole and verified
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The folder to save it in, under the sender's name for it
    #[arg(long, value_name = "PATH", default_value = ".")]
    dir: PathBuf,

    /// Replace a file of that name
    #[arg(long)]
    force: bool,

    /// Save it here instead, whatever the sender calls it; - is standard output
    #[arg(long, value_name = "PATH", conflicts_with = "dir")]
    out: Option<PathBuf>,

    #[command(flatten)]
    copy: CopyOptions,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let CopyOptions {
        port,
        json,
        ref card,
    } = args.copy;
    let (out, path, replace) = (args.out, args.dir, args.force);
    let destination = interrupt::abandonable(move || {
        let destination = match out {
            Some(out) => Destination::new(&out, replace),
            None => Destination::Folder { path, replace },
        };
        destination.check()?;
        Ok(destination)
    })?;
    let [by_ip, by_gid] = any_address(port);
    session::serve!(
        card,
        port,
        |node| Ok(vec![node.listen(by_ip)?, node.listen(by_gid)?]),
        |session, listeners| {
            note!("listening on {}", session.address(port)?);
            let inbox = Inbox::new(listeners, card.connection(), destination);
            let Delivery {
                path,
                summary,
                time,
            } = receive(session, inbox)?;
            files::report("received", &path, summary, time, json);
            Ok(())
        },
    )
}

fn receive<P: Platform>(session: &mut Session<P>, mut inbox: Inbox<P>) -> Result<Delivery> {
    let mut pace = Pace::default();
    loop {
        let (bytes, size) = inbox.progress();
        let turn = session.turn(pace.follow(bytes, size));
        if !inbox.is_committing() {
            turn?;
        }
        if let Some(delivery) = inbox.poll(&mut session.node)? {
            return Ok(delivery);
        }
    }
}
