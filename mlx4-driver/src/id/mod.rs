//! Numbers, keys and addresses, each with a type of its own.

mod address;
mod link;
mod number;

pub use address::{Gid, Guid, MacAddress};
pub use link::{LinkLayer, RoceVersion};
pub use number::{
    CqNumber, Lid, LocalKey, Mtu, PKey, PortNumber, Psn, QKey, Qpn, RemoteKey, SrqNumber,
};

/// Text that does not spell the kind of value asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[error("expected {expected}")]
pub struct ParseIdError {
    expected: &'static str,
}

/// The value of a run of digits. Unlike `from_str_radix`, this takes no sign.
fn parse_digits(text: &str, radix: u32) -> Option<u64> {
    let value = text.chars().try_fold(0u64, |value, digit| {
        let digit = digit.to_digit(radix)?;
        value.checked_mul(radix.into())?.checked_add(digit.into())
    });
    value.filter(|_| !text.is_empty())
}

fn strip_hex_prefix(text: &str) -> Option<&str> {
    text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"))
}
