//! The `bareverbs` command.

#[cfg(target_os = "linux")]
mod card;
mod commands;
#[cfg(target_os = "linux")]
mod fabric;
mod files;
mod interrupt;
mod link;
mod logging;
mod mistake;
#[cfg(target_os = "linux")]
mod options;
mod output;
mod parse;
#[cfg(target_os = "linux")]
mod session;
mod target;
mod worker;

use std::process::ExitCode;

use bareverbs_apps::copy::Escaped;
use clap::Parser;
use clap::error::{ContextKind, ContextValue};

/// As clap ends.
const MISTAKEN: u8 = 2;
/// What shells report for a program that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

/// RDMA on Mellanox ConnectX-2 and ConnectX-3 cards, without the kernel's RDMA stack.
#[derive(Parser)]
#[command(name = "bareverbs", bin_name = "bareverbs", version)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,

    /// Log state changes on standard error; -vv adds messages and drops, -vvv all. RUST_LOG
    /// refines that
    #[arg(long, short, global = true, action = clap::ArgAction::Count, display_order = 1000)]
    verbose: u8,
}

fn main() -> ExitCode {
    let cli = Cli::try_parse().unwrap_or_else(|mistake| escape_quotations(mistake).exit());
    logging::start(cli.verbose);
    let outcome = cli.command.run();
    logging::finish();
    files::remove_leftovers();
    let Err(error) = outcome.and_then(|()| output::flush()) else {
        return ExitCode::SUCCESS;
    };
    output::note!("bareverbs: {error:#}");
    // There is a failure to report already.
    output::flush().ok();
    #[cfg(target_os = "linux")]
    if let Some(failure) = error.downcast_ref::<commands::NotStarted>() {
        return ExitCode::from(failure.status());
    }
    if error.is::<interrupt::Interrupted>() {
        ExitCode::from(INTERRUPTED)
    } else if error.is::<mistake::Mistake>() {
        ExitCode::from(MISTAKEN)
    } else {
        ExitCode::FAILURE
    }
}

/// clap quotes an argument that it refuses, which a wildcard may have made of any file's name.
fn escape_quotations(mut mistake: clap::Error) -> clap::Error {
    let escape = |(kind, value): (_, &ContextValue)| match value {
        ContextValue::String(text) => {
            let escaped = Escaped(text.as_bytes()).to_string();
            (escaped != *text).then_some((kind, escaped))
        }
        _ => None,
    };
    for (kind, escaped) in mistake.context().filter_map(escape).collect::<Vec<_>>() {
        mistake.insert(kind, ContextValue::String(escaped));
        // Its tip quotes the argument too.
        mistake.remove(ContextKind::Suggested);
    }
    mistake
}
