//! Where a file lies until it is whole.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use bareverbs_apps::copy::Mode;
use tempfile::{NamedTempFile, TempPath};

use super::os;

/// Every hidden name so far: a thread that is blocked when the process ends drops nothing.
static HIDDEN: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// For the end of the process.
pub(crate) fn remove_leftovers() {
    for path in HIDDEN
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .drain(..)
    {
        // Most are gone already.
        std::fs::remove_file(path).ok();
    }
}

/// A file in a folder, which is removed unless it is given a name.
pub(super) enum Temporary {
    /// It is in no listing, so not even `kill -9` leaves it behind.
    #[cfg(target_os = "linux")]
    Unlinked {
        descriptor: PathBuf,
        folder: PathBuf,
    },
    /// For systems and file systems that cannot do that.
    Hidden(TempPath),
}

impl Temporary {
    pub(super) fn create_in(folder: &Path, mode: Mode) -> io::Result<(File, Self)> {
        #[cfg(target_os = "linux")]
        if let Some(made) = Self::unlinked(Path::new(".").join(folder), mode) {
            return Ok(made);
        }
        let (file, path) = hidden(folder, |path| {
            os::creating(mode).create_new(true).open(path)
        })?
        .into_parts();
        Ok((file, Self::Hidden(path)))
    }

    #[cfg(target_os = "linux")]
    fn unlinked(folder: PathBuf, mode: Mode) -> Option<(File, Self)> {
        use std::os::fd::AsRawFd;
        use std::os::unix::fs::OpenOptionsExt;
        let flags = rustix::fs::OFlags::TMPFILE.bits().cast_signed();
        let file = os::creating(mode).custom_flags(flags).open(&folder);
        let file = file.ok()?;
        let descriptor = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
        descriptor
            .exists()
            .then_some((file, Self::Unlinked { descriptor, folder }))
    }

    /// A path by which this process can open it.
    pub(super) fn path(&self) -> &Path {
        match self {
            #[cfg(target_os = "linux")]
            Self::Unlinked { descriptor, .. } => descriptor,
            Self::Hidden(path) => path,
        }
    }

    /// Moves it to `path`, in one step. Its file must still be open.
    pub(super) fn persist(self, path: &Path, replace: bool) -> io::Result<()> {
        let named = match self {
            // A link cannot replace a file, so this too goes by a hidden name.
            #[cfg(target_os = "linux")]
            Self::Unlinked { descriptor, folder } => {
                use rustix::fs::{AtFlags, CWD, linkat};
                let follow = AtFlags::SYMLINK_FOLLOW;
                hidden(&folder, |to| Ok(linkat(CWD, &descriptor, CWD, to, follow)?))?
                    .into_temp_path()
            }
            Self::Hidden(named) => named,
        };
        match replace {
            true => named.persist(path)?,
            false => named.persist_noclobber(path)?,
        }
        // So that the name outlasts a power cut. The file is in place whether or not this works.
        let folder = File::open(Path::new(".").join(path).with_file_name("."));
        folder.and_then(|folder| folder.sync_all()).ok();
        Ok(())
    }
}

fn hidden<T>(
    folder: &Path,
    make: impl FnMut(&Path) -> io::Result<T>,
) -> io::Result<NamedTempFile<T>> {
    let mut builder = tempfile::Builder::new();
    let made = builder.prefix(".bareverbs-").make_in(folder, make)?;
    HIDDEN
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .push(made.path().into());
    Ok(made)
}
