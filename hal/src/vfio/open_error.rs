//! Why a device could not be opened.

use std::boxed::Box;
use std::vec::Vec;
use std::{error, fmt};

use vfio_ioctls::VfioError;

use super::Obstacle;
use crate::Error;

/// The reason that [`Vfio::open`](super::Vfio::open) failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// The machine is not set up for it.
    #[error("{}", WithCures(.0))]
    Obstacles(Vec<Obstacle>),
    /// Another process has the device's IOMMU group open.
    #[error("another process is using the device; `sudo fuser -v /dev/vfio/*` names it")]
    Busy,
    /// The IOMMU does not isolate interrupts, so the kernel deems VFIO unsafe.
    #[error(
        "the IOMMU does not remap interrupts: turn that on in the firmware's setup, or accept \
             the risk with vfio_iommu_type1.allow_unsafe_interrupts=1"
    )]
    NoInterruptRemapping,
    /// The DMA memory could not be had, or the device could not be enabled.
    #[error(transparent)]
    Platform(#[from] Error),
    /// The kernel refused for some other reason.
    #[error("cannot {step}: {cause}")]
    Kernel {
        /// What was being done.
        step: &'static str,
        /// The kernel's answer.
        cause: Box<dyn error::Error + Send + Sync>,
    },
}

impl OpenError {
    pub(super) fn from_vfio(error: VfioError) -> Self {
        match error {
            VfioError::OpenGroup(cause, _) if cause.raw_os_error() == Some(libc::EBUSY) => {
                Self::Busy
            }
            VfioError::ContainerSetIOMMU(cause) if cause.errno() == libc::EPERM => {
                Self::NoInterruptRemapping
            }
            other => Self::Kernel {
                step: "open the device through VFIO",
                cause: other.into(),
            },
        }
    }
}

struct WithCures<'a>(&'a [Obstacle]);

impl fmt::Display for WithCures<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, obstacle) in self.0.iter().enumerate() {
            let gap = if index == 0 { "" } else { "\n" };
            write!(f, "{gap}{obstacle}\n  cure: {}", obstacle.cure())?;
        }
        Ok(())
    }
}
