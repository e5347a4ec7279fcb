//! QEMU and the guest, fetched from Debian once and shared by every checkout of this user.

mod boot_disk;
mod guest;
mod qemu;
mod toolchain;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result};

use crate::output_of;
pub(crate) use boot_disk::boot_disk;
pub(crate) use guest::guest;
pub(crate) use qemu::qemu;
pub(crate) use toolchain::cross_cargo;

const SUITE: &str = "trixie";
/// More emulators than this at once starve each other into time-outs.
const CONCURRENT_LABS: usize = 2;
/// Sooner than any command's limit, and by a signal after which mmdebstrap cleans up.
const FETCH_LIMIT: &str = "25m";

fn cache() -> Result<PathBuf> {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    let user_cache = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    let dir = variable("BAREVERBS_LAB_CACHE")
        .or_else(|| Some(user_cache?.join("bareverbs-lab")))
        .context("there is no home folder: set BAREVERBS_LAB_CACHE")?;
    fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
    Ok(dir.canonicalize()?)
}

/// The cache's folder for `recipe`, which `make` fills the first time. It appears whole or not
/// at all, and concurrent callers wait for one another.
fn cached(name: &str, recipe: &[&str], make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let key = crc32fast::hash(recipe.join("\n").as_bytes());
    let dir = cache()?.join(format!("{name}-{key:08x}"));
    let lock = File::create(dir.with_extension("lock"))?;
    lock.lock()?;
    if !dir.exists() {
        println!("preparing {} (once)", dir.display());
        let partial = dir.with_extension("partial");
        if partial.exists() {
            fs::remove_dir_all(&partial)?;
        }
        fs::create_dir(&partial)?;
        make(&partial).with_context(|| format!("cannot prepare the lab's {name}"))?;
        fs::rename(&partial, &dir)?;
    }
    Ok(dir)
}

/// Blocks until this process may run emulators. The turn lasts while the file is open.
pub(crate) fn wait_for_turn() -> Result<File> {
    let cache = cache()?;
    let queue = File::create(cache.join("queue.lock"))?;
    let free_turn = || -> Result<Option<File>> {
        for index in 0..CONCURRENT_LABS {
            let turn = File::create(cache.join(format!("turn-{index}.lock")))?;
            if turn.try_lock().is_ok() {
                return Ok(Some(turn));
            }
        }
        Ok(None)
    };
    if let Some(turn) = free_turn()? {
        return Ok(turn);
    }
    println!("waiting for one of {CONCURRENT_LABS} other lab runs to end");
    queue.lock()?;
    loop {
        match free_turn()? {
            Some(turn) => return Ok(turn),
            None => thread::sleep(Duration::from_millis(200)),
        }
    }
}

fn mirror() -> Result<String> {
    if let Ok(mirror) = env::var("BAREVERBS_LAB_MIRROR") {
        return Ok(mirror);
    }
    let advice = "found no Debian mirror in apt's lists: run `apt-get update`, or set \
                  BAREVERBS_LAB_MIRROR";
    let query = ["indextargets", "--format", "$(REPO_URI)", "Label: Debian"];
    let mirrors = output_of(Command::new("apt-get").args(query)).context(advice)?;
    Ok(mirrors.lines().next().context(advice)?.to_owned())
}

/// Installs `packages` from `suites` into `target`, a folder or a tar file.
fn bootstrap(options: &[&str], packages: &str, suites: &[&str], target: &Path) -> Result<()> {
    let mirror = mirror()?;
    output_of(Command::new("mmdebstrap").arg("--version"))?;
    output_of(
        Command::new("timeout")
            .args(["--foreground", FETCH_LIMIT, "mmdebstrap"])
            .args(options)
            .arg(format!("--include={packages}"))
            .arg(SUITE)
            .arg(target)
            .args(suites.iter().map(|it| format!("deb {mirror} {it} main"))),
    )?;
    Ok(())
}
