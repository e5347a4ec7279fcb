//! The sizes of a channel.

use crate::Options;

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
    pub(super) connection: Options,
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

    /// Sets the longest message, which is rounded up to a multiple of 128 and is at most 16 MiB.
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

    pub(super) fn slot_size(&self) -> usize {
        self.message_size
            .clamp(1, MAX_MESSAGE_SIZE)
            .next_multiple_of(SLOT_ALIGNMENT)
    }
}

impl Default for ChannelOptions {
    fn default() -> Self {
        Self::new()
    }
}
