//! What users of `cp` and `scp` expect of a copy, tried through `bareverbs demo`.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, SystemTime};

use tempfile::{TempDir, tempdir, tempdir_in};

const INTERRUPTED: i32 = 130;

/// Under the usual umask, and with all three streams piped.
fn demo(dir: &TempDir, arguments: &str) -> Command {
    let mut command = Command::new("sh");
    let script = format!("umask 022; exec \"$0\" demo {arguments} \"$@\"");
    command
        .args(["-c", &script, env!("CARGO_BIN_EXE_bareverbs")])
        .current_dir(dir);
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

#[track_caller]
fn succeeds(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    output
}

#[track_caller]
fn assert_failed(output: Output, cause: &str) {
    let [story, errors] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(
        output.status.code() == Some(1) && errors.contains(cause),
        "{errors}"
    );
    assert!(!(story + errors).contains("the same at both ends"));
}

fn file(dir: &TempDir, name: impl AsRef<Path>, bytes: &[u8], mode: u32) -> PathBuf {
    let path = dir.path().join(name);
    fs::write(&path, bytes).unwrap();
    fs::set_permissions(&path, PermissionsExt::from_mode(mode)).unwrap();
    path
}

fn mode(path: impl AsRef<Path>) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o7777
}

fn read(dir: &TempDir, name: impl AsRef<Path>) -> Vec<u8> {
    fs::read(dir.path().join(name)).unwrap()
}

/// Reads the story until the copy is about to begin.
fn under_way(child: &mut Child) {
    let mut story = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    assert!(story.any(|line| line.unwrap().starts_with("private data")));
}

/// Copies an old file of 4 MiB, and does `change` to it once its first bytes have arrived.
fn copy_while(dir: &TempDir, change: impl FnOnce(&File)) -> Output {
    let path = file(dir, "in", &vec![1; 4 << 20], 0o644);
    let source = File::options().write(true).open(path).unwrap();
    source.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    let mut child = demo(dir, "in --out -").spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    change(&source);
    child.wait_with_output().unwrap()
}

#[test]
fn a_file_that_shrinks_grows_or_is_rewritten_fails_the_copy() {
    let changes: [fn(&File) -> io::Result<()>; 4] = [
        |file| file.set_len(1000),
        |file| file.write_all_at(b"more", 4 << 20),
        |file| file.write_all_at(b"other", 0),
        |file| {
            file.write_all_at(b"other", 0)
                .and(file.set_modified(SystemTime::UNIX_EPOCH))
        },
    ];
    for change in changes {
        let output = copy_while(&tempdir().unwrap(), |file| change(file).unwrap());
        assert_failed(output, "cannot read in: it changed during the copy");
    }
}

#[test]
fn a_store_through_a_mapping_fails_the_copy_though_no_time_changes() {
    let dir = tempdir_in("/dev/shm").unwrap();
    let path = file(&dir, "in", &vec![1; 4 << 20], 0o644);
    let source = File::options().read(true).write(true).open(path).unwrap();
    // SAFETY: the file is this test's own, and the other process only reads it.
    let mut mapping = unsafe { memmap2::MmapMut::map_mut(&source) }.unwrap();
    mapping[0] = 2;
    source.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    let mut child = demo(&dir, "in --out -").spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    mapping[0] = 3;
    assert_failed(child.wait_with_output().unwrap(), "changed during the copy");
}

#[test]
fn a_file_that_is_only_renamed_is_copied() {
    let dir = tempdir().unwrap();
    let rename = |_: &File| fs::rename(dir.path().join("in"), dir.path().join("in.1")).unwrap();
    let output = copy_while(&dir, rename);
    assert!(output.status.success() && output.stdout == vec![1; (4 << 20) - 1]);
}

#[test]
fn files_that_the_kernel_makes_up_are_copied_whatever_size_they_claim() {
    let dir = tempdir().unwrap();
    for path in [
        "/proc/version",
        "/sys/devices/system/cpu/online",
        "/dev/null",
    ] {
        succeeds(&mut demo(&dir, &format!("{path} --out out")));
        assert_eq!(read(&dir, "out"), fs::read(path).unwrap(), "{path}");
    }
    // It differs at each reading.
    succeeds(&mut demo(&dir, "/proc/self/io --out /dev/null"));
}

