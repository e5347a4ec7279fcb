//! Logging in: who we are, CHAP if the target asks, and then the session's terms.

use core::fmt;

use bareverbs::driver::Guid;
use base64ct::{Base64, Encoding};
use md5::{Digest, Md5};

use super::text::{LONGEST_TEXT, Writer, pairs};
use super::wire::flag;
use crate::info::Hex;
use crate::session::Nexus;
use crate::url::hex_byte;
use crate::{Chap, Error, Protocol};

/// The longest data segment that a target may send outside a login: the least that can be agreed.
pub(super) const LONGEST_SEGMENT: usize = 512;
const LONGEST_CHALLENGE: usize = 1024;
/// CHAP takes three, and the terms one or two.
const MOST_ROUNDS: u8 = 16;

/// The keys that are offered. An answer must be the same where the last field says so; any
/// answer will do for the others.
type Terms = &'static [(&'static str, &'static str, bool)];

const COMMON_TERMS: Terms = &[
    ("HeaderDigest", "None", true),
    ("DataDigest", "None", true),
    ("ErrorRecoveryLevel", "0", false),
    ("DefaultTime2Wait", "0", false),
    ("DefaultTime2Retain", "0", false),
    ("IFMarker", "No", false),
    ("OFMarker", "No", false),
];

const DISCOVERY_TERMS: Terms = &[("MaxRecvDataSegmentLength", "8192", false)];

/// All data then moves by RDMA, from the start of the buffer.
const NORMAL_TERMS: Terms = &[
    ("RDMAExtensions", "Yes", true),
    ("InitialR2T", "Yes", true),
    ("ImmediateData", "No", true),
    ("InitiatorRecvDataSegmentLength", "512", false),
    ("TargetRecvDataSegmentLength", "8192", false),
    ("MaxBurstLength", "1048576", false),
    ("FirstBurstLength", "65536", false),
    ("MaxOutstandingR2T", "1", false),
    ("MaxConnections", "1", false),
    ("DataPDUInOrder", "Yes", false),
    ("DataSequenceInOrder", "Yes", false),
];

/// What a target states, and wants no answer to.
const DECLARATIONS: [&str; 5] = [
    "TargetAlias",
    "TargetAddress",
    "TargetPortalGroupTag",
    "MaxRecvDataSegmentLength",
    "MaxOutstandingUnexpectedPDUs",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Security = 0,
    Operational = 1,
    FullFeature = 3,
}

/// A login. Each round reads the target's text and writes the next request's.
pub(super) struct Login {
    phase: Phase,
    rounds: u8,
    /// The target has more to say, and gets an empty request.
    is_listening: bool,
}

impl Login {
    pub(super) fn new() -> Self {
        Self {
            phase: Phase::Security,
            rounds: 0,
            is_listening: false,
        }
    }

    pub(super) fn is_done(&self) -> bool {
        self.phase == Phase::FullFeature
    }

    fn next_phase(&self) -> Phase {
        match self.phase {
            Phase::Security => Phase::Operational,
            _ => Phase::FullFeature,
        }
    }

    /// Of the next request, which is ready to move on whenever the target is.
    pub(super) fn flags(&self) -> u8 {
        let transit = flag::FINAL | self.next_phase() as u8;
        (self.phase as u8) << 2 | if self.is_listening { 0 } else { transit }
    }

    /// Writes the first request's text.
    pub(super) fn introduce(nexus: &Nexus, card: Guid, out: &mut Writer<'_>) -> Result<(), Error> {
        let host = nexus.options.name_of_host(Protocol::Iser, card);
        out.pair("InitiatorName", host.as_bytes())?;
        match nexus.url.name() {
            Some(name) => out
                .pair("TargetName", name)
                .and(out.pair("SessionType", "Normal")),
            None => out.pair("SessionType", "Discovery"),
        }?;
        let chap = nexus.options.chap.as_ref();
        out.pair("AuthMethod", chap.map_or("None", |_| "CHAP,None"))
    }

    /// Takes a response with these `flags`. Says whether its text is whole, to be
    /// [answered](Self::answer).
    pub(super) fn count_round(&mut self, flags: u8) -> Result<bool, Error> {
        self.rounds += 1;
        if self.rounds > MOST_ROUNDS {
            return Err(Error::Protocol("login responses without end"));
        }
        self.is_listening = flags & flag::CONTINUE != 0;
        Ok(!self.is_listening)
    }

