//! Values as people write them, for use as clap's `value_parser`.

use std::net::IpAddr;
use std::time::Duration;

use bareverbs::driver::Guid;
use bareverbs::{Address, Gid, PKey};
use bareverbs_apps::copy::Mode;

/// Splits "1.5 GiB" into its number and its unit.
fn number_and_unit(text: &str) -> (String, &str) {
    let text = text.trim();
    let end = text.find(char::is_alphabetic).unwrap_or(text.len());
    (text[..end].trim().replace('_', ""), &text[end..])
}

/// Multiplies a decimal number exactly. Fails unless the product is whole and fits.
fn scale(number: &str, factor: u64) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = format!("{whole}{fraction}");
    if !digits.bytes().all(|digit| digit.is_ascii_digit()) {
        return None;
    }
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    let product = digits.parse::<u128>().ok()?.checked_mul(factor.into())?;
    (product % divisor == 0).then(|| (product / divisor).try_into().ok())?
}

/// A number of bytes. As for `dd`, `K` and `KiB` are 1024 and `kB` is 1000.
pub(crate) fn size(text: &str) -> Result<u64, String> {
    let bytes = if let Some(hex) = text.trim().strip_prefix("0x") {
        u64::from_str_radix(hex, 16).ok()
    } else {
        let (number, unit) = number_and_unit(text);
        size_unit(&unit.to_ascii_lowercase()).and_then(|factor| scale(&number, factor))
    };
    bytes.ok_or_else(|| "expected a whole number of bytes, such as 4096, 64K, 1.5MiB or 2GB".into())
}

fn size_unit(unit: &str) -> Option<u64> {
    if matches!(unit, "" | "b") {
        return Some(1);
    }
    let (prefix, rest) = unit.split_at_checked(1)?;
    let power = "kmgt".find(prefix)? as u32 + 1;
    match rest {
        "" | "i" | "ib" => Some(1024u64.pow(power)),
        "b" => Some(1000u64.pow(power)),
        _ => None,
    }
}

/// A length of time; a bare number is seconds.
pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    let (number, unit) = number_and_unit(text);
    let unit = match unit {
        "us" => Some(Duration::from_micros(1)),
        "ms" => Some(Duration::from_millis(1)),
        "" | "s" => Some(Duration::from_secs(1)),
        "m" | "min" => Some(Duration::from_secs(60)),
        "h" => Some(Duration::from_secs(3600)),
        _ => None,
    };
    unit.and_then(|unit| scale(&number, unit.as_nanos() as u64))
        .map(Duration::from_nanos)
        .ok_or_else(|| "expected a time such as 30, 1.5s, 200ms or 2m".into())
}

/// A service's port number.
pub(crate) fn port(text: &str) -> Result<u16, String> {
    let port = text.trim().parse().ok().filter(|&port| port != 0);
    port.ok_or_else(|| "expected a port number from 1 to 65535".into())
}

/// A P_Key. It is hexadecimal even without `0x`, as in the name of Linux's `ib0.8001`.
pub(crate) fn pkey(text: &str) -> Result<PKey, String> {
    let text = text.trim().to_ascii_lowercase();
    let key = u16::from_str_radix(text.strip_prefix("0x").unwrap_or(&text), 16).ok();
    key.map(PKey::new)
        .filter(|key| key.partition() != 0)
        .ok_or_else(|| {
            "expected a P_Key in hexadecimal, such as 0x8001, other than 0 and 0x8000".into()
        })
}

/// Permissions in octal, as `chmod` takes them.
pub(crate) fn mode(text: &str) -> Result<Mode, String> {
    let bits = u32::from_str_radix(text.trim(), 8).ok();
    bits.map(Mode::new)
        .filter(|mode| Some(mode.bits()) == bits)
        .ok_or_else(|| "expected an octal mode up to 777, such as 644".into())
}

/// A number from 0 to 1.
pub(crate) fn fraction(text: &str) -> Result<f64, String> {
    let value = text
        .parse()
        .ok()
        .filter(|value| (0.0..=1.0).contains(value));
    value.ok_or_else(|| format!("{text:?} is not a fraction from 0 to 1"))
}

