//! Connection-management messages (chapter 12) and the IP addressing header (annex A11).
//!
//! "Local" and "remote" are from the sender's side.

use bareverbs_mlx4::{layouts, words};
use zerocopy::big_endian::{U16, U32, U64};

use super::BODY_BYTES;

/// Attribute IDs, one for each message.
pub mod attribute {
    pub const REQ: u16 = 0x10;
    pub const MRA: u16 = 0x11;
    pub const REJ: u16 = 0x12;
    pub const REP: u16 = 0x13;
    pub const RTU: u16 = 0x14;
    pub const DREQ: u16 = 0x15;
    pub const DREP: u16 = 0x16;
    pub const SIDR_REQ: u16 = 0x17;
    pub const SIDR_REP: u16 = 0x18;
    pub const LAP: u16 = 0x19;
    pub const APR: u16 = 0x1a;

    /// The specification's name for a message.
    pub const fn name(attribute: u16) -> &'static str {
        match attribute {
            REQ => "REQ",
            MRA => "MRA",
            REJ => "REJ",
            REP => "REP",
            RTU => "RTU",
            DREQ => "DREQ",
            DREP => "DREP",
            SIDR_REQ => "SIDR_REQ",
            SIDR_REP => "SIDR_REP",
            LAP => "LAP",
            APR => "APR",
            _ => "an unknown message",
        }
    }
}

/// Which message an MRA or REJ refers to.
pub mod subject {
    pub const REQ: u8 = 0;
    pub const REP: u8 = 1;
    pub const OTHER: u8 = 2;
}

/// A REQ's transport type and extended type.
pub mod transport {
    pub const RC: (u8, u8) = (0, 0);
    pub const UC: (u8, u8) = (1, 0);
    pub const XRC: (u8, u8) = (3, 1);
}

/// Statuses of a SIDR_REP.
pub mod sidr_status {
    pub const OK: u8 = 0;
    pub const NO_SERVICE: u8 = 1;
    pub const REJECTED: u8 = 2;
    pub const NO_QUEUE_PAIR: u8 = 3;
    pub const REDIRECT: u8 = 4;
    pub const BAD_VERSION: u8 = 5;
}

/// The APR status "alternate paths are not supported".
pub const ALTERNATE_PATH_UNSUPPORTED: u8 = 2;

/// The REP's failover value "not supported".
pub const FAILOVER_UNSUPPORTED: u8 = 1;

words! {
    /// A 24-bit number, and a byte that some messages use for a depth or part of a vendor ID.
    pub Number: u32 {
        #[bits(24)] pub number: u32,
        pub extra: u8,
    }

    /// How long the receiver of a REQ may take, and what kind of connection is wanted.
    pub ReqService: u32 {
        #[bits(24)] pub remote_eecn: u32,
        #[bits(5)] pub remote_response_timeout: u8,
        #[bits(2)] pub transport: u8,
        pub flow_control: bool,
    }

    /// Where the sender of a REQ starts counting, and how long it may take.
    pub ReqStart: u32 {
        #[bits(24)] pub psn: u32,
        #[bits(5)] pub local_response_timeout: u8,
        #[bits(3)] pub retry_count: u8,
    }

    /// A REQ's partition and limits.
    pub ReqLimits: u32 {
        pub pkey: u16,
        #[bits(4)] pub mtu: u8,
        pub rdc_exists: bool,
        #[bits(3)] pub rnr_retry_count: u8,
        #[bits(4)] pub max_retries: u8,
        pub srq: bool,
        #[bits(3)] pub extended_transport: u8,
    }

    /// A path's flow label and rate.
    pub PathFlow: u32 {
        #[bits(20)] pub flow_label: u32,
        #[bits(6)] __: u8,
        #[bits(6)] pub rate: u8,
    }

    /// How packets on a path are classed and timed.
    pub PathClass: u32 {
        pub traffic_class: u8,
        pub hop_limit: u8,
        #[bits(4)] pub service_level: u8,
        pub subnet_local: bool,
        #[bits(3)] __: u8,
        #[bits(5)] pub ack_timeout: u8,
        #[bits(3)] __: u8,
    }

    /// The terms that a REP sets.
    pub RepTerms: u32 {
        pub responder_resources: u8,
        pub initiator_depth: u8,
        #[bits(5)] pub ack_delay: u8,
        #[bits(2)] pub failover: u8,
        pub flow_control: bool,
        #[bits(3)] pub rnr_retry_count: u8,
        pub srq: bool,
        #[bits(4)] __: u8,
    }

    /// One of [`subject`].
    pub Subject: u8 {
        #[bits(2)] pub message: u8,
        #[bits(6)] __: u8,
    }

    /// A time of 4.096 µs × 2^exponent.
    pub Timeout: u8 {
        #[bits(5)] pub exponent: u8,
        #[bits(3)] __: u8,
    }

    /// What a REJ refuses, and why.
    pub RejCause: u32 {
        #[bits(2)] pub subject: u8,
        #[bits(6)] __: u8,
        #[bits(7)] pub information_length: u8,
        __: bool,
        pub reason: u16,
    }

    /// The information of a REJ for an invalid MTU.
    pub AcceptableMtu: u8 {
        #[bits(4)] pub mtu: u8,
        #[bits(4)] __: u8,
    }

    /// The IP version in an [`IpHeader`].
    pub IpVersion: u8 {
        #[bits(4)] pub version: u8,
        #[bits(4)] __: u8,
    }
}

