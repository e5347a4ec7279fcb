//! Replies that a sick card might give must end in an error or in a sound layout, never a panic.

use proptest::prelude::*;
use zerocopy::IntoBytes;

use super::*;
use crate::icm::{IcmLayout, REGIONS, TableId};
use crate::testing::seeded;
use crate::{Model, Profile};

/// QUERY_DEV_CAP of a ConnectX-3 Pro, from published figures at the offsets that Linux reads.
fn connectx3_pro() -> Reply {
    let mut reply = [0; 256];
    let fields: [(usize, &[u8]); 14] = [
        (
            0x10,
            &[14, 14, 6, 24, 0x60, 24, 0, 0, 8, 22, 7, 24, 0, 24, 3, 9],
        ),
        (0x20, &[0x60, 0, 8, 0, 0, 0, 0x04, 0x00, 0, 7, 0, 7]),
        (0x35, &[15, 0, 2, 30]),
        (0x40, &0xeeff_1f9d_f677_fbef_u64.to_be_bytes()),
        (0x48, &[0x20, 2, 0, 9, 0x80, 9, 3, 0x10]),
        (0x51, &[62, 0x03, 0xf0, 0, 32, 0x02, 0x00]),
        (0x64, &[0x40, 17, 0x40, 16]),
        (
            0x80,
            &[0, 32, 1, 0, 0, 1, 0, 64, 0, 128, 0, 128, 0, 128, 0, 64],
        ),
        (0x90, &[0, 8, 0, 64]),
        (0x94, &0x3d5b_8ec2_u32.to_be_bytes()),
        (0x98, &0x8000_u32.to_be_bytes()),
        (0x9c, &0x5e5f_fff7_u32.to_be_bytes()),
        (0xa0, &(1u64 << 52).to_be_bytes()),
        (0xb3, &[1]),
    ];
    for (offset, bytes) in fields {
        reply[offset..][..bytes.len()].copy_from_slice(bytes);
    }
    reply
}

fn read(reply: &Reply) -> Result<(Capabilities, Limits), Error> {
    let mut card = Capabilities::unknown(Model::ConnectX3Pro, 0x1007);
    let limits = parse_capabilities(reply, &mut card)?;
    Ok((card, limits))
}

#[test]
fn a_real_cards_figures_are_read_back() {
    let (card, limits) = read(&connectx3_pro()).unwrap();
    assert_eq!(limits.tables, CardTables::LARGEST_KNOWN);
    assert_eq!((limits.first_eq, limits.system_eqs), (8, 1024));
    assert_eq!(
        (limits.protection_domains, limits.xrc_domains),
        ((4, 1 << 17), (4, 1 << 16))
    );
    assert_eq!(
        (card.max_queue_entries, card.max_cq_entries),
        (1 << 14, 1 << 22)
    );
    assert_eq!(
        (card.max_send_segments, card.max_receive_entry_bytes),
        (62, 512)
    );
    assert_eq!(
        (card.doorbell_area_bytes, card.reserved_local_key),
        (4 << 20, 0x8000)
    );
    let lacking = Feature::ALL.iter().filter(|&&feature| !card.has(feature));
    assert_eq!(lacking.count(), 0);
    assert_eq!(limits.static_rates, 0);
}

#[test]
fn a_reply_that_never_arrived_is_told_from_a_wrong_one() {
    assert_eq!(Firmware::parse(&[0; 256]).err(), Some(Error::NoDma));
    assert!(matches!(
        Firmware::parse(&[1; 256]),
        Err(Error::BadReply { .. })
    ));
}

/// The offsets are those at which Linux writes.
#[test]
fn init_hca_asks_for_what_the_card_has_and_gives_each_tables_place_and_size() {
    use TableId::*;
    let (card, limits) = read(&connectx3_pro()).unwrap();
    let layout = IcmLayout::new(&Profile::for_connections(1000), &limits.tables).unwrap();
    let input = InitHca::new(&card, &limits, &layout);
    let bytes = input.as_bytes();
    let log = |table| layout.log_entries(table);
    for (offset, table, low_byte) in [
        (0x30, Qp, log(Qp)),
        (0x48, Srq, log(Srq)),
        (0x50, Cq, log(Cq)),
        (0x60, AlternatePath, 0),
        (0x70, Auxiliary, 0),
        (0x80, Eq, 0x1f),
        (0x90, ReadResponses, log(ReadResponses) - log(Qp)),
        (0xc0, Multicast, 0),
        (0xf0, Mpt, 0),
        (0x100, Mtt, 0),
    ] {
        let field = layout.address(table) + u64::from(low_byte);
        assert_eq!(bytes[offset..][..8], field.to_be_bytes(), "{offset:#x}");
    }
    assert_eq!(bytes[0x8a..0x8c], 1024u16.to_be_bytes());
    assert_eq!(
        [bytes[0xdb], bytes[0xfb], bytes[0x12a]],
        [log(Multicast), log(Mpt), 10]
    );

    // The cache line, the flags, cable events, steering by address, and windows.
    let switches = |bytes: &[u8]| [0x0e, 0x17, 0x18, 0xd8, 0xf8].map(|offset| bytes[offset]);
    assert_eq!(switches(bytes), [0x50, 0x19, 0x80, 0x08, 0x80]);
    let mut plain = Capabilities::unknown(Model::ConnectX2, 0x673c);
    plain.doorbell_area_bytes = card.doorbell_area_bytes;
    assert_eq!(
        switches(InitHca::new(&plain, &limits, &layout).as_bytes()),
        [0x50, 0x01, 0, 0, 0]
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn damaged_capabilities_give_an_error_or_aligned_tables_that_do_not_overlap(
        damage in prop::collection::vec((0x10..0xa8usize, any::<u8>()), 0..6),
        connections in 0..80_000u32,
    ) {
        let mut reply = connectx3_pro();
        damage.into_iter().for_each(|(offset, byte)| reply[offset] = byte);
        let Ok((card, limits)) = read(&reply) else { return Ok(()) };
        let profile = Profile::for_connections(connections);
        let Ok(layout) = IcmLayout::new(&profile, &limits.tables) else { return Ok(()) };
        prop_assert_eq!(InitHca::new(&card, &limits, &layout).as_bytes()[0], 2);

        use TableId::*;
        let tables = [Qp, ReadResponses, AlternatePath, Auxiliary, Srq, Cq, Eq, Mpt, Mtt, Multicast];
        let mut spans = tables.map(|table| {
            let entry = u64::from(limits.tables.entry_bytes[table as usize]).max(1);
            (layout.address(table), entry << layout.log_entries(table))
        });
        spans.sort_unstable();
        let (last_cmpt, len) = layout.region(REGIONS - 1);
        let mut end = last_cmpt + len as u64;
        for (address, len) in spans {
            prop_assert!(address >= end && address % len.next_power_of_two() == 0);
            end = address + len;
        }
        prop_assert!(end <= layout.span());
    }

    #[test]
    fn any_other_reply_gives_an_error_or_values_within_bounds(mut reply: Reply) {
        reply[0x0a..0x0c].copy_from_slice(&COMMAND_INTERFACE.to_be_bytes());
        if let Ok(firmware) = Firmware::parse(&reply) {
            prop_assert!(firmware.area_bytes > 0 && firmware.area_bytes % PAGE == 0);
        }
        let (mut card, limits) = read(&connectx3_pro()).unwrap();
        prop_assert!(parse_first_eq(&reply, &limits).unwrap_or(0) < 1024);
        card.board_id = parse_board_id(&reply);
        prop_assert!(card.board_id().chars().all(|letter| letter.is_ascii_graphic()));
    }
}
