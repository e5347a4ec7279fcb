//! The `--link` option.

use anyhow::Result;
use bareverbs::driver::LinkLayer;
use bareverbs::{Config, PortNumber, Profile, RoceVersion};
use bareverbs_sim::CardType;

use crate::mistake::require;

/// What a port speaks.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Link {
    /// InfiniBand
    Ib,
    /// Ethernet, with RoCE v1
    Roce1,
    /// Ethernet, with RoCE v2 (ConnectX-3 Pro only)
    Roce2,
}

impl Link {
    /// What `BAREVERBS_LINK` names. Joining a fabric refuses a value that is no link.
    #[cfg(target_os = "linux")]
    pub(crate) fn inherited() -> Option<Self> {
        clap::ValueEnum::from_str(std::env::var("BAREVERBS_LINK").ok()?.trim(), false).ok()
    }

    /// None for InfiniBand.
    pub(crate) fn roce(self) -> Option<RoceVersion> {
        match self {
            Self::Ib => None,
            Self::Roce1 => Some(RoceVersion::V1),
            Self::Roce2 => Some(RoceVersion::V2),
        }
    }

    /// `config` with `profile`, and with `port` speaking this.
    pub(crate) fn configure(self, config: Config, profile: Profile, port: PortNumber) -> Config {
        let speaking = |layer| config.profile(profile.link_layer(port, layer));
        match self.roce() {
            None => speaking(LinkLayer::InfiniBand),
            Some(version) => speaking(LinkLayer::Ethernet).roce(version),
        }
    }

    /// The type of card to simulate: `wanted`, or else a ConnectX-3 that speaks this.
    pub(crate) fn simulated_card(self, wanted: Option<CardType>) -> Result<CardType> {
        if self != Self::Roce2 {
            return Ok(wanted.unwrap_or(CardType::ConnectX3));
        }
        let card = wanted.unwrap_or(CardType::ConnectX3Pro);
        require!(
            card == CardType::ConnectX3Pro,
            "{} has no RoCE v2; use --card cx3pro or --link roce1",
            card.name()
        );
        Ok(card)
    }

    /// How a simulated card's ports are wired.
    pub(crate) fn simulated_layer(self) -> bareverbs_sim::LinkLayer {
        match self {
            Self::Ib => bareverbs_sim::LinkLayer::InfiniBand,
            Self::Roce1 | Self::Roce2 => bareverbs_sim::LinkLayer::Ethernet,
        }
    }
}
