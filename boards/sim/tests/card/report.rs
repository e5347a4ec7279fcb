//! Cards built from reports.

use std::time::Duration;

use bareverbs_sim::{CardType, LinkLayer, Opcode, PortMode, Report, Status};

use crate::rig::*;

const ERROR_BUFFER: u64 = 0x1f020;
/// A ConnectX-3 of revision 7 with 64 vectors and no function-level reset.
const IDENTITY: &str = "config 0.1 before
    pci 000 100315b3 00100002 02070007 00000000
    pci 030 00000000 00000060 00000000 00000000
    pci 060 00027010 00000002 xxxxxxxx 00000082
    pci 070 003f0011 00000000 00000000 00000000";

fn text(lines: &str) -> String {
    let text = format!("bareverbs report 1\n{IDENTITY}\n{lines}");
    format!("{text}\n# a comment\nend {}\n", text.lines().count())
}

fn report(lines: &str) -> Report {
    text(lines).parse().unwrap()
}

fn card(lines: &str) -> Rig {
    Rig::new(report(lines).model(1))
}

#[test]
fn the_card_gives_the_reported_identity_and_mailboxes() {
    let mut rig = card(
        "cmd 1.0 QUERY_FW op=004 mod=0 in=0
         done 1.1 status=00 new=word
         out 000 00400002 00630021 00000003 00000004
         cmd 1.2 QUERY_DEV_CAP op=003 mod=0 in=0
         done 1.3 status=00
         out 040 00000000 00000007 00050000 00000000
         out 0a0 00100000 00000000 00000000 00000000
         out 0f0 00000000 00000000 00000000 0000abcd
         cmd 1.4 SET_ICM_SIZE op=ffd mod=0 in=0 param=100000000
         done 1.5 status=00 result=900",
    )
    .run_firmware();
    assert_eq!(
        [0x08, 0x64, 0x9c].map(|offset| rig.config(offset)),
        [0x0207_0007, 2, 0x003f_6011]
    );
    assert_eq!(rig.card().counters().host_bytes_mapped, 0x40 * PAGE);
    let capabilities = rig.query(Opcode::QUERY_DEV_CAP, 0).unwrap();
    assert_eq!([0x44, 0xfc].map(|at| capabilities.get(at, 4)), [7, 0xabcd]);
    assert_eq!(rig.command(Opcode::SET_ICM_SIZE, 0, 0, 1 << 32), Ok(0x900));
    assert_eq!(rig.order(Opcode::SENSE_PORT, 1), Err(Status::BAD_OPCODE));
    rig.set_config(0x04, 0);
    rig.set_config(0x18, u32::MAX);
    assert_eq!(rig.config(0x18), 0xfc00_000c, "twice the UAR area");
}

#[test]
fn a_refusal_comes_at_its_own_command_or_always() {
    let mut rig = card(
        "cmd 1.0 NOP op=031 mod=0 in=0
         done 1.0 status=00
         cmd 1.0 NOP op=031 mod=0 in=0
         event 1.0 type=09 subtype=01
         eqe 000 00090001 00000000 00000000 10000000
         done 1.0 status=03
         cmd 1.0 NOP op=031 mod=1 in=0
         done 1.0 status=02
         cmd 1.0 NOP op=031 mod=0 in=0
         lost 7
         out 010 00000001 00000000 00000000 00000000",
    );
    let statuses = [0, 0, 1, 0, 0, 1].map(|modifier| {
        let outcome = rig.command(Opcode::NOP, modifier, 0, 0);
        outcome.err().map(|status| status.0)
    });
    assert_eq!(statuses, [None, Some(3), Some(2), None, None, Some(2)]);
}

#[test]
fn the_card_hangs_crashes_and_vanishes_where_the_reported_one_did() {
    const NOP: &str = "cmd 1.0 NOP op=031 mod=0 in=0";
    const WORDS: &str = "err 000 00000007 00000009 00000000 00000000";
    for (sequel, busy, second_word) in [
        ("fault 61.0 timeout".to_owned(), true, 0),
        (format!("fault 61.0 timeout\n{WORDS}"), true, 9),
        (
            format!("done 1.0 status=00\nfault 2.0 crashed\n{WORDS}"),
            false,
            9,
        ),
        ("fault 2.0 vanished".to_owned(), true, u32::MAX),
    ] {
        let mut rig = card(&format!("{NOP}\ndone 1.0 status=00\n{NOP}\n{sequel}"));
        rig.order(Opcode::NOP, 0).unwrap();
        assert_eq!(rig.read(ERROR_BUFFER), 0);
        rig.post(Opcode::NOP.0.into(), 0, 0);
        rig.wait(Duration::from_secs(60));
        assert_eq!(
            (rig.is_busy(), rig.read(ERROR_BUFFER + 4)),
            (busy, second_word)
        );
    }
}

