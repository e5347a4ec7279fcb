//! Why a peer refuses a connection.

use core::fmt;

use crate::wire::cm::sidr_status;

/// The reason in a REJ. Any number can arrive; the common ones have names.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[doc(alias = "ib_cm_rej_reason")]
pub struct RejectReason(u16);

macro_rules! reasons {
    ($($code:literal $vis:vis $name:ident $text:literal,)*) => {
        impl RejectReason {
            $(
                #[doc = concat!("Reason ", $code, ": ", $text, ".")]
                #[allow(dead_code)]
                $vis const $name: Self = Self($code);
            )*

            fn name(self) -> &'static str {
                match self.0 {
                    $($code => $text,)*
                    _ => "unknown",
                }
            }
        }
    };
}

reasons! {
    1 pub NO_QUEUE_PAIR "no queue pair available",
    2 pub(crate) NO_END_TO_END_CONTEXT "no end-to-end context available",
    3 pub NO_RESOURCES "no resources available",
    4 pub TIMEOUT "timeout",
    5 pub UNSUPPORTED "unsupported request",
    6 pub(crate) INVALID_COMMUNICATION_ID "invalid communication ID",
    7 pub(crate) INVALID_COMMUNICATION_INSTANCE "invalid communication instance",
    8 pub NO_LISTENER "nobody listens on this service ID",
    9 pub INVALID_TRANSPORT "invalid transport type",
    10 pub STALE_CONNECTION "stale connection",
    11 pub(crate) NO_RELIABLE_DATAGRAM_CHANNEL "no such reliable datagram channel",
    12 pub(crate) INVALID_GID "invalid GID",
    13 pub(crate) INVALID_LID "invalid LID",
    14 pub(crate) INVALID_SERVICE_LEVEL "invalid service level",
    15 pub(crate) INVALID_TRAFFIC_CLASS "invalid traffic class",
    16 pub(crate) INVALID_HOP_LIMIT "invalid hop limit",
    17 pub(crate) INVALID_RATE "invalid rate",
    18 pub(crate) INVALID_ALTERNATE_GID "invalid alternate GID",
    19 pub(crate) INVALID_ALTERNATE_LID "invalid alternate LID",
    20 pub(crate) INVALID_ALTERNATE_SERVICE_LEVEL "invalid alternate service level",
    21 pub(crate) INVALID_ALTERNATE_TRAFFIC_CLASS "invalid alternate traffic class",
    22 pub(crate) INVALID_ALTERNATE_HOP_LIMIT "invalid alternate hop limit",
    23 pub(crate) INVALID_ALTERNATE_RATE "invalid alternate rate",
    24 pub(crate) PORT_AND_MANAGER_REDIRECT "redirected to another port and manager",
    25 pub(crate) PORT_REDIRECT "redirected to another port",
    26 pub INVALID_MTU "invalid path MTU",
    27 pub(crate) INSUFFICIENT_RESPONDER_RESOURCES "too few responder resources",
    28 pub APPLICATION "refused by the application",
    29 pub(crate) INVALID_RNR_RETRY "invalid RNR retry count",
    30 pub(crate) DUPLICATE_COMMUNICATION_ID "duplicate communication ID",
    31 pub(crate) INVALID_CLASS_VERSION "unsupported class version",
    32 pub(crate) INVALID_FLOW_LABEL "invalid flow label",
    33 pub(crate) INVALID_ALTERNATE_FLOW_LABEL "invalid alternate flow label",
    35 pub(crate) UNSUPPORTED_VENDOR_OPTION "unsupported vendor option",
}

/// How a datagram look-up says the same things.
const SIDR_STATUSES: [(u8, RejectReason); 7] = [
    (sidr_status::NO_SERVICE, RejectReason::NO_LISTENER),
    (sidr_status::NO_SERVICE, RejectReason::INVALID_TRANSPORT),
    (sidr_status::REJECTED, RejectReason::APPLICATION),
    (sidr_status::NO_QUEUE_PAIR, RejectReason::NO_RESOURCES),
    (sidr_status::NO_QUEUE_PAIR, RejectReason::NO_QUEUE_PAIR),
    (sidr_status::REDIRECT, RejectReason::PORT_REDIRECT),
    (
        sidr_status::BAD_VERSION,
        RejectReason::INVALID_CLASS_VERSION,
    ),
];

impl RejectReason {
    /// The reason with this number.
    pub const fn new(code: u16) -> Self {
        Self(code)
    }

    /// The number on the wire.
    pub const fn code(self) -> u16 {
        self.0
    }

    /// Whether the same request may well succeed a moment later.
    pub fn is_retryable(self) -> bool {
        [
            Self::STALE_CONNECTION,
            Self::NO_RESOURCES,
            Self::NO_QUEUE_PAIR,
            Self::TIMEOUT,
        ]
        .contains(&self)
    }

    pub(super) fn from_sidr_status(status: u8) -> Self {
        SIDR_STATUSES
            .iter()
            .find(|pair| pair.0 == status)
            .map_or(Self::UNSUPPORTED, |pair| pair.1)
    }

    /// The status by which a SIDR_REP says the same.
    pub fn to_sidr_status(self) -> u8 {
        SIDR_STATUSES
            .iter()
            .find(|pair| pair.1 == self)
            .map_or(sidr_status::REJECTED, |pair| pair.0)
    }
}

impl fmt::Display for RejectReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (reason {})", self.name(), self.0)
    }
}

impl fmt::Debug for RejectReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