#[test]
fn a_copy_has_its_sources_mode_or_that_of_the_file_it_replaces_but_stays_private() {
    for (source, old, expected) in [
        (0o600, None, 0o600),
        (0o666, None, 0o644),
        (0o444, None, 0o444),
        (0o6755, None, 0o755),
        (0o644, Some(0o600), 0o600),
        (0o644, Some(0o664), 0o664),
        (0o644, Some(0o6755), 0o755),
        (0o600, Some(0o644), 0o600),
        (0o640, Some(0o666), 0o640),
    ] {
        let dir = tempdir().unwrap();
        file(&dir, "in", b"new", source);
        old.map(|old| file(&dir, "out", b"old", old));
        succeeds(&mut demo(&dir, "in --out out"));
        assert_eq!(
            mode(dir.path().join("out")),
            expected,
            "{source:o} over {old:?}"
        );
    }
}

#[test]
fn a_private_copy_and_its_capture_are_private_while_they_are_staged() {
    let dir = tempdir().unwrap();
    file(&dir, "in", &vec![1; 16 << 20], 0o600);
    let mut child = demo(&dir, "in --out out --pcap cable").spawn().unwrap();
    under_way(&mut child);
    let open = fs::read_dir(format!("/proc/{}/fd", child.id())).unwrap();
    let modes: Vec<_> = open
        .map(|entry| entry.unwrap().path())
        .filter(|link| link.read_link().is_ok_and(|path| path.starts_with(&dir)))
        .map(mode)
        .collect();
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(
        modes.len() >= 3 && modes.iter().all(|&mode| mode == 0o600),
        "{modes:?}"
    );
}

#[test]
fn a_dash_is_standard_input_or_output_and_the_report_moves_aside() {
    let dir = tempdir().unwrap();
    for out in ["-", "/dev/stdout"] {
        let mut child = demo(&dir, &format!("- --out {out}")).spawn().unwrap();
        child
            .stdin
            .take()
            .unwrap()
            .write_all(b"\0bytes\r\n")
            .unwrap();
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.stdout, b"\0bytes\r\n");
        assert!(String::from_utf8_lossy(&output.stderr).contains("standard input: 8 bytes"));
    }
    succeeds(&mut demo(&dir, "--size 5 --pcap cable"));
    assert!(succeeds(&mut demo(&dir, "--size 5 --pcap -")).stdout == read(&dir, "cable"));

    let mut partly_read = File::open(file(&dir, "in", b"header body", 0o644)).unwrap();
    partly_read.seek_relative(7).unwrap();
    file(&dir, "log", b"old ", 0o644);
    succeeds(demo(&dir, "- --out - >> log").stdin(partly_read));
    assert_eq!(read(&dir, "log"), b"old body");
    assert!(!dir.path().join("-").exists());
}

#[test]
fn a_file_is_not_copied_onto_itself() {
    let dir = tempdir().unwrap();
    fs::hard_link(
        file(&dir, "in", b"precious", 0o644),
        dir.path().join("twin"),
    )
    .unwrap();
    for arguments in [
        "in --out ./in",
        "in --out twin",
        "in --out .",
        "- --out in < in",
        "in --out - >> in",
    ] {
        assert_failed(
            demo(&dir, arguments).output().unwrap(),
            "--out and FILE are the same file",
        );
    }
    assert_failed(
        demo(&dir, "--out - --pcap -").output().unwrap(),
        "are the same file",
    );
    assert_eq!(read(&dir, "in"), b"precious");
}

