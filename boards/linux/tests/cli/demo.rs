//! `bareverbs demo`.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::tempdir;

/// Standard output on success, and standard error on failure.
fn demo(dir: &Path, arguments: &str) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bareverbs"));
    let output = command
        .current_dir(dir)
        .arg("demo")
        .args(arguments.split(' '))
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    match output.status.code() {
        Some(0) => Ok(text(output.stdout)),
        Some(1 | 2) => Err(text(output.stderr)),
        _ => panic!("{output:?}"),
    }
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

fn names(dir: &Path) -> Vec<String> {
    let name =
        |entry: std::io::Result<fs::DirEntry>| entry.unwrap().file_name().into_string().unwrap();
    let mut names: Vec<_> = fs::read_dir(dir).unwrap().map(name).collect();
    names.sort();
    names
}

fn copies_intact(len: usize, options: &str) -> String {
    let (dir, bytes) = (tempdir().unwrap(), noise(len));
    fs::write(dir.path().join("in"), &bytes).unwrap();
    let story = demo(dir.path(), &format!("in --out out {options}")).unwrap();
    assert!(
        fs::read(dir.path().join("out")).unwrap() == bytes,
        "{len} bytes with {options}"
    );
    assert!(
        story.contains(&format!("CRC-32 {:08x}", crc32fast::hash(&bytes))),
        "{story}"
    );
    assert_eq!(names(dir.path()), ["in", "out"]);
    story
}

#[test]
fn small_files_arrive_identical_on_each_card_with_and_without_loss() {
    for (card, model) in [
        ("cx2", "ConnectX-2,"),
        ("cx3", "ConnectX-3,"),
        ("cx3pro", "ConnectX-3 Pro,"),
    ] {
        for (seed, len) in [0, 1, 10_000].into_iter().enumerate() {
            assert!(copies_intact(len, &format!("--card {card}")).contains(model));
            copies_intact(len, &format!("--card {card} --loss 0.02 --seed {seed}"));
        }
    }
}

#[test]
fn a_file_crosses_ethernet_by_the_version_of_roce_that_was_asked_for() {
    const ROCE_V1_TYPE: [u8; 2] = [0x89, 0x15];
    const ROCE_V2_PORT: [u8; 2] = 4791u16.to_be_bytes();
    let dir = tempdir().unwrap();
    for (options, version) in [
        ("--link roce1", 1),
        ("--link roce1 --card cx2", 1),
        ("--link roce1 --card cx3pro", 1),
        ("--link roce2", 2),
    ] {
        let story = copies_intact(100_000, &format!("{options} --loss 0.02"));
        assert!(story.contains(&format!("by RoCE v{version}")), "{story}");

        demo(dir.path(), &format!("{options} --size 0 --pcap cable")).unwrap();
        let cable = fs::read(dir.path().join("cable")).unwrap();
        let count = |mark: [u8; 2]| cable.windows(2).filter(|bytes| *bytes == mark).count();
        let mostly_v2 = count(ROCE_V2_PORT) > count(ROCE_V1_TYPE);
        assert_eq!(mostly_v2, version == 2, "{options}");
    }
}

#[test]
fn sixteen_mebibytes_survive_a_lossy_cable_on_each_card() {
    for card in ["cx2", "cx3", "cx3pro"] {
        let story = copies_intact(16 << 20, &format!("--card {card} --loss 0.02"));
        assert!(!story.contains(" 0 lost"), "{story}");
    }
}

#[test]
fn sizes_around_a_chunk_and_the_window_arrive_identical() {
    for len in [128 << 10, 1 << 20]
        .into_iter()
        .flat_map(|edge| [edge - 1, edge, edge + 1])
    {
        copies_intact(len, "--seed 1");
    }
}

#[test]
fn all_92_bytes_of_private_data_arrive_with_byte_0() {
    let hex: String = (0..92).map(|byte| format!("{:02x}", 0xff - byte)).collect();
    assert!(copies_intact(1, &format!("--private-data {hex}")).contains(&format!(" {hex}, ")));
}

#[test]
fn a_seed_decides_every_packet() {
    let dir = tempdir().unwrap();
    let capture = |seed| {
        demo(
            dir.path(),
            &format!("--size 200K --loss 0.05 --pcap cable --seed {seed}"),
        )
        .unwrap();
        fs::read(dir.path().join("cable")).unwrap()
    };
    assert!(capture(1) == capture(1) && capture(1) != capture(2));
}

