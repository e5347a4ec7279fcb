//! What a target says about a disk.

use core::fmt;

use crate::Error;

/// Larger commands gain nothing, and no target is known to refuse this much if it states a limit.
const LONGEST_COMMAND: u64 = 1 << 20;

/// A disk's size and identity.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Info {
    /// The number of blocks.
    pub blocks: u64,
    /// The bytes in a block: a power of two from 512 to 65,536.
    pub block_size: u32,
    /// The most bytes that one command moves. Longer requests are split.
    pub max_transfer: u32,
    /// The most commands that are in flight.
    pub depth: u32,
    /// Whether the disk is write-protected.
    pub read_only: bool,
    /// The model, with a SCSI disk's vendor.
    pub model: Text,
    /// The serial number, which for NVMe is the subsystem's.
    pub serial: Text,
    /// What tells it from other disks.
    pub id: DiskId,
}

impl Info {
    /// The size in bytes.
    pub fn bytes(&self) -> u64 {
        self.blocks.saturating_mul(self.block_size.into())
    }

    /// Fails unless `len` bytes from `offset` lie on the disk.
    pub fn check_range(&self, offset: u64, len: u64) -> Result<(), Error> {
        let disk_bytes = self.bytes();
        match offset.checked_add(len) {
            Some(end) if end <= disk_bytes => Ok(()),
            _ => Err(Error::PastEnd { disk_bytes }),
        }
    }

    pub(crate) fn set_size(&mut self, blocks: u64, block_size: u32) -> Result<(), Error> {
        if !block_size.is_power_of_two() || !(512..=65536).contains(&block_size) {
            let what = "a block size other than a power of two from 512 to 65,536";
            return Err(Error::Unsupported(what));
        }
        if blocks.checked_mul(block_size.into()).is_none() {
            return Err(Error::Unsupported("a disk of 16 EiB or more"));
        }
        (self.blocks, self.block_size) = (blocks, block_size);
        Ok(())
    }

    /// Comes after [`set_size`](Self::set_size).
    pub(crate) fn set_transfer_limit(&mut self, bytes: u64) -> Result<(), Error> {
        if bytes < self.block_size.into() {
            return Err(Error::Protocol("a transfer limit of less than a block"));
        }
        self.max_transfer = bytes.min(LONGEST_COMMAND) as u32;
        Ok(())
    }

    /// The size counts too, since some targets make their identifiers of the LUN alone.
    pub(crate) fn check_same_disk(&self, other: &Self) -> Result<(), Error> {
        let differences = [
            (self.id != other.id, "identifier"),
            (self.block_size != other.block_size, "block size"),
            (self.blocks != other.blocks, "size"),
        ];
        let first = differences.into_iter().find(|&(differs, _)| differs);
        first.map_or(Ok(()), |(_, what)| Err(Error::DiskChanged(what)))
    }
}

/// A field up to its first zero, without the spaces that pad it.
pub(crate) fn unpadded(field: &[u8]) -> &[u8] {
    let end = field.iter().position(|&byte| byte == 0);
    field[..end.unwrap_or(field.len())].trim_ascii()
}

fn truncated<const N: usize>(bytes: impl IntoIterator<Item = u8>) -> heapless::Vec<u8, N> {
    bytes.into_iter().take(N).collect()
}

/// Up to 64 bytes of text from a target. All but printable ASCII is shown escaped.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Text(heapless::Vec<u8, 64>);

impl Text {
    /// The fields without their padding, and with a space between them.
    pub(crate) fn new(fields: &[&[u8]]) -> Self {
        let words = fields.iter().map(|field| unpadded(field));
        let words = words.filter(|word| !word.is_empty());
        let spaced = words.flat_map(|word| b" ".iter().chain(word));
        Self(truncated(spaced.skip(1).copied()))
    }

    /// As the target sent it.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.escape_ascii().fmt(f)
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{self}\"")
    }
}

/// The kinds of identifier, from the weakest.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum IdKind {
    #[default]
    Serial,
    T10,
    ScsiName,
    Eui,
    Naa,
    Uuid,
}

/// The strongest identifier that a disk has, shown as `uuid.…`, `naa.…`, `eui.…`, `name.…`,
/// `t10.…`, or failing all those `serial.…`.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct DiskId {
    kind: IdKind,
    bytes: heapless::Vec<u8, 255>,
}

impl DiskId {
    /// Becomes this identifier if it is stronger. The order of the offers makes no difference.
    pub(crate) fn offer(&mut self, kind: IdKind, bytes: &[u8]) {
        let is_stronger = (kind, bytes.len(), bytes) > (self.kind, self.bytes.len(), &self.bytes);
        if is_stronger && bytes.iter().any(|&byte| byte != 0) {
            (self.kind, self.bytes) = (kind, truncated(bytes.iter().copied()));
        }
    }
}

impl fmt::Display for DiskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (prefix, is_text) = match self.kind {
            IdKind::Serial => ("serial", true),
            IdKind::T10 => ("t10", true),
            IdKind::ScsiName => ("name", true),
            IdKind::Eui => ("eui", false),
            IdKind::Naa => ("naa", false),
            IdKind::Uuid => return write!(f, "uuid.{}", Uuid(&self.bytes)),
        };
        match is_text {
            true => write!(f, "{prefix}.{}", unpadded(&self.bytes).escape_ascii()),
            false => write!(f, "{prefix}.{}", Hex(&self.bytes)),
        }
    }
}

impl fmt::Debug for DiskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }
}

pub(crate) struct Hex<'a>(pub(crate) &'a [u8]);

impl fmt::Display for Hex<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

pub(crate) struct Uuid<'a>(pub(crate) &'a [u8]);

impl fmt::Display for Uuid<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (0..).zip(self.0).try_for_each(|(index, byte)| match index {
            4 | 6 | 8 | 10 => write!(f, "-{byte:02x}"),
            _ => write!(f, "{byte:02x}"),
        })
    }
}
