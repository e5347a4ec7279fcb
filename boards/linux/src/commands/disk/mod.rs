//! `bareverbs disk`: the disks of an NVMe over RDMA or iSER target.

mod copy;
mod remote;
mod secret;
mod show;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use bareverbs_hal::Platform;
use bareverbs_storage::{Chap, Name, Options, Protocol, Url};

use crate::files::{Destination, Input};
use crate::mistake::{Mistake, require};
use crate::options::PortOptions;
use crate::output::note;
use crate::session::{self, Session};
use crate::{interrupt, parse};

/// List, read and write the disks of an NVMe over RDMA or iSER target
#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the disks at an address, or those of one target
    List {
        /// nvme+rdma://ADDRESS[:PORT][/NQN] or iser://ADDRESS[:PORT][/IQN]
        url: String,

        #[command(flatten)]
        common: Common,
    },
    /// Show a disk's size and identity
    Info {
        /// nvme+rdma://ADDRESS[:PORT]/NQN/NSID or iser://ADDRESS[:PORT]/IQN/LUN
        url: String,

        #[command(flatten)]
        common: Common,
    },
    /// Copy a disk, or part of it, to a file, which appears only once it is whole
    Read {
        /// The disk, as `disk list` shows it
        url: String,

        /// The file; - is standard output
        #[arg(long, value_name = "FILE")]
        out: PathBuf,

        /// The first byte
        #[arg(long, value_name = "BYTES", default_value = "0", value_parser = parse::size)]
        offset: u64,

        /// How many bytes [default: to the end]
        #[arg(long, value_name = "BYTES", value_parser = parse::size)]
        length: Option<u64>,

        #[command(flatten)]
        common: Common,
    },
    /// Copy a file to a disk, if it fits, and flush
    Write {
        /// The disk, as `disk list` shows it
        url: String,

        /// The file; - is standard input. A pipe is first read to its end, into $TMPDIR
        file: PathBuf,

        /// Where on the disk its first byte goes
        #[arg(long, value_name = "BYTES", default_value = "0", value_parser = parse::size)]
        offset: u64,

        #[command(flatten)]
        common: Common,
    },
}

#[derive(clap::Args)]
struct Common {
    /// Print the result as JSON
    #[arg(long)]
    json: bool,

    /// The host NQN or the initiator name [default: one made of the card's GUID]
    #[arg(long, value_name = "NAME")]
    host_name: Option<Name>,

    /// The CHAP account at an iSER target; its secret is in --secret-file or $BAREVERBS_CHAP_SECRET
    #[arg(long, value_name = "USER")]
    chap_user: Option<String>,

    /// A file whose only line is the CHAP secret
    #[arg(long, value_name = "FILE", requires = "chap_user")]
    secret_file: Option<PathBuf>,

    /// How long connecting, or one command, may take
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse::duration)]
    command_timeout: Duration,

    /// How long to try to reach a target again that was lost
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse::duration)]
    reconnect_time: Duration,

    #[command(flatten)]
    card: PortOptions,
}

/// A subcommand whose arguments have been checked, and whose files opened, before the card starts.
struct Job {
    url: Url,
    options: Options,
    json: bool,
    work: Work,
}

enum Work {
    List,
    Info,
    Read {
        out: Destination,
        offset: u64,
        length: Option<u64>,
    },
    Write {
        input: Box<Input>,
        path: PathBuf,
        offset: u64,
    },
}

pub(crate) fn run(args: Args) -> Result<()> {
    let (job, card) = interrupt::abandonable(move || args.action.prepare())?;
    session::run!(&card, |session| job.run(session))
}

impl Action {
    fn prepare(self) -> Result<(Job, PortOptions)> {
        let (Self::List { url, common }
        | Self::Info { url, common }
        | Self::Read { url, common, .. }
        | Self::Write { url, common, .. }) = &self;
        // Not by clap, which would quote a URL that has a secret in it.
        let url = url.parse::<Url>().map_err(|why| Mistake(why.to_string()))?;
        require!(
            url.unit().is_some() || matches!(self, Self::List { .. }),
            "{url} names no disk; `bareverbs disk list {url}` shows those that are there"
        );
        common
            .card
            .peer(&url.address().ip().to_string(), url.address().port())?;
        let options = common.options(&url)?;
        let (work, Common { json, card, .. }) = match self {
            Self::List { common, .. } => (Work::List, common),
            Self::Info { common, .. } => (Work::Info, common),
            Self::Read {
                out,
                offset,
                length,
                common,
                ..
            } => {
                let out = match Destination::new(&out, false) {
                    Destination::Folder { path, .. } => Destination::File(path),
                    other => other,
                };
                out.check()?;
                (
                    Work::Read {
                        out,
                        offset,
                        length,
                    },
                    common,
                )
            }
            Self::Write {
                file: path,
                offset,
                common,
                ..
            } => {
                let input = Box::new(Input::open(&path)?);
                (
                    Work::Write {
                        input,
                        path,
                        offset,
                    },
                    common,
                )
            }
        };
        Ok((
            Job {
                url,
                options,
                json,
                work,
            },
            card,
        ))
    }
}

impl Common {
    fn options(&self, url: &Url) -> Result<Options> {
        require!(
            !self.command_timeout.is_zero(),
            "--command-timeout must be more than 0"
        );
        let mut options = Options::new()
            .connection(self.card.connection())
            .timeout(self.command_timeout)
            .reconnect_time(self.reconnect_time);
        if let Some(name) = &self.host_name {
            options = options.host_name(name.clone());
        }
        if let Some(user) = &self.chap_user {
            require!(
                url.protocol() == Protocol::Iser,
                "--chap-user is for iser:// targets"
            );
            let secret = secret::find(self.secret_file.as_deref())?;
            options = options.chap(Chap::new(user, &secret)?);
        }
        Ok(options)
    }
}

impl Job {
    fn run<P: Platform>(self, session: &mut Session<P>) -> Result<()> {
        let Self {
            url,
            options,
            json,
            work,
        } = self;
        // A target's access list goes by this name.
        let card = session.node.device().capabilities().node_guid;
        let host = options.name_of_host(url.protocol(), card);
        let open = |session| {
            let opened = remote::Remote::open(session, &url, &options);
            opened.with_context(|| format!("cannot open {url} as {host}"))
        };
        match work {
            Work::List => {
                let rows = show::survey(session, &url, &options);
                let rows = rows.with_context(|| format!("cannot list {url} as {host}"))?;
                if rows.is_empty() {
                    note!("{url} offers no disk to {host}");
                }
                show::list(&rows, json);
                let has_opened = rows.is_empty() || rows.iter().any(|(_, info)| info.is_ok());
                anyhow::ensure!(has_opened, "no disk at {url} can be opened as {host}");
            }
            Work::Info => show::info(&url, &open(session)?.close()?, json),
            Work::Read {
                out,
                offset,
                length,
            } => {
                let done = copy::read(open(session)?, out, offset, length);
                show::copied(
                    &url,
                    &done.with_context(|| format!("cannot read {url}"))?,
                    json,
                );
            }
            Work::Write {
                input,
                path,
                offset,
            } => {
                let done = copy::write(open(session)?, *input, path, offset);
                show::copied(
                    &url,
                    &done.with_context(|| format!("cannot write {url}"))?,
                    json,
                );
            }
        }
        Ok(())
    }
}
