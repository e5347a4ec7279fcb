//! Finds our library, and gives it the names that programs load.

use std::env;
use std::ffi::OsString;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bareverbs_sim::Member;

use crate::output::shown;

const LIBRARY: &str = "libbareverbs_verbs.so";
const NAMES: [&str; 4] = [
    "libibverbs.so.1",
    "libibverbs.so",
    "librdmacm.so.1",
    "librdmacm.so",
];

/// The library itself, in a command that was built with the `verbs` feature.
const BUILT_IN: Option<&[u8]> = std::cfg_select! {
    feature = "verbs" => Some(include_bytes!(concat!(env!("OUT_DIR"), "/library"))),
    _ => None,
};

/// `LD_LIBRARY_PATH`, with a folder first in which every one of [`NAMES`] is our library.
pub(super) fn search_path() -> Result<OsString> {
    let folder = match BUILT_IN {
        Some(library) => unpack(library)?,
        None => {
            let library = installed()?;
            link(&folder_for(&library)?, &library)?
        }
    };
    let mut path = folder.into_os_string();
    ensure!(
        !path
            .as_encoded_bytes()
            .iter()
            .any(|byte| b":;$".contains(byte)),
        "the loader cannot search {}; set TMPDIR to a folder with no :, ; or $ in its name",
        shown(path.as_ref())
    );
    // An empty entry would mean the current folder.
    if let Some(others) = env::var_os("LD_LIBRARY_PATH").filter(|others| !others.is_empty()) {
        path.extend([":".as_ref(), others.as_os_str()]);
    }
    Ok(path)
}

fn installed() -> Result<PathBuf> {
    let command = env::current_exe().context("cannot tell where this command is")?;
    let beside = command.with_file_name(LIBRARY);
    let places = [
        beside.clone(),
        command.with_file_name("../lib").join(LIBRARY),
    ];
    match places.into_iter().find(|place| place.is_file()) {
        Some(library) => Ok(library),
        None => bail!(
            "{} is missing. In a checkout, `cargo build --release --workspace` makes it; \
             `cargo install` includes it if given `--features verbs`",
            shown(&beside)
        ),
    }
}

/// A private folder that is the same for each run of one library, so nothing need be removed.
fn folder_for(library: impl Hash) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    library.hash(&mut hasher);
    let folder = Member::private_fabric()?.join(format!("library-{:016x}", hasher.finish()));
    fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", shown(&folder)))?;
    Ok(folder)
}

fn link(folder: &Path, library: &Path) -> Result<PathBuf> {
    for link in NAMES.map(|name| folder.join(name)) {
        match symlink(library, &link) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => made.with_context(|| format!("cannot make {}", shown(&link)))?,
        }
    }
    Ok(folder.into())
}

fn unpack(library: &[u8]) -> Result<PathBuf> {
    let folder = folder_for(library)?;
    let path = folder.join(LIBRARY);
    // The loader would pass over it in silence, and take the system's.
    let flags = rustix::fs::statvfs(&folder)?.f_flag;
    ensure!(
        !flags.contains(rustix::fs::StatVfsMountFlags::NOEXEC),
        "{} is mounted noexec; set TMPDIR to a folder from which libraries can be loaded",
        shown(&folder)
    );
    if !fs::read(&path).is_ok_and(|found| found == library) {
        let write = || {
            let staged = tempfile::NamedTempFile::new_in(&folder)?;
            fs::write(&staged, library)?;
            staged.persist(&path).map_err(|refused| refused.error)
        };
        write().with_context(|| format!("cannot write {}", shown(&path)))?;
    }
    link(&folder, &path)
}