#[test]
fn the_card_starts_as_the_reported_one_was_found() {
    for (kind, taken) in [("owned", [1, 0]), ("flash-busy", [0, 1]), ("new", [0, 0])] {
        let rig = card(&format!("fault 0.2 {kind}"));
        assert_eq!([OWNERSHIP, RESET_SEMAPHORE].map(|it| rig.read(it)), taken);
    }
    let rig = card("fault 3.0 reset-failed");
    rig.write(RESET, 1);
    rig.wait(Duration::from_secs(60));
    assert_eq!(rig.config(0), u32::MAX);
}

#[test]
fn ports_cables_and_guesses_are_the_reported_ones() {
    let report = report(
        "cmd 1.0 QUERY_PORT op=043 mod=0 in=1
         done 1.0 status=00
         out 000 130526ac 00000000 00000000 00000000
         cmd 1.0 QUERY_PORT op=043 mod=0 in=2
         done 1.0 status=00
         cmd 1.0 SENSE_PORT op=04d mod=0 in=1
         done 1.0 status=00 result=2
         guess boot_time 1us
         guess boot_time 2700000us
         guess loopback_needs_link true
         guess of_a_later_version 7",
    );
    let model = report.model(1);
    assert_eq!(model.card_type, CardType::ConnectX3);
    assert_eq!(model.port_modes, [PortMode::AutoSensing, PortMode::Absent]);
    assert_eq!(
        [1, 2].map(|it| report.cable(it)),
        [Some(LinkLayer::Ethernet), None]
    );
    assert_eq!(model.unknowns.boot_time, Duration::from_millis(2700));
    assert!(model.unknowns.loopback_needs_link);
    assert_ne!(model.node_guid, report.model(2).node_guid);
}

#[test]
fn a_mailed_or_pasted_report_reads_the_same() {
    let plain = text("cmd 1.0 NOP op=031 mod=0 in=0\ndone 1.0 status=03");
    for text in [
        plain.replace('\n', "\r\n"),
        plain.replace('\n', " \t\n\n  "),
        plain.replace(' ', "\u{a0}"),
        format!("Hi,\nthis is what I got:\n\n{plain}\n-- \nAn owner"),
        format!("\u{feff}{}", plain.trim_end()),
    ] {
        assert_eq!(text.parse::<Report>(), Ok(plain.parse().unwrap()));
    }
}

#[test]
fn a_cut_or_foreign_text_is_refused_by_its_line() {
    let whole = text("reset 0.2 register");
    for (text, start) in [
        (String::new(), "line 1: a report starts with"),
        ("\n\nDear all,".into(), "line 3: a report starts with"),
        (
            whole.replace("report 1", "report 2"),
            "line 1: this report is of version \"2\"",
        ),
        (
            whole.replace("end 7\n", ""),
            "line 8: the report stops here",
        ),
        (whole[..60].into(), "line 3: a row has four words"),
        (
            whole.replace("reset 0.2 register", ""),
            "line 9: this should read `end 6`",
        ),
        (text("port 3"), "line 7: a card has no port"),
        (whole.repeat(2), "line 10: this follows"),
        (
            whole.replace("reset", "> reset"),
            "line 7: no line of a report starts with \">\"",
        ),
        (
            whole.replace("pci 060", "pci 020"),
            "line 5: a row cannot be at offset 020",
        ),
        (whole.replace("15b3", "15g3"), "line 3: \"100315g3\" is not"),
        (
            whole.replace("15b3", "8086"),
            "line 2: the device was 8086:1003",
        ),
        (
            text("out 000 00000000"),
            "line 7: this `out` row does not follow",
        ),
        (text("cmd 1.0 NOP mod=0 in=0"), "line 7: `cmd` has no `op=`"),
        (
            text("guess boot_time 5"),
            "line 7: \"5\" is not a value of `boot_time`",
        ),
        (
            "bareverbs report 1\nlost 9\nend 2".into(),
            "line 2: no `config` line",
        ),
    ] {
        let error = text.parse::<Report>().unwrap_err().to_string();
        assert!(error.starts_with(start), "{error}");
    }
}

#[test]
fn the_report_of_a_hung_machine_reads_once_it_has_the_end_that_the_error_gives() {
    let whole = text("cmd 1.0 NOP op=031 mod=0 in=0");
    let (hung, end) = whole.trim_end().rsplit_once('\n').unwrap();
    let error = hung.parse::<Report>().unwrap_err().to_string();
    assert!(error.ends_with(&format!("add the line `{end}`")), "{error}");
    let error = hung[..hung.find(" mod=").unwrap()]
        .parse::<Report>()
        .unwrap_err()
        .to_string();
    assert!(error.ends_with("so it was cut"), "{error}");
}
