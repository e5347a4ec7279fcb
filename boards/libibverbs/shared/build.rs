//! Gives the library the name and the symbol versions of the originals.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const SYMBOLS: &str = include_str!("symbols.txt");

/// A version script that declares each version, and a linker script that gives symbols a second name
/// in theirs. rustc's own version script has claimed the plain names.
fn scripts() -> (String, String) {
    let (mut declared, mut aliases) = (Vec::new(), String::new());
    let text = SYMBOLS.replace("\n ", " ");
    let lines = text.lines().filter(|line| !line.starts_with('#'));
    for (head, symbols) in lines.filter_map(|line| line.split_once(':')) {
        let (versions, stand_in) = head
            .split_once('=')
            .map_or((head, None), |(a, b)| (a, Some(b)));
        for version in versions.split_whitespace() {
            if !declared.contains(&version) {
                declared.push(version);
            }
            for symbol in symbols.split_whitespace() {
                _ = writeln!(
                    aliases,
                    "\"{symbol}@{version}\" = {};",
                    stand_in.unwrap_or(symbol)
                );
            }
        }
    }
    (declared.join(" {};\n") + " {};\n", aliases)
}

/// The folder of the lld that comes with Rust, if it does.
fn own_lld() -> Option<PathBuf> {
    let output = Command::new(env::var_os("RUSTC")?)
        .args(["--print", "sysroot"])
        .output()
        .ok()?;
    let root = Path::new(str::from_utf8(&output.stdout).ok()?.trim());
    Some(root.join(format!("lib/rustlib/{}/bin/gcc-ld", env::var("HOST").ok()?)))
        .filter(|it| it.exists())
}

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=symbols.txt");
    if env::var("CARGO_CFG_TARGET_OS").as_deref() != Ok("linux") {
        return Ok(());
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    let (versions, aliases) = (out.join("versions.map"), out.join("aliases.ld"));
    let scripts = scripts();
    fs::write(&versions, scripts.0)?;
    fs::write(&aliases, scripts.1)?;
    let link = |argument: &str| println!("cargo::rustc-link-arg-cdylib={argument}");
    // GNU ld takes no named version beside rustc's unnamed one.
    own_lld()
        .iter()
        .for_each(|folder| link(&format!("-B{}", folder.display())));
    link("-fuse-ld=lld");
    link(&format!("-Wl,--version-script={}", versions.display()));
    link(&aliases.display().to_string());
    // Its thread outlives any `dlclose`.
    link("-Wl,-soname,libibverbs.so.1,-z,nodelete");
    Ok(())
}