layouts! {
    /// The two communication IDs that start most messages.
    Ids[8] {
        pub local: U32,
        pub remote: U32,
    }

    /// A path as a REQ describes it.
    ReqPath[44] {
        pub local_lid: U16,
        pub remote_lid: U16,
        pub local_gid: [u8; 16],
        pub remote_gid: [u8; 16],
        pub flow: PathFlow,
        pub class: PathClass,
    }

    /// Request for a connection.
    Req[BODY_BYTES] {
        pub local_id: U32,
        pub vendor_id: U32,
        pub service_id: U64,
        pub ca_guid: U64,
        _reserved: U32,
        pub qkey: U32,
        /// The sender's queue pair and responder resources.
        pub qpn: Number,
        /// The sender's end-to-end context and initiator depth.
        pub eecn: Number,
        pub service: ReqService,
        pub start: ReqStart,
        pub limits: ReqLimits,
        pub primary: ReqPath,
        pub alternate: ReqPath,
        pub private_data: [u8; 92],
    }

    /// Message receipt acknowledgement: the answer will take longer.
    Mra[BODY_BYTES] {
        pub ids: Ids,
        pub subject: Subject,
        pub service_timeout: Timeout,
        pub private_data: [u8; 222],
    }

    /// Rejection.
    Rej[BODY_BYTES] {
        pub ids: Ids,
        pub cause: RejCause,
        pub information: [u8; 72],
        pub private_data: [u8; 148],
    }

    /// Reply to a request.
    Rep[BODY_BYTES] {
        pub ids: Ids,
        pub qkey: U32,
        pub qpn: Number,
        /// Holds the queue pair of an XRC target.
        pub eecn: Number,
        pub psn: Number,
        pub terms: RepTerms,
        pub ca_guid: U64,
        pub private_data: [u8; 196],
    }

    /// Ready to use.
    Rtu[BODY_BYTES] {
        pub ids: Ids,
        pub private_data: [u8; 224],
    }

    /// Request to disconnect.
    Dreq[BODY_BYTES] {
        pub ids: Ids,
        pub remote_qpn: Number,
        pub private_data: [u8; 220],
    }

    /// Request for the queue pair behind a datagram service.
    SidrReq[BODY_BYTES] {
        pub request_id: U32,
        pub pkey: U16,
        _reserved: U16,
        pub service_id: U64,
        pub private_data: [u8; 216],
    }

    /// Answer to a [`SidrReq`].
    SidrRep[BODY_BYTES] {
        pub request_id: U32,
        pub status: u8,
        pub information_length: u8,
        pub vendor_id: U16,
        pub qpn: Number,
        pub service_id: U64,
        pub qkey: U32,
        pub information: [u8; 72],
        pub private_data: [u8; 136],
    }

    /// Request to load an alternate path.
    Lap[BODY_BYTES] {
        pub ids: Ids,
        _reserved: U32,
        pub remote_qpn: Number,
        _reserved_2: U32,
        /// Left unread: alternate paths are always declined.
        pub path: [u8; 44],
        pub private_data: [u8; 168],
    }

    /// Answer to a [`Lap`].
    Apr[BODY_BYTES] {
        pub ids: Ids,
        pub information_length: u8,
        pub status: u8,
        _reserved: U16,
        pub information: [u8; 72],
        pub private_data: [u8; 148],
    }

    /// Starts the private data of a request that is addressed by IP. IPv4 fills an address's last four bytes.
    IpHeader[36] {
        pub version: u8,
        pub ip: IpVersion,
        pub source_port: U16,
        pub source: [u8; 16],
        pub destination: [u8; 16],
    }
}

/// Reply to a [`Dreq`].
pub type Drep = Rtu;
