//! The memory that a node takes, known before the card is touched.

use bareverbs_hal::Backlog;
use bareverbs_mlx4::Event as DeviceEvent;

use super::commands::QpCommands;
use super::rtu::RtuWatch;
use super::slots::Slots;
use super::watch::SendWatch;
use super::{SPARE_EVENTS, mad, port, resolve};
use crate::Config;
use crate::cm::Cm;

/// No profile has more queue pairs.
const MAX_CONNECTIONS: usize = 1 << 18;

impl Config {
    /// The most DMA memory that the node takes. Connections and buffers come on top.
    #[must_use]
    pub fn dma_bytes(&self) -> usize {
        let own = mad::dma_bytes(self);
        #[cfg(feature = "ip")]
        let own = own + super::network::DMA_BYTES;
        self.profile.dma_bytes().saturating_add(own)
    }

    /// The table memory that the node takes. Connections and buffers come on top.
    #[must_use]
    pub fn table_bytes(&self) -> usize {
        if self.connections > MAX_CONNECTIONS {
            return usize::MAX;
        }
        let own = port::table_bytes(self)
            + mad::table_bytes(self)
            + Cm::table_bytes(self.connections, self.listeners)
            + Slots::table_bytes(self.connections)
            + QpCommands::table_bytes(self.connections)
            + resolve::table_bytes(self.connections)
            + RtuWatch::table_bytes(self.connections)
            + SendWatch::table_bytes(self.connections)
            + Backlog::<DeviceEvent>::table_bytes(self.connections + SPARE_EVENTS);
        #[cfg(feature = "ip")]
        let own = own + super::network::table_bytes(self);
        self.profile.table_bytes().saturating_add(own)
    }
}
