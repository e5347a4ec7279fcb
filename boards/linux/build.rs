//! With the `verbs` feature, builds the library of `bareverbs run` for the command to carry, since
//! `cargo install` installs nothing but programs.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const PACKAGE: &str = "bareverbs-verbs";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_VERBS").is_none() || env::var("CARGO_CFG_TARGET_OS")? != "linux" {
        return Ok(());
    }
    let (out, target) = (PathBuf::from(env::var("OUT_DIR")?), env::var("TARGET")?);
    let mut manifest = PathBuf::from("../libibverbs/shared/Cargo.toml");
    if manifest.exists() {
        for sources in [
            "../libibverbs",
            "../sim",
            "../../hal",
            "../../mlx4-driver",
            "../../transport",
        ] {
            println!("cargo::rerun-if-changed={sources}");
        }
    } else {
        manifest = depend_on_package(&out)?;
    }
    let status = Command::new(env::var("CARGO")?)
        .args([
            "build",
            "--release",
            "--package",
            PACKAGE,
            "--target",
            &target,
        ])
        .args(["--manifest-path".as_ref(), manifest.as_os_str()])
        .args(["--target-dir".as_ref(), out.as_os_str()])
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env("CARGO_BUILD_BUILD_DIR", &out)
        .status()?;
    if !status.success() {
        return Err(format!("cannot build {PACKAGE}: {status}").into());
    }
    let library = out.join(target).join("release/libbareverbs_verbs.so");
    fs::copy(library, out.join("library"))?;
    Ok(())
}

/// Outside the repository, the library comes from the registry as an empty package's dependency.
fn depend_on_package(out: &Path) -> Result<PathBuf, Box<dyn Error>> {
    let (manifest, version) = (out.join("Cargo.toml"), env::var("CARGO_PKG_VERSION")?);
    let text = format!(
        "workspace = {{}}
         package = {{ name = 'fetch', edition = '2024' }}
         lib = {{ path = 'lib.rs' }}
         dependencies = {{ {PACKAGE} = '={version}' }}"
    );
    fs::write(&manifest, text)?;
    fs::write(out.join("lib.rs"), "")?;
    Ok(manifest)
}
