//! `bareverbs sim`, with a small vfio-user client in QEMU's place.

use std::io::Write;
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use vfio_user::Client;

const CONFIG_REGION: u32 = 7;
const UNKNOWN_REGISTER: u64 = 0x100;

fn start(dir: &Path, options: &str) -> Child {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bareverbs"));
    command.current_dir(dir).arg("sim").args(options.split(' '));
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

fn attach(socket: &Path) -> Client {
    let deadline = Instant::now() + Duration::from_secs(30);
    let mut client = loop {
        match Client::new(socket) {
            Ok(client) => break client,
            Err(error) => assert!(Instant::now() < deadline, "{error}"),
        }
        std::thread::sleep(Duration::from_millis(5));
    };
    client.region_write(CONFIG_REGION, 4, &[6, 0]).unwrap();
    client
}

fn errors(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[test]
fn it_ends_cleanly_when_its_last_client_has_gone() {
    let dir = tempfile::tempdir().unwrap();
    let sim = start(
        dir.path(),
        "--socket a --socket b --card cx3 --card cx2-2.8",
    );
    let [first, mut second] = ["a", "b"].map(|socket| attach(&dir.path().join(socket)));
    drop(first);
    let mut ids = [0; 4];
    second.region_read(CONFIG_REGION, 0, &mut ids).unwrap();
    assert_eq!(u32::from_le_bytes(ids), 0x6746_15b3);
    drop(second);
    let output = sim.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", errors(&output));
    assert_eq!(
        dir.path().read_dir().unwrap().count(),
        0,
        "sockets are left"
    );
}

#[test]
fn a_violation_fails_the_run_and_is_listed_and_reported() {
    let dir = tempfile::tempdir().unwrap();
    let sim = start(dir.path(), "--socket a --report report.json");
    attach(&dir.path().join("a"))
        .region_read(0, UNKNOWN_REGISTER, &mut [0; 4])
        .unwrap();
    let output = sim.wait_with_output().unwrap();
    assert!(!output.status.success());
    assert!(
        errors(&output).contains("UnknownRegister: BAR 0 + 0x100"),
        "{}",
        errors(&output)
    );
    let report: Value =
        serde_json::from_slice(&std::fs::read(dir.path().join("report.json")).unwrap()).unwrap();
    assert_eq!(report["violations"][0]["rule"], "UnknownRegister");
    assert_eq!(report["counters"]["card0.register_reads"], 1);
}

#[test]
fn each_control_request_gets_one_answer_even_a_bad_one() {
    let dir = tempfile::tempdir().unwrap();
    let mut sim = start(dir.path(), "--socket a --socket b --control");
    sim.stdin
        .take()
        .unwrap()
        .write_all(b"loss 0.5\nloss 2\nunplug\ndance\ncounters\n")
        .unwrap();
    let output = sim.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", errors(&output));
    let answers: Vec<Value> = serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter()
        .map(Result::unwrap)
        .collect();
    let refused: Vec<_> = answers
        .iter()
        .map(|answer| answer.get("error").is_some())
        .collect();
    assert_eq!(refused, [false, true, false, true, false]);
    assert_eq!(answers[4]["cable0.forward.frames"], json!(0));
}

#[test]
fn bad_options_name_the_cause_and_leave_files_as_they_were() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("taken"), "precious").unwrap();
    for (options, cause) in [
        ("--socket a --socket taken", "cannot listen on taken"),
        ("--socket a --socket b --socket c", "two ends"),
        ("--socket a --card cx4", "choose cx2, cx3 or cx3pro"),
        ("--socket a --card cx3 --link roce2", "cx3 has no RoCE v2"),
        ("--socket a --card cx2 --card cx3", "once for each"),
        ("--socket a --like missing", "cannot read missing"),
        ("--socket a --like taken", "line 1: a report starts with"),
        ("--socket a --like taken --ports 2", "cannot be used with"),
        ("--socket a --netdev n", "--netdev carries Ethernet"),
        ("--socket a --loss NaN", "not a fraction"),
        (
            "--socket a --report taken --pcap missing/cable.pcap",
            "cannot create missing/cable.pcap",
        ),
        (
            "--socket a --trace-commands taken --report missing/report",
            "cannot create missing/report",
        ),
    ] {
        let output = start(dir.path(), options).wait_with_output().unwrap();
        assert!(
            !output.status.success() && errors(&output).contains(cause),
            "{options}: {}",
            errors(&output)
        );
        assert_eq!(dir.path().read_dir().unwrap().count(), 1, "{options}");
    }
    assert_eq!(
        std::fs::read(dir.path().join("taken")).unwrap(),
        b"precious"
    );
}

#[test]
fn a_fabric_that_cannot_be_built_is_refused_with_the_cause() {
    for (options, cause) in [
        ("--end-ports 5", "--switch"),
        ("--switch --end-ports 5 --link roce1", "InfiniBand ports"),
        ("--switch --pcap p --pcap-card 1", "names no card"),
    ] {
        let dir = tempfile::tempdir().unwrap();
        let sim = start(dir.path(), &format!("--socket a {options}"));
        let output = sim.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert!(errors(&output).contains(cause), "{}", errors(&output));
    }
}

/// A report that is kept goes on failing as its card did, whatever becomes of the recorder.
#[test]
fn a_kept_report_repeats_its_failure_and_is_served() {
    let dir = tempfile::tempdir().unwrap();
    let report = include_str!("reports/refused-init-hca.txt");
    std::fs::write(dir.path().join("mailed"), report.replace('\n', " \r\n")).unwrap();
    let mut selftest = Command::new(env!("CARGO_BIN_EXE_bareverbs"));
    selftest.current_dir(dir.path());
    selftest.args("selftest --device sim --like mailed --report again".split(' '));
    let output = selftest.output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    let failure = printed.lines().find(|line| line.starts_with("FAILED"));
    let says = |words| failure.is_some_and(|line| line.contains(words));
    assert!(
        ["INIT_HCA", "0x03", "2.9.1200"].into_iter().all(says),
        "{printed}"
    );

    let sim = start(dir.path(), "--socket a --like mailed");
    let mut ids = [0; 4];
    attach(&dir.path().join("a"))
        .region_read(CONFIG_REGION, 0, &mut ids)
        .unwrap();
    assert_eq!(u32::from_le_bytes(ids), 0x673c_15b3);
    assert!(sim.wait_with_output().unwrap().status.success());
}
