//! Remote disks for firmware: an NVMe over RDMA host and an iSER initiator, with no heap.
//!
//! ```no_run
//! use bareverbs::{Node, Platform};
//! use bareverbs_storage::{Disk, Options};
//!
//! fn boot_sector(node: &mut Node<impl Platform>) -> Result<[u8; 512], Box<dyn std::error::Error>> {
//!     let url = "nvme+rdma://10.0.0.1/nqn.2024-01.org.example:boot/1".parse()?;
//!     let mut disk = Disk::open(node, &url, &Options::new())?;
//!     let mut sector = [0; 512];
//!     disk.read_at(node, 0, &mut sector)?;
//!     disk.close(node)?;
//!     Ok(sector)
//! }
//! ```
//!
//! | Feature | Adds | Default |
//! |---|---|---|
//! | `ipoib` | Targets on InfiniBand | Yes |
//! | `roce` | Targets on Ethernet | Yes |
//! | `embedded-sdmmc` | `BlockDevice`, through which embedded-sdmmc 0.10 reads FAT volumes | |
//! | `log` | Logs, through `log` | |
//!
//! # Layers
//!
//! | Module | Job |
//! |---|---|
//! | [`asynch`] | Futures, as a shell around the polls below |
//! | `disk`, `listing` | Splitting requests into commands, repeating them, and reconnecting |
//! | `link` | One session's connections, and the keys that open memory for one command |
//! | `session`, `nvme`, `iser`, `scsi` | The protocols, which do no I/O and read no clock |

#![no_std]
#![deny(unsafe_code)]

macro_rules! log {
    ($level:ident, $($argument:tt)+) => {{
        #[cfg(feature = "log")]
        ::log::$level!($($argument)+);
        #[cfg(not(feature = "log"))]
        let _ = format_args!($($argument)+);
    }};
}

pub mod asynch;
#[cfg(feature = "embedded-sdmmc")]
mod block_device;
mod disk;
mod error;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
#[path = "../fuzz/mod.rs"]
pub mod fuzz;
mod info;
mod iser;
mod link;
mod listing;
mod nvme;
mod options;
mod scsi;
mod session;
mod url;

#[cfg(feature = "embedded-sdmmc")]
pub use block_device::BlockDevice;
pub use disk::{Completion, Disk, Request, State};
pub use error::Error;
pub use info::{DiskId, Info, Text};
pub use iser::LoginStatus;
pub use listing::{Listing, list};
pub use nvme::NvmeStatus;
pub use options::{Chap, Options};
pub use scsi::{ScsiStatus, Sense};
pub use url::{Name, ParseUrlError, Protocol, Url};
