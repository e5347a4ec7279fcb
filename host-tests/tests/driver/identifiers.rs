//! Identifiers as people and tools write them.

use bareverbs_mlx4::{Gid, Guid, Lid, MacAddress, Mtu, PKey, PortNumber, Qpn};
use proptest::prelude::*;

const GUID: Guid = Guid::new(0x0002_c903_001b_9f11);

#[test]
fn guids_and_gids_are_read_as_the_usual_tools_print_them() {
    for text in [
        "0x0002c903001b9f11",
        "0002:c903:001b:9f11",
        "0002C903001B9F11",
        "00:02:c9:03:00:1b:9f:11",
    ] {
        assert_eq!(text.parse(), Ok(GUID), "{text}");
    }
    assert_eq!(GUID.to_string(), "0x0002c903001b9f11");
    let gid = Gid::from_parts(Gid::DEFAULT_PREFIX, GUID);
    for text in [
        "fe80::2:c903:1b:9f11",
        "fe80:0000:0000:0000:0002:c903:001b:9f11",
        "0xfe800000000000000002c903001b9f11",
    ] {
        assert_eq!(text.parse(), Ok(gid), "{text}");
    }
    assert_eq!(gid.to_string(), "fe80::2:c903:1b:9f11");
}

#[test]
fn numbers_that_do_not_fit_are_refused_with_what_was_expected() {
    assert_eq!(
        ("0x1f".parse(), "31".parse()),
        (Ok(Lid::new(31)), Ok(Lid::new(31)))
    );
    for text in [
        "",
        "0x",
        "+1",
        "-1",
        " 1",
        "65536",
        "1f",
        "99999999999999999999999",
    ] {
        assert!(text.parse::<Lid>().is_err(), "{text}");
    }
    assert_eq!(
        "0x1000000".parse::<Qpn>().unwrap_err().to_string(),
        "expected a queue pair number: a 24-bit number, in decimal or after 0x"
    );
    assert!("3".parse::<PortNumber>().is_err() && "257".parse::<PortNumber>().is_err());
    assert_eq!(
        ("1024".parse(), "1500".parse::<Mtu>().ok()),
        (Ok(Mtu::Bytes1024), None)
    );
    for text in [
        "00:02:c9:1b:9f",
        "00:02:c9:1b:9f:11:00",
        "00:02:c9:1b:9f:111",
        "00:02:c9::9f:11",
    ] {
        assert!(text.parse::<MacAddress>().is_err(), "{text}");
    }
}

#[test]
fn two_limited_members_of_a_partition_do_not_match() {
    let (full, limited) = (PKey::new(0x8005), PKey::new(0x0005));
    assert!(full.matches(full) && full.matches(limited) && limited.matches(full));
    assert!(!limited.matches(limited) && !full.matches(PKey::DEFAULT));
    assert!(!PKey::new(0x8000).matches(PKey::new(0x8000)));
}

#[test]
fn a_mac_address_gives_the_link_local_gid_that_linux_derives() {
    let mac: MacAddress = "00:02:c9:1b:9f:11".parse().unwrap();
    let gid = Gid::from_parts(Gid::DEFAULT_PREFIX, mac.to_guid());
    assert_eq!(gid.to_string(), "fe80::202:c9ff:fe1b:9f11");
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn what_is_shown_can_be_read_back(octets: [u8; 16], mac: [u8; 6], number: u32) {
        let (gid, mac, qpn) = (Gid::new(octets), MacAddress::new(mac), Qpn::new(number));
        prop_assert_eq!(gid.to_string().parse(), Ok(gid));
        prop_assert_eq!(gid.guid().to_string().parse(), Ok(gid.guid()));
        prop_assert_eq!(mac.to_string().parse(), Ok(mac));
        prop_assert_eq!(qpn.to_string().parse(), Ok(qpn));
    }

    #[test]
    fn text_with_a_foreign_character_is_never_an_identifier(head in "(0x)?[0-9a-f:]{0,16}", tail in "[0-9a-f:]{0,16}") {
        let text = format!("{head}é{tail}");
        prop_assert!(text.parse::<Gid>().is_err() && text.parse::<Guid>().is_err());
        prop_assert!(text.parse::<MacAddress>().is_err() && text.parse::<Qpn>().is_err());
    }
}
