//! Identifiers that are plain numbers.

use core::{fmt, str::FromStr};

use super::{ParseIdError, parse_digits, strip_hex_prefix};

/// A decimal number, or a hexadecimal one after `0x`.
fn parse_number(text: &str) -> Option<u64> {
    match strip_hex_prefix(text) {
        Some(digits) => parse_digits(digits, 16),
        None => parse_digits(text, 10),
    }
}

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($int:ty), $bits:literal, $format:literal, $what:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[cfg_attr(feature = "defmt", derive(defmt::Format))]
        #[repr(transparent)]
        pub struct $name($int);

        impl $name {
            const MASK: $int = <$int>::MAX >> (<$int>::BITS - $bits);

            #[doc = concat!("Takes the low ", $bits, " bits of `value`.")]
            #[inline]
            #[must_use]
            pub const fn new(value: $int) -> Self {
                Self(value & Self::MASK)
            }

            /// The plain number.
            #[inline]
            #[must_use]
            pub const fn get(self) -> $int {
                self.0
            }
        }

        impl From<$name> for $int {
            #[inline]
            fn from(id: $name) -> Self {
                id.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, concat!(stringify!($name), "({})"), self)
            }
        }

        impl FromStr for $name {
            type Err = ParseIdError;

            fn from_str(text: &str) -> Result<Self, ParseIdError> {
                let expected = concat!($what, ": a ", $bits, "-bit number, in decimal or after 0x");
                parse_number(text)
                    .filter(|&value| value <= Self::MASK.into())
                    .map(|value| Self(value as $int))
                    .ok_or(ParseIdError { expected })
            }
        }
    };
}

number! {
    /// A queue pair number.
    Qpn(u32), 24, "{:#08x}", "a queue pair number"
}
number! {
    /// The number of a completion queue.
    CqNumber(u32), 24, "{:#08x}", "a completion queue number"
}
number! {
    /// The number of a shared receive queue, which is how an XRC peer addresses it.
    SrqNumber(u32), 24, "{:#08x}", "a shared receive queue number"
}
number! {
    /// A packet sequence number.
    Psn(u32), 24, "{:#08x}", "a packet sequence number"
}
number! {
    /// A local identifier: a port's address within an InfiniBand subnet.
    Lid(u16), 16, "{}", "a LID"
}
number! {
    /// A partition key.
    PKey(u16), 16, "{:#06x}", "a partition key"
}
number! {
    /// The key that a datagram must carry for a queue pair to accept it.
    QKey(u32), 32, "{:#010x}", "a queue key"
}
number! {
    /// The key by which a work request names registered memory of this node.
    LocalKey(u32), 32, "{:#010x}", "a local key"
}
number! {
    /// The key by which a peer names registered memory.
    RemoteKey(u32), 32, "{:#010x}", "a remote key"
}

impl Qpn {
    /// Marks the number of an XRC target, as in Linux. Its receives belong to shared queues.
    pub(crate) const XRC_TARGET: u32 = 1 << 23;
    /// QP0, as the wire numbers it: subnet management.
    pub const SUBNET_MANAGEMENT: Self = Self(0);
    /// QP1, as the wire numbers it: all other management, connection set-up included.
    pub const GENERAL_SERVICES: Self = Self(1);
    /// The destination of every multicast datagram.
    pub const MULTICAST: Self = Self(Self::MASK);
}

impl Lid {
    /// A port's LID until a subnet manager gives it one.
    pub const UNASSIGNED: Self = Self(0);
    /// The LID that any port accepts in a directed-route packet.
    pub const PERMISSIVE: Self = Self(0xffff);
    /// The lowest multicast LID.
    pub const FIRST_MULTICAST: Self = Self(0xc000);

    /// Whether this names one port.
    #[must_use]
    pub const fn is_unicast(self) -> bool {
        self.0 != Self::UNASSIGNED.0 && self.0 < Self::FIRST_MULTICAST.0
    }

    /// Whether this names a multicast group.
    #[must_use]
    pub const fn is_multicast(self) -> bool {
        self.0 >= Self::FIRST_MULTICAST.0 && self.0 != Self::PERMISSIVE.0
    }
}

