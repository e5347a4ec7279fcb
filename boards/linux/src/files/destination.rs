//! Where the user has asked for a copy to go.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use bareverbs_apps::copy::Mode;

use super::temporary::Temporary;
use super::{PRIVATE, Staged, explain, is_dash, is_same_file, os};
use crate::output::{self, shown};

#[derive(Clone)]
pub(crate) enum Destination {
    Stdout,
    File(PathBuf),
    /// Under a name that may be a peer's.
    Folder {
        path: PathBuf,
        replace: bool,
    },
}

impl Destination {
    /// The value of `--out`: a file, a folder, or standard output by `-` or any other name.
    pub(crate) fn new(path: &Path, replace: bool) -> Self {
        let is_stdout = || {
            is_same_file(
                path.metadata(),
                os::stdout().and_then(|file| file.metadata()),
            )
        };
        if is_dash(path) || path == "/dev/stdout" || is_stdout() {
            output::give_stdout_away();
            Self::Stdout
        } else if path.is_dir() {
            let path = path.into();
            Self::Folder { path, replace }
        } else {
            Self::File(path.into())
        }
    }

    /// Fails now for what would fail once a sender has come, and leaves nothing behind.
    #[cfg(target_os = "linux")]
    pub(crate) fn check(&self) -> io::Result<()> {
        match self {
            // Its reader would take the closing for the end.
            Self::File(path) if path.metadata().is_ok_and(|old| os::inode(&old).is_fifo) => Ok(()),
            Self::File(path) => Staged::replacing(path, None).map(drop),
            Self::Folder { path, .. } => Temporary::create_in(path, PRIVATE)
                .map(drop)
                .map_err(|error| explain("write in", &shown(path), &error)),
            Self::Stdout => Staged::stdout().map(drop),
        }
    }

    /// The path of a file called `name`; `-` for standard output.
    pub(crate) fn path_of(&self, name: &OsStr) -> PathBuf {
        match self {
            Self::Stdout => "-".into(),
            Self::File(path) => path.clone(),
            Self::Folder { path, .. } => path.join(name),
        }
    }

    /// Starts a file called `name`, whose source has `mode`.
    pub(crate) fn open(&self, name: &OsStr, mode: Option<Mode>) -> io::Result<Staged> {
        let path = self.path_of(name);
        match *self {
            Self::Stdout => Staged::stdout(),
            Self::File(_) => Staged::replacing(&path, mode),
            Self::Folder { replace: false, .. } if path.symlink_metadata().is_ok() => {
                let why = "it exists, and --force was not given";
                let error = io::Error::new(ErrorKind::AlreadyExists, why);
                Err(explain("write", &shown(&path), &error))
            }
            Self::Folder { replace, .. } => Staged::plain(&path, mode, replace),
        }
    }
}