    /// Reads a whole response, and writes the next request's text.
    pub(super) fn answer(
        &mut self,
        nexus: &Nexus,
        flags: u8,
        text: &[u8],
        out: &mut Writer<'_>,
    ) -> Result<(), Error> {
        let own_terms = nexus.url.name().map_or(DISCOVERY_TERMS, |_| NORMAL_TERMS);
        let terms = || COMMON_TERMS.iter().chain(own_terms);
        let chap = nexus.options.chap.as_ref();
        let (mut identifier, mut challenge) = (None, None);
        for pair in pairs(text) {
            let (key, value) = pair?;
            let term = terms().find(|(known, ..)| known.as_bytes() == key);
            match (key, value, term) {
                (b"AuthMethod", b"None", _) | (b"CHAP_A", b"5", _) => {}
                // Where it needs no proof, LIO chooses CHAP and moves on in the same response.
                (b"AuthMethod", b"CHAP", _) if flags & flag::FINAL != 0 => {}
                (b"AuthMethod", b"CHAP", _) if chap.is_some() => out.pair("CHAP_A", "5")?,
                (b"AuthMethod", ..) => return Err(Error::Login(LoginStatus::AUTHENTICATION)),
                (b"CHAP_A", ..) => return Err(Error::Unsupported("CHAP without MD5")),
                (b"CHAP_I", ..) => identifier = Some(value),
                (b"CHAP_C", ..) => challenge = Some(value),
                (.., Some(&(key, ours, true))) if value != ours.as_bytes() => {
                    return Err(Error::Unsupported(match key {
                        "RDMAExtensions" => "a target that does not offer iSER on this portal",
                        _ => "a target that insists on digests or on unsolicited data",
                    }));
                }
                (.., Some(_)) => {}
                _ if DECLARATIONS.iter().any(|known| known.as_bytes() == key) => {}
                _ => out.pair(key, "NotUnderstood")?,
            }
        }
        match (chap, identifier, challenge) {
            (_, None, None) => {}
            (Some(chap), Some(identifier), Some(challenge)) => {
                respond(chap, identifier, challenge, out)?;
            }
            _ => return Err(Error::Protocol("a CHAP challenge out of turn")),
        }
        if flags & flag::FINAL != 0 {
            if flags & 3 != self.next_phase() as u8 {
                return Err(Error::Protocol("a login stage that was not asked for"));
            }
            self.phase = self.next_phase();
            if self.phase == Phase::Operational {
                terms().try_for_each(|(key, value, _)| out.pair(key, value))?;
            }
        }
        Ok(())
    }
}

/// Proves the secret, as RFC 1994 has it.
fn respond(
    chap: &Chap,
    identifier: &[u8],
    challenge: &[u8],
    out: &mut Writer<'_>,
) -> Result<(), Error> {
    const _: () = assert!(2 * LONGEST_CHALLENGE < LONGEST_TEXT);
    let mut room = [0; LONGEST_CHALLENGE];
    let (Some(identifier), Some(challenge @ [_, ..])) =
        (number(identifier), binary(challenge, &mut room))
    else {
        return Err(Error::Protocol("a malformed CHAP challenge"));
    };
    let hash = Md5::new()
        .chain_update([identifier])
        .chain_update(&chap.secret);
    let response = hash.chain_update(challenge).finalize();
    out.pair("CHAP_N", &chap.user)?;
    out.formatted("CHAP_R", format_args!("0x{}", Hex(&response)))
}

fn number(value: &[u8]) -> Option<u8> {
    let (digits, radix) = match value {
        [b'0', b'x' | b'X', digits @ ..] => (digits, 16),
        digits => (digits, 10),
    };
    u8::from_str_radix(str::from_utf8(digits).ok()?, radix).ok()
}

fn binary<'a>(value: &[u8], room: &'a mut [u8]) -> Option<&'a [u8]> {
    match value {
        [b'0', b'b' | b'B', digits @ ..] => Base64::decode(digits, room).ok(),
        [b'0', b'x' | b'X', digits @ ..] => {
            let bytes = room.get_mut(..digits.len().div_ceil(2))?;
            // From the end, since an odd number of digits lacks its first.
            for (byte, digits) in bytes.iter_mut().rev().zip(digits.rchunks(2)) {
                *byte = match *digits {
                    [high, low] => hex_byte(high, low),
                    _ => hex_byte(b'0', digits[0]),
                }?;
            }
            Some(bytes)
        }
        _ => None,
    }
}

/// Why an iSCSI target refused a login.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoginStatus(pub(super) u16);

impl LoginStatus {
    const AUTHENTICATION: Self = Self(0x0201);
    pub(super) const NOT_FOUND: Self = Self(0x0203);
    pub(super) const NO_SESSION: Self = Self(0x020a);

    /// The status class, times 256, plus the status detail.
    pub fn code(self) -> u16 {
        self.0
    }

    /// The RFC's name for it.
    pub fn name(self) -> Option<&'static str> {
        Some(match self.0 {
            0x0101 => "target moved temporarily",
            0x0102 => "target moved permanently",
            0x0200 => "initiator error",
            0x0201 => "authentication failure",
            0x0202 => "authorization failure",
            0x0203 => "not found",
            0x0204 => "target removed",
            0x0205 => "unsupported version",
            0x0206 => "too many connections",
            0x0207 => "missing parameter",
            0x0208 => "cannot include in session",
            0x0209 => "session type not supported",
            0x020a => "session does not exist",
            0x020b => "invalid during login",
            0x0300 => "target error",
            0x0301 => "service unavailable",
            0x0302 => "out of resources",
            _ => return None,
        })
    }
}

impl fmt::Display for LoginStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name().unwrap_or("an unknown status");
        write!(f, "{name} (iSCSI status {:#06x})", self.0)
    }
}

#[test]
fn a_challenge_is_read_in_hexadecimal_or_base64() {
    for (text, bytes) in [
        ("0x0aFf", Some(&[0x0a, 0xff][..])),
        ("0XaFf", Some(&[0x0a, 0xff])),
        ("0bCv8=", Some(&[0x0a, 0xff])),
        ("0x0aff00", None),
        ("0xag", None),
        ("aff", None),
    ] {
        assert_eq!(binary(text.as_bytes(), &mut [0; 2]), bytes, "{text}");
    }
}
