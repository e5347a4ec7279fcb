//! The report: it tells each fault from the others, and keeps secrets.

use std::fs;
use std::path::Path;
use std::time::Duration;

use bareverbs::{Access, Config, Node, PortNumber, Report};
use bareverbs_apps::selftest::{self, Line, Step};
use bareverbs_apps::task;
use bareverbs_sim::{
    Breach, CardType, Fault, Host, LinkLayer, Model, Opcode, SimCard, Simulation, Status,
};

/// How a card or its host goes wrong.
#[derive(Clone, Copy, Debug)]
enum Trouble {
    None,
    AtStart(Fault),
    After(Step, Fault),
    Host(Breach),
    Model(fn(&mut Model)),
}

fn report_of(card: &SimCard, trouble: Trouble) -> String {
    let mut text = String::new();
    let mut print = |line: &Line<'_>| match (line, trouble) {
        (&Line::Step(ended, _), Trouble::After(step, fault)) if ended == step => card.inject(fault),
        _ => {}
    };
    let (mut report, config) = (Report::new(&mut text), Config::minimal());
    let port = PortNumber::One;
    let test = selftest::record(card.platform(), &config, port, &mut print, &mut report);
    task::run(test);
    report.finish().unwrap();
    assert!(text.lines().all(|line| line.len() <= 76), "{text}");
    text
}

fn report(card_type: CardType, trouble: Trouble) -> String {
    let sim = Simulation::new(1);
    let (mut model, mut host) = (sim.next_model(card_type), Host::default());
    match trouble {
        Trouble::Host(breach) => host = host.with_breach(breach),
        Trouble::Model(change) => change(&mut model),
        _ => {}
    }
    let card = sim.add_card_with(model, host);
    sim.connect(&card, sim.add_tap(LinkLayer::InfiniBand));
    if let Trouble::AtStart(fault) = trouble {
        card.inject(fault);
    }
    let text = report_of(&card, trouble);
    if let Trouble::Host(_) = trouble {
        sim.take_violations();
    }
    text
}

/// The report with its comments on one line each.
fn unwrapped(report: &str) -> String {
    report.replace("\n#   ", " ")
}

fn refusal(opcode: u16, after: u64, status: u8) -> Trouble {
    Trouble::AtStart(Fault::CommandFails {
        opcode: Some(Opcode(opcode)),
        after,
        status: Status(status),
    })
}

