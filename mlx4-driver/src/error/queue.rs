//! Why a post was refused, and why a request failed.

/// Why a request was not posted. Only [`Full`](Self::Full) and [`NotReady`](Self::NotReady) pass
/// with time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
// With a tag of one byte, the rest would be moved byte by byte.
#[repr(u32)]
pub enum PostError {
    /// Poll the set, then try again.
    #[error("the queue is full")]
    Full,
    /// The queue pair is not connected yet, or the command that connects it has not finished.
    #[error("the queue pair is not ready to send")]
    NotReady,
    /// The queue has failed, or has been flushed, reset or destroyed.
    #[error("the queue has failed or been closed")]
    Closed,
    /// The card has been shut down or has failed.
    #[error("the card has stopped")]
    CardStopped,
    /// The handle is of a destroyed queue, or of another set.
    #[error("the handle names no queue of this set")]
    StaleHandle,
    /// This kind of queue pair, or this card, does not do what was asked.
    #[error("this queue pair or card cannot do {0}")]
    Unsupported(Verb),
    /// The list is longer than the queue was made for.
    #[error("a list of {given} segments is over the limit of {limit}")]
    TooManySegments {
        /// The length of the list.
        given: u32,
        /// The most that this request could have had.
        limit: u32,
    },
    /// The bytes do not fit in an entry of the send queue; send a buffer instead.
    #[error("{len} bytes of inline data are over the limit of {limit}: send a `Buffer`")]
    InlineTooLong {
        /// The bytes given.
        len: u32,
        /// The most that this request could have had.
        limit: u32,
    },
    /// The message is longer than the queue pair can carry, or the datagram than the MTU.
    #[error("the message is over the limit of {limit} bytes")]
    MessageTooLong {
        /// The longest message.
        limit: u32,
    },
    /// A write or an atomic would run past the end of the remote slice.
    #[error("the remote slice is shorter than the {needed} bytes of the request")]
    RemoteTooShort {
        /// The bytes that the request touches.
        needed: u32,
    },
    /// The buffer cannot hold what the request needs.
    #[error("the buffer is shorter than the {needed} bytes of the request")]
    BufferTooShort {
        /// The bytes that the request needs.
        needed: u32,
    },
    /// The word of an atomic is not at a multiple of 8.
    #[error("the remote address of an atomic must be a multiple of 8")]
    Misaligned,
    /// The two ends have agreed on no outstanding reads or atomics: our initiator depth is 0, or the
    /// peer serves none.
    #[error("the connection allows no reads or atomics: its agreed depth for them is 0")]
    NoReadDepth,
    /// The destination was made for another protection domain or port than the queue pair's.
    #[error("the destination was made for another endpoint's protection domain or port")]
    ForeignDestination,
    /// The subnet manager has given this service level no virtual lane.
    #[error("the port carries nothing at service level {0}")]
    ServiceLevelClosed(u8),
    /// The buffer was made by another device.
    #[error("the buffer belongs to another card")]
    ForeignBuffer,
}

described! {
    /// Something that not every queue pair can do.
    Verb {
        Send = "a send without a destination",
        Datagram = "a send to a destination",
        Frame = "a raw frame",
        Write = "an RDMA write",
        Read = "an RDMA read",
        Atomic = "an atomic operation",
        RemoteInvalidate = "remote invalidation",
        // Within the first eight, so that a post tests one byte.
        Untargeted = "a request that names no shared receive queue",
        Invalidate = "local invalidation",
        Bind = "a window bind",
        FastRegister = "fast registration",
        Targeted = "a request that names a shared receive queue",
        Receive = "a receive of its own",
        Management = "a management datagram",
    }
}

/// A set of [`Verb`]s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Verbs(u32);

impl Verbs {
    pub(crate) const NONE: Self = Self(0);

    #[inline]
    pub(crate) const fn with(self, verb: Verb) -> Self {
        Self(self.0 | 1 << verb as u8)
    }

    #[inline]
    pub(crate) const fn without(self, verb: Verb) -> Self {
        Self(self.0 & !(1 << verb as u8))
    }

