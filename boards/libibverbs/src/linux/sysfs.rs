//! The files of sysfs that a program reads through the library.

use alloc::borrow::ToOwned;
use alloc::string::ToString;
use alloc::vec::Vec;
use core::ffi::{CStr, c_char, c_int};
use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::abi::{EINVAL, EIO, ENOENT};
use crate::call;
use crate::device::Device;
use crate::error::{Error, Result, ensure};
use crate::verbs::SYSFS_PATH;

/// The device has no folder, so its files come from the card.
fn own_file(name: &[u8]) -> Result<Vec<u8>> {
    let core = Device::get()?.lock()?;
    let card = core.node.device().capabilities();
    Ok(match name {
        b"board_id" => card.board_id().to_owned(),
        b"fw_ver" => card.firmware.to_string(),
        _ => return Err(Error::new(ENOENT, "the device has no such file")),
    }
    .into())
}

fn other_file(folder: &[u8], name: &[u8], limit: usize) -> Result<Vec<u8>> {
    let (path, mut bytes) = (
        Path::new(OsStr::from_bytes(folder)).join(OsStr::from_bytes(name)),
        Vec::new(),
    );
    let read = File::open(path).and_then(|file| file.take(limit as u64).read_to_end(&mut bytes));
    read.map_err(|error| Error::new(error.raw_os_error().unwrap_or(EIO), "cannot read the file"))?;
    bytes.pop_if(|last| *last == b'\n');
    Ok(bytes)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_read_sysfs_file(
    folder: *const c_char,
    name: *const c_char,
    buffer: *mut u8,
    size: usize,
) -> c_int {
    // SAFETY: the program's promise.
    call::or(-1, "ibv_read_sysfs_file", || unsafe {
        let [folder, name] = [folder, name].map(|text| CStr::from_ptr(text).to_bytes());
        let bytes = match folder == SYSFS_PATH.as_bytes() {
            true => own_file(name)?,
            false => other_file(folder, name, size)?,
        };
        ensure(bytes.len() < size, EINVAL, "the buffer is too short")?;
        buffer.copy_from(bytes.as_ptr(), bytes.len());
        buffer.add(bytes.len()).write(0);
        Ok(bytes.len() as c_int)
    })
}
