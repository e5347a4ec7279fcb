extern crate std;

use std::string::String;
use std::vec::Vec;

use bareverbs_mlx4::{Opcode, Status};
use proptest::prelude::*;

use super::*;

const TIME: Instant = Instant::from_nanos(1_002_003_004);
const ROW: Record = Record::Row {
    offset: 0x10,
    words: [Some(1), None, Some(0), Some(u32::MAX)],
};
const COMMAND: Record = Record::Command {
    time: TIME,
    opcode: Opcode::UnmapIcm,
    op_modifier: 0,
    in_modifier: 0x40,
    in_param: 1 << 32,
};
const DONE: Record = Record::Done {
    time: TIME,
    status: Status::BAD_SIZE,
    out_param: None,
};

fn written(fill: impl FnOnce(&mut Report<'_>)) -> String {
    let mut text = String::new();
    let mut report = Report::new(&mut text);
    fill(&mut report);
    report.finish().unwrap();
    text
}

fn of(records: &[Record]) -> String {
    written(|report| records.iter().for_each(|record| report.record(record)))
}

#[test]
fn what_follows_a_lost_line_is_lost_with_it() {
    let text = of(&[Record::Lost(7), ROW, DONE, ROW, COMMAND, ROW, DONE]);
    let expected = [
        "bareverbs report 1",
        "lost 10",
        "cmd 1.002003 UNMAP_ICM op=ff9 mod=0 in=40 param=100000000",
        "in 010 00000001 xxxxxxxx 00000000 ffffffff",
        "done 1.002003 status=40",
        "# refused: bad size (status 0x40)",
        "end 5",
    ];
    assert_eq!(Vec::from_iter(text.lines()), expected);
}

#[test]
fn a_full_report_still_takes_its_fault() {
    let (time, error) = (TIME, DeviceError::Vanished);
    let mut records = [COMMAND, ROW, DONE].repeat(20_000);
    records.push(Record::Fault { time, error });
    let text = of(&records);
    assert!((MOST_BYTES..MOST_BYTES + FAULT_BYTES).contains(&text.len()));
    let last = Vec::from_iter(text.lines().rev().take(3));
    assert_eq!(last[1], "fault 1.002003 vanished");
    assert!(last[2].starts_with("lost "), "{last:?}");
}

#[test]
fn configuration_space_is_explained() {
    let row = |offset, words: [u32; 4]| Record::Row {
        offset,
        words: words.map(Some),
    };
    let (time, is_restored) = (TIME, false);
    let text = of(&[
        Record::Config { time, is_restored },
        row(0x00, [0x1007_15b3, 0x0010_0002, 0x0200_0000, 0]),
        row(0x30, [0, 0x9c, 0, 0]),
        row(0x60, [0x0002_0010, 0, 0x0004_5020, 0x83]),
        row(0x70, [0x1042_0040, 0, 0, 0]),
        row(0x90, [0, 0, 0, 0x007f_6011]),
    ]);
    let explained = "# 15b3:1007, memory decoding on, bus mastering off\n\
        # PCIe gen 2 x4 (can do gen 3 x8), payload 256, read request 4096\n\
        # it has seen a PCIe error: fatal\n";
    assert!(text.contains(explained), "{text}");
}

proptest! {
    #[test]
    fn any_comment_stays_a_comment_in_short_lines(text in "[a-c \n\r\x1bé]{0,200}[a-c]{0,200}") {
        let report = written(|report| report.comment(&text));
        let lines = Vec::from_iter(report.lines());
        let comments = &lines[1..lines.len() - 1];
        for line in comments {
            prop_assert!(line.starts_with('#') && line.len() <= 76);
            prop_assert!(line.chars().all(|letter| matches!(letter, ' '..='~')));
        }
        let letters = |text: &str| text.chars().filter(char::is_ascii_lowercase).collect::<String>();
        prop_assert_eq!(letters(&comments.concat()), letters(&text));
    }
}