#[test]
fn any_name_goes_into_a_folder_unchanged_and_never_reaches_the_terminal() {
    let (dir, name) = (
        tempdir().unwrap(),
        OsStr::from_bytes(b"a\x1b[2J\n\xc2\x9b\xff"),
    );
    let shows_it_escaped = |arguments, last: &OsStr| {
        let output = demo(&dir, arguments).arg(last).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(text.contains(r"a\u{1b}[2J\n\u{9b}"), "{text}");
        assert!(
            !text.contains(|it: char| it.is_control() && it != '\n'),
            "{text}"
        );
    };
    shows_it_escaped("", name);
    shows_it_escaped("one", name);
    shows_it_escaped(
        "--size 1 --out",
        Path::new("missing").join(name).as_os_str(),
    );
    file(&dir, name, b"bytes", 0o644);
    fs::create_dir(dir.path().join("folder")).unwrap();
    shows_it_escaped("--out folder", name);
    assert_eq!(read(&dir, Path::new("folder").join(name)), b"bytes");
}

#[test]
fn the_copy_is_made_though_nobody_reads_the_report() {
    let (dir, (reader, writer)) = (tempdir().unwrap(), io::pipe().unwrap());
    drop(reader);
    succeeds(demo(&dir, "--size 5 --out out").stdout(writer.try_clone().unwrap()));
    assert_eq!(read(&dir, "out").len(), 5);

    let full = demo(&dir, "--size 6 --out out > /dev/full")
        .output()
        .unwrap();
    assert_failed(full, "cannot write the report");
    assert_eq!(read(&dir, "out").len(), 6);

    let lost = demo(&dir, "--size 5 --out -")
        .stdout(writer)
        .output()
        .unwrap();
    assert_failed(lost, "cannot write standard output: Broken pipe");
}

#[test]
fn a_closed_stream_is_not_taken_for_dev_null() {
    let dir = tempdir().unwrap();
    for (arguments, cause) in [
        (
            "--size 5 --out - >&-",
            "cannot write standard output: it is closed",
        ),
        (
            "- --out out <&-",
            "cannot read standard input: it is closed",
        ),
    ] {
        assert_failed(demo(&dir, arguments).output().unwrap(), cause);
    }
    succeeds(&mut demo(&dir, "--size 5 --out out >&-"));
    assert_eq!(read(&dir, "out").len(), 5);
}

/// Waits until a thread of the child is in the system call `number` on two looks.
fn await_call(child: &Child, number: libc::c_long) {
    let is_blocked = || {
        std::thread::sleep(Duration::from_millis(20));
        let mut tasks = fs::read_dir(format!("/proc/{}/task", child.id())).unwrap();
        let is_ours =
            fs::read_to_string(format!("/proc/{}/comm", child.id())).unwrap() == "bareverbs\n";
        is_ours
            && tasks.any(|task| {
                let call = fs::read_to_string(task.unwrap().path().join("syscall"));
                call.is_ok_and(|call| call.starts_with(&format!("{number} ")))
            })
    };
    assert!(
        (0..3000).any(|_| is_blocked() && is_blocked()),
        "it never blocked"
    );
}

#[test]
fn the_first_ctrl_c_ends_a_copy_that_is_blocked_and_leaves_nothing() {
    let dir = tempdir().unwrap();
    let fifo = dir.path().join("fifo");
    rustix::fs::mkfifoat(rustix::fs::CWD, fifo, rustix::fs::Mode::RWXU).unwrap();
    for (arguments, call) in [
        ("- --out out", libc::SYS_read),
        ("fifo --out out", libc::SYS_openat),
        ("--out fifo", libc::SYS_openat),
        ("--out out --pcap fifo", libc::SYS_openat),
        ("--out -", libc::SYS_write),
        ("--out out --pcap -", libc::SYS_write),
    ] {
        let mut child = demo(&dir, arguments).spawn().unwrap();
        let _silent = child.stdin.take();
        await_call(&child, call);
        // SAFETY: it takes no pointer, and the child has not been waited for.
        let status = unsafe { libc::kill(child.id().cast_signed(), libc::SIGINT) };
        assert_eq!(status, 0);
        assert_eq!(
            child.wait().unwrap().code(),
            Some(INTERRUPTED),
            "{arguments}"
        );
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 1, "{arguments}");
    }
}