impl PKey {
    /// Full membership of the default partition.
    pub const DEFAULT: Self = Self(0xffff);
    const FULL_MEMBER: u16 = 1 << 15;

    /// The partition, without the membership bit. Zero marks an unused table entry.
    #[must_use]
    pub const fn partition(self) -> u16 {
        self.0 & !Self::FULL_MEMBER
    }

    /// Whether the holder may talk to limited members too.
    #[must_use]
    pub const fn is_full_member(self) -> bool {
        self.0 & Self::FULL_MEMBER != 0
    }

    /// Whether holders of the two keys may talk to each other.
    #[must_use]
    pub const fn matches(self, other: Self) -> bool {
        self.partition() != 0
            && self.partition() == other.partition()
            && (self.is_full_member() || other.is_full_member())
    }
}

impl QKey {
    /// The key of every QP1.
    pub const GENERAL_SERVICES: Self = Self(0x8001_0000);
}

/// One of a card's ports, counted from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[repr(u8)]
pub enum PortNumber {
    /// The first port, which every card has.
    #[default]
    One = 1,
    /// The second port.
    Two = 2,
}

impl PortNumber {
    /// Both ports, in order.
    pub const ALL: [Self; 2] = [Self::One, Self::Two];

    /// The port called `number`, if that is 1 or 2.
    #[must_use]
    pub const fn new(number: u8) -> Option<Self> {
        match number {
            1 => Some(Self::One),
            2 => Some(Self::Two),
            _ => None,
        }
    }

    /// 1 or 2.
    #[must_use]
    pub const fn get(self) -> u8 {
        self as u8
    }

    /// 0 or 1, for indexing a table of ports.
    #[must_use]
    pub const fn index(self) -> usize {
        self as usize - 1
    }
}

impl fmt::Display for PortNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}

impl FromStr for PortNumber {
    type Err = ParseIdError;

    fn from_str(text: &str) -> Result<Self, ParseIdError> {
        let expected = "a port number: 1 or 2";
        parse_number(text)
            .and_then(|number| Self::new(number.try_into().ok()?))
            .ok_or(ParseIdError { expected })
    }
}

/// The most payload that one packet carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[repr(u8)]
pub enum Mtu {
    /// 256 bytes.
    Bytes256 = 1,
    /// 512 bytes.
    Bytes512,
    /// 1,024 bytes.
    Bytes1024,
    /// 2,048 bytes.
    Bytes2048,
    /// 4,096 bytes.
    Bytes4096,
}

impl Mtu {
    /// Every MTU, smallest first.
    pub const ALL: [Self; 5] = [
        Self::Bytes256,
        Self::Bytes512,
        Self::Bytes1024,
        Self::Bytes2048,
        Self::Bytes4096,
    ];

    /// The MTU that InfiniBand encodes as `code` (1 to 5).
    #[must_use]
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.get(usize::from(code).checked_sub(1)?).copied()
    }

    /// The largest MTU of at most `bytes`.
    #[must_use]
    #[cfg(any(test, feature = "roce"))]
    pub(crate) fn largest_within(bytes: usize) -> Option<Self> {
        Self::ALL.into_iter().rfind(|mtu| mtu.bytes() <= bytes)
    }

    /// InfiniBand's encoding, 1 to 5.
    #[must_use]
    pub const fn code(self) -> u8 {
        self as u8
    }

    /// The size in bytes.
    #[must_use]
    pub const fn bytes(self) -> usize {
        128 << self.code()
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes().fmt(f)
    }
}

impl FromStr for Mtu {
    type Err = ParseIdError;

    fn from_str(text: &str) -> Result<Self, ParseIdError> {
        let expected = "an MTU: 256, 512, 1024, 2048 or 4096";
        let bytes = parse_number(text);
        Self::ALL
            .into_iter()
            .find(|mtu| Some(mtu.bytes() as u64) == bytes)
            .ok_or(ParseIdError { expected })
    }
}