/// Each with words that its report has, and no other's.
fn ten_faults() -> [(CardType, Trouble, &'static str); 10] {
    use CardType::*;
    let run_fw_hangs = Fault::CommandHangs {
        opcode: Some(Opcode(0xff6)),
        after: 0,
    };
    let overrun = Fault::CqOverrun { qp: None, after: 1 };
    let deaf = |model: &mut Model| model.unknowns.doorbell_delay = Duration::from_secs(1 << 20);
    [
        (
            ConnectX3,
            Trouble::After(Step::Atomics, Fault::FatalError),
            " crashed\nerr 000 ",
        ),
        (
            ConnectX3Pro,
            refusal(0x01b, 7, 0x03),
            "RTR2RTS_QP failed while running: bad parameter (status 0x03) (ConnectX-3 Pro, firmware 2.42.5000)",
        ),
        (
            ConnectX2,
            Trouble::Host(Breach::UnsyncedCaches),
            "its caches must be synced",
        ),
        (
            ConnectX3,
            refusal(0x034, 0, 0x02),
            "23 ok, 0 failed, 0 not run, 0 absent from this card, 1 with a warning",
        ),
        (
            ConnectX3Pro,
            Trouble::After(Step::Write, Fault::Vanish),
            "# the card does not answer in configuration space",
        ),
        (
            ConnectX3,
            Trouble::Model(deaf),
            "the card has it in RTS, and has taken up 0 send WQEs",
        ),
        (
            ConnectX2,
            Trouble::AtStart(run_fw_hangs),
            "RUN_FW timed out while starting the firmware (ConnectX-2, firmware 2.9.1200)",
        ),
        (
            ConnectX3,
            Trouble::After(Step::Read, overrun),
            " type=04 subtype=00\neqe 000 ",
        ),
        (
            ConnectX3Pro,
            Trouble::Host(Breach::TruncatedAddresses),
            "bits above 4 GiB",
        ),
        (
            ConnectX3,
            Trouble::After(Step::Datagram, Fault::Reset),
            "memory decoding off",
        ),
    ]
}

#[test]
fn each_of_ten_faults_has_a_telling_line_of_its_own() {
    let faults = ten_faults();
    let reports = faults.map(|(card_type, trouble, _)| report(card_type, trouble));
    for (number, report) in (1..).zip(&reports) {
        let name = format!("report-{number:02}.txt");
        fs::write(Path::new(env!("CARGO_TARGET_TMPDIR")).join(name), report).unwrap();
    }
    let reports = reports.map(|report| unwrapped(&report));
    for (index, (_, trouble, words)) in faults.into_iter().enumerate() {
        let telling = (0..reports.len()).filter(|&other| reports[other].contains(words));
        assert_eq!(Vec::from_iter(telling), [index], "{trouble:?}: {words}");
    }
}

/// The words of each step's line, and of the summary.
fn verdicts(report: &str) -> Vec<String> {
    let starts = [
        "# ok ",
        "# FAILED",
        "# warning",
        "# absent",
        "# not run",
        "# self-test",
    ];
    let is_verdict = |line: &&str| starts.iter().any(|start| line.starts_with(start));
    Vec::from_iter(unwrapped(report).lines().filter(is_verdict).map(Into::into))
}

/// A report says nothing of a host's caches or addresses, nor when a CQ is to overrun.
#[test]
fn a_card_like_the_report_repeats_each_fault_of_its_firmware() {
    let repeatable = [0, 1, 3, 4, 6, 9].map(|index| ten_faults()[index]);
    let healthy = CardType::PROFILES.map(|card_type| (card_type, Trouble::None, ""));
    for (card_type, trouble, _) in repeatable.into_iter().chain(healthy) {
        let first = report(card_type, trouble);
        let mailed = first.replace('\n', " \r\n");
        let sim = Simulation::new(2);
        let again = report_of(&sim.add_card_like(&mailed.parse().unwrap()), Trouble::None);
        assert_eq!(verdicts(&again), verdicts(&first), "{trouble:?}");
    }
}

#[test]
fn a_refusal_after_the_firmware_has_started_is_not_blamed_on_dma() {
    let blames_dma = |opcode| {
        let text = unwrapped(&report(CardType::ConnectX3, refusal(opcode, 0, 0x03)));
        assert!(text.contains("FAILED   reset and bring-up"), "{text}");
        text.contains("DMA may miss")
    };
    assert_eq!([0xfff, 0x007, 0x023].map(blames_dma), [true, false, false]);
}

#[test]
fn a_healthy_cards_report_is_whole_and_has_the_failures_that_the_test_provokes() {
    let text = report(CardType::ConnectX3Pro, Trouble::None);
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("report-healthy.txt");
    fs::write(path, &text).unwrap();
    let count = |start: &str| text.lines().filter(|line| line.starts_with(start)).count();
    assert!(text.contains("self-test passed: 24 ok") && text.len() < 256 << 10);
    assert_eq!((count("cmd "), count("lost ")), (count("done "), 0));
    assert_eq!((count("config "), count("completion ")), (2, 5));
    let end = format!("end {}\n", text.lines().count() - count("#") - 1);
    assert!(text.ends_with(&end));
}

#[test]
fn the_guesses_are_answered_as_the_card_behaves() {
    for value in [false, true] {
        let sim = Simulation::new(2);
        let mut model = sim.next_model(CardType::ConnectX3);
        let unknowns = &mut model.unknowns;
        let guesses = [
            ("reset_frees_ownership", &mut unknowns.reset_frees_ownership),
            ("event_on_port_init", &mut unknowns.event_on_port_init),
            ("checks_packet_source", &mut unknowns.checks_packet_source),
            ("retry_rewinds_psn", &mut unknowns.retry_rewinds_psn),
            (
                "retry_rewinds_wqe_counter",
                &mut unknowns.retry_rewinds_wqe_counter,
            ),
            (
                "repeated_port_state_fails",
                &mut unknowns.repeated_port_state_fails,
            ),
        ];
        let mut expected = Vec::from(guesses.map(|(name, field)| {
            *field = value;
            format!("guess {name} {value}\n")
        }));
        unknowns.loopback_needs_link = value;
        unknowns.boot_time = Duration::from_secs(3);
        let [cabled, alone] = [(); 2].map(|()| sim.add_card_with(model.clone(), Host::default()));
        sim.connect(&cabled, sim.add_tap(LinkLayer::InfiniBand));
        let text = report_of(&cabled, Trouble::None) + &report_of(&alone, Trouble::None);
        expected.push(format!("guess loopback_needs_link {value}\n"));
        expected.push("guess boot_time 30".into());
        let answers = Vec::from_iter(text.lines().filter(|line| line.contains("guess")));
        for line in expected {
            assert!(text.contains(&line), "{line} is not among {answers:#?}");
        }
    }
}

#[test]
fn a_port_that_is_slow_to_sense_is_timed() {
    let slow = |model: &mut Model| {
        model.port_modes[0] = bareverbs_sim::PortMode::AutoSensing;
        model.unknowns.sensing_time = Duration::from_secs(2);
    };
    let text = report(CardType::ConnectX3, Trouble::Model(slow));
    let (_, rest) = text.split_once("guess sensing_time ").unwrap();
    let micros: u32 = rest.split_once("us").unwrap().0.parse().unwrap();
    assert!((2_000_000..2_060_000).contains(&micros), "{micros}");
}

#[test]
fn a_nodes_ring_keeps_the_last_commands_and_none_of_its_keys() {
    const QKEY: u32 = 0x5ec2_e7ed;
    const MKEY: [u8; 8] = *b"\x5e\xc2\xe7\x01\x5e\xc2\xe7\x02";
    use bareverbs::driver::QKey;
    use bareverbs::driver::queue::{QpOptions, SetOptions};
    let sim = Simulation::new(3);
    let card = sim.add_card(CardType::ConnectX3);
    let mut node = Node::start(card.platform(), &Config::minimal()).unwrap();
    node.start_recorder(128).unwrap();
    node.wait_active(Duration::from_secs(2)).unwrap_err();

    let (buffer, port) = (node.buffer(4096).unwrap(), PortNumber::One);
    let device = node.device_mut();
    let pd = device.create_pd().unwrap();
    let exposed = device.expose(&pd, buffer, Access::REMOTE_READ).unwrap();
    let exposed = device.wait(exposed).unwrap();
    let set = device.create_queue_set(&SetOptions::new()).unwrap();
    let mut set = device.wait(set).unwrap();
    let options = QpOptions::datagram(port, QKey::new(QKEY));
    let qp = device.create_qp(&mut set, &pd, &options).unwrap();
    let qp = device.wait(qp).unwrap();
    let status = device.query_qp(qp).unwrap();
    assert_eq!(device.wait(status).unwrap().qkey.get(), QKEY);
    // A Set of PortInfo, with the M_Key in its header and its data.
    let mut mad = [0; 256];
    mad[..4].copy_from_slice(&[1, 1, 1, 2]);
    mad[0x11] = 0x15;
    mad[0x18..0x20].copy_from_slice(&MKEY);
    mad[0x40..0x48].copy_from_slice(&MKEY);
    let answer = device.process_mad(port, &mad, None).unwrap();
    device.wait(answer).unwrap();

    let mut text = String::new();
    node.write_report(&mut text).unwrap();
    for kept in ["\nlost ", "SW2HW_MPT", "QUERY_QP", "firmware 2.42.5000"] {
        assert!(text.contains(kept), "{kept}:\n{text}");
    }
    // The card holds a key rotated by a byte.
    let rkey = exposed.remote().key.get();
    let keys = [rkey, rkey.rotate_right(8)].map(|key| format!("{key:08x}"));
    for secret in ["QUERY_FW", "5ec2e7", &keys[0], &keys[1]] {
        assert!(!text.contains(secret), "{secret}:\n{text}");
    }
}
