//! Programs for the guests, built on the host and put on every guest's `PATH`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{Lab, output_of, provision};

/// How far to optimise a Rust program.
#[derive(Clone, Copy, Debug)]
pub enum Build {
    /// Lightly, with debug assertions. It shares its dependencies with `cargo test`.
    Quick,
    /// Fully, but with debug assertions and with the dependencies of `Quick`, for long runs.
    Checked,
    /// As `--release` does, for measurements.
    Release,
}

/// Every quick build selects these packages and an example, so that all have the same features and
/// the stack is compiled once.
const QUICK: [&str; 7] = [
    "--config=profile.dev.opt-level=1",
    "--package=bareverbs",
    "--package=bareverbs-cli",
    "--package=bareverbs-host-tests",
    "--package=bareverbs-ibverbs",
    "--package=bareverbs-verbs",
    "--example=abi_facts",
];

impl Lab {
    /// Builds the `bareverbs` command, once a scenario. Starting a simulator does this too.
    pub fn install_bareverbs(&self) -> Result<PathBuf> {
        let installed = self.program("bareverbs");
        if installed.exists() {
            return Ok(installed);
        }
        self.install_cargo("bareverbs-cli", ["--bin", "bareverbs"], Build::Quick)
    }

    /// Builds the `bareverbs` command as a user gets it, for measurements.
    pub fn install_release_bareverbs(&self) -> Result<PathBuf> {
        self.install_cargo("bareverbs-cli", ["--bin", "bareverbs"], Build::Release)
    }

    /// Builds the `bareverbs` command and, beside it, the library of `bareverbs run`.
    pub fn install_verbs(&self, build: Build) -> Result<[PathBuf; 2]> {
        let packages = [
            "--package=bareverbs-cli",
            "--package=bareverbs-verbs",
            "--lib",
            "--bins",
        ];
        self.install_built(&packages, ["bareverbs", "libbareverbs_verbs.so"], build)
    }

    /// Builds that library alone as a user gets it, for measurements.
    pub fn install_release_library(&self) -> Result<PathBuf> {
        let (package, file) = ("--package=bareverbs-verbs", "libbareverbs_verbs.so");
        self.install_built(&[package], [file], Build::Release)
            .map(|[library]| library)
    }

    /// Builds an example of a workspace package for the guests.
    pub fn install_example(&self, package: &str, example: &str, build: Build) -> Result<PathBuf> {
        self.install_cargo(package, ["--example", example], build)
    }

    /// Compiles a C file, given from the repository's root, against the guest's libibverbs and
    /// librdmacm. The program is named after the file.
    pub fn install_c(&self, source: &str) -> Result<PathBuf> {
        let source = Self::workspace().join(source);
        let program = self.program(source.file_stem().context("a C file needs a name")?);
        let root = provision::guest()?.root();
        let libraries = root.join("usr/lib/x86_64-linux-gnu");
        output_of(
            Command::new("cc")
                .args(["-O2", "-g", "-Wall", "-Wextra", "-Werror", "--sysroot"])
                .arg(&root)
                .args(["-B".as_ref(), libraries.as_os_str()])
                .args(["-L".as_ref(), libraries.as_os_str()])
                .arg(format!("-Wl,-rpath-link,{}", libraries.display()))
                .args([source.as_os_str(), "-o".as_ref(), program.as_os_str()])
                .args(["-Wl,--as-needed", "-lrdmacm", "-lmlx4", "-libverbs"]),
        )?;
        Ok(program)
    }

    fn install_cargo(&self, package: &str, target: [&str; 2], build: Build) -> Result<PathBuf> {
        let selection = ["--package", package, target[0], target[1]];
        let [program] = self.install_built(&selection, [target[1]], build)?;
        Ok(program)
    }

    fn install_built<const N: usize>(
        &self,
        selection: &[&str],
        files: [&str; N],
        build: Build,
    ) -> Result<[PathBuf; N]> {
        let profile: &[&str] = match build {
            Build::Quick => &QUICK,
            Build::Checked => &[
                "--config=profile.dev.opt-level=2",
                "--config=profile.dev.incremental=false",
                "--config=profile.dev.package.bareverbs-sim.opt-level=2",
            ],
            Build::Release => &["--release"],
        };
        let messages = output_of(
            Command::new(env!("CARGO"))
                .current_dir(Self::workspace())
                .args(["build", "--message-format=json-render-diagnostics"])
                .args(profile)
                .args(selection)
                .stderr(Stdio::inherit()),
        )?;
        for file in files {
            let built = messages.lines().rev().find_map(|line| {
                let message: Value = serde_json::from_str(line).ok()?;
                let path = PathBuf::from(message["filenames"][0].as_str()?);
                path.ends_with(file).then_some(path)
            });
            // A program that is running cannot be overwritten.
            _ = fs::remove_file(self.program(file));
            fs::copy(
                built.with_context(|| format!("cargo built no {file}"))?,
                self.program(file),
            )?;
        }
        Ok(files.map(|file| self.program(file)))
    }

    fn program(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir().join("bin").join(name)
    }
}
