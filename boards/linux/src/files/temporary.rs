//! Where a file lies until it is whole.

use std::fs::File;
use std::io;
use std::path::Path;
#[cfg(target_os = "linux")]
use std::path::PathBuf;

use tempfile::{NamedTempFile, TempPath};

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
    pub(super) fn create_in(folder: &Path) -> io::Result<(File, Self)> {
        #[cfg(target_os = "linux")]
        if let Some(made) = Self::unlinked(Path::new(".").join(folder)) {
            return Ok(made);
        }
        let (file, path) = hidden(folder, |path| File::create_new(path))?.into_parts();
        Ok((file, Self::Hidden(path)))
    }

    #[cfg(target_os = "linux")]
    fn unlinked(folder: PathBuf) -> Option<(File, Self)> {
        use std::os::fd::AsRawFd;
        use std::os::unix::fs::OpenOptionsExt;
        let flags = rustix::fs::OFlags::TMPFILE.bits().cast_signed();
        let file = File::options()
            .write(true)
            .custom_flags(flags)
            .open(&folder);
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
            true => Ok(named.persist(path)?),
            false => Ok(named.persist_noclobber(path)?),
        }
    }
}

fn hidden<T>(
    folder: &Path,
    make: impl FnMut(&Path) -> io::Result<T>,
) -> io::Result<NamedTempFile<T>> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".bareverbs-").make_in(folder, make)
}
