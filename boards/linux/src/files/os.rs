//! What a copy needs of files that only Unix has. Elsewhere there are no modes to keep.

use std::fs::{File, Metadata, OpenOptions};
use std::io;
use std::path::Path;

use bareverbs_apps::copy::Mode;

/// What Unix records of a file beyond its length and time.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Inode {
    /// The device and the number on it.
    pub(super) identity: Option<(u64, u64)>,
    pub(super) mode: Option<Mode>,
    /// Unlike the time of modification, no program can set it back.
    changed: (i64, i64),
    pub(super) is_on_disk: bool,
    pub(super) is_fifo: bool,
    /// A terminal or `/dev/null`, say: it keeps nothing that a second user could spoil.
    pub(super) is_character_device: bool,
}

/// Standard input, without its buffer and its lock.
pub(super) fn stdin() -> io::Result<File> {
    ensure_inherited(0).and_then(|()| as_file(io::stdin()))
}

/// Standard output, likewise.
pub(super) fn stdout() -> io::Result<File> {
    ensure_inherited(1).and_then(|()| as_file(io::stdout()))
}

std::cfg_select! {
    unix => {
        use std::os::fd::AsFd;
        use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};

        const OWNER: u32 = 0o700;
        const GROUP: u32 = 0o070;

        pub(super) fn inode(metadata: &Metadata) -> Inode {
            Inode {
                identity: Some((metadata.dev(), metadata.ino())),
                mode: metadata.is_file().then(|| Mode::new(metadata.mode())),
                changed: (metadata.ctime(), metadata.ctime_nsec()),
                is_on_disk: metadata.blocks() > 0,
                is_fifo: metadata.file_type().is_fifo(),
                is_character_device: metadata.file_type().is_char_device(),
            }
        }

        fn as_file(stream: impl AsFd) -> io::Result<File> {
            stream.as_fd().try_clone_to_owned().map(File::from)
        }

        /// Options for writing, which give a new file `mode` less the umask.
        pub(super) fn creating(mode: Mode) -> OpenOptions {
            let mut options = File::options();
            options.write(true).mode(mode.bits());
            options
        }

        /// Gives `file` the owner and permissions of the one at `path`, but no set-id bit, and no
        /// reader whom a private `source` keeps out.
        pub(super) fn inherit(file: &File, path: &Path, source: Option<Mode>) -> io::Result<()> {
            let old = path.metadata()?;
            let mut bits = Mode::new(old.mode()).bits();
            // Only root can give a file away. The old group's rights are not for another group.
            let keeps_group = fchown(file, None, Some(old.gid())).is_ok()
                || file.metadata()?.gid() == old.gid();
            match source.filter(|mode| mode.is_private()) {
                Some(private) => bits &= OWNER | private.bits(),
                None if keeps_group => copy_access_list(file, path)?,
                None => {}
            }
            if !keeps_group {
                bits &= !GROUP | bits << 3;
            }
            if Mode::new(file.metadata()?.mode()).bits() != bits {
                file.set_permissions(PermissionsExt::from_mode(bits))?;
            }
            fchown(file, Some(old.uid()), None).ok();
            Ok(())
        }
    }
    _ => {
        pub(super) fn inode(_: &Metadata) -> Inode {
            Inode::default()
        }

        fn as_file(stream: impl std::os::windows::io::AsHandle) -> io::Result<File> {
            stream.as_handle().try_clone_to_owned().map(File::from)
        }

        pub(super) fn creating(_: Mode) -> OpenOptions {
            File::options().write(true).clone()
        }

        pub(super) fn inherit(_: &File, _: &Path, _: Option<Mode>) -> io::Result<()> {
            Ok(())
        }
    }
}

std::cfg_select! {
    target_os = "linux" => {
        use std::sync::OnceLock;

        use rustix::fs::{Advice, XattrFlags, fadvise, fsetxattr, fstatfs, getxattr};

        static WERE_CLOSED: OnceLock<[bool; 2]> = OnceLock::new();

        /// Runs before Rust's start-up puts `/dev/null` in the place of a closed stream, where a
        /// copy would vanish with success.
        #[used]
        #[unsafe(link_section = ".init_array")]
        static NOTE_CLOSED: extern "C" fn() = {
            extern "C" fn note() {
                // SAFETY: `F_GETFD` takes no pointer, changes nothing, and accepts any number.
                let is_closed = |descriptor| unsafe { libc::fcntl(descriptor, libc::F_GETFD) } < 0;
                WERE_CLOSED.get_or_init(|| [0, 1].map(is_closed));
            }
            note
        };

        fn ensure_inherited(descriptor: usize) -> io::Result<()> {
            match WERE_CLOSED.get().is_some_and(|closed| closed[descriptor]) {
                true => Err(io::Error::other("it is closed")),
                false => Ok(()),
            }
        }

        /// With a list, the group's bits are only its mask, and would grant too much alone.
        fn copy_access_list(file: &File, path: &Path) -> io::Result<()> {
            const NAME: &str = "system.posix_acl_access";
            const LONGEST: usize = 64 << 10;
            let mut list = vec![0; LONGEST];
            if let Ok(len) = getxattr(path, NAME, &mut list[..]) {
                fsetxattr(file, NAME, &list[..len], XattrFlags::empty())?;
            }
            Ok(())
        }

        /// Whether it is on tmpfs, where a store through a mapping changes none of its times.
        pub(super) fn is_in_memory(file: &File) -> bool {
            const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;
            fstatfs(file).is_ok_and(|system| system.f_type == TMPFS_MAGIC)
        }

        /// Sets the disk to work, and lets go of the pages that it has written. It is only advice,
        /// which a pipe refuses.
        pub(super) fn start_writing_back(file: &File) {
            fadvise(file, 0, None, Advice::DontNeed).ok();
        }
    }
    _ => {
        fn ensure_inherited(_: usize) -> io::Result<()> {
            Ok(())
        }

        #[cfg(unix)]
        fn copy_access_list(_: &File, _: &Path) -> io::Result<()> {
            Ok(())
        }

        pub(super) fn is_in_memory(_: &File) -> bool {
            false
        }

        pub(super) fn start_writing_back(_: &File) {}
    }
}
