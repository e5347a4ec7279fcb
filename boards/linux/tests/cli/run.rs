//! `bareverbs run`, with a stand-in for its library. `cargo lab programs` tries the real one.

use std::fs;
use std::os::unix::fs::PermissionsExt;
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
    let options = Vec::from_iter("--link roce1 --card cx2 --loss 0.5 --fabric f".split(' '));
    let program = ["sh", "-c", script, "sh", "--loss", "-v", "--help"];
    let output = run(&dir, &[&options[..], &program].concat());
    let fabric = dir.path().canonicalize().unwrap().join("f");
    let expected = format!("cx2 roce1 0.5 {} --loss -v --help\n", fabric.display());
    assert_eq!(
        String::from_utf8_lossy(&output.stdout),
        expected,
        "{output:?}"
    );
}

#[test]
fn a_program_may_choose_another_link_unless_the_card_was_named() {
    let dir = install(Some(""));
    let inner = ["env", "BAREVERBS_LINK=roce2", "./bareverbs", "run", "true"];
    assert_eq!(complaint(run(&dir, &inner), 0), "");
    let named = run(&dir, &[&["--card", "cx3"], &inner[..]].concat());
    assert!(complaint(named, 2).contains("cx3 has no RoCE v2"));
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
    std::os::unix::fs::symlink("nowhere", dir.path().join("link")).unwrap();
    for (options, status, cause) in [
        ("--ip 10.0.0.2/24", 2, "--ip goes only with a real card"),
        ("--device 03:00.0 --loss 0.1", 2, "only with a simulated"),
        ("--link roce2 --card cx2", 2, "has no RoCE v2"),
        ("--pcap -", 2, "needs a file"),
        ("--loss 2", 2, "not a fraction"),
        ("--fabric bareverbs", 1, "cannot join the fabric"),
        ("--fabric link", 1, "link to \"nowhere\", which does not"),
        ("--fabric link/in", 1, "link to \"nowhere\", which does not"),
        ("--pcap absent/file", 1, "cannot capture to"),
    ] {
        let arguments = Vec::from_iter(options.split(' ').chain(["true"]));
        let refusal = complaint(run(&dir, &arguments), status);
        assert!(refusal.contains(cause), "{options}: {refusal}");
    }
}

#[test]
fn an_old_capture_is_emptied_only_for_a_program_that_starts() {
    let dir = install(Some(""));
    let (capture, script) = (dir.path().join("cable"), dir.path().join("script"));
    fs::write(&capture, "precious").unwrap();
    fs::write(&script, "#! /bin/sh\r\n").unwrap();
    fs::set_permissions(&script, fs::Permissions::from_mode(0o755)).unwrap();
    let attempt = |rest: &str, status| {
        let arguments = Vec::from_iter(["--pcap", "cable"].into_iter().chain(rest.split(' ')));
        complaint(run(&dir, &arguments), status);
        fs::read(&capture).unwrap()
    };
    for (rest, status) in [
        ("missing-program", 127),
        ("./absent", 127),
        ("./script", 127),
        ("./cable", 126),
        ("/", 126),
        ("--fabric bareverbs true", 1),
    ] {
        assert_eq!(attempt(rest, status), b"precious", "{rest}");
    }
    assert!(!attempt("true", 0).starts_with(b"precious"));

    if cfg!(not(feature = "verbs")) {
        fs::write(&capture, "precious").unwrap();
        fs::remove_file(dir.path().join("libbareverbs_verbs.so")).unwrap();
        assert_eq!(attempt("true", 1), b"precious");
    }
}
