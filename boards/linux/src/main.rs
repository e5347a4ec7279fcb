//! The `bareverbs` command.

#[cfg(target_os = "linux")]
mod card;
mod commands;
mod files;
mod interrupt;
mod link;
#[cfg(target_os = "linux")]
mod options;
mod output;
mod parse;
#[cfg(target_os = "linux")]
mod session;
mod target;

use std::process::ExitCode;

use clap::Parser;

/// What shells report for a program that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

/// RDMA on Mellanox ConnectX-2 and ConnectX-3 cards, without the kernel's RDMA stack.
#[derive(Parser)]
#[command(name = "bareverbs", version)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    match Cli::parse().command.run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("bareverbs: {error:#}");
            if error.is::<interrupt::Interrupted>() {
                ExitCode::from(INTERRUPTED)
            } else {
                ExitCode::FAILURE
            }
        }
    }
}