#[test]
fn a_failure_names_its_cause_and_leaves_the_folder_as_it_was() {
    let dir = tempdir().unwrap();
    fs::create_dir(dir.path().join("folder")).unwrap();
    fs::write(dir.path().join("old"), "precious").unwrap();
    let too_long = format!("--private-data {}", "00".repeat(93));
    for (arguments, cause) in [
        ("missing", "cannot read missing"),
        ("folder", "cannot read folder: it is a folder"),
        (
            &too_long,
            "93 bytes of private data do not fit: a connection request carries 92",
        ),
        ("--private-data 0x1", "odd number of digits"),
        ("--loss 1", "the cable lost"),
        ("--loss 0.6", "the cable lost"),
        ("--loss -0.1", "not a fraction from 0 to 1"),
        ("--loss NaN", "not a fraction from 0 to 1"),
        ("--link roce1 --loss 1", "the cable lost"),
        ("--link roce2 --card cx3", "has no RoCE v2"),
        ("--card cx4", "choose cx2, cx3 or cx3pro"),
    ] {
        for outputs in ["--out old --pcap new", "--out new --pcap old"] {
            let message = demo(dir.path(), &format!("{arguments} {outputs}")).unwrap_err();
            assert!(message.contains(cause), "{arguments}: {message}");
        }
    }
    for (arguments, cause) in [
        ("--pcap folder", "cannot write folder"),
        ("--out new/", "cannot write new/"),
        ("--out no/such", "cannot write no/such"),
        ("old --pcap ./old", "--pcap and FILE are the same file"),
        (
            "--out new --pcap folder/../new",
            "--pcap and --out are the same file",
        ),
    ] {
        let message = demo(dir.path(), arguments).unwrap_err();
        assert!(message.contains(cause), "{arguments}: {message}");
    }
    assert_eq!(names(dir.path()), ["folder", "old"]);
    assert_eq!(fs::read(dir.path().join("old")).unwrap(), b"precious");
}

#[cfg(target_os = "linux")]
#[test]
fn output_goes_through_links_and_keeps_permissions() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let dir = tempdir().unwrap();
    let (real, link) = (dir.path().join("real"), dir.path().join("link"));
    fs::write(&real, "old").unwrap();
    fs::set_permissions(&real, fs::Permissions::from_mode(0o640)).unwrap();
    symlink("real", &link).unwrap();
    demo(dir.path(), "--size 5 --out link").unwrap();
    let metadata = real.metadata().unwrap();
    assert!(link.is_symlink());
    assert_eq!(
        (metadata.len(), metadata.permissions().mode() & 0o777),
        (5, 0o640)
    );
}

#[cfg(target_os = "linux")]
#[test]
fn a_failure_in_mid_copy_is_the_one_reported() {
    let dir = tempdir().unwrap();
    let full = demo(dir.path(), "--size 2M --out /dev/full").unwrap_err();
    assert!(full.contains("No space left"), "{full}");
    // It opens, but its first page cannot be read.
    let unreadable = demo(dir.path(), "/proc/self/mem --out out").unwrap_err();
    assert!(
        unreadable.contains("cannot read /proc/self/mem"),
        "{unreadable}"
    );
    assert!(names(dir.path()).is_empty());
}

#[cfg(unix)]
#[test]
fn a_link_to_nothing_is_refused_and_kept() {
    let dir = tempdir().unwrap();
    let link = dir.path().join("out");
    std::os::unix::fs::symlink("gone", &link).unwrap();
    let message = demo(dir.path(), "--size 5 --out out").unwrap_err();
    assert!(message.contains("a link to nothing"), "{message}");
    assert!(link.is_symlink());
}

#[cfg(target_os = "linux")]
#[test]
fn a_copy_that_is_killed_leaves_nothing() {
    use std::io::{BufRead, BufReader};
    use std::process::Stdio;
    // tmpfs is sure to have files without names.
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let mut child = Command::new(env!("CARGO_BIN_EXE_bareverbs"))
        .current_dir(&dir)
        .args(["demo", "/dev/stdin", "--out", "out", "--pcap", "cable"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut story = BufReader::new(child.stdout.take().unwrap()).lines();
    let under_way = story.any(|line| line.unwrap().starts_with("private data"));
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(under_way && names(dir.path()).is_empty());
}
