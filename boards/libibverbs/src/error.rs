//! Why a call failed: C gets the number, and the log gets the cause.

use core::ffi::c_int;
use core::fmt;

use bareverbs::driver::Status;
use bareverbs::{DeviceError, MemoryError, PostError, Refused, hal};

use crate::abi::{EBUSY, EFAULT, EINVAL, EIO, ENOMEM, EOPNOTSUPP, ETIMEDOUT};

pub(crate) type Result<T> = core::result::Result<T, Error>;

/// A value of `errno`, and the cause that it stands for.
#[derive(Clone, Copy, Debug)]
pub struct Error {
    /// The value.
    pub errno: c_int,
    cause: Cause,
}

#[derive(Clone, Copy, Debug)]
enum Cause {
    Text(&'static str),
    Stack(bareverbs::Error),
}

impl Error {
    pub(crate) const PANIC: Self = Self::new(EIO, "the library has panicked");

    pub(crate) const fn new(errno: c_int, why: &'static str) -> Self {
        let cause = Cause::Text(why);
        Self { errno, cause }
    }

    pub(crate) const fn invalid(why: &'static str) -> Self {
        Self::new(EINVAL, why)
    }

    /// Whether it is the firmware's refusal with `wanted`.
    pub(crate) fn is_status(&self, wanted: Status) -> bool {
        use bareverbs::Error::Device;
        matches!(self.cause, Cause::Stack(Device(DeviceError::Command { status, .. })) if status == wanted)
    }

    /// The same cause, where the original gives another number for it.
    pub(crate) const fn with_errno(self, errno: c_int) -> Self {
        Self { errno, ..self }
    }
}

/// Fails with `errno` unless a condition `holds`.
pub(crate) fn ensure(holds: bool, errno: c_int, why: &'static str) -> Result<()> {
    holds.then_some(()).ok_or(Error::new(errno, why))
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cause {
            Cause::Text(why) => f.write_str(why),
            Cause::Stack(error) => error.fmt(f),
        }
    }
}

impl core::error::Error for Error {}

impl From<bareverbs::Error> for Error {
    fn from(error: bareverbs::Error) -> Self {
        let errno = match error {
            bareverbs::Error::Device(error) => of_device(error),
            bareverbs::Error::Post(error) => of_post(error),
            bareverbs::Error::Closed(bareverbs::Closed::Device(error)) => of_device(error),
            bareverbs::Error::TimedOut(_) | bareverbs::Error::Closed(_) => ETIMEDOUT,
            _ => EINVAL,
        };
        let cause = Cause::Stack(error);
        Self { errno, cause }
    }
}

impl From<DeviceError> for Error {
    fn from(error: DeviceError) -> Self {
        bareverbs::Error::from(error).into()
    }
}

impl From<PostError> for Error {
    fn from(error: PostError) -> Self {
        bareverbs::Error::from(error).into()
    }
}

impl<T, E: Into<Error>> From<Refused<T, E>> for Error {
    fn from(refused: Refused<T, E>) -> Self {
        refused.error.into()
    }
}

fn of_device(error: DeviceError) -> c_int {
    use DeviceError::*;
    match error {
        Platform(error) => of_platform(error),
        Post(error) => of_post(error),
        Exhausted { .. } | Busy => ENOMEM,
        Unsupported(_) => EOPNOTSUPP,
        Owned | FlashBusy | Memory(MemoryError::StillShared) => EBUSY,
        Memory(_) | Limit { .. } | SetFull { .. } | Invalid(_) | WrongDevice | NotAttached(_) => {
            EINVAL
        }
        NoSuchPort(_) | NoLinkLayer(_) | WrongLinkLayer { .. } => EINVAL,
        QpState(_) | MissingAttributes(_) | UnexpectedAttributes(_) => EINVAL,
        _ => EIO,
    }
}

fn of_platform(error: hal::Error) -> c_int {
    use hal::Error::*;
    match error {
        OutOfDmaMemory { .. } | OutOfTableMemory { .. } => ENOMEM,
        NotMapped { .. } | ReadOnly { .. } | OutOfReach { .. } => EFAULT,
        #[cfg(target_os = "linux")]
        Memlock { .. } | OutOfMappings { .. } | OutOfBusAddresses { .. } => ENOMEM,
        #[cfg(target_os = "linux")]
        DriverMemory { .. } | FileMemory { .. } | Unpinnable { .. } => EFAULT,
        _ => EIO,
    }
}

fn of_post(error: PostError) -> c_int {
    match error {
        PostError::Full | PostError::TooManySegments { .. } | PostError::InlineTooLong { .. } => {
            ENOMEM
        }
        PostError::CardStopped => EIO,
        _ => EINVAL,
    }
}
