//! A disk of ours as the firmware's Block I/O protocol, to which its partition and FAT drivers bind.

use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::{ptr, slice};

use uefi::boot::{self, Tpl};
use uefi::proto::device_path::DevicePath;
use uefi::proto::device_path::build::messaging::Vendor;
use uefi::runtime::{self, ResetType};
use uefi::{Guid, Handle, Identify, Status, guid};
use uefi_raw::Boolean;
use uefi_raw::protocol::block::{BlockIoMedia, BlockIoProtocol};

use crate::path::{self, PATH_BYTES};

/// Marks our node in a device path. The standard nodes for iSCSI and NVMe-oF mean TCP, and loaders
/// take one for a URI to mean HTTP.
const NODE: Guid = guid!("8f6d3c52-1b7e-4a09-b5d4-62c0e97a3f18");
const MEDIA_ID: u32 = 1;

/// What a [published](publish) disk does. Each call comes at `TPL_CALLBACK`, with whole blocks
/// that lie on the disk.
pub trait Blocks {
    /// Fills `bytes` from the byte `offset` on.
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Status;
    /// Returns once the disk has `bytes`.
    fn write(&self, offset: u64, bytes: &[u8]) -> Status;
    /// Returns once all that was written would survive a loss of power.
    fn flush(&self) -> Status;
}

/// The shape of a disk.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    /// How many blocks it has.
    pub blocks: u64,
    /// The bytes of each.
    pub block_size: u32,
    /// Whether it refuses writes.
    pub read_only: bool,
}

/// The firmware hands each call a pointer to the first field.
#[repr(C)]
struct Interface<'a> {
    protocol: BlockIoProtocol,
    geometry: Geometry,
    blocks: &'a dyn Blocks,
}

/// Shows the firmware a disk below `card` while `body` runs, and gives that the disk's device path,
/// which ends in `name`.
pub fn publish<R>(
    card: Handle,
    name: &str,
    geometry: Geometry,
    blocks: &dyn Blocks,
    body: impl FnOnce(&DevicePath) -> R,
) -> uefi::Result<R> {
    let media = BlockIoMedia {
        media_id: MEDIA_ID,
        removable_media: false.into(),
        media_present: true.into(),
        logical_partition: false.into(),
        read_only: geometry.read_only.into(),
        write_caching: false.into(),
        block_size: geometry.block_size,
        io_align: 1,
        last_block: geometry.blocks.checked_sub(1).ok_or(Status::NO_MEDIA)?,
        lowest_aligned_lba: 0,
        logical_blocks_per_physical_block: 1,
        optimal_transfer_length_granularity: 0,
    };
    let interface = Interface {
        protocol: BlockIoProtocol {
            revision: BlockIoProtocol::REVISION_3,
            media: &raw const media,
            reset,
            read_blocks,
            write_blocks,
            flush_blocks,
        },
        geometry,
        blocks,
    };
    let node = Vendor {
        vendor_guid: NODE,
        vendor_defined_data: name.as_bytes(),
    };
    let mut room = [MaybeUninit::uninit(); PATH_BYTES];
    let path = path::below(card, &node, &mut room)?;
    // SAFETY: both are what their GUIDs say, and outlive their installation.
    let (_path, disk) = unsafe {
        let named = Installed::new(None, DevicePath::GUID, path.as_ffi_ptr().cast())?;
        let interface = ptr::from_ref(&interface).cast();
        let disk = Installed::new(Some(named.handle), BlockIoProtocol::GUID, interface)?;
        (named, disk)
    };
    // This fails if no driver knows what is on the disk, which `body` will find for itself.
    boot::connect_controller(disk.handle, &[], None, true).ok();
    let result = body(path);
    boot::disconnect_controller(disk.handle, None, None).ok();
    Ok(result)
}

/// A protocol on a handle, until it is dropped.
struct Installed {
    handle: Handle,
    guid: Guid,
    interface: *const c_void,
}

impl Installed {
    /// # Safety
    ///
    /// `interface` is of the protocol `guid`, and outlives the result.
    unsafe fn new(on: Option<Handle>, guid: Guid, interface: *const c_void) -> uefi::Result<Self> {
        Ok(Self {
            // SAFETY: the caller's promise.
            handle: unsafe { boot::install_protocol_interface(on, &guid, interface) }?,
            guid,
            interface,
        })
    }
}

impl Drop for Installed {
    fn drop(&mut self) {
        // SAFETY: the firmware first stops the drivers that use it.
        let removal =
            unsafe { boot::uninstall_protocol_interface(self.handle, &self.guid, self.interface) };
        if let Err(error) = removal {
            // Whoever keeps it would call into memory that is about to be reused.
            uefi::println!("bareverbs: a driver will not give the disk up; restarting the machine");
            runtime::reset(ResetType::COLD, error.status(), None);
        }
    }
}

impl Interface<'_> {
    /// Checks a request as the specification says, and has `transfer` carry it out at its byte offset.
    fn request(
        &self,
        media: u32,
        block: u64,
        (bytes, len): (*const c_void, usize),
        transfer: impl FnOnce(u64) -> Status,
    ) -> Status {
        let (size, len) = (u64::from(self.geometry.block_size), len as u64);
        let room = self.geometry.blocks.saturating_sub(block);
        if media != MEDIA_ID {
            Status::MEDIA_CHANGED
        } else if len == 0 {
            Status::SUCCESS
        } else if !len.is_multiple_of(size) {
            Status::BAD_BUFFER_SIZE
        } else if bytes.is_null() || len / size > room {
            Status::INVALID_PARAMETER
        } else {
            alone(|| transfer(block * size))
        }
    }
}

/// Keeps timers out while `work` runs.
fn alone(work: impl FnOnce() -> Status) -> Status {
    // SAFETY: the specification has Block I/O called at this level or below.
    let _raised = unsafe { boot::raise_tpl(Tpl::CALLBACK) };
    work()
}

extern "efiapi" fn reset(_: *mut BlockIoProtocol, _: Boolean) -> Status {
    Status::SUCCESS
}

unsafe extern "efiapi" fn read_blocks(
    this: *const BlockIoProtocol,
    media: u32,
    block: u64,
    len: usize,
    bytes: *mut c_void,
) -> Status {
    // SAFETY: the caller passes the interface that was installed.
    let this = unsafe { &*this.cast::<Interface<'_>>() };
    this.request(media, block, (bytes, len), |offset| {
        // SAFETY: the caller lends that many bytes, and they are not at null.
        let bytes = unsafe { slice::from_raw_parts_mut(bytes.cast(), len) };
        this.blocks.read(offset, bytes)
    })
}

unsafe extern "efiapi" fn write_blocks(
    this: *mut BlockIoProtocol,
    media: u32,
    block: u64,
    len: usize,
    bytes: *const c_void,
) -> Status {
    // SAFETY: the caller passes the interface that was installed.
    let this = unsafe { &*this.cast::<Interface<'_>>() };
    if this.geometry.read_only {
        return Status::WRITE_PROTECTED;
    }
    this.request(media, block, (bytes, len), |offset| {
        // SAFETY: the caller lends that many bytes, and they are not at null.
        let bytes = unsafe { slice::from_raw_parts(bytes.cast(), len) };
        this.blocks.write(offset, bytes)
    })
}

unsafe extern "efiapi" fn flush_blocks(this: *mut BlockIoProtocol) -> Status {
    // SAFETY: the caller passes the interface that was installed.
    let this = unsafe { &*this.cast::<Interface<'_>>() };
    alone(|| this.blocks.flush())
}
