//! A port's hold on one address: making sure that no other host has it, defending it (RFC 5227,
//! RFC 4862), and knowing where its gateway is.

use core::net::IpAddr;
use core::time::Duration;

use bareverbs_hal::Instant;

use super::{IpAddress, LinkAddress, Message, neighbours};

const PROBES: u8 = 3;
/// The RFCs wait seconds, which every start would pay for. A later answer is still reported.
const PROBE_INTERVAL: Duration = Duration::from_millis(100);
/// So that two hosts which both insist do not flood the link.
const DEFENCE_INTERVAL: Duration = Duration::from_secs(10);
/// A gateway that misses this many questions is no longer believed to be where it was.
const GATEWAY_MISSES: u8 = 3;
/// The wait for a silent gateway doubles this often.
const GATEWAY_DOUBLINGS: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AddressState {
    /// The link is being asked whether another host has it.
    Tentative,
    Assigned,
    /// Another host had it first.
    Duplicate,
}

pub(super) struct Claim {
    pub(super) state: AddressState,
    /// Its place in the card's tables, which it keeps while other addresses come and go.
    pub(super) place: u8,
    /// The port gave it to itself. It is as unique as the MAC address, so nobody is asked.
    pub(super) is_automatic: bool,
    pub(super) has_unreported_conflict: bool,
    pub(super) gateway: Option<LinkAddress>,
    probes: u8,
    /// When to send the next probe or announcement.
    due: Instant,
    next_defence: Instant,
    gateway_misses: u8,
    gateway_due: Instant,
}

impl Claim {
    pub(super) fn new(place: u8, is_automatic: bool) -> Self {
        Self {
            state: AddressState::Tentative,
            place,
            is_automatic,
            has_unreported_conflict: false,
            gateway: None,
            probes: if is_automatic { PROBES } else { 0 },
            due: Instant::ZERO,
            next_defence: Instant::ZERO,
            gateway_misses: 0,
            gateway_due: Instant::NEVER,
        }
    }

    /// Starts over, as on a new link.
    pub(super) fn renew(&mut self) {
        *self = Self {
            has_unreported_conflict: self.has_unreported_conflict,
            ..Self::new(self.place, self.is_automatic)
        };
    }

    /// Has the gateway asked for anew.
    pub(super) fn forget_gateway(&mut self) {
        (self.gateway, self.gateway_misses) = (None, 0);
        if self.state == AddressState::Assigned {
            self.gateway_due = Instant::ZERO;
        }
    }

    pub(super) fn learn_gateway(&mut self, now: Instant, hardware: LinkAddress) {
        if self.state == AddressState::Assigned {
            (self.gateway, self.gateway_misses) = (Some(hardware), 0);
            self.gateway_due = now + neighbours::LIFETIME;
        }
    }

    /// Another host uses the address, or if `is_probe` would like to.
    pub(super) fn on_conflict(&mut self, now: Instant, address: IpAddr, is_probe: bool) {
        match self.state {
            AddressState::Tentative => {
                (self.state, self.due) = (AddressState::Duplicate, Instant::NEVER)
            }
            AddressState::Assigned if !is_probe && self.next_defence <= now => {
                (self.due, self.next_defence) = (now, now + DEFENCE_INTERVAL)
            }
            _ => return,
        }
        log!(warn, "another host has the address {}", address);
        self.has_unreported_conflict = true;
    }

    pub(super) fn deadline(&self) -> Instant {
        self.due.min(self.gateway_due)
    }

    /// Does what is due at the [deadline](Self::deadline).
    pub(super) fn advance(&mut self, now: Instant, own: &IpAddress) -> Option<Message> {
        let source = own.address;
        if now < self.due {
            self.gateway_due = Instant::NEVER;
            let target = own.gateway?;
            if self.gateway_misses >= GATEWAY_MISSES {
                log!(debug, "the gateway {} does not answer", target);
                self.gateway = None;
            }
            self.gateway_due = now + neighbours::RETRY_INTERVAL * (1 << self.gateway_misses);
            self.gateway_misses = GATEWAY_DOUBLINGS.min(self.gateway_misses + 1);
            return Some(Message::Ask { source, target });
        }
        if self.probes < PROBES && own.needs_probes() {
            (self.probes, self.due) = (self.probes + 1, now + PROBE_INTERVAL);
            return Some(Message::Probe(source));
        }
        log!(info, "port {} announces the address {}", own.port, source);
        (self.state, self.due) = (AddressState::Assigned, Instant::NEVER);
        self.gateway_due = own.gateway.map_or(Instant::NEVER, |_| now);
        Some(Message::Announce(source))
    }
}
