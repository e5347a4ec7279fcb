//! Files on the volume that the image was loaded from.

use core::cell::RefCell;
use core::fmt;

use uefi::boot::{self, ScopedProtocol};
use uefi::proto::device_path::media::FilePath;
use uefi::proto::loaded_image::LoadedImage;
use uefi::proto::media::file::{Directory, File, FileAttribute, FileMode, RegularFile};
use uefi::proto::media::fs::SimpleFileSystem;
use uefi::{CStr16, Status};

use crate::path::peek;

const NAME_UNITS: usize = 256;
const SEPARATOR: u16 = b'\\' as u16;

/// The image's own volume.
pub struct Stick {
    root: Directory,
    _volume: ScopedProtocol<SimpleFileSystem>,
}

/// A new file, written as text. It can be [saved](Self::save) while something else writes to it.
pub struct TextFile(RefCell<RegularFile>);

impl Stick {
    /// Fails if the image did not come from a file system.
    pub fn open() -> uefi::Result<Self> {
        let mut volume = boot::get_image_file_system(boot::image_handle())?;
        Ok(Self {
            root: volume.open_volume()?,
            _volume: volume,
        })
    }

    /// The folder that the image is in.
    fn folder(&mut self) -> Option<Directory> {
        let image = peek::<LoadedImage>(boot::image_handle()).ok()?;
        let mut path = heapless::Vec::<u16, NAME_UNITS>::new();
        for node in image.file_path()?.node_iter() {
            let part = <&FilePath>::try_from(node).ok()?.path_name();
            let mut units = part.iter().take_while(|&unit| unit != 0).peekable();
            if path.last() != Some(&SEPARATOR) && units.peek() != Some(&SEPARATOR) {
                path.push(SEPARATOR).ok()?;
            }
            units.try_for_each(|unit| path.push(unit)).ok()?;
        }
        path.truncate(path.iter().rposition(|&unit| unit == SEPARATOR)?.max(1));
        path.push(0).ok()?;
        let name = CStr16::from_u16_with_nul(&path).ok()?;
        let folder = self.root.open(name, FileMode::Read, FileAttribute::empty());
        folder.ok()?.into_directory()
    }

    /// The start of a file beside the image, or else at the top of the volume: as much as fits `buffer`.
    pub fn read<'a>(&mut self, name: &str, buffer: &'a mut [u8]) -> uefi::Result<&'a [u8]> {
        let beside = self.folder();
        let mut file = match beside.map(|mut folder| open(&mut folder, name, FileMode::Read)) {
            Some(Ok(file)) => file,
            Some(Err(error)) if error.status() != Status::NOT_FOUND => return Err(error),
            _ => open(&mut self.root, name, FileMode::Read)?,
        };
        let len = file.read(buffer)?;
        Ok(&buffer[..len])
    }

    /// Creates a file at the top of the volume, unless there is one of that name.
    pub fn create_new(&mut self, name: &str) -> uefi::Result<Option<TextFile>> {
        if open(&mut self.root, name, FileMode::Read).is_ok() {
            return Ok(None);
        }
        let file = open(&mut self.root, name, FileMode::CreateReadWrite)?;
        Ok(Some(TextFile(RefCell::new(file))))
    }
}

fn open(folder: &mut Directory, name: &str, mode: FileMode) -> uefi::Result<RegularFile> {
    let (mut buffer, invalid) = ([0; NAME_UNITS], Status::INVALID_PARAMETER);
    let name = CStr16::from_str_with_buf(name, &mut buffer).map_err(|_| invalid)?;
    let file = folder.open(name, mode, FileAttribute::empty())?;
    file.into_regular_file().ok_or(invalid.into())
}

impl TextFile {
    /// Has what was written so far survive a hang.
    pub fn save(&self) -> uefi::Result {
        self.0.borrow_mut().flush()
    }
}

impl fmt::Write for &TextFile {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let written = self.0.borrow_mut().write(text.as_bytes());
        written.map_err(|_| fmt::Error)
    }
}
