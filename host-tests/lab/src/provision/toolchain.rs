//! A `cargo` that can build for a bare-metal target.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use super::cached;
use crate::output_of;

const RUSTUP_LIMIT: &str = "5m";
const SOURCE: &str = "lib/rustlib/src";

/// `cargo VERB --target TARGET`. rustup is asked for the target; where it has none to give, `core`
/// is built from source.
pub(crate) fn cross_cargo(verb: &str, target: &str) -> Result<Command> {
    let sysroot = PathBuf::from(rustc(&["--print", "sysroot"])?);
    let mut command = Command::new(env!("CARGO"));
    let prebuilt =
        sysroot.join("lib/rustlib").join(target).exists() || rustup(["target", "add", target]);
    if !prebuilt && !sysroot.join(SOURCE).exists() {
        let programs = copy_with_source(&sysroot)?.join("bin");
        let path = env::var_os("PATH").unwrap_or_default();
        command = Command::new(programs.join("cargo"));
        command
            .env(
                "PATH",
                env::join_paths(
                    [programs.clone()]
                        .into_iter()
                        .chain(env::split_paths(&path)),
                )?,
            )
            .env("RUSTC", programs.join("rustc"))
            .env("CARGO", programs.join("cargo"))
            // Through this, rustc would find the original toolchain again.
            .env_remove("LD_LIBRARY_PATH");
    }
    command.args([verb, "--target", target]);
    if !prebuilt {
        command.env("RUSTC_BOOTSTRAP", "1").arg("-Zbuild-std=core");
    }
    Ok(command)
}

fn rustc(arguments: &[&str]) -> Result<String> {
    Ok(output_of(Command::new("rustc").args(arguments))?
        .trim()
        .to_owned())
}

fn rustup(arguments: [&str; 3]) -> bool {
    output_of(
        Command::new("timeout")
            .args([RUSTUP_LIMIT, "rustup"])
            .args(arguments),
    )
    .is_ok()
}

/// A copy of the toolchain with the standard library's source, which conda-forge also publishes.
fn copy_with_source(sysroot: &Path) -> Result<PathBuf> {
    let banner = rustc(&["--version"])?;
    let version = banner.split(' ').nth(1).context("rustc gives no version")?;
    cached("toolchain", &[&banner], |dir| {
        let package = dir.join("rust-src");
        output_of(
            Command::new("micromamba")
                .args([
                    "create",
                    "--yes",
                    "--no-deps",
                    "--channel",
                    "conda-forge",
                    "--prefix",
                ])
                .arg(&package)
                .arg(format!("rust-src={version}")),
        )
        .context("rustup can add no target, and the source of `core` cannot be fetched either")?;
        let copy = |option| {
            output_of(
                Command::new("cp")
                    .args(["--archive", "--force", option])
                    .args([&sysroot.join("bin"), &sysroot.join("lib"), dir]),
            )
        };
        copy("--link").or_else(|_| copy("--reflink=auto"))?;
        Ok(fs::rename(package.join(SOURCE), dir.join(SOURCE))?)
    })
}