/// Bytes in hexadecimal, after an optional `0x`, with any spaces or colons between them.
pub(crate) fn hex(text: &str) -> Result<Box<[u8]>, String> {
    let text = text.trim();
    let text = text
        .strip_prefix("0x")
        .or(text.strip_prefix("0X"))
        .unwrap_or(text);
    let mut bytes = Vec::new();
    for group in text.split(|it: char| it == ':' || it.is_whitespace()) {
        let digit = |it: char| {
            it.to_digit(16)
                .ok_or(format!("{it:?} is not a hexadecimal digit"))
        };
        let digits = group.chars().map(digit).collect::<Result<Vec<_>, _>>()?;
        let (pairs, []) = digits.as_chunks() else {
            return Err(format!(
                "{group:?} has an odd number of digits; a byte takes two"
            ));
        };
        bytes.extend(pairs.iter().map(|[high, low]| (high << 4 | low) as u8));
    }
    Ok(bytes.into())
}

/// A peer: any [`Address`], or a bare IP address, GID or port GUID, which then gets `port`.
pub(crate) fn peer(text: &str, port: u16) -> Result<Address, String> {
    let text = text.trim();
    match (
        text.parse::<IpAddr>(),
        text.parse::<Gid>(),
        text.parse::<Guid>(),
    ) {
        (Ok(_), Ok(gid), _) if gid.prefix() == Gid::DEFAULT_PREFIX => Ok(Address::gid(gid, port)),
        (Ok(ip), ..) => Ok(Address::ip((ip.to_canonical(), port).into())),
        (_, Ok(gid), _) => Ok(Address::gid(gid, port)),
        (.., Ok(guid)) => Ok(Address::gid(
            Gid::from_parts(Gid::DEFAULT_PREFIX, guid),
            port,
        )),
        _ if !text.contains(':') => Err(format!(
            "{text:?} is no IP address, GID or port GUID, and names are not looked up"
        )),
        _ => text
            .parse()
            .map_err(|error| format!("{text:?} is no IP address, GID or port GUID: {error}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for (text, bytes) in [
            ("0", 0),
            ("10_000", 10_000),
            ("0x1000", 4096),
            ("100B", 100),
            ("64k", 65_536),
            ("64 KiB", 65_536),
            ("64kB", 64_000),
            ("1.5M", 1_572_864),
            ("2GB", 2_000_000_000),
            ("1Ti", 1 << 40),
        ] {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn sizes_that_are_not_whole_bytes_are_refused() {
        for text in [
            "",
            "K",
            "-1",
            "+1",
            "1.5",
            "1.2.3",
            "4 pages",
            "1é",
            "99999999999T",
        ] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn peers_are_read_as_the_tools_print_them() {
        for (text, full) in [
            ("10.0.0.2", "10.0.0.2:7174"),
            ("10.0.0.2:99", "10.0.0.2:99"),
            ("::ffff:10.0.0.2", "10.0.0.2:7174"),
            ("fd00::2", "[fd00::2]:7174"),
            ("fe80::2:c903:1b:9f11", "[fe80::2:c903:1b:9f11]:7174"),
            (
                "fe80:0000:0000:0000:0002:c903:001b:9f11",
                "[fe80::2:c903:1b:9f11]:7174",
            ),
            ("0x0002c903001b9f11", "[fe80::2:c903:1b:9f11]:7174"),
            ("0002:c903:001b:9f11", "[fe80::2:c903:1b:9f11]:7174"),
        ] {
            assert_eq!(peer(text, 7174), Ok(full.parse().unwrap()), "{text}");
        }
        for text in ["", "10.0.0", "12", "server"] {
            assert!(peer(text, 7174).is_err(), "{text}");
        }
    }

    #[test]
    fn times_default_to_seconds() {
        assert_eq!(duration("1.5"), Ok(Duration::from_millis(1500)));
        assert_eq!(duration("200ms"), Ok(Duration::from_millis(200)));
        assert_eq!(duration("2m"), Ok(Duration::from_secs(120)));
        assert!(duration("soon").is_err());
    }

    #[test]
    fn hexadecimal_is_read_as_tools_print_it() {
        for text in ["00aB10", "0x00ab10", "00:ab:10", " 00 ab\n10 "] {
            assert_eq!(*hex(text).unwrap(), [0, 0xab, 0x10], "{text:?}");
        }
        assert!(hex("").unwrap().is_empty());
        assert!(hex("0:ab").unwrap_err().contains("odd number"));
        assert!(hex("0g").unwrap_err().contains("'g'"));
    }
}
