//! Foresees whether a program will start, since nothing can be done once it has.

use std::env;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{Access, access};
use rustix::io::Errno;

/// The C library's, for an environment with no `PATH`.
const DEFAULT_PATH: &str = "/bin:/usr/bin";
/// As much of a script as Linux reads.
const HEAD_BYTES: u64 = 256;

/// Looks for `name` as `execvp` does.
pub(super) fn check(name: &OsStr) -> io::Result<()> {
    if name.is_empty() || name.as_bytes().contains(&b'/') {
        return check_file(name.as_ref());
    }
    let mut cause = Errno::NOENT.into();
    for folder in env::split_paths(&env::var_os("PATH").unwrap_or(DEFAULT_PATH.into())) {
        match check_file(&folder.join(name)) {
            Ok(()) => return Ok(()),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => cause = error,
            Err(_) => {}
        }
    }
    Err(cause)
}

fn check_file(path: &Path) -> io::Result<()> {
    check_mode(path)?;
    let mut head = Vec::new();
    // A program need not be readable.
    _ = File::open(path).and_then(|file| file.take(HEAD_BYTES).read_to_end(&mut head));
    let line = head.strip_prefix(b"#!").unwrap_or_default();
    let line = line.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let mut words = line.split(|byte| b" \t\0".contains(byte));
    let interpreter = words.find(|word| !word.is_empty());
    interpreter.map_or(Ok(()), |it| check_mode(OsStr::from_bytes(it).as_ref()))
}

fn check_mode(path: &Path) -> io::Result<()> {
    access(path, Access::EXEC_OK)?;
    match path.is_file() {
        true => Ok(()),
        false => Err(Errno::ACCESS.into()),
    }
}
