//! Which fabric to join, and with what card.

use std::env;
use std::io::{self, ErrorKind};
use std::path::PathBuf;

use crate::{CardType, LinkLayer};

/// The choices of [`Member::join`](super::Member::join). The default is a ConnectX-3 on the user's
/// own InfiniBand fabric.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MemberOptions {
    /// The folder that names the fabric, which is made if need be.
    pub fabric: Option<PathBuf>,
    /// The type of the card.
    pub card: CardType,
    /// What its port speaks.
    pub link: LinkLayer,
    /// The fraction of frames that are lost between it and other members, in each direction.
    pub loss: f64,
    /// A capture to which its frames are added. Members may share one.
    pub pcap: Option<PathBuf>,
    /// Its listeners take requests that name an address of the host's, as librdmacm's do and a
    /// node's do not.
    #[doc(hidden)]
    pub has_host_addresses: bool,
}

impl Default for MemberOptions {
    fn default() -> Self {
        Self {
            fabric: None,
            card: CardType::ConnectX3,
            link: LinkLayer::InfiniBand,
            loss: 0.0,
            pcap: None,
            has_host_addresses: false,
        }
    }
}

/// The value of a variable that is set and not empty.
fn variable<T>(
    name: &str,
    expected: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> io::Result<Option<T>> {
    let Some(value) = env::var_os(name).filter(|value| !value.is_empty()) else {
        return Ok(None);
    };
    let parsed = value.to_str().map(str::trim).and_then(parse);
    parsed.map(Some).ok_or_else(|| {
        let message = format!("{name} is {value:?}, but must be {expected}");
        io::Error::new(ErrorKind::InvalidInput, message)
    })
}

impl MemberOptions {
    /// The options that `bareverbs run` passes on: `BAREVERBS_FABRIC`, `BAREVERBS_CARD`,
    /// `BAREVERBS_LINK`, `BAREVERBS_LOSS` and `BAREVERBS_PCAP`.
    pub fn from_env() -> io::Result<Self> {
        let path = |name| {
            env::var_os(name)
                .filter(|it| !it.is_empty())
                .map(Into::into)
        };
        let link = variable("BAREVERBS_LINK", "ib, roce1 or roce2", |text| match text {
            "ib" => Some((LinkLayer::InfiniBand, CardType::ConnectX3)),
            "roce1" => Some((LinkLayer::Ethernet, CardType::ConnectX3)),
            "roce2" => Some((LinkLayer::Ethernet, CardType::ConnectX3Pro)),
            _ => None,
        })?;
        let (link, usual_card) = link.unwrap_or((LinkLayer::InfiniBand, CardType::ConnectX3));
        let card = variable("BAREVERBS_CARD", "a card such as cx3", |it| it.parse().ok())?;
        let loss = variable("BAREVERBS_LOSS", "a fraction from 0 to 1", |text| {
            text.parse().ok().filter(|loss| (0.0..=1.0).contains(loss))
        })?;
        Ok(Self {
            fabric: path("BAREVERBS_FABRIC"),
            card: card.unwrap_or(usual_card),
            link,
            loss: loss.unwrap_or(0.0),
            pcap: path("BAREVERBS_PCAP"),
            ..Self::default()
        })
    }
}
