//! Where a function sits on the PCI bus.

use core::fmt;
use core::str::FromStr;

/// The address of a PCI function, written as `lspci -D` does: `0000:03:00.0`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Debug)]
pub struct PciAddress {
    domain: u32,
    bus: u8,
    device: u8,
    function: u8,
}

impl PciAddress {
    pub(crate) const DEVICES_PER_BUS: u8 = 32;
    pub(crate) const FUNCTIONS_PER_DEVICE: u8 = 8;

    /// Returns `None` for a device above 31 or a function above 7.
    pub const fn new(domain: u32, bus: u8, device: u8, function: u8) -> Option<Self> {
        if device < Self::DEVICES_PER_BUS && function < Self::FUNCTIONS_PER_DEVICE {
            Some(Self {
                domain,
                bus,
                device,
                function,
            })
        } else {
            None
        }
    }

    /// The domain, which firmware calls the segment.
    pub const fn domain(self) -> u32 {
        self.domain
    }

    /// The bus number.
    pub const fn bus(self) -> u8 {
        self.bus
    }

    /// The device number on that bus.
    pub const fn device(self) -> u8 {
        self.device
    }

    /// The function number in that device.
    pub const fn function(self) -> u8 {
        self.function
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            domain,
            bus,
            device,
            function,
        } = self;
        write!(f, "{domain:04x}:{bus:02x}:{device:02x}.{function}")
    }
}

/// Text that is not a [`PciAddress`].
#[derive(Clone, Copy, PartialEq, Eq, Debug, thiserror::Error)]
#[error("expected a PCI address as lspci prints it, such as 03:00.0 or 0000:03:00.0")]
#[non_exhaustive]
pub struct ParsePciAddressError;

impl FromStr for PciAddress {
    type Err = ParsePciAddressError;

    /// The domain and the function may be left out, and are then 0.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse(text.trim()).ok_or(ParsePciAddressError)
    }
}

fn parse(text: &str) -> Option<PciAddress> {
    fn hex<T: TryFrom<u32>>(digits: &str) -> Option<T> {
        let plain = digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        u32::from_str_radix(digits, 16)
            .ok()
            .filter(|_| plain)?
            .try_into()
            .ok()
    }
    let (rest, function) = text.split_once('.').unwrap_or((text, "0"));
    let (rest, device) = rest.rsplit_once(':')?;
    let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
    PciAddress::new(hex(domain)?, hex(bus)?, hex(device)?, hex(function)?)
}

#[cfg(test)]
mod tests {
    use std::string::ToString;

    use super::*;

    #[test]
    fn addresses_are_read_as_lspci_and_people_write_them() {
        for (text, full) in [
            ("0000:03:00.0", "0000:03:00.0"),
            ("3B:1f.7", "0000:3b:1f.7"),
            ("3:0", "0000:03:00.0"),
            ("10000:e1:00.0", "10000:e1:00.0"),
        ] {
            assert_eq!(text.parse::<PciAddress>().unwrap().to_string(), full);
        }
    }

    #[test]
    fn impossible_addresses_are_refused() {
        for text in [
            "",
            "3",
            "100:00.0",
            "03:20.0",
            "03:00.8",
            "+3:00.0",
            "0:0:0:0.0",
            "03:00.",
        ] {
            assert!(text.parse::<PciAddress>().is_err(), "{text}");
        }
    }
}
