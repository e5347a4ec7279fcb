//! The private data of the messages after the opening ones. Few have any, so zeros take no memory.

use bareverbs_hal::{OutOfTableMemory, Shared, TableMemory};

use super::CmMessage;

type Field = [u8; CmMessage::ReadyToUse.capacity()];

static ZEROS: Field = [0; _];

#[derive(Default)]
pub(super) struct PrivateData {
    bytes: Option<Shared<Field>>,
    len: u8,
}

impl PrivateData {
    pub(super) const TABLE_BYTES: usize = Shared::<Field>::BYTES;

    /// `data` fits its message.
    pub(super) fn new(memory: &mut dyn TableMemory, data: &[u8]) -> Result<Self, OutOfTableMemory> {
        let copy = || {
            let mut field: Field = [0; _];
            field[..data.len()].copy_from_slice(data);
            field
        };
        let bytes =
            (data.iter().fold(0, |all, byte| all | byte) != 0).then(|| Shared::new(memory, copy));
        Ok(Self {
            bytes: bytes.transpose()?,
            len: data.len() as u8,
        })
    }

    /// None if the message is to be dropped for want of memory, so that its sender repeats it.
    pub(super) fn received(memory: &mut dyn TableMemory, field: &[u8]) -> Option<Self> {
        let kept = Self::new(memory, field).ok();
        if kept.is_none() {
            log!(
                warn,
                "dropped a CM message: out of table memory for its private data"
            );
        }
        kept
    }

    /// What to copy into a zeroed field.
    pub(super) fn unless_zero(&self) -> &[u8] {
        self.bytes.as_deref().map_or(&[], |bytes| bytes)
    }

    pub(super) fn get(&self) -> &[u8] {
        &self.bytes.as_deref().unwrap_or(&ZEROS)[..self.len.into()]
    }
}
