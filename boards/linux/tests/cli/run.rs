//! `bareverbs run`, with a stand-in for its library. `cargo lab programs` tries the real one.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output};

use tempfile::TempDir;

/// A folder that holds the command.
fn install(library: Option<&str>) -> TempDir {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    fs::hard_link(
        env!("CARGO_BIN_EXE_bareverbs"),
        dir.path().join("bareverbs"),
    )
    .unwrap();
    if let Some(text) = library {
        fs::write(dir.path().join("libbareverbs_verbs.so"), text).unwrap();
    }
    dir
}

fn run(dir: &TempDir, arguments: &[&str]) -> Output {
    let mut command = Command::new(dir.path().join("bareverbs"));
    command.current_dir(dir).env("TMPDIR", dir.path());
    command.env("LD_LIBRARY_PATH", "/earlier");
    command.arg("run").args(arguments).output().unwrap()
}

fn complaint(output: Output, status: i32) -> String {
    assert_eq!(output.status.code(), Some(status), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
#[cfg(not(feature = "verbs"))]
fn the_program_finds_the_library_under_each_name_or_is_not_started() {
    let script = r#"cd "${LD_LIBRARY_PATH%:/earlier}" && cat libibverbs.so.1 librdmacm.so.1 *s.so"#;
    let output = run(&install(Some("ours ")), &["sh", "-c", script]);
    assert_eq!(output.stdout, b"ours ours ours ", "{output:?}");
    let missing = complaint(run(&install(None), &["true"]), 1);
    assert!(
        missing.contains("cargo build --release --workspace"),
        "{missing}"
    );
}

#[test]
fn options_reach_the_library_and_the_programs_own_are_left_alone() {
    let dir = install(Some(""));
    let script = r#"echo $BAREVERBS_CARD $BAREVERBS_LINK $BAREVERBS_LOSS $BAREVERBS_FABRIC "$@""#;
    let options = ["--link", "roce2", "--loss", "0.5", "--fabric", "f"];
    let program = ["sh", "-c", script, "sh", "--loss", "-v", "--help"];
    let output = run(&dir, &[&options[..], &program].concat());
    let fabric = dir.path().canonicalize().unwrap().join("f");
    let expected = format!("cx3pro roce2 0.5 {} --loss -v --help\n", fabric.display());
    assert_eq!(
        String::from_utf8_lossy(&output.stdout),
        expected,
        "{output:?}"
    );
}

#[test]
fn it_ends_as_the_program_does() {
    let dir = install(Some(""));
    assert_eq!(
        run(&dir, &["--", "sh", "-c", "exit 7"]).status.code(),
        Some(7)
    );
    for (name, number) in [("TERM", libc::SIGTERM), ("PIPE", libc::SIGPIPE)] {
        let script = format!("kill -{name} $$");
        assert_eq!(
            run(&dir, &["sh", "-c", &script]).status.signal(),
            Some(number)
        );
    }
    assert!(complaint(run(&dir, &["./absent"]), 127).contains("cannot run ./absent"));
    complaint(run(&dir, &["./libbareverbs_verbs.so"]), 126);
}

#[test]
fn what_cannot_work_is_refused_before_the_program_starts() {
    let dir = install(Some(""));
    for (options, cause) in [
        ("--ip 10.0.0.2/24", "--ip goes only with a real card"),
        (
            "--device 03:00.0 --loss 0.1",
            "--loss goes only with a simulated card",
        ),
        ("--link roce2 --card cx2", "has no RoCE v2"),
        ("--fabric bareverbs", "cannot join the fabric"),
        ("--pcap absent/file", "cannot capture to"),
    ] {
        let arguments = Vec::from_iter(options.split(' ').chain(["true"]));
        let refusal = complaint(run(&dir, &arguments), 1);
        assert!(refusal.contains(cause), "{options}: {refusal}");
    }
}
