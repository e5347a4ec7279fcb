//! `-v` and `RUST_LOG`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use tempfile::{TempDir, tempdir};

const STATE: &str = "Connecting -> Connected";
const MESSAGE: &str = "received REQ from LID";
const DATAGRAM: &str = "sent MAD (class 0x07";

fn demo(flags: &[&str], rust_log: Option<&str>) -> (Command, TempDir) {
    let dir = tempdir().unwrap();
    fs::write(dir.path().join("in"), "some bytes").unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_bareverbs"));
    command.current_dir(&dir).env_remove("RUST_LOG");
    command.envs(rust_log.map(|value| ("RUST_LOG", value)));
    command.args(["demo", "in", "--out", "out"]).args(flags);
    (command, dir)
}

/// Standard error. The report on standard output must be free of log lines.
fn logged(flags: &[&str], rust_log: Option<&str>) -> String {
    let (mut command, _dir) = demo(flags, rust_log);
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(!String::from_utf8_lossy(&output.stdout).contains("bareverbs::"));
    String::from_utf8(output.stderr).unwrap()
}

fn levels(log: &str) -> [bool; 3] {
    [STATE, MESSAGE, DATAGRAM].map(|text| log.contains(text))
}

#[test]
fn each_v_adds_a_level() {
    assert_eq!(logged(&[], None), "");
    assert_eq!(levels(&logged(&["-v"], None)), [true, false, false]);
    let log = logged(&["-vv"], None);
    assert_eq!(levels(&log), [true, true, false]);
    let mut rest = log.as_str();
    for message in ["REQ", "REP", "RTU", "DREQ", "DREP"] {
        let line = format!("sending {message} to");
        (_, rest) = rest.split_once(&line).expect(&line);
    }
}

#[test]
fn rust_log_picks_modules_and_levels() {
    let log = logged(&[], Some("bareverbs::cm=debug"));
    assert!(log.lines().all(|line| line.contains("DEBUG bareverbs::cm")));
    assert_eq!(levels(&log), [false, true, false]);
    let log = logged(&["-v"], Some("bareverbs::node::dispatch=trace"));
    assert_eq!(levels(&log), [true, false, true]);
}

#[test]
fn a_bad_rust_log_is_named_as_text_and_ignored() {
    let log = logged(&["-v"], Some("a=\x1b[2J"));
    assert!(log.contains("ignoring RUST_LOG") && !log.contains('\x1b'));
    assert_eq!(levels(&log), [true, false, false]);
}

#[test]
fn logs_that_nobody_reads_hold_no_copy_up() {
    const PIPE_BYTES: usize = 64 << 10;
    let (mut command, dir) = demo(&["-vvv"], None);
    let (reader, mut writer) = std::io::pipe().unwrap();
    command
        .stdout(Stdio::null())
        .stderr(writer.try_clone().unwrap());
    // The pipe is full from the start, or all but.
    let filler = std::thread::spawn(move || {
        std::io::Write::write_all(&mut writer, &[b'\n'; 4 * PIPE_BYTES]).unwrap()
    });
    let mut child = command.spawn().unwrap();
    drop(command);
    let is_copied = (0..6000).any(|_| {
        std::thread::sleep(std::time::Duration::from_millis(10));
        dir.path().join("out").exists()
    });
    let lines = BufReader::new(reader).lines().map(Result::unwrap);
    let logs = lines.filter(|line| line.contains("bareverbs::")).count();
    filler.join().unwrap();
    assert!(child.wait().unwrap().success() && is_copied && logs > 0);
}
