//! The header that every management datagram starts with.

use core::fmt;

pub use bareverbs_mlx4::mad::{Header, class, method};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::{Layout, view, view_mut};

/// Values of the status field that all classes share.
pub mod status {
    pub const OK: u16 = 0;
    pub const BUSY: u16 = 0x0001;
    pub const BAD_VERSION: u16 = 0x0004;
    pub const UNSUPPORTED: u16 = 0x000c;
    /// Set in a directed-route packet that is on its way back.
    pub const RETURNING: u16 = 0x8000;
}

const BASE_VERSION: u8 = 1;

/// The version of `class` that this stack speaks.
pub const fn class_version(class: u8) -> u8 {
    match class {
        class::SUBNET_ADMINISTRATION | class::CONNECTION => 2,
        _ => 1,
    }
}

/// How many bytes follow the header.
pub const BODY_BYTES: usize = 232;

/// What follows the header.
pub type Body = [u8; BODY_BYTES];

/// A management datagram. It is aligned, so that every CPU can read its fields in one access.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, align(8))]
pub struct Mad {
    pub header: Header,
    pub body: Body,
}

/// A datagram as the logs name it.
#[derive(Clone, Copy)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub(crate) struct Summary {
    class: u8,
    method: u8,
    attribute: u16,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            class,
            method,
            attribute,
        } = self;
        write!(
            f,
            "MAD (class {class:#04x}, method {method:#04x}, attribute {attribute:#06x})"
        )
    }
}

impl Default for Mad {
    fn default() -> Self {
        Self::new_zeroed()
    }
}

impl Mad {
    /// Makes this a new message with a zeroed body.
    pub fn begin(&mut self, class: u8, method: u8, attribute: u16, transaction: u64) {
        self.zero();
        let header = &mut self.header;
        header.base_version = BASE_VERSION;
        header.class = class;
        header.class_version = class_version(class);
        header.method = method;
        header.attribute.set(attribute);
        header.transaction.set(transaction);
    }

    /// Turns this request into its response, keeping the body.
    pub fn respond(&mut self, status: u16) {
        let returning = if self.is_directed() {
            status::RETURNING
        } else {
            0
        };
        self.header.status.set(status | returning);
        self.header.method = match self.header.method {
            method::SET => method::GET_RESPONSE,
            other => other | method::RESPONSE,
        };
    }

    pub(crate) fn summary(&self) -> Summary {
        Summary {
            class: self.header.class,
            method: self.header.method,
            attribute: self.header.attribute.get(),
        }
    }

    /// The body, read as `T`.
    pub fn body<T: Layout>(&self) -> &T {
        view(&self.body)
    }

    /// The body, to be written as `T`.
    pub fn body_mut<T: Layout>(&mut self) -> &mut T {
        view_mut(&mut self.body)
    }

    /// Whether the header has the layout that this type describes.
    pub fn has_known_header(&self) -> bool {
        self.header.base_version == BASE_VERSION
    }

    /// Whether the class has the version that this stack speaks.
    pub fn has_known_version(&self) -> bool {
        self.has_known_header() && self.header.class_version == class_version(self.header.class)
    }

    /// Whether this is a subnet-management packet, which travels on QP0.
    pub fn is_smp(&self) -> bool {
        self.is_directed() || self.header.class == class::SUBNET_LID_ROUTED
    }

    /// Whether this follows a list of ports and not a LID.
    pub fn is_directed(&self) -> bool {
        self.header.class == class::SUBNET_DIRECTED
    }

    /// Whether this is a request for the sender's own port, which goes to firmware and not on the wire.
    pub fn is_local(&self) -> bool {
        self.is_directed() && self.header.hop_count == 0 && !self.is_response()
    }

    /// Whether this asks for a change.
    pub fn is_set(&self) -> bool {
        self.header.method == method::SET
    }

    /// Whether this answers a request.
    pub fn is_response(&self) -> bool {
        self.header.method & method::RESPONSE != 0
    }

    /// The status, without a directed route's direction.
    pub fn status(&self) -> u16 {
        let direction = if self.is_directed() {
            status::RETURNING
        } else {
            0
        };
        self.header.status.get() & !direction
    }
}