    pub(crate) const fn with_if(self, verb: Verb, wanted: bool) -> Self {
        if wanted { self.with(verb) } else { self }
    }

    pub(crate) const fn others(self) -> Self {
        Self(!self.0)
    }

    #[inline]
    pub(crate) const fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    /// The first verb that is in both sets.
    #[inline]
    pub(crate) fn first_shared(self, other: Self) -> Verb {
        Verb::ALL[(self.0 & other.0).trailing_zeros() as usize % Verb::ALL.len()]
    }
}

/// Why a posted request did not succeed.
///
/// After any of these a reliable queue pair is dead, and its other requests are flushed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Failure {
    /// The message was longer than the receive's buffers, or than the port can carry.
    #[error("local length error: the message does not fit")]
    LocalLength,
    /// The card found the request inconsistent with the queue pair.
    #[error("local queue pair operation error")]
    LocalOperation,
    /// A local key is wrong, of another domain, lacks a right or does not cover the bytes.
    #[error("local protection error: the local key does not allow this access")]
    LocalProtection,
    /// The queue pair had failed or been closed before this request was done.
    #[error("flushed: the queue failed or was closed first")]
    Flushed,
    /// A memory window could not be bound.
    #[error("memory window bind error")]
    Bind,
    /// The peer answered with something unexpected.
    #[error("bad response from the peer")]
    BadResponse,
    /// The peer's write with immediate data broke the rights of local memory.
    #[error("local access error: the peer's write was not allowed")]
    LocalAccess,
    /// The peer refused the request: a right its queue pair lacks, a message too long for its
    /// receive, or an MTU that differs from ours.
    #[error("remote invalid request: the peer's queue pair cannot serve it")]
    RemoteInvalidRequest,
    /// The remote key is wrong, of another domain, lacks a right or does not cover the bytes.
    #[error("remote access error: the remote key does not allow this access")]
    RemoteAccess,
    /// The peer could not complete the request, for instance because of a bad receive.
    #[error("remote operation error")]
    RemoteOperation,
    /// The peer did not answer within the retries.
    #[error("retries exceeded: the peer does not answer")]
    RetriesExceeded,
    /// The peer had no receive posted within the retries.
    #[error("RNR retries exceeded: the peer has no receive posted")]
    ReceiverNotReady,
    /// The sender gave up on the message.
    #[error("the peer aborted the operation")]
    RemoteAborted,
    /// The card was shut down or failed first.
    #[error("the card stopped")]
    CardStopped,
    /// The set's completion queue overran. The request may have been carried out.
    #[error("the completion queue overran")]
    CqOverrun,
    /// The card could not write to the set's completion queue. The request may have been carried out.
    #[error("the card could not write to the completion queue")]
    CqAccess,
    /// The card gave up on the shared receive queue.
    #[error("the card reported a fatal error on the shared receive queue")]
    SrqFault,
    /// A syndrome that has no name.
    #[error("completion with unknown syndrome {0:#04x}")]
    Unknown(u8),
}

impl Failure {
    pub(crate) const LOCAL_LENGTH: u8 = 0x01;

    pub(crate) fn from_syndrome(syndrome: u8) -> Self {
        const NAMED: &[(u8, Failure)] = &[
            (Failure::LOCAL_LENGTH, Failure::LocalLength),
            (0x02, Failure::LocalOperation),
            (0x04, Failure::LocalProtection),
            (0x05, Failure::Flushed),
            (0x06, Failure::Bind),
            (0x10, Failure::BadResponse),
            (0x11, Failure::LocalAccess),
            (0x12, Failure::RemoteInvalidRequest),
            (0x13, Failure::RemoteAccess),
            (0x14, Failure::RemoteOperation),
            (0x15, Failure::RetriesExceeded),
            (0x16, Failure::ReceiverNotReady),
            (0x22, Failure::RemoteAborted),
        ];
        let named = NAMED.iter().find(|(code, _)| *code == syndrome);
        named.map_or(Self::Unknown(syndrome), |&(_, failure)| failure)
    }
}
