//! Output that appears whole or not at all.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use bareverbs_apps::copy::Mode;

use super::temporary::Temporary;
use super::{PRIVATE, explain, os, patiently};
use crate::output::shown;

/// The disk is set to work this often, so that the flush has little left to wait for.
const WRITE_BEHIND_BYTES: usize = 8 << 20;

/// A file that takes its path only when committed. Dropped before that, it leaves nothing. It never
/// has wider permissions than it will end with.
///
/// A device or a pipe cannot be replaced, so it is written directly.
pub(crate) struct Staged {
    file: File,
    place: Option<Place>,
    /// For messages.
    pub(crate) label: String,
    /// Bytes written since the disk was last set to work.
    unflushed: usize,
}

struct Place {
    temporary: Temporary,
    path: PathBuf,
    replace: bool,
}

type Opened = io::Result<(File, Option<Place>)>;

impl Staged {
    pub(super) fn stdout() -> io::Result<Self> {
        Self::new("standard output", os::stdout().map(|file| (file, None)))
    }

    /// Output for a path that the user named: it replaces what is there, through links.
    pub(super) fn replacing(path: &Path, mode: Option<Mode>) -> io::Result<Self> {
        let opened = match fs::metadata(path) {
            Ok(old) if old.is_file() => path
                .canonicalize()
                .and_then(|real| in_place_of(&real, mode)),
            Ok(_) => File::options()
                .write(true)
                .open(path)
                .map(|file| (file, None)),
            Err(error) if error.kind() == ErrorKind::NotFound && path.is_symlink() => {
                Err(io::Error::other("it is a link to nothing"))
            }
            Err(error) if error.kind() == ErrorKind::NotFound => beside(path, mode, true),
            Err(error) => Err(error),
        };
        Self::new(shown(path), opened)
    }

    /// Output for a path that a peer chose: it follows no link, and opens no device.
    pub(super) fn plain(path: &Path, mode: Option<Mode>, replace: bool) -> io::Result<Self> {
        let opened = match fs::symlink_metadata(path) {
            Ok(old) if replace && old.is_file() => in_place_of(path, mode),
            Ok(old) if !old.is_symlink() => Err(io::Error::new(
                ErrorKind::AlreadyExists,
                "it exists, and is not a regular file",
            )),
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => beside(path, mode, replace),
        };
        Self::new(shown(path), opened)
    }

    fn new(label: impl ToString, opened: Opened) -> io::Result<Self> {
        let label = label.to_string();
        let (file, place) = opened.map_err(|error| explain("write", &label, &error))?;
        Ok(Self {
            file,
            place,
            label,
            unflushed: 0,
        })
    }

    /// Where it is until it is committed, for a writer that wants a path. None if it is written
    /// directly.
    pub(crate) fn working_path(&self) -> Option<&Path> {
        self.place.as_ref().map(|place| place.temporary.path())
    }

    pub(crate) fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        self.unflushed += bytes.len();
        while !bytes.is_empty() {
            match patiently(|| self.file.write(bytes)) {
                Ok(0) => return Err(self.explain(&ErrorKind::WriteZero.into())),
                Ok(len) => bytes = &bytes[len..],
                Err(error) => return Err(self.explain(&error)),
            }
        }
        if self.unflushed >= WRITE_BEHIND_BYTES {
            self.unflushed = 0;
            os::start_writing_back(&self.file);
        }
        Ok(())
    }

    /// Puts the bytes on disk, if they are bound for one.
    pub(crate) fn flush(&mut self) -> io::Result<()> {
        match self.file.sync_all() {
            Err(error) if !is_unsyncable(&error) => Err(self.explain(&error)),
            _ => Ok(()),
        }
    }

    /// Puts the file, which has been flushed, in its place.
    pub(crate) fn commit(&mut self) -> io::Result<()> {
        let Some(Place {
            temporary,
            path,
            replace,
        }) = self.place.take()
        else {
            return Ok(());
        };
        temporary
            .persist(&path, replace)
            .map_err(|error| self.explain(&error))
    }

    fn explain(&self, error: &io::Error) -> io::Error {
        explain("write", &self.label, error)
    }
}

/// What a pipe, a socket or a terminal answers.
fn is_unsyncable(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::InvalidInput | ErrorKind::Unsupported
    )
}

fn in_place_of(path: &Path, mode: Option<Mode>) -> Opened {
    // Renaming would succeed even where the user has protected the file.
    File::options().write(true).open(path)?;
    let (file, place) = beside(path, None, true).map_err(|error| {
        io::Error::new(
            error.kind(),
            format!("its folder takes no new file: {error}"),
        )
    })?;
    os::inherit(&file, path, mode)?;
    Ok((file, place))
}

fn beside(path: &Path, mode: Option<Mode>, replace: bool) -> Opened {
    let ends_as_folder = [&b"/"[..], b"/."]
        .iter()
        .any(|end| path.as_os_str().as_encoded_bytes().ends_with(end));
    let folder = path.parent().filter(|_| !ends_as_folder);
    let folder =
        folder.ok_or_else(|| io::Error::new(ErrorKind::NotFound, "there is no such folder"))?;
    let (file, temporary) = Temporary::create_in(folder, mode.unwrap_or(PRIVATE))?;
    let path = path.into();
    Ok((
        file,
        Some(Place {
            temporary,
            path,
            replace,
        }),
    ))
}
