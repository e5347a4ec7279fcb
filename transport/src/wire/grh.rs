//! The global route header (chapter 8), which the card puts in front of a received datagram.

use bareverbs_mlx4::{layouts, words};
use zerocopy::big_endian::{U16, U32};

words! {
    /// The first word of a [`Grh`].
    pub GrhFlow: u32 {
        #[bits(4)] pub ip_version: u8,
        pub traffic_class: u8,
        #[bits(20)] pub flow_label: u32,
    }
}

layouts! {
    /// The header of a packet that is addressed by GID.
    Grh[40] {
        pub flow: GrhFlow,
        pub payload_length: U16,
        pub next_header: u8,
        pub hop_limit: u8,
        pub source_gid: [u8; 16],
        pub destination_gid: [u8; 16],
    }
}
