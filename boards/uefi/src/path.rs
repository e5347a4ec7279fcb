//! Device paths, and the programs that they lead to.

use core::mem::{ManuallyDrop, MaybeUninit};

use uefi::boot::{
    self, LoadImageSource, OpenProtocolAttributes, OpenProtocolParams, ScopedProtocol, SearchType,
};
use uefi::proto::device_path::DevicePath;
use uefi::proto::device_path::build::media::FilePath;
use uefi::proto::device_path::build::{BuildNode, DevicePathBuilder};
use uefi::proto::media::fs::SimpleFileSystem;
use uefi::proto::{BootPolicy, ProtocolPointer};
use uefi::{CStr16, Handle, Status};

/// Room for a card behind many bridges, a URL, a partition and a file's name.
pub(crate) const PATH_BYTES: usize = 1536;

/// A protocol, to read at once. Closing it would also end this image's exclusive claim on it.
pub(crate) fn peek<P: ProtocolPointer + ?Sized>(
    handle: Handle,
) -> uefi::Result<ManuallyDrop<ScopedProtocol<P>>> {
    let parameters = OpenProtocolParams {
        handle,
        agent: boot::image_handle(),
        controller: None,
    };
    // SAFETY: callers only read it, and nothing uninstalls it meanwhile.
    unsafe { boot::open_protocol(parameters, OpenProtocolAttributes::GetProtocol) }
        .map(ManuallyDrop::new)
}

/// The path of `parent`, and then `node`.
pub(crate) fn below<'a>(
    parent: Handle,
    node: &dyn BuildNode,
    room: &'a mut [MaybeUninit<u8>],
) -> uefi::Result<&'a DevicePath> {
    peek::<DevicePath>(parent)?
        .node_iter()
        .try_fold(DevicePathBuilder::with_buf(room), |path, it| path.push(&it))
        .and_then(|path| path.push(node)?.finalize())
        .map_err(|_| Status::BUFFER_TOO_SMALL.into())
}

/// Loads the program `file` from the first file system on `disk` that has it.
///
/// The error is `NO_MEDIA` if the firmware knows none of the disk's file systems, and `NOT_FOUND`
/// if none has the file.
pub fn load(disk: &DevicePath, file: &str) -> uefi::Result<Handle> {
    let (mut name, mut room) = ([0; 256], [MaybeUninit::uninit(); PATH_BYTES]);
    let path_name =
        CStr16::from_str_with_buf(file, &mut name).map_err(|_| Status::INVALID_PARAMETER)?;
    let is_on_disk = |&volume: &Handle| {
        let depth = disk.node_iter().count();
        peek::<DevicePath>(volume).is_ok_and(|it| it.node_iter().take(depth).eq(disk.node_iter()))
    };
    let volumes = boot::locate_handle_buffer(SearchType::from_proto::<SimpleFileSystem>())
        .map_err(|_| Status::NO_MEDIA)?;
    let mut outcome = Err(Status::NO_MEDIA.into());
    for volume in volumes.iter().copied().filter(is_on_disk) {
        let source = LoadImageSource::FromDevicePath {
            device_path: below(volume, &FilePath { path_name }, &mut room)?,
            boot_policy: BootPolicy::ExactMatch,
        };
        outcome = boot::load_image(boot::image_handle(), source);
        if outcome != Err(Status::NOT_FOUND.into()) {
            break;
        }
    }
    outcome
}
