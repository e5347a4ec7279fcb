//! Files on the volume that the image was loaded from.

use core::cell::RefCell;
use core::fmt;

use uefi::boot::{self, ScopedProtocol};
use uefi::proto::media::file::{Directory, File, FileAttribute, FileMode, RegularFile};
use uefi::proto::media::fs::SimpleFileSystem;
use uefi::{CStr16, Status};

/// The root folder of the image's own volume.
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

    fn file(&mut self, name: &str, mode: FileMode) -> uefi::Result<RegularFile> {
        let (mut buffer, invalid) = ([0; 64], || uefi::Error::from(Status::INVALID_PARAMETER));
        let name = CStr16::from_str_with_buf(name, &mut buffer).map_err(|_| invalid())?;
        let file = self.root.open(name, mode, FileAttribute::empty())?;
        file.into_regular_file().ok_or_else(invalid)
    }

    /// The start of a file, as much as fits `buffer`.
    pub fn read<'a>(&mut self, name: &str, buffer: &'a mut [u8]) -> uefi::Result<&'a [u8]> {
        let len = self.file(name, FileMode::Read)?.read(buffer)?;
        Ok(&buffer[..len])
    }

    /// Creates a file, unless there is one of that name.
    pub fn create_new(&mut self, name: &str) -> uefi::Result<Option<TextFile>> {
        if self.file(name, FileMode::Read).is_ok() {
            return Ok(None);
        }
        let file = self.file(name, FileMode::CreateReadWrite)?;
        Ok(Some(TextFile(RefCell::new(file))))
    }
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
