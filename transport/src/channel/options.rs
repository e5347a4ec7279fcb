//! The sizes of a channel.

use crate::{DeviceError, Options};

/// No cache line is shared between two messages.
const SLOT_ALIGNMENT: usize = 128;
const MAX_MESSAGE_SIZE: usize = 1 << 24;

/// How [`Channel::open`](super::Channel::open) makes a channel.
///
/// It takes memory for twice the window and four more messages.
#[derive(Clone, Debug)]
#[must_use]
pub struct ChannelOptions {
    pub(super) window: u16,
    message_size: usize,
    pub(crate) connection: Options,
}

impl ChannelOptions {
    /// A window of 16 messages of 4 KiB.
    pub fn new() -> Self {
        Self {
            window: 16,
            message_size: 4096,
            connection: Options::new(),
        }
    }

    /// Sets how many messages can wait to be read; at least one.
    pub fn window(mut self, messages: u16) -> Self {
        self.window = messages.max(1);
        self
    }

    /// Sets the longest message, which is rounded up to a multiple of 128. A channel with more
    /// than 16 MiB is refused.
    pub fn message_size(mut self, bytes: usize) -> Self {
        self.message_size = bytes;
        self
    }

    /// Sets the port, domain and timeouts of the connection beneath, which must be a reliable one
    /// with receives of its own. The channel chooses its depths.
    pub fn connection(mut self, options: Options) -> Self {
        self.connection = options.manual_replies(false);
        self
    }

    pub(super) fn slot_size(&self) -> Result<usize, DeviceError> {
        if self.message_size > MAX_MESSAGE_SIZE {
            return Err(DeviceError::Limit {
                what: "bytes in a channel's message",
                requested: self.message_size.try_into().unwrap_or(u32::MAX),
                limit: MAX_MESSAGE_SIZE as u32,
            });
        }
        Ok(self.message_size.max(1).next_multiple_of(SLOT_ALIGNMENT))
    }
}

impl Default for ChannelOptions {
    fn default() -> Self {
        Self::new()
    }
}
